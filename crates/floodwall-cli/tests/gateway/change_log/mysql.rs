//! Gateways that follow the binlog. With `TESTBED_MYSQL` it is MySQL's.

use std::thread;

use serde_json::{Value, json};
use testbed::{MariaDb, Redis, wait_until};

use crate::harness::Gateway;

const SHOPS: &str = "
    CREATE TABLE town (id int PRIMARY KEY);
    CREATE TABLE shop (id int PRIMARY KEY, town int, name text,
        FOREIGN KEY (town) REFERENCES town (id) ON DELETE CASCADE);
    INSERT INTO town VALUES (1), (2);
    INSERT INTO shop VALUES (7, 1, 'Tea House'), (8, 2, 'Bakery');
    CREATE USER reader;
    GRANT SELECT ON test.* TO reader;
    GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO reader;";
const SHOP: &str =
    "[cache.shop]\nquery = 'SELECT name FROM shop WHERE id = ?'\nkey = 'integer'\nttl = '1h'\n";

fn start_shops() -> MariaDb {
    let server =
        MariaDb::start_with_binlog(&["--sync-binlog=1", "--innodb-flush-log-at-trx-commit=1"]);
    server.execute(SHOPS);
    server
}

fn follow(server: &MariaDb, rest: &str) -> Gateway {
    let url = server.url().replace("test@", "reader@");
    let gateway = Gateway::start(&format!("[database]\nurl = '{url}'\nchange_log = true\n{rest}"));
    gateway.wait_until_ready();
    gateway
}

fn name(gateway: &Gateway, shop: u32) -> Value {
    gateway.get(&format!("/shop/{shop}")).json()["name"].take()
}

fn is_cached(gateway: &Gateway, path: &str) -> bool {
    gateway.get(path).header("cache-status").contains("hit")
}

/// Without the one that starts a history.
fn clears(gateway: &Gateway, cache: &str) -> Value {
    let mut clears = gateway.change_log()["caches"][cache]["clears"].take();
    clears.as_object_mut().unwrap().retain(|cause, count| cause != "gap" && count != 0);
    clears
}

#[test]
fn commits_reach_the_cache() {
    let server = start_shops();
    a_reload_waits_until_the_commit_is_visible(&server);
    keys_of_each_type_are_invalidated_one_by_one(&server);
    cascades_and_migrations_clear(&server);
    loads_go_on_with_the_fewest_connections_allowed(&server);
}

fn a_reload_waits_until_the_commit_is_visible(server: &MariaDb) {
    let gateway = follow(server, SHOP);
    let semi_sync = if server.is_mysql() {
        server.execute("INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'");
        "SET GLOBAL rpl_semi_sync_source"
    } else {
        "SET GLOBAL rpl_semi_sync_master"
    };
    server.execute(&format!(
        "{semi_sync}_wait_point = AFTER_SYNC; {semi_sync}_timeout = 60000; {semi_sync}_enabled = ON"
    ));
    thread::scope(|scope| {
        scope.spawn(|| server.execute("UPDATE shop SET name = 'Coffee House' WHERE id = 7"));
        wait_until("the row is in the log", || gateway.change_log()["rows"] == 1);
        // An invalidation now would be spent on the old row.
        for _ in 0..20 {
            assert_eq!(name(&gateway, 7), "Tea House");
        }
        server.execute(&format!("{semi_sync}_enabled = OFF"));
    });
    gateway.catch_up();
    assert_eq!(name(&gateway, 7), "Coffee House");
}

fn keys_of_each_type_are_invalidated_one_by_one(server: &MariaDb) {
    let uuid = "67e55044-10b1-426f-9247-bb680e5f0000";
    let uuid_type = if server.is_mysql() { "char(36)" } else { "uuid" };
    // A column's type, the key's, a literal, and the key.
    let cases = [
        ("mediumint", "integer", "-5", "-5"),
        ("int unsigned", "integer", "4294967295", "4294967295"),
        ("varchar(9) CHARACTER SET latin1", "text", "'café'", "caf%C3%A9"),
        ("enum('open', 'shut')", "text", "'shut'", "shut"),
        ("date", "date", "'2024-02-29'", "2024-02-29"),
        (uuid_type, "uuid", &format!("'{uuid}'"), uuid),
    ];
    let mut caches = String::new();
    for (n, (column, key, ..)) in cases.iter().enumerate() {
        server.execute(&format!("CREATE TABLE t{n} (k {column}, v int, KEY (k))"));
        caches +=
            &format!("[cache.c{n}]\nquery = 'SELECT v FROM t{n} WHERE k = ?'\nkey = '{key}'\n");
    }
    let gateway = follow(server, &caches);
    let paths = || cases.iter().enumerate().map(|(n, case)| format!("/c{n}/{}", case.3));
    let write = |sql: &str| {
        let each = cases.iter().enumerate();
        let each = each.map(|(n, case)| sql.replace("$t", &format!("t{n}")).replace("$k", case.2));
        server.execute(&each.collect::<String>());
        gateway.catch_up();
    };
    paths().for_each(|path| assert_eq!(gateway.get(&path).status, 404, "{path}"));
    write("INSERT INTO $t VALUES ($k, 1);");
    paths().for_each(|path| assert_eq!(gateway.get(&path).json()["v"], 1, "{path}"));
    write("UPDATE $t SET v = 2;");
    paths().for_each(|path| assert_eq!(gateway.get(&path).json()["v"], 2, "{path}"));
    (0..cases.len())
        .for_each(|n| assert_eq!(clears(&gateway, &format!("c{n}")), json!({}), "c{n}"));
}

fn cascades_and_migrations_clear(server: &MariaDb) {
    let gateway = follow(server, SHOP);
    assert_eq!(name(&gateway, 8), "Bakery");
    server.execute("CREATE TABLE other (id int); ANALYZE TABLE shop; INSERT INTO town VALUES (3)");
    gateway.catch_up();
    assert!(is_cached(&gateway, "/shop/8"));

    server.execute("DELETE FROM town WHERE id = 2");
    gateway.catch_up();
    assert_eq!(gateway.get("/shop/8").status, 404);
    assert_eq!(clears(&gateway, "shop"), json!({ "cascade": 1 }));

    name(&gateway, 7);
    server.execute(
        "CREATE TABLE next (name text, id int PRIMARY KEY); INSERT INTO next VALUES ('Moved', 7);
         RENAME TABLE shop TO former, next TO shop",
    );
    gateway.catch_up();
    assert_eq!(name(&gateway, 7), "Moved");
    server.execute("UPDATE shop SET name = 'Settled'");
    gateway.catch_up();
    assert_eq!(name(&gateway, 7), "Settled");
}

fn loads_go_on_with_the_fewest_connections_allowed(server: &MariaDb) {
    server.execute("ALTER USER reader WITH MAX_USER_CONNECTIONS 4");
    let gateway = follow(server, SHOP);
    for round in ["one", "two"] {
        server.execute(&format!("UPDATE shop SET name = '{round}'"));
        gateway.catch_up();
        thread::scope(|scope| {
            for shop in 100..108 {
                let gateway = &gateway;
                scope.spawn(move || assert_eq!(gateway.get(&format!("/shop/{shop}")).status, 404));
            }
            assert_eq!(name(&gateway, 7), round);
        });
    }
}

#[test]
fn a_killed_listener_or_server_costs_no_clear() {
    let (server, redis) = (start_shops(), Redis::start());
    let config = format!(
        "[redis]\nurl = '{}'\nnamespace = 'app'\nredis_timeout = '5s'\n{SHOP}",
        redis.url()
    );
    let gaps = |gateway: &Gateway| gateway.change_log()["caches"]["shop"]["clears"]["gap"].as_u64();
    let first = follow(&server, &config);
    assert_eq!((name(&first, 7), name(&first, 8)), (json!("Tea House"), json!("Bakery")));
    let second = follow(&server, &config);
    second.catch_up();

    drop(first);
    server.execute("UPDATE shop SET name = 'Coffee House' WHERE id = 7");
    second.catch_up();
    assert_eq!(name(&second, 7), "Coffee House");
    assert!(is_cached(&second, "/shop/8"));

    server.restart();
    server.execute("UPDATE shop SET name = 'Milk Bar' WHERE id = 7");
    second.catch_up();
    assert_eq!(name(&second, 7), "Milk Bar");
    assert!(is_cached(&second, "/shop/8"));
    assert_eq!(gaps(&second).unwrap_or(0), 0);

    drop(second);
    let readers = "SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE USER = 'reader'";
    wait_until("nothing is left on the server", || server.execute(readers) == "0");
}
