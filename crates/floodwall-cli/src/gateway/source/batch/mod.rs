//! Many keys in one statement. It answers only the keys for which `query` is sure to give the same
//! bytes, and leaves the rest to `query`.

mod layout;
mod sorter;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::{Result, ensure};
use tokio::sync::Semaphore;

use self::{layout::Layout, sorter::Sorter};
use super::{binding::Binding, json::Json};
use crate::gateway::{
    database::{Argument, Database, Sink, Statement},
    key::{KeyShape, RowKey},
    sql::{BatchQuery, Dialect, Query},
};

/// A list is padded to a power of two, from this one up, so that there are few statements to prepare.
const SHORTEST_LIST: usize = 8;

#[derive(Clone, Copy)]
pub struct BatchSpec<'a> {
    pub query: &'a str,
    pub key_columns: &'a [String],
}

/// What a batch needs of its cache.
pub struct Parent {
    pub cache: Arc<str>,
    pub database: Database,
    pub cap: Arc<Semaphore>,
    pub query: Arc<Statement>,
    pub key: KeyShape,
    pub no_rows: Json,
}

pub struct Batch {
    parent: Parent,
    query: BatchQuery,
    key_columns: Vec<String>,
    /// By the length of their lists.
    statements: Mutex<HashMap<usize, Arc<Statement>>>,
    layout: tokio::sync::Mutex<Option<Arc<Layout>>>,
}

impl Batch {
    pub fn new(spec: BatchSpec, parent: Parent) -> Result<Self> {
        let batch = Self {
            query: BatchQuery::new(spec.query, spec.key_columns, &parent.query.query)?,
            parent,
            key_columns: spec.key_columns.into(),
            statements: Mutex::default(),
            layout: Default::default(),
        };
        batch.statement(SHORTEST_LIST)?;
        Ok(batch)
    }

    /// The keys that it is sure of, each with its rows.
    pub async fn read(
        &self,
        binding: &Binding,
        keys: &[RowKey],
    ) -> Result<(Vec<(RowKey, Json)>, bool)> {
        // MySQL runs a statement in UTC if one instant is in the hour that repeats, which would
        // change what the other keys' rows say of local time.
        let has_instant = |key| {
            let parts = binding.parts(key).unwrap_or_default();
            parts.iter().any(|part| matches!(part, Argument::Instant(_)))
        };
        let is_mysql = self.parent.database.dialect() == Dialect::MySql;
        let keys = keys.iter().filter(|&key| {
            binding.is_own_spelling(key) && binding.is_uniform() && !(is_mysql && has_instant(key))
        });
        let keys: Vec<_> = keys.cloned().collect();
        let Some((sorted, is_fresh)) = self.run(binding, &keys).await? else {
            return Ok((Vec::new(), true));
        };
        let may_hide_a_key = sorted.may_hide_a_key();
        let (mut sure, mut rowless): (Vec<_>, Vec<_>) =
            sorted.finish().partition(|(_, json)| json.has_rows());
        if !self.query.proves_absence {
            rowless.clear();
        } else if may_hide_a_key {
            // A row comes once, however many of the keys find it. Without the others, these must find none.
            let keys: Vec<_> = rowless.iter().map(|(key, _)| key.clone()).collect();
            if !self
                .run(binding, &keys)
                .await?
                .is_some_and(|(again, is_fresh)| is_fresh && again.is_empty())
            {
                rowless.clear();
            }
        }
        sure.append(&mut rowless);
        Ok((sure, is_fresh))
    }

    async fn run(&self, binding: &Binding, keys: &[RowKey]) -> Result<Option<(Sorter, bool)>> {
        let Some(last) = keys.last() else { return Ok(None) };
        let Parent { cache, database, cap, no_rows, .. } = &self.parent;
        let length = keys.len().next_power_of_two().max(SHORTEST_LIST);
        let mut parts = Vec::new();
        for key in keys.iter().chain(std::iter::repeat(last)).take(length) {
            parts.extend(binding.parts(key)?);
        }
        let statement = self.statement(length)?;
        let arguments = in_order(&statement.query, &parts);
        let sorter = Sorter::new(self.layout(binding).await?, keys, no_rows.empty());
        let entries = keys.iter().map(|key| (cache.clone(), key.clone())).collect();
        let turn = floodwall::untimed(cap.clone().acquire_owned()).await?;
        let (sorted, is_fresh) =
            database.load(&statement, arguments, sorter, entries, turn).await?;
        if sorted.has_other_columns() {
            *self.layout.lock().await = None;
        }
        Ok(Some((sorted, is_fresh)))
    }

    fn statement(&self, length: usize) -> Result<Arc<Statement>> {
        let mut statements = self.statements.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = statements.get(&length) {
            return Ok(known.clone());
        }
        let statement = Statement::new(self.query.for_keys(length)?);
        Ok(statements.entry(length).or_insert(statement).clone())
    }

    async fn layout(&self, binding: &Binding) -> Result<Arc<Layout>> {
        let mut known = self.layout.lock().await;
        if let Some(layout) = known.as_ref().filter(|layout| layout.is_recent()) {
            return Ok(layout.clone());
        }
        let Parent { database, query, key, .. } = &self.parent;
        let (statement, single) = (self.statement(SHORTEST_LIST)?, binding.placeholders());
        let of_part = |part| query.query.parts.iter().position(|&used| used == part % key.len());
        let parts = statement.query.parts.iter().filter_map(|&part| of_part(part));
        let batch = parts.map(|at| single[at].clone()).collect();
        let single = Box::pin(database.describe(query, single)).await?;
        let batch = Box::pin(database.describe(&statement, batch)).await?;
        let layout = Layout::new(single, batch, &self.query, &self.key_columns, key)?;
        Ok(known.insert(layout.into()).clone())
    }

    /// Has the database prepare it, and compares its columns with those of `query`.
    pub async fn prepare(&self, binding: &Binding) -> Result<()> {
        self.layout(binding).await.map(drop)
    }

    /// The keys of some of the rows that it can find.
    pub async fn sample_keys(&self, binding: &Binding, rows: u64) -> Result<Vec<RowKey>> {
        let layout = self.layout(binding).await?;
        let rows = self.parent.database.probe(&Statement::new(self.query.sample(rows)?)).await?;
        let keys: Vec<_> = rows.iter().filter_map(|row| layout.key_of(row)).collect();
        ensure!(
            rows.is_empty() || !keys.is_empty(),
            "its column `{}` does not hold the key. Name the right one in `batch_key`",
            self.key_columns.join("`, `")
        );
        Ok(keys)
    }
}

fn in_order(query: &Query, parts: &[Argument]) -> Vec<Argument> {
    query.parts.iter().map(|&part| parts[part].clone()).collect()
}
