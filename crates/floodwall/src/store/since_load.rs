//! What this process has done to a key since its load began. With no lease to fence the load, that
//! is all that its result can be judged by.

use super::{Address, Context, Copies};
use crate::{
    clock::{ENDLESS, Micros},
    local::LocalCopy,
    trust::{ReadTrust, TagCopies, Trust, Validity},
};
use parking_lot::Mutex;
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

#[derive(Default)]
pub(crate) struct SinceLoad {
    /// Outside the lock, since it is read under the local tier's.
    invalidated: AtomicBool,
    pub(super) load: Mutex<Load>,
}

#[derive(Default)]
pub(super) struct Load {
    pub tags: TagCopies,
    /// `refresh` was called, so the result is due.
    pub refreshed: bool,
    /// Set for every load, and ended by the next new link.
    outage: Option<Arc<Trust>>,
}

impl SinceLoad {
    pub fn begin(&self, Context { coherence, .. }: &Context, address: &Address) {
        let mut load = self.load.lock();
        let (tags, outage) = (coherence.tags.local(&address.tags), coherence.outage.load_full());
        *load = Load { tags, refreshed: false, outage: Some(outage) };
        self.invalidated.store(false, SeqCst);
    }

    pub fn invalidate(&self) {
        self.invalidated.store(true, SeqCst);
    }

    pub fn is_invalidated(&self) -> bool {
        self.invalidated.load(SeqCst)
    }

    pub fn is_unchanged(&self) -> bool {
        !self.is_invalidated() && !self.load.lock().refreshed
    }

    /// Makes the copy of a load that ended without Redis, and stores it unless it was invalidated.
    pub fn keep<V>(
        &self,
        Copies { cache, local, .. }: &Copies<V>,
        loaded_at: Micros,
        copy_on: impl FnOnce(Arc<Validity>) -> Arc<LocalCopy<V>>,
    ) -> Arc<LocalCopy<V>> {
        let load = self.load.lock();
        let (tags, outage) = (load.tags.clone(), load.outage.clone());
        drop(load);
        let outage_ttl = cache.store.redis().map(|redis| redis.settings.outage_ttl);
        let copy = copy_on(match outage_ttl.ok().zip(outage) {
            Some((ttl, outage)) => Validity::alone(loaded_at + ttl, outage, tags),
            None => cache.validities.of(&ReadTrust::Until(ENDLESS), &tags, None),
        });
        local.insert(&copy, || !self.is_invalidated());
        // After the insert, so that a `refresh` is seen here or finds the copy.
        if self.load.lock().refreshed {
            copy.mark_due();
        }
        copy
    }
}
