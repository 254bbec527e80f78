//! Waiting for replicas to have this process's invalidations, which no one replays once it is gone.
//!
//! Offsets are polled, since `WAIT` would stall the link and needs a right of its own.

use super::{Redis, node::Node, replica::primary_state};
use crate::{clock::Micros, defaults::REPLAY_WINDOW};
use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::InfoDict;
use std::time::Duration;
use tokio::time::{sleep, timeout};

pub(crate) const RETENTION: Micros = REPLAY_WINDOW.as_micros() as Micros;

#[derive(Default)]
pub(super) struct Replicas {
    /// The most that were known of late, and when. One that has just dropped off can be promoted.
    expected: Mutex<(usize, Micros)>,
    /// When an invalidation last reached their primary.
    pub owed_since: Mutex<Option<Micros>>,
}

impl Replicas {
    pub fn expect(&self, count: usize, now: Micros) {
        let mut expected = self.expected.lock();
        if count >= expected.0 || now - expected.1 > RETENTION {
            *expected = (count, now);
        }
    }
}

/// A primary's replication offset, and those of its replicas. `None` if it will not say.
async fn offsets(node: &Node) -> Option<(u64, Vec<u64>)> {
    let link = node.live_link().filter(|link| link.facts.may_ask)?;
    if link.facts.identity.is_none() {
        let (written, replicas) = primary_state(node).await?;
        let offsets = replicas.iter().map(|replica| replica.replication_offset.max(0) as u64);
        return Some((written, offsets.collect()));
    }
    let info: InfoDict = link.ask(redis::pipe().cmd("INFO").arg("replication")).await?;
    let replicas = (0..).map_while(|index| info.get::<String>(&format!("slave{index}")));
    let offset = |line: String| line.split_once("offset=")?.1.split(',').next()?.parse().ok();
    let replicas = replicas.map(|line| offset(line).unwrap_or(0)).collect();
    Some((info.get("master_repl_offset").filter(|_| !info.contains_key(&"master_host"))?, replicas))
}

async fn replicated(node: &Node) -> Option<()> {
    let (written, mut replicas) = offsets(node).await?;
    let expected = node.replicas.expected.lock().0.max(replicas.len());
    while replicas.iter().filter(|&&offset| offset >= written).count() < expected {
        sleep(Duration::from_millis(20)).await;
        replicas = offsets(node).await?.1;
    }
    Some(())
}

/// Gives the number of primaries whose replicas were not seen to catch up, and whether any other
/// would not tell of its replicas at all.
pub(crate) async fn await_replicas(redis: &Redis, patience: Duration) -> (usize, bool) {
    let (routes, now) = (redis.routes.load_full(), redis.clock.now());
    let owed = |node: &Node| node.replicas.owed_since.lock().is_some_and(|at| now - at < RETENTION);
    let waits = routes.primaries.iter().filter(|node| owed(node)).map(async |node| {
        let has_no_offsets = node.live_link().is_some_and(|link| !link.facts.has_offsets);
        match timeout(patience, replicated(node)).await {
            Ok(Some(())) => (0, false),
            Ok(None) if has_no_offsets => (0, true),
            _ => (1, false),
        }
    });
    join_all(waits).await.into_iter().fold((0, false), |all, one| (all.0 + one.0, all.1 | one.1))
}
