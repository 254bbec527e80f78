use crate::support::*;

on_every_site!(
    only_the_missing_keys_reach_the_batch_loader,
    a_thousand_keys_keep_their_order_and_duplicates,
    without_a_local_tier_a_long_batch_hits_and_sees_a_clear,
    overlapping_batches_load_each_key_once,
    a_batch_is_fenced_key_by_key,
    either_kind_of_loader_serves_both_verbs,
    a_write_can_invalidate_several_keys_and_tags,
);

async fn only_the_missing_keys_reach_the_batch_loader(site: Site) {
    let db = Db::default();
    let (a, b) = (
        db.behind_in_batches(site.process().await.cache("shop")),
        db.behind_in_batches(site.process().await.cache("shop")),
    );
    read_many(&a, 0..40).await;
    read_many(&b, 40..70).await;
    assert!(read_many(&a, 0..100).await.iter().all(Option::is_some));
    assert_eq!(db.queries()[2..], [Vec::from_iter(70..100)]);
}

async fn a_thousand_keys_keep_their_order_and_duplicates(site: Site) {
    let db = Db::default();
    (0..900).for_each(|id| db.set(id, &id.to_string()));
    let mut ids: Vec<_> = (-100..900).chain(-10..10).collect();
    fastrand::Rng::with_seed(3).shuffle(&mut ids);
    let expected: Vec<_> = ids.iter().map(|&id| db.row(id)).collect();
    for _ in 0..2 {
        let shops = db.behind_in_batches(
            connected(site.builder().max_concurrent_loads(2)).await.cache("shop"),
        );
        for _ in 0..2 {
            assert_eq!(read_many(&shops, ids.clone()).await, expected);
        }
    }
    assert_eq!((db.loads(), db.keys_loaded()), (10, 1000));
    assert!(db.peak() <= 2);
}

async fn without_a_local_tier_a_long_batch_hits_and_sees_a_clear(site: Site) {
    // More than a new link puts in one `MGET`.
    const KEYS: i64 = 600;
    let db = Db::default();
    let build =
        async || db.behind_in_batches(site.process().await.cache("shop").local_max_bytes(0));
    let writer = build().await;
    for version in ["old", "new"] {
        (0..KEYS).for_each(|id| db.set(id, &format!("{version} {id}")));
        writer.clear().await.unwrap();
        let expected: Vec<_> = (0..KEYS).map(|id| db.row(id)).collect();
        assert_eq!(read_many(&writer, 0..KEYS).await, expected);
        let reader = build().await;
        assert_eq!(read_many(&reader, 0..KEYS).await, expected);
        assert_eq!(reader.stats().redis_hits, KEYS as u64);
    }
    assert_eq!(db.keys_loaded(), 2 * KEYS as usize);
}

async fn overlapping_batches_load_each_key_once(site: Site) {
    let db = Db::default();
    let build = async || {
        db.behind_in_batches(connected(site.builder().max_concurrent_loads(1)).await.cache("shop"))
    };
    let caches = [build().await, build().await, build().await];
    db.hold();
    let calls = [
        spawn_read_many(&caches[0], 0..150),
        spawn_read_many(&caches[1], (50..200).rev()),
        spawn_read_many(&caches[2], 0..200),
    ];
    for shops in &caches {
        missed(shops, 150).await;
    }
    db.begun(2).await;
    db.release();
    for call in calls {
        assert!(call.await.unwrap().iter().all(Option::is_some));
    }
    assert_eq!(db.keys_loaded(), 200);
}

async fn a_batch_is_fenced_key_by_key(site: Site) {
    let db = Db::default();
    let (a, b) = (
        db.behind_in_batches(site.process().await.cache("shop")),
        db.behind_in_batches(site.process().await.cache("shop")),
    );
    db.hold();
    let paused = spawn_read_many(&a, 0..10);
    db.begun(1).await;
    db.set(3, "new");
    db.set(4, "new");
    b.invalidate_many(&[3, 4]).await.unwrap();
    db.release();
    paused.await.unwrap();
    for shops in [&a, &b] {
        assert_eq!(read_many(shops, 0..10).await, (0..10).map(|id| db.row(id)).collect::<Vec<_>>());
    }
    assert_eq!((db.keys_loaded(), a.stats().refused_fills), (12, 2));
}

async fn either_kind_of_loader_serves_both_verbs(site: Site) {
    let (wall, single, batch) = (site.process().await, Db::default(), Db::default());
    assert_eq!(
        read_many(&single.behind(wall.cache("single")), [1, -1]).await,
        [Some("old".into()), None]
    );
    assert_eq!(read(&batch.behind_in_batches(wall.cache("batch")), 1).await, "old");
    assert_eq!((single.loads(), batch.loads()), (2, 1));

    let (one, many) = (single.clone(), batch.clone());
    let both = wall
        .cache("both")
        .loaders(move |id| one.clone().find(id), move |ids| many.clone().find_many(ids))
        .unwrap();
    read(&both, 1).await;
    read_many(&both, 1..4).await;
    assert_eq!(
        (&single.queries()[2..], &batch.queries()[1..]),
        (&[vec![1]][..], &[vec![2, 3]][..])
    );

    let twice = async |ids: Vec<i64>| {
        Ok::<_, std::io::Error>([(ids[0], "a".to_owned()), (ids[0], "b".to_owned())])
    };
    assert_eq!(
        failure(&wall.cache("ambiguous").batch_loader(twice).unwrap(), 1).await,
        ErrorKind::Load
    );
}

async fn a_write_can_invalidate_several_keys_and_tags(site: Site) {
    let (wall, db) = (site.process().await, Db::default());
    let (shops, lists) =
        (db.behind(wall.cache("shop")), db.behind(wall.cache("list").tags(|_| ["lists"])));
    read_many(&shops, 1..4).await;
    read(&lists, 1).await;
    let rows = db.clone();
    let write = async move {
        (1..4).for_each(|id| rows.set(id, "new"));
        Ok::<_, ()>(3)
    };
    let written = wall.changes().keys(&shops, &[1, 2]).tag("lists").invalidate_after(write).await;
    assert_eq!((written.result, written.invalidation.is_ok()), (Ok(3), true));
    assert_eq!(
        [
            read(&shops, 1).await,
            read(&shops, 2).await,
            read(&shops, 3).await,
            read(&lists, 1).await
        ],
        ["new", "new", "old", "new"]
    );
    assert_eq!(
        Floodwall::in_memory().changes().key(&shops, &1).invalidate().await.unwrap_err().kind(),
        ErrorKind::Config
    );
}
