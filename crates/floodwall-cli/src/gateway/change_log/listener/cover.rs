//! Which caches an attached listener answers for, and what each of the others waits for. Pure.

use std::sync::Arc;

use super::{
    note::{CatalogHash, Covered, Fingerprint},
    plan::Plan,
    succession::Inheritance,
};
use crate::gateway::change_log::event::Cause;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// Another listener may answer for the commits before the stream's start.
    Inheriting,
    /// It is cleared once loads see the commits that it missed.
    Owed(Cause),
    Covered,
}

/// For each cache. `None` if it has no rules.
pub struct Cover(Vec<(Fingerprint, Option<(CatalogHash, State)>)>);

impl Cover {
    pub fn new(fingerprints: &[Fingerprint], plan: &Plan) -> Self {
        let states =
            plan.caches.iter().map(|it| it.as_ref().ok().map(|it| (it.hash, State::Inheriting)));
        Self(fingerprints.iter().copied().zip(states).collect())
    }

    fn those(&self, wanted: State) -> Covered {
        let those = self.0.iter().filter_map(|(cache, state)| {
            state.filter(|(_, state)| *state == wanted).map(|(hash, _)| (*cache, hash))
        });
        Arc::new(those.collect())
    }

    pub fn covered(&self) -> Covered {
        self.those(State::Covered)
    }

    pub fn inheriting(&self) -> Covered {
        self.those(State::Inheriting)
    }

    pub fn owed(&self) -> Vec<(usize, Cause)> {
        let owed = self.0.iter().enumerate().filter_map(|(index, (_, state))| match state {
            Some((_, State::Owed(cause))) => Some((index, *cause)),
            _ => None,
        });
        owed.collect()
    }

    pub fn inherit(&mut self, verdict: impl Fn((Fingerprint, CatalogHash)) -> Inheritance) {
        for (cache, state) in &mut self.0 {
            if let Some((hash, state @ State::Inheriting)) = state {
                *state = match verdict((*cache, *hash)) {
                    Inheritance::Granted => State::Covered,
                    Inheritance::Expected => State::Inheriting,
                    Inheritance::Refused => State::Owed(Cause::Gap),
                };
            }
        }
    }

    /// Returns whether some cache has new rules, and so is owed a clear.
    pub fn replan(&mut self, old: &Plan, new: &Plan) -> bool {
        let mut owes = false;
        for ((_, state), plans) in self.0.iter_mut().zip(old.caches.iter().zip(&new.caches)) {
            match plans {
                (Ok(old), Ok(new))
                    if old.hash == new.hash && old.rules.rules == new.rules.rules => {}
                (_, Ok(new)) => (*state, owes) = (Some((new.hash, State::Owed(Cause::Ddl))), true),
                (_, Err(_)) => *state = None,
            }
        }
        owes
    }

    /// The clears that were owed are under way.
    pub fn settle(&mut self) {
        for (_, state) in self.0.iter_mut().filter_map(|(_, state)| state.as_mut()) {
            if let State::Owed(_) = state {
                *state = State::Covered;
            }
        }
    }
}
