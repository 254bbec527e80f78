//! Reads tables and their columns from `information_schema`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{
    columns::Spelling,
    session::{Questions, Row, Server, literal},
};
use crate::gateway::change_log::catalog::TableName;

#[derive(Clone, Debug, PartialEq)]
pub struct Described {
    /// Such as `BASE TABLE` or `VIEW`.
    pub kind: String,
    pub engine: String,
    /// Those that the user may see.
    pub columns: Vec<DescribedColumn>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DescribedColumn {
    /// Among all the table's columns, from 0.
    pub index: usize,
    pub name: String,
    pub declared: String,
    pub spelling: Spelling,
    pub storage: Storage,
    pub is_primary: bool,
    pub has_default: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Plain,
    Generated,
    /// Worked out as it is read, so what the log has for it may be out of date.
    Virtual,
}

/// The one spelling that is used for both the catalog's names and the log's.
pub fn table_name(server: &Server, schema: &str, name: &str) -> TableName {
    let fold = |text: &str| if server.ignores_case { text.to_lowercase() } else { text.into() };
    TableName { schema: fold(schema), name: fold(name) }
}

pub fn quoted(TableName { schema, name }: &TableName) -> String {
    format!("`{}`.`{}`", schema.replace('`', "``"), name.replace('`', "``"))
}

/// `SELECT columns FROM information_schema.view`, for these tables alone.
pub async fn select(
    loads: &Questions,
    columns: &str,
    view: &str,
    tables: &BTreeSet<TableName>,
) -> Result<Vec<(TableName, Row)>> {
    let schema_column =
        if view == "REFERENTIAL_CONSTRAINTS" { "CONSTRAINT_SCHEMA" } else { "TABLE_SCHEMA" };
    let mut by_schema = BTreeMap::<_, Vec<_>>::new();
    // No name has such a character, and the server refuses to compare one.
    for table in tables.iter().filter(|table| table.to_string().chars().all(|c| c <= '\u{ffff}')) {
        by_schema.entry(&table.schema).or_default().push(literal(&table.name));
    }
    let (mut found, last) = (Vec::new(), columns.split(',').count());
    // Only an equality keeps MariaDB from listing every database.
    for (schema, names) in by_schema {
        let sql = format!(
            "SELECT {columns}, {schema_column}, TABLE_NAME FROM information_schema.{view} \
             WHERE {schema_column} = {} AND TABLE_NAME IN ({})",
            literal(schema),
            names.join(", ")
        );
        for row in loads.rows(sql).await? {
            let name = table_name(&loads.server, &row.text(last), &row.text(last + 1));
            // MariaDB compares these names without regard to case, even where its tables have one.
            if tables.contains(&name) {
                found.push((name, row));
            }
        }
    }
    Ok(found)
}

/// Leaves out those that do not exist, or that the user may not see.
pub async fn describe(
    loads: &Questions,
    tables: &BTreeSet<TableName>,
) -> Result<BTreeMap<TableName, Described>> {
    let mut described = BTreeMap::new();
    for (name, row) in select(loads, "TABLE_TYPE, ENGINE", "TABLES", tables).await? {
        let (kind, engine) = (row.text(0), row.text(1));
        described.insert(name, Described { kind, engine, columns: Vec::new() });
    }
    let columns = "ORDINAL_POSITION, COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, CHARACTER_SET_NAME, \
        COLLATION_NAME, EXTRA, COLUMN_KEY, COLUMN_DEFAULT IS NOT NULL";
    for (name, row) in select(loads, columns, "COLUMNS", tables).await? {
        let Some(table) = described.get_mut(&name) else { continue };
        let (column_type, extra) = (row.text(3), row.text(6));
        table.columns.push(DescribedColumn {
            index: (row.number(0)? as usize).saturating_sub(1),
            name: row.text(1),
            declared: match row.text(5).as_str() {
                "" => column_type.clone(),
                collation => format!("{column_type} COLLATE {collation}"),
            },
            spelling: Spelling::of(&row.text(2), &column_type, &row.text(4)),
            storage: if extra.contains("VIRTUAL GENERATED") {
                Storage::Virtual
            } else if extra.contains("STORED GENERATED") {
                Storage::Generated
            } else {
                Storage::Plain
            },
            is_primary: row.text(7) == "PRI",
            has_default: row.number(8)? != 0,
        });
    }
    described.values_mut().for_each(|table| table.columns.sort_by_key(|column| column.index));
    Ok(described)
}
