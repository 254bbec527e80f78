//! The gateway against each database's own client: the same query gives the same rows.

pub mod cases;
mod chinook;
pub mod rows;
mod work;

use std::process::Command;

use testbed::{MariaDb, Postgres};

use self::cases::Case;
use crate::{harness::Sqlite, sources::serve};

const TABLES: &str = include_str!("tables.sql");
const COMMON_QUERIES: &str = include_str!("common.queries");
const END_OF_ROWS: &str = "(end of rows)";

#[test]
fn postgres_answers_as_psql_does() {
    let server = Postgres::start();
    server.execute(&[TABLES, include_str!("postgres.sql")].concat());
    // No default, so that a gateway which sets its own is seen.
    server.execute("ALTER ROLE test SET timezone = 'Asia/Kolkata'");
    let cases = cases_with(include_str!("postgres.queries"), "postgres");
    assert_same_rows(&server.url(), &cases, |script| psql(&server, script));
}

#[test]
fn mariadb_answers_as_its_client_does() {
    let server = MariaDb::start_with_accounts();
    server.execute(&[TABLES, include_str!("mysql.sql")].concat());
    let product = if server.is_mysql() { "mysql" } else { "mariadb" };
    let cases = cases_with(include_str!("mysql.queries"), product);
    assert_same_rows(&server.url(), &cases, |script| mariadb(&server, script));
}

#[test]
fn sqlite_answers_as_sqlite3_does() {
    let file = Sqlite::not_yet_created();
    sqlite3(&file, &[TABLES, include_str!("sqlite.sql")].concat());
    let cases = cases_with(include_str!("sqlite.queries"), "sqlite");
    assert_same_rows(&file.url(), &cases, |script| sqlite3(&file, script));
}

fn cases_with(dialect_queries: &'static str, product: &str) -> Vec<Case<'static>> {
    let cases = cases::parse(COMMON_QUERIES).chain(cases::parse(dialect_queries));
    cases.filter(|case| case.only_for.is_none_or(|only| only == product)).collect()
}

pub fn psql(server: &Postgres, script: &str) -> String {
    server.execute(&format!("\\pset null NULL\n\\pset fieldsep '\\t'\n{script}"))
}

pub fn mariadb(server: &MariaDb, script: &str) -> String {
    server.execute(script).replace(r"\\", r"\")
}

pub fn sqlite3(file: &Sqlite, script: &str) -> String {
    let mut client = Command::new("sqlite3");
    client.args(["-init", "/dev/null", "-bail", "-separator", "\t", "-nullvalue", "NULL"]);
    testbed::run(client.arg(file.path()), script)
}

/// What one run of the client prints for each statement.
pub fn answers(
    statements: impl Iterator<Item = String>,
    client: impl Fn(&str) -> String,
) -> Vec<String> {
    let script: Vec<_> =
        statements.map(|statement| format!("{statement}\n;\nSELECT '{END_OF_ROWS}';\n")).collect();
    let printed = client(&script.concat()) + "\n";
    let mut answers: Vec<_> =
        printed.split(&format!("{END_OF_ROWS}\n")).map(str::to_owned).collect();
    answers.pop();
    assert_eq!(answers.len(), script.len());
    answers
}

/// One run of the client answers every case, and so does one gateway.
fn assert_same_rows(url: &str, cases: &[Case], client: impl Fn(&str) -> String) {
    let reads = || cases.iter().flat_map(|case| case.keys.iter().map(move |key| (case, key)));
    let answers = answers(reads().map(|(case, key)| case.statement(key)), client);
    let gateway = serve(url, &cases.iter().map(Case::cache).collect::<Vec<_>>());
    let mut differences = String::new();
    let mut unproven: Vec<_> = cases.iter().map(|case| &case.name).collect();
    for ((case, key), printed) in reads().zip(answers) {
        let reply = gateway.get(&case.path(key));
        if !rows::are_same(&reply.body, &printed) {
            let (name, json) = (&case.name, reply.text());
            differences += &format!("{name} {key:?}\n  gateway: {json}\n  client: {printed:?}\n");
        }
        unproven.retain(|name| printed.is_empty() || **name != case.name);
    }
    assert!(differences.is_empty(), "{differences}");
    assert!(unproven.is_empty(), "no key finds a row: {unproven:?}");
}
