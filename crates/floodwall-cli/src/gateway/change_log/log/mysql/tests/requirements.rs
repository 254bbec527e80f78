use testbed::MariaDb;

use super::{Catalog, Log, MySqlLog, log_of, look_up, url_as};

async fn fixes(log: &MySqlLog, catalog: &Catalog, is_required: bool) -> Vec<String> {
    let unmet = log.unmet(catalog).await.unwrap().into_iter();
    unmet.filter(|unmet| unmet.is_required == is_required).map(|unmet| unmet.fix).collect()
}

#[tokio::test]
async fn running_each_fix_is_enough_to_follow_the_log() {
    let server = MariaDb::start_with_binlog(&[
        "--binlog-format=MIXED",
        "--binlog-row-image=MINIMAL",
        "--binlog-ignore-db=far",
    ]);
    server.execute(
        "CREATE TABLE town (id int PRIMARY KEY);
         CREATE TABLE shop (town int, FOREIGN KEY (town) REFERENCES town (id) ON DELETE CASCADE);
         CREATE DATABASE far; CREATE TABLE far.stock (id int);
         CREATE USER reader WITH MAX_USER_CONNECTIONS 3;
         GRANT SELECT ON shop TO reader; GRANT SELECT ON far.* TO reader",
    );
    let url = url_as("reader", &server);
    let log = log_of(&url, &url);
    let mut run = Vec::new();
    for _ in 0..3 {
        for fix in fixes(&log, &look_up(&log, "shop").await, true).await {
            server.execute(&fix);
            run.push(fix);
        }
    }
    let expected = [
        "binlog_format = ROW",
        "REFERENCES ON `test`.`town`",
        "CONNECTIONS 4",
        "REPLICATION SLAVE",
    ];
    assert_eq!(run.len(), expected.len(), "{run:?}");
    assert!(run.iter().zip(expected).all(|(fix, part)| fix.contains(part)), "{run:?}");

    let catalog = look_up(&log, "shop").await;
    log.attach(&catalog, None).await.unwrap();
    let advice = fixes(&log, &catalog, false).await.join("\n");
    assert!(
        advice.contains("binlog_row_image = FULL") && advice.contains("binlog_do_db"),
        "{advice}"
    );
    let filtered = fixes(&log, &look_up(&log, "far.stock").await, true).await;
    assert!(filtered[0].contains("Remove binlog_ignore_db = far"), "{filtered:?}");

    server.execute("REVOKE REPLICATION SLAVE ON *.* FROM reader; ALTER USER reader WITH MAX_USER_CONNECTIONS 0");
    assert!(log.attach(&catalog, None).await.is_err());
    assert!(fixes(&log, &catalog, true).await[0].contains("REPLICATION SLAVE"));
}

#[tokio::test]
async fn a_server_with_no_binlog_is_told_how_to_keep_one() {
    let server = MariaDb::start();
    let log = log_of(&server.url(), &server.url());
    let found = fixes(&log, &Catalog::default(), true).await;
    assert!(found.len() == 1 && found[0].contains("log_bin = binlog"), "{found:?}");

    let server = MariaDb::start_with_binlog(&["--skip-log-bin"]);
    server.execute("CREATE VIEW v AS SELECT 1; CREATE USER reader; GRANT SELECT ON v TO reader");
    let url = url_as("reader", &server);
    let log = log_of(&url, &url);
    let catalog = look_up(&log, "v").await;
    let advice = fixes(&log, &catalog, false).await;
    assert_eq!(advice, ["GRANT SHOW VIEW ON `test`.`v` TO 'reader'@'%';"]);
    server.execute(&fixes(&log, &catalog, true).await[1]);
    assert_eq!(fixes(&log, &catalog, true).await, found);
}

#[tokio::test]
async fn a_foreign_key_whose_parent_is_gone_stops_nothing() {
    let server = MariaDb::start_with_binlog(&[]);
    server.execute(
        "SET foreign_key_checks = 0; CREATE TABLE shop (town int, mall int,
            FOREIGN KEY (town) REFERENCES town (id) ON DELETE CASCADE,
            FOREIGN KEY (mall) REFERENCES far.mall (id) ON DELETE CASCADE)",
    );
    let log = log_of(&server.url(), &server.url());
    let catalog = look_up(&log, "shop").await;
    assert_eq!(catalog.relations.len(), 3);
    assert_eq!(fixes(&log, &catalog, true).await, [""; 0]);
}
