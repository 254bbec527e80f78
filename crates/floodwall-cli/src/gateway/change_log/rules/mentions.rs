//! What a text's words may name. This needs no grammar, so it serves for any syntax.

use sqlparser::tokenizer::Token as Kind;

use crate::gateway::{
    change_log::catalog::{NamePart, Names, WrittenName},
    sql::{Dialect, Token, tokenize},
};

const VOLATILE_CALLS: &str = "now clock_timestamp statement_timestamp transaction_timestamp \
    timeofday sysdate curdate curtime random rand gen_random_uuid uuid uuid_short nextval currval";
const VOLATILE_WORDS: &str = "current_date current_time current_timestamp localtime localtimestamp \
    utc_date utc_time utc_timestamp 'now' 'today' 'yesterday' 'tomorrow'";
/// With an argument, these depend on nothing else.
const VOLATILE_WITHOUT_ARGUMENTS: &str = "unix_timestamp unixepoch";

/// The tokens other than spaces and comments, and whether the text could be read to its end.
pub fn words(sql: &str, dialect: Dialect) -> (Vec<Token<'_>>, bool) {
    let (mut tokens, is_whole) = tokenize(sql, dialect);
    tokens.retain(|token| !token.is_blank());
    (tokens, is_whole)
}

/// `text` is as the tokenizer leaves it, with each quote inside still doubled.
pub fn name_part(text: &str, quote: Option<char>) -> NamePart {
    let text = match quote {
        Some(quote) => text.replace(&format!("{quote}{quote}"), &quote.to_string()),
        None => text.into(),
    };
    NamePart { text, is_quoted: quote.is_some() }
}

/// A part before the schema can only name the database that is in use.
pub fn written_name(mut parts: Vec<NamePart>) -> WrittenName {
    WrittenName(parts.split_off(parts.len().saturating_sub(2)))
}

/// Every name as a relation, and as a function too if a bracket follows it.
pub fn mentions(sql: &str, dialect: Dialect) -> Names {
    // The server runs these comments, and the tokenizer opens only the second kind.
    let sql = sql.replace("/*M!", "/*!");
    let mut names = Names::default();
    let is_whole = add_mentions(&sql, dialect, &mut names);
    // Where a string with a backslash ends depends on the server's settings.
    if !is_whole || sql.contains('\\') {
        add_mentions(&sql.replace('\\', " "), dialect, &mut names);
    }
    if !is_whole {
        let is_kept = |c: char| c.is_alphanumeric() || "_.(\"`".contains(c);
        let bare = sql.replace(|c| !is_kept(c), " ");
        add_mentions(&bare, dialect, &mut names);
        add_mentions(&bare.replace(['"', '`'], " "), dialect, &mut names);
    }
    names
}

fn add_mentions(sql: &str, dialect: Dialect, names: &mut Names) -> bool {
    let (tokens, is_whole) = words(sql, dialect);
    let mut parts = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        let Some(part) = as_name(token) else { continue };
        parts.push(part);
        let next = tokens.get(at + 1).map(|next| &next.kind);
        if next == Some(&Kind::Period) && tokens.get(at + 2).and_then(as_name).is_some() {
            continue;
        }
        let name = written_name(std::mem::take(&mut parts));
        if next == Some(&Kind::LParen) {
            names.functions.insert(name.clone());
        } else if dialect == Dialect::Postgres && at > 0 && tokens[at - 1].is(".") {
            // It takes `t.f` for the call `f(t)`.
            names.functions.extend(name.0.last().map(|last| WrittenName(vec![last.clone()])));
        }
        names.relations.insert(name);
    }
    is_whole
}

pub fn as_name(token: &Token) -> Option<NamePart> {
    let part = match &token.kind {
        Kind::Word(word) => name_part(&word.value, word.quote_style),
        // A name under MySQL's `ANSI_QUOTES`.
        Kind::DoubleQuotedString(text) => name_part(text, Some('"')),
        _ => return None,
    };
    (!part.text.is_empty() && !part.text.contains('\0')).then_some(part)
}

/// What makes the answer change with no write, such as `now()`.
pub fn volatile(tokens: &[Token]) -> impl Iterator<Item = String> {
    tokens.iter().enumerate().filter_map(|(at, token)| {
        let is_next = |ahead: usize, text| tokens.get(at + ahead).is_some_and(|next| next.is(text));
        let is_call = is_next(1, "(")
            && (token.is(VOLATILE_CALLS)
                || (token.is(VOLATILE_WITHOUT_ARGUMENTS) && is_next(2, ")")));
        let brackets = if is_call { "()" } else { "" };
        (is_call || token.is(VOLATILE_WORDS))
            .then(|| format!("{}{brackets}", token.text.to_lowercase()))
    })
}

/// Whether PostgreSQL's `U&"..."` spells a name by its code points.
pub fn has_escaped_name(tokens: &[Token]) -> bool {
    tokens.windows(3).any(|three| {
        three[0].is("u")
            && three[1].is("&")
            && three[2].text.starts_with('"')
            && three[0].span.end + 1 == three[2].span.start
    })
}
