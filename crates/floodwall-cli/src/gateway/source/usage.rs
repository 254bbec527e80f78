//! How a query uses the parameter whose token is at `at`.

use std::ops::Range;

use super::tokens::{Kind, Token};
use crate::gateway::key::KeyType;

const BEFORE_CONDITION: &str = "where and or xor not on having when";
const AFTER_CONDITION: &str = "and or xor then where group having window order limit offset fetch \
    for lock union intersect except join inner left right full cross natural straight_join ,";

/// `column = parameter`, either way round, as ranges of tokens.
pub struct Equality {
    pub whole: Range<usize>,
    pub column: Range<usize>,
}

/// The condition around the parameter at `at`, if it is an equality with no other parameter.
pub fn equality(tokens: &[Token], at: usize, key_type: KeyType) -> Option<Equality> {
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

pub fn is_name(tokens: &[Token]) -> bool {
    tokens.iter().all(|token| token.kind != Kind::Symbol || token.is("."))
}

/// A parameter that is an item of the outer select list finds no row.
pub fn is_only_returned(tokens: &[Token], at: usize) -> bool {
    let mut outer = tokens[..at].iter().filter(|token| token.depth == 0);
    let clause = outer.rfind(|token| token.is("select from"));
    tokens[at].depth == 0
        && clause.is_some_and(|clause| clause.is("select"))
        && tokens[at - 1].is("select ,")
        && tokens.get(after_casts(tokens, at + 1)).is_none_or(|next| next.is("as , from"))
}

/// Skips any `::type` and `COLLATE name` that start at `at`.
pub fn after_casts(tokens: &[Token], mut at: usize) -> usize {
    while tokens.get(at).is_some_and(|token| token.is(":: collate")) {
        at += 2;
    }
    at
}

/// As in `name > $2`, the cursor of a page.
pub fn is_range_bound(tokens: &[Token], at: usize) -> bool {
    tokens[at - 1].is("< <= > >=")
}

/// Whether a match may exclude rows, as under `NOT EXISTS`. A stricter match would then let in more.
pub fn is_negated(tokens: &[Token], at: usize) -> bool {
    let (mut depth, mut in_condition) = (tokens[at].depth, true);
    for token in tokens[..at].iter().rev() {
        if token.depth < depth {
            (depth, in_condition) = (token.depth, true);
        }
        if token.depth == depth {
            if token.is("except minus") || (in_condition && token.is("not <> != !")) {
                return true;
            }
            in_condition &=
                !token.is(AFTER_CONDITION) && !token.is("on when else from materialized");
        }
    }
    false
}
