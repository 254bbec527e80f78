//! The demo's own corner of the user's Redis.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use redis::{AsyncConnectionConfig, Client, RedisError, Value, aio::MultiplexedConnection};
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

    /// Proves, with no write, that the demo can use this Redis, and says where the keys will be.
    pub async fn check(&self) -> Result<String> {
        let scheme = self.url.split(':').next().unwrap_or_default().trim().to_ascii_lowercase();
        let unsupported = match scheme.as_str() {
            "rediss" | "valkeys" => Some("TLS"),
            "redis+sentinel" | "rediss+sentinel" => Some("Sentinel"),
            _ => match server_mode(&mut self.connect().await?).await.as_deref() {
                Some("cluster") => Some("Cluster"),
                Some("sentinel") => Some("Sentinel"),
                _ => None,
            },
        };
        if let Some(unsupported) = unsupported {
            bail!(
                "the demo does not support {unsupported}, though the library does. Give --redis a \
                 standalone server, such as redis://127.0.0.1:6379, or leave it out"
            );
        }
        let address = self.client()?.get_connection_info().addr().to_string();
        Ok(format!("Redis at {address}, under {}* (removed at the end)", self.prefix()))
    }

    pub async fn connect(&self) -> Result<MultiplexedConnection> {
        let client = self.client()?;
        let connected = async {
            let mut redis = client.get_multiplexed_async_connection_with_config(&patient()).await?;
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

    /// Sends nothing, so it also succeeds with a port that only hangs up.
    pub async fn connect_without_greeting(&self) -> Result<MultiplexedConnection> {
        let server = self.client()?.get_connection_info().clone();
        let silent = server.redis_settings().clone().set_skip_set_lib_name();
        let client = Client::open(server.set_redis_settings(silent))?;
        Ok(client.get_multiplexed_async_connection_with_config(&patient()).await?)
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

    pub fn client(&self) -> Result<Client> {
        Client::open(self.url.as_str()).map_err(|error| {
            anyhow!("--redis needs a URL such as redis://127.0.0.1:6379 ({error})")
        })
    }
}

fn patient() -> AsyncConnectionConfig {
    AsyncConnectionConfig::new()
        .set_connection_timeout(Some(REDIS_TIMEOUT))
        .set_response_timeout(Some(REDIS_TIMEOUT))
}

/// `HELLO` needs no ACL permission. A proxy may not know it, and then passes for one server.
async fn server_mode(redis: &mut MultiplexedConnection) -> Option<String> {
    let mut hello: HashMap<String, Value> = redis::cmd("HELLO").query_async(redis).await.ok()?;
    redis::from_redis_value(hello.remove("mode")?).ok()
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
