//! "Get shop by id", once for each way of caching it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use floodwall::{Cache, Cached, Floodwall, RedisHealth, Source};
use redis::{AsyncCommands, aio::MultiplexedConnection};
use serde::{Deserialize, Serialize};

use super::{
    database::{CONNECTIONS, Database, Shop},
    keyspace::{Keyspace, REDIS_TIMEOUT},
    scenario::{LONG_TTL, Trial},
};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Strategy {
    Plain,
    Mutex,
    Logical,
}

impl Strategy {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Mutex, Self::Logical];

    pub fn label(self) -> &'static str {
        match self {
            Self::Plain => "plain cache-aside",
            Self::Mutex => "Floodwall mutex",
            Self::Logical => "Floodwall logical expiry",
        }
    }

    pub fn explanation(self) -> &'static str {
        match self {
            Self::Plain => "every caller that misses the cache queries the database",
            Self::Mutex => "one caller queries, and the rest wait for its answer",
            Self::Logical => "callers get the old value at once while one query renews it",
        }
    }
}

pub struct Answer {
    pub shop: Arc<Shop>,
    pub from_cache: bool,
    pub marked_stale: bool,
}

pub enum Service {
    Plain { store: Store, database: Database, ttl: Duration },
    Protected { wall: Floodwall, shops: Cache<String, Shop> },
}

impl Service {
    pub async fn start(
        trial: &Trial,
        database: Database,
        keyspace: Option<&Keyspace>,
    ) -> Result<Self> {
        let ttl = trial.conditions.ttl;
        if let Strategy::Plain = trial.strategy {
            let store = Store::open(keyspace, &trial.cache_name).await?;
            return Ok(Self::Plain { store, database, ttl });
        }
        let wall = connect(keyspace).await?;
        let mut shops = wall.cache::<String, Shop>(&trial.cache_name).ttl(ttl);
        if let Strategy::Logical = trial.strategy {
            shops = shops.stale_while_revalidate(LONG_TTL);
        }
        let shops = shops.loader_with(database, Database::find_shop)?;
        Ok(Self::Protected { wall, shops })
    }

    pub async fn get(&self, id: &str) -> Result<Option<Answer>> {
        match self {
            Self::Plain { store, database, ttl } => {
                let answer = |shop, from_cache| Answer { shop, from_cache, marked_stale: false };
                if let Some(shop) = store.get(id).await? {
                    return Ok(Some(answer(shop, true)));
                }
                let shop = database.clone().find_shop(id.to_owned()).await?.map(Arc::new);
                if let Some(shop) = &shop {
                    store.set(shop, *ttl).await?;
                }
                Ok(shop.map(|shop| answer(shop, false)))
            }
            Self::Protected { shops, .. } => Ok(shops.get(id).await?.map(|shop| {
                let meta = Cached::meta(&shop);
                Answer {
                    from_cache: !matches!(meta.source, Source::Loader),
                    marked_stale: meta.stale,
                    shop: Cached::into_arc(shop),
                }
            })),
        }
    }

    /// Lets background loads end, so that their queries are counted, and shuts down.
    pub async fn finish(&self) -> Result<()> {
        let Self::Protected { wall, .. } = self else { return Ok(()) };
        loop {
            // Pause first: a refresh that was just started is not in the statistics yet.
            tokio::time::sleep(Duration::from_millis(100)).await;
            let stats = wall.stats();
            if stats.loads_in_flight + stats.loads_queued == 0 {
                break;
            }
        }
        ensure_healthy(wall)?;
        wall.shutdown(REDIS_TIMEOUT).await;
        Ok(())
    }
}

async fn connect(keyspace: Option<&Keyspace>) -> Result<Floodwall> {
    let mut builder = Floodwall::builder().max_concurrent_loads(CONNECTIONS);
    if let Some(Keyspace { url, namespace }) = keyspace {
        builder = builder.redis(url).namespace(namespace);
        builder = builder.redis_timeout(REDIS_TIMEOUT).lease(2 * REDIS_TIMEOUT);
    }
    let wall = builder.connect().await?;
    ensure_healthy(&wall)?;
    Ok(wall)
}

/// Floodwall carries on without Redis, but then the figures would not mean what the table says.
fn ensure_healthy(wall: &Floodwall) -> Result<()> {
    ensure!(
        matches!(wall.stats().redis, RedisHealth::Up | RedisHealth::NotUsed),
        "Redis is down or refuses writes; check the server, and run the demo again"
    );
    Ok(())
}

/// Where plain cache-aside keeps its copies.
pub enum Store {
    Memory(Mutex<HashMap<String, (Instant, Arc<Shop>)>>),
    Redis { connection: MultiplexedConnection, prefix: String },
}

impl Store {
    async fn open(keyspace: Option<&Keyspace>, cache_name: &str) -> Result<Self> {
        let Some(keyspace) = keyspace else { return Ok(Self::Memory(Mutex::default())) };
        let prefix = format!("{}{cache_name}:", keyspace.prefix());
        Ok(Self::Redis { connection: keyspace.connect().await?, prefix })
    }

    async fn get(&self, id: &str) -> Result<Option<Arc<Shop>>> {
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

    async fn set(&self, shop: &Arc<Shop>, ttl: Duration) -> Result<()> {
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
