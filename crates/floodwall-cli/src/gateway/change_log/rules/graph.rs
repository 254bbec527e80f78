//! The equalities of a query, and for which of its rows each one holds.

use std::{collections::BTreeSet, ops::Range};

use super::kinds::{self, Likeness};
use crate::gateway::change_log::{
    catalog::{Column, Table, TableName},
    rule::KeyPart,
};

pub type RegionId = usize;
pub type VariableId = usize;
pub type OccurrenceId = usize;

/// The region that encloses all others.
pub const WHOLE_QUERY: RegionId = 0;

/// One side of an equality.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Term {
    /// The variable's value, or something this much like it, as `lower(a)` is.
    Variable(VariableId, Likeness),
    Part(KeyPart),
}

/// A column of one occurrence of a table, or of one subquery's result.
pub struct Variable<'a> {
    /// For a subquery's, the column that gives it its type.
    pub column: &'a Column,
    /// Where it is not NULL, this region's equalities hold.
    pub region: RegionId,
    pub occurrence: Option<OccurrenceId>,
}

/// One place where a table is read.
pub struct Occurrence<'a> {
    pub name: &'a TableName,
    pub table: &'a Table,
    pub region: RegionId,
    pub variables: Range<VariableId>,
    /// `None` means all.
    pub columns_read: Option<BTreeSet<&'a str>>,
    /// Why none of its equalities may be followed.
    pub obstacle: Option<String>,
    /// A view may show rows that row security hides from a query of ours.
    pub is_in_view: bool,
}

/// A `SELECT`, or the side of an outer join that may be NULL. A row that is read there can change
/// the answer only where the equalities of the region, and of those around it, hold.
#[derive(Default)]
pub struct Region {
    /// The one around it, and subqueries that must have a row, as after `WHERE EXISTS`.
    pub implied: Vec<RegionId>,
    pub edges: Vec<Edge>,
}

/// An equality, in a direction in which it may be followed.
pub struct Edge {
    pub from: VariableId,
    pub to: Term,
    /// The occurrences in the subquery that it enters. From one of those it would lead to another
    /// row of the same occurrence.
    pub enters: Range<OccurrenceId>,
}

pub struct Graph<'a> {
    pub regions: Vec<Region>,
    pub variables: Vec<Variable<'a>>,
    pub occurrences: Vec<Occurrence<'a>>,
    /// Columns that were named without their table, where several tables have the name.
    pub ambiguous: BTreeSet<VariableId>,
    /// Those of a `keys_query` that gains no key when a row goes.
    pub only_adding_keys: Range<OccurrenceId>,
    /// Those of `depends_on`.
    pub listed: Range<OccurrenceId>,
}

impl<'a> Graph<'a> {
    pub fn new() -> Self {
        Self {
            regions: vec![Region::default()],
            variables: Vec::new(),
            occurrences: Vec::new(),
            ambiguous: BTreeSet::new(),
            only_adding_keys: 0..0,
            listed: 0..0,
        }
    }

    pub fn region_in(&mut self, parent: RegionId) -> RegionId {
        self.regions.push(Region { implied: vec![parent], edges: Vec::new() });
        self.regions.len() - 1
    }

    pub fn add_variable(&mut self, variable: Variable<'a>) -> VariableId {
        self.variables.push(variable);
        self.variables.len() - 1
    }

    pub fn equate(&mut self, region: RegionId, a: Term, b: Term) {
        self.lead(region, a, b, 0..0);
        self.lead(region, b, a, 0..0);
    }

    /// Notes an equality that may be followed only from `from` to `to`.
    pub fn lead(&mut self, region: RegionId, from: Term, to: Term, enters: Range<OccurrenceId>) {
        let Term::Variable(from, own) = from else { return };
        let to = match to {
            Term::Variable(to, other) => {
                Term::Variable(to, self.likeness(from, to).max(own).max(other))
            }
            Term::Part(_) => to,
        };
        self.regions[region].edges.push(Edge { from, to, enters });
    }

    pub fn likeness(&self, a: VariableId, b: VariableId) -> Likeness {
        kinds::of_columns(self.variables[a].column, self.variables[b].column)
    }

    pub fn note_read(&mut self, term: Option<Term>) {
        if let Some(Term::Variable(variable, _)) = term
            && let Variable { column, occurrence: Some(occurrence), .. } = self.variables[variable]
        {
            let read = &mut self.occurrences[occurrence].columns_read;
            match read {
                Some(names) if !column.is_generated => drop(names.insert(&column.name)),
                _ => *read = None,
            }
        }
    }

    pub fn note_whole_rows(&mut self, occurrences: impl IntoIterator<Item = OccurrenceId>) {
        for occurrence in occurrences {
            self.occurrences[occurrence].columns_read = None;
        }
    }
}
