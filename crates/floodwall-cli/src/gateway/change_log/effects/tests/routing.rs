use super::*;
use crate::gateway::{
    change_log::{
        catalog::{Cascade, Column, Relation, RelationKind, Table},
        event::Cause,
    },
    key::KeyType::{Integer, Text},
};

#[track_caller]
fn check(mut router: Router, cases: &[(&str, &str, &str)]) {
    for (old, new, expected) in cases {
        assert_eq!(shown(&routed(&mut router, [change(old, new)])), *expected, "{old} to {new}");
    }
}

fn catalog(table: Table, columns: Vec<Column>) -> Catalog {
    let shop = Relation { kind: RelationKind::Table(table), columns, revision: String::new() };
    Catalog { relations: [(name("shop"), shop)].into(), ..Catalog::default() }
}

#[test]
fn the_old_and_the_new_row_each_name_a_key() {
    let cases = [
        ("", "1,ann,x", "ann"),
        ("1,ann,x", "", "ann"),
        ("1,ann,x", "1,bob,x", "ann bob"),
        ("1,NULL,x", "1,bob,x", "bob"),
        ("1,ann,x", "2,=,x", "ann"),
        ("1,=,x", "2,=,x", "MissingValue"),
        ("1,?,?", "1,bob,x", "MissingValue"),
        ("1", "", "MissingValue"),
    ];
    check(router(&[Text], direct(&["name"])), &cases);
}

#[test]
fn an_update_is_skipped_only_if_it_is_known_to_change_nothing_that_is_read() {
    let cases = [
        ("1,ann,x", "1,ann,y", ""),
        ("1,=,?", "1,=,y", ""),
        ("1,NULL,x", "1,NULL,y", ""),
        ("1,NULL,x", "1,ann,x", "1"),
        ("1,?,?", "1,ann,y", "1"),
        ("1,?,x", "1,?,y", "1"),
    ];
    check(router(&[Integer], direct(&["id"])), &cases);

    let generated = Column {
        name: "name".into(),
        kind: ValueKind::Text,
        declared: "text".into(),
        is_generated: true,
        has_old_value: true,
    };
    let followed = followed(&Floodwall::in_memory(), "shop", &[Integer]);
    let catalog = catalog(Table::default(), vec![generated]);
    let router = Router::new(&[followed], &[rules(direct(&["id"]))], &catalog);
    check(router, &[("1,ann,x", "1,ann,y", "1")]);
}

#[test]
fn some_parts_name_a_group_and_a_null_in_any_part_names_nothing() {
    check(router(&[Integer, Text], direct(&["id"])), &[("1,a,x", "2,a,x", "#0:1 #0:2")]);
    let backwards = Action::Direct(vec![(1, column("name")), (0, column("id"))]);
    check(router(&[Integer, Text], backwards), &[("", "1,a,x", "1/a"), ("?,NULL,x", "", "")]);
    let no_group = Action::Direct(vec![(1, column("name"))]);
    check(router(&[Integer, Text], no_group), &[("", "1,a,x", "Query")]);
}

#[test]
fn a_clear_or_a_cascade_spares_what_cannot_matter() {
    let cases = [("", "1,a,x", "Query"), ("1,a,x", "1,a,y", "")];
    check(router(&[Integer], Action::Clear(String::new())), &cases);
    let cases = [
        ("", "1,a,x", ""),
        ("1,a,x", "1,a,y", ""),
        ("1,a,x", "2,a,x", "Cascade"),
        ("1,a,x", "", "Cascade"),
    ];
    check(router(&[Integer], Action::Cascade), &cases);
}

#[test]
fn a_join_looks_up_both_rows_with_and_without_padding() {
    check(router(&[Integer], reverse(&["id"])), &[("1,a,x", "2,a,x", "[Signed(1)] [Signed(2)]")]);
    let cases = [("", "1,a ,x", r#"[Text("a ")] [Text("a")]"#), ("1,?,?", "", "MissingValue")];
    check(router(&[Integer], reverse(&["name"])), &cases);
}

#[test]
fn a_value_that_is_too_long_names_only_the_keys_that_it_may_equal() {
    let row = |name: String| format!("1,{name},x");
    let cases = [
        ("", &*row("x".repeat(2 << 20)), ""),
        ("", &row(format!("{:2000}", "Ann")), "ann"),
        ("", &row("é".repeat(600)), &*"e".repeat(600)),
    ];
    check(router(&[Text], direct(&["name"])), &cases);
}

#[test]
fn columns_are_found_again_when_the_layout_changes() {
    let moved = |columns| RowChange { table: layout("shop", columns), ..change("", "a,2") };
    let mut router = router(&[Integer], direct(&["id"]));
    let changes = [change("", "1,a,x"), moved(&["name", "id"]), change("", "3,a,x")];
    assert_eq!(shown(&routed(&mut router, changes)), "1 2 3");
    assert_eq!(shown(&routed(&mut router, [moved(&["name", "code"])])), "MissingValue");
}

#[test]
fn partitions_views_and_cascades_lead_to_their_caches_alone() {
    let wall = Floodwall::in_memory();
    let followed = ["refused", "shop"].map(|name| followed(&wall, name, &[Integer]));
    let table = Table {
        logged_as: vec![name("shop_2024")],
        silent_cascades: vec![Cascade { parent: name("owner"), columns: Vec::new() }],
        ..Table::default()
    };
    let rules =
        rules(direct(&["id"])).map(|it| CacheRules { relations: [name("view")].into(), ..it });
    let mut router = Router::new(&followed, &[None, rules], &catalog(table, Vec::new()));
    let row_of = |table| RowChange { table: layout(table, &["id"]), ..change("", "7") };
    assert_eq!(shown(&routed(&mut router, [row_of("shop_2024")])), "7");
    assert!(routed(&mut router, [row_of("other")]).is_empty());

    let cleared = |tables: Option<&[TableName]>| {
        let mut effects = Effects::default();
        router.doubt(tables, Cause::Truncate, &mut effects);
        Vec::from_iter(effects.0.into_keys())
    };
    for table in ["shop", "shop_2024", "view", "owner"] {
        assert_eq!(cleared(Some(&[name("other"), name(table)])), [1], "{table}");
    }
    assert_eq!((cleared(Some(&[name("other")])), cleared(None)), (vec![], vec![0, 1]));
}

#[test]
fn too_many_keys_or_bytes_become_a_clear_that_holds_nothing() {
    for action in [direct, reverse] {
        let mut by_id = router(&[Integer], action(&["id"]));
        let repeats = inserts(0..5000).chain(inserts(0..5000));
        assert_eq!(shown(&routed(&mut by_id, repeats)).split(' ').count(), 5000);
        let long = (0..2000).map(|id| change("", &format!("1,{id:x>1000},x")));
        let mut by_name = router(&[Text], action(&["name"]));
        for effects in [routed(&mut by_id, inserts(0..6000)), routed(&mut by_name, long)] {
            assert_eq!(shown(&effects), "TooManyKeys");
            assert!(effects.bytes() < 1000);
        }
    }
}

#[test]
fn merging_keeps_every_key_up_to_a_bound_and_every_cause() {
    let mut router = router(&[Integer], direct(&["id"]));
    let mut merged = Effects::default();
    let mut merge = |ids| {
        merged.merge(routed(&mut router, inserts(ids)));
        shown(&merged)
    };
    assert_eq!([merge(0..1), merge(0..3), merge(5..6)], ["0", "0 1 2", "0 1 2 5"]);
    let counts = [0, 1, 2, 3, 4].map(|at| merge(at * 5000..(at + 1) * 5000).split(' ').count());
    assert_eq!(counts, [5000, 10_000, 15_000, 20_000, 1]);

    let mut other = routed(&mut router, inserts(0..1));
    other.merge(merged.clone());
    merged = Effects::default();
    merged.clear(0, Cause::Ddl);
    other.merge(merged);
    assert_eq!(shown(&other), "Ddl TooManyKeys");
}

#[test]
fn a_rule_for_the_filter_alone_needs_no_old_value() {
    let mut rules = rules(direct(&["name"]));
    rules.as_mut().unwrap().rules[0].ignores_old_row = true;
    let followed = followed(&Floodwall::in_memory(), "shop", &[Text]);
    let cases = [("1,?,?", "1,bob,x", "bob"), ("1,?,?", "", ""), ("", "1,ann,x", "ann")];
    check(Router::new(&[followed], &[rules], &Catalog::default()), &cases);
}
