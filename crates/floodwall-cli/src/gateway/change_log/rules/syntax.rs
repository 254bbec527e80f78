//! Parses SQL, but only where `sqlparser` can be trusted to read it as the server does.

use std::ops::ControlFlow;

use sqlparser::{
    ast::{
        BinaryOperator, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident,
        JoinConstraint, JoinOperator, ObjectName, Query, Select, SelectFlavor, Visit, Visitor,
    },
    parser::Parser,
    tokenizer::Token as Kind,
};

use super::mentions::{name_part, written_name};
use crate::gateway::{
    change_log::catalog::WrittenName,
    sql::{Dialect, MAX_PARSED_TOKENS, Token},
};

const AGGREGATES: &str = "any_value array_agg avg bit_and bit_or bit_xor bool_and bool_or count \
    every group_concat json_agg json_arrayagg json_objectagg max min st_collect std stddev \
    stddev_pop stddev_samp string_agg sum var_pop var_samp variance";

/// Why a text's equalities cannot be followed. It ends the sentence "the query ...".
#[derive(Clone, Copy, Debug)]
pub struct Unfollowed(pub &'static str);

pub type Walked<T> = Result<T, Unfollowed>;

pub const UNKNOWN_SYNTAX: Unfollowed = Unfollowed("has syntax that Floodwall does not know");
pub const TOO_LARGE: Unfollowed = Unfollowed("is too large to work through");

/// In the tree, each parameter is `$n` for part `n` of the key. `tokens` are all those of `sql`.
pub fn parse(sql: &str, tokens: &[Token], dialect: Dialect) -> Walked<Query> {
    if tokens.len() > MAX_PARSED_TOKENS {
        return Err(TOO_LARGE);
    }
    let is_mysql = dialect == Dialect::MySql;
    if is_mysql && (sql.contains("/*!") || sql.contains("/*M!")) {
        return Err(Unfollowed("has a comment that the server may run"));
    }
    let (mut kinds, mut unnumbered) = (Vec::new(), 0);
    for (at, token) in tokens.iter().enumerate() {
        let follows = |words| at > 0 && tokens[at - 1].is(words);
        match token.text {
            "?" if is_mysql => {
                unnumbered += 1;
                kinds.push(Kind::Placeholder(format!("${unnumbered}")));
            }
            text if token.is_parameter(dialect) => {
                kinds.push(Kind::Placeholder(format!("${}", &text[1..])));
            }
            // `sqlparser` reads `TABLE t` in few of the places that allow it.
            _ if token.is("table") && !follows(". as") => {
                kinds.extend([Kind::make_keyword("SELECT"), Kind::Mul, Kind::make_keyword("FROM")]);
            }
            // These bind more loosely than AND, and `sqlparser` binds them more tightly.
            _ if is_mysql && token.is("|| xor") => kinds.push(Kind::make_keyword("OR")),
            "&&" if is_mysql => kinds.push(Kind::make_keyword("AND")),
            _ if is_mysql && token.is(":= rownum") => {
                return Err(Unfollowed("carries a value from row to row"));
            }
            _ => kinds.push(token.kind.clone()),
        }
    }
    while kinds.pop_if(|kind| *kind == Kind::SemiColon).is_some() {}
    let mut parser = Parser::new(dialect.grammar()).with_tokens(kinds);
    let query = parser.parse_query().map_err(|_| UNKNOWN_SYNTAX)?;
    require(parser.peek_token().token == Kind::EOF).map(|()| *query)
}

pub fn require(is_known: bool) -> Walked<()> {
    is_known.then_some(()).ok_or(UNKNOWN_SYNTAX)
}

/// Every field is named, so that a clause which `sqlparser` gains is a compile error here.
pub fn has_known_clauses(query: &Query) -> bool {
    let Query {
        with: _,
        body: _,
        order_by: _,
        limit_clause: _,
        fetch: _,
        locks: _,
        for_clause,
        settings,
        format_clause,
        pipe_operators,
    } = query;
    for_clause.is_none()
        && settings.is_none()
        && format_clause.is_none()
        && pipe_operators.is_empty()
}

pub fn is_known_select(select: &Select) -> bool {
    matches!(
        select,
        Select {
            select_token: _,
            optimizer_hints: _,
            distinct: _,
            select_modifiers: _,
            top: None,
            top_before_distinct: _,
            projection: _,
            exclude: None,
            into: None,
            from: _,
            lateral_views,
            prewhere: None,
            selection: _,
            connect_by,
            group_by: _,
            cluster_by,
            distribute_by,
            sort_by,
            having: _,
            named_window: _,
            qualify: None,
            window_before_qualify: _,
            value_table_mode: None,
            flavor: SelectFlavor::Standard,
        } if lateral_views.is_empty()
            && connect_by.is_empty()
            && cluster_by.is_empty()
            && distribute_by.is_empty()
            && sort_by.is_empty()
    )
}

/// Which sides of a join keep their rows that match none.
#[derive(Clone, Copy, PartialEq)]
pub enum Kept {
    Neither,
    Left,
    Right,
    Both,
}

pub fn join_kind(operator: &JoinOperator) -> Walked<(Kept, &JoinConstraint)> {
    use JoinOperator::*;
    let (kept, constraint) = match operator {
        Join(on) | Inner(on) | CrossJoin(on) | StraightJoin(on) => (Kept::Neither, on),
        Left(on) | LeftOuter(on) => (Kept::Left, on),
        Right(on) | RightOuter(on) => (Kept::Right, on),
        FullOuter(on) => (Kept::Both, on),
        _ => return Err(UNKNOWN_SYNTAX),
    };
    require(kept == Kept::Neither || *constraint != JoinConstraint::None)?;
    Ok((kept, constraint))
}

/// Conditions that are all true wherever `condition` is.
pub fn conjuncts(condition: &Expr) -> Vec<&Expr> {
    let (mut found, mut rest) = (Vec::new(), vec![condition]);
    while let Some(expr) = rest.pop() {
        match expr {
            Expr::Nested(inner) if !has_bare_or(inner) => rest.push(inner),
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                rest.extend([&**right, &**left]);
            }
            _ => found.push(expr),
        }
    }
    if has_bare_or(condition) { vec![condition] } else { found }
}

/// Whether it has an OR that nothing encloses. To the server that is the outermost operator,
/// wherever `sqlparser` has put it: it reads `a DIV 2 OR b` as `a DIV (2 OR b)`.
fn has_bare_or(expr: &Expr) -> bool {
    struct Finder {
        depth: usize,
    }
    fn encloses(expr: &Expr) -> bool {
        use Expr::*;
        matches!(expr, Nested(_) | Function(_) | Case { .. } | Cast { .. } | Tuple(_))
    }
    impl Visitor for Finder {
        type Break = ();

        fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
            self.depth += 1;
            ControlFlow::Continue(())
        }

        fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
            self.depth -= 1;
            ControlFlow::Continue(())
        }

        fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
            self.depth += usize::from(encloses(expr));
            match expr {
                Expr::BinaryOp { op: BinaryOperator::Or, .. } if self.depth == 0 => {
                    ControlFlow::Break(())
                }
                _ => ControlFlow::Continue(()),
            }
        }

        fn post_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
            self.depth -= usize::from(encloses(expr));
            ControlFlow::Continue(())
        }
    }
    expr.visit(&mut Finder { depth: 0 }).is_break()
}

/// The fields of `(a, b)`, or else the expression alone.
pub fn fields(expr: &Expr) -> &[Expr] {
    match expr {
        Expr::Tuple(fields) => fields,
        _ => std::slice::from_ref(expr),
    }
}

/// The parts of `a` or `t.a`.
pub fn column_path(expr: &Expr) -> Option<&[Ident]> {
    match expr {
        Expr::Identifier(name) => Some(std::slice::from_ref(name)),
        Expr::CompoundIdentifier(names) => Some(names),
        _ => None,
    }
}

pub fn idents(name: &ObjectName) -> Walked<Vec<Ident>> {
    name.0.iter().map(|part| part.as_ident().cloned().ok_or(UNKNOWN_SYNTAX)).collect()
}

pub fn written(path: &[Ident]) -> WrittenName {
    written_name(path.iter().map(|ident| name_part(&ident.value, ident.quote_style)).collect())
}

/// Whether it calls a built-in function with one of `names`, which spaces separate.
pub fn calls(function: &Function, names: &str) -> bool {
    let called = function.name.to_string();
    let called = called.strip_prefix("pg_catalog.").unwrap_or(&called);
    names.split(' ').any(|name| name.eq_ignore_ascii_case(called))
}

/// PostgreSQL's others need no listing, since it allows no plain column beside them.
pub fn is_aggregate(function: &Function) -> bool {
    function.over.is_none() && calls(function, AGGREGATES)
}

pub fn arguments(function: &Function) -> &[FunctionArg] {
    match &function.args {
        FunctionArguments::List(list) => &list.args,
        _ => &[],
    }
}

pub fn only_argument(function: &Function) -> Option<&Expr> {
    match arguments(function) {
        [FunctionArg::Unnamed(FunctionArgExpr::Expr(only))] => Some(only),
        _ => None,
    }
}

/// Whether one of them is like `t.*`.
pub fn has_whole_row(arguments: &[FunctionArg]) -> bool {
    arguments.iter().any(|argument| {
        let (FunctionArg::Named { arg, .. }
        | FunctionArg::ExprNamed { arg, .. }
        | FunctionArg::Unnamed(arg)) = argument;
        !matches!(arg, FunctionArgExpr::Expr(_) | FunctionArgExpr::Wildcard)
    })
}
