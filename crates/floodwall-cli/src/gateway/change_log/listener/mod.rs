//! One gateway of the fleet reads the log. Every gateway learns how far that one has come.

mod status;

use std::{sync::Arc, time::Duration};

use floodwall::Floodwall;

#[allow(unused_imports)]
pub use self::status::{Role, Status};
use super::{followed::Followed, log::Log};
use crate::gateway::database::Database;

pub struct Listener;

/// Does not wait for the database or for Redis.
pub fn start(
    _wall: &Floodwall,
    _database: &Database,
    _log: impl Log,
    _followed: Vec<Arc<Followed>>,
    _max_lag: Duration,
) -> Listener {
    Listener
}

impl Listener {
    pub fn status(&self) -> Status {
        Status::default()
    }

    /// Why the gateway is not ready yet.
    pub fn obstacle(&self) -> Option<String> {
        Some("no one listens to the change log yet".into())
    }

    /// Hands over to another gateway. Call it before the `Floodwall` shuts down.
    pub async fn stop(&self, _deadline: Duration) {}
}
