//! What a query's parameters are compared with, so that the database can be asked what that holds.

use std::ops::ControlFlow;

use sqlparser::{
    ast::{self, BinaryOperator, Expr, Select, TableFactor, Value, Visit, Visitor},
    parser::Parser,
    tokenizer::Token,
};

use super::{
    query::Query,
    stack::{MAX_PARSED_TOKENS, with_parser_stack},
    tokens::tokenize,
};

/// `column = parameter`, where an expression may stand for the column.
pub struct Comparison {
    /// An index into [`Query::parts`].
    pub parameter: usize,
    /// The query converts the parameter first.
    pub is_cast: bool,
    pub column: String,
    /// The query's `WITH` clause, if it has one.
    with: String,
    /// The column is in one of these.
    tables: Vec<String>,
}

impl Comparison {
    /// For each table that may hold the column, a query for `selected` from at most `rows` of its rows.
    pub fn probes(&self, selected: &str, rows: usize) -> impl Iterator<Item = String> {
        let Self { with, column, .. } = self;
        self.tables.iter().map(move |table| {
            format!(
                "{with} SELECT {selected} FROM {table} WHERE ({column}) IS NOT NULL LIMIT {rows}"
            )
        })
    }
}

/// None are found in a query that `sqlparser` cannot read, or that is too long for it.
pub fn comparisons(query: &Query) -> Vec<Comparison> {
    with_parser_stack(|| find(query))
}

fn find(query: &Query) -> Vec<Comparison> {
    let (tokens, _) = tokenize(&query.positional, query.dialect);
    let words = tokens.iter().filter(|token| !matches!(token.kind, Token::Whitespace(_)));
    if words.count() > MAX_PARSED_TOKENS {
        return Vec::new();
    }
    let mut indices = 0..;
    let numbered = tokens.into_iter().map(|token| match token.is_parameter(query.dialect) {
        true => Token::Placeholder(format!("${}", indices.next().unwrap_or_default())),
        false => token.kind,
    });
    let mut parser = Parser::new(query.dialect.grammar()).with_tokens(numbered.collect());
    let Ok(tree) = parser.parse_query() else { return Vec::new() };
    let with = tree.with.as_ref().map(without_parameters).unwrap_or_default();
    let mut finder = Finder { with, scopes: Vec::new(), found: Vec::new() };
    let _ = tree.visit(&mut finder);
    finder.found
}

struct Finder {
    with: String,
    /// The name and text of each table, for each `SELECT` that encloses the place being visited.
    scopes: Vec<Vec<(String, String)>>,
    found: Vec<Comparison>,
}

impl Finder {
    fn note(&mut self, column: &Expr, other: &Expr) {
        if let (Expr::Tuple(columns), Expr::Tuple(others)) = (column, other) {
            return columns.iter().zip(others).for_each(|(column, other)| self.note(column, other));
        }
        if let Expr::Array(array) = other {
            return array.elem.iter().for_each(|item| self.note(column, item));
        }
        let (Some((parameter, is_cast)), None) = (parameter(other), parameter(column)) else {
            return;
        };
        let qualifier = match column {
            Expr::CompoundIdentifier(names) => names.iter().rev().nth(1),
            _ => None,
        };
        let tables = self.scopes.iter().rev().flatten().filter(|(name, _)| {
            qualifier.is_none_or(|qualifier| qualifier.value.eq_ignore_ascii_case(name))
        });
        self.found.push(Comparison {
            parameter,
            is_cast,
            column: without_parameters(column),
            with: self.with.clone(),
            tables: tables.map(|(_, text)| text.clone()).collect(),
        });
    }
}

impl Visitor for Finder {
    type Break = ();

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<()> {
        let tables = select.from.iter().flat_map(tables_of);
        self.scopes.push(tables.map(|table| (name_of(table), without_parameters(table))).collect());
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, _: &Select) -> ControlFlow<()> {
        self.scopes.pop();
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        match expr {
            Expr::BinaryOp { left, op: BinaryOperator::Eq | BinaryOperator::Spaceship, right }
            | Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. }
            | Expr::IsNotDistinctFrom(left, right) => {
                self.note(left, right);
                self.note(right, left);
            }
            Expr::In { expr, target: ast::InTarget::List(list), .. } => {
                list.iter().for_each(|item| {
                    self.note(expr, item);
                    self.note(item, expr);
                })
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

fn tables_of(joined: &ast::TableWithJoins) -> Vec<&TableFactor> {
    let others = joined.joins.iter().map(|join| &join.relation);
    let flattened = |table| match table {
        &TableFactor::NestedJoin { ref table_with_joins, alias: None } => {
            tables_of(table_with_joins)
        }
        table => vec![table],
    };
    [&joined.relation].into_iter().chain(others).flat_map(flattened).collect()
}

fn name_of(table: &TableFactor) -> String {
    let name = match table {
        TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { alias: Some(alias), .. } => Some(&alias.name),
        TableFactor::Table { name, .. } => name.0.last().and_then(|part| part.as_ident()),
        _ => None,
    };
    name.map(|name| name.value.clone()).unwrap_or_default()
}

/// Its index, and whether it is cast.
fn parameter(expr: &Expr) -> Option<(usize, bool)> {
    match expr {
        Expr::Nested(inner) | Expr::Collate { expr: inner, .. } => parameter(inner),
        Expr::Subquery(query) => match &query.body.as_select()?.projection[..] {
            [ast::SelectItem::UnnamedExpr(only)] => parameter(only),
            _ => None,
        },
        Expr::Cast { expr, .. } => Some((parameter(expr)?.0, true)),
        Expr::Value(value) => match &value.value {
            Value::Placeholder(name) => Some((name.strip_prefix('$')?.parse().ok()?, false)),
            _ => None,
        },
        _ => None,
    }
}

fn without_parameters(node: &(impl ast::VisitMut + Clone + ToString)) -> String {
    let mut node = node.clone();
    let _ = ast::visit_expressions_mut(&mut node, |expr| {
        if let Some((_, false)) = parameter(expr) {
            *expr = Expr::value(Value::Null);
        }
        ControlFlow::<()>::Continue(())
    });
    node.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::sql::Dialect;

    fn probes(query: &str) -> Vec<(usize, Vec<String>)> {
        let found = comparisons(&Query::new(query, 1, Dialect::MySql).unwrap());
        found.iter().map(|found| (found.parameter, found.probes("1", 9).collect())).collect()
    }

    #[test]
    fn a_long_chain_of_operators_does_not_overflow_the_stack() {
        let chain = |terms| format!("SELECT 0{} FROM a WHERE id = $1", " + 1".repeat(terms));
        assert_eq!((probes(&chain(4_900)).len(), probes(&chain(20_000)).len()), (1, 0));
    }

    #[test]
    fn a_column_is_looked_for_in_the_tables_that_it_can_belong_to() {
        let probe =
            |table, column| format!(" SELECT 1 FROM {table} WHERE ({column}) IS NOT NULL LIMIT 9");
        assert_eq!(
            probes("SELECT 1 FROM a x JOIN b ON x.id = $1 WHERE ($1) = code AND n > $1"),
            [(0, vec![probe("a x", "x.id")]), (1, vec![probe("a x", "code"), probe("b", "code")])]
        );
        assert_eq!(probes("SELECT FROM WHERE = $1 ("), []);
    }
}
