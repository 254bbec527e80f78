//! A cache's local copies: making them from what Redis said, and whether one may be served.

use super::{Address, Context, EntryRead, NoRedis, Pages, PendingEntry, Values, lease::Proof};
use crate::{
    cached::{Cached, Source},
    clock::{Clock, Micros},
    entry::Times,
    key::{CacheValue, Key, name_of},
    local::{LocalCopy, LocalKey, LocalTier, Tenant},
    policy::{Freshness, Verdict},
    stats::{Count, RedisHealth},
    trust::{EntryVersion, LAPSED, REVOKED, Validity},
};
use arc_swap::ArcSwapOption;
use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

type SharedCopy<V> = Arc<LocalCopy<V>>;

/// What shows that a copy has not been invalidated.
#[derive(Clone, Copy)]
pub(crate) enum Evidence<'a> {
    /// A read or check that has just been made.
    Confirmed,
    /// Only the copy's own validity, which may have run out.
    Own(&'a Address),
}

/// A load's result, with the version that its entry had then.
pub(crate) struct Loaded<V> {
    pub copy: SharedCopy<V>,
    pub version: Option<EntryVersion>,
}

pub(crate) struct Copies<V> {
    pub cache: Arc<Context>,
    pub local: LocalTier<V>,
    pub values: Values<V>,
    /// Of the Bloom filter, if there is one.
    pub pages: ArcSwapOption<Pages>,
}

impl<V: CacheValue> Copies<V> {
    /// What a copy may be served as. Every read goes by this, or by the shortcut in `hit`.
    pub fn freshness(&self, copy: &LocalCopy<V>, evidence: Evidence, now: Micros) -> Freshness {
        let (policy, value) = (&self.cache.policy(), copy.value.as_deref());
        let by_age = self.by_age(copy, &self.cache.lag.shorten(copy.times()), now);
        let (Evidence::Own(address), until) = (evidence, copy.validity.until()) else {
            return by_age;
        };
        by_age.max(if now < until {
            Freshness::Fresh
        } else if until == REVOKED || value.is_none() {
            // An absence has no way to say that it is stale.
            Freshness::Expired
        } else if policy.stale_while_revalidate > 0
            && until > LAPSED
            && !self.values.is_never_stale(value)
            && self.is_cut_off(address, copy, now)
        {
            Freshness::Stale
        } else {
            Freshness::LastResort
        })
    }

    /// What a copy is good for if it has these deadlines and was not invalidated.
    pub fn by_age(&self, copy: &LocalCopy<V>, times: &Times, now: Micros) -> Freshness {
        let value = copy.value.as_deref();
        self.capped(self.cache.policy().freshness(times, value.is_none(), now), value)
    }

    /// Applies `never_stale_if`.
    fn capped(&self, by_age: Freshness, value: Option<&V>) -> Freshness {
        let is_barred = by_age >= Freshness::Stale && self.values.is_never_stale(value);
        if is_barred { Freshness::Expired } else { by_age }
    }

    /// Whether Redis cannot be asked about the copy, or would not store its successor.
    pub fn is_cut_off(&self, address: &Address, copy: &LocalCopy<V>, now: Micros) -> bool {
        self.cache.store.redis().is_ok_and(|redis| {
            !address.names().all(|name| redis.is_answering(name, now))
                || (copy.validity.is_alone() && redis.health() != RedisHealth::Up)
        })
    }

    /// Whether the copy was loaded while Redis was down, so that other processes lack it.
    pub fn is_unshared(&self, copy: &LocalCopy<V>) -> bool {
        copy.validity.is_alone() && self.cache.store.is_shared()
    }

    /// The fast path: a trusted copy that is surely fresh. No lock, no allocation.
    #[inline(always)]
    pub fn hit<Q: Key + ?Sized>(&self, key: &Q) -> Option<Option<Cached<V>>> {
        match (key.as_integer(), key.as_text()) {
            (Some(integer), _) => self.hit_on(LocalKey::Integer(integer)),
            (_, Some(text)) => self.hit_on(LocalKey::Text(text.as_bytes())),
            _ => self.hit_on(LocalKey::Text(&name_of(b"", key, self.cache.keys.max_key_bytes())?)),
        }
    }

    #[inline(always)]
    fn hit_on(&self, key: LocalKey) -> Option<Option<Cached<V>>> {
        let now = self.cache.clock.coarse();
        let copy = self.local.get(key)?;
        let (latest, (plain, bound)) = (now + Clock::COARSE_LAG, copy.due_at_by_kind());
        let trusted = copy.validity.until();
        if latest >= plain.min(trusted)
            && latest >= bound.min(trusted).min(self.cache.lag.covered_until())
        {
            return None;
        }
        copy.touch();
        self.cache.counters.hit(&copy);
        Some(Cached::lent(copy, now))
    }

    /// The key's copy, whatever it is still good for.
    #[inline]
    pub fn get(&self, address: &Address) -> Option<SharedCopy<V>> {
        self.local.is_on().then(|| self.local.get_surely(address.local_key()))?
    }

    /// Completes a read of Redis.
    pub async fn read<'a>(
        &self,
        address: &Address,
        pending: &'a mut PendingEntry,
    ) -> Result<EntryRead<'a>, NoRedis> {
        pending.complete(&self.cache, address).await?;
        self.read_now(address, pending).ok_or(NoRedis::Down)
    }

    /// As [`read`](Self::read), if that would not have to wait.
    #[inline]
    pub fn read_now<'a>(
        &self,
        address: &Address,
        pending: &'a PendingEntry,
    ) -> Option<EntryRead<'a>> {
        let read = pending.judge(&self.cache, address)?;
        // A copy that has lost its trust may have been invalidated while no push could arrive.
        if let Some(copy) = self.get(address)
            && !copy.is_trusted(read.now)
            && !read.confirms(copy.validity.version)
        {
            self.local.remove(address.text());
        }
        Some(read)
    }

    /// A Redis hit: the entry's value or absence, if it may be served.
    #[inline]
    pub fn serve(
        &self,
        address: &Address,
        read: &EntryRead,
    ) -> Option<(Option<Arc<V>>, Times, Freshness)> {
        const WORTH_SHARING: usize = 2048;
        let Verdict::Ours(times, by_age) = read.verdict else { return None };
        let value = if !by_age.is_servable() {
            return None;
        } else if !self.local.is_on() {
            self.values.decode(&self.cache, read)?
        } else if read.reply.bytes?.len() >= WORTH_SHARING
            && let Some(copy) = self.local.get(address.local_key())
            && copy.loaded_at >= times.loaded_at
            && copy.is_trusted(read.now)
        {
            // Another caller of the same batch has decoded it.
            copy.value.clone()
        } else {
            self.decode(address, read)?.value.clone()
        };
        self.capped(by_age, value.as_deref()).is_servable().then_some((value, times, by_age))
    }

    /// Decodes the entry into a copy, and keeps that. `None` unless it is ours and decodes.
    pub(super) fn decode(&self, address: &Address, read: &EntryRead) -> Option<SharedCopy<V>> {
        let Verdict::Ours(times, _) = read.verdict else { return None };
        let value = self.values.decode(&self.cache, read)?;
        let weight = self.values.weigh(value.as_deref(), read.reply.bytes?);
        Some(self.keep(read, None, |validity| self.make(address, value, weight, times, validity)))
    }

    /// A new copy, not yet stored.
    pub fn make(
        &self,
        address: &Address,
        value: Option<Arc<V>>,
        weight: usize,
        times: Times,
        validity: Arc<Validity>,
    ) -> SharedCopy<V> {
        let copy = LocalCopy::new(address.local_key(), value, weight, times, validity);
        if self.cache.lag.is_bounded() {
            copy.bind_by_lag();
        }
        copy
    }

    /// Holds every copy to a new policy.
    pub fn retime(&self) {
        let (policy, now) = (self.cache.policy(), self.cache.now());
        self.local.revise(|copy| {
            let copy = copy.with_times(policy.within_ttl(copy.times(), copy.value.is_none(), now));
            if self.cache.lag.is_bounded() {
                copy.bind_by_lag();
            }
            copy
        });
    }

    /// Makes a copy that rests on the read, and stores it unless news came meanwhile.
    fn keep(
        &self,
        read: &EntryRead,
        version: Option<EntryVersion>,
        copy_on: impl FnOnce(Arc<Validity>) -> SharedCopy<V>,
    ) -> SharedCopy<V> {
        let Context { validities, marks, .. } = &*self.cache;
        let Some(tags) = &read.tokens.copies else { return copy_on(validities.none()) };
        let copy = copy_on(validities.of(read.reply.trust, tags, version));
        self.local.insert(&copy, || marks.undisturbed(read.mark));
        copy
    }

    /// Makes the copy of a loaded value, and stores it if the flight's `news` is as the proof says.
    pub fn keep_proven(
        &self,
        address: &Address,
        proof: Proof,
        news: &AtomicU64,
        copy_on: impl FnOnce(Arc<Validity>) -> SharedCopy<V>,
    ) -> SharedCopy<V> {
        let (validities, version) =
            (&self.cache.validities, proof.version.filter(|_| proof.private));
        let validity =
            proof.trust.zip(proof.tags).map(|(trust, tags)| validities.of(&trust, &tags, version));
        let is_vouched_for = validity.is_some();
        let copy = copy_on(validity.unwrap_or_else(|| validities.none()));
        if !is_vouched_for || !self.local.insert(&copy, || news.load(SeqCst) == proof.news) {
            self.local.remove(address.text());
        }
        copy
    }

    /// The value that Redis holds, or one loaded here whose entry has not changed since.
    pub fn confirmed(
        &self,
        address: &Address,
        read: &EntryRead,
        last_load: Option<&Loaded<V>>,
    ) -> Option<(SharedCopy<V>, Source)> {
        let loaded = last_load.filter(|loaded| read.confirms(loaded.version));
        let private = || self.get(address).filter(|copy| read.confirms(copy.validity.version));
        let own = (loaded.map(|loaded| (loaded.copy.clone(), Source::Loader)))
            .or_else(|| Some((private()?, Source::Local)));
        match (own, read.verdict) {
            (Some((copy, source)), verdict) => {
                if !copy.is_trusted(read.now) {
                    let is_private = !matches!(verdict, Verdict::Ours(..)) || copy.is_private();
                    let version = read.version().filter(|_| is_private);
                    self.keep(read, version, |validity| copy.resting_on(validity));
                }
                Some((copy, source))
            }
            (None, Verdict::Ours(..)) => Some((self.decode(address, read)?, Source::Redis)),
            // Redis reads but will not write. The copy made without it is all that there is.
            (None, _) => (self.get(address))
                .filter(|copy| copy.validity.is_alone() && copy.is_trusted(read.now))
                .map(|copy| (copy, Source::Loader)),
        }
    }

    /// For `stale_if_error`. It looks afresh, because the value that the caller first saw may have
    /// been invalidated since.
    pub async fn last_resort(
        &self,
        address: &Address,
    ) -> Option<(SharedCopy<V>, Source, Freshness)> {
        let mut pending = PendingEntry::confirming(&self.cache, address);
        let read = self.read(address, &mut pending).await.ok();
        let stored = read.as_ref().and_then(|read| self.decode(address, read));
        let (copy, source, evidence) = if let Some(copy) = stored {
            (copy, Source::Redis, Evidence::Confirmed)
        } else {
            // If Redis answered, it has the last word on any copy that it could have known of.
            let copy = self.get(address)?;
            let is_refuted = read.is_some_and(|read| !read.confirms(copy.validity.version));
            let stands = copy.validity.is_alone() || !is_refuted;
            (stands.then_some(copy)?, Source::Local, Evidence::Own(address))
        };
        let freshness = self.freshness(&copy, evidence, self.cache.now());
        (freshness < Freshness::Expired).then_some((copy, source, freshness))
    }

    /// A copy for callers alone. It displaces the key's older one, and is not kept itself.
    pub fn displace(&self, address: &Address, value: Option<V>) -> SharedCopy<V> {
        let (cache, now) = (&self.cache, self.cache.now());
        cache.marks.disturb(&address.name);
        self.local.remove(address.text());
        let times = Times { loaded_at: now, due_at: now, fresh_until: now };
        self.make(address, value.map(Arc::new), 0, times, cache.validities.none())
    }
}

impl<V: CacheValue> Tenant for Copies<V> {
    fn local_hits(&self) -> u64 {
        self.cache.counters.total(Count::LocalHit)
    }

    fn shed(&self, bytes: usize) {
        self.local.shed(bytes);
    }
}
