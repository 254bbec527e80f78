//! The memory that the local tiers of one `Floodwall` share.
//!
//! When it is full, the tier that holds the most for its recent use gives some up. Use counts by
//! its square root, so a flood in one cache cannot empty another that is in use too.

use crate::policy::DEFAULT_TIER_BYTES;
use parking_lot::Mutex;
use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

const DEFAULT_BYTES: usize = 256 << 20;
/// What a store and a hit add to a tier's heat. Junk is stored too, but never hit.
const STORE: u64 = 1 << 8;
const HIT: u64 = 16 * STORE;
/// Heat halves this many times while the pool's size is evicted.
const HALVINGS: usize = 32;

/// A cache, as the pool sees it.
pub(crate) trait Tenant: Send + Sync {
    fn local_hits(&self) -> u64;
    /// Evicts at least this many bytes, or all that it has.
    fn shed(&self, bytes: usize);
}

/// One tier's part of a pool.
#[derive(Default)]
pub(super) struct Share {
    bytes: AtomicUsize,
    heat: AtomicU64,
    hits_seen: AtomicU64,
}

impl Share {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

type Tenancy = (Arc<Share>, Weak<dyn Tenant>);

#[derive(Default)]
pub(crate) struct Pool {
    /// Zero if the user set no limit. Each store reads it, so it has no lock.
    limit_plus_one: AtomicUsize,
    /// Held by tiers, or reserved for a copy on its way in.
    used: AtomicUsize,
    shed_until_cooling: AtomicUsize,
    tenants: Mutex<Vec<Tenancy>>,
}

impl Pool {
    pub fn new(limit: Option<usize>) -> Arc<Self> {
        let pool = Arc::new(Self::default());
        pool.set_limit(limit);
        pool
    }

    /// What is over a lower limit goes with the next store.
    pub fn set_limit(&self, limit: Option<usize>) {
        self.limit_plus_one.store(limit.map_or(0, |limit| limit.saturating_add(1)), Relaxed);
    }

    fn limit(&self) -> Option<usize> {
        self.limit_plus_one.load(Relaxed).checked_sub(1)
    }

    pub fn max_bytes(&self) -> usize {
        self.limit().unwrap_or(DEFAULT_BYTES)
    }

    pub fn bytes(&self) -> usize {
        self.tenants.lock().iter().map(|(share, _)| share.bytes()).sum()
    }

    /// The cap of a cache that sets none.
    pub fn default_tier_bytes(&self) -> usize {
        self.limit().unwrap_or(DEFAULT_TIER_BYTES)
    }

    /// The pool for a cache with this cap. A default does not overrule a user who asked for more.
    pub fn for_tier(self: &Arc<Self>, max_bytes: usize) -> Arc<Self> {
        let asked_for_more = self.limit().is_none() && max_bytes > DEFAULT_TIER_BYTES;
        if asked_for_more { Self::new(Some(usize::MAX)) } else { self.clone() }
    }

    pub(super) fn admit(&self, share: Arc<Share>, tenant: Weak<dyn Tenant>) {
        let mut tenants = self.tenants.lock();
        tenants.retain(|(_, tenant)| tenant.strong_count() > 0);
        tenants.push((share, tenant));
    }

    /// Called under the tier's lock.
    pub(super) fn dismiss(&self, share: &Arc<Share>) {
        self.resize(share, 0);
        self.tenants.lock().retain(|(other, _)| !Arc::ptr_eq(other, share));
    }

    /// Called under the tier's lock.
    pub(super) fn resize(&self, share: &Share, bytes: usize) {
        self.used.fetch_add(bytes.wrapping_sub(share.bytes.swap(bytes, Relaxed)), Relaxed);
    }

    pub(super) fn release(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    /// Makes room for `bytes`, and keeps it until they are released. Returns whether there is room.
    pub(super) fn reserve(&self, share: &Share, bytes: usize) -> bool {
        share.heat.fetch_add(STORE, Relaxed);
        self.used.fetch_add(bytes, Relaxed);
        let max_bytes = self.max_bytes();
        while let excess @ 1.. = self.used.load(Relaxed).saturating_sub(max_bytes) {
            // A little more, so that the tenants are not compared for every copy.
            let bytes = excess + (max_bytes / 256).min(64 << 10);
            let count_down = |left: usize| left.checked_sub(bytes);
            if self.shed_until_cooling.try_update(Relaxed, Relaxed, count_down).is_err() {
                self.shed_until_cooling.store(max_bytes / HALVINGS, Relaxed);
                self.cool();
            }
            let Some(tenant) = self.next_to_give() else { return false };
            tenant.shed(bytes);
        }
        true
    }

    fn cool(&self) {
        // A tenant's last handle must not go under the lock.
        let tenants = self.tenants.lock().clone();
        for (share, tenant) in tenants {
            let Some(hits) = tenant.upgrade().map(|tenant| tenant.local_hits()) else { continue };
            let new_hits = hits.saturating_sub(share.hits_seen.fetch_max(hits, Relaxed));
            let heat = (share.heat.load(Relaxed) / 2).saturating_add(new_hits * HIT);
            share.heat.store(heat, Relaxed);
        }
    }

    fn next_to_give(&self) -> Option<Arc<dyn Tenant>> {
        let tenants = self.tenants.lock();
        let live = tenants.iter().filter(|(_, tenant)| tenant.strong_count() > 0);
        let by_bytes_for_use = live.filter_map(|(share, tenant)| {
            let (bytes, heat) = (share.bytes(), share.heat.load(Relaxed));
            (bytes > 0).then(|| ((bytes as f64 * 1e6 / (heat as f64).sqrt()) as u64, tenant))
        });
        by_bytes_for_use.max_by_key(|(rank, _)| *rank)?.1.upgrade()
    }
}
