use crate::support::*;
use futures_util::{StreamExt, stream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

on_every_site!(
    warming_skips_what_is_fresh_and_reports_failures,
    processes_that_warm_together_share_the_work
);

async fn warming_skips_what_is_fresh_and_reports_failures(site: Site) {
    let db = Db::default();
    let shops = db.behind(site.process().await.cache("shop"));
    read_many(&shops, 0..10).await;
    let mut totals = Vec::new();
    let report =
        shops.warm_with_progress(stream::iter(0..100), |report| totals.push(report.total())).await;
    assert_eq!((report.loaded, report.skipped, report.failed, db.loads()), (90, 10, 0, 100));
    assert_eq!(totals, Vec::from_iter(1..=100));
    assert_eq!(
        meta(&db.behind(site.process().await.cache("shop")), 99).await.source,
        Source::Redis
    );

    db.fail(true);
    let report = shops.warm(stream::iter(95..105)).await;
    assert_eq!(
        (report.skipped, report.failed, report.first_error.unwrap().kind()),
        (5, 5, ErrorKind::Load)
    );

    db.fail(false);
    let broken_scan = stream::iter([Ok(200), Err("the scan broke"), Ok(201)]);
    assert_eq!(shops.try_warm(broken_scan, |_| ()).await.unwrap_err(), "the scan broke");
    assert_eq!(db.queries().pop(), Some(vec![200]));
}

async fn processes_that_warm_together_share_the_work(site: Site) {
    let db = Db::default();
    let build = async || {
        db.behind_in_batches(
            connected(site.builder().max_concurrent_loads(2))
                .await
                .cache("shop")
                .max_batch_keys(10),
        )
    };
    let (a, b, drawn) = (build().await, build().await, AtomicUsize::new(0));
    let keys = || stream::iter(0..1000).inspect(|_| _ = drawn.fetch_add(1, SeqCst));
    db.hold();
    let (first, second, ()) = tokio::join!(a.warm(keys()), b.warm(keys()), async {
        db.begun(4).await;
        assert!(drawn.load(SeqCst) <= 80, "keys are drawn only as fast as they load");
        db.release();
    });
    assert!(first.loaded > 0 && second.loaded > 0);
    assert_eq!(
        (first.loaded + second.loaded, first.total(), second.total(), db.keys_loaded()),
        (1000, 1000, 1000, 1000)
    );
}
