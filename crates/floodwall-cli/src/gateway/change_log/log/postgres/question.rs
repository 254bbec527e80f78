//! A query with one row, for the server that loads read, under the loads' role and settings.

use std::{marker::PhantomData, sync::Arc};

use anyhow::{Result, bail};
use serde::de::DeserializeOwned;

use super::session::{ANSWER_TIMEOUT, as_json};
use crate::gateway::{
    database::{Argument, Cell, Database, Statement},
    sql::{Dialect, Query},
};

pub struct Question<T> {
    database: Database,
    statement: Arc<Statement>,
    answer: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Question<T> {
    /// The query may have `$1`, once.
    pub fn new(database: &Database, query: &str) -> Result<Self> {
        let parameters = usize::from(query.contains("$1"));
        let statement = Statement::new(Query::new(&as_json(query), parameters, Dialect::Postgres)?);
        Ok(Self { database: database.clone(), statement, answer: PhantomData })
    }

    pub async fn ask(&self, parameter: Option<String>) -> Result<T> {
        let arguments = parameter.into_iter().map(Argument::Text).collect();
        let rows =
            self.database.ask(&self.statement, arguments, Vec::new(), ANSWER_TIMEOUT).await?;
        match rows.first().and_then(|row| row.cells.first()) {
            Some(Cell::Json(answer)) => Ok(serde_json::from_str(answer.get())?),
            _ => bail!("the database gave no answer about itself"),
        }
    }
}
