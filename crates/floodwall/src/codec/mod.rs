//! How values become bytes in Redis.
//!
//! No value comes back changed. One that a codec cannot keep intact, such as `Some(None)` in
//! MessagePack or `NaN` in JSON, is returned to its callers, counted as `unstorable` and not stored
//! in Redis.

mod lossless;

use crate::BoxError;
use lossless::Loses;
use serde::{Serialize, de::DeserializeOwned};

/// Turns values into bytes and back. Implement it for protobuf, compression or raw bytes.
pub trait Codec<V>: Send + Sync + 'static {
    /// Appends the value to `out`.
    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError>;

    /// Reads what `encode` wrote. An error makes the entry a miss.
    fn decode(&self, bytes: &[u8]) -> Result<V, BoxError>;

    /// Stored with each entry, so that one codec is never handed another's bytes. 1 to 127 are
    /// Floodwall's own.
    fn id(&self) -> u8 {
        0
    }
}

/// The default: MessagePack with field names, so fields can be added, removed and reordered.
#[derive(Clone, Copy, Debug, Default)]
pub struct MessagePack;

impl<V: Serialize + DeserializeOwned> Codec<V> for MessagePack {
    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        rmp_serde::encode::write_named(out, value)?;
        lossless::check(value, Loses { some_null: true, ..Loses::default() })
    }

    fn decode(&self, bytes: &[u8]) -> Result<V, BoxError> {
        Ok(rmp_serde::from_slice(bytes)?)
    }

    fn id(&self) -> u8 {
        1
    }
}

/// JSON, for entries that people or other programs read. Cargo feature `json`.
#[cfg(feature = "json")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

#[cfg(feature = "json")]
impl<V: Serialize + DeserializeOwned> Codec<V> for Json {
    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        serde_json::to_writer(out, value)?;
        lossless::check(value, Loses { some_null: true, non_finite: true, ..Loses::default() })
    }

    fn decode(&self, bytes: &[u8]) -> Result<V, BoxError> {
        Ok(serde_json::from_slice(bytes)?)
    }

    fn id(&self) -> u8 {
        2
    }
}

/// Postcard: the smallest and fastest. It stores no field names, so raise `schema_version`
/// whenever the type changes. Cargo feature `postcard`.
#[cfg(feature = "postcard")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Postcard;

#[cfg(feature = "postcard")]
impl<V: Serialize + DeserializeOwned> Codec<V> for Postcard {
    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        postcard::to_io(value, out)?;
        lossless::check(value, Loses { skipped_fields: true, ..Loses::default() })
    }

    fn decode(&self, bytes: &[u8]) -> Result<V, BoxError> {
        match postcard::take_from_bytes(bytes)? {
            (value, []) => Ok(value),
            _ => Err("bytes are left over after the value".into()),
        }
    }

    fn id(&self) -> u8 {
        3
    }
}
