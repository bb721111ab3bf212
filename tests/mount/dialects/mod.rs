//! Stores that differ from Amazon's, played by the bucket in memory, and what a change must keep on any store.

mod conditions;
mod connecting;
mod doctor;
mod labels;
mod names;
mod requests;

use crate::support::*;

/// What `status` says of the mount's only source.
fn source_status(mount: &Mount) -> serde_json::Value {
    mount.glance()["sources"][0].clone()
}

#[track_caller]
fn assert_has_quirk(mount: &Mount, words: &str) {
    let quirks = source_status(mount)["quirks"].to_string();
    assert!(quirks.contains(words), "{quirks}");
}
