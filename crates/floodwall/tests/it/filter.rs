//! The Bloom filter at size, and with Redis in trouble.

use crate::{
    core::filter::{filters_again, is_filtered, tight},
    link::reads,
    support::*,
};
use floodwall::{BloomFilter, EntryState};
use redis::InfoDict;
use testbed::{Proxy, Redis};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_million_junk_ids_barely_reach_the_database() {
    const MILLION: i64 = 1_000_000;
    let (redis, db) = (Redis::start(), Db::default());
    let wall = connected(patient(&redis.url()).outage_ttl(secs(300)).lease(secs(60))).await;
    let shops = db.with_filter(
        wall.cache("shop").local_max_bytes(500_000).absent_ttl(secs(300)),
        BloomFilter::expecting(MILLION as u64),
        MILLION,
        &Db::default(),
    );
    shops.filter_built().await;
    let pages: Vec<String> = redis.query(&["KEYS", "fw:app:#filter:*"]);
    let bytes: usize =
        pages.iter().map(|page| redis.query::<usize>(&["MEMORY", "USAGE", page])).sum();
    assert!(bytes < 2_000_000, "{bytes} bytes");
    for _ in 0..3 {
        read_many(&shops, 0..1000).await;
    }

    let loaded = db.keys_loaded();

    for first in (-MILLION..0).step_by(10_000) {
        assert!(read_many(&shops, first..first + 10_000).await.iter().all(Option::is_none));
    }
    let through = db.keys_loaded() - loaded;
    println!(
        "{through} of {MILLION} junk ids reached the database; the filter takes {bytes} bytes"
    );
    assert!(through <= 12_000, "{through} got through");
    assert_eq!(shops.stats().filtered as usize + through, MILLION as usize);

    let passed: std::collections::HashSet<_> = db.queries().into_iter().flatten().collect();
    let (before, local_hits) = (reads(&redis), shops.stats().local_hits);
    read_many(&shops, (-10_000..0).filter(|id| !passed.contains(id))).await;
    read_many(&shops, 0..1000).await;
    assert_eq!((reads(&redis), shops.stats().local_hits), (before, local_hits + 1000));
}

/// On one thread, nothing is sent while the test counts, so a slow machine changes no count.
#[tokio::test]
async fn a_read_never_queues_behind_the_upkeep_of_200_filters() {
    const FILTERS: usize = 200;
    let (redis, db, scans) = (Redis::start(), Db::default(), Db::default());
    let wall = connected(patient(&redis.url()).lease(secs(60))).await;
    let shops = db.behind(wall.cache("shop").local_max_bytes(0));
    read(&shops, 7).await;
    landed(&shops).await;

    let filtered = |index| db.with_filter(wall.cache(&format!("c{index}")), tight(), 10, &scans);
    let caches = Vec::from_iter((0..FILTERS).map(filtered));
    let mut neighbour = redis.connection();
    let mut lookups = || {
        let stats: InfoDict = redis::cmd("INFO").arg("stats").query(&mut neighbour).unwrap();
        ["keyspace_hits", "keyspace_misses"].map(|it| stats.get::<usize>(it).unwrap()).iter().sum()
    };
    let mut before: usize = lookups();
    let reading = async {
        loop {
            assert_eq!(meta(&shops, 7).await.source, Source::Redis);
            let now = lookups();
            let ahead = now - std::mem::replace(&mut before, now);
            assert!(ahead < 40 * 256, "Redis looked up {ahead} keys during one read");
        }
    };
    let upkeep = async {
        for cache in &caches {
            cache.filter_built().await;
        }
        let touched = redis.calls("touch") + FILTERS as u64;
        eventually("the pages are touched", async || redis.calls("touch") > touched).await;
    };
    tokio::select! {
        _ = reading => {}
        () = upkeep => assert_eq!(scans.loads(), FILTERS),
    }
}

#[tokio::test(start_paused = true)]
async fn a_filter_that_fills_is_regrown() {
    let db = Db::default();
    let shops = db.with_filter(
        Floodwall::in_memory().cache("shop"),
        BloomFilter::expecting(100),
        50_000,
        &Db::default(),
    );
    eventually("the filter has grown", async || shops.stats().filter.unwrap().bytes > 50_000).await;
    read_many(&shops, -10_000..0).await;
    assert!(db.keys_loaded() < 120, "{} got through", db.keys_loaded());
}

#[tokio::test(start_paused = true)]
async fn an_unannounced_row_appears_in_bounded_time_even_if_no_scan_works() {
    for scans_fail in [false, true] {
        let (db, scans) = (Db::default(), Db::default());
        let shops = db.with_filter(Floodwall::in_memory().cache("shop"), tight(), 10, &scans);
        shops.filter_built().await;
        db.set(-1, "unannounced");
        assert!(is_filtered(&shops, -1).await);
        scans.fail(scans_fail);
        tokio::time::sleep(secs(if scans_fail { 1200 } else { 601 })).await;
        assert_eq!(read(&shops, -1).await, "unannounced");
    }
}

#[tokio::test]
async fn a_row_announced_during_an_outage_is_found_during_and_after_it() {
    let (redis, db, scans) = (Redis::start(), Db::default(), Db::default());
    let proxy = Proxy::start(redis.port());
    let wall = connected(patient(&proxy.url())).await;
    let shops = db.with_filter(wall.cache("shop"), tight(), 10, &scans);
    let peer =
        db.with_filter(connected(patient(&redis.url())).await.cache("shop"), tight(), 10, &scans);
    shops.filter_built().await;
    peer.filter_built().await;
    assert!(is_filtered(&shops, -1).await && is_filtered(&peer, -1).await);
    proxy.cut();
    db.set(-1, "inserted");
    shops.invalidate(&-1).await.unwrap_err();
    assert_eq!(read(&shops, -1).await, "inserted");
    proxy.heal();
    recovered(&wall).await;
    assert_eq!(read(&shops, -1).await, "inserted");
    eventually("the peer finds it", async || peer.get(&-1).await.unwrap().is_some()).await;
    assert_eq!(scans.loads(), 1);
}

#[tokio::test]
async fn of_many_keys_only_those_that_the_filter_lacks_cost_a_script() {
    let (redis, db, scans) = (Redis::start(), Db::default(), Db::default());
    let process = async || {
        let wall = connected(patient(&redis.url()).outage_ttl(secs(300))).await;
        let shops = db.with_filter(wall.cache("shop"), tight(), 1000, &scans);
        shops.filter_built().await;
        shops
    };
    let shops = process().await;
    // Only the script of a page uses this command.
    let before = redis.calls("strlen");
    shops.invalidate_many(&Vec::from_iter(0..1000)).await.unwrap();
    assert_eq!(redis.calls("strlen"), before);

    (-100..0).for_each(|id| db.set(id, "inserted"));
    shops.invalidate_many(&Vec::from_iter(-20..20)).await.unwrap();
    shops.invalidate_many(&Vec::from_iter(-100..100)).await.unwrap();
    let peer = process().await;
    assert!(read_many(&peer, -100..100).await.iter().all(Option::is_some));
    assert!(is_filtered(&peer, -101).await && scans.loads() == 1);
}

/// 1. The filter has some keys. 2. A peer's scan begins, and lacks their rows. 3. The rows are back,
/// and announced by a process that has heard of that scan, or has yet to. 4. The scan is committed.
#[tokio::test]
async fn a_key_of_the_old_filter_is_added_to_the_one_that_is_being_built() {
    for has_heard in [true, false] {
        let (redis, db, scans) = (Redis::start(), Db::default(), Db::default());
        let process = async |url: &str, filter, rows| {
            let wall = connected(patient(url).outage_ttl(secs(300))).await;
            db.with_filter(wall.cache("shop"), filter, rows, &scans)
        };
        let proxy = Proxy::start(redis.port());
        let writer = process(&proxy.url(), tight(), 50).await;
        writer.filter_built().await;
        proxy.hold_replies();
        scans.hold();
        let _builder = process(&redis.url(), tight().rebuild_every(secs(1)), 0).await;
        scans.begun(2).await;
        if has_heard {
            proxy.heal();
            // Its reply follows the pushes, so the junk has the pages copied with their drafts.
            writer.invalidate(&-1).await.unwrap();
            read_many(&writer, -3000..-1).await;
        }

        let (ids, deletions) = (Vec::from_iter(0..50), redis.calls("del"));
        let heal = async {
            eventually("Redis has the call", async || redis.calls("del") > deletions).await;
            proxy.heal();
        };
        tokio::join!(writer.invalidate_many(&ids), heal).0.unwrap();
        scans.hold();
        scans.begun(3).await;
        let reader = process(&redis.url(), tight().built_elsewhere(), 0).await;
        assert!(read_many(&reader, 0..50).await.iter().all(Option::is_some), "{has_heard}");
        assert!(is_filtered(&reader, 50).await);
    }
}

/// As above, but no push ever tells the writer of the scan: Redis cannot push, or the link was lost.
#[tokio::test]
async fn a_copy_that_no_push_would_end_spares_no_key_its_script() {
    for is_tracked in [false, true] {
        let site = if is_tracked { Site::standalone() } else { Site::untracked() };
        let Site::Standalone(redis) = &site else { unreachable!() };
        let (proxy, db, scans) = (Proxy::start(redis.port()), Db::default(), Db::default());
        let wall = connected(patient(&proxy.url()).outage_ttl(secs(300))).await;
        let writer = db.with_filter(wall.cache("shop"), tight(), 50, &scans);
        writer.filter_built().await;
        if is_tracked {
            proxy.cut();
            health_is(&wall, RedisHealth::Down).await;
        }
        let peer =
            async |filter| db.with_filter(site.process().await.cache("shop"), filter, 0, &scans);
        scans.hold();
        let _builder = peer(tight().rebuild_every(secs(1))).await;
        scans.begun(2).await;
        proxy.heal();
        recovered(&wall).await;

        writer.invalidate_many(&Vec::from_iter(0..50)).await.unwrap();
        scans.hold();
        scans.begun(3).await;
        let reader = peer(tight().built_elsewhere()).await;
        assert!(read_many(&reader, 0..50).await.iter().all(Option::is_some), "{is_tracked}");
        assert!(is_filtered(&reader, 50).await);
    }
}

#[tokio::test]
async fn a_full_or_restarted_redis_hides_no_announced_row() {
    let (redis, db, scans) = (Redis::start(), Db::default(), Db::default());
    let process = async || {
        db.with_filter(connected(patient(&redis.url())).await.cache("shop"), tight(), 10, &scans)
    };
    let shops = process().await;
    shops.filter_built().await;
    redis.query::<()>(&["SAVE"]);
    scans.hold();
    redis.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    db.set(-1, "inserted");
    shops.invalidate(&-1).await.unwrap();
    drop(shops);
    assert_eq!(read(&process().await, -1).await, "inserted");
    redis.restart();
    assert_eq!(read(&process().await, -1).await, "inserted");
}

#[tokio::test]
async fn another_schema_versions_filter_is_neither_used_nor_fought_over() {
    let (site, db, scans) = (Site::standalone(), Db::default(), Db::default());
    let old = db.with_filter(site.process().await.cache("shop"), tight(), 10, &scans);
    old.filter_built().await;
    let new =
        db.with_filter(site.process().await.cache("shop").schema_version(1), tight(), 20, &scans);
    new.filter_built().await;
    assert_eq!((read(&new, 15).await.as_str(), scans.loads()), ("old", 1));
}

#[tokio::test]
async fn inspect_tells_a_filtered_key_from_one_that_is_not_cached() {
    let cache = Floodwall::in_memory().cache("shop");
    let shops = Db::default().with_filter(cache, tight(), 10, &Db::default());
    shops.filter_built().await;
    let state = async |id| shops.inspect(&id).await.unwrap().state;
    assert_eq!([state(7).await, state(-7).await], [EntryState::Missing, EntryState::Filtered]);
}

#[tokio::test(start_paused = true)]
async fn a_scan_whose_first_key_takes_minutes_is_made_once() {
    let (cache, scans) = (Floodwall::in_memory().cache("shop"), Db::default());
    scans.hold();
    let shops = Db::default().with_filter(cache, tight(), 10, &scans);
    tokio::time::sleep(secs(300)).await;
    scans.release();
    shops.filter_built().await;
    assert!(is_filtered(&shops, -1).await);
    assert_eq!(scans.loads(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_filter_that_is_cleared_again_and_again_backs_off_and_recovers() {
    let scans = Db::default();
    let shops =
        Db::default().with_filter(Floodwall::in_memory().cache("shop"), tight(), 10, &scans);
    for junk in 1..=1200 {
        shops.clear().await.unwrap();
        shops.get(&-junk).await.unwrap();
        tokio::time::sleep(ms(100)).await;
    }
    assert!((5..=14).contains(&scans.loads()), "{} scans in two minutes", scans.loads());
    tokio::time::sleep(secs(60)).await;
    assert!(is_filtered(&shops, -5000).await);

    shops.clear().await.unwrap();
    assert!(!is_filtered(&shops, -5001).await);
    tokio::time::sleep(secs(1)).await;
    assert!(is_filtered(&shops, -5002).await, "after a calm, one clear costs no pause");
}

#[tokio::test]
async fn processes_do_not_take_turns_at_scanning_for_a_cache_that_keeps_being_cleared() {
    let (site, db, scans) = (Site::standalone(), Db::default(), Db::default());
    let mut fleet = Vec::new();
    for _ in 0..4 {
        fleet.push(db.with_filter(site.process().await.cache("shop"), tight(), 10, &scans));
    }
    let (began, mut junk) = (std::time::Instant::now(), 0);
    while began.elapsed() < secs(4) {
        fleet[0].clear().await.unwrap();
        for shops in &fleet {
            junk -= 1;
            shops.get(&junk).await.unwrap();
        }
        tokio::time::sleep(ms(20)).await;
    }
    assert!(scans.loads() <= 7, "{} scans", scans.loads());
    filters_again(&fleet[0]).await;
}

#[tokio::test]
async fn no_process_waits_for_a_filter_that_is_cleared_during_every_scan() {
    let (site, db, scans) = (Site::standalone(), Db::default(), Db::default());
    scans.hold();
    let shops = db.with_filter(site.process().await.cache("shop"), tight(), 10, &scans);
    let peer = db.with_filter(site.process().await.cache("shop"), tight(), 10, &scans);
    let keep_clearing = async {
        for scan in 1..=8 {
            scans.begun(scan).await;
            shops.clear().await.unwrap();
            // This lets the scan that has begun go on, and holds the next.
            scans.hold();
        }
    };
    tokio::select! {
        _ = async { tokio::join!(shops.filter_built(), peer.filter_built()) } => {}
        () = keep_clearing => panic!("they still wait"),
    }
}
