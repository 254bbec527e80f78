//! Commits by another client reach the cache with no `DELETE`.

mod differential;
mod postgres;
mod sqlite;
mod surface;
