//! The entries of the cache, and their way between the index and memory.

use std::sync::Arc;

use super::account::Account;
use super::accounts::SpaceAccounts;
use super::disk::{DiskIndex, Disks, FileId};
use super::file::{CacheKey, CachedFile, EntryName};
use super::guard::EvictionGuard;
use super::holds::Holds;
use super::index::{CacheIndex, Place, Saved};
use super::pins::Pins;
use super::policy::Policy;
use super::report::CacheStats;
use super::restore::restore;
use super::rules::Rules;
use super::working_set::{Interest, WorkingSet};
use crate::catalog;
use crate::runtime::{Blocking, Pool};
use crate::sync::{Mutex, MutexGuard};

pub const ENTRIES_PER_WRITE: usize = 256;
/// How many entries a caller sends back to the index when it finds their shard full. Its own work waits meanwhile.
const UNLOADS_PER_LOAD: usize = 32;

/// The records of what is cached: the files on the disks, their rows in the index, the working set, and the sums.
///
/// - An entry in the working set is the truth, and its row may lag. It leaves only once the row has caught up.
/// - The sums count an entry in the working set by its account, and any other by its row.
/// - Space is reserved before a byte is written, and given back only after the file has been unlinked. So the sums
///   never show less than the disks hold, but for what a crash has left until it is swept.
pub struct Entries {
    pub disks: Disks,
    pub index: CacheIndex,
    pub working_set: WorkingSet,
    pub rules: Arc<Rules>,
    pub policy: &'static dyn Policy,
    pub pins: Arc<Pins>,
    pub holds: Arc<Holds>,
    pub stats: CacheStats,
    /// Files that a search had set aside as open, for the next search to put back.
    pub closed_at_front: Mutex<Vec<(Place, CacheKey)>>,
    accounts: Mutex<SpaceAccounts>,
}

impl Entries {
    /// The sums start from the index's totals, so no row of a file is read.
    pub fn new(io: &Blocking, disks: Disks, index: CacheIndex, pins: Arc<Pins>, working_set_limit: usize) -> Arc<Self> {
        let rules = index.filer().rules.clone();
        let mut accounts = SpaceAccounts::new(disks.indexes().count(), rules.clone());
        for (of, totals) in index.writer(io).totals() {
            disks.record_used_id(totals.highest_id);
            if let Some(disk) = disks.with_folder(of.folder_id).filter(|_| totals.files > 0) {
                // A rule that is gone gets a class too, since it may come back before its files have been refiled.
                accounts.restore(disk, rules.find_or_add(of.rule), &totals);
            }
        }
        Arc::new(Self {
            disks,
            policy: index.filer().policy,
            index,
            working_set: WorkingSet::new(working_set_limit),
            rules,
            pins,
            holds: Arc::default(),
            stats: CacheStats::default(),
            closed_at_front: Mutex::default(),
            accounts: Mutex::new(accounts),
        })
    }

    pub fn accounts(&self) -> MutexGuard<'_, SpaceAccounts> {
        self.accounts.lock()
    }

    /// Changes an entry's account, and the sums with it.
    pub fn update<T>(&self, file: &CachedFile, change: impl FnOnce(&mut Account) -> T) -> T {
        self.accounts().update(&mut file.account(), change)
    }

    /// Gives back as many of an entry's bytes as `freed` says.
    pub fn shrink(&self, file: &CachedFile, freed: impl FnOnce(&mut Account) -> u64) {
        let mut accounts = self.accounts();
        let (disk, bytes) = accounts.update(&mut file.account(), |account| {
            let bytes = freed(account);
            account.bytes -= bytes;
            (account.disk, bytes)
        });
        if let Some(disk) = disk {
            accounts.unreserve(disk, bytes);
        }
    }

    /// Makes an entry's account show the pins as they are.
    pub fn apply_pins(&self, file: &CachedFile) {
        let is_up_to_date = file.account().pin == self.pins.scope_of(&file.address);
        if !is_up_to_date {
            // The pins are read again under the lock, so an older answer never replaces a newer one.
            self.update(file, |account| account.pin = self.pins.scope_of(&file.address));
        }
    }

    /// Makes the accounts of the working set show the rules as they are. Any other entry follows them as it enters.
    pub fn apply_rules(self: &Arc<Self>, io: &Blocking) {
        for file in self.working_set.shards().flat_map(|shard| self.working_set.all_in(shard)) {
            let class = self.rules.class_of(&file.address);
            let must_go = self.rules.get(class).never_cache;
            if !must_go && file.account().class == class {
                continue;
            }
            // This waits for an entry that is being restored, which counts on its class staying the same.
            let guard = self.guard_blocking(io, file.name());
            self.update(guard.file(), |account| account.class = class);
            if must_go {
                guard.invalidate();
            }
        }
    }

    /// Whether a pin or a hold stands in the way of an entry's eviction.
    pub fn is_kept(&self, account: &Account) -> bool {
        account.is_pinned() || self.holds.any_lasts(&account.holds)
    }

    /// Takes over bytes that are counted as used, and that no account has.
    pub fn own_reservation(&self, disk: DiskIndex, bytes: u64) -> Reservation<'_> {
        Reservation { entries: self, disk, bytes }
    }

    /// A guard on an entry, cached or not. It waits for the index only if the entry is not in the working set.
    pub async fn guard(self: &Arc<Self>, name: EntryName<'_>, interest: Interest) -> EvictionGuard {
        let guard = self.unrestored_guard(name, interest);
        if !guard.file().is_restored() {
            Pool::Cache.run(|io| self.load(io, guard.file())).await;
        }
        guard
    }

    /// The same, for a caller that may block, and that is no reader.
    pub fn guard_blocking(self: &Arc<Self>, io: &Blocking, name: EntryName<'_>) -> EvictionGuard {
        let guard = self.unrestored_guard(name, Interest::Passing);
        if !guard.file().is_restored() {
            self.load(io, guard.file());
        }
        guard
    }

    /// The same, if nobody else has a guard on the entry.
    pub fn only_guard(self: &Arc<Self>, io: &Blocking, name: EntryName<'_>) -> Option<EvictionGuard> {
        let guard = self.guard_blocking(io, name);
        let is_only = guard.file().account().guards == 1;
        is_only.then_some(guard)
    }

    /// A guard on the entry that has a file with this id. `None` if the index knows of none.
    pub fn guard_by_id(self: &Arc<Self>, io: &Blocking, id: FileId) -> catalog::Result<Option<EvictionGuard>> {
        Ok(self.index.file(io, id)?.map(|row| self.guard_blocking(io, row.name())))
    }

    /// The entry is in the working set, with this guard, before its row is read. So nobody can change the row
    /// meanwhile.
    fn unrestored_guard(self: &Arc<Self>, name: EntryName<'_>, interest: Interest) -> EvictionGuard {
        let new = || CachedFile::new(name, self.rules.class_of(name.address));
        EvictionGuard::own(self.clone(), self.working_set.add_guard(name.key, interest, new))
    }

    fn load(&self, io: &Blocking, file: &CachedFile) {
        io.run(|| file.restored.get_or_init(|| restore(io, self, file)));
        let shard = self.working_set.shard_of(file.key);
        if self.working_set.is_full(shard) {
            self.unload(io, &self.working_set.surplus(shard, UNLOADS_PER_LOAD));
        }
    }

    /// Makes room in the working set, so that opens need not.
    pub fn unload_surplus(&self, io: &Blocking) {
        let shards = self.working_set.shards();
        let surplus: Vec<_> = shards.flat_map(|shard| self.working_set.surplus(shard, usize::MAX)).collect();
        for files in surplus.chunks(ENTRIES_PER_WRITE) {
            self.unload(io, files);
        }
    }

    /// Saves entries, and takes those that nobody has come for meanwhile out of the working set.
    pub fn unload(&self, io: &Blocking, files: &[Arc<CachedFile>]) {
        if files.is_empty() {
            return;
        }
        // It is held to the end, so that no entry leaves in the middle of somebody else's `save`.
        let mut writer = self.index.writer(io);
        let is_saved = writer.save(files).is_ok();
        for file in files {
            self.working_set.remove_if(file, |state, account| {
                let wanted = self.index.filer().row_for(file, state, account);
                // An index that takes no writes must not make every file that is read stay in memory.
                wanted == account.saved || (!is_saved && account.saved.will_do_for(&wanted))
            });
        }
    }

    /// Brings the rows of the whole working set up to date.
    pub fn save_all(&self, io: &Blocking) -> catalog::Result<()> {
        for shard in self.working_set.shards() {
            let mut files = self.working_set.all_in(shard);
            files.retain(|file| self.is_unsaved(file));
            for files in files.chunks(ENTRIES_PER_WRITE) {
                self.index.writer(io).save(files)?;
            }
        }
        Ok(())
    }

    pub fn is_unsaved(&self, file: &CachedFile) -> bool {
        let state = file.state();
        let account = file.account();
        account.saved != Saved::Unknown && account.saved != self.index.filer().row_for(file, &state, &account)
    }
}

/// Bytes that are set aside on a disk. Those that have not been handed to an account go back when it is dropped.
pub struct Reservation<'a> {
    entries: &'a Entries,
    pub disk: DiskIndex,
    pub bytes: u64,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.entries.accounts().unreserve(self.disk, self.bytes);
        }
    }
}
