//! What a `SELECT` makes of the rows that it finds: its columns, groups and windows.

use std::collections::HashSet;

use sqlparser::ast::{
    Distinct, Expr, GroupByExpr, Ident, NamedWindowExpr, Select, SelectItem,
    SelectItemQualifiedWildcardKind, WindowType,
};

use super::{
    graph::{RegionId, Term, VariableId},
    resolver::Resolver,
    results::{Origin, ResultColumn, Results},
    scope::{Columns, Scope, Tables, column_name},
    syntax::{self, UNKNOWN_SYNTAX, Walked, idents},
};

/// The calls in some expressions, outside their subqueries.
#[derive(Default)]
pub struct Calls {
    pub any: bool,
    pub has_aggregate: bool,
    pub windows: Vec<WindowType>,
}

/// What its `FROM` and `WHERE` give.
pub struct Rows<'s> {
    pub tables: &'s Tables,
    pub region: RegionId,
    /// Those before it belong to the queries around.
    pub first_variable: VariableId,
}

/// Its columns, and the names that it gives to anything but a column of that name.
pub fn projection(
    resolver: &mut Resolver,
    select: &Select,
    tables: &Tables,
    scope: &Scope,
) -> Walked<(Columns, HashSet<String>)> {
    let dialect = resolver.dialect;
    let own_name = |expr| Some(column_name(syntax::column_path(expr)?.last()?, dialect));
    let mut columns = Columns { list: Vec::new(), is_complete: true };
    let mut aliases = HashSet::new();
    for item in &select.projection {
        let qualifier = match item {
            SelectItem::UnnamedExpr(expr) => {
                columns.list.push((own_name(expr), resolver.term(expr, scope)?));
                continue;
            }
            SelectItem::ExprWithAlias { expr, alias } => {
                let name = Some(column_name(alias, dialect));
                aliases.extend(name.clone().filter(|_| name != own_name(expr)));
                columns.list.push((name, resolver.term(expr, scope)?));
                continue;
            }
            SelectItem::Wildcard(_) => Vec::new(),
            SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
                resolver.path(&idents(name)?)
            }
            _ => return Err(UNKNOWN_SYNTAX),
        };
        let star = tables.star(&qualifier, dialect, &mut resolver.graph);
        // It may be that of a table further out.
        if star.list.is_empty() && !qualifier.is_empty() {
            scope.note_whole_rows(&mut resolver.graph);
        }
        resolver.spend(star.list.len() + tables.sources.len())?;
        columns.is_complete &= star.is_complete;
        columns.list.extend(star.list);
    }
    Ok((columns, aliases))
}

/// Traces `columns` back to the rows, where no grouping or window mixes them.
pub fn results(
    resolver: &mut Resolver,
    select: &Select,
    columns: Columns,
    calls: &Calls,
    Rows { tables, region, first_variable }: Rows,
    scope: &Scope,
) -> Walked<Results> {
    let grouping = grouping(resolver, select, &columns, tables, scope)?;
    let is_grouped = grouping.as_ref().is_some_and(|terms| !terms.is_empty());
    let is_one_group = grouping.is_none() || calls.has_aggregate || select.having.is_some();
    let partitions = calls.windows.iter().map(|window| partition(resolver, window, select, scope));
    let partitions = partitions.collect::<Walked<Vec<_>>>()?;
    let compared = grouping.iter().flatten().chain(partitions.iter().flatten()).count();
    resolver.spend(columns.list.len() * (1 + compared))?;
    let origin = |term: Term| {
        let is_of_one_row = match &grouping {
            Some(terms) if is_grouped => terms.contains(&Some(term)),
            _ => !is_one_group,
        };
        let binds_rows = !matches!(select.distinct, Some(Distinct::On(_)))
            && partitions.iter().all(|terms| terms.contains(&Some(term)));
        let is_known = match term {
            Term::Variable(variable, _) => variable >= first_variable && is_of_one_row,
            Term::Part(_) => true,
        };
        is_known.then_some(Origin { term, region, binds_rows })
    };
    let result = |(name, term): (_, Option<Term>)| ResultColumn {
        name,
        origins: term.and_then(origin).into_iter().collect(),
    };
    Ok(Results {
        columns: columns.list.into_iter().map(result).collect(),
        is_complete: columns.is_complete,
        // Any call may be of an aggregate.
        implied: (is_grouped || !(is_one_group || calls.any)).then_some(region),
        occurrences: 0..0,
    })
}

/// The terms of `GROUP BY`. `None` if a row can be in several groups, as under `ROLLUP`.
fn grouping(
    resolver: &mut Resolver,
    select: &Select,
    results: &Columns,
    tables: &Tables,
    scope: &Scope,
) -> Walked<Option<Vec<Option<Term>>>> {
    let GroupByExpr::Expressions(exprs, modifiers) = &select.group_by else {
        return Err(UNKNOWN_SYNTAX);
    };
    let mut terms = Vec::new();
    for expr in exprs {
        resolver.spend(results.list.len())?;
        terms.push(match expr {
            Expr::GroupingSets(_) | Expr::Cube(_) | Expr::Rollup(_) | Expr::Tuple(_) => {
                return Ok(None);
            }
            Expr::Function(call) if syntax::calls(call, "rollup cube") => return Ok(None),
            Expr::Value(value) => {
                let place = value.to_string().parse::<usize>().ok();
                let result = place.and_then(|place| results.list.get(place.checked_sub(1)?));
                result.filter(|_| results.is_complete).and_then(|(_, term)| *term)
            }
            Expr::Identifier(ident)
                if let name = Some(column_name(ident, resolver.dialect))
                    && tables.is_closed()
                    && !tables.column_names().any(|own| Some(own) == name.as_ref()) =>
            {
                results.list.iter().find(|(own, _)| *own == name).and_then(|(_, term)| *term)
            }
            _ => resolver.term(expr, scope)?,
        });
    }
    Ok(modifiers.is_empty().then_some(terms))
}

/// The terms of a window's `PARTITION BY`.
fn partition(
    resolver: &mut Resolver,
    window: &WindowType,
    select: &Select,
    scope: &Scope,
) -> Walked<Vec<Option<Term>>> {
    resolver.spend(select.named_window.len())?;
    let dialect = resolver.dialect;
    let named = |name: &Ident| {
        let name = column_name(name, dialect);
        let mut windows = select.named_window.iter();
        match &windows.find(|window| column_name(&window.0, dialect) == name)?.1 {
            NamedWindowExpr::WindowSpec(spec) => Some(spec),
            NamedWindowExpr::NamedWindow(_) => None,
        }
    };
    let spec = match window {
        WindowType::WindowSpec(spec) => spec.window_name.as_ref().map_or(Some(spec), named),
        WindowType::NamedWindow(name) => named(name),
    };
    spec.iter().flat_map(|spec| &spec.partition_by).map(|expr| resolver.term(expr, scope)).collect()
}
