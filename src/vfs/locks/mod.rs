//! `flock` and `fcntl` locks, for a mount in a cache group. On any other the kernel keeps them, and nothing comes here.
//!
//! Conflicts between the programs of this node are settled in the `LockTable`, and each lock also needs a `Grant` from
//! the group. Lock order: the table, and then an inode or the group's grants.

mod table;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;

pub use table::LockHolder;
use table::{FileKey, HeldLock, LockTable};

use super::tree::MountTree;
use super::{HandleId, Result};
use crate::clock::Instant;
use crate::group::wire::{FileLock, LockFamily, WantedLock};
use crate::group::{Grant, LockClient, NoLockServer};
use crate::namespace::{Inode, InodeId};
use crate::sync::Mutex;

/// The kernel reports the last close of a file in the background. So a program that does not want to wait may find a
/// lock whose holder has already gone on, and gives it this long to end.
const RELEASE_TAKES: Duration = Duration::from_millis(50);
/// A program that does not want to wait still does so while a lock server is being replaced.
const ELECTION_TAKES: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error("another program has the lock")]
    Taken,
    #[error(
        "the lock on {0} was lost, because this node could not renew its lease; another node may have had it since"
    )]
    Lost(String),
    #[error("this node holds too many file locks")]
    TooMany,
    #[error(transparent)]
    NoServer(#[from] NoLockServer),
}

/// A lock that is in the way of another.
pub struct Conflict {
    pub lock: FileLock,
    /// This is `None` for a lock on another node.
    pub pid: Option<u32>,
}

pub struct FileLocks {
    table: Mutex<LockTable>,
    /// It spares closes and writes the table's lock on a mount that has never had a lock.
    is_used: AtomicBool,
    /// It wakes the waiters whenever the table has lost a lock.
    unlocked: Notify,
    client: Option<Arc<LockClient>>,
    tree: Arc<MountTree>,
}

impl FileLocks {
    /// It must come before the node joins its group.
    pub(super) fn new(tree: Arc<MountTree>) -> Self {
        let node = tree.node();
        let client = node.group.as_ref().map(|group| group.locks().clone());
        if let Some(client) = &client {
            client.take_over(node.handover.clone());
        }
        let table = LockTable::new(client.clone(), node.handover.clone());
        let is_used = AtomicBool::new(!table.is_empty());
        Self { table: Mutex::new(table), is_used, unlocked: Notify::new(), client, tree }
    }

    fn key_of(&self, inode: InodeId) -> Result<FileKey> {
        if let Some(key) = self.table.lock().key_of(inode) {
            return Ok(key);
        }
        let path = self.tree.inode(inode)?.path();
        Ok(path.map_or(FileKey::Unlinked(inode), |path| FileKey::Address(path.address())))
    }

    /// `None` if the group has no say in it.
    fn for_group(&self, key: &FileKey, lock: FileLock) -> Option<(&LockClient, WantedLock)> {
        Some((self.client.as_deref()?, WantedLock { address: key.address()?.to_owned(), lock }))
    }

    fn local_conflict(&self, key: &FileKey, owner: u64, lock: &FileLock) -> Option<Conflict> {
        let table = self.table.lock();
        table.conflict(key, owner, lock).map(|held| Conflict { lock: held.lock, pid: Some(held.holder.pid) })
    }

    /// The inner error is what is in the way. Without `waits`, it gives up on a group that has no lock server.
    async fn ask(
        &self,
        key: &FileKey,
        owner: u64,
        lock: FileLock,
        waits: bool,
    ) -> Result<std::result::Result<Option<Grant>, Conflict>> {
        if let Some(conflict) = self.local_conflict(key, owner, &lock) {
            return Ok(Err(conflict));
        }
        let Some((client, wanted)) = self.for_group(key, lock) else { return Ok(Ok(None)) };
        let began = Instant::now();
        loop {
            match client.acquire(&wanted).await {
                Ok(answer) => return Ok(answer.map(Some).map_err(|lock| Conflict { lock, pid: None })),
                Err(error) if !waits && began.elapsed() >= ELECTION_TAKES => return Err(LockError::from(error).into()),
                Err(NoLockServer) => LockClient::back_off().await,
            }
        }
    }

    /// For `F_GETLK`.
    pub async fn test(&self, holder: LockHolder, lock: FileLock) -> Result<Option<Conflict>> {
        let conflict = self.ask(&self.key_of(holder.inode)?, holder.owner, lock, false).await?.err();
        // The group has been asked by taking the lock for a moment.
        self.tell_group().await;
        Ok(conflict)
    }

    /// It may be dropped at any point.
    pub async fn lock(&self, holder: LockHolder, lock: FileLock, waits: bool) -> Result<()> {
        self.is_used.store(true, Relaxed);
        let is_own = |held: &HeldLock| held.holder.owner == holder.owner && held.lock.family == lock.family;
        // As in the kernel, a shared `flock` ends before it becomes exclusive, so two that try do not block each other.
        let is_upgraded =
            |held: &HeldLock| lock.family == LockFamily::Flock && lock.is_exclusive && !held.lock.is_exclusive;
        self.remove(holder.inode, |held| is_own(held) && (held.is_lost() || is_upgraded(held))).await?;
        let mut refused_at = None;
        loop {
            let unlocked = self.unlocked.notified();
            let key = self.key_of(holder.inode)?;
            if self.table.lock().is_full() {
                return Err(LockError::TooMany.into());
            }
            let conflict = match self.ask(&key, holder.owner, lock, waits).await? {
                Ok(grant) => match self.insert(&key, holder, lock, grant)? {
                    true => return Ok(()),
                    false => continue,
                },
                Err(conflict) => conflict,
            };
            let may_be_free = async {
                match self.for_group(&key, lock).filter(|_| conflict.pid.is_none()) {
                    Some((client, wanted)) => client.await_unlock(&wanted).await,
                    None => unlocked.await,
                }
            };
            if waits {
                may_be_free.await;
                continue;
            }
            let left = RELEASE_TAKES.saturating_sub(refused_at.get_or_insert_with(Instant::now).elapsed());
            if left.is_zero() || timeout(left, may_be_free).await.is_err() {
                return Err(LockError::Taken.into());
            }
        }
    }

    /// False if another program or a rename has come first.
    fn insert(&self, key: &FileKey, holder: LockHolder, lock: FileLock, grant: Option<Grant>) -> Result<bool> {
        let is_moved = self.key_of(holder.inode)? != *key;
        let mut table = self.table.lock();
        let is_free = !is_moved && table.conflict(key, holder.owner, &lock).is_none();
        // The group hears of what it replaces in the background, since no signal may end the call once it has the lock.
        if is_free && table.lock(key, holder, lock, grant) {
            self.unlocked.notify_waiters();
        }
        Ok(is_free)
    }

    /// The mode of `range` does not matter.
    pub async fn unlock(&self, holder: LockHolder, range: FileLock) -> Result<()> {
        let key = self.key_of(holder.inode)?;
        let taken = {
            let mut table = self.table.lock();
            let is_split = |held: &HeldLock| {
                held.holder.owner == holder.owner && held.lock.overlaps(&range) && held.lock.around(&range).count() > 1
            };
            if table.is_full() && table.locks(&key).iter().any(is_split) {
                return Err(LockError::TooMany.into());
            }
            table.unlock(&key, holder.owner, &range)
        };
        self.end(holder.inode, taken).await
    }

    /// For each `close` that the kernel reports. As POSIX says, it ends the process's `fcntl` locks on the file.
    pub async fn flush(&self, inode: InodeId, handle: HandleId, owner: u64) -> Result<()> {
        let kept = self.check(inode, handle);
        self.remove(inode, |held| held.holder.owner == owner && held.lock.family == LockFamily::Fcntl).await?;
        kept
    }

    /// For the last close of an open file. The group is told in the background.
    pub fn release(&self, inode: InodeId, handle: HandleId) {
        if !self.take(inode, |held| held.holder.handle == handle).is_empty() {
            self.unlocked.notify_waiters();
        }
    }

    /// Fails if a lock that was taken through an open file has been lost.
    pub fn check(&self, inode: InodeId, handle: HandleId) -> Result<()> {
        if !self.is_used.load(Relaxed) {
            return Ok(());
        }
        let is_lost = |held: &HeldLock| held.holder.handle == handle && held.is_lost();
        let table = self.table.lock();
        match table.key_of(inode).is_some_and(|key| table.locks(&key).iter().any(is_lost)) {
            true => Err(self.lost(inode).into()),
            false => Ok(()),
        }
    }

    /// Has the locks follow their files, after a name in a folder has been removed or renamed on this mount.
    pub(super) async fn follow(&self, folder: &Inode, name: &str) {
        let Some(folder) = self.is_used.load(Relaxed).then(|| folder.path()).flatten() else { return };
        let present_key = |id| {
            let inode = self.tree.inode(id).ok()?;
            let is_unlinked = inode.state().unlinked;
            Some(if is_unlinked { FileKey::Unlinked(id) } else { FileKey::Address(inode.path()?.address()) })
        };
        let has_moved = self.table.lock().follow(&folder.child(name).address(), present_key);
        if has_moved {
            self.record_unlock().await;
        }
    }

    fn lost(&self, inode: InodeId) -> LockError {
        let path = self.tree.inode(inode).ok().and_then(|inode| inode.path());
        LockError::Lost(path.map(|path| path.in_mount()).unwrap_or_default())
    }

    fn take(&self, inode: InodeId, is_wanted: impl Fn(&HeldLock) -> bool) -> Vec<HeldLock> {
        if !self.is_used.load(Relaxed) {
            return Vec::new();
        }
        let mut table = self.table.lock();
        table.key_of(inode).map(|key| table.take(&key, is_wanted)).unwrap_or_default()
    }

    async fn remove(&self, inode: InodeId, is_wanted: impl Fn(&HeldLock) -> bool) -> Result<()> {
        let taken = self.take(inode, is_wanted);
        self.end(inode, taken).await
    }

    /// Drops locks that have left the table. It fails if one of them had been lost.
    async fn end(&self, inode: InodeId, taken: Vec<HeldLock>) -> Result<()> {
        if taken.is_empty() {
            return Ok(());
        }
        let is_lost = taken.iter().any(HeldLock::is_lost);
        drop(taken);
        self.record_unlock().await;
        if is_lost { Err(self.lost(inode).into()) } else { Ok(()) }
    }

    async fn record_unlock(&self) {
        self.unlocked.notify_waiters();
        self.tell_group().await;
    }

    async fn tell_group(&self) {
        if let Some(client) = &self.client {
            // This is boxed, or every close on every mount would carry its size.
            Box::pin(client.tell()).await;
        }
    }
}
