//! The data files. Each block follows a heading, and may have a second part:
//!
//! ```text
//! == name | the databases that it is for, if not all
//! body
//! --
//! second part
//! ```

pub struct Block<'a> {
    /// The fields of the heading, without the databases.
    pub heading: Vec<&'a str>,
    pub body: &'a str,
    pub second_part: &'a str,
}

/// Those for a database with one of these `traits`. Their headings have so many other `fields`.
pub fn parse<'a>(file: &'a str, fields: usize, traits: &[&str]) -> Vec<Block<'a>> {
    let blocks = file.strip_prefix("== ").unwrap().split("\n== ").filter_map(|block| {
        let (heading, rest) = block.split_once('\n').unwrap();
        let mut heading: Vec<_> = heading.split(" | ").collect();
        let is_wanted = (heading.split_off(fields).pop())
            .is_none_or(|only| only.split(", ").any(|name| traits.contains(&name)));
        let rest = rest.trim_end().trim_end_matches("\n--");
        let (body, second_part) = rest.split_once("\n--\n").unwrap_or((rest, ""));
        is_wanted.then_some(Block { heading, body, second_part })
    });
    blocks.collect()
}
