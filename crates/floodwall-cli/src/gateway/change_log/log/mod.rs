//! One reader of the change log for each kind of database.

mod interface;
mod mysql;
mod postgres;
mod sqlite;

#[allow(unused_imports)]
pub use self::interface::{Attached, Log, LogSettings, Stream, Unmet};
pub use self::mysql::MySqlLog;
pub use self::postgres::PostgresLog;
#[allow(unused_imports)]
pub use self::sqlite::SqliteLog;
