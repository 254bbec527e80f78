//! A connection to the server whose log is read. It uses the simple protocol, which is the only
//! one that a replication connection takes.

use std::time::Duration;

use anyhow::{Context, Result};
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::{backend::Message, frontend};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::gateway::connect::postgres::{ServerError, Wire};

pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Session(pub Wire);

impl Session {
    /// The one row of a query, by its columns' names.
    pub async fn ask<T: DeserializeOwned>(&mut self, query: &str) -> Result<T> {
        Ok(serde_json::from_slice(&self.run(&as_json(query)).await?)?)
    }

    /// The first value of the last row.
    pub async fn run(&mut self, sql: &str) -> Result<Vec<u8>> {
        let answer = timeout(ANSWER_TIMEOUT, self.run_untimed(sql)).await;
        answer.context("the server of the change log does not answer")?
    }

    pub async fn run_untimed(&mut self, sql: &str) -> Result<Vec<u8>> {
        frontend::query(sql, self.0.outgoing())?;
        self.0.flush().await?;
        let mut value = Vec::new();
        loop {
            match self.0.receive().await? {
                Message::DataRow(row) => {
                    let first = row.ranges().next()?;
                    value = row.buffer()[first.flatten().unwrap_or_default()].into();
                }
                Message::ErrorResponse(body) => return Err(ServerError::from(&body).into()),
                Message::ReadyForQuery(_) => return Ok(value),
                _ => {}
            }
        }
    }
}

pub fn as_json(query: &str) -> String {
    format!("SELECT pg_catalog.to_json(answer) AS answer FROM ({query}) answer")
}
