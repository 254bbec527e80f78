//! The promises that hold wherever Redis runs.

mod expiry;
mod invalidation;
mod one_load;
mod private_loads;
