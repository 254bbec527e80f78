//! Somewhere that Redis runs.

use floodwall::{Floodwall, FloodwallBuilder, RedisHealth};
use redis::FromRedisValue;
use std::time::Duration;
use testbed::{Cluster, Redis, SentinelGroup};

pub enum Site {
    Standalone(Redis),
    Sentinel(Box<SentinelGroup>),
    Cluster(Cluster),
}

/// Default settings, but for a timeout that a loaded test machine does not take for an outage.
pub fn patient(url: &str) -> FloodwallBuilder {
    Floodwall::builder().redis(url).namespace("app").redis_timeout(Duration::from_secs(5))
}

pub async fn connected(builder: FloodwallBuilder) -> Floodwall {
    let wall = builder.connect().await.unwrap();
    super::health_is(&wall, RedisHealth::Up).await;
    wall
}

impl Site {
    pub fn standalone() -> Self {
        Self::Standalone(Redis::start())
    }

    /// A server that speaks only RESP2, and so cannot push.
    pub fn untracked() -> Self {
        Self::Standalone(Redis::start_with(&["--rename-command", "HELLO", ""]))
    }

    pub fn sentinel() -> Self {
        Self::Sentinel(SentinelGroup::start().into())
    }

    pub fn cluster() -> Self {
        Self::Cluster(Cluster::start())
    }

    pub fn builder(&self) -> FloodwallBuilder {
        match self {
            Self::Standalone(redis) => patient(&redis.url()),
            Self::Sentinel(group) => patient(&group.url()),
            Self::Cluster(cluster) => patient(&cluster.url()),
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
            Self::Sentinel(group) => group.primary().query(command),
            Self::Cluster(cluster) => cluster.query(command),
        }
    }

    pub fn flush(&self) {
        match self {
            Self::Cluster(cluster) => {
                cluster.nodes.iter().for_each(|node| node.query(&["FLUSHALL"]))
            }
            _ => self.query(&["FLUSHALL"]),
        }
    }
}
