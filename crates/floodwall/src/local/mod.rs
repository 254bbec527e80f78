//! The local tier: decoded values in this process, bounded by size.

mod barrier;
mod bin;
mod copy;
mod eviction;
mod pool;
mod slot;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use bin::{Bin, Binned};
pub(crate) use copy::{LocalCopy, LocalKey};
pub(crate) use pool::{Pool, Tenant};
pub(crate) use slot::thread_number;

use arc_swap::ArcSwap;
use eviction::Queues;
use foldhash::fast::RandomState;
use parking_lot::Mutex;
use pool::Share;
use std::{
    hash::BuildHasher,
    mem,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};
use table::Table;

pub(crate) type Lent<V> = slot::Lent<LocalCopy<V>>;
type Held<V> = Arc<LocalCopy<V>>;
type Retired<V> = slot::Retired<LocalCopy<V>>;

/// Each table grows alone, which keeps the writer's pauses short.
const TABLES: usize = 16;

pub(crate) struct LocalTier<V> {
    tables: [Table<V>; TABLES],
    hasher: RandomState,
    max_bytes: AtomicUsize,
    queues: Mutex<Queues<V>>,
    pool: ArcSwap<Pool>,
    share: Arc<Share>,
    bin: Arc<Bin>,
}

impl<V> Drop for LocalTier<V> {
    fn drop(&mut self) {
        self.clear();
        self.bin.sweep();
    }
}

impl<V> LocalTier<V> {
    pub fn new(max_bytes: usize, pool: Arc<Pool>, bin: Arc<Bin>) -> Self
    where
        V: Send + Sync + 'static,
    {
        let (hasher, share) = (RandomState::default(), Arc::default());
        let tables = std::array::from_fn(|_| Table::new(hasher.clone()));
        Self {
            tables,
            hasher,
            max_bytes: max_bytes.into(),
            queues: Mutex::default(),
            pool: pool.into(),
            share,
            bin,
        }
    }

    /// Lets the pool take memory back, through the cache that owns this tier.
    pub fn enrol(&self, owner: Weak<dyn Tenant>) {
        self.pool.load().admit(self.share.clone(), owner);
    }

    pub fn is_on(&self) -> bool {
        self.max_bytes.load(Relaxed) > 0
    }

    /// It must then be enrolled again.
    pub fn resize(&self, max_bytes: usize, pool: Arc<Pool>) {
        self.write(|queues| {
            self.pool.swap(pool).dismiss(&self.share);
            // Emptied first, since a tier that is off ignores removals.
            self.trim(queues, max_bytes);
            self.max_bytes.store(max_bytes, Relaxed);
        });
    }

    /// Puts what `revised` makes of each copy in its place, unless it has gone meanwhile.
    pub fn revise(&self, revised: impl Fn(&LocalCopy<V>) -> Held<V>) {
        for old in self.write(Queues::all) {
            let is_there = || self.get(old.key()).is_some_and(|it| std::ptr::eq(&*it, &*old));
            let new = revised(&old);
            self.write(|queues| is_there() && self.replace(queues, &new, true));
            self.bin.sweep_if_full();
        }
    }

    #[inline(always)]
    fn place(&self, key: LocalKey) -> (&Table<V>, u64) {
        let hash = self.hasher.hash_one(key);
        (&self.tables[(hash >> 48) as usize % TABLES], hash)
    }

    /// Takes no lock, and so can miss a copy while its table is resized.
    #[inline(always)]
    pub fn get(&self, key: LocalKey) -> Option<Lent<V>> {
        let (table, hash) = self.place(key);
        table.get(hash, key)
    }

    /// Never misses a copy that is there.
    pub fn get_surely(&self, key: LocalKey) -> Option<Held<V>> {
        let (table, hash) = self.place(key);
        let found = table.get_unless_resizing(hash, key).unwrap_or_else(|| {
            let _writer = self.queues.lock();
            table.get(hash, key)
        });
        found.map(|lent| lent.to_arc())
    }

    /// Drops no copy: `retired` keeps each one alive, and goes to the bin only when `change` is over.
    fn write<T>(&self, change: impl FnOnce(&mut Queues<V>) -> T) -> T {
        let queues = &mut *self.queues.lock();
        let result = change(queues);
        if self.share.bytes() != queues.bytes {
            self.pool.load().resize(&self.share, queues.bytes);
        }
        self.bin.put(&mut queues.retired, mem::take(&mut queues.retired_bytes));
        result
    }

    /// Stores the copy if `still_valid`, which is asked under the lock that removals take.
    /// Returns whether it did. It may drop values, so it is not for a link's task.
    pub fn insert(&self, copy: &Held<V>, still_valid: impl FnOnce() -> bool) -> bool {
        if !self.is_on() {
            return false;
        }
        let fits = copy.weight() <= self.max_bytes.load(Relaxed);
        let bytes = if fits { copy.weight() } else { 0 };
        // Room is made first, or a large newcomer would be its own victim.
        let pool = self.pool.load();
        let room = pool.reserve(&self.share, bytes) && fits;
        let stored = self.write(|queues| still_valid() && self.replace(queues, copy, room));
        pool.release(bytes);
        self.bin.sweep_if_full();
        stored
    }

    /// The key's older copy goes even if there is no room for this one.
    fn replace(&self, queues: &mut Queues<V>, copy: &Held<V>, room: bool) -> bool {
        let for_others = self.max_bytes.load(Relaxed).checked_sub(copy.weight());
        let Some(for_others) = for_others.filter(|_| room) else {
            self.evict(queues, copy.key());
            return false;
        };
        let (table, hash) = self.place(copy.key());
        if let Some(replaced) = table.insert(copy.clone(), &mut queues.retired) {
            queues.forget(&replaced, hash);
        }
        self.trim(queues, for_others);
        queues.add(copy, hash);
        true
    }

    fn trim(&self, queues: &mut Queues<V>, bytes: usize) {
        while queues.bytes > bytes
            && let Some((victim, unproven)) = queues.victim()
        {
            self.evict(queues, victim.key());
            if unproven {
                queues.remember(self.place(victim.key()).1);
            }
        }
    }

    fn evict(&self, queues: &mut Queues<V>, key: LocalKey) {
        let (table, hash) = self.place(key);
        if let Some(copy) = table.remove(hash, key, &mut queues.retired) {
            queues.forget(&copy, hash);
        }
    }

    /// Removes the copy whose key prints as `text`.
    pub fn remove(&self, text: &[u8]) {
        self.remove_all([text].into_iter());
    }

    pub fn remove_all<'a>(&self, texts: impl Iterator<Item = &'a [u8]>) {
        if !self.is_on() {
            return;
        }
        self.write(|queues| {
            if queues.len > 0 {
                texts.flat_map(LocalKey::printed_as).for_each(|key| self.evict(queues, key));
            }
        });
    }

    pub fn shed(&self, bytes: usize) {
        self.write(|queues| self.trim(queues, queues.bytes.saturating_sub(bytes)));
    }

    pub fn clear(&self) {
        self.write(|queues| queues.all().iter().for_each(|copy| self.evict(queues, copy.key())));
    }

    /// Copies held, and their bytes.
    pub fn usage(&self) -> (usize, usize) {
        let Queues { len, bytes, .. } = *self.queues.lock();
        (len, bytes)
    }
}
