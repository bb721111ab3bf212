//! Finding space on a disk, and evicting to get it.

use std::sync::Arc;
use std::time::Duration;

use super::accounts::{Admission, Decision, SpaceAccounts, SpaceRequest, Victim};
use super::disk::{DiskIndex, Tier};
use super::entries::{Entries, EvictionGuard, Reservation};
use super::file::CacheKey;
use super::ownership::Ownership;
use super::tiers::TierMover;
use crate::clock::{Instant, Timestamp};
use crate::runtime::Blocking;
use crate::sync::{EventCount, MutexGuard};

/// Behind a long demotion, a reader's block goes through memory instead.
const READER_TIMEOUT: Duration = Duration::from_millis(500);

/// Carries out what the accounts decide.
///
/// Any number of threads evict at once, each its own victim and with no lock held. One that needs no more than they
/// are freeing waits for them instead. That cannot deadlock: only a demotion waits while it evicts, and then for the
/// warm tier, whose evictions wait for nothing.
pub struct Evictor {
    entries: Arc<Entries>,
    tiers: Arc<TierMover>,
    ownership: Arc<Ownership>,
    ended_evictions: EventCount,
}

/// Ends an eviction in the accounts, however the work on it ends.
struct EvictionUnderWay<'a> {
    evictor: &'a Evictor,
    key: CacheKey,
}

impl Drop for EvictionUnderWay<'_> {
    fn drop(&mut self) {
        self.evictor.entries.accounts().end_eviction(self.key);
        self.evictor.ended_evictions.raise();
    }
}

impl Evictor {
    pub fn new(entries: Arc<Entries>, tiers: Arc<TierMover>, ownership: Arc<Ownership>) -> Arc<Self> {
        Arc::new(Self { entries, tiers, ownership, ended_evictions: EventCount::default() })
    }

    /// `None` if the request is refused. The caller must not hold any file's `layout`.
    pub fn reserve(&self, io: &Blocking, request: SpaceRequest) -> Option<Reservation<'_>> {
        self.entries.loaded.wait_blocking(io);
        let timeout = match request.admission {
            Admission::Prefetch | Admission::Demand => READER_TIMEOUT,
            Admission::Required | Admission::Share => Duration::MAX,
        };
        let mut waiting_since = None;
        loop {
            let mut accounts = self.entries.accounts();
            match accounts.admit(request, Timestamp::now().0) {
                Decision::Fits => {
                    accounts.reserve(request.disk, request.bytes);
                    return Some(self.entries.own_reservation(request.disk, request.bytes));
                }
                Decision::Evict(victim) => self.evict(io, accounts, victim),
                Decision::Wait => {
                    let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
                    if !self.wait_for_an_eviction(io, accounts, timeout.checked_sub(waited)?) {
                        return None;
                    }
                }
                Decision::Refuse => return None,
            }
        }
    }

    /// Space for a file that is on no disk yet, and that will take `whole_bytes` once it is complete. Free space in a
    /// tier is used before anything in it is evicted, and a disk that could hold the whole file before one that could
    /// not.
    pub fn reserve_anywhere(
        &self,
        io: &Blocking,
        key: CacheKey,
        whole_bytes: u64,
        request_on: impl Fn(DiskIndex) -> SpaceRequest,
    ) -> Option<Reservation<'_>> {
        self.entries.loaded.wait_blocking(io);
        let mut disks = [Tier::Hot, Tier::Warm].map(|tier| self.disks_for(key, tier)).concat();
        disks.sort_by_cached_key(|disk| {
            let space = self.entries.accounts().space(*disk);
            let is_too_small = whole_bytes > space.capacity;
            let is_full = space.used + whole_bytes > space.capacity;
            (is_too_small, self.entries.disks.get(*disk).tier, is_full)
        });
        disks.into_iter().find_map(|disk| self.reserve(io, request_on(disk)))
    }

    /// Evicts until every disk and every quota is kept, or nothing more can be evicted.
    pub fn evict_excess(&self, io: &Blocking) {
        loop {
            let accounts = self.entries.accounts();
            match accounts.excess() {
                Decision::Evict(victim) => self.evict(io, accounts, victim),
                Decision::Wait => {
                    self.wait_for_an_eviction(io, accounts, Duration::MAX);
                }
                Decision::Fits | Decision::Refuse => return,
            }
        }
    }

    /// Moves the files of the warm tier that have been opened up to the hot one, once they are closed.
    pub fn promote_opened_files(&self, io: &Blocking) {
        for key in self.tiers.take_promotion_requests() {
            let Some(guard) = self.entries.guard_if(key, |account| account.guards == 0) else {
                let is_in_use = self.entries.accounts().get(key).is_some();
                if is_in_use {
                    self.tiers.request_promotion(key);
                }
                continue;
            };
            let location = guard.file().state().location();
            // An export's link would keep the original's space.
            if location.is_some_and(|location| !self.entries.disks.has_other_names(io, location))
                && let Some(space) = self.reserve_in_tier(io, &guard, Tier::Hot, Admission::Demand)
            {
                self.tiers.promote(io, &guard, space);
            }
        }
    }

    /// The count is read before `accounts` is released, so an eviction that they show cannot end unnoticed.
    fn wait_for_an_eviction(&self, io: &Blocking, accounts: MutexGuard<'_, SpaceAccounts>, timeout: Duration) -> bool {
        let seen = self.ended_evictions.get();
        drop(accounts);
        self.ended_evictions.wait_past(io, seen, timeout)
    }

    /// Gets a victim off its disk, unless a reader comes for it first. It was chosen under this same `accounts`.
    pub fn evict(&self, io: &Blocking, mut accounts: MutexGuard<'_, SpaceAccounts>, victim: Victim) {
        let Victim { key, may_demote } = victim;
        let has_foreign_blocks = accounts.get(key).is_some_and(|account| account.has_foreign_blocks);
        let Some(file) = accounts.begin_eviction(key) else { return };
        drop(accounts);
        let _under_way = EvictionUnderWay { evictor: self, key };
        let guard = self.entries.own_guard(key, file, false);
        let is_dealt_with =
            if has_foreign_blocks { self.ownership.trim(io, &guard) } else { may_demote && self.demote(io, &guard) };
        if !is_dealt_with && guard.remove_file_if(io, |account| account.guards == 1) {
            self.entries.stats.evicted_files.add(1);
        }
    }

    fn demote(&self, io: &Blocking, guard: &EvictionGuard) -> bool {
        let space = self.reserve_in_tier(io, guard, Tier::Warm, Admission::Required);
        space.is_some_and(|space| self.tiers.demote(io, guard, space))
    }

    /// Space for a file that is in the other tier.
    fn reserve_in_tier(
        &self,
        io: &Blocking,
        guard: &EvictionGuard,
        tier: Tier,
        admission: Admission,
    ) -> Option<Reservation<'_>> {
        let key = guard.key();
        let accounts = self.entries.accounts();
        let account = accounts.get(key)?;
        if self.entries.disks.get(account.disk?).tier == tier {
            return None;
        }
        let bytes = account.bytes;
        let is_foreign = account.has_foreign_blocks;
        drop(accounts);
        let mut disks = self.disks_for(key, tier).into_iter();
        disks.find_map(|disk| self.reserve(io, SpaceRequest { key, disk, bytes, admission, is_foreign }))
    }

    /// The working disks of a tier, in the order that a key prefers them. Each disk comes first for a share of the
    /// keys in proportion to its size.
    fn disks_for(&self, key: CacheKey, tier: Tier) -> Vec<DiskIndex> {
        let all = &self.entries.disks;
        let is_usable = |disk: &DiskIndex| all.get(*disk).tier == tier && !all.get(*disk).has_failed();
        let mut disks: Vec<DiskIndex> = all.indexes().filter(is_usable).collect();
        if disks.len() > 1 {
            let accounts = self.entries.accounts();
            let limits: Vec<u64> = disks.iter().map(|disk| accounts.space(*disk).limit).collect();
            disks.rotate_left(weighted_choice(key.spread(), &limits));
        }
        disks
    }
}

/// The position that a random number picks, each with a chance in proportion to its weight.
fn weighted_choice(random: u64, weights: &[u64]) -> usize {
    let mut point = random % weights.iter().fold(1, |sum: u64, weight| sum.saturating_add(*weight));
    for (position, weight) in weights.iter().enumerate() {
        if point < *weight {
            return position;
        }
        point -= weight;
    }
    0
}
