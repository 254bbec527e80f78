//! A SQLite file that a test writes and the gateway reads.

use std::{path::PathBuf, thread};

use sqlx::{AssertSqlSafe, Connection, SqliteConnection};
use tempfile::TempDir;

pub struct Sqlite(TempDir);

impl Sqlite {
    /// The file exists from the first [`execute`](Self::execute) on.
    pub fn not_yet_created() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn create(script: &str) -> Self {
        let database = Self::not_yet_created();
        database.execute(script);
        database
    }

    pub fn url(&self) -> String {
        format!("sqlite://{}", self.path().display())
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("test.sqlite")
    }

    /// The `[database]` table. Settings can follow it.
    pub fn config(&self) -> String {
        format!("[database]\nurl = '{}'\n", self.url())
    }

    pub fn execute(&self, script: &str) {
        let (url, script) = (self.url() + "?mode=rwc", script.to_owned());
        let run = async move {
            let mut connection = SqliteConnection::connect(&url).await?;
            sqlx::raw_sql(AssertSqlSafe(script)).execute(&mut connection).await?;
            connection.close().await
        };
        // On a thread of its own, so that an async test can call this too.
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        thread::spawn(move || runtime().block_on(run)).join().unwrap().unwrap();
    }
}
