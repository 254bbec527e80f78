//! Which column a name stands for, at one place in a query.

use std::collections::{HashMap, HashSet};

use sqlparser::ast::{Ident, With};

use super::{
    graph::{Graph, OccurrenceId, Term},
    mentions::name_part,
};
use crate::gateway::sql::Dialect;

/// These stand for other columns, or move with any update.
const SYSTEM_COLUMNS: [&str; 6] = ["xmin", "xmax", "cmin", "cmax", "ctid", "_rowid"];

/// The form in which two names of one column are equal. `name` is as the catalog has it.
pub fn stored_column_name(name: &str, dialect: Dialect) -> String {
    if dialect == Dialect::Postgres { name.into() } else { name.to_lowercase() }
}

pub fn column_name(ident: &Ident, dialect: Dialect) -> String {
    stored_column_name(&table_name(ident, dialect), dialect)
}

/// On MySQL, the server's settings say whether its case counts.
pub fn table_name(ident: &Ident, dialect: Dialect) -> String {
    let part = name_part(&ident.value, ident.quote_style);
    let is_folded = dialect == Dialect::Postgres && !part.is_quoted;
    if is_folded { part.text.to_ascii_lowercase() } else { part.text }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sameness {
    No,
    Perhaps,
    Yes,
}

/// Compares two results of [`table_name`].
pub fn same_table(a: &str, b: &str, dialect: Dialect) -> Sameness {
    if a == b {
        Sameness::Yes
    } else if stored_column_name(a, dialect) == stored_column_name(b, dialect) {
        Sameness::Perhaps
    } else {
        Sameness::No
    }
}

/// The columns of a table or a subquery.
#[derive(Clone, Default)]
pub struct Columns {
    /// Each one's name and value, where they are known.
    pub list: Vec<(Option<String>, Option<Term>)>,
    /// `list` has them all, in order.
    pub is_complete: bool,
}

impl Columns {
    /// Gives the first columns other names, as `AS t (a, b)` does.
    pub fn rename(&mut self, names: Vec<String>, dialect: Dialect) {
        // MySQL renames all or none, so a count that differs means that some are invisible.
        let fits = names.len() == self.list.len()
            || (names.len() < self.list.len() && dialect == Dialect::Postgres);
        if self.is_complete && fits {
            self.list.iter_mut().zip(names).for_each(|(column, name)| column.0 = Some(name));
        } else if !names.is_empty() {
            *self = Self::default();
        }
    }
}

/// One item of a `FROM`.
#[derive(Default)]
pub struct Source {
    schema: Option<String>,
    name: Option<String>,
    columns: Columns,
    by_name: HashMap<String, Option<Term>>,
    /// Any name that is not in `by_name` is none of its columns.
    is_closed: bool,
    occurrence: Option<OccurrenceId>,
}

impl Source {
    /// `path` is its alias, or its name as written.
    pub fn new(mut path: Vec<String>, columns: Columns, occurrence: Option<OccurrenceId>) -> Self {
        let named = columns.list.iter().filter_map(|(name, term)| Some((name.clone()?, *term)));
        Self {
            name: path.pop(),
            schema: path.pop(),
            by_name: named.collect(),
            is_closed: columns.is_complete && columns.list.iter().all(|(name, _)| name.is_some()),
            columns,
            occurrence,
        }
    }

    fn is_named(&self, qualifier: &[String], dialect: Dialect) -> Sameness {
        let same = |own: &Option<String>, other: &String, if_absent| {
            own.as_ref().map_or(if_absent, |own| same_table(own, other, dialect))
        };
        match qualifier {
            [] => Sameness::Yes,
            [name] => same(&self.name, name, Sameness::No),
            [.., schema, name] => {
                let schema = same(&self.schema, schema, Sameness::Perhaps);
                same(&self.name, name, Sameness::No).min(schema)
            }
        }
    }
}

/// The items of a `FROM`, or of one side of a join.
#[derive(Default)]
pub struct Tables {
    pub sources: Vec<Source>,
    /// The columns that `USING` makes one.
    pub merged: HashMap<String, Option<Term>>,
}

impl Tables {
    pub fn of(source: Source) -> Self {
        Self { sources: vec![source], merged: HashMap::new() }
    }

    pub fn append(&mut self, other: Self) {
        self.sources.extend(other.sources);
        self.merged.extend(other.merged);
    }

    pub fn is_closed(&self) -> bool {
        self.sources.iter().all(|source| source.is_closed)
    }

    pub fn column_names(&self) -> impl Iterator<Item = &String> {
        self.sources.iter().flat_map(|source| &source.columns.list).flat_map(|(name, _)| name)
    }

    pub fn occurrences(&self) -> impl Iterator<Item = OccurrenceId> {
        self.sources.iter().filter_map(|source| source.occurrence)
    }

    /// `Some` if one of them has the column, with its value if that is known.
    pub fn column(&self, name: &str, graph: &mut Graph) -> Option<Option<Term>> {
        if let Some(merged) = self.merged.get(name) {
            return Some(*merged);
        }
        let mut found = self.sources.iter().filter_map(|source| source.by_name.get(name));
        let first = *found.next()?;
        if let (Some(Term::Variable(variable, _)), Some(_)) = (first, found.next()) {
            graph.ambiguous.insert(variable);
        }
        graph.note_read(first);
        Some(first)
    }

    /// What `*` stands for, or `t.*` if there is a qualifier.
    pub fn star(&self, qualifier: &[String], dialect: Dialect, graph: &mut Graph) -> Columns {
        let named = |source: &&Source| source.is_named(qualifier, dialect);
        let sources = || self.sources.iter().filter(|source| named(source) != Sameness::No);
        graph.note_whole_rows(sources().filter_map(|source| source.occurrence));
        if sources().next().is_none() || sources().any(|source| named(&source) != Sameness::Yes) {
            return Columns::default();
        }
        let mut list: Vec<_> = sources().flat_map(|source| source.columns.list.clone()).collect();
        // Servers differ in where they put merged columns.
        let has_merged = qualifier.is_empty() && !self.merged.is_empty();
        for (name, term) in list.iter_mut().filter(|_| has_merged) {
            *term = *name.as_ref().and_then(|name| self.merged.get(name)).unwrap_or(term);
        }
        let is_complete = !has_merged && sources().all(|source| source.columns.is_complete);
        Columns { list, is_complete }
    }
}

#[derive(Clone, Copy)]
pub enum Frame<'s> {
    Outermost,
    Tables(&'s Tables),
    /// The names that a `SELECT` gives its results. Servers differ in where these hide columns.
    Aliases(&'s HashSet<String>),
    /// With how many of its queries are in sight.
    With(&'s With, usize),
}

#[derive(Clone, Copy)]
pub struct Scope<'s> {
    pub frame: Frame<'s>,
    pub outer: Option<&'s Scope<'s>>,
}

pub enum Meaning {
    Known(Term),
    Unknown,
    /// `t.a`, where `t` has no such column. To PostgreSQL it is the call `a(t)`.
    NoColumn,
}

impl<'s> Scope<'s> {
    pub const OUTERMOST: Scope<'static> = Scope { frame: Frame::Outermost, outer: None };

    pub fn with(&'s self, frame: Frame<'s>) -> Self {
        Self { frame, outer: Some(self) }
    }

    /// From this one outwards.
    pub fn chain(&'s self) -> impl Iterator<Item = &'s Self> {
        std::iter::successors(Some(self), |scope| scope.outer)
    }

    pub fn sources(&'s self) -> impl Iterator<Item = &'s Source> {
        self.chain().flat_map(|scope| match scope.frame {
            Frame::Tables(tables) => &tables.sources[..],
            _ => &[],
        })
    }

    pub fn note_whole_rows(&'s self, graph: &mut Graph) {
        graph.note_whole_rows(self.sources().filter_map(|source| source.occurrence));
    }

    /// It also notes as read each column that the name may stand for.
    pub fn resolve(&'s self, path: &[Ident], dialect: Dialect, graph: &mut Graph) -> Meaning {
        let Some((last, qualifier)) = path.split_last() else { return Meaning::Unknown };
        let name = column_name(last, dialect);
        let qualifier: Vec<_> = qualifier.iter().map(|part| table_name(part, dialect)).collect();
        let (mut is_in_doubt, mut is_alias) = (false, false);
        for scope in self.chain() {
            let found = match scope.frame {
                Frame::Aliases(aliases) if qualifier.is_empty() => {
                    is_alias |= aliases.contains(&name);
                    None
                }
                Frame::Tables(tables) if qualifier.is_empty() => {
                    let found = tables.column(&name, graph);
                    is_in_doubt |= found.is_none() && !tables.is_closed();
                    found
                }
                Frame::Tables(tables) => tables.sources.iter().find_map(|source| {
                    let sameness = source.is_named(&qualifier, dialect);
                    let found = source.by_name.get(&name).filter(|_| sameness != Sameness::No);
                    graph.note_read(found.copied().flatten());
                    let found = found.copied().filter(|_| sameness == Sameness::Yes);
                    is_in_doubt |= sameness != Sameness::No && found.is_none();
                    found
                }),
                _ => None,
            };
            if let Some(term) = found {
                let term = term.filter(|_| !is_in_doubt && !is_alias);
                return term.map_or(Meaning::Unknown, Meaning::Known);
            }
        }
        // It is a whole row, or a column that the catalog does not list.
        let is_any = !is_alias || SYSTEM_COLUMNS.contains(&&*name);
        let row = [table_name(last, dialect)];
        let may_be_read = |source: &&Source| match qualifier.is_empty() {
            true => is_any || source.is_named(&row, dialect) != Sameness::No,
            false => source.is_named(&qualifier, dialect) != Sameness::No,
        };
        let read = || self.sources().filter(may_be_read);
        graph.note_whole_rows(read().filter_map(|source| source.occurrence));
        match !qualifier.is_empty() && read().any(|source| source.is_closed) {
            true => Meaning::NoColumn,
            false => Meaning::Unknown,
        }
    }
}
