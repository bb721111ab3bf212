//! Settings: from flags, variables and a file to checked values with their defaults.
//!
//! `Options` holds what the user gave, in one part for each heading of `--help`. Each part checks its own values and
//! knows their defaults, and `Options::settings` puts the results together as `Settings`.
//!
//! To add a setting, add a field to its part and to that part's `or`. It is then a flag, a `TIERFS_*` variable and a
//! key in the file.
//!
//! `InForce` is what a running daemon's settings come from. `changes` says when an edit of each key takes effect, which
//! for a new key is at the next restart.

mod address;
mod cache;
mod changes;
mod error;
mod file;
mod files;
mod findings;
mod group;
mod in_force;
mod keys;
mod layout;
mod memory;
mod options;
mod paths;
mod sources;
mod store;
mod syntax;
mod trees;
mod values;
mod writes;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

pub use cache::DiskSettings;
use error::Result;
pub use error::{ConfigError, Place};
pub use file::as_text;
#[cfg(any(test, feature = "measure"))]
pub use file::read as read_file;
pub use in_force::{InForce, Revision};
pub use memory::MemoryPlan;
pub use options::Options;
pub use sources::SourceSettings;
pub use values::{Rate, Size, Span};
#[cfg(test)]
pub use writes::MARKERS;

use crate::cache::{EncryptionKey, Eviction, Rule, Verify};
use crate::datasets::Dataset;
use crate::fuse::MountSettings;
use crate::group::GroupSettings;
use crate::jobs::{PinQuotaSize, ScrubSettings};
use crate::namespace::{Access, NamespaceSettings};
use crate::paths::is_within;
use crate::read::ReadSettings;
use crate::write::WriteSettings;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Mount,
    /// A node of a cache group that has no mount.
    CacheNode,
}

/// Everything that a daemon needs in order to start.
///
/// There is at least one source and one disk, and the first disk is in the hot tier. The paths of folders are
/// absolute, and none of them lies in the mount point or around it.
pub struct Settings {
    pub foreground: bool,
    pub log_level: String,
    pub memory: MemoryPlan,
    pub sources: Vec<SourceSettings>,
    /// The limits are in bytes per second.
    pub download_limit: Option<u64>,
    pub upload_limit: Option<u64>,
    /// The first also holds the index, the log and the control socket.
    pub disks: Vec<DiskSettings>,
    pub staging_dir: PathBuf,
    /// Each `tree` is still a path from the mount point.
    pub rules: Vec<Rule>,
    pub eviction: Eviction,
    pub verify: Verify,
    /// The paths to warm once mounted, from the mount point.
    pub warm: Vec<String>,
    /// `None` for a cache node.
    pub mount: Option<MountSettings>,
    pub group: Option<GroupSettings>,
    pub namespace: NamespaceSettings,
    pub read: ReadSettings,
    pub write: WriteSettings,
    /// The mount's own owner and modes. Each source has its own too.
    pub access: Access,
    pub cache_key: Option<EncryptionKey>,
    pub scrub: ScrubSettings,
    pub user_pin_quota: PinQuotaSize,
    pub datasets: Vec<Dataset>,
    /// The training job that the ledger names where a process names none.
    pub job: Option<String>,
    pub metrics: Option<SocketAddr>,
}

impl Settings {
    pub fn cache_dir(&self) -> &Path {
        &self.disks[0].dir
    }

    /// Checks that each rule and each dataset is about a tree that the mount has.
    pub fn check_trees(&self) -> Result<()> {
        if let Some(rule) = self.rules.iter().find(|rule| !has_tree(&self.sources, &rule.tree)) {
            return Err(ConfigError::RuleOutsideSources(rule.tree.clone()));
        }
        match self.datasets.iter().find(|dataset| !has_tree(&self.sources, &dataset.path)) {
            Some(dataset) => Err(ConfigError::DatasetOutsideSources(dataset.name.clone())),
            None => Ok(()),
        }
    }
}

/// Whether a path from the mount point is the root, or lies in one of the sources.
fn has_tree(sources: &[SourceSettings], tree: &str) -> bool {
    tree.is_empty() || sources.iter().any(|source| is_within(tree, &source.name))
}
