//! `floodwall demo`: the same traffic against each caching strategy, over a real SQL table.
//!
//! This process plans and reports. Worker processes hold the caches and play the callers.

mod access_log;
mod chart;
mod database;
mod fleet;
mod keyspace;
mod measure;
mod relay;
mod report;
mod scenario;
mod service;
mod store;
mod strategy;
mod worker;

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};

use self::{
    chart::Chart,
    fleet::Fleet,
    keyspace::Keyspace,
    measure::Samples,
    report::Table,
    scenario::{Kind, Scenario},
    strategy::Strategy,
    worker::{Order, Schedule, Site},
};
pub use self::{database::ShopTable, worker::work};
use crate::signal;

pub use self::worker::WORKER_COMMAND;

/// Time for every worker to get its order and line its callers up.
const START_NOTICE: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Options {
    /// Cache in this Redis, such as redis://127.0.0.1:6379, instead of in memory. The demo writes
    /// only in a namespace of its own, and empties it at the end
    #[arg(long, value_name = "URL")]
    redis: Option<String>,

    /// Spread the callers over this many processes, from 1 to 32, which share the Redis
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=32))]
    processes: u8,

    /// Replay this access log, one key a line, in place of the attacks
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,

    /// Plot database queries over time, with and without Floodwall, in this file
    #[arg(long, value_name = "FILE.svg")]
    chart: Option<PathBuf>,
}

pub async fn run(options: Options) -> Result<()> {
    anyhow::ensure!(
        options.processes == 1 || options.redis.is_some(),
        "processes share their cache through Redis: add --redis URL, or leave out --processes"
    );
    let chart = options.chart.map(Chart::check).transpose()?;
    let scenarios = match &options.keys {
        Some(path) => vec![Scenario::replay(access_log::read(path)?)],
        None => Scenario::attacks(options.redis.is_some(), options.processes.into()),
    };
    let keyspace = options.redis.map(Keyspace::unique);
    let cache_place = match &keyspace {
        Some(keyspace) => keyspace.check().await?,
        None => "in memory".to_owned(),
    };

    let interruption = signal::interruption()?;
    let directory = tempfile::TempDir::with_prefix("floodwall-demo-")
        .context("cannot create a directory for the database; set TMPDIR to a writable one")?;
    let site = Site { database: directory.path().join("shops.sqlite"), keyspace };
    let mut fleet = Fleet::spawn(options.processes)?;
    let outcome = tokio::select! {
        biased; // On Windows, Ctrl-C also ends the workers, which is not the cause to report.
        interrupted = interruption => Err(interrupted.into()),
        outcome = compare(&scenarios, &site, &cache_place, &mut fleet) => outcome,
    };

    let outcome = outcome.and_then(|tables| match &chart {
        Some(chart) => Ok(report::chart_saved(chart.save(&tables)?)?),
        None => Ok(()),
    });

    // The workers go first, or they would write keys behind the sweep.
    fleet.stop().await;
    let Some(keyspace) = &site.keyspace else { return outcome };
    match (outcome, keyspace.remove_keys().await) {
        (Err(cause), Err(leftovers)) => Err(cause.context(format!("{leftovers}. It had stopped"))),
        (outcome, cleanup) => outcome.and(cleanup),
    }
}

async fn compare(
    scenarios: &[Scenario],
    site: &Site,
    cache_place: &str,
    fleet: &mut Fleet,
) -> Result<Vec<Table>> {
    report::introduction(cache_place, fleet.len())?;
    let mut shops = ShopTable::create(&site.database, std::iter::empty())?;
    fleet.order::<()>(|_| Order::Join(site.clone())).await?;

    let mut tables = Vec::new();
    for scenario in scenarios {
        shops.add(scenario.existing_ids())?;
        let mut table = Table::begin(scenario)?;
        for &strategy in scenario.strategies {
            let progress = report::progress(strategy);
            let samples = run_trial(scenario, strategy, fleet, &mut shops).await?;
            drop(progress);
            table.row(strategy, samples.figures())?;
        }
        table.end()?;
        // The chart plots queries, and this table is about answers.
        if !matches!(scenario.kind, Kind::Overload) {
            tables.push(table);
        }
    }
    Ok(tables)
}

async fn run_trial(
    scenario: &Scenario,
    strategy: Strategy,
    fleet: &mut Fleet,
    shops: &mut ShopTable,
) -> Result<Samples> {
    let workers = fleet.len();
    fleet.order::<()>(|worker| Order::Prepare(scenario.trial(strategy, worker, workers))).await?;
    let cached_at = SystemTime::now();
    // Changing the rows behind the cache's back makes an old answer recognisable.
    let revision = shops.revise()?;
    let schedule = Schedule {
        start: SystemTime::now() + scenario.head_start + START_NOTICE,
        expiry: store::gone_by(cached_at, scenario.conditions.ttl),
        revision,
    };
    Ok(fleet.order::<Samples>(|_| Order::Attack(schedule)).await?.into_iter().sum())
}
