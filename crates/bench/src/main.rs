//! Measures Floodwall beside its peers and prints a Markdown table.
//!
//! To add a row, call [`harness::Bench::row`] with one contender for Floodwall and one for each peer.

mod batch;
mod gateway;
mod harness;
mod invalidation;
mod local_hit;
mod memory;
mod overload;
mod peers;
mod reader;
mod redis_hit;
mod replay;
mod shop;
mod stampede;
mod subject;
mod wide;
mod worker;

use anyhow::{Result, ensure};
use clap::Parser;

use harness::{Bench, Scale};

/// Measures Floodwall beside its peers and prints a Markdown table. Needs redis-server, for
/// overload also PostgreSQL, for change-log PostgreSQL and MariaDB, and for gateway-hit wrk, nginx and Varnish.
#[derive(Parser)]
struct Args {
    /// Run only the rows whose name contains one of these, such as local-hit, redis-hit, cold-keys, stampede, overload, change-log, gateway-hit or zipf
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,

    /// Also replay this access log, which has one key a line
    #[arg(long = "trace", value_name = "FILE")]
    traces: Vec<std::path::PathBuf>,

    /// Instead of the peers' table, time every verb under changing conditions
    #[arg(long, conflicts_with_all = ["filters", "traces"])]
    wide: bool,

    /// Run on tiny sizes, to check that everything works. The times mean nothing
    #[arg(long)]
    quick: bool,

    /// Act as one process of a stampede, with these settings as JSON
    #[arg(long, hide = true)]
    stampede_worker: Option<String>,

    /// Act as one process of a fleet, with these settings as JSON
    #[arg(long, hide = true)]
    fleet_worker: Option<String>,

    /// Measure the memory of this job, given as JSON
    #[arg(long, hide = true)]
    memory_worker: Option<String>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let runtime = tokio::runtime::Runtime::new()?;
    if let Some(settings) = args.stampede_worker {
        return stampede::work(&runtime, &serde_json::from_str(&settings)?);
    }
    if let Some(settings) = args.fleet_worker {
        return runtime.block_on(overload::fleet::work(serde_json::from_str(&settings)?));
    }
    if let Some(job) = args.memory_worker {
        println!("{}", runtime.block_on(serde_json::from_str::<memory::Job>(&job)?.measure())?);
        return Ok(());
    }

    let scale = if args.quick { Scale::QUICK } else { Scale::FULL };
    if args.wide {
        runtime.block_on(wide::print(scale))?;
        gateway::wide::print(&runtime, scale)?;
        return memory::print_extremes(scale);
    }
    let bench = Bench::new(runtime, scale, &args.filters);
    local_hit::rows(&bench)?;
    redis_hit::rows(&bench)?;
    batch::rows(&bench)?;
    invalidation::rows(&bench)?;
    stampede::rows(&bench)?;
    replay::rows(&bench, &args.traces)?;
    memory::rows(&bench)?;
    let mut followed_a_log = false;
    // These need more programs, so a quick run takes them only by name.
    if !args.quick || !args.filters.is_empty() {
        overload::rows(&bench)?;
        gateway::rows(&bench)?;
        followed_a_log = gateway::change_log::print(&bench)?;
    }
    ensure!(
        bench.ran_a_row() || followed_a_log,
        "no row's name contains any of {:?}: try local-hit, redis-hit, cold-keys or stampede",
        args.filters
    );
    Ok(())
}
