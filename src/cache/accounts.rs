//! Space accounting: which entry takes how much of which disk, and which is evicted next. It does no I/O.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::disk::DiskIndex;
use super::file::{CacheKey, CachedFile, FileState};
use super::folder::Space;
use super::pins::PinScope;
use super::policy::{Eviction, EvictionQueue, History, Nanos, Usage};
use super::rules::{Class, Rules};

/// The cache leaves a twentieth of a filesystem free, up to this. Writes land in that gap.
const LARGEST_FLOOR_BYTES: u64 = 10 << 30;
const FLOOR_INODES: i64 = 100;

/// How far a block may go to get space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Nobody has asked for it yet. It takes free space only, or, for a stripe that this node owns, the space of
    /// stripes that other nodes own.
    Prefetch,
    /// A reader wants it. It evicts if the policy agrees.
    Demand,
    /// Its file was asked for by name. It evicts whatever is not open, pinned or of higher priority.
    Required,
    /// Like `Required`, for some of a file's stripes.
    Share,
}

/// What the accounts know of one entry.
pub struct Account {
    pub file: Arc<CachedFile>,
    /// `None` for an entry that has no space, and exists only because somebody guards it.
    pub disk: Option<DiskIndex>,
    pub class: Class,
    pub bytes: u64,
    /// The part of `bytes` that no block uses yet. It is given back when the last guard goes.
    pub reserved_ahead: u64,
    pub usage: Usage,
    /// How many `EvictionGuard`s it has.
    pub guards: u32,
    /// How many of those belong to files that programs have open.
    pub opens: u32,
    pub pin: PinScope,
    /// It holds blocks that other nodes own. Those are evicted before any that this node owns.
    pub has_foreign_blocks: bool,
    /// It was prefetched, and has not been opened since.
    pub is_prefetched: bool,
    /// It is removed when its last guard goes.
    pub is_invalidated: bool,
}

impl Account {
    pub fn new(file: Arc<CachedFile>, class: Class, usage: Usage) -> Self {
        Self {
            file,
            disk: None,
            class,
            bytes: 0,
            reserved_ahead: 0,
            usage,
            guards: 0,
            opens: 0,
            pin: PinScope::Nothing,
            has_foreign_blocks: false,
            is_prefetched: false,
            is_invalidated: false,
        }
    }

    /// Whether a pin keeps all that it holds. A pin on this node's share does not cover foreign blocks.
    pub fn is_pinned(&self) -> bool {
        self.pin.covers(self.has_foreign_blocks)
    }

    fn is_evictable(&self) -> bool {
        self.guards == 0 && !self.is_pinned()
    }

    fn queue_index(&self) -> usize {
        queue_index(self.class, self.has_foreign_blocks)
    }
}

fn queue_index(class: Class, has_foreign_blocks: bool) -> usize {
    2 * usize::from(class.0) + usize::from(has_foreign_blocks)
}

/// The figures of one disk, in bytes.
#[derive(Clone, Copy, Default)]
pub struct DiskSpace {
    /// As configured.
    pub limit: u64,
    /// The limit, less whatever the filesystem cannot give at present.
    pub capacity: u64,
    /// What entries take, and what is reserved: for a write, or for a file that is still being removed.
    pub used: u64,
}

struct DiskAccount {
    space: DiskSpace,
    /// How many more files its filesystem can take.
    spare_inodes: i64,
    queues: Vec<EvictionQueue>,
}

/// A request for space on one disk.
#[derive(Clone, Copy)]
pub struct SpaceRequest {
    pub key: CacheKey,
    pub disk: DiskIndex,
    pub bytes: u64,
    pub admission: Admission,
    pub is_foreign: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Victim {
    pub key: CacheKey,
    /// False if the shortage is one that only removing it ends.
    pub may_demote: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Fits,
    Evict(Victim),
    /// Evictions that are under way may be enough.
    Wait,
    Refuse,
}

/// An eviction that has begun, and whose space may not be free yet.
struct PendingEviction {
    key: CacheKey,
    disk: DiskIndex,
    class: Class,
    bytes: u64,
}

/// The entry at the front of an eviction queue.
struct Candidate<'a> {
    key: CacheKey,
    account: &'a Account,
    queue: &'a EvictionQueue,
}

/// The accounts of all entries and disks.
///
/// - An entry has an account while it has space or a guard, and no longer.
/// - It is in an eviction queue exactly while it has space, no guard and no pin. An eviction begins by guarding its
///   victim, so no two threads ever evict the same one.
/// - `files`, `pinned_bytes` and `class_bytes` are sums over the accounts that have space.
/// - A disk's `used` is at least the sum over its accounts. The rest is reserved.
pub struct SpaceAccounts {
    entries: HashMap<CacheKey, Account>,
    disks: Vec<DiskAccount>,
    class_bytes: Vec<u64>,
    evictions: Vec<PendingEviction>,
    rules: Arc<Rules>,
    history: History,
    max_files: usize,
    files: usize,
    pinned_bytes: u64,
    unsaved_usage: HashSet<CacheKey>,
}

impl SpaceAccounts {
    pub fn new(disks: usize, rules: Arc<Rules>, eviction: Eviction, max_files: usize) -> Self {
        let disk = |_| DiskAccount {
            space: DiskSpace::default(),
            spare_inodes: 0,
            queues: (0..2 * rules.classes().count()).map(|_| EvictionQueue::new(eviction)).collect(),
        };
        Self {
            entries: HashMap::new(),
            disks: (0..disks).map(disk).collect(),
            class_bytes: vec![0; rules.classes().count()],
            evictions: Vec::new(),
            history: History::new(2 * max_files),
            rules,
            max_files,
            files: 0,
            pinned_bytes: 0,
            unsaved_usage: HashSet::new(),
        }
    }

    pub fn get(&self, key: CacheKey) -> Option<&Account> {
        self.entries.get(&key)
    }

    pub fn keys_where(&self, is_wanted: impl Fn(&Account) -> bool) -> Vec<CacheKey> {
        self.entries.iter().filter(|(_, account)| is_wanted(account)).map(|(key, _)| *key).collect()
    }

    pub fn files(&self) -> usize {
        self.files
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.pinned_bytes
    }

    pub fn space(&self, disk: DiskIndex) -> DiskSpace {
        self.disks[disk.position()].space
    }

    pub fn set_limit(&mut self, disk: DiskIndex, limit: u64) {
        self.disks[disk.position()].space.limit = limit;
    }

    /// Lowers a disk's capacity to what its filesystem can give, or raises it back to the limit.
    pub fn fit_to_filesystem(&mut self, disk: DiskIndex, filesystem: Space) {
        let disk = &mut self.disks[disk.position()];
        let floor = LARGEST_FLOOR_BYTES.min(filesystem.total_bytes / 20);
        let available = disk.space.used.saturating_add(filesystem.free_bytes).saturating_sub(floor);
        disk.space.capacity = disk.space.limit.min(available);
        disk.spare_inodes = filesystem.free_inodes.min(1 << 60) as i64 - FLOOR_INODES;
    }

    pub fn close_disk(&mut self, disk: DiskIndex) {
        self.disks[disk.position()].space.capacity = 0;
    }

    pub fn reserve(&mut self, disk: DiskIndex, bytes: u64) {
        self.disks[disk.position()].space.used += bytes;
    }

    pub fn unreserve(&mut self, disk: DiskIndex, bytes: u64) {
        self.disks[disk.position()].space.used -= bytes;
    }

    /// The only way to change an account, so that the queues and the sums always follow. A disk's `used` does not:
    /// it rises when bytes are reserved, and falls when they have left the disk.
    pub fn update<T>(&mut self, key: CacheKey, change: impl FnOnce(&mut Account) -> T) -> Option<T> {
        let account = self.entries.get_mut(&key)?;
        let class = usize::from(account.class.0);
        if let Some(disk) = account.disk {
            let disk = &mut self.disks[disk.position()];
            self.files -= 1;
            self.class_bytes[class] -= account.bytes;
            disk.spare_inodes += 1;
            if account.is_pinned() {
                self.pinned_bytes -= account.bytes;
            }
            if account.is_evictable() {
                disk.queues[account.queue_index()].remove(key.0, &account.usage);
            }
        }
        let outcome = change(account);
        debug_assert!(account.opens <= account.guards);
        debug_assert!(account.reserved_ahead <= account.bytes);
        if let Some(disk) = account.disk {
            let disk = &mut self.disks[disk.position()];
            debug_assert!(account.bytes <= disk.space.used, "an entry has space that was not reserved");
            self.files += 1;
            self.class_bytes[class] += account.bytes;
            disk.spare_inodes -= 1;
            if account.is_pinned() {
                self.pinned_bytes += account.bytes;
            }
            if account.is_evictable() {
                disk.queues[account.queue_index()].add(key.0, &account.usage);
            }
        } else if account.guards == 0 {
            debug_assert_eq!(account.bytes, 0);
            self.entries.remove(&key);
        }
        Some(outcome)
    }

    /// Enters a file that an earlier mount left on `disk`. False if the key has an account already.
    pub fn restore(&mut self, key: CacheKey, account: Account, disk: DiskIndex) -> bool {
        if self.entries.contains_key(&key) {
            return false;
        }
        if account.usage.uses > 0 {
            self.history.record(key.0, account.usage.last_used);
        }
        self.reserve(disk, account.bytes);
        self.entries.insert(key, account);
        self.update(key, |account| account.disk = Some(disk));
        true
    }

    /// Counts a guard, on an empty account if the file is not cached.
    pub fn add_guard(&mut self, key: CacheKey, size: u64, class: Class, now: Nanos) -> Arc<CachedFile> {
        let usage = Usage { admitted: now, last_used: now, uses: 0 };
        let empty = || Account::new(CachedFile::new(size, FileState::default()), class, usage);
        let file = self.entries.entry(key).or_insert_with(empty).file.clone();
        self.update(key, |account| account.guards += 1);
        file
    }

    /// Takes a guard away. False, with nothing changed, if it is the last one of an invalidated entry: its owner must
    /// remove the file first. Deciding that here, in one step, is what makes one of two last guards the very last.
    #[must_use]
    pub fn remove_guard(&mut self, key: CacheKey, is_reader: bool) -> bool {
        let Some(account) = self.entries.get(&key) else { return true };
        let is_last = account.guards == 1;
        let disk = account.disk;
        if is_last && account.is_invalidated && disk.is_some() {
            return false;
        }
        let unused = if is_last { account.reserved_ahead } else { 0 };
        self.update(key, |account| {
            account.guards -= 1;
            account.opens -= u32::from(is_reader);
            account.reserved_ahead -= unused;
            account.bytes -= unused;
        });
        if let Some(disk) = disk {
            self.unreserve(disk, unused);
        }
        true
    }

    /// A reader is opening the file. Call this before guarding it, while it is still queued.
    pub fn record_open(&mut self, key: CacheKey, now: Nanos) {
        self.history.record(key.0, now);
        if let Some(account) = self.entries.get(&key)
            && let Some(disk) = account.disk
        {
            self.disks[disk.position()].queues[account.queue_index()].record_hit(key.0, &account.usage, now);
            self.unsaved_usage.insert(key);
        }
    }

    /// Makes an entry count as just used, though no reader has opened it.
    pub fn touch(&mut self, key: CacheKey, now: Nanos) {
        self.update(key, |account| account.usage.last_used = now);
        self.unsaved_usage.insert(key);
    }

    /// The entries whose usage has changed since the last call.
    pub fn take_unsaved_usage(&mut self) -> HashSet<CacheKey> {
        std::mem::take(&mut self.unsaved_usage)
    }

    /// Guards a victim, and counts its space as about to be freed until `end_eviction`. `None` if it is in use.
    pub fn begin_eviction(&mut self, key: CacheKey) -> Option<Arc<CachedFile>> {
        let account = self.entries.get(&key).filter(|account| account.is_evictable())?;
        self.evictions.push(PendingEviction { key, disk: account.disk?, class: account.class, bytes: account.bytes });
        self.update(key, |account| {
            account.guards += 1;
            account.file.clone()
        })
    }

    pub fn end_eviction(&mut self, key: CacheKey) {
        // The victim may have been chosen again since its guard went.
        if let Some(position) = self.evictions.iter().position(|eviction| eviction.key == key) {
            self.evictions.remove(position);
        }
    }

    fn bytes_being_evicted(&self, counts: impl Fn(&PendingEviction) -> bool) -> u64 {
        self.evictions.iter().filter(|eviction| counts(eviction)).map(|eviction| eviction.bytes).sum()
    }

    fn front(&self, disk: &DiskAccount, class: Class) -> Option<CacheKey> {
        let first = |has_foreign_blocks| disk.queues[queue_index(class, has_foreign_blocks)].victim();
        first(true).or_else(|| first(false)).map(CacheKey)
    }

    fn candidate(&self, key: CacheKey) -> Option<Candidate<'_>> {
        let account = self.entries.get(&key)?;
        let queue = &self.disks[account.disk?.position()].queues[account.queue_index()];
        Some(Candidate { key, account, queue })
    }

    fn precedence(&self, class: Class, is_foreign: bool) -> Precedence {
        Precedence { priority: self.rules.get(class).priority, is_owned: !is_foreign }
    }

    fn precedence_of(&self, account: &Account) -> Precedence {
        self.precedence(account.class, account.has_foreign_blocks)
    }

    fn next_on_disk(&self, disk: DiskIndex) -> Option<Candidate<'_>> {
        let disk = &self.disks[disk.position()];
        let fronts = self.rules.classes().filter_map(|class| self.candidate(self.front(disk, class)?));
        fronts.min_by_key(|front| (self.precedence_of(front.account), front.account.usage.last_used))
    }

    fn next_in_class(&self, class: Class) -> Option<Candidate<'_>> {
        let fronts = self.disks.iter().filter_map(|disk| self.candidate(self.front(disk, class)?));
        fronts.min_by_key(|front| (!front.account.has_foreign_blocks, front.account.usage.last_used))
    }

    /// By how much a class would be over its quota with `extra` more bytes.
    fn over_quota(&self, class: Class, extra: u64) -> u64 {
        let quota = self.rules.get(class).quota_bytes.unwrap_or(u64::MAX);
        (self.class_bytes[usize::from(class.0)] + extra).saturating_sub(quota)
    }

    /// Decides on a request, and changes nothing. The entry must be guarded.
    pub fn admit(&self, request: SpaceRequest, now: Nanos) -> Decision {
        let Some(account) = self.entries.get(&request.key) else { return Decision::Refuse };
        let disk = &self.disks[request.disk.position()];
        if request.is_foreign && account.file.size > disk.space.capacity {
            // It would fill the disk, and while it is open nothing could free space for owned stripes.
            return Decision::Refuse;
        }
        let is_move = account.disk.is_some_and(|current| current != request.disk);
        let over_quota = if is_move { 0 } else { self.over_quota(account.class, request.bytes) };
        let over_capacity = (disk.space.used + request.bytes).saturating_sub(disk.space.capacity);
        let has_too_many_files = account.disk.is_none() && (self.files >= self.max_files || disk.spare_inodes <= 0);

        let (candidate, shortage, being_evicted) = if over_quota > 0 {
            let being_evicted = self.bytes_being_evicted(|eviction| eviction.class == account.class);
            (self.next_in_class(account.class), over_quota, being_evicted)
        } else if over_capacity > 0 || has_too_many_files {
            let candidate = self.next_on_disk(request.disk).filter(|_| request.bytes <= disk.space.capacity);
            // Where only the number of files is short, any one eviction will do.
            (candidate, over_capacity.max(1), self.bytes_being_evicted(|eviction| eviction.disk == request.disk))
        } else {
            return Decision::Fits;
        };
        let may_demote = over_quota == 0 && !has_too_many_files;
        match candidate.filter(|candidate| self.may_replace(candidate, account, request, now)) {
            None if request.admission == Admission::Prefetch || being_evicted == 0 => Decision::Refuse,
            Some(candidate) if being_evicted < shortage => Decision::Evict(Victim { key: candidate.key, may_demote }),
            _ => Decision::Wait,
        }
    }

    fn may_replace(&self, victim: &Candidate<'_>, newcomer: &Account, request: SpaceRequest, now: Nanos) -> bool {
        let ours = self.precedence(newcomer.class, request.is_foreign);
        let theirs = self.precedence_of(victim.account);
        let is_pinned = newcomer.pin.covers(request.is_foreign);
        let policy_agrees =
            || victim.queue.replaces(&victim.account.usage, self.history.earlier_uses(request.key.0), now);
        match request.admission {
            Admission::Prefetch => ours > theirs && ours.is_owned && !theirs.is_owned,
            Admission::Demand => ours > theirs || (ours == theirs && (is_pinned || policy_agrees())),
            Admission::Required | Admission::Share => ours.priority >= theirs.priority || is_pinned,
        }
    }

    /// The next step towards limits that have shrunk. `Fits` if there is none to take.
    pub fn excess(&self) -> Decision {
        let mut decision = Decision::Fits;
        for class in self.rules.classes().filter(|class| self.over_quota(*class, 0) > 0) {
            if self.bytes_being_evicted(|eviction| eviction.class == class) >= self.over_quota(class, 0) {
                decision = Decision::Wait;
            } else if let Some(Candidate { key, .. }) = self.next_in_class(class) {
                return Decision::Evict(Victim { key, may_demote: false });
            }
        }
        for disk in DiskIndex::all(self.disks.len()) {
            let DiskSpace { used, capacity, .. } = self.space(disk);
            if used <= capacity {
                continue;
            }
            if self.bytes_being_evicted(|eviction| eviction.disk == disk) >= used - capacity {
                decision = Decision::Wait;
            } else if let Some(Candidate { key, .. }) = self.next_on_disk(disk) {
                return Decision::Evict(Victim { key, may_demote: true });
            }
        }
        decision
    }

    /// Checks every sum against the accounts. Nothing may be reserved.
    #[cfg(test)]
    pub fn assert_sums(&self) {
        let cached = || self.entries.values().filter(|account| account.disk.is_some());
        let bytes = |counts: &dyn Fn(&Account) -> bool| -> u64 {
            cached().filter(|account| counts(account)).map(|account| account.bytes).sum()
        };
        assert_eq!(self.files, cached().count(), "accounts: the number of files");
        assert_eq!(self.pinned_bytes, bytes(&Account::is_pinned), "accounts: pinned bytes");
        for class in self.rules.classes() {
            let counted = self.class_bytes[usize::from(class.0)];
            assert_eq!(counted, bytes(&|account| account.class == class), "accounts: a rule's bytes");
        }
        for disk in DiskIndex::all(self.disks.len()) {
            assert_eq!(self.space(disk).used, bytes(&|account| account.disk == Some(disk)), "accounts: a disk's bytes");
        }
        let queued: usize = self.disks.iter().flat_map(|disk| &disk.queues).map(EvictionQueue::len).sum();
        assert_eq!(queued, cached().filter(|account| account.is_evictable()).count(), "accounts: the queues");
    }
}

/// No entry evicts one of higher precedence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Precedence {
    priority: i32,
    is_owned: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    const DISK: DiskIndex = DiskIndex(0);

    /// A full disk of three files of 100 bytes, used in the order of their keys.
    fn full_disk() -> SpaceAccounts {
        let mut accounts = SpaceAccounts::new(1, Arc::new(Rules::new(Vec::new())), Eviction::Lru, 100);
        accounts.set_limit(DISK, 300);
        accounts.fit_to_filesystem(DISK, Space { total_bytes: 0, free_bytes: 1000, free_inodes: 1000 });
        for number in 0..3 {
            let usage = Usage { admitted: 0, last_used: number.into(), uses: 1 };
            let account = Account::new(CachedFile::new(100, FileState::default()), Class(0), usage);
            assert!(accounts.restore(key(number), Account { bytes: 100, ..account }, DISK));
        }
        accounts
    }

    fn key(number: u8) -> CacheKey {
        CacheKey([number; 16])
    }

    fn ask(accounts: &mut SpaceAccounts, bytes: u64, admission: Admission) -> Decision {
        accounts.add_guard(key(9), bytes, Class(0), 10);
        accounts.admit(SpaceRequest { key: key(9), disk: DISK, bytes, admission, is_foreign: false }, 10)
    }

    fn evict(number: u8) -> Decision {
        Decision::Evict(Victim { key: key(number), may_demote: true })
    }

    #[test]
    fn guarded_and_pinned_entries_are_never_victims() {
        let mut accounts = full_disk();
        assert_eq!(ask(&mut accounts, 50, Admission::Demand), evict(0));
        accounts.add_guard(key(0), 100, Class(0), 10);
        accounts.update(key(1), |account| account.pin = PinScope::All);
        assert_eq!(ask(&mut accounts, 50, Admission::Demand), evict(2));
        accounts.add_guard(key(2), 100, Class(0), 10);
        assert_eq!(ask(&mut accounts, 50, Admission::Required), Decision::Refuse);
        accounts.assert_sums();
    }

    #[test]
    fn many_writers_do_not_each_evict_for_the_same_shortage() {
        let mut accounts = full_disk();
        accounts.begin_eviction(key(0)).unwrap();
        assert_eq!(ask(&mut accounts, 100, Admission::Demand), Decision::Wait);
        assert_eq!(ask(&mut accounts, 101, Admission::Demand), evict(1));
        assert!(accounts.begin_eviction(key(0)).is_none());
    }

    #[test]
    fn a_prefetch_evicts_only_foreign_blocks() {
        let mut accounts = full_disk();
        assert_eq!(ask(&mut accounts, 50, Admission::Prefetch), Decision::Refuse);
        accounts.update(key(2), |account| account.has_foreign_blocks = true);
        assert_eq!(ask(&mut accounts, 50, Admission::Prefetch), evict(2));
    }

    #[test]
    fn the_last_guard_gives_back_what_was_reserved_ahead() {
        let mut accounts = full_disk();
        accounts.add_guard(key(0), 100, Class(0), 10);
        accounts.update(key(0), |account| account.reserved_ahead = 40);
        assert!(accounts.remove_guard(key(0), false));
        assert_eq!(accounts.space(DISK).used, 260);
        accounts.assert_sums();
    }
}
