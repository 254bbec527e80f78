//! `check`, `inspect`, `invalidate` and `warm`. They work on Redis and the database, not on a server.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use floodwall::{BoxError, ErrorKind, RedisHealth, WarmReport};
use futures_util::{StreamExt, stream};
use heck::ToSnakeCase;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::{
    config::Config,
    endpoint::Endpoint,
    key::RowKey,
    wiring::{Gateway, Role},
};
use crate::signal;

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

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
            report("redis", require_redis(&config, &gateway))?;
        }
        for (name, endpoint) in &gateway.endpoints {
            let outcome = endpoint.source.check().await;
            let outcome = outcome.map_err(|error| config.fault(&["cache", name], error));
            report(&format!("cache.{name}"), outcome)?;
        }
        ensure!(failures == 0, "{failures} of the checks failed");
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Inspect {
    /// The gateway's TOML file
    config: PathBuf,
    /// The cache's name
    cache: String,
    /// The key; a composite one as in a URL, such as 7/50
    #[arg(allow_negative_numbers = true)]
    key: String,
}

impl Inspect {
    pub async fn run(self) -> Result<()> {
        let (_, gateway) = open(&self.config).await?;
        let endpoint = find(&gateway, &self.cache)?;
        let entry = endpoint.cache.inspect(&parse_key(endpoint, &self.key)?).await?;
        let seconds = |span: Option<Duration>| span.map(|span| span.as_millis() as f64 / 1e3);
        let value = entry.value.as_deref();
        let facts = [
            ("redis_key", json!(entry.redis_key)),
            ("state", json!(format!("{:?}", entry.state).to_snake_case())),
            ("age_seconds", json!(seconds(entry.age))),
            ("fresh_for_seconds", json!(seconds(entry.fresh_for))),
            ("lease_seconds", json!(seconds(entry.lease))),
            ("content_type", json!(value.and_then(|value| value.content_type.to_str().ok()))),
            ("bytes", json!(value.map(|value| value.body.len()))),
        ];
        // Written by hand so that the value is the very bytes that a client gets.
        let mut report = b"{\n".to_vec();
        for (name, fact) in facts {
            writeln!(report, "  \"{name}\": {fact},")?;
        }
        write!(report, "  \"value\": ")?;
        if value.and_then(|value| value.embed(&mut report)).is_none() {
            write!(report, "null")?;
        }
        writeln!(report, "\n}}")?;
        Ok(io::stdout().write_all(&report)?)
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
#[command(override_usage = "floodwall invalidate <CONFIG> <CACHE> <KEY>...
       floodwall invalidate <CONFIG> <CACHE> --all
       floodwall invalidate <CONFIG> --tag <TAG>")]
pub struct Invalidate {
    /// The gateway's TOML file
    config: PathBuf,
    /// The cache's name
    #[arg(required_unless_present = "tag", conflicts_with = "tag")]
    cache: Option<String>,
    /// The keys; a composite one as in a URL, such as 7/50
    #[arg(value_name = "KEY", group = "what", allow_negative_numbers = true)]
    keys: Vec<String>,

    /// Invalidate every entry of the cache
    #[arg(long, group = "what")]
    all: bool,

    /// Invalidate every entry that carries this tag, in every cache
    #[arg(long, group = "what")]
    tag: Option<String>,
}

impl Invalidate {
    pub async fn run(self) -> Result<()> {
        let (_, gateway) = open(&self.config).await?;
        let outcome = match self.cache.map(|name| find(&gateway, &name)).transpose()? {
            None => gateway.invalidate_tag(&self.tag.unwrap_or_default()).await,
            Some(endpoint) if self.all => endpoint.cache.clear().await,
            Some(endpoint) => {
                endpoint.cache.invalidate_many(&parse_keys(endpoint, &self.keys)?).await
            }
        };
        match outcome {
            Err(error) if error.kind() == ErrorKind::Undelivered => {
                bail!("Redis did not take the invalidation; run this again when it is back")
            }
            outcome => outcome?,
        }
        Ok(writeln!(io::stdout(), "invalidated")?)
    }
}

#[derive(clap::Args)]
pub struct Warm {
    /// The gateway's TOML file
    config: PathBuf,
    /// The cache's name [default: every cache that has a keys_query]
    cache: Option<String>,
    /// The keys to load [default: those of the cache's keys_query]
    #[arg(value_name = "KEY", allow_negative_numbers = true)]
    keys: Vec<String>,
}

impl Warm {
    pub async fn run(self) -> Result<()> {
        let (config, gateway) = open(&self.config).await?;
        let mut chosen = match &self.cache {
            Some(name) => vec![find(&gateway, name)?],
            None => gateway.endpoints.values().collect(),
        };
        let has_keys_query = |name: &str| config.cache[name].keys_query.is_some();
        chosen.retain(|endpoint| !self.keys.is_empty() || has_keys_query(endpoint.cache.name()));
        ensure!(!chosen.is_empty(), "there are no keys to load; add a `keys_query`, or list them");

        let interruption = signal::interruption()?;
        let warm_all = async {
            let mut failure = None;
            for endpoint in chosen {
                failure = failure.or(self.warm(endpoint).await.err());
            }
            failure.map_or_else(|| require_redis(&config, &gateway), Err)
        };
        let outcome = tokio::select! {
            interrupted = interruption => Err(interrupted.into()),
            outcome = warm_all => outcome,
        };
        gateway.wall.shutdown(SHUTDOWN_TIMEOUT).await;
        outcome
    }

    async fn warm(&self, endpoint: &Endpoint) -> Result<()> {
        let name = endpoint.cache.name();
        let keys = || match self.keys.is_empty() {
            true => Ok(endpoint.source.keys()),
            false => parse_keys(endpoint, &self.keys)
                .map(|keys| stream::iter(keys).map(Ok::<_, BoxError>).boxed()),
        };
        let style = ProgressStyle::with_template(
            "{prefix} {wide_bar} {human_pos}/{human_len} keys, {eta} left",
        )?;
        let bar = ProgressBar::no_length().with_style(style).with_prefix(name.to_owned());
        // The bar's length costs a scan of its own, so only someone watching pays for it.
        if !bar.is_hidden() {
            bar.set_length(keys()?.count().await as u64);
        }
        let report =
            endpoint.cache.try_warm(keys()?, |report| bar.set_position(report.total())).await;
        bar.finish_and_clear();
        let WarmReport { loaded, skipped, failed, first_error, .. } =
            report.map_err(anyhow::Error::from_boxed)?;
        writeln!(
            io::stdout(),
            "{name}: {loaded} loaded, {skipped} fresh already, {failed} failed"
        )?;
        first_error
            .map_or(Ok(()), Err)
            .with_context(|| format!("{failed} keys of `{name}` are still cold"))
    }
}

async fn open(path: &Path) -> Result<(Config, Gateway)> {
    let config = Config::read(path)?;
    ensure!(
        config.redis.is_some(),
        "{} has no [redis], so its entries live only inside `floodwall serve`; use the admin port",
        path.display()
    );
    let gateway = Gateway::open(&config, Role::Command).await?;
    if gateway.wall.stats().redis == RedisHealth::Down {
        require_redis(&config, &gateway)?;
    }
    Ok((config, gateway))
}

fn require_redis(config: &Config, gateway: &Gateway) -> Result<()> {
    let fix = match gateway.wall.stats().redis {
        RedisHealth::Up | RedisHealth::NotUsed => return Ok(()),
        RedisHealth::Degraded => "a Redis node is down or refuses writes; check the servers",
        RedisHealth::Down => "Redis does not answer; start it, or correct `url`",
    };
    Err(config.fault(&["redis"], fix))
}

fn find<'a>(gateway: &'a Gateway, name: &str) -> Result<&'a Endpoint> {
    gateway.endpoints.get(name).with_context(|| {
        let names: Vec<_> = gateway.endpoints.keys().map(String::as_str).collect();
        format!("the config has no cache of this name; it has {}", names.join(", "))
    })
}

fn parse_key(endpoint: &Endpoint, text: &str) -> Result<RowKey> {
    endpoint.key_as_typed(text).map_err(|why| anyhow!("bad key {text:?}: {why}"))
}

fn parse_keys(endpoint: &Endpoint, texts: &[String]) -> Result<Vec<RowKey>> {
    texts.iter().map(|text| parse_key(endpoint, text)).collect()
}
