use serde_json::json;

use super::{Db, HOSTILE, TypeCase, cache};
use crate::harness::Sqlite;

const TYPES: &[TypeCase] = &[
    ("integer", "-9007199254740991", "-9007199254740991"),
    ("bigint", "9007199254740992", r#""9007199254740992""#),
    ("bigint", "-9223372036854775808", r#""-9223372036854775808""#),
    ("integer", "'not a number'", r#""not a number""#),
    ("real", "0.1", "0.1"),
    ("real", "-9e999", r#""-Infinity""#),
    ("decimal(10,2)", "12.50", "12.5"),
    ("boolean", "true", "true"),
    ("boolean", "2", "2"),
    ("text", "'東京 🌊 \"مرحبا' || char(0, 10)", r#""東京 🌊 \"مرحبا\u0000\n""#),
    ("text", "''", r#""""#),
    ("blob", "x'00ff'", r#""AP8=""#),
    ("blob", "x''", r#""""#),
    ("datetime", "'2024-02-29 12:30:00'", r#""2024-02-29 12:30:00""#),
    ("date", "1709209800", "1709209800"),
    ("json", "'[1]'", r#""[1]""#),
];

#[test]
fn sqlite() {
    let file = Sqlite::not_yet_created();
    let db = Db { url: file.url(), execute: &|sql| file.execute(sql) };
    db.has_json_forms(TYPES);
    db.rows_answer_only_to_their_own_key("text COLLATE NOCASE");
    db.rows_answer_only_to_their_own_key("text COLLATE RTRIM");
    db.keys_stay_text_and_bad_results_fail(&format!("'{}'", HOSTILE.replace('\'', "''")));
    db.refuses_to_write(
        "WITH t AS (SELECT 1) DELETE FROM person WHERE id = ? RETURNING id",
        "readonly",
    );
    db.stops_a_slow_query(
        "WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t WHERE ?) SELECT max(n) FROM t",
        "statement timeout",
    );

    let gateway = db.serve(&[cache("text", "text", "SELECT name FROM person WHERE id = ?", "")]);
    assert_eq!(gateway.get("/text/2").json(), json!({"name": "twin"}));
    assert_eq!(gateway.get("/text/02").problem(), "404 absent");
}

#[test]
fn a_query_that_cannot_be_made_safe_is_refused() {
    let file = Sqlite::create("CREATE TABLE t (a text, b text)");
    let db = Db { url: file.url(), execute: &|_| () };
    for (query, cause) in [
        ("SELECT b FROM t WHERE a LIKE ?", "several spellings"),
        ("SELECT b FROM t WHERE a IN (?)", "several spellings"),
        ("SELECT b FROM t WHERE a = trim(?)", "several spellings"),
        ("SELECT b FROM t WHERE lower(a) = ?", "several spellings"),
        ("SELECT b FROM t WHERE a = $1 OR b = $1 || ''", "several spellings"),
        ("WITH k AS (SELECT ? AS a) SELECT b FROM t JOIN k USING (a)", "several spellings"),
        ("SELECT ? = a FROM t", "several spellings"),
        ("SELECT b FROM t WHERE $1 = a NOT b LIMIT a = $1", "several spellings"),
        ("SELECT b FROM t WHERE NOT a = ?", "under NOT"),
        ("SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM t WHERE b > 0 AND (a = ?))", "under NOT"),
        ("SELECT b FROM t WHERE b NOT IN (SELECT b FROM t WHERE a = ?)", "under NOT"),
        ("SELECT b FROM t EXCEPT SELECT b FROM t WHERE a = ?", "under NOT"),
        ("SELECT b FROM t WHERE = ?", "several spellings"),
        ("SELECT b FROM t", "does not use part 1"),
        ("SELECT b FROM t WHERE a = ? OR b = ?", "write $1 both times"),
        ("SELECT b FROM t WHERE a = ? OR b = $1", "not both"),
        ("SELECT b FROM t WHERE a = ?; DELETE FROM t", "one statement"),
        ("DELETE FROM t WHERE a = ?", "must start with SELECT"),
        ("", "must start with SELECT"),
        ("SELECT b FROM t WHERE a = '?", "never ends"),
    ] {
        let message = db.refusal("text", query, "");
        assert!(message.contains(cause), "{query}: {message}");
    }
}

#[test]
fn a_file_renamed_over_the_database_is_read_from_the_next_load_on() {
    let [old, new] =
        [1, 2].map(|n| Sqlite::create(&format!("CREATE TABLE t AS SELECT 7 AS id, {n} AS n")));
    let db = Db { url: old.url(), execute: &|_| () };
    let gateway = db.serve(&[cache("t", "integer", "SELECT n FROM t WHERE id = ?", "")]);
    assert_eq!(gateway.get("/t/7").json(), json!({"n": 1}));
    std::fs::rename(new.path(), old.path()).unwrap();
    gateway.admin("DELETE", "/cache/t");
    assert_eq!(gateway.get("/t/7").json(), json!({"n": 2}));
}
