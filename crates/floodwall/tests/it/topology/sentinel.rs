use super::{Traffic, stop_replicating};
use crate::{settings::assert_config_error, support::*};
use testbed::{Proxy, Redis, SentinelGroup};

fn tracking_clients(server: &Redis) -> usize {
    server.query::<String>(&["CLIENT", "LIST"]).matches("flags=t").count()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_switch_is_followed_although_the_old_primary_keeps_answering() {
    let group = SentinelGroup::start();
    group.settle();
    let traffic = Traffic::start(&group.url()).await;
    group.fail_over();
    let announced = std::time::Instant::now();
    let [old, new] = &group.servers;
    eventually("both processes have moved", async || {
        tracking_clients(new) == 2 && tracking_clients(old) == 0
    })
    .await;
    assert!(announced.elapsed() < secs(1), "{:?}", announced.elapsed());
    assert!(old.info("replication").contains("role:master"));
    traffic.finish(&group.url()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_killed_primary_is_replaced_and_the_cache_stays_warm() {
    let group = SentinelGroup::start();
    group.settle();
    let traffic = Traffic::start(&group.url()).await;
    let shops = traffic.caches[1].clone();
    read(&shops, 1000).await;
    testbed::wait_until("it is replicated", || {
        group.servers[1].query(&["EXISTS", "fw:app:shop:1000"])
    });
    group.servers[0].kill();
    health_is(&traffic.walls[0], RedisHealth::Down).await;
    recovered(&traffic.walls[0]).await;
    traffic.finish(&group.url()).await;
    assert_eq!(meta(&shops, 1000).await.source, Source::Redis);
}

/// 1. The old primary takes an invalidation, and its replica does not get it.
/// 2. A read is sent to the old primary, which does not answer.
/// 3. The process switches, and the read goes to the new primary ahead of the replay.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_read_that_crosses_a_switch_cannot_overtake_the_replay() {
    let ((group, links), db) = (SentinelGroup::behind_proxies(), Db::default());
    group.settle();
    let wall = connected(patient(&group.url()).redis_timeout(secs(30))).await;
    let shops = db.behind(wall.cache("shop"));
    read(&shops, 7).await;
    stop_replicating(&group.servers[0], &group.servers[1]);
    db.set(7, "new");
    shops.invalidate(&7).await.unwrap();

    links[0].hold_replies();
    let gets = group.servers[0].calls("get");
    let crossing = spawn_read(&shops, 7);
    testbed::wait_until("the read is sent", || group.servers[0].calls("get") > gets);
    group.fail_over();
    assert_eq!(crossing.await.unwrap(), "new");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_invalidation_that_the_replica_never_got_is_replayed() {
    let (group, db) = (SentinelGroup::start(), Db::default());
    group.settle();
    let new = &group.servers[1];
    let wall = connected(patient(&group.url())).await;
    let shops = db.behind(wall.cache("shop"));
    read(&shops, 7).await;
    stop_replicating(&group.servers[0], &group.servers[1]);
    db.set(7, "new");
    shops.invalidate(&7).await.unwrap();
    assert!(new.query::<bool>(&["EXISTS", "fw:app:shop:7"]));

    group.fail_over();
    eventually("the process has moved", async || tracking_clients(new) == 1).await;
    assert_eq!(read(&shops, 7).await, "new");
    recovered(&wall).await;
    assert_eq!(
        read(&db.behind(connected(patient(&group.url())).await.cache("shop")), 7).await,
        "new"
    );
}

#[tokio::test]
async fn one_live_sentinel_is_enough_and_a_wrong_group_is_named() {
    let group = SentinelGroup::start();
    assert_config_error(
        Floodwall::connect(&group.url().replace("/main", "/other"), "app").await,
        "no group named \"other\"",
    );
    assert_config_error(
        Floodwall::connect(&group.sentinels[0].url(), "app").await,
        "redis+sentinel://",
    );
    group.sentinels[0].kill();
    group.sentinels[1].freeze();
    let wall = connected(patient(&format!("{}/2", group.url())).redis_timeout(secs(1))).await;
    read(&Db::default().behind(wall.cache("shop")), 7).await;
    assert!(group.primary().info("keyspace").contains("db2:keys=2"));
}

/// As a managed service does it: the address moves, and old connections stay on the demoted node.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_address_that_moves_to_a_new_primary_is_followed() {
    let (old, db) = (Redis::start(), Db::default());
    let (new, address) = (Redis::start_replica_of(&old), Proxy::start(old.port()));
    let wall = connected(patient(&address.url())).await;
    let shops = db.behind(wall.cache("shop"));
    read(&shops, 7).await;
    old.query::<()>(&["FAILOVER"]);
    testbed::wait_until("the roles have changed", || {
        old.info("replication").contains("master_link_status:up")
    });
    address.redirect(new.port());
    db.set(7, "new");
    assert_eq!(shops.invalidate(&7).await.unwrap_err().kind(), ErrorKind::Undelivered);
    recovered(&wall).await;
    assert_eq!((read(&shops, 7).await.as_str(), tracking_clients(&new)), ("new", 1));
}
