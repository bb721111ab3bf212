//! The entries of the cache: their accounts, the guards that keep them, and removing their files.

use std::ops::Range;
use std::sync::Arc;

use super::accounts::{Account, SpaceAccounts};
use super::block::BlockIndex;
use super::disk::{DiskIndex, Disks, FileLocation};
use super::file::{CacheKey, CachedFile};
use super::index::CacheIndex;
use super::report::CacheStats;
use crate::runtime::{Blocking, in_destructor, race_point};
use crate::sync::{Latch, Mutex, MutexGuard, holds_a_lock};

/// The three records of what is cached: the files on the disks, their rows in the index, and the accounts in memory.
///
/// Space is reserved before a byte is written, and given back only after the file has been unlinked. So the accounts
/// never show less than the disks hold.
pub struct Entries {
    pub disks: Disks,
    pub index: CacheIndex,
    pub stats: CacheStats,
    /// Until it opens, the accounts lack files that an earlier mount left, and every disk's capacity is zero.
    pub loaded: Latch,
    accounts: Mutex<SpaceAccounts>,
}

impl Entries {
    pub fn new(disks: Disks, index: CacheIndex, accounts: SpaceAccounts) -> Arc<Self> {
        let stats = CacheStats::default();
        Arc::new(Self { disks, index, stats, loaded: Latch::default(), accounts: Mutex::new(accounts) })
    }

    pub fn accounts(&self) -> MutexGuard<'_, SpaceAccounts> {
        self.accounts.lock()
    }

    /// A guard on an entry that has an account and meets a condition.
    pub fn guard_if(
        self: &Arc<Self>,
        key: CacheKey,
        is_wanted: impl FnOnce(&Account) -> bool,
    ) -> Option<EvictionGuard> {
        let file = self.accounts().update(key, |account| {
            if !is_wanted(account) {
                return None;
            }
            account.guards += 1;
            Some(account.file.clone())
        })??;
        Some(self.own_guard(key, file, false))
    }

    /// Takes over a guard that the caller has just counted in the accounts.
    pub fn own_guard(self: &Arc<Self>, key: CacheKey, file: Arc<CachedFile>, is_reader: bool) -> EvictionGuard {
        EvictionGuard { entries: self.clone(), key, file, is_reader }
    }

    /// Takes over bytes that are counted as used, and that no account has.
    pub fn own_reservation(&self, disk: DiskIndex, bytes: u64) -> Reservation<'_> {
        Reservation { entries: self, disk, bytes }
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

/// Keeps an entry, or the place for one, from being evicted. It must not be dropped while a lock is held, because the
/// last guard of an invalidated entry removes its file.
pub struct EvictionGuard {
    entries: Arc<Entries>,
    key: CacheKey,
    file: Arc<CachedFile>,
    is_reader: bool,
}

impl EvictionGuard {
    pub fn key(&self) -> CacheKey {
        self.key
    }

    pub(super) fn file(&self) -> &CachedFile {
        &self.file
    }

    pub(super) fn entries(&self) -> &Entries {
        &self.entries
    }

    /// A guard stops eviction, but not a failing disk, the `evict` command, or a maximum age.
    pub fn is_still_cached(&self) -> bool {
        self.still_has(0..super::block_count(self.file.size))
    }

    pub fn still_has(&self, blocks: Range<u64>) -> bool {
        let state = self.file.state();
        let has_all = blocks.map(BlockIndex).all(|index| state.has(index));
        has_all && self.entries.accounts().get(self.key).is_some_and(|account| !account.is_invalidated)
    }

    /// Removes the entry's file, if its account meets a condition. The file is unlinked and not cut, because a mapping
    /// of it can outlive every handle. False if nothing was removed.
    pub(super) fn remove_file_if(&self, io: &Blocking, is_allowed: impl FnOnce(&Account) -> bool) -> bool {
        self.take_file_if(io, is_allowed, |location| self.entries.disks.remove(io, location))
    }

    /// The same, where `dispose` must make the file's name go away.
    pub(super) fn take_file_if(
        &self,
        io: &Blocking,
        is_allowed: impl FnOnce(&Account) -> bool,
        dispose: impl FnOnce(FileLocation),
    ) -> bool {
        self.entries.loaded.wait_blocking(io);
        let layout = self.file.layout.exclusive(io);
        let mut state = self.file.state();
        let freed = self.entries.accounts().update(self.key, |account| {
            let disk = account.disk.filter(|_| is_allowed(account))?;
            account.disk = None;
            account.reserved_ahead = 0;
            account.is_invalidated = false;
            account.is_prefetched = false;
            account.has_foreign_blocks = false;
            Some((disk, std::mem::take(&mut account.bytes)))
        });
        let Some((disk, bytes)) = freed.flatten() else { return false };
        let still_on_disk = self.entries.own_reservation(disk, bytes);
        let location = state.location();
        let closables = state.clear();
        drop(state);
        drop(layout);
        if let Some(location) = location {
            dispose(location);
            self.entries.index.remove(io, self.key, location.id);
        }
        // The filesystem frees the space only with the last descriptor.
        drop(closables);
        drop(still_on_disk);
        true
    }
}

impl Drop for EvictionGuard {
    fn drop(&mut self) {
        debug_assert!(std::thread::panicking() || !holds_a_lock(), "a guard is dropped under a lock");
        race_point("releasing");
        while !self.entries.accounts().remove_guard(self.key, self.is_reader) {
            in_destructor(|io| self.remove_file_if(io, |account| account.guards == 1));
        }
    }
}
