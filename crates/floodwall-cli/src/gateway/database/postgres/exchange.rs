//! Statements that travel together, and their replies. No statement has a name, so none can collide
//! with another client's behind a pooler.

use anyhow::{Result, anyhow};
use fallible_iterator::FallibleIterator;
use postgres_protocol::{
    IsNull,
    message::{
        backend::{DataRowBody, Message},
        frontend,
    },
};

use super::forms::{Oid, oid};
use crate::gateway::connect::postgres::{Canceller, ServerError, Wire};

pub struct Parameter {
    pub oid: Oid,
    pub text: String,
}

impl Parameter {
    pub fn text(text: &str) -> Self {
        Self { oid: oid::TEXT, text: text.into() }
    }
}

pub enum Reply {
    Parameters(Vec<Oid>),
    Columns(Vec<(String, Oid)>),
    Row(DataRowBody),
    /// Every statement that was sent has been answered.
    End,
}

pub struct Exchange {
    wire: Wire,
    state: State,
}

#[derive(PartialEq)]
enum State {
    Ready,
    Receiving,
    /// An error made the server skip the `ROLLBACK`.
    InTransaction,
    Broken,
}

impl Exchange {
    pub fn new(wire: Wire) -> Self {
        Self { wire, state: State::Ready }
    }

    /// Queues a statement whose columns are known.
    pub fn command(&mut self, sql: &str, parameters: &[Parameter]) -> Result<()> {
        self.bind(sql, parameters)?;
        Ok(frontend::execute("", 0, self.wire.outgoing())?)
    }

    /// Queues a statement whose columns come before its rows.
    pub fn run(&mut self, sql: &str, parameters: &[Parameter]) -> Result<()> {
        self.bind(sql, parameters)?;
        frontend::describe(b'P', "", self.wire.outgoing())?;
        Ok(frontend::execute("", 0, self.wire.outgoing())?)
    }

    /// Queues a request for a statement's parameters and columns.
    pub fn describe(&mut self, sql: &str, parameters: &[Parameter]) -> Result<()> {
        self.parse(sql, parameters)?;
        Ok(frontend::describe(b'S', "", self.wire.outgoing())?)
    }

    fn parse(&mut self, sql: &str, parameters: &[Parameter]) -> Result<()> {
        // Until `send`, a failure would leave half a message behind.
        self.state = State::Broken;
        let types = parameters.iter().map(|parameter| parameter.oid);
        Ok(frontend::parse("", sql, types, self.wire.outgoing())?)
    }

    fn bind(&mut self, sql: &str, parameters: &[Parameter]) -> Result<()> {
        self.parse(sql, parameters)?;
        let write = |parameter: &Parameter, out: &mut bytes::BytesMut| {
            out.extend_from_slice(parameter.text.as_bytes());
            Ok(IsNull::No)
        };
        frontend::bind("", "", [], parameters, write, [], self.wire.outgoing())
            .map_err(|_| anyhow!("the parameters are too many or too long"))
    }

    pub async fn send(&mut self) -> Result<()> {
        frontend::sync(self.wire.outgoing());
        self.wire.flush().await?;
        self.state = State::Receiving;
        Ok(())
    }

    pub async fn next(&mut self) -> Result<Reply> {
        loop {
            let message = self.wire.receive().await.inspect_err(|_| self.state = State::Broken)?;
            return Ok(match message {
                Message::DataRow(row) => Reply::Row(row),
                Message::ParameterDescription(body) => {
                    Reply::Parameters(body.parameters().collect()?)
                }
                Message::RowDescription(body) => Reply::Columns(
                    body.fields()
                        .map(|field| Ok((field.name().into(), field.type_oid())))
                        .collect()?,
                ),
                Message::NoData => Reply::Columns(Vec::new()),
                Message::ReadyForQuery(body) => {
                    self.state =
                        if body.status() == b'I' { State::Ready } else { State::InTransaction };
                    Reply::End
                }
                Message::ErrorResponse(body) => {
                    let error = ServerError::from(&body);
                    if error.is_fatal {
                        self.state = State::Broken;
                    }
                    return Err(error.into());
                }
                _ => continue,
            });
        }
    }

    /// Runs one small statement by itself. A NULL is empty text.
    pub async fn ask(&mut self, sql: &str, parameters: &[Parameter]) -> Result<Vec<Vec<String>>> {
        self.finish().await?;
        self.command(sql, parameters)?;
        self.send().await?;
        let mut rows = Vec::new();
        while let Reply::Row(row) = self.next().await? {
            rows.push(
                texts(&row)?.into_iter().map(|text| text.unwrap_or_default().into()).collect(),
            );
        }
        Ok(rows)
    }

    /// Skips the replies that are left, and ends any transaction.
    pub async fn finish(&mut self) -> Result<()> {
        loop {
            match self.state {
                State::Ready => return Ok(()),
                State::Receiving => drop(self.next().await),
                State::InTransaction => {
                    self.command("ROLLBACK", &[])?;
                    self.send().await?;
                }
                State::Broken => return Err(anyhow!("the connection was lost")),
            }
        }
    }

    pub fn canceller(&self) -> Canceller {
        self.wire.canceller()
    }

    pub fn is_broken(&self) -> bool {
        self.state == State::Broken
    }

    pub async fn close(self) {
        self.wire.close().await;
    }
}

pub fn texts(row: &DataRowBody) -> Result<Vec<Option<&str>>> {
    let (text, mut ranges) = (|range| str::from_utf8(&row.buffer()[range]), row.ranges());
    let mut texts = Vec::with_capacity(ranges.size_hint().0);
    while let Some(range) = ranges.next()? {
        texts.push(range.map(text).transpose()?);
    }
    Ok(texts)
}
