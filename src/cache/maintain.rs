//! Background work: the free-space floor, expiry, promotion, and files that a crash left behind.

use std::sync::Arc;
use std::time::Duration;

use super::Cache;
use super::disk::{DiskIndex, FileId};
use super::pins::PinScope;
use crate::clock::{Instant, Timestamp};

const EXPIRE_EVERY: Duration = Duration::from_secs(1);
const SAVE_USAGE_EVERY: Duration = Duration::from_secs(30);

pub struct Timers {
    expired: Instant,
    saved_usage: Instant,
}

impl Default for Timers {
    fn default() -> Self {
        Self { expired: Instant::now(), saved_usage: Instant::now() }
    }
}

impl Cache {
    /// Lowers each disk's capacity to what its filesystem can give, and evicts down to it.
    pub fn keep_floor(self: &Arc<Self>) {
        for index in self.disk_indexes() {
            let disk = self.disk(index);
            let space = disk.folder.space().inspect_err(|error| disk.record_error(error)).unwrap_or_default();
            let mut accounts = self.accounts.lock();
            let account = accounts.disk(index);
            account.fit_to(space);
            if disk.has_failed() {
                account.capacity = 0;
            }
            if disk.has_failed() && account.used > 0 {
                let lost = accounts.keys_where(|slot| slot.disk == Some(index));
                drop(accounts);
                for claim in lost.into_iter().filter_map(|key| self.claim_cached(key)) {
                    self.empty(claim.key, &claim.file, |slot| slot.disk == Some(index));
                }
            }
        }
        let excess = || self.accounts.lock().excess();
        while let Some((victim, may_demote)) = excess() {
            self.displace(victim, may_demote);
        }
    }

    /// Blocks. Call it several times a second.
    pub fn maintain(self: &Arc<Self>, timers: &mut Timers) {
        self.keep_floor();
        let wanted = std::mem::take(&mut *self.promotions.lock());
        for key in wanted {
            let in_use = self.accounts.lock().slot(key).map(|slot| slot.claims > 0);
            match in_use {
                Some(true) => drop(self.promotions.lock().insert(key)),
                _ => self.claim_cached(key).iter().for_each(|claim| self.promote(claim)),
            }
        }
        if timers.expired.elapsed() >= EXPIRE_EVERY {
            timers.expired = Instant::now();
            self.expire(Timestamp::now());
            self.record_demotions();
        }
        if timers.saved_usage.elapsed() >= SAVE_USAGE_EVERY {
            timers.saved_usage = Instant::now();
            self.save_usage();
        }
    }

    fn expire(self: &Arc<Self>, now: Timestamp) {
        if let Err(error) = self.unpin_where(|_, pin| pin.expires.is_some_and(|expiry| expiry <= now)) {
            tracing::warn!(%error, "cannot remove expired pins");
        }
        if self.rules.classes().any(|class| self.rules.get(class).max_age.is_some()) {
            let too_old = self.accounts.lock().keys_where(|slot| {
                let age = now.since(Timestamp(slot.usage.admitted));
                slot.disk.is_some()
                    && slot.pinned == PinScope::Nothing
                    && self.rules.get(slot.class).max_age.is_some_and(|max| age > max)
            });
            too_old.into_iter().for_each(|key| self.forget(key));
        }
    }

    /// Removes files from earlier mounts that the index does not know. `known` is in order.
    pub(super) fn sweep(&self, known: &[(FileId, DiskIndex)], first_new: FileId) {
        for (index, disk) in self.disk_indexes().zip(&self.disks) {
            // A move that was cut short leaves a copy with a known id on another disk.
            let is_stray = |id: &FileId| *id < first_new && known.binary_search(&(*id, index)).is_err();
            disk.file_ids().filter(is_stray).for_each(|id| disk.remove(id));
        }
    }
}
