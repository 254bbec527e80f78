//! A SQL query as a source.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use async_stream::try_stream;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use tokio::sync::Semaphore;
use uuid::Uuid;

use super::{
    Fault,
    database::{Database, Dialect, Rows},
    row::{Cell, Row},
    statement::Statement,
    too_large,
};
use crate::gateway::{
    key::{BadKey, KeyShape, KeyType, Part, RowKey},
    value::Value,
};

/// Part of every identity. Raise it when a type's JSON form changes.
const JSON_FORM: u32 = 2;
/// How many keys `floodwall check` tries.
const SAMPLE_KEYS: usize = 100;

pub struct SqlSpec<'a> {
    pub query: &'a str,
    pub keys_query: Option<&'a str>,
    pub many_rows: bool,
    pub key: &'a KeyShape,
    pub max_result_bytes: usize,
    pub max_concurrent_loads: Option<usize>,
}

pub struct Sql {
    pub(super) identity: String,
    database: Database,
    /// The library frees a late load's permit at once, while its statement still runs.
    cap: Arc<Semaphore>,
    query: Statement,
    keys_query: Option<Statement>,
    many_rows: bool,
    key: KeyShape,
    max_result_bytes: usize,
}

impl Sql {
    /// Refuses a query that cannot be run safely, without connecting.
    pub fn new(database: &Database, spec: SqlSpec) -> Result<Self, Fault> {
        let SqlSpec { query, keys_query, many_rows, key, max_result_bytes, max_concurrent_loads } =
            spec;
        let cap = max_concurrent_loads.unwrap_or(usize::MAX).min(Semaphore::MAX_PERMITS);
        let (url, keys) = (database.identity(), keys_query.unwrap_or_default());
        let dialect = database.dialect;
        let keys_query = keys_query.map(|query| Statement::new(query, &[], dialect));
        Ok(Self {
            // Line endings depend on who saved the file.
            identity: format!("{JSON_FORM}\0{url}\0{query}\0{keys}\0{many_rows}")
                .replace("\r\n", "\n"),
            database: database.clone(),
            cap: Arc::new(Semaphore::new(cap)),
            query: Statement::new(query, &key.types(), dialect).map_err(Fault::of("query"))?,
            keys_query: keys_query.transpose().map_err(Fault::of("keys_query"))?,
            many_rows,
            key: key.clone(),
            max_result_bytes,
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

    pub async fn load(&self, key: &RowKey) -> Result<Option<Value>> {
        let json = self.read(key).await.context("query")?;
        Ok(json.map(|json| Value::json(json.into())))
    }

    async fn read(&self, key: &RowKey) -> Result<Option<Vec<u8>>> {
        let mut rows = self.database.connections.rows(&self.query, key, &self.cap);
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
        Ok((!is_empty || self.many_rows).then_some(json))
    }

    pub fn keys(&self) -> BoxStream<'_, Result<RowKey>> {
        let scan = |statement| self.keys_in(self.database.connections.scan(statement));
        self.keys_query.as_ref().map_or_else(|| stream::empty().boxed(), scan)
    }

    /// A row that is no key is an error: a filter built from the wrong column would deny real rows.
    fn keys_in<'a>(&'a self, rows: Rows<'a>) -> BoxStream<'a, Result<RowKey>> {
        Box::pin(try_stream! {
            let (mut has_rows, mut has_keys) = (false, false);
            for await row in rows {
                has_rows = true;
                if let Some(key) = self.key_of(row?)? {
                    has_keys = true;
                    yield key;
                }
            }
            if has_rows && !has_keys {
                Err(anyhow!("every row has a NULL. Select the key's own column"))?;
            }
        })
    }

    /// `None` for a row with a NULL, which equals no key.
    fn key_of(&self, row: Row) -> Result<Option<RowKey>> {
        self.check_key_columns(row.cells.len())?;
        if row.cells.iter().any(|cell| matches!(cell, Cell::Null)) {
            return Ok(None);
        }
        let cells = row.cells.into_iter().zip(self.key.types());
        let parts: Option<Vec<_>> = cells.map(|(cell, key_type)| spell(cell, key_type)).collect();
        let parts = parts.ok_or_else(|| BadKey("its type is not the key's".into()));
        let key = parts.and_then(|parts| self.key.parse(&parts));
        key.and_then(|key| self.check_key(&key).map(|()| Some(key))).map_err(|why| {
            anyhow!("a row is not a valid key: {why}. Select the key's own column, cast it, or leave such rows out")
        })
    }

    fn check_key_columns(&self, columns: usize) -> Result<()> {
        ensure!(
            columns == self.key.len(),
            "it returns {columns} column(s). Select one for each part of the key: {}",
            self.key.names().join(", ")
        );
        Ok(())
    }

    pub async fn check(&self) -> Result<Option<Fault>, Fault> {
        self.database.connections.describe(&self.query).await.map_err(Fault::of("query"))?;
        let Some(keys_query) = &self.keys_query else { return Ok(None) };
        let keys = self.sample(keys_query).await.map_err(Fault::of("keys_query"))?;
        for key in &keys {
            let first_row =
                self.database.connections.rows(&self.query, key, &self.cap).try_next().await;
            if first_row.map_err(Fault::of("query"))?.is_some() {
                return Ok(None);
            }
        }
        let cause = format!(
            "the query finds no row for any of its first {} keys. Check that it selects the key's own column",
            keys.len()
        );
        Ok((!keys.is_empty()).then_some(Fault { setting: "keys_query", cause }))
    }

    async fn sample(&self, keys_query: &Statement) -> Result<Vec<RowKey>> {
        let (connections, no_key) = (&self.database.connections, RowKey::default());
        self.check_key_columns(connections.describe(keys_query).await?.len())?;
        // Left unfinished, it must not hold up the loads that follow.
        let own_cap = Arc::new(Semaphore::new(1));
        self.keys_in(connections.rows(keys_query, &no_key, &own_cap))
            .take(SAMPLE_KEYS)
            .try_collect()
            .await
    }
}

/// A value as a request would spell it.
fn spell(cell: Cell, key_type: KeyType) -> Option<String> {
    let text = match cell {
        Cell::Integer(number) => number.to_string(),
        // Each database has its own text for these two.
        Cell::Bool(value) if key_type == KeyType::Integer => u8::from(value).to_string(),
        Cell::Float(number) if key_type == KeyType::Integer => number.to_string(),
        Cell::Text(text) => text,
        Cell::Binary(bytes) => match Uuid::from_slice(&bytes) {
            Ok(uuid) if key_type == KeyType::Uuid => uuid.to_string(),
            _ => String::from_utf8(bytes).ok()?,
        },
        _ => return None,
    };
    // The key 7 finds the DECIMAL 7.00.
    let whole = text.trim_end_matches('0').strip_suffix('.');
    Some(whole.filter(|_| key_type == KeyType::Integer).unwrap_or(&text).to_owned())
}
