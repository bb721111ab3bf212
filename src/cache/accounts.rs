//! Space accounting: how much of each disk is taken, and whether a request fits. It does no I/O.

use std::sync::Arc;

use super::account::Account;
use super::disk::DiskIndex;
use super::file::CacheKey;
use super::folder::Space;
use super::index::Totals;
use super::rules::{Class, Rules};

/// The cache leaves a twentieth of a filesystem free, up to this. Writes land in that gap.
const LARGEST_FLOOR_BYTES: u64 = 10 << 30;
const FLOOR_INODES: u64 = 100;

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

impl Admission {
    /// A job needs its blocks on the disk, and will wait for that. A reader can take them from memory.
    pub fn is_for_job(self) -> bool {
        matches!(self, Self::Required | Self::Share)
    }
}

/// The figures of one disk.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DiskSpace {
    /// In bytes, as configured.
    pub limit: u64,
    /// The limit, less whatever the filesystem cannot give at present.
    pub capacity: u64,
    /// What entries take, and what is reserved: for a write, or for a file that is still being removed.
    pub used: u64,
    pub files: u64,
    /// How many files its filesystem has inodes for, those that it has included. `None` if that has no limit.
    pub max_files: Option<u64>,
    is_closed: bool,
}

impl DiskSpace {
    pub fn has_a_free_inode(&self) -> bool {
        self.max_files.is_none_or(|max_files| self.files < max_files)
    }
}

/// A request for space on one disk.
#[derive(Clone, Copy)]
pub struct SpaceRequest {
    pub disk: DiskIndex,
    pub bytes: u64,
    pub admission: Admission,
    pub is_foreign: bool,
}

/// The files that share one limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Disk(DiskIndex),
    Quota(Class),
}

/// By how much a limit is exceeded, or would be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortage {
    pub scope: Scope,
    pub bytes: u64,
    /// What the evictions that are under way will free.
    pub being_freed: u64,
    /// False if only removing a file ends it.
    pub may_demote: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Fits,
    Short(Shortage),
    /// No eviction would help.
    Refuse,
}

/// An eviction that has begun, and whose space may not be free yet.
pub struct PendingEviction {
    pub key: CacheKey,
    pub disk: DiskIndex,
    pub class: Class,
    pub bytes: u64,
}

/// What is pinned, on all disks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pinned {
    pub files: u64,
    pub bytes: u64,
}

/// The sums over all entries that have space. A disk's `used` is at least the sum over its entries: the rest is
/// reserved.
pub struct SpaceAccounts {
    disks: Vec<DiskSpace>,
    /// By class. It grows as files come under new ones.
    class_bytes: Vec<u64>,
    pinned: Pinned,
    evictions: Vec<PendingEviction>,
    rules: Arc<Rules>,
    is_closed: bool,
}

impl SpaceAccounts {
    pub fn new(disks: usize, rules: Arc<Rules>) -> Self {
        Self {
            disks: vec![DiskSpace::default(); disks],
            class_bytes: Vec::new(),
            pinned: Pinned::default(),
            evictions: Vec::new(),
            rules,
            is_closed: false,
        }
    }

    /// Counts files that an earlier mount left. Their rule may no longer be in force.
    pub fn restore(&mut self, disk: DiskIndex, class: Class, totals: &Totals) {
        self.disks[disk.position()].used += totals.bytes;
        self.disks[disk.position()].files += totals.files;
        self.pinned.files += totals.pinned_files;
        self.pinned.bytes += totals.pinned_bytes;
        *self.bytes_of_mut(class) += totals.bytes;
    }

    /// For a file whose row has it under another rule.
    pub fn reclassify(&mut self, from: Option<Class>, to: Class, bytes: u64) {
        if let Some(from) = from {
            *self.bytes_of_mut(from) -= bytes;
        }
        *self.bytes_of_mut(to) += bytes;
    }

    pub fn pinned(&self) -> Pinned {
        self.pinned
    }

    pub fn space(&self, disk: DiskIndex) -> DiskSpace {
        self.disks[disk.position()]
    }

    pub fn bytes_of(&self, class: Class) -> u64 {
        self.class_bytes.get(class.position()).copied().unwrap_or(0)
    }

    fn bytes_of_mut(&mut self, class: Class) -> &mut u64 {
        if self.class_bytes.len() <= class.position() {
            self.class_bytes.resize(class.position() + 1, 0);
        }
        &mut self.class_bytes[class.position()]
    }

    pub fn set_limit(&mut self, disk: DiskIndex, limit: u64) {
        self.disks[disk.position()].limit = limit;
    }

    /// Lowers a disk's capacity to what its filesystem can give, or raises it back to the limit.
    ///
    /// `before` is from just before the filesystem was measured. What has been evicted since may not show as free in
    /// that measurement, and as much would be evicted again.
    pub fn fit_to_filesystem(&mut self, disk: DiskIndex, before: DiskSpace, filesystem: Space) {
        let disk = &mut self.disks[disk.position()];
        let used = disk.used.max(before.used);
        let files = disk.files.max(before.files);
        let floor = LARGEST_FLOOR_BYTES.min(filesystem.total_bytes / 20);
        let available = used.saturating_add(filesystem.free_bytes).saturating_sub(floor);
        disk.capacity = if disk.is_closed { 0 } else { disk.limit.min(available) };
        disk.max_files = filesystem.free_inodes.map(|free| files.saturating_add(free).saturating_sub(FLOOR_INODES));
    }

    /// For a disk that has failed. False if it was closed already.
    pub fn close_disk(&mut self, disk: DiskIndex) -> bool {
        let disk = &mut self.disks[disk.position()];
        disk.capacity = 0;
        !std::mem::replace(&mut disk.is_closed, true)
    }

    /// Refuses every request from now on. True if no eviction is under way.
    pub fn close(&mut self) -> bool {
        self.is_closed = true;
        self.evictions.is_empty()
    }

    pub fn reserve(&mut self, disk: DiskIndex, bytes: u64) {
        self.disks[disk.position()].used += bytes;
    }

    pub fn unreserve(&mut self, disk: DiskIndex, bytes: u64) {
        self.disks[disk.position()].used -= bytes;
    }

    /// Changes an account so that the sums follow. A disk's `used` does not: it rises when bytes are reserved, and
    /// falls when they have left the disk.
    pub fn update<T>(&mut self, account: &mut Account, change: impl FnOnce(&mut Account) -> T) -> T {
        if let Some(disk) = account.disk {
            self.disks[disk.position()].files -= 1;
            *self.bytes_of_mut(account.class) -= account.bytes;
            if account.is_pinned() {
                self.pinned.files -= 1;
                self.pinned.bytes -= account.bytes;
            }
        }
        let outcome = change(account);
        debug_assert!(account.reserved_ahead <= account.bytes);
        if let Some(disk) = account.disk {
            let disk = &mut self.disks[disk.position()];
            debug_assert!(account.bytes <= disk.used, "an entry has space that was not reserved");
            disk.files += 1;
            *self.bytes_of_mut(account.class) += account.bytes;
            if account.is_pinned() {
                self.pinned.files += 1;
                self.pinned.bytes += account.bytes;
            }
        }
        outcome
    }

    /// Counts a victim's space as about to be freed, until `end_eviction`.
    pub fn begin_eviction(&mut self, eviction: PendingEviction) {
        self.evictions.push(eviction);
    }

    pub fn end_eviction(&mut self, key: CacheKey) {
        // The victim may have been chosen again since its guard went.
        if let Some(position) = self.evictions.iter().position(|eviction| eviction.key == key) {
            self.evictions.remove(position);
        }
    }

    /// Decides on a request for the entry that has `account` and `size`, and changes nothing.
    pub fn admit(&self, request: SpaceRequest, account: &Account, size: u64) -> Decision {
        let disk = self.space(request.disk);
        // A foreign file that fills the disk would leave no way to free space for owned stripes while it is open.
        if self.is_closed || (request.is_foreign && size > disk.capacity) {
            return Decision::Refuse;
        }
        let is_move = account.disk.is_some_and(|current| current != request.disk);
        if let Some(shortage) = self.shortage(Scope::Quota(account.class), request.bytes).filter(|_| !is_move) {
            return Decision::Short(shortage);
        }
        if request.bytes > disk.capacity {
            return Decision::Refuse;
        }
        let scope = Scope::Disk(request.disk);
        let lacks_an_inode = account.disk != Some(request.disk) && !disk.has_a_free_inode();
        match self.shortage(scope, request.bytes) {
            Some(shortage) => Decision::Short(shortage),
            // Any one eviction will do.
            None if lacks_an_inode => Decision::Short(self.short_by(scope, 1)),
            None => Decision::Fits,
        }
    }

    /// `None` if the scope would be within its limit with `extra` more bytes.
    pub fn shortage(&self, scope: Scope, extra: u64) -> Option<Shortage> {
        let (used, limit) = match scope {
            Scope::Disk(disk) => (self.space(disk).used, self.space(disk).capacity),
            Scope::Quota(class) => (self.bytes_of(class), self.rules.get(class).quota_bytes?),
        };
        let bytes = (used + extra).saturating_sub(limit);
        (bytes > 0).then(|| self.short_by(scope, bytes))
    }

    fn short_by(&self, scope: Scope, bytes: u64) -> Shortage {
        let is_in_scope = |eviction: &&PendingEviction| match scope {
            Scope::Disk(disk) => eviction.disk == disk,
            Scope::Quota(class) => eviction.class == class,
        };
        let being_freed = self.evictions.iter().filter(is_in_scope).map(|eviction| eviction.bytes).sum();
        Shortage { scope, bytes, being_freed, may_demote: matches!(scope, Scope::Disk(_)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DISK: DiskIndex = DiskIndex(0);

    /// A disk with three files of 100 bytes.
    fn disk(limit: u64, free_inodes: u64) -> SpaceAccounts {
        let mut accounts = SpaceAccounts::new(1, Arc::new(Rules::new(Vec::new())));
        accounts.restore(DISK, Class(0), &Totals { files: 3, bytes: 300, ..Totals::default() });
        accounts.set_limit(DISK, limit);
        let filesystem = Space { total_bytes: 0, free_bytes: 1000, free_inodes: Some(free_inodes) };
        accounts.fit_to_filesystem(DISK, accounts.space(DISK), filesystem);
        accounts
    }

    /// The bytes that are short, and those that are being freed.
    fn ask(accounts: &SpaceAccounts, bytes: u64) -> Option<[u64; 2]> {
        let request = SpaceRequest { disk: DISK, bytes, admission: Admission::Demand, is_foreign: false };
        match accounts.admit(request, &Account::new(Class(0)), bytes) {
            Decision::Fits => Some([0, 0]),
            Decision::Short(shortage) => Some([shortage.bytes, shortage.being_freed]),
            Decision::Refuse => None,
        }
    }

    #[test]
    fn a_request_learns_what_is_short_and_what_others_are_freeing() {
        let mut accounts = disk(350, 1000);
        assert_eq!([50, 60, 351].map(|bytes| ask(&accounts, bytes)), [Some([0, 0]), Some([10, 0]), None]);
        let key = CacheKey([1; 16]);
        accounts.begin_eviction(PendingEviction { key, disk: DISK, class: Class(0), bytes: 100 });
        assert_eq!(ask(&accounts, 60), Some([10, 100]));
        accounts.end_eviction(key);
        assert!(accounts.close());
        assert_eq!(ask(&accounts, 50), None);
    }

    #[test]
    fn what_has_been_evicted_since_the_filesystem_was_measured_is_not_evicted_again() {
        let mut accounts = disk(1000, 1000);
        let before = DiskSpace { used: 500, files: 5, ..accounts.space(DISK) };
        let filesystem = Space { total_bytes: 4000, free_bytes: 0, free_inodes: Some(FLOOR_INODES - 2) };
        accounts.fit_to_filesystem(DISK, before, filesystem);
        let space = accounts.space(DISK);
        assert_eq!((space.capacity, space.max_files), (300, Some(3)));
    }

    #[test]
    fn a_new_file_needs_an_inode_above_the_floor() {
        assert_eq!(ask(&disk(1000, FLOOR_INODES + 1), 50), Some([0, 0]));
        assert_eq!(ask(&disk(1000, FLOOR_INODES), 50), Some([1, 0]));
    }
}
