//! What the stream says, and when loads see it.

use super::*;

async fn next_mark(stream: &mut PostgresStream) -> Mark {
    loop {
        for event in stream.next().await.unwrap() {
            if let Event::Commit { mark } = event {
                return mark;
            }
        }
    }
}

async fn is_visible(log: &PostgresLog, mark: &Mark) -> bool {
    log.are_visible(&[mark]).await.unwrap()[0]
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_have_the_old_values_of_their_identity_and_one_spelling() {
    let postgres = server(
        "CREATE TABLE plain (id int PRIMARY KEY, a text, twice int GENERATED ALWAYS AS (id * 2) STORED);
        CREATE TABLE indexed (id int NOT NULL, shop int NOT NULL, a text);
        CREATE UNIQUE INDEX pair ON indexed (shop, id);
        ALTER TABLE indexed REPLICA IDENTITY USING INDEX pair;
        CREATE TABLE whole (id int, a text); ALTER TABLE whole REPLICA IDENTITY FULL;
        CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF parted DEFAULT;
        CREATE DOMAIN blob AS bytea;
        CREATE TABLE typed (d date PRIMARY KEY, b bytea, bb blob, c char(5), u uuid, t text);
        ALTER TABLE plain ALTER a SET STORAGE EXTERNAL; ALTER TABLE whole ALTER a SET STORAGE EXTERNAL;
        CREATE PUBLICATION \"it's \"\"Ours\"\"\" FOR TABLE plain, indexed, whole, parted, typed;
        ALTER ROLE test SET DateStyle = German; ALTER ROLE test SET bytea_output = escape;
        ALTER ROLE test SET client_encoding = LATIN1;",
    );
    let log = log_between(&postgres.url(), &postgres.url(), "it's \"Ours\"");
    let mut stream = attach(&log).await.stream;
    let long = "x".repeat(4000);
    let cases: &[(&str, &[&str])] = &[
        ("INSERT INTO plain VALUES (1, NULL)", &["plain >1,-"]),
        ("UPDATE plain SET a = 'b'", &["plain 1,?>1,b"]),
        ("UPDATE plain SET a = repeat('x', 5000000)", &["plain 1,?>1,?"]),
        ("UPDATE plain SET id = 2", &["plain 1,=>2,="]),
        ("DELETE FROM plain", &["plain 2,?>"]),
        ("INSERT INTO indexed VALUES (1, 7, 'a')", &["indexed >1,7,a"]),
        ("UPDATE indexed SET shop = 8", &["indexed 1,7,?>1,8,a"]),
        ("INSERT INTO whole VALUES (1, NULL)", &["whole >1,-"]),
        ("UPDATE whole SET a = repeat('x', 4000)", &[&format!("whole 1,->1,{long}")]),
        ("UPDATE whole SET id = 2", &[&format!("whole 1,{long}>2,{long}")]),
        ("INSERT INTO parted VALUES (1); TRUNCATE low, whole", &["low >1", "Truncate low,whole"]),
        (
            "BEGIN; SAVEPOINT a; INSERT INTO plain VALUES (3); ROLLBACK TO a;
            INSERT INTO plain VALUES (4); COMMIT",
            &["plain >4,-"],
        ),
        (
            "INSERT INTO typed VALUES ('2024-02-29', 'a\\001', 'b', 'c',
                'A0EEBC999C0B4EF8BB6D6BB9BD380A11', 'é ')",
            &["typed >2024-02-29,a\u{1},b,c,a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11,é "],
        ),
    ];
    for (sql, expected) in cases {
        postgres.execute(sql);
        assert_eq!(show(&catch_up(&mut stream).await), *expected, "{sql}");
    }

    postgres.execute("INSERT INTO plain SELECT generate_series(10, 20009)");
    let mut rows = 0;
    while rows < 20_000 {
        let batch = show(&stream.next().await.unwrap()).len();
        assert!(batch < 2000, "a batch of {batch} rows");
        rows += batch;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn catching_up_covers_unflushed_commits_and_needs_no_commit_of_ours() {
    let postgres = server(&format!("{SHOP} CREATE DATABASE other;"));
    let log = log_of(&postgres);
    let mut stream = attach(&log).await.stream;
    let writer = client(&log, "SET synchronous_commit = off").await;
    for id in 2..7 {
        writer.run(&format!("INSERT INTO shop VALUES ({id})")).await.unwrap();
        assert_eq!(show(&catch_up(&mut stream).await), [format!("shop >{id},-")]);
    }

    // By itself, the server flushes an open transaction's records only every 15 seconds.
    let started = Instant::now();
    writer.run("BEGIN").await.unwrap();
    for _ in 0..4 {
        writer.run("UPDATE shop SET name = 'open' WHERE id = 1").await.unwrap();
        assert!(catch_up(&mut stream).await.is_empty());
    }
    assert!(started.elapsed() < PATIENCE);
    writer.run("ROLLBACK; SELECT pg_switch_wal()").await.unwrap();
    catch_up(&mut stream).await;

    testbed::psql(&format!("{}?dbname=other", postgres.url()), "CREATE TABLE t AS SELECT 1");
    let written = postgres.execute("SELECT pg_current_wal_lsn()");
    assert!(catch_up(&mut stream).await.is_empty());
    let confirmed = format!("SELECT confirmed_flush_lsn >= '{written}' FROM pg_replication_slots");
    until(&postgres, &confirmed, "t").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_waits_for_a_standby_is_in_the_log_and_not_visible() {
    let postgres = server(SHOP);
    let log = log_of(&postgres);
    let Attached { mut stream, earlier, .. } = attach(&log).await;
    assert!(is_visible(&log, &earlier).await);
    // The name that the gateway's connections have by default must not make it a standby.
    set(&postgres, "synchronous_standby_names", "floodwall").await;
    until(&postgres, "CHECKPOINT; SELECT sync_state FROM pg_stat_replication", "async").await;
    let writer = client(&log, "BEGIN; SAVEPOINT a; UPDATE shop SET name = 'b'").await;
    let commit = tokio::spawn(async move { writer.run_untimed("COMMIT").await });
    let held = next_mark(&mut stream).await;
    assert!(!is_visible(&log, &held).await);

    postgres.execute("SET synchronous_commit = local; INSERT INTO shop VALUES (2)");
    let later = next_mark(&mut stream).await;
    assert_eq!(log.are_visible(&[&held, &later]).await.unwrap(), [false, true]);
    assert_eq!(postgres.execute("SELECT name FROM shop WHERE id = 1"), "a");

    // Nor may a wildcard, which would let an acknowledgement release the commit.
    set(&postgres, "synchronous_standby_names", "ANY 2 (a, *)").await;
    assert!(failure(&mut stream).await.contains("synchronous_standby_names"));
    assert!(log.attach(&Catalog::default(), None).await.is_err());
    assert!(log.unmet(&Catalog::default()).await.unwrap()[0].problem.contains("has a `*`"));

    set(&postgres, "synchronous_standby_names", "").await;
    commit.await.unwrap().unwrap();
    assert!(is_visible(&log, &held).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_sees_a_commit_once_it_has_replayed_it_and_is_no_replica_once_promoted() {
    let postgres = server(SHOP);
    let replica = postgres.start_replica();
    let log = log_between(&replica.url(), &postgres.url(), "floodwall");
    assert_eq!(log.unmet(&look_up(&log, "shop").await).await.unwrap(), []);

    // The replica's snapshot passes over this transaction, and does not list it.
    let mut stream = attach(&log).await.stream;
    let writer = client(&log, "BEGIN; UPDATE shop SET name = 'b'").await;
    postgres.execute("INSERT INTO shop VALUES (2)");
    next_mark(&mut stream).await;
    until(&replica, "SELECT count(*) FROM shop", "2").await;
    replica.execute("SELECT pg_wal_replay_pause()");
    until(&replica, "SELECT pg_get_wal_replay_pause_state()", "paused").await;
    writer.run("COMMIT").await.unwrap();
    let (mark, earlier) = (next_mark(&mut stream).await, attach(&log).await.earlier);
    assert_eq!(log.are_visible(&[&mark, &earlier]).await.unwrap(), [false, false]);
    replica.execute("SELECT pg_wal_replay_resume()");
    eventually("it is replayed", async || is_visible(&log, &earlier).await).await;
    assert!(is_visible(&log, &mark).await);

    let unmet = log_of(&replica).unmet(&Catalog::default()).await.unwrap();
    assert_eq!(unmet[0].problem, "the change log's server is a replica");
    replica.execute("SELECT pg_promote()");
    assert!(failure(&mut stream).await.contains("does not follow"));
    assert!(log.are_visible(&[&mark]).await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_present_waits_for_open_writes_to_published_tables_and_no_others() {
    let postgres =
        server(&format!("{SHOP} CREATE TABLE late (id int); CREATE TABLE other (id int)"));
    let replica = postgres.start_replica();
    let log = log_of(&postgres);
    let on_replica = log_between(&replica.url(), &postgres.url(), "floodwall");
    let writer = client(&log, "BEGIN; INSERT INTO late VALUES (1)").await;
    let _bystander = client(&log, "BEGIN; INSERT INTO other VALUES (1)").await;
    assert!(is_visible(&log, &log.mark_present().await.unwrap()).await);

    postgres.execute("ALTER PUBLICATION floodwall ADD TABLE late");
    let mark = log.mark_present().await.unwrap();
    let written = postgres.execute("SELECT pg_current_wal_flush_lsn()");
    until(&replica, &format!("SELECT pg_last_wal_replay_lsn() >= '{written}'"), "t").await;
    assert!(!is_visible(&log, &mark).await && !is_visible(&on_replica, &mark).await);
    writer.run("COMMIT").await.unwrap();
    assert!(is_visible(&log, &mark).await);
    eventually("it is replayed", async || is_visible(&on_replica, &mark).await).await;
}
