//! Rows of one table, `shop (id, name, note)`, routed to caches that echo their keys.

mod applying;
mod folding;
mod routing;

use std::{convert::Infallible, sync::Arc};

use floodwall::Floodwall;

use super::{Effects, Router, groups_of, target::Target};
use crate::gateway::{
    change_log::{
        catalog::{Catalog, TableName, ValueKind},
        event::{Field, LoggedTable, RowChange},
        followed::Followed,
        rule::{Action, CacheRules, ReverseQuery, Rule, TableColumn},
        subject::Subject,
    },
    key::{KeyShape, KeyType, RowKey},
    sql::Dialect,
    value::{Value, ValueCodec},
};

/// A key of several parts is in the group of its first.
fn followed(wall: &Floodwall, name: &str, key: &[KeyType]) -> Arc<Followed> {
    let groups = if key.len() > 1 { vec![vec![0]] } else { Vec::new() };
    let load = async |key: RowKey| Ok::<_, Infallible>(Some(Value::json(key.to_string().into())));
    let cache = wall.cache(name).codec(ValueCodec).groups(groups_of(groups.clone()));
    let subject = Subject {
        cache: name.into(),
        dialect: Dialect::Postgres,
        key: KeyShape::composite(key.iter().map(|&part| (String::new(), part)).collect()),
        query: None,
        keys_query: None,
        depends_on: Vec::new(),
    };
    let cache = cache.loader(load).unwrap();
    Arc::new(Followed { subject, cache, groups, counts: Default::default() })
}

fn name(table: &str) -> TableName {
    TableName { schema: "public".into(), name: table.into() }
}

fn column(name: &str) -> TableColumn {
    let kind = if name == "id" { ValueKind::Integer } else { ValueKind::Text };
    TableColumn { name: name.into(), kind }
}

fn direct(columns: &[&str]) -> Action {
    Action::Direct(columns.iter().map(|name| column(name)).enumerate().collect())
}

/// From a shop to the ids of its reviews.
fn reverse(columns: &[&str]) -> Action {
    Action::Reverse(ReverseQuery {
        select: vec![(0, "r.id".into())],
        from: "review r".into(),
        tables: vec![name("review")],
        matches: columns.iter().map(|name| (format!("r.shop_{name}"), column(name))).collect(),
    })
}

/// It reads `id` and `name`.
fn rules(action: Action) -> Option<CacheRules> {
    let columns_read = Some(["id".into(), "name".into()].into());
    let rules = vec![Rule { table: name("shop"), columns_read, action, ignores_old_row: false }];
    Some(CacheRules { rules, ..CacheRules::default() })
}

fn router(key: &[KeyType], action: Action) -> Router {
    let followed = followed(&Floodwall::in_memory(), "shop", key);
    Router::new(&[followed], &[rules(action)], &Catalog::default())
}

fn layout(table: &str, columns: &[&str]) -> Arc<LoggedTable> {
    let columns = columns.iter().map(|&column| column.into()).collect();
    Arc::new(LoggedTable { name: name(table), columns })
}

/// Each row is its fields with commas between, or empty for none. `?` is unknown, and `=` unchanged.
fn change(old: &str, new: &str) -> RowChange {
    let field = |text: &str| match text {
        "NULL" => Field::Null,
        "?" => Field::Unknown,
        "=" => Field::Unchanged,
        text => Field::Value(text.to_owned().into()),
    };
    let row = |text: &str| (!text.is_empty()).then(|| text.split(',').map(field).collect());
    RowChange { table: layout("shop", &["id", "name", "note"]), old: row(old), new: row(new) }
}

fn routed(router: &mut Router, changes: impl IntoIterator<Item = RowChange>) -> Effects {
    let mut effects = Effects::default();
    changes.into_iter().for_each(|change| router.row(&change, &mut effects));
    effects
}

fn inserts(ids: std::ops::Range<usize>) -> impl Iterator<Item = RowChange> {
    ids.map(|id| change("", &format!("{id},a,a")))
}

/// Causes, keys, groups after `#` and the values of lookups, in order.
fn shown(effects: &Effects) -> String {
    let mut items = Vec::new();
    for effects in effects.0.values() {
        items.extend(effects.causes.iter().map(|cause| format!("{cause:?}")));
        items.extend(effects.targets.iter().map(|target| match target {
            Target::Key(key) => key.to_string(),
            Target::Group(name) => format!("#{name}"),
        }));
        items.extend(effects.lookups.iter().flat_map(|(_, rows)| rows).map(|it| format!("{it:?}")));
    }
    items.sort();
    items.join(" ")
}
