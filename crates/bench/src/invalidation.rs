//! A large `invalidate_many`, beside the least that it could do.

use std::time::Instant;

use anyhow::{Result, ensure};
use floodwall::{BloomFilter, Cache};
use futures_util::stream;

use crate::harness::{Bench, Contender, Unit};
use crate::peers::PlainGet;
use crate::subject;

const PIPELINE: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Keys {
    Uncached,
    /// Each has an entry and a local copy, so each brings a push.
    Cached,
    /// Not cached, and in the cache's filter already.
    Filtered,
}

pub fn rows(bench: &Bench) -> Result<()> {
    row(bench, "invalidate-many/uncached", Keys::Uncached)?;
    row(bench, "invalidate-many/cached", Keys::Cached)?;
    row(bench, "invalidate-many/with-filter", Keys::Filtered)
}

fn row(bench: &Bench, name: &str, keys: Keys) -> Result<()> {
    bench.row(name, [Unit::Cost("ns a key")], |url| {
        let count = bench.scale.redis_keys as u64;
        let cache = bench.runtime.block_on(build(bench, url, keys, count))?;
        let redis = bench.runtime.block_on(PlainGet::connect(url))?.0;
        let nanos_a_key = move |start: Instant| [start.elapsed().as_nanos() as f64 / count as f64];
        let floodwall = move || {
            let (cache, ids) = (cache.clone(), Vec::from_iter(0..count));
            bench.run_task(async move {
                if keys == Keys::Cached {
                    cache.get_many(&ids).await?;
                }
                let start = Instant::now();
                cache.invalidate_many(&ids).await?;
                // Its reply comes after every push.
                let left = cache.get_if_cached(&(count - 1)).await?;
                ensure!(left.is_none(), "an entry outlived its invalidation");
                Ok(nanos_a_key(start))
            })
        };
        let bare = move || {
            let mut redis = redis.clone();
            let names = Vec::from_iter((0..count).map(|id| format!("plain:shop:{id}")));
            bench.run_task(async move {
                let mut send = async move |command: &'static str, value: Option<u8>| {
                    for names in names.chunks(PIPELINE) {
                        let mut commands = redis::pipe();
                        for name in names {
                            commands.cmd(command).arg(name).arg(value);
                        }
                        commands.exec_async(&mut redis).await?;
                    }
                    anyhow::Ok(())
                };
                if keys == Keys::Cached {
                    send("SET", Some(1)).await?;
                }
                let start = Instant::now();
                send("DEL", None).await?;
                Ok(nanos_a_key(start))
            })
        };
        Ok(vec![Contender::new(subject::NAME, floodwall), Contender::new("pipeline of DELs", bare)])
    })
}

async fn build(bench: &Bench, url: &str, keys: Keys, count: u64) -> Result<Cache<u64, u64>> {
    let mut cache = subject::connect(url, bench.scale.timeouts).await?.cache("shop");
    if keys == Keys::Filtered {
        let all = move || stream::iter((0..count).map(anyhow::Ok));
        cache = cache.bloom_filter(BloomFilter::expecting(count), all);
    }
    let load = async |ids: Vec<u64>| anyhow::Ok(ids.into_iter().map(|id| (id, id)));
    let cache = cache.batch_loader(load)?;
    cache.filter_built().await;
    Ok(cache)
}
