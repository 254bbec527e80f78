//! Asks the database which keys some changed rows are joined to.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;

use super::target::Aim;
use crate::gateway::{
    change_log::{followed::Followed, rule::ReverseQuery},
    database::{Argument, Database, Row, Statement},
    sql::Query,
};

/// A longer answer is cut short after this many rows and one more.
pub const MAX_ROWS: usize = 5_000;
pub const STATEMENT_TIMEOUT: Duration = Duration::from_secs(1);
/// A batch is padded to one of these, so that a server has few statements to keep prepared.
const BATCH_SIZES: [usize; 4] = [1, 8, 64, MAX_BATCH];
pub const MAX_BATCH: usize = 256;

pub struct Lookup {
    /// For the rows that it returns.
    pub aim: Aim,
    /// Up to its `WHERE`.
    head: String,
    matches: Vec<String>,
    statements: [OnceLock<Arc<Statement>>; BATCH_SIZES.len()],
}

impl Lookup {
    /// `None` if it selects neither the whole key nor a group.
    pub fn new(followed: &Arc<Followed>, query: &ReverseQuery) -> Option<Self> {
        let (aim, select) =
            Aim::new(followed, &query.select).filter(|_| !query.matches.is_empty())?;
        let select = joined(select.len(), ", ", |at| format!("{} AS floodwall_{at}", select[at]));
        Some(Self {
            aim,
            head: format!("SELECT DISTINCT {select} FROM {}", query.from),
            matches: query.matches.iter().map(|(sql, _)| sql.clone()).collect(),
            statements: Default::default(),
        })
    }

    fn sql(&self, rows: usize) -> String {
        let width = self.matches.len();
        let condition = match &self.matches[..] {
            [only] => {
                format!("({only}) IN ({})", joined(rows, ", ", |row| format!("${}", row + 1)))
            }
            several => joined(rows, " OR ", |row| {
                joined(width, " AND ", |at| {
                    format!("({}) = ${}", several[at], row * width + at + 1)
                })
            }),
        };
        format!("{} WHERE {condition} LIMIT {}", self.head, MAX_ROWS + 1)
    }

    /// For the values of 1 to `MAX_BATCH` changed rows.
    pub async fn run(&self, database: &Database, batch: &[Vec<Argument>]) -> Result<Vec<Row>> {
        let at = BATCH_SIZES.partition_point(|&size| size < batch.len());
        let (size, known) = (BATCH_SIZES[at], &self.statements[at]);
        let statement = match known.get() {
            Some(statement) => statement,
            None => {
                let query =
                    Query::new(&self.sql(size), size * self.matches.len(), database.dialect())?;
                known.get_or_init(|| Statement::new(query))
            }
        };
        let arguments = batch.iter().cycle().take(size).flatten().cloned().collect();
        database.ask(statement, arguments, Vec::new(), STATEMENT_TIMEOUT).await
    }
}

fn joined(count: usize, separator: &str, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(separator)
}

impl fmt::Debug for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.sql(1))
    }
}
