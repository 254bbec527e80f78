//! Groups: tags of one cache, which a Bloom filter hears of.

use crate::{
    core::filter::{filters_again, is_filtered, tight},
    support::*,
};
use floodwall::CacheBuilder;
use testbed::{Proxy, Redis};

on_every_site!(a_group_ends_its_own_caches_entries_alone, a_groups_new_row_passes_every_filter);

/// Ids 10 to 19 are in the group `tens:1`, and -10 to -19 in `tens:-1`.
fn in_tens(wall: &Floodwall, name: &str) -> CacheBuilder<i64, String> {
    wall.cache(name).groups(|id: &i64| [format!("tens:{}", id / 10)])
}

async fn invalidate(wall: &Floodwall, shops: &Shops, group: &str) -> Result<(), ErrorKind> {
    wall.changes().group(shops, group).invalidate().await.map_err(|error| error.kind())
}

async fn is_found(shops: &Shops, id: i64) {
    eventually("the row is found", async || shops.get(&id).await.unwrap().is_some()).await;
}

async fn a_group_ends_its_own_caches_entries_alone(site: Site) {
    let (db, wall) = (Db::default(), site.process().await);
    let [shops, others] = ["shop", "other"].map(|name| db.behind(in_tens(&wall, name)));
    let peer = db.behind(in_tens(&site.process().await, "shop"));
    for id in [10, 11, 20] {
        for cache in [&shops, &others, &peer] {
            read(cache, id).await;
        }
        db.set(id, "new");
    }
    wall.invalidate_tag("tens:2").await.unwrap();
    invalidate(&wall, &shops, "tens:1").await.unwrap();
    assert_eq!([read(&shops, 10).await, read(&shops, 11).await], ["new", "new"]);
    becomes(&peer, 11, "new").await;
    assert_eq!([read(&shops, 20).await, read(&others, 10).await], ["old", "old"]);
}

async fn a_groups_new_row_passes_every_filter(site: Site) {
    let (db, scans, wall) = (Db::default(), Db::default(), site.process().await);
    let shops = db.with_filter(in_tens(&wall, "shop"), tight(), 10, &scans);
    let peer = db.with_filter(in_tens(&site.process().await, "shop"), tight(), 10, &scans);
    filters_again(&shops).await;
    filters_again(&peer).await;
    assert!(is_filtered(&shops, -11).await && is_filtered(&peer, -11).await);
    db.set(-11, "inserted");
    invalidate(&wall, &shops, "tens:-1").await.unwrap();
    assert_eq!(read(&shops, -11).await, "inserted");
    is_found(&peer, -11).await;

    let writer = site.process().await;
    db.set(-21, "inserted");
    invalidate(&writer, &db.behind(writer.cache("shop")), "tens:-2").await.unwrap();
    is_found(&peer, -21).await;
    assert!(is_filtered(&peer, -31).await);
    assert_eq!(scans.loads(), 1);
}

#[tokio::test]
async fn a_group_that_is_invalidated_during_a_scan_is_in_the_filter_that_it_builds() {
    let site = Site::standalone();
    for wall in [Floodwall::in_memory(), site.process().await] {
        let (db, scans) = (Db::default(), Db::default());
        scans.hold();
        let shops = db.with_filter(in_tens(&wall, "shop"), tight(), 10, &scans);
        scans.begun(1).await;
        db.set(-11, "inserted");
        invalidate(&wall, &shops, "tens:-1").await.unwrap();
        scans.release();
        filters_again(&shops).await;
        assert_eq!((read(&shops, -11).await.as_str(), scans.loads()), ("inserted", 1));
    }
}

#[tokio::test]
async fn a_load_that_began_before_its_groups_invalidation_is_not_stored() {
    let (site, db) = (Site::standalone(), Db::default());
    let wall = site.process().await;
    let shops = db.behind(in_tens(&wall, "shop"));
    db.hold();
    let slow = spawn_read(&shops, 11);
    db.begun(1).await;
    db.set(11, "new");
    invalidate(&wall, &shops, "tens:1").await.unwrap();
    db.release();
    slow.await.unwrap();
    assert_eq!(read(&shops, 11).await, "new");
}

#[tokio::test]
async fn groups_are_replayed_after_an_outage_and_too_many_become_a_clear() {
    for more in [0, 110_000] {
        let (redis, db, scans) = (Redis::start(), Db::default(), Db::default());
        let proxy = Proxy::start(redis.port());
        let wall = connected(patient(&proxy.url())).await;
        let shops = db.with_filter(in_tens(&wall, "shop"), tight(), 20, &scans);
        let peer = in_tens(&connected(patient(&redis.url())).await, "shop");
        let peer = db.with_filter(peer, tight(), 20, &scans);
        filters_again(&shops).await;
        filters_again(&peer).await;
        assert!(is_filtered(&shops, -11).await && is_filtered(&peer, -11).await);
        copy_locally(&peer, 11).await;

        proxy.cut();
        health_is(&wall, RedisHealth::Down).await;
        db.set(11, "new");
        db.set(-11, "inserted");
        let groups = [1, -1].into_iter().chain(100..100 + more).map(|tens| format!("tens:{tens}"));
        let changes = groups.fold(wall.changes(), |all, group| all.group(&shops, group));
        assert_eq!(changes.invalidate().await.unwrap_err().kind(), ErrorKind::Undelivered);
        assert_eq!(wall.stats().undelivered_invalidations, if more == 0 { 2 } else { 1 });
        assert_eq!(read(&shops, -11).await, "inserted");
        proxy.heal();
        becomes(&peer, 11, "new").await;
        is_found(&peer, -11).await;
    }
}

#[tokio::test]
async fn the_spellings_of_a_group_meet_at_any_length() {
    let (site, long) = (Site::standalone(), "x".repeat(5000));
    let wall = site.process().await;
    let pairs = [("Ann", "ÄNN "), ("ann", "Ann"), ("7", "007"), (&long, &long.to_uppercase())];
    for (number, (carried, named)) in pairs.into_iter().enumerate() {
        let (db, carried) = (Db::default(), carried.to_owned());
        let cache = wall.cache(&format!("shop{number}"));
        let shops =
            db.behind(cache.groups(move |_: &i64| [carried.clone(), carried.to_lowercase()]));
        read(&shops, 7).await;
        db.set(7, "new");
        invalidate(&wall, &shops, &format!("{named}b")).await.unwrap();
        assert_eq!(read(&shops, 7).await, "old");
        invalidate(&wall, &shops, named).await.unwrap();
        assert_eq!(read(&shops, 7).await, "new");
    }
}

#[tokio::test]
async fn groups_and_tags_each_have_their_own_limit() {
    let names = |count: &i64| (0..*count).map(|number| number.to_string());
    let cache = Floodwall::in_memory().cache("shop").tags(move |_| names(&64)).groups(names);
    let shops = Db::default().behind(cache);
    assert_eq!(read(&shops, 64).await, "old");
    assert_eq!(failure(&shops, 65).await, ErrorKind::InvalidKey);
}

#[tokio::test]
async fn an_entry_that_was_stored_without_its_group_does_not_outlive_it() {
    let (site, db) = (Site::standalone(), Db::default());
    read(&db.behind(site.process().await.cache("shop")), 11).await;
    let wall = site.process().await;
    let shops = db.behind(in_tens(&wall, "shop"));
    db.set(11, "new");
    invalidate(&wall, &shops, "tens:1").await.unwrap();
    assert_eq!(read(&shops, 11).await, "new");
}
