//! A load's right to its entry: planned from a read, claimed, renewed, and ended by a fill.

use super::{
    Address, Context, EntryRead, NoRedis, SeenMissing,
    remote::{FILL, Remote, milliseconds},
    tokens::{PendingTags, Reuse, Tokens},
    values::Encoded,
};
use crate::{
    boxed,
    clock::{ENDLESS, Micros, duration},
    entry::{HEADER_LEN, Header, ID_AT, LEASE_AT, State, Times, lease_token},
    policy::Verdict,
    redis::{Answer, Calls, LARGE, Replies, Unavailable, announce_size},
    stats::Count,
    trust::{EntryVersion, ReadTrust, TagCopies},
};
use futures_util::future::join_all;
use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};
use xxhash_rust::xxh3::xxh3_64;

/// How a load is to be made.
pub(crate) enum Plan {
    /// Under the lease. The number is how far Redis's clock is ahead of ours.
    Lease(Takeover, Micros),
    /// For this process alone. The result holds while the entry keeps its id.
    Private(Proof),
    Alone(NoRedis),
}

/// How to take a lease, given what the key held.
pub(crate) enum Takeover {
    /// The key is thought to be missing. No script is needed.
    Create,
    /// It must still start with `seen`. Others go on reading its value if the header is `kept`.
    Of { seen: Vec<u8>, kept: Option<Header>, after_failure: bool },
}

/// Redis's word for a loaded value.
pub(crate) struct Proof {
    id: u64,
    pub(super) trust: Option<ReadTrust>,
    pub(super) tags: Option<TagCopies>,
    pub version: Option<EntryVersion>,
    /// A copy may be kept while the flight's count of news is this.
    pub news: u64,
    /// Redis has the entry but not the value.
    pub private: bool,
}

impl Proof {
    fn new(id: u64, trust: Option<ReadTrust>, news: u64, private: bool) -> Self {
        Self { id, trust, tags: None, version: None, news, private }
    }

    fn under(self, tokens: &Tokens) -> Self {
        let version = tokens.stamp.map(|stamp| EntryVersion { id: self.id, stamp });
        Self { version, tags: tokens.copies.clone(), ..self }
    }
}

impl Plan {
    pub fn create(missing: SeenMissing) -> Self {
        Self::Lease(Takeover::Create, missing.offset)
    }

    /// For a key that no one has read. `None` unless Redis would take its claim now.
    pub fn guess(cache: &Context, address: &Address) -> Option<Self> {
        let Remote { redis, log, .. } = cache.store.remote().ok()?;
        log.epoch(address.names())?;
        Some(Self::Lease(Takeover::Create, redis.offset_if_writable(&address.name)?))
    }

    /// `decodes` says that this process could use the entry's value.
    pub fn take_over(read: &EntryRead, decodes: bool) -> Self {
        // The id and stamp are not compared, or under steady `refresh` no one would win.
        let seen = read.reply.bytes.unwrap_or_default().iter().copied().take(ID_AT).collect();
        let kept = read.header.filter(|_| decodes && matches!(read.verdict, Verdict::Ours(..)));
        let how = Takeover::Of { seen, kept, after_failure: read.has_unfinished_load() };
        Self::Lease(how, read.reply.offset)
    }

    /// `news` is the flight's count from before the read.
    pub fn private(read: &EntryRead, news: u64) -> Self {
        let id = read.header.map_or(0, |header| header.id);
        Self::Private(Proof::new(id, Some(read.reply.trust.clone()), news, true))
    }

    /// `None` if the entry has changed since it was read.
    pub async fn claim<'a>(
        self,
        cache: &'a Context,
        address: &Arc<Address>,
    ) -> Result<Option<Claim<'a>>, NoRedis> {
        let (remote, lifetime) =
            (cache.store.remote(), cache.policy().tag_lifetime(prolongs_tags(cache, address)));
        let tokens = async || {
            let tokens = Tokens::ensure(remote?, &address.tags, lifetime, cache.reuse(true));
            Ok::<_, NoRedis>(tokens.await?.of_entry(&address.name))
        };
        Ok(match self {
            Self::Alone(why) => Some(Claim::Alone(why)),
            Self::Private(proof) => Some(Claim::Private(proof.under(&tokens().await?))),
            Self::Lease(how, offset) => {
                let token = lease_token(matches!(how, Takeover::Of { after_failure: true, .. }));
                let keeps_value = matches!(how, Takeover::Of { kept: Some(_), .. });
                let (remote, address, tokens) = (remote?, address.clone(), tokens().await?);
                let lease = Lease { cache, remote, address, tokens, token, keeps_value, offset };
                lease.acquire(how).await?.then_some(Claim::Lease(lease))
            }
        })
    }
}

/// Whether the tags get their full life only once there is a value. Otherwise every junk key would
/// leave one behind: for good, or long after its own entry.
fn prolongs_tags(cache: &Context, address: &Address) -> bool {
    cache.policy().keeps_for_ever() || !address.forms.is_empty() || !address.groups().is_empty()
}

/// The right to load.
pub(crate) enum Claim<'a> {
    Lease(Lease<'a>),
    Private(Proof),
    Alone(NoRedis),
}

/// What a loaded value rests on.
pub(crate) enum Filled {
    Proven(Proof),
    /// It lost its lease, and the entry has an older or newer value.
    Refused,
    /// It lost its lease, and no older value is left either.
    Emptied,
    Alone(NoRedis),
}

impl Claim<'_> {
    /// The key's moment under `refresh_every`. It is on Redis's clock, so every process agrees.
    pub fn phase(&self, address: &Address) -> Micros {
        let offset = if let Self::Lease(lease) = self { lease.offset } else { 0 };
        (xxh3_64(&address.name) >> 8) as Micros - offset
    }

    /// Stores the entry, if its lease still stands. `news` is the flight's count.
    pub async fn fill(self, entry: Encoded, times: Times, news: &AtomicU64) -> Filled {
        match self {
            Self::Lease(lease) => lease.fill(entry, times, news).await,
            Self::Private(proof) => Filled::Proven(proof),
            Self::Alone(why) => Filled::Alone(why),
        }
    }

    /// For a result that has no lifetime: a bare header takes the place of the older value.
    pub async fn fill_with_nothing(self) {
        let Self::Lease(mut lease) = self else { return };
        // Should Redis refuse the header, the older value must go with the lease.
        lease.keeps_value = false;
        let (bytes, state) = (vec![0; HEADER_LEN], State::Unstorable);
        let entry = Encoded { weight: 0, bytes, state, may_be_stale: false };
        let times = lease.cache.policy().unstored_times(lease.cache.now());
        lease.fill(entry, times, &0.into()).await;
    }

    /// Ends the lease with no result. That of a load that `failed` is left in place, so that the
    /// next holder can tell waiters that it was not voided. If Redis is down, it runs out.
    pub async fn abandon(self, failed: bool) {
        let Self::Lease(lease) = self else { return };
        if failed {
            lease.patch(LEASE_AT + 8, &[0; 8], ENDLESS).await
        } else {
            lease.release().await
        }
    }
}

/// A lock in Redis lasts one `lease`, and its holder renews it. So it ends soon after a crash.
/// This ends with the first error of `renew`. It is raced against the work that the lock is for,
/// so that no renewal can outlive that work.
pub(super) async fn keep_renewing<E, F: Future<Output = Result<(), E>>>(
    lease: Micros,
    renew: impl Fn() -> F,
) -> E {
    loop {
        tokio::time::sleep(duration(lease / 3)).await;
        if let Err(lost) = renew().await {
            return lost;
        }
    }
}

/// Renews the leases among `claims`, for as long as it is polled.
pub(crate) async fn keep_leases(cache: &Context, claims: &[Claim<'_>]) -> Infallible {
    let renew_all = || async {
        let renewals = claims.iter().filter_map(|claim| match claim {
            Claim::Lease(lease) => Some(lease.renew()),
            _ => None,
        });
        join_all(renewals).await.into_iter().collect()
    };
    keep_renewing(cache.store.lease, renew_all).await
}

pub(crate) struct Lease<'a> {
    cache: &'a Context,
    remote: &'a Remote,
    address: Arc<Address>,
    /// Those of the tags, from before the load.
    tokens: Tokens,
    token: u64,
    keeps_value: bool,
    offset: Micros,
}

impl Lease<'_> {
    async fn acquire(&self, how: Takeover) -> Answer<bool> {
        let (Self { cache, remote, .. }, name) = (self, &self.address.name);
        let (lease, lifetime) = (self.token, cache.store.lease);
        let bare = Header::lease_only(lease, cache.now() + lifetime, cache.policy().schema);
        // With the stamp, which a `refresh` during the load moves to the new tokens.
        let header = Header { stamp: self.tokens.stamp.unwrap_or(0), ..bare }.encode(self.offset);
        match how {
            Takeover::Create => {
                let arguments = (&header, "NX", "PX", milliseconds(lifetime));
                let create = |calls: &mut Calls| _ = calls.command("SET").arg(arguments);
                remote.redis.attempt(name, create).await
            }
            Takeover::Of { seen, kept: None, .. } => {
                remote.replace(name, (0, &seen), &header, lifetime).await
            }
            Takeover::Of { seen, kept: Some(kept), .. } => {
                let header =
                    Header { lease, lease_until: bare.lease_until, ..kept }.encode(self.offset);
                remote.patch(name, (0, &seen), (0, &header[..ID_AT]), lifetime).await
            }
        }
    }

    /// The part of the token that `refresh` leaves alone.
    fn holder(&self) -> [u8; 7] {
        let [holder @ .., _flags] = self.token.to_be_bytes();
        holder
    }

    /// Writes into the header, if the lease stands.
    async fn patch(&self, at: usize, new: &[u8], lifetime: Micros) {
        let held = (LEASE_AT, &self.holder()[..]);
        let _ = self.remote.patch(&self.address.name, held, (at, new), lifetime).await;
    }

    /// Losing a lease stops no load: its callers still want their answer.
    async fn renew(&self) -> Result<(), Infallible> {
        let (lifetime, now) = (self.cache.store.lease, self.cache.now() + self.offset);
        self.patch(LEASE_AT + 8, &(now + lifetime).to_be_bytes(), lifetime).await;
        Ok(())
    }

    async fn release(&self) {
        if self.keeps_value {
            return self.patch(LEASE_AT, &[0; 16], ENDLESS).await;
        }
        let held = (LEASE_AT, &self.holder()[..]);
        let _ = self.remote.replace(&self.address.name, held, b"", ENDLESS).await;
    }

    async fn fill(&self, mut entry: Encoded, times: Times, news: &AtomicU64) -> Filled {
        let Self { cache, remote, address, tokens, .. } = self;
        let lifetime = cache.policy().lifetime(entry.may_be_stale, &times);
        let (state, stamp, schema) =
            (entry.state, tokens.stamp.unwrap_or(0), cache.policy().schema);
        let header =
            Header { state, lease: 0, lease_until: 0, id: self.token, times, stamp, schema };
        if state == State::Unstorable {
            entry.bytes.truncate(HEADER_LEN);
        }
        entry.bytes[..HEADER_LEN].copy_from_slice(&header.encode(self.offset));
        if state != State::Absent && address.tags.len() > 1 && prolongs_tags(cache, address) {
            let (lifetime, reuse) = (lifetime.min(ENDLESS), cache.reuse(true));
            let _ = Box::pin(Tokens::ensure(remote, &address.tags, lifetime, reuse)).await;
        }
        match tokio::join!(biased; self.write(&entry, lifetime, news), self.recheck_tags()).0 {
            Ok(filled) => filled,
            Err(Unavailable) if entry.bytes.len() >= LARGE => {
                entry.state = State::Unstorable;
                let filled = Box::pin(self.fill(entry, times, news)).await;
                if matches!(filled, Filled::Proven(_)) {
                    cache.count_unstorable(&"Redis did not take it; see its `proto-max-bulk-len` and `client-query-buffer-limit`");
                }
                filled
            }
            Err(Unavailable) => {
                // Redis may be full, and then it can still delete the lease.
                Box::pin(self.release()).await;
                Filled::Alone(NoRedis::Down)
            }
        }
    }

    /// The script's write ends the tracking of the key, so a read follows it.
    async fn write(&self, entry: &Encoded, lifetime: Micros, news: &AtomicU64) -> Answer<Filled> {
        let Self { cache, remote: Remote { redis, log, .. }, address, .. } = self;
        let (Encoded { bytes: entry, state, .. }, mut seen) = (entry, news.load(SeqCst));
        // An invalidation that Redis has not had yet did not void the lease, and must first.
        if log.epoch(address.names()).is_none() && !cache.catch_up(address).await {
            return Err(Unavailable);
        }
        let (name, token) = (&address.name, self.token.to_be_bytes());
        let store = |calls: &mut Calls| {
            let arguments = (&token, entry, milliseconds(lifetime));
            calls.shared_script(&FILL, entry.len()).arg(arguments);
        };
        let (stored, mut after) = if entry.len() < LARGE {
            let both = redis.run(name, |calls| {
                store(calls);
                calls.read_start(HEADER_LEN);
            });
            both.await.map(|replies| (replies.accepted(), replies))?
        } else {
            let upload = async {
                let _turn = cache.uploads.acquire().await;
                announce_size(redis, entry.len()).await?;
                Ok((redis.attempt(name, store).await?, self.read_header().await?))
            };
            boxed(|| self.renewed_during(upload)).await?
        };
        if !stored {
            cache.counters.add(Count::RefusedFill);
            let left = Header::decode(after.last_bytes(), 0).filter(|it| it.state != State::Empty);
            return Ok(left.map_or(Filled::Emptied, |_| Filled::Refused));
        }
        // If this process had read the key, the news is likely the fill's own push. A new read tells.
        if news.load(SeqCst) != seen
            && let Some(again) = boxed(|| self.read_again(news)).await
        {
            (seen, after) = again;
        }
        let trust = (*after.last_bytes() == entry[..HEADER_LEN]).then_some(after.trust);
        let proof = Proof::new(self.token, trust, seen, *state == State::Unstorable);
        Ok(Filled::Proven(proof.under(&self.tokens)))
    }

    /// A large value can take longer to upload than its lease lasts.
    async fn renewed_during<T>(&self, upload: impl Future<Output = T>) -> T {
        tokio::select! {
            uploaded = upload => uploaded,
            never = keep_renewing(self.cache.store.lease, || self.renew()) => match never {},
        }
    }

    async fn read_header(&self) -> Answer<Replies> {
        self.remote.redis.run(&self.address.name, |calls| calls.read_start(HEADER_LEN)).await
    }

    /// The header, with the count of news from before its read. `None` if Redis may lack an
    /// invalidation that this process has made.
    async fn read_again(&self, news: &AtomicU64) -> Option<(u64, Replies)> {
        let (log, seen) = (&self.remote.log, news.load(SeqCst));
        let epoch = log.epoch(self.address.names())?;
        let header = self.read_header().await.ok()?;
        log.is_current(epoch).then_some((seen, header))
    }

    /// Where a tag's push may come late or never, ask. A changed tag revokes our copy of it.
    async fn recheck_tags(&self) {
        let (remote, names) = (self.remote, &self.address.tags);
        if self.tokens.copies.is_some() && !remote.redis.pushes_in_order() {
            let mut tags = PendingTags::new(remote, names, Reuse::Recheck);
            let _ = Box::pin(tags.complete(remote, names)).await;
            tags.tokens(remote, names);
        }
    }
}
