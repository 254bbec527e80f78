//! What a subquery returns, and how far equalities pass into it and out of it.

use std::ops::Range;

use super::{
    graph::{Graph, OccurrenceId, RegionId, Term, Variable},
    kinds::Likeness,
    scope::Columns,
};

#[derive(Default)]
pub struct Results {
    pub columns: Vec<ResultColumn>,
    /// `columns` has them all, in order.
    pub is_complete: bool,
    /// A region whose equalities hold if there is any row.
    pub implied: Option<RegionId>,
    /// Those that it reads.
    pub occurrences: Range<OccurrenceId>,
}

pub struct ResultColumn {
    pub name: Option<String>,
    /// One for each branch of a `UNION`, or none if any is not known.
    pub origins: Vec<Origin>,
}

pub struct Origin {
    pub term: Term,
    pub region: RegionId,
    /// A row that is read changes only the results that have its own value here, so a condition on
    /// the result is one on the row. That is not so under a `LIMIT`.
    pub binds_rows: bool,
}

impl Results {
    /// For when any row that is read may change any result.
    pub fn unbind_rows(&mut self) {
        let origins = self.columns.iter_mut().flat_map(|column| &mut column.origins);
        origins.for_each(|origin| origin.binds_rows = false);
    }

    /// Adds a branch of `UNION`, `INTERSECT` or `EXCEPT`. In each, a row meets only its equals.
    pub fn combine(&mut self, other: Self) {
        let is_aligned =
            self.is_complete && other.is_complete && self.columns.len() == other.columns.len();
        let mut others = other.columns.into_iter();
        for column in &mut self.columns {
            match others.next().filter(|other| is_aligned && !other.origins.is_empty()) {
                Some(other) if !column.origins.is_empty() => column.origins.extend(other.origins),
                _ => column.origins.clear(),
            }
        }
        self.implied = None;
    }

    /// Makes them columns that the query around can name, in a region where they have a row.
    pub fn expose(self, region: RegionId, graph: &mut Graph) -> Columns {
        graph.regions[region].implied.extend(self.implied);
        let exposed = |ResultColumn { name, origins }| {
            (name, expose(&origins, region, &self.occurrences, graph))
        };
        let list = self.columns.into_iter().map(exposed).collect();
        Columns { list, is_complete: self.is_complete }
    }
}

fn expose(
    origins: &[Origin],
    region: RegionId,
    occurrences: &Range<OccurrenceId>,
    graph: &mut Graph,
) -> Option<Term> {
    let first = match origins {
        [Origin { term: part @ Term::Part(_), .. }] => return Some(*part),
        [Origin { term: Term::Variable(first, _), .. }, ..] => *first,
        _ => return None,
    };
    // The server converts all branches to one type, which may be any one's.
    let likeness = |origin: &Origin| match origin.term {
        Term::Variable(other, likeness) => graph.likeness(first, other).max(likeness),
        Term::Part(_) => Likeness::Loose,
    };
    let likeness = origins.iter().map(likeness).max().filter(|worst| *worst != Likeness::Loose)?;
    let column = graph.variables[first].column;
    let variable = graph.add_variable(Variable { column, region, occurrence: None });
    let result = Term::Variable(variable, likeness);
    for origin in origins.iter().filter(|origin| origin.binds_rows) {
        graph.lead(origin.region, origin.term, result, 0..0);
    }
    if let [only] = origins {
        graph.lead(region, result, only.term, occurrences.clone());
    }
    Some(result)
}
