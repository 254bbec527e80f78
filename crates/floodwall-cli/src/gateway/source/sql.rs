//! A SQL query as a source.

use anyhow::{Context, Result, ensure};
use async_stream::try_stream;
use futures_util::{TryStreamExt, stream::BoxStream};
use uuid::Uuid;

use super::{
    Body,
    database::{Database, Dialect},
    row::{Cell, Row},
    statement::Statement,
    too_large,
};
use crate::gateway::key::{BadKey, KeyShape, KeyType, Part, RowKey};

pub struct SqlSpec {
    pub query: String,
    pub keys_query: Option<String>,
    pub many_rows: bool,
    pub key: KeyShape,
    pub max_result_bytes: usize,
}

impl SqlSpec {
    /// What decides the values. Line endings depend on who saved the file.
    pub(super) fn identity(&self) -> String {
        let keys_query = self.keys_query.as_deref().unwrap_or_default();
        format!("{}\0{keys_query}\0{}", self.query, self.many_rows).replace("\r\n", "\n")
    }
}

pub struct Sql {
    database: Database,
    query: Statement,
    keys_query: Option<Statement>,
    many_rows: bool,
    key: KeyShape,
    max_result_bytes: usize,
}

impl Sql {
    pub fn new(database: &Database, spec: &SqlSpec) -> Result<Self> {
        let dialect = database.dialect;
        let keys_query = spec.keys_query.as_ref().map(|query| Statement::new(query, &[], dialect));
        Ok(Self {
            database: database.clone(),
            query: Statement::new(&spec.query, &spec.key.types(), dialect).context("query")?,
            keys_query: keys_query.transpose().context("keys_query")?,
            many_rows: spec.many_rows,
            key: spec.key.clone(),
            max_result_bytes: spec.max_result_bytes,
        })
    }

    pub fn check_key(&self, key: &RowKey) -> Result<(), BadKey> {
        let dialect = self.database.dialect;
        key.parts().iter().try_for_each(|part| match part {
            Part::Unsigned(_) if dialect != Dialect::MySql => {
                Err(BadKey(format!("an integer key must be at most {}", i64::MAX)))
            }
            Part::Text(text) if dialect == Dialect::Postgres && text.contains('\0') => {
                Err(BadKey("a key must not contain a NUL character".into()))
            }
            _ => Ok(()),
        })
    }

    pub async fn load(&self, key: &RowKey) -> Result<Option<Body>> {
        let json = self.read(key).await.context("query")?;
        Ok(json.map(|json| Body { bytes: json.into(), content_type: "application/json".into() }))
    }

    async fn read(&self, key: &RowKey) -> Result<Option<Vec<u8>>> {
        let mut rows = self.database.connections.rows(&self.query, key);
        let (open, close) = if self.many_rows { ("[", "]") } else { ("", "") };
        let (mut json, mut is_empty) = (Vec::from(open), true);
        while let Some(row) = rows.try_next().await? {
            if !is_empty {
                ensure!(
                    self.many_rows,
                    "it returned more than one row. Make the key unique, or set rows = \"many\""
                );
                json.push(b',');
            }
            is_empty = false;
            serde_json::to_writer(&mut json, &row)?;
            let limit = self.max_result_bytes;
            ensure!(json.len() + close.len() <= limit, too_large(limit));
        }
        json.extend(close.bytes());
        // A key outside `keys_query` is absent to the filter, so it must be to the query too.
        let empty_is_a_value = self.many_rows && self.keys_query.is_none();
        Ok((!is_empty || empty_is_a_value).then_some(json))
    }

    pub fn keys(&self) -> BoxStream<'_, Result<RowKey>> {
        Box::pin(try_stream! {
            let statement = self.keys_query.as_ref().context("it is not set")?;
            let mut skipped = 0_u64;
            for await row in self.database.connections.scan(statement) {
                match self.key_of(row?)? {
                    Some(key) => yield key,
                    None => skipped += 1,
                }
            }
            if skipped > 0 {
                tracing::warn!(skipped, "keys_query returned rows that are not valid keys");
            }
        })
    }

    /// `None` for a value that no request could spell, such as NULL.
    fn key_of(&self, row: Row) -> Result<Option<RowKey>> {
        self.check_key_columns(row.cells.len())?;
        let cells = row.cells.into_iter().zip(self.key.types());
        let parts: Option<Vec<_>> = cells.map(|(cell, key_type)| spell(cell, key_type)).collect();
        let Some(parts) = parts else { return Ok(None) };
        let key = self.key.parse(&parts.iter().map(String::as_str).collect::<Vec<_>>());
        Ok(key.ok().filter(|key| self.check_key(key).is_ok()))
    }

    fn check_key_columns(&self, columns: usize) -> Result<()> {
        ensure!(
            columns == self.key.len(),
            "it returns {columns} column(s). Select one for each part of the key: {}",
            self.key.names().join(", ")
        );
        Ok(())
    }

    pub async fn check(&self) -> Result<()> {
        let connections = &self.database.connections;
        connections.describe(&self.query).await.context("query")?;
        let Some(keys_query) = &self.keys_query else { return Ok(()) };
        let columns = connections.describe(keys_query).await;
        columns.and_then(|columns| self.check_key_columns(columns.len())).context("keys_query")
    }
}

/// A value as a request would spell it.
fn spell(cell: Cell, key_type: KeyType) -> Option<String> {
    let text = match cell {
        Cell::Integer(number) => number.to_string(),
        Cell::Bool(value) => u8::from(value).to_string(),
        Cell::Float(number) => number.to_string(),
        Cell::Text(text) => text,
        Cell::Binary(bytes) => match Uuid::from_slice(&bytes) {
            Ok(uuid) if key_type == KeyType::Uuid => uuid.to_string(),
            _ => String::from_utf8(bytes).ok()?,
        },
        Cell::Null | Cell::Array(_) | Cell::Json(_) => return None,
    };
    // The key 7 finds the DECIMAL 7.00.
    let whole = text.trim_end_matches('0').strip_suffix('.');
    Some(whole.filter(|_| key_type == KeyType::Integer).unwrap_or(&text).to_owned())
}
