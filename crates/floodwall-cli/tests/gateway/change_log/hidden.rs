//! What an answer rests on although the query's plain reading does not show it.

use testbed::{MariaDb, Postgres};

use crate::harness::{ConfigFile, Gateway};

/// A query, and the key to ask for. It answers with a `v` of 1 before the writes, and 2 after.
type Case<'a> = (&'a str, &'a str);

fn config(url: &str, cases: &[Case]) -> String {
    let cache = |(at, (query, key)): (usize, &Case)| {
        let key_type = if key.parse::<u8>().is_ok() { "integer" } else { "text" };
        format!("[cache.c{at}]\nquery = \"{query}\"\nkey = '{key_type}'\nttl = '1h'\n")
    };
    let caches: String = cases.iter().enumerate().map(cache).collect();
    format!("[database]\nurl = '{url}'\nchange_log = {{ max_lag = '1h' }}\n{caches}")
}

fn assert_followed(url: &str, cases: &[Case], write: impl FnOnce() -> String) {
    let gateway = Gateway::start(&config(url, cases));
    gateway.wait_until_ready();
    let assert_all = |expected: u8| {
        gateway.catch_up();
        for (at, (query, key)) in cases.iter().enumerate() {
            assert_eq!(gateway.get(&format!("/c{at}/{key}")).json()["v"], expected, "{query}");
        }
    };
    assert_all(1);
    write();
    assert_all(2);
}

#[test]
fn postgres_follows_nested_functions_enums_collations_and_outer_aggregates() {
    let postgres = Postgres::start();
    postgres.execute(
        "CREATE TABLE t (id int, k text, v int); INSERT INTO t VALUES (1, 'ab-cd', 1);
        CREATE TABLE u (id int PRIMARY KEY, t_id int); ALTER TABLE t REPLICA IDENTITY FULL;
        CREATE PUBLICATION floodwall FOR TABLE t, u; CREATE TYPE mood AS ENUM ('a');
        CREATE COLLATION loose (provider = icu, locale = 'und-u-ka-shifted', deterministic = false);
        CREATE FUNCTION deep(int, int) RETURNS int IMMUTABLE RETURN 1;
        CREATE FUNCTION middle(a int) RETURNS int IMMUTABLE RETURN deep(a, 0);
        CREATE FUNCTION top(a int) RETURNS int IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN Middle (a); END';
        CREATE AGGREGATE total(int) (sfunc = deep, stype = int, initcond = 0);
        CREATE FUNCTION same(int, text) RETURNS bool RETURN deep(0, 0) = 2;
        CREATE OPERATOR = (function = same, leftarg = int, rightarg = text);
        CREATE OPERATOR <#> (function = deep, leftarg = int, rightarg = int);",
    );
    let url = postgres.url();
    let rows = [
        ("SELECT v FROM t WHERE k COLLATE loose = $1", "abcd"),
        ("SELECT v FROM t WHERE k = $1 COLLATE loose", "abcd"),
        (
            "SELECT v FROM t WHERE EXISTS \
             (SELECT (SELECT count(u.id)) FROM u WHERE u.t_id = t.id AND u.id = $1)",
            "1",
        ),
    ];
    assert_followed(&url, &rows, || postgres.execute("UPDATE t SET v = 2"));
    let labels = [("SELECT cardinality(enum_range(NULL::mood)) * $1 AS v", "1")];
    assert_followed(&url, &labels, || postgres.execute("ALTER TYPE mood ADD VALUE 'b'"));

    let replace = |value: u8| {
        let deep = "CREATE OR REPLACE FUNCTION deep(int, int) RETURNS int IMMUTABLE";
        postgres.execute(&format!("{deep} RETURN {value}"))
    };
    let implied = [("SELECT CASE $1::int WHEN 'a'::text THEN 2 ELSE 1 END AS v", "1")];
    assert_followed(&url, &implied, || replace(2));
    postgres.execute("DROP OPERATOR = (int, text)");
    replace(1);
    let calls =
        [("SELECT top($1) AS v", "1"), ("SELECT total($1) AS v", "1"), ("SELECT $1<#>1 AS v", "1")];
    assert_followed(&url, &calls, || replace(2));
}

#[test]
fn postgres_refuses_an_operator_a_cast_or_an_immutable_function_that_reads_a_table() {
    let postgres = Postgres::start();
    postgres.execute(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE PUBLICATION floodwall FOR TABLE t;
        CREATE TYPE boxed AS (id int);
        CREATE FUNCTION pick(int, int) RETURNS int STABLE RETURN (SELECT id FROM t);
        CREATE OPERATOR <#> (function = pick, leftarg = int, rightarg = int);
        CREATE FUNCTION wrap(int) RETURNS boxed LANGUAGE sql AS 'SELECT id FROM ONLY public.T';
        CREATE CAST (int AS boxed) WITH FUNCTION wrap;
        CREATE FUNCTION liar() RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT pick(1, 1)';
        CREATE FUNCTION field(t) RETURNS int STABLE RETURN 1;",
    );
    for (query, culprit) in [
        ("SELECT $1::int<#>1", "the operator <#>"),
        ("SELECT CAST(($1::int) AS public.boxed)", "the cast to boxed"),
        ("SELECT $1::int::Boxed", "the cast to Boxed"),
        ("SELECT liar() + $1", "the function liar()"),
        ("SELECT t.field FROM t TABLESAMPLE system (100) WHERE id = $1", "the function field()"),
    ] {
        let file = ConfigFile::new(config(&postgres.url(), &[(query, "1")]));
        let refusal = file.run("check", &[]).expect_err(query);
        assert!(refusal.contains(&format!("{culprit} may read any table")), "{query}: {refusal}");
    }
}

#[test]
fn mysql_follows_a_languages_collation_and_a_column_named_as_a_type() {
    let server = MariaDb::start_with_binlog(&[]);
    server.execute(
        "CREATE TABLE t (id int, v int, text int, plain varchar(9),
            da varchar(9) COLLATE utf8mb4_danish_ci, de varchar(9) COLLATE latin1_german2_ci)
            CHARSET utf8mb4;
        INSERT INTO t VALUES (1, 1, 1, 'julius', _utf8mb4 x'c3a573', _latin1 x'fc')",
    );
    let cases = [
        ("SELECT v FROM t WHERE da = ?", "aas"),
        ("SELECT v FROM t WHERE de = ?", "ue"),
        ("SELECT v FROM t WHERE plain COLLATE utf8mb4_roman_ci = ?", "ivlivs"),
        ("SELECT text 'v' FROM t WHERE id = ?", "1"),
    ];
    assert_followed(&server.url(), &cases, || server.execute("UPDATE t SET v = 2, text = 2"));
}
