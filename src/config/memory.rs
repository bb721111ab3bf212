//! How `--memory` is shared out.

use std::ops::RangeInclusive;

use super::values::SizeOrShare;
use super::{ConfigError, Result};

const DEFAULT_BYTES: u64 = 1 << 30;
const ALLOWED_BYTES: RangeInclusive<u64> = 128 << 20..=1 << 40;
/// The program, its threads and its connections' fixed costs.
const BASE_BYTES: u64 = 48 << 20;
/// A cached file's entry, its place in a queue, and the history of two files.
const BYTES_PER_CACHED_FILE: u64 = 400;
/// A pending change, its node, its staged file and its places in the indexes.
const BYTES_PER_PENDING_CHANGE: u64 = 2000;

/// The bytes that `--memory` stands for.
pub fn budget(given: Option<SizeOrShare>) -> Result<u64> {
    let bytes = match given {
        None => DEFAULT_BYTES,
        Some(SizeOrShare::Bytes(bytes)) => bytes,
        Some(SizeOrShare::Percent(percent)) => {
            let machine = rustix::system::sysinfo();
            (machine.totalram as f64 * f64::from(machine.mem_unit) * percent / 100.0) as u64
        }
    };
    if ALLOWED_BYTES.contains(&bytes) { Ok(bytes) } else { Err(ConfigError::MemoryOutOfRange) }
}

/// The bytes that each use of memory may take. The shares add up to `total` without `BASE_BYTES`, not counting
/// `snapshot`, `journal` and the pending changes.
#[derive(Clone, Copy)]
pub struct MemoryPlan {
    pub total: u64,
    pub downloads: u64,
    /// For downloaded data that is not kept on the cache disk.
    pub blocks: u64,
    pub uploads: u64,
    /// This much for requests to peers, and as much again for answers to them.
    pub peers: u64,
    pub names: u64,
    pub index: u64,
    /// A snapshot is read-only, so it has the memory for uploads.
    pub snapshot: u64,
    pub journal: u64,
    pub max_cached_files: usize,
    pub max_pending_changes: usize,
}

impl MemoryPlan {
    pub fn new(total: u64, is_in_group: bool) -> Self {
        debug_assert!(total >= BASE_BYTES, "the budget has been checked");
        let peers = if is_in_group { 5 } else { 0 };
        let share = |sixty_fourths: u64| (total - BASE_BYTES) / 64 * sixty_fourths;
        Self {
            total,
            downloads: share(10),
            blocks: share(9),
            uploads: share(9),
            peers: share(peers),
            names: share(2),
            index: share(2),
            snapshot: share(4),
            // Small, so that its log is trimmed often: it shares a disk with the files being written.
            journal: 2 << 20,
            max_cached_files: (share(32 - 2 * peers) / BYTES_PER_CACHED_FILE) as usize,
            max_pending_changes: (share(8) / BYTES_PER_PENDING_CHANGE) as usize,
        }
    }
}
