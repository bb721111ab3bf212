//! Files on local disks: one sparse file per object version, its digests, and the space it takes.
//!
//! Locks are taken in this order: a file's `placing`, a disk's `making_room` (hot before warm),
//! a file's `layout`, its `state`, then `accounts`.

mod accounts;
mod block;
mod disk;
mod encryption;
mod file;
mod folder;
mod hold;
mod index;
mod moves;
mod pins;
mod policy;
mod proof;
mod room;
mod rules;
mod share;
mod staged;
mod upkeep;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use accounts::Accounts;
pub use accounts::Admission;
pub use block::{BLOCK_BYTES, Block, BlockIndex, Digest, block_count, blocks_of, file_hash};
pub use disk::Tier;
use disk::{Disk, DiskIndex, FileId};
pub use encryption::EncryptionKey;
use file::Location;
pub use file::{Backing, CacheKey, Stamp, read_range};
pub use folder::OwnedFolder;
pub use hold::{Claim, Condition, Hold};
pub use pins::{Holding, Pin, Pins};
pub use policy::Eviction;
pub use rules::Rule;
use rules::Rules;
pub use staged::{StagedFile, StagedId};
pub use upkeep::Timers;

use crate::catalog::{self, Catalog};
use crate::clock::Timestamp;
use crate::counter::Counter;
use crate::ledger::Ledger;
use crate::paths;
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskReport {
    pub dir: String,
    pub tier: Tier,
    pub limit_bytes: u64,
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    pub failed: bool,
}

/// How much of one object is cached.
#[derive(Clone, Copy)]
pub struct Residence {
    pub bytes: u64,
    pub tier: Tier,
    pub pinned: bool,
    pub cached_at: Timestamp,
    pub last_opened: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Evicted {
    pub files: u64,
    pub bytes: u64,
    pub pinned_files: u64,
    /// These go when they are closed.
    pub open_files: u64,
}

pub struct Cache {
    disks: Vec<Disk>,
    index: Arc<Catalog>,
    accounts: Mutex<Accounts>,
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
    /// Files that a damaged index no longer vouches for are swept away.
    pub fn open(settings: CacheSettings, index: Arc<Catalog>, pins: Arc<Pins>, ledger: Arc<Ledger>) -> Arc<Self> {
        let CacheSettings { disks, rules, eviction, verify, max_files } = settings;
        let (rules, sizes) = (Arc::new(Rules::new(rules)), disks.iter().map(|disk| disk.2).collect::<Vec<_>>());
        let cache = Arc::new(Self {
            accounts: Mutex::new(Accounts::new(disks.len(), rules.clone(), eviction, max_files)),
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
        let known = cache.load();
        for (index, size) in cache.disk_indexes().zip(sizes) {
            let space = cache.disk(index).folder.space().unwrap_or_default();
            let mut accounts = cache.accounts.lock();
            let account = accounts.disk(index);
            account.limit = match size {
                DiskSize::Bytes(bytes) => bytes,
                DiskSize::PercentOfDisk(percent) => (space.total_bytes as f64 * percent / 100.0) as u64,
                DiskSize::HalfOfFree => (space.free_bytes + account.used) / 2,
            };
        }
        let (sweeper, first_new) = (cache.clone(), FileId(cache.next_file_id.load(Relaxed)));
        std::thread::spawn(move || {
            sweeper.sweep(&known, first_new);
            sweeper.is_swept.store(true, Relaxed);
        });
        cache.keep_floor();
        cache
    }

    pub fn close(&self) {
        self.record_demotions();
        self.save_usage();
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
        FileId(self.next_file_id.fetch_add(1, Relaxed))
    }

    /// For background work. It does not count as a use.
    pub fn hold(self: &Arc<Self>, object: &Object) -> Hold {
        self.hold_at(object.address(), &object.version)
    }

    pub fn hold_at(self: &Arc<Self>, address: String, version: &ObjectVersion) -> Hold {
        let (key, class) = (CacheKey::new(&address, version), self.rules.class_of(&address));
        let file = self.accounts.lock().claim(key, version.size, class, Timestamp::now().0);
        Hold::new(Claim { cache: self.clone(), key, file, is_reader: false }, address, version)
    }

    /// For a job that must keep a cached or held file until it ends. It then counts as just used.
    pub fn keep(self: &Arc<Self>, key: CacheKey) -> Option<Claim> {
        let claim = self.claim_cached(key)?;
        let mut accounts = self.accounts.lock();
        accounts.update(key, |slot| (slot.usage.last_used, slot.obsolete) = (Timestamp::now().0, false));
        accounts.unsaved_usage.insert(key);
        drop(accounts);
        Some(claim)
    }

    /// For a reader. Use is counted here, because passthrough reads are never seen. The flag says
    /// whether the file was there only thanks to a guess.
    pub fn open_for_reader(self: &Arc<Self>, object: &Object) -> (Hold, bool) {
        let (address, now) = (object.address(), Timestamp::now().0);
        let (key, class) = (CacheKey::new(&address, &object.version), self.rules.class_of(&address));
        let mut accounts = self.accounts.lock();
        accounts.note_hit(key, now);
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
        (Hold::new(Claim { cache: self.clone(), key, file, is_reader: true }, address, &object.version), was_guessed)
    }

    fn note_speculation(&self, key: CacheKey, bytes: u64) {
        self.stats.prefetched_bytes.add(bytes);
        let unopened = self.accounts.lock().update(key, |slot| {
            slot.speculative = slot.readers == 0;
            slot.speculative
        });
        if unopened != Some(true) {
            self.stats.prefetched_and_opened_bytes.add(bytes);
        }
    }

    pub fn residence(&self, key: CacheKey) -> Option<Residence> {
        let (file, disk, pinned, usage) =
            self.accounts.lock().slot(key).map(|it| (it.file.clone(), it.disk, it.stays(), it.usage))?;
        let bytes = file.state.lock().present_bytes(file.size);
        Some(Residence {
            bytes,
            tier: self.disk(disk?).tier,
            pinned,
            cached_at: Timestamp(usage.admitted),
            last_opened: (usage.uses > 0).then_some(Timestamp(usage.last_used)),
        })
    }

    pub fn disk_reports(&self) -> Vec<DiskReport> {
        let mut accounts = self.accounts.lock();
        let report = |index| {
            let (disk, account) = (self.disk(index), accounts.disk(index));
            DiskReport {
                dir: disk.folder.path.display().to_string(),
                tier: disk.tier,
                limit_bytes: account.limit,
                capacity_bytes: account.capacity,
                used_bytes: account.used,
                failed: disk.has_failed(),
            }
        };
        self.disk_indexes().map(report).collect()
    }

    /// The tree whose quota an object counts against, and that quota.
    pub fn quota_over(&self, object: &Object) -> Option<(&str, u64)> {
        let rule = self.rules.get(self.rules.class_of(&object.address()));
        Some((&rule.tree, rule.quota_bytes?))
    }

    pub fn files(&self) -> usize {
        self.accounts.lock().files
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.accounts.lock().pinned_bytes
    }

    /// What could be cached if everything that is not pinned were evicted.
    pub fn unpinned_capacity(&self) -> u64 {
        self.sum_over_disks(|disk| disk.capacity).saturating_sub(self.pinned_bytes())
    }

    pub fn limit_bytes(&self) -> u64 {
        self.sum_over_disks(|disk| disk.limit)
    }

    pub fn free_bytes(&self) -> u64 {
        self.sum_over_disks(|disk| disk.capacity.saturating_sub(disk.used))
    }

    fn sum_over_disks(&self, amount: impl Fn(&accounts::DiskAccount) -> u64) -> u64 {
        let mut accounts = self.accounts.lock();
        self.disk_indexes().map(|disk| amount(accounts.disk(disk))).sum()
    }

    pub fn pin(&self, addresses: &[String], pin: Pin) -> catalog::Result<()> {
        self.pins.add(addresses, pin)?;
        self.apply_pins()
    }

    /// Returns how many pins were removed.
    pub fn unpin_where(&self, unwanted: impl Fn(&str, &Pin) -> bool) -> catalog::Result<usize> {
        let removed = self.pins.remove_where(unwanted)?;
        if removed > 0 {
            self.apply_pins()?;
        }
        Ok(removed)
    }

    /// With no tree, it ends the export to `folder`.
    pub fn set_export(&self, folder: &str, tree: Option<String>) -> catalog::Result<()> {
        self.pins.set_export(folder, tree)?;
        self.apply_pins()
    }

    fn apply_pins(&self) -> catalog::Result<()> {
        self.visit_files(|key, address| {
            let pinned = self.pins.holds(address);
            self.accounts.lock().update(key, |slot| slot.pinned = pinned);
        })
    }

    /// Evicts every version of every file at or below an address, but for pinned ones.
    pub fn evict_tree(self: &Arc<Self>, tree: &str, evicted: &mut Evicted) -> catalog::Result<()> {
        let mut keys = Vec::new();
        self.visit_files(|key, address| {
            keys.extend(paths::is_within(address, tree).then(|| (key, self.pins.holds(address))))
        })?;
        for (key, holding) in keys {
            let Some(residence) = self.residence(key) else { continue };
            if holding != Holding::Nothing {
                evicted.pinned_files += 1;
                continue;
            }
            self.forget(key);
            match self.residence(key) {
                Some(_) => evicted.open_files += 1,
                None => (evicted.files, evicted.bytes) = (evicted.files + 1, evicted.bytes + residence.bytes),
            }
        }
        Ok(())
    }
}
