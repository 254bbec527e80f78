//! Reads that share a round trip.
//!
//! There is no timer. A read is sent at once if the link has a sender free, and otherwise joins the
//! batch that the next free sender takes.

mod batch;
mod limit;
mod pending;

pub(super) use limit::BatchLimit;
pub(crate) use pending::{PendingRead, Reply};

use super::link::Link;
use batch::Batch;
use foldhash::fast::RandomState;
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};
use tokio::sync::Notify;

/// With two batches in flight, Redis serves one while this process decodes the other.
const SENDERS: usize = 2;

#[derive(Default)]
struct Unsent {
    batches: VecDeque<Batch>,
    last_len: usize,
    /// How many keys have lately been wanted at once.
    crowd: usize,
    closed: bool,
}

impl Unsent {
    fn take(&mut self, in_flight: &AtomicUsize) -> Option<Batch> {
        let batch = self.batches.pop_front()?;
        self.last_len = batch.ends.len();
        self.crowd =
            (self.crowd - self.crowd.div_ceil(8)).max(self.last_len + in_flight.load(Relaxed));
        Some(batch)
    }

    /// A batch of this size leaves at once, so that Redis serves one half of the crowd while the
    /// other half decodes.
    fn half_crowd(&self) -> usize {
        (self.crowd / SENDERS).max(8)
    }

    fn is_gathering(&self) -> bool {
        self.last_len > 2
            && self.batches.front().is_some_and(|batch| batch.ends.len() < self.half_crowd())
    }
}

#[derive(Default)]
pub(super) struct Reader {
    unsent: Mutex<Unsent>,
    hasher: RandomState,
    ready: Notify,
    /// In keys.
    in_flight: AtomicUsize,
}

impl Reader {
    pub fn start(link: &Arc<Link>) {
        for _ in 0..SENDERS {
            tokio::spawn(send_batches(link.clone()));
        }
    }
}

async fn send_batches(link: Arc<Link>) {
    loop {
        let batch = {
            let mut unsent = link.reader.unsent.lock();
            match unsent.take(&link.reader.in_flight) {
                None if !link.pulse.is_alive() => return unsent.closed = true,
                batch => batch,
            }
        };
        if let Some(batch) = batch {
            batch.send(&link).await;
            continue;
        }
        tokio::select! {
            biased;
            () = link.reader.ready.notified() => {}
            _ = link.pulse.failed() => {}
        }
        // The first of the last batch's callers is back. The others are about to be.
        if link.reader.unsent.lock().is_gathering() {
            tokio::task::yield_now().await;
        }
    }
}
