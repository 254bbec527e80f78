//! A leader with a checkpoint.

use crate::support::*;
use floodwall::{Checkpoint, Election, Outcome};
use futures_util::future::join_all;
use std::time::Instant;
use testbed::{Proxy, Redis};

on_every_site!(one_process_leads_each_seat_and_hands_over_its_checkpoint);

fn saying(text: &str) -> Checkpoint {
    Checkpoint { data: text.into(), as_of: None }
}

fn stand(wall: &Floodwall, seat: &str) -> Election {
    wall.election("job", seat).unwrap()
}

async fn leads(election: &mut Election, text: &str) -> bool {
    election.campaign(&saying(text)).await.is_ok_and(|outcome| outcome.is_leader)
}

/// Each peer's checkpoint, whether it leads, and whether it is live.
fn peers(outcome: &Outcome) -> Vec<(&str, bool, bool)> {
    let peers = outcome.peers.iter();
    peers
        .map(|it| (str::from_utf8(&it.checkpoint.data).unwrap(), it.is_leader, it.is_live))
        .collect()
}

async fn one_process_leads_each_seat_and_hands_over_its_checkpoint(site: Site) {
    let walls = [site.process().await, site.process().await];
    let mut all = Vec::from_iter((0..8).map(|index| stand(&walls[index % 2], "a")));
    let won = join_all(all.iter_mut().map(|election| leads(election, "first"))).await;
    assert_eq!(won.iter().filter(|&&won| won).count(), 1);
    let mut leaver = all.swap_remove(won.iter().position(|&won| won).unwrap());
    let successor = &mut all[0];

    let as_of = Instant::now() - secs(20);
    leaver.assist(&Checkpoint { as_of: Some(as_of), ..saying("leaving") }).await.unwrap();
    let outcome = successor.campaign(&saying("second")).await.unwrap();
    assert_eq!((outcome.is_leader, peers(&outcome)), (true, vec![("leaving", false, true)]));
    let heard = outcome.peers[0].checkpoint.as_of.unwrap();
    assert!(heard.max(as_of) - heard.min(as_of) < secs(1));

    leaver.retire(&saying("last")).await.unwrap();
    let outcome = stand(&walls[0], "b").campaign(&saying("other")).await.unwrap();
    assert_eq!(peers(&outcome), [("last", false, false), ("second", true, true)]);
    assert!(outcome.is_leader && outcome.peers.iter().all(|peer| !peer.is_rival));
    assert!(site.query::<i64>(&["PTTL", "fw:app:#election:job"]) > 0);
}

#[tokio::test]
async fn a_silent_leader_is_replaced_and_cannot_overwrite_its_successor() {
    let site = Site::standalone();
    let wall = site.process().await;
    let [mut old, mut new] = [(); 2].map(|()| stand(&wall, "a"));
    assert!(leads(&mut old, "old").await);
    eventually("the term runs out", async || leads(&mut new, "new").await).await;
    let refused = old.campaign(&saying("late")).await.unwrap();
    assert_eq!((refused.is_leader, peers(&refused)), (false, vec![("new", true, true)]));
    assert_eq!(peers(&new.observe().await.unwrap()), [("old", false, false)]);
}

#[tokio::test]
async fn the_leader_keeps_its_seat_through_a_flush_and_an_outage() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port());
    let wall = connected(patient(&proxy.url())).await;
    let [mut leader, mut standby] = [(); 2].map(|()| stand(&wall, "a"));
    assert!(leads(&mut leader, "").await && !leads(&mut standby, "").await);
    redis.query::<()>(&["FLUSHALL"]);
    assert!(!leads(&mut standby, "").await && leads(&mut leader, "").await);

    proxy.cut();
    health_is(&wall, RedisHealth::Down).await;
    assert_eq!(leader.observe().await.unwrap_err().kind(), ErrorKind::RedisDown);
    let onlooker = connected(patient(&redis.url())).await;
    eventually("the term runs out", async || {
        !stand(&onlooker, "b").observe().await.unwrap().peers[0].is_live
    })
    .await;
    proxy.heal();
    health_is(&wall, RedisHealth::Up).await;
    let outcome = standby.campaign(&saying("")).await.unwrap();
    assert!(!outcome.is_leader && outcome.steady_for.is_zero());
    assert!(leads(&mut leader, "").await);
}

#[tokio::test]
async fn whatever_else_is_under_the_name_is_replaced() {
    let site = Site::standalone();
    let wall = site.process().await;
    for command in [["SET", "fw:app:#election:job", "FE"], ["RPUSH", "fw:app:#election:job", "a"]] {
        site.flush();
        site.query::<redis::Value>(&command);
        assert!(leads(&mut stand(&wall, "a"), "").await, "{command:?}");
    }
}

#[tokio::test]
async fn with_no_redis_the_process_leads_and_bad_input_is_refused() {
    let wall = Floodwall::in_memory();
    assert!(leads(&mut stand(&wall, "a"), "").await);
    assert_eq!(wall.election("a:b", "").unwrap_err().kind(), ErrorKind::Config);
    let too_large = stand(&wall, "a").campaign(&saying(&"x".repeat(2 << 20))).await;
    assert_eq!(too_large.unwrap_err().kind(), ErrorKind::Config);
}

#[tokio::test]
async fn an_invalidation_counts_as_replicated_only_once_the_replica_has_it() {
    let primary = Redis::start();
    let replica = Redis::start_replica_of(&primary);
    let wall = connected(patient(&primary.url())).await;
    replica.freeze();
    primary.query::<()>(&["SET", "fw:app:#tag:shops", "token"]);
    wall.invalidate_tag("shops").await.unwrap();
    assert!(wall.has_delivered() && !wall.await_replicas(ms(200)).await);
    replica.thaw();
    assert!(wall.await_replicas(secs(30)).await);

    primary.kill();
    wall.invalidate_tag("shops").await.unwrap_err();
    assert!(!wall.has_delivered() && !wall.await_replicas(ms(200)).await);
}
