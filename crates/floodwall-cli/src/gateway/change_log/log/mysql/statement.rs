//! What a statement that the binlog has as text can have changed.

/// A name in lower case, with its database if it was written.
pub type Name = (Option<String>, String);

#[derive(Debug, PartialEq)]
pub enum Statement {
    Begin,
    /// A rollback too, since it is logged only if a table could not take it back.
    End,
    XaStart,
    /// Each has the transaction's name, in hex.
    XaEnd(String),
    XaCommit(String),
    XaRollback(String),
    Harmless,
    Truncate(Vec<Name>),
    /// It changes no table or view but these.
    Ddl(Vec<Name>),
    DropsDatabase(String),
    ChangesRoutine,
    UnknownDdl,
    /// Triggers, views and functions let it write to tables that it does not name.
    Write,
}

#[derive(Debug, PartialEq)]
enum Token {
    /// In lower case, as is a quoted name.
    Word(String),
    Quoted(String),
    Text(String),
    Sign(char),
}

impl Token {
    fn is(&self, words: &str) -> bool {
        matches!(self, Self::Word(word) if words.split(' ').any(|known| known == word))
    }

    fn name(&self) -> Option<&String> {
        match self {
            Self::Word(name) | Self::Quoted(name) => Some(name),
            _ => None,
        }
    }
}

/// Any DDL is shorter, and a write needs no reading.
const MAX_TOKENS: usize = 100_000;
const KINDS: &str = "table tables view index sequence database schema function procedure package \
    trigger event user role server tablespace";

pub fn classify(sql: &[u8]) -> Statement {
    // By far the most common.
    match sql {
        b"BEGIN" => return Statement::Begin,
        b"COMMIT" | b"ROLLBACK" => return Statement::End,
        _ => {}
    }
    let text = String::from_utf8_lossy(sql);
    let (tokens, is_whole) = tokenize(&text);
    let mut tokens = &tokens[..];
    if let [set, statement, rest @ ..] = tokens
        && set.is("set")
        && statement.is("statement")
    {
        tokens = rest.splitn(2, |token| token.is("for")).nth(1).unwrap_or_default();
    }
    let [Token::Word(verb), rest @ ..] = tokens else { return Statement::Write };
    let next_is = |words| rest.first().is_some_and(|token| token.is(words));
    // In another character set, a name may be misread, or a byte of one taken for a quote.
    let is_sure = is_whole && str::from_utf8(sql).is_ok();
    match verb.as_str() {
        "xa" => xa(rest),
        "savepoint" | "release" | "flush" | "optimize" | "grant" | "revoke" => Statement::Harmless,
        "rollback" if next_is("to") => Statement::Harmless,
        "set" if next_is("password default") => Statement::Harmless,
        // MariaDB's `ANALYZE UPDATE` runs the update.
        "analyze" if next_is("table tables") => Statement::Harmless,
        "insert" | "delete" if is_rds_bookkeeping(rest) => Statement::Harmless,
        "truncate" if is_sure => Statement::Truncate(names(rest)),
        "create" | "alter" | "drop" | "rename" | "repair" if is_sure => ddl(verb, rest),
        "create" | "alter" | "drop" | "rename" | "repair" | "truncate" => Statement::UnknownDdl,
        _ => Statement::Write,
    }
}

/// Amazon RDS logs its own heartbeat as text, whatever the format. No table of `mysql` can have a
/// trigger.
fn is_rds_bookkeeping(tokens: &[Token]) -> bool {
    matches!(tokens, [first, database, Token::Sign('.'), Token::Word(table), rest @ ..]
        if first.is("into from") && database.is("mysql") && table.starts_with("rds_")
            && !rest.iter().any(|token| token.is("using")))
}

/// The server writes these itself, as `XA END X'61',X'',1`.
fn xa(tokens: &[Token]) -> Statement {
    let parts = tokens.iter().filter_map(|token| match token {
        Token::Text(hex) => Some(hex.as_str()),
        _ => None,
    });
    let name = parts.collect::<Vec<_>>().join(",");
    match tokens.first().and_then(Token::name).map(String::as_str) {
        Some("start") => Statement::XaStart,
        Some("end") => Statement::XaEnd(name),
        Some("commit") => Statement::XaCommit(name),
        Some("rollback") => Statement::XaRollback(name),
        _ => Statement::Write,
    }
}

fn ddl(verb: &str, tokens: &[Token]) -> Statement {
    let Some(at) = tokens.iter().position(|token| token.is(KINDS)) else {
        return Statement::UnknownDdl;
    };
    let (before, kind, rest) = (&tokens[..at], &tokens[at], &tokens[at + 1..]);
    let has = |tokens: &[Token], word| tokens.iter().any(|token| token.is(word));
    if kind.is("database schema") {
        let name = rest.iter().find(|token| !token.is("if not exists")).and_then(Token::name);
        return match name {
            _ if verb != "drop" && !has(before, "replace") => Statement::Harmless,
            Some(name) => Statement::DropsDatabase(name.clone()),
            None => Statement::UnknownDdl,
        };
    }
    if kind.is("function procedure package") {
        Statement::ChangesRoutine
    } else if kind.is("trigger event user role server tablespace") {
        Statement::Harmless
    } else if kind.is("table") && verb == "create" && has(rest, "select") {
        // With its rows logged, it would have no `SELECT`.
        Statement::Write
    } else if has(before, "temporary") {
        Statement::Harmless
    } else if kind.is("view") {
        Statement::Ddl(names(rest.split(|token| token.is("as")).next().unwrap_or_default()))
    } else {
        Statement::Ddl(names(rest))
    }
}

/// All that may be the name of a table which the statement changes.
fn names(tokens: &[Token]) -> Vec<Name> {
    let (mut names, mut depth) = (Vec::new(), 0_usize);
    for (at, token) in tokens.iter().enumerate() {
        match token {
            Token::Sign('(') => depth += 1,
            Token::Sign(')') => depth = depth.saturating_sub(1),
            _ => {}
        }
        let Some(name) = token.name().filter(|_| depth == 0) else { continue };
        // All of these are reserved, so a bare one is no table's name or database's.
        let introduces_no_table = |token: &Token| token.is("references like column add");
        let (before, database) = match &tokens[..at] {
            [before @ .., database, Token::Sign('.')] if !database.is("table exists to as on") => {
                (before, database.name().cloned())
            }
            before => (before, None),
        };
        let is_mere_mention = match before {
            [.., Token::Sign('.'), _] => false,
            before => before.last().is_some_and(introduces_no_table),
        };
        if !is_mere_mention && tokens.get(at + 1) != Some(&Token::Sign('.')) {
            names.push((database, name.clone()));
        }
    }
    names
}

/// Also says whether that is all of it. `sqlparser` would not do: it skips some of the comments
/// that a server runs, and reads a write of any size to its end.
fn tokenize(mut sql: &str) -> (Vec<Token>, bool) {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || "_$".contains(c) || !c.is_ascii();
    let mut tokens = Vec::new();
    while let Some(first) = sql.chars().next().filter(|_| tokens.len() < MAX_TOKENS) {
        let is_dashes = sql.strip_prefix("--").is_some_and(|rest| rest.starts_with(|c| c <= ' '));
        sql = if let Some(code) = sql.strip_prefix("/*!").or_else(|| sql.strip_prefix("/*M!")) {
            code.trim_start_matches(|c: char| c.is_ascii_digit())
        } else if let Some(comment) = sql.strip_prefix("/*") {
            comment.split_once("*/").unwrap_or_default().1
        } else if let Some(rest) = sql.strip_prefix("*/") {
            rest
        } else if first == '#' || is_dashes {
            sql.split_once('\n').unwrap_or_default().1
        } else if "'\"`".contains(first) {
            let Some((text, rest)) = unquote(&sql[1..], first) else { return (tokens, false) };
            tokens.push(if first == '\'' { Token::Text(text) } else { Token::Quoted(text) });
            rest
        } else if is_in_word(first) {
            let (word, rest) = sql.split_at(sql.find(|c| !is_in_word(c)).unwrap_or(sql.len()));
            tokens.push(Token::Word(word.to_lowercase()));
            rest
        } else {
            tokens.extend((first > ' ').then_some(Token::Sign(first)));
            &sql[1..]
        };
    }
    (tokens, sql.is_empty())
}

/// The text in lower case, and what follows its closing quote.
fn unquote(sql: &str, quote: char) -> Option<(String, &str)> {
    let (mut text, mut letters) = (String::new(), sql.chars());
    loop {
        match letters.next()? {
            '\\' if quote != '`' => text.push(letters.next()?),
            letter if letter != quote => text.push(letter),
            _ if letters.as_str().starts_with(quote) => text.extend(letters.next()),
            _ => return Some((text.to_lowercase(), letters.as_str())),
        }
    }
}
