//! Random queries and transactions, run on SQLite. Each answer that changes must be invalidated.

use std::collections::BTreeSet;

use fastrand::Rng;
use rusqlite::Connection;

use super::{RelationKind, Schema, Table};
use crate::{
    fuzz::{self, pick},
    gateway::{
        change_log::rule::{Action, Rule},
        sql::Dialect,
    },
};

const TABLES: [&str; 3] = ["x", "y", "z"];
const COLUMNS: [&str; 3] = ["a", "b", "c"];
const ROWS: usize = 4;
const KEYS: i64 = 3;

type Row = [Option<i64>; 3];

/// Writes queries whose every table and subquery has the columns `a`, `b` and `c`.
struct Writer<'a> {
    rng: &'a mut Rng,
    aliases: usize,
}

impl Writer<'_> {
    fn column(&mut self, aliases: &[usize]) -> String {
        format!("s{}.{}", pick(self.rng, aliases), pick(self.rng, &COLUMNS))
    }

    /// It ties one of `own` to the key, or to one of `others`.
    fn condition(&mut self, own: &[usize], others: &[usize], depth: u8) -> String {
        let (column, all) = (self.column(own), [own, others].concat());
        match self.rng.u8(..if depth == 0 { 12 } else { 16 }) {
            0..3 => format!("{column} = $1"),
            3..8 if others.is_empty() => format!("{column} = $1"),
            3..8 => format!("{column} = {}", self.column(others)),
            8 => format!("{column} IS NULL"),
            9 => format!("({column} = $1 OR {} = 1)", self.column(&all)),
            10 | 11 => {
                let both = [(); 2].map(|()| self.condition(own, others, depth));
                both.join(" AND ")
            }
            form => {
                let (not, query) = (pick(self.rng, &["", "", "NOT"]), self.select(&all, depth - 1));
                match form {
                    12 | 13 => format!("{not} EXISTS ({query})"),
                    _ => format!("{column} {not} IN (SELECT a FROM ({query}) q)"),
                }
            }
        }
    }

    fn source(&mut self, depth: u8) -> (usize, String) {
        let source = match self.rng.u8(..if depth == 0 { 1 } else { 8 }) {
            0..5 => pick(self.rng, &TABLES).into(),
            5 | 6 => format!("({})", self.select(&[], depth - 1)),
            _ => {
                let branches =
                    [(); 2].map(|()| format!("SELECT * FROM ({}) q", self.select(&[], 0)));
                format!("({})", branches.join(pick(self.rng, &[" UNION ", " EXCEPT "])))
            }
        };
        self.aliases += 1;
        (self.aliases, format!("{source} s{}", self.aliases))
    }

    fn select(&mut self, outer: &[usize], depth: u8) -> String {
        let (first, mut from) = self.source(depth);
        let mut own = vec![first];
        for _ in 0..self.rng.u8(..=depth.max(1)) {
            let (alias, source) = self.source(depth);
            let kind = pick(self.rng, &["", "", "LEFT", "LEFT", "RIGHT", "FULL"]);
            from += &format!(" {kind} JOIN {source} ON {}", self.condition(&[alias], &own, depth));
            own.push(alias);
        }
        let condition = match self.rng.u8(..4) {
            0 => "1 = 1".into(),
            _ => self.condition(&own, outer, depth),
        };
        let [a, b, c] = [(); 3].map(|()| self.column(&own));
        let (c, end) = match self.rng.u8(..9) {
            0 => (format!("sum({c})"), format!("GROUP BY {a}, {b}")),
            1 => (format!("sum({c}) OVER (PARTITION BY {a})"), String::new()),
            2 => (c, "ORDER BY 1, 2, 3 LIMIT 2".into()),
            3 if depth > 0 => (
                format!("(SELECT sum(c) FROM ({}) q)", self.select(&own, depth - 1)),
                String::new(),
            ),
            _ => (c, String::new()),
        };
        format!("SELECT {a} AS a, {b} AS b, {c} AS c FROM {from} WHERE {condition} {end}")
    }
}

fn answers(database: &Connection, query: &str) -> Vec<Vec<Row>> {
    let mut statement = database.prepare_cached(query).unwrap_or_else(|e| panic!("{query}: {e}"));
    let answer = |key| {
        let rows = statement.query_map([key], |row| Ok([row.get(0)?, row.get(1)?, row.get(2)?]));
        let mut rows: Vec<Row> = rows.unwrap().map(Result::unwrap).collect();
        rows.sort_unstable();
        rows
    };
    (0..KEYS).map(answer).collect()
}

/// The keys that a rule gives for a row, asked once the whole transaction is over.
fn keys(database: &Connection, rule: &Rule, row: Row) -> Vec<i64> {
    let value = |name: &str| row[COLUMNS.iter().position(|column| *column == name).unwrap()];
    match &rule.action {
        Action::Direct(held) => Vec::from_iter(value(&held[0].1.name)),
        Action::Reverse(query) => {
            let tests = Vec::from_iter(query.matches.iter().map(|(sql, _)| format!("{sql} = ?")));
            let (key, tests) = (&query.select[0].1, tests.join(" AND "));
            let sql = format!("SELECT {key} FROM {} WHERE {tests}", query.from);
            let values = query.matches.iter().map(|(_, column)| value(&column.name));
            let mut statement = database.prepare_cached(&sql).unwrap();
            let found = statement.query_map(rusqlite::params_from_iter(values), |row| row.get(0));
            found.unwrap().filter_map(|key: rusqlite::Result<Option<i64>>| key.unwrap()).collect()
        }
        _ => (0..KEYS).collect(),
    }
}

#[test]
fn every_answer_that_a_transaction_changes_is_invalidated() {
    let mut schema = Schema::new(Dialect::Postgres);
    let database = Connection::open_in_memory().unwrap();
    database.execute_batch("ATTACH ':memory:' AS app").unwrap();
    for table in TABLES {
        schema.add(table, &COLUMNS.join(" "), RelationKind::Table(Table::default()));
        database.execute_batch(&format!("CREATE TABLE app.{table} (a, b, c)")).unwrap();
    }
    let mut stored = [[None::<Row>; ROWS]; TABLES.len()];
    let mut precise = 0;
    fuzz::cases(300, |rng| {
        let depth = rng.u8(1..3);
        let query = Writer { rng, aliases: 0 }.select(&[], depth);
        let rules = schema.of(&query).rules;
        let clears = |table: &str| {
            rules.iter().any(|it| it.table.name == table && matches!(it.action, Action::Clear(_)))
        };
        if !query.contains("$1") || rules.iter().all(|rule| clears(&rule.table.name)) {
            return;
        }
        let mut before = answers(&database, &query);
        for _ in 0..30 {
            let mut changes = Vec::new();
            for _ in 0..rng.u8(1..4) {
                let (table, id) = (rng.usize(..TABLES.len()), rng.usize(..ROWS));
                let value = |()| Some(rng.i64(0..KEYS + 4) % (KEYS + 1)).filter(|it| *it < KEYS);
                let new = Some([(); 3].map(value)).filter(|_| rng.u8(..5) > 0);
                let old = std::mem::replace(&mut stored[table][id], new);
                let table = TABLES[table];
                database.execute_batch(&format!("DELETE FROM {table} WHERE rowid = {id}")).unwrap();
                if let Some(row) = new {
                    let insert =
                        format!("INSERT INTO {table} (rowid, a, b, c) VALUES ({id}, ?, ?, ?)");
                    database.execute(&insert, row).unwrap();
                }
                changes.push((table, old, new));
            }
            let mut invalidated = BTreeSet::new();
            for (table, old, new) in &changes {
                for rule in rules.iter().filter(|rule| rule.table.name == *table) {
                    let is_read = |at: &usize| {
                        rule.columns_read.as_ref().is_none_or(|read| read.contains(COLUMNS[*at]))
                    };
                    let read = |row: Row| Vec::from_iter((0..3).filter(is_read).map(|at| row[at]));
                    for row in
                        [old, new].into_iter().flatten().filter(|_| old.map(read) != new.map(read))
                    {
                        invalidated.extend(keys(&database, rule, *row));
                    }
                }
            }
            let after = answers(&database, &query);
            for key in (0..KEYS).filter(|&key| before[key as usize] != after[key as usize]) {
                assert!(invalidated.contains(&key), "key {key} of {query}\n{changes:?}\n{rules:?}");
                precise += usize::from(invalidated.len() < KEYS as usize);
            }
            before = after;
        }
    });
    assert!(precise > 200, "{precise}");
}
