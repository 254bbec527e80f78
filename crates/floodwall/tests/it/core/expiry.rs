use crate::support::*;
use floodwall::FOREVER;

on_every_site!(
    logical_expiry_answers_at_once_and_reloads_once,
    an_expired_value_is_not_served_in_mutex_mode,
    jitter_spreads_the_expiry_of_keys_written_together,
    stale_if_error_never_serves_an_invalidated_value,
    namespaces_and_caches_keep_apart,
);

async fn logical_expiry_answers_at_once_and_reloads_once(site: Site) {
    let db = Db::default();
    let build = async |ttl| {
        db.behind(
            site.process()
                .await
                .cache("shop")
                .ttl(ttl)
                .stale_while_revalidate(FOREVER)
                .refresh_ahead(false),
        )
    };
    read(&build(ms(1)).await, 7).await;
    assert_eq!(site.query::<i64>(&["PTTL", "fw:app:shop:7"]), -1);

    let caches = [build(secs(300)).await, build(secs(300)).await, build(secs(300)).await];
    db.set(7, "new");
    db.hold();
    eventually("the value is stale", async || meta(&caches[0], 7).await.stale).await;
    db.begun(2).await;
    for shops in caches.iter().cycle().take(300) {
        let shop = shops.get(&7).await.unwrap().unwrap();
        assert_eq!((shop.as_str(), Cached::meta(&shop).stale), ("old", true));
    }
    db.release();
    for shops in &caches {
        becomes(shops, 7, "new").await;
        assert!(!meta(shops, 7).await.stale);
    }
    assert_eq!(db.loads(), 2);
}

async fn an_expired_value_is_not_served_in_mutex_mode(site: Site) {
    let db = Db::default();
    let shops = db.behind(site.process().await.cache("shop").ttl(ms(100)).refresh_ahead(false));
    eventually("the key has expired a few times", async || {
        let meta = meta(&shops, 7).await;
        assert!(!meta.stale && (meta.source == Source::Loader || meta.age <= ms(100)), "{meta:?}");
        db.loads() > 3
    })
    .await;
}

async fn jitter_spreads_the_expiry_of_keys_written_together(site: Site) {
    let shops = Db::default().behind(site.process().await.cache("shop").ttl(secs(10_000)));
    let mut lifetimes = Vec::new();
    for id in 0..50 {
        read(&shops, id).await;
        lifetimes.push(site.query::<i64>(&["TTL", &format!("fw:app:shop:{id}")]));
    }
    lifetimes.sort_unstable();
    assert!(
        lifetimes[0] >= 8_970 && lifetimes[49] <= 10_000 && lifetimes[49] - lifetimes[0] > 500,
        "{lifetimes:?}"
    );
}

async fn stale_if_error_never_serves_an_invalidated_value(site: Site) {
    let db = Db::default();
    let build = async || {
        db.behind(site.process().await.cache("shop").ttl(ms(20)).stale_if_error(secs(300)))
    };
    let (a, b) = (build().await, build().await);
    read(&a, 1).await;
    read(&a, 2).await;
    db.fail(true);
    for (shops, id) in [(&a, 1), (&a, 2), (&b, 1), (&b, 2)] {
        eventually("the old value stands in", async || meta(shops, id).await.stale).await;
    }
    a.invalidate(&1).await.unwrap();
    assert_eq!([failure(&a, 1).await, failure(&b, 1).await], [ErrorKind::Load; 2]);
    assert!(meta(&a, 2).await.stale);
    a.clear().await.unwrap();
    assert_eq!([failure(&a, 2).await, failure(&b, 2).await], [ErrorKind::Load; 2]);
}

async fn namespaces_and_caches_keep_apart(site: Site) {
    let (ours, theirs) = (Db::default(), Db::default());
    theirs.set(7, "theirs");
    let wall = site.process().await;
    let shops = ours.behind(wall.cache("shop"));
    assert_eq!(read(&shops, 7).await, "old");
    for other in [
        theirs.behind(wall.cache("shop2")),
        theirs.behind(connected(site.builder().namespace("app2")).await.cache("shop")),
    ] {
        assert_eq!(read(&other, 7).await, "theirs");
        other.clear().await.unwrap();
        other.invalidate(&7).await.unwrap();
    }
    assert_eq!((read(&shops, 7).await.as_str(), ours.loads()), ("old", 1));
}
