//! What `floodwall check` says of the log: what is missing, and what each change invalidates.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{
    catalog::TableName,
    log::{Log, Unmet},
    rule::{Action, CacheRules, KeyPart, Rule},
    subject::Subject,
    survey::survey,
};
use crate::gateway::sql::Dialect;

pub struct Findings {
    pub unmet: Vec<Unmet>,
    /// By cache. An error says why it cannot be followed.
    pub caches: Vec<(String, Result<Explanation>)>,
}

pub struct Explanation {
    /// One line for each way from a table to the cache's entries.
    pub effects: Vec<String>,
    pub warnings: Vec<String>,
}

pub async fn examine(log: &impl Log, subjects: &[Subject]) -> Result<Findings> {
    let (catalog, rules) = survey(log, subjects).await?;
    let mut unmet = log.unmet(&catalog).await?;
    let lacking = rules.iter().flatten().flat_map(|rules| rules.missing_old_values.keys());
    let mut advised = BTreeSet::new();
    for table in BTreeSet::from_iter(lacking) {
        if let Some(advice) = log.old_values(table).await? {
            unmet.extend(without_repeats(advice, &unmet));
            advised.insert(table.clone());
        }
    }
    let caches = subjects.iter().zip(rules).map(|(subject, rules)| {
        (subject.cache.clone(), rules.map(|rules| explain(subject, rules, &advised)))
    });
    Ok(Findings { unmet, caches: caches.collect() })
}

/// `None` if the earlier fixes have all its statements.
fn without_repeats(advice: Unmet, earlier: &[Unmet]) -> Option<Unmet> {
    let is_comment = |line: &str| line.starts_with("--");
    let given: BTreeSet<_> = earlier.iter().flat_map(|unmet| unmet.fix.lines()).collect();
    let lines =
        Vec::from_iter(advice.fix.lines().filter(|it| is_comment(it) || !given.contains(it)));
    let fix = lines.iter().any(|line| !is_comment(line)).then(|| lines.join("\n"))?;
    Some(Unmet { fix, ..advice })
}

/// The missing old values of the `advised` tables have been reported, with their fix.
fn explain(subject: &Subject, found: CacheRules, advised: &BTreeSet<TableName>) -> Explanation {
    let unadvised = found.old_value_warnings().filter(|(table, _)| !advised.contains(table));
    let warnings = unadvised.map(|(_, warning)| warning).chain(found.warnings.clone()).collect();
    let rules = found.rules;
    let mut effects: Vec<_> = match subject.dialect {
        Dialect::Sqlite => vec!["any commit clears the cache: SQLite tells no more".into()],
        _ => {
            rules.iter().map(|rule| format!("{}: {}", rule.table, effect(subject, rule))).collect()
        }
    };
    effects.sort();
    effects.dedup();
    Explanation { effects, warnings }
}

fn effect(subject: &Subject, rule: &Rule) -> String {
    match &rule.action {
        Action::Direct(parts) => {
            let columns = listed(parts.iter().map(|(_, column)| &*column.name));
            format!("invalidates {}, by the row's {columns}", entries(subject, parts))
        }
        Action::Reverse(query) => {
            let columns = listed(query.matches.iter().map(|(_, column)| &*column.name));
            let from =
                Vec::from_iter(query.tables.iter().map(TableName::to_string)).join(", then ");
            let entries = entries(subject, &query.select);
            format!("invalidates {entries}, by looking up the row's {columns} in {from}")
        }
        Action::Clear(why) => format!("clears the cache: {why}"),
        Action::Cascade => {
            "a delete or a change of its key clears the cache: the log omits its cascades".into()
        }
    }
}

fn entries<T>(subject: &Subject, parts: &[(KeyPart, T)]) -> String {
    let names = subject.key.names();
    if parts.len() == names.len() {
        return "the key".into();
    }
    format!("every entry with the same {}", listed(parts.iter().map(|(part, _)| names[*part])))
}

fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(" and ")
}
