//! The cache on local disks. It has one *entry* for each object version: a sparse file, the digests of its blocks, and
//! an account of the space that it takes.
//!
//! The index has every entry, so their number is bounded by the disks alone. Memory has the totals, and a *working set*
//! of the entries that are in use.
//!
//! | type | owns |
//! |---|---|
//! | `CachedFile`, `Account` | one entry in memory: which blocks it has, and its space and use |
//! | `WorkingSet` | which entries are in memory |
//! | `SpaceAccounts` | the sums over all entries; no I/O |
//! | `Disks`, `CacheIndex` | the files, and their rows, queues and totals in the index |
//! | `Entries` | those together, and moving entries between the index and memory |
//! | `EvictionGuard`, `Hold`, `Pins` | keeping files: one in use, those of a job, and trees |
//! | `EntryHandle`, `Filler` | reading an entry, and writing one |
//! | `Victims`, `Evictor`, `TierMover`, `Ownership` | freeing space: by removing a file, demoting it, or trimming foreign blocks |
//! | `Reconciler`, `Maintenance` | following changes of settings, and the work by the clock |
//!
//! Locks are taken in this order: a file's `creation`, the turn to search for a victim, a file's `layout`, the index's
//! writer, a shard of the working set, a file's state, the sums, a file's account, the pins. Opening and closing an
//! entry of the working set takes only its shard and its own two.

mod account;
mod accounts;
mod block;
mod disk;
mod encryption;
mod entries;
mod entry;
mod evictor;
mod file;
mod filesystem;
mod fill;
mod folder;
mod guard;
mod holds;
mod index;
#[cfg(feature = "measure")]
mod made_up;
mod maintenance;
mod ownership;
mod pins;
mod policy;
mod readers;
mod reconciler;
mod report;
mod restore;
mod rules;
#[cfg(test)]
mod tests;
mod tiers;
mod user_pins;
mod victims;
mod working_set;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use account::Account;
pub use accounts::Admission;
pub use block::{BLOCK_BYTES, Block, BlockIndex, Digest, block_count, blocks_of, file_hash, runs_of};
pub use disk::Tier;
use disk::{Disk, Disks, FileId};
pub use encryption::EncryptionKey;
use entries::Entries;
use entry::EntryOptions;
pub use entry::{Condition, EntryHandle, ExpectedDigests};
use evictor::Evictor;
use file::{BlockState, EntryName};
pub use file::{CacheKey, Stamp, read_range};
pub use filesystem::network_filesystem;
use fill::Filler;
pub use fill::Pages;
pub use folder::{FORMAT_FILE, FolderError, OwnedFolder};
pub use guard::EvictionGuard;
pub use holds::Hold;
pub use index::open_index;
use index::{CacheIndex, EntryRow, Filer};
#[cfg(feature = "measure")]
pub use made_up::make_up_files;
use maintenance::Maintenance;
use ownership::Ownership;
pub use ownership::Placement;
pub use pins::{NativePin, Pin, PinScope, Pins};
pub use policy::Eviction;
use reconciler::Reconciler;
pub use report::{CacheStats, CacheTotals, Capacity, DiskReport, Evicted, Residency};
pub use rules::Rule;
use rules::Rules;
#[cfg(test)]
pub use tests::audit;
use tiers::TierMover;
pub use user_pins::UserPin;
use working_set::Interest;

use crate::catalog::{self, Catalog, CatalogError};
use crate::clock::Timestamp;
use crate::ledger::Ledger;
use crate::runtime::Blocking;
use crate::store::{Object, ObjectVersion, Principal};

pub const MAX_DISKS: usize = 64;
pub const MAX_RULES: usize = 1000;
const MAX_CACHED_FILE_BYTES: u64 = 16 << 40;
const DISK_BLOCK_BYTES: u64 = 4096;
/// A file's inode, directory entry and rows in the index.
const FILE_OVERHEAD_BYTES: u64 = 1024;
/// Most caches are checked within this after a crash, and so are in order before they serve.
const WAIT_FOR_CHECK_AT_START: Duration = Duration::from_millis(200);
/// Evicting may be what makes room for an index that takes no writes, but each entry stays in memory until it does.
const MAX_UNSAVED_EVICTIONS: usize = 10_000;
const FILES_PER_PAGE: usize = 100;

fn allocated(bytes: u64) -> u64 {
    bytes.div_ceil(DISK_BLOCK_BYTES).saturating_mul(DISK_BLOCK_BYTES)
}

/// What a whole file of this size counts against the limit.
pub fn footprint(size: u64) -> u64 {
    if size == 0 { 0 } else { allocated(size).saturating_add(FILE_OVERHEAD_BYTES) }
}

/// The same for some blocks of a file.
fn footprint_of_blocks(blocks: &[BlockIndex], size: u64) -> u64 {
    FILE_OVERHEAD_BYTES + blocks.iter().map(|block| allocated(block.len_in(size) as u64)).sum::<u64>()
}

/// When a cached block is compared with its digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verify {
    First,
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DiskSize {
    Bytes(u64),
    PercentOfDisk(f64),
    HalfOfFree,
}

pub struct CacheDisk {
    pub folder: OwnedFolder,
    pub tier: Tier,
    pub size: DiskSize,
}

pub struct CacheSettings {
    pub disks: Vec<CacheDisk>,
    pub rules: Vec<Rule>,
    pub eviction: Eviction,
    pub verify: Verify,
    /// How many entries stay in memory, besides those that are in use.
    pub working_set_files: usize,
    pub is_in_group: bool,
    /// Whether opening gives the check that follows a crash a head start. It must not while programs are waiting.
    pub waits_for_check: bool,
    pub expected_digests: Option<Arc<dyn ExpectedDigests>>,
    /// Those of the volumes that the node starts with.
    pub principals: Vec<Principal>,
}

/// An entry that a reader has opened.
pub struct OpenedEntry {
    pub entry: EntryHandle,
    /// It was there only because it had been prefetched.
    pub was_prefetched: bool,
}

/// A cached file, as `files_from` lists it.
pub struct ListedEntry {
    /// Files that were cached later have higher ones.
    pub position: u64,
    pub address: String,
    pub version: ObjectVersion,
}

/// The cache of one node, which all of its volumes share. It knows an object by its address and version.
///
/// An entry never holds bytes of two versions. Space is reserved before a block is written, so the accounts cover what
/// the disks hold. An entry that is pinned, or that somebody has a handle of, is not evicted.
pub struct Cache {
    pub maintenance: Maintenance,
    entries: Arc<Entries>,
    filler: Filler,
    evictor: Arc<Evictor>,
    tiers: Arc<TierMover>,
    ownership: Arc<Ownership>,
    reconciler: Arc<Reconciler>,
    expected_digests: Option<Arc<dyn ExpectedDigests>>,
    verify: Verify,
}

impl Cache {
    /// It reads the totals and no file's row, unless the index must be migrated first.
    pub fn open(
        io: &Blocking,
        settings: CacheSettings,
        index: Arc<Catalog>,
        pins: Pins,
        ledger: Arc<Ledger>,
    ) -> catalog::Result<Arc<Self>> {
        let CacheSettings { disks, eviction, is_in_group, expected_digests, verify, .. } = settings;
        let sizes: Vec<_> = disks.iter().map(|disk| Some(disk.size)).collect();
        let filer = Filer {
            folder_ids: disks.iter().map(|disk| disk.folder.id).collect(),
            rules: Arc::new(Rules::new(settings.rules)),
            policy: eviction.policy(),
            mount: fastrand::u64(..),
        };
        let disks = Disks::new(disks.into_iter().map(|disk| Disk::new(disk.folder, disk.tier)).collect());
        let index = CacheIndex::open(io, index, filer)?;
        match index::migrate(io, &index, &disks, &pins, settings.principals) {
            Err(error @ CatalogError::Damaged { .. }) => {
                tracing::warn!(%error, "part of the cache is lost; the next mount rebuilds the index");
            }
            outcome => outcome?,
        }

        let entries = Entries::new(io, disks, index, Arc::new(pins), settings.working_set_files);
        let tiers = TierMover::new(entries.clone(), ledger);
        let ownership = Ownership::new(entries.clone(), is_in_group);
        let reconciler = Reconciler::new(entries.clone(), ownership.clone(), eviction);
        let evictor = Evictor::new(entries.clone(), tiers.clone(), ownership.clone(), reconciler.clone());
        let maintenance = Maintenance::new(entries.clone(), evictor.clone(), reconciler.clone());
        maintenance.set_limits(io, &sizes);
        reconciler.start(io, is_in_group);
        if settings.waits_for_check {
            reconciler.wait(io, WAIT_FOR_CHECK_AT_START);
        }
        let filler = Filler::new(entries.clone(), evictor.clone(), ownership.clone());
        Ok(Arc::new(Self {
            maintenance,
            entries,
            filler,
            evictor,
            tiers,
            ownership,
            reconciler,
            expected_digests,
            verify,
        }))
    }

    pub fn close(&self, io: &Blocking) {
        self.tiers.record_demotions(io);
        self.maintenance.close(io);
        for disk in self.entries.disks.indexes() {
            io.run(|| self.entries.disks.get(disk).folder.restore_format_file());
        }
    }

    /// The entry of an object, cached or not, for work that does not count as a use of it.
    pub async fn entry(&self, object: &Object) -> EntryHandle {
        let address = object.address();
        let guard = self.entries.guard(EntryName::new(&address, &object.version), Interest::Passing).await;
        self.handle(guard, &object.version)
    }

    /// The same, for a caller that may block.
    pub fn entry_at(&self, io: &Blocking, address: &str, version: &ObjectVersion) -> EntryHandle {
        self.handle(self.entries.guard_blocking(io, EntryName::new(address, version)), version)
    }

    /// The entry of an object, for a reader. Its use is counted here, because passthrough reads are never seen.
    pub async fn open_for_reader(&self, address: &str, version: &ObjectVersion) -> OpenedEntry {
        let mut guard = self.entries.guard(EntryName::new(address, version), Interest::Reader).await;
        let file = guard.file().clone();
        let now = Timestamp::now().0;
        self.stats().opens.add(1);
        let mut account = file.account();
        guard.count_as_open(&mut account);
        if account.disk.is_some() && account.usage.uses == 0 {
            self.evictor.victims.record_fetched_ahead_hit(account.class, now);
        }
        if account.bytes < footprint(file.size) && self.entries.policy.needs_history() {
            account.recent_uses.record_open(now, self.stats().opens.get());
        }
        account.usage.last_used = now;
        account.usage.uses = account.usage.uses.saturating_add(1);
        let was_prefetched = std::mem::take(&mut account.is_prefetched);
        let disk = account.disk;
        drop(account);
        if was_prefetched {
            self.stats().prefetched_and_opened_bytes.add(file.state().present_bytes(file.size));
        }
        if disk.is_some_and(|disk| self.entries.disks.get(disk).tier == Tier::Warm) {
            self.tiers.request_promotion(&file);
        }
        OpenedEntry { entry: self.handle(guard, version), was_prefetched }
    }

    fn handle(&self, guard: EvictionGuard, version: &ObjectVersion) -> EntryHandle {
        let class = guard.file().account().class;
        let options = EntryOptions {
            is_cacheable: version.size <= MAX_CACHED_FILE_BYTES && !self.entries.rules.get(class).never_cache,
            checks_every_read: self.checks_every_read(),
            expected_digests: self.expected_digests.clone(),
        };
        EntryHandle::new(guard, version.clone(), options)
    }

    /// For a job that must keep many files until it ends.
    pub fn hold(&self) -> Hold {
        self.entries.holds.begin()
    }

    /// False if the block was not admitted or could not be written. One caller at a time for each block.
    pub fn insert_block(
        &self,
        io: &Blocking,
        entry: &EntryHandle,
        block: &Block,
        admission: Admission,
        pages: Pages,
    ) -> bool {
        self.filler.insert_block(io, entry, block, admission, pages)
    }

    /// Caches a file that has just been uploaded as `object`, with no download. `detach` must take away its old name.
    pub fn adopt(&self, io: &Blocking, object: &Object, path: &Path, digests: &[Digest], detach: impl FnOnce()) {
        fail::fail_point!("cache-adopt");
        let entry = self.entry_at(io, &object.address(), &object.version);
        let has_shown_right = entry.path().is_none() || entry.digests(io).is_some_and(|cached| cached == digests);
        if has_shown_right {
            entry.add_reader(io, object.store.principal());
        }
        self.filler.insert_file(io, &entry, path, digests, BlockState::Checked, detach);
    }

    /// Follows a copy inside the store, so that a rename costs no download.
    pub fn rekey(&self, io: &Blocking, old: &Object, new: &Object) {
        let disks = &self.entries.disks;
        let from = self.entry_at(io, &old.address(), &old.version);
        let to = self.entry_at(io, &new.address(), &new.version);
        if from.key() == to.key() {
            return;
        }
        let location = from.state().location();
        if let Some(location) = location.filter(|_| from.missing_blocks() == 0)
            && let Some(digests) = from.digests(io)
        {
            // A copy proves no right: it also counts as done if somebody else has made it.
            if from.may_be_read_by(new.store.principal()) {
                to.add_reader(io, new.store.principal());
            }
            // The old entry goes first, so that the two never need space together.
            let spare = disks.new_location(location.disk);
            let set_aside = |at| {
                if disks.rename(io, at, spare).is_err() {
                    disks.remove(io, at);
                }
            };
            if from.guard().take_file_if(io, |account| account.disk == Some(location.disk), set_aside) {
                let remove_spare = || disks.remove(io, spare);
                self.filler.insert_file(io, &to, &disks.path_of(spare), &digests, BlockState::Unchecked, remove_spare);
                remove_spare();
            }
        }
        from.guard().invalidate();
    }

    /// Takes a complete, checked file out of the cache and renames it to `path`, on the filesystem `device`, so that
    /// readers who have it open see what is then written. `own_opens` is how many of those are expected.
    pub fn take_for_write(&self, io: &Blocking, entry: &EntryHandle, own_opens: u32, path: &Path, device: u64) -> bool {
        let disks = &self.entries.disks;
        if !entry.state().is_checked(entry.size()) {
            return false;
        }
        let is_allowed = |account: &Account| {
            account.opens <= own_opens && account.disk.is_some_and(|disk| disks.get(disk).folder.device == device)
        };
        let mut is_taken = false;
        entry.guard().take_file_if(io, is_allowed, |location| {
            is_taken = !disks.has_other_names(io, location) && disks.move_out(io, location, path).is_ok();
            disks.remove(io, location);
        });
        is_taken
    }

    /// Drops a version that nobody can open any more, as soon as its readers are done.
    pub fn invalidate(&self, io: &Blocking, address: &str, version: &ObjectVersion) {
        self.entries.guard_blocking(io, EntryName::new(address, version)).invalidate();
    }

    /// Evicts every version of every file at or below an address, but for pinned ones.
    pub fn evict_tree(&self, io: &Blocking, tree: &str, evicted: &mut Evicted) -> catalog::Result<()> {
        // Files that are cached meanwhile could keep this going for ever.
        let first_new = self.entries.disks.next_file_id();
        let mut unsaved = 0;
        for stored in self.entries.index.entries_within(io, tree) {
            let stored = stored?;
            if stored.row.id >= first_new {
                continue;
            }
            if self.pins().scope_of(&stored.address) != PinScope::Nothing {
                evicted.pinned_files += 1;
                continue;
            }
            let guard = self.entries.guard_blocking(io, stored.name());
            let file = guard.file().clone();
            let bytes = file.state().present_bytes(file.size);
            guard.invalidate();
            drop(guard);
            let is_left = file.account().disk.is_some();
            if is_left {
                evicted.open_files += 1;
                continue;
            }
            evicted.files += 1;
            evicted.bytes += bytes;
            if let Err(error) = self.entries.index.writer(io).save([&file]) {
                unsaved += 1;
                if unsaved > MAX_UNSAVED_EVICTIONS {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    pub fn pins(&self) -> &Arc<Pins> {
        &self.entries.pins
    }

    pub fn pin(&self, io: &Blocking, addresses: &[String], pin: Pin) -> catalog::Result<()> {
        self.reconciler.change_pins(io, || self.pins().add(io, addresses, pin).map(|()| addresses)).map(drop)
    }

    /// Returns how many pins were removed.
    pub fn unpin_where(&self, io: &Blocking, is_unwanted: impl Fn(&str, &Pin) -> bool) -> catalog::Result<usize> {
        self.reconciler.change_pins(io, || self.pins().remove_where(io, is_unwanted))
    }

    pub fn pin_for_users(&self, io: &Blocking, pins: Vec<UserPin>) -> catalog::Result<()> {
        let trees: Vec<String> = pins.iter().map(|pin| pin.tree.clone()).collect();
        self.reconciler.change_pins(io, || self.pins().add_for_users(io, pins).map(|()| trees)).map(drop)
    }

    /// Returns how many pins were removed.
    pub fn unpin_for_users(&self, io: &Blocking, is_unwanted: impl Fn(&UserPin) -> bool) -> catalog::Result<usize> {
        self.reconciler.change_pins(io, || self.pins().remove_of_users(io, is_unwanted))
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.entries.accounts().pinned().bytes
    }

    /// What the files at or below an address take. It reads a row for each.
    pub fn bytes_within(&self, io: &Blocking, tree: &str) -> catalog::Result<u64> {
        self.entries.index.entries_within(io, tree).map(|stored| Ok(stored?.row.counted_bytes)).sum()
    }

    /// With no tree, it ends the export to `folder`.
    pub fn set_export(&self, io: &Blocking, folder: &str, tree: Option<String>) -> catalog::Result<()> {
        let change = || Ok(Vec::from_iter(self.pins().set_export(io, folder, tree.clone())?.into_iter().chain(tree)));
        self.reconciler.change_pins(io, change).map(drop)
    }

    /// With no pin, it ends the one at `address`.
    pub fn set_native_pin(&self, io: &Blocking, address: &str, pin: Option<NativePin>) -> catalog::Result<()> {
        let change = || self.pins().set_native(io, address, pin).map(|()| [address.to_owned()]);
        self.reconciler.change_pins(io, change).map(drop)
    }

    /// The folder that also has the index.
    pub fn first_folder(&self) -> &Path {
        &self.entries.disks.get(disk::DiskIndex(0)).folder.path
    }

    pub fn is_on_one_filesystem(&self) -> bool {
        let disks = &self.entries.disks;
        let devices: Vec<u64> = disks.indexes().map(|disk| disks.get(disk).folder.device).collect();
        devices.iter().all(|device| *device == devices[0])
    }

    /// `sizes` are in the order of the disks, with `None` for one that stays as it is. `Maintenance` evicts the excess.
    pub fn resize(&self, io: &Blocking, sizes: &[Option<DiskSize>]) {
        self.maintenance.set_limits(io, sizes);
    }

    /// New files follow them at once, and the cached ones in the background.
    pub fn set_rules(&self, rules: Vec<Rule>) {
        self.reconciler.set_rules(rules);
    }

    /// New blocks follow it at once, and the cached ones in the background.
    pub fn set_placement(&self, placement: Arc<dyn Placement>) {
        self.reconciler.set_placement(placement);
    }

    /// For a file that also has blocks which this node does not own, and which a group's pin therefore leaves out.
    pub fn pinned_share_bytes(&self, io: &Blocking, object: &Object) -> u64 {
        let address = object.address();
        if self.pins().scope_of(&address) != PinScope::Share {
            return 0;
        }
        let entry = self.entry_at(io, &address, &object.version);
        let is_pinned =
            |index: &BlockIndex| entry.has(*index) && !self.ownership.is_foreign(&address, entry.key(), *index);
        let size = object.version.size;
        blocks_of(&(0..size)).filter(is_pinned).map(|index| index.len_in(size) as u64).sum()
    }

    /// Frees the foreign blocks of a file that nobody is using, if it also has some that this node owns.
    pub fn drop_foreign_blocks(&self, io: &Blocking, object: &Object) {
        let Some(guard) = self.entries.only_guard(io, EntryName::new(&object.address(), &object.version)) else {
            return;
        };
        let account = guard.file().account();
        let is_wanted = account.has_foreign_blocks && !self.entries.is_kept(&account);
        drop(account);
        if is_wanted {
            self.ownership.trim(io, &guard);
        }
    }

    pub fn record_demotions(&self, io: &Blocking) {
        self.tiers.record_demotions(io);
    }

    /// `None` if nothing of it is cached. It brings no entry into the working set.
    pub fn residency(&self, io: &Blocking, address: &str, version: &ObjectVersion) -> Option<Residency> {
        let Entries { working_set, index, disks, .. } = &*self.entries;
        let name = EntryName::new(address, version);
        let row: EntryRow = match working_set.peek(name.key) {
            Some(file) => index.filer().file_row(&file, &file.state(), &file.account())?,
            None => index.row(io, name).ok()??,
        };
        Some(Residency {
            bytes: row.cached_bytes,
            tier: disks.get(disks.with_folder(row.folder_id)?).tier,
            pinned: self.pins().scope_of(address).covers(row.filing.has_foreign_blocks),
            cached_at: Timestamp(row.usage.admitted),
            last_opened: (row.usage.uses > 0).then_some(Timestamp(row.usage.last_used)),
        })
    }

    pub fn totals(&self) -> CacheTotals {
        let accounts = self.entries.accounts();
        let report = |index| {
            let disk = self.entries.disks.get(index);
            let space = accounts.space(index);
            DiskReport {
                dir: disk.folder.path.display().to_string(),
                tier: disk.tier,
                limit_bytes: space.limit,
                capacity_bytes: space.capacity,
                used_bytes: space.used,
                failed: disk.has_failed(),
                files: space.files,
                max_files: space.max_files,
            }
        };
        CacheTotals { disks: self.entries.disks.indexes().map(report).collect() }
    }

    pub fn unpinned_capacity(&self) -> Capacity {
        let disks = &self.entries.disks;
        let accounts = self.entries.accounts();
        let mut bytes = 0;
        let mut files = Some(0);
        let mut devices = Vec::new();
        for disk in disks.indexes().filter(|disk| !disks.get(*disk).has_failed()) {
            let space = accounts.space(disk);
            let device = disks.get(disk).folder.device;
            // Folders on one filesystem share its free inodes.
            let max_files = if devices.contains(&device) { Some(space.files) } else { space.max_files };
            devices.push(device);
            bytes += space.capacity;
            files = files.zip(max_files).map(|(sum, more)| u64::saturating_add(sum, more));
        }
        let pinned = accounts.pinned();
        Capacity {
            bytes: bytes.saturating_sub(pinned.bytes),
            files: files.map(|files| files.saturating_sub(pinned.files)),
        }
    }

    /// What could be cached with no eviction.
    pub fn free_bytes(&self) -> u64 {
        let accounts = self.entries.accounts();
        let spaces = self.entries.disks.indexes().map(|disk| accounts.space(disk));
        spaces.map(|space| space.capacity.saturating_sub(space.used)).sum()
    }

    /// Some of the cached files, in the order that they were cached in.
    pub fn files_from(&self, io: &Blocking, position: u64) -> catalog::Result<Vec<ListedEntry>> {
        let files = self.entries.index.files(io, FileId(position), FILES_PER_PAGE)?.into_iter();
        Ok(files.map(|(id, row)| ListedEntry { position: id.0, address: row.address, version: row.version }).collect())
    }

    /// The tree whose quota an object counts against, and that quota.
    pub fn quota_over(&self, address: &str) -> Option<(String, u64)> {
        let rules = &self.entries.rules;
        let class = rules.class_of(address);
        rules.get(class).quota_bytes.map(|quota| (rules.tree_of(class), quota))
    }

    pub fn checks_every_read(&self) -> bool {
        self.verify == Verify::Always
    }

    pub fn stats(&self) -> &CacheStats {
        &self.entries.stats
    }
}
