//! Commits by another client reach the cache with no `DELETE`.

mod differential;
mod sqlite;
mod surface;
