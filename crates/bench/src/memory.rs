//! Resident memory. Each figure comes from a process of its own.

use std::convert::Infallible;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodwall::Cache;
use futures_util::stream;
use serde::{Deserialize, Serialize};

use crate::harness::{Bench, Contender, Unit};
use crate::subject::{self, Timeouts};

/// Small enough for the smaller warm-up to fill it too.
const WARM_CAP: usize = 8 << 20;
const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Work {
    /// Peak MiB while warming.
    Warm,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    work: Work,
    keys: u64,
    url: String,
    timeouts: Timeouts,
}

pub fn rows(bench: &Bench) -> Result<()> {
    let keys = bench.scale.memory_keys;
    let contender = |name, work, keys, url: &str| {
        let job = Job { work, keys, url: url.into(), timeouts: bench.scale.timeouts };
        Contender::new(name, move || Ok([in_own_process(&job)?]))
    };
    bench.steady_row("memory/warm-up", [Unit::Cost("peak MiB")], |url| {
        Ok(vec![
            contender(subject::NAME, Work::Warm, keys, url),
            contender("a tenth of the keys", Work::Warm, keys / 10, url),
        ])
    })
}

fn in_own_process(job: &Job) -> Result<f64> {
    redis::cmd("FLUSHALL").exec(&mut redis::Client::open(&*job.url)?.get_connection()?)?;
    let output = Command::new(std::env::current_exe()?)
        .arg("--memory-worker")
        .arg(serde_json::to_string(job)?)
        .output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// A size in bytes from the kernel's account of this process.
fn status(field: &str) -> Result<f64> {
    let status =
        std::fs::read_to_string("/proc/self/status").context("the memory rows need Linux")?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)).context("no such field")?;
    Ok(line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>()? * 1024.0)
}

impl Job {
    async fn numbers(&self, local_max_bytes: usize) -> Result<Cache<u64, u64>> {
        let load = async |ids: Vec<u64>| Ok::<_, Infallible>(ids.into_iter().map(|id| (id, id)));
        let builder = subject::connect(&self.url, self.timeouts).await?.cache("number");
        Ok(builder
            .ttl(Duration::from_secs(3600))
            .local_max_bytes(local_max_bytes)
            .batch_loader(load)?)
    }

    pub async fn measure(&self) -> Result<f64> {
        match self.work {
            Work::Warm => {
                let report = self.numbers(WARM_CAP).await?.warm(stream::iter(0..self.keys)).await;
                ensure!(report.loaded == self.keys, "{report:?}");
                Ok(status("VmHWM:")? / MIB)
            }
        }
    }
}
