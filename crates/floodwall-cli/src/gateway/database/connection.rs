//! One connection, whichever kind of database it leads to.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::BoxFuture;

use super::{
    mysql, postgres,
    request::{Description, Request, Sink},
    sqlite,
};
use crate::gateway::{
    connect::{NoConnection, Target},
    sql::Dialect,
};

/// Makes connections, and holds what they share.
pub enum Driver {
    Postgres(Arc<postgres::Driver>),
    MySql(Arc<mysql::Driver>),
    Sqlite(Arc<sqlite::Driver>),
}

impl Driver {
    pub fn new(target: Target, numeric_booleans: bool) -> Self {
        match target {
            Target::Postgres(target) => Self::Postgres(postgres::Driver::new(target)),
            Target::MySql(target) => Self::MySql(mysql::Driver::new(target, numeric_booleans)),
            Target::Sqlite(target) => Self::Sqlite(sqlite::Driver::new(target, numeric_booleans)),
        }
    }

    pub fn dialect(&self) -> Dialect {
        match self {
            Self::Postgres(_) => Dialect::Postgres,
            Self::MySql(_) => Dialect::MySql,
            Self::Sqlite(_) => Dialect::Sqlite,
        }
    }

    /// Boxed, since a login's future is large, and that of every load would have room for it.
    pub fn connect(&self) -> BoxFuture<'_, Result<Connection, NoConnection>> {
        Box::pin(async move {
            Ok(match self {
                Self::Postgres(driver) => Connection::Postgres(Box::new(driver.connect().await?)),
                Self::MySql(driver) => Connection::MySql(Box::new(driver.connect().await?)),
                Self::Sqlite(driver) => Connection::Sqlite(driver.connect().await?),
            })
        })
    }
}

/// Each statement runs read-only and under its timeout, and leaves no setting behind.
pub enum Connection {
    Postgres(Box<postgres::Connection>),
    MySql(Box<mysql::Connection>),
    Sqlite(sqlite::Connection),
}

/// How to have the server stop what a connection is running.
pub enum Interruption {
    Direct(BoxFuture<'static, ()>),
    /// MySQL takes the request only from another connection.
    ByPeer {
        server: String,
        id: u32,
    },
}

macro_rules! on_each {
    ($self:ident, $connection:ident => $call:expr) => {
        match $self {
            Self::Postgres($connection) => $call,
            Self::MySql($connection) => $call,
            Self::Sqlite($connection) => $call,
        }
    };
}

impl Connection {
    /// Tells one server from another at the same address.
    pub fn server(&self) -> &str {
        match self {
            Self::Postgres(connection) => &connection.server,
            Self::MySql(connection) => &connection.server,
            Self::Sqlite(_) => "",
        }
    }

    /// How far a PostgreSQL replica was last known to have come.
    pub fn replayed(&self) -> Option<postgres::Lsn> {
        match self {
            Self::Postgres(connection) => connection.replayed,
            _ => None,
        }
    }

    /// Has the server prepare the statement, without running it.
    pub async fn describe(&mut self, request: &Request) -> Result<Description> {
        on_each!(self, connection => connection.describe(request).await)
    }

    /// The rows, in a sink like `like`. [`Self::finish`] must follow.
    pub async fn run<S: Sink>(&mut self, request: &Request, like: &S) -> Result<S> {
        on_each!(self, connection => connection.run(request, like).await)
    }

    /// Reads what is left of the result, and ends the transaction.
    pub async fn finish(&mut self) -> Result<()> {
        match self {
            Self::Postgres(connection) => connection.finish().await,
            Self::MySql(connection) => connection.finish().await,
            Self::Sqlite(_) => Ok(()),
        }
    }

    pub fn interruption(&self) -> Interruption {
        match self {
            Self::Postgres(connection) => Interruption::Direct(connection.interruption()),
            Self::MySql(connection) => {
                Interruption::ByPeer { server: connection.server.clone(), id: connection.id() }
            }
            Self::Sqlite(connection) => Interruption::Direct(connection.interruption()),
        }
    }

    /// Carries out an [`Interruption::ByPeer`]. On another server, the number would be a stranger's.
    pub async fn interrupt(&mut self, server: &str, id: u32) -> bool {
        match self {
            Self::MySql(connection) if connection.server == server => {
                connection.kill_query(id).await
            }
            _ => false,
        }
    }

    /// Whether it is known to be of no more use.
    pub fn is_broken(&self) -> bool {
        on_each!(self, connection => connection.is_broken())
    }

    pub async fn close(self) {
        match self {
            Self::Postgres(connection) => Box::pin(connection.close()).await,
            Self::MySql(connection) => Box::pin(connection.close()).await,
            Self::Sqlite(_) => {}
        }
    }
}
