//! Loaders that read from a cache: lending their permit, and finding cycles.

use super::table::Signals;
use crate::{
    budget::{Budget, Permit},
    error::{Error, ErrorKind},
};
use smallvec::SmallVec;
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

tokio::task_local! {
    static CURRENT: Arc<Load>;
}

/// A loader call in progress.
pub(crate) struct Load {
    pub(super) permit: Arc<Permit>,
    pub(super) flights: SmallVec<[Arc<Signals>; 1]>,
    /// If strangers share the call: ends it, so that they load apart.
    pub(super) shared: Option<CancellationToken>,
    /// Its cache's flag, which also tells that cache from others.
    pub(super) reads_itself: Arc<AtomicBool>,
}

impl Load {
    pub fn current() -> Option<Arc<Self>> {
        CURRENT.try_get().ok()
    }

    pub fn run<F: Future>(self: Arc<Self>, loader: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, loader)
    }

    fn is_for(&self, flight: &Arc<Signals>) -> bool {
        self.flights.iter().any(|own| Arc::ptr_eq(own, flight))
    }

    /// This load and those that cannot end before it does, by way of loads that pass `through`.
    fn blocked(self: &Arc<Self>, through: impl Fn(&Self) -> bool) -> Vec<Arc<Self>> {
        let mut blocked = vec![self.clone()];
        let mut next = 0;
        while let Some(load) = blocked.get(next).cloned() {
            next += 1;
            if through(&load) {
                load.add_lenders(&mut blocked);
            }
        }
        blocked.retain(|load| through(load));
        blocked
    }

    /// Whether awaiting `flight` closes a cycle. One that runs through a shared call may be due to
    /// the sharing alone, so that call is broken up instead.
    fn closes_cycle(self: &Arc<Self>, flight: &Arc<Signals>) -> bool {
        let blocked = self.blocked(|_| true);
        if !blocked.iter().any(|load| load.is_for(flight)) {
            return false;
        }
        let is_real = self.blocked(|load| load.shared.is_none()).iter().any(|it| it.is_for(flight));
        if !is_real {
            blocked.iter().for_each(|load| load.break_up());
        }
        is_real
    }

    fn break_up(&self) {
        self.shared.iter().for_each(CancellationToken::cancel);
    }

    /// Adds the loads that await this one, each once.
    fn add_lenders(&self, loads: &mut Vec<Arc<Self>>) {
        for own in &self.flights {
            for lender in own.lenders.lock().iter() {
                if !loads.iter().any(|known| Arc::ptr_eq(known, lender)) {
                    loads.push(lender.clone());
                }
            }
        }
    }
}

/// The permits of the loaders that await `flight`. One of another budget cannot lend, so the search
/// goes on to the loaders that await it in turn.
pub(super) fn lenders_to(flight: &Signals, budget: &Arc<Budget>) -> Vec<Arc<Permit>> {
    let mut loads = flight.lenders.lock().clone();
    let mut next = 0;
    while let Some(load) = loads.get(next).cloned() {
        next += 1;
        if !load.permit.is_of(budget) {
            load.add_lenders(&mut loads);
        }
    }
    loads.iter().map(|load| load.permit.clone()).collect()
}

/// Sets a cache's flag if one of its own loaders is behind the current read of it.
pub(super) fn note_read_of(reads_itself: &Arc<AtomicBool>) {
    let blocked = CURRENT.try_with(|load| load.blocked(|_| true)).unwrap_or_default();
    for own in blocked.iter().filter(|load| Arc::ptr_eq(&load.reads_itself, reads_itself)) {
        reads_itself.store(true, SeqCst);
        own.break_up();
    }
}

pub(crate) fn inside_loader() -> bool {
    CURRENT.try_with(|_| ()).is_ok()
}

/// Awaits something in a loader that is not the database's work, such as a pool's connection.
///
/// The limit on loads follows the database's latency, and this wait is left out of that. It still
/// counts towards `load_timeout`. Outside a loader's own task, this only awaits `wait`.
///
/// ```
/// # async fn load(pool: &tokio::sync::Semaphore) -> Result<(), floodwall::BoxError> {
/// let connection = floodwall::untimed(pool.acquire()).await?;
/// # Ok(()) }
/// ```
pub async fn untimed<F: IntoFuture>(wait: F) -> F::Output {
    struct Untimed(Arc<Permit>);

    impl Drop for Untimed {
        fn drop(&mut self) {
            self.0.end_untimed();
        }
    }

    let _untimed = CURRENT.try_with(|load| {
        load.permit.begin_untimed();
        Untimed(load.permit.clone())
    });
    wait.await
}

/// A loader's wait for a flight.
pub(super) struct Lending {
    /// `None` once the wait is over.
    load: Option<Arc<Load>>,
    flight: Arc<Signals>,
}

impl Lending {
    /// `None` outside a loader.
    pub fn begin(flight: &Arc<Signals>) -> Option<Result<Self, Error>> {
        let load = Load::current()?;
        // The edge is added before the search, so of two loads that close a cycle together, at
        // least one finds it.
        flight.lenders.lock().push(load.clone());
        load.permit.pause();
        let lending = Self { load: Some(load.clone()), flight: flight.clone() };
        if load.closes_cycle(flight) {
            let message =
                "a loader asked, directly or through other loaders, for a key that it is loading";
            return Some(Err(Error::new(ErrorKind::Cycle, message)));
        }
        flight.wake.notify_one();
        Some(Ok(lending))
    }

    /// Ends the wait. The loader may go on once this has returned.
    pub async fn resume(mut self) {
        if let Some(resumed) = self.end() {
            let _ = resumed.await;
        }
    }

    fn end(&mut self) -> Option<JoinHandle<()>> {
        let load = self.load.take()?;
        let mut lenders = self.flight.lenders.lock();
        if let Some(at) = lenders.iter().position(|lender| Arc::ptr_eq(lender, &load)) {
            lenders.swap_remove(at);
        }
        self.flight.wake.notify_one();
        load.permit.resume()
    }
}

impl Drop for Lending {
    fn drop(&mut self) {
        self.end();
    }
}
