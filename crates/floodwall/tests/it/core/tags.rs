use crate::support::*;

on_every_site!(
    a_tag_reaches_every_cache_and_process_and_only_its_entries,
    a_load_paused_across_a_tags_invalidation_is_cached_nowhere,
    only_a_value_kept_for_ever_keeps_its_tags_for_ever,
    a_tag_outlives_its_entries_and_losing_it_is_safe,
);

/// Ids 0 to 9 are tenant 0's, and so on. The repeated tag must not cancel itself out.
fn tenanted(db: &Db, wall: &Floodwall, name: &str) -> Shops {
    db.behind(
        wall.cache(name).tags(|id| {
            [format!("tenant:{}", id / 10), "all".into(), format!("tenant:{}", id / 10)]
        }),
    )
}

async fn a_tag_reaches_every_cache_and_process_and_only_its_entries(site: Site) {
    for in_memory in [false, true] {
        let db = Db::default();
        let wall = if in_memory { Floodwall::in_memory() } else { site.process().await };
        let sender = if in_memory { wall.clone() } else { site.process().await };
        let caches = [tenanted(&db, &wall, "shop"), tenanted(&db, &wall, "menu")];
        for shops in &caches {
            for id in [1, 2, 11] {
                copy_locally(shops, id).await;
            }
        }
        [1, 2, 11].into_iter().for_each(|id| db.set(id, "new"));
        sender.invalidate_tag("tenant:0").await.unwrap();
        if !in_memory {
            assert_eq!(
                read(&tenanted(&db, &site.process().await, "shop"), 1).await,
                "new",
                "in a newly started process"
            );
        }
        for shops in &caches {
            becomes(shops, 1, "new").await;
            assert_eq!([read(shops, 2).await, read(shops, 11).await], ["new", "old"]);
        }
    }
}

async fn a_load_paused_across_a_tags_invalidation_is_cached_nowhere(site: Site) {
    let db = Db::default();
    let (a, sender) = (tenanted(&db, &site.process().await, "shop"), site.process().await);
    db.hold();
    let early = [spawn_read(&a, 1), spawn_read(&a, 2)];
    db.begun(2).await;
    db.set(1, "new");
    sender.invalidate_tag("tenant:0").await.unwrap();
    let late = spawn_read(&a, 1);
    coalesced(&a, 1).await;
    db.release();
    assert_eq!(late.await.unwrap(), "new");
    futures_util::future::join_all(early).await;
    for shops in [a, tenanted(&db, &sender, "shop")] {
        assert!(shops.get_if_cached(&2).await.unwrap().is_none());
    }
}

async fn a_tag_outlives_its_entries_and_losing_it_is_safe(site: Site) {
    let (wall, db) = (site.process().await, Db::default());
    let [brief, lasting] = [("brief", 10), ("lasting", 10_000)]
        .map(|(name, ttl)| db.behind(wall.cache(name).ttl(secs(ttl)).tags(|_| ["all"])));
    read(&brief, 1).await;
    read(&lasting, 1).await;
    assert!(site.query::<i64>(&["TTL", "fw:app:#tag:all"]) > 10_000);
    read(&brief, 1).await;
    assert_eq!(db.loads(), 2, "prolonging the tag invalidated nothing");
    db.set(1, "new");
    site.query::<()>(&["PEXPIRE", "fw:app:#tag:all", "0"]);
    becomes(&lasting, 1, "new").await;
}

async fn only_a_value_kept_for_ever_keeps_its_tags_for_ever(site: Site) {
    let (wall, db) = (site.process().await, Db::default());
    let shops = db.behind(
        wall.cache("shop").stale_while_revalidate(floodwall::FOREVER).tags(|id| [format!("{id}")]),
    );
    for _ in 0..2 {
        read_many(&shops, [1, -1]).await;
    }
    assert_eq!((site.query::<i64>(&["TTL", "fw:app:#tag:1"]), db.loads()), (-1, 2));
    assert!((30..=80).contains(&site.query::<i64>(&["TTL", "fw:app:#tag:-1"])));
}
