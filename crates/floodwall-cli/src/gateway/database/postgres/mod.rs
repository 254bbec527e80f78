//! PostgreSQL. A load is one exchange of unnamed statements, in a transaction of its own.

mod exchange;
mod forms;
mod literals;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Error, Result, bail};
use futures_util::future::BoxFuture;
use tokio::time::timeout;

use self::{
    exchange::{Exchange, Parameter, Reply},
    forms::{Form, Oid, oid},
};
use super::{
    request::{Argument, Description, Request, Sink, Typing},
    row::Columns,
};
use crate::gateway::{
    connect::{
        NoConnection, Reason,
        postgres::{ServerError, Target},
    },
    key::BadKey,
};

const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const WHICH_SERVER: &str = "SELECT concat(pg_catalog.inet_server_addr(), ':', \
    pg_catalog.current_setting('port'), ' started ', \
    extract(epoch FROM pg_catalog.pg_postmaster_start_time())), pg_catalog.pg_is_in_recovery()";
/// Without this, the server would not notice that a killed gateway no longer wants its rows.
const NOTICE_A_DEAD_CLIENT: &str = "CASE WHEN version() LIKE '%linux%' \
    AND current_setting('client_connection_check_interval', true) = '0' \
    THEN set_config('client_connection_check_interval', '1s', true) END";

/// NULL on a primary. A replica that has replayed nothing is at 0.
const REPLAYED: &str = "CASE WHEN pg_catalog.pg_is_in_recovery() \
    THEN coalesce(pg_catalog.pg_last_wal_replay_lsn() - '0/0', 0) END";

/// A place in the write-ahead log.
pub type Lsn = u64;

const OUT_OF_RANGE: &str = "22003";
const NEGATIVE_LIMIT_OR_OFFSET: [&str; 2] = ["2201W", "2201X"];
const INDETERMINATE_TYPE: &str = "42P18";

pub struct Driver {
    target: Target,
    /// The forms of types that are not built in, by server.
    forms: Mutex<HashMap<(String, Oid), Form>>,
}

impl Driver {
    pub fn new(target: Target) -> Arc<Self> {
        Arc::new(Self { target, forms: Mutex::default() })
    }

    pub async fn connect(self: &Arc<Self>) -> Result<Connection, NoConnection> {
        let mut exchange = Exchange::new(self.target.connect().await?);
        // A pooler lets anyone log in, and then makes them wait for a connection to the server.
        let greeted = timeout(GREETING_TIMEOUT, exchange.ask(WHICH_SERVER, &[])).await;
        let (server, is_replica) = match greeted {
            Ok(Ok(rows)) => {
                let mut answers = rows.into_iter().flatten();
                (answers.next().unwrap_or_default(), answers.next().is_some_and(|it| it == "t"))
            }
            // Some servers that speak this protocol lack those functions.
            Ok(Err(_)) if exchange.finish().await.is_ok() => ("unknown".into(), false),
            Ok(Err(error)) => return Err(Reason::Unreachable.because(error.to_string())),
            Err(_) => return Err(Reason::Full.because("its pooler has none to spare")),
        };
        let replayed = is_replica.then_some(0);
        Ok(Connection { driver: self.clone(), exchange, server, replayed })
    }

    fn forms(&self) -> MutexGuard<'_, HashMap<(String, Oid), Form>> {
        self.forms.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Connection {
    driver: Arc<Driver>,
    exchange: Exchange,
    pub server: String,
    /// How far a replica had come when it was last asked, or a checked statement began.
    pub replayed: Option<Lsn>,
}

/// Choices that one try at a statement makes.
#[derive(Clone, Default)]
struct Attempt {
    typing: Typing,
    wide_integers: bool,
    iso_dates: bool,
}

/// What keeps a result from being read.
enum Obstacle {
    UnknownTypes(Vec<Oid>),
    /// A migration has given it its first date.
    NewDates,
    DateStyle,
}

/// What a row ahead of the query's own tells.
enum Notice {
    Nothing,
    Replayed,
    DateStyle,
    IntervalStyle,
}

/// All that comes before the query's rows.
#[derive(Default)]
struct Head {
    /// Their types, if they were asked for.
    parameters: Vec<Oid>,
    columns: Vec<(String, Oid)>,
    /// The session writes dates or intervals in a style that cannot be read back.
    needs_iso_dates: bool,
}

impl Connection {
    pub async fn describe(&mut self, request: &Request) -> Result<Description> {
        let (_, columns) = self.choose_typing(request).await?;
        let kinds = columns.iter().map(|&(_, oid)| forms::kind_of(oid)).collect();
        Ok(Description { columns: Columns::new(columns.iter().map(|(name, _)| name))?, kinds })
    }

    pub async fn run<S: Sink>(&mut self, request: &Request, like: &S) -> Result<S> {
        let known = request.statement.typing();
        let mut may_retype = known.is_some();
        let typing = match known {
            Some(typing) => typing,
            None => self.choose_typing(request).await?.0,
        };
        let mut attempt = Attempt { typing, ..Attempt::default() };
        loop {
            let outcome = self.try_once(request, &attempt, like.empty()).await;
            match outcome {
                Ok(Ok(sink)) => return Ok(sink),
                Ok(Err(Obstacle::UnknownTypes(types))) => self.look_up(&types).await?,
                Ok(Err(Obstacle::NewDates)) => {
                    attempt.typing.has_dates = true;
                    request.statement.set_typing(Some(attempt.typing.clone()));
                }
                Ok(Err(Obstacle::DateStyle)) => attempt.iso_dates = true,
                // An integer is an `integer` if it fits, as a literal is. Arithmetic may need more.
                Err(error) if code(&error) == OUT_OF_RANGE && !attempt.wide_integers => {
                    attempt.wide_integers = true;
                }
                // A migration may have changed the types that the parameters need.
                Err(error) if code(&error).starts_with("42") && may_retype => {
                    (attempt.typing, may_retype) = (self.choose_typing(request).await?.0, false);
                }
                Err(error)
                    if NEGATIVE_LIMIT_OR_OFFSET.contains(&code(&error))
                        && !request.arguments.is_empty() =>
                {
                    return Err(BadKey::row_count("negative").into());
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn try_once<S: Sink>(
        &mut self,
        request: &Request,
        attempt: &Attempt,
        mut sink: S,
    ) -> Result<Result<S, Obstacle>> {
        let (sql, parameters) = bind(request, attempt);
        let notices = self.begin(request, attempt).await?;
        self.exchange.run(sql, &parameters)?;
        let Head { columns: fields, needs_iso_dates, .. } = self.commence(notices).await?;
        let forms = self.forms_of(&fields);
        let columns = Columns::new(fields.into_iter().map(|(name, _)| name))?;
        let forms = match forms {
            Ok(forms) => forms,
            Err(unknown) => return Ok(Err(Obstacle::UnknownTypes(unknown))),
        };
        if forms.iter().any(Form::depends_on_style) {
            if !attempt.typing.has_dates {
                return Ok(Err(Obstacle::NewDates));
            } else if needs_iso_dates {
                return Ok(Err(Obstacle::DateStyle));
            }
        }
        while !sink.has_enough() {
            match self.exchange.next().await? {
                Reply::Row(row) => {
                    let texts = exchange::texts(&row)?;
                    sink.push(columns.read(|i| forms[i].read(texts.get(i).copied().flatten()))?)?;
                }
                Reply::End => break,
                _ => {}
            }
        }
        Ok(Ok(sink))
    }

    /// Queues the start of a transaction that holds every setting, so that none outlives it.
    ///
    /// A `SELECT` costs the server nearly as much as a lookup by key, and `SET` and `SHOW` far less.
    async fn begin(&mut self, request: &Request, attempt: &Attempt) -> Result<Vec<Notice>> {
        self.exchange.finish().await?;
        self.exchange.command("BEGIN READ ONLY", &[])?;
        let from_url = self.driver.target.local_settings().iter();
        let mut settings: Vec<_> = from_url.map(|(name, value)| [&**name, &**value]).collect();
        if attempt.iso_dates {
            settings.extend([["DateStyle", "ISO"], ["IntervalStyle", "iso_8601"]]);
        }
        let set = |pair| format!("set_config(${}, ${}, true)", 2 * pair + 1, 2 * pair + 2);
        let mut selected = Vec::from_iter(request.need.map(|_| REPLAYED.to_owned()));
        selected.extend((0..settings.len()).map(set));
        if request.timeout > Duration::from_secs(15) {
            selected.push(NOTICE_A_DEAD_CLIENT.into());
        }
        let mut notices = Vec::new();
        if !selected.is_empty() {
            let parameters: Vec<_> = settings.concat().into_iter().map(Parameter::text).collect();
            self.exchange.command(&format!("SELECT {}", selected.join(", ")), &parameters)?;
            notices.push(if request.need.is_some() { Notice::Replayed } else { Notice::Nothing });
        }
        let timeout = request.timeout.as_millis().min(i32::MAX as u128);
        self.exchange.command(&format!("SET LOCAL statement_timeout = {timeout}"), &[])?;
        if attempt.typing.has_dates && !attempt.iso_dates {
            self.exchange.command("SHOW DateStyle", &[])?;
            self.exchange.command("SHOW IntervalStyle", &[])?;
            notices.extend([Notice::DateStyle, Notice::IntervalStyle]);
        }
        Ok(notices)
    }

    /// Sends the transaction, and reads up to the names and types of the query's columns.
    async fn commence(&mut self, notices: Vec<Notice>) -> Result<Head> {
        // A commit would keep what the query itself has set.
        self.exchange.command("ROLLBACK", &[])?;
        self.exchange.send().await?;
        let (mut head, mut notices) = (Head::default(), notices.into_iter());
        loop {
            match self.exchange.next().await? {
                Reply::Row(row) => {
                    let text = exchange::texts(&row)?.first().copied().flatten();
                    match notices.next().context("the server sent a row before its columns")? {
                        Notice::Nothing => {}
                        Notice::Replayed => self.replayed = text.map(str::parse).transpose()?,
                        Notice::DateStyle => {
                            head.needs_iso_dates |= !text.is_some_and(|it| it.starts_with("ISO"));
                        }
                        Notice::IntervalStyle => {
                            head.needs_iso_dates |= !matches!(text, Some("postgres" | "iso_8601"));
                        }
                    }
                }
                Reply::Parameters(types) => head.parameters = types,
                Reply::Columns(columns) => return Ok(Head { columns, ..head }),
                Reply::End => bail!("the server did not describe the result"),
            }
        }
    }

    /// Finds how the server takes the query's parameters. A literal has a type of its own in each
    /// place, and is text where nothing says otherwise, so the parameters get the same freedom.
    async fn choose_typing(&mut self, request: &Request) -> Result<(Typing, Vec<(String, Oid)>)> {
        let parts = &request.statement.query.parts;
        let first_of = |part: &usize| parts.iter().position(|other| other == part);
        let repeats =
            || parts.iter().enumerate().filter_map(|(at, part)| Some((at, first_of(part)?)));
        let mut chosen = None;
        if repeats().any(|(at, first)| at != first) {
            chosen = self.prepare(request, true).await.ok();
        }
        let needs_positions = chosen.as_ref().is_some_and(|(typing, types, _)| {
            !typing.as_text.is_empty()
                || repeats().any(|(at, first)| types.get(at) != types.get(first))
        });
        let (mut typing, _, columns) = match chosen.filter(|_| needs_positions) {
            Some(chosen) => chosen,
            None => self.prepare(request, false).await?,
        };
        if let Err(unknown) = self.forms_of(&columns) {
            self.look_up(&unknown).await?;
        }
        typing.has_dates = self.forms_of(&columns).iter().flatten().any(Form::depends_on_style);
        request.statement.set_typing(Some(typing.clone()));
        Ok((typing, columns))
    }

    async fn prepare(
        &mut self,
        request: &Request,
        is_positional: bool,
    ) -> Result<(Typing, Vec<Oid>, Vec<(String, Oid)>)> {
        let typing = Typing { is_positional, ..Typing::default() };
        let mut attempt = Attempt { typing, ..Attempt::default() };
        loop {
            let (sql, parameters) = bind(request, &attempt);
            let notices = self.begin(request, &attempt).await?;
            self.exchange.describe(sql, &parameters)?;
            let error = match self.commence(notices).await {
                Ok(head) => return Ok((attempt.typing, head.parameters, head.columns)),
                Err(error) => error,
            };
            match untyped_parameter(&error, &parameters) {
                Some(index) => attempt.typing.as_text.push(index),
                None => return Err(error),
            }
        }
    }

    /// The error lists the types that must be looked up first.
    fn forms_of(&self, columns: &[(String, Oid)]) -> Result<Vec<Form>, Vec<Oid>> {
        let form = |oid| {
            Form::built_in(oid)
                .or_else(|| self.driver.forms().get(&(self.server.clone(), oid)).copied())
        };
        let types = || columns.iter().map(|&(_, oid)| oid);
        let forms: Option<Vec<_>> = types().map(form).collect();
        forms.ok_or_else(|| types().filter(|&oid| form(oid).is_none()).collect())
    }

    async fn look_up(&mut self, types: &[Oid]) -> Result<()> {
        for &oid in types {
            let rows =
                self.exchange.ask(forms::LOOK_UP, &[Parameter::text(&oid.to_string())]).await?;
            let form =
                Form::looked_up(&rows).context("the server does not know a column's type")?;
            self.driver.forms().insert((self.server.clone(), oid), form);
        }
        Ok(())
    }

    /// `None` on a primary.
    pub async fn ask_replayed(&mut self) -> Result<Option<Lsn>> {
        self.replayed = self.position(REPLAYED).await?;
        Ok(self.replayed)
    }

    /// The end of all that a primary has given to its replicas and listeners.
    pub async fn flushed(&mut self) -> Result<Lsn> {
        let flushed = self.position("pg_catalog.pg_current_wal_flush_lsn() - '0/0'").await?;
        flushed.context("the server does not say where its log ends")
    }

    async fn position(&mut self, expression: &str) -> Result<Option<Lsn>> {
        let text = self.exchange.ask(&format!("SELECT {expression}"), &[]).await?.concat().concat();
        Ok((!text.is_empty()).then(|| text.parse()).transpose()?)
    }

    pub async fn finish(&mut self) -> Result<()> {
        self.exchange.finish().await
    }

    pub fn interruption(&self) -> BoxFuture<'static, ()> {
        let canceller = self.exchange.canceller();
        // Every statement has one of these, and few need room for the cancel's own future.
        Box::pin(async move { Box::pin(canceller.cancel()).await })
    }

    pub fn is_broken(&self) -> bool {
        self.exchange.is_broken()
    }

    pub async fn close(self) {
        self.exchange.close().await;
    }
}

/// The text to send, and its parameters.
fn bind<'a>(request: &'a Request, attempt: &Attempt) -> (&'a str, Vec<Parameter>) {
    let (query, arguments) = (&request.statement.query, &request.arguments);
    let of_part = |part| query.parts.iter().position(|&used| used == part).map(|at| &arguments[at]);
    let is_uniform =
        query.parts.iter().zip(arguments).all(|(&part, own)| of_part(part) == Some(own));
    let (sql, arguments): (_, Vec<_>) = match attempt.typing.is_positional || !is_uniform {
        true => (&query.positional, arguments.iter().collect()),
        false => (&query.text, (0..).map_while(of_part).collect()),
    };
    let parameter = |(index, argument): (usize, &Argument)| {
        let (oid, text) = match argument {
            Argument::Signed(number)
                if i32::try_from(*number).is_ok() && !attempt.wide_integers =>
            {
                (oid::INT4, number.to_string())
            }
            Argument::Signed(number) => (oid::INT8, number.to_string()),
            Argument::Unsigned(number) => (oid::NUMERIC, number.to_string()),
            Argument::Text(text) if attempt.typing.as_text.contains(&index) => {
                (oid::TEXT, text.clone())
            }
            Argument::Text(text) => (oid::INFERRED, text.clone()),
            Argument::Bytes(bytes) => (oid::BYTEA, format!("\\x{}", hex::encode(bytes))),
            Argument::Instant(utc) => (oid::TIMESTAMPTZ, format!("{utc}+00")),
        };
        Parameter { oid, text }
    };
    (sql, arguments.into_iter().enumerate().map(parameter).collect())
}

fn code(error: &Error) -> &str {
    error.downcast_ref::<ServerError>().map_or("", |error| &error.code)
}

/// The parameter whose type the server could not work out. Its message names it in any language.
fn untyped_parameter(error: &Error, parameters: &[Parameter]) -> Option<usize> {
    let mut untyped = (0..parameters.len()).filter(|&index| parameters[index].oid == oid::INFERRED);
    let message = error.to_string();
    let named = message.split('$').nth(1).and_then(|rest| {
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<usize>().ok()?.checked_sub(1)
    });
    let is_about_types = [INDETERMINATE_TYPE, "42P08"].contains(&code(error));
    untyped.find(|&index| is_about_types && named == Some(index))
}
