//! An XA transaction's rows are logged when it is prepared, and show only when it commits.

use std::collections::{BTreeSet, VecDeque};

use super::visibility::Mark;
use crate::gateway::change_log::{
    catalog::TableName,
    event::{Cause, Event, Field},
};

/// For each transaction. Past this, only the names of its tables are kept.
const MAX_BYTES: usize = 256 << 10;
/// Past this, the oldest is forgotten.
const MAX_PREPARED: usize = 256;

/// What one transaction changed.
#[derive(Default)]
pub struct Held {
    pub name: String,
    events: Vec<Event<Mark>>,
    bytes: usize,
    tables: BTreeSet<TableName>,
    is_anything_changed: bool,
}

impl Held {
    pub fn push(&mut self, event: Event<Mark>) {
        match &event {
            Event::Row(row) => {
                let size = |field: &Field| match field {
                    Field::Value(bytes) => size_of::<Field>() + bytes.len(),
                    _ => size_of::<Field>(),
                };
                self.bytes += row.old.iter().chain(&row.new).flatten().map(size).sum::<usize>();
                if !self.tables.contains(&row.table.name) {
                    self.tables.insert(row.table.name.clone());
                }
            }
            Event::Doubt { tables: Some(tables), .. } => self.tables.extend(tables.clone()),
            _ => self.is_anything_changed = true,
        }
        self.bytes += size_of::<Event<Mark>>();
        if self.bytes <= MAX_BYTES {
            self.events.push(event);
        } else {
            self.events = Vec::new();
        }
    }

    /// Rows of tables that were not followed then have been passed over.
    pub fn doubt_all(&mut self) {
        self.push(Event::Doubt { tables: None, cause: Cause::UnknownEvent });
    }

    pub fn into_events(self) -> Vec<Event<Mark>> {
        if self.bytes <= MAX_BYTES {
            return self.events;
        }
        let tables = (!self.is_anything_changed).then(|| self.tables.into_iter().collect());
        vec![Event::Doubt { tables, cause: Cause::TooManyKeys }]
    }
}

#[derive(Default)]
pub struct Prepared(VecDeque<Held>);

impl Prepared {
    pub fn add(&mut self, held: Held) {
        // One of the same name was ended with nothing in the log.
        self.0.retain(|other| other.name != held.name);
        self.0.drain(..self.0.len().saturating_sub(MAX_PREPARED - 1));
        self.0.push_back(held);
    }

    /// What its commit changes. It may have been prepared before the stream began.
    pub fn take(&mut self, name: &str) -> Vec<Event<Mark>> {
        let held =
            self.0.iter().position(|held| held.name == name).and_then(|at| self.0.remove(at));
        held.map_or_else(
            || vec![Event::Doubt { tables: None, cause: Cause::Gap }],
            Held::into_events,
        )
    }

    pub fn forget(&mut self) {
        self.0.clear();
    }
}
