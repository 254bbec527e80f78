//! A key whose load failed rests for a while, so that a failing database is not asked in a loop.

use crate::{
    clock::{MILLISECOND, Micros, SECOND},
    error::Error,
    key::Name,
};
use foldhash::HashMap;
use parking_lot::Mutex;

const FIRST: Micros = 50 * MILLISECOND;
const LONGEST: Micros = 2 * SECOND;
const MAX_KEYS: usize = 10_000;

struct Rest {
    error: Error,
    length: Micros,
    until: Micros,
}

#[derive(Default)]
pub(crate) struct Backoff(Mutex<HashMap<Name, Rest>>);

impl Backoff {
    /// The error that stands in for a load, while the key rests.
    pub fn resting(&self, name: &[u8], now: Micros) -> Option<Error> {
        self.0.lock().get(name).filter(|rest| now < rest.until).map(|rest| rest.error.clone())
    }

    pub fn failed(&self, name: &Name, error: &Error, now: Micros) {
        let mut rests = self.0.lock();
        if rests.len() >= MAX_KEYS {
            // The keys that keep failing are back at once.
            rests.clear();
        }
        let recent = rests.get(name).filter(|rest| now < rest.until + 30 * SECOND);
        let length = recent.map_or(FIRST, |rest| (2 * rest.length).min(LONGEST));
        rests.insert(
            name.clone(),
            Rest { error: error.clone(), length, until: now + fastrand::i64(length / 2..=length) },
        );
    }

    pub fn clear(&self, name: &[u8]) {
        self.0.lock().remove(name);
    }
}
