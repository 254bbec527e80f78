//! PostgreSQL's operators and casts, which call functions that a query does not name.

use super::mentions::as_name;
use crate::gateway::{
    change_log::catalog::{NamePart, WrittenName},
    sql::Token,
};

const SIGNS: &str = "+-*/<>=~!@#%^&|`?";

/// Each one's name among [`Names::functions`](super::Names), and what to call it in a message.
pub fn unnamed_calls(tokens: &[Token]) -> Vec<(WrittenName, String)> {
    let name = |text, is_quoted| WrittenName(vec![NamePart { text, is_quoted }]);
    // `IN`, `USING`, `LIKE` and many more stand for these.
    let implied = "a comparison operator or an implicit cast of yours";
    let mut calls = vec![(name("(implied)".into(), true), implied.into())];

    let is_sign = |token: &Token| token.text.chars().all(|sign| SIGNS.contains(sign));
    let runs = tokens.chunk_by(|a, b| is_sign(a) && is_sign(b) && a.span.end == b.span.start);
    for run in runs.filter(|run| is_sign(&run[0])) {
        let signs: String = run.iter().map(|token| token.text).collect();
        calls.push((name(format!("(operator){signs}"), true), format!("the operator {signs}")));
    }

    // For each open bracket, whether it is that of a `CAST`.
    let mut brackets = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        brackets.truncate(token.depth);
        if token.is("(") {
            brackets.push(at > 0 && tokens[at - 1].is("cast"));
        } else if token.is("::") || token.is("as") && brackets.last() == Some(&true) {
            let has_schema = tokens.get(at + 2).is_some_and(|next| next.is("."));
            let target = tokens.get(at + if has_schema { 3 } else { 1 }).and_then(as_name);
            calls.extend(target.map(|NamePart { text, is_quoted }| {
                (name(format!("(cast){text}"), is_quoted), format!("the cast to {text}"))
            }));
        }
    }
    calls
}
