//! tierfs mounts object-store buckets through a persistent, verified local cache.
//!
//! The supported interface is the `tierfs` command. `docs/architecture.md` maps the modules.

mod backing;
mod bench;
mod cache;
mod catalog;
mod causes;
mod cli;
mod clock;
mod config;
mod control;
mod counter;
mod daemon;
mod datasets;
mod fuse;
mod globs;
mod group;
mod handover;
mod jobs;
mod latency;
mod ledger;
#[cfg(feature = "measure")]
#[doc(hidden)]
pub mod measure;
mod namespace;
mod paths;
mod port;
mod read;
mod runtime;
#[cfg(test)]
mod simulation;
mod snapshot;
mod staging;
mod store;
mod supervisor;
mod sync;
mod user;
mod vfs;
mod volume;
mod write;

pub use cli::run;

#[cfg(any(test, fuzzing))]
pub mod fuzz;
