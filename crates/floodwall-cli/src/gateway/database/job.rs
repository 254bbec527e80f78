//! A statement's way through a connection: run, answer, and leave nothing running on the server.

use std::{mem, pin::pin, sync::Arc, time::Duration};

use anyhow::{Error, Result, anyhow, ensure};
use floodwall::{Permit, untimed};
use tokio::{
    sync::{OwnedSemaphorePermit, oneshot},
    time::{Instant, sleep, timeout},
};

use super::{
    connection::{Connection, Interruption},
    pool::{Entry, Loan, Pool},
    postgres::Lsn,
    request::{Description, Need, Request, Sink},
};
use crate::gateway::key::BadKey;

/// The server's own timeout should come first, as its error tells more.
const GRACE: Duration = Duration::from_secs(2);
/// The rest of a result that nobody wants is read for this long, to save the connection.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest that an answer waits for a check of the address.
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);

const BEHIND: &str = "the server that answers may lack commits that the change log has had";

pub trait Work: Send + Sync + 'static {
    type Output: Send;

    fn on(
        &self,
        connection: &mut Connection,
        request: &Request,
    ) -> impl Future<Output = Result<Self::Output>> + Send;
}

pub struct Describe;

impl Work for Describe {
    type Output = Description;

    async fn on(&self, connection: &mut Connection, request: &Request) -> Result<Self::Output> {
        connection.describe(request).await
    }
}

impl<S: Sink> Work for S {
    type Output = S;

    async fn on(&self, connection: &mut Connection, request: &Request) -> Result<S> {
        connection.run(request, self).await
    }
}

pub struct Job<W> {
    pub work: W,
    pub request: Request,
    pub entries: Vec<Entry>,
    /// Held until the server has ended the statement, even an abandoned one.
    pub _turn: Option<OwnedSemaphorePermit>,
}

enum Outcome<T> {
    /// With how far a replica had come before the statement.
    Answered(Result<T>, Option<Lsn>),
    Disconnected(Error),
    GivenUp(Error),
}

impl<W: Work> Job<W> {
    /// Dropping this future stops the statement on the server.
    pub async fn run(self, pool: &Arc<Pool>) -> Result<W::Output> {
        let (output, is_fresh) = self.run_anywhere(pool).await?;
        ensure!(is_fresh, BEHIND);
        Ok(output)
    }

    /// Also tells whether the answer is known to meet the request's need.
    pub async fn run_anywhere(self, pool: &Arc<Pool>) -> Result<(W::Output, bool)> {
        let mut freshness =
            pool.freshness.get().zip(self.request.need).map(|(it, need)| it.check(need));
        let (job, mut may_retry, mut may_replace) = (Arc::new(self), true, true);
        loop {
            let mut loan = untimed(pool.take()).await?;
            let (is_new, mut is_ready) = (loan.is_new(), true);
            if let Some(freshness) = &mut freshness {
                // Dropped halfway through a question, the connection is of no more use.
                loan.is_reusable = false;
                is_ready = match untimed(freshness.is_ready(loan.connection())).await {
                    Ok(is_ready) => is_ready,
                    Err(_) if !is_new && mem::take(&mut may_retry) => {
                        pool.drop_idle();
                        continue;
                    }
                    Err(error) => return Err(error),
                };
                if !is_ready && mem::take(&mut may_replace) && freshness.may_replace() {
                    loan.close().await;
                    continue;
                }
                loan.is_reusable = true;
                ensure!(is_ready || freshness.need == Need::Load, BEHIND);
            }
            let started = Instant::now();
            let check = if is_new { None } else { pool.note_reuse() };
            let server = loan.connection().server().to_owned();
            let (answer, outcome) = oneshot::channel();
            tokio::spawn(job.clone().attend(Permit::current(), pool.clone(), loan, answer));
            match outcome.await? {
                Outcome::Answered(result, replayed) => {
                    if let Some(mut check) = check {
                        let _ = untimed(timeout(CHECK_TIMEOUT, check.changed())).await;
                    }
                    if pool.accept_answer(&server, started, if is_new { &[] } else { &job.entries })
                    {
                        let is_fresh =
                            is_ready && freshness.is_none_or(|it| it.confirm(&server, replayed));
                        if result.as_ref().is_err_and(|error| !error.is::<BadKey>()) {
                            pool.note_failed_statement();
                        }
                        return Ok((result?, is_fresh));
                    }
                }
                // This takes the place of a ping. A read is safe to repeat.
                Outcome::Disconnected(_) if !is_new && may_retry => may_retry = false,
                Outcome::Disconnected(error) | Outcome::GivenUp(error) => {
                    pool.note_failed_statement();
                    return Err(error);
                }
            }
        }
    }

    /// Has a task of its own, since a driver cannot be dropped halfway through a message. With its
    /// permit, a load or scan counts until the server has ended it, even if it is abandoned.
    async fn attend(
        self: Arc<Self>,
        _permit: Option<Permit>,
        pool: Arc<Pool>,
        mut loan: Loan,
        mut answer: oneshot::Sender<Outcome<W::Output>>,
    ) {
        loan.is_reusable = false;
        let (connection, mut silence) = (loan.connection(), pool.silence());
        let interruption = interrupt(&pool, connection.interruption());
        let result = {
            let mut work = pin!(self.work.on(connection, &self.request));
            let mut deadline = pin!(sleep(self.request.timeout + GRACE));
            let ended = tokio::select! {
                biased;
                result = &mut work => Ok(result),
                () = answer.closed() => Err(anyhow!("it was abandoned")),
                () = &mut deadline => Err(anyhow!("it ran past its timeout")),
                _ = silence.changed() => {
                    let failure = silence.borrow().clone();
                    return drop(failure.map(|failure| answer.send(Outcome::GivenUp(failure.into()))));
                }
            };
            match ended {
                Ok(result) => result,
                Err(error) => {
                    let _ = answer.send(Outcome::GivenUp(error));
                    // Past the deadline the server has stopped by itself, or is out of reach.
                    let patience = (deadline.deadline() - Instant::now()).max(GRACE);
                    let stopped = Box::pin(async { tokio::join!(interruption, work) });
                    // The connection goes, since the request to stop might reach a later statement.
                    return drop(timeout(patience, stopped).await);
                }
            }
        };
        match result {
            Err(error) if connection.is_broken() => {
                pool.drop_idle();
                return drop(answer.send(Outcome::Disconnected(error)));
            }
            result => drop(answer.send(Outcome::Answered(result, connection.replayed()))),
        }
        match timeout(DRAIN_TIMEOUT, connection.finish()).await {
            Ok(Ok(())) => loan.is_reusable = true,
            Ok(Err(_)) => loan.close().await,
            Err(_) => drop(Box::pin(timeout(GRACE, interruption)).await),
        }
    }
}

async fn interrupt(pool: &Arc<Pool>, interruption: Interruption) {
    let (server, id) = match interruption {
        Interruption::Direct(request) => return request.await,
        Interruption::ByPeer { server, id } => (server, id),
    };
    // The pool's own may all be waiting to be stopped, so they are for a server that is full.
    let is_stopped = match pool.driver.connect().await {
        Ok(mut peer) => (peer.interrupt(&server, id).await, peer.close().await).0,
        Err(_) => match timeout(GRACE, pool.take()).await {
            Ok(Ok(mut loan)) => loan.connection().interrupt(&server, id).await,
            _ => false,
        },
    };
    if !is_stopped {
        tracing::warn!(
            database = pool.name,
            id,
            "an abandoned query could not be stopped, and runs until its timeout"
        );
    }
}
