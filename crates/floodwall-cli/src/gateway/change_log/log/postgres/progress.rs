//! How far the stream has got, against how far the server had written at known times.

use std::{
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use super::visibility::Lsn;

pub struct Progress(Mutex<State>);

struct State {
    position: Lsn,
    last_heard: Instant,
    /// Every commit that was made before the instant ends at or before the place. Oldest first.
    goals: VecDeque<(Instant, Lsn)>,
}

impl Progress {
    pub fn new(position: Lsn) -> Self {
        Self(Mutex::new(State { position, last_heard: Instant::now(), goals: VecDeque::new() }))
    }

    pub fn position(&self) -> Lsn {
        self.state().position
    }

    pub fn add_goal(&self, as_of: Instant, written: Lsn) {
        self.state().goals.push_back((as_of, written));
    }

    pub fn note_heard(&self) {
        self.state().last_heard = Instant::now();
    }

    /// The stream has every commit up to `position`. Returns the time of the last goal it meets.
    pub fn advance(&self, position: Lsn) -> Option<Instant> {
        let mut state = self.state();
        state.position = state.position.max(position);
        let met = state.goals.iter().take_while(|(_, goal)| *goal <= state.position).count();
        state.goals.drain(..met).next_back().map(|(as_of, _)| as_of)
    }

    pub fn silence(&self) -> Duration {
        self.state().last_heard.elapsed()
    }

    /// The oldest goal that is not met, and its age.
    pub fn next_goal(&self) -> Option<(Duration, Lsn)> {
        self.state().goals.front().map(|(as_of, goal)| (as_of.elapsed(), *goal))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
