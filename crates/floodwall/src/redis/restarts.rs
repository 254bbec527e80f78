//! Primaries that started with data from disk, which may hold values invalidated since.

use crate::clock::Micros;
use arc_swap::ArcSwap;
use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};
use xxhash_rust::xxh3::xxh3_64;

/// The primaries known to have started with data from disk.
#[derive(Clone, Copy, Default)]
pub(crate) struct Restarts {
    /// Just after the last such start, on Redis's clock.
    pub latest: Micros,
    /// Uptime comes in whole seconds. This tells a token made in the second of a restart by a
    /// process that knew of it.
    pub digest: u64,
}

#[derive(Default)]
pub(crate) struct RestartWatch {
    by_address: Mutex<HashMap<String, Restarts>>,
    all: ArcSwap<Restarts>,
    /// Spares nearly every read a look at `all`.
    any: AtomicBool,
}

impl RestartWatch {
    #[inline]
    pub fn known(&self) -> Restarts {
        if self.any.load(SeqCst) { **self.all.load() } else { Restarts::default() }
    }

    pub(super) fn note(&self, address: &str, run_id: &str, after_start: Micros) {
        let mut nodes = self.by_address.lock();
        let restart = Restarts { latest: after_start, digest: xxh3_64(run_id.as_bytes()) };
        if nodes.get(address).is_none_or(|known| known.digest != restart.digest) {
            nodes.insert(address.into(), restart);
        }
        let merge = |all: Restarts, one: &Restarts| Restarts {
            latest: all.latest.max(one.latest),
            digest: all.digest ^ one.digest,
        };
        self.all.store(Arc::new(nodes.values().fold(Restarts::default(), merge)));
        self.any.store(true, SeqCst);
    }
}
