//! Promise 11: the ceiling holds for the fleet.

use super::{Context, Violation};
use crate::{
    event::{Effect, Event, Fault, Micros, NEMESIS, SECOND, What},
    settings::{FLEET_LOADS, LOAD_TIMEOUT, RECOVERY},
};
use std::collections::HashMap;

/// A new process has its equal part by then.
const JOINING: Micros = 3 * SECOND;

pub fn check(history: &[Event], context: &Context) -> Vec<Violation> {
    let (mut loads, mut births, mut flushes) = (Vec::new(), HashMap::new(), Vec::new());
    for &event in history {
        match event.what {
            // The query of a paused process ends at the server's own timeout.
            What::Load { first: true, .. } => {
                loads.push(Event { end: event.end.min(event.start + LOAD_TIMEOUT), ..event });
            }
            What::Fault(Fault::Flush, _) => flushes.push(event.end),
            _ => {}
        }
        if event.process != NEMESIS {
            let birth = births.entry(event.process).or_insert(event.start);
            *birth = event.start.min(*birth);
        }
    }
    // One that starts while Redis is down, or has just lost its data, takes a permit of its own.
    let unknown = births.into_values().filter_map(|birth| {
        let (from, to) = (birth - RECOVERY, birth + JOINING);
        let flush = flushes.iter().copied().filter(|at| (from..to).contains(at)).max();
        Some(birth..context.fault(Effect::Outage, from, to).max(flush)? + RECOVERY)
    });
    let unknown: Vec<_> = unknown.collect();

    loads.sort_by_key(|load| load.start);
    let (mut running, mut violations) = (Vec::<Event>::new(), Vec::new());
    for load in loads {
        running.retain(|other| load.start < other.end);
        running.push(load);
        let extra = unknown.iter().filter(|span| span.contains(&load.start)).count();
        if running.len() > FLEET_LOADS + extra {
            let rule = "more loads ran than the fleet's ceiling allows";
            violations.push(Violation::new(11, rule, running.clone()));
        }
    }
    violations
}
