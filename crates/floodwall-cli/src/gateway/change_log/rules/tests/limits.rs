//! Queries and views that are huge, deep or broken are still followed.

use super::{SERVERS, Schema, outline};
use crate::{fuzz, gateway::sql::Dialect};

#[test]
fn a_query_of_any_size_or_depth_gets_rules() {
    let lookup = "SELECT id FROM shop WHERE id = $1";
    let nested = |depth, open: &str, inner: &str, close: &str| {
        format!("{}{inner}{}", open.repeat(depth), close.repeat(depth))
    };
    let doubling = (1..40).map(|n| format!(", t{n} AS (SELECT 1 FROM t{0}, t{0} b)", n - 1));
    let chain = (1..9).map(|n| format!(" JOIN shop s{n} ON s{n}.id = s{}.owner_id", n - 1));
    let schema = Schema::new(Dialect::Postgres);
    for (query, expected) in [
        (format!("{lookup}{}", " AND id".repeat(4900)), "shop.id=1"),
        (format!("{lookup}{}", " AND id".repeat(20_000)), "shop!"),
        (format!("{lookup}{}", " UNION SELECT 1".repeat(3000)), "shop.id=1"),
        (format!("{lookup}{}", format!(" UNION {lookup}").repeat(300)), "shop!"),
        (nested(15, "SELECT * FROM (", lookup, ") t"), "shop.id=1"),
        (nested(20, "SELECT (", lookup, ")"), "shop.id=1"),
        (nested(1000, "SELECT * FROM (", lookup, ") t"), "shop!"),
        (
            format!(
                "SELECT 1 FROM {} WHERE id = $1",
                nested(30, "(", "shop", " JOIN f() ON true)")
            ),
            "shop.id=1",
        ),
        (format!("SELECT 1 FROM {} WHERE id = $1", nested(1000, "(", "shop", ")")), "shop!"),
        (format!("SELECT {} FROM shop WHERE id = $1", nested(1000, "CAST(", "id", ")")), "shop!"),
        (
            format!("WITH t0 AS ({lookup}){} SELECT 1 FROM t39", String::from_iter(doubling)),
            "shop!",
        ),
    ] {
        assert_eq!(outline(&schema.of(&query)), expected, "{query:.99}");
    }
    let query = format!("SELECT 1 FROM shop s0{} WHERE s0.id = $1", String::from_iter(chain));
    assert!(outline(&schema.of(&query)).starts_with("shop! "));
}

#[test]
fn views_that_double_or_loop_get_rules() {
    let mut schema = Schema::new(Dialect::MySql);
    schema.add_view("v0", "id", "SELECT id FROM shop");
    for n in 1..25 {
        schema.add_view(&format!("v{n}"), "id", &format!("SELECT b.id FROM v{0}, v{0} b", n - 1));
    }
    schema.add_view("circle", "id", "SELECT a.id FROM circle a, circle b, review");
    schema.check(
        "SELECT 1 FROM v24 WHERE id = ? => shop!
        SELECT 1 FROM circle WHERE id = ? => review!",
    );
}

#[test]
fn any_text_gets_rules_or_a_refusal() {
    let samples = [
        "WITH k (a) AS (SELECT $2) SELECT é.*, (SELECT max(x) OVER w FROM k) FROM shop é WHERE id = $1",
        "SELECT 1 FROM (shop NATURAL JOIN review) LEFT JOIN stock USING (shop_id) WHERE id IN (TABLE label) GROUP BY 0, $1",
    ];
    let (schemas, mut followed) = (SERVERS.map(Schema::new), 0);
    fuzz::cases(1000, |rng| {
        let (schema, sample) = (&schemas[rng.usize(..2)], fuzz::pick(rng, &samples));
        let text = String::from_utf8_lossy(&fuzz::mutated(rng, sample.as_bytes())).into_owned();
        followed += usize::from(schema.rules(&schema.subject(&text)).is_ok());
    });
    assert!(followed > 500, "{followed}");
}
