//! The cached value: a response body with its headers ready to send.

use std::{sync::OnceLock, time::Duration};

use bytes::Bytes;
use floodwall::{BoxError, codec::Codec};
use hyper::header::{HeaderValue, InvalidHeaderValue};
use serde::de::IgnoredAny;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub const JSON: &str = "application/json";

pub struct Value {
    pub body: Bytes,
    pub content_type: HeaderValue,
    pub etag: HeaderValue,
    /// The longest that it may be fresh. It counts when the value is loaded, and is not stored.
    pub lifetime: Duration,
    /// The origin forbids serving it past its lifetime.
    pub never_stale: bool,
    /// It only brings the lifetime of "no such row" to the library, which drops it.
    pub is_absence: bool,
    is_json: OnceLock<bool>,
}

impl Value {
    pub fn new(content_type: &[u8], body: Bytes) -> Result<Self, InvalidHeaderValue> {
        match content_type == JSON.as_bytes() {
            true => Ok(Self::json(body)),
            false => Ok(Self::typed(HeaderValue::from_bytes(content_type)?, body)),
        }
    }

    /// Its static header is cloned without touching a reference count.
    pub fn json(body: Bytes) -> Self {
        Self::typed(HeaderValue::from_static(JSON), body)
    }

    fn typed(content_type: HeaderValue, body: Bytes) -> Self {
        let hash = xxh3_64_with_seed(&body, xxh3_64(content_type.as_bytes()));
        let mut etag = [b'"'; 18];
        hex::encode_to_slice(hash.to_be_bytes(), &mut etag[1..17]).expect("it has room for them");
        let etag = HeaderValue::from_bytes(&etag).expect("hex digits make a valid header");
        Self {
            body,
            content_type,
            etag,
            lifetime: Duration::MAX,
            never_stale: false,
            is_absence: false,
            is_json: OnceLock::new(),
        }
    }

    pub fn absence() -> Self {
        Self { is_absence: true, ..Self::json(Bytes::new()) }
    }

    /// Shortens its life from the cache's `ttl`. Zero means answer and do not store.
    pub fn lasting(self, lifetime: Duration) -> Self {
        Self { lifetime, ..self }
    }

    /// Appends the body to a JSON document: JSON as it is, other text as a string. `None` if it is
    /// not text.
    pub fn embed(&self, document: &mut Vec<u8>) -> Option<()> {
        if *self.is_json.get_or_init(|| self.claims_json() && self.parses_as_json()) {
            document.extend_from_slice(&self.body);
            return Some(());
        }
        serde_json::to_writer(document, str::from_utf8(&self.body).ok()?).ok()
    }

    fn claims_json(&self) -> bool {
        let content_type = self.content_type.to_str().unwrap_or_default().to_ascii_lowercase();
        let essence = content_type.split(';').next().unwrap_or_default().trim();
        essence == JSON || essence.ends_with("+json")
    }

    fn parses_as_json(&self) -> bool {
        str::from_utf8(&self.body)
            .is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
    }
}

/// In Redis: the content type, a line feed and the body.
pub struct ValueCodec;

/// Goes before a value that is never stale. No content type can hold it.
const NEVER_STALE: u8 = 0;

impl Codec<Value> for ValueCodec {
    fn encode(&self, value: &Value, out: &mut Vec<u8>) -> Result<(), BoxError> {
        out.extend(value.never_stale.then_some(NEVER_STALE));
        out.extend_from_slice(value.content_type.as_bytes());
        out.push(b'\n');
        out.extend_from_slice(&value.body);
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> Result<Value, BoxError> {
        let never_stale = bytes.first() == Some(&NEVER_STALE);
        let bytes = &bytes[usize::from(never_stale)..];
        let end = bytes.iter().position(|&byte| byte == b'\n').ok_or("it has no content type")?;
        let value = Value::new(&bytes[..end], Bytes::copy_from_slice(&bytes[end + 1..]))?;
        Ok(Value { never_stale, ..value })
    }

    fn id(&self) -> u8 {
        128
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn any_stored_bytes_are_refused_or_kept_exactly_and_embed_as_one_json_value() {
        let samples =
            ["application/json\n{\"a\": [1, \"é\"]}", "text/x+json; a=b\n1", "\0text/plain\n\"\n"];
        let mut accepted = 0;
        fuzz::cases(10_000, |rng| {
            let sample = fuzz::pick(rng, &samples);
            let stored = fuzz::mutated(rng, sample.as_bytes());
            let Ok(value) = ValueCodec.decode(&stored) else { return };
            let mut again = Vec::new();
            ValueCodec.encode(&value, &mut again).unwrap();
            assert_eq!(again, stored);

            let mut array = b"[".to_vec();
            if value.embed(&mut array).is_none() {
                return assert!(str::from_utf8(&value.body).is_err(), "{stored:?}");
            }
            array.push(b']');
            assert!(serde_json::from_slice::<[IgnoredAny; 1]>(&array).is_ok(), "{stored:?}");
            accepted += 1;
        });
        assert!(accepted > 1000, "{accepted}");
    }
}
