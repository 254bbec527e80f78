//! From PostgreSQL's facts to a [`Catalog`].

use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_128;

use super::{
    definitions::Texts,
    facts::{ColumnFacts, Facts, Oid, RelationFacts, TypeFacts, reachable},
};
use crate::gateway::change_log::catalog::{
    Catalog, Column, Function, Names, Relation, RelationKind, Table, ValueKind,
};

type Types<'a> = HashMap<Oid, &'a TypeFacts>;

pub fn catalog(names: &Names, facts: &Facts, texts: &Texts) -> Catalog {
    let mut catalog = Catalog::default();
    let types: Types = facts.types.iter().map(|facts| (facts.oid, facts)).collect();
    for (name, found) in names.relations.iter().zip(facts.resolved()) {
        catalog.resolved.insert(name.clone(), found.map(RelationFacts::table_name));
        if let Some(found) = found {
            let family = facts.family(found);
            let relation = Relation {
                kind: kind(found, &family, texts),
                columns: found.columns.iter().map(|it| column(it, &family, &types)).collect(),
                revision: revision(found, &family, facts, &types),
            };
            catalog.relations.insert(found.table_name(), relation);
        }
    }
    for (name, found) in names.functions.iter().zip(&facts.functions) {
        let function = if found.is_opaque { Function::Opaque } else { Function::ReadsNoTable };
        catalog.functions.insert(name.clone(), function(found.revision.clone()));
    }
    catalog
}

fn kind(relation: &RelationFacts, family: &[&RelationFacts], texts: &Texts) -> RelationKind {
    if let Some(what) = unlogged(relation) {
        return RelationKind::Unlogged(what.into());
    }
    if let Some((part, what)) = family.iter().find_map(|part| Some((part, unlogged(part)?))) {
        return RelationKind::Unlogged(format!("a table whose part {} is {what}", part.quoted));
    }
    let texts = relation.definitions.iter().filter_map(|it| texts.get(it).cloned());
    if relation.kind == 'v' {
        return RelationKind::View(texts.collect());
    }
    let indexes = relation.indexes.iter().filter(|index| !index.is_partial);
    RelationKind::Table(Table {
        logged_as: family.iter().map(|part| part.table_name()).collect(),
        conditions: texts.collect(),
        silent_cascades: Vec::new(),
        indexes: indexes.map(|it| it.columns.iter().map_while(Clone::clone).collect()).collect(),
    })
}

fn unlogged(relation: &RelationFacts) -> Option<&'static str> {
    Some(match relation.kind {
        _ if relation.is_system => "a system catalog",
        'r' if !relation.is_logged => "an unlogged table",
        'r' | 'p' | 'v' => return None,
        'm' => "a materialized view",
        'f' => "a foreign table",
        'S' => "a sequence",
        _ => "not a table",
    })
}

fn column(column: &ColumnFacts, family: &[&RelationFacts], types: &Types) -> Column {
    let is_in_identity = |part: &&RelationFacts| {
        let mut key = part.identity_index().into_iter().flat_map(|index| &index.columns);
        part.has_full_identity || key.any(|name| name.as_ref() == Some(&column.name))
    };
    let mut leaves = family.iter().copied().filter(|part| part.holds_rows());
    Column {
        name: column.name.clone(),
        kind: value_kind(column, types),
        declared: column.declared.clone(),
        is_generated: column.is_generated,
        has_old_value: !column.is_generated && leaves.all(|leaf| is_in_identity(&leaf)),
    }
}

fn value_kind(column: &ColumnFacts, types: &Types) -> ValueKind {
    let mut oid = column.type_oid;
    while let Some(base) =
        types.get(&oid).filter(|it| it.kind == 'd').and_then(|it| it.parts.first())
    {
        oid = *base;
    }
    match oid {
        // Such a collation can call any two texts equal, so a row does not tell which keys find it.
        _ if column.is_loosely_collated => ValueKind::Other,
        17 => ValueKind::Binary,
        20 | 21 | 23 => ValueKind::Integer,
        25 | 1043 => ValueKind::Text,
        // The stream takes off the padding of `char(n)`, but cannot tell that a domain has any.
        1042 if column.has_length => ValueKind::Text,
        1082 => ValueKind::Date,
        2950 => ValueKind::Uuid,
        _ if types.get(&oid).is_some_and(|it| it.kind == 'e' || it.name == "citext") => {
            ValueKind::Text
        }
        _ => ValueKind::Other,
    }
}

fn revision(
    relation: &RelationFacts,
    family: &[&RelationFacts],
    facts: &Facts,
    types: &Types,
) -> String {
    let mut parts: Vec<&str> = facts.publication.iter().map(|it| &*it.revision).collect();
    for part in family {
        parts.push(&part.revision);
        let first = parts.len();
        parts.extend(part.memberships.iter().map(|membership| &*membership.revision));
        parts[first..].sort_unstable();
    }
    parts.extend(relation.definitions.iter().map(|(.., revision)| &**revision));
    parts.extend(relation.columns.iter().map(|column| &*column.revision));
    let declared = relation.columns.iter().map(|column| column.type_oid);
    let used = reachable(declared, |oid| Some(&types.get(&oid)?.parts));
    parts.extend(used.iter().filter_map(|oid| Some(&*types.get(oid)?.revision)));
    format!("{:032x}", xxh3_128(parts.join("\n").as_bytes()))
}
