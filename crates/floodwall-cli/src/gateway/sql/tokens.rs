//! `sqlparser`'s tokens, each with its place in the text.

use std::ops::Range;

use sqlparser::{
    dialect::{self, MySqlDialect, PostgreSqlDialect, SQLiteDialect},
    tokenizer::{self, Location, Tokenizer},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Postgres,
    MySql,
    Sqlite,
}

impl Dialect {
    pub fn grammar(self) -> &'static dyn dialect::Dialect {
        match self {
            Self::Postgres => &PostgreSqlDialect {},
            Self::MySql => &MySqlDialect {},
            Self::Sqlite => &SQLiteDialect {},
        }
    }
}

pub struct Token<'a> {
    pub kind: tokenizer::Token,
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

    /// A space or a comment.
    pub fn is_blank(&self) -> bool {
        matches!(self.kind, tokenizer::Token::Whitespace(_))
    }

    pub fn is_parameter(&self, dialect: Dialect) -> bool {
        let is_number = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_digit());
        match self.text.split_at_checked(1) {
            Some(("$", digits)) => !digits.is_empty() && is_number(digits),
            Some(("?", digits)) => dialect != Dialect::Postgres && is_number(digits),
            _ => false,
        }
    }
}

/// The tokens as far as they could be read, and whether that was to the end.
pub fn tokenize(sql: &str, dialect: Dialect) -> (Vec<Token<'_>>, bool) {
    let mut found = Vec::new();
    let mut tokenizer = Tokenizer::new(dialect.grammar(), sql).with_unescape(false);
    let is_whole = tokenizer.tokenize_with_location_into_buf(&mut found).is_ok();

    // A location counts lines and characters, from 1.
    let mut lines = vec![Vec::new()];
    for (at, character) in sql.char_indices() {
        lines.last_mut().into_iter().for_each(|line| line.push(at));
        lines.extend((character == '\n').then(Vec::new));
    }
    let offset = |Location { line, column }| {
        let line = lines.get((line as usize).wrapping_sub(1));
        *line.and_then(|line| line.get((column as usize).wrapping_sub(1))).unwrap_or(&sql.len())
    };
    let mut depth = 0_usize;
    let tokens = found.into_iter().map(|token| {
        let span = offset(token.span.start)..offset(token.span.end);
        depth = depth.saturating_sub(usize::from(token.token == tokenizer::Token::RParen));
        let text = sql.get(span.clone()).unwrap_or_default();
        let token = Token { kind: token.token, text, span, depth };
        depth += usize::from(token.kind == tokenizer::Token::LParen);
        token
    });
    (tokens.collect(), is_whole)
}
