//! Read-only connections to one database, whichever kind it is.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use futures_util::{future::BoxFuture, stream::BoxStream};
use sqlx::{ConnectOptions, Connection, MySql, Postgres, Sqlite};
use tokio::sync::Semaphore;

use super::{
    pool::Pool,
    postgres,
    row::{Columns, Row},
    statement::Statement,
};
use crate::gateway::key::RowKey;

pub type Rows<'a> = BoxStream<'a, Result<Row>>;
pub type Options<D> = <<D as sqlx::Database>::Connection as Connection>::Options;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Postgres,
    MySql,
    Sqlite,
}

/// What differs between databases.
pub trait Driver: sqlx::Database {
    fn options(url: &str) -> sqlx::Result<Options<Self>>;

    fn connect(options: &Options<Self>) -> BoxFuture<'_, sqlx::Result<Self::Connection>> {
        Box::pin(options.connect())
    }

    /// Makes a connection read-only, and limits its statements to `timeout`.
    fn restrict(
        connection: &mut Self::Connection,
        timeout: Duration,
    ) -> BoxFuture<'_, sqlx::Result<()>>;

    /// Changes when the URL comes to mean other data than an open connection reads.
    fn generation(_: &Options<Self>) -> Option<u64> {
        None
    }

    /// Prepares the statement, and refuses columns that have no JSON form.
    fn describe<'a>(
        connection: &'a mut Self::Connection,
        statement: &'a Statement,
    ) -> BoxFuture<'a, Result<Columns>>;

    fn rows<'a>(connection: &'a mut Self::Connection, request: Request<'a>) -> Rows<'a>;
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub statement: &'a Statement,
    pub key: &'a RowKey,
    pub timeout: Duration,
}

/// A pool, with its driver's type erased.
pub trait Connections: Send + Sync {
    fn log_in(&self) -> BoxFuture<'_, Result<()>>;

    fn describe<'a>(&'a self, statement: &'a Statement) -> BoxFuture<'a, Result<Columns>>;

    /// Holds a permit of `cap` until the server has ended the statement, even an abandoned one.
    fn rows<'a>(
        &'a self,
        statement: &'a Statement,
        key: &'a RowKey,
        cap: &'a Arc<Semaphore>,
    ) -> Rows<'a>;

    /// As `rows`, for a statement that has no key and may take long.
    fn scan<'a>(&'a self, statement: &'a Statement) -> Rows<'a>;
}

#[derive(Clone)]
pub struct Database {
    pub(super) dialect: Dialect,
    pub(super) connections: Arc<dyn Connections>,
    identity: String,
}

impl Database {
    /// Connects only when first used, so that the gateway starts while the database is down.
    pub fn open(url: &str, budget: u16, statement_timeout: Duration) -> Result<Self> {
        // A warm-up needs one connection for its keys and another for their rows.
        let size = budget.max(2).into();
        // To every server, a timeout of zero means none.
        let timeout = statement_timeout.max(Duration::from_millis(1));
        let (scheme, rest) = url.trim().split_once(':').unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        let url = &format!("{scheme}:{rest}");
        let (dialect, connections) = match scheme.as_str() {
            "postgres" | "postgresql" => {
                (Dialect::Postgres, Pool::<Postgres>::open(url, size, timeout)?)
            }
            "mysql" | "mariadb" => (Dialect::MySql, Pool::<MySql>::open(url, size, timeout)?),
            "sqlite" => (Dialect::Sqlite, Pool::<Sqlite>::open(url, size, timeout)?),
            _ => bail!("the database URL must start with postgres://, mysql:// or sqlite://"),
        };
        let identity = match dialect {
            Dialect::Postgres => without_password(url)? + &postgres::target(url)?,
            Dialect::MySql => without_password(url)?,
            Dialect::Sqlite => url.clone(),
        };
        Ok(Self { dialect, connections, identity })
    }

    pub async fn log_in(&self) -> Result<()> {
        self.connections.log_in().await
    }

    pub(super) fn identity(&self) -> &str {
        &self.identity
    }
}

fn without_password(url: &str) -> Result<String> {
    let mut url = url::Url::parse(url)?;
    let settings = url.query_pairs().into_owned().filter(|(name, _)| name != "password");
    let settings: Vec<_> = settings.collect();
    url.query_pairs_mut().clear().extend_pairs(settings);
    // Fails only where a URL can have no password.
    let _ = url.set_password(None);
    Ok(url.into())
}
