//! Rows, and the JSON form of their values.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Context, Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

/// Past this, a reader that holds numbers as doubles, as JavaScript does, would round.
const MAX_SAFE_INTEGER: u128 = (1 << 53) - 1;

#[derive(Clone)]
pub enum Cell {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    Binary(Vec<u8>),
    Array(Vec<Cell>),
    /// Passed on as the database wrote it, so that its numbers keep every digit.
    Json(Box<RawValue>),
}

impl Cell {
    /// A `BOOLEAN` in MySQL or SQLite is an integer column, and may hold 2.
    pub fn boolean(value: i128) -> Self {
        if matches!(value, 0 | 1) { Self::Bool(value == 1) } else { Self::Integer(value) }
    }
}

impl Serialize for Cell {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => out.serialize_unit(),
            Self::Bool(value) => value.serialize(out),
            Self::Integer(value) if value.unsigned_abs() > MAX_SAFE_INTEGER => {
                out.collect_str(value)
            }
            Self::Integer(value) => value.serialize(out),
            Self::Float(value) if value.is_finite() => value.serialize(out),
            Self::Float(f64::INFINITY) => "Infinity".serialize(out),
            Self::Float(f64::NEG_INFINITY) => "-Infinity".serialize(out),
            Self::Float(_) => "NaN".serialize(out),
            Self::Text(text) => text.serialize(out),
            Self::Binary(bytes) => BASE64_STANDARD.encode(bytes).serialize(out),
            Self::Array(cells) => cells.serialize(out),
            Self::Json(json) => json.serialize(out),
        }
    }
}

/// The names of a result's columns, which are distinct.
#[derive(Clone)]
pub struct Columns(Arc<[String]>);

impl Columns {
    pub fn new(names: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let names: Arc<[String]> = names.into_iter().map(Into::into).collect();
        let mut seen = HashSet::with_capacity(names.len());
        if let Some(twice) = names.iter().find(|name| !seen.insert(*name)) {
            bail!("two columns are named `{twice}`. Rename one with AS");
        }
        Ok(Self(names))
    }

    pub fn names(&self) -> &[String] {
        &self.0
    }

    /// Reads each column of one row by its index.
    pub fn read(&self, mut cell: impl FnMut(usize) -> Result<Cell>) -> Result<Row> {
        let mut cells = Vec::with_capacity(self.0.len());
        for (index, name) in self.0.iter().enumerate() {
            cells.push(cell(index).with_context(|| format!("column `{name}`"))?);
        }
        Ok(Row { cells, columns: self.clone() })
    }
}

pub struct Row {
    columns: Columns,
    pub cells: Vec<Cell>,
}

impl Row {
    pub fn columns(&self) -> &Columns {
        &self.columns
    }
}

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.columns.0.iter().zip(&self.cells))
    }
}
