//! Foreign keys. InnoDB carries out their actions below the binlog, which never hears of them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{
    session::{Questions, error_code, is_denied},
    tables::{quoted, select, table_name},
};
use crate::gateway::change_log::catalog::{Cascade, TableName};

const NO_SUCH_DATABASE_OR_TABLE: [u16; 2] = [1049, 1146];

struct ForeignKey {
    parent: TableName,
    /// Each of the child's columns, and the parent's that it refers to.
    columns: Vec<(String, String)>,
    actions: Actions,
}

/// What the child's rows suffer.
#[derive(Clone, Copy)]
struct Actions {
    deleted_on_delete: bool,
    updated_on_delete: bool,
    updated_on_update: bool,
}

impl Actions {
    const ANY: Self =
        Self { deleted_on_delete: true, updated_on_delete: true, updated_on_update: true };

    /// From text such as `ON DELETE CASCADE ON UPDATE SET NULL`.
    fn read(rules: &str) -> Self {
        Self {
            deleted_on_delete: rules.contains("ON DELETE CASCADE"),
            updated_on_delete: rules.contains("ON DELETE SET"),
            updated_on_update: rules.contains("ON UPDATE CASCADE")
                || rules.contains("ON UPDATE SET"),
        }
    }

    fn do_nothing(self) -> bool {
        !(self.deleted_on_delete || self.updated_on_delete || self.updated_on_update)
    }
}

/// The keys that act, by their child.
#[derive(Default)]
pub struct ForeignKeys(BTreeMap<TableName, Vec<ForeignKey>>);

impl ForeignKeys {
    /// Those of `tables`, of their parents, and so on.
    pub async fn read(loads: &Questions, mut tables: BTreeSet<TableName>) -> Result<Self> {
        let mut keys = Self::default();
        while !tables.is_empty() {
            keys.0.extend(tables.iter().map(|table| (table.clone(), Vec::new())));
            let mut parents = BTreeSet::new();
            for ((child, _), key) in keys_of(loads, &tables).await? {
                if !key.actions.do_nothing() {
                    parents.insert(key.parent.clone());
                    keys.0.entry(child).or_default().push(key);
                }
            }
            parents.retain(|parent| !keys.0.contains_key(parent));
            tables = parents;
        }
        Ok(keys)
    }

    /// Every table, near or far, whose deletes or updates can change `table`.
    pub fn cascades_into(&self, table: &TableName) -> Vec<Cascade> {
        let mut parents = BTreeMap::<&TableName, BTreeSet<&str>>::new();
        // Changes that reach `table`: a delete, or an update of a column. `*` is any column.
        let mut waiting = vec![(table, None), (table, Some("*"))];
        let mut seen = BTreeSet::new();
        while let Some(change @ (child, column)) = waiting.pop() {
            if !seen.insert(change) {
                continue;
            }
            for ForeignKey { parent, columns, actions } in self.0.get(child).into_iter().flatten() {
                let is_hit = |own: &str| column == Some("*") || column == Some(own);
                let is_updated = columns.iter().any(|(own, _)| is_hit(own));
                if column.is_none() && actions.deleted_on_delete
                    || is_updated && actions.updated_on_delete
                {
                    parents.entry(parent).or_default();
                    waiting.push((parent, None));
                }
                if is_updated && actions.updated_on_update {
                    for (_, referred) in columns {
                        parents.entry(parent).or_default().insert(referred);
                        waiting.push((parent, Some(referred)));
                    }
                }
            }
        }
        let cascade = |(parent, columns): (&TableName, BTreeSet<&str>)| Cascade {
            parent: parent.clone(),
            columns: columns.into_iter().map(Into::into).collect(),
        };
        parents.into_iter().map(cascade).collect()
    }
}

/// By their child and name. The columns are in lower case.
async fn keys_of(
    loads: &Questions,
    tables: &BTreeSet<TableName>,
) -> Result<BTreeMap<(TableName, String), ForeignKey>> {
    let mut keys = BTreeMap::new();
    let columns = "CONSTRAINT_NAME, COLUMN_NAME, REFERENCED_TABLE_SCHEMA, REFERENCED_TABLE_NAME, \
        REFERENCED_COLUMN_NAME";
    for (child, row) in select(loads, columns, "KEY_COLUMN_USAGE", tables).await? {
        if !row.bytes(3).is_empty() {
            let key = keys.entry((child, row.text(0))).or_insert_with(|| ForeignKey {
                parent: table_name(&loads.server, &row.text(2), &row.text(3)),
                columns: Vec::new(),
                actions: Actions::ANY,
            });
            key.columns.push((row.text(1).to_lowercase(), row.text(4).to_lowercase()));
        }
    }
    let children: BTreeSet<_> = keys.keys().map(|(child, _)| child.clone()).collect();
    let (columns, mut hidden) = ("CONSTRAINT_NAME, DELETE_RULE, UPDATE_RULE", children.clone());
    for (child, row) in select(loads, columns, "REFERENTIAL_CONSTRAINTS", &children).await? {
        hidden.remove(&child);
        if let Some(key) = keys.get_mut(&(child, row.text(0))) {
            let rules = format!("ON DELETE {} ON UPDATE {}", row.text(1), row.text(2));
            key.actions = Actions::read(&rules);
        }
    }
    // From a user who may only read, MariaDB hides the rules there but not here.
    for child in hidden {
        let definition = definition(loads, &child).await?.unwrap_or_default();
        for line in definition.lines().filter(|line| line.contains("` FOREIGN KEY (")) {
            if let (Some(name), Some((_, rules))) = (line.split('`').nth(1), line.rsplit_once("`)"))
                && let Some(key) = keys.get_mut(&(child.clone(), name.into()))
            {
                key.actions = Actions::read(rules);
            }
        }
    }
    Ok(keys)
}

/// `None` if the user has no right on the whole table, and so may not see all its foreign keys.
pub async fn definition(loads: &Questions, table: &TableName) -> Result<Option<String>> {
    match loads.row(&format!("SHOW CREATE TABLE {}", quoted(table))).await {
        Err(error) if is_denied(&error) => Ok(None),
        // A key outlives a parent that was dropped under `foreign_key_checks = 0`.
        Err(error)
            if error_code(&error).is_some_and(|it| NO_SUCH_DATABASE_OR_TABLE.contains(&it)) =>
        {
            Ok(Some(String::new()))
        }
        row => Ok(Some(row?.text(1))),
    }
}
