//! The entry protocol: read, claim, renew, fill, invalidate and replay.
//!
//! The layers above see no stored bytes, no server's clock and no `Option` of Redis. A step that
//! has to go without Redis says why, as a [`NoRedis`].

mod address;
mod board;
mod context;
mod copies;
mod delivery;
mod inspect;
mod invalidate;
mod lease;
mod ledger;
mod log;
mod mailbox;
mod page;
mod pages;
mod read;
mod refresh;
mod remote;
mod removal;
mod restarts;
mod since_load;
mod tokens;
mod upkeep;
mod values;

pub use inspect::{EntryState, Inspection};

pub(crate) use address::{Address, Keyspace};
pub(crate) use board::{read_board, replace_board};
pub(crate) use context::{Context, SILENCE, Version};
pub(crate) use copies::{Copies, Evidence, Loaded};
pub(crate) use inspect::inspect;
pub(crate) use lease::{Claim, Filled, Plan, keep_leases};
pub(crate) use ledger::{LedgerView, Report, Request, SETTLE, SHARE_LEASE, send_report};
pub(crate) use mailbox::{
    Mailbox, NextLetter, Posted, delete_parcel, get_parcel, post, put_parcel,
};
pub(crate) use page::{KeyHash, PAGES, Page};
pub(crate) use pages::{Pages, Setback, View};
pub(crate) use read::{EntryRead, FillId, Occupant, PendingEntry, Purpose, SeenMissing};
pub(crate) use refresh::make_due;
pub(crate) use since_load::SinceLoad;
pub(crate) use values::{Of, Values};

use crate::{
    clock::{Clock, Micros},
    coherence::{Coherence, News, TagTable},
    error::{Error, ErrorKind},
    key::Name,
    names::Namespace,
    redis::{self, Endpoint, Redis, Unavailable},
    stats::RedisHealth,
};
use pages::Passes;
use remote::Remote;
use removal::Removal;
use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio_util::sync::CancellationToken;
use upkeep::Follower;

/// Why a step went without Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NoRedis {
    /// There is none, so what this process knows is the whole truth.
    InMemory,
    /// It did not answer, refused, or has yet to get an invalidation of the key from this process.
    Down,
}

impl From<Unavailable> for NoRedis {
    fn from(_: Unavailable) -> Self {
        Self::Down
    }
}

/// What all the caches of a process keep their entries in.
pub(crate) struct Store {
    pub clock: Clock,
    pub coherence: Arc<Coherence>,
    remote: Option<Remote>,
    pub lease: Micros,
    /// Local tags, of entries too, that an invalidation revokes and a `refresh` does not.
    undeleted: TagTable,
    passes: Passes,
    pub stop: CancellationToken,
}

struct RevokeOnDrop<'a>(&'a TagTable, &'a [Name]);

impl Drop for RevokeOnDrop<'_> {
    fn drop(&mut self) {
        self.0.revoke_all(self.1);
    }
}

impl Store {
    pub fn in_memory(lease: Micros, stop: CancellationToken) -> Self {
        let (clock, coherence) = (Clock::pausable(), Coherence::new(Namespace::in_memory()).into());
        Self {
            clock,
            coherence,
            remote: None,
            lease,
            undeleted: TagTable::default(),
            passes: Passes::default(),
            stop,
        }
    }

    /// Fails only if Redis rejects us. Its tasks run until `stop`.
    pub async fn connect(
        endpoint: Endpoint,
        settings: redis::Settings,
        lease: Micros,
        stop: CancellationToken,
    ) -> Result<Self, Error> {
        let coherence = Arc::new(Coherence::new(settings.namespace.clone()));
        let log = Arc::new(log::Log::new(settings.namespace.clone(), coherence.voidings.clone()));
        let follower = Arc::new(Follower { coherence: coherence.clone(), log: log.clone() });
        let redis = Redis::connect(endpoint, settings, follower, coherence.marks.clone(), &stop);
        let remote = Remote { redis: redis.await?, coherence: coherence.clone(), log };
        upkeep::start(&remote, &stop);
        let (clock, remote) = (remote.redis.clock, Some(remote));
        Ok(Self {
            clock,
            coherence,
            remote,
            lease,
            undeleted: TagTable::default(),
            passes: Passes::default(),
            stop,
        })
    }

    /// With `?` on this and on each command, a step fails with the right [`NoRedis`].
    #[inline]
    fn remote(&self) -> Result<&Remote, NoRedis> {
        self.remote.as_ref().ok_or(NoRedis::InMemory)
    }

    #[inline]
    fn redis(&self) -> Result<&Redis, NoRedis> {
        Ok(&self.remote()?.redis)
    }

    /// Whether other processes share the entries.
    pub fn is_shared(&self) -> bool {
        self.remote().is_ok()
    }

    pub fn take_certificates(&self, from: &Endpoint) {
        if let Ok(redis) = self.redis() {
            redis.endpoint.take_certificates(from);
        }
    }

    pub fn keyspace(&self, cache: &str, max_key_bytes: usize) -> Keyspace {
        Keyspace::new(self.coherence.namespace.clone(), cache, max_key_bytes)
    }

    pub async fn invalidate(&self, names: &[Name]) -> Result<(), Error> {
        self.remove(names, Removal::Delete).await
    }

    async fn remove(&self, names: &[Name], removal: Removal) -> Result<(), Error> {
        let deleted = if removal == Removal::Delete { names } else { &[] };
        // In this order, a `refresh` that still finds a copy has taken the tags that are revoked.
        let drop_copies = || {
            self.coherence.changed(names.iter().map(|name| &name[..]), News::Invalidation);
            self.undeleted.revoke_all(deleted);
        };
        let Some(remote) = self.remote.as_ref().filter(|_| !self.stop.is_cancelled()) else {
            drop_copies();
            return if self.is_shared() { Err(Error::shut_down()) } else { Ok(()) };
        };
        // Copies go once more when the send ends or is cancelled, since a read may have made another.
        let _revoked = RevokeOnDrop(&self.undeleted, deleted);
        let message = "Redis did not take the invalidation; it holds in this process and is queued for replay";
        let delivered = invalidate::send(remote, names, removal, drop_copies).await;
        delivered.map_err(|_| Error::new(ErrorKind::Undelivered, message))
    }

    pub fn health(&self) -> RedisHealth {
        self.redis().map_or(RedisHealth::NotUsed, Redis::health)
    }

    /// Changes whenever a primary gets a new link.
    pub fn links_made(&self) -> u64 {
        self.coherence.links_made.load(Relaxed)
    }

    pub fn undelivered(&self) -> usize {
        self.remote().map_or(0, |remote| remote.log.undelivered_count())
    }

    /// Unlike [`Self::undelivered`], it counts a flush that may turn out to need a replay.
    pub fn has_backlog(&self) -> bool {
        self.remote().is_ok_and(|remote| remote.log.backlog() > 0)
    }

    pub async fn check(&self) -> Result<Vec<String>, Error> {
        let Ok(redis) = self.redis() else { return Ok(Vec::new()) };
        redis::check(redis, remote::TRIALS).await
    }

    /// As [`redis::await_replicas`].
    pub async fn await_replicas(&self, patience: Duration) -> (usize, bool) {
        let Ok(redis) = self.redis() else { return (0, false) };
        redis::await_replicas(redis, patience).await
    }

    /// Has Redis forget the missing keys that this process read.
    pub async fn sweep(&self) {
        if let Ok(redis) = self.redis() {
            redis::sweep(redis).await;
        }
    }
}
