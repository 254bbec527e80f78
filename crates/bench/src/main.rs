//! Measures Floodwall beside its peers and prints a Markdown table.
//!
//! To add a row, call [`harness::Bench::row`] with one contender for Floodwall and one for each peer.

mod batch;
mod harness;
mod local_hit;
mod memory;
mod peers;
mod reader;
mod redis_hit;
mod shop;
mod stampede;
mod subject;

use anyhow::{Result, ensure};
use clap::Parser;

use harness::{Bench, Scale};

/// Measures Floodwall beside its peers and prints a Markdown table. Needs redis-server.
#[derive(Parser)]
struct Args {
    /// Run only the rows whose name contains one of these, such as local-hit, redis-hit, cold-keys, stampede or zipf
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,

    /// Run on tiny sizes, to check that everything works. The times mean nothing
    #[arg(long)]
    quick: bool,

    /// Act as one process of a stampede, with these settings as JSON
    #[arg(long, hide = true)]
    stampede_worker: Option<String>,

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
    if let Some(job) = args.memory_worker {
        println!("{}", runtime.block_on(serde_json::from_str::<memory::Job>(&job)?.measure())?);
        return Ok(());
    }

    let scale = if args.quick { Scale::QUICK } else { Scale::FULL };
    let bench = Bench::new(runtime, scale, &args.filters);
    local_hit::rows(&bench)?;
    redis_hit::rows(&bench)?;
    batch::rows(&bench)?;
    stampede::rows(&bench)?;
    memory::rows(&bench)?;
    ensure!(
        bench.ran_a_row(),
        "no row's name contains any of {:?}: try local-hit, redis-hit, cold-keys or stampede",
        args.filters
    );
    Ok(())
}
