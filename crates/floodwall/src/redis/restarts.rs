//! Primaries that started with data from disk, which may hold values invalidated since.

use crate::clock::Micros;
use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use xxhash_rust::xxh3::xxh3_64;

struct Restart {
    /// Just after it, on Redis's clock.
    after: Micros,
    run: u64,
}

#[derive(Default)]
pub(crate) struct RestartWatch {
    by_address: Mutex<HashMap<String, Restart>>,
    /// The greatest `after`, which spares nearly every read the lock.
    latest: AtomicI64,
}

impl RestartWatch {
    pub fn any(&self) -> bool {
        self.latest.load(SeqCst) > 0
    }

    /// A digest of the restarts that may have come after `instant`, if there are any.
    ///
    /// Uptime comes in whole seconds, so a token made in the second of a restart carries this to show
    /// that its maker knew of it. Earlier restarts are left out, since not every process saw them.
    #[inline]
    pub fn since(&self, instant: Micros) -> Option<u64> {
        if instant >= self.latest.load(SeqCst) {
            return None;
        }
        let restarts = self.by_address.lock();
        let later = restarts.values().filter(|restart| instant < restart.after);
        later.map(|restart| restart.run).reduce(|digest, run| digest ^ run)
    }

    pub(super) fn note(&self, address: &str, run_id: &str, after: Micros) {
        let (mut restarts, run) = (self.by_address.lock(), xxh3_64(run_id.as_bytes()));
        if restarts.get(address).is_none_or(|known| known.run != run) {
            restarts.insert(address.into(), Restart { after, run });
            self.latest.fetch_max(after, SeqCst);
        }
    }
}
