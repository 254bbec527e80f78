//! From changed rows to invalidations.
//!
//! A [`Router`] turns a transaction's rows into [`Effects`], with no I/O. Once the commit is
//! visible, an [`Applier`] runs their reverse queries and invalidates.

mod apply;
mod lane;
mod pending;
mod reverse;
mod router;
mod target;
#[cfg(test)]
mod tests;
mod values;

pub use self::{apply::Applier, pending::Effects, router::Router, target::groups_of};
