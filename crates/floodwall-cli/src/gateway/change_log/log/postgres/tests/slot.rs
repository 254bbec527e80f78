//! The slot never outlives its use, and never costs the server much.

use std::sync::Arc;

use testbed::Proxy;

use super::*;

const WAITING: &str = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'transactionid'";

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_goes_with_its_stream_or_with_an_abandoned_creation() {
    let postgres = server(SHOP);
    let log = Arc::new(log_of(&postgres));
    let attached = attach(&log).await;
    assert_eq!(postgres.execute("SELECT temporary FROM pg_replication_slots"), "t");
    drop(attached);
    until(&postgres, SLOTS, "0").await;

    let _writer = client(&log, "BEGIN; UPDATE shop SET name = 'b'").await;
    let attaching = tokio::spawn(async move { attach(&log).await.start });
    until(&postgres, WAITING, "1").await;
    attaching.abort();
    until(&postgres, SLOTS, "0").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_resumes_only_where_nothing_was_written_since() {
    let postgres = server(SHOP);
    set(&postgres, "autovacuum", "off").await;
    let (log, catalog) = (log_of(&postgres), Catalog::default());
    // The server writes a record of its own now and then.
    let mut from = attach(&log).await.start;
    eventually("it resumes", async || {
        from = attach(&log).await.start;
        log.attach(&catalog, Some(&from)).await.unwrap().start == from
    })
    .await;

    let from = attach(&log).await.start;
    postgres.execute("SET synchronous_commit = off; UPDATE shop SET name = 'b'");
    let start = log.attach(&catalog, Some(&from)).await.unwrap().start;
    assert!(start.reaches(&from) && !from.reaches(&start));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_that_an_open_transaction_holds_back_is_given_up() {
    let postgres = server(SHOP);
    set(&postgres, "max_wal_size", "32MB").await;
    let log = log_of(&postgres);
    let mut stream = attach(&log).await.stream;
    let _writer = client(&log, "BEGIN; UPDATE shop SET name = 'b'").await;
    let fill = "INSERT INTO shop SELECT max(id) + 1 FROM shop; SELECT pg_switch_wal();".repeat(6);
    postgres.execute(&fill);
    assert!(failure(&mut stream).await.contains("the slot was given up"));
    until(&postgres, SLOTS, "0").await;

    let attaching = tokio::spawn(async move { log.attach(&Catalog::default(), None).await.err() });
    until(&postgres, WAITING, "1").await;
    postgres.execute(&fill);
    assert!(format!("{:#}", attaching.await.unwrap().unwrap()).contains("the slot was given up"));
    until(&postgres, SLOTS, "0").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn both_ends_give_up_on_a_silent_link() {
    let postgres = server(SHOP);
    let proxy = Proxy::start(postgres.port());
    let url = format!("postgres://test@127.0.0.1:{}/postgres", proxy.port());
    let mut log = log_between(&postgres.url(), &url, "floodwall");
    log.settings.max_lag = Duration::from_secs(1);
    let mut stream = attach(&log).await.stream;
    catch_up(&mut stream).await;
    proxy.blackhole();
    until(&postgres, SLOTS, "0").await;
    failure(&mut stream).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_nobody_reads_does_not_hold_up_a_shutdown() {
    let postgres = server(SHOP);
    let mut log = log_of(&postgres);
    log.settings.max_lag = PATIENCE;
    let mut attached = attach(&log).await;
    postgres.execute("INSERT INTO shop SELECT generate_series(2, 20000), repeat('x', 1000)");
    let started = Instant::now();
    postgres.stop();
    assert!(started.elapsed() < PATIENCE / 2, "it waited for the sender's timeout");
    failure(&mut attached.stream).await;
    postgres.restart();
    assert_ne!(attach(&log).await.start.history, attached.start.history);
}
