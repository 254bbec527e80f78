//! What a change of a table's row does to one cache.

use std::collections::{BTreeMap, BTreeSet};

use super::catalog::{TableName, ValueKind};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CacheRules {
    /// One for each occurrence of a table. All that match a row apply, to its old and new values.
    pub rules: Vec<Rule>,
    /// Every table and view that the answers rest on. DDL on one of them clears the cache.
    pub relations: BTreeSet<TableName>,
    /// For `floodwall check` and the log, such as a call of `now()` or a missing index.
    pub warnings: Vec<String>,
    /// Columns whose old value a rule needs and the log lacks, so that updates and deletes clear.
    pub missing_old_values: BTreeMap<TableName, BTreeSet<String>>,
}

impl CacheRules {
    pub fn old_value_warnings(&self) -> impl Iterator<Item = (&TableName, String)> {
        self.missing_old_values.iter().map(|(table, columns)| {
            let columns = Vec::from_iter(columns.iter().cloned()).join(", ");
            let warning = format!(
                "the log lacks the old value of {table} ({columns}), so an update or a delete \
                 there clears the cache"
            );
            (table, warning)
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// A table of the catalog. The log gives its rows under each name of its `logged_as`.
    pub table: TableName,
    /// An update that changes none of these is skipped. `None` means all.
    pub columns_read: Option<BTreeSet<String>>,
    pub action: Action,
    /// It only brings keys to the filter, and no row adds one by going.
    pub ignores_old_row: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// The row holds parts of the key: all of them, or exactly those of one of the cache's groups.
    Direct(Vec<(KeyPart, TableColumn)>),
    Reverse(ReverseQuery),
    /// The text says why.
    Clear(String),
    /// Clears on a delete, or on an update of `columns_read`. An insert does nothing.
    Cascade,
}

/// An index into the key's parts.
pub type KeyPart = usize;

#[derive(Clone, Debug, PartialEq)]
pub struct TableColumn {
    pub name: String,
    /// Never `Other`.
    pub kind: ValueKind,
}

/// `SELECT DISTINCT <select> FROM <from> WHERE <matches> <the changed rows' values>`.
#[derive(Clone, Debug, PartialEq)]
pub struct ReverseQuery {
    /// SQL for parts of the key: all of them, or exactly those of one of the cache's groups.
    pub select: Vec<(KeyPart, String)>,
    /// Tables and their joins, without the changed table.
    pub from: String,
    /// Those in `from`.
    pub tables: Vec<TableName>,
    /// SQL that must equal a column of the changed row.
    pub matches: Vec<(String, TableColumn)>,
}
