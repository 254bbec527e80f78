//! A column's value as a part of a key, or as an argument of a reverse query.

use base64::{Engine, prelude::BASE64_STANDARD};
use uuid::Uuid;

use crate::gateway::{
    change_log::catalog::ValueKind,
    database::{Argument, Cell},
    key::{KeyType, Part},
    sql::Dialect,
};

/// Past this, numbers that differ can be equal as doubles, which is how MySQL compares one with text.
const MAX_EXACT_DOUBLE: u64 = 1 << 53;

/// There is no telling which keys a value equals.
#[derive(Debug, PartialEq)]
pub struct InDoubt;

/// The part that a request for this value would have. `None` if no request can name it.
pub fn part_of(
    value: &[u8],
    kind: ValueKind,
    key_type: KeyType,
    dialect: Dialect,
) -> Result<Option<Part>, InDoubt> {
    use KeyType as Key;
    let text = str::from_utf8(value);
    let folded = |text: &str| key_type.fold(text).ok();
    match (kind, key_type, text) {
        (ValueKind::Binary, Key::Binary, _) => Ok(Some(Part::Text(BASE64_STANDARD.encode(value)))),
        (ValueKind::Binary, Key::Uuid, _) => Ok(match Uuid::from_slice(value) {
            Ok(uuid) => folded(&uuid.to_string()),
            Err(_) => text.ok().and_then(folded),
        }),
        // PostgreSQL reads escapes in the text, so the bytes have other spellings there.
        (ValueKind::Binary, Key::Text | Key::Lowercase, _) if dialect != Dialect::Postgres => {
            Ok(text.ok().and_then(folded))
        }
        (ValueKind::Binary | ValueKind::Other, ..) | (.., Err(_)) => Err(InDoubt),
        (_, Key::Text | Key::Lowercase, Ok(text))
        | (ValueKind::Integer, Key::Integer, Ok(text))
        | (ValueKind::Uuid, Key::Uuid, Ok(text))
        | (ValueKind::Date, Key::Date, Ok(text)) => Ok(folded(text)),
        // A collation may ignore padding, and accents.
        (ValueKind::Text, Key::Uuid | Key::Date, Ok(text)) if text.is_ascii() => {
            Ok(folded(text.trim()))
        }
        (ValueKind::Text, Key::Integer, Ok(text)) => match folded(text.trim()) {
            Some(Part::Signed(number)) if number.unsigned_abs() < MAX_EXACT_DOUBLE => {
                Ok(Some(Part::Signed(number)))
            }
            // It takes `7abc` for 7, and `abc` for 0.
            _ if dialect == Dialect::MySql => Err(InDoubt),
            None if text.contains(|c: char| c.is_ascii_digit()) => Err(InDoubt),
            part => Ok(part),
        },
        _ => Err(InDoubt),
    }
}

/// The same, for what a query has returned.
pub fn part_in(cell: &Cell, key_type: KeyType, dialect: Dialect) -> Result<Option<Part>, InDoubt> {
    let of_number = |number: i128| {
        part_of(number.to_string().as_bytes(), ValueKind::Integer, key_type, dialect)
    };
    match cell {
        Cell::Null => Ok(None),
        Cell::Integer(number) => of_number(*number),
        Cell::Bool(value) if dialect != Dialect::Postgres => of_number((*value).into()),
        Cell::Text(text) => part_of(text.as_bytes(), ValueKind::Text, key_type, dialect),
        Cell::Binary(bytes) => part_of(bytes, ValueKind::Binary, key_type, dialect),
        _ => Err(InDoubt),
    }
}

pub fn argument_of(value: &[u8], kind: ValueKind) -> Result<Argument, InDoubt> {
    match (kind, str::from_utf8(value)) {
        (ValueKind::Binary, _) => Ok(Argument::Bytes(value.into())),
        (ValueKind::Integer, Ok(text)) => (text.parse().map(Argument::Signed))
            .or_else(|_| text.parse().map(Argument::Unsigned))
            .map_err(|_| InDoubt),
        (ValueKind::Text | ValueKind::Uuid | ValueKind::Date, Ok(text)) => {
            Ok(Argument::Text(text.into()))
        }
        _ => Err(InDoubt),
    }
}

/// A `CHAR` column is logged with its padding, which a join with other text ignores.
pub fn without_padding(arguments: &[Argument]) -> Option<Vec<Argument>> {
    let is_padded = |it: &Argument| matches!(it, Argument::Text(text) if text.ends_with(' '));
    let trimmed = |argument: &Argument| match argument {
        Argument::Text(text) => Argument::Text(text.trim_end_matches(' ').into()),
        other => other.clone(),
    };
    arguments.iter().any(is_padded).then(|| arguments.iter().map(trimmed).collect())
}
