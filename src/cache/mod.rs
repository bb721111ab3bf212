//! The cache on local disks. It has one *entry* for each object version: a sparse file, the digests of its blocks, and
//! an account of the space that it takes.
//!
//! | type | owns |
//! |---|---|
//! | `SpaceAccounts` | who takes how much, and the eviction queues; no I/O |
//! | `CachedFile` | which blocks one file has, and which of them are checked |
//! | `Disks`, `CacheIndex` | the files, and their rows in the index |
//! | `Entries` | those together, with the guards that keep an entry and the one way to remove a file |
//! | `EntryHandle`, `Filler` | reading an entry, and writing one |
//! | `Evictor`, `TierMover`, `Ownership` | freeing space: by removing a file, demoting it, or trimming foreign blocks |
//! | `Loader`, `Pins` | the start after a mount, and the pinned trees |
//!
//! Locks are taken in this order: a file's `creation`, a file's `layout`, its state, the accounts, the pins.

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
mod index;
mod load;
mod ownership;
mod pins;
mod policy;
mod readers;
mod report;
mod rules;
#[cfg(test)]
mod tests;
mod tiers;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use accounts::Admission;
use accounts::{Account, SpaceAccounts};
pub use block::{BLOCK_BYTES, Block, BlockIndex, Digest, block_count, blocks_of, file_hash, runs_of};
pub use disk::Tier;
use disk::{Disk, Disks, FileId};
pub use encryption::EncryptionKey;
use entries::Entries;
pub use entries::EvictionGuard;
use entry::EntryOptions;
pub use entry::{Condition, EntryHandle, ExpectedDigests};
use evictor::Evictor;
use file::BlockState;
pub use file::{CacheKey, Stamp, read_range};
pub use filesystem::network_filesystem;
use fill::Filler;
pub use folder::{FORMAT_FILE, OwnedFolder};
use index::CacheIndex;
use load::Loader;
use ownership::Ownership;
pub use ownership::Placement;
pub use pins::{Pin, PinScope, Pins};
pub use policy::Eviction;
pub use report::{CacheStats, CacheTotals, DiskReport, Evicted, Residency};
pub use rules::Rule;
use rules::Rules;
#[cfg(test)]
pub use tests::audit;
use tiers::TierMover;

use crate::catalog::{self, Catalog};
use crate::clock::Timestamp;
use crate::ledger::Ledger;
use crate::paths;
use crate::runtime::{Blocking, Pool, spawn_thread};
use crate::store::{Object, ObjectVersion, Principal};
use crate::sync::Latch;

pub const MAX_DISKS: usize = 64;
pub const MAX_RULES: usize = 1000;
const MAX_CACHED_FILE_BYTES: u64 = 16 << 40;
const DISK_BLOCK_BYTES: u64 = 4096;
/// A file's inode, directory entry and rows in the index.
const FILE_OVERHEAD_BYTES: u64 = 1024;
/// Most caches load within this, and so are within their limits before they serve.
const WAIT_FOR_LOAD_AT_START: Duration = Duration::from_millis(200);
const USAGE_ROWS_PER_WRITE: usize = 1000;
const FILES_PER_PAGE: usize = 100;

fn allocated(bytes: u64) -> u64 {
    bytes.div_ceil(DISK_BLOCK_BYTES).saturating_mul(DISK_BLOCK_BYTES)
}

/// What a whole file of this size counts against the limit.
pub fn footprint(size: u64) -> u64 {
    if size == 0 { 0 } else { allocated(size).saturating_add(FILE_OVERHEAD_BYTES) }
}

/// When a cached block is compared with its digest.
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
    pub max_files: usize,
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
    entries: Arc<Entries>,
    loader: Loader,
    filler: Filler,
    evictor: Arc<Evictor>,
    tiers: Arc<TierMover>,
    ownership: Arc<Ownership>,
    pins: Arc<Pins>,
    rules: Arc<Rules>,
    expected_digests: Option<Arc<dyn ExpectedDigests>>,
    verify: Verify,
    max_files: usize,
}

impl Cache {
    /// Starts to load what an earlier mount has left, and waits only a moment for that.
    pub fn open(
        io: &Blocking,
        settings: CacheSettings,
        index: Arc<Catalog>,
        pins: Pins,
        ledger: Arc<Ledger>,
    ) -> Arc<Self> {
        let CacheSettings { disks, rules, eviction, verify, max_files, expected_digests, principals } = settings;
        let rules = Arc::new(Rules::new(rules));
        let pins = Arc::new(pins);
        let sizes: Vec<DiskSize> = disks.iter().map(|disk| disk.size).collect();
        let disks = Disks::new(disks.into_iter().map(|disk| Disk::new(disk.folder, disk.tier)).collect());
        let index = CacheIndex::open(io, index, principals, disks.next_file_id());
        let entries = Entries::new(disks, index, SpaceAccounts::new(sizes.len(), rules.clone(), eviction, max_files));
        let swept = Arc::new(Latch::default());
        let tiers = TierMover::new(entries.clone(), ledger, swept.clone());
        let ownership = Ownership::new(entries.clone());
        let evictor = Evictor::new(entries.clone(), tiers.clone(), ownership.clone());
        let cache = Arc::new(Self {
            loader: Loader::new(entries.clone(), rules.clone(), pins.clone()),
            filler: Filler::new(entries.clone(), evictor.clone(), ownership.clone(), pins.clone()),
            entries,
            evictor,
            tiers,
            ownership,
            pins,
            rules,
            expected_digests,
            verify,
            max_files,
        });

        let (is_starting, started) = std::sync::mpsc::channel::<()>();
        let starting = cache.clone();
        spawn_thread(move |io| {
            starting.loader.run(io, &sizes);
            swept.open();
            starting.enforce_limits(io);
            drop(is_starting);
        });
        let _ = io.run(|| started.recv_timeout(WAIT_FOR_LOAD_AT_START));
        cache
    }

    pub fn close(&self, io: &Blocking) {
        self.tiers.record_demotions(io);
        self.save_usage(io);
        for disk in self.entries.disks.indexes() {
            io.run(|| self.entries.disks.get(disk).folder.restore_format_file());
        }
    }

    /// The entry of an object, cached or not, for work that does not count as a use of it.
    pub async fn entry(&self, object: &Object) -> EntryHandle {
        let address = object.address();
        let key = CacheKey::new(&address, &object.version);
        self.load_entry(key).await;
        self.loaded_entry(key, address, &object.version)
    }

    /// The same, for a caller that may block.
    pub fn entry_at(&self, io: &Blocking, address: String, version: &ObjectVersion) -> EntryHandle {
        let key = CacheKey::new(&address, version);
        if !self.entries.loaded.is_open() && !self.loader.load_early(io, key) {
            self.entries.loaded.wait_blocking(io);
        }
        self.loaded_entry(key, address, version)
    }

    /// The entry of an object, for a reader. Its use is counted here, because passthrough reads are never seen.
    pub async fn open_for_reader(&self, object: &Object) -> OpenedEntry {
        let address = object.address();
        let key = CacheKey::new(&address, &object.version);
        self.load_entry(key).await;
        let class = self.rules.class_of(&address);
        let now = Timestamp::now().0;
        let mut accounts = self.entries.accounts();
        accounts.record_open(key, now);
        let file = accounts.add_guard(key, object.version.size, class, now);
        let before = accounts.update(key, |account| {
            account.usage.last_used = now;
            account.usage.uses = account.usage.uses.saturating_add(1);
            account.opens += 1;
            (std::mem::take(&mut account.is_prefetched), account.disk)
        });
        drop(accounts);
        let (was_prefetched, disk) = before.unwrap_or_default();
        if was_prefetched {
            self.stats().prefetched_and_opened_bytes.add(file.state().present_bytes(file.size));
        }
        if disk.is_some_and(|disk| self.entries.disks.get(disk).tier == Tier::Warm) {
            self.tiers.request_promotion(key);
        }
        let guard = self.entries.own_guard(key, file, true);
        let options = self.options_for(class, &object.version);
        OpenedEntry { entry: EntryHandle::new(guard, address, object.version.clone(), options), was_prefetched }
    }

    /// Returns once the accounts know whether this entry is cached.
    async fn load_entry(&self, key: CacheKey) {
        if !self.entries.loaded.is_open() && !Pool::Cache.run(|io| self.loader.load_early(io, key)).await {
            self.entries.loaded.wait().await;
        }
    }

    fn loaded_entry(&self, key: CacheKey, address: String, version: &ObjectVersion) -> EntryHandle {
        let class = self.rules.class_of(&address);
        let file = self.entries.accounts().add_guard(key, version.size, class, Timestamp::now().0);
        let guard = self.entries.own_guard(key, file, false);
        EntryHandle::new(guard, address, version.clone(), self.options_for(class, version))
    }

    fn options_for(&self, class: rules::Class, version: &ObjectVersion) -> EntryOptions {
        EntryOptions {
            is_cacheable: version.size <= MAX_CACHED_FILE_BYTES && !self.rules.get(class).never_cache,
            checks_every_read: self.checks_every_read(),
            expected_digests: self.expected_digests.clone(),
        }
    }

    /// For a job that must keep a cached or open entry until it ends. The entry then counts as just used.
    pub async fn guard(&self, key: CacheKey) -> Option<EvictionGuard> {
        self.entries.loaded.wait().await;
        let guard = self.entries.guard_if(key, |_| true)?;
        let mut accounts = self.entries.accounts();
        accounts.update(key, |account| account.is_invalidated = false);
        accounts.touch(key, Timestamp::now().0);
        drop(accounts);
        Some(guard)
    }

    /// False if the block was not admitted or could not be written. One caller at a time for each block.
    pub fn insert_block(&self, io: &Blocking, entry: &EntryHandle, block: &Block, admission: Admission) -> bool {
        self.filler.insert_block(io, entry, block, admission)
    }

    /// Caches a file that has just been uploaded as `object`, with no download. `detach` must take away its old name.
    pub fn adopt(&self, io: &Blocking, object: &Object, path: &Path, digests: &[Digest], detach: impl FnOnce()) {
        let entry = self.entry_at(io, object.address(), &object.version);
        let has_shown_right = entry.path().is_none() || entry.digests(io).is_some_and(|cached| cached == digests);
        if has_shown_right {
            entry.add_reader(io, object.store.principal());
        }
        self.filler.insert_file(io, &entry, path, digests, BlockState::Checked, detach);
    }

    /// Follows a copy inside the store, so that a rename costs no download.
    pub fn rekey(&self, io: &Blocking, old: &Object, new: &Object) {
        let disks = &self.entries.disks;
        self.entries.loaded.wait_blocking(io);
        let from = self.entry_at(io, old.address(), &old.version);
        let to = self.entry_at(io, new.address(), &new.version);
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
        self.invalidate(io, from.key());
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
    pub fn invalidate(&self, io: &Blocking, key: CacheKey) {
        self.entries.loaded.wait_blocking(io);
        // If this is the only guard, dropping it removes the file.
        if let Some(_guard) = self.entries.guard_if(key, |_| true) {
            self.entries.accounts().update(key, |account| account.is_invalidated = true);
        }
    }

    /// Evicts every version of every file at or below an address, but for pinned ones.
    pub fn evict_tree(&self, io: &Blocking, tree: &str, evicted: &mut Evicted) -> catalog::Result<()> {
        self.entries.loaded.wait_blocking(io);
        // Files that are cached meanwhile come later in the index, and could keep this going for ever.
        let first_new = self.entries.disks.next_file_id();
        for row in self.entries.index.rows(io, FileId(0)) {
            let (id, row) = row?;
            if id >= first_new {
                break;
            }
            if !paths::is_within(&row.address, tree) {
                continue;
            }
            let key = row.key();
            let Some(residency) = self.loaded_residency(key) else { continue };
            if self.pins.scope_of(&row.address) != PinScope::Nothing {
                evicted.pinned_files += 1;
                continue;
            }
            self.invalidate(io, key);
            if self.loaded_residency(key).is_some() {
                evicted.open_files += 1;
            } else {
                evicted.files += 1;
                evicted.bytes += residency.bytes;
            }
        }
        Ok(())
    }

    pub fn pins(&self) -> &Arc<Pins> {
        &self.pins
    }

    pub fn pin(&self, io: &Blocking, addresses: &[String], pin: Pin) -> catalog::Result<()> {
        self.pins.add(io, addresses, pin)?;
        self.apply_pins(io)
    }

    /// Returns how many pins were removed.
    pub fn unpin_where(&self, io: &Blocking, is_unwanted: impl Fn(&str, &Pin) -> bool) -> catalog::Result<usize> {
        let removed = self.pins.remove_where(io, is_unwanted)?;
        if removed > 0 {
            self.apply_pins(io)?;
        }
        Ok(removed)
    }

    /// With no tree, it ends the export to `folder`.
    pub fn set_export(&self, io: &Blocking, folder: &str, tree: Option<String>) -> catalog::Result<()> {
        self.pins.set_export(io, folder, tree)?;
        self.apply_pins(io)
    }

    fn apply_pins(&self, io: &Blocking) -> catalog::Result<()> {
        self.entries.loaded.wait_blocking(io);
        for row in self.entries.index.rows(io, FileId(0)) {
            let (_, row) = row?;
            // The pins are read under the accounts' lock, so an older answer never replaces a newer one.
            self.entries.accounts().update(row.key(), |account| account.pin = self.pins.scope_of(&row.address));
        }
        Ok(())
    }

    pub fn set_placement(&self, io: &Blocking, placement: Arc<dyn Placement>) {
        self.ownership.set_placement(io, placement);
    }

    /// Frees the foreign blocks of a file that nobody is using, if it also has some that this node owns.
    pub fn drop_foreign_blocks(&self, io: &Blocking, key: CacheKey) {
        self.entries.loaded.wait_blocking(io);
        let is_wanted = |account: &Account| account.has_foreign_blocks && account.guards == 0 && !account.is_pinned();
        if let Some(guard) = self.entries.guard_if(key, is_wanted) {
            self.ownership.trim(io, &guard);
        }
    }

    /// Lowers each disk's capacity to what its filesystem can give, and evicts down to that and to the quotas.
    pub fn enforce_limits(&self, io: &Blocking) {
        self.entries.loaded.wait_blocking(io);
        for index in self.entries.disks.indexes() {
            let disk = self.entries.disks.get(index);
            let filesystem = io.run(|| disk.folder.space()).inspect_err(|error| disk.record_error(error));
            let mut accounts = self.entries.accounts();
            accounts.fit_to_filesystem(index, filesystem.unwrap_or_default());
            if !disk.has_failed() {
                continue;
            }
            accounts.close_disk(index);
            let is_on_disk = |account: &Account| account.disk == Some(index);
            let lost = if accounts.space(index).used > 0 { accounts.keys_where(is_on_disk) } else { Vec::new() };
            drop(accounts);
            for guard in lost.into_iter().filter_map(|key| self.entries.guard_if(key, is_on_disk)) {
                guard.remove_file_if(io, is_on_disk);
            }
        }
        self.evictor.evict_excess(io);
    }

    pub fn promote_opened_files(&self, io: &Blocking) {
        self.evictor.promote_opened_files(io);
    }

    /// Ends the pins that have expired, and drops the files that are past their rule's maximum age.
    pub fn expire(&self, io: &Blocking, now: Timestamp) {
        if let Err(error) = self.unpin_where(io, |_, pin| pin.expires.is_some_and(|expiry| expiry <= now)) {
            tracing::warn!(%error, "cannot remove expired pins");
        }
        if self.rules.classes().all(|class| self.rules.get(class).max_age.is_none()) {
            return;
        }
        let too_old = self.entries.accounts().keys_where(|account| {
            let age = now.since(Timestamp(account.usage.admitted));
            let is_too_old = self.rules.get(account.class).max_age.is_some_and(|max_age| age > max_age);
            is_too_old && account.disk.is_some() && account.pin == PinScope::Nothing
        });
        for key in too_old {
            self.invalidate(io, key);
        }
    }

    pub fn record_demotions(&self, io: &Blocking) {
        self.tiers.record_demotions(io);
    }

    /// Writes down when files were last opened, so that the next mount evicts in the same order.
    pub fn save_usage(&self, io: &Blocking) {
        let keys = Vec::from_iter(self.entries.accounts().take_unsaved_usage());
        let usage_of = |key: &CacheKey| {
            let (file, usage) =
                self.entries.accounts().get(*key).map(|account| (account.file.clone(), account.usage))?;
            let location = file.state().location()?;
            Some((location.id, usage))
        };
        for keys in keys.chunks(USAGE_ROWS_PER_WRITE) {
            self.entries.index.save_usage(io, keys.iter().filter_map(usage_of));
        }
    }

    /// `None` if nothing of it is cached.
    pub async fn residency(&self, key: CacheKey) -> Option<Residency> {
        self.entries.loaded.wait().await;
        self.loaded_residency(key)
    }

    fn loaded_residency(&self, key: CacheKey) -> Option<Residency> {
        let accounts = self.entries.accounts();
        let account = accounts.get(key)?;
        let file = account.file.clone();
        let residency = Residency {
            bytes: 0,
            tier: self.entries.disks.get(account.disk?).tier,
            pinned: account.is_pinned(),
            cached_at: Timestamp(account.usage.admitted),
            last_opened: (account.usage.uses > 0).then_some(Timestamp(account.usage.last_used)),
        };
        drop(accounts);
        let bytes = file.state().present_bytes(file.size);
        Some(Residency { bytes, ..residency })
    }

    pub async fn totals(&self) -> CacheTotals {
        self.entries.loaded.wait().await;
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
            }
        };
        let disks = self.entries.disks.indexes().map(report).collect();
        CacheTotals { disks, files: accounts.files() }
    }

    /// What could be cached if everything that is not pinned were evicted.
    pub async fn unpinned_capacity(&self) -> u64 {
        self.entries.loaded.wait().await;
        let accounts = self.entries.accounts();
        let capacity: u64 = self.entries.disks.indexes().map(|disk| accounts.space(disk).capacity).sum();
        capacity.saturating_sub(accounts.pinned_bytes())
    }

    /// What could be cached with no eviction. It is zero while the cache is still loading.
    pub fn free_bytes(&self) -> u64 {
        let accounts = self.entries.accounts();
        let spaces = self.entries.disks.indexes().map(|disk| accounts.space(disk));
        spaces.map(|space| space.capacity.saturating_sub(space.used)).sum()
    }

    /// Some of the cached files, in the order that they were cached in.
    pub fn files_from(&self, io: &Blocking, position: u64) -> catalog::Result<Vec<ListedEntry>> {
        let rows = self.entries.index.rows(io, FileId(position)).take(FILES_PER_PAGE);
        rows.map(|row| row.map(|(id, row)| ListedEntry { position: id.0, address: row.address, version: row.version }))
            .collect()
    }

    /// The tree whose quota an object counts against, and that quota.
    pub fn quota_over(&self, object: &Object) -> Option<(&str, u64)> {
        let rule = self.rules.get(self.rules.class_of(&object.address()));
        Some((&rule.tree, rule.quota_bytes?))
    }

    pub fn max_files(&self) -> usize {
        self.max_files
    }

    pub fn checks_every_read(&self) -> bool {
        self.verify == Verify::Always
    }

    pub fn stats(&self) -> &CacheStats {
        &self.entries.stats
    }
}
