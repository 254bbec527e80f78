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
};
use crate::gateway::key::KeyType;

/// Follows a text parameter that is no row's key, such as a search term.
const NOT_A_ROW_KEY: &str = "/* not a row key */";
const BEFORE_CONDITION: &str = "where and or not on having when";
const AFTER_CONDITION: &str = "and or then where group having window order limit offset fetch for \
    lock union intersect except join inner left right full cross natural straight_join ,";

/// SQL to send, and what to bind to each of its parameters.
pub struct Statement {
    pub sql: String,
    pub bindings: Vec<Binding>,
}

#[derive(Clone, Copy)]
pub struct Binding {
    /// Which part of the key.
    pub part: usize,
    /// What to send it as.
    pub key_type: KeyType,
}

/// `column = parameter`, either way round, as ranges of tokens.
struct Equality {
    whole: Range<usize>,
    column: Range<usize>,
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
            let equality = equality(&tokens, at, key_type).filter(|equality| match key_type {
                _ if is_exempt || tokens[equality.whole.start].span.start < copied => false,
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
            let exact = exact(text(&column), &statement.bind(as_text, dialect), key_type, dialect);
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
        self.bindings.push(binding);
        if dialect == Dialect::Postgres { format!("${}", self.bindings.len()) } else { "?".into() }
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
        bail!("it does not use part {0} of the key. Add ${0}{other_form} to it", unused + 1);
    }
    Ok(found)
}

/// The condition around the parameter at `at`, if it is an equality with no other parameter.
fn equality(tokens: &[Token], at: usize, key_type: KeyType) -> Option<Equality> {
    let is = |at: usize, words| tokens.get(at).is_some_and(|token| token.is(words));
    let mut key = at..at + 1;
    if key_type == KeyType::Lowercase && at >= 2 && is(at - 2, "lower") && is(at + 1, ")") {
        key = at - 2..at + 2;
    }
    key.end = after_casts(tokens, key.end);
    let depth = tokens[key.start].depth;
    let is_edge = |t: &Token, words| t.depth < depth || (t.depth == depth && t.is(words));
    let start = tokens[..key.start].iter().rposition(|t| is_edge(t, BEFORE_CONDITION))? + 1;
    let rest = tokens.get(key.end..)?;
    let end = key.end + rest.iter().position(|t| is_edge(t, AFTER_CONDITION)).unwrap_or(rest.len());
    let column = if key.end == end && is(key.start - 1, "= == <=>") {
        start..key.start - 1
    } else if key.start == start && is(key.end, "= == <=>") {
        key.end + 1..end
    } else {
        return None;
    };
    let operand = tokens.get(column.clone())?;
    let is_operand = !operand.first()?.is("any all some")
        && !operand
            .iter()
            .any(|t| t.kind == Kind::Parameter || is_edge(t, "select then else end ,"));
    // `lower(name) = 'ann'` finds Ann, whose own key is another entry unless keys fold as well.
    let changes_case = operand[0].is("lower upper lcase ucase") && is(column.start + 1, "(");
    let folds = key_type == KeyType::Lowercase;
    (is_operand && (folds || !changes_case)).then_some(Equality { whole: start..end, column })
}

fn is_name(tokens: &[Token]) -> bool {
    tokens.iter().all(|token| token.kind != Kind::Symbol || token.is("."))
}

/// A parameter that is an item of the outer select list finds no row.
fn is_only_returned(tokens: &[Token], at: usize) -> bool {
    let mut outer = tokens[..at].iter().filter(|token| token.depth == 0);
    let clause = outer.rfind(|token| token.is("select from"));
    tokens[at].depth == 0
        && clause.is_some_and(|clause| clause.is("select"))
        && tokens[at - 1].is("select ,")
        && tokens.get(after_casts(tokens, at + 1)).is_none_or(|next| next.is("as , from"))
}

/// Skips any `::type` and `COLLATE name` that start at `at`.
fn after_casts(tokens: &[Token], mut at: usize) -> usize {
    while tokens.get(at).is_some_and(|token| token.is(":: collate")) {
        at += 2;
    }
    at
}

/// As in `name > $2`, the cursor of a page.
fn is_range_bound(tokens: &[Token], at: usize) -> bool {
    tokens[at - 1].is("< <= > >=")
}

/// The condition that `column`, folded as keys are, is `parameter` byte for byte.
fn exact(column: &str, parameter: &str, key_type: KeyType, dialect: Dialect) -> String {
    let fold = if key_type == KeyType::Lowercase { "lower" } else { "" };
    let same_bytes = match dialect {
        Dialect::Postgres => {
            format!(r#"{fold}(({column})::text COLLATE "default") COLLATE "C" = {parameter}"#)
        }
        Dialect::MySql => format!(
            "CAST({fold}(CONVERT({column} USING utf8mb4)) AS BINARY) = CAST({parameter} AS BINARY)"
        ),
        Dialect::Sqlite => format!("{fold}(CAST({column} AS TEXT)) COLLATE BINARY = {parameter}"),
    };
    match key_type {
        // A numeric column is exact already, and may print as 007 or 7.00.
        KeyType::Integer => format!("(CHARSET({column}) = 'binary' OR {same_bytes})"),
        _ => same_bytes,
    }
}
