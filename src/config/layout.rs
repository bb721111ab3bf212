//! The settings that only an unmount can change.

use std::path::PathBuf;

use crate::cache::{Tier, Verify};
use crate::store::Location;

/// What the kernel, the open files or the folders on disk depend on for as long as the mount lasts. The defaults are
/// filled in and the paths resolved, so two spellings of one setting are equal.
#[derive(PartialEq)]
pub struct Layout {
    pub mountpoint: PathBuf,
    /// The source that is the whole mount.
    pub source: Option<Location>,
    pub snapshot: Option<PathBuf>,
    pub disks: Vec<(PathBuf, Tier)>,
    pub staging_dir: PathBuf,
    pub cache_key_file: Option<PathBuf>,
    pub is_in_foreground: bool,
    pub is_in_group: bool,
    pub is_read_only: bool,
    pub allows_other_users: bool,
    pub skips_opens: bool,
    pub turns_passthrough_off: bool,
    /// Passthrough depends on it.
    pub verify: Verify,
}

impl Layout {
    /// The first thing in which they differ, in words.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let parts = [
            (self.source != other.source, "a source that is the whole mount"),
            (self.mountpoint != other.mountpoint, "the mount point"),
            (self.snapshot != other.snapshot, "the snapshot"),
            (self.disks != other.disks, "the cache folders"),
            (self.staging_dir != other.staging_dir, "the staging folder"),
            (self.cache_key_file != other.cache_key_file, "`cache-key-file`"),
            (self.is_in_foreground != other.is_in_foreground, "`foreground`"),
            (self.is_in_group != other.is_in_group, "membership of a cache group"),
            (self.is_read_only != other.is_read_only, "the whole mount's `read-only`"),
            (self.allows_other_users != other.allows_other_users, "`allow-other`"),
            (self.skips_opens != other.skips_opens, "`no-open`"),
            (self.turns_passthrough_off != other.turns_passthrough_off, "`passthrough`"),
            (self.verify != other.verify, "`verify`, on which passthrough depends,"),
        ];
        let difference = parts.into_iter().find_map(|(differs, words)| differs.then_some(words));
        debug_assert_eq!(difference.is_some(), self != other, "each field has a line above");
        difference
    }
}
