//! Takes each changed row through the rules for its table.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use smallvec::SmallVec;

use super::{
    pending::{CacheEffects, Effects},
    reverse::Lookup,
    target::Aim,
    values::{InDoubt, argument_of, part_of, without_padding},
};
use crate::gateway::change_log::{
    catalog::{Catalog, RelationKind, Table, TableName},
    event::{Cause, Field, LoggedTable, RowChange},
    followed::Followed,
    rule::{Action, CacheRules, Rule, TableColumn},
};

pub struct Router {
    caches: usize,
    /// By the names that the log uses.
    tables: HashMap<TableName, Routes>,
}

#[derive(Default)]
struct Routes {
    /// The caches that a doubt about the table clears.
    dependents: BTreeSet<usize>,
    routes: Vec<(Arc<Route>, Places)>,
    /// The layout that the places were found in.
    layout: Option<Arc<LoggedTable>>,
}

/// One rule of one cache.
struct Route {
    cache: usize,
    /// `None` if no update may be skipped.
    columns_read: Option<BTreeSet<String>>,
    /// Those whose values the step takes.
    inputs: Vec<TableColumn>,
    step: Step,
    ignores_old_row: bool,
}

enum Step {
    Direct(Aim),
    Reverse(Arc<Lookup>),
    Clear,
    Cascade,
}

/// Where a route's columns are in a row.
#[derive(Default)]
struct Places {
    /// `None` unless the log has them all.
    columns_read: Option<Vec<usize>>,
    inputs: Vec<Option<usize>>,
}

impl Router {
    /// `rules` has an item for each of `followed`. Rows do nothing to a cache that has none.
    pub fn new(
        followed: &[Arc<Followed>],
        rules: &[Option<CacheRules>],
        catalog: &Catalog,
    ) -> Self {
        let mut tables = HashMap::<_, Routes>::new();
        for (cache, (followed, rules)) in followed.iter().zip(rules).enumerate() {
            let Some(CacheRules { rules, relations, .. }) = rules else { continue };
            for rule in rules {
                let route = Arc::new(Route::new(cache, followed, rule, catalog));
                for name in logged_names(&rule.table, catalog) {
                    let routes = &mut tables.entry(name.clone()).or_default().routes;
                    routes.push((route.clone(), Places::default()));
                }
            }
            let read = || rules.iter().map(|rule| &rule.table).chain(relations);
            let cascades =
                read().filter_map(|name| table(name, catalog)).flat_map(|it| &it.silent_cascades);
            let parents = cascades.map(|cascade| &cascade.parent);
            for name in read().chain(parents).flat_map(|name| logged_names(name, catalog)) {
                tables.entry(name.clone()).or_default().dependents.insert(cache);
            }
        }
        Self { caches: followed.len(), tables }
    }

    pub fn row(&mut self, change: &RowChange, effects: &mut Effects) {
        let Some(Routes { routes, layout, .. }) = self.tables.get_mut(&change.table.name) else {
            return;
        };
        if !layout.as_ref().is_some_and(|known| Arc::ptr_eq(known, &change.table)) {
            routes.iter_mut().for_each(|(route, places)| *places = route.places_in(&change.table));
            *layout = Some(change.table.clone());
        }
        for (route, places) in routes.iter().filter(|(_, places)| !places.are_unchanged(change)) {
            let effects = effects.of(route.cache);
            if !effects.clears()
                && let Err(cause) = route.follow(places, change, effects)
            {
                effects.clear(cause);
            }
        }
    }

    /// Any row of these tables may have changed. `None` means all tables.
    pub fn doubt(&self, tables: Option<&[TableName]>, cause: Cause, effects: &mut Effects) {
        let clear = |cache| effects.clear(cache, cause);
        let Some(tables) = tables else { return (0..self.caches).for_each(clear) };
        let known = tables.iter().filter_map(|name| self.tables.get(name));
        known.flat_map(|routes| &routes.dependents).copied().for_each(clear);
    }
}

fn table<'a>(name: &TableName, catalog: &'a Catalog) -> Option<&'a Table> {
    let RelationKind::Table(table) = &catalog.relations.get(name)?.kind else { return None };
    Some(table)
}

fn logged_names<'a>(name: &'a TableName, catalog: &'a Catalog) -> BTreeSet<&'a TableName> {
    table(name, catalog).iter().flat_map(|table| &table.logged_as).chain([name]).collect()
}

impl Route {
    fn new(cache: usize, followed: &Arc<Followed>, rule: &Rule, catalog: &Catalog) -> Self {
        let step = match &rule.action {
            Action::Direct(sources) => {
                Aim::new(followed, sources).map(|(aim, inputs)| (Step::Direct(aim), inputs))
            }
            Action::Reverse(query) => Lookup::new(followed, query).map(|lookup| {
                let inputs = query.matches.iter().map(|(_, column)| column.clone());
                (Step::Reverse(lookup.into()), inputs.collect())
            }),
            Action::Cascade => Some((Step::Cascade, Vec::new())),
            Action::Clear(_) => None,
        };
        let (step, inputs) = step.unwrap_or((Step::Clear, Vec::new()));
        let mut columns = catalog.relations.get(&rule.table).into_iter().flat_map(|it| &it.columns);
        let columns_read = (rule.columns_read.clone())
            .filter(|read| !columns.any(|it| it.is_generated && read.contains(&it.name)));
        Self { cache, columns_read, inputs, step, ignores_old_row: rule.ignores_old_row }
    }

    fn places_in(&self, layout: &LoggedTable) -> Places {
        let place = |name: &String| layout.columns.iter().position(|column| column == name);
        Places {
            columns_read: self.columns_read.as_ref().and_then(|it| it.iter().map(place).collect()),
            inputs: self.inputs.iter().map(|column| place(&column.name)).collect(),
        }
    }

    /// The error is why the cache must be cleared.
    fn follow(
        &self,
        places: &Places,
        RowChange { old, new, .. }: &RowChange,
        effects: &mut CacheEffects,
    ) -> Result<(), Cause> {
        let (old_row, new_row) =
            (old.as_deref().unwrap_or_default(), new.as_deref().unwrap_or_default());
        let needs_old = old.is_some() && !self.ignores_old_row;
        let before = if needs_old { places.values(old_row, new_row)? } else { None };
        let after = if new.is_some() { places.values(new_row, old_row)? } else { None };
        let after = after.filter(|after| before.as_ref() != Some(after));
        let rows = [before, after].into_iter().flatten();
        let kind = |at: usize| self.inputs[at].kind;
        match &self.step {
            Step::Clear => return Err(Cause::Query),
            Step::Cascade if old.is_some() => return Err(Cause::Cascade),
            Step::Cascade => {}
            Step::Direct(aim) => {
                for values in rows {
                    let part =
                        |at, key_type, dialect| part_of(values[at], kind(at), key_type, dialect);
                    aim.targets(part, |it| effects.add_target(it))
                        .map_err(|InDoubt| Cause::Query)?;
                }
            }
            Step::Reverse(lookup) => {
                for values in rows {
                    let arguments =
                        values.into_iter().enumerate().map(|(at, it)| argument_of(it, kind(at)));
                    let arguments: Vec<_> = arguments
                        .collect::<Result<_, _>>()
                        .map_err(|InDoubt| Cause::MissingValue)?;
                    let spellings = without_padding(&arguments).into_iter().chain([arguments]);
                    spellings.for_each(|arguments| effects.add_lookup(lookup, arguments));
                }
            }
        }
        Ok(())
    }
}

type Values<'a> = SmallVec<[&'a [u8]; 4]>;

impl Places {
    /// Whether it is an update that is known to change no column that is read.
    fn are_unchanged(&self, change: &RowChange) -> bool {
        let (Some(read), Some(old), Some(new)) = (&self.columns_read, &change.old, &change.new)
        else {
            return false;
        };
        read.iter().all(|&at| match (old.get(at), new.get(at)) {
            (_, Some(Field::Unchanged)) => true,
            (Some(Field::Unknown) | None, _) => false,
            (old, new) => old == new,
        })
    }

    /// The inputs' values in `row`. `None` if one is NULL, which equals nothing. `other` is the
    /// other row of an update.
    fn values<'a>(
        &self,
        row: &'a [Field],
        other: &'a [Field],
    ) -> Result<Option<Values<'a>>, Cause> {
        let mut values = Values::new();
        for &at in self.inputs.iter().flatten() {
            match if row.get(at) == Some(&Field::Unchanged) { other.get(at) } else { row.get(at) } {
                Some(Field::Null) => return Ok(None),
                Some(Field::Value(value)) => values.push(value),
                _ => {}
            }
        }
        (values.len() == self.inputs.len()).then_some(Some(values)).ok_or(Cause::MissingValue)
    }
}
