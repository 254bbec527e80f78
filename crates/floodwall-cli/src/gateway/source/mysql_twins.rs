//! MySQL sends two types in a form that can mean two values. A `TIMESTAMP` is local time, which
//! repeats when the clocks go back. A `BIT` is bytes, or digits if an expression computed it. So a
//! query that returns one is wrapped, to return a twin of it in a form that has one meaning.

use anyhow::Result;
use sqlx::{Column, TypeInfo, mysql::MySqlColumn};

use super::{database::Dialect, tokens::tokenize};

pub struct Twin<'a> {
    /// The name of the column that it repeats.
    pub of: &'a str,
    expression: String,
}

pub fn twins(columns: &[MySqlColumn]) -> Vec<Twin<'_>> {
    columns.iter().filter_map(twin).collect()
}

fn twin(column: &MySqlColumn) -> Option<Twin<'_>> {
    let name = || format!("floodwall_row.`{}`", column.name().replace('`', "``"));
    let expression = match column.type_info().name() {
        // UNIX_TIMESTAMP reads the stored instant, where CONVERT_TZ would read the local time.
        "TIMESTAMP" => {
            format!("TIMESTAMP '1970-01-01 00:00:00' + INTERVAL UNIX_TIMESTAMP({}) SECOND", name())
        }
        "BIT" => format!("{} | 0", name()),
        _ => return None,
    };
    Some(Twin { of: column.name(), expression })
}

/// Returns the query's own columns, then the twins.
pub fn with_twins(query: &str, twins: &[Twin]) -> Result<String> {
    if twins.is_empty() {
        return Ok(query.into());
    }
    let added: Vec<_> = twins.iter().map(|twin| twin.expression.as_str()).collect();
    let (added, query) = (added.join(", "), keeping_order(query)?);
    Ok(format!("SELECT floodwall_row.*, {added} FROM ({query}) AS floodwall_row"))
}

/// A subquery's `ORDER BY` is ignored unless it has a `LIMIT`.
fn keeping_order(query: &str) -> Result<String> {
    let mut tokens = tokenize(query, Dialect::MySql)?;
    // In `t.rows`, the word is no keyword.
    tokens.retain(|token| !query[..token.span.start].ends_with('.') || token.is(")"));
    // Brackets around the whole query are no subquery.
    let opening = tokens.iter().take_while(|token| token.is("(")).count();
    let inner = tokens[opening..].iter().rev().skip_while(|token| token.is(")"));
    let depth = inner.map(|token| token.depth).min().unwrap_or(0);
    let order = tokens.iter().rposition(|token| token.depth == depth && token.is("order"));
    let Some(order) = order else { return Ok(query.into()) };
    let next = tokens[order..].iter().find(|token| {
        token.depth < depth || (token.depth == depth && token.is("limit fetch rows for lock"))
    });
    if next.is_some_and(|next| next.is("limit fetch rows")) {
        return Ok(query.into());
    }
    let (before, after) = query.split_at(next.map_or(query.len(), |next| next.span.start));
    Ok(format!("{before} LIMIT {} {after}", u64::MAX))
}
