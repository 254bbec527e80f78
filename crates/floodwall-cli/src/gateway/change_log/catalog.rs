//! What the database says of the tables, views and functions that queries name.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

/// A name as a query writes it, in its dotted parts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WrittenName(pub Vec<NamePart>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamePart {
    /// Without its quotes.
    pub text: String,
    pub is_quoted: bool,
}

/// What to look up.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Names {
    pub relations: BTreeSet<WrittenName>,
    /// On PostgreSQL, also `(operator)@>`, `(cast)mood`, and `(implied)` for the operators and
    /// casts that need no sign.
    pub functions: BTreeSet<WrittenName>,
}

/// A name as the catalog and the log both spell it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableName {
    pub schema: String,
    pub name: String,
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

/// Two catalogs are equal only if no DDL between them can have changed an answer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    /// Has every name that was looked up. `None` means that there is no such relation.
    pub resolved: BTreeMap<WrittenName, Option<TableName>>,
    /// Has those that were resolved, and every one that they refer to.
    pub relations: BTreeMap<TableName, Relation>,
    /// Has every name that was looked up.
    pub functions: BTreeMap<WrittenName, Function>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Relation {
    pub kind: RelationKind,
    pub columns: Vec<Column>,
    /// Whatever else moves when DDL changes its rows: its storage, its policies, its publication.
    pub revision: String,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum RelationKind {
    Table(Table),
    /// Its `SELECT`, which can be parsed and resolved as a cache's query is.
    View(String),
    /// The log never has its changes. The text says what it is, such as "a foreign table".
    Unlogged(String),
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Table {
    /// The names under which the log gives its rows: its own, its partitions' and its heirs'.
    pub logged_as: Vec<TableName>,
    /// Conditions that the database adds to each query, as row security does.
    pub conditions: Vec<String>,
    /// Foreign keys, near or far, through which its rows can change with nothing in the log.
    pub silent_cascades: Vec<Cascade>,
    /// The columns of each index, in order.
    pub indexes: Vec<Vec<String>>,
}

/// A delete in `parent`, or an update of one of these columns there.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Cascade {
    pub parent: TableName,
    pub columns: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Column {
    pub name: String,
    pub kind: ValueKind,
    /// Its type and collation, as the database writes them.
    pub declared: String,
    /// Its value can change while the log shows no change of it.
    pub is_generated: bool,
    /// The log gives its value from before an update or a delete.
    pub has_old_value: bool,
}

/// How the log's value of a column is spelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ValueKind {
    /// In decimal. Only for a type that is compared as a whole number, so not `YEAR`.
    Integer,
    /// In UTF-8.
    Text,
    /// With hyphens, in lower case.
    Uuid,
    /// As `2024-02-29`.
    Date,
    /// The bytes themselves.
    Binary,
    /// Good only for telling whether it changed.
    Other,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Function {
    /// It reads no table: it is built in, or declared immutable with a body that names none. The
    /// text moves with its body, and with those of the functions that it calls.
    ReadsNoTable(String),
    /// It may read any table. The text moves with its body.
    Opaque(String),
}
