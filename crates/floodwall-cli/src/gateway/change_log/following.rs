//! The caches that follow a database's log, and the reader that fits that database.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;
use floodwall::Floodwall;

use super::{
    event::Cause,
    explain::{Findings, examine},
    followed::Followed,
    listener::{self, Listener},
    log::{LogSettings, MySqlLog, PostgresLog, SqliteLog},
    report::Report,
};
use crate::gateway::{database::Database, sql::Dialect};

pub struct ChangeLog {
    database: Database,
    settings: LogSettings,
    followed: Vec<Arc<Followed>>,
    listener: OnceLock<Listener>,
}

macro_rules! with_log {
    ($self:ident, $log:ident => $work:expr) => {{
        let (database, settings) = (&$self.database, &$self.settings);
        match database.dialect() {
            Dialect::Postgres => {
                let $log = PostgresLog::new(database, settings)?;
                $work
            }
            Dialect::MySql => {
                let $log = MySqlLog::new(database, settings)?;
                $work
            }
            Dialect::Sqlite => {
                let $log = SqliteLog::new(database, settings)?;
                $work
            }
        }
    }};
}

impl ChangeLog {
    /// Checks the log's URL, and uses no network.
    pub fn new(
        database: &Database,
        settings: LogSettings,
        followed: Vec<Followed>,
    ) -> Result<Self> {
        let followed = followed.into_iter().map(Arc::new).collect();
        let this =
            Self { database: database.clone(), settings, followed, listener: OnceLock::new() };
        with_log!(this, log => drop(log));
        Ok(this)
    }

    /// Takes part in the fleet's listening, without waiting for it.
    pub fn listen(&self, wall: &Floodwall) -> Result<()> {
        let (followed, max_lag) = (self.followed.clone(), self.settings.max_lag);
        let listener =
            with_log!(self, log => listener::start(wall, &self.database, log, followed, max_lag));
        self.listener.get_or_init(|| listener);
        Ok(())
    }

    pub async fn examine(&self) -> Result<Findings> {
        let subjects: Vec<_> = self.followed.iter().map(|cache| cache.subject.clone()).collect();
        with_log!(self, log => examine(&log, &subjects).await)
    }

    /// Why commits are not being followed yet.
    pub fn obstacle(&self) -> Option<String> {
        self.listener.get()?.obstacle()
    }

    pub fn report(&self) -> Report {
        let totals = |cache: &Arc<Followed>| (cache.subject.cache.clone(), cache.counts.totals());
        Report {
            status: self.listener.get().map(Listener::status).unwrap_or_default(),
            caches: self.followed.iter().map(totals).collect(),
            causes: Cause::possible_on(self.database.dialect()),
        }
    }

    pub async fn hand_over(&self, deadline: Duration) {
        if let Some(listener) = self.listener.get() {
            listener.stop(deadline).await;
        }
    }
}
