//! Reads that share a round trip.
//!
//! There is no timer. A read is sent at once if the link has a sender free, and otherwise joins the
//! batch that the next free sender takes.

use super::{Answer, Redis, Unavailable, link::Link};
use crate::{
    clock::Micros,
    trust::{LAPSED, Voucher},
};
use foldhash::fast::RandomState;
use hashbrown::{HashTable, hash_table::Entry};
use parking_lot::Mutex;
use redis::Value;
use std::{
    collections::VecDeque,
    hash::BuildHasher,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread::ThreadId,
};
use tokio::sync::{Notify, SetOnce};

/// With two batches in flight, Redis serves one while this process decodes the other.
const SENDERS: usize = 2;
const MAX_KEYS: usize = 1024;
/// Replies are kept near this size, or large values would run a batch into `redis_timeout`.
const TARGET_BYTES: usize = 4 << 20;

const WORTH_OPTING_OUT: usize = 8;

type Outcome = Arc<SetOnce<Result<Answer, Unavailable>>>;

#[derive(Default)]
struct Batch {
    names: Vec<u8>,
    ends: Vec<usize>,
    /// Callers of one key share its place.
    places: HashTable<u32>,
    outcome: Outcome,
    /// The thread that queued every key so far, if one did.
    only_thread: Option<ThreadId>,
    /// Whether anyone wants a push when one of these keys changes.
    tracked: bool,
    /// The place of the last key that was queued beside another.
    companion: u32,
}

fn this_thread() -> ThreadId {
    thread_local!(static ID: ThreadId = std::thread::current().id());
    ID.with(|id| *id)
}

fn name_at<'a>(names: &'a [u8], ends: &[usize], place: u32) -> &'a [u8] {
    let place = place as usize;
    &names[place.checked_sub(1).map_or(0, |before| ends[before])..ends[place]]
}

impl Batch {
    fn with_room_for(keys: usize) -> Self {
        Self {
            names: Vec::with_capacity(32 * keys),
            ends: Vec::with_capacity(keys),
            places: HashTable::with_capacity(keys),
            outcome: Outcome::default(),
            only_thread: Some(this_thread()),
            ..Self::default()
        }
    }

    fn add(&mut self, name: &[u8], hasher: &RandomState) -> usize {
        self.only_thread.take_if(|thread| *thread != this_thread());
        let Self { names, ends, places, .. } = self;
        let rehash = |&place: &u32| hasher.hash_one(name_at(names, ends, place));
        match places.entry(
            hasher.hash_one(name),
            |&place| name_at(names, ends, place) == name,
            rehash,
        ) {
            Entry::Occupied(place) => *place.get() as usize,
            Entry::Vacant(place) => {
                place.insert(ends.len() as u32);
                names.extend_from_slice(name);
                ends.push(names.len());
                ends.len() - 1
            }
        }
    }

    /// Every entry of a cache has the same companion, so it is seldom hashed.
    fn add_companion(&mut self, name: &[u8], hasher: &RandomState) -> usize {
        if name_at(&self.names, &self.ends, self.companion) != name {
            self.companion = self.add(name, hasher) as u32;
        }
        self.companion as usize
    }

    async fn send(self, link: &Link) {
        struct InFlight<'a>(&'a AtomicUsize, usize);
        impl Drop for InFlight<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(self.1, Relaxed);
            }
        }
        link.reader.in_flight.fetch_add(self.ends.len(), Relaxed);
        let in_flight = InFlight(&link.reader.in_flight, self.ends.len());
        let was_alive = link.pulse.is_alive();
        let outcome = self.fetch(link).await;
        if was_alive {
            link.batch_limit.learn(self.ends.len(), &outcome);
        }
        drop(in_flight);
        let _ = self.outcome.set(outcome);
    }

    async fn fetch(&self, link: &Link) -> Result<Answer, Unavailable> {
        let names =
            (0..self.ends.len() as u32).map(|place| name_at(&self.names, &self.ends, place));
        let mut commands = redis::pipe();
        // Even one Cluster node refuses an `MGET` across slots.
        if link.facts.cluster || self.ends.len() == 1 {
            names.for_each(|name| _ = commands.cmd("GET").arg(name));
            return link.send(&commands).await;
        }
        let mut mget = redis::Cmd::with_capacity(self.ends.len() + 1, self.names.len() + 4);
        mget.arg("MGET");
        names.for_each(|name| _ = mget.arg(name));
        // Tracking a key costs Redis more than reading it.
        let untracked = !self.tracked && link.facts.tracking && self.ends.len() >= WORTH_OPTING_OUT;
        if untracked {
            commands.cmd("CLIENT").arg("CACHING").arg("NO");
        }
        let mut answer = link.send(commands.add_command(mget)).await?;
        if untracked {
            answer.voucher = Voucher::Until(LAPSED);
        }
        match answer.values.pop() {
            Some(Value::Array(values)) => Ok(Answer { values, ..answer }),
            _ => Err(Unavailable),
        }
    }
}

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

/// How many keys a batch may have. It outlives links, so a batch that timed out is not repeated.
pub(super) struct BatchLimit(AtomicUsize);

impl Default for BatchLimit {
    fn default() -> Self {
        Self(256.into())
    }
}

impl BatchLimit {
    fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    fn set(&self, keys: usize) {
        self.0.store(keys.clamp(1, MAX_KEYS), Relaxed);
    }

    fn learn(&self, keys: usize, outcome: &Result<Answer, Unavailable>) {
        let Ok(answer) = outcome else {
            return self.set(self.get().min(keys.div_ceil(8).max(2)));
        };
        let bytes: usize = answer.values.iter().filter_map(bytes_of).map(<[u8]>::len).sum();
        // A few small values say little about the next thousand, so growth is gradual.
        self.set((keys * TARGET_BYTES / bytes.max(1)).min(self.get() + keys));
    }
}

fn bytes_of(value: &Value) -> Option<&[u8]> {
    match value {
        Value::BulkString(bytes) => Some(bytes),
        _ => None,
    }
}

/// A read that has its place in a batch, if its node has a link.
pub(crate) struct PendingRead {
    place: Option<(Outcome, usize)>,
    /// Set until the batch that this read opened has been handed to a sender.
    opened: Option<Arc<Link>>,
    /// Set if this read made its batch large enough to leave.
    filled: Option<Arc<Link>>,
    prompt: bool,
}

impl PendingRead {
    const UNQUEUED: Self = Self { place: None, opened: None, filled: None, prompt: true };

    /// Queues `name`, and a `companion` in the same batch.
    #[inline]
    pub(super) fn queue(
        link: Option<&Arc<Link>>,
        name: &[u8],
        companion: Option<&[u8]>,
        tracked: bool,
    ) -> (Self, Self) {
        let (mut read, mut beside) = (Self::UNQUEUED, Self::UNQUEUED);
        let Some(link) = link else { return (read, beside) };
        let mut unsent = link.reader.unsent.lock();
        if unsent.closed {
            return (read, beside);
        }
        if unsent.batches.back().is_none_or(|batch| batch.ends.len() >= link.batch_limit.get()) {
            let batch = Batch::with_room_for(unsent.last_len);
            unsent.batches.push_back(batch);
            read.opened = Some(link.clone());
        }
        read.prompt = unsent.batches.len() <= 2 * SENDERS;
        let (half_crowd, hasher) = (unsent.half_crowd(), &link.reader.hasher);
        if let Some(batch) = unsent.batches.back_mut() {
            let before = batch.ends.len();
            batch.tracked |= tracked;
            read.place = Some((batch.outcome.clone(), batch.add(name, hasher)));
            beside.place =
                companion.map(|name| (batch.outcome.clone(), batch.add_companion(name, hasher)));
            read.filled =
                (before < half_crowd && half_crowd <= batch.ends.len()).then(|| link.clone());
        }
        (read, beside)
    }

    /// Separate from queueing, so that all the keys of one call get into one batch.
    pub fn send(&mut self) {
        self.opened.take().inspect(|link| link.reader.ready.notify_one());
    }

    /// A caller that is alone on an idle link sends its own batch, which saves two task switches.
    /// Nothing is awaited between queueing and this, so a batch that one thread filled holds only
    /// this caller's keys, and cancelling it harms no one.
    fn take_own_batch(&mut self) -> Option<(Arc<Link>, Batch)> {
        let (reader, (outcome, _)) = (&self.opened.as_ref()?.reader, self.place.as_ref()?);
        let mut unsent = reader.unsent.lock();
        let own =
            |batch: &&Batch| Arc::ptr_eq(&batch.outcome, outcome) && batch.only_thread.is_some();
        let quiet = unsent.last_len <= unsent.batches.front().filter(own)?.ends.len()
            && reader.in_flight.load(Relaxed) == 0;
        let batch = if quiet { unsent.take(&reader.in_flight)? } else { return None };
        drop(unsent);
        Some((self.opened.take()?, batch))
    }

    /// Whether it has so few batches before it that it arrives within three of the longest waits.
    pub fn is_prompt(&self) -> bool {
        self.prompt
    }

    /// Waits for its batch.
    pub async fn arrive(&mut self) {
        if let Some(own) = self
            .take_own_batch()
            .map(|(link, batch)| Box::pin(async move { batch.send(&link).await }))
        {
            own.await;
        }
        self.send();
        self.filled.take().inspect(|link| link.reader.ready.notify_one());
        if let Some((outcome, _)) = &self.place {
            outcome.wait().await;
        }
    }

    /// `None` until it has arrived, and if its batch failed or it was redirected.
    #[inline]
    pub fn reply(&self) -> Option<Reply<'_>> {
        let (outcome, place) = self.place.as_ref()?;
        let answer = outcome.get()?.as_ref().ok()?;
        let value = answer
            .values
            .get(*place)
            .filter(|value| matches!(value, Value::BulkString(_) | Value::Nil))?;
        Some(Reply { bytes: bytes_of(value), voucher: &answer.voucher, offset: answer.offset })
    }

    /// Waits for the reply, and asks again after a redirect or a change of link.
    pub async fn complete(&mut self, redis: &Redis, name: &[u8]) -> Result<Reply<'_>, Unavailable> {
        self.arrive().await;
        if self.reply().is_none() {
            let mut answer = Box::pin(redis.run(name, |calls| _ = calls.command("GET"))).await?;
            answer.values = vec![
                answer.values.pop().filter(|value| bytes_of(value).is_some()).unwrap_or(Value::Nil),
            ];
            self.place = Some((Arc::new(SetOnce::new_with(Some(Ok(answer)))), 0));
        }
        self.reply().ok_or(Unavailable)
    }
}

impl Drop for PendingRead {
    fn drop(&mut self) {
        self.send();
    }
}

/// One key's part of a batch's answer.
#[derive(Clone, Copy)]
pub(crate) struct Reply<'a> {
    pub bytes: Option<&'a [u8]>,
    pub voucher: &'a Voucher,
    /// How far the server's clock is ahead of ours.
    pub offset: Micros,
}
