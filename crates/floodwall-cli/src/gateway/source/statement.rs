//! Turns a configured query into one in which a row answers to its own key alone.
//!
//! Under a collation, `slug = ?` finds the row `abc` for the key `ABC`, and that entry would
//! outlive a purge of `abc`. So the comparison becomes `(slug = ? AND <slug's bytes> = ?)`: the
//! first half uses the index, and the second drops other spellings. As the database does it, this
//! holds under `LIMIT`, in aggregates, and when the column is not selected.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::{
    database::Dialect,
    tokens::{Kind, Token, tokenize},
    usage::{
        Equality, after_casts, equality, is_name, is_negated, is_only_returned, is_range_bound,
    },
};
use crate::gateway::key::KeyType;

/// Follows a text parameter that is no row's key, such as a search term.
const NOT_A_ROW_KEY: &str = "/* not a row key */";

/// SQL to send, and what to bind to each of its parameters.
pub struct Statement {
    pub sql: String,
    pub bindings: Vec<Binding>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Binding {
    /// Which part of the key.
    pub part: usize,
    /// What to send it as.
    pub key_type: KeyType,
}

impl Statement {
    pub fn new(query: &str, key: &[KeyType], dialect: Dialect) -> Result<Self> {
        let tokens = one_select(query, dialect)?;
        let text = |range: &Range<usize>| {
            &query[tokens[range.start].span.start..tokens[range.end - 1].span.end]
        };
        let mut statement = Self { sql: String::new(), bindings: Vec::new() };
        let mut copied = 0;
        for (at, part) in parameters(&tokens, key.len(), dialect)? {
            let (key_type, span) = (key[part], &tokens[at].span);
            let is_text = matches!(key_type, KeyType::Text | KeyType::Lowercase);
            let is_exempt = query[span.end..].trim_start().starts_with(NOT_A_ROW_KEY)
                || is_only_returned(&tokens, at);
            let is_negated = is_negated(&tokens, at);
            ensure!(
                !is_text || !is_negated || is_exempt || is_range_bound(&tokens, at),
                "the text parameter {0} stands under NOT or EXCEPT, where it cannot be a row's key. \
                 Write `{0} {NOT_A_ROW_KEY}`, and invalidate by tag or by cache",
                tokens[at].text
            );
            let equality = equality(&tokens, at, key_type).filter(|equality| match key_type {
                _ if is_exempt
                    || is_negated
                    || tokens[equality.whole.start].span.start < copied =>
                {
                    false
                }
                // MySQL compares text with a number as numbers, so that 0 finds 'abc'.
                KeyType::Integer => {
                    dialect == Dialect::MySql && is_name(&tokens[equality.column.clone()])
                }
                _ => is_text,
            });
            let Some(Equality { whole, column }) = equality else {
                ensure!(
                    !is_text || is_exempt || is_range_bound(&tokens, at),
                    "the text parameter {0} may find one row under several spellings, and a purge \
                     would miss all but one. Write `column = {0}`, or `lower(column) = {0}` with \
                     key = \"lowercase\". For a search term, write `{0} {NOT_A_ROW_KEY}`",
                    tokens[at].text
                );
                let parameter = statement.bind(Binding { part, key_type }, dialect);
                statement.sql.extend([&query[copied..span.start], &parameter]);
                copied = span.end;
                continue;
            };
            let (start, end) = (tokens[whole.start].span.start, tokens[whole.end - 1].span.end);
            let as_text = Binding { part, key_type: KeyType::Text };
            let given = statement.bind(as_text, dialect);
            let mut column = text(&column).to_owned();
            // A key is spelled as the JSON shows it, and for these types `::text` differs.
            if dialect == Dialect::Postgres
                && tokens[after_casts(&tokens, at + 1).min(tokens.len()) - 1]
                    .is("inet timestamp timestamptz")
            {
                column = format!("to_json({column}) #>> '{{}}'");
            }
            let exact = exact(&column, &statement.bind(as_text, dialect), key_type, dialect);
            let (before, after) = (&query[start..span.start], &query[span.end..end]);
            statement.sql += &query[copied..start];
            statement.sql += &format!("({before}{given}{after} AND {exact})");
            copied = end;
        }
        statement.sql += &query[copied..tokens[tokens.len() - 1].span.end];
        Ok(statement)
    }

    /// Adds a parameter, and returns how to write it.
    fn bind(&mut self, binding: Binding, dialect: Dialect) -> String {
        if dialect != Dialect::Postgres {
            self.bindings.push(binding);
            return "?".into();
        }
        // GROUP BY needs a repeat to be the same parameter. Text takes its type from each place.
        let is_repeat = |known: &Binding| *known == binding && binding.key_type == KeyType::Integer;
        let index = self.bindings.iter().position(is_repeat).unwrap_or_else(|| {
            self.bindings.push(binding);
            self.bindings.len() - 1
        });
        format!("${}", index + 1)
    }
}

fn one_select(query: &str, dialect: Dialect) -> Result<Vec<Token<'_>>> {
    let mut tokens = tokenize(query, dialect)?;
    while tokens.pop_if(|token| token.is(";")).is_some() {}
    ensure!(
        tokens.first().is_some_and(|token| token.is("select with values table (")),
        "it must start with SELECT or WITH, as connections are read-only"
    );
    ensure!(!tokens.iter().any(|token| token.is(";")), "it must be one statement");
    ensure!(
        dialect != Dialect::MySql || !tokens.iter().any(|token| token.is("||")),
        "what `||` means depends on sql_mode. Write OR, or CONCAT()"
    );
    Ok(tokens)
}

/// Each parameter's token, and the part of the key that it stands for.
fn parameters(tokens: &[Token], parts: usize, dialect: Dialect) -> Result<Vec<(usize, usize)>> {
    let mut found = Vec::new();
    let mut numbered = None;
    for (at, token) in tokens.iter().enumerate().filter(|(_, t)| t.kind == Kind::Parameter) {
        let is_numbered = token.text != "?";
        ensure!(*numbered.get_or_insert(is_numbered) == is_numbered, "use ? or $1, not both");
        let number =
            if is_numbered { token.text[1..].parse().unwrap_or(0) } else { found.len() + 1 };
        ensure!(parts > 0, "it must have no parameters");
        ensure!(
            (1..=parts).contains(&number),
            "it has a parameter {number}, but the key has {parts} part(s). To use a part twice, \
             write $1 both times"
        );
        found.push((at, number - 1));
    }
    if let Some(unused) = (0..parts).find(|part| found.iter().all(|(_, used)| used != part)) {
        let other_form = if dialect == Dialect::Postgres { "" } else { " or ?" };
        let number = unused + 1;
        match foreign_placeholder(tokens) {
            Some(form) => bail!(
                "{form} is not a parameter here. Write ${number}{other_form} for part {number} of the key"
            ),
            None => {
                bail!("it does not use part {number} of the key. Add ${number}{other_form} to it")
            }
        }
    }
    Ok(found)
}

/// How another client library would write a parameter, if the query seems to.
fn foreign_placeholder(tokens: &[Token]) -> Option<&'static str> {
    tokens.iter().enumerate().find_map(|(at, token)| {
        let adjoining = tokens.get(at + 1).filter(|next| next.span.start == token.span.end);
        match (token.text, adjoining.map(|next| (next.kind, next.text))) {
            ("%", Some((_, "s" | "d" | "("))) | ("'%s'", _) => Some("%s"),
            (":" | "=:", Some((Kind::Word, _))) => Some(":name"),
            ("@", Some((Kind::Word, _))) => Some("@name"),
            ("{", _) => Some("{name}"),
            ("?", _) if token.kind == Kind::Symbol => Some("?"),
            _ => None,
        }
    })
}

/// The condition that `column`, folded as keys are, is `parameter` byte for byte.
fn exact(column: &str, parameter: &str, key_type: KeyType, dialect: Dialect) -> String {
    let fold = if key_type == KeyType::Lowercase { "lower" } else { "" };
    match dialect {
        Dialect::Postgres => {
            format!(r#"{fold}(({column})::text COLLATE "default") COLLATE "C" = {parameter}"#)
        }
        Dialect::MySql => {
            let column = match key_type {
                // A number may print as 007 or 7.00, and the YEAR 2024 equals 24.
                KeyType::Integer => &format!(
                    "IF(CHARSET({column}) = 'binary', CONCAT(CAST({column} + 0 AS DECIMAL(65))), {column})"
                ),
                _ => column,
            };
            format!(
                "CAST({fold}(CONVERT({column} USING utf8mb4)) AS BINARY) = CAST({parameter} AS BINARY)"
            )
        }
        Dialect::Sqlite => format!("{fold}(CAST({column} AS TEXT)) COLLATE BINARY = {parameter}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    const QUERIES: [&str; 5] = [
        "SELECT a, '?$2' FROM t /* ? */ WHERE t.a = $1 AND NOT (b > $1::text) -- $3\nLIMIT 1;",
        "SELECT $1 AS a FROM t WHERE lower(a) = lower($1) COLLATE c OR ($1 = `b` && c)",
        "WITH k AS (SELECT 1 FROM t WHERE $1::text::inet = a) SELECT * FROM k",
        "SELECT CASE WHEN a = ? THEN 1 END FROM t",
        "SELECT a[1] FROM t WHERE a LIKE $1 /* not a row key */",
    ];

    #[test]
    fn any_query_is_refused_or_sent_with_a_binding_for_each_parameter() {
        let mut accepted = 0;
        fuzz::cases(20_000, |rng| {
            let dialect = fuzz::pick(rng, &[Dialect::Postgres, Dialect::MySql, Dialect::Sqlite]);
            let key = [fuzz::pick(rng, &[KeyType::Integer, KeyType::Text, KeyType::Lowercase])];
            let sample = fuzz::pick(rng, &QUERIES);
            let query = match rng.bool() {
                true => {
                    String::from_utf8_lossy(&fuzz::mutated(rng, sample.as_bytes())).into_owned()
                }
                false => format!(
                    "SELECT {}",
                    fuzz::text(rng, "$1 |$1 |= |a |where |not |lower|(|)|::|, |from ", 8)
                ),
            };
            let Ok(Statement { sql, bindings }) = Statement::new(&query, &key, dialect) else {
                return;
            };
            let tokens = tokenize(&sql, dialect).unwrap_or_else(|_| panic!("{query:?}"));
            let mut sent: Vec<_> = tokens
                .iter()
                .filter(|token| token.kind == Kind::Parameter)
                .map(|token| token.text)
                .collect();
            if dialect == Dialect::Postgres {
                sent.sort_unstable();
                sent.dedup();
            }
            assert!(!sent.is_empty() && sent.len() == bindings.len(), "{query:?} {sql:?}");
            accepted += 1;
        });
        assert!(accepted > 2000, "{accepted}");
    }
}
