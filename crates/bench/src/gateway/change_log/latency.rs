//! From a commit's reply until every gateway serves the new row, among 1,000 commits a second.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;

use super::database::Writer;
use super::fleet::poll;
use super::{Database, Figure, Fleet};
use crate::harness::{Bench, p99};

const SECONDS: u32 = 20;
const WRITERS: u64 = 4;
/// Asking after every commit would cost more than the commits, and swamp a small machine.
const BETWEEN_PROBES: Duration = Duration::from_millis(20);
const BETWEEN_ASKS: Duration = Duration::from_micros(100);
/// The writers leave this row alone.
const PROBED: u64 = 0;

pub fn measure(bench: &Bench, database: &Database, fleet: &mut Fleet) -> Result<Vec<Figure>> {
    let (runtime, length) = (&bench.runtime, bench.scale.overload_second * SECONDS);
    // Each commit ends an entry of which every gateway has a copy.
    let ids = Vec::from_iter(1..=length.as_millis() as u64);
    fleet.gateways.iter_mut().try_for_each(|gateway| gateway.versions(&ids).map(drop))?;
    let before = fleet.caught_up()?.totals()?;
    let mut prober = runtime.block_on(database.writer())?;
    let writers = runtime.block_on(try_join_all((0..WRITERS).map(|_| database.writer())))?;

    let began = Instant::now();
    let write = |(writer, first)| keep_writing(writer, first, began, ids.len() as u64);
    let writing = runtime.spawn(try_join_all(writers.into_iter().zip(1..).map(write)));
    let mut times = Vec::new();
    while times.is_empty() || !writing.is_finished() {
        let started = Instant::now();
        times.push(probe(bench, &mut prober, fleet)?);
        // At random, so that probes keep no step with the writers or the listener.
        sleep(BETWEEN_PROBES.mul_f64(0.5 + fastrand::f64()).saturating_sub(started.elapsed()));
    }
    runtime.block_on(writing)??;
    let rate = (ids.len() + times.len()) as f64 / began.elapsed().as_secs_f64();

    let clears = fleet.caught_up()?.totals()?.clears - before.clears;
    let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
    let tail = milliseconds(p99(&mut times));
    Ok(vec![
        ("ms, p50", milliseconds(times[times.len() / 2]), ""),
        ("ms, p99", tail, "10"),
        ("samples", times.len() as f64, ""),
        ("commits a second", rate, "1000"),
        ("clears", clears as f64, "0"),
    ])
}

/// Row `n` is due `n` milliseconds after `began`, however late the one before it was.
async fn keep_writing(mut writer: Writer, first: u64, began: Instant, last: u64) -> Result<()> {
    for id in (first..=last).step_by(WRITERS as usize) {
        tokio::time::sleep_until((began + Duration::from_millis(id)).into()).await;
        writer.update(id..id + 1).await?;
    }
    Ok(())
}

fn probe(bench: &Bench, writer: &mut Writer, fleet: &mut Fleet) -> Result<Duration> {
    let mut old = 0;
    for gateway in &mut fleet.gateways {
        poll(BETWEEN_ASKS, || {
            old = gateway.version(PROBED)?;
            Ok(gateway.last_was_a_hit())
        })?;
    }
    bench.runtime.block_on(writer.update(PROBED..PROBED + 1))?;
    let committed = Instant::now();
    for gateway in &mut fleet.gateways {
        poll(BETWEEN_ASKS, || {
            let version = gateway.version(PROBED)?;
            ensure!((old..=old + 1).contains(&version), "version {version} followed {old}");
            Ok(version > old)
        })?;
    }
    Ok(committed.elapsed())
}
