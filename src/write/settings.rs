//! How a mount writes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::queue::{FileRole, path_of};
use crate::globs::Globs;
use crate::namespace::Source;
use crate::paths;

/// Markers that name the newest checkpoint below them, where others vouch for their whole folder.
const POINTERS: [&str; 3] = ["latest", "latest_checkpointed_iteration.txt", "checkpoint"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    Store,
    Local,
}

pub struct WriteSettings {
    pub fsync: Durability,
    pub close: Durability,
    pub scratch: Globs,
    pub markers: Globs,
    pub logs: Globs,
    pub log_interval: Duration,
    /// How many changes may be pending on the whole mount.
    pub max_changes: usize,
}

impl WriteSettings {
    pub fn role_of(&self, source: &Source, key: &str) -> FileRole {
        let path = [paths::as_folder(&source.name).as_str(), path_of(key)].concat();
        if self.scratch.matches_at_or_above(&path) {
            FileRole::Scratch
        } else if key.ends_with('/') || !self.markers.matches(&path) {
            FileRole::Data
        } else if POINTERS.contains(&paths::split(&path).1) {
            FileRole::Pointer
        } else {
            FileRole::Marker
        }
    }
}
