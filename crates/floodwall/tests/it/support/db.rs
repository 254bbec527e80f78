//! A table that counts its queries and can hold them at a gate.

use floodwall::{BloomFilter, Cache, CacheBuilder};
use futures_util::{TryFutureExt, stream};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};
use tokio::sync::watch;

pub type Shops = Cache<i64, String>;

#[derive(Clone, Default)]
pub struct Db(Arc<Inner>);

#[derive(Default)]
struct Inner {
    changed_rows: Mutex<HashMap<i64, Option<String>>>,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    /// The keys of each query, in order of arrival.
    queries: Vec<Vec<i64>>,
    running: usize,
    peak: usize,
    /// Queries from this one on are held.
    held_from: Option<usize>,
    failing: bool,
}

struct Running<'a>(&'a Inner);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.state.send_modify(|state| state.running -= 1);
    }
}

impl Db {
    /// Until it is changed, every id from 0 up has the row `old`, and no negative id has a row.
    pub fn row(&self, id: i64) -> Option<String> {
        let changed = self.0.changed_rows.lock().unwrap().get(&id).cloned();
        changed.unwrap_or_else(|| (id >= 0).then(|| "old".into()))
    }

    pub fn set(&self, id: i64, row: &str) {
        self.0.changed_rows.lock().unwrap().insert(id, Some(row.into()));
    }

    /// Queries from now on read their rows, then wait. Earlier ones go on.
    pub fn hold(&self) {
        self.0.state.send_modify(|state| state.held_from = Some(state.queries.len()));
    }

    pub fn release(&self) {
        self.0.state.send_modify(|state| state.held_from = None);
    }

    pub fn fail(&self, failing: bool) {
        self.0.state.send_modify(|state| state.failing = failing);
    }

    pub fn loads(&self) -> usize {
        self.0.state.borrow().queries.len()
    }

    pub fn queries(&self) -> Vec<Vec<i64>> {
        self.0.state.borrow().queries.clone()
    }

    pub fn running(&self) -> usize {
        self.0.state.borrow().running
    }

    pub fn peak(&self) -> usize {
        self.0.state.borrow().peak
    }

    /// Waits until this many queries have read their rows.
    pub async fn begun(&self, loads: usize) {
        let mut state = self.0.state.subscribe();
        let wait = tokio::time::timeout(
            std::time::Duration::from_secs(30),
            state.wait_for(|state| state.queries.len() >= loads),
        );
        assert!(wait.await.is_ok(), "only {} of {loads} loads began", self.loads());
    }

    pub async fn find_many(self, ids: Vec<i64>) -> Result<Vec<(i64, String)>, std::io::Error> {
        let rows = ids.iter().filter_map(|&id| Some((id, self.row(id)?))).collect();
        let mut number = 0;
        self.0.state.send_modify(|state| {
            number = state.queries.len();
            state.queries.push(ids);
            state.running += 1;
            state.peak = state.peak.max(state.running);
        });
        let _running = Running(&self.0);
        let free = |state: &State| state.held_from.is_none_or(|from| number < from);
        let failing = self.0.state.subscribe().wait_for(free).await.unwrap().failing;
        if failing { Err(std::io::Error::other("the database is down")) } else { Ok(rows) }
    }

    pub async fn find(self, id: i64) -> Result<Option<String>, std::io::Error> {
        Ok(self.find_many(vec![id]).await?.pop().map(|(_, row)| row))
    }

    pub fn behind_in_batches(&self, cache: CacheBuilder<i64, String>) -> Shops {
        cache.batch_loader_with(self.clone(), Self::find_many).unwrap()
    }

    /// A filter over the ids below `rows` and those inserted by the time that each scan begins.
    /// Each scan is a query of `scans`, to be counted and held there.
    pub fn with_filter(
        &self,
        cache: CacheBuilder<i64, String>,
        filter: BloomFilter,
        rows: i64,
        scans: &Db,
    ) -> Shops {
        let (db, scans) = (self.clone(), scans.clone());
        self.behind_in_batches(cache.bloom_filter(filter, move || {
            let inserted: Vec<_> = db.0.changed_rows.lock().unwrap().keys().copied().collect();
            let ids = stream::iter((0..rows).chain(inserted).map(Ok));
            scans.clone().find(0).map_ok(|_| ids).try_flatten_stream()
        }))
    }

    /// How many keys all queries together have asked for.
    pub fn keys_loaded(&self) -> usize {
        self.0.state.borrow().queries.iter().map(Vec::len).sum()
    }

    pub fn behind(&self, cache: CacheBuilder<i64, String>) -> Shops {
        cache.loader_with(self.clone(), Self::find).unwrap()
    }
}
