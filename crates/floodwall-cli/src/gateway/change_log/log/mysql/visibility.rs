//! A commit reaches the binlog before other sessions can see it. This tells when they can.

use std::{
    collections::HashMap,
    fmt,
    ops::RangeInclusive,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use anyhow::Result;

use super::{
    place::{self, Place},
    session::Questions,
};

pub struct Mark {
    pub origin: Arc<Origin>,
    pub commit: Commit,
}

impl fmt::Debug for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.commit.fmt(f)
    }
}

/// What the marks of one stream share.
pub struct Origin {
    pub log: Questions,
    /// MySQL's `binlog_order_commits`.
    commits_in_order: bool,
    progress: Mutex<Progress>,
}

#[derive(Clone, Copy)]
pub struct Progress {
    /// The end of the stream's last commit.
    pub place: Place,
    /// How many transactions without a GTID it has had.
    pub anonymous: u64,
}

impl Origin {
    pub fn new(log: Questions, start: Place, commits_in_order: bool) -> Arc<Self> {
        let progress = Mutex::new(Progress { place: start, anonymous: 0 });
        Arc::new(Self { log, commits_in_order, progress })
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug)]
pub enum Commit {
    /// MariaDB's. `XA COMMIT` reaches the tables after the snapshot has passed it, so it also has
    /// the transaction's name, in hex.
    Ending(Place, Option<String>),
    /// The source is a server's UUID, with `:tag` if there is one.
    Gtid { source: String, number: u64 },
    /// Counted from 1 in its stream.
    Anonymous(u64),
    /// All of MySQL's up to a place.
    AllBefore {
        end: Place,
        /// The GTIDs that were then being committed.
        owned: Vec<String>,
        /// The stream's count, once it has passed that place.
        anonymous: OnceLock<u64>,
    },
}

impl Mark {
    /// Stands for every commit up to a place that the log has reached.
    pub async fn all_before(end: Place, origin: Arc<Origin>) -> Result<Self> {
        let commit = if origin.log.server.is_mariadb {
            Commit::Ending(end, None)
        } else {
            let owned = owned_gtids(&origin.log).await?;
            Commit::AllBefore { end, owned, anonymous: OnceLock::new() }
        };
        Ok(Self { origin, commit })
    }
}

/// Asks the server each question once, however many marks there are.
pub async fn are_visible(marks: &[&Mark]) -> Result<Vec<bool>> {
    let mut answers = Vec::with_capacity(marks.len());
    for marks in marks.chunk_by(|a, b| Arc::ptr_eq(&a.origin, &b.origin)) {
        let origin = &marks[0].origin;
        let (mut head, mut prepared, mut executed, mut anonymous) = (None, None, None, None);
        for mark in marks {
            answers.push(match &mark.commit {
                Commit::Ending(end, xa) => {
                    once(&mut head, place::head(&origin.log)).await?.0 >= *end
                        && match xa {
                            Some(xa) => {
                                !once(&mut prepared, prepared_xa(&origin.log)).await?.contains(xa)
                            }
                            None => true,
                        }
                }
                Commit::Gtid { source, number } => {
                    let executed = once(&mut executed, executed_gtids(&origin.log)).await?;
                    executed.get(source).into_iter().flatten().any(|run| run.contains(number))
                }
                Commit::Anonymous(count) => {
                    *once(&mut anonymous, last_visible_anonymous(origin)).await? >= Some(*count)
                }
                Commit::AllBefore { end, owned, anonymous: count } => {
                    let progress = *origin.progress();
                    let count =
                        (progress.place >= *end).then(|| *count.get_or_init(|| progress.anonymous));
                    *once(&mut anonymous, last_visible_anonymous(origin)).await?
                        >= count.or(Some(u64::MAX))
                        && !owned_gtids(&origin.log).await?.iter().any(|gtid| owned.contains(gtid))
                }
            });
        }
    }
    Ok(answers)
}

async fn once<T>(known: &mut Option<T>, ask: impl Future<Output = Result<T>>) -> Result<&T> {
    Ok(match known {
        Some(answer) => answer,
        None => known.insert(ask.await?),
    })
}

/// MySQL counts the transactions that are in the log without a GTID and not yet finished. A busy
/// server may never show zero. But they finish in the log's order, so if the stream has had 10
/// and 3 are unfinished after that, the first 7 are visible. `Some(0)` stands for those before it.
async fn last_visible_anonymous(origin: &Origin) -> Result<Option<u64>> {
    let had = origin.progress().anonymous;
    let sql = "SHOW STATUS LIKE 'Ongoing_anonymous_transaction_count'";
    Ok(match origin.log.row(sql).await?.number(1)? {
        0 => Some(u64::MAX),
        unfinished => had.checked_sub(unfinished).filter(|_| origin.commits_in_order),
    })
}

/// Each as `number#thread`.
async fn owned_gtids(log: &Questions) -> Result<Vec<String>> {
    let owned = log.row("SELECT @@global.gtid_owned").await?.text(0);
    Ok(owned.split([':', ',']).filter(|part| part.contains('#')).map(Into::into).collect())
}

type GtidSet = HashMap<String, Vec<RangeInclusive<u64>>>;

async fn executed_gtids(log: &Questions) -> Result<GtidSet> {
    let (text, mut set) = (log.row("SELECT @@global.gtid_executed").await?.text(0), GtidSet::new());
    // Such as `uuid:1-5:7:tag:1-2,uuid:1`.
    for (uuid, parts) in text.split(',').filter_map(|server| server.trim().split_once(':')) {
        let mut source = uuid.to_owned();
        for part in parts.split(':') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.parse(), last.parse()) {
                (Ok(first), Ok(last)) => set.entry(source.clone()).or_default().push(first..=last),
                _ => source = format!("{uuid}:{part}"),
            }
        }
    }
    Ok(set)
}

async fn prepared_xa(log: &Questions) -> Result<Vec<String>> {
    Ok(log.rows("XA RECOVER").await?.iter().map(|row| hex::encode(row.bytes(3))).collect())
}
