//! Promise 1, one load, and promise 3, the ceiling.

use super::{Context, SLACK, Violation};
use crate::{
    event::{Effect, Event, Table, What},
    settings::BUDGET,
};
use std::collections::HashMap;

pub fn check(history: &[Event], context: &Context) -> Vec<Violation> {
    let mut loads: Vec<_> =
        history.iter().filter(|event| matches!(event.what, What::Load { .. })).copied().collect();
    loads.sort_by_key(|load| load.start);
    let mut violations = Vec::new();
    let (mut last_in_process, mut last_in_fleet) = (HashMap::new(), HashMap::new());
    let mut running = HashMap::<_, Vec<Event>>::new();
    for load in loads {
        let What::Load { row, first, .. } = load.what else { continue };
        if let Some(last) = last_in_process.insert((load.process, row), load)
            && load.start < last.end
        {
            violations.push(Violation::new(
                1,
                "a process ran two loads of a key at once",
                [last, load],
            ));
        }
        if row.0 == Table::Cold
            && let Some(last) = last_in_fleet.insert(row, load)
            && !excused(&last, &load, context)
        {
            violations.push(Violation::new(
                1,
                "a key was loaded twice for no reason",
                [last, load],
            ));
        }
        if first {
            let running = running.entry(load.process).or_default();
            running.retain(|other| load.start < other.end);
            running.push(load);
            if running.len() > BUDGET {
                let over = running[running.len() - BUDGET - 1..].to_vec();
                violations.push(Violation::new(3, "more loads ran than the budget allows", over));
            }
        }
    }
    violations
}

/// For a key that is never invalidated and has no time to expire.
fn excused(last: &Event, load: &Event, context: &Context) -> bool {
    let from = last.start - SLACK;
    (matches!(last.what, What::Load { failed: true, .. }) && last.end <= load.start)
        || context.fault(Effect::Loss, from, load.start).is_some()
        || context.anyone_cut_off(from, load.start)
}
