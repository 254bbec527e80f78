//! MySQL and MariaDB.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_stream::try_stream;
use futures_util::future::BoxFuture;
use serde_json::value::RawValue;
use sqlx::{
    AssertSqlSafe, Column, Decode, Executor, MySql, MySqlConnection, Row, SqlSafeStr,
    Statement as _, Type, TypeInfo,
    mysql::{MySqlColumn, MySqlConnectOptions, MySqlRow, MySqlStatement},
};
use url::Url;

use super::{
    database::{Driver, Request, Rows},
    mysql_twins::{twins, with_twins},
    row::{Cell, Columns, unsupported},
    statement::Statement,
};
use crate::gateway::key::{KeyType, Part};

impl Driver for MySql {
    fn options(url: &str) -> sqlx::Result<MySqlConnectOptions> {
        let options: MySqlConnectOptions = url.parse()?;
        // A query must mean what it means in the user's own client: `||` is OR, and NOW() is in the
        // server's zone unless the URL names one.
        let options = options.charset("utf8mb4").pipes_as_concat(false);
        let names_zone = Url::parse(url).is_ok_and(|url| {
            url.query_pairs().any(|(name, _)| matches!(&*name, "timezone" | "time-zone"))
        });
        Ok(if names_zone { options } else { options.timezone(None) })
    }

    fn restrict(
        connection: &mut MySqlConnection,
        timeout: Duration,
    ) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async move {
            let version: String = connection.fetch_one("SELECT VERSION()").await?.try_get(0)?;
            let limit = if version.contains("MariaDB") {
                format!("max_statement_time = {}", timeout.as_secs_f64())
            } else {
                format!("max_execution_time = {}", timeout.as_millis())
            };
            // The server also gives up on a reader that pauses, as a warm-up does.
            let pause = timeout.as_secs().max(60);
            // A server's own defaults could pin each connection to one snapshot, or cut results short.
            let settings = format!(
                "SET SESSION {limit}, net_write_timeout = {pause}, autocommit = 1, sql_select_limit = {}",
                u64::MAX
            );
            connection.execute(AssertSqlSafe(settings)).await?;
            connection.execute("SET SESSION TRANSACTION READ ONLY").await.map(drop)
        })
    }

    fn describe<'a>(
        connection: &'a mut MySqlConnection,
        statement: &'a Statement,
    ) -> BoxFuture<'a, Result<Columns>> {
        Box::pin(async move {
            let own = prepare(connection, &statement.sql).await?;
            let columns = supported(own.columns())?;
            let sent = with_twins(&statement.sql, &twins(own.columns()))?;
            prepare(connection, &sent).await.context(
                "a query that returns a TIMESTAMP or BIT is sent as a subquery. Leave out options such as SQL_NO_CACHE",
            )?;
            Ok(columns)
        })
    }

    fn rows<'a>(connection: &'a mut MySqlConnection, request: Request<'a>) -> Rows<'a> {
        let Request { statement, key, .. } = request;
        Box::pin(try_stream! {
            let own = prepare(connection, &statement.sql).await?;
            let added = twins(own.columns());
            let mut query = sqlx::query(AssertSqlSafe(with_twins(&statement.sql, &added)?));
            for binding in &statement.bindings {
                query = match (binding.key_type, &key.parts()[binding.part]) {
                    (KeyType::Integer, Part::Signed(number)) => query.bind(*number),
                    (KeyType::Integer, Part::Unsigned(number)) => query.bind(*number),
                    _ => query.bind(key.part_text(binding.part)),
                };
            }
            let mut known = None;
            for await row in query.fetch(connection) {
                let row = row?;
                let width = row.len().saturating_sub(added.len());
                let columns = known.map_or_else(|| supported(&row.columns()[..width]), Ok)?;
                yield columns.read(|index| {
                    let twin = added.iter().position(|twin| twin.of == row.column(index).name());
                    cell(&row, index, twin.map(|twin| width + twin))
                })?;
                known = Some(columns);
            }
        })
    }
}

/// Costs a round trip only the first time on each connection.
async fn prepare(connection: &mut MySqlConnection, sql: &str) -> Result<MySqlStatement> {
    Ok(connection.prepare(AssertSqlSafe(sql).into_sql_str()).await?)
}

fn supported(columns: &[MySqlColumn]) -> Result<Columns> {
    for column in columns {
        let name = column.type_info().name();
        ensure!(!matches!(name, "GEOMETRY" | "VECTOR"), unsupported(column.name(), name));
    }
    Columns::new(columns)
}

/// Only a true NULL has no bytes. The driver's `is_null` counts a zero date as well.
fn bytes_of(row: &MySqlRow, index: usize) -> Option<&[u8]> {
    <&[u8] as Decode<MySql>>::decode(row.try_get_raw(index).ok()?).ok()
}

/// `twin` is the index of this column's twin, if it has one.
fn cell(row: &MySqlRow, index: usize, twin: Option<usize>) -> Result<Cell> {
    let Some(bytes) = bytes_of(row, index) else { return Ok(Cell::Null) };
    let twin = || twin.context("its type has changed. Restart the gateway");
    let text = || String::from_utf8(bytes.to_vec());
    let signed = || row.try_get_unchecked::<i64, _>(index).map(i128::from);
    let column_type = row.column(index).type_info();
    let is_unsigned = <u64 as Type<MySql>>::compatible(column_type);
    Ok(match column_type.name() {
        "BOOLEAN" if is_unsigned => Cell::boolean(little_endian(bytes).into()),
        "BOOLEAN" => Cell::boolean(signed()?),
        "TINYINT" | "SMALLINT" | "MEDIUMINT" | "INT" | "BIGINT" => Cell::Integer(signed()?),
        name if name == "YEAR" || name.ends_with("UNSIGNED") => {
            Cell::Integer(little_endian(bytes).into())
        }
        "BIT" => Cell::Integer(row.try_get_unchecked::<u64, _>(twin()?)?.into()),
        // Through its shortest digits, so that 0.1 does not widen to 0.10000000149011612.
        "FLOAT" => Cell::Float(row.try_get_unchecked::<f32, _>(index)?.to_string().parse()?),
        "DOUBLE" => Cell::Float(row.try_get_unchecked(index)?),
        "DECIMAL" => Cell::Text(text()?),
        "JSON" => Cell::Json(RawValue::from_string(text()?)?),
        "DATE" => Cell::Text(temporal("DATE", bytes)?),
        // The zero date is no instant.
        "TIMESTAMP" if bytes == [0] => Cell::Moment(temporal("TIMESTAMP", bytes)?),
        "TIMESTAMP" => {
            let bytes =
                bytes_of(row, twin()?).context("it has no time in UTC. Cast it to DATETIME")?;
            Cell::Moment(temporal("TIMESTAMP", bytes)?)
        }
        name @ ("DATETIME" | "TIME") => Cell::Moment(temporal(name, bytes)?),
        // The name says BINARY for text under a `_bin` collation too.
        _ if <str as Type<MySql>>::compatible(column_type) => Cell::Text(text()?),
        _ => Cell::Binary(bytes.to_vec()),
    })
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// Reads the wire form, since no calendar type holds `0000-00-00` or `2024-02-00`. It is a length,
/// then the fields, without those at the end that are zero.
fn temporal(type_name: &str, bytes: &[u8]) -> Result<String> {
    let mut padded = [0; 13];
    let Some(start) = padded.get_mut(..bytes.len()) else { bail!("malformed {type_name}") };
    start.copy_from_slice(bytes);
    let field = |at: usize, length: usize| little_endian(&padded[at..at + length]);
    let clock = |days: u64, at: usize| {
        let (hours, minutes, seconds) =
            (days * 24 + field(at, 1), field(at + 1, 1), field(at + 2, 1));
        let fraction = format!(".{:06}", field(at + 3, 4));
        let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
        format!("{hours:02}:{minutes:02}:{seconds:02}{fraction}")
    };
    let date = format!("{:04}-{:02}-{:02}", field(1, 2), field(3, 1), field(4, 1));
    Ok(match type_name {
        "DATE" => date,
        "DATETIME" => format!("{date}T{}", clock(0, 5)),
        "TIMESTAMP" => format!("{date}T{}+00:00", clock(0, 5)),
        _ => format!("{}{}", if field(1, 1) == 1 { "-" } else { "" }, clock(field(2, 4), 6)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn any_bytes_are_a_time_unless_they_are_too_many() {
        fuzz::cases(10_000, |rng| {
            let (name, bytes) =
                (fuzz::pick(rng, &["DATE", "DATETIME", "TIMESTAMP", "TIME"]), fuzz::bytes(rng, 16));
            assert_eq!(temporal(name, &bytes).is_ok(), bytes.len() <= 13, "{name} {bytes:?}");
        });
    }

    #[test]
    fn any_datetime_keeps_its_fields() {
        fuzz::cases(2000, |rng| {
            let (year, micros) = (rng.u16(..10_000), rng.u32(..100_000) * 10 + rng.u32(1..10));
            let fields = [12, 31, 23, 59, 59].map(|most| rng.u8(..=most));
            let bytes = [&[11][..], &year.to_le_bytes(), &fields, &micros.to_le_bytes()].concat();
            let [month, day, hour, minute, second] = fields;
            let whole = format!("{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}");
            assert_eq!(temporal("DATETIME", &bytes).unwrap(), format!("{whole}.{micros:06}"));
            assert_eq!(temporal("DATETIME", &bytes[..8]).unwrap(), whole);
        });
    }
}
