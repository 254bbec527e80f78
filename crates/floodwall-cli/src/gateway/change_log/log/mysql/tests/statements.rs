use testbed::MariaDb;

use super::{
    super::{
        rows::{Layout, Reader, RowsKind, TableMap},
        statement::{Statement, classify},
    },
    Reading, Stream, look_up,
};
use crate::{fuzz, gateway::change_log::catalog::TableName};

#[tokio::test]
async fn statements_put_in_doubt_what_they_can_change() {
    let server = MariaDb::start_with_binlog(&[]);
    server.execute(
        "CREATE TABLE shop (id int PRIMARY KEY, a int, b int); CREATE TABLE other (id int);
         CREATE TABLE old (id int) ENGINE = MyISAM;
         CREATE DATABASE far; CREATE TABLE far.shop (id int); CREATE TABLE far.stock (id int)",
    );
    let mut reading = Reading::start(&server, "shop old far.stock").await;
    let cases: &[(&str, &[&str])] = &[
        ("INSERT INTO other VALUES (1); INSERT INTO far.shop VALUES (1)", &[]),
        (
            "ANALYZE TABLE shop; FLUSH TABLES; CREATE USER u; GRANT SELECT ON shop TO u; FLUSH LOGS",
            &[],
        ),
        ("INSERT INTO old VALUES (1)", &["old - > 1"]),
        (
            "BEGIN; INSERT INTO shop VALUES (1, 2, 3); SAVEPOINT s; UPDATE shop SET a = 9;
             ROLLBACK TO s; COMMIT",
            &["shop - > 1|2|3"],
        ),
        ("CREATE TABLE review (shop int, FOREIGN KEY (shop) REFERENCES shop (id))", &["Ddl()"]),
        ("DROP TABLE review; ALTER TABLE other ADD shop int", &["Ddl()", "Ddl()"]),
        ("CREATE TABLE copy SELECT * FROM shop", &["Ddl()"]),
        ("TRUNCATE far.shop; USE far; TRUNCATE shop", &["Truncate(old)", "Truncate(old)"]),
        (
            "CREATE TABLE merged (id int) ENGINE = MERGE UNION = (old) INSERT_METHOD = LAST",
            &["Ddl()"],
        ),
        ("INSERT INTO merged VALUES (2)", &["UnknownEvent(old)"]),
        ("USE far; /* why */ TRUNCATE TABLE `test` . `old`", &["Truncate(old)"]),
        ("/*!40000 ALTER TABLE shop COMMENT 'it''s (' */", &["Ddl(shop)"]),
        ("SET binlog_format = STATEMENT; UPDATE other SET id = 2", &["UnknownEvent(*)"]),
        ("CREATE TABLE mysql.rds_heartbeat2 (id int PRIMARY KEY, value bigint)", &["Ddl()"]),
        (
            "SET binlog_format = STATEMENT; INSERT INTO mysql.rds_heartbeat2(id, value) \
             values (1,2) ON DUPLICATE KEY UPDATE value = 2;
             DELETE FROM mysql.rds_heartbeat2 where id = 1",
            &[],
        ),
        // The reader keeps its catalog, and still learns that the columns have moved.
        ("ALTER TABLE shop DROP a, ADD c int unsigned", &["Ddl(shop)"]),
        ("UPDATE shop SET c = 4294967295", &["shop 1|3|NULL > 1|3|4294967295"]),
        ("SET sql_log_bin = 0; ALTER TABLE shop MODIFY c bigint", &[]),
        ("UPDATE shop SET c = -1", &["shop 1|3|4294967295 > 1|3|-1"]),
        ("XA START 'x'; UPDATE shop SET b = 4; XA END 'x'; XA PREPARE 'x'", &[]),
        ("XA COMMIT 'x'", &["shop 1|3|-1 > 1|4|-1"]),
        ("XA START 'y'; UPDATE shop SET b = 5; XA END 'y'; XA PREPARE 'y'; XA ROLLBACK 'y'", &[]),
        (
            "XA START 'z'; DELETE FROM shop; XA END 'z'; XA COMMIT 'z' ONE PHASE",
            &["shop 1|4|-1 > -"],
        ),
        ("RENAME TABLE old TO gone, other TO old", &["Ddl(old)"]),
        ("DROP DATABASE far", &["Ddl(stock)"]),
    ];
    for (sql, expected) in cases {
        assert_eq!(reading.after(sql).await, *expected, "{sql}");
    }

    // Rows that are read only after a migration do not fit the columns that it left.
    let late = "FLUSH TABLES; INSERT INTO shop VALUES (1, 2, 3); ALTER TABLE shop ADD t text FIRST";
    assert_eq!(reading.after(late).await, ["UnknownEvent(shop)", "Ddl(shop)"]);

    let prepare = "XA START 'w'; INSERT INTO copy (id) VALUES (8); XA END 'w'; XA PREPARE 'w'";
    assert_eq!(reading.after(prepare).await, [""; 0]);
    reading.stream.follow(&look_up(&reading.log, "copy").await);
    assert_eq!(reading.after("XA COMMIT 'w'").await, ["Gap(*)"]);
    assert_eq!(reading.after("DELETE FROM copy WHERE id = 8").await, ["copy 8|NULL|NULL > -"]);
}

#[test]
fn text_that_hides_a_change_is_not_taken_for_harmless() {
    for sql in [
        "ANALYZE UPDATE shop SET a = 1",
        "SELECT `test`.`f`()",
        "CREATE TEMPORARY TABLE t SELECT f()",
        "SET STATEMENT max_statement_time = 1 FOR DELETE FROM shop",
        "INSERT INTO app.rds_heartbeat2 VALUES (1)",
        "DELETE FROM mysql.rds_sysinfo, shop USING mysql.rds_sysinfo, shop",
        "# FLUSH\nDELETE FROM shop",
        "",
    ] {
        assert_eq!(classify(sql.as_bytes()), Statement::Write, "{sql}");
    }
    for sql in [
        "SET STATEMENT lock_wait_timeout = 1 FOR ALTER TABLE shop FORCE",
        "ALTER TABLE p EXCHANGE PARTITION p0 WITH TABLE shop",
        "ALTER TABLE \"Shop\" FORCE",
        "/*M!100100 DROP TABLE IF EXISTS a, .shop */",
        "DROP TABLE .shop",
        "-- DROP USER\nDROP INDEX i ON shop",
        "CREATE OR REPLACE DEFINER=`user`@`%` SQL SECURITY DEFINER VIEW shop AS SELECT 1",
    ] {
        let statement = classify(sql.as_bytes());
        let shop = (None, "shop".into());
        assert!(
            matches!(&statement, Statement::Ddl(names) if names.contains(&shop)),
            "{sql}: {statement:?}"
        );
    }
    assert_eq!(classify(b"DROP TABLE caf\xe9"), Statement::UnknownDdl);
    assert_eq!(classify(b"CREATE OR REPLACE DATABASE a"), Statement::DropsDatabase("a".into()));
}

#[test]
fn no_event_panics_the_reader() {
    let map = b"\x01\0\0\0\0\0\0\0\x01d\0\x01t\0\x04\x03\x0f\xf6\xfc\x05\x10\0\x04\x02\x02\x0f";
    let rows = b"\0\0\x04\x0f\0\x01\0\0\0\x01a\x80\x01\x01\0b";
    let read = |map: &[u8], kind, rows: &[u8]| {
        let name = TableName { schema: "d".into(), name: "t".into() };
        Layout::new(name, &TableMap::read(map)?, None)?.read(
            RowsKind::of(kind)?,
            Reader(rows),
            drop,
        )
    };
    assert_eq!(read(map, 23, rows), Some(()));
    fuzz::cases(5000, |rng| {
        let map = if rng.bool() { fuzz::mutated(rng, map) } else { map.into() };
        read(&map, fuzz::pick(rng, &[23, 24, 32, 39, 166]), &fuzz::mutated(rng, rows));
        classify(
            fuzz::text(rng, "drop |table |xa |.|`|'|(|)|/*!|/*|*/|-- |a|database ", 8).as_bytes(),
        );
    });
}
