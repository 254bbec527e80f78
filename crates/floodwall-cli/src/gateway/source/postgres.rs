//! PostgreSQL. The server writes each column as JSON, as it knows its own types best: dates
//! before Christ, `infinity`, numerics of any length and arrays of any depth.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_stream::try_stream;
use futures_util::{StreamExt, future::BoxFuture};
use serde_json::{Value, value::RawValue};
use sqlx::{
    AssertSqlSafe, Column, ConnectOptions, Connection, Either, Encode, Executor, PgConnection,
    Postgres, Row, SqlSafeStr, Statement as _, Type, TypeInfo,
    encode::IsNull,
    error::BoxDynError,
    postgres::{PgArgumentBuffer, PgConnectOptions, PgTypeInfo, PgTypeKind, types::Oid},
};
use uuid::Uuid;

use super::{
    database::{Driver, Request, Rows},
    postgres_defaults::Defaults,
    row::{Cell, Columns, unsupported},
    statement::Statement,
};
use crate::gateway::key::{KeyType, Part};

impl Driver for Postgres {
    fn options(url: &str) -> sqlx::Result<PgConnectOptions> {
        url.parse()
    }

    /// A query must mean what it means in the user's own client, so `now()::date` is the same day.
    fn connect(options: &PgConnectOptions) -> BoxFuture<'_, sqlx::Result<PgConnection>> {
        Box::pin(async move {
            let defaults = Defaults::ask(options).await;
            // If both logins fail, this one's error tells more.
            let mut connection = options.connect().await?;
            let Defaults { time_zone, date_order } = defaults?;
            let set =
                "SELECT set_config('TimeZone', $1, false), set_config('DateStyle', $2, false)";
            sqlx::query(set).bind(time_zone).bind(date_order).execute(&mut connection).await?;
            Ok(connection)
        })
    }

    fn restrict(
        connection: &mut PgConnection,
        timeout: Duration,
    ) -> BoxFuture<'_, sqlx::Result<()>> {
        let settings = format!(
            "SET default_transaction_read_only = on; SET statement_timeout = {}; \
             SET IntervalStyle = iso_8601; SET bytea_output = hex",
            timeout.as_millis().min(i32::MAX as u128)
        );
        Box::pin(async move { connection.execute(AssertSqlSafe(settings)).await.map(drop) })
    }

    fn describe<'a>(
        connection: &'a mut PgConnection,
        statement: &'a Statement,
    ) -> BoxFuture<'a, Result<Columns>> {
        Box::pin(async move { Ok(Plan::new(connection, statement).await?.columns) })
    }

    fn rows<'a>(connection: &'a mut PgConnection, request: Request<'a>) -> Rows<'a> {
        Box::pin(try_stream! {
            let plan = Plan::new(connection, request.statement).await?;
            let mut query = sqlx::query(AssertSqlSafe(plan.sql));
            for (binding, type_info) in request.statement.bindings.iter().zip(plan.parameters) {
                query = query.bind(Parameter { part: &request.key.parts()[binding.part], type_info });
            }
            let mut rows = query.fetch(&mut *connection);
            let failure = loop {
                match rows.next().await {
                    Some(Ok(row)) => yield plan.columns.read(|i| plan.forms[i].read(row.try_get(i)?))?,
                    other => break other,
                }
            };
            drop(rows);
            if let Some(Err(error)) = failure {
                // A migration may have changed the columns: describe them anew next time.
                let _ = connection.clear_cached_statements().await;
                Err(error)?;
            }
        })
    }
}

/// Where the URL leads, once `PGHOST` and its kin have filled in what it leaves out.
pub fn target(url: &str) -> Result<String> {
    let to = Postgres::options(url)?;
    let target =
        (to.get_host(), to.get_port(), to.get_username(), to.get_database(), to.get_options());
    Ok(serde_json::to_string(&target)?)
}

/// A statement, wrapped so that each column arrives as JSON.
struct Plan {
    sql: String,
    parameters: Vec<PgTypeInfo>,
    columns: Columns,
    forms: Vec<Form>,
}

impl Plan {
    /// Costs a round trip only the first time on each connection.
    async fn new(connection: &mut PgConnection, statement: &Statement) -> Result<Self> {
        // Text takes its column's type, so that `citext` compares as such and `char(n)` uses its
        // index. An integer does not, as a key too large for its column is absent, not an error.
        let declared = statement.bindings.iter().map(|binding| match binding.key_type {
            KeyType::Integer => <i64 as Type<Postgres>>::type_info(),
            _ => PgTypeInfo::with_oid(Oid(0)),
        });
        let sql = AssertSqlSafe(statement.sql.as_str()).into_sql_str();
        let prepared = connection.prepare_with(sql, &declared.collect::<Vec<_>>()).await?;
        let Some(Either::Left(parameters)) = prepared.parameters() else {
            bail!("the server did not describe its parameters")
        };
        for (binding, parameter) in statement.bindings.iter().zip(parameters) {
            let (name, _) = element(parameter);
            ensure!(
                binding.key_type == KeyType::Integer
                    || matches!(&*name, "text" | "varchar" | "char" | "citext" | "name" | "enum")
                    || (binding.key_type == KeyType::Uuid && name == "uuid"),
                "a text key stands where a value of type {name} is expected. Change the key's \
                 type, or convert it with `$1::text::{name}`"
            );
        }
        let columns = Columns::new(prepared.columns())?;
        let (mut selected, mut forms) = (Vec::new(), Vec::new());
        for column in prepared.columns() {
            let (name, brackets) = element(column.type_info());
            let (form, casts) = Form::of(&name).ok_or_else(|| unsupported(column.name(), &name))?;
            let casts: String = casts.iter().map(|cast| format!("::{cast}{brackets}")).collect();
            let quoted = column.name().replace('"', "\"\"");
            selected.push(format!("to_json(floodwall_row.\"{quoted}\"{casts})::text"));
            forms.push(form);
        }
        let (query, selected) = (&statement.sql, selected.join(", "));
        let sql = format!("SELECT {selected} FROM ({query}) AS floodwall_row");
        Ok(Self { sql, parameters: parameters.to_vec(), columns, forms })
    }
}

/// The name of the type under any domains and arrays, and `[]` if there was an array.
fn element(type_info: &PgTypeInfo) -> (String, &'static str) {
    match type_info.kind() {
        PgTypeKind::Domain(base) => element(base),
        PgTypeKind::Array(item) => (element(item).0, "[]"),
        PgTypeKind::Enum(_) => ("enum".into(), ""),
        PgTypeKind::Range(_) => ("range".into(), ""),
        _ => {
            let name = type_info.name().to_ascii_lowercase();
            // An extension's type may carry its schema.
            (name.rsplit('.').next().unwrap_or_default().to_owned(), "")
        }
    }
}

/// What is left to do to the server's JSON.
#[derive(Clone, Copy)]
enum Form {
    Plain,
    Hex,
    Verbatim,
}

impl Form {
    /// The form of a type, and the casts that it needs first.
    fn of(type_name: &str) -> Option<(Self, &'static [&'static str])> {
        Some(match type_name {
            "json" | "jsonb" => (Self::Verbatim, &[]),
            "bytea" => (Self::Hex, &[]),
            "oid" => (Self::Plain, &["int8"]),
            "money" => (Self::Plain, &["numeric", "text"]),
            "numeric" | "char" | "void" => (Self::Plain, &["text"]),
            "bool" | "int2" | "int4" | "int8" | "float4" | "float8" | "text" | "varchar"
            | "citext" | "name" | "\"char\"" | "enum" | "uuid" | "date" | "time" | "timetz"
            | "timestamp" | "timestamptz" | "interval" | "inet" | "cidr" | "macaddr"
            | "macaddr8" | "bit" | "varbit" | "xml" | "range" => (Self::Plain, &[]),
            _ => return None,
        })
    }

    fn read(self, json: Option<&str>) -> Result<Cell> {
        match (self, json) {
            (_, None) => Ok(Cell::Null),
            (Self::Verbatim, Some(json)) => Ok(Cell::Json(RawValue::from_string(json.into())?)),
            (_, Some(json)) => self.cell(serde_json::from_str(json)?),
        }
    }

    fn cell(self, value: Value) -> Result<Cell> {
        Ok(match (self, value) {
            (_, Value::Null) => Cell::Null,
            (_, Value::Bool(value)) => Cell::Bool(value),
            (_, Value::Number(number)) => match number.as_i128() {
                Some(integer) => Cell::Integer(integer),
                None => Cell::Float(number.as_f64().context("a number is out of range")?),
            },
            (Self::Hex, Value::String(text)) => {
                Cell::Binary(hex::decode(text.trim_start_matches("\\x"))?)
            }
            (_, Value::String(text)) => Cell::Text(text),
            (_, Value::Array(items)) => {
                Cell::Array(items.into_iter().map(|item| self.cell(item)).collect::<Result<_>>()?)
            }
            (_, Value::Object(_)) => bail!("its type has changed. Restart the gateway"),
        })
    }
}

/// A part of the key, as the type that the server expects.
struct Parameter<'a> {
    part: &'a Part,
    type_info: PgTypeInfo,
}

impl Type<Postgres> for Parameter<'_> {
    fn type_info() -> PgTypeInfo {
        <str as Type<Postgres>>::type_info()
    }
}

impl Encode<'_, Postgres> for Parameter<'_> {
    fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        match self.part {
            Part::Signed(number) => buffer.extend(number.to_be_bytes()),
            Part::Unsigned(number) => buffer.extend(i64::try_from(*number)?.to_be_bytes()),
            Part::Text(text) if element(&self.type_info).0 == "uuid" => {
                buffer.extend(Uuid::try_parse(text)?.as_bytes());
            }
            Part::Text(text) => buffer.extend(text.as_bytes()),
        }
        Ok(IsNull::No)
    }

    fn produces(&self) -> Option<PgTypeInfo> {
        Some(self.type_info.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn any_answer_is_refused_or_becomes_json() {
        let samples = [
            r#"[["\\x00ff", null], []]"#,
            r#"[1, -0.5e3, 9223372036854775807, "é"]"#,
            r#"{"a": true}"#,
        ];
        let mut accepted = 0;
        fuzz::cases(20_000, |rng| {
            let form = fuzz::pick(rng, &[Form::Plain, Form::Hex, Form::Verbatim]);
            let sample = fuzz::pick(rng, &samples);
            let answer =
                String::from_utf8_lossy(&fuzz::mutated(rng, sample.as_bytes())).into_owned();
            let Ok(cell) = form.read(Some(&answer)) else { return };
            let json = serde_json::to_string(&cell).unwrap();
            assert!(serde_json::from_str::<&RawValue>(&json).is_ok(), "{answer:?}");
            accepted += 1;
        });
        assert!(accepted > 200, "{accepted}");
    }

    #[test]
    fn any_bytes_and_integers_keep_their_value() {
        fuzz::cases(2000, |rng| {
            let (bytes, number) = (fuzz::bytes(rng, 8), rng.i64(..) >> rng.u8(..64));
            let cell = Form::Hex.read(Some(&format!(r#""\\x{}""#, hex::encode(&bytes))));
            assert!(matches!(cell, Ok(Cell::Binary(read)) if read == bytes), "{bytes:?}");
            let json = serde_json::to_string(&Form::Plain.read(Some(&number.to_string())).unwrap());
            assert_eq!(json.unwrap().trim_matches('"'), number.to_string());
        });
    }
}
