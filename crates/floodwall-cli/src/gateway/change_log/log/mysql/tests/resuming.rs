use testbed::{MariaDb, Proxy, eventually};

use super::{Log, Reading, log_of};

const TABLE: &str = "CREATE TABLE shop (id int)";

fn readers(server: &MariaDb) -> String {
    server
        .execute("SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE COMMAND LIKE 'Binlog%'")
}

#[tokio::test]
async fn a_stream_resumes_only_where_nothing_is_missing() {
    let server =
        MariaDb::start_with_binlog(&["--sync-binlog=1", "--innodb-flush-log-at-trx-commit=1"]);
    server.execute(TABLE);
    let mut reading = Reading::start(&server, "shop").await;
    assert_eq!(reading.after("INSERT INTO shop VALUES (1)").await, ["shop - > 1"]);

    server.execute("INSERT INTO shop VALUES (2); FLUSH LOGS; INSERT INTO shop VALUES (3)");
    assert!(reading.attach_again().await);
    assert_eq!(reading.changes().await, ["shop - > 2", "shop - > 3"]);

    server.execute("INSERT INTO shop VALUES (4)");
    server.restart();
    reading.failure().await;
    assert!(reading.attach_again().await);
    assert_eq!(reading.after("INSERT INTO shop VALUES (5)").await, ["shop - > 4", "shop - > 5"]);

    // Such a server may lose commits in a crash, but not when it is shut down.
    for (is_crash, expected) in [(false, &[][..]), (true, &["Gap(*)"])] {
        if !is_crash {
            server.terminate();
        }
        server.restart();
        server.execute("SET GLOBAL sync_binlog = 0");
        assert!(reading.attach_again().await);
        assert_eq!(reading.changes().await, expected);
    }

    let Reading { log, catalog, stream, position, .. } = reading;
    drop(stream);
    eventually("no reader is left on the server", async || readers(&server) == "0").await;
    let resumes = async || {
        let start = log.attach(&catalog, Some(&position)).await.unwrap().start;
        start.history == position.history
    };
    // The same file's name and size, in a log that was begun again.
    let reset = if server.is_mysql() { "RESET BINARY LOGS AND GTIDS" } else { "RESET MASTER" };
    let file = position.offset.0 >> 32;
    server.execute(&format!("DO SLEEP(1); {reset} TO {file}; INSERT INTO shop VALUES (6), (7)"));
    assert!(!resumes().await);
    eventually("no reader is left on the server", async || readers(&server) == "0").await;
    server.execute(&format!("{reset} TO {}", file + 1));
    assert!(!resumes().await);
}

#[tokio::test]
async fn only_the_server_that_loads_read_is_followed() {
    let (primary, replica) = (
        MariaDb::start_with_binlog(&[]),
        MariaDb::start_with_binlog(&["--server-id=2", "--log-slave-updates=OFF"]),
    );
    primary.execute(TABLE);
    replica.execute(TABLE);
    let proxy = Proxy::start(primary.port());
    let url = format!("mysql://test@127.0.0.1:{}/test", proxy.port());
    let mut reading = Reading::start_at(&replica, &url, "shop").await;

    let split = log_of(&replica.url(), &primary.url());
    let unmet = split.unmet(&reading.catalog).await.unwrap();
    assert!(unmet[0].is_required && unmet[0].fix.contains("log_slave_updates"), "{unmet:?}");
    assert!(split.attach(&reading.catalog, None).await.is_err());

    // Open connections stay with the first server.
    proxy.redirect(replica.port());
    assert!(reading.failure().await.contains("now leads to"));
    assert!(!reading.attach_again().await);
    assert_eq!(reading.after("INSERT INTO shop VALUES (1)").await, ["shop - > 1"]);

    let (source, role) =
        if replica.is_mysql() { ("REPLICATION SOURCE", "SOURCE") } else { ("MASTER", "MASTER") };
    replica.execute(&format!(
        "CHANGE {source} TO {role}_HOST = '127.0.0.1', {role}_PORT = {}, {role}_USER = 'test';
         START REPLICA SQL_THREAD",
        primary.port()
    ));
    assert!(reading.failure().await.contains("has become a replica"));
    let unmet = reading.log.unmet(&Default::default()).await.unwrap();
    assert!(unmet[0].is_required && unmet[0].fix.contains("_updates = ON"), "{unmet:?}");

    let mut reading = Reading::start(&primary, "shop").await;
    primary.freeze();
    assert!(reading.failure().await.contains("silent"));
}
