//! How a mount writes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::queue::{FileRole, path_of};
use crate::globs::Globs;
use crate::namespace::Source;
use crate::paths;

/// Markers that name the newest checkpoint below them, where others vouch for their whole folder.
const POINTERS: [&str; 3] = ["latest", "latest_checkpointed_iteration.txt", "checkpoint"];
/// The folders in which Delta and Lance commit. They first write `NAME#1`, and every node chooses that same name.
const COMMIT_FOLDERS: [&str; 2] = ["_delta_log", "_versions"];
/// Files that every user of a table overwrites, and that hold nothing which the others could lose: LMDB's table of
/// readers, and where Delta and Lance begin to look for the newest version.
const HINTS: [&str; 3] = ["lock.mdb", "_delta_log/_last_checkpoint", "_versions/latest_version_hint.json"];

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

fn is_draft_of_commit(key: &str) -> bool {
    let (folder, name) = paths::split(key);
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    name.rsplit_once('#').is_some_and(|(_, suffix)| is_number(suffix))
        && COMMIT_FOLDERS.contains(&paths::split(folder).1.trim_end_matches('/'))
}

/// Whether the last writer of this key wins, as an exception to W1.
pub fn is_hint(key: &str) -> bool {
    HINTS.iter().filter_map(|hint| key.strip_suffix(hint)).any(|folder| folder.is_empty() || folder.ends_with('/'))
}

impl WriteSettings {
    pub fn role_of(&self, source: &Source, key: &str) -> FileRole {
        let path = [paths::as_folder(&source.name).as_str(), path_of(key)].concat();
        if self.scratch.matches_at_or_above(&path) || is_draft_of_commit(key) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exact_names_of_drafts_and_hints_are_special() {
        assert!(is_draft_of_commit("t/_delta_log/2.json#1") && is_draft_of_commit("_versions/3.manifest#12"));
        for key in ["music/track#1", "t/_delta_log/2.json", "t/_versions/a#", "t/_versions/a#1/", "my_versions/a#1"] {
            assert!(!is_draft_of_commit(key), "{key}");
        }
        assert!(is_hint("lock.mdb") && is_hint("t/_delta_log/_last_checkpoint"));
        assert!(!is_hint("db/clock.mdb") && !is_hint("t/_last_checkpoint"));
    }
}
