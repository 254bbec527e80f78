//! What a column's declared type means for the bytes that the binlog has for it.

use bytes::Bytes;
use encoding_rs::{Encoding, ISO_8859_2, KOI8_R, UTF_16BE, UTF_16LE, WINDOWS_1251, WINDOWS_1252};

use crate::gateway::change_log::catalog::ValueKind;

/// No key is made from a longer value, so it is only compared.
const MAX_VALUE_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub enum Spelling {
    /// The log does not say which integers are unsigned.
    Integer {
        is_signed: bool,
    },
    Text(Charset),
    /// The log has an index into the labels, from 1.
    Enum(Vec<Option<Bytes>>),
    /// The log drops the zeros at the end of a `BINARY(n)`.
    Binary {
        padded_to: usize,
    },
    Uuid,
    Date,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Charset {
    Utf8,
    Utf32,
    Encoded(&'static Encoding),
    /// The server's own table for it may differ from ours outside ASCII.
    Unfamiliar,
}

impl Spelling {
    /// From `DATA_TYPE`, `COLUMN_TYPE` and `CHARACTER_SET_NAME`.
    pub fn of(data_type: &str, column_type: &str, charset: &str) -> Self {
        let size = || column_type.split(['(', ')']).nth(1)?.parse().ok();
        match data_type {
            "enum" => Self::Enum(labels(column_type)),
            _ if column_type.contains("COMPRESSED") || charset == "swe7" => Self::Other,
            "tinyint" | "smallint" | "mediumint" | "int" | "bigint" => {
                Self::Integer { is_signed: !column_type.contains("unsigned") }
            }
            "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => {
                Self::Text(match charset {
                    "utf8" | "utf8mb3" | "utf8mb4" => Charset::Utf8,
                    "utf32" => Charset::Utf32,
                    "utf16" | "ucs2" => Charset::Encoded(UTF_16BE),
                    "utf16le" => Charset::Encoded(UTF_16LE),
                    "latin1" => Charset::Encoded(WINDOWS_1252),
                    "latin2" => Charset::Encoded(ISO_8859_2),
                    "cp1251" => Charset::Encoded(WINDOWS_1251),
                    "koi8r" => Charset::Encoded(KOI8_R),
                    _ => Charset::Unfamiliar,
                })
            }
            "binary" => Self::Binary { padded_to: size().unwrap_or(0) },
            "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => {
                Self::Binary { padded_to: 0 }
            }
            "uuid" => Self::Uuid,
            "date" => Self::Date,
            _ => Self::Other,
        }
    }

    pub fn kind(&self) -> ValueKind {
        match self {
            Self::Integer { .. } => ValueKind::Integer,
            Self::Text(_) | Self::Enum(_) => ValueKind::Text,
            Self::Binary { .. } => ValueKind::Binary,
            Self::Uuid => ValueKind::Uuid,
            Self::Date => ValueKind::Date,
            Self::Other => ValueKind::Other,
        }
    }

    /// The value as its kind is spelled, if that is known for sure.
    pub fn spell(&self, logged: &[u8]) -> Option<Bytes> {
        if logged.len() > MAX_VALUE_BYTES {
            return None;
        }
        let padded = |size: usize| {
            let mut bytes = logged.to_vec();
            bytes.resize(size.max(logged.len()), 0);
            bytes
        };
        Some(match self {
            Self::Integer { is_signed: false } => {
                Bytes::copy_from_slice(itoa::Buffer::new().format(unsigned(logged)?).as_bytes())
            }
            Self::Integer { is_signed: true } => {
                let spare = 64_u32.checked_sub(8 * logged.len() as u32)?;
                let number = unsigned(logged)?.checked_shl(spare)?.cast_signed() >> spare;
                Bytes::copy_from_slice(itoa::Buffer::new().format(number).as_bytes())
            }
            Self::Text(charset) => charset.to_utf8(logged)?,
            Self::Enum(labels) => match unsigned(logged)? {
                0 => Bytes::new(),
                number => labels.get(number as usize - 1)?.clone()?,
            },
            Self::Binary { padded_to } => padded(*padded_to).into(),
            Self::Uuid => uuid::Uuid::from_slice(&padded(16)).ok()?.to_string().into(),
            Self::Date => {
                let date = unsigned(logged)?;
                format!("{:04}-{:02}-{:02}", date >> 9, date >> 5 & 15, date & 31).into()
            }
            Self::Other => Bytes::copy_from_slice(logged),
        })
    }
}

impl Charset {
    fn to_utf8(self, text: &[u8]) -> Option<Bytes> {
        match self {
            Self::Utf8 => str::from_utf8(text).is_ok().then(|| Bytes::copy_from_slice(text)),
            Self::Unfamiliar => text.is_ascii().then(|| Bytes::copy_from_slice(text)),
            Self::Encoded(encoding) => {
                let text = encoding.decode_without_bom_handling_and_without_replacement(text)?;
                Some(text.into_owned().into())
            }
            Self::Utf32 => {
                let letter =
                    |code: &[u8]| char::from_u32(u32::from_be_bytes(code.try_into().ok()?));
                text.chunks(4).map(letter).collect::<Option<String>>().map(Into::into)
            }
        }
    }
}

/// Little-endian, of up to 8 bytes.
pub fn unsigned(bytes: &[u8]) -> Option<u64> {
    let mut whole = [0; 8];
    whole.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(u64::from_le_bytes(whole))
}

/// Of `enum('a','b''c')`. The catalog writes `?` for an emoji, and escapes some characters.
fn labels(column_type: &str) -> Vec<Option<Bytes>> {
    let (mut labels, mut label) = (Vec::new(), String::new());
    // Between quotes, the pieces are in turn inside a label and outside. `''` has nothing outside.
    let mut pieces = column_type.split('\'').skip(1);
    while let (Some(inside), Some(outside)) = (pieces.next(), pieces.next()) {
        label += inside;
        if outside.is_empty() {
            label.push('\'');
        } else {
            let label = std::mem::take(&mut label);
            labels.push((!label.contains(['?', '\\'])).then(|| label.into()));
        }
    }
    labels
}
