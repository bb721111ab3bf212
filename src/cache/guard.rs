//! Keeping an entry in the cache and in memory, and the one way to remove its file.

use std::sync::Arc;

use super::account::Account;
use super::disk::FileLocation;
use super::entries::Entries;
use super::file::{CacheKey, CachedFile};
use super::policy::RecentUses;
use crate::runtime::{Blocking, in_destructor, race_point};
use crate::sync::holds_a_lock;

/// Keeps an entry, or the place for one, from being evicted. It must not be dropped while a lock is held, because the
/// last guard of an invalidated entry removes its file.
pub struct EvictionGuard {
    entries: Arc<Entries>,
    file: Arc<CachedFile>,
    is_reader: bool,
}

impl EvictionGuard {
    /// Takes over a guard that the caller has just counted in the entry's account.
    pub(super) fn own(entries: Arc<Entries>, file: Arc<CachedFile>) -> Self {
        Self { entries, file, is_reader: false }
    }

    /// Makes it count among the entry's `opens`. `account` must be the entry's.
    pub(super) fn count_as_open(&mut self, account: &mut Account) {
        account.opens += 1;
        self.is_reader = true;
    }

    pub(super) fn another(&self) -> Self {
        self.file.account().guards += 1;
        Self::own(self.entries.clone(), self.file.clone())
    }

    pub fn key(&self) -> CacheKey {
        self.file.key
    }

    pub(super) fn file(&self) -> &Arc<CachedFile> {
        &self.file
    }

    pub(super) fn entries(&self) -> &Entries {
        &self.entries
    }

    /// Has the file removed with the entry's last guard, which may be this one.
    pub(super) fn invalidate(&self) {
        let mut account = self.file.account();
        account.is_invalidated = true;
        self.entries.holds.record_loss(std::mem::take(&mut account.holds));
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
        let layout = self.file.layout.exclusive(io);
        let mut state = self.file.state();
        let freed = self.entries.update(&self.file, |account| {
            let disk = account.disk.filter(|_| is_allowed(account))?;
            Some((disk, self.empty(account)))
        });
        let Some((disk, bytes)) = freed else { return false };
        let still_on_disk = self.entries.own_reservation(disk, bytes);
        let location = state.location();
        let closables = state.clear();
        drop(state);
        drop(layout);
        if let Some(location) = location {
            dispose(location);
        }
        // If this fails, the entry stays in memory until a later try succeeds.
        let _ = self.entries.index.writer(io).save([&self.file]);
        // The filesystem frees the space only with the last descriptor.
        drop(closables);
        drop(still_on_disk);
        true
    }

    /// Returns the bytes that the account had.
    fn empty(&self, account: &mut Account) -> u64 {
        if account.is_invalidated {
            account.recent_uses = RecentUses::default();
        } else if account.usage.uses > 0 && self.entries.policy.needs_history() {
            account.recent_uses.record_last_use(account.usage.last_used);
        }
        self.entries.holds.record_loss(std::mem::take(&mut account.holds));
        account.disk = None;
        account.reserved_ahead = 0;
        account.is_invalidated = false;
        account.is_indexed = false;
        account.is_prefetched = false;
        account.has_foreign_blocks = false;
        std::mem::take(&mut account.bytes)
    }

    /// Takes the guard away. False, with nothing changed, if it is the last one and there is work to do first. Deciding
    /// that here, in one step, is what makes one of two last guards the very last.
    fn try_release(&self) -> bool {
        let mut account = self.file.account();
        let is_last = account.guards == 1;
        if is_last && (account.is_doomed() || account.reserved_ahead > 0) {
            return false;
        }
        account.guards -= 1;
        account.opens -= u32::from(self.is_reader);
        if !is_last {
            return true;
        }
        // It had no file to remove, and the next one that it gets must not be.
        account.is_invalidated = false;
        let [place, _] = if std::mem::take(&mut account.is_set_aside) { account.saved.places() } else { [None; 2] };
        let should_leave = account.is_blank();
        drop(account);
        if let Some(place) = place {
            self.entries.closed_at_front.lock().push((place, self.file.key));
        }
        if should_leave {
            self.entries.working_set.remove_if(&self.file, |_, account| account.is_blank());
        }
        true
    }
}

impl Drop for EvictionGuard {
    fn drop(&mut self) {
        debug_assert!(std::thread::panicking() || !holds_a_lock(), "a guard is dropped under a lock");
        race_point("releasing");
        while !self.try_release() {
            let is_doomed = self.file.account().is_doomed();
            if is_doomed {
                in_destructor(|io| self.remove_file_if(io, |account| account.guards == 1 && account.is_doomed()));
            } else {
                self.entries.shrink(&self.file, |account| std::mem::take(&mut account.reserved_ahead));
            }
        }
    }
}
