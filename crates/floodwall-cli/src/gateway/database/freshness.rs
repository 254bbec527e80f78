//! Whether a statement sees every commit that a change log's listener has invalidated.
//!
//! The listener asks one server whether a commit is visible. The database's address may lead to
//! others, which apply it later, and a row from one of those would outlive its invalidation.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::Result;
use tokio::time::{Instant, sleep, timeout};

use super::{
    connection::Connection,
    postgres::{self, Lsn},
    primary::Primary,
    request::Need,
};
use crate::gateway::connect::Target;

const LONGEST_POLL: Duration = Duration::from_millis(50);
/// A replica that takes longer to say where it is counts as lost.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// If every server is behind, more logins would only add to their work.
const REPLACE_EVERY: Duration = Duration::from_millis(500);

impl Need {
    fn patience(self) -> Duration {
        Duration::from_secs(if self == Self::Scan { 60 } else { 1 })
    }
}

pub struct Freshness {
    /// PostgreSQL's. The positions of MySQL's servers cannot be compared.
    primary: Option<Primary>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    visible: Lsn,
    /// By server, a floor that it did not reach in time. No load waits for it until it has.
    missed: HashMap<String, Lsn>,
    replaced_at: Option<Instant>,
    /// The histories of the binlogs that are followed. Each starts with its server's name.
    histories: Vec<String>,
    /// The MySQL servers whose answers were taken to be fresh.
    trusted: BTreeSet<String>,
}

impl State {
    /// While nobody listens, any server will do: `max_lag` bounds its rows, and `trusted` has it.
    fn is_heard(&self, server: &str) -> bool {
        let is_its = |history: &String| {
            history.strip_prefix(server).is_some_and(|rest| rest.starts_with(' '))
        };
        self.histories.iter().all(is_its)
    }
}

/// One statement's check, which may span several connections.
pub struct Check<'a> {
    freshness: &'a Freshness,
    pub need: Need,
    began: Instant,
    floor: Option<Lsn>,
}

impl Freshness {
    pub fn new(database: &str, log: Target) -> Self {
        let primary = match log {
            Target::Postgres(target) => Some(Primary::new(database, target)),
            _ => None,
        };
        Self { primary, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn check(&self, need: Need) -> Check<'_> {
        Check { freshness: self, need, began: Instant::now(), floor: None }
    }

    pub fn note_visible(&self, end: Lsn) {
        self.state().visible = end;
    }

    /// True if answers were trusted from a server that is not the one to be heard.
    pub fn note_histories(&self, histories: Vec<String>) -> bool {
        let mut state = self.state();
        state.histories = histories;
        let trusted = std::mem::take(&mut state.trusted);
        let count = trusted.len();
        state.trusted = trusted.into_iter().filter(|server| state.is_heard(server)).collect();
        state.trusted.len() < count
    }
}

impl Check<'_> {
    /// Before the statement: whether the server has all that it needs, perhaps after a wait.
    pub async fn is_ready(&mut self, connection: &mut Connection) -> Result<bool> {
        match connection {
            Connection::Postgres(connection) if connection.replayed.is_some() => {
                Box::pin(self.catch_up(connection)).await
            }
            Connection::MySql(connection) => {
                Ok(self.freshness.state().is_heard(&connection.server))
            }
            _ => Ok(true),
        }
    }

    async fn catch_up(&mut self, replica: &mut postgres::Connection) -> Result<bool> {
        self.floor = match (self.floor, self.need, &self.freshness.primary) {
            (None, Need::Lookup, _) => Some(self.freshness.state().visible),
            (None, _, Some(primary)) => primary.end_of_log(self.began).await,
            (floor, ..) => floor,
        };
        let (Some(floor), began) = (self.floor, Instant::now()) else { return Ok(false) };
        let missed = self.freshness.state().missed.get(&replica.server).copied();
        loop {
            let replayed = timeout(ANSWER_TIMEOUT, replica.ask_replayed()).await??;
            if replayed.is_none_or(|replayed| replayed >= floor) {
                self.freshness.state().missed.remove(&replica.server);
                return Ok(true);
            } else if self.need == Need::Load && replayed < missed {
                return Ok(false);
            } else if began.elapsed() >= self.need.patience() {
                self.freshness.state().missed.insert(replica.server.clone(), floor);
                return Ok(false);
            }
            sleep((began.elapsed() / 4).min(LONGEST_POLL)).await;
        }
    }

    /// Whether to give up a connection that is not ready, in the hope of another server.
    pub fn may_replace(&self) -> bool {
        let mut state = self.freshness.state();
        let could_pass = self.floor.is_some() || self.freshness.primary.is_none();
        let may = could_pass && state.replaced_at.is_none_or(|at| at.elapsed() >= REPLACE_EVERY);
        if may {
            state.replaced_at = Some(Instant::now());
        }
        may
    }

    /// After the statement, with the position that its own transaction found: a pooler may have
    /// sent that to another server.
    pub fn confirm(&self, server: &str, replayed: Option<Lsn>) -> bool {
        if self.freshness.primary.is_some() {
            return replayed.is_none_or(|replayed| self.floor.is_some_and(|it| replayed >= it));
        }
        let mut state = self.freshness.state();
        let is_heard = state.is_heard(server);
        if is_heard && !state.trusted.contains(server) {
            state.trusted.insert(server.into());
        }
        is_heard
    }
}
