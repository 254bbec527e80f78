//! Events that void many entries at once. Each is logged with its cause, and counted.

use crate::clock::Micros;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use std::collections::BTreeMap;

#[derive(Clone, Copy)]
pub(crate) enum Voiding {
    Restart,
    Flush,
    Failover,
    ReplayOverflow,
    ClearTagGone,
}

/// Each cause's label and log line, in the order above.
const CAUSES: [(&str, &str); 5] = [
    ("restart", "Redis restarted, so what it held is loaded again"),
    ("flush", "Redis was flushed or resynchronized, so local copies are dropped"),
    ("failover", "Redis has a new primary, so recent invalidations are sent again"),
    ("replay_overflow", "too many invalidations await replay, so they become one clear"),
    ("clear_tag_gone", "a cache was cleared by another process, or Redis evicted its clear tag"),
];

#[derive(Default)]
pub(crate) struct Voidings {
    counts: Mutex<[u64; CAUSES.len()]>,
    /// When each `clear` tag's token was made, while no known event explains a new one.
    tokens: Mutex<HashMap<Box<[u8]>, Micros>>,
    /// The `clear` tags of caches that another process is meant to clear.
    routine: Mutex<HashSet<Box<[u8]>>>,
}

impl Voidings {
    pub fn record(&self, cause: Voiding, at: &str) {
        if !matches!(cause, Voiding::ClearTagGone) {
            self.tokens.lock().clear();
        }
        self.counts.lock()[cause as usize] += 1;
        let (cause, message) = CAUSES[cause as usize];
        tracing::warn!(cause, at, "{message}");
    }

    pub fn saw_token(&self, clear_tag: &[u8], created_at: Micros) {
        if self.routine.lock().contains(clear_tag) {
            return;
        }
        let mut tokens = self.tokens.lock();
        match tokens.get_mut(clear_tag) {
            None => _ = tokens.insert(clear_tag.into(), created_at),
            Some(known) if *known < created_at => {
                *known = created_at;
                drop(tokens);
                self.record(Voiding::ClearTagGone, &String::from_utf8_lossy(clear_tag));
            }
            Some(_) => {}
        }
    }

    /// For a cache with `max_lag`, which is invalidated from elsewhere.
    pub fn expect_clears(&self, clear_tag: &[u8]) {
        self.routine.lock().insert(clear_tag.into());
    }

    /// This process has cleared the cache itself.
    pub fn expect_new_token(&self, clear_tag: &[u8]) {
        self.tokens.lock().remove(clear_tag);
    }

    pub fn counts(&self) -> BTreeMap<&'static str, u64> {
        CAUSES.iter().map(|(cause, _)| *cause).zip(*self.counts.lock()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_clear_tag_is_news_only_if_no_clears_are_expected() {
        let voidings = Voidings::default();
        voidings.expect_clears(b"followed");
        for created_at in [1, 2] {
            voidings.saw_token(b"followed", created_at);
            voidings.saw_token(b"other", created_at);
        }
        assert_eq!(voidings.counts()["clear_tag_gone"], 1);
    }
}
