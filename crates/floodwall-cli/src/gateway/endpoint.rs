//! One cache of the gateway, and the ways its keys are spelled.

use std::borrow::Cow;

use floodwall::Cache;
use percent_encoding::percent_decode_str;

use super::{
    key::{KeyShape, RowKey},
    source::Source,
    tags::TagTemplate,
    value::Value,
};

pub struct Endpoint {
    pub cache: Cache<RowKey, Value>,
    pub source: Source,
    pub shape: KeyShape,
    pub tags: Vec<TagTemplate>,
    pub max_batch_keys: usize,
    pub max_result_bytes: usize,
}

/// Each method's error says what is wrong with the key.
impl Endpoint {
    /// From a URL's path: percent-encoded parts with `/` between them.
    pub fn key_in_path(&self, path: &str) -> Result<RowKey, String> {
        if path.contains('/') {
            return self.key_of_parts(path.split('/').map(percent_decoded));
        }
        self.key(&[&percent_decoded(path)?])
    }

    /// From the value of `key=`, where `+` is a space. URL libraries escape the `/` between a
    /// composite key's parts, so with no plain `/` the escaped ones divide it.
    pub fn key_in_query(&self, value: &str) -> Result<RowKey, String> {
        let value = value.replace('+', " ");
        if self.shape.len() == 1 {
            self.key(&[&percent_decoded(&value)?])
        } else if value.contains('/') {
            self.key_in_path(&value)
        } else {
            self.key_of_parts(percent_decoded(&value)?.split('/').map(|part| Ok(part.into())))
        }
    }

    /// From the command line: a one-part key as it is, a composite one as in a path.
    pub fn key_as_typed(&self, text: &str) -> Result<RowKey, String> {
        if self.shape.len() == 1 { self.key(&[text]) } else { self.key_in_path(text) }
    }

    fn key_of_parts<'a>(
        &self,
        parts: impl Iterator<Item = Result<Cow<'a, str>, String>>,
    ) -> Result<RowKey, String> {
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        self.key(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())
    }

    fn key(&self, parts: &[&str]) -> Result<RowKey, String> {
        let key = self.shape.parse(parts).map_err(|bad| bad.to_string())?;
        self.source.check_key(&key).map_err(|bad| bad.to_string())?;
        Ok(key)
    }
}

pub fn percent_decoded(text: &str) -> Result<Cow<'_, str>, String> {
    percent_decode_str(text).decode_utf8().map_err(|_| "percent-encode the text as UTF-8".into())
}
