//! Another client writes at random, and every cached entry must stay what direct SQL gives.
//!
//! `SEED` picks the writes, and `DECKS` says how many times each kind of write is made:
//!
//! ```text
//! SEED=7 DECKS=10 cargo test --test gateway change_log::differential -- --nocapture
//! ```

mod blocks;
mod chinook;
mod database;
mod entries;
mod writer;

use std::env;

use testbed::Redis;

use self::{database::Database, entries::Entries, writer::Writer};

const WRITES: &str = include_str!("writes.sql");
/// A lookup, a list and a join. The second parts of precision.sql name their entries that reload.
const PRECISE_SHAPES: [&str; 3] = ["shop", "pages", "product_with_its_shop"];

#[test]
fn postgres_with_default_identities_is_followed() {
    is_followed(&Database::postgres(false));
}

#[test]
fn postgres_with_full_identities_is_followed() {
    is_followed(&Database::postgres(true));
}

#[test]
fn mariadb_is_followed() {
    is_followed(&Database::mariadb());
}

#[test]
fn sqlite_is_followed() {
    let database = Database::sqlite();
    stay_right(serve_shops(&database, None, true), WRITES);
}

#[test]
fn without_the_change_log_the_comparison_finds_old_rows() {
    let database = Database::sqlite();
    let mut entries = serve_shops(&database, None, false);
    database.write("UPDATE shop SET name = 'fig' WHERE id = 1; INSERT INTO shop (id) VALUES (6);");
    let differences = entries.differences();
    assert!(
        differences.contains("/shop/1\n") && differences.contains("/shop/6\n"),
        "{differences}"
    );
}

fn is_followed(database: &Database) {
    let mut entries = serve_shops(database, Some(Redis::start()), true);
    only_what_can_have_changed_reloads(&mut entries);
    stay_right(entries, WRITES);
}

fn serve_shops(database: &Database, redis: Option<Redis>, change_log: bool) -> Entries<'_> {
    let tables = blocks::parse(include_str!("tables.sql"), 1, database.traits());
    database.create(&tables.iter().flat_map(|block| [block.body, "\n"]).collect::<String>());
    Entries::serve(database, include_str!("shapes.queries"), redis, change_log)
}

fn only_what_can_have_changed_reloads(entries: &mut Entries) {
    for case in blocks::parse(include_str!("precision.sql"), 1, entries.database.traits()) {
        entries.database.write(case.body);
        entries.gateway.catch_up();
        let expected = case.second_part.split_whitespace().map(str::to_owned).collect();
        let reloaded = entries.not_cached(|shape| PRECISE_SHAPES.contains(&shape));
        assert_eq!(reloaded, expected, "{}", case.heading[0]);
        assert_eq!(entries.differences(), "", "{}", case.heading[0]);
    }
}

fn stay_right(mut entries: Entries, writes: &str) {
    let setting = |name| env::var(name).ok().map(|value| value.parse::<usize>().expect(name));
    let (seed, decks) = (setting("SEED").unwrap_or(1), setting("DECKS").unwrap_or(1));
    let (mut writer, mut rounds) = (Writer::new(entries.database, writes, seed as u64), 0);
    // Elsewhere, one write's clear would hide what another's missed. Here each clears everything.
    let writes_a_round = if matches!(entries.database, Database::Sqlite(_)) { 6 } else { 1 };
    while writer.decks < decks {
        let written: String = (0..writes_a_round).map(|_| writer.write()).collect();
        rounds += 1;
        // The barrier takes up to a second, and an entry that is right before it needs none.
        if writer.decks >= decks || !entries.differences().is_empty() {
            entries.gateway.catch_up();
            let differences = entries.differences();
            assert!(
                differences.is_empty(),
                "seed {seed}, round {rounds}:\n{written}\n{differences}"
            );
        }
    }
    let unchanged = entries.unchanged_shapes();
    println!(
        "{:?}, seed {seed}: {} shapes, {rounds} rounds, {} entries compared, {} of them cached. \
         Never changed: {unchanged:?}",
        entries.database.traits(),
        entries.shapes(),
        entries.compared,
        entries.cached,
    );
    assert!(unchanged.len() * 10 <= entries.shapes(), "the writes prove too little");
}
