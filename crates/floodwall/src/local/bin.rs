//! Where the user's values, keys and errors wait to be dropped.
//!
//! Their `Drop` may panic, block or call the cache. So code that holds a lock or runs on a link's
//! task puts them here, and a sweep drops them with no lock held.

use super::slot::Retired;
use parking_lot::Mutex;
use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{sync::Notify, task::spawn_blocking, time};

/// Past this many new items, or this many bytes of them, whoever would add to memory sweeps first.
const FULL: (usize, usize) = (256, 1 << 20);
/// A sweep interrupts every running thread, so it waits this long for more to do.
const GATHER: Duration = Duration::from_millis(50);
/// The end of a loan is not announced.
const RECHECK_LOANS: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Contents {
    retired: Retired<()>,
    /// Since the last sweep, which may have left some that were on loan.
    new_items: usize,
    new_bytes: usize,
}

#[derive(Default)]
pub(crate) struct Bin {
    contents: Mutex<Contents>,
    /// Written under the lock, and read without it by each store.
    is_full: AtomicBool,
    filling: Notify,
}

impl Bin {
    pub(super) fn put<T>(&self, retired: &mut Retired<T>, bytes: usize) {
        if retired.len() == 0 {
            return;
        }
        let mut contents = self.contents.lock();
        if contents.new_items == 0 {
            self.filling.notify_one();
        }
        contents.new_items += retired.len();
        contents.new_bytes += bytes;
        contents.retired.append(retired);
        self.is_full.store(contents.new_items >= FULL.0 || contents.new_bytes >= FULL.1, Relaxed);
    }

    /// Makes `value` safe to let go of anywhere. Call it with no lock held.
    pub fn wrap<T: Send + Sync + 'static>(self: &Arc<Self>, value: T) -> Binned<T> {
        self.sweep_if_full();
        Binned { value: Some(Arc::new(value)), retired: Retired::default(), bin: self.clone() }
    }

    pub(super) fn sweep_if_full(&self) {
        if self.is_full.load(Relaxed) {
            self.sweep();
        }
    }

    /// Drops all that is not on loan.
    pub fn sweep(&self) {
        let mut contents = self.contents.lock();
        self.is_full.store(false, Relaxed);
        let mut retired = mem::take(&mut *contents).retired;
        drop(contents);
        let unlent = retired.take_unlent();
        self.contents.lock().retired.append(&mut retired);
        for item in unlent {
            // The panic hook has reported it, and it is no fault of whoever sweeps.
            let _ = catch_unwind(AssertUnwindSafe(|| drop(item)));
        }
    }

    /// Sweeps on a blocking thread, since a link may share this one.
    pub async fn keep_empty(self: Arc<Self>) {
        loop {
            let _ = time::timeout(RECHECK_LOANS, self.filling.notified()).await;
            if self.contents.lock().retired.len() > 0 {
                time::sleep(GATHER).await;
                let bin = self.clone();
                let _ = spawn_blocking(move || bin.sweep()).await;
            }
        }
    }
}

impl Drop for Bin {
    fn drop(&mut self) {
        self.sweep();
    }
}

/// Something of the user's that goes to the bin when this is dropped.
pub(crate) struct Binned<T> {
    /// `None` only during the drop.
    value: Option<Arc<T>>,
    retired: Retired<T>,
    bin: Arc<Bin>,
}

impl<T> Binned<T> {
    /// For use once the lock is released.
    pub fn share(&self) -> Arc<T> {
        self.value.clone().expect("it is not being dropped")
    }
}

impl<T> Drop for Binned<T> {
    fn drop(&mut self) {
        self.value.take().into_iter().for_each(|value| self.retired.push(value));
        self.bin.put(&mut self.retired, 0);
    }
}
