//! Splits SQL just far enough to find its parameters and what they are compared with.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::database::Dialect;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A keyword, a name or a number.
    Word,
    /// A string, or a name in quotes.
    Quoted,
    Parameter,
    Symbol,
}

pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub span: Range<usize>,
    /// How many brackets enclose it. A bracket counts as outside itself.
    pub depth: usize,
}

impl Token<'_> {
    /// Whether it is one of `words`, which spaces separate, in either case.
    pub fn is(&self, words: &str) -> bool {
        words.split(' ').any(|word| word.eq_ignore_ascii_case(self.text))
    }
}

/// Leaves out spaces and comments.
pub fn tokenize(sql: &str, dialect: Dialect) -> Result<Vec<Token<'_>>> {
    let (mut tokens, mut start, mut depth) = (Vec::new(), 0, 0_usize);
    while start < sql.len() {
        let (kind, length) =
            next(&sql[start..], dialect).context("a quote or comment never ends")?;
        let span = start..start + length;
        start = span.end;
        let Some(kind) = kind else {
            // Pasted from a web page, it looks like a space in the database's own error too.
            ensure!(
                !sql[span].starts_with(|c: char| !c.is_ascii()),
                "it has a no-break or other special space. Type a plain one in its place"
            );
            continue;
        };
        let text = match &sql[span.clone()] {
            "&&" if dialect == Dialect::MySql => "AND",
            text => text,
        };
        depth = depth.saturating_sub(usize::from(matches!(text, ")" | "]")));
        tokens.push(Token { kind, text, span, depth });
        depth += usize::from(matches!(text, "(" | "["));
    }
    Ok(tokens)
}

/// The kind and length of what `rest` starts with.
fn next(rest: &str, dialect: Dialect) -> Option<(Option<Kind>, usize)> {
    let run = |from: usize, belongs: fn(char) -> bool| {
        rest[from..].find(|c| !belongs(c)).map_or(rest.len(), |length| from + length)
    };
    let (postgres, mysql) = (dialect == Dialect::Postgres, dialect == Dialect::MySql);
    let first = rest.chars().next()?;
    let (kind, length) = match rest.as_bytes() {
        _ if first.is_whitespace() => return Some((None, first.len_utf8())),
        [b'-', b'-', after @ ..] if !mysql || after.first().is_none_or(u8::is_ascii_whitespace) => {
            return Some((None, run(0, |c| c != '\n')));
        }
        [b'#', ..] if mysql => return Some((None, run(0, |c| c != '\n'))),
        [b'/', b'*', ..] => return Some((None, rest[2..].find("*/")? + 4)),
        [b'\'' | b'"', ..] => (Kind::Quoted, quoted(rest, mysql)?),
        [b'`', ..] => (Kind::Quoted, quoted(rest, false)?),
        [b'e' | b'E', b'\'', ..] if postgres => (Kind::Quoted, 1 + quoted(&rest[1..], true)?),
        [b'[', ..] if dialect == Dialect::Sqlite => (Kind::Quoted, rest.find(']')? + 1),
        [b'$', b'0'..=b'9', ..] => (Kind::Parameter, run(1, |c| c.is_ascii_digit())),
        [b'?', ..] if !postgres => (Kind::Parameter, run(1, |c| c.is_ascii_digit())),
        [b'$', ..] if postgres => {
            let tag = &rest[..rest[1..].find('$')? + 2];
            (Kind::Quoted, rest[tag.len()..].find(tag)? + 2 * tag.len())
        }
        [b'&', b'&', ..] | [b'|', b'|', ..] => (Kind::Symbol, 2),
        [b'<' | b'>' | b'=' | b'!' | b':', ..] => (Kind::Symbol, run(0, |c| "<>=!:".contains(c))),
        _ if is_in_word(first) => (Kind::Word, run(0, is_in_word)),
        _ => (Kind::Symbol, first.len_utf8()),
    };
    Some((Some(kind), length))
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '$'
}

fn quoted(rest: &str, backslash_escapes: bool) -> Option<usize> {
    let (bytes, mut at) = (rest.as_bytes(), 1);
    loop {
        let is_quote = *bytes.get(at)? == bytes[0];
        if is_quote && bytes.get(at + 1) != Some(&bytes[0]) {
            return Some(at + 1);
        }
        at += if is_quote || (backslash_escapes && bytes[at] == b'\\') { 2 } else { 1 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn any_text_is_refused_or_split_in_order_with_only_spaces_and_comments_left_out() {
        let mut accepted = 0;
        fuzz::cases(20_000, |rng| {
            let dialect = fuzz::pick(rng, &[Dialect::Postgres, Dialect::MySql, Dialect::Sqlite]);
            let sql = fuzz::text(rng, "'|\"|`|e'|$|$1|$a$|?|--|#|/*|*/|[|]|(|)|::|=|&&|a| ", 10);
            let Ok(tokens) = tokenize(&sql, dialect) else { return };
            let mut end = 0;
            for span in tokens
                .iter()
                .map(|token| token.span.clone())
                .chain(std::iter::once(sql.len()..usize::MAX))
            {
                let gap = sql[end..span.start].trim_start();
                let is_comment = ["--", "#", "/*"].iter().any(|start| gap.starts_with(start));
                assert!(!span.is_empty() && (gap.is_empty() || is_comment), "{sql:?}");
                end = span.end;
            }
            accepted += 1;
        });
        assert!(accepted > 5000, "{accepted}");
    }
}
