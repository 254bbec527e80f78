//! Notes the columns, functions and subqueries that an expression reads.

use std::ops::ControlFlow;

use sqlparser::ast::{
    AccessExpr, Expr, Ident, InTarget, Query, TableFactor, Value, Visit, Visitor,
};

use super::Walker;
use crate::gateway::{
    change_log::rules::{
        graph::RegionId,
        scope::{Meaning, Scope},
        select_list::Calls,
        syntax::{self, UNKNOWN_SYNTAX, Unfollowed, Walked, idents, written},
    },
    sql::Dialect,
};

impl Walker<'_> {
    /// Notes all that `node` reads, and takes none of it for an equality.
    pub(super) fn visit(
        &mut self,
        node: &impl Visit,
        scope: &Scope,
        region: RegionId,
    ) -> Walked<()> {
        self.visit_into(&mut Calls::default(), node, scope, region)
    }

    pub(super) fn visit_into(
        &mut self,
        calls: &mut Calls,
        node: &impl Visit,
        scope: &Scope,
        region: RegionId,
    ) -> Walked<()> {
        let mut reader = Reader { walker: self, calls, scope, region, depth: 0 };
        node.visit(&mut reader).break_value().map_or(Ok(()), Err)
    }

    /// Notes what an expression reads by itself, without its operands.
    fn read(&mut self, expr: &Expr, scope: &Scope, calls: &mut Calls) -> Walked<()> {
        match expr {
            Expr::Identifier(name) => self.read_column(std::slice::from_ref(name), scope)?,
            Expr::CompoundIdentifier(path) => self.read_column(path, scope)?,
            Expr::MatchAgainst { columns, .. } => {
                for column in columns {
                    self.read_column(&idents(column)?, scope)?;
                }
            }
            // To MySQL, `text 'a'` is a column and its alias.
            Expr::TypedString(typed) if self.reads.dialect == Dialect::MySql => {
                self.read_column(&[Ident::new(typed.data_type.to_string())], scope)?;
            }
            // It is a name under MySQL's `ANSI_QUOTES`.
            Expr::Value(value) if let Value::DoubleQuotedString(text) = &value.value => {
                self.read_column(&[Ident::with_quote('"', text)], scope)?;
            }
            Expr::Wildcard(_) | Expr::QualifiedWildcard(..) => {
                scope.note_whole_rows(&mut self.resolver.graph);
            }
            Expr::CompoundFieldAccess { access_chain, .. } => {
                scope.note_whole_rows(&mut self.resolver.graph);
                for access in access_chain {
                    if let AccessExpr::Dot(Expr::Identifier(field)) = access {
                        self.may_call(field);
                    }
                }
            }
            Expr::Function(call) => {
                self.reads.function(written(&idents(&call.name)?));
                if syntax::has_whole_row(syntax::arguments(call)) {
                    scope.note_whole_rows(&mut self.resolver.graph);
                }
                calls.any = true;
                calls.has_aggregate |= syntax::is_aggregate(call);
                calls.windows.extend(call.over.clone());
            }
            Expr::In { target: InTarget::Table { .. }, .. } => return Err(UNKNOWN_SYNTAX),
            _ => {}
        }
        Ok(())
    }

    fn read_column(&mut self, path: &[Ident], scope: &Scope) -> Walked<()> {
        self.resolver.spend(scope.sources().count())?;
        if let (Meaning::NoColumn, Some(last)) =
            (scope.resolve(path, self.resolver.dialect, &mut self.resolver.graph), path.last())
        {
            self.may_call(last);
        }
        Ok(())
    }

    /// PostgreSQL takes `t.f` for the call `f(t)`.
    fn may_call(&mut self, field: &Ident) {
        if self.resolver.dialect == Dialect::Postgres {
            self.reads.function(written(std::slice::from_ref(field)));
        }
    }
}

/// Hands a walker each expression and each outermost subquery of a node.
struct Reader<'r, 'a> {
    walker: &'r mut Walker<'a>,
    calls: &'r mut Calls,
    scope: &'r Scope<'r>,
    region: RegionId,
    /// How many subqueries enclose the place being visited.
    depth: usize,
}

impl Reader<'_, '_> {
    fn outside_subqueries(
        &mut self,
        read: impl FnOnce(&mut Self) -> Walked<()>,
    ) -> ControlFlow<Unfollowed> {
        let read = self.walker.resolver.spend(0).and_then(|()| match self.depth {
            0 => read(self),
            _ => Ok(()),
        });
        read.map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}

impl Visitor for Reader<'_, '_> {
    type Break = Unfollowed;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Unfollowed> {
        // An aggregate in there belongs to this SELECT if its argument does.
        self.calls.any = true;
        self.outside_subqueries(|it| it.walker.query(query, it.scope, it.region).map(drop))?;
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<Unfollowed> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Unfollowed> {
        self.outside_subqueries(|it| it.walker.read(expr, it.scope, it.calls))
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Unfollowed> {
        self.outside_subqueries(|it| {
            let arguments = match factor {
                TableFactor::Table { args: Some(call), .. } => &call.args[..],
                TableFactor::Function { args, .. } => args,
                _ => &[],
            };
            if syntax::has_whole_row(arguments) {
                it.scope.note_whole_rows(&mut it.walker.resolver.graph);
            }
            Ok(())
        })
    }
}
