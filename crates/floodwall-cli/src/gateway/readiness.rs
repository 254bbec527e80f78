//! Warm-up and the filters at start-up, and what `/readyz` makes of them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use floodwall::RedisHealth;
use tokio::{task::JoinHandle, time::sleep};

use super::{config::Config, endpoint::Endpoint, wiring::Gateway};

pub struct Readiness {
    gateway: Arc<Gateway>,
    preparations: Vec<(String, JoinHandle<()>)>,
    was_ready: AtomicBool,
    draining: AtomicBool,
}

impl Readiness {
    pub fn prepare(gateway: &Arc<Gateway>, config: &Config) -> Self {
        let preparations = (config.cache.iter())
            .filter(|(_, settings)| settings.warm || settings.bloom_filter.0.is_some())
            .map(|(name, settings)| {
                (name.clone(), tokio::spawn(prepare(gateway.clone(), name.clone(), settings.warm)))
            })
            .collect();
        let (was_ready, draining) = Default::default();
        Self { gateway: gateway.clone(), preparations, was_ready, draining }
    }

    /// Why traffic should go elsewhere, if it should. Once ready, a gateway stays so until it
    /// drains: a fleet that all turned unready together would be an outage of its own.
    pub fn obstacle(&self) -> Option<String> {
        if self.draining.load(Relaxed) {
            return Some("the gateway is shutting down".into());
        }
        let pending = self.preparations.iter().find(|(_, task)| !task.is_finished());
        let has_nowhere_to_store =
            || matches!(self.gateway.wall.stats().redis, RedisHealth::Down | RedisHealth::Degraded);
        match pending {
            Some((name, _)) if !self.was_ready.load(Relaxed) && !has_nowhere_to_store() => {
                Some(format!("cache `{name}` is warming up or building its filter"))
            }
            _ => {
                self.was_ready.store(true, Relaxed);
                None
            }
        }
    }

    pub fn drain(&self) {
        self.draining.store(true, Relaxed);
        self.preparations.iter().for_each(|(_, task)| task.abort());
    }
}

async fn prepare(gateway: Arc<Gateway>, name: String, warm: bool) {
    let endpoint = &gateway.endpoints[&name];
    if warm {
        warm_up(&gateway, endpoint).await;
    }
    endpoint.cache.filter_built().await;
}

/// Tries until the source answers. A few bad rows do not keep the gateway out of service.
async fn warm_up(gateway: &Gateway, Endpoint { cache, source, .. }: &Endpoint) {
    let mut pause = Duration::from_millis(500);
    loop {
        // Values loaded now would be gone after `outage_ttl`.
        while gateway.wall.stats().redis == RedisHealth::Down {
            sleep(Duration::from_millis(500)).await;
        }
        let error = match cache.try_warm(source.keys(), |_| ()).await {
            Ok(report) if report.failed > 0 && report.failed == report.total() => {
                "every load failed".to_owned()
            }
            Ok(floodwall::WarmReport { loaded, skipped, failed, .. }) => {
                return tracing::info!(cache = cache.name(), loaded, skipped, failed, "warmed");
            }
            Err(error) => error.to_string(),
        };
        tracing::warn!(cache = cache.name(), error, "warm-up failed, and will be tried again");
        sleep(pause).await;
        pause = (2 * pause).min(Duration::from_secs(30));
    }
}
