//! A hash table that is read without a lock and written by one thread at a time.
//!
//! Concurrent maps lend a value under a guard that cannot cross an `await`, so a hit would have to
//! clone an `Arc`. A [`Slot`] lends its value for as long as the caller likes.

use super::{
    Lent, LocalCopy, LocalKey,
    slot::{Retired, Slot},
};
use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, AtomicUsize, Ordering},
};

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
    slots: [Slot<LocalCopy<V>>; SLOTS],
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
    #[inline(never)]
    fn find(&self, hash: u64, key: LocalKey) -> Option<(Lent<V>, usize, usize)> {
        let buckets = self.buckets();
        for (distance, bucket) in probe(buckets, hash).enumerate() {
            let marks = bucket.marks.load(Ordering::Acquire);
            for slot in slots_marked(marks, mark_of(hash)) {
                if let Some(lent) = bucket.slots.get(slot)?.lend()
                    && lent.key() == key
                {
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
        // Nearly always, the first slot with its mark in its own bucket.
        let home = probe(self.buckets(), hash).next()?;
        let marks = home.marks.load(Ordering::Acquire);
        match slots_marked(marks, mark_of(hash)).next() {
            Some(slot) => {
                if let Some(lent) = home.slots.get(slot)?.lend()
                    && lent.key() == key
                {
                    return Some(lent);
                }
            }
            None if marks < SPILL => return None,
            None => {}
        }
        self.find(hash, key).map(|(lent, ..)| lent)
    }
}

/// The writer's side. Only one thread at a time can have the tier's `Retired` list.
impl<V> Table<V> {
    /// Returns the copy that this one replaces.
    pub fn insert(
        &self,
        copy: Arc<LocalCopy<V>>,
        hash_of: impl Fn(LocalKey) -> u64,
        retired: &mut Retired<LocalCopy<V>>,
    ) -> Option<Arc<LocalCopy<V>>> {
        let hash = hash_of(copy.key());
        if let Some((_, distance, slot)) = self.find(hash, copy.key()) {
            return probe(self.buckets(), hash).nth(distance)?.slots[slot]
                .replace(Some(copy), retired);
        }
        if self.len.fetch_add(1, Ordering::Relaxed) >= self.buckets().len() * FILL {
            self.grow(hash_of, retired);
        }
        free_slot(self.buckets(), hash).replace(Some(copy), retired)
    }

    pub fn remove(
        &self,
        hash: u64,
        key: LocalKey,
        retired: &mut Retired<LocalCopy<V>>,
    ) -> Option<Arc<LocalCopy<V>>> {
        let (_, distance, slot) = self.find(hash, key)?;
        let mut path = probe(self.buckets(), hash);
        for passed in path.by_ref().take(distance) {
            count_spill(&passed.marks, SPILL.wrapping_neg());
        }
        let bucket = path.next()?;
        bucket.marks.fetch_and(!(0xff << (8 * slot)), Ordering::Release);
        self.len.fetch_sub(1, Ordering::Relaxed);
        bucket.slots[slot].replace(None, retired)
    }

    fn grow(&self, hash_of: impl Fn(LocalKey) -> u64, retired: &mut Retired<LocalCopy<V>>) {
        let old = self.buckets();
        let size = if old.is_empty() { 0 } else { self.current.load(Ordering::Relaxed) + 1 };
        let new = self.sizes[size].get_or_init(|| {
            (0..1 << size).map(|_| Bucket { marks: 0.into(), slots: Default::default() }).collect()
        });
        let old_slots = || old.iter().flat_map(|bucket| &bucket.slots);
        for copy in old_slots().filter_map(Slot::lend) {
            free_slot(new, hash_of(copy.key())).replace(Some(copy.to_arc()), retired);
        }
        self.current.store(size, Ordering::Release);
        old_slots().for_each(|slot| _ = slot.replace(None, retired));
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
fn free_slot<V>(buckets: &[Bucket<V>], hash: u64) -> &Slot<LocalCopy<V>> {
    let mut distance = 0;
    loop {
        let Bucket { marks, slots } = &buckets[position(buckets.len(), hash, distance)];
        if let Some(slot) = slots_marked(marks.load(Ordering::Relaxed), 0).next() {
            marks.fetch_or(mark_of(hash) << (8 * slot), Ordering::Release);
            return &slots[slot];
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
