//! One reader of the change log for each kind of database.

mod interface;
mod sqlite;

#[allow(unused_imports)]
pub use self::interface::{Attached, Log, LogSettings, Stream, Unmet};
#[allow(unused_imports)]
pub use self::sqlite::SqliteLog;
