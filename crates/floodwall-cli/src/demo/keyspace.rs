//! The demo's own corner of the user's Redis.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use redis::{AsyncConnectionConfig, Client, RedisError, aio::MultiplexedConnection};
use serde::{Deserialize, Serialize};

/// Generous, because the callers can keep every core of the machine busy.
pub const REDIS_TIMEOUT: Duration = Duration::from_secs(5);

/// Not `Debug`: the URL may hold a password.
#[derive(Clone, Serialize, Deserialize)]
pub struct Keyspace {
    pub url: String,
    pub namespace: String,
}

impl Keyspace {
    pub fn unique(url: String) -> Self {
        Self { url, namespace: format!("demo-{:016x}", fastrand::u64(..)) }
    }

    /// What every key of this run starts with, Floodwall's and plain cache-aside's alike.
    pub fn prefix(&self) -> String {
        format!("fw:{}:", self.namespace)
    }

    /// Proves that Redis answers, and says where the keys will be.
    pub async fn check(&self) -> Result<String> {
        self.connect().await?;
        let address = self.client()?.get_connection_info().addr().to_string();
        Ok(format!("Redis at {address}, under {}* (removed at the end)", self.prefix()))
    }

    pub async fn connect(&self) -> Result<MultiplexedConnection> {
        let client = self.client()?;
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(REDIS_TIMEOUT))
            .set_response_timeout(Some(REDIS_TIMEOUT));
        let connected = async {
            let mut redis = client.get_multiplexed_async_connection_with_config(&config).await?;
            redis::cmd("PING").exec_async(&mut redis).await?;
            Ok(redis)
        };
        connected.await.map_err(|error: RedisError| {
            let address = client.get_connection_info().addr();
            let fix = if error.is_io_error() {
                "Start it, or leave out --redis to cache in memory"
            } else {
                "Check the URL: redis://user:password@host:port/database"
            };
            anyhow!("cannot use Redis at {address} ({error}). {fix}")
        })
    }

    pub async fn remove_keys(&self) -> Result<()> {
        let pattern = format!("{}*", self.prefix());
        let removed = async {
            let mut redis = self.connect().await?;
            // A killed worker's last commands can land during a sweep, so stop at an empty one.
            while sweep(&mut redis, &pattern).await? > 0 {}
            anyhow::Ok(())
        };
        removed.await.with_context(|| format!("the demo could not remove its keys, {pattern}"))
    }

    fn client(&self) -> Result<Client> {
        Client::open(self.url.as_str()).map_err(|error| {
            anyhow!("--redis needs a URL such as redis://127.0.0.1:6379 ({error})")
        })
    }
}

async fn sweep(redis: &mut MultiplexedConnection, pattern: &str) -> Result<usize> {
    let (mut cursor, mut removed) = (0, 0);
    loop {
        let mut scan = redis::cmd("SCAN");
        scan.arg(cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(1000);
        let (next, keys): (u64, Vec<Vec<u8>>) = scan.query_async(redis).await?;
        if !keys.is_empty() {
            removed += redis::cmd("UNLINK").arg(keys).query_async::<usize>(redis).await?;
        }
        if next == 0 {
            return Ok(removed);
        }
        cursor = next;
    }
}
