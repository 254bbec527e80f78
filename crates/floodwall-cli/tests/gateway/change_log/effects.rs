//! What rows do to caches: filtered lists, joins on each kind of column, and the bounds on both.

use std::{sync::Mutex, thread};

use serde_json::{Value, json};
use testbed::{MariaDb, Postgres, Redis, wait_until};

use crate::{harness::Gateway, shops};

/// How each kind of column that a join may be on is declared, and two of its values.
type JoinColumn = (&'static str, [&'static str; 2]);

const UUIDS: [&str; 2] =
    ["'67e55044-10b1-426f-9247-bb680e5fe0c8'", "'00000000-0000-4000-8000-000000000000'"];
const JOIN_COLUMNS: [JoinColumn; 4] = [
    ("bigint", ["-9000000000", "7"]),
    ("varchar(40)", ["'''); -- $1 ? 東京'", "'b'"]),
    ("char(8)", ["'a'", "'b'"]),
    ("date", ["'2024-02-29'", "'2024-03-01'"]),
];

const CACHES: &str = r#"
[cache.review]
key = "integer"
query = "SELECT r.stars, s.name FROM review r JOIN shop s ON s.id = r.shop_id WHERE r.id = $1"
[cache.shop]
key = "integer"
query = "SELECT name FROM shop WHERE id = $1"
keys_query = "SELECT id FROM shop"
bloom_filter = true
[cache.page]
key = [{ name = "shop", type = "integer" }, { name = "skip", type = "integer" }]
query = "SELECT id FROM product WHERE shop_id = $1 ORDER BY id LIMIT 1 OFFSET $2"
rows = "many"
keys_query = "SELECT shop_id, row_number() OVER (PARTITION BY shop_id) - 1 AS n FROM product"
bloom_filter = true
[cache.note]
key = "integer"
query = "SELECT body FROM note WHERE id = $1"
"#;

struct Db<'a> {
    url: String,
    execute: &'a (dyn Fn(&str) -> String + Sync),
    /// Runs once the tables exist.
    prepare: fn(&[String]) -> String,
    own_join_columns: [JoinColumn; 2],
    /// Holds `review` locked, and lets `shop` be written, until `unlock`.
    lock: &'a str,
    is_locked: &'a str,
    unlock: &'a (dyn Fn() + Sync),
}

struct Site<'a> {
    db: Db<'a>,
    gateway: Gateway,
    counted: Mutex<Value>,
}

#[test]
fn on_postgres() {
    let postgres = Postgres::start();
    let sleeper = "FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    go_through_cases(Db {
        url: postgres.url(),
        execute: &|sql| postgres.execute(sql),
        prepare: |tables| {
            let full = |table| format!("ALTER TABLE {table} REPLICA IDENTITY FULL;");
            let identities: String = tables.iter().map(full).collect();
            format!("{identities} CREATE PUBLICATION floodwall FOR TABLE {}", tables.join(","))
        },
        own_join_columns: [("uuid", UUIDS), ("bytea", [r"'\x00ff'", r"'\x01'"])],
        lock: "DO $$ BEGIN LOCK review; PERFORM pg_sleep(60);
               EXCEPTION WHEN query_canceled THEN NULL; END $$",
        is_locked: &format!("SELECT count(*) {sleeper}"),
        unlock: &|| drop(postgres.execute(&format!("SELECT pg_cancel_backend(pid) {sleeper}"))),
    });
}

#[test]
fn on_mariadb() {
    let mariadb = MariaDb::start_with_binlog(&[]);
    let holder = "FROM information_schema.processlist WHERE state = 'User sleep'";
    go_through_cases(Db {
        url: mariadb.url(),
        execute: &|sql| mariadb.execute(sql),
        prepare: |_| "DO 0".into(),
        own_join_columns: [
            ("bigint unsigned", ["18446744073709551615", "18446744073709551614"]),
            ("binary(4)", ["x'00ff0000'", "x'01'"]),
        ],
        lock: "LOCK TABLES review WRITE; DO SLEEP(60)",
        is_locked: &format!("SELECT count(*) {holder}"),
        unlock: &|| {
            let id = mariadb.execute(&format!("SELECT id {holder}"));
            mariadb.execute(&format!("KILL QUERY {id}"));
        },
    });
}

fn go_through_cases(db: Db) {
    let redis = Redis::start();
    let mut tables = Vec::from(["shop", "review", "product", "note"].map(String::from));
    let mut sql = String::from(
        "CREATE TABLE digit (n int); INSERT INTO digit VALUES (0),(1),(2),(3),(4),(5),(6),(7),(8),(9);
         CREATE VIEW number AS SELECT a.n + 10 * b.n + 100 * c.n + 1000 * d.n + 10000 * e.n AS n
             FROM digit a, digit b, digit c, digit d, digit e;
         CREATE TABLE shop (id int PRIMARY KEY, name text);
         CREATE TABLE review (id int PRIMARY KEY, shop_id int, stars int);
         CREATE INDEX by_shop ON review (shop_id);
         CREATE TABLE product (id int PRIMARY KEY, shop_id int);
         CREATE TABLE note (id int PRIMARY KEY, body text);
         INSERT INTO shop SELECT n, 'old' FROM number WHERE n <= 1000;
         INSERT INTO review SELECT n, least(n, 1000), 5 FROM number WHERE n < 7000;
         INSERT INTO product VALUES (1, 1), (2, 2);",
    );
    let mut config = format!(
        "{}[database]\nurl = '{}'\nchange_log = true\n{CACHES}",
        shops::redis_config(&redis),
        db.url
    );
    for (at, (declared, [a, b])) in db.join_columns() {
        sql += &format!(
            "CREATE TABLE far{at} (code {declared} PRIMARY KEY, zone int, n int);
             CREATE TABLE near{at} (id int PRIMARY KEY, code {declared}, zone int);
             INSERT INTO far{at} VALUES ({a}, 1, 0), ({b}, 1, 0);
             INSERT INTO near{at} VALUES (1, {a}, 1), (2, {b}, 1);"
        );
        tables.extend([format!("far{at}"), format!("near{at}")]);
        for (name, also) in [("join", ""), ("pair", "AND f.zone = r.zone")] {
            config += &format!(
                "[cache.{name}{at}]\nkey = 'integer'\nquery = 'SELECT f.n FROM near{at} r \
                 JOIN far{at} f ON f.code = r.code {also} WHERE r.id = $1'\n"
            );
        }
    }
    (db.execute)(&(sql + &(db.prepare)(&tables)));
    let gateway = Gateway::start(&config);
    gateway.wait_until_ready();
    let site = Site { db, gateway, counted: Mutex::default() };
    site.an_insert_reaches_the_filter_of_a_row_and_of_a_list();
    site.a_join_on_any_kind_of_column_ends_only_the_joined_keys();
    site.a_reverse_query_takes_many_rows_and_clears_past_its_limit();
    site.a_reverse_query_behind_a_lock_holds_up_nothing_and_then_clears();
    site.a_huge_transaction_takes_little_memory();
}

impl Db<'_> {
    fn join_columns(&self) -> impl Iterator<Item = (usize, JoinColumn)> + use<> {
        JOIN_COLUMNS.into_iter().chain(self.own_join_columns).enumerate()
    }
}

impl Site<'_> {
    fn commit(&self, sql: &str) {
        self.gateway.catch_up();
        *self.counted.lock().unwrap() = self.gateway.change_log()["caches"].take();
        (self.db.execute)(sql);
        self.gateway.catch_up();
    }

    /// What the last commit added to one of a cache's counts, such as `clears/ddl`.
    fn added(&self, cache: &str, count: &str) -> u64 {
        let of = |all: &Value| all.pointer(&format!("/{cache}/{count}")).and_then(Value::as_u64);
        of(&self.gateway.change_log()["caches"]).unwrap_or(0)
            - of(&self.counted.lock().unwrap()).unwrap_or(0)
    }

    fn is_filtered(&self, cache: &str, key: &str) -> bool {
        let filtered = || {
            let stats = self.gateway.admin("GET", "/stats").json();
            let mut caches = stats["caches"].as_array().unwrap().iter();
            caches.find(|it| it["name"] == cache).unwrap()["filtered"].as_u64().unwrap()
        };
        let before = filtered();
        self.gateway.get(&format!("/{cache}/{key}"));
        filtered() > before
    }

    fn is_cached(&self, path: &str) -> bool {
        self.gateway.get(path).header("cache-status").contains("hit")
    }

    fn an_insert_reaches_the_filter_of_a_row_and_of_a_list(&self) {
        let get = |path| self.gateway.get(path).json();
        for (cache, key) in [("shop", "2000"), ("page", "1/1"), ("page", "3/0")] {
            wait_until("the filter rules the key out", || self.is_filtered(cache, key));
        }
        assert_eq!(get("/page/2/0"), json!([{"id": 2}]));
        self.commit(
            "INSERT INTO shop VALUES (2000, 'new'); INSERT INTO product VALUES (3, 1), (4, 3)",
        );
        assert_eq!(get("/shop/2000"), json!({"name": "new"}));
        assert_eq!([get("/page/1/1"), get("/page/3/0")], [json!([{"id": 3}]), json!([{"id": 4}])]);
        assert_eq!([self.added("shop", "keys"), self.added("page", "groups")], [1, 2]);
        assert!(self.is_cached("/page/2/0") && self.is_filtered("page", "4/0"));
    }

    fn a_join_on_any_kind_of_column_ends_only_the_joined_keys(&self) {
        let caches = |at| [format!("join{at}"), format!("pair{at}")];
        let mut updates = String::new();
        for (at, (_, [a, _])) in self.db.join_columns() {
            for cache in caches(at) {
                assert_eq!(self.gateway.get(&format!("/{cache}?key=1&key=2")).status, 200);
            }
            updates += &format!("UPDATE far{at} SET n = 1 WHERE code = {a};");
        }
        self.commit(&updates);
        for (at, (declared, _)) in self.db.join_columns() {
            for cache in caches(at) {
                let row = self.gateway.get(&format!("/{cache}/1")).json();
                assert_eq!(row, json!({"n": 1}), "{cache} on {declared}");
                assert!(self.is_cached(&format!("/{cache}/2")), "{cache} on {declared}");
            }
        }
    }

    fn name_in_review(&self, id: u32) -> Value {
        self.gateway.get(&format!("/review/{id}")).json()["name"].take()
    }

    fn a_reverse_query_takes_many_rows_and_clears_past_its_limit(&self) {
        assert_eq!([599, 600, 6999].map(|id| self.name_in_review(id)), ["old"; 3]);
        self.commit("UPDATE shop SET name = 'many' WHERE id < 600");
        assert_eq!((self.name_in_review(599), self.added("review", "keys")), (json!("many"), 600));
        assert!(self.is_cached("/review/600"));
        self.commit("UPDATE shop SET name = 'popular' WHERE id = 1000");
        assert_eq!(self.name_in_review(6999), "popular");
        assert_eq!(self.added("review", "clears/too_many_keys"), 1);
    }

    fn a_reverse_query_behind_a_lock_holds_up_nothing_and_then_clears(&self) {
        let Db { execute, lock, is_locked, unlock, .. } = self.db;
        assert_eq!(self.name_in_review(700), "old");
        assert_eq!(self.gateway.get("/shop/700").json()["name"], "old");
        thread::scope(|threads| {
            threads.spawn(|| execute(lock));
            wait_until("the table is locked", || execute(is_locked) == "1");
            self.commit("UPDATE shop SET name = 'locked' WHERE id = 700");
            assert_eq!(self.gateway.get("/shop/700").json()["name"], "locked");
            assert_eq!(self.added("review", "clears/reverse_query_failed"), 1);
            unlock();
        });
        assert_eq!(self.name_in_review(700), "locked");
    }

    /// The rows have 100 MB.
    fn a_huge_transaction_takes_little_memory(&self) {
        assert_eq!(self.gateway.get("/note/99999").status, 404);
        let before = self.gateway.peak_memory();
        self.commit("INSERT INTO note SELECT n, repeat('x', 1000) FROM number");
        assert_eq!(self.gateway.get("/note/99999").status, 200);
        assert_eq!(self.added("note", "clears/too_many_keys"), 1);
        let grown = self.gateway.peak_memory() - before;
        assert!(grown < 30, "it grew by {grown} MiB");
    }
}
