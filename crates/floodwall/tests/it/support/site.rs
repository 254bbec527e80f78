//! Somewhere that Redis runs.

use floodwall::{Floodwall, FloodwallBuilder, RedisHealth};
use redis::FromRedisValue;
use std::time::Duration;
use testbed::Redis;

pub enum Site {
    Standalone(Redis),
}

/// Default settings, but for a timeout that a loaded test machine does not take for an outage.
pub fn patient(url: &str) -> FloodwallBuilder {
    Floodwall::builder().redis(url).namespace("app").redis_timeout(Duration::from_secs(5))
}

pub async fn connected(builder: FloodwallBuilder) -> Floodwall {
    let wall = builder.connect().await.unwrap();
    testbed::eventually("Redis is up", async || wall.stats().redis == RedisHealth::Up).await;
    wall
}

impl Site {
    pub fn standalone() -> Self {
        Self::Standalone(Redis::start())
    }

    pub fn builder(&self) -> FloodwallBuilder {
        match self {
            Self::Standalone(redis) => patient(&redis.url()),
        }
    }

    /// Each `Floodwall` has its own connections, local tiers and budget, as a process has.
    pub async fn process(&self) -> Floodwall {
        connected(self.builder()).await
    }

    /// Runs a command whose first argument is its key, as another client.
    pub fn query<T: FromRedisValue>(&self, command: &[&str]) -> T {
        match self {
            Self::Standalone(redis) => redis.query(command),
        }
    }

    pub fn flush(&self) {
        self.query::<()>(&["FLUSHALL"]);
    }
}
