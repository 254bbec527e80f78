//! From a config to a `Floodwall` and its caches.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc, time::Duration};

use anyhow::Result;
use floodwall::{BoxError, Floodwall, FloodwallBuilder};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    config::{CacheConfig, Config, RedisConfig, Rows, WhenDown},
    endpoint::Endpoint,
    key::RowKey,
    logs::Throttle,
    source::{Database, Source, SqlSpec},
    tags::TagTemplate,
    value::{Value, ValueCodec},
};

const DEFAULT_BUDGET: u16 = 32;
const DEFAULT_LOAD_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_BATCH_KEYS: usize = 100;
const DEFAULT_RESULT_BYTES: usize = 16 << 20;

/// Passes each setting that the table has to the builder's method of the same name.
macro_rules! apply {
    ($builder:ident, $table:expr, $($setting:ident),+) => {$(
        if let Some(value) = $table.$setting {
            $builder = $builder.$setting(value.into());
        }
    )+};
}

/// Every role reads and writes the same entries.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Also keeps the Bloom filters built.
    Server,
    Command,
    /// Checks the settings, and connects to nothing.
    Offline,
}

pub struct Gateway {
    pub wall: Floodwall,
    pub endpoints: BTreeMap<String, Endpoint>,
}

impl Gateway {
    pub async fn open(config: &Config, role: Role) -> Result<Self> {
        let database = open_database(config)?;
        let wall = connect(config, role).await?;
        let mut endpoints = BTreeMap::new();
        for (name, settings) in &config.cache {
            let plan = Plan { config, name, settings, role };
            endpoints.insert(name.clone(), plan.build(&wall, database.as_ref())?);
        }
        Ok(Self { wall, endpoints })
    }

    /// Invalidates the tag as it is written, and as each template that it fits would spell it.
    pub async fn invalidate_tag(&self, tag: &str) -> Result<(), floodwall::Error> {
        let templates = self.endpoints.values().flat_map(|endpoint| &endpoint.tags);
        let others =
            templates.filter_map(|template| template.fold(tag)).filter(|other| other != tag);
        let changes = self.wall.changes().tag(tag);
        others.fold(changes, |changes, other| changes.tag(&other)).invalidate().await
    }
}

fn budget(config: &Config) -> u16 {
    config.database.max_concurrent_loads.unwrap_or(DEFAULT_BUDGET)
}

fn open_database(config: &Config) -> Result<Option<Database>> {
    let Some(url) = &config.database.url else { return Ok(None) };
    let caches = config.cache.values().filter(|cache| cache.query.is_some());
    let longest_load =
        caches.map(|cache| cache.load_timeout.map_or(DEFAULT_LOAD_TIMEOUT, Into::into)).max();
    let timeout = config.database.statement_timeout.map(Into::into).or(longest_load);
    let timeout = timeout.unwrap_or(DEFAULT_LOAD_TIMEOUT).min(Duration::from_secs(86_400));
    let database = Database::open(url, budget(config).into(), timeout);
    database.map(Some).map_err(|error| config.fault(&["database", "url"], error))
}

async fn connect(config: &Config, role: Role) -> Result<Floodwall> {
    let mut builder = Floodwall::builder().max_concurrent_loads(budget(config).into());
    apply!(builder, config.database, max_load_rate);
    // With no URL yet this only checks the settings, so an error belongs to this table.
    let wall =
        builder.clone().connect().await.map_err(|error| config.fault(&["database"], error))?;
    let Some(redis) = &config.redis else { return Ok(wall) };
    builder = with_redis_settings(builder, config, redis)?;
    if role != Role::Offline {
        builder = builder.redis(&redis.url);
    }
    builder.connect().await.map_err(|error| config.fault(&["redis"], error))
}

fn with_redis_settings(
    mut builder: FloodwallBuilder,
    config: &Config,
    redis: &RedisConfig,
) -> Result<FloodwallBuilder> {
    apply!(
        builder,
        redis,
        when_redis_is_down,
        outage_ttl,
        lease,
        redis_timeout,
        read_from_replicas
    );
    // The path is not quoted: it may be a private key, pasted in its place.
    let pem = |key: &str, path: &Path| {
        fs::read(path).map_err(|error| {
            config.fault(&["redis", key], format!("give the path of a PEM file: {error}"))
        })
    };
    if let Some(path) = &redis.tls_ca {
        builder = builder.tls_ca(pem("tls_ca", path)?);
    }
    if let Some(client) = &redis.tls_client {
        let certificate = pem("tls_client", &client.certificate)?;
        builder = builder.tls_client(certificate, pem("tls_client", &client.key)?);
    }
    Ok(builder.namespace(&redis.namespace))
}

impl From<WhenDown> for floodwall::WhenDown {
    fn from(policy: WhenDown) -> Self {
        match policy {
            WhenDown::Load => Self::Load,
            WhenDown::LoadAtRate(rate) => Self::LoadAtRate(rate),
            WhenDown::Reject => Self::Reject,
        }
    }
}

/// One `[cache.NAME]` table on its way to being an endpoint.
struct Plan<'a> {
    config: &'a Config,
    name: &'a str,
    settings: &'a CacheConfig,
    role: Role,
}

impl Plan<'_> {
    fn build(&self, wall: &Floodwall, database: Option<&Database>) -> Result<Endpoint> {
        let Self { config, name, settings, role } = *self;
        let source = self.source(database)?;
        let tags = settings.tags.iter().map(|tag| TagTemplate::parse(tag, &settings.key));
        let tags = tags
            .collect::<Result<Vec<_>>>()
            .map_err(|error| config.fault(&["cache", name, "tags"], error))?;

        let mut builder = wall.cache(name).codec(ValueCodec).schema_version(self.version(&source));
        apply!(builder, settings, ttl, jitter, absent_ttl, stale_while_revalidate, stale_if_error);
        apply!(builder, settings, soft_timeout, refresh_ahead, refresh_every, max_refresh_keys);
        apply!(builder, settings, load_timeout, wait_timeout, max_concurrent_loads, max_batch_keys);
        apply!(builder, settings, max_key_bytes, max_value_bytes);
        // Offline, the `Floodwall` lacks the Redis that would make a size of 0 valid.
        if role != Role::Offline || config.redis.is_none() {
            apply!(builder, settings, local_max_bytes);
        }
        if !tags.is_empty() {
            let tags = tags.clone();
            builder =
                builder.tags(move |key| tags.iter().map(|tag| tag.fill(key)).collect::<Vec<_>>());
        }
        match (settings.bloom_filter.0, role) {
            (Some(filter), Role::Server) => {
                builder = builder.bloom_filter_with(filter, source.clone(), Source::keys);
            }
            (Some(filter), Role::Offline) => {
                builder = builder
                    .bloom_filter(filter, futures_util::stream::empty::<Result<_, BoxError>>);
            }
            _ => {}
        }
        let loader =
            Loader { cache: name.into(), source: source.clone(), warnings: Throttle::default() };
        let cache = builder
            .loader_with(Arc::new(loader), Loader::load)
            .map_err(|error| config.fault(&["cache", name], error))?;
        Ok(Endpoint {
            cache,
            source,
            shape: settings.key.shape(),
            tags,
            max_batch_keys: settings.max_batch_keys.unwrap_or(DEFAULT_BATCH_KEYS),
            max_result_bytes: self.max_result_bytes(),
        })
    }

    fn max_result_bytes(&self) -> usize {
        self.settings.max_result_bytes.map_or(DEFAULT_RESULT_BYTES, Into::into)
    }

    fn source(&self, database: Option<&Database>) -> Result<Source> {
        let Self { config, name, settings, .. } = *self;
        let (key, max_result_bytes) = (settings.key.shape(), self.max_result_bytes());
        let (setting, source) = match settings.query.clone().zip(database) {
            Some((query, database)) => {
                let keys_query = settings.keys_query.clone();
                let many_rows = settings.rows == Some(Rows::Many);
                let spec = SqlSpec { query, keys_query, many_rows, key, max_result_bytes };
                ("query", Source::sql(name, database, spec))
            }
            None => {
                let template = settings.origin.as_deref().unwrap_or_default();
                ("origin", Source::origin(name, template, key, max_result_bytes))
            }
        };
        source.map_err(|error| config.fault(&["cache", name, setting], error))
    }

    /// An entry records its tags, so they are part of its shape.
    fn version(&self, source: &Source) -> u32 {
        let shape = format!("{}\0{}", self.settings.schema_version, self.settings.tags.join("\0"));
        xxh3_64_with_seed(shape.as_bytes(), source.schema_version().into()) as u32
    }
}

struct Loader {
    cache: String,
    source: Source,
    warnings: Throttle,
}

impl Loader {
    /// A client is told only that its load failed, so the cause goes to the log.
    async fn load(self: Arc<Self>, key: RowKey) -> Result<Option<Value>, BoxError> {
        let body = self.source.load(key.clone()).await.inspect_err(|error| {
            if self.warnings.allows() {
                let parts: Vec<_> =
                    (0..key.parts().len()).map(|part| key.part_text(part)).collect();
                let (key, error) = (parts.join("/"), error.to_string());
                tracing::warn!(cache = self.cache, key, error, "a load failed");
            }
        })?;
        body.map(|body| Value::new(body.content_type.as_bytes(), body.bytes)).transpose()
    }
}
