//! Where values come from: a SQL query, an HTTP origin or the callers.

mod batch;
mod binding;
mod client;
mod fault;
mod freshness;
mod json;
mod key_list;
mod origin;
mod spelling;
mod sql;

use std::sync::Arc;

use anyhow::{Context, Result};
use floodwall::BoxError;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream::BoxStream};

pub use self::{
    batch::BatchSpec,
    client::value_of_fill,
    fault::{Fault, one_line},
    key_list::KeyList,
    origin::{Origin, OriginSpec},
    sql::{Sql, SqlSpec},
};
use super::{
    connect::Identity,
    key::{BadKey, RowKey},
    value::Value,
};

#[derive(Clone)]
pub enum Source {
    Sql(Arc<Sql>),
    Origin(Arc<Origin>),
    /// Whichever caller holds the key's lease.
    Client,
    /// A Rust service loads it, and the gateway only invalidates it.
    Library,
}

impl Source {
    /// Refuses a key that this source cannot be asked for.
    pub fn check_key(&self, key: &RowKey) -> Result<(), BadKey> {
        match self {
            Self::Sql(sql) => sql.check_key(key),
            Self::Origin(origin) => origin.check_key(key),
            Self::Client | Self::Library => Ok(()),
        }
    }

    pub async fn load(&self, key: &RowKey) -> Result<Option<Value>> {
        self.check_key(key)?;
        match self {
            Self::Sql(sql) => sql.load(key).await,
            Self::Origin(origin) => Box::pin(origin.load(key)).await,
            Self::Client | Self::Library => {
                anyhow::bail!("the cache has no query or origin to load from")
            }
        }
    }

    /// Some of the keys, each with its value or its absence. The rest are for [`load`](Self::load).
    pub async fn load_many(&self, keys: &[RowKey]) -> Result<Vec<(RowKey, Value)>> {
        match self {
            Self::Sql(sql) => sql.load_many(keys).await,
            Self::Origin(_) | Self::Client | Self::Library => Ok(Vec::new()),
        }
    }

    /// The keys of a new run of `keys_query`, folded as a request's are.
    pub fn keys(&self) -> BoxStream<'_, Result<RowKey, BoxError>> {
        let keys = async { self.sql()?.scan().await }.map_ok(KeyList::stream).try_flatten_stream();
        keys.map_err(|error| one_line(&error.context("keys_query")).into()).boxed()
    }

    /// The keys to warm, which the filter's scan may have just read.
    pub async fn recent_keys(&self) -> Result<Arc<KeyList>> {
        match self {
            Self::Sql(sql) if !sql.has_key() => KeyList::of_no_key(),
            Self::Origin(origin) if !origin.has_key => KeyList::of_no_key(),
            _ => self.sql()?.recent_keys().await.context("keys_query"),
        }
    }

    fn sql(&self) -> Result<&Sql> {
        let Self::Sql(sql) = self else { anyhow::bail!("an origin cannot list its keys") };
        Ok(sql)
    }

    /// Connects and prepares every query. The result may hold a suspicion that is no proof.
    pub async fn check(&self, compared_rows: u64) -> Result<Option<Fault>, Fault> {
        match self {
            Self::Sql(sql) => sql.check(compared_rows).await,
            Self::Origin(origin) => {
                origin.check().await.map(|()| None).map_err(Fault::of("origin"))
            }
            Self::Client | Self::Library => Ok(None),
        }
    }

    pub fn identity(&self) -> Identity {
        match self {
            Self::Sql(sql) => sql.identity.clone(),
            Self::Origin(origin) => {
                Identity { present: origin.identity(), former: origin.identity() }
            }
            Self::Client => Identity { present: "client".into(), former: "client".into() },
            Self::Library => Identity { present: String::new(), former: String::new() },
        }
    }
}
