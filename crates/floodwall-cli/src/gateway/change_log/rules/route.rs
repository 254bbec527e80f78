//! The best way from each occurrence of a table to the key.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
};

use super::{
    graph::{Graph, OccurrenceId, Term, VariableId},
    kinds::Likeness,
};
use crate::gateway::change_log::{catalog::Column, rule::KeyPart};

/// The most tables in a reverse query.
pub const MAX_HOPS: usize = 5;

/// What equals the columns of an occurrence's row, wherever that row can change an answer.
#[derive(Default)]
pub struct Ties {
    /// Each part of the key that the row holds, and its column.
    pub parts: BTreeMap<KeyPart, VariableId>,
    /// For each other occurrence that can be searched by the row's values: its columns, each after
    /// the row's own.
    pub joins: BTreeMap<OccurrenceId, Vec<(VariableId, VariableId)>>,
    /// A column that equals a part of the key, even if its value cannot tell the part.
    pub any_part: Option<(VariableId, KeyPart)>,
    /// The same for a column that is joined to another, but cannot be searched by.
    pub loose_join: Option<(VariableId, VariableId)>,
}

#[derive(Clone)]
pub struct Route {
    pub parts: Vec<KeyPart>,
    /// The occurrence whose route this one goes on with. `None` if the row holds the parts.
    pub next: Option<OccurrenceId>,
    hops: usize,
}

/// `holds_part` says whether a column's value tells the part of the key that it equals.
pub fn ties(
    graph: &Graph,
    id: OccurrenceId,
    holds_part: impl Fn(&Column, KeyPart) -> bool,
) -> Ties {
    let mut ties = Ties::default();
    if graph.occurrences[id].obstacle.is_some() {
        return ties;
    }
    let edges = edges_that_hold(graph, id);
    let column = |variable: VariableId| graph.variables[variable].column;
    let mut own: Vec<_> = graph.occurrences[id].variables.clone().collect();
    own.retain(|variable| edges.contains_key(variable));
    own.sort_by_key(|&variable| !column(variable).has_old_value);
    let logged: Vec<_> = own.iter().copied().filter(|&it| !column(it).is_generated).collect();

    for (start, reached) in follow(&edges, &logged, Likeness::Family) {
        if let Term::Part(part) = reached
            && holds_part(column(start), part)
        {
            ties.parts.entry(part).or_insert(start);
        }
    }
    let other_table = |term| match term {
        Term::Variable(other, _) => {
            Some((graph.variables[other].occurrence.filter(|&other| other != id)?, other))
        }
        Term::Part(_) => None,
    };
    for (start, reached) in follow(&edges, &logged, Likeness::Same) {
        if let Some((occurrence, other)) = other_table(reached) {
            ties.joins.entry(occurrence).or_default().push((start, other));
        }
    }
    for (start, reached) in follow(&edges, &own, Likeness::Loose) {
        if let Term::Part(part) = reached {
            ties.any_part.get_or_insert((start, part));
        } else if let Some((occurrence, other)) = other_table(reached)
            && !ties.joins.contains_key(&occurrence)
        {
            ties.loose_join.get_or_insert((start, other));
        }
    }
    ties.joins.retain(|&other, _| {
        let other = &graph.occurrences[other];
        !other.is_in_view || other.table.conditions.is_empty()
    });
    ties
}

type Edges = HashMap<VariableId, Vec<Term>>;

/// Those of the occurrence's region, and of the region of each column that they lead to: a column
/// that equals another is not NULL, so its row met its own conditions.
fn edges_that_hold(graph: &Graph, id: OccurrenceId) -> Edges {
    let occurrence = &graph.occurrences[id];
    let (mut edges, mut seen_regions) = (Edges::new(), HashSet::new());
    let mut reached: HashSet<_> = occurrence.variables.clone().collect();
    let (mut regions, mut terms) = (vec![occurrence.region], Vec::new());
    while let Some(region) = regions.pop() {
        if !seen_regions.insert(region) {
            continue;
        }
        regions.extend(&graph.regions[region].implied);
        for edge in graph.regions[region].edges.iter().filter(|edge| !edge.enters.contains(&id)) {
            edges.entry(edge.from).or_default().push(edge.to);
            terms.extend(reached.contains(&edge.from).then_some(edge.to));
        }
        while let Some(term) = terms.pop() {
            if let Term::Variable(variable, _) = term
                && reached.insert(variable)
            {
                regions.push(graph.variables[variable].region);
                terms.extend(edges.get(&variable).into_iter().flatten());
            }
        }
    }
    edges
}

/// What edges no looser than `loosest` lead to, each after the first of `starts` that gets there.
fn follow(edges: &Edges, starts: &[VariableId], loosest: Likeness) -> Vec<(VariableId, Term)> {
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    for &start in starts {
        let mut rest = Vec::from_iter(seen.insert(start).then_some(start));
        while let Some(variable) = rest.pop() {
            for &term in edges.get(&variable).into_iter().flatten() {
                match term {
                    Term::Variable(to, likeness) if likeness <= loosest && seen.insert(to) => {
                        rest.push(to);
                    }
                    Term::Variable(..) => continue,
                    Term::Part(_) => {}
                }
                found.push((start, term));
            }
        }
    }
    found
}

/// For each occurrence, the route to the most parts in the fewest hops. `usable` cuts some parts
/// down to a set that can be invalidated.
///
/// A reverse query runs after the commit, when a row on its way may have changed or gone. That
/// row's own rule must then reach the same keys, so each route goes on with exactly the route of
/// the next occurrence. Two rows that are deleted together thus never rely on each other.
pub fn routes(
    graph: &Graph,
    ties: &[Ties],
    usable: impl Fn(Vec<KeyPart>) -> Vec<KeyPart>,
) -> Vec<Option<Route>> {
    let direct = |ties: &Ties| {
        let parts = usable(ties.parts.keys().copied().collect());
        (!parts.is_empty()).then_some(Route { parts, next: None, hops: 0 })
    };
    let rank = |id: OccurrenceId, route: &Route| {
        let joined = route.next.iter().flat_map(|next| &ties[id].joins[next]);
        let lacking = joined.filter(|(own, _)| !graph.variables[*own].column.has_old_value);
        (Reverse(route.parts.len()), route.hops, lacking.count())
    };
    let mut best: Vec<_> = ties.iter().map(direct).collect();
    let mut settled = vec![None; ties.len()];
    loop {
        let ranked = (0..best.len()).filter_map(|id| Some((rank(id, best[id].as_ref()?), id)));
        let Some((_, next)) = ranked.min() else { return settled };
        settled[next] = best[next].take();
        let Some(route) = settled[next].as_ref().filter(|it| it.hops < MAX_HOPS) else { continue };
        let longer = Route { parts: route.parts.clone(), next: Some(next), hops: route.hops + 1 };
        for (id, best) in best.iter_mut().enumerate() {
            if settled[id].is_none()
                && ties[id].joins.contains_key(&next)
                && best.as_ref().is_none_or(|best| rank(id, &longer) < rank(id, best))
            {
                *best = Some(longer.clone());
            }
        }
    }
}
