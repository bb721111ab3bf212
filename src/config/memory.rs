//! How `--memory` is shared out.

use std::ops::RangeInclusive;

use super::values::SizeOrShare;
use super::{ConfigError, Result};

const DEFAULT_BYTES: u64 = 1 << 30;
const ALLOWED_BYTES: RangeInclusive<u64> = 128 << 20..=1 << 40;
/// The program, its threads and its connections' fixed costs.
const BASE_BYTES: u64 = 48 << 20;
/// An entry of the cache's working set, with an address of 100 bytes.
const BYTES_PER_CACHE_ENTRY: u64 = 700;
/// An inode, its name, its place in the table, and its record for the next daemon.
const BYTES_PER_INODE: u64 = 470;
/// What a job keeps of a file that it pins by itself, and to know it if a list names it again.
const BYTES_PER_LISTED_FILE: u64 = 400;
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
/// `snapshot`, `journal`, the pending changes and the listed files.
#[derive(Clone, Copy)]
pub struct MemoryPlan {
    pub total: u64,
    pub downloads: u64,
    /// For downloaded data that is about to be read, or is not kept on the cache disk.
    pub blocks: u64,
    pub uploads: u64,
    /// This much for requests to peers, and as much again for answers to them.
    pub peers: u64,
    pub names: u64,
    pub index: u64,
    /// A snapshot is read-only, so it has the memory for uploads.
    pub snapshot: u64,
    pub journal: u64,
    pub working_set_files: usize,
    pub max_inodes: usize,
    pub max_listed_files: usize,
    pub max_pending_changes: usize,
}

impl MemoryPlan {
    pub fn new(total: u64, is_in_group: bool) -> Self {
        debug_assert!(total >= BASE_BYTES, "the budget has been checked");
        let peers = if is_in_group { 5 } else { 0 };
        let share = |sixty_fourths: u64| (total - BASE_BYTES) / 64 * sixty_fourths;
        // In a group, the traffic between nodes takes its memory from these three.
        let [index, working_set, inodes] = if is_in_group { [10, 7, 7] } else { [14, 10, 10] };
        Self {
            total,
            downloads: share(10),
            blocks: share(9),
            uploads: share(9),
            peers: share(peers),
            names: share(2),
            index: share(index),
            snapshot: share(4),
            // Small, so that its log is trimmed often: it shares a disk with the files being written.
            journal: 2 << 20,
            working_set_files: (share(working_set) / BYTES_PER_CACHE_ENTRY) as usize,
            max_inodes: (share(inodes) / BYTES_PER_INODE) as usize,
            max_listed_files: (share(32 - 2 * peers) / BYTES_PER_LISTED_FILE) as usize,
            max_pending_changes: (share(8) / BYTES_PER_PENDING_CHANGE) as usize,
        }
    }
}
