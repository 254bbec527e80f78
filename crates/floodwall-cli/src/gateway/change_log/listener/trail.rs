//! Holds the durable checkpoint back until no failover of Redis can undo it. Pure.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use floodwall::defaults::REPLAY_WINDOW;

const SAMPLE_EVERY: Duration = Duration::from_secs(1);
const MAX_SAMPLES: usize = 2 * REPLAY_WINDOW.as_secs() as usize;

/// Checkpoints that are not yet durable, each with when it was delivered.
pub struct Trail<T>(VecDeque<(Instant, T)>);

impl<T> Trail<T> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn add(&mut self, checkpoint: T, now: Instant) {
        if self.0.back().is_none_or(|(last, _)| now - *last >= SAMPLE_EVERY) {
            self.0.truncate(MAX_SAMPLES - 1);
            self.0.push_back((now, checkpoint));
        }
    }

    /// The latest that has aged by a whole window, in which Redis was steady and nothing was replayed.
    pub fn take_durable(&mut self, steady_for: Duration, now: Instant) -> Option<T> {
        let is_aged = |(at, _): &(Instant, T)| steady_for.min(now - *at) >= REPLAY_WINDOW;
        let aged = self.0.partition_point(is_aged);
        self.0.drain(..aged).next_back().map(|(_, checkpoint)| checkpoint)
    }

    /// A later checkpoint has become durable.
    pub fn forget(&mut self) {
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_is_durable_a_steady_minute_after_its_delivery() {
        let (start, mut trail) = (Instant::now(), Trail::new());
        let (span, at) = (Duration::from_secs, |second| start + Duration::from_secs(second));
        (0..1000).for_each(|second| trail.add(second, at(second)));
        assert_eq!(trail.0.len(), MAX_SAMPLES);
        assert_eq!(trail.take_durable(span(900), at(59)), None);
        assert_eq!(trail.take_durable(span(59), at(70)), None);
        assert_eq!(trail.take_durable(span(60), at(70)), Some(10));
        assert_eq!(trail.take_durable(span(60), at(1059)), Some(999));
    }
}
