//! One reader of the change log for each kind of database.

mod interface;
mod mysql;
mod postgres;
mod sqlite;

pub use self::interface::{Attached, Log, LogSettings, Stream, Unmet};
pub use self::mysql::MySqlLog;
pub use self::postgres::PostgresLog;
pub use self::sqlite::SqliteLog;
