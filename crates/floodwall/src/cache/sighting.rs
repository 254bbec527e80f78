//! Reading an entry from Redis, and turning it into a local copy.

use super::{Address, Context, Core};
use crate::{
    clock::{Clock, Micros},
    coherence::Mark,
    entry::{HEADER_LEN, Header, State, Times},
    local::LocalCopy,
    policy::{Standing, Verdict},
    redis::{Clearance, PendingRead, Reply},
    stats::Count,
    tags::{AskedTags, Reuse, Tokens},
    trust::{Basis, Witness},
};
use std::sync::{Arc, atomic::Ordering::Relaxed};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A plain hit: a replica and local copies of tags will do.
    Serve,
    /// Everything comes from the primaries.
    Confirm,
}

/// Reads of an entry and its tags that are queued, and go out together.
pub(crate) struct Asked {
    mark: Mark,
    clearance: Clearance,
    entry: PendingRead,
    tags: AskedTags,
    from_primary: bool,
}

impl Asked {
    pub fn send(&mut self) {
        self.entry.send();
        self.tags.send();
    }

    /// Whether [`arrive`](Self::arrive) ends within three of the longest waits for Redis.
    pub fn is_prompt(&self) -> bool {
        self.entry.is_prompt()
    }

    /// Waits for the entry's batch, which as a rule has its tags too.
    pub fn arrive(&mut self) -> impl Future<Output = ()> {
        self.tags.send();
        self.entry.arrive()
    }
}

/// What Redis held for a key.
pub(crate) struct Sighting<'a> {
    pub reply: Reply<'a>,
    pub header: Option<Header>,
    pub verdict: Verdict,
    pub now: Micros,
    pub mark: Mark,
    pub from_primary: bool,
    tokens: Tokens,
}

impl Sighting<'_> {
    pub fn witness(&self) -> Option<Witness> {
        Some(Witness { id: self.header?.id, stamp: self.tokens.stamp? })
    }
}

impl Context {
    /// `None` without Redis, or if Redis may still hold what this process has invalidated.
    pub fn ask(&self, address: &Address, purpose: Purpose) -> Option<Asked> {
        let redis = self.wall.redis.as_ref()?;
        // In this order: an invalidation is queued first and disturbs the mark second.
        let mark = redis.coherence.mark(&address.name);
        let clearance = redis.clearance(&address.name, &address.tags)?;
        if let (0, Purpose::Serve, [clear_tag]) =
            (self.policy.local_max_bytes, purpose, &address.tags[..])
            && let Some((entry, tag)) = redis.read_uncopied(&address.name, clear_tag)
        {
            return Some(Asked {
                mark,
                clearance,
                entry,
                tags: AskedTags::uncopied(tag),
                from_primary: true,
            });
        }
        let replica =
            if purpose == Purpose::Serve { redis.read_replica(&address.name) } else { None };
        Some(Asked {
            mark,
            clearance,
            from_primary: replica.is_none(),
            entry: replica.unwrap_or_else(|| redis.read(&address.name)),
            tags: AskedTags::new(redis, &address.tags, self.reuse(purpose == Purpose::Serve)),
        })
    }
}

impl<K, V: 'static> Core<K, V> {
    /// `None` if the reads are not complete or crossed a failover, or if the entry may be newer than
    /// our copy of a tag.
    #[inline]
    pub fn sighted<'a>(&self, address: &Address, asked: &'a Asked) -> Option<Sighting<'a>> {
        let reply = asked.entry.reply()?;
        let redis =
            self.cache.wall.redis.as_ref().filter(|redis| redis.honours(asked.clearance))?;
        let tokens = asked.tags.tokens(redis, &address.tags)?;
        let header = reply.bytes.and_then(|bytes| Header::decode(bytes, reply.offset));
        if header.is_some_and(|header| {
            header.state != State::Empty && Some(header.stamp) != tokens.stamp
        }) && asked.tags.reused()
        {
            return None;
        }
        let judge = |now| match header {
            // The stamp cannot show this for another schema, whose tags may differ.
            Some(header)
                if header.schema != self.cache.policy.schema
                    && header.times.loaded_at + reply.offset < tokens.cleared_at =>
            {
                Verdict::Void
            }
            Some(header) => self.cache.policy.judge(&header, tokens.stamp, now),
            None => Verdict::Void,
        };
        // The precise clock is only needed near a deadline.
        let mut now = self.cache.clock.coarse();
        let mut verdict = judge(now + Clock::COARSE_LAG);
        if !matches!(verdict, Verdict::Ours(_, Standing::Fresh)) {
            now = self.cache.now();
            verdict = judge(now);
        }
        let sighting = Sighting {
            reply,
            header,
            verdict,
            now,
            mark: asked.mark,
            from_primary: asked.from_primary,
            tokens,
        };
        if self.local.is_on() {
            self.drop_superseded(address, &sighting);
        }
        Some(sighting)
    }

    /// Completes the reads. `None` if Redis could not say.
    pub async fn sight<'a>(
        &self,
        address: &Address,
        asked: &'a mut Option<Asked>,
    ) -> Option<Sighting<'a>> {
        let (redis, asked) = (self.cache.wall.redis.as_ref()?, asked.as_mut()?);
        loop {
            asked.tags.send();
            asked.entry.complete(redis, &address.name).await.ok()?;
            asked.tags.complete(redis, &address.tags).await.ok()?;
            if redis.honours(asked.clearance) {
                break;
            }
            *asked = self.cache.ask(address, Purpose::Confirm)?;
        }
        if asked.tags.reused() && self.sighted(address, asked).is_none() {
            asked.tags = AskedTags::new(redis, &address.tags, Reuse::Recheck);
            asked.tags.complete(redis, &address.tags).await.ok()?;
        }
        self.sighted(address, asked)
    }

    /// A copy that has lost its trust must not outlive word from Redis: it may have been
    /// invalidated while no push could arrive.
    fn drop_superseded(&self, address: &Address, sighting: &Sighting) {
        let superseded = |basis: &Basis| {
            basis.until() <= sighting.now
                && (basis.witness.is_none() || basis.witness != sighting.witness())
        };
        if self.local.get_surely(address.local_key()).is_some_and(|copy| superseded(&copy.basis)) {
            self.local.remove(address.text());
        }
    }

    /// Makes a copy that rests on the sighting, and stores it unless news came meanwhile.
    pub fn keep(
        &self,
        sighting: &Sighting,
        witness: Option<Witness>,
        copy_on: impl FnOnce(Arc<Basis>) -> Arc<LocalCopy<V>>,
    ) -> Arc<LocalCopy<V>> {
        let Some(tags) = sighting.tokens.copies.clone() else {
            return copy_on(self.cache.no_basis.clone());
        };
        let copy = copy_on(self.cache.basis(sighting.reply.voucher.clone(), tags, witness));
        self.local.insert(&copy, || self.cache.wall.coherence.undisturbed(sighting.mark));
        copy
    }

    /// The value or absence, with its encoded size. `None` if it does not decode, which makes the
    /// entry a miss.
    pub fn decode_value(&self, sighting: &Sighting) -> Option<(Option<Arc<V>>, usize)> {
        let payload = sighting.reply.bytes?.get(HEADER_LEN..)?;
        match (sighting.header?.state == State::Value)
            .then(|| self.codec.decode(payload))
            .transpose()
        {
            Ok(value) => Some((value.map(Arc::new), payload.len())),
            Err(error) => {
                self.cache.counters.add(Count::DecodeError);
                if !self.met_undecodable.swap(true, Relaxed) {
                    tracing::warn!(cache = self.cache.name, %error, "an entry did not decode and is reloaded; raise `schema_version` when a type changes");
                }
                None
            }
        }
    }

    /// As [`decode_value`](Self::decode_value), into a copy that is kept.
    pub fn decode(
        &self,
        address: &Address,
        sighting: &Sighting,
        times: Times,
    ) -> Option<Arc<LocalCopy<V>>> {
        let (value, len) = self.decode_value(sighting)?;
        Some(self.keep(sighting, None, |basis| {
            LocalCopy::new(address.local_key(), value, len, times, basis)
        }))
    }
}
