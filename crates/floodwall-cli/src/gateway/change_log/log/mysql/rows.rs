//! Reads table maps and row events.
//!
//! The driver's reader gets `MEDIUMINT` and unsigned numbers wrong, knows none of MariaDB's
//! compression, and builds values that are not needed. Here a value is a slice until it is spelled.

use std::{io::Read, sync::Arc};

use flate2::read::ZlibDecoder;

use super::{
    columns::{Spelling, unsigned},
    tables::{Described, DescribedColumn, Storage},
};
use crate::gateway::change_log::{
    catalog::TableName,
    event::{Field, LoggedTable, RowChange},
};

const MAX_INFLATED_BYTES: u64 = 64 << 20;

/// Every method gives `None` if the bytes end too soon.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub fn number(&mut self, bytes: usize) -> Option<usize> {
        unsigned(self.take(bytes)?)?.try_into().ok()
    }

    fn packed_number(&mut self) -> Option<usize> {
        match self.number(1)? {
            252 => self.number(2),
            253 => self.number(3),
            254 => self.number(8),
            small => Some(small),
        }
    }

    /// Bytes that follow their count, which takes `prefix` bytes.
    fn counted(&mut self, prefix: usize) -> Option<&'a [u8]> {
        let count = self.number(prefix)?;
        self.take(count)
    }

    /// The rest, as MariaDB's `log_bin_compress` writes it.
    pub fn inflate(&mut self) -> Option<Vec<u8>> {
        let prefix = self.number(1)? & 7;
        let size = self.take(prefix)?.iter().fold(0, |size, &byte| size << 8 | usize::from(byte));
        let mut whole = Vec::new();
        ZlibDecoder::new(self.0).take(MAX_INFLATED_BYTES).read_to_end(&mut whole).ok()?;
        (whole.len() == size).then_some(whole)
    }
}

fn is_set(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}

/// Comes before a statement's rows, and gives their table a number.
pub struct TableMap<'a> {
    pub id: usize,
    pub schema: &'a [u8],
    pub name: &'a [u8],
    columns: &'a [u8],
}

impl<'a> TableMap<'a> {
    pub fn read(event: &'a [u8]) -> Option<Self> {
        let mut event = Reader(event);
        let (id, _flags) = (event.number(6)?, event.take(2)?);
        let (schema, _, name, _) =
            (event.counted(1)?, event.take(1)?, event.counted(1)?, event.take(1)?);
        Some(Self { id, schema, name, columns: event.0 })
    }

    fn stored(&self) -> Option<Vec<Stored>> {
        let mut event = Reader(self.columns);
        let count = event.packed_number()?;
        let (types, size) = (event.take(count)?, event.packed_number()?);
        let mut metadata = Reader(event.take(size)?);
        let stored = types.iter().map(|&code| Stored::read(code, &mut metadata));
        stored.collect::<Option<_>>().filter(|_| metadata.0.is_empty())
    }
}

/// How the log holds a column's values.
#[derive(Clone, Copy, PartialEq)]
enum Stored {
    Integer(usize),
    Enum(usize),
    Date,
    /// Any other type of a fixed size.
    Fixed(usize),
    /// Text or bytes, after a count of this size.
    String(usize),
    Json(usize),
    /// Any other type whose values follow a count.
    Counted(usize),
}

impl Stored {
    /// The codes are those of `enum_field_types`.
    fn read(code: u8, metadata: &mut Reader) -> Option<Self> {
        let prefix = |most_bytes| if most_bytes > 255 { 2 } else { 1 };
        let decimal = |digits: usize| digits / 9 * 4 + [0, 1, 1, 2, 2, 3, 3, 4, 4][digits % 9];
        Some(match code {
            1 | 2 => Self::Integer(code.into()),
            9 => Self::Integer(3),
            3 => Self::Integer(4),
            8 => Self::Integer(8),
            10 | 14 => Self::Date,
            // FLOAT and DOUBLE, then YEAR, then the old TIME, TIMESTAMP and DATETIME.
            4 | 5 => Self::Fixed(metadata.number(1)?),
            13 => Self::Fixed(1),
            11 => Self::Fixed(3),
            7 => Self::Fixed(4),
            12 => Self::Fixed(8),
            // TIMESTAMP, DATETIME and TIME, with fractions of a second.
            17..=19 => {
                Self::Fixed([4, 5, 3][usize::from(code - 17)] + metadata.number(1)?.div_ceil(2))
            }
            // BIT, then DECIMAL.
            16 => Self::Fixed(metadata.number(1)?.min(1) + metadata.number(1)?),
            246 => {
                let (digits, scale) = (metadata.number(1)?, metadata.number(1)?);
                Self::Fixed(decimal(digits.checked_sub(scale)?) + decimal(scale))
            }
            // VARCHAR, then BLOB and TEXT.
            15 => Self::String(prefix(metadata.number(2)?)),
            252 => Self::String(metadata.number(1)?),
            245 => Self::Json(metadata.number(1)?),
            // MariaDB's compressed VARCHAR, then its compressed BLOB, VECTOR and GEOMETRY.
            141 => Self::Counted(prefix(metadata.number(2)?)),
            140 | 242 | 255 => Self::Counted(metadata.number(1)?),
            // ENUM, SET and CHAR. A CHAR of over 255 bytes keeps part of its size in the first byte.
            254 => match (metadata.number(1)?, metadata.number(1)?) {
                (247, size) => Self::Enum(size),
                (248, size) => Self::Fixed(size),
                (254, _) => Self::String(1),
                _ => Self::String(2),
            },
            _ => return None,
        })
    }

    fn fits(self, column: &DescribedColumn) -> bool {
        match column.spelling {
            Spelling::Integer { .. } => matches!(self, Self::Integer(_)),
            Spelling::Enum(_) => matches!(self, Self::Enum(_)),
            Spelling::Date => self == Self::Date,
            Spelling::Text(_) | Spelling::Binary { .. } | Spelling::Uuid => {
                matches!(self, Self::String(_))
            }
            // The log does not give the size of MariaDB's first kind of fractional times.
            Spelling::Other => !column.declared.contains(") /* mariadb-5.3"),
        }
    }

    fn take<'a>(self, row: &mut Reader<'a>) -> Option<&'a [u8]> {
        match self {
            Self::Date => row.take(3),
            Self::Integer(size) | Self::Enum(size) | Self::Fixed(size) => row.take(size),
            Self::String(prefix) | Self::Json(prefix) | Self::Counted(prefix) => {
                row.counted(prefix)
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Logged<'a> {
    Absent,
    Null,
    Value(&'a [u8]),
}

/// The form of a row event.
#[derive(Clone, Copy)]
pub struct RowsKind {
    has_old: bool,
    has_new: bool,
    has_extra_header: bool,
    is_compressed: bool,
    /// A JSON value may be given as the edits that were made to it.
    is_partial: bool,
}

impl RowsKind {
    pub fn of(event_type: u8) -> Option<Self> {
        // Each run of three is an insert, an update and a delete.
        let action = match event_type {
            23..=25 => event_type - 23,
            30..=32 => event_type - 30,
            39 => 1,
            166..=171 => (event_type - 166) % 3,
            _ => return None,
        };
        Some(Self {
            has_old: action != 0,
            has_new: action != 2,
            has_extra_header: matches!(event_type, 30..=39 | 169..),
            is_compressed: event_type >= 166,
            is_partial: event_type == 39,
        })
    }
}

/// A table map, with the names and types that the catalog gives its columns.
pub struct Layout {
    table: Arc<LoggedTable>,
    stored: Vec<Stored>,
    columns: Vec<DescribedColumn>,
    /// MariaDB logs a delete from a system-versioned table as an update of a hidden column.
    is_versioned: bool,
}

impl Layout {
    /// `None` if the two disagree. A table that the user may not see has no known column.
    pub fn new(name: TableName, map: &TableMap, described: Option<&Described>) -> Option<Self> {
        let stored = map.stored()?;
        let mut columns = described.map(|table| table.columns.clone()).unwrap_or_default();
        let fits =
            |column: &DescribedColumn| stored.get(column.index).is_some_and(|s| s.fits(column));
        if !columns.iter().all(fits) {
            return None;
        }
        columns.retain(|column| column.storage != Storage::Virtual);
        let names = columns.iter().map(|column| column.name.clone()).collect();
        let is_versioned = described.is_some_and(|table| table.kind == "SYSTEM VERSIONED");
        Some(Self {
            table: Arc::new(LoggedTable { name, columns: names }),
            stored,
            columns,
            is_versioned,
        })
    }

    pub fn name(&self) -> &TableName {
        &self.table.name
    }

    /// `event` starts after the table's number. `None` if not all its rows could be read.
    pub fn read(
        &self,
        kind: RowsKind,
        mut event: Reader,
        mut give: impl FnMut(RowChange),
    ) -> Option<()> {
        let _flags = event.take(2)?;
        if kind.has_extra_header {
            let size = event.number(2)?;
            event.take(size.checked_sub(2)?)?;
        }
        let count = event.packed_number().filter(|count| *count == self.stored.len())?;
        let in_old = if kind.has_old { event.take(count.div_ceil(8))? } else { &[] };
        let in_new = if kind.has_new { event.take(count.div_ceil(8))? } else { &[] };
        let inflated = if kind.is_compressed { Some(event.inflate()?) } else { None };
        let mut rows = Reader(inflated.as_deref().unwrap_or(event.0));
        let (mut old, mut new) = (Vec::with_capacity(count), Vec::with_capacity(count));
        loop {
            let left = rows.0.len();
            self.read_image(&mut rows, in_old, &mut old)?;
            if kind.is_partial && rows.packed_number()? & 1 == 1 {
                let documents =
                    self.stored.iter().filter(|stored| matches!(stored, Stored::Json(_)));
                rows.take(documents.count().div_ceil(8))?;
            }
            self.read_image(&mut rows, in_new, &mut new)?;
            let change = |old, new| RowChange { table: self.table.clone(), old, new };
            if kind.has_old && kind.has_new {
                let (old, new) = self.updated(&old, &new);
                if self.is_versioned {
                    let unknown =
                        |field| if field == Field::Unchanged { Field::Unknown } else { field };
                    give(change(Some(old.into_iter().map(unknown).collect()), None));
                    give(change(None, Some(new.into_iter().map(unknown).collect())));
                } else {
                    give(change(Some(old), Some(new)));
                }
            } else {
                let fields = |image: &[Logged]| {
                    self.columns.iter().map(|column| field(column, image[column.index])).collect()
                };
                give(change(
                    kind.has_old.then(|| fields(&old)),
                    kind.has_new.then(|| fields(&new)),
                ));
            }
            // An insert of nothing but defaults can have no bytes at all.
            if rows.0.is_empty() || rows.0.len() == left {
                return rows.0.is_empty().then_some(());
            }
        }
    }

    /// Only the columns that are `present` have a value, or a bit that says NULL.
    fn read_image<'a>(
        &self,
        rows: &mut Reader<'a>,
        present: &[u8],
        image: &mut Vec<Logged<'a>>,
    ) -> Option<()> {
        image.clear();
        image.resize(self.stored.len(), Logged::Absent);
        let columns = (0..self.stored.len()).filter(|&index| is_set(present, index));
        let nulls = rows.take(columns.clone().count().div_ceil(8))?;
        for (nth, index) in columns.enumerate() {
            image[index] = if is_set(nulls, nth) {
                Logged::Null
            } else {
                Logged::Value(self.stored[index].take(rows)?)
            };
        }
        Some(())
    }

    fn updated(&self, old: &[Logged], new: &[Logged]) -> (Vec<Field>, Vec<Field>) {
        let both = self.columns.iter().map(|column| {
            let (old, new) = (old[column.index], new[column.index]);
            // A partial row leaves out what was not set, which `REPLACE` resets to its default.
            let is_same = if new == Logged::Absent {
                column.storage == Storage::Plain && column.is_primary && !column.has_default
            } else {
                old == new
            };
            match field(column, old) {
                Field::Unknown if is_same => (Field::Unchanged, Field::Unchanged),
                old if is_same => (old.clone(), old),
                old => (old, field(column, new)),
            }
        });
        both.unzip()
    }
}

fn field(column: &DescribedColumn, logged: Logged) -> Field {
    match logged {
        Logged::Absent => Field::Unknown,
        Logged::Null => Field::Null,
        Logged::Value(bytes) => column.spelling.spell(bytes).map_or(Field::Unknown, Field::Value),
    }
}
