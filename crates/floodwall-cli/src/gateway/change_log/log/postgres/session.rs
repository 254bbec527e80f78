//! A connection to the server whose log is read. It uses the simple protocol, which is the only
//! one that a replication connection takes.

use std::time::Duration;

use anyhow::{Context, Result};
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::{backend::Message, frontend};
use serde::de::DeserializeOwned;
use tokio::{sync::Mutex, time::timeout};

use crate::gateway::connect::postgres::{ServerError, Wire};

pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Callers take turns, and any of them may be dropped halfway.
pub struct Session(Mutex<Link>);

struct Link {
    wire: Wire,
    unanswered: usize,
}

impl Session {
    pub fn new(wire: Wire) -> Self {
        Self(Mutex::new(Link { wire, unanswered: 0 }))
    }

    /// The one row of a query, by its columns' names.
    pub async fn ask<T: DeserializeOwned>(&self, query: &str) -> Result<T> {
        Ok(serde_json::from_slice(&self.run(&as_json(query)).await?)?)
    }

    /// The first value of the last row.
    pub async fn run(&self, sql: &str) -> Result<Vec<u8>> {
        let answer = timeout(ANSWER_TIMEOUT, self.run_untimed(sql)).await;
        answer.context("the server of the change log does not answer")?
    }

    pub async fn run_untimed(&self, sql: &str) -> Result<Vec<u8>> {
        let Link { wire, unanswered } = &mut *self.0.lock().await;
        frontend::query(sql, wire.outgoing())?;
        *unanswered += 1;
        wire.flush().await?;
        let mut value = Vec::new();
        while *unanswered > 0 {
            match wire.receive().await? {
                Message::ReadyForQuery(_) => *unanswered -= 1,
                _ if *unanswered > 1 => {}
                Message::DataRow(row) => {
                    let first = row.ranges().next()?.flatten();
                    value = row.buffer()[first.unwrap_or_default()].into();
                }
                Message::ErrorResponse(body) => return Err(ServerError::from(&body).into()),
                _ => {}
            }
        }
        Ok(value)
    }

    pub fn into_wire(self) -> Wire {
        self.0.into_inner().wire
    }
}

pub fn as_json(query: &str) -> String {
    format!("SELECT pg_catalog.to_json(answer) AS answer FROM ({query}) answer")
}
