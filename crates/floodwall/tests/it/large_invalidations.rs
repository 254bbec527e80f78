//! Many keys in one invalidation, which share commands.

use crate::{
    core::filter::{is_filtered, tight},
    support::*,
};
use floodwall::BloomFilter;
use futures_util::FutureExt;
use std::ops::Range;
use testbed::{Cluster, Proxy, Redis};

on_every_site!(every_key_is_deleted_and_added_to_a_filter_that_is_being_built_or_built);

const KEYS: i64 = 2000;

async fn write(db: &Db, shops: &Shops, ids: Range<i64>) -> Result<(), floodwall::Error> {
    ids.clone().for_each(|id| db.set(id, "new"));
    shops.invalidate_many(&Vec::from_iter(ids)).await
}

async fn are_new(shops: &Shops, ids: Range<i64>) -> bool {
    read_many(shops, ids).await.iter().all(|row| row.as_deref() == Some("new"))
}

async fn every_key_is_deleted_and_added_to_a_filter_that_is_being_built_or_built(site: Site) {
    let (db, scans) = (Db::default(), Db::default());
    let writer = db.behind_in_batches(site.process().await.cache("shop"));
    read_many(&writer, 0..100).await;
    write(&db, &writer, 0..100).await.unwrap();

    scans.hold();
    let cache = site.process().await.cache("shop").local_max_bytes(0);
    let filter = BloomFilter::expecting(10_000).false_positive_rate(1e-8);
    let reader = db.with_filter(cache, filter, 0, &scans);
    scans.begun(1).await;
    write(&db, &writer, 100..1000).await.unwrap();
    scans.release();
    reader.filter_built().await;
    write(&db, &writer, 1000..KEYS).await.unwrap();
    assert!(are_new(&reader, 0..KEYS).await && is_filtered(&reader, -1).await);
    assert_eq!(scans.loads(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn keys_share_their_commands_and_known_keys_change_no_page() {
    let (redis, db) = (Redis::start(), Db::default());
    let shops = db.behind(connected(patient(&redis.url())).await.cache("shop"));
    let scripts = || redis.calls("evalsha") + redis.calls("eval");
    let before = (redis.calls("del"), scripts());
    write(&db, &shops, 0..KEYS).await.unwrap();
    // Connecting may have left a name or two to sweep.
    assert!(redis.calls("del") - before.0 < 10 && scripts() - before.1 < 5);

    let peer = connected(patient(&redis.url())).await;
    let filtered = db.with_filter(peer.cache("shop"), tight(), 0, &Db::default());
    filtered.filter_built().await;
    let before = scripts();
    write(&db, &shops, 0..KEYS).await.unwrap();
    assert!(scripts() - before < 1000 && redis.calls("setbit") == 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_server_that_refuses_a_shared_delete_gets_each_key_alone() {
    let (redis, db) = (Redis::start(), Db::default());
    // No command can name keys of both caches.
    let rules = ["default", "-del", "(+del ~fw:app:shop:*)", "(+del ~fw:app:user:*)"];
    redis.query::<()>(&[&["ACL", "SETUSER"], &rules[..]].concat());
    let wall = connected(patient(&redis.url())).await;
    let [shops, users] = ["shop", "user"].map(|name| db.behind_in_batches(wall.cache(name)));
    let ids = Vec::from_iter(0..20);
    tokio::join!(read_many(&shops, 0..20), read_many(&users, 0..20));
    ids.iter().for_each(|&id| db.set(id, "new"));
    wall.changes().keys(&shops, &ids).keys(&users, &ids).invalidate().await.unwrap();
    assert!(are_new(&shops, 0..20).await && are_new(&users, 0..20).await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn in_a_cluster_moving_keys_are_followed_and_only_a_dead_shards_are_queued() {
    let (cluster, db) = (Cluster::start(), Db::default());
    let wall = connected(patient(&cluster.url())).await;
    let shops = db.behind_in_batches(wall.cache("shop").local_max_bytes(0));
    read_many(&shops, 0..100).await;
    cluster.move_slot("fw:app:shop:7", || {
        let written = write(&db, &shops, 0..100);
        tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(written)).unwrap()
    });
    assert!(are_new(&shops, 0..100).await);

    let dead = (cluster.owner("fw:app:shop") + 1) % 3;
    let lost = (0..100).filter(|id| cluster.owner(&format!("fw:app:shop:{id}")) == dead).count();
    cluster.nodes[dead].kill();
    assert_eq!(write(&db, &shops, 0..100).await.unwrap_err().kind(), ErrorKind::Undelivered);
    assert_eq!(wall.stats().undelivered_invalidations, lost);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn keys_that_redis_refused_are_replayed() {
    let (redis, db) = (Redis::start(), Db::default());
    let wall = connected(patient(&redis.url())).await;
    let shops = db.behind_in_batches(wall.cache("shop"));
    read_many(&shops, 0..300).await;
    redis.query::<()>(&["ACL", "SETUSER", "default", "-del"]);
    assert_eq!(write(&db, &shops, 0..300).await.unwrap_err().kind(), ErrorKind::Undelivered);
    redis.query::<()>(&["ACL", "SETUSER", "default", "+del"]);
    recovered(&wall).await;
    let peer = db.behind_in_batches(connected(patient(&redis.url())).await.cache("shop"));
    assert!(are_new(&peer, 0..300).await);
}

#[tokio::test]
async fn copies_go_though_redis_has_yet_to_answer_or_the_call_is_cancelled() {
    let (redis, db) = (Redis::start(), Db::default());
    let proxy = Proxy::start(redis.port());
    let wall =
        connected(patient(&proxy.url()).redis_timeout(secs(300)).outage_ttl(secs(300))).await;
    let shops = db.behind_in_batches(wall.cache("shop"));
    let (awaited, cancelled) = (Vec::from_iter(0..100), Vec::from_iter(100..200));
    for id in 0..200 {
        copy_locally(&shops, id).await;
    }
    proxy.blackhole();
    assert!(shops.invalidate_many(&cancelled).now_or_never().is_none());
    assert_eq!(shops.stats().local_entries, 100);
    tokio::select! {
        _ = shops.invalidate_many(&awaited) => panic!("Redis cannot have answered"),
        () = eventually("the copies are gone", async || shops.stats().local_entries == 0) => {}
    }
}

/// 1. The invalidation begins. 2. A `refresh` begins, and keeps the copy in case Redis fails.
/// 3. The invalidation is cancelled. 4. Redis fails, and so does the database.
#[tokio::test]
async fn a_failed_refresh_brings_back_no_copy_that_a_cancelled_call_invalidated() {
    let (redis, db) = (Redis::start(), Db::default());
    let proxy = Proxy::start(redis.port());
    let wall = connected(patient(&proxy.url()).outage_ttl(secs(300))).await;
    let shops = db.behind(wall.cache("shop").stale_if_error(secs(3600)));
    copy_locally(&shops, 7).await;
    landed(&shops).await;
    proxy.blackhole();
    let ids = Vec::from_iter(0..100);
    let mut invalidation = Box::pin(shops.invalidate_many(&ids));
    let mut refresh = Box::pin(shops.refresh(&7));
    assert!(invalidation.as_mut().now_or_never().is_none());
    assert!(refresh.as_mut().now_or_never().is_none());
    drop(invalidation);
    assert!(wall.stats().undelivered_invalidations >= 100);

    proxy.cut();
    db.fail(true);
    assert_eq!(refresh.await.unwrap_err().kind(), ErrorKind::Undelivered);
    assert_eq!(failure(&shops, 7).await, ErrorKind::Load);
}
