//! `${NAME}` in a config's strings.

use std::env;

/// Only `${NAME}` is special: SQL is full of `$1`, and `$${` stands for a plain `${`.
pub fn expand(mut text: &str) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        expanded += before;
        if before.ends_with('$') {
            expanded.push('{');
            text = after;
            continue;
        }
        let (name, rest) = after
            .split_once('}')
            .filter(|(name, _)| !name.is_empty() && name.chars().all(is_in_name))
            .ok_or("write a variable as ${NAME}, or a plain ${ as $${")?;
        expanded += &env::var(name).map_err(|_| {
            format!("the environment variable {name} is not set, or not UTF-8; set it")
        })?;
        text = rest;
    }
    Ok(expanded + text)
}

/// Whether `$NAME` seems to stand for a variable: as the whole value, or as an upper-case word of
/// one that is not SQL. Taken as it is, it would be a token or password that anyone can guess.
pub fn lacks_braces(text: &str, is_sql: bool) -> bool {
    text.match_indices('$').any(|(at, _)| {
        let (before, after) = (&text[..at], &text[at + 1..]);
        let name = after.split(|c| !is_in_name(c)).next().unwrap_or_default();
        let is_whole = before.is_empty() && name == after;
        let is_word = !before.ends_with(|c| is_in_name(c) || c == '$')
            && name.len() > 1
            && !name.contains(char::is_lowercase);
        name.starts_with(char::is_alphabetic) && (is_whole || (is_word && !is_sql))
    })
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}
