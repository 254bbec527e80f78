//! Which expressions stand for a column's value, or for a part of the key.

use sqlparser::ast::{CastKind, Expr, Value};

use super::{
    graph::{Graph, Term},
    kinds::{self, Likeness},
    scope::{Meaning, Scope},
    syntax::{calls, column_path, only_argument},
};
use crate::gateway::{
    change_log::{catalog::ValueKind, collation::keeps_to_families},
    key::KeyType,
    sql::Dialect,
};

/// Something that is done to a value.
enum Wrapper {
    /// `lower` or `COLLATE`.
    Folding,
    Cast(String),
    UuidToBytes,
}

/// `key` has the type of each parameter.
pub fn term(
    mut expr: &Expr,
    scope: &Scope,
    key: &[KeyType],
    dialect: Dialect,
    graph: &mut Graph,
) -> Option<Term> {
    let mut wrappers = Vec::new();
    while let Some((inner, wrapper)) = unwrapped(expr, dialect) {
        wrappers.extend(wrapper);
        expr = inner;
    }
    let bare = match expr {
        Expr::Value(value) => {
            let Value::Placeholder(name) = &value.value else { return None };
            let number: usize = name.strip_prefix('$')?.parse().ok()?;
            Term::Part(number.checked_sub(1).filter(|part| *part < key.len())?)
        }
        _ => match scope.resolve(column_path(expr)?, dialect, graph) {
            Meaning::Known(term) => term,
            Meaning::Unknown | Meaning::NoColumn => return None,
        },
    };
    match bare {
        Term::Part(part) => {
            let keeps_key = |wrapper: &Wrapper| match (wrapper, key[part]) {
                (Wrapper::Folding, KeyType::Text | KeyType::Lowercase | KeyType::Uuid) => true,
                (Wrapper::Cast(target), key_type) => {
                    kinds::cast_keeps_key(key_type, target, dialect)
                }
                (Wrapper::UuidToBytes, KeyType::Uuid) => dialect == Dialect::MySql,
                _ => false,
            };
            wrappers.iter().all(keeps_key).then_some(bare)
        }
        Term::Variable(variable, own) => {
            let column = graph.variables[variable].column;
            let likeness = |wrapper: &Wrapper| match wrapper {
                Wrapper::Folding if column.kind == ValueKind::Text => Likeness::Family,
                Wrapper::Cast(target) => kinds::of_cast(column, target, dialect),
                _ => Likeness::Loose,
            };
            let likeness = wrappers.iter().map(likeness).fold(own, Ord::max);
            (likeness != Likeness::Loose).then_some(Term::Variable(variable, likeness))
        }
    }
}

fn unwrapped(expr: &Expr, dialect: Dialect) -> Option<(&Expr, Option<Wrapper>)> {
    Some(match expr {
        Expr::Nested(inner) => (inner, None),
        Expr::Collate { expr, collation }
            if keeps_to_families(&collation.0.last()?.as_ident()?.value, dialect) =>
        {
            (expr, Some(Wrapper::Folding))
        }
        Expr::Cast { kind: CastKind::Cast | CastKind::DoubleColon, expr, data_type, .. } => {
            (expr, Some(Wrapper::Cast(data_type.to_string().to_lowercase())))
        }
        Expr::Function(call) if calls(call, "lower") => {
            (only_argument(call)?, Some(Wrapper::Folding))
        }
        Expr::Function(call) if calls(call, "uuid_to_bin") => {
            (only_argument(call)?, Some(Wrapper::UuidToBytes))
        }
        _ => return None,
    })
}
