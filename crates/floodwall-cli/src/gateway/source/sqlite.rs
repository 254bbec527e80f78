//! SQLite, where each value has its own type, whatever its column declares.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use async_stream::try_stream;
use futures_util::future::BoxFuture;
use sqlx::{
    AssertSqlSafe, Column, Executor, Row, SqlSafeStr, Sqlite, SqliteConnection, Statement as _,
    TypeInfo, ValueRef,
    sqlite::{SqliteConnectOptions, SqliteRow},
};

use super::{
    database::{Driver, Request, Rows},
    row::{Cell, Columns},
    statement::Statement,
};
use crate::gateway::key::Part;

const STEPS_BETWEEN_CLOCK_READS: i32 = 1000;
const SQLITE_INTERRUPT: &str = "9";

impl Driver for Sqlite {
    fn options(url: &str) -> sqlx::Result<SqliteConnectOptions> {
        Ok(url.parse::<SqliteConnectOptions>()?.read_only(true).create_if_missing(false))
    }

    fn restrict(
        connection: &mut SqliteConnection,
        timeout: Duration,
    ) -> BoxFuture<'_, sqlx::Result<()>> {
        let pragmas =
            format!("PRAGMA query_only = ON; PRAGMA busy_timeout = {}", timeout.as_millis());
        Box::pin(async move { connection.execute(AssertSqlSafe(pragmas)).await.map(drop) })
    }

    /// A new file may be renamed over the old one.
    #[cfg(unix)]
    fn generation(options: &SqliteConnectOptions) -> Option<u64> {
        use std::os::unix::fs::MetadataExt;

        options.get_filename().metadata().ok().map(|file| file.ino())
    }

    fn describe<'a>(
        connection: &'a mut SqliteConnection,
        statement: &'a Statement,
    ) -> BoxFuture<'a, Result<Columns>> {
        let sql = AssertSqlSafe(statement.sql.as_str()).into_sql_str();
        Box::pin(async move { Columns::new(connection.prepare(sql).await?.columns()) })
    }

    fn rows<'a>(connection: &'a mut SqliteConnection, request: Request<'a>) -> Rows<'a> {
        let Request { statement, key, timeout } = request;
        let mut query = sqlx::query(AssertSqlSafe(statement.sql.as_str()));
        for binding in &statement.bindings {
            query = match key.parts()[binding.part] {
                Part::Signed(number) => query.bind(number),
                _ => query.bind(key.part_text(binding.part)),
            };
        }
        Box::pin(try_stream! {
            // SQLite has no statement timeout, but stops when this handler says so.
            let started = Instant::now();
            let is_in_time = move || started.elapsed() < timeout;
            connection.lock_handle().await?.set_progress_handler(STEPS_BETWEEN_CLOCK_READS, is_in_time);
            let mut known = None;
            for await row in query.fetch(connection) {
                let row = row.map_err(explain)?;
                let columns = known.map_or_else(|| Columns::new(row.columns()), Ok)?;
                yield columns.read(|index| cell(&row, index))?;
                known = Some(columns);
            }
        })
    }
}

fn explain(error: sqlx::Error) -> anyhow::Error {
    match error.as_database_error().and_then(|error| error.code()).as_deref() {
        Some(SQLITE_INTERRUPT) => anyhow!("it ran past the statement timeout"),
        _ => error.into(),
    }
}

fn cell(row: &SqliteRow, index: usize) -> Result<Cell> {
    let value = row.try_get_raw(index)?;
    let integer = || row.try_get_unchecked::<i64, _>(index).map(i128::from);
    Ok(match value.type_info().name() {
        _ if value.is_null() => Cell::Null,
        "INTEGER" if row.column(index).type_info().name() == "BOOLEAN" => Cell::boolean(integer()?),
        "INTEGER" => Cell::Integer(integer()?),
        "REAL" => Cell::Float(row.try_get_unchecked(index)?),
        "BLOB" => Cell::Binary(row.try_get_unchecked(index)?),
        _ => Cell::Text(row.try_get_unchecked(index)?),
    })
}
