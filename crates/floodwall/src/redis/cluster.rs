//! Follows a Cluster's slot map.
//!
//! A failover leaves connections open and says nothing, so the map is polled as well as re-read
//! after a redirect or a lost link.

use super::{Redis, endpoint::relocate, handshake, routes::Shard};
use redis::{ConnectionInfo, Value, from_redis_value_ref};
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::time::{sleep, timeout};

const POLL: Duration = Duration::from_millis(500);
/// Resharding redirects thousands of calls, and one re-read serves them all.
const REST: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Map {
    shards: Vec<Shard>,
    /// Replicas too: when every primary is gone, they know the successors.
    members: Vec<ConnectionInfo>,
}

impl Map {
    fn parse(reply: &Value, asked: &ConnectionInfo) -> Option<Self> {
        let member = |member: &Value| {
            let [host, port, ..] = member.as_sequence()? else { return None };
            let host: Option<String> = from_redis_value_ref(host).ok()?;
            Some(relocate(asked, &host.unwrap_or_default(), from_redis_value_ref(port).ok()?))
        };
        let mut rows = Vec::new();
        let mut map = Self::default();
        for row in reply.as_sequence()? {
            let [first, last, members @ ..] = row.as_sequence()? else { return None };
            rows.push((
                from_redis_value_ref::<u16>(first).ok()?..=from_redis_value_ref(last).ok()?,
                member(members.first()?)?,
            ));
            map.members.extend(members.iter().filter_map(member));
        }
        rows.sort_by_key(|(slots, _)| *slots.start());
        for (slots, primary) in rows {
            match map.shards.iter_mut().find(|(known, _)| known.addr() == primary.addr()) {
                Some((_, ranges)) => ranges.push(slots),
                None => map.shards.push((primary, vec![slots])),
            }
        }
        Some(map).filter(|map| !map.shards.is_empty())
    }
}

/// Idle for as long as no server says that it is part of a Cluster.
pub(super) async fn watch(redis: Arc<Redis>) {
    let seed = redis.routes.load().primaries[0].clone();
    loop {
        match seed.linked().await {
            Some(link) if link.facts.cluster => break,
            _ => _ = redis.discovered.set(Ok(())),
        }
        redis.topology_doubt.notified().await;
    }
    let mut members = Vec::new();
    loop {
        if let Some(map) = fetch(&redis, &members).await {
            redis.set_primaries(map.shards);
            members = map.members;
        }
        let _ = redis.discovered.set(Ok(()));
        sleep(REST).await;
        let _ = timeout(POLL - REST, redis.topology_doubt.notified()).await;
    }
}

async fn fetch(redis: &Redis, members: &[ConnectionInfo]) -> Option<Map> {
    let mut slots = redis::pipe();
    slots.cmd("CLUSTER").arg("SLOTS");
    // A redirect's target has the newest view. Otherwise any node will do, but not always the same
    // one, which could be cut off from the rest.
    let mut nodes = redis.routes.load().primaries.clone();
    fastrand::shuffle(&mut nodes);
    let redirected_to = redis.redirected_to.lock().take();
    for node in redirected_to.iter().chain(&nodes) {
        if let Some(link) = node.live_link()
            && let Ok(answer) = link.send(&slots).await
        {
            return Map::parse(answer.values.first()?, &node.info);
        }
    }
    let member = members.get(fastrand::usize(..=members.len())).unwrap_or(&redis.endpoint.seed);
    let mut connection = handshake::connect(member, None, redis.settings.timeout).await.ok()?;
    let reply = handshake::within(
        redis.settings.timeout,
        pin!(connection.send_packed_commands(&slots, 0, 1)),
    )
    .await
    .ok()?;
    Map::parse(reply.first()?, member)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_slot_map_is_refused_or_has_a_shard() {
        let reply =
            b"*1\r\n*4\r\n:0\r\n:16383\r\n*2\r\n$1\r\na\r\n:7000\r\n*2\r\n$1\r\nb\r\n:7001\r\n";
        let asked = "redis://seed".parse().unwrap();
        let parse = |bytes: &[u8]| Map::parse(&redis::parse_redis_value(bytes).ok()?, &asked);
        assert_eq!(parse(reply).unwrap().members.len(), 2);
        for map in crate::fuzz::damaged(reply).take(10_000).filter_map(|bytes| parse(&bytes)) {
            assert!(!map.shards.is_empty() && map.shards.len() <= map.members.len());
        }
    }
}
