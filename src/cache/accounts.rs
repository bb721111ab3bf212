//! Who occupies how much of which disk, and who goes next. Pure bookkeeping under one lock.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::disk::DiskIndex;
use super::file::{CacheKey, CachedFile, FileState};
use super::folder::Space;
use super::pins::PinScope;
use super::policy::{Eviction, History, Nanos, Queue, Usage};
use super::rules::{Class, Rules};

/// The cache leaves a twentieth of a filesystem free, up to this. Writes land in that gap.
const LARGEST_FLOOR_BYTES: u64 = 10 << 30;
const FLOOR_INODES: i64 = 100;

/// How far a block may go to get space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// A guess: free space only, or for a stripe that this node owns, that of copies.
    Prefetch,
    /// A reader's: it evicts if the policy agrees.
    Demand,
    /// Asked for by name: it evicts whatever is not open, pinned or of higher priority.
    Required,
    /// Like `Required`, for some of a file's stripes.
    Share,
}

pub struct Slot {
    pub file: Arc<CachedFile>,
    pub disk: Option<DiskIndex>,
    pub class: Class,
    pub bytes: u64,
    /// The part of `bytes` that no block uses yet. It is given back with the last claim.
    pub prepaid: u64,
    pub usage: Usage,
    /// Handles, fetches and jobs that keep it from being evicted.
    pub claims: u32,
    /// Inodes that have it open.
    pub readers: u32,
    pub pinned: PinScope,
    /// It holds blocks that other nodes own. Those go before any that this node owns.
    pub is_copy: bool,
    /// Fetched on a guess, and not opened since.
    pub speculative: bool,
    /// Goes with its last claim.
    pub obsolete: bool,
}

impl Slot {
    pub fn new(file: Arc<CachedFile>, class: Class, usage: Usage) -> Self {
        Self {
            file,
            disk: None,
            class,
            bytes: 0,
            prepaid: 0,
            usage,
            claims: 0,
            readers: 0,
            pinned: PinScope::Nothing,
            is_copy: false,
            speculative: false,
            obsolete: false,
        }
    }

    /// A file whose share is pinned can still lose the rest.
    pub fn stays(&self) -> bool {
        self.pinned == PinScope::All || (self.pinned == PinScope::Share && !self.is_copy)
    }

    fn queue(&self) -> usize {
        queue_of(self.class, self.is_copy)
    }
}

fn queue_of(class: Class, is_copy: bool) -> usize {
    2 * usize::from(class.0) + usize::from(is_copy)
}

pub struct DiskAccount {
    /// As configured.
    pub limit: u64,
    /// The limit, less whatever the filesystem cannot give at present.
    pub capacity: u64,
    /// Includes reservations, and files that are being removed.
    pub used: u64,
    /// How many more files its filesystem can take.
    pub spare_inodes: i64,
    queues: Vec<Queue>,
}

impl DiskAccount {
    pub fn fit_to(&mut self, space: Space) {
        let floor = LARGEST_FLOOR_BYTES.min(space.total_bytes / 20);
        self.capacity = self.limit.min(self.used.saturating_add(space.free_bytes).saturating_sub(floor));
        self.spare_inodes = space.free_inodes.min(1 << 60) as i64 - FLOOR_INODES;
    }
}

/// A wish for space on one disk.
#[derive(Clone, Copy)]
pub struct Need {
    pub key: CacheKey,
    pub disk: DiskIndex,
    pub bytes: u64,
    pub admission: Admission,
    pub is_copy: bool,
}

pub enum Verdict {
    Fits,
    /// With `may_demote` false, only removal helps.
    Evict {
        victim: CacheKey,
        may_demote: bool,
    },
    Refused,
}

pub struct Accounts {
    slots: HashMap<CacheKey, Slot>,
    disks: Vec<DiskAccount>,
    class_bytes: Vec<u64>,
    rules: Arc<Rules>,
    history: History,
    max_files: usize,
    pub files: usize,
    pub pinned_bytes: u64,
    pub unsaved_usage: HashSet<CacheKey>,
}

impl Accounts {
    pub fn new(disks: usize, rules: Arc<Rules>, eviction: Eviction, max_files: usize) -> Self {
        let queues = || rules.classes().flat_map(|_| [Queue::new(eviction), Queue::new(eviction)]).collect();
        let disk = |_| DiskAccount { limit: 0, capacity: 0, used: 0, spare_inodes: 0, queues: queues() };
        Self {
            slots: HashMap::new(),
            disks: (0..disks).map(disk).collect(),
            class_bytes: rules.classes().map(|_| 0).collect(),
            history: History::new(2 * max_files),
            rules,
            max_files,
            files: 0,
            pinned_bytes: 0,
            unsaved_usage: HashSet::new(),
        }
    }

    pub fn disk(&mut self, disk: DiskIndex) -> &mut DiskAccount {
        &mut self.disks[usize::from(disk.0)]
    }

    pub fn slot(&self, key: CacheKey) -> Option<&Slot> {
        self.slots.get(&key)
    }

    pub fn keys_where(&self, wanted: impl Fn(&Slot) -> bool) -> Vec<CacheKey> {
        self.slots.iter().filter(|(_, slot)| wanted(slot)).map(|(key, _)| *key).collect()
    }

    /// The only way to change a slot, so that queues and totals always follow. `used` is the
    /// exception: it changes when bytes are reserved and when they have left the disk.
    pub fn update<T>(&mut self, key: CacheKey, change: impl FnOnce(&mut Slot) -> T) -> Option<T> {
        let slot = self.slots.get_mut(&key)?;
        let class = usize::from(slot.class.0);
        if let Some(disk) = slot.disk {
            (self.files, self.class_bytes[class]) = (self.files - 1, self.class_bytes[class] - slot.bytes);
            self.disks[usize::from(disk.0)].spare_inodes += 1;
            if slot.stays() {
                self.pinned_bytes -= slot.bytes;
            } else if slot.claims == 0 {
                self.disks[usize::from(disk.0)].queues[slot.queue()].remove(key.0, &slot.usage);
            }
        }
        let outcome = change(slot);
        if let Some(disk) = slot.disk {
            (self.files, self.class_bytes[class]) = (self.files + 1, self.class_bytes[class] + slot.bytes);
            self.disks[usize::from(disk.0)].spare_inodes -= 1;
            if slot.stays() {
                self.pinned_bytes += slot.bytes;
            } else if slot.claims == 0 {
                self.disks[usize::from(disk.0)].queues[slot.queue()].add(key.0, &slot.usage);
            }
        } else if slot.claims == 0 {
            self.slots.remove(&key);
        }
        Some(outcome)
    }

    /// Enters a file that an earlier mount left on `disk`. False if the key has one already.
    pub fn restore(&mut self, key: CacheKey, slot: Slot, disk: DiskIndex) -> bool {
        if self.slots.contains_key(&key) {
            return false;
        }
        if slot.usage.uses > 0 {
            self.history.record(key.0, slot.usage.last_used);
        }
        self.disk(disk).used += slot.bytes;
        self.slots.insert(key, slot);
        self.update(key, |slot| slot.disk = Some(disk)).is_some()
    }

    /// Adds a claim, on an empty slot if the file is not cached.
    pub fn claim(&mut self, key: CacheKey, size: u64, class: Class, now: Nanos) -> Arc<CachedFile> {
        let usage = Usage { admitted: now, last_used: now, uses: 0 };
        let empty = || Slot::new(CachedFile::new(size, FileState::default()), class, usage);
        let file = self.slots.entry(key).or_insert_with(empty).file.clone();
        self.update(key, |slot| slot.claims += 1);
        file
    }

    /// A reader is opening the file. Call this before claiming it, while it is still queued.
    pub fn record_hit(&mut self, key: CacheKey, now: Nanos) {
        self.history.record(key.0, now);
        if let Some(slot @ Slot { disk: Some(disk), usage, .. }) = self.slots.get(&key) {
            self.disks[usize::from(disk.0)].queues[slot.queue()].record_hit(key.0, usage, now);
            self.unsaved_usage.insert(key);
        }
    }

    fn front(&self, disk: usize, class: Class) -> Option<(CacheKey, &Slot, &Queue)> {
        [true, false].into_iter().find_map(|is_copy| {
            let queue = &self.disks[disk].queues[queue_of(class, is_copy)];
            let key = CacheKey(queue.victim()?);
            Some((key, self.slots.get(&key)?, queue))
        })
    }

    /// Nothing displaces a file of higher standing.
    fn standing(&self, class: Class, is_copy: bool) -> (i32, bool) {
        (self.rules.get(class).priority, !is_copy)
    }

    fn next_on(&self, disk: DiskIndex) -> Option<(CacheKey, &Slot, &Queue)> {
        let fronts = self.rules.classes().filter_map(|class| self.front(usize::from(disk.0), class));
        fronts.min_by_key(|(_, slot, _)| (self.standing(slot.class, slot.is_copy), slot.usage.last_used))
    }

    fn next_in(&self, class: Class) -> Option<(CacheKey, &Slot, &Queue)> {
        let fronts = (0..self.disks.len()).filter_map(|disk| self.front(disk, class));
        fronts.min_by_key(|(_, slot, _)| (!slot.is_copy, slot.usage.last_used))
    }

    fn over_quota(&self, class: Class, extra: u64) -> bool {
        self.rules.get(class).quota_bytes.is_some_and(|quota| self.class_bytes[usize::from(class.0)] + extra > quota)
    }

    pub fn judge(&self, need: Need, now: Nanos) -> Verdict {
        let (Some(slot), disk) = (self.slots.get(&need.key), &self.disks[usize::from(need.disk.0)]) else {
            return Verdict::Refused;
        };
        if need.is_copy && slot.file.size > disk.capacity {
            // It would fill the disk, and while it is open nothing could make room for owned stripes.
            return Verdict::Refused;
        }
        let is_move = slot.disk.is_some_and(|current| current != need.disk);
        let too_many_files = slot.disk.is_none() && (self.files >= self.max_files || disk.spare_inodes <= 0);
        let (next, may_demote) = if !is_move && self.over_quota(slot.class, need.bytes) {
            (self.next_in(slot.class), false)
        } else if too_many_files || disk.used + need.bytes > disk.capacity {
            (self.next_on(need.disk).filter(|_| need.bytes <= disk.capacity), !too_many_files)
        } else {
            return Verdict::Fits;
        };
        let Some((victim, occupant, queue)) = next else { return Verdict::Refused };
        let (ours, theirs) = (self.standing(slot.class, need.is_copy), self.standing(occupant.class, occupant.is_copy));
        let is_pinned = slot.pinned == PinScope::All || (slot.pinned == PinScope::Share && !need.is_copy);
        let policy_agrees = || queue.replaces(&occupant.usage, self.history.earlier_uses(need.key.0), now);
        let wins = match need.admission {
            Admission::Prefetch => ours > theirs && occupant.is_copy && !need.is_copy,
            Admission::Demand => ours > theirs || (ours == theirs && (is_pinned || policy_agrees())),
            Admission::Required | Admission::Share => ours.0 >= theirs.0 || is_pinned,
        };
        if wins { Verdict::Evict { victim, may_demote } } else { Verdict::Refused }
    }

    /// A file that must go because a limit has shrunk, and whether demoting it would do.
    pub fn excess(&self) -> Option<(CacheKey, bool)> {
        let over_quota = self.rules.classes().filter(|&class| self.over_quota(class, 0));
        let full = (0..).zip(&self.disks).filter(|(_, disk)| disk.used > disk.capacity);
        let for_quota = over_quota.filter_map(|class| Some((self.next_in(class)?.0, false)));
        for_quota.chain(full.filter_map(|(index, _)| Some((self.next_on(DiskIndex(index))?.0, true)))).next()
    }
}
