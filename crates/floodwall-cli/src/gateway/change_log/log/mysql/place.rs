//! Places in the binlog, and where it ends.

use anyhow::{Context, Result};

use super::session::{Questions, Row};

/// Files compare by number, since `binlog.1000000` follows `binlog.999999`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: u32,
    pub byte: u64,
}

impl Place {
    pub fn new(file: &[u8], byte: u64) -> Result<Self> {
        let name = String::from_utf8_lossy(file);
        let number = name.rsplit('.').next().and_then(|number| number.parse().ok());
        Ok(Self { file: number.with_context(|| format!("{name:?} is no binlog's name"))?, byte })
    }

    /// `RESET MASTER` uses file numbers again, so an offset also says when its file was `created`.
    pub fn offset(self, created: u32) -> (u64, u64) {
        (u64::from(self.file) << 32 | u64::from(created), self.byte)
    }

    pub fn of_offset((file, byte): (u64, u64)) -> (Self, u32) {
        (Self { file: (file >> 32) as u32, byte }, file as u32)
    }
}

/// The file and position, and the databases that are logged and ignored.
pub async fn status(log: &Questions) -> Result<Row> {
    let is_renamed = !log.server.is_mariadb && log.server.version >= (8, 2, 0);
    let sql = if is_renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" };
    log.row(sql).await.context("cannot find the end of the binlog")
}

/// A place between transactions that no finished commit lies after, and its file's name.
/// On MariaDB, every commit before it is visible too.
pub async fn head(log: &Questions) -> Result<(Place, Vec<u8>)> {
    let (file, byte) = if log.server.is_mariadb {
        let rows = log.rows("SHOW STATUS LIKE 'binlog_snapshot%'").await?;
        let find = |name: &str| {
            let row = rows.iter().find(|row| row.text(0).eq_ignore_ascii_case(name));
            row.with_context(|| format!("the server does not report {name}"))
        };
        (
            find("binlog_snapshot_file")?.bytes(1).to_vec(),
            find("binlog_snapshot_position")?.number(1)?,
        )
    } else {
        let row = status(log).await?;
        (row.bytes(0).to_vec(), row.number(1)?)
    };
    Ok((Place::new(&file, byte)?, file))
}
