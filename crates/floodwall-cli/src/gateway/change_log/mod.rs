//! Follows the database's change log, and invalidates what each commit changes.
#![allow(dead_code)]

mod catalog;
pub mod effects;
mod event;
mod followed;
mod listener;
mod log;
mod rule;
mod rules;
mod subject;
