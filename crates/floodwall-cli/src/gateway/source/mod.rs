//! Where values come from: a SQL query or an HTTP origin.

mod database;
mod mysql;
mod origin;
mod postgres;
mod row;
mod sql;
mod sqlite;
mod statement;
mod tokens;

use std::{borrow::Cow, sync::Arc};

use anyhow::{Error, Result, anyhow};
use bytes::Bytes;
use floodwall::BoxError;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};

pub use self::{database::Database, sql::SqlSpec};
use self::{origin::Origin, sql::Sql};
use super::key::{BadKey, KeyShape, RowKey};

/// Part of every schema version. Raise it when a type's JSON form changes.
const JSON_FORM: u32 = 1;

/// A value, as it is sent to clients.
#[derive(Clone, Debug)]
pub struct Body {
    pub bytes: Bytes,
    pub content_type: Cow<'static, str>,
}

#[derive(Clone)]
pub struct Source {
    cache_name: Arc<str>,
    kind: Kind,
    schema_version: u32,
}

#[derive(Clone)]
enum Kind {
    Sql(Arc<Sql>),
    Origin(Arc<Origin>),
}

impl Source {
    /// Refuses a query that cannot be run safely, without connecting.
    pub fn sql(cache_name: &str, database: &Database, spec: SqlSpec) -> Result<Self> {
        let sql = Sql::new(database, &spec).map_err(|error| named(cache_name, &error))?;
        let identity = format!("{}\0{}", database.identity(), spec.identity());
        Ok(Self::new(cache_name, Kind::Sql(Arc::new(sql)), &identity, &spec.key))
    }

    pub fn origin(
        cache_name: &str,
        url_template: &str,
        key: KeyShape,
        max_result_bytes: usize,
    ) -> Result<Self> {
        let origin = Origin::new(url_template, &key, max_result_bytes)
            .map_err(|error| named(cache_name, &error))?;
        let identity = origin.identity();
        Ok(Self::new(cache_name, Kind::Origin(Arc::new(origin)), &identity, &key))
    }

    fn new(cache_name: &str, kind: Kind, identity: &str, key: &KeyShape) -> Self {
        let types: Vec<_> = key.types().into_iter().map(|key_type| key_type.name()).collect();
        let described = format!("{JSON_FORM}\0{}\0{identity}", types.join(","));
        let schema_version = xxhash_rust::xxh3::xxh3_64(described.as_bytes()) as u32;
        Self { cache_name: cache_name.into(), kind, schema_version }
    }

    /// Refuses a key that this source cannot be asked for.
    pub fn check_key(&self, key: &RowKey) -> Result<(), BadKey> {
        match &self.kind {
            Kind::Sql(sql) => sql.check_key(key),
            Kind::Origin(_) => Origin::check_key(key),
        }
    }

    pub async fn load(&self, key: RowKey) -> Result<Option<Body>, BoxError> {
        self.check_key(&key)?;
        let loaded = match &self.kind {
            Kind::Sql(sql) => sql.load(&key).await,
            Kind::Origin(origin) => origin.load(&key).await,
        };
        loaded.map_err(|error| named(&self.cache_name, &error).into())
    }

    /// The keys of `keys_query`, folded as a request's are.
    pub fn keys(&self) -> BoxStream<'_, Result<RowKey, BoxError>> {
        let keys = match &self.kind {
            Kind::Sql(sql) => sql.keys(),
            Kind::Origin(_) => stream::iter([Err(anyhow!("an origin has no keys_query"))]).boxed(),
        };
        keys.map_err(|error| named(&self.cache_name, &error.context("keys_query")).into()).boxed()
    }

    /// Connects, and prepares every query.
    pub async fn check(&self) -> Result<()> {
        let checked = match &self.kind {
            Kind::Sql(sql) => sql.check().await,
            Kind::Origin(origin) => origin.check().await,
        };
        checked.map_err(|error| named(&self.cache_name, &error))
    }

    pub fn schema_version(&self) -> u32 {
        self.schema_version
    }
}

/// One line with every cause. Drivers often repeat a cause in their own message.
fn named(cache_name: &str, error: &Error) -> Error {
    let mut line = format!("cache `{cache_name}`");
    for cause in error.chain().map(ToString::to_string) {
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    Error::msg(line)
}

fn too_large(limit: usize) -> Error {
    anyhow!("the result is larger than {limit} bytes. Return less, or raise max_result_bytes")
}

#[cfg(test)]
mod tests {
    use std::{collections::HashSet, time::Duration};

    use super::*;
    use crate::gateway::key::KeyType;

    fn version(url: &str, query: &str, key_type: KeyType, many_rows: bool) -> u32 {
        let database = Database::open(url, 1, Duration::from_secs(1)).unwrap();
        let (query, key) = (query.into(), KeyShape::single(key_type));
        let spec = SqlSpec { query, keys_query: None, many_rows, key, max_result_bytes: 1 };
        Source::sql("shop", &database, spec).unwrap().schema_version()
    }

    #[tokio::test]
    async fn the_schema_version_follows_the_source_but_not_its_password() {
        let (url, query) = ("postgres://app:old@127.0.0.1/a", "SELECT a\nFROM t WHERE id = $1");
        let first = version(url, query, KeyType::Text, false);
        let rotated = "postgres://app:new@127.0.0.1/a?password=new";
        assert_eq!(version(rotated, &query.replace('\n', "\r\n"), KeyType::Text, false), first);
        let versions = HashSet::from([
            first,
            version("postgres://app:old@127.0.0.1/b", query, KeyType::Text, false),
            version(url, "SELECT b FROM t WHERE id = $1", KeyType::Text, false),
            version(url, query, KeyType::Lowercase, false),
            version(url, query, KeyType::Text, true),
        ]);
        assert_eq!(versions.len(), 5);
    }
}
