//! What names resolve to, and what moves a revision.

use testbed::{PgBouncer, PoolMode};

use super::*;
use crate::gateway::change_log::catalog::{Function, RelationKind, Table, ValueKind};

async fn table(log: &PostgresLog, name: &str) -> Table {
    match relation(log, name).await.kind {
        RelationKind::Table(table) => table,
        kind => panic!("{name} is {kind:?}"),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn names_resolve_as_a_load_through_a_pooler_would_resolve_them() {
    let postgres = server(
        "CREATE SCHEMA app; CREATE TABLE shop (); CREATE TABLE \"Odd'\\\" (); CREATE EXTENSION citext;
        CREATE DOMAIN id AS bigint; CREATE DOMAIN shop_id AS id; CREATE TYPE mood AS ENUM ('a');
        CREATE TABLE app.shop (id shop_id PRIMARY KEY, a citext, b char(3), c mood, d date, e uuid,
            f bytea, g numeric, h int[], i int GENERATED ALWAYS AS (1) STORED);
        CREATE INDEX ON app.shop (d, lower(b), e);
        CREATE TABLE parted (id int, a int) PARTITION BY LIST (id);
        CREATE TABLE one PARTITION OF parted FOR VALUES IN (1) PARTITION BY LIST (a);
        CREATE TABLE deep PARTITION OF one DEFAULT; ALTER TABLE parted REPLICA IDENTITY FULL;
        CREATE TABLE parent (); CREATE UNLOGGED TABLE heir () INHERITS (parent);
        CREATE MATERIALIZED VIEW kept AS SELECT 1; CREATE SEQUENCE counter;
        CREATE VIEW shown AS SELECT a FROM parted;
        ALTER TABLE parted ENABLE ROW LEVEL SECURITY;
        CREATE POLICY seen ON parted USING (a > 0); CREATE POLICY gone ON parted FOR DELETE USING (a > 1);
        CREATE FUNCTION pure(int) RETURNS int IMMUTABLE RETURN 1;
        CREATE FUNCTION upper(int) RETURNS int STABLE RETURN 1;
        CREATE FUNCTION step(int, int) RETURNS int STABLE RETURN 1;
        CREATE AGGREGATE total(int) (sfunc = step, stype = int);",
    );
    let pooler = PgBouncer::start(&postgres, PoolMode::Transaction, 1, 10);
    let loads = format!("{}?search_path=app,public", pooler.url());
    let log = log_between(&loads, &postgres.url(), "floodwall");
    let cases = [
        ("SHOP", Some("app.shop")),
        ("public.shop", Some("public.shop")),
        ("\"Odd'\\\"", Some("public.Odd'\\")),
        ("\"SHOP\"", None),
        ("nowhere.shop", None),
    ];
    for (name, expected) in cases {
        let found = look_up(&log, name).await.resolved[&written(name)].clone();
        assert_eq!(found.map(|it| it.to_string()).as_deref(), expected);
    }

    use ValueKind::*;
    let columns = relation(&log, "shop").await.columns;
    let kinds = Vec::from_iter(columns.iter().map(|column| column.kind));
    assert_eq!(kinds, [Integer, Text, Text, Text, Date, Uuid, Binary, Other, Other, Integer]);
    assert!(columns[0].has_old_value && !columns[1].has_old_value && columns[9].is_generated);
    assert_eq!(table(&log, "shop").await.indexes, [["id"], ["d"]]);

    let parted = table(&log, "parted").await;
    assert_eq!(
        Vec::from_iter(parted.logged_as.iter().map(|it| &it.name)),
        ["parted", "one", "deep"]
    );
    assert_eq!(parted.conditions, ["(a > 0)"]);
    assert!(!relation(&log, "parted").await.columns[0].has_old_value, "only the leaves count");
    postgres.execute("ALTER TABLE deep REPLICA IDENTITY FULL");
    assert!(relation(&log, "parted").await.columns[0].has_old_value);

    for name in ["parent", "heir", "kept", "counter", "pg_class", "information_schema.tables"] {
        assert!(matches!(relation(&log, name).await.kind, RelationKind::Unlogged(_)), "{name}");
    }
    let RelationKind::View(text) = relation(&log, "shown").await.kind else { panic!("no view") };
    assert!(text.ends_with("FROM parted"), "{text}");
    postgres.execute("CREATE TABLE app.parted ()");
    let RelationKind::View(text) = relation(&log, "shown").await.kind else { panic!("no view") };
    assert!(text.ends_with("FROM public.parted"), "{text}");

    let (pure, opaque) = ("lower now count max pure coalesce", "upper total query_to_xml nextval");
    for (names, is_opaque) in [(pure, false), (opaque, true)] {
        let functions = names.split(' ').map(written).collect();
        let catalog = log.look_up(&Names { functions, ..Names::default() }).await.unwrap();
        assert_eq!(catalog.functions.len(), names.split(' ').count());
        for (name, function) in catalog.functions {
            assert_eq!(matches!(function, Function::Opaque(_)), is_opaque, "{name:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revision_moves_with_ddl_and_not_with_upkeep() {
    let postgres = server(
        "CREATE TYPE mood AS ENUM ('a'); CREATE TYPE pair AS (moods mood[]);
        CREATE TABLE t (id int PRIMARY KEY, n int, p pair) PARTITION BY LIST (id);
        CREATE TABLE one PARTITION OF t FOR VALUES IN (1); INSERT INTO t VALUES (1, 1);
        CREATE TABLE two (LIKE t INCLUDING ALL); CREATE TABLE other (id int PRIMARY KEY);
        CREATE PUBLICATION floodwall FOR TABLE t;",
    );
    let log = log_of(&postgres);
    let mut before = relation(&log, "t").await;
    postgres.execute(
        "UPDATE t SET n = 2; VACUUM (FREEZE, ANALYZE); ANALYZE t; VACUUM FULL pg_class;
        ALTER PUBLICATION floodwall ADD TABLE other; CREATE TEMP TABLE scratch ()",
    );
    assert_eq!(relation(&log, "t").await, before);
    let detach = "ALTER TABLE t DETACH PARTITION two";
    let attach = "ALTER TABLE t ATTACH PARTITION two FOR VALUES IN (2)";
    for ddl in [
        "ALTER TABLE t ALTER n TYPE int USING n * 100",
        "ALTER TABLE t ADD m int DEFAULT 5",
        "ALTER TABLE t DROP m",
        attach,
        &format!("{detach}; {attach}"),
        detach,
        "ALTER TYPE mood RENAME VALUE 'a' TO 'b'",
        "ALTER TYPE pair ADD ATTRIBUTE more int",
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY p ON t USING (n > 0)",
        "ALTER POLICY p ON t USING (n > 1)",
        "ALTER TABLE one REPLICA IDENTITY FULL",
        "ALTER PUBLICATION floodwall DROP TABLE t; ALTER PUBLICATION floodwall ADD TABLE t",
        "ALTER PUBLICATION floodwall SET TABLE one WHERE (id > 0)",
        "ALTER PUBLICATION floodwall SET TABLE one (id)",
        "ALTER PUBLICATION floodwall SET TABLES IN SCHEMA public",
        "ALTER PUBLICATION floodwall SET (publish = 'insert')",
        "ALTER PUBLICATION floodwall SET (publish_via_partition_root)",
        "ALTER TABLE t RENAME TO away; ALTER TABLE away RENAME TO t",
        "ALTER TABLE t RENAME TO away; ALTER TABLE two RENAME TO t",
    ] {
        postgres.execute(ddl);
        let after = relation(&log, "t").await;
        assert_ne!(after.revision, before.revision, "{ddl}");
        before = after;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_or_policy_that_comes_and_goes_moves_the_revision() {
    let postgres = Postgres::start();
    postgres.execute(
        "CREATE TABLE t (id int) PARTITION BY LIST (id); CREATE TABLE two (id int);
        CREATE TABLE one PARTITION OF t FOR VALUES IN (1); ALTER TABLE t ENABLE ROW LEVEL SECURITY;
        CREATE ROLE staff; CREATE ROLE visitor",
    );
    let log = log_of(&postgres);
    for ddl in [
        "ALTER TABLE t ATTACH PARTITION two FOR VALUES IN (2); ALTER TABLE t DETACH PARTITION two",
        "CREATE POLICY p ON t USING (true); DROP POLICY p ON t",
        "GRANT staff TO visitor; REVOKE staff FROM visitor",
    ] {
        let before = relation(&log, "t").await;
        postgres.execute(ddl);
        testbed::eventually(ddl, async || relation(&log, "t").await != before).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_look_up_does_not_wait_for_a_migration() {
    let postgres = server(&format!(
        "{SHOP} CREATE VIEW shown AS SELECT name FROM shop;
        ALTER TABLE shop ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON shop USING (id > 0);
        CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE one PARTITION OF parted DEFAULT; ALTER PUBLICATION floodwall ADD TABLE parted"
    ));
    let log = log_of(&postgres);
    let before = look_up(&log, "shop shown parted").await;
    let migration = client(&log, "BEGIN; LOCK shown, parted; ALTER TABLE shop ADD a int").await;
    assert_eq!(look_up(&log, "shop shown parted").await, before);
    assert_eq!(log.unmet(&before).await.unwrap(), []);

    let names = Names { relations: [written("shown")].into(), ..Names::default() };
    let error = log_of(&postgres).look_up(&names).await.unwrap_err();
    assert!(format!("{error:#}").contains("lock timeout"), "{error:#}");
    migration.run("COMMIT").await.unwrap();
    assert_ne!(look_up(&log, "shop shown parted").await, before);
}
