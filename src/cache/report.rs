//! What the cache says about itself.

use serde::{Deserialize, Serialize};

use super::Tier;
use crate::clock::Timestamp;
use crate::counter::Counter;

#[derive(Default)]
pub struct CacheStats {
    pub opens: Counter,
    pub damaged_blocks: Counter,
    pub disk_errors: Counter,
    pub evicted_files: Counter,
    pub demoted_files: Counter,
    pub promoted_files: Counter,
    /// These are by `Tier`. What is read on passthrough is not seen, so the size of each file opened stands for it.
    pub reads: [Counter; 2],
    pub read_bytes: [Counter; 2],
    pub passthrough_bytes: [Counter; 2],
    pub prefetched_bytes: Counter,
    pub prefetched_and_opened_bytes: Counter,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskReport {
    pub dir: String,
    pub tier: Tier,
    pub limit_bytes: u64,
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    pub failed: bool,
    #[serde(default)]
    pub files: u64,
    /// How many files its filesystem has inodes for, `files` included. `None` if that has no limit.
    #[serde(default)]
    pub max_files: Option<u64>,
}

/// The whole cache at one moment.
pub struct CacheTotals {
    pub disks: Vec<DiskReport>,
}

impl CacheTotals {
    pub fn files(&self) -> u64 {
        self.disks.iter().map(|disk| disk.files).sum()
    }

    pub fn limit_bytes(&self) -> u64 {
        self.disks.iter().map(|disk| disk.limit_bytes).sum()
    }
}

/// What could be cached if everything that is not pinned were evicted.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub bytes: u64,
    /// Each takes an inode. `None` if some disk has no limit on those.
    pub files: Option<u64>,
}

/// How much of one object is cached, and where.
#[derive(Clone, Copy)]
pub struct Residency {
    pub bytes: u64,
    pub tier: Tier,
    pub pinned: bool,
    pub cached_at: Timestamp,
    pub last_opened: Option<Timestamp>,
}

/// What the `evict` command has done.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Evicted {
    pub files: u64,
    pub bytes: u64,
    pub pinned_files: u64,
    /// These go when they are closed.
    pub open_files: u64,
}
