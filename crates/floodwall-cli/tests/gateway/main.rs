//! Drives the gateway's real binary against real servers.

mod harness;
mod reads;
mod shops;
