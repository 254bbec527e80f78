use testbed::MariaDb;

use super::Reading;

/// A type, a literal, and how its value is spelled.
const SPELLED: &[(&str, &str, &str)] = &[
    ("tinyint", "-128", "-128"),
    ("smallint unsigned", "65535", "65535"),
    ("mediumint", "-5", "-5"),
    ("mediumint unsigned", "16777215", "16777215"),
    ("int unsigned zerofill", "4294967295", "4294967295"),
    ("bigint", "-9223372036854775808", "-9223372036854775808"),
    ("bigint unsigned", "18446744073709551615", "18446744073709551615"),
    ("int", "NULL", "NULL"),
    ("char(3)", "'a '", "a"),
    ("char(200)", "'東京'", "東京"),
    ("varchar(5)", "'🌊 '", "🌊 "),
    ("varchar(300) CHARACTER SET latin1", "'é€'", "é€"),
    ("varchar(5) CHARACTER SET cp1251", "'Юг'", "Юг"),
    ("char(5) CHARACTER SET utf16", "'🌊'", "🌊"),
    ("char(5) CHARACTER SET ucs2", "'é'", "é"),
    ("char(5) CHARACTER SET utf32", "'é🌊'", "é🌊"),
    ("varchar(5) CHARACTER SET sjis", "'abc'", "abc"),
    ("varchar(5) CHARACTER SET sjis", "'東'", "?"),
    ("tinytext", "'a'", "a"),
    ("longtext", "REPEAT('a', 5000)", "?"),
    ("binary(4)", "'ab'", "ab\0\0"),
    ("varbinary(4)", "x'6100'", "a\0"),
    ("mediumblob", "''", ""),
    ("enum('', 'a,b', 'it''s', 'é')", "'it''s'", "it's"),
    ("enum('', 'a,b', 'it''s', 'é')", "'é'", "é"),
    ("enum('a\\\\', '🌊', 'b')", "'b'", "b"),
    ("enum('a\\\\', '🌊', 'b')", "'🌊'", "?"),
    ("date", "'2024-02-29'", "2024-02-29"),
];
const MARIADB_SPELLED: &[(&str, &str, &str)] = &[
    ("uuid", "'67e55044-10b1-426f-9247-bb680e5f0000'", "67e55044-10b1-426f-9247-bb680e5f0000"),
    ("uuid", "'00000000-10b1-726f-9247-bb680e5fe0c8'", "00000000-10b1-726f-9247-bb680e5fe0c8"),
];
/// These must only be stepped over.
const OTHERS: &[(&str, &str)] = &[
    ("float", "1.5"),
    ("double", "1.5"),
    ("decimal(40,11)", "-1.5"),
    ("decimal(3,3)", "0.5"),
    ("bit(1)", "1"),
    ("bit(16)", "1"),
    ("bit(17)", "1"),
    ("year", "2024"),
    ("time", "'1:2:3'"),
    ("time(3)", "'-1:2:3.4'"),
    ("datetime(6)", "NOW()"),
    ("timestamp(1) NULL", "NOW()"),
    ("set('a','b','c','d','e','f','g','h','i')", "'a,i'"),
    ("json", "'[1]'"),
    ("point", "POINT(1, 2)"),
];
const MARIADB_OTHERS: &[(&str, &str)] = &[
    ("inet6", "'1::'"),
    ("varchar(255) CHARACTER SET latin1 COMPRESSED", "REPEAT('a', 200)"),
    ("varchar(9) COMPRESSED", "'a'"),
    ("blob COMPRESSED", "REPEAT('a', 200)"),
];

#[tokio::test]
async fn rows_are_read_in_every_form() {
    let server = MariaDb::start_with_binlog(&[]);
    each_type_is_spelled_as_its_kind(&server).await;
    partial_images_say_what_is_unknown(&server).await;
    hidden_columns_shift_no_name(&server).await;
    compressed_rows_are_read(&server).await;
    a_large_transaction_comes_in_small_batches(&server).await;
}

async fn each_type_is_spelled_as_its_kind(server: &MariaDb) {
    let (own_spelled, own_others) =
        if server.is_mysql() { (&[][..], &[][..]) } else { (MARIADB_SPELLED, MARIADB_OTHERS) };
    let spelled = Vec::from_iter(SPELLED.iter().chain(own_spelled));
    let all = OTHERS.iter().chain(own_others).copied().chain(spelled.iter().map(|it| (it.0, it.1)));
    let (columns, values): (Vec<_>, Vec<_>) =
        all.enumerate().map(|(n, (kind, value))| (format!("c{n} {kind}"), value)).unzip();
    server.execute(&format!("CREATE TABLE typed ({})", columns.join(", ")));
    let mut reading = Reading::start(server, "typed").await;
    let changes =
        reading.after(&format!("INSERT INTO typed VALUES ({0}), ({0})", values.join(", "))).await;
    let expected = Vec::from_iter(spelled.iter().map(|it| it.2));
    assert_eq!(changes.len(), 2, "{changes:?}");
    let fields = Vec::from_iter(changes[1].split('|'));
    assert_eq!(fields[fields.len() - expected.len()..], expected);
}

async fn partial_images_say_what_is_unknown(server: &MariaDb) {
    server.execute(
        "CREATE TABLE part (a int DEFAULT 9, id int PRIMARY KEY, b int, body text);
         INSERT INTO part VALUES (1, 2, 3, REPEAT('x', 5000))",
    );
    let mut reading = Reading::start(server, "part").await;
    // `REPLACE` resets the first column and the last, and MariaDB does not say so.
    let replaced = if server.is_mysql() { "9|2|6|NULL" } else { "?|2|6|?" };
    for (image, sql, expected) in [
        ("FULL", "UPDATE part SET b = 4", "part 1|2|3|same > 1|2|4|same"),
        ("FULL", "UPDATE part SET body = 'y'", "part 1|2|4|? > 1|2|4|y"),
        ("NOBLOB", "UPDATE part SET b = 5", "part 1|2|4|? > 1|2|5|?"),
        ("MINIMAL", "UPDATE part SET b = NULL", "part ?|2|?|? > ?|2|NULL|?"),
        (
            "MINIMAL",
            "REPLACE INTO part (id, b) VALUES (2, 6)",
            &format!("part ?|2|?|? > {replaced}"),
        ),
        ("MINIMAL", "DELETE FROM part", "part ?|2|?|? > -"),
        ("MINIMAL", "INSERT INTO part (id) VALUES (7)", "part - > ?|7|?|?"),
    ] {
        let changes = reading.after(&format!("SET binlog_row_image = {image}; {sql}")).await;
        assert_eq!(changes, [expected], "{image}: {sql}");
    }
}

async fn hidden_columns_shift_no_name(server: &MariaDb) {
    server.execute(
        "CREATE TABLE made (a int, v int AS (a + 1), s int AS (a + 2) STORED, i int INVISIBLE, b int);
         CREATE USER narrow; GRANT SELECT (b) ON made TO narrow;
         GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO narrow",
    );
    let mut whole = Reading::start(server, "made").await;
    let mut narrow = Reading::start_at(server, &super::url_as("narrow", server), "made").await;
    assert_eq!(
        whole.after("INSERT INTO made (a, i, b) VALUES (1, 4, 5)").await,
        ["made - > 1|3|4|5"]
    );
    assert_eq!(narrow.changes().await, ["made - > 5"]);

    if server.is_mysql() {
        server.execute("CREATE TABLE late (a int, KEY ((a + 1))); ALTER TABLE late ADD b int");
    } else {
        server.execute(
            "CREATE TABLE late (a int) WITH SYSTEM VERSIONING;
             SET system_versioning_alter_history = KEEP; ALTER TABLE late ADD b int",
        );
    }
    let mut reading = Reading::start(server, "late").await;
    assert_eq!(reading.after("INSERT INTO late VALUES (1, 7)").await, ["late - > 1|7"]);
    assert!(reading.after("DELETE FROM late").await.contains(&"late 1|7 > -".into()));
}

async fn compressed_rows_are_read(server: &MariaDb) {
    server.execute("CREATE TABLE packed (id int PRIMARY KEY, doc json, body text)");
    let mut reading = Reading::start(server, "packed").await;
    let compress = if server.is_mysql() {
        "SET binlog_transaction_compression = ON, binlog_row_value_options = PARTIAL_JSON"
    } else {
        "SET GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10"
    };
    let body = "x".repeat(500);
    server.execute(&format!(
        "{compress}; INSERT INTO packed VALUES (1, JSON_ARRAY(1, '{body}'), '{body}');
         UPDATE packed SET id = 2, doc = JSON_SET(doc, '$[0]', 2); DELETE FROM packed;
         TRUNCATE TABLE packed"
    ));
    let changes = reading.changes().await;
    let starts = ["packed - > 1|", "packed 1|", "packed 2|", "Truncate(packed)"];
    assert_eq!(changes.len(), starts.len(), "{changes:?}");
    assert!(changes.iter().zip(starts).all(|(it, start)| it.starts_with(start)), "{changes:?}");
    assert!(changes[1].contains(&format!("|{body} > 2|")) && changes[1].ends_with(&body));
    let events = server.execute("SHOW BINLOG EVENTS");
    if !server.is_mysql() {
        server.execute("SET GLOBAL log_bin_compress = OFF");
    }
    assert!(events.contains("Transaction_payload") || events.contains("rows_compressed"));
}

async fn a_large_transaction_comes_in_small_batches(server: &MariaDb) {
    server.execute(
        "CREATE TABLE digit (n int); INSERT INTO digit VALUES (0),(1),(2),(3),(4),(5),(6),(7),(8),(9);
         CREATE TABLE big (n int, name varchar(20)); CREATE TABLE unfollowed LIKE big",
    );
    let mut reading = Reading::start(server, "big").await;
    server.execute(
        "INSERT INTO unfollowed SELECT a.n, 'a shop' FROM digit a, digit b, digit c, digit d;
         INSERT INTO big SELECT u.* FROM unfollowed u, digit WHERE digit.n < 3",
    );
    let mut rows = 0;
    while rows < 30_000 {
        let events = reading.next().await.unwrap();
        assert!(events.len() < 5000, "{}", events.len());
        rows += events.iter().filter(|event| matches!(event, super::Event::Row(_))).count();
    }
    assert_eq!((rows, reading.changes().await), (30_000, Vec::new()));
}
