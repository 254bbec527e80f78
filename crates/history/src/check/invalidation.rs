//! Promise 2, an invalidation sticks, and the part of promise 5 that follows from it.

use super::{Context, SLACK, Violation};
use crate::{
    event::*,
    settings::{LOAD_TIMEOUT, OUTAGE_TTL, RECOVERY, has_local_tier},
};
use std::collections::HashMap;

/// By then a push has arrived, or the heartbeat has shown that the link is broken.
const PUSH: Micros = 800 * MILLISECOND;
/// How far a replica can be behind when its primary is lost.
const REPLICATION_LAG: Micros = SECOND;

struct Commit {
    event: Event,
    write: Write,
    /// The earliest end of this or any later version's invalidation.
    first_end: Micros,
}

pub fn check(history: &[Event], context: &Context) -> Vec<Violation> {
    let mut commits = HashMap::<_, Vec<_>>::new();
    for &event in history {
        // One that is queued holds in its process at once, and elsewhere when it is replayed.
        if let What::Write(write) = event.what
            && (write.outcome.is_ok()
                || (write.outcome == Err(Cause::Undelivered) && write.verb != WriteVerb::Refresh))
        {
            commits.entry(write.row).or_default().push(Commit { event, write, first_end: 0 });
        }
    }
    for commits in commits.values_mut() {
        commits.sort_by_key(|commit| commit.write.version);
        commits.iter_mut().rfold(Micros::MAX, |first_end, commit| {
            commit.first_end = first_end.min(commit.event.end);
            commit.first_end
        });
    }
    let violation = |read: &Event| {
        let What::Read(Read { row, answer, .. }) = read.what else { return None };
        let (value, stale) = match answer {
            Ok(Answer::Found { value, stale }) => (Some(value), stale),
            Ok(Answer::Absent) => (None, false),
            _ => return None,
        };
        let (commits, version) = (commits.get(&row)?, value.map_or(0, |value| value.version));
        let newer = &commits[commits.partition_point(|commit| commit.write.version <= version)..];
        newer.iter().take_while(|commit| commit.first_end < read.start).find_map(|commit| {
            let rule = broken_rule(commit, read, value, stale, context)?;
            let promise = if stale && read.process == commit.event.process { 5 } else { 2 };
            Some(Violation::new(promise, rule, [commit.event, *read]))
        })
    };
    history.iter().filter_map(violation).chain(never_caught_up(history, context)).collect()
}

/// Being unlinked or behind excuses a process from much, so it must not last.
fn never_caught_up(history: &[Event], context: &Context) -> Vec<Violation> {
    let (mut behind_since, mut violations) = (HashMap::new(), Vec::new());
    for &pulse in history {
        let What::Pulse { linked, owing, .. } = pulse.what else { continue };
        let first = *behind_since.entry(pulse.process).or_insert(pulse);
        let from = pulse.start - RECOVERY;
        let caught_up = linked && !owing;
        let overdue = !caught_up
            && first.end < from
            && context.fault(Effect::Outage, from, pulse.end).is_none()
            && context.stalled(pulse.process, from, pulse.end) == 0;
        if overdue {
            let rule = "a process did not reconnect and replay once Redis was back";
            violations.push(Violation::new(2, rule, [first, pulse]));
        }
        if overdue || caught_up {
            behind_since.remove(&pulse.process);
        }
    }
    violations
}

/// When the invalidation was surely with the primary that outlasted it.
fn delivered_at(Commit { event, write, .. }: &Commit, context: &Context) -> Option<Micros> {
    let delivered = match write.outcome {
        Ok(()) => event.end,
        Err(_) => context.caught_up(event.process, event.end)?,
    };
    match context.fault(Effect::Failover, event.start, delivered + REPLICATION_LAG) {
        Some(over) => context.caught_up(event.process, over.max(delivered)),
        None => Some(delivered),
    }
}

/// `read` got something older than `commit`: `value`, or "absent".
fn broken_rule(
    commit: &Commit,
    read: &Event,
    value: Option<Value>,
    stale: bool,
    context: &Context,
) -> Option<&'static str> {
    let reader = read.process;
    if reader == commit.event.process {
        return (commit.event.end < read.start)
            .then_some("a process read what it had itself invalidated");
    }
    let delivered = delivered_at(commit, context).filter(|&delivered| delivered < read.start)?;
    // An entry of a dead tag can be stored, and is void.
    let by_key = !matches!(commit.write.verb, WriteVerb::InvalidateTag | WriteVerb::Clear);
    if by_key && value.is_some_and(|value| value.loader != reader && value.load_end > delivered) {
        return Some("a load that began before an invalidation stored its result after it");
    }
    if !has_local_tier(reader) && !context.cut_off(reader, read.start, read.end) {
        return Some("a process with no local tier served an invalidated value");
    }
    // No push ends a copy that its process loaded while it was cut off.
    let oldest_own_load = delivered - LOAD_TIMEOUT - OUTAGE_TTL;
    let from = match value {
        Some(value) if value.loader != reader => delivered - SLACK,
        Some(value) => oldest_own_load.max(value.load_start - SLACK),
        None => oldest_own_load,
    };
    if !context.cut_off(reader, from, read.end) {
        return (read.start > delivered + PUSH)
            .then_some("an invalidated value was served after its push was due");
    }
    let load_end = match value {
        Some(value) if value.loader == reader => value.load_end,
        Some(_) => delivered,
        None => delivered + LOAD_TIMEOUT,
    };
    let load_end = load_end + context.stalled(reader, load_end, load_end + SLACK);
    let on_request = stale && commit.write.row.0.stale_window() > 0;
    (!on_request && read.start > delivered.max(load_end) + OUTAGE_TTL + SLACK)
        .then_some("an invalidated value was served past `outage_ttl` plus one load")
}
