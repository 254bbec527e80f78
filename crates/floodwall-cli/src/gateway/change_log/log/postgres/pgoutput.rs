//! Version 1 of the `pgoutput` format. A message is decoded as it arrives, since one may be a
//! gigabyte long.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, bail};
use tokio::io::{self, AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use super::visibility::Lsn;
use crate::gateway::change_log::{
    catalog::TableName,
    event::{Cause, Field, LoggedTable, RowChange},
};

/// A longer value is no key, and is skipped.
const MAX_VALUE_BYTES: u32 = 16 << 10;
const BYTEA: u32 = 17;
const CHAR: u32 = 1042;

pub enum Message {
    Begin {
        xid: u32,
    },
    Row(RowChange),
    Doubt(Option<Vec<TableName>>, Cause),
    Commit {
        end: Lsn,
    },
    /// It describes what follows.
    Preamble,
}

#[derive(Default)]
pub struct Decoder {
    layouts: HashMap<u32, Layout>,
    bytea_domains: Vec<u32>,
}

struct Layout {
    table: Arc<LoggedTable>,
    columns: Vec<ColumnLayout>,
    has_full_identity: bool,
}

struct ColumnLayout {
    is_identity: bool,
    spelling: Spelling,
}

enum Spelling {
    Plain,
    Hex,
    Padded,
}

pub trait Input: AsyncBufRead + Unpin + Send {}
impl<T: AsyncBufRead + Unpin + Send> Input for T {}

impl Decoder {
    /// It may leave the end of the message unread.
    pub async fn decode(&mut self, input: &mut impl Input) -> Result<Message> {
        Ok(match input.read_u8().await? {
            b'B' => {
                input.read_exact(&mut [0; 16]).await?;
                Message::Begin { xid: input.read_u32().await? }
            }
            b'C' => {
                input.read_exact(&mut [0; 9]).await?;
                Message::Commit { end: input.read_u64().await? }
            }
            action @ (b'I' | b'U' | b'D') => {
                Message::Row(self.layout(input.read_u32().await?)?.read_row(action, input).await?)
            }
            b'T' => {
                let (count, _options) = (input.read_u32().await?, input.read_u8().await?);
                let mut tables = Vec::new();
                for _ in 0..count {
                    tables.push(self.layout(input.read_u32().await?)?.table.name.clone());
                }
                Message::Doubt(Some(tables), Cause::Truncate)
            }
            b'R' => {
                let (oid, layout) = (input.read_u32().await?, self.read_layout(input).await?);
                self.layouts.insert(oid, layout);
                Message::Preamble
            }
            // A domain comes with the name of its base type. The system's schema has no name.
            b'Y' => {
                let oid = input.read_u32().await?;
                let (schema, name) = (read_name(input).await?, read_name(input).await?);
                self.bytea_domains.retain(|&known| known != oid);
                self.bytea_domains.extend((schema.is_empty() && name == "bytea").then_some(oid));
                Message::Preamble
            }
            // The server that a replicated transaction came from.
            b'O' => Message::Preamble,
            _ => Message::Doubt(None, Cause::UnknownEvent),
        })
    }

    fn layout(&self, oid: u32) -> Result<&Layout> {
        self.layouts.get(&oid).context("the change log has a row of a table it has not described")
    }

    async fn read_layout(&self, input: &mut impl Input) -> Result<Layout> {
        let name = TableName { schema: read_name(input).await?, name: read_name(input).await? };
        let has_full_identity = input.read_u8().await? == b'f';
        let (mut names, mut columns) = (Vec::new(), Vec::new());
        for _ in 0..input.read_u16().await? {
            let is_identity = input.read_u8().await? & 1 == 1;
            names.push(read_name(input).await?);
            let spelling = match (input.read_u32().await?, input.read_i32().await?) {
                (oid, _) if oid == BYTEA || self.bytea_domains.contains(&oid) => Spelling::Hex,
                (CHAR, 0..) => Spelling::Padded,
                _ => Spelling::Plain,
            };
            columns.push(ColumnLayout { is_identity, spelling });
        }
        let table = Arc::new(LoggedTable { name, columns: names });
        Ok(Layout { table, columns, has_full_identity })
    }
}

impl Layout {
    async fn read_row(&self, action: u8, input: &mut impl Input) -> Result<RowChange> {
        let table = self.table.clone();
        let mut old = None;
        if input.read_u8().await? != b'N' {
            let mut fields = self.read_fields(input).await?;
            // The columns outside the identity come as NULL.
            for (field, column) in fields.iter_mut().zip(&self.columns) {
                if !column.is_identity {
                    *field = Field::Unknown;
                }
            }
            old = Some(fields);
            if action == b'D' {
                return Ok(RowChange { table, old, new: None });
            }
            input.read_u8().await?;
        }
        let mut new = self.read_fields(input).await?;
        if action == b'U' {
            let old = old.get_or_insert_with(|| self.unchanged_identity(&new));
            for (old, new) in old.iter_mut().zip(&mut new) {
                match (&*old, &*new) {
                    (Field::Value(_), Field::Unchanged) => *new = old.clone(),
                    (_, Field::Unchanged) => *old = Field::Unchanged,
                    _ => {}
                }
            }
        }
        Ok(RowChange { table, old, new: Some(new) })
    }

    /// The old row of an update that comes with none, which means that its identity is as before.
    fn unchanged_identity(&self, new: &[Field]) -> Vec<Field> {
        let old = |(field, column): (&Field, &ColumnLayout)| {
            if column.is_identity && !self.has_full_identity {
                field.clone()
            } else {
                Field::Unknown
            }
        };
        new.iter().zip(&self.columns).map(old).collect()
    }

    async fn read_fields(&self, input: &mut impl Input) -> Result<Vec<Field>> {
        if usize::from(input.read_u16().await?) != self.columns.len() {
            bail!("the change log has a row that does not fit {}", self.table.name);
        }
        let mut fields = Vec::with_capacity(self.columns.len());
        for column in &self.columns {
            fields.push(match input.read_u8().await? {
                b'n' => Field::Null,
                b'u' => Field::Unchanged,
                b't' => read_value(&column.spelling, input).await?,
                _ => bail!("the change log has a value of an unknown form in {}", self.table.name),
            });
        }
        Ok(fields)
    }
}

async fn read_value(spelling: &Spelling, input: &mut impl Input) -> Result<Field> {
    let length = input.read_u32().await?;
    if length > MAX_VALUE_BYTES {
        io::copy_buf(&mut input.take(length.into()), &mut io::sink()).await?;
        return Ok(Field::Unknown);
    }
    let mut value = vec![0; length as usize];
    input.read_exact(&mut value).await?;
    match spelling {
        Spelling::Plain => {}
        Spelling::Hex => value = hex::decode(value.get(2..).unwrap_or_default())?,
        Spelling::Padded => while value.pop_if(|last| *last == b' ').is_some() {},
    }
    Ok(Field::Value(value.into()))
}

async fn read_name(input: &mut impl Input) -> Result<String> {
    let mut name = Vec::new();
    input.take(MAX_VALUE_BYTES.into()).read_until(0, &mut name).await?;
    name.pop();
    Ok(String::from_utf8(name)?)
}
