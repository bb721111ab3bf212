//! Reserving space, and evicting to get it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLockReadGuard;

use super::accounts::{Admission, Need, Slot, Verdict};
use super::disk::{DiskIndex, Tier};
use super::entry::{EntryHandle, EvictionGuard};
use super::file::{CacheKey, CachedFile, Location};
use super::{Cache, FILE_OVERHEAD_BYTES, footprint};
use crate::clock::Timestamp;
use crate::runtime::legacy_blocking;

/// Behind a long demotion, a reader's block goes through memory instead.
const READER_PATIENCE: Duration = Duration::from_millis(500);

/// Bytes set aside on a disk. They go back on drop, unless they were handed to a slot.
pub struct Reservation<'a> {
    cache: &'a Cache,
    pub disk: DiskIndex,
    pub bytes: u64,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.cache.accounts.lock().disk(self.disk).used -= self.bytes;
        }
    }
}

impl Cache {
    pub(super) fn reserve(self: &Arc<Self>, need: Need) -> Option<Reservation<'_>> {
        let mut making_room = None;
        loop {
            let mut accounts = self.accounts.lock();
            match accounts.judge(need, Timestamp::now().0) {
                Verdict::Fits => {
                    accounts.disk(need.disk).used += need.bytes;
                    return Some(Reservation { cache: self, disk: need.disk, bytes: need.bytes });
                }
                Verdict::Refused if need.admission == Admission::Prefetch => return None,
                // A refusal may only mean that another writer's victim is still leaving the disk.
                Verdict::Evict { .. } | Verdict::Refused if making_room.is_none() => {
                    drop(accounts);
                    let lock = &self.disk(need.disk).making_room;
                    making_room = Some(match need.admission {
                        Admission::Prefetch | Admission::Demand => lock.try_lock_for(READER_PATIENCE)?,
                        Admission::Required | Admission::Share => lock.lock(),
                    });
                }
                Verdict::Evict { victim, may_demote } => {
                    drop(accounts);
                    self.displace(victim, may_demote);
                }
                Verdict::Refused => return None,
            }
        }
    }

    /// The working disks of a tier, in the order that a key prefers them. Each disk comes first
    /// for a share of the keys in proportion to its size.
    pub(super) fn disks_for(&self, key: CacheKey, tier: Tier) -> Vec<DiskIndex> {
        let in_tier = |&disk: &DiskIndex| self.disk(disk).tier == tier && !self.disk(disk).has_failed();
        let mut disks: Vec<DiskIndex> = self.disk_indexes().filter(in_tier).collect();
        if disks.len() > 1 {
            let mut accounts = self.accounts.lock();
            let limits: Vec<u64> = disks.iter().map(|&disk| accounts.disk(disk).limit).collect();
            let mut point = key.spread() % limits.iter().fold(1, |sum: u64, limit| sum.saturating_add(*limit));
            let first = limits.iter().position(|&limit| point.checked_sub(limit).map(|rest| point = rest).is_none());
            disks.rotate_left(first.unwrap_or(0));
        }
        disks
    }

    /// Space for a file that is on no disk yet. Free space in a tier is used before anything in it
    /// is evicted, and a disk that could hold the whole file before one that could not.
    fn place(self: &Arc<Self>, entry: &EntryHandle, need_on: impl Fn(DiskIndex) -> Need) -> Option<Reservation<'_>> {
        let whole = footprint(entry.version.size);
        let room = |disk| {
            let mut accounts = self.accounts.lock();
            let account = accounts.disk(disk);
            (account.used + whole > account.capacity, whole > account.capacity)
        };
        let mut disks = [Tier::Hot, Tier::Warm].map(|tier| self.disks_for(entry.key(), tier)).concat();
        disks.sort_by_cached_key(|&disk| {
            let (is_full, is_too_small) = room(disk);
            (is_too_small, self.disk(disk).tier, is_full)
        });
        disks.into_iter().find_map(|disk| self.reserve(need_on(disk)))
    }

    /// Counts `bytes` more against a held file. The guard keeps the file on that disk.
    pub(super) fn charge<'a>(
        self: &Arc<Self>,
        entry: &'a EntryHandle,
        bytes: u64,
        admission: Admission,
        is_copy: bool,
    ) -> Option<(DiskIndex, RwLockReadGuard<'a, ()>)> {
        let key = entry.key();
        let pinned = self.pins.scope_of(&entry.address);
        let placing = entry.claim.file.placing.lock();
        let (current, owed) = self.accounts.lock().update(key, |slot| {
            let drawn = bytes.min(slot.prepaid);
            (slot.pinned, slot.prepaid) = (pinned, slot.prepaid - drawn);
            (slot.disk, bytes - drawn)
        })?;
        let _placing = current.is_none().then_some(placing);
        // A file that must be whole takes all of its space now, while it can still choose a disk.
        let is_whole = current.is_none() && admission == Admission::Required;
        let prepaid = if is_whole { footprint(entry.version.size) - FILE_OVERHEAD_BYTES - bytes } else { 0 };
        let need =
            |disk, bytes| Need { key, disk, bytes, admission, is_copy: is_copy && admission != Admission::Required };
        let mut reservation = match current {
            Some(disk) if self.disk(disk).has_failed() => return None,
            Some(disk) if owed == 0 => Reservation { cache: self, disk, bytes: 0 },
            Some(disk) => self.reserve(need(disk, owed))?,
            None => self.place(entry, |disk| need(disk, bytes + prepaid + FILE_OVERHEAD_BYTES))?,
        };
        let layout = entry.claim.file.layout.read();
        let handed_over = self.accounts.lock().update(key, |slot| {
            if slot.disk != current {
                return false;
            }
            if current.is_none() {
                (slot.disk, slot.usage.admitted, slot.prepaid) = (Some(reservation.disk), Timestamp::now().0, prepaid);
            }
            slot.bytes += std::mem::take(&mut reservation.bytes);
            slot.is_copy |= is_copy;
            true
        })?;
        handed_over.then_some((reservation.disk, layout))
    }

    pub(super) fn record_write<T>(&self, disk: DiskIndex, outcome: io::Result<T>) -> Option<T> {
        if let Err(error) = &outcome {
            tracing::debug!(%error, "a cache write failed; serving from memory");
            self.stats.disk_errors.add(1);
            self.disk(disk).record_error(error);
        } else {
            self.disk(disk).record_success();
        }
        outcome.ok()
    }

    /// A claim on a file that is cached already.
    pub(super) fn claim_cached(self: &Arc<Self>, key: CacheKey) -> Option<EvictionGuard> {
        let file = self.accounts.lock().update(key, |slot| {
            slot.claims += 1;
            slot.file.clone()
        })?;
        Some(EvictionGuard { cache: self.clone(), key, file, is_reader: false })
    }

    /// Gets a file off its disk, unless a reader comes for it first.
    pub(super) fn displace(self: &Arc<Self>, key: CacheKey, may_demote: bool) {
        let Some(claim) = self.claim_cached(key) else { return };
        let is_copy = self.accounts.lock().slot(key).is_some_and(|slot| slot.is_copy);
        let is_dealt_with = if is_copy { self.trim(&claim) } else { may_demote && self.demote(&claim) };
        if !is_dealt_with && self.empty(key, &claim.file, |slot| slot.claims == 1) {
            self.stats.evicted_files.add(1);
        }
    }

    /// Removes a claimed file's bytes, if `allowed`. The file is unlinked, not cut,
    /// because a mapping of it can outlive every handle.
    pub(super) fn empty(&self, key: CacheKey, file: &CachedFile, allowed: impl FnOnce(&Slot) -> bool) -> bool {
        self.empty_with(key, file, allowed, |location| self.disk(location.disk).remove(location.id))
    }

    pub(super) fn empty_with(
        &self,
        key: CacheKey,
        file: &CachedFile,
        allowed: impl FnOnce(&Slot) -> bool,
        remove: impl FnOnce(Location),
    ) -> bool {
        legacy_blocking(|| {
            let layout = file.layout.write();
            let mut state = file.state.lock();
            let taken = self.accounts.lock().update(key, |slot| {
                let disk = slot.disk.filter(|_| allowed(slot))?;
                (slot.disk, slot.prepaid, slot.obsolete, slot.speculative) = (None, 0, false, false);
                slot.is_copy = false;
                Some((disk, std::mem::take(&mut slot.bytes)))
            });
            let Some((disk, bytes)) = taken.flatten() else { return false };
            let leaving = Reservation { cache: self, disk, bytes };
            let old = std::mem::take(&mut *state);
            drop((state, layout));
            if let Some(location) = old.location {
                remove(location);
                self.remove_rows(key, location.id);
            }
            drop((old, leaving));
            true
        })
    }

    pub(super) fn release(&self, claim: &EvictionGuard) {
        let EvictionGuard { key, file, is_reader, .. } = claim;
        let is_last = |slot: &Slot| slot.claims == 1;
        let (last, obsolete) =
            self.accounts.lock_while_loading().slot(*key).map_or((false, false), |slot| (is_last(slot), slot.obsolete));
        if last && obsolete {
            self.empty(*key, file, is_last);
        }
        let mut accounts = self.accounts.lock_while_loading();
        let refund = accounts.update(*key, |slot| {
            (slot.claims, slot.readers) = (slot.claims - 1, slot.readers - u32::from(*is_reader));
            let unused = if slot.claims == 0 { std::mem::take(&mut slot.prepaid) } else { 0 };
            slot.bytes -= unused;
            Some((slot.disk?, unused))
        });
        if let Some((disk, unused)) = refund.flatten() {
            accounts.disk(disk).used -= unused;
        }
    }
}
