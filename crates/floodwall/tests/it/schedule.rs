//! `refresh_every`, and warm-up's place in the queue.

use crate::support::*;
use futures_util::stream;
use tokio::time::sleep;

#[tokio::test(start_paused = true)]
async fn warmed_keys_are_reloaded_once_an_interval_and_evenly() {
    let db = Db::default();
    let shops = db.behind(Floodwall::in_memory().cache("shop").refresh_every(secs(10)));
    shops.warm(stream::iter(0..1000)).await;
    for _ in 0..100 {
        let before = db.loads();
        sleep(secs(1)).await;
        assert!(
            db.loads() - before < 150,
            "{} loads in a tenth of the interval",
            db.loads() - before
        );
    }
    assert!((10_900..=11_000).contains(&db.loads()), "{} loads", db.loads());
    assert!(meta(&shops, 7).await.age <= secs(11));
}

#[tokio::test(start_paused = true)]
async fn a_million_one_off_keys_stay_capped_and_stop_refreshing() {
    let db = Db::default();
    let shops = db.behind_in_batches(
        Floodwall::in_memory()
            .cache("shop")
            .refresh_every(secs(10))
            .local_max_bytes(1 << 20)
            .max_batch_keys(1000),
    );
    for first in (0..1_000_000).step_by(2000) {
        read_many(&shops, first..first + 2000).await;
    }
    landed(&shops).await;
    let stats = shops.stats();
    assert!(stats.scheduled_keys == 10_000 && stats.local_bytes <= 1 << 20, "{stats:?}");
    assert!(tokio::runtime::Handle::current().metrics().num_alive_tasks() < 10);
    sleep(secs(45)).await;
    assert_eq!(shops.stats().scheduled_keys, 0);
    assert!(
        (1_010_000..=1_040_000).contains(&db.keys_loaded()),
        "{} keys loaded",
        db.keys_loaded()
    );
}

#[tokio::test(start_paused = true)]
async fn local_hits_keep_a_key_on_the_schedule() {
    let shops = Db::default().behind(Floodwall::in_memory().cache("shop").refresh_every(secs(10)));
    for _ in 0..10 {
        assert!(meta(&shops, 7).await.age <= secs(11));
        sleep(secs(20)).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_fleet_reloads_a_key_once_an_interval() {
    for site in [Site::standalone(), Site::cluster()] {
        let (db, mut caches, began) = (Db::default(), Vec::new(), std::time::Instant::now());
        for _ in 0..3 {
            let shops = db.behind(site.process().await.cache("shop").refresh_every(ms(200)));
            shops.warm(stream::iter([7])).await;
            caches.push(shops);
        }
        db.begun(8).await;
        let loads = db.loads() as u128;
        assert!(
            loads <= began.elapsed().as_millis() / 200 + 2,
            "{loads} loads in {:?}",
            began.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn callers_go_ahead_of_warm_up() {
    let (db, wall) =
        (Db::default(), Floodwall::builder().max_concurrent_loads(1).connect().await.unwrap());
    let shops = db.behind(wall.cache("shop"));
    db.hold();
    tokio::join!(shops.warm(stream::iter(0..10)), async {
        db.begun(1).await;
        let caller = spawn_read(&shops, 100);
        eventually("both are queued", async || wall.stats().loads_queued == 2).await;
        db.release();
        caller.await.unwrap();
    });
    assert_eq!(db.queries()[..3], [[0], [100], [1]]);
}

#[tokio::test(start_paused = true)]
async fn an_idle_key_whose_loads_fail_stops_refreshing() {
    let db = Db::default();
    let shops = db.behind(Floodwall::in_memory().cache("shop").refresh_every(secs(10)));
    copy_locally(&shops, 7).await;
    db.fail(true);
    sleep(secs(60)).await;
    assert_eq!(shops.stats().scheduled_keys, 0, "after {} loads", db.loads());
}
