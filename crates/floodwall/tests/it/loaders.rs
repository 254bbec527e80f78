//! Loaders and callers that misbehave.

use crate::support::*;
use futures_util::{future::join_all, poll};
use std::{
    error::Error as _,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};
use tokio::time::sleep;
use tracing::Instrument;

async fn assert_not_leased(site: &Site, id: i64) {
    let peer = Db::default().behind(site.process().await.cache("shop").ttl(ms(1)));
    assert!(peer.try_get(&id).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_blocked_key_does_not_delay_another() {
    let db = Db::default();
    let shops = db.behind(Floodwall::in_memory().cache("shop"));
    read(&shops, 1).await;
    db.hold();
    let _blocked = spawn_read(&shops, 2);
    db.begun(2).await;
    assert_eq!(read(&shops, 1).await, "old");
    let _other = spawn_read(&shops, 3);
    db.begun(3).await;
    assert_eq!(db.running(), 2);
}

#[tokio::test]
async fn cancelling_the_first_caller_at_any_point_harms_no_one() {
    let (site, db) = (Site::standalone(), Db::default());
    let shops = db.behind(site.process().await.cache("shop"));
    for polls in 0..200 {
        let mut first = Box::pin(shops.get(&polls));
        let _ = poll!(&mut first);
        let second = spawn_read(&shops, polls);
        for _ in 0..polls {
            tokio::task::yield_now().await;
            if poll!(&mut first).is_ready() {
                break;
            }
        }
        drop(first);
        assert_eq!(second.await.unwrap(), "old");
    }
    assert_eq!(db.loads(), 200);
}

#[tokio::test]
async fn a_panic_becomes_an_error_and_frees_the_lease_and_permit() {
    let site = Site::standalone();
    let wall = connected(site.builder().max_concurrent_loads(1).lease(secs(60))).await;
    let calls = Arc::new(AtomicUsize::new(0));
    let loader = move |_| {
        let call = calls.fetch_add(1, SeqCst);
        assert_ne!(call, 0, "before the future");
        async move {
            assert_ne!(call, 1, "inside the future");
            Ok::<_, std::io::Error>(Some("old".to_owned()))
        }
    };
    let shops: Shops = wall.cache("shop").loader(loader).unwrap();
    for (id, message) in [(1, "before the future"), (2, "inside the future")] {
        let error = shops.get(&id).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Load
                && error.source().unwrap().to_string().contains(message)
        );
        assert_not_leased(&site, id).await;
    }
    eventually("a later call loads", async || {
        shops.get(&1).await.is_ok() && shops.stats().loads > 2
    })
    .await;
}

#[tokio::test]
async fn a_hung_loader_is_dropped_and_frees_the_lease_and_permit() {
    let (site, db) = (Site::standalone(), Db::default());
    let wall = connected(site.builder().lease(secs(60))).await;
    let shops = db.behind(wall.cache("shop").load_timeout(ms(50)));
    db.hold();
    assert_eq!(failure(&shops, 7).await, ErrorKind::LoadTimeout);
    assert_eq!((db.running(), wall.stats().loads_in_flight), (0, 0));
    assert_not_leased(&site, 7).await;
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_times_out_does_not_go_to_the_database() {
    let db = Db::default();
    let shops = db.behind(Floodwall::in_memory().cache("shop").wait_timeout(secs(1)));
    db.hold();
    assert_eq!(join_all((0..100).map(|_| failure(&shops, 7))).await, [ErrorKind::WaitTimeout; 100]);
    db.release();
    assert_eq!((read(&shops, 7).await.as_str(), db.loads()), ("old", 1));
}

#[tokio::test]
async fn no_lease_or_task_outlives_ten_thousand_cancelled_loads() {
    let (site, db) = (Site::standalone(), Db::default());
    let wall = site.process().await;
    let shops = db.behind(wall.cache("shop").load_timeout(secs(60)));
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let idle = tasks();
    db.hold();
    let callers: Vec<_> = (0..10_000).map(|id| spawn_read(&shops, id)).collect();
    missed(&shops, 10_000).await;
    db.begun(32).await;
    callers.iter().for_each(|caller| caller.abort());
    eventually("the queue is given up", async || shops.stats().flights == 32).await;
    db.fail(true);
    db.release();
    eventually("every task has ended", async || tasks() <= idle).await;
    assert_eq!((db.loads(), wall.stats().loads_in_flight), (32, 0));
    for id in db.queries().concat() {
        assert_not_leased(&site, id).await;
    }
    assert!(site.query::<usize>(&["DBSIZE"]) <= 33);
}

#[tokio::test(start_paused = true)]
async fn an_error_is_shared_and_the_key_backs_off() {
    let db = Db::default();
    let shops = db.behind(Floodwall::in_memory().cache("shop"));
    db.fail(true);
    for outcome in join_all((0..50).map(|_| shops.get(&7))).await {
        assert!(outcome.unwrap_err().source().unwrap().is::<std::io::Error>());
    }
    assert_eq!(db.loads(), 1);
    for _ in 0..1000 {
        sleep(ms(10)).await;
        assert_eq!(failure(&shops, 7).await, ErrorKind::Load);
    }
    assert!((8..=17).contains(&db.loads()), "{} loads in 10 s", db.loads());
    db.fail(false);
    shops.invalidate(&7).await.unwrap();
    assert_eq!(read(&shops, 7).await, "old");
}

#[tokio::test]
async fn the_loaders_span_belongs_to_the_callers_trace() {
    use tracing_subscriber::{Registry, registry::LookupSpan};
    let _default = capture(Registry::default());
    let scope = Arc::new(Mutex::new(Vec::new()));
    let loader = async |scope: Arc<Mutex<Vec<&'static str>>>, _: i64| {
        tracing::Span::current().with_subscriber(|(id, dispatch)| {
            let span = dispatch.downcast_ref::<Registry>().unwrap().span(id).unwrap();
            scope.lock().unwrap().extend(span.scope().map(|span| span.name()));
        });
        Ok::<_, std::io::Error>(Some(0))
    };
    let cache = Floodwall::in_memory().cache("shop").loader_with(scope.clone(), loader).unwrap();
    cache.get(&7).instrument(tracing::info_span!("request")).await.unwrap();
    assert_eq!(*scope.lock().unwrap(), ["floodwall.load", "request"]);
}

#[tokio::test]
async fn every_verb_can_run_on_a_spawned_task() {
    let wall = Floodwall::in_memory();
    let names =
        wall.cache("name").loader(async |key: String| Ok::<_, std::io::Error>(Some(key))).unwrap();
    let verbs = async move {
        let keys = vec!["a".to_owned(), "b".to_owned()];
        names.warm(futures_util::stream::iter(keys.clone())).await;
        names.try_warm(futures_util::stream::iter([Ok("c".to_owned())]), |_| ()).await?;
        names.get_many(keys.iter().map(String::as_str)).await?;
        names.try_get("a").await?;
        names.get_if_cached("a").await?;
        names.inspect("a").await?;
        names.refresh("a").await?;
        names.invalidate_many(&keys).await?;
        names.invalidate_after("a", async { Ok::<_, ()>(()) }).await.invalidation?;
        names.clear().await?;
        names.filter_built().await;
        wall.invalidate_tag("all").await?;
        Ok::<_, floodwall::Error>(wall.shutdown(secs(1)).await)
    };
    assert!(tokio::spawn(verbs).await.unwrap().unwrap().is_clean());
}
