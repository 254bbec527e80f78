//! The promises that hold wherever Redis runs.

mod batches;
mod expiry;
pub mod filter;
mod invalidation;
mod one_load;
mod private_loads;
mod tags;
mod warm;
