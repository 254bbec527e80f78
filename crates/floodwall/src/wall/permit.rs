//! A permit in the user's hands.

use super::urgent;
use crate::{fleet::ScanPermit, flight::current_permit};
use std::{fmt, sync::Arc};

/// Keeps a load or key scan counted against the budget and `max_fleet_loads` until it is dropped.
///
/// A loader that is dropped at `load_timeout` gives its permit back, though work that it handed to
/// a task or a thread goes on. Move this into that work.
///
/// ```
/// # fn query(_: i64) -> Option<String> { None }
/// async fn find_name(id: i64) -> Result<Option<String>, tokio::task::JoinError> {
///     let permit = floodwall::Permit::current();
///     tokio::task::spawn_blocking(move || {
///         let _permit = permit;
///         query(id)
///     })
///     .await
/// }
/// ```
#[derive(Clone)]
pub struct Permit {
    _held: Arc<dyn Send + Sync>,
}

impl Permit {
    /// That of the loader, key scan or urgent query that calls this. `None` anywhere else.
    pub fn current() -> Option<Self> {
        let of_load =
            current_permit().or_else(urgent::current_permit).map(|permit| Self { _held: permit });
        of_load.or_else(|| ScanPermit::current().map(|permit| Self { _held: permit }))
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}
