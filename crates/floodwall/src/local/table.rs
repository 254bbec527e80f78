//! A hash table that is read without a lock and written by one thread at a time.
//!
//! Concurrent maps lend a value under a guard that cannot cross an `await`, so a hit would have to
//! clone an `Arc`, and every core would fight over a hot key's count. An `ArcSwap` slot lends its
//! value for as long as the caller likes, and notes the loan in memory of the reading thread.

use super::{LocalCopy, LocalKey};
use arc_swap::{ArcSwapOption, Guard};
use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, AtomicUsize, Ordering},
};

/// A borrowed copy. Never `None`.
pub(crate) type Lent<V> = Guard<Option<Arc<LocalCopy<V>>>>;

const SLOTS: usize = 7;
/// The table doubles when buckets hold this many on average.
const FILL: usize = 6;
const ONES: u64 = 0x0001_0101_0101_0101;
const SPILL: u64 = 1 << 56;

/// One cache line.
#[repr(align(64))]
struct Bucket<V> {
    /// A byte of hash for each slot (zero if it is empty), then a count of the copies that found
    /// this bucket full and went further.
    marks: AtomicU64,
    slots: [ArcSwapOption<LocalCopy<V>>; SLOTS],
}

#[inline]
fn mark_of(hash: u64) -> u64 {
    hash >> 56 | 0x80
}

/// The slots that may have `mark`. The lowest is sure to.
#[inline]
fn slots_marked(marks: u64, mark: u64) -> impl Iterator<Item = usize> {
    let differences = marks ^ (mark * ONES);
    let mut zeros = differences.wrapping_sub(ONES) & !differences & (ONES << 7);
    std::iter::from_fn(move || {
        let slot = (zeros != 0).then(|| zeros.trailing_zeros() as usize / 8);
        zeros &= zeros.wrapping_sub(1);
        slot
    })
}

pub(super) struct Table<V> {
    /// Size `n` has `2^n` buckets. Outgrown sizes stay, emptied, because a reader may be in them.
    sizes: [OnceLock<Box<[Bucket<V>]>>; 28],
    current: AtomicUsize,
    len: AtomicUsize,
}

impl<V> Default for Table<V> {
    fn default() -> Self {
        Self { sizes: Default::default(), current: 0.into(), len: 0.into() }
    }
}

impl<V> Table<V> {
    #[inline]
    fn buckets(&self) -> &[Bucket<V>] {
        self.sizes
            .get(self.current.load(Ordering::Acquire))
            .and_then(OnceLock::get)
            .map_or(&[], |buckets| buckets)
    }

    /// The copy, how many buckets come before its own, and its slot.
    #[inline(always)]
    fn find(&self, hash: u64, key: LocalKey) -> Option<(Lent<V>, usize, usize)> {
        let buckets = self.buckets();
        for (distance, bucket) in probe(buckets, hash).enumerate() {
            let marks = bucket.marks.load(Ordering::Acquire);
            for slot in slots_marked(marks, mark_of(hash)) {
                let lent = bucket.slots.get(slot)?.load();
                if lent.as_ref().is_some_and(|copy| copy.key() == key) {
                    return Some((lent, distance, slot));
                }
            }
            if marks < SPILL {
                break;
            }
        }
        None
    }

    /// May miss a copy while the table grows, unless the caller is the writer.
    #[inline(always)]
    pub fn get(&self, hash: u64, key: LocalKey) -> Option<Lent<V>> {
        self.find(hash, key).map(|(lent, ..)| lent)
    }

    /// Returns the copy that this one replaces. For the writer only.
    pub fn insert(
        &self,
        copy: Arc<LocalCopy<V>>,
        hash_of: impl Fn(LocalKey) -> u64,
    ) -> Option<Arc<LocalCopy<V>>> {
        let hash = hash_of(copy.key());
        if let Some((_, distance, slot)) = self.find(hash, copy.key()) {
            return probe(self.buckets(), hash).nth(distance)?.slots[slot].swap(Some(copy));
        }
        if self.len.fetch_add(1, Ordering::Relaxed) >= self.buckets().len() * FILL {
            self.grow(hash_of);
        }
        let buckets = self.buckets();
        let (bucket, slot) = reserve(buckets.len(), |at| &buckets[at].marks, hash);
        buckets[bucket].slots[slot].store(Some(copy));
        None
    }

    /// For the writer only.
    pub fn remove(&self, hash: u64, key: LocalKey) -> Option<Arc<LocalCopy<V>>> {
        let (_, distance, slot) = self.find(hash, key)?;
        let mut path = probe(self.buckets(), hash);
        for passed in path.by_ref().take(distance) {
            count_spill(&passed.marks, SPILL.wrapping_neg());
        }
        let bucket = path.next()?;
        bucket.marks.fetch_and(!(0xff << (8 * slot)), Ordering::Release);
        self.len.fetch_sub(1, Ordering::Relaxed);
        bucket.slots[slot].swap(None)
    }

    fn grow(&self, hash_of: impl Fn(LocalKey) -> u64) {
        let old = self.buckets();
        let size = if old.is_empty() { 0 } else { self.current.load(Ordering::Relaxed) + 1 };
        // A store to a slot visits every thread's loans, so slots are made with their copies.
        let marks: Vec<AtomicU64> = (0..1 << size).map(|_| 0.into()).collect();
        let mut copies: Vec<[Option<_>; SLOTS]> =
            marks.iter().map(|_| Default::default()).collect();
        let occupied = || {
            old.iter()
                .flat_map(|bucket| &bucket.slots)
                .filter_map(|slot| Some((slot, slot.load_full()?)))
        };
        for (_, copy) in occupied() {
            let (bucket, slot) = reserve(marks.len(), |at| &marks[at], hash_of(copy.key()));
            copies[bucket][slot] = Some(copy);
        }
        let bucket = |(marks, copies): (_, [_; SLOTS])| Bucket {
            marks,
            slots: copies.map(ArcSwapOption::new),
        };
        self.sizes[size].get_or_init(|| marks.into_iter().zip(copies).map(bucket).collect());
        self.current.store(size, Ordering::Release);
        occupied().for_each(|(slot, _)| slot.store(None));
    }
}

#[inline]
fn probe<V>(buckets: &[Bucket<V>], hash: u64) -> impl Iterator<Item = &Bucket<V>> {
    (0..buckets.len()).map(move |distance| &buckets[position(buckets.len(), hash, distance)])
}

/// Triangular steps visit every bucket once, and keep full buckets from forming runs.
#[inline]
fn position(buckets: usize, hash: u64, distance: usize) -> usize {
    (hash as usize).wrapping_add(distance * (distance + 1) / 2) & (buckets - 1)
}

/// Marks the first free slot on the hash's path. The table is never full.
fn reserve<'a>(
    buckets: usize,
    marks_at: impl Fn(usize) -> &'a AtomicU64,
    hash: u64,
) -> (usize, usize) {
    let mut distance = 0;
    loop {
        let at = position(buckets, hash, distance);
        let marks = marks_at(at);
        if let Some(slot) = slots_marked(marks.load(Ordering::Relaxed), 0).next() {
            marks.fetch_or(mark_of(hash) << (8 * slot), Ordering::Release);
            return (at, slot);
        }
        count_spill(marks, SPILL);
        distance += 1;
    }
}

/// A count that reaches its maximum stays there, which only lengthens searches.
fn count_spill(marks: &AtomicU64, change: u64) {
    if marks.load(Ordering::Relaxed) / SPILL < 0xff {
        marks.fetch_add(change, Ordering::Release);
    }
}
