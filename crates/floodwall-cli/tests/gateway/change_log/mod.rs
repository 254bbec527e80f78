//! Commits by another client reach the cache with no `DELETE`.

mod differential;
mod mysql;
mod postgres;
mod sqlite;
mod listener;
mod surface;
