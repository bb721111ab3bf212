//! Finding space on a disk, and evicting to get it.

use std::sync::Arc;
use std::time::Duration;

use super::accounts::{Admission, Decision, PendingEviction, Scope, Shortage, SpaceAccounts, SpaceRequest};
use super::disk::{DiskIndex, Tier};
use super::entries::{Entries, Reservation};
use super::file::{CacheKey, CachedFile};
use super::guard::EvictionGuard;
use super::ownership::Ownership;
use super::reconciler::Reconciler;
use super::tiers::TierMover;
use super::victims::{Search, Turn, Victim, Victims};
use crate::clock::{Instant, Timestamp};
use crate::runtime::Blocking;
use crate::sync::{EventCount, MutexGuard};

/// Behind a long demotion, a reader's block goes through memory instead.
const READER_TIMEOUT: Duration = Duration::from_millis(500);
/// How often a job that waits for the reconciler looks for a victim again.
const LOOK_AGAIN_EVERY: Duration = Duration::from_millis(100);

/// What has come of one try at ending a shortage.
enum Relief {
    /// Something has changed, so the shortage may be over.
    Progress,
    /// The search for a victim needs another turn.
    Searching,
    /// Evictions that are under way may be enough. It has the count of those that had ended before.
    Wait(u64),
    NoVictim,
}

/// Carries out what the accounts decide.
///
/// Any number of threads evict at once, each its own victim and with no lock held. One that needs no more than they
/// are freeing waits for them instead. That cannot deadlock: only a demotion waits while it evicts, and then for the
/// warm tier, whose evictions wait for nothing.
pub struct Evictor {
    entries: Arc<Entries>,
    tiers: Arc<TierMover>,
    ownership: Arc<Ownership>,
    reconciler: Arc<Reconciler>,
    pub victims: Victims,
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
    pub fn new(
        entries: Arc<Entries>,
        tiers: Arc<TierMover>,
        ownership: Arc<Ownership>,
        reconciler: Arc<Reconciler>,
    ) -> Arc<Self> {
        let victims = Victims::new(entries.clone());
        Arc::new(Self { entries, tiers, ownership, reconciler, victims, ended_evictions: EventCount::default() })
    }

    /// `None` if the request is refused. The caller must guard `file`, and must not hold any file's `layout`.
    pub fn reserve(&self, io: &Blocking, file: &CachedFile, request: SpaceRequest) -> Option<Reservation<'_>> {
        let is_for_job = request.admission.is_for_job();
        let timeout = if is_for_job { Duration::MAX } else { READER_TIMEOUT };
        let decide = |accounts: &SpaceAccounts| accounts.admit(request, &file.account(), file.size);
        let may_replace =
            |victim: &Victim| self.victims.may_replace(victim, &file.account(), request, Timestamp::now().0);
        let mut waiting_since = None;
        loop {
            let mut accounts = self.entries.accounts();
            let scope = match decide(&accounts) {
                Decision::Fits => {
                    accounts.reserve(request.disk, request.bytes);
                    return Some(self.entries.own_reservation(request.disk, request.bytes));
                }
                Decision::Short(shortage) => shortage.scope,
                Decision::Refuse => return None,
            };
            drop(accounts);
            match self.relieve(io, scope, decide, may_replace) {
                Relief::Progress => {}
                Relief::Searching if is_for_job => {}
                Relief::Wait(seen) if request.admission != Admission::Prefetch => {
                    let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
                    if !self.ended_evictions.wait_past(io, seen, timeout.checked_sub(waited)?) {
                        return None;
                    }
                }
                Relief::Searching | Relief::NoVictim | Relief::Wait(_) => return None,
            }
        }
    }

    /// Until the reconciler has ended, some files may be in no queue that a search looks at. So a job whose own block
    /// is refused everywhere tries again until then.
    pub fn retry_for_job<T>(&self, io: &Blocking, admission: Admission, reserve: impl Fn() -> Option<T>) -> Option<T> {
        loop {
            let may_retry = admission.is_for_job() && self.reconciler.is_running();
            match reserve() {
                None if may_retry => self.reconciler.wait(io, LOOK_AGAIN_EVERY),
                outcome => return outcome,
            }
        }
    }

    /// Evicts one file of a scope, if `decide` then still finds the scope short.
    fn relieve(
        &self,
        io: &Blocking,
        scope: Scope,
        decide: impl Fn(&SpaceAccounts) -> Decision,
        may_replace: impl Fn(&Victim) -> bool,
    ) -> Relief {
        // Read before the search, so an eviction that makes a file look busy cannot end unnoticed.
        let seen = self.ended_evictions.get();
        let mut turn = self.victims.take_turn(io);
        let victim = match self.victims.search(io, &mut turn, scope) {
            Search::Found(victim) => Some(victim).filter(may_replace),
            Search::Nothing => None,
            Search::Unfinished => return Relief::Searching,
        };
        let accounts = self.entries.accounts();
        let shortage = match decide(&accounts) {
            Decision::Short(shortage) if shortage.scope == scope => shortage,
            Decision::Short(_) | Decision::Fits | Decision::Refuse => return Relief::Progress,
        };
        match victim {
            Some(victim) if shortage.being_freed < shortage.bytes => {
                self.evict(io, accounts, turn, &victim, shortage);
                Relief::Progress
            }
            None if shortage.being_freed == 0 => Relief::NoVictim,
            Some(_) | None => Relief::Wait(seen),
        }
    }

    /// Space for a file that is on no disk yet. Free space in a tier is used before anything in it is evicted, and a
    /// disk that could hold the whole file before one that could not.
    pub fn reserve_anywhere(
        &self,
        io: &Blocking,
        file: &CachedFile,
        request_on: impl Fn(DiskIndex) -> SpaceRequest,
    ) -> Option<Reservation<'_>> {
        let whole_bytes = super::footprint(file.size);
        let mut disks = [Tier::Hot, Tier::Warm].map(|tier| self.disks_for(file.key, tier)).concat();
        disks.sort_by_cached_key(|disk| {
            let space = self.entries.accounts().space(*disk);
            let is_too_small = whole_bytes > space.capacity;
            let is_full = space.used + whole_bytes > space.capacity || !space.has_a_free_inode();
            (is_too_small, self.entries.disks.get(*disk).tier, is_full)
        });
        disks.into_iter().find_map(|disk| self.reserve(io, file, request_on(disk)))
    }

    /// Evicts until every disk and every quota is kept, or nothing more can be evicted.
    pub fn evict_excess(&self, io: &Blocking) {
        let Entries { rules, disks, .. } = &*self.entries;
        // While the reconciler runs, a rule may still count the files of a deeper one that is new.
        let quotas = rules.classes().filter(|_| !self.reconciler.is_running()).map(Scope::Quota);
        // The files of a failed disk are forgotten, and not moved to another tier.
        let working_disks = disks.indexes().filter(|disk| !disks.get(*disk).has_failed());
        for scope in quotas.chain(working_disks.map(Scope::Disk)) {
            let decide = |accounts: &SpaceAccounts| accounts.shortage(scope, 0).map_or(Decision::Fits, Decision::Short);
            while decide(&self.entries.accounts()) != Decision::Fits {
                match self.relieve(io, scope, decide, |_| true) {
                    Relief::Progress | Relief::Searching => {}
                    Relief::Wait(seen) => {
                        self.ended_evictions.wait_past(io, seen, Duration::MAX);
                    }
                    Relief::NoVictim => break,
                }
            }
        }
    }

    /// Moves the files of the warm tier that have been opened up to the hot one, once they are closed.
    pub fn promote_opened_files(&self, io: &Blocking) {
        for file in self.tiers.take_promotion_requests() {
            let is_in_use = file.account().guards > 0;
            let Some(guard) = (!is_in_use).then(|| self.entries.only_guard(io, file.name())).flatten() else {
                self.tiers.request_promotion(&file);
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

    /// `shortage` was found under this same `accounts`, so whoever looks next sees what this will free.
    fn evict(
        &self,
        io: &Blocking,
        mut accounts: MutexGuard<'_, SpaceAccounts>,
        turn: Turn<'_>,
        victim: &Victim,
        shortage: Shortage,
    ) {
        let key = victim.file.key;
        accounts.begin_eviction(PendingEviction { key, disk: victim.disk, class: victim.class, bytes: victim.bytes });
        drop(accounts);
        let _under_way = EvictionUnderWay { evictor: self, key };
        let guard = self.entries.only_guard(io, victim.file.name());
        drop(turn);
        if let Some(guard) = guard {
            self.get_off_disk(io, &guard, shortage.may_demote);
        }
    }

    /// Gets a file off its disk, unless a reader comes for it first. The guard must have been its only one.
    pub fn get_off_disk(&self, io: &Blocking, guard: &EvictionGuard, may_demote: bool) {
        let account = guard.file().account();
        if self.entries.is_kept(&account) {
            return;
        }
        let has_foreign_blocks = account.has_foreign_blocks;
        drop(account);
        let is_dealt_with =
            if has_foreign_blocks { self.ownership.trim(io, guard) } else { may_demote && self.demote(io, guard) };
        if !is_dealt_with && guard.remove_file_if(io, |account| account.guards == 1 && !self.entries.is_kept(account)) {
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
        let file = guard.file();
        let account = file.account();
        if self.entries.disks.get(account.disk?).tier == tier {
            return None;
        }
        let bytes = account.bytes;
        let is_foreign = account.has_foreign_blocks;
        drop(account);
        let mut disks = self.disks_for(file.key, tier).into_iter();
        disks.find_map(|disk| self.reserve(io, file, SpaceRequest { disk, bytes, admission, is_foreign }))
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
