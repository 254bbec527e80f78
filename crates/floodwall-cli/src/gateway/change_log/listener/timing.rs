//! How often things are done, and how long they may take. Most of it follows from `max_lag`.

use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Timing {
    pub max_lag: Duration,
    /// Between two exchanges with Redis.
    pub tick: Duration,
    /// Between two readings of the catalog.
    pub poll: Duration,
    /// A listener that is this far behind, or whose questions fail for this long, hangs up.
    pub patience: Duration,
}

impl Timing {
    pub fn new(max_lag: Duration) -> Self {
        let part = |of: u32, least, most| {
            (max_lag / of).clamp(Duration::from_millis(least), Duration::from_millis(most))
        };
        Self {
            max_lag,
            tick: part(10, 10, 200),
            poll: part(4, 25, 1000),
            patience: part(1, 10_000, 60_000),
        }
    }
}
