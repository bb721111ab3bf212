//! The locks that the programs on this mount hold.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::group::wire::{FileLock, LockFamily};
use crate::group::{Grant, LockClient};
use crate::handover::records::LockRecord;
use crate::handover::{Handover, Record};
use crate::namespace::InodeId;
use crate::paths;
use crate::vfs::HandleId;

/// All of a node's locks must fit in one call to the lock server.
const MAX_BYTES: usize = 2 << 20;
const BYTES_PER_LOCK: usize = 100;

/// A file has another inode on each node, and for each version, so its locks go by its address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileKey {
    Address(String),
    /// It was unlinked here while it was locked, so no other node can mean it.
    Unlinked(InodeId),
}

impl FileKey {
    pub fn address(&self) -> Option<&str> {
        match self {
            Self::Address(address) => Some(address),
            Self::Unlinked(_) => None,
        }
    }

    fn bytes_per_lock(&self) -> usize {
        BYTES_PER_LOCK + self.address().map_or(0, str::len)
    }
}

/// Who asks for a lock, and through which open file.
#[derive(Clone, Copy, Debug)]
pub struct LockHolder {
    pub inode: InodeId,
    pub handle: HandleId,
    /// The kernel's number for a process or an open file. An owner's locks never conflict with each other.
    pub owner: u64,
    pub pid: u32,
}

pub struct HeldLock {
    pub holder: LockHolder,
    pub lock: FileLock,
    /// This is `None` for a lock that holds on this node only.
    grant: Option<Grant>,
    _record: Record,
}

impl HeldLock {
    pub fn is_lost(&self) -> bool {
        self.grant.as_ref().is_some_and(Grant::is_lost)
    }

    fn lease(&self) -> Option<u64> {
        self.grant.as_ref().map(Grant::lease)
    }
}

/// A change adds its new locks before it drops the old ones. So whenever the daemon dies, the next one and the server
/// know of every byte that is locked, and the request that is sent again removes the rest.
pub struct LockTable {
    /// No list is empty.
    files: BTreeMap<FileKey, Vec<HeldLock>>,
    /// For each inode through which a lock is held.
    keys: HashMap<InodeId, FileKey>,
    bytes: usize,
    client: Option<Arc<LockClient>>,
    handover: Arc<Handover>,
}

impl LockTable {
    /// It starts with the locks of the mount's earlier daemon.
    pub fn new(client: Option<Arc<LockClient>>, handover: Arc<Handover>) -> Self {
        let inherited = handover.inherit::<LockRecord>();
        let mut table = Self { files: BTreeMap::new(), keys: HashMap::new(), bytes: 0, client, handover };
        for (kept, record) in inherited {
            let LockRecord { inode, handle, owner, pid, is_flock, first, last, is_exclusive, address, lease } = kept;
            let holder = LockHolder { inode: InodeId(inode), handle: HandleId(handle), owner, pid };
            let family = if is_flock { LockFamily::Flock } else { LockFamily::Fcntl };
            let lock = FileLock { family, first, last, is_exclusive };
            let key = address.map_or(FileKey::Unlinked(holder.inode), FileKey::Address);
            let grant = table.resume(&key, lock, lease);
            table.insert(&key, HeldLock { holder, lock, grant, _record: record });
        }
        table
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MAX_BYTES
    }

    pub fn key_of(&self, inode: InodeId) -> Option<FileKey> {
        self.keys.get(&inode).cloned()
    }

    pub fn locks(&self, key: &FileKey) -> &[HeldLock] {
        self.files.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn conflict(&self, key: &FileKey, owner: u64, lock: &FileLock) -> Option<&HeldLock> {
        self.locks(key).iter().find(|held| held.holder.owner != owner && held.lock.conflicts_with(lock))
    }

    fn resume(&self, key: &FileKey, lock: FileLock, lease: Option<u64>) -> Option<Grant> {
        Some(self.client.as_ref()?.resume(lease?, key.address()?, lock))
    }

    fn add(&mut self, key: &FileKey, holder: LockHolder, lock: FileLock, grant: Option<Grant>) {
        let kept = LockRecord {
            inode: holder.inode.0,
            handle: holder.handle.0,
            owner: holder.owner,
            pid: holder.pid,
            is_flock: lock.family == LockFamily::Flock,
            first: lock.first,
            last: lock.last,
            is_exclusive: lock.is_exclusive,
            address: key.address().map(str::to_owned),
            lease: grant.as_ref().map(Grant::lease),
        };
        let record = self.handover.keep(holder.handle.0, &kept);
        self.insert(key, HeldLock { holder, lock, grant, _record: record });
    }

    fn insert(&mut self, key: &FileKey, held: HeldLock) {
        self.bytes += key.bytes_per_lock();
        self.keys.insert(held.holder.inode, key.clone());
        self.files.entry(key.clone()).or_default().push(held);
    }

    /// The locks still hold, for the group and for the next daemon, until they are dropped.
    pub fn take(&mut self, key: &FileKey, is_wanted: impl Fn(&HeldLock) -> bool) -> Vec<HeldLock> {
        let Some(locks) = self.files.get_mut(key) else { return Vec::new() };
        let taken: Vec<HeldLock> = locks.extract_if(.., |held| is_wanted(held)).collect();
        self.bytes -= taken.len() * key.bytes_per_lock();
        for inode in taken.iter().map(|held| held.holder.inode) {
            if !locks.iter().any(|held| held.holder.inode == inode) && self.keys.get(&inode) == Some(key) {
                self.keys.remove(&inode);
            }
        }
        if locks.is_empty() {
            self.files.remove(key);
        }
        taken
    }

    /// Takes a range out of an owner's locks. The result is as for `take`.
    pub fn unlock(&mut self, key: &FileKey, owner: u64, range: &FileLock) -> Vec<HeldLock> {
        let taken = self.take(key, |held| held.holder.owner == owner && held.lock.overlaps(range));
        for held in &taken {
            for rest in held.lock.around(range) {
                let grant = self.resume(key, rest, held.lease());
                self.add(key, held.holder, rest, grant);
            }
        }
        taken
    }

    /// The lock replaces those of its owner in its range. Returns whether there were any.
    pub fn lock(&mut self, key: &FileKey, holder: LockHolder, lock: FileLock, grant: Option<Grant>) -> bool {
        let replaced = self.unlock(key, holder.owner, &lock);
        self.add(key, holder, lock, grant);
        !replaced.is_empty()
    }

    /// Files the locks at and below an address under the keys that their inodes have now. Returns whether any has moved.
    pub fn follow(&mut self, address: &str, present_key: impl Fn(InodeId) -> Option<FileKey>) -> bool {
        let from_address = self.files.range(FileKey::Address(address.to_owned())..).map(|(key, _)| key);
        let with_prefix = from_address.take_while(|key| key.address().is_some_and(|it| it.starts_with(address)));
        let is_within = |key: &&FileKey| key.address().is_some_and(|it| paths::is_within(it, address));
        let mut has_moved = false;
        for old_key in with_prefix.filter(is_within).cloned().collect::<Vec<_>>() {
            // A lost lock stays, since its holder has yet to learn that.
            let new_key =
                |held: &HeldLock| present_key(held.holder.inode).filter(|key| *key != old_key && !held.is_lost());
            for held in self.take(&old_key, |held| new_key(held).is_some()) {
                let key = new_key(&held).unwrap_or_else(|| old_key.clone());
                let grant = self.resume(&key, held.lock, held.lease());
                self.add(&key, held.holder, held.lock, grant);
                has_moved = true;
            }
        }
        has_moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: usize = 12;
    const OWNERS: usize = 3;

    /// For each owner and byte: whether its lock is exclusive, if it has one.
    type Model = [[Option<bool>; BYTES]; OWNERS];

    fn as_model(table: &LockTable, key: &FileKey) -> Model {
        let mut model = Model::default();
        for HeldLock { holder, lock, .. } in table.locks(key) {
            for byte in &mut model[holder.owner as usize][lock.first as usize..=lock.last as usize] {
                assert_eq!(byte.replace(lock.is_exclusive), None, "one owner has two locks on a byte");
            }
        }
        model
    }

    #[test]
    fn ranges_behave_like_a_lock_on_each_byte_and_outlive_the_daemon() {
        let mut random = fastrand::Rng::with_seed(1);
        let key = FileKey::Address("s3:bucket/file".into());
        let state = Handover::new_file().unwrap();
        let mut model = Model::default();
        for _ in 0..20 {
            let handover = Handover::open(state.try_clone().unwrap()).unwrap();
            let mut table = LockTable::new(None, handover.clone());
            handover.finish_take_over();
            for _ in 0..200 {
                assert_eq!(as_model(&table, &key), model);
                assert_eq!(table.bytes, table.locks(&key).len() * key.bytes_per_lock());
                let (owner, first, is_exclusive) = (random.usize(..OWNERS), random.usize(..BYTES), random.bool());
                let last = random.usize(first..BYTES);
                let lock = FileLock { family: LockFamily::Fcntl, first: first as u64, last: last as u64, is_exclusive };
                let others = (0..OWNERS).filter(|other| *other != owner).flat_map(|other| &model[other][first..=last]);
                let is_blocked = others.flatten().any(|other| *other || is_exclusive);
                assert_eq!(table.conflict(&key, owner as u64, &lock).is_some(), is_blocked);
                if is_blocked || random.u8(..4) == 0 {
                    table.unlock(&key, owner as u64, &lock);
                    model[owner][first..=last].fill(None);
                } else {
                    let holder = LockHolder { inode: InodeId(2), handle: HandleId(1), owner: owner as u64, pid: 1 };
                    table.lock(&key, holder, lock, None);
                    model[owner][first..=last].fill(Some(is_exclusive));
                }
            }
            std::mem::forget(table);
        }
    }
}
