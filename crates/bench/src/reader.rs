//! The one call that every contender answers, and a way to make it from many tasks.

use std::ops::{Deref, Range};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::JoinSet;

use crate::shop::{Shop, ShopKey};

/// A handle to a cache of shops. Calls are dispatched statically, so the harness adds no allocation or indirection.
pub trait Reader<K>: Clone + Send + Sync + 'static {
    /// A missing shop is an error: every key that the benchmarks ask for exists.
    fn read(&mut self, key: &K) -> impl Future<Output = Result<impl Deref<Target = Shop>>> + Send;
}

/// Reads and checks each of `ids` once, shared out among `tasks` tasks. Returns how long that took.
pub async fn read_each<K: ShopKey>(
    reader: &impl Reader<K>,
    ids: Range<u64>,
    tasks: usize,
) -> Result<Duration> {
    let start = Instant::now();
    let mut running = JoinSet::<Result<()>>::new();
    for task in 0..tasks {
        let (mut reader, ids) = (reader.clone(), ids.clone());
        running.spawn(async move {
            for id in ids.skip(task).step_by(tasks) {
                reader.read(&K::from_id(id)).await?.check(id)?;
            }
            Ok(())
        });
    }
    running.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok(start.elapsed())
}
