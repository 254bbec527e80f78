//! What a gateway knows of the fleet's listener.

use std::time::Duration;

use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Listening,
    #[default]
    Standby,
    Attaching,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Status {
    pub role: Role,
    /// The `host:pid` of whoever listens.
    pub listener: Option<String>,
    /// How long ago the instant was before which every commit is known to be invalidated.
    #[serde(rename = "lag_seconds", serialize_with = "as_seconds")]
    pub lag: Option<Duration>,
    pub fault: Option<String>,
    /// The changed rows that this process has read.
    pub rows: u64,
}

fn as_seconds<S: Serializer>(span: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    span.map(|span| span.as_secs_f64()).serialize(serializer)
}
