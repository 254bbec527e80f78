//! A gateway that follows PostgreSQL, and the application that shares the server with it.

use std::{
    io::Write,
    process::{Child, Command, Stdio},
    thread,
};

use testbed::{PgBouncer, PoolMode, Postgres, wait_until};

use crate::harness::Gateway;

const SLOTS: &str = "SELECT count(*) FROM pg_replication_slots";

fn server() -> Postgres {
    let postgres = Postgres::start();
    postgres.execute(
        "CREATE TABLE shop (id int PRIMARY KEY, name text, notes text);
        INSERT INTO shop VALUES (1, 'old'); CREATE PUBLICATION floodwall FOR TABLE shop",
    );
    postgres
}

fn start(loads: &str, log: &str, max_lag: &str) -> Gateway {
    Gateway::start(&format!(
        "[database]
        url = '{loads}'
        change_log = {{ url = '{log}', max_lag = '{max_lag}' }}
        [cache.shop]
        query = 'SELECT name FROM shop WHERE id = $1'
        key = 'integer'
        ttl = '1h'"
    ))
}

/// It has the old row cached, and its `max_lag` is too long to hide a missed invalidation.
fn following(loads: &str, log: &str) -> Gateway {
    let gateway = start(loads, log, "1h");
    gateway.wait_until_ready();
    assert_eq!(name(&gateway), "old");
    gateway
}

fn name(gateway: &Gateway) -> String {
    gateway.get("/shop/1").json()["name"].as_str().unwrap().into()
}

fn assert_follows(gateway: &Gateway, postgres: &Postgres, sql: &str, expected: &str) {
    postgres.execute(sql);
    gateway.catch_up();
    assert_eq!(name(gateway), expected, "{sql}");
}

fn until(postgres: &Postgres, query: &str, answer: &str) {
    wait_until(query, || postgres.execute(query) == answer);
}

/// Gives a gateway that does not wait the time to invalidate, and to load the old row again.
fn assert_holds_back(gateway: &Gateway) {
    wait_until("the row is heard", || gateway.change_log()["rows"] == 1);
    wait_until("the lag grows", || gateway.change_log()["lag_seconds"].as_f64() > Some(1.5));
    assert_eq!(name(gateway), "old");
    assert_eq!(gateway.change_log()["caches"]["shop"]["keys"], 0);
}

/// Its transaction stays open until its input is closed.
fn open_write(postgres: &Postgres) -> Child {
    let psql = Command::new("psql").args(["-Xq", &postgres.url()]).stdin(Stdio::piped()).spawn();
    let psql = psql.unwrap();
    psql.stdin.as_ref().unwrap().write_all(b"BEGIN; INSERT INTO shop VALUES (2);\n").unwrap();
    until(postgres, "SELECT count(backend_xid) FROM pg_stat_activity", "1");
    psql
}

#[test]
fn a_commit_that_waits_for_a_standby_is_invalidated_once_it_is_visible() {
    let postgres = server();
    let gateway = following(&postgres.url(), &postgres.url());
    let name_standbys = |names: &str| {
        let set = format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'");
        postgres.execute(&format!("{set}; SELECT pg_reload_conf()"));
        until(&postgres, "CHECKPOINT; SHOW synchronous_standby_names", names);
    };
    name_standbys("absent");
    let url = postgres.url();
    let writer = thread::spawn(move || testbed::psql(&url, "UPDATE shop SET name = 'new'"));
    assert_holds_back(&gateway);
    name_standbys("");
    writer.join().unwrap();
    gateway.catch_up();
    assert_eq!(name(&gateway), "new");
}

#[test]
fn a_commit_is_invalidated_once_the_replica_that_loads_read_has_it() {
    let postgres = server();
    let replica = postgres.start_replica();
    let gateway = following(&replica.url(), &postgres.url());
    replica.execute("SELECT pg_wal_replay_pause()");
    until(&replica, "SELECT pg_get_wal_replay_pause_state()", "paused");
    postgres.execute("UPDATE shop SET name = 'new'");
    assert_holds_back(&gateway);
    assert_follows(&gateway, &replica, "SELECT pg_wal_replay_resume()", "new");
}

#[test]
fn migrations_are_followed_with_loads_behind_a_pooler() {
    let postgres = server();
    let pooler = PgBouncer::start(&postgres, PoolMode::Transaction, 2, 50);
    let gateway = following(&pooler.url(), &postgres.url());
    let rewrite = "ALTER TABLE shop ALTER name TYPE text USING upper(name)";
    assert_follows(&gateway, &postgres, rewrite, "OLD");

    postgres.execute(
        "BEGIN; CREATE TABLE next (LIKE shop INCLUDING ALL); INSERT INTO next VALUES (1, 'swapped');
        ALTER TABLE shop RENAME TO former; ALTER TABLE next RENAME TO shop; COMMIT",
    );
    let fix = "ALTER PUBLICATION \"floodwall\" ADD TABLE ONLY public.shop;";
    let problem = "lacks public.shop. Run `floodwall check`";
    wait_until("the fault names the problem", || {
        gateway.change_log()["fault"].as_str().is_some_and(|fault| fault.contains(problem))
    });
    assert!(gateway.config.run("check", &[]).unwrap_err().contains(fix));
    assert_follows(&gateway, &postgres, fix, "swapped");
    assert_follows(&gateway, &postgres, "UPDATE shop SET name = 'new'", "new");
}

#[test]
fn a_full_server_and_a_huge_row_cost_no_clear_and_little_memory() {
    let postgres = server();
    postgres.execute(
        "CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON shop TO reader;
        ALTER TABLE shop REPLICA IDENTITY FULL",
    );
    let url = postgres.url().replace("test@", "reader@");
    let gateway = following(&url, &url);
    let clears = || gateway.change_log()["caches"]["shop"]["clears"].take();
    let (clears_before, memory_before) = (clears(), gateway.peak_memory());
    postgres.execute("ALTER ROLE reader CONNECTION LIMIT 0");
    let huge = "UPDATE shop SET name = 'huge', notes = repeat('x', 64 << 20)";
    assert_follows(&gateway, &postgres, huge, "huge");
    assert!(gateway.peak_memory() < memory_before + 32);
    assert_follows(&gateway, &postgres, "UPDATE shop SET name = 'new', notes = NULL", "new");
    assert_eq!(clears(), clears_before);
}

#[test]
fn a_gateway_that_is_paused_or_killed_leaves_no_slot() {
    let postgres = server();
    let gateway = start(&postgres.url(), &postgres.url(), "2s");
    gateway.wait_until_ready();
    assert_eq!(postgres.execute(SLOTS), "1");
    gateway.signal("-STOP");
    until(&postgres, SLOTS, "0");
    gateway.signal("-CONT");
    assert_follows(&gateway, &postgres, "UPDATE shop SET name = 'new'", "new");
    assert_eq!(postgres.execute(SLOTS), "1");
    gateway.signal("-KILL");
    until(&postgres, SLOTS, "0");

    let mut writer = open_write(&postgres);
    let gateway = start(&postgres.url(), &postgres.url(), "1h");
    until(&postgres, SLOTS, "1");
    assert_eq!(gateway.admin("GET", "/readyz").status, 503);
    wait_until("it says why", || {
        gateway.admin("GET", "/readyz").text().contains("write transaction")
    });
    gateway.signal("-KILL");
    until(&postgres, SLOTS, "0");
    writer.wait().unwrap();
}

#[test]
fn the_slot_keeps_no_wal_that_another_database_writes() {
    let postgres = server();
    let _gateway = following(&postgres.url(), &postgres.url());
    let other = format!("{}?dbname=template1", postgres.url());
    testbed::psql(&other, "CREATE TABLE busy AS SELECT generate_series(1, 50000)");
    let written = postgres.execute("SELECT pg_current_wal_lsn()");
    // A slot can restart only at a list of the running transactions, which a checkpoint writes.
    let is_released =
        format!("CHECKPOINT; SELECT restart_lsn >= '{written}' FROM pg_replication_slots");
    until(&postgres, &is_released, "t");
}
