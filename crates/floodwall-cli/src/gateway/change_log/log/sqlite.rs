//! SQLite has no log to read. The file is watched, and every commit may have changed every row.

use std::{
    fs::File,
    io::{Read, Seek},
    mem::ManuallyDrop,
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail};
use tokio::{sync::mpsc, task::spawn_blocking};

use super::interface::{Attached, Log, LogSettings, Stream, Unmet};
use crate::gateway::{
    change_log::{
        catalog::{
            Catalog, Function, Names, Relation, RelationKind, Table, TableName, WrittenName,
        },
        event::{Cause, Event, Position},
    },
    connect::{Target, sqlite},
    database::Database,
};

const POLL_EVERY: Duration = Duration::from_millis(4);
const CAUGHT_UP_EVERY: Duration = Duration::from_millis(50);
/// See sqlite.org/fileformat.html. In rollback-journal mode, each commit moves a counter in it.
const HEADER_BYTES: u64 = 100;
/// The place in the header of the "write version", and its value in WAL mode.
const WAL_MODE: (usize, u8) = (18, 2);

pub struct SqliteLog(Arc<DatabaseFile>);

impl SqliteLog {
    pub fn new(database: &Database, settings: &LogSettings) -> Result<Self> {
        let target = Target::parse(&settings.url)?;
        let loaded = database.identity().present.split('\0').next();
        match (loaded == Some(&target.identity().present), target) {
            (true, Target::Sqlite(target)) => {
                Ok(Self(Arc::new(DatabaseFile { target, open: Mutex::default() })))
            }
            _ => {
                bail!("on SQLite, `change_log` watches the file that loads read. Remove its `url`")
            }
        }
    }
}

impl Log for SqliteLog {
    type Mark = ();
    type Stream = Commits;

    /// Reading the schema would take a lock, and no rule needs it.
    async fn look_up(&self, names: &Names) -> Result<Catalog> {
        let file = self.0.clone();
        spawn_blocking(move || file.state()).await??;
        let mut catalog = Catalog::default();
        for written in &names.relations {
            let name = table_name(written);
            let table = Table { logged_as: vec![name.clone()], ..Table::default() };
            let kind = RelationKind::Table(table);
            let relation = Relation { kind, columns: Vec::new(), revision: String::new() };
            catalog.resolved.insert(written.clone(), Some(name.clone()));
            catalog.relations.insert(name, relation);
        }
        for name in &names.functions {
            catalog.functions.insert(name.clone(), Function::ReadsNoTable(String::new()));
        }
        Ok(catalog)
    }

    async fn unmet(&self, _: &Catalog) -> Result<Vec<Unmet>> {
        Ok(Vec::new())
    }

    /// Versions mean nothing to another connection, let alone to another host's copy of the file.
    /// So each stream is a history of its own, and none is ever resumed.
    async fn attach(&self, _: &Catalog, _: Option<&Position>) -> Result<Attached<Commits, ()>> {
        let mut watch = Watch { file: self.0.clone(), wal_reader: None };
        let (version, watch) = spawn_blocking(move || (watch.version(), watch)).await?;
        let version = version?;
        let history = format!("sqlite:{:032x}", fastrand::u128(..)).into();
        let start = Position { history, offset: (0, 0) };
        let (sender, events) = mpsc::channel(1);
        let position = start.clone();
        thread::Builder::new().name("sqlite-watch".into()).spawn(move || {
            if let Err(error) = watch.report(version, position, &sender) {
                let _ = sender.blocking_send(Err(error));
            }
        })?;
        Ok(Attached { stream: Commits(events), start, earlier: () })
    }

    async fn mark_present(&self) -> Result<()> {
        Ok(())
    }

    /// A commit that shows in the header is either done, or holds a lock that loads wait for.
    async fn are_visible(&self, marks: &[&()]) -> Result<Vec<bool>> {
        Ok(vec![true; marks.len()])
    }
}

fn table_name(written: &WrittenName) -> TableName {
    let name = written.0.last().map(|part| part.text.to_ascii_lowercase());
    TableName { schema: "main".into(), name: name.unwrap_or_default() }
}

type Events = Result<Vec<Event<()>>>;

pub struct Commits(mpsc::Receiver<Events>);

impl Stream<()> for Commits {
    async fn next(&mut self) -> Events {
        self.0.recv().await.context("the watch on the database file has ended")?
    }

    fn follow(&mut self, _: &Catalog) {}
}

/// Reads the header with no lock, since in rollback-journal mode even the briefest reader makes
/// the commit of a writer with no busy timeout fail.
struct DatabaseFile {
    target: sqlite::Target,
    /// Closing a file drops every lock that this process has on it, those of loads too.
    /// So it stays open until another file takes its name.
    open: Mutex<Option<ManuallyDrop<File>>>,
}

#[derive(PartialEq)]
struct FileState {
    id: Option<u64>,
    header: Vec<u8>,
    /// Tells of a file that is copied over this one, and has the same counter.
    modified: SystemTime,
}

impl DatabaseFile {
    fn state(&self) -> Result<FileState> {
        let path = self.target.path();
        let read = || -> std::io::Result<_> {
            let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
            let named = sqlite::file_id(&path.metadata()?);
            let is_replaced = |file: &mut ManuallyDrop<File>| {
                file.metadata().is_ok_and(|held| sqlite::file_id(&held) != named)
            };
            drop(open.take_if(is_replaced).map(ManuallyDrop::into_inner));
            let mut file: &File = match &mut *open {
                Some(file) => file,
                none => none.insert(ManuallyDrop::new(File::open(path)?)),
            };
            let (metadata, mut header) = (file.metadata()?, Vec::new());
            file.rewind()?;
            file.take(HEADER_BYTES).read_to_end(&mut header)?;
            Ok(FileState { id: sqlite::file_id(&metadata), header, modified: metadata.modified()? })
        };
        read().with_context(|| format!("unable to read database file {}", path.display()))
    }
}

/// Differs after any commit.
#[derive(PartialEq)]
enum Version {
    Journal(FileState),
    /// Commits leave the file alone, and checkpoints change it with no commit.
    Wal {
        file: Option<u64>,
        data_version: i64,
    },
}

struct Watch {
    file: Arc<DatabaseFile>,
    /// With its file's id. It is in no transaction between polls, so checkpoints pass it.
    wal_reader: Option<(Option<u64>, rusqlite::Connection)>,
}

impl Watch {
    fn version(&mut self) -> Result<Version> {
        let state = self.file.state()?;
        if state.header.get(WAL_MODE.0) != Some(&WAL_MODE.1) {
            self.wal_reader = None;
            return Ok(Version::Journal(state));
        }
        self.wal_reader.take_if(|(file, _)| *file != state.id);
        let (_, reader) = match &mut self.wal_reader {
            Some(open) => open,
            none => none.insert((state.id, self.file.target.open()?)),
        };
        let mut pragma = reader.prepare_cached("PRAGMA data_version")?;
        Ok(Version::Wal { file: state.id, data_version: pragma.query_one([], |row| row.get(0))? })
    }

    /// Blocks until the stream is dropped.
    fn report(
        mut self,
        mut known: Version,
        mut position: Position,
        stream: &mpsc::Sender<Events>,
    ) -> Result<()> {
        let mut due = Instant::now();
        while !stream.is_closed() {
            let as_of = Instant::now();
            let (version, mut events) = (self.version()?, Vec::new());
            if version != known {
                known = version;
                position.offset.1 += 1;
                events.push(Event::Doubt { tables: None, cause: Cause::Query });
                events.push(Event::Commit { mark: () });
            }
            if !events.is_empty() || as_of >= due {
                due = as_of + CAUGHT_UP_EVERY;
                events.push(Event::CaughtUp { position: position.clone(), as_of });
                let _ = stream.blocking_send(Ok(events));
            }
            thread::sleep(POLL_EVERY);
        }
        Ok(())
    }
}
