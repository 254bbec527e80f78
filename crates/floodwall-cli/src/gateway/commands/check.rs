//! `floodwall check`.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Result, ensure};

use crate::gateway::{
    change_log::{Explanation, Findings, Unmet},
    config::Config,
    endpoint::Endpoint,
    source::{Fault, Source},
    wiring::{Gateway, Role},
};

const CHANGE_LOG: &[&str] = &["database", "change_log"];

#[derive(clap::Args)]
pub struct Check {
    /// The gateway's TOML file
    config: PathBuf,

    /// Check the file alone, and connect to nothing
    #[arg(long)]
    offline: bool,
}

impl Check {
    pub async fn run(self) -> Result<()> {
        let config = Config::read(&self.config)?;
        Gateway::open(&config, Role::Offline).await?;
        writeln!(io::stdout(), "ok  {}", self.config.display())?;
        if self.offline {
            return Ok(());
        }
        let gateway = Gateway::open(&config, Role::Command).await?;
        let mut failures = 0;
        let mut report = |subject: &str, outcome: Result<()>| match outcome {
            Ok(()) => writeln!(io::stdout(), "ok  {subject}"),
            Err(error) => {
                failures += 1;
                writeln!(io::stderr(), "error: {error:#}")
            }
        };
        if config.redis.is_some() {
            let outcome = gateway.wall.check().await;
            for warning in outcome.iter().flatten() {
                writeln!(io::stderr(), "warning: {}", config.fault(&["redis"], warning))?;
            }
            report("redis", outcome.map(drop).map_err(|error| config.fault(&["redis"], error)))?;
        }
        let mut has_database = true;
        if let Some(database) = &gateway.database {
            let outcome = database.log_in().await;
            has_database = outcome.is_ok();
            report("database", outcome.map_err(|error| config.fault(&["database", "url"], error)))?;
        }
        for (name, Endpoint { source, .. }) in &gateway.endpoints {
            if !has_database && matches!(source, Source::Sql(_)) {
                continue;
            }
            let placed =
                |Fault { setting, cause, .. }| config.fault(&["cache", name, setting], cause);
            match source.check().await {
                Ok(Some(suspicion)) => writeln!(io::stderr(), "warning: {}", placed(suspicion))?,
                outcome => report(&format!("cache.{name}"), outcome.map(drop).map_err(placed))?,
            }
        }
        if let Some(log) = gateway.change_log.as_ref().filter(|_| has_database) {
            match log.examine().await {
                Ok(findings) => failures += report_change_log(&config, findings)?,
                Err(error) => report("change_log", Err(config.fault(CHANGE_LOG, error)))?,
            }
        }
        ensure!(failures == 0, "{failures} of the checks failed");
        Ok(())
    }
}

/// Returns the number of failures.
fn report_change_log(config: &Config, Findings { unmet, caches }: Findings) -> io::Result<usize> {
    let mut failures = 0;
    for Unmet { problem, fix, is_required } in unmet {
        failures += usize::from(is_required);
        let level = if is_required { "error" } else { "warning" };
        writeln!(io::stderr(), "{level}: {}", config.fault(CHANGE_LOG, problem))?;
        fix.lines().try_for_each(|line| writeln!(io::stderr(), "    {line}"))?;
    }
    if failures == 0 {
        writeln!(io::stdout(), "ok  change_log")?;
    }
    for (name, explanation) in caches {
        let placed = |message| config.fault(&["cache", &name], message);
        match explanation {
            Ok(Explanation { effects, warnings }) => {
                for effect in effects {
                    writeln!(io::stdout(), "    cache.{name}: {effect}")?;
                }
                for warning in warnings {
                    writeln!(io::stderr(), "warning: {}", placed(warning))?;
                }
            }
            Err(refusal) => {
                failures += 1;
                writeln!(io::stderr(), "error: {}", placed(format!("{refusal:#}")))?;
            }
        }
    }
    for (name, _) in config.cache.iter().filter(|(_, cache)| !config.follows(cache)) {
        writeln!(
            io::stdout(),
            "    cache.{name}: not followed; only its TTL and DELETE end an entry"
        )?;
    }
    Ok(failures)
}
