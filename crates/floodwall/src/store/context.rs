//! The part of a cache that does not depend on its key and value types.

use super::{Address, Store, address::Keyspace, invalidate, tokens::Reuse};
use crate::{
    boxed,
    cached::{Cached, Source},
    clock::{Clock, Micros, SECOND, duration},
    coherence::{Coherence, Marks},
    entry::Schema,
    error::{BoxError, Error, ErrorKind},
    key::Name,
    policy::{Lag, Policy},
    redis::Redis,
    stats::{Count, Counters},
    trust::{TagCopies, Validities},
};
use arc_swap::{ArcSwap, Guard};
use futures_util::FutureExt;
use std::{
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

/// A version that has neither announced itself nor written for this long is gone.
pub(crate) const SILENCE: Micros = 3 * SECOND;

/// Each version that runs says so in Redis, and what a silent one left is taken over.
#[derive(Clone, Copy)]
pub(crate) enum Version {
    Entries(Schema),
    Filter(u32),
}

pub(crate) struct Context {
    pub clock: Clock,
    pub name: String,
    policy: ArcSwap<Policy>,
    pub lag: Lag,
    pub counters: Counters,
    pub keys: Keyspace,
    pub marks: Marks,
    pub(super) store: Arc<Store>,
    pub(super) coherence: Arc<Coherence>,
    pub validities: Validities,
    /// Turns to send a large value to Redis.
    pub uploads: Semaphore,
    /// Tags or groups of the user's.
    pub has_tags: bool,
    // These follow from the policy, and spare a Redis hit a look at it.
    has_local_tier: AtomicBool,
    /// `wait_timeout` is so long that one batch of reads cannot use it up.
    pub(super) outwaits_redis: AtomicBool,
    warned_unstorable: AtomicBool,
}

impl Context {
    pub fn new(store: Arc<Store>, name: String, policy: Policy, has_tags: bool) -> Self {
        let coherence = store.coherence.clone();
        let context = Self {
            clock: store.clock,
            counters: Counters::new(&name, store.clock),
            lag: Lag::new(),
            keys: store.keyspace(&name, policy.max_key_bytes),
            marks: coherence.marks.clone(),
            validities: Validities::new(),
            uploads: Semaphore::new(4),
            has_tags,
            has_local_tier: false.into(),
            outwaits_redis: false.into(),
            warned_unstorable: false.into(),
            name,
            policy: ArcSwap::default(),
            store,
            coherence,
        };
        context.set_policy(policy);
        context
    }

    /// A thread has few quick guards, so do not hold one across an `await` on a common path.
    #[inline]
    pub fn policy(&self) -> Guard<Arc<Policy>> {
        self.policy.load()
    }

    pub fn set_policy(&self, policy: Policy) {
        if policy.max_lag.is_some() {
            self.coherence.voidings.expect_clears(&self.keys.clear_tag);
        }
        self.lag.set_max(policy.max_lag);
        self.keys.set_max_key_bytes(policy.max_key_bytes);
        self.has_local_tier.store(policy.local_max_bytes > 0, Relaxed);
        let outwaits = |redis: &Redis| policy.wait_timeout >= 3 * redis.longest_wait();
        self.outwaits_redis.store(self.store.redis().is_ok_and(outwaits), Relaxed);
        self.policy.store(policy.into());
    }

    /// There is no local tier, and no tag of the user's.
    #[inline]
    pub(super) fn reads_uncopied(&self) -> bool {
        !self.has_local_tier.load(Relaxed) && !self.has_tags
    }

    pub fn now(&self) -> Micros {
        self.clock.now()
    }

    /// How to read tags, given whether a local copy of one will do.
    #[inline]
    pub(super) fn reuse(&self, copy_will_do: bool) -> Reuse {
        match (self.has_local_tier.load(Relaxed), copy_will_do) {
            (false, _) => Reuse::Nothing,
            (_, true) => Reuse::Copies,
            (_, false) => Reuse::Recheck,
        }
    }

    /// Local tags that end when any spelling of the key, or of one of its tags, is invalidated.
    pub fn family_tags(&self, address: &Address) -> TagCopies {
        self.coherence.tags.local(address.split_tags().1)
    }

    /// Sends the invalidations that are queued for one entry and its tags, ahead of the rest.
    /// Returns whether Redis can now be asked about the entry.
    pub async fn catch_up(&self, address: &Address) -> bool {
        let Ok(remote) = self.store.remote() else { return false };
        boxed(|| invalidate::catch_up(remote, address.names())).await
    }

    fn name_of(&self, version: Version) -> Name {
        let (namespace, cache) = (&self.coherence.namespace, &self.name);
        match version {
            Version::Entries(Schema { version, codec }) => namespace.running(cache, version, codec),
            Version::Filter(version) => namespace.running(cache, version, "filter"),
        }
    }

    pub async fn keep_announcing(self: Arc<Self>, version: Version) {
        let (Ok(remote), name) = (self.store.remote(), self.name_of(version)) else { return };
        loop {
            sleep(duration(SILENCE / 3)).await;
            let _ = remote.announce(&name, SILENCE).await;
        }
    }

    /// Whether `ours` may overwrite what `theirs` wrote at `written_at`. It announces itself first,
    /// so the other never takes it back, even if that is release 0.1, which leaves others' alone.
    pub async fn succeeds(&self, ours: Version, theirs: Version, written_at: Micros) -> bool {
        let Ok(remote) = self.store.remote() else { return false };
        let (redis, theirs) = (&remote.redis, self.name_of(theirs));
        written_at + SILENCE <= self.now()
            && redis.read(&theirs).complete(redis, &theirs).await.is_ok_and(|it| it.bytes.is_none())
            && remote.announce(&self.name_of(ours), SILENCE).await.is_ok()
    }

    pub(super) fn count_unstorable(&self, error: &dyn Display) {
        self.counters.add(Count::Unstorable);
        if !self.warned_unstorable.swap(true, Relaxed) {
            tracing::warn!(cache = self.name, %error, "a value was not stored in Redis, so each process loads it for itself");
        }
    }

    /// Counts an answer, and gives it the form that callers get.
    pub fn served<V>(
        &self,
        value: Option<Arc<V>>,
        source: Source,
        stale: bool,
        age: Micros,
    ) -> Option<Cached<V>> {
        if stale {
            self.counters.add(Count::Stale);
        }
        Some(Cached::shared(value?, source, stale, age))
    }

    /// Holds a call to `wait_timeout`.
    pub fn in_time<T>(
        &self,
        call: impl Future<Output = Result<T, Error>>,
    ) -> impl Future<Output = Result<T, Error>> {
        self.in_time_from(self.clock.coarse(), call)
    }

    /// The same for one that `began` at that coarse time.
    pub fn in_time_from<T>(
        &self,
        began: Micros,
        call: impl Future<Output = Result<T, Error>>,
    ) -> impl Future<Output = Result<T, Error>> {
        let left = self.policy().wait_timeout - (self.clock.coarse() - began);
        timeout(duration(left), call).map(|ended| ended.unwrap_or_else(|_| Err(self.late())))
    }

    pub fn late(&self) -> Error {
        let waited = duration(self.policy().wait_timeout);
        let message =
            format!("cache `{}` had no answer within `wait_timeout` ({waited:?})", self.name);
        Error::new(ErrorKind::WaitTimeout, message)
    }

    pub fn load_failed(&self, cause: BoxError) -> Error {
        let message = format!("the loader of cache `{}` failed", self.name);
        Error::caused_by(ErrorKind::Load, message, cause)
    }

    pub fn no_loader(&self) -> Error {
        let message = format!("cache `{}` has no loader; load with `get_with`", self.name);
        Error::new(ErrorKind::NoLoader, message)
    }

    pub fn busy(&self) -> Error {
        let message = format!("someone else is loading this key of cache `{}`", self.name);
        Error::new(ErrorKind::Busy, message)
    }

    pub fn redis_down(&self) -> Error {
        let message =
            format!("cache `{}` needs Redis for this, and it is down or refuses writes", self.name);
        Error::new(ErrorKind::RedisDown, message)
    }
}
