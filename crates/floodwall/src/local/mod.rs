//! The local tier: decoded values in this process, bounded by size.

mod copy;
mod eviction;
mod slot;
mod table;

pub(crate) use copy::{LocalCopy, LocalKey};
pub(crate) use slot::thread_number;

use eviction::Queues;
use foldhash::fast::RandomState;
use parking_lot::Mutex;
use slot::Retired;
use std::{hash::BuildHasher, sync::Arc};
use table::Table;

pub(crate) type Lent<V> = slot::Lent<LocalCopy<V>>;

/// Dropped copies are freed together once there are this many, or this many bytes of them.
const RELEASE_AT: (usize, usize) = (256, 1 << 20);

/// Each table grows alone, which keeps the writer's pauses short.
const TABLES: usize = 16;

struct Writer<V> {
    queues: Queues<V>,
    retired: Retired<LocalCopy<V>>,
    retired_bytes: usize,
    /// Retired copies that were still on loan the last time.
    held_over: usize,
}

impl<V> Writer<V> {
    fn forget(&mut self, copy: &LocalCopy<V>, hash: u64) {
        self.queues.forget(copy, hash);
        self.retired_bytes += copy.weight();
        self.release_if_due();
    }

    fn release_if_due(&mut self) {
        if self.retired.len() - self.held_over >= RELEASE_AT.0 || self.retired_bytes >= RELEASE_AT.1
        {
            self.retired.release();
            (self.held_over, self.retired_bytes) = (self.retired.len(), 0);
        }
    }
}

pub(crate) struct LocalTier<V> {
    tables: [Table<V>; TABLES],
    hasher: RandomState,
    max_bytes: usize,
    writer: Mutex<Writer<V>>,
}

impl<V> Drop for LocalTier<V> {
    fn drop(&mut self) {
        self.clear();
    }
}

impl<V> LocalTier<V> {
    pub fn new(max_bytes: usize) -> Self
    where
        V: Send + Sync + 'static,
    {
        Self {
            tables: Default::default(),
            hasher: RandomState::default(),
            max_bytes,
            writer: Mutex::new(Writer {
                queues: Queues::default(),
                retired: Retired::default(),
                retired_bytes: 0,
                held_over: 0,
            }),
        }
    }

    pub fn is_on(&self) -> bool {
        self.max_bytes > 0
    }

    #[inline(always)]
    fn place(&self, key: LocalKey) -> (&Table<V>, u64) {
        let hash = self.hasher.hash_one(key);
        (&self.tables[(hash >> 48) as usize % TABLES], hash)
    }

    /// Takes no lock, and so can miss a copy while its table grows.
    #[inline(always)]
    pub fn get(&self, key: LocalKey) -> Option<Lent<V>> {
        let (table, hash) = self.place(key);
        table.get(hash, key)
    }

    /// Never misses a copy that is there.
    pub fn get_surely(&self, key: LocalKey) -> Option<Arc<LocalCopy<V>>> {
        let (table, hash) = self.place(key);
        let found = table.get_unless_growing(hash, key).unwrap_or_else(|| {
            let _writer = self.writer.lock();
            table.get(hash, key)
        });
        found.map(|lent| lent.to_arc())
    }

    /// Stores the copy if `still_valid`, which is asked under the lock that removals take.
    /// Returns whether it did.
    pub fn insert(&self, copy: &Arc<LocalCopy<V>>, still_valid: impl FnOnce() -> bool) -> bool {
        if !self.is_on() {
            return false;
        }
        let mut writer = self.writer.lock();
        if !still_valid() {
            return false;
        }
        if copy.weight() > self.max_bytes {
            self.evict(&mut writer, copy.key());
            return false;
        }
        let (table, hash) = self.place(copy.key());
        if let Some(replaced) =
            table.insert(copy.clone(), |key| self.hasher.hash_one(key), &mut writer.retired)
        {
            writer.forget(&replaced, hash);
        }
        // Room is made first, or a large newcomer would be its own victim.
        while writer.queues.bytes + copy.weight() > self.max_bytes
            && let Some((victim, unproven)) = writer.queues.victim()
        {
            self.evict(&mut writer, victim.key());
            if unproven {
                writer.queues.remember(self.place(victim.key()).1);
            }
        }
        writer.queues.add(copy, hash);
        writer.release_if_due();
        true
    }

    fn evict(&self, writer: &mut Writer<V>, key: LocalKey) {
        let (table, hash) = self.place(key);
        if let Some(copy) = table.remove(hash, key, &mut writer.retired) {
            writer.forget(&copy, hash);
        }
    }

    /// Removes the copy whose key prints as `text`.
    pub fn remove(&self, text: &[u8]) {
        if !self.is_on() {
            return;
        }
        let integer = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
        let mut writer = self.writer.lock();
        self.evict(&mut writer, LocalKey::Text(text));
        integer.inspect(|&integer| self.evict(&mut writer, LocalKey::Integer(integer)));
    }

    pub fn clear(&self) {
        let mut writer = self.writer.lock();
        writer.queues.all().iter().for_each(|copy| self.evict(&mut writer, copy.key()));
    }

    /// Copies held, and their bytes.
    pub fn usage(&self) -> (usize, usize) {
        let Queues { len, bytes, .. } = self.writer.lock().queues;
        (len, bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        entry::Times,
        trust::{Basis, Voucher},
    };
    use std::collections::HashMap;

    fn put(tier: &LocalTier<u64>, key: i64, value: u64) {
        let basis = Basis::new(Voucher::Until(0), Default::default(), None);
        tier.insert(
            &LocalCopy::new(LocalKey::Integer(key), Some(value.into()), 8, Times::default(), basis),
            || true,
        );
    }

    fn read(tier: &LocalTier<u64>, key: i64) -> Option<u64> {
        let copy = tier.get(LocalKey::Integer(key))?;
        copy.touch();
        copy.value.as_deref().copied()
    }

    #[test]
    fn with_room_to_spare_it_is_a_map() {
        let (tier, mut model) = (LocalTier::new(usize::MAX / 2), HashMap::new());
        let mut random = fastrand::Rng::with_seed(2);
        for step in 0..60_000 {
            let key = random.i64(0..5_000);
            if random.u8(0..3) == 0 {
                tier.remove(key.to_string().as_bytes());
                model.remove(&key);
            } else {
                put(&tier, key, step);
                model.insert(key, step);
            }
            let probe = random.i64(0..5_000);
            assert_eq!(read(&tier, probe), model.get(&probe).copied());
        }
        assert_eq!(tier.usage().0, model.len());
        tier.clear();
        assert_eq!(tier.usage(), (0, 0));
    }

    #[test]
    fn a_copy_is_found_while_its_table_grows() {
        let tier = LocalTier::new(usize::MAX / 2);
        (0..64).for_each(|key| put(&tier, key, 0));
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (64..50_000).for_each(|key| put(&tier, key, 0)));
            while !writer.is_finished() {
                assert!((0..64).all(|key| tier.get_surely(LocalKey::Integer(key)).is_some()));
            }
        });
    }

    #[test]
    fn a_scan_stays_within_the_cap_and_spares_hot_keys() {
        let tier = LocalTier::new(100_000);
        for hot in 0..100 {
            put(&tier, hot, 0);
            read(&tier, hot);
        }
        for one_off in 100..50_000 {
            put(&tier, one_off, 0);
            assert!(tier.usage().1 <= 100_000);
        }
        assert!((0..100).all(|hot| read(&tier, hot).is_some()));
    }
}
