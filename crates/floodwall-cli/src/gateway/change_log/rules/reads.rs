//! The tables, views and functions that a cache's answers rest on.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    mentions::{has_escaped_name, mentions, volatile, words},
    operators::unnamed_calls,
};
use crate::gateway::{
    change_log::catalog::{
        Catalog, Function, Names, Relation, RelationKind, TableName, WrittenName,
    },
    sql::{Dialect, Token},
};

pub struct Reads<'a> {
    pub catalog: &'a Catalog,
    pub dialect: Dialect,
    /// All that was asked of the catalog, whether or not it had an answer.
    pub names: Names,
    pub relations: BTreeSet<TableName>,
    /// Tables of which any change clears the cache, and why.
    pub cleared: BTreeMap<TableName, String>,
    /// What may change an answer with nothing in the log to show it.
    pub hidden: BTreeSet<String>,
    /// Names that stand where only a table can, and name none.
    pub missing: BTreeSet<String>,
    pub volatile: BTreeSet<String>,
    /// Row-security conditions that have yet to be read, each with its table.
    pub conditions: Vec<(&'a TableName, &'a str)>,
    scanned_views: BTreeSet<&'a TableName>,
}

impl<'a> Reads<'a> {
    pub fn new(catalog: &'a Catalog, dialect: Dialect) -> Self {
        Self {
            catalog,
            dialect,
            names: Names::default(),
            relations: BTreeSet::new(),
            cleared: BTreeMap::new(),
            hidden: BTreeSet::new(),
            missing: BTreeSet::new(),
            volatile: BTreeSet::new(),
            conditions: Vec::new(),
            scanned_views: BTreeSet::new(),
        }
    }

    /// Notes that the cache reads `written`, if that is a relation.
    pub fn relation(&mut self, written: &WrittenName) -> Option<(&'a TableName, &'a Relation)> {
        self.names.relations.insert(written.clone());
        let name = self.catalog.resolved.get(written)?.as_ref()?;
        let Some(relation) = self.catalog.relations.get(name) else {
            self.missing.insert(name.to_string());
            return None;
        };
        if self.relations.insert(name.clone()) {
            match &relation.kind {
                RelationKind::Table(table) => {
                    self.conditions.extend(table.conditions.iter().map(|text| (name, &**text)));
                }
                RelationKind::View(text) if text.trim().is_empty() => {
                    self.hidden.insert(format!("{name} is a view whose text cannot be read"));
                }
                RelationKind::View(_) => {}
                RelationKind::Unlogged(what) => {
                    self.hidden.insert(format!("{name} is {what}, whose changes are not logged"));
                }
            }
        }
        Some((name, relation))
    }

    pub fn function(&mut self, written: WrittenName) {
        let what = format!("the function {}()", dotted(&written));
        self.call(written, &what);
    }

    fn call(&mut self, written: WrittenName, what: &str) {
        if let Some(Function::Opaque(_)) = self.catalog.functions.get(&written) {
            self.hidden.insert(format!("{what} may read any table"));
        }
        self.names.functions.insert(written);
    }

    /// Notes what a text's words show by themselves.
    pub fn note_words(&mut self, tokens: &[Token]) {
        self.volatile.extend(volatile(tokens));
        if self.dialect != Dialect::Postgres {
            return;
        }
        unnamed_calls(tokens).into_iter().for_each(|(name, what)| self.call(name, &what));
        if has_escaped_name(tokens) {
            self.hidden.insert("a name written as U&\"...\" cannot be looked up".into());
        }
    }

    /// Clears on every table that a word of `sql` may name, and on those behind such views.
    pub fn scan(&mut self, sql: &str, why: &str) {
        let mut texts = vec![sql];
        while let Some(text) = texts.pop() {
            self.note_words(&words(text, self.dialect).0);
            let Names { relations, functions } = mentions(text, self.dialect);
            functions.into_iter().for_each(|function| self.function(function));
            for written in &relations {
                let Some((name, relation)) = self.relation(written) else { continue };
                match &relation.kind {
                    RelationKind::Table(_) => self.clear(name, why),
                    RelationKind::View(text) if self.scanned_views.insert(name) => texts.push(text),
                    RelationKind::View(_) | RelationKind::Unlogged(_) => {}
                }
            }
        }
    }

    /// Whether every table behind the view already clears.
    pub fn has_scanned(&self, view: &TableName) -> bool {
        self.scanned_views.contains(view)
    }

    fn clear(&mut self, table: &TableName, why: &str) {
        self.cleared.entry(table.clone()).or_insert_with(|| why.into());
    }
}

pub fn dotted(name: &WrittenName) -> String {
    name.0.iter().map(|part| &*part.text).collect::<Vec<_>>().join(".")
}
