//! MySQL and MariaDB.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use async_stream::try_stream;
use futures_util::future::BoxFuture;
use serde_json::value::RawValue;
use sqlx::{
    AssertSqlSafe, Column, Decode, Executor, MySql, MySqlConnection, Row, SqlSafeStr,
    Statement as _, Type, TypeInfo,
    mysql::{MySqlColumn, MySqlConnectOptions, MySqlRow},
};

use super::{
    database::{Driver, Request, Rows},
    row::{Cell, Columns, unsupported},
    statement::Statement,
};
use crate::gateway::key::{KeyType, Part};

impl Driver for MySql {
    fn options(url: &str) -> sqlx::Result<MySqlConnectOptions> {
        let options: MySqlConnectOptions = url.parse()?;
        // A query must mean what it means in the user's own client, where `||` is OR.
        Ok(options.charset("utf8mb4").timezone("+00:00".to_owned()).pipes_as_concat(false))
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

    fn caveat(connection: &mut MySqlConnection) -> BoxFuture<'_, Result<Option<&'static str>>> {
        let is_utc = "SELECT (CONVERT_TZ('2024-01-01', '+00:00', @@global.time_zone) = '2024-01-01' \
                      AND CONVERT_TZ('2024-07-01', '+00:00', @@global.time_zone) = '2024-07-01') IS TRUE";
        let caveat = "the server's time zone is not UTC, and the gateway's sessions are. To compare a \
                      DATETIME with the time, write CONVERT_TZ(NOW(), '+00:00', @@global.time_zone)";
        Box::pin(async move {
            let is_utc: bool = connection.fetch_one(is_utc).await?.try_get(0)?;
            Ok((!is_utc).then_some(caveat))
        })
    }

    fn describe<'a>(
        connection: &'a mut MySqlConnection,
        statement: &'a Statement,
    ) -> BoxFuture<'a, Result<Columns>> {
        let sql = AssertSqlSafe(statement.sql.as_str()).into_sql_str();
        Box::pin(async move { supported(connection.prepare(sql).await?.columns()) })
    }

    fn rows<'a>(connection: &'a mut MySqlConnection, request: Request<'a>) -> Rows<'a> {
        let mut query = sqlx::query(AssertSqlSafe(request.statement.sql.as_str()));
        for binding in &request.statement.bindings {
            query = match (binding.key_type, &request.key.parts()[binding.part]) {
                (KeyType::Integer, Part::Signed(number)) => query.bind(*number),
                (KeyType::Integer, Part::Unsigned(number)) => query.bind(*number),
                _ => query.bind(request.key.part_text(binding.part)),
            };
        }
        Box::pin(try_stream! {
            let mut known = None;
            for await row in query.fetch(connection) {
                let row = row?;
                let columns = known.map_or_else(|| supported(row.columns()), Ok)?;
                yield columns.read(|index| cell(&row, index))?;
                known = Some(columns);
            }
        })
    }
}

fn supported(columns: &[MySqlColumn]) -> Result<Columns> {
    for column in columns {
        let name = column.type_info().name();
        ensure!(!matches!(name, "GEOMETRY" | "VECTOR"), unsupported(column.name(), name));
        // MariaDB sends such a value as digits. Only a flag tells, and sqlx shows flags nowhere else.
        let is_computed_bit =
            name == "BIT" && format!("{:?}", column.type_info()).contains("BINARY");
        ensure!(
            !is_computed_bit,
            "column `{}` is a computed BIT, whose bytes are ambiguous. Add `+ 0` to it",
            column.name()
        );
    }
    Columns::new(columns)
}

fn cell(row: &MySqlRow, index: usize) -> Result<Cell> {
    // Only a true NULL has no bytes. The driver's `is_null` counts a zero date as well.
    let Ok(bytes) = <&[u8] as Decode<MySql>>::decode(row.try_get_raw(index)?) else {
        return Ok(Cell::Null);
    };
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
        "BIT" => Cell::Integer(row.try_get_unchecked::<u64, _>(index)?.into()),
        // Through its shortest digits, so that 0.1 does not widen to 0.10000000149011612.
        "FLOAT" => Cell::Float(row.try_get_unchecked::<f32, _>(index)?.to_string().parse()?),
        "DOUBLE" => Cell::Float(row.try_get_unchecked(index)?),
        "DECIMAL" => Cell::Text(text()?),
        "JSON" => Cell::Json(RawValue::from_string(text()?)?),
        "DATE" => Cell::Text(temporal("DATE", bytes)?),
        name @ ("DATETIME" | "TIMESTAMP" | "TIME") => Cell::Moment(temporal(name, bytes)?),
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
