//! One call of the loader, or one caller's turn, under its leases and `load_timeout`.

use super::{Flights, Loaders, drive::Flight, nesting::Load, split::has_strangers, turn::Offer};
use crate::{
    budget::Permit,
    clock::{Micros, duration},
    error::{Error, ErrorKind},
    key::{CacheKey, CacheValue},
    stats::Count,
    store::{Claim, keep_leases},
};
use futures_util::future::OptionFuture;
use std::sync::{Arc, atomic::Ordering::SeqCst};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, field::Empty};

/// When a call ran.
#[derive(Clone, Copy)]
pub(super) struct Ran {
    pub started: Micros,
    pub took: Micros,
}

/// One result for each flight. With an `offer`, there is one flight and that caller loads it.
pub(super) async fn call<K: CacheKey, V: CacheValue>(
    Flights { cache, lifecycle, gathering, .. }: &Flights<K, V>,
    loaders: &Loaders<K, V>,
    group: &[Flight<K, V>],
    claims: &[Claim<'_>],
    permit: Arc<Permit>,
    offer: Option<Offer<V>>,
) -> (Result<Vec<Option<V>>, Error>, Ran) {
    let (name, limit) = (&cache.name, duration(cache.policy().load_timeout));
    let span = tracing::info_span!(
        parent: offer.as_ref().map_or(&group[0].span, |offer| &offer.span),
        "floodwall.load",
        cache = name,
        keys = group.len(),
        otel.status_code = Empty,
        "error.type" = Empty,
    );
    let broken_up = has_strangers(group).then(CancellationToken::new);
    let load = Arc::new(Load {
        permit: permit.clone(),
        flights: group.iter().map(|flight| flight.signals().clone()).collect(),
        shared: broken_up.clone(),
        reads_itself: gathering.reads_itself.clone(),
    });

    cache.counters.add(Count::Load);
    let started = cache.now();
    let mut handed = offer.map(|offer| offer.accept(load.clone(), span.clone()));
    let call = async {
        if let Some(handed) = &mut handed {
            let given_up = || Error::new(ErrorKind::Load, "a caller gave up its turn");
            return handed.result().await.map(|value| vec![value]).ok_or_else(given_up);
        }
        let keys = group.iter().map(|flight| flight.key.clone()).collect();
        let loaded = load.run(loaders.call(keys, &group[0].carried)).instrument(span.clone());
        loaded.await.map_err(|cause| cache.load_failed(cause))
    };
    let late = |_| {
        let message = format!("the loader of cache `{name}` ran past `load_timeout` ({limit:?})");
        Err(Error::new(ErrorKind::LoadTimeout, message))
    };
    let loaded = tokio::select! {
        biased;
        called = timeout(limit, call) => called.unwrap_or_else(late),
        Some(()) = OptionFuture::from(broken_up.as_ref().map(CancellationToken::cancelled)) => {
            Err(Error::new(ErrorKind::Cycle, "a shared call was broken up"))
        }
        () = lifecycle.abort.cancelled() => Err(Error::shut_down()),
        never = keep_leases(cache, claims) => match never {},
    };
    let loaded = match (loaded, handed) {
        (Err(why), Some(handed)) => Box::pin(handed.recall(why)).await.map(|value| vec![value]),
        (loaded, _) => loaded,
    };

    let took = cache.now() - started;
    let failed_early = loaded.as_ref().is_err_and(|error| error.kind() != ErrorKind::LoadTimeout);
    if !failed_early {
        gathering.time_per_key.store(took / group.len() as Micros, SeqCst);
    }
    permit.spend(took, group.len(), failed_early);
    cache.counters.load_took(took);
    if let Err(error) = &loaded {
        cache.counters.add(Count::LoadError);
        // Only the kind, since a loader's message may hold a key or a secret.
        span.record("otel.status_code", "ERROR");
        span.record("error.type", tracing::field::debug(error.kind()));
    }
    (loaded, Ran { started, took })
}
