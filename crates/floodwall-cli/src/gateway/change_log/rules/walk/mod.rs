//! Walks a query, and the views that it reads, to build the graph of its equalities.

mod reader;

use std::collections::BTreeSet;

use sqlparser::ast::{
    BinaryOperator, Cte, Expr, Ident, InTarget, JoinConstraint, OrderBy, Query, Select, SetExpr,
    SetQuantifier, TableAlias, TableFactor, TableWithJoins,
};

use super::{
    graph::{Occurrence, OccurrenceId, RegionId, Term, Variable, WHOLE_QUERY},
    kinds::Likeness,
    mentions::words,
    reads::{Reads, dotted},
    resolver::Resolver,
    results::Results,
    scope::{
        Columns, Frame, Sameness, Scope, Source, Tables, column_name, same_table,
        stored_column_name, table_name,
    },
    select_list::{self, Calls, Rows},
    syntax::{self, Kept, TOO_LARGE, UNKNOWN_SYNTAX, Unfollowed, Walked, idents, require, written},
    using,
};
use crate::gateway::{
    change_log::catalog::{RelationKind, WrittenName},
    key::KeyType,
    sql::Dialect,
};

const MAX_OCCURRENCES: usize = 256;
const MAX_DEPTH: usize = 40;
/// It may have to be parsed, which costs far more than a name does.
const STEPS_OF_A_QUERY: usize = 1000;

pub struct Walker<'a> {
    pub reads: Reads<'a>,
    pub resolver: Resolver<'a>,
    depth: usize,
    /// The `WITH` queries that are being walked, each with whether it was found to read itself.
    open_ctes: Vec<(*const Cte, bool)>,
}

/// Where an item of a `FROM` stands.
#[derive(Clone, Copy)]
struct Place<'s> {
    outer: &'s Scope<'s>,
    /// `outer`, and the items before this one.
    lateral: &'s Scope<'s>,
    region: RegionId,
}

impl<'a> Walker<'a> {
    pub fn new(reads: Reads<'a>, key: Vec<KeyType>) -> Self {
        Self { resolver: Resolver::new(key, reads.dialect), reads, depth: 0, open_ctes: Vec::new() }
    }

    /// Walks a whole text in `region`. If it cannot, each table that the text may name clears, for
    /// a reason that starts with `what`.
    pub fn text(&mut self, sql: &str, what: &str, region: RegionId) -> Columns {
        let first = self.resolver.graph.occurrences.len();
        match self.try_text(sql, region) {
            Ok(results) => results.expose(region, &mut self.resolver.graph),
            Err(Unfollowed(why)) => {
                let why = format!("{what} {why}");
                self.obstruct(first, &why);
                self.reads.scan(sql, &why);
                Columns::default()
            }
        }
    }

    /// Makes the occurrences from `first` on clear the cache.
    pub fn obstruct(&mut self, first: OccurrenceId, why: &str) {
        for occurrence in &mut self.resolver.graph.occurrences[first..] {
            occurrence.columns_read = None;
            occurrence.obstacle.get_or_insert_with(|| why.into());
        }
    }

    /// The columns of a table or a view, and the occurrence if it is a table.
    pub fn relation(
        &mut self,
        name: &WrittenName,
        region: RegionId,
    ) -> Walked<(Columns, Option<OccurrenceId>)> {
        let Some((name, relation)) = self.reads.relation(name) else {
            self.reads.missing.insert(dotted(name));
            return Ok((Columns::default(), None));
        };
        self.resolver.spend(relation.columns.len())?;
        let dialect = self.resolver.dialect;
        let names = relation.columns.iter().map(|column| stored_column_name(&column.name, dialect));
        let table = match &relation.kind {
            RelationKind::Table(table) => table,
            RelationKind::Unlogged(_) => return Ok((Columns::default(), None)),
            RelationKind::View(_) if self.reads.has_scanned(name) => {
                return Ok((Columns::default(), None));
            }
            RelationKind::View(text) => {
                self.resolver.views_entered += 1;
                let mut columns = self.text(text, &format!("the view {name}"), region);
                self.resolver.views_entered -= 1;
                columns.rename(names.collect(), dialect);
                return Ok((columns, None));
            }
        };
        let (id, first) =
            (self.resolver.graph.occurrences.len(), self.resolver.graph.variables.len());
        if id >= MAX_OCCURRENCES {
            return Err(TOO_LARGE);
        }
        let list = names.zip(&relation.columns).map(|(name, column)| {
            let variable =
                self.resolver.graph.add_variable(Variable { column, region, occurrence: Some(id) });
            (Some(name), Some(Term::Variable(variable, Likeness::Same)))
        });
        let columns = Columns { list: list.collect(), is_complete: true };
        self.resolver.graph.occurrences.push(Occurrence {
            name,
            table,
            region,
            variables: first..self.resolver.graph.variables.len(),
            columns_read: table.conditions.is_empty().then(BTreeSet::new),
            obstacle: None,
            is_in_view: self.resolver.views_entered > 0,
        });
        Ok((columns, Some(id)))
    }

    /// Walks the row-security conditions of each table that was found.
    pub fn conditions(&mut self) {
        while let Some((table, condition)) = self.reads.conditions.pop() {
            let (first, what) = (
                self.resolver.graph.occurrences.len(),
                format!("a row-security policy of {table}"),
            );
            let region = self.resolver.graph.region_in(WHOLE_QUERY);
            self.text(&format!("SELECT ({condition}\n)"), &what, region);
            // A reverse query would not find the rows that the change has hidden.
            self.obstruct(first, &format!("{what} reads it"));
        }
    }

    fn deeper<T>(&mut self, walk: impl FnOnce(&mut Self) -> Walked<T>) -> Walked<T> {
        if self.depth == MAX_DEPTH {
            return Err(TOO_LARGE);
        }
        self.resolver.spend(STEPS_OF_A_QUERY)?;
        self.depth += 1;
        let walked = walk(self);
        self.depth -= 1;
        walked
    }

    fn try_text(&mut self, sql: &str, region: RegionId) -> Walked<Results> {
        self.resolver.spend(sql.len())?;
        let (tokens, is_whole) = words(sql, self.resolver.dialect);
        require(is_whole)?;
        self.reads.note_words(&tokens);
        self.query(&syntax::parse(sql, &tokens, self.resolver.dialect)?, &Scope::OUTERMOST, region)
    }

    fn query(&mut self, query: &Query, outer: &Scope, parent: RegionId) -> Walked<Results> {
        require(syntax::has_known_clauses(query))?;
        let first = self.resolver.graph.occurrences.len();
        let scope = &match &query.with {
            Some(with) => outer.with(Frame::With(with, with.cte_tables.len())),
            None => *outer,
        };
        let order = query.order_by.as_ref();
        let mut results = self.deeper(|walker| {
            walker.visit(&query.limit_clause, scope, parent)?;
            walker.visit(&query.fetch, scope, parent)?;
            match &*query.body {
                SetExpr::Select(select) => walker.select(select, order, scope, parent),
                body => walker.compound(body, order, scope, parent),
            }
        })?;
        if query.limit_clause.is_some() || query.fetch.is_some() {
            results.unbind_rows();
        }
        results.occurrences = first..self.resolver.graph.occurrences.len();
        Ok(results)
    }

    /// A set operation, `VALUES`, or a query in brackets.
    fn compound(
        &mut self,
        body: &SetExpr,
        order: Option<&OrderBy>,
        scope: &Scope,
        parent: RegionId,
    ) -> Walked<Results> {
        let first = self.resolver.graph.occurrences.len();
        let (mut all, mut rest) = (None::<Results>, vec![body]);
        while let Some(branch) = rest.pop() {
            let results = match branch {
                SetExpr::SetOperation { left, right, set_quantifier, .. } => {
                    use SetQuantifier as Rows;
                    require(matches!(set_quantifier, Rows::None | Rows::All | Rows::Distinct))?;
                    rest.extend([&**right, &**left]);
                    continue;
                }
                SetExpr::Select(select) => self.select(select, None, scope, parent)?,
                SetExpr::Query(query) => self.query(query, scope, parent)?,
                SetExpr::Values(rows) => {
                    self.visit(rows, scope, parent)?;
                    Results::default()
                }
                _ => return Err(UNKNOWN_SYNTAX),
            };
            match &mut all {
                Some(all) => all.combine(results),
                None => all = Some(results),
            }
        }
        let mut results = all.unwrap_or_default();
        if let Some(order) = order {
            let unknown = Tables::of(Source::default());
            self.visit(order, &scope.with(Frame::Tables(&unknown)), parent)?;
            // PostgreSQL takes it for the ORDER BY of the query in the brackets.
            if matches!(body, SetExpr::Query(_)) {
                self.resolver.graph.note_whole_rows(first..self.resolver.graph.occurrences.len());
                results.unbind_rows();
            }
        }
        Ok(results)
    }

    fn select(
        &mut self,
        select: &Select,
        order: Option<&OrderBy>,
        outer: &Scope,
        parent: RegionId,
    ) -> Walked<Results> {
        require(syntax::is_known_select(select))?;
        let (region, first_variable) =
            (self.resolver.graph.region_in(parent), self.resolver.graph.variables.len());
        let mut tables = Tables::default();
        for joined in &select.from {
            let lateral = &outer.with(Frame::Tables(&tables));
            let more = self.joined(joined, Place { outer, lateral, region })?;
            tables.append(more);
        }
        let scope = &outer.with(Frame::Tables(&tables));
        if let Some(condition) = &select.selection {
            self.condition(condition, scope, region)?;
        }

        let (columns, aliases) =
            select_list::projection(&mut self.resolver, select, &tables, scope)?;
        let scope = &scope.with(Frame::Aliases(&aliases));
        // An aggregate has a row even if none meets the WHERE, so its subqueries are outside that.
        let mut calls = Calls::default();
        self.visit_into(&mut calls, &select.projection, scope, parent)?;
        self.visit_into(&mut calls, &select.distinct, scope, parent)?;
        self.visit_into(&mut calls, &select.group_by, scope, parent)?;
        self.visit_into(&mut calls, &select.having, scope, parent)?;
        self.visit_into(&mut calls, &select.named_window, scope, parent)?;
        if let Some(order) = order {
            self.visit_into(&mut calls, order, scope, parent)?;
        }

        let rows = Rows { tables: &tables, region, first_variable };
        select_list::results(&mut self.resolver, select, columns, &calls, rows, scope)
    }

    fn joined(&mut self, joined: &TableWithJoins, place: Place) -> Walked<Tables> {
        // A later join can make all before it optional, so regions are given out from the last.
        let (mut region, mut joins) = (place.region, Vec::new());
        for join in joined.joins.iter().rev() {
            let (kept, constraint) = syntax::join_kind(&join.join_operator)?;
            let whole = region;
            let mut side = |is_optional| {
                if is_optional { self.resolver.graph.region_in(whole) } else { whole }
            };
            let right = side(matches!(kept, Kept::Left | Kept::Both));
            region = side(matches!(kept, Kept::Right | Kept::Both));
            // A join's condition binds only a side whose other rows are dropped.
            let bound = match kept {
                Kept::Neither | Kept::Left => right,
                Kept::Right => region,
                Kept::Both => self.resolver.graph.region_in(whole),
            };
            joins.push((&join.relation, kept, constraint, right, bound));
        }
        let mut tables = self.factor(&joined.relation, Place { region, ..place })?;
        for (factor, kept, constraint, region, bound) in joins.into_iter().rev() {
            let lateral = &place.lateral.with(Frame::Tables(&tables));
            let right = self.factor(factor, Place { outer: place.outer, lateral, region })?;
            let merged =
                using::merged(&mut self.resolver, &tables, &right, constraint, kept, bound)?;
            tables.append(right);
            tables.merged.extend(merged);
            if let JoinConstraint::On(condition) = constraint {
                self.condition(condition, &place.outer.with(Frame::Tables(&tables)), bound)?;
            }
        }
        Ok(tables)
    }

    fn factor(&mut self, factor: &TableFactor, place: Place) -> Walked<Tables> {
        let Place { outer, lateral, region } = place;
        let (mut path, mut occurrence) = (Vec::new(), None);
        let (mut columns, alias) = match factor {
            TableFactor::Table {
                name,
                alias,
                args: None,
                with_hints,
                version: None,
                json_path: None,
                sample: None,
                ..
            } if with_hints.is_empty() => {
                let name = idents(name)?;
                let (columns, table) = self.named(&name, outer, region)?;
                (path, occurrence) = (self.resolver.path(&name), table);
                (columns, alias)
            }
            TableFactor::Derived { lateral: is_lateral, subquery, alias, sample: None } => {
                let results =
                    self.query(subquery, if *is_lateral { lateral } else { outer }, region)?;
                (results.expose(region, &mut self.resolver.graph), alias)
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let tables = self.deeper(|walker| walker.joined(table_with_joins, place))?;
                if alias.is_none() {
                    return Ok(tables);
                }
                (tables.star(&[], self.resolver.dialect, &mut self.resolver.graph), alias)
            }
            TableFactor::Table { name, alias, args: Some(_), .. }
            | TableFactor::Function { name, alias, .. } => {
                let name = idents(name)?;
                // `ONLY (t)` would pass for a call.
                require(!name.iter().any(|part| part.value.eq_ignore_ascii_case("only")))?;
                self.reads.function(written(&name));
                self.visit(factor, lateral, region)?;
                path = self.resolver.path(&name);
                (Columns::default(), alias)
            }
            TableFactor::UNNEST { alias, .. }
            | TableFactor::JsonTable { alias, .. }
            | TableFactor::XmlTable { alias, .. } => {
                self.visit(factor, lateral, region)?;
                (Columns::default(), alias)
            }
            _ => return Err(UNKNOWN_SYNTAX),
        };
        if let Some(alias) = alias {
            path = vec![table_name(&alias.name, self.resolver.dialect)];
            self.rename(&mut columns, alias);
        }
        Ok(Tables::of(Source::new(path, columns, occurrence)))
    }

    /// A `WITH` query if one in sight has the name, and otherwise a table or a view.
    fn named(
        &mut self,
        path: &[Ident],
        scope: &Scope,
        region: RegionId,
    ) -> Walked<(Columns, Option<OccurrenceId>)> {
        let [only] = path else { return self.relation(&written(path), region) };
        let (dialect, name) = (self.resolver.dialect, table_name(only, self.resolver.dialect));
        if dialect == Dialect::MySql && only.to_string().eq_ignore_ascii_case("dual") {
            return Ok((Columns { list: Vec::new(), is_complete: true }, None));
        }
        for scope in scope.chain() {
            let Frame::With(with, in_sight) = scope.frame else { continue };
            self.resolver.spend(in_sight)?;
            for (at, cte) in with.cte_tables[..in_sight].iter().enumerate() {
                match same_table(&table_name(&cte.alias.name, dialect), &name, dialect) {
                    Sameness::No => continue,
                    Sameness::Perhaps => return Err(Unfollowed("spells a name in two cases")),
                    Sameness::Yes => {}
                }
                let in_sight = if with.recursive { with.cte_tables.len() } else { at };
                let scope = Scope { frame: Frame::With(with, in_sight), outer: scope.outer };
                return Ok((self.cte(cte, &scope, region)?, None));
            }
        }
        self.relation(&written(path), region)
    }

    fn cte(&mut self, cte: &Cte, scope: &Scope, region: RegionId) -> Walked<Columns> {
        if let Some(at) = self.open_ctes.iter().position(|(open, _)| std::ptr::eq(*open, cte)) {
            self.open_ctes[at..].iter_mut().for_each(|(_, is_recursive)| *is_recursive = true);
            return Ok(Columns::default());
        }
        self.open_ctes.push((cte, false));
        let results = self.query(&cte.query, scope, region);
        let is_recursive = self.open_ctes.pop().is_some_and(|(_, is_recursive)| is_recursive);
        let mut results = results?;
        if is_recursive {
            results.columns.iter_mut().for_each(|column| column.origins.clear());
        }
        let mut columns = results.expose(region, &mut self.resolver.graph);
        self.rename(&mut columns, &cte.alias);
        Ok(columns)
    }

    fn rename(&self, columns: &mut Columns, alias: &TableAlias) {
        let names =
            alias.columns.iter().map(|column| column_name(&column.name, self.resolver.dialect));
        columns.rename(names.collect(), self.resolver.dialect);
    }

    /// Notes the equalities that a `WHERE` or an `ON` requires.
    fn condition(&mut self, condition: &Expr, scope: &Scope, region: RegionId) -> Walked<()> {
        use BinaryOperator::{Eq, Spaceship};
        for conjunct in syntax::conjuncts(condition) {
            let (left, right) = match conjunct {
                Expr::Exists { subquery, negated: false } => {
                    let results = self.query(subquery, scope, region)?;
                    self.resolver.graph.regions[region].implied.extend(results.implied);
                    continue;
                }
                Expr::In { expr, target: InTarget::Subquery(query), negated: false, .. } => {
                    self.is_among(expr, query, false, scope, region)?;
                    continue;
                }
                Expr::BinaryOp { left, op: Eq, right }
                | Expr::AnyOp { left, compare_op: Eq, right, .. }
                    if let Expr::Subquery(query) = &**right =>
                {
                    let is_scalar = matches!(conjunct, Expr::BinaryOp { .. });
                    self.is_among(left, query, is_scalar, scope, region)?;
                    continue;
                }
                Expr::BinaryOp { left, op: Eq | Spaceship, right }
                | Expr::IsNotDistinctFrom(left, right) => (&**left, &**right),
                Expr::In { expr, target: InTarget::List(list), negated: false, .. }
                    if list.len() == 1 =>
                {
                    (&**expr, &list[0])
                }
                _ => {
                    self.visit(conjunct, scope, region)?;
                    continue;
                }
            };
            self.visit(conjunct, scope, region)?;
            let matches_null = matches!(
                conjunct,
                Expr::IsNotDistinctFrom(..) | Expr::BinaryOp { op: Spaceship, .. }
            );
            let (left, right) = (syntax::fields(left), syntax::fields(right));
            for (a, b) in left.iter().zip(right).filter(|_| left.len() == right.len()) {
                // A parameter is never NULL, but a subquery's copy of one can be.
                let is_parameter = |expr: &Expr| matches!(expr, Expr::Value(_));
                if (!matches_null || is_parameter(a) || is_parameter(b))
                    && let (Some(a), Some(b)) =
                        (self.resolver.term(a, scope)?, self.resolver.term(b, scope)?)
                {
                    self.resolver.graph.equate(region, a, b);
                }
            }
        }
        Ok(())
    }

    /// Notes that `expr` equals a row of `query`.
    fn is_among(
        &mut self,
        expr: &Expr,
        query: &Query,
        is_scalar: bool,
        scope: &Scope,
        region: RegionId,
    ) -> Walked<()> {
        self.visit(expr, scope, region)?;
        let mut results = self.query(query, scope, region)?;
        // A second row, of any value, makes the query fail.
        if is_scalar {
            results.unbind_rows();
        }
        let (columns, fields) =
            (results.expose(region, &mut self.resolver.graph), syntax::fields(expr));
        let is_aligned = columns.is_complete && columns.list.len() == fields.len();
        for (field, (_, result)) in fields.iter().zip(columns.list).filter(|_| is_aligned) {
            if let (Some(field), Some(result)) = (self.resolver.term(field, scope)?, result) {
                self.resolver.graph.equate(region, field, result);
            }
        }
        Ok(())
    }
}
