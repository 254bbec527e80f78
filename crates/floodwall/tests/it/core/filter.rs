use crate::support::*;
use floodwall::BloomFilter;

on_every_site!(
    an_announced_row_is_found_whoever_announces_it,
    a_rebuild_loses_no_concurrent_add,
    a_voided_filter_means_maybe_until_it_is_rebuilt,
);

/// At this rate, no junk key in these tests gets through by chance.
pub fn tight() -> BloomFilter {
    BloomFilter::expecting(1000).false_positive_rate(1e-8)
}

pub async fn is_filtered(shops: &Shops, id: i64) -> bool {
    let before = shops.stats().filtered;
    shops.get(&id).await.unwrap().is_none() && shops.stats().filtered > before
}

pub async fn filters_again(shops: &Shops) {
    let mut junk = (1_000_000..).map(|id| -id);
    eventually("junk is filtered", async || {
        let before = shops.stats().filtered;
        read_many(shops, junk.by_ref().take(200)).await;
        shops.stats().filtered == before + 200
    })
    .await;
}

async fn is_found(shops: &Shops, id: i64) {
    eventually("the row is found", async || shops.get(&id).await.unwrap().is_some()).await;
}

async fn an_announced_row_is_found_whoever_announces_it(site: Site) {
    let (db, scans) = (Db::default(), Db::default());
    let a = db.with_filter(site.process().await.cache("shop"), tight(), 1000, &scans);
    let uncopied = db.with_filter(
        site.process().await.cache("shop").local_max_bytes(0),
        tight(),
        1000,
        &scans,
    );
    let unfiltered = db.behind(site.process().await.cache("shop"));
    a.filter_built().await;
    uncopied.filter_built().await;
    for (id, announcer) in [(-1, &a), (-2, &unfiltered), (-3, &unfiltered)] {
        assert!(is_filtered(&a, id).await && is_filtered(&uncopied, id).await);
        // Remembered as absent, too.
        assert!(unfiltered.get(&id).await.unwrap().is_none());
        db.set(id, "inserted");
        if id == -3 { announcer.refresh(&id).await } else { announcer.invalidate(&id).await }
            .unwrap();
        assert_eq!([read(announcer, id).await, read(&uncopied, id).await], ["inserted"; 2]);
        is_found(&a, id).await;
    }
    assert_eq!(scans.loads(), 1, "one process builds for the fleet");
}

/// 1. The scan takes its snapshot. 2. Rows are inserted and announced. 3. The scan is committed.
async fn a_rebuild_loses_no_concurrent_add(site: Site) {
    for in_memory in [false, true] {
        let (db, scans) = (Db::default(), Db::default());
        let wall = if in_memory { Floodwall::in_memory() } else { site.process().await };
        let shops =
            db.with_filter(wall.cache("shop"), tight().rebuild_every(secs(1)), 1000, &scans);
        shops.filter_built().await;
        scans.hold();
        scans.begun(scans.loads() + 1).await;
        let inserted = Vec::from_iter(-50..0);
        inserted.iter().for_each(|&id| db.set(id, "inserted"));
        shops.invalidate_many(&inserted).await.unwrap();
        assert!(read_many(&shops, 0..500).await.iter().all(Option::is_some), "during the rebuild");

        // The next scan would see the rows by itself, so it is held.
        let next = scans.loads() + 1;
        scans.hold();
        scans.begun(next).await;
        assert!(
            read_many(&shops, -50..1000).await.iter().all(Option::is_some),
            "after the rebuild"
        );
    }
}

async fn a_voided_filter_means_maybe_until_it_is_rebuilt(site: Site) {
    let (db, scans) = (Db::default(), Db::default());
    let shops = db.with_filter(site.process().await.cache("shop"), tight(), 1000, &scans);
    for id in [-1, -2, -3] {
        filters_again(&shops).await;
        assert!(is_filtered(&shops, id).await);
        scans.hold();
        db.set(id, "inserted");
        match id {
            -1 => shops.clear().await.unwrap(),
            -2 => site.flush(),
            _ => (0..256).for_each(|page| {
                site.query(&["DEL", &format!("fw:app:#filter:{{fw:app:shop}}:{page}")])
            }),
        }
        is_found(&shops, id).await;
        scans.release();
    }
    filters_again(&shops).await;
    assert!(read_many(&shops, -3..1000).await.iter().all(Option::is_some));
}
