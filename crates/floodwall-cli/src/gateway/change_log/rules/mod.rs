//! Works out a cache's rules from its queries and the catalog. Nothing here does I/O.

mod mentions;
mod reads;

use anyhow::{Result, bail};

use self::reads::Reads;
use super::{
    catalog::{Catalog, Names, RelationKind},
    rule::{Action, CacheRules, KeyPart, Rule},
    subject::Subject,
};
use crate::gateway::sql::Dialect;

/// All that must be looked up, as far as `catalog` shows. Views and policies add names, so ask
/// again until the catalog has them all.
pub fn names(subject: &Subject, catalog: &Catalog) -> Names {
    read(subject, catalog).names
}

/// The proper subsets of the key's parts that each entry carries as private tags.
pub fn groups(_subject: &Subject) -> Vec<Vec<KeyPart>> {
    Vec::new()
}

/// An error is a refusal to follow the cache, and names the fix.
pub fn work_out(subject: &Subject, catalog: &Catalog) -> Result<CacheRules> {
    let reads = read(subject, catalog);
    if let Some(hidden) = reads.hidden.first().filter(|_| subject.depends_on.is_empty()) {
        bail!("{hidden}. List the tables behind it in `depends_on`, or set `change_log = false`");
    }
    let mut found = CacheRules { relations: reads.relations, ..CacheRules::default() };
    for (table, why) in reads.cleared {
        if let RelationKind::Table(logged) = &catalog.relations[&table].kind {
            found.rules.extend(logged.silent_cascades.iter().map(|cascade| Rule {
                table: cascade.parent.clone(),
                columns_read: Some(cascade.columns.iter().cloned().collect()),
                action: Action::Cascade,
            }));
        }
        found.rules.push(Rule { table, columns_read: None, action: Action::Clear(why) });
    }
    Ok(found)
}

fn read<'a>(subject: &Subject, catalog: &'a Catalog) -> Reads<'a> {
    let mut reads = Reads::new(catalog, subject.dialect);
    if subject.dialect == Dialect::Sqlite {
        return reads;
    }
    let tables = subject.depends_on.iter().map(|dependency| &dependency.table);
    for text in subject.query.iter().chain(&subject.keys_query).chain(tables) {
        reads.scan(text, "the cache reads it");
    }
    while let Some((_, condition)) = reads.conditions.pop() {
        reads.scan(condition, "a row-security policy reads it");
    }
    reads
}
