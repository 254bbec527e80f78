//! Reads all that a cache's config says that it depends on.

use anyhow::{Context, Result, bail, ensure};

use super::{
    graph::{Term, WHOLE_QUERY},
    mentions::{as_name, words, written_name},
    reads::Reads,
    scope::stored_column_name,
    syntax::Unfollowed,
    walk::Walker,
};
use crate::gateway::{
    change_log::{
        catalog::{Catalog, RelationKind, WrittenName},
        subject::{Dependency, Subject},
    },
    sql::{Dialect, Token, with_parser_stack},
};

/// What was read, and the first fault of `depends_on`.
pub fn walk<'a>(subject: &Subject, catalog: &'a Catalog) -> (Walker<'a>, Result<()>) {
    with_parser_stack(|| walk_each(subject, catalog))
}

fn walk_each<'a>(subject: &Subject, catalog: &'a Catalog) -> (Walker<'a>, Result<()>) {
    let mut walker = Walker::new(Reads::new(catalog, subject.dialect), subject.key.types());
    if let Some(query) = &subject.query {
        let region = walker.resolver.graph.region_in(WHOLE_QUERY);
        walker.text(query, "the query", region);
    }
    // A row that adds a key must reach the filter, even if `query` never reads its table.
    if let Some(keys_query) = &subject.keys_query {
        let region = walker.resolver.graph.region_in(WHOLE_QUERY);
        let first = walker.resolver.graph.occurrences.len();
        let columns = walker.text(keys_query, "`keys_query`", region);
        if grows_only_with_rows(keys_query, subject.dialect) {
            walker.resolver.graph.only_adding_keys = first..walker.resolver.graph.occurrences.len();
        }
        if columns.is_complete && columns.list.len() == subject.key.len() {
            for (part, (_, term)) in columns.list.into_iter().enumerate() {
                term.inspect(|term| walker.resolver.graph.equate(region, *term, Term::Part(part)));
            }
        }
    }
    let (mut outcome, first) = (Ok(()), walker.resolver.graph.occurrences.len());
    for dependency in &subject.depends_on {
        let added = add_dependency(&mut walker, subject, dependency);
        outcome =
            outcome.and(added.with_context(|| format!("`depends_on` `{}`", dependency.table)));
    }
    walker.resolver.graph.listed = first..walker.resolver.graph.occurrences.len();
    walker.conditions();
    (walker, outcome)
}

/// True of inner joins and their unions. With a subquery, an outer join or a count, a row that goes
/// can add a key, as under `NOT EXISTS`.
fn grows_only_with_rows(query: &str, dialect: Dialect) -> bool {
    const OTHERS: &str =
        "with table left right full except minus group having over limit offset fetch";
    let (tokens, is_whole) = words(query, dialect);
    let is_plain = |(at, token): (usize, &Token)| {
        let follows = |back, words| at >= back && tokens[at - back].is(words);
        let is_branch =
            at == 0 || follows(1, "union") || follows(2, "union") && follows(1, "all distinct");
        let is_other = token.is(OTHERS) || token.is("on") && follows(1, "distinct");
        !is_other && (is_branch || !token.is("select"))
    };
    is_whole && tokens.iter().enumerate().all(is_plain)
}

fn add_dependency(walker: &mut Walker, subject: &Subject, dependency: &Dependency) -> Result<()> {
    let (dialect, Dependency { table, key }) = (subject.dialect, dependency);
    let name = table_name(table, dialect).context(
        "it is no table's name. Write it as a query would, such as `shop` or `sales.shop`",
    )?;
    let (region, first) =
        (walker.resolver.graph.region_in(WHOLE_QUERY), walker.resolver.graph.occurrences.len());
    let walked = walker.relation(&name, region);
    let (_, relation) = walker.reads.relation(&name).context("there is no such table or view")?;
    if let RelationKind::Unlogged(what) = &relation.kind {
        bail!("it is {what}, whose changes are not logged. List the tables behind it instead");
    }
    ensure!(
        key.is_empty() || key.len() == subject.key.len(),
        "its `key` has {} column(s). Give one for each part of the cache's key ({}), or none",
        key.len(),
        subject.key.names().join(", ")
    );
    let columns = walked.map(|(columns, _)| columns).unwrap_or_else(|Unfollowed(why)| {
        walker.reads.scan(table, &format!("the cache's config {why}"));
        Default::default()
    });
    if key.is_empty() {
        walker.obstruct(first, "`depends_on` gives no `key` for it");
    }
    walker.resolver.graph.note_whole_rows(first..walker.resolver.graph.occurrences.len());
    for (part, wanted) in key.iter().enumerate() {
        let names = || relation.columns.iter().map(|column| &*column.name);
        let found = (names().find(|name| name == wanted))
            .or_else(|| names().find(|name| name.eq_ignore_ascii_case(wanted)))
            .with_context(|| {
                format!(
                    "it has no column `{wanted}`. It has {}",
                    Vec::from_iter(names()).join(", ")
                )
            })?;
        let found = Some(stored_column_name(found, dialect));
        if let Some((_, Some(term))) = columns.list.iter().find(|(name, _)| *name == found) {
            walker.resolver.graph.equate(region, *term, Term::Part(part));
        }
    }
    Ok(())
}

fn table_name(text: &str, dialect: Dialect) -> Option<WrittenName> {
    let parts = match &words(text, dialect) {
        (tokens, true) => match &tokens[..] {
            [name] => vec![as_name(name)?],
            [schema, dot, name] if dot.is(".") => vec![as_name(schema)?, as_name(name)?],
            _ => return None,
        },
        _ => return None,
    };
    Some(written_name(parts))
}
