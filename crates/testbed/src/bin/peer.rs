//! One process of a fleet under test: a cache with default settings, driven over standard input.
//!
//! `peer REDIS_URL LOAD_MILLISECONDS` prints `ready UNIX_TIME`, then `load KEY` as each load begins.
//! It obeys `get FIRST_KEY KEYS CALLERS_PER_KEY`, and answers `done ANSWERED FAILED PEAK_LOADS`.

use floodwall::{BoxError, Floodwall};
use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::{Duration, UNIX_EPOCH},
};
use tokio::{runtime::Runtime, task::JoinSet};

static RUNNING: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

async fn load(time: Duration, key: u64) -> Result<Option<u64>, BoxError> {
    PEAK.fetch_max(RUNNING.fetch_add(1, SeqCst) + 1, SeqCst);
    println!("load {key}");
    tokio::time::sleep(time).await;
    RUNNING.fetch_sub(1, SeqCst);
    Ok(Some(key))
}

fn main() -> Result<(), BoxError> {
    let [_, url, load_time] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: peer REDIS_URL LOAD_MILLISECONDS".into());
    };
    let runtime = Runtime::new()?;
    let _inside = runtime.enter();
    let wall = runtime.block_on(Floodwall::connect(url, "app"))?;
    let shops = wall.cache("shop").loader_with(Duration::from_millis(load_time.parse()?), load)?;
    println!("ready {}", UNIX_EPOCH.elapsed()?.as_secs());

    for line in std::io::stdin().lines() {
        let numbers = line?.split(' ').skip(1).map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        let [first, keys, callers] = numbers[..] else {
            return Err("expected: get FIRST KEYS CALLERS".into());
        };
        let call = |key| {
            let shops = shops.clone();
            async move { shops.get(&key).await.is_ok_and(|found| found.as_deref() == Some(&key)) }
        };
        let calls: JoinSet<_> = (0..callers).flat_map(|_| first..first + keys).map(call).collect();
        let outcomes = runtime.block_on(calls.join_all());
        let answered = outcomes.iter().filter(|&&right| right).count();
        println!("done {answered} {} {}", outcomes.len() - answered, PEAK.load(SeqCst));
    }
    Ok(())
}
