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
    let (mut last_in_process, mut cold) = (HashMap::new(), HashMap::<_, Vec<Event>>::new());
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
        if row.0 == Table::Cold {
            let earlier = cold.entry(row).or_default();
            if let Some(&last) = earlier.last()
                && !excused(earlier, &load, context)
            {
                violations.push(Violation::new(
                    1,
                    "a key was loaded again for no reason",
                    [last, load],
                ));
            }
            earlier.push(load);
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

/// For a key that is never invalidated and has no time to expire, each loss allows each process one
/// more load. Without Redis, nothing is kept for long.
fn excused(earlier: &[Event], load: &Event, context: &Context) -> bool {
    let counts = |other: &&Event| {
        matches!(other.what, What::Load { failed: false, .. }) || load.start < other.end
    };
    let Some(last) = earlier.iter().rfind(counts) else { return true };
    let own = earlier.iter().filter(counts).filter(|other| other.process == load.process).count();
    let losses_since =
        |first: &Event| context.faults(Effect::Loss, first.start - SLACK, load.start).count();
    (losses_since(last) > 0 && losses_since(&earlier[0]) >= own)
        || context.anyone_cut_off(earlier[0].start - SLACK, load.start)
}
