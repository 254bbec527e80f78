//! The SQL that publishes tables. A published table with no replica identity cannot be updated, so
//! no advice here publishes one, now or when it is made later.

use std::collections::{BTreeMap, BTreeSet};

use postgres_protocol::escape::escape_identifier;

use super::facts::{Facts, RelationFacts};
use crate::gateway::change_log::log::interface::Unmet;

const IDENTITY_NOTE: &str = "-- Each ALTER TABLE takes a brief ACCESS EXCLUSIVE lock, and waits \
    for open transactions on its table.\n-- Updates and deletes then write the whole old row to the \
    WAL.\n";
const PUBLICATION_NOTE: &str =
    "-- As the tables' owner. Its SHARE UPDATE EXCLUSIVE locks block no read or write.\n";

/// `facts` are those of the followed tables.
pub fn unmet(facts: &Facts, name: &str, version: u32) -> Option<Unmet> {
    let roots = facts.resolved().flatten();
    let leaves: BTreeMap<_, _> = (roots.flat_map(|root| facts.family(root)))
        .filter(|part| part.holds_rows())
        .map(|leaf| (&leaf.quoted, leaf))
        .collect();
    let leaves: Vec<_> = leaves.into_values().collect();
    let create = |name: &str| {
        let (identities, tables) = publish(facts, &leaves);
        let tables = if tables.is_empty() { tables } else { format!(" FOR TABLE {tables}") };
        // From 18 on, a table cannot be updated if its identity has a column that is not published.
        let options = if version >= 18 { " WITH (publish_generated_columns = stored)" } else { "" };
        let name = escape_identifier(name);
        format!("{identities}{PUBLICATION_NOTE}CREATE PUBLICATION {name}{tables}{options};")
    };
    let required = |problem, fix| Some(Unmet { problem, fix, is_required: true });
    let Some(publication) = &facts.publication else {
        return required(format!("there is no publication `{name}`"), create(name));
    };
    let is_partial = |leaf: &&&RelationFacts| leaf.memberships.iter().any(|it| it.is_partial);
    let flaw = if !publication.has_every_action {
        Some("leaves out inserts, updates, deletes or truncates".into())
    } else if publication.is_via_root && leaves.iter().any(|leaf| leaf.is_partition) {
        Some("has publish_via_partition_root, which hides the truncation of a partition".into())
    } else {
        let partial = leaves.iter().find(is_partial);
        partial.map(|leaf| format!("has a row filter or a column list on {}", leaf.quoted))
    };
    if let Some(flaw) = flaw {
        // To alter it could break its other subscribers, or the updates of its other tables.
        let own = format!("{name}_whole");
        let fix = format!("{}\n-- Then set publication = {own:?} in change_log.", create(&own));
        return required(format!("the publication `{name}` {flaw}"), fix);
    }
    let missing: Vec<_> = leaves.into_iter().filter(|leaf| leaf.memberships.is_empty()).collect();
    if missing.is_empty() || publication.has_every_table {
        return None;
    }
    let (identities, tables) = publish(facts, &missing);
    let quoted = escape_identifier(name);
    required(
        format!("the publication `{name}` lacks {}", tables.replace("ONLY ", "")),
        format!("{identities}{PUBLICATION_NOTE}ALTER PUBLICATION {quoted} ADD TABLE {tables};"),
    )
}

/// The statements that must come first, and the list of tables.
fn publish(facts: &Facts, leaves: &[&RelationFacts]) -> (String, String) {
    let mut tables: BTreeSet<_> = leaves.iter().map(|leaf| &leaf.quoted).collect();
    // Its later partitions are published with it, and get its primary key as their identity.
    for root in facts.resolved().flatten().filter(|root| root.is_partitioned()) {
        if root.indexes.iter().any(|index| index.is_primary) {
            let family = facts.family(root);
            if family.iter().filter(|part| tables.remove(&part.quoted)).count() > 0 {
                tables.insert(&root.quoted);
            }
        }
    }
    let tables: Vec<_> = tables.iter().map(|table| format!("ONLY {table}")).collect();
    let lacks_identity =
        |leaf: &&RelationFacts| !leaf.has_full_identity && leaf.identity_index().is_none();
    (full_identities(leaves.iter().copied().filter(lacks_identity)), tables.join(", "))
}

/// `facts` are those of one table. An index would cost less WAL, but to drop it stops all updates.
pub fn old_values(facts: &Facts, version: u32) -> Option<Unmet> {
    let table = facts.resolved().flatten().next()?;
    let mut leaves = facts.family(table);
    leaves.retain(|part| part.holds_rows() && !part.has_full_identity);
    // A full identity stops updates unless each publication of the table has all its columns.
    let is_unsafe = leaves.iter().any(|leaf| leaf.has_column_list)
        || version >= 18 && table.columns.iter().any(|column| column.is_generated);
    (!leaves.is_empty() && !is_unsafe).then(|| Unmet {
        problem: format!(
            "the log lacks old values of {}, so its updates and deletes clear whole caches",
            table.quoted
        ),
        fix: full_identities(leaves.into_iter()).trim_end().into(),
        is_required: false,
    })
}

fn full_identities<'a>(leaves: impl Iterator<Item = &'a RelationFacts>) -> String {
    let alter =
        |leaf: &RelationFacts| format!("ALTER TABLE {} REPLICA IDENTITY FULL;\n", leaf.quoted);
    let statements: String = leaves.map(alter).collect();
    if statements.is_empty() { statements } else { format!("{IDENTITY_NOTE}{statements}") }
}
