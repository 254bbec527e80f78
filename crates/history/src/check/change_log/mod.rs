//! Promise 10, a commit is seen, and the progress of gateways that follow a change log.

#[cfg(test)]
mod tests;

use super::{Context, SLACK, Violation, context::STALL};
use crate::{
    event::*,
    settings::{MAX_LAG, RECOVERY},
};
use std::collections::HashMap;

/// In calm times, a read that starts this long after a commit has it.
pub const PROMPT: Micros = SECOND;
/// A commit that takes longer was held, as for a standby.
pub const HELD: Micros = SECOND;
/// Fewer repeated reads say nothing about a cache's hits.
const FEWEST_REPEATS: usize = 20;
const FEWEST_PULSES: usize = 100;

/// Faults excuse much, so a run could pass with nothing judged. This is what was.
#[derive(Debug, Default)]
pub struct Coverage {
    /// Reads in calm times that had a commit to show.
    pub calm_reads: usize,
    /// Other reads that had one older than `max_lag` to show.
    pub troubled_reads: usize,
    pub final_reads: usize,
    /// Reads of a settled entry that was already read in the same calm spell.
    pub repeats: usize,
    pub repeats_that_loaded: usize,
    pub held_commits: usize,
}

pub fn check(history: &[Event]) -> (Vec<Violation>, Coverage) {
    let (times, mut coverage) = (Times::new(history), Coverage::default());
    let mut violations = commits_are_seen(history, &times, &mut coverage);
    violations.extend(caches_hit(history, &times, &mut coverage));
    violations.extend(needless_lag(history, &times));
    violations.extend(history.iter().filter_map(|&event| {
        let rule = match event.what {
            What::Census(census) if census.is_in_order() => return None,
            What::Census(Census { running: 0, .. }) => "a stream outlived the gateways",
            What::Census(_) => "the gateways did not catch up, with one listener and one stream",
            What::Get(Get { served: None, .. })
            | What::Commit(Commit { acknowledged: false, .. })
                if times.is_calm(event.start - RECOVERY, event.end) =>
            {
                "a read or a write failed in calm times"
            }
            _ => return None,
        };
        Some(Violation::new(10, rule, [event]))
    }));
    (violations, coverage)
}

/// When the promise's exceptions were open.
struct Times {
    context: Context,
    /// A call was slow, or the gateways were not yet in order after a fault.
    unsettled: Vec<Event>,
    database_away: Vec<Event>,
}

fn overlaps(event: &Event, from: Micros, to: Micros) -> bool {
    event.start <= to && from <= event.end
}

impl Times {
    fn new(history: &[Event]) -> Self {
        let only = |keep: fn(&&Event) -> bool| history.iter().filter(keep).copied().collect();
        Self {
            context: Context::new(history),
            unsettled: only(|event| {
                matches!(event.what, What::Commit(_) | What::Get(_) | What::Census(_))
                    && event.end - event.start > STALL
            }),
            database_away: only(|event| matches!(event.what, What::DatabaseAway)),
        }
    }

    /// No fault was in force, and no call was slow.
    fn is_undisturbed(&self, from: Micros, to: Micros) -> bool {
        self.context.fault(Effect::None, from, to).is_none()
            && !self.unsettled.iter().any(|event| overlaps(event, from, to))
    }

    fn is_calm(&self, from: Micros, to: Micros) -> bool {
        self.is_undisturbed(from, to) && !self.context.anyone_cut_off(from, to)
    }

    /// A gateway that cannot reach the database keeps its entries, until it finds it again.
    fn has_database(&self, read: &Event) -> bool {
        let from = read.start - RECOVERY;
        let from = from - self.context.stalled(read.process, from, read.end);
        !self.database_away.iter().any(|away| overlaps(away, from, read.end))
    }

    /// A failover can undo an invalidation that the gateways had counted on, so `max_lag` runs anew.
    fn due(&self, commit: &Event) -> Micros {
        let failover = self.context.fault(Effect::Failover, commit.end, commit.end + MAX_LAG);
        failover.unwrap_or(commit.end) + MAX_LAG + SLACK
    }
}

fn commits_are_seen(history: &[Event], times: &Times, coverage: &mut Coverage) -> Vec<Violation> {
    // A row has one writer, so its commits are in the order of their versions.
    let mut commits = HashMap::<_, Vec<_>>::new();
    for &event in history {
        if let What::Commit(Commit { row, version, acknowledged: true }) = event.what {
            commits.entry(row).or_default().push((event, version));
            coverage.held_commits += usize::from(event.end - event.start > HELD);
        }
    }
    let (mut violations, mut advanced, mut last_final_reads) =
        (Vec::new(), Vec::new(), HashMap::new());
    for &read in history {
        let What::Get(Get { entry, served: Some(served), phase }) = read.what else { continue };
        let is_final = phase == Phase::Final;
        if is_final {
            last_final_reads.insert(entry.0, read);
            if served.versions[0] > 0 && !advanced.contains(&entry.0) {
                advanced.push(entry.0);
            }
        }
        let is_calm = times.is_calm(read.start - PROMPT, read.end);
        let (rule, judged) = match (is_final, is_calm) {
            (true, _) => ("an entry never caught up with its rows", &mut coverage.final_reads),
            (_, true) => ("a read in calm times lacked a commit", &mut coverage.calm_reads),
            _ if times.has_database(&read) => {
                ("a read lacked a commit older than `max_lag`", &mut coverage.troubled_reads)
            }
            _ => continue,
        };
        let is_due = |commit: &Event| {
            is_final || read.start > if is_calm { commit.end + PROMPT } else { times.due(commit) }
        };
        let mut due = entry
            .rows()
            .into_iter()
            .zip(served.versions)
            .flat_map(|(row, seen)| {
                let due =
                    commits.get(&row).into_iter().flatten().filter(|(commit, _)| is_due(commit));
                due.map(move |&(commit, version)| (commit, version <= seen))
            })
            .peekable();
        *judged += usize::from(due.peek().is_some());
        if let Some((commit, _)) = due.find(|&(_, is_seen)| !is_seen) {
            violations.push(Violation::new(10, rule, [commit, read]));
        }
    }
    let stuck = last_final_reads.into_iter().filter(|(shape, _)| !advanced.contains(shape));
    violations
        .extend(stuck.map(|(_, read)| Violation::new(10, "no value of a cache advanced", [read])));
    violations
}

/// Lag ends calm times and so excuses much. It must not be the rule while nothing is wrong.
fn needless_lag(history: &[Event], times: &Times) -> Option<Violation> {
    let pulses = Vec::from_iter(history.iter().filter_map(|&pulse| match pulse.what {
        What::Pulse { owing, .. } if times.is_undisturbed(pulse.start - PROMPT, pulse.end) => {
            Some((pulse, owing))
        }
        _ => None,
    }));
    let always_lags = pulses.len() >= FEWEST_PULSES && pulses.iter().all(|&(_, owing)| owing);
    always_lags
        .then(|| Violation::new(10, "the gateways always lagged, for no reason", [pulses[0].0]))
}

/// A gateway that never cached would keep every other rule. A late clear after a fault is allowed
/// for: up to a quarter of the repeated reads may load.
fn caches_hit(history: &[Event], times: &Times, coverage: &mut Coverage) -> Vec<Violation> {
    let mut reads = Vec::from_iter(history.iter().filter_map(|&event| match event.what {
        What::Get(Get { entry, served: Some(served), phase: Phase::Settled | Phase::Final }) => {
            Some((event, entry, served.loaded))
        }
        _ => None,
    }));
    reads.sort_by_key(|(read, ..)| read.start);
    let (mut last_reads, mut repeats) = (HashMap::new(), HashMap::<_, (usize, Vec<_>)>::new());
    for (read, entry, loaded) in reads {
        if let Some(last) = last_reads.insert(entry, read)
            && last.end < read.start
            && times.is_calm(last.start, read.end)
        {
            let (count, loads) = repeats.entry(entry.0).or_default();
            *count += 1;
            loads.extend(loaded.then_some([last, read]));
        }
    }
    let mut violations = Vec::new();
    for (count, loads) in repeats.into_values() {
        coverage.repeats += count;
        coverage.repeats_that_loaded += loads.len();
        if count >= FEWEST_REPEATS && loads.len() > count / 4 {
            let rule = "a cache kept loading entries that no commit had changed";
            violations.extend(loads.into_iter().map(|pair| Violation::new(10, rule, pair)));
        }
    }
    violations
}
