//! `max_lag` and `caught_up`.

use crate::{
    core::filter::{is_filtered, tight},
    support::*,
};
use floodwall::{CacheBuilder, EntryState, FOREVER};
use futures_util::stream;
use tokio::time::{Instant, advance, sleep};

on_every_site!(
    another_process_serves_an_old_entry_only_while_it_is_caught_up,
    a_load_that_outlasts_the_lag_answers_every_process_that_waited,
);

fn followed(wall: &Floodwall, max_lag: Duration) -> CacheBuilder<i64, String> {
    wall.cache("shop").max_lag(max_lag).jitter(0.0).refresh_ahead(false)
}

fn catch_up(shops: &Shops) {
    shops.caught_up(Instant::now().into_std());
}

async fn is_cached(shops: &Shops, id: i64) -> bool {
    shops.get_if_cached(&id).await.unwrap().is_some()
}

#[tokio::test(start_paused = true)]
async fn values_and_absences_last_max_lag_past_their_load_or_the_last_catching_up() {
    let db = Db::default();
    let shops = db.behind_in_batches(followed(&Floodwall::in_memory(), secs(10)));
    let mut keys_loaded = Vec::new();
    for (wait, catches_up) in
        [(0, false), (9, false), (1, false), (9, true), (9, false), (1, false)]
    {
        advance(secs(wait)).await;
        if catches_up {
            catch_up(&shops);
        }
        read_many(&shops, [7, -1]).await;
        keys_loaded.push(db.keys_loaded());
    }
    assert_eq!(keys_loaded, [2, 2, 4, 4, 4, 6]);
}

#[tokio::test(start_paused = true)]
async fn catching_up_restores_what_was_not_reloaded_but_not_past_its_ttl() {
    let db = Db::default();
    let shops = db.behind(followed(&Floodwall::in_memory(), secs(10)));
    read(&shops, 7).await;
    let long_ago = Instant::now().into_std();
    advance(secs(100)).await;
    assert_eq!(shops.inspect(&7).await.unwrap().state, EntryState::Expired);
    assert!(!is_cached(&shops, 7).await);

    shops.caught_up(long_ago + secs(3600));
    shops.caught_up(long_ago);
    let (meta, entry) = (meta(&shops, 7).await, shops.inspect(&7).await.unwrap());
    assert_eq!((meta.source, meta.stale, meta.age), (Source::Local, false, secs(100)));
    assert_eq!((entry.state, entry.fresh_for, db.loads()), (EntryState::Fresh, Some(secs(10)), 1));

    advance(secs(200)).await;
    catch_up(&shops);
    assert!(!is_cached(&shops, 7).await);
}

#[tokio::test(start_paused = true)]
async fn stale_windows_open_where_the_lag_ends() {
    let db = Db::default();
    let cache = followed(&Floodwall::in_memory(), secs(10));
    let shops = db.behind(cache.stale_while_revalidate(secs(5)).stale_if_error(secs(20)));
    read(&shops, 7).await;
    db.fail(true);
    advance(secs(14)).await;
    assert!(Cached::meta(&shops.get_if_cached(&7).await.unwrap().unwrap()).stale);
    assert_eq!(shops.inspect(&7).await.unwrap().state, EntryState::Stale);
    advance(secs(15)).await;
    assert!(!is_cached(&shops, 7).await && meta(&shops, 7).await.stale);
    advance(secs(1)).await;
    assert_eq!(failure(&shops, 7).await, ErrorKind::Load);
}

#[tokio::test(start_paused = true)]
async fn lag_counts_from_the_start_of_a_load_and_a_slow_one_is_not_repeated_unasked() {
    let db = Db::default();
    let cache = followed(&Floodwall::in_memory(), secs(2)).stale_while_revalidate(FOREVER);
    let shops = db.behind(cache);
    db.hold();
    let reader = spawn_read(&shops, 7);
    db.begun(1).await;
    advance(secs(3)).await;
    db.release();
    assert_eq!(reader.await.unwrap(), "old");
    sleep(secs(60)).await;
    let entry = shops.inspect(&7).await.unwrap();
    assert_eq!((entry.state, entry.age, db.loads()), (EntryState::Stale, Some(secs(63)), 1));
}

#[tokio::test(start_paused = true)]
async fn warm_up_skips_only_what_is_within_the_lag() {
    let shops = Db::default().behind(followed(&Floodwall::in_memory(), secs(10)));
    let mut loaded = Vec::new();
    for wait in [0, 9, 1] {
        advance(secs(wait)).await;
        loaded.push(shops.warm(stream::iter(0..5)).await.loaded);
    }
    assert_eq!(loaded, [5, 0, 5]);
}

#[tokio::test(start_paused = true)]
async fn the_filter_says_maybe_while_the_feed_is_behind() {
    let (db, scans) = (Db::default(), Db::default());
    let shops = db.with_filter(followed(&Floodwall::in_memory(), secs(10)), tight(), 100, &scans);
    shops.filter_built().await;
    assert!(is_filtered(&shops, -1).await);
    advance(secs(10)).await;
    assert_eq!(read(&shops, 100).await, "old");
    catch_up(&shops);
    assert!(is_filtered(&shops, -2).await);
    assert_eq!(scans.loads(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_filter_is_built_after_the_clear_with_which_a_feed_begins() {
    let (db, scans) = (Db::default(), Db::default());
    let shops = db.with_filter(followed(&Floodwall::in_memory(), secs(10)), tight(), 100, &scans);
    let began = tokio::time::Instant::now();
    tokio::time::sleep(secs(1)).await;
    shops.clear().await.unwrap();
    catch_up(&shops);
    shops.filter_built().await;
    assert!(is_filtered(&shops, -1).await && began.elapsed() < secs(2));
    assert_eq!(scans.loads(), 1);
}

async fn another_process_serves_an_old_entry_only_while_it_is_caught_up(site: Site) {
    let db = Db::default();
    let writer = db.behind(followed(&site.process().await, ms(200)));
    read(&writer, 7).await;
    for local_bytes in [0, 1 << 20] {
        let wall = site.process().await;
        let shops = db.behind(followed(&wall, ms(200)).local_max_bytes(local_bytes));
        for _ in 0..2 {
            eventually("the lag has passed", async || !is_cached(&shops, 7).await).await;
            assert_eq!(shops.inspect(&7).await.unwrap().state, EntryState::Expired);
            eventually("the entry is fresh again", async || {
                catch_up(&shops);
                is_cached(&shops, 7).await
            })
            .await;
        }
    }
    assert_eq!(db.loads(), 1);
}

async fn a_load_that_outlasts_the_lag_answers_every_process_that_waited(site: Site) {
    const MAX_LAG: Duration = ms(50);
    let db = Db::default();
    let mut fleet = Vec::new();
    for _ in 0..4 {
        fleet.push(db.behind(followed(&site.process().await, MAX_LAG)));
    }
    db.hold();
    let first = spawn_read(&fleet[0], 7);
    db.begun(1).await;
    db.set(7, "new");
    sleep(MAX_LAG).await;
    // These come too late for the first load, and before the second.
    let late = Vec::from_iter(fleet[1..].iter().map(|shops| spawn_read(shops, 7)));
    for shops in &fleet[1..] {
        coalesced(shops, 1).await;
    }
    db.hold();
    assert_eq!(first.await.unwrap(), "old");
    db.begun(2).await;
    sleep(MAX_LAG).await;
    db.release();
    for reader in late {
        assert_eq!(reader.await.unwrap(), "new");
    }
    assert_eq!(db.loads(), 2);
}
