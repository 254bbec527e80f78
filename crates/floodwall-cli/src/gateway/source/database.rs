//! Read-only connections to one database, whichever kind it is.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use async_stream::try_stream;
use futures_util::{future::BoxFuture, stream::BoxStream};
use sqlx::{
    ConnectOptions, Connection, MySql, Pool, Postgres, Sqlite,
    pool::{PoolConnection, PoolOptions},
};

use super::{
    row::{Columns, Row},
    statement::Statement,
};
use crate::gateway::key::RowKey;

/// `keys_query` reads a whole table, at the pace of the warm-up that consumes it.
const SCAN_TIMEOUT: Duration = Duration::from_hours(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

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

    /// Makes a new connection read-only, and limits its statements to `timeout`.
    fn restrict(
        connection: &mut Self::Connection,
        timeout: Duration,
    ) -> BoxFuture<'_, sqlx::Result<()>>;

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
    fn describe<'a>(&'a self, statement: &'a Statement) -> BoxFuture<'a, Result<Columns>>;

    fn rows<'a>(&'a self, statement: &'a Statement, key: &'a RowKey) -> Rows<'a>;

    /// Runs on a connection outside the pool, as the loads that it feeds may need all of those.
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
    pub fn open(url: &str, max_connections: u32, statement_timeout: Duration) -> Result<Self> {
        // To every server, a timeout of zero means none.
        let timeout = statement_timeout.max(Duration::from_millis(1));
        let (scheme, rest) = url.trim().split_once(':').unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        let url = &format!("{scheme}:{rest}");
        let (dialect, connections) = match scheme.as_str() {
            "postgres" | "postgresql" => {
                (Dialect::Postgres, Pooled::<Postgres>::open(url, max_connections, timeout)?)
            }
            "mysql" | "mariadb" => {
                (Dialect::MySql, Pooled::<MySql>::open(url, max_connections, timeout)?)
            }
            "sqlite" => (Dialect::Sqlite, Pooled::<Sqlite>::open(url, max_connections, timeout)?),
            _ => bail!("the database URL must start with postgres://, mysql:// or sqlite://"),
        };
        let identity =
            if dialect == Dialect::Sqlite { url.clone() } else { without_password(url)? };
        Ok(Self { dialect, connections, identity })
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

struct Pooled<D: Driver> {
    pool: Pool<D>,
    timeout: Duration,
    is_reachable: AtomicBool,
}

impl<D: Driver> Pooled<D> {
    fn open(url: &str, max_connections: u32, timeout: Duration) -> Result<Arc<dyn Connections>> {
        // The driver's message may quote any piece of the URL.
        let options = D::options(url).map_err(|_| {
            anyhow!(
                "the database URL is not valid. Check its port and options, and percent-encode \
                 any of / ? # @ in its password"
            )
        })?;
        let pool = PoolOptions::<D>::new()
            .max_connections(max_connections.max(1))
            .acquire_timeout(timeout.saturating_add(CONNECT_TIMEOUT))
            .after_connect(move |connection, _| D::restrict(connection, timeout))
            .connect_lazy_with(options.disable_statement_logging());
        Ok(Arc::new(Self { pool, timeout, is_reachable: AtomicBool::new(false) }))
    }

    async fn connect(&self, timeout: Duration) -> Result<D::Connection> {
        let connect = async {
            let mut connection = self.pool.connect_options().connect().await?;
            D::restrict(&mut connection, timeout).await?;
            anyhow::Ok(connection)
        };
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, connect).await;
        connected.unwrap_or_else(|late| Err(late.into())).context("cannot connect to the database")
    }

    /// The pool retries a refused connection in silence. So until it has given one, and after it
    /// has failed to, a direct attempt goes first, which fails at once and says why.
    async fn acquire(&self) -> Result<PoolConnection<D>> {
        if !self.is_reachable.load(Relaxed) {
            self.connect(self.timeout).await?.close().await?;
        }
        let mut attempt = Attempt { is_reachable: &self.is_reachable, succeeded: false };
        let connection = self.pool.acquire().await.context("no database connection")?;
        attempt.succeeded = true;
        Ok(connection)
    }
}

/// Records the outcome when dropped, since a load that runs out of time is cancelled.
struct Attempt<'a> {
    is_reachable: &'a AtomicBool,
    succeeded: bool,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.is_reachable.store(self.succeeded, Relaxed);
    }
}

impl<D: Driver> Connections for Pooled<D> {
    fn describe<'a>(&'a self, statement: &'a Statement) -> BoxFuture<'a, Result<Columns>> {
        Box::pin(async move { D::describe(&mut *self.acquire().await?, statement).await })
    }

    fn rows<'a>(&'a self, statement: &'a Statement, key: &'a RowKey) -> Rows<'a> {
        Box::pin(try_stream! {
            let mut connection = self.acquire().await?;
            let request = Request { statement, key, timeout: self.timeout };
            for await row in D::rows(&mut connection, request) {
                yield row?;
            }
        })
    }

    fn scan<'a>(&'a self, statement: &'a Statement) -> Rows<'a> {
        Box::pin(try_stream! {
            let mut connection = self.connect(SCAN_TIMEOUT).await?;
            let request = Request { statement, key: &RowKey::default(), timeout: SCAN_TIMEOUT };
            for await row in D::rows(&mut connection, request) {
                yield row?;
            }
            connection.close().await?;
        })
    }
}
