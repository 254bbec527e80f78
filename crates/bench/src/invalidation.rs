//! `invalidate_many` of 1,000 keys, beside the least that it could do.

use std::time::Instant;

use anyhow::{Result, ensure};
use floodwall::{BloomFilter, Cache};
use futures_util::stream;
use redis::aio::MultiplexedConnection;

use crate::harness::{Bench, Contender, Unit};
use crate::peers::PlainGet;
use crate::subject;

const KEYS_A_CALL: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Keys {
    /// But for one key of each call, which shows that the call arrived.
    Uncached,
    /// Each has an entry and a local copy, so each brings a push.
    Cached,
    /// As `Uncached`, and in the cache's filter already.
    Filtered,
    /// As `Uncached`, and missing from the cache's filter, as those of new rows are.
    NewToFilter,
}

pub fn rows(bench: &Bench) -> Result<()> {
    row(bench, "invalidate-many/uncached", Keys::Uncached)?;
    row(bench, "invalidate-many/cached", Keys::Cached)?;
    row(bench, "invalidate-many/with-filter", Keys::Filtered)?;
    row(bench, "invalidate-many/new-to-filter", Keys::NewToFilter)
}

fn row(bench: &Bench, name: &str, keys: Keys) -> Result<()> {
    bench.row(name, [Unit::Cost("µs for 1,000 keys")], |url| {
        let count = bench.scale.redis_keys as u64;
        let cache = bench.runtime.block_on(build(bench, url, keys, count))?;
        let redis = bench.runtime.block_on(PlainGet::connect(url))?.0;
        let step = if keys == Keys::Cached { 1 } else { KEYS_A_CALL };
        let mut ours =
            Work { redis, ids: (0..count).collect(), cached: (0..count).step_by(step).collect() };
        let theirs = ours.clone();
        let floodwall = move || {
            if keys == Keys::NewToFilter {
                let uncached = ours.ids.chunks_mut(step).flat_map(|ids| &mut ids[1..]);
                uncached.for_each(|id| *id += count);
            }
            bench.run_task(ours.clone().invalidate_many(cache.clone()))
        };
        let bare = move || bench.run_task(theirs.clone().pipelines());
        Ok(vec![
            Contender::new(subject::NAME, floodwall),
            Contender::new("pipeline of DELs", bare).goals([1.0]),
        ])
    })
}

#[derive(Clone)]
struct Work {
    redis: MultiplexedConnection,
    ids: Vec<u64>,
    cached: Vec<u64>,
}

impl Work {
    async fn invalidate_many(mut self, cache: Cache<u64, u64>) -> Result<[f64; 1]> {
        let entries = names("fw:bench:shop", &self.cached);
        cache.get_many(&self.cached).await?;
        subject::wait_until_stored(&cache);
        self.expect_in_redis(&entries, entries.len()).await?;
        let start = Instant::now();
        for ids in self.ids.chunks(KEYS_A_CALL) {
            cache.invalidate_many(ids).await?;
        }
        // Its reply comes after every push.
        let left = cache.get_if_cached(&0).await?;
        let figure = self.figure(start);
        ensure!(left.is_none(), "a copy outlived its invalidation");
        self.expect_in_redis(&entries, 0).await?;
        let last = &self.ids[self.ids.len() - 1];
        ensure!(cache.get(last).await?.is_some(), "the filter lacks an invalidated key");
        Ok(figure)
    }

    async fn pipelines(mut self) -> Result<[f64; 1]> {
        let [all, entries] = [&self.ids, &self.cached].map(|ids| names("plain:shop", ids));
        self.send("SET", &entries, Some(1)).await?;
        self.expect_in_redis(&entries, entries.len()).await?;
        let start = Instant::now();
        self.send("DEL", &all, None).await?;
        let figure = self.figure(start);
        self.expect_in_redis(&entries, 0).await.map(|()| figure)
    }

    async fn send(&mut self, command: &str, names: &[String], value: Option<u8>) -> Result<()> {
        for names in names.chunks(KEYS_A_CALL) {
            let mut commands = redis::Pipeline::with_capacity(names.len());
            for name in names {
                commands.cmd(command).arg(name).arg(value);
            }
            commands.exec_async(&mut self.redis).await?;
        }
        Ok(())
    }

    async fn expect_in_redis(&mut self, names: &[String], expected: usize) -> Result<()> {
        let found: usize = redis::cmd("EXISTS").arg(names).query_async(&mut self.redis).await?;
        ensure!(found == expected, "Redis holds {found} of the entries, not {expected}");
        Ok(())
    }

    fn figure(&self, start: Instant) -> [f64; 1] {
        [start.elapsed().as_secs_f64() * 1e6 * KEYS_A_CALL as f64 / self.ids.len() as f64]
    }
}

fn names(prefix: &str, ids: &[u64]) -> Vec<String> {
    ids.iter().map(|id| format!("{prefix}:{id}")).collect()
}

async fn build(bench: &Bench, url: &str, keys: Keys, count: u64) -> Result<Cache<u64, u64>> {
    let mut cache = subject::connect(url, bench.scale.timeouts).await?.cache("shop");
    if matches!(keys, Keys::Filtered | Keys::NewToFilter) {
        // Room for the keys of every round, so that no rebuild falls into one.
        let rounds = if keys == Keys::NewToFilter { bench.scale.rounds as u64 + 1 } else { 0 };
        let all = move || stream::iter((0..count).map(anyhow::Ok));
        cache = cache.bloom_filter(BloomFilter::expecting(count * (1 + rounds)), all);
    }
    let load = async |ids: Vec<u64>| anyhow::Ok(ids.into_iter().map(|id| (id, id)));
    let cache = cache.batch_loader(load)?;
    cache.filter_built().await;
    Ok(cache)
}
