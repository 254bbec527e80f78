//! Looks up what queries name, as the user of loads sees it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{
    cascades::ForeignKeys,
    session::{Questions, Server, literal},
    tables::{Described, Storage, describe, select, table_name},
};
use crate::gateway::{
    change_log::{
        catalog::{
            Cascade, Catalog, Column, Function, Names, Relation, RelationKind, Table, TableName,
            ValueKind, WrittenName,
        },
        collation::keeps_to_families,
    },
    sql::Dialect,
};

/// The others keep their rows elsewhere, or make them up.
const LOGGED_ENGINES: [&str; 8] =
    ["InnoDB", "MyISAM", "Aria", "MEMORY", "ROCKSDB", "TokuDB", "ARCHIVE", "CSV"];

pub const HIDDEN_VIEW: &str = "a view on which this user lacks SHOW VIEW";

pub async fn look_up(loads: &Questions, names: &Names) -> Result<Catalog> {
    let resolve = |written| resolve(&loads.server, written);
    let mut described =
        describe(loads, &names.relations.iter().flat_map(resolve).collect()).await?;
    let existing = |written| resolve(written).filter(|name| described.contains_key(name));
    let resolved = names.relations.iter().map(|name| (name.clone(), existing(name))).collect();

    let of_kind = |is_view: bool| -> BTreeSet<_> {
        let matching = described.iter().filter(|(_, table)| (table.kind == "VIEW") == is_view);
        matching.map(|(name, _)| name.clone()).collect()
    };
    let (views, tables) = (of_kind(true), of_kind(false));
    let views = select(loads, "VIEW_DEFINITION", "VIEWS", &views).await?;
    let views: BTreeMap<_, _> = views.into_iter().map(|(name, row)| (name, row.text(0))).collect();
    let mut indexes = indexes(loads, &tables).await?;
    let keys = ForeignKeys::read(loads, tables.clone()).await?;
    let parents = tables.iter().flat_map(|table| keys.cascades_into(table));
    let parents: BTreeSet<_> = parents.map(|cascade| cascade.parent).collect();
    described.extend(describe(loads, &(&parents - &tables)).await?);
    for parent in parents {
        // The log has its rows even if this user may not see it.
        let (kind, engine) = (String::new(), "InnoDB".into());
        described.entry(parent).or_insert(Described { kind, engine, columns: Vec::new() });
    }

    let image = loads.row("SELECT @@global.binlog_row_image").await?.text(0);
    let mut relations = BTreeMap::new();
    for (name, table) in &described {
        let kind = match views.get(name).map(String::as_str) {
            Some("") => RelationKind::Unlogged(HIDDEN_VIEW.into()),
            Some(select) => RelationKind::View(select.into()),
            None if table.kind == "SEQUENCE" || table.kind == "SYSTEM VIEW" => {
                RelationKind::Unlogged(format!("a {}", table.kind.to_lowercase()))
            }
            None if !LOGGED_ENGINES.contains(&table.engine.as_str()) => {
                RelationKind::Unlogged(format!("a table of the {} engine", table.engine))
            }
            None => RelationKind::Table(Table {
                logged_as: vec![name.clone()],
                conditions: Vec::new(),
                silent_cascades: spelled(keys.cascades_into(name), &described),
                indexes: indexes.remove(name).unwrap_or_default(),
            }),
        };
        // DDL is in the log, so little else needs watching.
        let revision = format!("{} {}", table.kind, table.engine);
        relations
            .insert(name.clone(), Relation { kind, columns: columns(table, &image), revision });
    }
    Ok(Catalog { resolved, relations, functions: functions(loads, &names.functions).await? })
}

fn resolve(server: &Server, written: &WrittenName) -> Option<TableName> {
    match written.0.as_slice() {
        [name] => Some(table_name(server, &server.database, &name.text)),
        [schema, name] => Some(table_name(server, &schema.text, &name.text)),
        _ => None,
    }
}

/// With each column's name in the letter case that its table has.
fn spelled(mut cascades: Vec<Cascade>, tables: &BTreeMap<TableName, Described>) -> Vec<Cascade> {
    for Cascade { parent, columns } in &mut cascades {
        for column in tables.get(parent).into_iter().flat_map(|table| &table.columns) {
            let same = columns.iter_mut().filter(|name| **name == column.name.to_lowercase());
            same.for_each(|name| name.clone_from(&column.name));
        }
    }
    cascades
}

fn columns(table: &Described, row_image: &str) -> Vec<Column> {
    let columns = table.columns.iter().map(|column| {
        let data_type = column.declared.split(' ').next().unwrap_or_default();
        let is_in_image = match row_image {
            "MINIMAL" => false,
            "NOBLOB" => !["blob", "text", "json"].iter().any(|kind| data_type.ends_with(kind)),
            _ => true,
        };
        Column {
            name: column.name.clone(),
            kind: match column.declared.rsplit_once(" COLLATE ") {
                Some((_, name)) if !keeps_to_families(name, Dialect::MySql) => ValueKind::Other,
                _ => column.spelling.kind(),
            },
            declared: column.declared.clone(),
            is_generated: column.storage == Storage::Virtual,
            has_old_value: column.storage != Storage::Virtual && (is_in_image || column.is_primary),
        }
    });
    columns.collect()
}

async fn indexes(
    loads: &Questions,
    tables: &BTreeSet<TableName>,
) -> Result<BTreeMap<TableName, Vec<Vec<String>>>> {
    let mut parts = BTreeMap::<_, BTreeMap<_, _>>::new();
    let columns = "INDEX_NAME, SEQ_IN_INDEX, COLUMN_NAME";
    for (table, row) in select(loads, columns, "STATISTICS", tables).await? {
        parts.entry((table, row.text(0))).or_default().insert(row.number(1)?, row.text(2));
    }
    let mut indexes = BTreeMap::<_, Vec<_>>::new();
    for ((table, _), columns) in parts {
        indexes.entry(table).or_default().push(columns.into_values().collect());
    }
    Ok(indexes)
}

/// A user sees every stored function that it may call. A view can call others, but its definition
/// then quotes their names, which it never does for one that is built in.
async fn functions(
    loads: &Questions,
    written: &BTreeSet<WrittenName>,
) -> Result<BTreeMap<WrittenName, Function>> {
    let name = |written| {
        resolve(&loads.server, written).map(|name| (name.schema, name.name.to_lowercase()))
    };
    let schemas: BTreeSet<_> =
        written.iter().flat_map(name).map(|(schema, _)| literal(&schema)).collect();
    let mut stored = BTreeMap::new();
    for schema in schemas {
        let sql = format!(
            "SELECT ROUTINE_SCHEMA, ROUTINE_NAME, LAST_ALTERED, ROUTINE_DEFINITION \
             FROM information_schema.ROUTINES \
             WHERE ROUTINE_SCHEMA = {schema} AND ROUTINE_TYPE = 'FUNCTION'"
        );
        for row in loads.rows(sql).await? {
            let name = table_name(&loads.server, &row.text(0), &row.text(1).to_lowercase());
            stored.insert((name.schema, name.name), format!("{} {}", row.text(2), row.text(3)));
        }
    }
    let function =
        |written| match (name(written).and_then(|name| stored.get(&name)), &written.0[..]) {
            (None, [name]) if !name.is_quoted => Function::ReadsNoTable(String::new()),
            (body, _) => Function::Opaque(body.cloned().unwrap_or_default()),
        };
    Ok(written.iter().map(|name| (name.clone(), function(name))).collect())
}
