//! A flight's load: permit, lease, loader, fill, answer.

use super::{
    Flights,
    drive::{Flight, Step, each, launch},
    gather::gather,
    nesting::Load,
    split::{has_strangers, relaunch, single_out},
    state::{Background, Outcome, Sharing, Want},
};
use crate::{
    budget::{Admission, Permit},
    clock::{Micros, duration},
    error::{Error, ErrorKind},
    key::{CacheKey, CacheValue},
    stats::Count,
    store::{Claim, Filled, Loaded, NoRedis, keep_leases},
};
use futures_util::future::join_all;
use smallvec::SmallVec;
use std::sync::{Arc, atomic::Ordering::SeqCst};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

/// When a call of the loader ran.
#[derive(Clone, Copy)]
struct Ran {
    started: Micros,
    took: Micros,
}

/// Lends the steps of a load what they need.
pub(super) struct Loading<'a, K, V>(pub &'a Flights<K, V>);

impl<'a, K: CacheKey, V: CacheValue> Loading<'a, K, V> {
    pub async fn run(&self, group: &mut Vec<Flight<K, V>>, admission: &mut Admission) {
        let Some((permit, _under_way)) = gather(self.0, group, admission).await else { return };

        group.retain_mut(Flight::cover);
        let claims = each(group.iter_mut().map(|flight| self.claim(flight))).await;
        let mut lost = claims.iter().map(Option::is_none);
        // Those who lost go on alone, so a batch never waits for a lease while it holds one.
        launch(group.extract_if(.., |_| lost.next() == Some(true)));
        let claims: SmallVec<[_; 1]> = claims.into_iter().flatten().collect();
        if group.is_empty() {
            return;
        }

        let purposes: SmallVec<[_; 1]> =
            group.iter().map(|flight| flight.state.background).collect();
        for flight in group.iter_mut() {
            flight.cover_regardless();
            flight.last_load = None;
            let signals = flight.signals();
            signals.is_loading.store(true, SeqCst);
            signals.has_no_value.fetch_or(flight.covered.any(Want::is_read), SeqCst);
            signals.since_load.begin(&self.0.cache, &flight.address);
        }
        let (loaded, ran) = self.call_loader(group, &claims, permit).await;
        let claims = claims.into_iter().zip(purposes);
        match loaded {
            Ok(values) => {
                let is_partial = self.0.loaders.is_partial && group.len() > 1;
                let results = group.iter_mut().zip(claims).zip(values);
                let left_out =
                    each(results.map(|((flight, (claim, purpose)), value)| async move {
                        if is_partial && value.is_none() {
                            Box::pin(Self::postpone(flight, claim, purpose)).await;
                            flight.state.sharing = Sharing::Closed;
                            return true;
                        }
                        self.fill(flight, claim, value, ran).await;
                        false
                    }));
                let mut left_out = left_out.await.into_iter();
                for flight in group.extract_if(.., |_| left_out.next() == Some(true)) {
                    launch([flight]);
                }
            }
            Err(error) => {
                single_out(self.0, group);
                let retries = has_strangers(group) && error.kind() != ErrorKind::ShutDown;
                let error = &error;
                let end = |(flight, (claim, purpose))| async move {
                    match retries {
                        true => Self::postpone(flight, claim, purpose).await,
                        false => self.abandon(flight, claim, error).await,
                    }
                };
                join_all(group.iter_mut().zip(claims).map(end)).await;
                if retries {
                    // Their callers have no time for a second timeout, and a cycle would form again.
                    relaunch(std::mem::take(group), error.kind() != ErrorKind::Load);
                }
            }
        }
    }

    /// `None` if the flight has to look again.
    async fn claim(&self, flight: &mut Flight<K, V>) -> Option<Claim<'a>> {
        let Step::Load(plan) = std::mem::replace(&mut flight.step, Step::Look) else { return None };
        let claimed = plan.claim(&self.0.cache, &flight.address).await;
        claimed.unwrap_or_else(|why| flight.may_go_alone(why).then_some(Claim::Alone(why)))
    }

    async fn call_loader(
        &self,
        group: &[Flight<K, V>],
        claims: &[Claim<'a>],
        permit: Arc<Permit>,
    ) -> (Result<Vec<Option<V>>, Error>, Ran) {
        let Flights { cache, loaders, lifecycle, gathering, .. } = self.0;
        let keys = group.iter().map(|flight| flight.key.clone()).collect();
        let flights = group.iter().map(|flight| flight.signals().clone()).collect();
        let span = tracing::info_span!(parent: &group[0].span, "floodwall.load", cache = cache.name, keys = group.len());
        let broken_up = CancellationToken::new();
        let shared = has_strangers(group).then(|| broken_up.clone());
        let reads_itself = gathering.reads_itself.clone();
        let call = Load { permit: permit.clone(), flights, shared, reads_itself }
            .run(loaders.call(keys, &group[0].carried));
        let (name, limit) = (&cache.name, duration(cache.policy.load_timeout));

        cache.counters.add(Count::Load);
        let started = cache.now();
        let loaded = tokio::select! {
            biased;
            called = timeout(limit, call.instrument(span)) => match called {
                Ok(loaded) => loaded.map_err(|cause| Error::caused_by(ErrorKind::Load, format!("the loader of cache `{name}` failed"), cause)),
                Err(_) => Err(Error::new(ErrorKind::LoadTimeout, format!("the loader of cache `{name}` ran past `load_timeout` ({limit:?})"))),
            },
            () = broken_up.cancelled() => Err(Error::new(ErrorKind::Cycle, "a shared call was broken up")),
        () = lifecycle.abort.cancelled() => Err(Error::shut_down()),
            never = keep_leases(cache, claims) => match never {},
        };
        let took = cache.now() - started;
        let failed_early =
            loaded.as_ref().is_err_and(|error| error.kind() != ErrorKind::LoadTimeout);
        if !failed_early {
            gathering.time_per_key.store(took / group.len() as Micros, SeqCst);
        }
        permit.spend(took, group.len(), failed_early);
        cache.counters.load_took(name, took);
        if loaded.is_err() {
            cache.counters.add(Count::LoadError);
        }
        (loaded, Ran { started, took })
    }

    /// Stores a loaded value wherever it is still valid, and answers.
    async fn fill(
        &self,
        flight: &mut Flight<K, V>,
        claim: Claim<'a>,
        row: Option<V>,
        Ran { started, took }: Ran,
    ) {
        let Flights { cache, copies, gate, loaders, table, .. } = self.0;
        let (address, signals) = (&*flight.address, &*flight.signals().clone());
        gate.backoff.clear(&address.name);
        let (value, ttl) = loaders.as_cached(&flight.key, row);
        gate.history.lock().record(address.text(), value.is_some());
        if ttl == 0 {
            // Callers who arrived during this load get one of their own.
            Box::pin(claim.fill_with_nothing()).await;
            let copy = copies.displace(address, value);
            return flight.covered.answer_load(Outcome::Kept, copy, true);
        }
        let (policy, entry) = (&cache.policy, copies.values.encode(cache, value.as_ref()));
        let (ttl, weight) = (ttl.min(policy.ttl_of(value.is_none())), entry.weight);
        let mut times = policy.times(ttl, cache.now(), took, fastrand::f64());
        if value.is_some() {
            times = policy.scheduled(times, claim.phase(address));
        }
        let ended = times.loaded_at;
        if cache.lag.is_bounded() {
            // The load may have missed any change since it began.
            times.loaded_at = started;
        }
        let filled = claim.fill(entry, times, &signals.news).await;

        let copy_on = |validity| copies.make(address, value.map(Arc::new), weight, times, validity);
        let outcome = flight.state.outcome(&filled, signals.since_load.is_invalidated());
        let unshared = matches!(filled, Filled::Alone(NoRedis::Down));
        // A read that was sent before the fill must not put the older value back.
        cache.marks.disturb(&address.name);
        let (version, private, copy) = match filled {
            Filled::Proven(proof) => (
                proof.version,
                proof.private,
                copies.keep_proven(address, proof, &signals.news, copy_on),
            ),
            Filled::Refused | Filled::Emptied => (None, false, copy_on(cache.validities.none())),
            Filled::Alone(_) => (None, false, signals.since_load.keep(copies, ended, copy_on)),
        };
        if unshared && self.0.outage.is_rated() {
            self.0.hot_keys.add(&flight.key, address, signals.callers.load(SeqCst));
        }
        flight.reschedule(&copy);
        let for_latecomers = || Loaded { copy: copy.clone(), version };
        flight.last_load = table.has_arrivals(&address.name).then(for_latecomers);
        flight.covered.answer_load(outcome, copy, private);
        if unshared {
            // Warm-up and `refresh` wanted it in Redis, and another load would fare no better.
            flight.covered.answer(|_| true, &Err(cache.redis_down()));
        }
    }

    /// Ends a load that did not answer this flight, and leaves it wanting what it wanted before.
    async fn postpone(flight: &mut Flight<K, V>, claim: Claim<'a>, purpose: Background) {
        claim.abandon(true).await;
        flight.state.background = purpose;
        flight.signals().is_loading.store(false, SeqCst);
    }

    async fn abandon(&self, flight: &mut Flight<K, V>, claim: Claim<'a>, error: &Error) {
        let (Flights { cache, gate, .. }, address) = (self.0, &flight.address);
        claim.abandon(error.kind() != ErrorKind::ShutDown).await;
        gate.backoff.failed(&address.name, cache.family_tags(address), error.clone(), cache.now());
        flight.fail(error.clone());
    }
}
