//! A database that no fault can corrupt: a row is a file, and its version is the file's length.

use crate::event::{Fault, MILLISECOND, Row, Table, duration};
use std::{
    fs::{self, File},
    io::{self, Seek, Write},
    path::{Path, PathBuf},
};

#[derive(Clone)]
pub struct Database(PathBuf);

impl Database {
    pub fn open(directory: &Path) -> io::Result<Self> {
        let database = Self(directory.into());
        Table::ALL.iter().try_for_each(|&table| fs::create_dir_all(database.table(table)))?;
        Ok(database)
    }

    fn table(&self, table: Table) -> PathBuf {
        self.0.join(format!("{table:?}"))
    }

    fn path(&self, Row(table, key): Row) -> PathBuf {
        self.table(table).join(key.to_string())
    }

    /// Zero stands for a row that does not exist.
    fn version_of(Row(table, _): Row, length: u64) -> u64 {
        length + u64::from(table != Table::Filtered)
    }

    pub fn version(&self, row: Row) -> u64 {
        Self::version_of(row, fs::metadata(self.path(row)).map_or(0, |file| file.len()))
    }

    /// Returns the new version.
    pub fn commit(&self, row: Row) -> io::Result<u64> {
        let mut file = File::options().create(true).append(true).open(self.path(row))?;
        file.write_all(b".")?;
        Ok(Self::version_of(row, file.stream_position()?))
    }

    pub fn keys(&self, table: Table) -> Vec<io::Result<u32>> {
        let key = |file: io::Result<fs::DirEntry>| {
            file?.file_name().to_string_lossy().parse().map_err(io::Error::other)
        };
        fs::read_dir(self.table(table))
            .map_or_else(|error| vec![Err(error)], |files| files.map(key).collect())
    }

    /// Gives every process's queries one of the loader faults, or takes it away.
    pub fn afflict(&self, fault: Option<Fault>) -> io::Result<()> {
        fs::write(self.0.join("fault"), [fault.map_or(u8::MAX, |fault| fault as u8)])
    }

    /// The time between reading a row and returning it, which is where the races are.
    pub async fn dawdle(&self) -> io::Result<()> {
        let fault = fs::read(self.0.join("fault")).unwrap_or_default();
        let strikes = |kind: Fault| fault == [kind as u8] && fastrand::bool();
        let longest = match fastrand::u8(0..20) {
            0 if strikes(Fault::SlowLoaders) => 4000,
            _ if strikes(Fault::SlowLoaders) => 300,
            0 => 60,
            1..10 => 5,
            _ => 0,
        };
        if longest > 0 {
            tokio::time::sleep(duration(fastrand::i64(0..longest * MILLISECOND))).await;
        }
        if strikes(Fault::PanickingLoaders) {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new("the nemesis struck"));
        }
        if strikes(Fault::FailingLoaders) { Err(io::ErrorKind::Other.into()) } else { Ok(()) }
    }
}
