//! Which parts of a key its entry is grouped by. Entries are stored with their groups, so these
//! come from the queries' text alone, and no migration moves them.

use std::collections::BTreeSet;

use super::{
    graph::Term,
    mentions::mentions,
    roots,
    route::{routes, ties},
    scope::stored_column_name,
};
use crate::gateway::{
    change_log::{
        catalog::{Catalog, Column, Relation, RelationKind, Table, TableName, ValueKind},
        rule::KeyPart,
        subject::Subject,
    },
    key::KeyType,
};

/// Each costs every entry a tag.
const MAX_GROUPS: usize = 8;

pub fn groups(subject: &Subject) -> Vec<Vec<KeyPart>> {
    let subject = &Subject { depends_on: Vec::new(), ..subject.clone() };
    let (catalog, types) = (imagined_catalog(subject), subject.key.types());
    let graph = roots::walk(subject, &catalog).0.resolver.graph;
    let can_be_told = |part: KeyPart| !matches!(types[part], KeyType::Time | KeyType::Timestamp);
    let ties: Vec<_> = (0..graph.occurrences.len())
        .map(|id| ties(&graph, id, |_, part| can_be_told(part)))
        .collect();
    let routes = routes(&graph, &ties, |parts| parts);
    let mut found: BTreeSet<_> = routes.into_iter().flatten().map(|route| route.parts).collect();
    // A column that is named without its table may be the only one of the key in that table.
    for edge in graph.regions.iter().flat_map(|region| &region.edges) {
        if let Term::Part(part) = edge.to
            && graph.ambiguous.contains(&edge.from)
            && can_be_told(part)
        {
            found.insert(vec![part]);
        }
    }
    let mut found: Vec<_> = found.into_iter().filter(|parts| parts.len() < types.len()).collect();
    found.sort_by_key(Vec::len);
    found.truncate(MAX_GROUPS);
    found
}

/// The whole key, or else the largest group within `parts`, or else nothing.
pub fn usable(parts: Vec<KeyPart>, key_parts: usize, groups: &[Vec<KeyPart>]) -> Vec<KeyPart> {
    if parts.len() == key_parts {
        return parts;
    }
    let within = groups.iter().filter(|group| group.iter().all(|part| parts.contains(part)));
    within.min_by_key(|group| key_parts - group.len()).cloned().unwrap_or_default()
}

/// One in which every name is a table, and every table has a column for each word of the queries.
fn imagined_catalog(subject: &Subject) -> Catalog {
    let texts = subject.query.iter().chain(&subject.keys_query);
    let names: Vec<_> = texts.flat_map(|text| mentions(text, subject.dialect).relations).collect();
    let words = names.iter().filter_map(|name| name.0.last()).map(|word| match word.is_quoted {
        true => stored_column_name(&word.text, subject.dialect),
        false => stored_column_name(&word.text.to_ascii_lowercase(), subject.dialect),
    });
    let column = |name| Column {
        name,
        kind: ValueKind::Text,
        declared: "text".into(),
        is_generated: false,
        has_old_value: true,
    };
    let relation = Relation {
        kind: RelationKind::Table(Table::default()),
        columns: BTreeSet::from_iter(words).into_iter().map(column).collect(),
        revision: String::new(),
    };
    let table = TableName { schema: String::new(), name: String::new() };
    Catalog {
        resolved: names.into_iter().map(|name| (name, Some(table.clone()))).collect(),
        relations: [(table, relation)].into(),
        ..Catalog::default()
    }
}
