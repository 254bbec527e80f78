//! When the promises' exceptions were open.

use crate::{
    event::{Effect, Event, Micros, Process, What},
    settings::PULSE,
};
use std::collections::HashMap;

/// A pulse that takes longer shows that its process was paused or starved.
pub const STALL: Micros = 5 * PULSE;

#[derive(Default)]
struct Account {
    /// When it saw Redis down, had invalidations queued or stalled, give or take a pulse.
    troubles: Vec<(Micros, Micros)>,
    stalls: Vec<(Micros, Micros)>,
    /// When it was linked and had delivered everything, in order.
    caught_up: Vec<(Micros, Micros)>,
}

#[derive(Default)]
pub struct Context {
    faults: Vec<(Micros, Micros, Effect)>,
    accounts: HashMap<Process, Account>,
}

impl Context {
    pub fn new(history: &[Event]) -> Self {
        let mut context = Self::default();
        for &Event { process, start, end, what } in history {
            let (troubled, stalled) = match what {
                What::Fault(_, effect) => {
                    context.faults.push((start, end, effect));
                    continue;
                }
                What::Pulse { linked, owing, .. } => (!linked || owing, end - start > STALL),
                What::Warning => (true, false),
                _ => continue,
            };
            let account = context.accounts.entry(process).or_default();
            if stalled {
                account.stalls.push((start, end));
            }
            if !(troubled || stalled) {
                account.caught_up.push((start, end));
            } else if let Some(last) = account.troubles.last_mut().filter(|last| start <= last.1) {
                *last = (last.0.min(start - STALL), last.1.max(end + STALL));
            } else {
                account.troubles.push((start - STALL, end + STALL));
            }
        }
        context
    }

    /// The ends of the faults in that time that had at least this effect.
    pub fn faults(&self, least: Effect, from: Micros, to: Micros) -> impl Iterator<Item = Micros> {
        let overlaps =
            move |&&(start, end, effect): &&_| effect >= least && start <= to && from <= end;
        self.faults.iter().filter(overlaps).map(|&(_, end, _)| end)
    }

    /// The last of those.
    pub fn fault(&self, least: Effect, from: Micros, to: Micros) -> Option<Micros> {
        self.faults(least, from, to).max()
    }

    /// Whether the process may have been without Redis.
    pub fn cut_off(&self, process: Process, from: Micros, to: Micros) -> bool {
        let troubles =
            self.accounts.get(&process).into_iter().flat_map(|account| &account.troubles);
        self.fault(Effect::Outage, from, to).is_some()
            || troubles.into_iter().any(|&(start, end)| start <= to && from <= end)
    }

    pub fn anyone_cut_off(&self, from: Micros, to: Micros) -> bool {
        self.accounts.keys().any(|&process| self.cut_off(process, from, to))
    }

    /// The whole length of the process's stalls that touch that time.
    pub fn stalled(&self, process: Process, from: Micros, to: Micros) -> Micros {
        let stalls = self.accounts.get(&process).into_iter().flat_map(|account| &account.stalls);
        stalls
            .filter(|&&(start, end)| start <= to && from <= end)
            .map(|(start, end)| end - start)
            .sum()
    }

    /// When the process is next known to have delivered its invalidations. `None` if it died first.
    pub fn caught_up(&self, process: Process, after: Micros) -> Option<Micros> {
        let pulses = &self.accounts.get(&process)?.caught_up;
        pulses.get(pulses.partition_point(|&(start, _)| start < after)).map(|&(_, end)| end)
    }
}
