//! Files on local disks: one sparse file per object version, its digests, and the space it takes.
//!
//! Locks are taken in this order: a file's `placing`, a disk's `making_room` (hot before warm),
//! a file's `layout`, its `state`, then `accounts`.

mod accounts;
mod block;
mod disk;
mod encryption;
mod entry;
mod file;
mod filesystem;
mod folder;
mod index;
mod load;
mod maintain;
mod moves;
mod pins;
mod policy;
mod proof;
mod report;
mod room;
mod rules;
mod share;
mod staged;
mod trees;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use accounts::Accounts;
pub use accounts::Admission;
pub use block::{BLOCK_BYTES, Block, BlockIndex, Digest, block_count, blocks_of, file_hash, runs_of};
pub use disk::Tier;
use disk::{Disk, DiskIndex, FileId};
pub use encryption::EncryptionKey;
pub use entry::{Condition, EntryHandle, EvictionGuard};
use file::Location;
pub use file::{Backing, CacheKey, Stamp, read_range};
pub use filesystem::network_filesystem;
pub use folder::{FORMAT_FILE, OwnedFolder};
use load::AccountsLock;
pub use maintain::Timers;
pub use pins::{Pin, PinScope, Pins};
pub use policy::Eviction;
pub use report::{DiskReport, Residency};
pub use rules::Rule;
use rules::Rules;
pub use staged::{StagedFile, StagedId, has_leases};
pub use trees::Evicted;

use crate::catalog::Catalog;
use crate::clock::Timestamp;
use crate::counter::Counter;
use crate::ledger::Ledger;
use crate::store::{Object, ObjectVersion};

pub const MAX_DISKS: usize = 64;
pub const MAX_RULES: usize = 1000;
const MAX_CACHED_FILE_BYTES: u64 = 16 << 40;
const DISK_BLOCK_BYTES: u64 = 4096;
/// A file's inode, directory entry and rows in the index.
const FILE_OVERHEAD_BYTES: u64 = 1024;
const MAX_WAITING_PROMOTIONS: usize = 10_000;

fn allocated(bytes: u64) -> u64 {
    bytes.div_ceil(DISK_BLOCK_BYTES).saturating_mul(DISK_BLOCK_BYTES)
}

/// What a whole file of this size counts against the limit.
pub fn footprint(size: u64) -> u64 {
    if size == 0 { 0 } else { allocated(size).saturating_add(FILE_OVERHEAD_BYTES) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verify {
    First,
    Always,
}

#[derive(Clone, Copy, Debug)]
pub enum DiskSize {
    Bytes(u64),
    PercentOfDisk(f64),
    HalfOfFree,
}

pub struct CacheSettings {
    pub disks: Vec<(OwnedFolder, Tier, DiskSize)>,
    pub rules: Vec<Rule>,
    pub eviction: Eviction,
    pub verify: Verify,
    pub max_files: usize,
}

#[derive(Default)]
pub struct CacheStats {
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

pub struct Cache {
    disks: Vec<Disk>,
    index: Arc<Catalog>,
    accounts: AccountsLock,
    rules: Arc<Rules>,
    next_file_id: AtomicU64,
    promotions: Mutex<HashSet<CacheKey>>,
    is_swept: AtomicBool,
    ownership: RwLock<Option<share::IsForeign>>,
    pub demands: OnceLock<proof::Demands>,
    ledger: Arc<Ledger>,
    /// Not in the ledger yet, by the disks that they went from and to.
    demotions: Mutex<moves::Demotions>,
    pub verify: Verify,
    pub max_files: usize,
    pub pins: Arc<Pins>,
    pub stats: CacheStats,
}

impl Cache {
    pub fn open(settings: CacheSettings, index: Arc<Catalog>, pins: Arc<Pins>, ledger: Arc<Ledger>) -> Arc<Self> {
        let CacheSettings { disks, rules, eviction, verify, max_files } = settings;
        let (rules, sizes) = (Arc::new(Rules::new(rules)), disks.iter().map(|disk| disk.2).collect::<Vec<_>>());
        let cache = Arc::new(Self {
            accounts: AccountsLock::new(Accounts::new(disks.len(), rules.clone(), eviction, max_files)),
            disks: disks.into_iter().map(|(folder, tier, _)| Disk::new(folder, tier)).collect(),
            // Counting on from the time keeps ids unique even when the index has been lost.
            next_file_id: AtomicU64::new(Timestamp::now().0.unsigned_abs() >> 10),
            promotions: Mutex::default(),
            is_swept: false.into(),
            ownership: RwLock::default(),
            stats: CacheStats::default(),
            demands: OnceLock::new(),
            demotions: Mutex::default(),
            ledger,
            index,
            rules,
            verify,
            max_files,
            pins,
        });
        cache.start_loading(sizes);
        cache
    }

    pub fn close(&self) {
        self.record_demotions();
        self.save_usage();
        self.disks.iter().for_each(|disk| disk.folder.restore_format_file());
    }

    fn disk(&self, index: DiskIndex) -> &Disk {
        &self.disks[usize::from(index.0)]
    }

    fn disk_indexes(&self) -> impl Iterator<Item = DiskIndex> + use<> {
        (0..self.disks.len() as u8).map(DiskIndex)
    }

    fn path_of(&self, location: Location) -> PathBuf {
        self.disk(location.disk).path_of(location.id)
    }

    fn new_file_id(&self) -> FileId {
        self.accounts.wait_until_loaded();
        FileId(self.next_file_id.fetch_add(1, Relaxed))
    }

    /// For background work. It does not count as a use.
    pub fn entry(self: &Arc<Self>, object: &Object) -> EntryHandle {
        self.entry_at(object.address(), &object.version)
    }

    pub fn entry_at(self: &Arc<Self>, address: String, version: &ObjectVersion) -> EntryHandle {
        let (key, class) = (CacheKey::new(&address, version), self.rules.class_of(&address));
        self.load_or_wait(key);
        let file = self.accounts.lock_while_loading().claim(key, version.size, class, Timestamp::now().0);
        EntryHandle::new(EvictionGuard { cache: self.clone(), key, file, is_reader: false }, address, version)
    }

    /// For a job that must keep a cached or held file until it ends. It then counts as just used.
    pub fn guard(self: &Arc<Self>, key: CacheKey) -> Option<EvictionGuard> {
        let claim = self.claim_cached(key)?;
        let mut accounts = self.accounts.lock();
        accounts.update(key, |slot| (slot.usage.last_used, slot.obsolete) = (Timestamp::now().0, false));
        accounts.unsaved_usage.insert(key);
        drop(accounts);
        Some(claim)
    }

    /// For a reader. Use is counted here, because passthrough reads are never seen. The flag says
    /// whether the file was there only thanks to a guess.
    pub fn open_for_reader(self: &Arc<Self>, object: &Object) -> (EntryHandle, bool) {
        let (address, now) = (object.address(), Timestamp::now().0);
        let (key, class) = (CacheKey::new(&address, &object.version), self.rules.class_of(&address));
        self.load_or_wait(key);
        let mut accounts = self.accounts.lock_while_loading();
        accounts.record_hit(key, now);
        let file = accounts.claim(key, object.version.size, class, now);
        let before = accounts.update(key, |slot| {
            (slot.usage.last_used, slot.usage.uses) = (now, slot.usage.uses.saturating_add(1));
            slot.readers += 1;
            (std::mem::take(&mut slot.speculative), slot.disk)
        });
        drop(accounts);
        let (was_guessed, disk) = before.unwrap_or_default();
        if was_guessed {
            self.stats.prefetched_and_opened_bytes.add(file.state.lock().present_bytes(file.size));
        }
        if disk.is_some_and(|disk| self.disk(disk).tier == Tier::Warm)
            && let mut promotions = self.promotions.lock()
            && promotions.len() < MAX_WAITING_PROMOTIONS
        {
            promotions.insert(key);
        }
        (
            EntryHandle::new(
                EvictionGuard { cache: self.clone(), key, file, is_reader: true },
                address,
                &object.version,
            ),
            was_guessed,
        )
    }

    fn record_speculation(&self, key: CacheKey, bytes: u64) {
        self.stats.prefetched_bytes.add(bytes);
        let unopened = self.accounts.lock().update(key, |slot| {
            slot.speculative = slot.readers == 0;
            slot.speculative
        });
        if unopened != Some(true) {
            self.stats.prefetched_and_opened_bytes.add(bytes);
        }
    }
}
