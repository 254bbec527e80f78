use crate::support::*;

on_every_site!(
    one_caller_loads_for_the_whole_fleet,
    an_absence_is_remembered_by_the_whole_fleet,
    a_slow_load_keeps_its_lease,
    a_failed_load_frees_its_lease_for_a_peer,
    failing_loads_do_not_release_the_waiting_processes,
    try_get_is_busy_while_anyone_loads,
    a_queued_flight_takes_a_peers_fill,
    a_holder_that_lost_its_lease_can_neither_fill_nor_release,
    foreign_bytes_under_an_entrys_name_are_a_miss,
);

async fn one_caller_loads_for_the_whole_fleet(site: Site) {
    let db = Db::default();
    db.hold();
    let (mut caches, mut callers) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        caches.push(db.behind(site.process().await.cache("shop")));
    }
    for shops in &caches {
        callers.extend((0..100).map(|_| spawn_read(shops, 7)));
    }
    for shops in &caches {
        coalesced(shops, 99).await;
    }
    db.release();
    for caller in callers {
        assert_eq!(caller.await.unwrap(), "old");
    }
    assert_eq!(db.loads(), 1);
    assert!((240_000..=300_001).contains(&site.query::<i64>(&["PTTL", "fw:app:shop:7"])));
}

async fn an_absence_is_remembered_by_the_whole_fleet(site: Site) {
    let db = Db::default();
    let (a, b) = (
        db.behind(site.process().await.cache("shop")),
        db.behind(site.process().await.cache("shop")),
    );
    for shops in [&a, &b, &a, &b] {
        assert!(shops.get(&-1).await.unwrap().is_none());
    }
    assert_eq!(db.loads(), 1);
    assert!((1..=30_001).contains(&site.query::<i64>(&["PTTL", "fw:app:shop:-1"])));

    db.set(-1, "inserted");
    a.invalidate(&-1).await.unwrap();
    assert_eq!(read(&a, -1).await, "inserted");
    eventually("the peer sees the row", async || b.get(&-1).await.unwrap().is_some()).await;
}

async fn a_slow_load_keeps_its_lease(site: Site) {
    let db = Db::default();
    let a = db.behind(connected(site.builder().lease(ms(900))).await.cache("shop"));
    let b = db.behind(site.process().await.cache("shop"));
    db.hold();
    let first = spawn_read(&a, 7);
    db.begun(1).await;
    let second = spawn_read(&b, 7);
    let mut headers = std::collections::HashSet::new();
    eventually("the lease has been renewed past its first deadline", async || {
        headers.insert(site.query::<Vec<u8>>(&["GET", "fw:app:shop:7"]));
        headers.len() > 5
    })
    .await;
    db.release();
    assert_eq!([first.await.unwrap(), second.await.unwrap()], ["old", "old"]);
    assert_eq!(db.loads(), 1);
}

async fn a_failed_load_frees_its_lease_for_a_peer(site: Site) {
    let (broken, working) = (Db::default(), Db::default());
    let a = broken.behind(connected(site.builder().lease(secs(60))).await.cache("shop"));
    let b = working.behind(site.process().await.cache("shop"));
    broken.hold();
    broken.fail(true);
    let first = tokio::spawn(async move { failure(&a, 7).await });
    broken.begun(1).await;
    let second = spawn_read(&b, 7);
    coalesced(&b, 1).await;
    broken.release();
    assert_eq!(first.await.unwrap(), ErrorKind::Load);
    assert_eq!(second.await.unwrap(), "old");
}

async fn try_get_is_busy_while_anyone_loads(site: Site) {
    let db = Db::default();
    let (a, b) = (
        db.behind(site.process().await.cache("shop")),
        db.behind(site.process().await.cache("shop")),
    );
    db.hold();
    let loading = spawn_read(&a, 7);
    db.begun(1).await;
    for shops in [&a, &b] {
        assert_eq!(shops.try_get(&7).await.unwrap_err().kind(), ErrorKind::Busy);
        assert!(shops.get_if_cached(&7).await.unwrap().is_none());
    }
    db.release();
    loading.await.unwrap();
    assert!(b.get_if_cached(&7).await.unwrap().is_some());
    assert!(b.get_if_cached(&8).await.unwrap().is_none());
    assert_eq!(db.loads(), 1);
    assert!(b.try_get(&8).await.unwrap().is_some(), "with no one else loading, it loads");
}

async fn a_queued_flight_takes_a_peers_fill(site: Site) {
    let (stuck, working) = (Db::default(), Db::default());
    let wall = connected(site.builder().max_concurrent_loads(1)).await;
    let (a, b) =
        (stuck.behind(wall.cache("shop")), working.behind(site.process().await.cache("shop")));
    stuck.hold();
    let _hog = spawn_read(&a, 1);
    stuck.begun(1).await;
    let queued = spawn_read(&a, 7);
    eventually("the flight is queued", async || wall.stats().loads_queued == 1).await;
    read(&b, 7).await;
    assert_eq!(queued.await.unwrap(), "old");
    assert_eq!((stuck.loads(), stuck.running()), (1, 1));
}

async fn a_holder_that_lost_its_lease_can_neither_fill_nor_release(site: Site) {
    for (id, fails) in [(1, false), (2, true)] {
        let (paused, successor) = (Db::default(), Db::default());
        let a = paused.behind(connected(site.builder().lease(secs(60))).await.cache("shop"));
        let b = successor.behind(connected(site.builder().lease(secs(60))).await.cache("shop"));
        let name = format!("fw:app:shop:{id}");
        paused.hold();
        paused.fail(fails);
        let late = tokio::spawn(async move { a.get(&id).await.is_ok() });
        paused.begun(1).await;
        site.query::<()>(&["PEXPIRE", &name, "0"]);

        successor.set(id, "new");
        successor.hold();
        let current = spawn_read(&b, id);
        successor.begun(1).await;
        let lease: Vec<u8> = site.query(&["GET", &name]);
        paused.release();
        assert_eq!(late.await.unwrap(), !fails);
        assert_eq!(site.query::<Vec<u8>>(&["GET", &name]), lease);
        successor.release();
        assert_eq!(current.await.unwrap(), "new");
        assert_eq!(b.stats().refused_fills, 0);
    }
}

async fn foreign_bytes_under_an_entrys_name_are_a_miss(site: Site) {
    let db = Db::default();
    site.query::<()>(&["SET", "fw:app:shop", "not a token"]);
    site.query::<()>(&["SET", "fw:app:shop:1", "FW\x01 cut short"]);
    site.query::<()>(&["SET", "fw:app:shop:2", ""]);
    site.query::<()>(&["HSET", "fw:app:shop:3", "field", "value"]);
    site.query::<()>(&["SET", "fw:app:shop:4", &"FW\x01\x01".repeat(100)]);
    for _ in 0..2 {
        let shops = db.behind(site.process().await.cache("shop"));
        for id in 1..=3 {
            assert_eq!(read(&shops, id).await, "old");
        }
    }
    assert_eq!(db.loads(), 3, "each was replaced by a real entry");
    assert_eq!(read(&db.behind(site.process().await.cache("shop")), 4).await, "old");
}

async fn failing_loads_do_not_release_the_waiting_processes(site: Site) {
    let (db, mut caches) = (Db::default(), Vec::new());
    db.fail(true);
    db.hold();
    for _ in 0..8 {
        caches.push(db.behind(connected(site.builder().lease(secs(60))).await.cache("shop")));
    }
    tokio::join!(
        futures_util::future::join_all(caches.iter().map(|shops| failure(shops, 7))),
        async {
            for turn in 1..=8 {
                db.begun(turn).await;
                // A read by each process, so that each has had its chance to see this lease.
                for shops in &caches {
                    shops.inspect(&7).await.unwrap();
                }
                db.hold();
            }
        }
    );
    assert_eq!((db.loads(), db.peak()), (8, 1));
}
