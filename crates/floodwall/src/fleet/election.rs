//! A leader with a checkpoint: one process of the fleet does a job, and says how far it has come.

use super::roll::{MEMORY, Record, Roll, Standing, TERM};
use crate::{
    clock::{ENDLESS, Micros, duration, micros},
    entry::new_token,
    error::{Error, ErrorKind, require},
    key::Name,
    names::check_label,
    store::{NoRedis, Store, read_board, replace_board},
};
use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};
use xxhash_rust::xxh3::xxh3_64;

const MAX_CHECKPOINT_BYTES: usize = 1 << 20;
/// A write fails only because another succeeded, and few processes write.
const ATTEMPTS: usize = 16;

/// How far a process has come with its job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    /// Whatever its peers and successors need, up to 1 MiB.
    pub data: Vec<u8>,
    /// An instant that goes with it. Each reader gets it on its own clock, by way of Redis's.
    pub as_of: Option<Instant>,
}

/// Another process that leads, assists, or did so within the last hour.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Peer {
    /// It stands for the same seat as this process.
    pub is_rival: bool,
    /// It leads its seat.
    pub is_leader: bool,
    /// It has not retired, and its term has not run out.
    pub is_live: bool,
    /// The last that it wrote.
    pub checkpoint: Checkpoint,
}

/// How an [`Election`] stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// This process leads its seat.
    pub is_leader: bool,
    /// Those of every seat. The one that wrote last comes first.
    pub peers: Vec<Peer>,
    /// For this long, this process has seen no outage, failover, flush or pause of its own.
    pub steady_for: Duration,
}

/// One process's part in choosing who does a job. Made by
/// [`Floodwall::election`](crate::Floodwall::election).
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), floodwall::Error> {
/// # let wall = floodwall::Floodwall::in_memory();
/// use floodwall::Checkpoint;
///
/// let mut election = wall.election("outbox", "orders")?;
/// let progress = Checkpoint { data: b"row 7".into(), as_of: None };
/// // Every process calls this about once a second.
/// if election.campaign(&progress).await?.is_leader { /* send some more rows */ }
/// election.retire(&progress).await?;
/// # Ok(()) }
/// ```
///
/// A term lasts 3 s. A leader that is paused for longer learns late that it was replaced, and a
/// failover can lose the last writes. So the job must bear being done twice, and being taken up
/// from an older checkpoint. No process can change another's checkpoint. With no Redis, the
/// process always leads and has no peers. While Redis is down, calls fail with
/// [`RedisDown`](ErrorKind::RedisDown).
pub struct Election {
    store: Arc<Store>,
    name: Name,
    id: u64,
    seat: u64,
    /// Which roll last answered, and how many links had been made by then.
    source: (u64, u64),
    answered_at: Micros,
    steady_since: Micros,
    /// Who was last seen to lead the seat.
    leader: Option<u64>,
    /// After an upset, that leader has until then to renew its term.
    defers_until: Micros,
}

impl Election {
    pub(crate) fn new(store: Arc<Store>, name: &str, seat: &str) -> Result<Self, Error> {
        check_label("name of an election", name)?;
        Ok(Self {
            name: store.coherence.namespace.election(name),
            id: new_token(),
            seat: xxh3_64(seat.as_bytes()),
            source: (0, 0),
            answered_at: -ENDLESS,
            steady_since: store.clock.now(),
            leader: None,
            defers_until: -ENDLESS,
            store,
        })
    }

    /// Takes the seat if it is free, or renews the term, and writes the checkpoint. If another
    /// process leads, it writes nothing.
    pub async fn campaign(&mut self, checkpoint: &Checkpoint) -> Result<Outcome, Error> {
        self.attend(Some((Standing::Leading, checkpoint))).await
    }

    /// Frees the seat, but stays live and writes the checkpoint, as during a handover.
    pub async fn assist(&mut self, checkpoint: &Checkpoint) -> Result<Outcome, Error> {
        self.attend(Some((Standing::Assisting, checkpoint))).await
    }

    /// Frees the seat, and leaves a last checkpoint. One with no data leaves nothing.
    pub async fn retire(&mut self, checkpoint: &Checkpoint) -> Result<Outcome, Error> {
        self.attend(Some((Standing::Gone, checkpoint))).await
    }

    /// Only reads.
    pub async fn observe(&mut self) -> Result<Outcome, Error> {
        self.attend(None).await
    }

    async fn attend(&mut self, wish: Option<(Standing, &Checkpoint)>) -> Result<Outcome, Error> {
        let fits = wish.is_none_or(|(_, it)| it.data.len() <= MAX_CHECKPOINT_BYTES);
        require(fits, "a checkpoint must be at most 1 MiB")?;
        match self.exchange(wish).await {
            Ok(outcome) => Ok(outcome),
            Err(NoRedis::InMemory) => Ok(Outcome {
                is_leader: matches!(wish, Some((Standing::Leading, _))),
                peers: Vec::new(),
                steady_for: duration(self.store.clock.now() - self.steady_since),
            }),
            Err(NoRedis::Down) if self.store.stop.is_cancelled() => Err(Error::shut_down()),
            Err(NoRedis::Down) => {
                self.answered_at = -ENDLESS;
                let message = "an election needs Redis, and it is down or refuses writes";
                Err(Error::new(ErrorKind::RedisDown, message))
            }
        }
    }

    async fn exchange(
        &mut self,
        wish: Option<(Standing, &Checkpoint)>,
    ) -> Result<Outcome, NoRedis> {
        for _ in 0..ATTEMPTS {
            let read = read_board(&self.store, &self.name).await?;
            // In this order, a pause between the two makes what is read older.
            let (instant, own_now) = (Instant::now(), self.store.clock.now());
            let now = own_now + read.offset;
            let mut roll = Roll::at(&read.bytes, now);
            let steady_for = self.note_answer(roll.born, own_now);
            let defers = own_now < self.defers_until;
            let wish = wish.filter(|(standing, _)| !(defers && *standing == Standing::Leading));
            let record = wish.map(|(standing, Checkpoint { data, as_of })| Record {
                id: self.id,
                seat: self.seat,
                standing,
                written_at: now,
                as_of: as_of.map(|as_of| now - micros(as_of.elapsed())),
                data: data.clone(),
            });
            if record.is_some_and(|record| roll.enter(record)) {
                let new = roll.encode(new_token());
                if !replace_board(&self.store, &self.name, &read, &new, MEMORY).await? {
                    continue;
                }
            }
            self.leader = roll.leader(self.seat).or(self.leader.filter(|_| defers));
            let is_leader = roll.leader(self.seat) == Some(self.id);
            let peer = |Record { seat, standing, as_of, data, .. }| Peer {
                is_rival: seat == self.seat,
                is_leader: standing == Standing::Leading,
                is_live: standing != Standing::Gone,
                checkpoint: Checkpoint {
                    data,
                    as_of: as_of.and_then(|as_of| instant.checked_sub(duration(now - as_of))),
                },
            };
            let others = roll.records.into_iter().filter(|record| record.id != self.id);
            let peers = others.map(peer).collect();
            return Ok(Outcome { is_leader, peers, steady_for: duration(steady_for) });
        }
        Err(NoRedis::Down)
    }

    /// Returns for how long Redis has been steady.
    fn note_answer(&mut self, born: u64, now: Micros) -> Micros {
        let (was_born, links) =
            std::mem::replace(&mut self.source, (born, self.store.links_made()));
        let is_lost = was_born != 0 && was_born != born;
        let is_relinked = links != self.source.1;
        if is_lost || is_relinked || now - self.answered_at > TERM {
            self.steady_since = now;
        }
        // The leader may have had no more chance to renew its term than we had to read it.
        let has_failed = self.answered_at == -ENDLESS;
        if (is_lost || is_relinked || has_failed) && self.leader.is_some_and(|id| id != self.id) {
            self.defers_until = now + TERM;
        }
        self.answered_at = now;
        now - self.steady_since
    }
}

impl fmt::Debug for Election {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Election").finish_non_exhaustive()
    }
}
