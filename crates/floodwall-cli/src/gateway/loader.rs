//! A cache's loader. A client is told only that its load failed, so the cause goes to the log.

use std::{
    fmt::Display,
    pin::{Pin, pin},
    sync::Arc,
};

use floodwall::BoxError;

use super::{
    connect::NoConnection,
    key::{BadKey, RowKey},
    logs::Throttle,
    source::{Source, one_line},
    value::Value,
};

/// What the log gives as a load's key.
type Subject<'a> = &'a (dyn Display + Sync);

pub struct Loader {
    cache: String,
    source: Source,
    warnings: Throttle,
}

impl Loader {
    pub fn new(cache: &str, source: Source) -> Arc<Self> {
        Arc::new(Self { cache: cache.into(), source, warnings: Throttle::default() })
    }

    pub async fn load(self: Arc<Self>, key: RowKey) -> Result<Option<Value>, BoxError> {
        self.logged(&key, pin!(self.source.load(&key))).await
    }

    pub async fn load_many(
        self: Arc<Self>,
        keys: Vec<RowKey>,
    ) -> Result<Vec<(RowKey, Value)>, BoxError> {
        let subject = format!("one of {} in a batch", keys.len());
        self.logged(&subject, pin!(self.source.load_many(&keys))).await
    }

    /// Borrows `load`, since its own future would otherwise hold room for two of them.
    async fn logged<T>(
        &self,
        key: Subject<'_>,
        load: Pin<&mut impl Future<Output = anyhow::Result<T>>>,
    ) -> Result<T, BoxError> {
        let mut running = Running { loader: self, key, has_ended: false };
        let loaded = load.await;
        running.has_ended = true;
        loaded.map_err(|error| {
            if let Some(refusal) = error.downcast_ref::<BadKey>() {
                return refusal.clone().into();
            }
            let cause = one_line(&error);
            // The pool logs this one, once for all caches.
            if !error.is::<NoConnection>() {
                self.warn(key, &cause);
            }
            cause.into()
        })
    }

    fn warn(&self, key: Subject, error: &str) {
        if self.warnings.allows() {
            tracing::warn!(cache = self.cache, key = key.to_string(), error, "a load failed");
        }
    }
}

/// The library ends a late load by dropping it.
struct Running<'a> {
    loader: &'a Loader,
    key: Subject<'a>,
    has_ended: bool,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.loader.warn(self.key, "it had no answer when `load_timeout` or a drain ran out");
        }
    }
}
