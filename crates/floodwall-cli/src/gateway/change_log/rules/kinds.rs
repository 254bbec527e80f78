//! How much an SQL equality says of the two values, given their types.

use crate::gateway::{
    change_log::catalog::{Column, ValueKind},
    key::KeyType,
    sql::Dialect,
};

const POSTGRES_INTEGERS: [&str; 7] =
    ["int", "integer", "smallint", "bigint", "int2", "int4", "int8"];
/// These compare alike, given one collation. PostgreSQL's padded `character` does not.
const PLAIN_TEXT: [&str; 6] = ["text", "varchar", "char", "tinytext", "mediumtext", "longtext"];

/// From the closest to the loosest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    /// One value can stand for the other in a query.
    Same,
    /// Two spellings of one text. That is enough to name a key, whose family is invalidated.
    Family,
    /// Neither can be told from the other, as when MySQL finds that `7 = '7up'`.
    Loose,
}

pub fn of_columns(a: &Column, b: &Column) -> Likeness {
    match a.kind {
        kind if kind != b.kind || kind == ValueKind::Other => Likeness::Loose,
        ValueKind::Text if comparison(a) != comparison(b) => Likeness::Family,
        _ => Likeness::Same,
    }
}

/// Whether the one key that equals a value of this kind can be told from the value.
pub fn holds_key(kind: ValueKind, key_type: KeyType) -> bool {
    matches!(
        (key_type, kind),
        (KeyType::Integer, ValueKind::Integer)
            | (KeyType::Text | KeyType::Lowercase, ValueKind::Text)
            | (KeyType::Uuid, ValueKind::Uuid | ValueKind::Text | ValueKind::Binary)
            | (KeyType::Date, ValueKind::Date)
            | (KeyType::Binary, ValueKind::Binary)
    )
}

/// Whether a cast to `target` leaves every key as it is. MySQL's casts of integers wrap around.
pub fn cast_keeps_key(key_type: KeyType, target: &str, dialect: Dialect) -> bool {
    let is_text = match dialect {
        Dialect::Postgres => is_postgres_text(target) || target == "citext",
        _ => target == "char",
    };
    match key_type {
        KeyType::Integer => dialect == Dialect::Postgres && POSTGRES_INTEGERS.contains(&target),
        KeyType::Text | KeyType::Lowercase => is_text,
        KeyType::Uuid => is_text || target == "uuid",
        KeyType::Date => target == "date",
        KeyType::Binary => target == "bytea" || target == "binary",
        KeyType::Time | KeyType::Timestamp => false,
    }
}

/// How a column is like its cast to `target`. PostgreSQL writes such casts into its views.
pub fn of_cast(column: &Column, target: &str, dialect: Dialect) -> Likeness {
    match column.kind {
        _ if dialect != Dialect::Postgres => Likeness::Loose,
        ValueKind::Integer if POSTGRES_INTEGERS.contains(&target) => Likeness::Same,
        ValueKind::Text if is_postgres_text(target) => match comparison(column).first() {
            Some(name) if name == "text" => Likeness::Same,
            _ => Likeness::Family,
        },
        _ => Likeness::Loose,
    }
}

fn is_postgres_text(target: &str) -> bool {
    matches!(target, "text" | "varchar" | "character varying")
}

/// The words of a text column's type and collation that bear on how it compares.
fn comparison(column: &Column) -> Vec<String> {
    let declared = column.declared.replacen("character varying", "text", 1);
    let without_length = match declared.split_once('(').zip(declared.split_once(')')) {
        Some(((before, _), (_, after))) => format!("{before}{after}"),
        None => declared.clone(),
    };
    let word = |word| if PLAIN_TEXT.contains(&word) { "text" } else { word }.to_owned();
    without_length.split_whitespace().map(word).collect()
}
