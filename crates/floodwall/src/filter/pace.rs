//! Backs off from rebuilding a filter that keeps being voided, as by a cache that is often cleared.

use crate::clock::{Micros, SECOND};

/// A filter that has needed no rebuild for this long is rebuilt at once when it next does.
const CALM: Micros = 10 * SECOND;
const LONGEST_PAUSE: Micros = 30 * SECOND;

/// Goes by time and not by a count of scans, so that processes that take turns agree on it.
#[derive(Default)]
pub(super) struct Pace {
    /// From when until when the filter has been in need of one rebuild after another.
    trouble: Option<(Micros, Micros)>,
}

impl Pace {
    /// A rebuild is needed. Returns how long no process should scan after it, which doubles.
    pub fn pause_after_rebuild(&mut self, now: Micros) -> Micros {
        let ongoing = self.trouble.filter(|(_, until)| now < until + CALM);
        let since = ongoing.map_or(now, |(since, _)| since);
        self.trouble = Some((since, now));
        (now - since).min(LONGEST_PAUSE)
    }

    /// Time in which no one looks at the filter is no calm.
    pub fn busy_until(&mut self, end: Micros) {
        self.trouble.iter_mut().for_each(|(_, until)| *until = end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_a_limit_and_ends_with_a_calm() {
        let (mut pace, mut now) = (Pace::default(), 0);
        let pauses = [(); 8].map(|()| {
            let pause = pace.pause_after_rebuild(now);
            now += pause + SECOND;
            pace.busy_until(now);
            pause / SECOND
        });
        assert_eq!(pauses, [0, 1, 3, 7, 15, 30, 30, 30]);
        assert_eq!(pace.pause_after_rebuild(now + CALM), 0);
    }
}
