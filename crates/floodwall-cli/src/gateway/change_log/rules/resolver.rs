//! The graph that a walk builds, and the work that it may still spend on it.

use sqlparser::ast::{Expr, Ident};

use super::{
    graph::{Graph, Term},
    scope::{Scope, table_name},
    syntax::{TOO_LARGE, Walked},
    terms,
};
use crate::gateway::{key::KeyType, sql::Dialect};

/// Views and `WITH` queries are walked once for each use, which can double at each level.
const MAX_STEPS: usize = 500_000;

pub struct Resolver<'a> {
    pub graph: Graph<'a>,
    pub dialect: Dialect,
    pub views_entered: usize,
    key: Vec<KeyType>,
    steps: usize,
}

impl Resolver<'_> {
    pub fn new(key: Vec<KeyType>, dialect: Dialect) -> Self {
        Self { graph: Graph::new(), dialect, views_entered: 0, key, steps: 0 }
    }

    pub fn spend(&mut self, steps: usize) -> Walked<()> {
        self.steps += steps + 1;
        if self.steps > MAX_STEPS { Err(TOO_LARGE) } else { Ok(()) }
    }

    pub fn term(&mut self, expr: &Expr, scope: &Scope) -> Walked<Option<Term>> {
        self.spend(scope.sources().count())?;
        // A view has no parameters.
        let key = if self.views_entered > 0 { &[] } else { &self.key[..] };
        Ok(terms::term(expr, scope, key, self.dialect, &mut self.graph))
    }

    pub fn path(&self, idents: &[Ident]) -> Vec<String> {
        idents.iter().map(|ident| table_name(ident, self.dialect)).collect()
    }
}
