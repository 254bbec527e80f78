//! How fast the listener gets through an update of the whole table, and what it did to get there.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::fleet::poll;
use super::{Database, Figure, Fleet};
use crate::harness::Bench;

const CACHED_ONE_IN: usize = 10;
const BETWEEN_ASKS: Duration = Duration::from_millis(20);

pub fn measure(
    bench: &Bench,
    database: &Database,
    fleet: &mut Fleet,
    rows_a_commit: u64,
    between_commits: Duration,
) -> Result<Vec<Figure>> {
    let rows = bench.scale.changed_rows;
    let cached = Vec::from_iter((0..rows).step_by(CACHED_ONE_IN));
    let old = versions(fleet, &cached)?;
    let mut writer = bench.runtime.block_on(database.writer())?;
    let listener = fleet.caught_up()?;
    let old_last = listener.version(rows - 1)?;
    let (before, cpu_before) = (listener.totals()?, listener.cpu_seconds()?);

    let writing = bench.runtime.spawn(async move {
        let (mut commits, began) = (Vec::new(), Instant::now());
        for first in (0..rows).step_by(rows_a_commit as usize) {
            let due = began + between_commits * commits.len() as u32;
            if Instant::now() < due {
                tokio::time::sleep_until(due.into()).await;
            }
            writer.update(first..first + rows_a_commit).await?;
            commits.push(Instant::now());
        }
        anyhow::Ok(commits)
    });
    let mut peak_lag = 0f64;
    // A clear makes the last row new before the listener has come to it, so the count must agree.
    poll(BETWEEN_ASKS, || {
        let totals = listener.totals()?;
        peak_lag = peak_lag.max(totals.lag_seconds.unwrap_or(0.0));
        Ok(totals.rows - before.rows >= rows && listener.version(rows - 1)? > old_last)
    })?;
    let (ended, cpu_seconds) = (Instant::now(), listener.cpu_seconds()? - cpu_before);
    let commits = bench.runtime.block_on(writing)??;
    let since = |commit: Instant| ended.saturating_duration_since(commit).as_secs_f64();

    let after = fleet.caught_up()?.totals()?;
    let new = versions(fleet, &cached)?;
    let stale = old.iter().zip(new).filter(|&(old, new)| new != old + 1).count();
    ensure!(stale == 0, "{stale} cached rows are not the new ones");
    Ok(vec![
        ("thousand rows a second", rows as f64 / since(commits[0]) / 1e3, "100"),
        ("keys", (after.keys - before.keys) as f64, ""),
        ("clears", (after.clears - before.clears) as f64, ""),
        ("ms behind at the last commit", since(commits[commits.len() - 1]) * 1e3, ""),
        ("ms of lag at most, by `/stats`", peak_lag * 1e3, ""),
        ("µs of the listener's CPU a row", cpu_seconds * 1e6 / rows as f64, ""),
    ])
}

/// Each gateway reads its part of the rows.
fn versions(fleet: &mut Fleet, ids: &[u64]) -> Result<Vec<u64>> {
    let parts = ids.chunks(ids.len().div_ceil(fleet.gateways.len()));
    let read = fleet.gateways.iter_mut().zip(parts).map(|(gateway, ids)| gateway.versions(ids));
    Ok(read.collect::<Result<Vec<_>>>()?.concat())
}
