//! Joins by the names of columns.

use std::collections::{BTreeSet, HashMap, HashSet};

use sqlparser::ast::JoinConstraint;

use super::{
    graph::{RegionId, Term},
    kinds::Likeness,
    resolver::Resolver,
    scope::{Tables, column_name},
    syntax::{Kept, UNKNOWN_SYNTAX, Walked, idents},
};

/// Equates the columns that `USING` or `NATURAL` joins on, and gives what each name then means.
pub fn merged(
    resolver: &mut Resolver,
    left: &Tables,
    right: &Tables,
    constraint: &JoinConstraint,
    kept: Kept,
    bound: RegionId,
) -> Walked<HashMap<String, Option<Term>>> {
    let names: BTreeSet<String> = match constraint {
        JoinConstraint::On(_) | JoinConstraint::None => return Ok(HashMap::new()),
        JoinConstraint::Using(names) => {
            let paths = names.iter().map(idents).collect::<Walked<Vec<_>>>()?;
            paths.iter().flatten().map(|name| column_name(name, resolver.dialect)).collect()
        }
        JoinConstraint::Natural => {
            resolver.spend(left.column_names().chain(right.column_names()).count())?;
            if !left.is_closed() || !right.is_closed() {
                resolver.graph.note_whole_rows(left.occurrences().chain(right.occurrences()));
                let all = left.column_names().chain(right.column_names());
                return Ok(all.map(|name| (name.clone(), None)).collect());
            }
            let others: HashSet<_> = right.column_names().collect();
            left.column_names().filter(|name| others.contains(name)).cloned().collect()
        }
        JoinConstraint::UsingAlias(..) => return Err(UNKNOWN_SYNTAX),
    };
    resolver.spend(names.len() * (left.sources.len() + right.sources.len()))?;
    let merge = |name: String| {
        let sides = [left, right].map(|side| side.column(&name, &mut resolver.graph).flatten());
        let [Some(left), Some(right)] = sides else { return (name, None) };
        resolver.graph.equate(bound, left, right);
        let (Term::Variable(a, own), Term::Variable(b, other)) = (left, right) else {
            return (name, None);
        };
        let likeness = resolver.graph.likeness(a, b).max(own).max(other);
        let term = Term::Variable(if kept == Kept::Right { b } else { a }, likeness);
        (name, (kept != Kept::Both && likeness != Likeness::Loose).then_some(term))
    };
    Ok(names.into_iter().map(merge).collect())
}
