//! What a change log says, whichever kind of database wrote it.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::catalog::TableName;
use crate::gateway::sql::Dialect;

/// `Mark` is what the database needs to tell whether a commit is visible.
#[derive(Debug)]
pub enum Event<Mark> {
    /// Part of the transaction that the next `Commit` ends.
    Row(RowChange),
    /// Part of that transaction too: any row of these tables may have changed. `None` means all.
    Doubt {
        tables: Option<Vec<TableName>>,
        cause: Cause,
    },
    Commit {
        mark: Mark,
    },
    /// Every commit that was made before `as_of` has been given, and none ends after `position`.
    /// It comes between transactions, several times a second, whether or not anyone writes.
    CaughtUp {
        position: Position,
        as_of: Instant,
    },
}

/// Why a whole cache is cleared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The query gives no way from the table's rows to keys.
    Query,
    /// The log lacks a value that the way needs.
    MissingValue,
    Cascade,
    Truncate,
    /// The catalog must be read again too.
    Ddl,
    /// A write that was logged as SQL text, or an event that is not understood.
    UnknownEvent,
    TooManyKeys,
    ReverseQueryFailed,
    /// Commits may have been made while no one listened.
    Gap,
}

impl Cause {
    /// Those that this kind of database can give.
    pub fn possible_on(dialect: Dialect) -> Vec<Self> {
        use Cause::*;
        let of_rows = [MissingValue, Truncate, Ddl, UnknownEvent, TooManyKeys, ReverseQueryFailed];
        let mut causes = vec![Query, Gap];
        causes.extend(of_rows.into_iter().filter(|_| dialect != Dialect::Sqlite));
        causes.extend((dialect == Dialect::MySql).then_some(Cascade));
        causes
    }
}

#[derive(Debug)]
pub struct RowChange {
    pub table: Arc<LoggedTable>,
    /// `None` for an insert.
    pub old: Option<Vec<Field>>,
    /// `None` for a delete.
    pub new: Option<Vec<Field>>,
}

#[derive(Debug, PartialEq)]
pub struct LoggedTable {
    pub name: TableName,
    /// One for each field of a row. A column that is not here is unknown.
    pub columns: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Field {
    Null,
    /// Spelled as the column's `ValueKind` says.
    Value(Bytes),
    /// In both rows of an update: the value is unknown, but did not change.
    Unchanged,
    Unknown,
}

/// A place in a log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// Tells apart logs whose offsets cannot be compared: another server, timeline or reset.
    pub history: Arc<str>,
    /// A file's number and a place in it, or zero and a place in the one log.
    pub offset: (u64, u64),
}

impl Position {
    pub fn reaches(&self, other: &Self) -> bool {
        self.history == other.history && self.offset >= other.offset
    }
}
