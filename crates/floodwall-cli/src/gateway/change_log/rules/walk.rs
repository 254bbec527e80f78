//! Walks a query, and the views that it reads, to build its [`Graph`].

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ops::ControlFlow,
};

use sqlparser::ast::{
    AccessExpr, BinaryOperator, Cte, Distinct, Expr, GroupByExpr, Ident, InTarget, JoinConstraint,
    NamedWindowExpr, OrderBy, Query, Select, SelectItem, SelectItemQualifiedWildcardKind, SetExpr,
    SetQuantifier, TableAlias, TableFactor, TableWithJoins, Value, Visit, Visitor, WindowType,
};

use super::{
    graph::{Graph, Occurrence, OccurrenceId, RegionId, Term, Variable, WHOLE_QUERY},
    kinds::Likeness,
    mentions::words,
    reads::{Reads, dotted},
    results::{Origin, ResultColumn, Results},
    scope::{
        Columns, Frame, Meaning, Sameness, Scope, Source, Tables, column_name, same_table,
        stored_column_name, table_name,
    },
    syntax::{self, Kept, TOO_LARGE, UNKNOWN_SYNTAX, Unfollowed, idents, require, written},
    terms,
};
use crate::gateway::{
    change_log::catalog::{RelationKind, WrittenName},
    key::KeyType,
    sql::Dialect,
};

/// Views and `WITH` queries are walked once for each use, which can double at each level.
const MAX_STEPS: usize = 500_000;
const MAX_OCCURRENCES: usize = 256;
const MAX_DEPTH: usize = 40;

type Walked<T> = Result<T, Unfollowed>;

pub struct Walker<'a> {
    pub reads: Reads<'a>,
    pub graph: Graph<'a>,
    key: Vec<KeyType>,
    dialect: Dialect,
    steps: usize,
    depth: usize,
    views_entered: usize,
    /// The `WITH` queries that are being walked, each with whether it was found to read itself.
    open_ctes: Vec<(*const Cte, bool)>,
}

/// The calls in some expressions, outside their subqueries.
#[derive(Default)]
struct Calls {
    any: bool,
    has_aggregate: bool,
    windows: Vec<WindowType>,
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
        let (dialect, graph, open_ctes) = (reads.dialect, Graph::new(), Vec::new());
        Self { reads, graph, key, dialect, steps: 0, depth: 0, views_entered: 0, open_ctes }
    }

    /// Walks a whole text in `region`. If it cannot, each table that the text may name clears, for
    /// a reason that starts with `what`.
    pub fn text(&mut self, sql: &str, what: &str, region: RegionId) -> Columns {
        let first = self.graph.occurrences.len();
        match self.try_text(sql, region) {
            Ok(results) => results.expose(region, &mut self.graph),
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
        for occurrence in &mut self.graph.occurrences[first..] {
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
        self.spend(relation.columns.len())?;
        let dialect = self.dialect;
        let names = relation.columns.iter().map(|column| stored_column_name(&column.name, dialect));
        let table = match &relation.kind {
            RelationKind::Table(table) => table,
            RelationKind::Unlogged(_) => return Ok((Columns::default(), None)),
            RelationKind::View(_) if self.reads.has_scanned(name) => {
                return Ok((Columns::default(), None));
            }
            RelationKind::View(text) => {
                self.views_entered += 1;
                let mut columns = self.text(text, &format!("the view {name}"), region);
                self.views_entered -= 1;
                columns.rename(names.collect(), dialect);
                return Ok((columns, None));
            }
        };
        let (id, first) = (self.graph.occurrences.len(), self.graph.variables.len());
        if id >= MAX_OCCURRENCES {
            return Err(TOO_LARGE);
        }
        let list = names.zip(&relation.columns).map(|(name, column)| {
            let variable =
                self.graph.add_variable(Variable { column, region, occurrence: Some(id) });
            (Some(name), Some(Term::Variable(variable, Likeness::Same)))
        });
        let columns = Columns { list: list.collect(), is_complete: true };
        self.graph.occurrences.push(Occurrence {
            name,
            table,
            region,
            variables: first..self.graph.variables.len(),
            columns_read: table.conditions.is_empty().then(BTreeSet::new),
            obstacle: None,
            is_in_view: self.views_entered > 0,
        });
        Ok((columns, Some(id)))
    }

    /// Walks the row-security conditions of each table that was found.
    pub fn conditions(&mut self) {
        while let Some((table, condition)) = self.reads.conditions.pop() {
            let (first, what) =
                (self.graph.occurrences.len(), format!("a row-security policy of {table}"));
            let region = self.graph.region_in(WHOLE_QUERY);
            self.text(&format!("SELECT ({condition}\n)"), &what, region);
            // A reverse query would not find the rows that the change has hidden.
            self.obstruct(first, &format!("{what} reads it"));
        }
    }

    fn spend(&mut self, steps: usize) -> Walked<()> {
        self.steps += steps + 1;
        if self.steps > MAX_STEPS { Err(TOO_LARGE) } else { Ok(()) }
    }

    fn deeper<T>(&mut self, walk: impl FnOnce(&mut Self) -> Walked<T>) -> Walked<T> {
        if self.depth == MAX_DEPTH {
            return Err(TOO_LARGE);
        }
        self.spend(0)?;
        self.depth += 1;
        let walked = walk(self);
        self.depth -= 1;
        walked
    }

    fn try_text(&mut self, sql: &str, region: RegionId) -> Walked<Results> {
        self.spend(sql.len() / 4)?;
        let (tokens, is_whole) = words(sql, self.dialect);
        require(is_whole)?;
        self.reads.note_words(&tokens);
        self.query(&syntax::parse(sql, &tokens, self.dialect)?, &Scope::OUTERMOST, region)
    }

    fn query(&mut self, query: &Query, outer: &Scope, parent: RegionId) -> Walked<Results> {
        require(syntax::has_known_clauses(query))?;
        let first = self.graph.occurrences.len();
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
        results.occurrences = first..self.graph.occurrences.len();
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
        let first = self.graph.occurrences.len();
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
                self.graph.note_whole_rows(first..self.graph.occurrences.len());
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
        let (region, first_variable) = (self.graph.region_in(parent), self.graph.variables.len());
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

        let (columns, aliases) = self.projection(select, &tables, scope)?;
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

        let grouping = self.grouping(select, &columns, &tables, scope)?;
        let is_grouped = grouping.as_ref().is_some_and(|terms| !terms.is_empty());
        let is_one_group = grouping.is_none() || calls.has_aggregate || select.having.is_some();
        let partitions = calls.windows.iter().map(|window| self.partition(window, select, scope));
        let partitions = partitions.collect::<Walked<Vec<_>>>()?;
        let compared = grouping.iter().flatten().chain(partitions.iter().flatten()).count();
        self.spend(columns.list.len() * (1 + compared))?;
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

    /// Its columns, and the names that it gives to anything but a column of that name.
    fn projection(
        &mut self,
        select: &Select,
        tables: &Tables,
        scope: &Scope,
    ) -> Walked<(Columns, HashSet<String>)> {
        let dialect = self.dialect;
        let own_name = |expr| Some(column_name(syntax::column_path(expr)?.last()?, dialect));
        let mut columns = Columns { list: Vec::new(), is_complete: true };
        let mut aliases = HashSet::new();
        for item in &select.projection {
            let qualifier = match item {
                SelectItem::UnnamedExpr(expr) => {
                    columns.list.push((own_name(expr), self.term(expr, scope)?));
                    continue;
                }
                SelectItem::ExprWithAlias { expr, alias } => {
                    let name = Some(column_name(alias, dialect));
                    aliases.extend(name.clone().filter(|_| name != own_name(expr)));
                    columns.list.push((name, self.term(expr, scope)?));
                    continue;
                }
                SelectItem::Wildcard(_) => Vec::new(),
                SelectItem::QualifiedWildcard(
                    SelectItemQualifiedWildcardKind::ObjectName(name),
                    _,
                ) => self.path(&idents(name)?),
                _ => return Err(UNKNOWN_SYNTAX),
            };
            let star = tables.star(&qualifier, dialect, &mut self.graph);
            // It may be that of a table further out.
            if star.list.is_empty() && !qualifier.is_empty() {
                scope.note_whole_rows(&mut self.graph);
            }
            self.spend(star.list.len() + tables.sources.len())?;
            columns.is_complete &= star.is_complete;
            columns.list.extend(star.list);
        }
        Ok((columns, aliases))
    }

    /// The terms of `GROUP BY`. `None` if a row can be in several groups, as under `ROLLUP`.
    fn grouping(
        &mut self,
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
            self.spend(results.list.len())?;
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
                    if let name = Some(column_name(ident, self.dialect))
                        && tables.is_closed()
                        && !tables.column_names().any(|own| Some(own) == name.as_ref()) =>
                {
                    results.list.iter().find(|(own, _)| *own == name).and_then(|(_, term)| *term)
                }
                _ => self.term(expr, scope)?,
            });
        }
        Ok(modifiers.is_empty().then_some(terms))
    }

    /// The terms of a window's `PARTITION BY`.
    fn partition(
        &mut self,
        window: &WindowType,
        select: &Select,
        scope: &Scope,
    ) -> Walked<Vec<Option<Term>>> {
        self.spend(select.named_window.len())?;
        let dialect = self.dialect;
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
        spec.iter().flat_map(|spec| &spec.partition_by).map(|expr| self.term(expr, scope)).collect()
    }

    fn joined(&mut self, joined: &TableWithJoins, place: Place) -> Walked<Tables> {
        // A later join can make all before it optional, so regions are given out from the last.
        let (mut region, mut joins) = (place.region, Vec::new());
        for join in joined.joins.iter().rev() {
            let (kept, constraint) = syntax::join_kind(&join.join_operator)?;
            let whole = region;
            let mut side =
                |is_optional| if is_optional { self.graph.region_in(whole) } else { whole };
            let right = side(matches!(kept, Kept::Left | Kept::Both));
            region = side(matches!(kept, Kept::Right | Kept::Both));
            // A join's condition binds only a side whose other rows are dropped.
            let bound = match kept {
                Kept::Neither | Kept::Left => right,
                Kept::Right => region,
                Kept::Both => self.graph.region_in(whole),
            };
            joins.push((&join.relation, kept, constraint, right, bound));
        }
        let mut tables = self.factor(&joined.relation, Place { region, ..place })?;
        for (factor, kept, constraint, region, bound) in joins.into_iter().rev() {
            let lateral = &place.lateral.with(Frame::Tables(&tables));
            let right = self.factor(factor, Place { outer: place.outer, lateral, region })?;
            let merged = self.merged(&tables, &right, constraint, kept, bound)?;
            tables.append(right);
            tables.merged.extend(merged);
            if let JoinConstraint::On(condition) = constraint {
                self.condition(condition, &place.outer.with(Frame::Tables(&tables)), bound)?;
            }
        }
        Ok(tables)
    }

    /// Equates the columns that `USING` or `NATURAL` joins on, and gives what each name then means.
    fn merged(
        &mut self,
        left: &Tables,
        right: &Tables,
        constraint: &JoinConstraint,
        kept: Kept,
        bound: RegionId,
    ) -> Walked<HashMap<String, Option<Term>>> {
        let names: BTreeSet<String> = match constraint {
            JoinConstraint::On(_) | JoinConstraint::None => return Ok(HashMap::new()),
            JoinConstraint::Using(names) => {
                let paths = names.iter().map(idents).collect::<Walked<Vec<_>>>()?;
                paths.iter().flatten().map(|name| column_name(name, self.dialect)).collect()
            }
            JoinConstraint::Natural => {
                self.spend(left.column_names().chain(right.column_names()).count())?;
                if !left.is_closed() || !right.is_closed() {
                    self.graph.note_whole_rows(left.occurrences().chain(right.occurrences()));
                    let all = left.column_names().chain(right.column_names());
                    return Ok(all.map(|name| (name.clone(), None)).collect());
                }
                let others: HashSet<_> = right.column_names().collect();
                left.column_names().filter(|name| others.contains(name)).cloned().collect()
            }
            JoinConstraint::UsingAlias(..) => return Err(UNKNOWN_SYNTAX),
        };
        self.spend(names.len() * (left.sources.len() + right.sources.len()))?;
        let merge = |name: String| {
            let sides = [left, right].map(|side| side.column(&name, &mut self.graph).flatten());
            let [Some(left), Some(right)] = sides else { return (name, None) };
            self.graph.equate(bound, left, right);
            let (Term::Variable(a, own), Term::Variable(b, other)) = (left, right) else {
                return (name, None);
            };
            let likeness = self.graph.likeness(a, b).max(own).max(other);
            let term = Term::Variable(if kept == Kept::Right { b } else { a }, likeness);
            (name, (kept != Kept::Both && likeness != Likeness::Loose).then_some(term))
        };
        Ok(names.into_iter().map(merge).collect())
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
                (path, occurrence) = (self.path(&name), table);
                (columns, alias)
            }
            TableFactor::Derived { lateral: is_lateral, subquery, alias, sample: None } => {
                let results =
                    self.query(subquery, if *is_lateral { lateral } else { outer }, region)?;
                (results.expose(region, &mut self.graph), alias)
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let tables = self.deeper(|walker| walker.joined(table_with_joins, place))?;
                if alias.is_none() {
                    return Ok(tables);
                }
                (tables.star(&[], self.dialect, &mut self.graph), alias)
            }
            TableFactor::Table { name, alias, args: Some(_), .. }
            | TableFactor::Function { name, alias, .. } => {
                let name = idents(name)?;
                // `ONLY (t)` would pass for a call.
                require(!name.iter().any(|part| part.value.eq_ignore_ascii_case("only")))?;
                self.reads.function(written(&name));
                self.visit(factor, lateral, region)?;
                path = self.path(&name);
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
            path = vec![table_name(&alias.name, self.dialect)];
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
        let (dialect, name) = (self.dialect, table_name(only, self.dialect));
        if dialect == Dialect::MySql && only.to_string().eq_ignore_ascii_case("dual") {
            return Ok((Columns { list: Vec::new(), is_complete: true }, None));
        }
        for scope in scope.chain() {
            let Frame::With(with, in_sight) = scope.frame else { continue };
            self.spend(in_sight)?;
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
        let mut columns = results.expose(region, &mut self.graph);
        self.rename(&mut columns, &cte.alias);
        Ok(columns)
    }

    fn rename(&self, columns: &mut Columns, alias: &TableAlias) {
        let names = alias.columns.iter().map(|column| column_name(&column.name, self.dialect));
        columns.rename(names.collect(), self.dialect);
    }

    fn path(&self, idents: &[Ident]) -> Vec<String> {
        idents.iter().map(|ident| table_name(ident, self.dialect)).collect()
    }

    /// Notes the equalities that a `WHERE` or an `ON` requires.
    fn condition(&mut self, condition: &Expr, scope: &Scope, region: RegionId) -> Walked<()> {
        use BinaryOperator::{Eq, Spaceship};
        for conjunct in syntax::conjuncts(condition) {
            let (left, right) = match conjunct {
                Expr::Exists { subquery, negated: false } => {
                    let results = self.query(subquery, scope, region)?;
                    self.graph.regions[region].implied.extend(results.implied);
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
                    && let (Some(a), Some(b)) = (self.term(a, scope)?, self.term(b, scope)?)
                {
                    self.graph.equate(region, a, b);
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
        let (columns, fields) = (results.expose(region, &mut self.graph), syntax::fields(expr));
        let is_aligned = columns.is_complete && columns.list.len() == fields.len();
        for (field, (_, result)) in fields.iter().zip(columns.list).filter(|_| is_aligned) {
            if let (Some(field), Some(result)) = (self.term(field, scope)?, result) {
                self.graph.equate(region, field, result);
            }
        }
        Ok(())
    }

    fn term(&mut self, expr: &Expr, scope: &Scope) -> Walked<Option<Term>> {
        self.spend(scope.sources().count())?;
        // A view has no parameters.
        let key = if self.views_entered > 0 { &[] } else { &self.key[..] };
        Ok(terms::term(expr, scope, key, self.dialect, &mut self.graph))
    }

    /// Notes all that `node` reads, and takes none of it for an equality.
    fn visit(&mut self, node: &impl Visit, scope: &Scope, region: RegionId) -> Walked<()> {
        self.visit_into(&mut Calls::default(), node, scope, region)
    }

    fn visit_into(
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
            // It is a name under MySQL's `ANSI_QUOTES`.
            Expr::Value(value) if let Value::DoubleQuotedString(text) = &value.value => {
                self.read_column(&[Ident::with_quote('"', text)], scope)?;
            }
            Expr::Wildcard(_) | Expr::QualifiedWildcard(..) => {
                scope.note_whole_rows(&mut self.graph);
            }
            Expr::CompoundFieldAccess { access_chain, .. } => {
                scope.note_whole_rows(&mut self.graph);
                for access in access_chain {
                    if let AccessExpr::Dot(Expr::Identifier(field)) = access {
                        self.may_call(field);
                    }
                }
            }
            Expr::Function(call) => {
                self.reads.function(written(&idents(&call.name)?));
                if syntax::has_whole_row(syntax::arguments(call)) {
                    scope.note_whole_rows(&mut self.graph);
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
        self.spend(scope.sources().count())?;
        if let (Meaning::NoColumn, Some(last)) =
            (scope.resolve(path, self.dialect, &mut self.graph), path.last())
        {
            self.may_call(last);
        }
        Ok(())
    }

    /// PostgreSQL takes `t.f` for the call `f(t)`.
    fn may_call(&mut self, field: &Ident) {
        if self.dialect == Dialect::Postgres {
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
        let read = self.walker.spend(0).and_then(|()| match self.depth {
            0 => read(self),
            _ => Ok(()),
        });
        read.map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}

impl Visitor for Reader<'_, '_> {
    type Break = Unfollowed;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Unfollowed> {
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
                it.scope.note_whole_rows(&mut it.walker.graph);
            }
            Ok(())
        })
    }
}
