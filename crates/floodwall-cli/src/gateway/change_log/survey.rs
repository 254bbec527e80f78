//! Reads the catalog for a set of caches, and works out their rules.

use anyhow::{Result, bail};

use super::{
    catalog::{Catalog, Names},
    log::Log,
    rule::CacheRules,
    rules,
    subject::Subject,
};

/// Views may rest on views this deep.
const MAX_ROUNDS: usize = 64;

pub async fn survey(
    log: &impl Log,
    subjects: &[Subject],
) -> Result<(Catalog, Vec<Result<CacheRules>>)> {
    let (mut names, mut catalog) = (Names::default(), Catalog::default());
    for _ in 0..MAX_ROUNDS {
        let before = names.clone();
        for subject in subjects {
            let Names { relations, functions } = rules::names(subject, &catalog);
            names.relations.extend(relations);
            names.functions.extend(functions);
        }
        if names == before {
            let rules = subjects.iter().map(|subject| rules::work_out(subject, &catalog)).collect();
            return Ok((catalog, rules));
        }
        catalog = log.look_up(&names).await?;
    }
    bail!("views are nested more than {MAX_ROUNDS} deep")
}
