//! Where plain cache-aside keeps its copies.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use redis::{AsyncCommands, aio::MultiplexedConnection};

use super::{database::Shop, keyspace::Keyspace};

/// Redis counts in whole milliseconds, and serves a key to the end of its last one.
const REDIS_TICK: Duration = Duration::from_millis(1);

/// When the copies that were stored by `stored_by` are all gone.
pub fn gone_by(stored_by: SystemTime, ttl: Duration) -> SystemTime {
    stored_by + ttl + REDIS_TICK
}

pub enum Store {
    Memory(Mutex<HashMap<String, (Instant, Arc<Shop>)>>),
    Redis { connection: MultiplexedConnection, prefix: String },
}

impl Store {
    pub async fn open(keyspace: Option<&Keyspace>, cache_name: &str) -> Result<Self> {
        let Some(keyspace) = keyspace else { return Ok(Self::Memory(Mutex::default())) };
        let prefix = format!("{}{cache_name}:", keyspace.prefix());
        Ok(Self::Redis { connection: keyspace.connect_without_greeting().await?, prefix })
    }

    pub async fn get(&self, id: &str) -> Result<Option<Arc<Shop>>> {
        match self {
            Self::Memory(copies) => {
                let copies = copies.lock().unwrap_or_else(PoisonError::into_inner);
                let fresh = copies.get(id).filter(|(expiry, _)| Instant::now() < *expiry);
                Ok(fresh.map(|(_, shop)| shop.clone()))
            }
            Self::Redis { connection, prefix } => {
                let key = format!("{prefix}{id}");
                let json: Option<String> = connection.clone().get(key).await.map_err(failed)?;
                Ok(json.map(|json| serde_json::from_str(&json)).transpose()?.map(Arc::new))
            }
        }
    }

    pub async fn set(&self, shop: &Arc<Shop>, ttl: Duration) -> Result<()> {
        match self {
            Self::Memory(copies) => {
                let mut copies = copies.lock().unwrap_or_else(PoisonError::into_inner);
                copies.insert(shop.id.clone(), (Instant::now() + ttl, shop.clone()));
                Ok(())
            }
            Self::Redis { connection, prefix } => {
                let (key, json) = (format!("{prefix}{}", shop.id), serde_json::to_string(&**shop)?);
                let options = redis::SetOptions::default()
                    .with_expiration(redis::SetExpiry::PX(ttl.as_millis() as u64));
                connection.clone().set_options(key, json, options).await.map_err(failed)
            }
        }
    }
}

fn failed(error: redis::RedisError) -> anyhow::Error {
    anyhow::anyhow!("Redis failed ({error}); the demo needs a standalone server that takes writes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn no_copy_is_served_once_it_counts_as_gone() {
        let redis = testbed::Redis::start();
        let shop = Arc::new(Shop { id: "7".into(), name: "Shop 7".into(), revision: 0 });
        let ttl = Duration::from_millis(2);
        for keyspace in [None, Some(&Keyspace::unique(redis.url()))] {
            let store = Store::open(keyspace, "shops").await.unwrap();
            for _ in 0..50 {
                store.set(&shop, ttl).await.unwrap();
                let gone = gone_by(SystemTime::now(), ttl);
                // A timer would wake a millisecond late, after the moment that is in question.
                while SystemTime::now() <= gone {
                    std::hint::spin_loop();
                }
                assert!(store.get("7").await.unwrap().is_none());
            }
        }
    }
}
