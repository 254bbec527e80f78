//! The shop table in SQLite, and the queries that the caches make.

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sqlx::{
    Connection, Sqlite, SqliteConnection, SqlitePool,
    pool::PoolConnection,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous},
};

use super::measure::{Span, now_micros};

/// The size of each process's pool, and of its load budget: no strategy gets more of the database.
pub const CONNECTIONS: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub struct Shop {
    pub id: String,
    pub name: String,
    pub revision: i64,
}

/// The writing side, held by the process that runs the demo.
pub struct ShopTable {
    connection: SqliteConnection,
    revision: i64,
}

impl ShopTable {
    pub async fn create(path: &Path, ids: impl Iterator<Item = &str>) -> Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .synchronous(SqliteSynchronous::Off);
        let mut connection = SqliteConnection::connect_with(&options)
            .await
            .with_context(|| format!("cannot create {}", path.display()))?;
        sqlx::query(
            "CREATE TABLE shop (id TEXT PRIMARY KEY, name TEXT NOT NULL, revision INTEGER NOT NULL);
             INSERT OR IGNORE INTO shop SELECT value, 'Shop ' || value, 0 FROM json_each(?)",
        )
        .bind(serde_json::to_string(&ids.collect::<Vec<_>>())?)
        .execute(&mut connection)
        .await
        .context("cannot fill the shop table")?;
        Ok(Self { connection, revision: 0 })
    }

    /// Changes every row, and returns the revision that they now have.
    pub async fn revise(&mut self) -> Result<i64> {
        self.revision += 1;
        let update = sqlx::query("UPDATE shop SET revision = ?").bind(self.revision);
        update.execute(&mut self.connection).await.context("cannot update the shop table")?;
        Ok(self.revision)
    }
}

/// The reading side. Queries are counted here, below every cache.
#[derive(Clone)]
pub struct Database {
    pool: SqlitePool,
    recording: Arc<Mutex<Recording>>,
}

#[derive(Default)]
struct Recording {
    added_latency: Duration,
    queries: Vec<Span>,
}

impl Database {
    pub async fn open(path: &Path) -> Result<Self> {
        let pool = SqlitePoolOptions::new()
            .min_connections(CONNECTIONS as u32)
            .max_connections(CONNECTIONS as u32)
            .test_before_acquire(false)
            .connect_with(SqliteConnectOptions::new().filename(path).read_only(true))
            .await
            .with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { pool, recording: Arc::default() })
    }

    /// Forgets the queries so far, and slows those to come.
    pub fn start_recording(&self, added_latency: Duration) {
        *self.recording() = Recording { added_latency, queries: Vec::new() };
    }

    pub fn stop_recording(&self) -> Vec<Span> {
        std::mem::take(&mut *self.recording()).queries
    }

    pub async fn find_shop(self, id: String) -> sqlx::Result<Option<Shop>> {
        let (_running, mut connection) = self.begin_query().await?;
        let query = sqlx::query_as("SELECT id, name, revision FROM shop WHERE id = ?").bind(id);
        let row = query.fetch_optional(&mut *connection).await?;
        Ok(row.map(|(id, name, revision)| Shop { id, name, revision }))
    }

    /// The Bloom filter's scan.
    pub async fn all_ids(self) -> sqlx::Result<Vec<String>> {
        let (_running, mut connection) = self.begin_query().await?;
        sqlx::query_scalar("SELECT id FROM shop").fetch_all(&mut *connection).await
    }

    async fn begin_query(&self) -> sqlx::Result<(RunningQuery<'_>, PoolConnection<Sqlite>)> {
        let running = RunningQuery { database: self, start: now_micros() };
        let connection = self.pool.acquire().await?;
        let added_latency = self.recording().added_latency;
        if !added_latency.is_zero() {
            tokio::time::sleep(added_latency).await;
        }
        Ok((running, connection))
    }

    fn recording(&self) -> MutexGuard<'_, Recording> {
        self.recording.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Records on drop, so a query that fails or is abandoned counts too.
struct RunningQuery<'a> {
    database: &'a Database,
    start: u64,
}

impl Drop for RunningQuery<'_> {
    fn drop(&mut self) {
        self.database.recording().queries.push(Span::since(self.start));
    }
}
