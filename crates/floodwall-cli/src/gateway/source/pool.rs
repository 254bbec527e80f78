//! A bounded set of connections. sqlx's own pool retries a refused connection in silence until its
//! timeout, where a miss must fail at once and say why.

use std::{
    collections::VecDeque,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use async_stream::try_stream;
use futures_util::future::BoxFuture;
use sqlx::{ConnectOptions, Connection, mysql::MySqlDatabaseError};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::{
    database::{Connections, Driver, Options, Request, Rows},
    one_line,
    row::Columns,
    statement::Statement,
};
use crate::gateway::key::RowKey;

/// `keys_query` reads a whole table, at the pace of the warm-up that consumes it.
const SCAN_TIMEOUT: Duration = Duration::from_hours(1);
/// Together these two stay under the default `load_timeout`, so a silent server is a 502.
const PING_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Lets the pool shrink after a burst, and follow a host name that has moved.
const MAX_AGE: Duration = Duration::from_mins(30);

/// Why a new connection could not be made.
#[derive(Debug)]
pub struct NoConnection {
    /// The server is up and turned the user away, which waiting will not cure.
    pub is_rejected: bool,
    cause: String,
}

impl fmt::Display for NoConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, fix) = match self.is_rejected {
            true => ("the database rejects the login", "Correct the user, password or grants"),
            false => ("cannot connect to the database", "Start it, or correct the URL"),
        };
        write!(f, "{what}: {}. {fix}", self.cause)
    }
}

impl std::error::Error for NoConnection {}

impl From<sqlx::Error> for NoConnection {
    fn from(error: sqlx::Error) -> Self {
        let is_rejected = error.as_database_error().is_some_and(|error| {
            // SQL's class 28 is a bad login. The others: no right to this database, or from this host.
            let number = error.try_downcast_ref().map(MySqlDatabaseError::number);
            error
                .code()
                .is_some_and(|code| (code.len() == 5 && code.starts_with("28")) || code == "42501")
                || matches!(number, Some(1044 | 1130))
        });
        Self { is_rejected, cause: one_line(&error.into()) }
    }
}

pub struct Pool<D: Driver> {
    options: Options<D>,
    statement_timeout: Duration,
    /// One for each connection in use. A new one is made only when none is idle, so they bound all.
    slots: Arc<Semaphore>,
    /// Scans get at most half of the slots, as a warm-up's scan waits for the loads that it feeds.
    scans: Semaphore,
    idle: Arc<Mutex<VecDeque<Open<D>>>>,
    /// [`NoConnection::is_rejected`] of the last attempt, if it failed.
    last_failure: Mutex<Option<bool>>,
}

struct Open<D: Driver> {
    connection: D::Connection,
    since: Instant,
    generation: Option<u64>,
}

impl<D: Driver> Pool<D> {
    pub fn open(
        url: &str,
        size: usize,
        statement_timeout: Duration,
    ) -> Result<Arc<dyn Connections>> {
        // The driver's message may quote any piece of the URL.
        let options = D::options(url).map_err(|_| {
            anyhow!(
                "the database URL is not valid. Check its port and options, and percent-encode \
                 any of / ? # @ in its password"
            )
        })?;
        Ok(Arc::new(Self {
            options: options.disable_statement_logging(),
            statement_timeout,
            slots: Arc::new(Semaphore::new(size)),
            scans: Semaphore::new(size / 2),
            idle: Arc::default(),
            last_failure: Mutex::default(),
        }))
    }

    async fn take(&self) -> Result<(Open<D>, OwnedSemaphorePermit)> {
        let slot = self.slots.clone().acquire_owned().await?;
        let generation = D::generation(&self.options);
        let next_idle = || lock(&self.idle).pop_front();
        while let Some(mut open) = next_idle() {
            if open.since.elapsed() > MAX_AGE || open.generation != generation {
                drop(timeout(PING_TIMEOUT, open.connection.close()).await);
                continue;
            }
            match timeout(PING_TIMEOUT, open.connection.ping()).await {
                Ok(Ok(())) => return Ok((open, slot)),
                Ok(Err(_)) => {}
                // The others lead to the same silence.
                Err(_) => lock(&self.idle).clear(),
            }
        }
        let connected = self.connect().await;
        self.log_change(connected.as_ref().err());
        Ok((Open { connection: connected?, since: Instant::now(), generation }, slot))
    }

    async fn connect(&self) -> Result<D::Connection, NoConnection> {
        let connect = async {
            let mut connection = D::connect(&self.options).await?;
            D::restrict(&mut connection, self.statement_timeout).await?;
            Ok(connection)
        };
        timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|_| {
            let cause = format!("it did not answer within {CONNECT_TIMEOUT:?}");
            Err(NoConnection { is_rejected: false, cause })
        })
    }

    fn log_change(&self, failure: Option<&NoConnection>) {
        let mut last = lock(&self.last_failure);
        let now = failure.map(|failure| failure.is_rejected);
        match failure {
            _ if now == *last => {}
            Some(error) => {
                tracing::error!(error = error.to_string(), "the database is unavailable")
            }
            None => tracing::info!("the database is available again"),
        }
        *last = now;
    }

    async fn borrow(&self, turn: Option<OwnedSemaphorePermit>) -> Result<Loan<'_, D>> {
        Ok(Loan { pool: self, held: Some(self.take().await?), turn })
    }
}

/// A connection that goes back to the pool, however its use ends.
struct Loan<'a, D: Driver> {
    pool: &'a Pool<D>,
    held: Option<(Open<D>, OwnedSemaphorePermit)>,
    turn: Option<OwnedSemaphorePermit>,
}

impl<D: Driver> Loan<'_, D> {
    fn connection(&mut self) -> &mut D::Connection {
        &mut self.held.as_mut().expect("a loan is emptied only as it ends").0.connection
    }

    /// For a connection whose statement has ended.
    fn finish(mut self) {
        if let Some((open, _slot)) = self.held.take() {
            lock(&self.pool.idle).push_back(open);
        }
    }
}

/// An abandoned statement keeps its slot until the server has ended it, or they would pile up.
impl<D: Driver> Drop for Loan<'_, D> {
    fn drop(&mut self) {
        let (Some((mut open, slot)), Ok(runtime)) = (self.held.take(), Handle::try_current())
        else {
            return;
        };
        let (idle, patience) = (self.pool.idle.clone(), self.pool.statement_timeout + PING_TIMEOUT);
        let turn = self.turn.take();
        runtime.spawn(async move {
            if let Ok(Ok(())) = timeout(patience, open.connection.ping()).await {
                lock(&idle).push_back(open);
            }
            drop((slot, turn));
        });
    }
}

impl<D: Driver> Connections for Pool<D> {
    fn log_in(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { self.borrow(None).await.map(Loan::finish) })
    }

    fn describe<'a>(&'a self, statement: &'a Statement) -> BoxFuture<'a, Result<Columns>> {
        Box::pin(async move { D::describe(self.borrow(None).await?.connection(), statement).await })
    }

    fn rows<'a>(
        &'a self,
        statement: &'a Statement,
        key: &'a RowKey,
        cap: &'a Arc<Semaphore>,
    ) -> Rows<'a> {
        Box::pin(try_stream! {
            let mut loan = self.borrow(Some(cap.clone().acquire_owned().await?)).await?;
            let request = Request { statement, key, timeout: self.statement_timeout };
            for await row in D::rows(loan.connection(), request) {
                yield row?;
            }
            loan.finish();
        })
    }

    fn scan<'a>(&'a self, statement: &'a Statement) -> Rows<'a> {
        Box::pin(try_stream! {
            let _turn = self.scans.acquire().await?;
            // With its longer timeout, this connection must not go back.
            let (Open { mut connection, .. }, _slot) = self.take().await?;
            D::restrict(&mut connection, SCAN_TIMEOUT).await?;
            let request = Request { statement, key: &RowKey::default(), timeout: SCAN_TIMEOUT };
            for await row in D::rows(&mut connection, request) {
                yield row?;
            }
            connection.close().await?;
        })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
