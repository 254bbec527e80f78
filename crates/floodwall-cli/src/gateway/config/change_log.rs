//! The written forms of `change_log` and `depends_on`.

use std::{fmt, time::Duration};

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, Visitor, value::MapAccessDeserializer},
};

use super::forms::{ColumnNames, Span};

/// `true`, `false` or a table of settings.
#[derive(Default)]
pub struct LogSwitch(pub Option<LogConfig>);

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogConfig {
    pub url: Option<String>,
    pub publication: String,
    pub max_lag: Span,
}

impl Default for LogConfig {
    fn default() -> Self {
        Self { url: None, publication: "floodwall".into(), max_lag: Span(Duration::from_secs(10)) }
    }
}

impl<'de> Deserialize<'de> for LogSwitch {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(LogForms)
    }
}

struct LogForms;

impl<'de> Visitor<'de> for LogForms {
    type Value = LogSwitch;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(r#"true, false or a table such as { max_lag = "10s" }"#)
    }

    fn visit_bool<E: Error>(self, on: bool) -> Result<LogSwitch, E> {
        Ok(LogSwitch(on.then(LogConfig::default)))
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<LogSwitch, A::Error> {
        LogConfig::deserialize(MapAccessDeserializer::new(table)).map(Some).map(LogSwitch)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"{ table = "shop", key = "id" }"#)]
pub struct DependsOn {
    pub table: String,
    key: Option<ColumnNames>,
}

impl DependsOn {
    pub fn key_columns(&self) -> &[String] {
        self.key.as_ref().map_or(&[], ColumnNames::as_slice)
    }
}
