//! The rules of many shapes of query.

use super::{SERVERS, Schema, outline};
use crate::gateway::{
    change_log::{rule::Action, rules::groups},
    key::KeyType,
    sql::Dialect::{MySql, Postgres},
};

#[track_caller]
fn on_both(cases: &str) {
    for dialect in SERVERS {
        Schema::new(dialect).check(cases);
    }
}

#[test]
fn only_an_equality_that_every_row_meets_names_a_key() {
    on_both(
        "SELECT name FROM shop WHERE id = $1 => shop.id=1
        SELECT name FROM app.shop WHERE (($1) = owner_id OR 1 = 1) AND $1 = ID; => shop.id=1
        SELECT 1 FROM app.shop WHERE app.shop.id IN ($1) => shop.id=1
        SELECT 1 FROM stock WHERE (product_id, shop_id) = ($2, $1) => stock.shop_id=1,product_id=2
        SELECT id FROM product WHERE shop_id = $1 ORDER BY id LIMIT 9 OFFSET $2 => product.shop_id=1
        SELECT id FROM product WHERE shop_id = $2 AND price > $1 => product.shop_id=2
        SELECT avg(stars) FROM review WHERE shop_id = $1 GROUP BY product_id => review.shop_id=1
        SELECT 1 FROM shop WHERE id = $1 OR owner_id = $1 => shop!
        SELECT 1 FROM shop WHERE id = $1 AND name = 'a' OR code = 'b' => shop!
        SELECT 1 FROM shop WHERE NOT id = $1 => shop!
        SELECT 1 FROM shop WHERE NOT (id = $1 AND name = 'a') => shop!
        SELECT 1 FROM shop WHERE (id = $1) IS FALSE => shop!
        SELECT 1 FROM shop WHERE id = $1 IS NOT TRUE => shop!
        SELECT 1 FROM shop WHERE id NOT IN ($1) => shop!
        SELECT 1 FROM shop WHERE id IN ($1, 7) => shop!
        SELECT 1 FROM shop WHERE id = $1 + 1 => shop!
        SELECT 1 FROM shop WHERE 1 BETWEEN 0 AND id = $1 => shop!
        SELECT id = $1 FROM shop => shop!
        SELECT 1 FROM stock WHERE total = $1 => stock!",
    );
    Schema::new(MySql).check(
        "SELECT 1 FROM stock WHERE product_id = ? && `SHOP_ID` <=> ? => stock.product_id=1,shop_id=2
        SELECT (SELECT name FROM shop WHERE id = ?) FROM DUAL => shop.id=1
        SELECT 1 FROM shop WHERE id = ? AND owner_id || code => shop!
        SELECT 1 FROM shop WHERE id = ? AND owner_id XOR code => shop!
        SELECT 1 FROM shop WHERE id = ? AND owner_id DIV 2 OR code => shop!
        SELECT 1 FROM shop WHERE id = ? AND (@n := @n + 1) => shop!",
    );
    Schema::new(Postgres).check(
        "SELECT 1 FROM ONLY shop WHERE id IS NOT DISTINCT FROM $1 => shop.id=1
        SELECT 1 FROM shop WHERE id = $1 AND name IS DISTINCT FROM 'a' OR code = 'b' => shop!
        SELECT 1 FROM shop s (owner_id, id) WHERE id = $1 => shop.owner_id=1",
    );
}

#[test]
fn joins_lead_to_the_key_through_the_rows_that_are_kept() {
    on_both(
        "SELECT 1 FROM review r JOIN shop s ON s.id = r.shop_id WHERE r.id = $1 => review.id=1 shop.id>review=1
        SELECT 1 FROM shop s, product p WHERE p.shop_id = s.id AND s.id = $1 => product.shop_id=1 shop.id=1
        SELECT 1 FROM review r LEFT JOIN shop s ON s.id = r.shop_id LEFT JOIN person o ON o.id = s.owner_id WHERE r.id = $1 => person.id>shop>review=1 review.id=1 shop.id>review=1
        SELECT 1 FROM shop s LEFT JOIN product p ON p.shop_id = s.id AND s.id = $1 => product.shop_id=1 shop!
        SELECT 1 FROM product p RIGHT JOIN shop s ON p.shop_id = s.id AND s.id = $1 => product.shop_id=1 shop!
        SELECT 1 FROM shop s LEFT JOIN product p ON p.shop_id = s.id AND p.id = $1 => product.id=1 shop!
        SELECT 1 FROM shop s LEFT JOIN product p ON p.shop_id = s.id WHERE p.id = $1 => product.id=1 shop!
        SELECT 1 FROM shop s JOIN product p ON s.id = $1 AND p.shop_id = s.id RIGHT JOIN review r ON r.product_id = p.id => product.shop_id=1 review! shop.id=1
        SELECT 1 FROM shop s LEFT JOIN (product p JOIN review r ON r.product_id = p.id) ON p.shop_id = s.id WHERE s.id = $1 => product.shop_id=1 review.product_id>product=1 shop.id=1
        SELECT 1 FROM person e JOIN person b ON b.id = e.boss_id WHERE e.id = $1 => person.id=1 person.id>person=1
        SELECT 1 FROM review JOIN stock USING (shop_id) WHERE shop_id = $1 => review.shop_id=1 stock.shop_id=1
        SELECT 1 FROM review RIGHT JOIN stock USING (shop_id) WHERE shop_id = $1 => review.shop_id=1 stock.shop_id=1
        SELECT 1 FROM review NATURAL JOIN stock WHERE id = $1 => review.id=1 stock.shop_id,product_id>review=1
        SELECT 1 FROM shop s CROSS JOIN person p WHERE s.id = $1 => person! shop.id=1
        SELECT 1 FROM shop s, person p WHERE s.id = $1 AND p.id = $2 => person.id=2 shop.id=1
        SELECT 1 FROM shop, product WHERE owner_id = $1 AND price = $2 => product.price=2 shop.owner_id=1
        SELECT 1 FROM product p JOIN review r ON r.product_id = p.id WHERE p.shop_id = $1 LIMIT $2 => product.shop_id=1 review.product_id>product=1",
    );
    Schema::new(Postgres).check(
        "SELECT 1 FROM shop s FULL JOIN product p ON p.shop_id = s.id WHERE s.id = $1 => product! shop.id=1
        SELECT 1 FROM review FULL JOIN stock USING (shop_id) WHERE shop_id = $1 => review! stock!
        SELECT 1 FROM shop s JOIN product p ON p.shop_id IS NOT DISTINCT FROM s.owner_id WHERE s.id = $1 => product! shop.id=1",
    );
}

#[test]
fn subqueries_are_followed_where_a_row_changes_only_its_own_results() {
    on_both(
        "SELECT (SELECT count(*) FROM review WHERE shop_id = s.id) FROM shop s WHERE id = $1 => review.shop_id=1 shop.id=1
        SELECT 1 FROM product p WHERE shop_id = $1 AND NOT EXISTS (SELECT 1 FROM review WHERE product_id = p.id) => product.shop_id=1 review.product_id>product=1
        SELECT 1 FROM product p WHERE EXISTS (SELECT 1 FROM review r WHERE product_id = p.id AND r.id = $1) => product.id>review=1 review.id=1
        SELECT 1 FROM product p WHERE NOT EXISTS (SELECT 1 FROM review r WHERE product_id = p.id AND r.id = $1) => product! review.id=1
        SELECT 1 FROM product p WHERE EXISTS (SELECT count(*) FROM review r WHERE product_id = p.id AND r.id = $1) => product! review.id=1
        SELECT 1 FROM product WHERE id IN (SELECT product_id FROM stock WHERE shop_id = $1) => product.id>stock=1 stock.shop_id=1
        SELECT 1 FROM product WHERE id = $1 AND id IN (SELECT product_id FROM stock) => product.id=1 stock.product_id=1
        SELECT 1 FROM product WHERE id = $1 AND id NOT IN (SELECT product_id FROM stock) => product.id=1 stock!
        SELECT 1 FROM shop WHERE id = (SELECT shop_id FROM review WHERE id = $1) => review.id=1 shop.id>review=1
        SELECT (SELECT count(*) + (SELECT 1 FROM stock WHERE shop_id = s.id) FROM review WHERE s.id = $1) FROM shop s => review! shop! stock!
        SELECT 1 FROM (SELECT * FROM product) p WHERE shop_id = $1 => product.shop_id=1
        SELECT 1 FROM (SELECT id AS shop_id FROM product) p WHERE shop_id = $1 => product.id=1
        SELECT 1 FROM (SELECT * FROM product ORDER BY price LIMIT 9) p WHERE shop_id = $1 => product!
        SELECT 1 FROM (SELECT * FROM product WHERE shop_id = $1 LIMIT 9) p JOIN review r ON r.product_id = p.id => product.shop_id=1 review.product_id>product=1
        SELECT n FROM (SELECT shop_id, count(*) n FROM review GROUP BY shop_id) r WHERE shop_id = $1 => review.shop_id=1
        SELECT n FROM (SELECT shop_id s, count(*) n FROM review GROUP BY s) r WHERE s = $1 => review.shop_id=1
        SELECT n FROM (SELECT shop_id, count(*) n FROM review GROUP BY 1) r WHERE shop_id = $1 => review.shop_id=1
        SELECT n FROM (SELECT id, count(*) n FROM review GROUP BY shop_id) r WHERE id = $1 => review!
        SELECT n FROM (SELECT id, count(*) n FROM review) r WHERE id = $1 => review!
        SELECT n FROM (SELECT id, rank() OVER (ORDER BY price) n FROM product) p WHERE id = $1 => product!
        SELECT n FROM (SELECT shop_id, rank() OVER (PARTITION BY shop_id) n FROM product) p WHERE shop_id = $1 => product.shop_id=1
        SELECT n FROM (SELECT shop_id, rank() OVER w n FROM product WINDOW w AS (PARTITION BY shop_id)) p WHERE shop_id = $1 => product.shop_id=1
        SELECT n FROM (SELECT shop_id, rank() OVER (PARTITION BY shop_id) n, sum(price) OVER () m FROM product) p WHERE shop_id = $1 => product!
        SELECT 1 FROM shop s, LATERAL (SELECT id FROM product WHERE shop_id = s.id LIMIT 3) p WHERE s.id = $1 => product.shop_id=1 shop.id=1
        SELECT 1 FROM shop s, LATERAL (SELECT id FROM product WHERE shop_id = s.id LIMIT 3) p WHERE p.id = $1 => product! shop!
        SELECT id FROM product WHERE shop_id = $1 UNION SELECT id FROM review WHERE shop_id = $1 => product.shop_id=1 review.shop_id=1
        SELECT 1 FROM (SELECT id FROM shop UNION ALL SELECT shop_id FROM review) u WHERE id = $1 => review.shop_id=1 shop.id=1
        SELECT 1 FROM (SELECT id FROM shop UNION ALL SELECT body FROM review) u WHERE id = $1 => review! shop!
        SELECT 1 FROM (SELECT id FROM shop WHERE id = $1 UNION SELECT id FROM person) u JOIN product p ON p.shop_id = u.id => person! product! shop.id=1",
    );
    Schema::new(Postgres).check(
        "SELECT 1 FROM (SELECT DISTINCT ON (shop_id) id FROM product) p WHERE id = $1 => product!
        SELECT 1 FROM (SELECT id FROM product FETCH FIRST 2 ROWS ONLY) p WHERE id = $1 => product!
        SELECT 1 FROM (SELECT shop_id FROM review GROUP BY ROLLUP (shop_id)) r WHERE shop_id = $1 => review!
        SELECT 1 FROM product WHERE id = ANY (SELECT product_id FROM stock WHERE shop_id = $1) => product.id>stock=1 stock.shop_id=1
        SELECT ARRAY(SELECT id FROM product WHERE shop_id = s.id) FROM shop s WHERE id = $1 => product.shop_id=1 shop.id=1
        SELECT 1 FROM shop s, unnest(ARRAY(SELECT 1 FROM stock WHERE shop_id = s.id)) n WHERE s.id = $1 => shop.id=1 stock.shop_id=1",
    );
    Schema::new(MySql).check(
        "SELECT 1 FROM (SELECT shop_id FROM review GROUP BY shop_id WITH ROLLUP) r WHERE shop_id = ? => review!",
    );
}

#[test]
fn a_name_means_what_the_server_takes_it_for() {
    on_both(
        "WITH shop AS (SELECT shop_id AS id FROM review) SELECT 1 FROM shop WHERE id = $1 => review.shop_id=1
        WITH shop AS (SELECT owner_id AS id FROM shop) SELECT 1 FROM shop WHERE id = $1 => shop.owner_id=1
        WITH shop AS (SELECT 1) SELECT 1 FROM app.shop WHERE id = $1 => shop.id=1
        WITH a AS (SELECT * FROM shop), shop AS (SELECT 1) SELECT 1 FROM a WHERE id = $1 => shop.id=1
        SELECT (WITH shop AS (SELECT 1) SELECT 1 FROM shop) FROM shop WHERE id = $1 => shop.id=1
        WITH p (n) AS (SELECT id FROM product) SELECT 1 FROM p, p q WHERE p.n = $1 => product! product.id=1
        WITH k AS (SELECT $1 AS wanted) SELECT 1 FROM k JOIN shop ON id = wanted => shop.id=1
        WITH RECURSIVE up AS (SELECT id, boss_id FROM person WHERE id = $1 UNION SELECT p.id, p.boss_id FROM person p, up WHERE p.id = up.boss_id) SELECT * FROM up => person! person.id=1
        WITH RECURSIVE t AS (SELECT id FROM shop UNION SELECT p.id FROM product p, t WHERE p.shop_id = t.id) SELECT 1 FROM t WHERE id = $1 => product! shop!
        SELECT 1 FROM shop WHERE id = $1 AND EXISTS (SELECT 1 FROM review WHERE shop_id = id) => review! shop.id=1
        SELECT 1 FROM shop WHERE id = $1 AND EXISTS (SELECT 1 FROM stock WHERE shop_id = id) => shop.id=1 stock.shop_id=1
        SELECT 1 FROM shop WHERE id = $1 AND EXISTS (SELECT 1 FROM stock, summarise() f WHERE shop_id = id) => shop.id=1 stock!
        SELECT owner_id AS id, (SELECT 1 FROM stock WHERE shop_id = id) FROM shop WHERE id = $1 => shop.id=1 stock!
        SELECT 1 FROM shop WHERE id = $1 AND id IN (TABLE label) => label! shop.id=1
        SELECT 1 FROM (TABLE shop) s WHERE id = $1 => shop.id=1
        SELECT * FROM shop WHERE id = $1 UNION TABLE product => product! shop.id=1",
    );
    Schema::new(MySql).check(
        "WITH Shop AS (SELECT 1 AS id FROM review) SELECT 1 FROM shop WHERE id = ? => review! shop!",
    );
}

#[test]
fn unknown_syntax_clears_on_every_table_that_it_may_name() {
    on_both(
        "SELECT 1 FROM shop WHERE id = $1 FROBNICATE app.review, 'person' -- label => review! shop!
        SELECT 1 FROM shop TABLESAMPLE SYSTEM (5) WHERE id = $1 => shop!
        SELECT 'open FROM shop WHERE id = $1 => shop!",
    );
    Schema::new(MySql).check(
        r#"SELECT 1 FROM shop /*!50000 JOIN review */ WHERE shop.id = ? => review! shop!
        SELECT 1 FROM shop /*M!100100 JOIN `review` */ WHERE shop.id = ? => review! shop!
        SELECT 'a\' FROM "shop" WHERE id = ? => shop!
        SELECT 1 FROM shop FOR SYSTEM_TIME ALL WHERE id = ? => shop!"#,
    );
}

#[test]
fn views_are_followed_as_the_servers_write_them() {
    let mut postgres = Schema::new(Postgres);
    postgres.add_view(
        "listing",
        "product shop code:text",
        " SELECT p.id AS product,\n s.id AS shop, (s.code)::text AS code\n FROM ((product p\n JOIN \
         shop s ON ((s.id = p.shop_id))) LEFT JOIN label l ON (((l.word)::text = (s.code)::text)));",
    );
    let mut mysql = Schema::new(MySql);
    mysql.add_view(
        "listing",
        "product shop code:text",
        "select `app`.`product`.`id` AS `product`,`s`.`id` AS `shop`,`s`.`code` AS `code` from \
         ((`app`.`product` join `app`.`shop` `s` on((`s`.`id` = `app`.`product`.`shop_id`))) left \
         join `app`.`label` `l` on((`l`.`word` = `s`.`code`)))",
    );
    for mut schema in [postgres, mysql] {
        schema.add_view("outer_view", "n", "SELECT shop FROM listing");
        schema.add_view("odd", "id", "SELECT id FROM outer_view FROBNICATE review");
        schema.check(
            "SELECT 1 FROM listing WHERE product = $1 => label.word>shop>product=1 product.id=1 shop.id>product=1
            SELECT 1 FROM outer_view WHERE n = $1 => label.word>shop=1 product.shop_id=1 shop.id=1
            SELECT 1 FROM odd, person p WHERE p.id = $1 => label! person.id=1 product! review! shop!",
        );
        let relations = schema.of("SELECT 1 FROM outer_view WHERE n = $1").relations;
        let relations = Vec::from_iter(relations.iter().map(|relation| &*relation.name));
        assert_eq!(relations, ["label", "listing", "outer_view", "product", "shop"]);
    }
}

#[test]
fn a_rule_is_exact_only_where_the_types_agree() {
    use KeyType::*;
    for (dialect, key_type, condition, expected) in [
        (MySql, Integer, "email = $1", "person!"),
        (MySql, Text, "id = $1", "person!"),
        (MySql, Integer, "id = CAST($1 AS UNSIGNED)", "person!"),
        (MySql, Uuid, "raw = UUID_TO_BIN($1)", "person.raw=1"),
        (MySql, Uuid, "raw = UUID_TO_BIN($1, 1)", "person!"),
        (MySql, Uuid, "email = $1", "person.email=1"),
        (MySql, Text, "email = $1 COLLATE utf8mb4_bin", "person.email=1"),
        (MySql, Binary, "raw = $1", "person.raw=1"),
        (Postgres, Integer, "id = $1::bigint", "person.id=1"),
        (Postgres, Integer, "id = $1::real", "person!"),
        (Postgres, Lowercase, "lower(email) = $1", "person.email=1"),
        (Postgres, Text, "lower((email)::text) = lower($1::text)", "person.email=1"),
        (Postgres, Text, "email = $1::varchar(3)", "person!"),
        (Postgres, Text, "email::char(3) = $1", "person!"),
        (Postgres, Text, "trim(email) = $1", "person!"),
        (Postgres, Text, "other.lower(email) = $1", "person!"),
        (Postgres, Uuid, "token = $1::uuid", "person.token=1"),
        (Postgres, Date, "born = $1", "person.born=1"),
        (Postgres, Date, "seen = $1", "person!"),
        (Postgres, Timestamp, "seen = $1", "person!"),
    ] {
        let schema = Schema::new(dialect);
        let subject = schema.keyed(&format!("SELECT 1 FROM person WHERE {condition}"), &[key_type]);
        assert_eq!(outline(&schema.rules(&subject).unwrap()), expected, "{condition}");
    }
    on_both(
        "SELECT 1 FROM shop s JOIN label l ON l.word = s.id WHERE s.id = $1 => label! shop.id=1
        SELECT 1 FROM shop s JOIN label l ON l.word = s.code WHERE s.id = $1 => label.word>shop=1 shop.id=1
        SELECT 1 FROM shop s JOIN label l ON l.code = s.code WHERE s.id = $1 => label! shop.id=1
        SELECT 1 FROM shop s JOIN label l ON lower(l.word) = s.code WHERE s.id = $1 => label! shop.id=1",
    );
    let schema = Schema::new(MySql);
    let query = "SELECT 1 FROM shop s JOIN label l ON l.code = s.code WHERE s.code = ?";
    let found = schema.rules(&schema.keyed(query, &[Text])).unwrap();
    assert_eq!(outline(&found), "label.code=1 shop.code=1");
}

#[test]
fn a_reverse_query_quotes_its_names() {
    for (dialect, odd, expected) in [
        (
            Postgres,
            r#""odd""`name""#,
            r#"t2."id"|"app"."shop" AS t1 JOIN "app"."odd""`name" AS t2 ON t2."shop_id" = t1."id"|t1."owner_id""#,
        ),
        (
            MySql,
            r#"`odd"``name`"#,
            r#"t2.`id`|`app`.`shop` AS t1 JOIN `app`.`odd"``name` AS t2 ON t2.`shop_id` = t1.`id`|t1.`owner_id`"#,
        ),
    ] {
        let found = Schema::new(dialect).of(&format!(
            "SELECT 1 FROM {odd} o, shop s, person p WHERE o.id = $1 AND s.id = shop_id AND p.id = owner_id"
        ));
        let rule = found.rules.iter().find(|rule| rule.table.name == "person").unwrap();
        let Action::Reverse(query) = &rule.action else { panic!("{rule:?}") };
        assert_eq!(
            format!("{}|{}|{}", query.select[0].1, query.from, query.matches[0].0),
            expected
        );
    }
}

#[test]
fn a_rule_lists_the_columns_that_can_change_the_answer() {
    for (dialect, query, expected) in [
        (Postgres, "SELECT name, count(*) FROM shop WHERE id = $1 GROUP BY code", "code id name"),
        (Postgres, "SELECT name AS n FROM shop WHERE id = $1 ORDER BY n, code", "code id name"),
        (
            Postgres,
            "SELECT name AS code FROM shop WHERE id = $1 ORDER BY code || ''",
            "code id name",
        ),
        (
            Postgres,
            "SELECT sum(id) FILTER (WHERE name > '') OVER (ORDER BY code) FROM shop",
            "code id name",
        ),
        (Postgres, "SELECT (SELECT 1 FROM unnest(a) u WHERE code = u) FROM shop", "*"),
        (Postgres, "SELECT (SELECT 1 FROM stock WHERE amount = owner_id) FROM shop", "owner_id"),
        (Postgres, "SELECT 1 FROM shop JOIN label USING (code) WHERE id = $1", "code id"),
        (Postgres, "SELECT * FROM shop WHERE id = $1", "*"),
        (Postgres, "SELECT to_json(s) AS s FROM shop s WHERE id = $1", "*"),
        (Postgres, "SELECT to_json(s.*) FROM shop s WHERE id = $1", "*"),
        (Postgres, "SELECT (s).name FROM shop s WHERE id = $1", "*"),
        (Postgres, "SELECT (SELECT to_json(t) FROM (SELECT s.*) t) FROM shop s WHERE id = $1", "*"),
        (Postgres, "SELECT 1 FROM shop s, each_of(s.*) e WHERE s.id = $1", "*"),
        (Postgres, "SELECT xmin::text AS xmin FROM shop WHERE id = $1", "*"),
        (Postgres, "(SELECT name FROM shop WHERE id = $1) ORDER BY code", "*"),
        (Postgres, "SELECT total FROM stock WHERE shop_id = $1", "*"),
        (
            MySql,
            "SELECT MATCH (name) AGAINST ('a'), \"code\" FROM shop WHERE id = ?",
            "code id name",
        ),
        (MySql, "SELECT GROUP_CONCAT(name ORDER BY code) FROM shop WHERE id = ?", "code id name"),
    ] {
        let found = Schema::new(dialect).of(query);
        let rule = found.rules.iter().find(|rule| rule.table.name.starts_with('s')).unwrap();
        let read = rule.columns_read.clone().map(|read| Vec::from_iter(read).join(" "));
        assert_eq!(read.as_deref().unwrap_or("*"), expected, "{query}");
    }
}

#[test]
fn entries_carry_only_the_groups_that_rules_can_use() {
    let cases: [(&str, &[&[usize]]); 9] = [
        ("SELECT * FROM shop WHERE id = $1", &[]),
        ("SELECT * FROM stock WHERE shop_id = $1 AND product_id = $2", &[]),
        (
            "SELECT * FROM stock k JOIN shop s ON s.id = k.shop_id WHERE k.shop_id = $1 AND k.product_id = $2",
            &[],
        ),
        ("SELECT * FROM product WHERE title LIKE $1 LIMIT $2", &[]),
        ("SELECT * FROM product WHERE shop_id = $1 LIMIT 9 OFFSET $2", &[&[0]]),
        ("SELECT * FROM any_view WHERE a = $1 AND b = $3 LIMIT $2", &[&[0, 2]]),
        ("WITH p AS (SELECT * FROM product) SELECT * FROM p WHERE shop_id = $2 LIMIT $1", &[&[1]]),
        ("SELECT * FROM shop s, person p WHERE s.id = $1 AND p.id = $2", &[&[0], &[1]]),
        ("SELECT * FROM shop WHERE id = $1 FROBNICATE $2", &[]),
    ];
    for (dialect, (query, expected)) in
        SERVERS.into_iter().flat_map(|it| cases.map(|case| (it, case)))
    {
        assert_eq!(groups(&Schema::new(dialect).subject(query)), expected, "{query}");
    }
    // The second part is compared loosely, and no entry has a tag for the first alone.
    on_both("SELECT 1 FROM shop WHERE id = $1 AND name = $2 => shop!");
}
