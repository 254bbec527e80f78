use mysql_async::prelude::Queryable;
use testbed::{MariaDb, eventually};

use super::{Catalog, Log, Names, log_of, look_up, url_as, written};
use crate::gateway::change_log::catalog::{Function, Relation, RelationKind};

fn relation<'a>(catalog: &'a Catalog, name: &str) -> &'a Relation {
    &catalog.relations[catalog.resolved[&written(name)].as_ref().unwrap()]
}

fn cascades(catalog: &Catalog, name: &str) -> Vec<String> {
    let RelationKind::Table(table) = &relation(catalog, name).kind else { panic!("{name}") };
    let cascades = table.silent_cascades.iter();
    cascades.map(|it| format!("{}({})", it.parent.name, it.columns.join(" "))).collect()
}

#[tokio::test]
async fn the_catalog_is_read_as_a_user_who_may_only_select() {
    let server = MariaDb::start_with_binlog(&["--log-bin-trust-function-creators"]);
    server.execute(
        "CREATE TABLE country (Code int PRIMARY KEY);
         CREATE TABLE owner (id int PRIMARY KEY);
         CREATE TABLE town (id int PRIMARY KEY, country int,
           FOREIGN KEY (country) REFERENCES country (code) ON DELETE CASCADE ON UPDATE CASCADE);
         CREATE TABLE shop (id int AUTO_INCREMENT PRIMARY KEY, town int, owner int, up int,
           twice int AS (owner * 2), KEY (owner, town),
           FOREIGN KEY (town) REFERENCES town (id) ON DELETE CASCADE,
           FOREIGN KEY (owner) REFERENCES owner (id),
           FOREIGN KEY (up) REFERENCES shop (id) ON DELETE SET NULL);
         CREATE TABLE Shop (other int); CREATE TABLE `it's` (id int);
         CREATE TABLE merged (id int) ENGINE = MRG_MyISAM;
         CREATE FUNCTION rate() RETURNS int RETURN 1;
         CREATE VIEW rated AS SELECT id, rate() AS rate FROM shop;
         CREATE DATABASE far; CREATE TABLE far.stock (id int);
         CREATE USER reader; GRANT SELECT, EXECUTE ON test.* TO reader",
    );
    let reader = log_of(&url_as("reader", &server), &server.url());
    let names = "shop Shop SHOP town it's merged rated far.stock s.id 🌊 information_schema.TABLES";
    let catalog = look_up(&reader, names).await;
    for missing in ["SHOP", "far.stock", "s.id", "🌊"] {
        assert_eq!(catalog.resolved[&written(missing)], None);
    }
    assert_eq!(relation(&catalog, "Shop").columns[0].name, "other");
    assert_eq!(relation(&catalog, "it's").columns[0].name, "id");
    for unlogged in ["merged", "rated", "information_schema.TABLES"] {
        assert!(
            matches!(relation(&catalog, unlogged).kind, RelationKind::Unlogged(_)),
            "{unlogged}"
        );
    }
    let shop = relation(&catalog, "shop");
    let generated = shop.columns.iter().filter(|column| column.is_generated);
    assert_eq!(Vec::from_iter(generated.map(|column| &column.name)), ["twice"]);
    let index = vec!["owner".to_owned(), "town".into()];
    assert!(matches!(&shop.kind, RelationKind::Table(table) if table.indexes.contains(&index)));

    let owner = log_of(&server.url(), &server.url());
    let whole = look_up(&owner, names).await;
    for catalog in [&catalog, &whole] {
        assert_eq!(cascades(catalog, "town"), ["country(Code)"]);
        // A country's new code changes its towns, but in no column that a shop refers to.
        assert_eq!(cascades(catalog, "shop"), ["country()", "shop()", "town()"]);
        assert!(catalog.relations.keys().any(|table| table.name == "country"));
    }
    assert_eq!(relation(&whole, "far.stock").columns.len(), 1);
    assert!(
        matches!(&relation(&whole, "rated").kind, RelationKind::View(sql) if sql.contains("`rate`()"))
    );

    let functions = ["lower", "RATE", "far.f", "`unseen`"].map(written);
    let wanted = Names { functions: functions.clone().into(), ..Names::default() };
    let found = reader.look_up(&wanted).await.unwrap().functions;
    assert_eq!(
        functions.map(|name| matches!(found[&name], Function::Opaque(_))),
        [false, true, true, true]
    );

    // Neither writes nor a migration that waits for its lock move it, or hold it up.
    let mut open =
        mysql_async::Conn::from_url(server.url() + "?prefer_socket=false").await.unwrap();
    open.query_drop("INSERT INTO shop (id) VALUES (7); BEGIN; SELECT * FROM shop").await.unwrap();
    let mut migrator = mysql_async::Conn::new(open.opts().clone()).await.unwrap();
    let migration =
        tokio::spawn(async move { migrator.query_drop("ALTER TABLE shop ADD n int").await });
    let waiting =
        "SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE STATE LIKE '%metadata lock'";
    eventually("the migration waits", async || server.execute(waiting) == "1").await;
    assert_eq!(look_up(&reader, names).await, catalog);
    reader.unmet(&catalog).await.unwrap();
    open.query_drop("COMMIT").await.unwrap();
    migration.await.unwrap().unwrap();
    assert_ne!(look_up(&reader, names).await, catalog);
}

#[tokio::test]
async fn a_server_that_ignores_case_has_one_spelling_for_catalog_and_log() {
    let server = MariaDb::start_with_binlog(&["--lower-case-table-names=1"]);
    server.execute("CREATE TABLE Shop (id int)");
    let mut reading = super::Reading::start(&server, "TEST.SHOP").await;
    let changes = reading.after("INSERT INTO sHop VALUES (1); TRUNCATE Test.shoP").await;
    assert_eq!(changes, ["shop - > 1", "Truncate(shop)"]);
}
