//! Urgent queries count against the budget, and pass its queue.

use crate::support::*;
use floodwall::Permit;

#[tokio::test(start_paused = true)]
async fn an_urgent_query_waits_for_a_permit_but_not_for_the_queued_misses() {
    let (db, wall) = (Db::default(), connect(2).await);
    let shops = db.behind(wall.cache("shop"));
    db.hold();
    let reads = Vec::from_iter((0..200).map(|id| spawn_read(&shops, id)));
    eventually("the misses are queued", async || wall.stats().loads_queued == 198).await;
    let (asker, counted) = (wall.clone(), db.clone());
    let urgent = tokio::spawn(async move { asker.urgent(async { counted.loads() }).await });
    eventually("the query is queued too", async || wall.stats().loads_queued == 199).await;
    db.release();
    let loads_before = urgent.await.unwrap().unwrap();
    assert!(loads_before < 10, "{loads_before} loads went first");
    for read in reads {
        read.await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn an_urgent_query_holds_its_permit_until_its_work_lets_go() {
    let (db, wall) = (Db::default(), connect(1).await);
    let shops = db.behind(wall.cache("shop"));
    let permit = wall.urgent(async { Permit::current() }).await.unwrap();
    let read = spawn_read(&shops, 7);
    eventually("the miss is queued", async || wall.stats().loads_queued == 1).await;
    assert_eq!(db.loads(), 0);
    drop(permit);
    assert_eq!(read.await.unwrap(), "old");
}

async fn connect(loads: usize) -> Floodwall {
    Floodwall::builder().max_concurrent_loads(loads).connect().await.unwrap()
}
