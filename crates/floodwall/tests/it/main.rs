//! The library's tests, through its public API. They share one binary to keep the build short.

mod budget;
mod codecs;
mod core;
mod freshness;
mod link;
mod loaders;
mod settings;
mod support;
