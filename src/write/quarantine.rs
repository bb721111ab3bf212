//! Files that a crash may have torn. The mount shows what came before them instead, until a person
//! releases or discards them.

use std::sync::Arc;

use super::journal::records::{QuarantineRecord, row_key};
use super::queue::{Change, Operation, markers_last, path_of};
use super::shared_queue::{Locked, NameUpdate, SharedQueue};
use super::view;
use crate::cache::Stamp;
use crate::namespace::{DirEntry, FileInfo};
use crate::paths;
use crate::runtime::Blocking;
use crate::staging::StagedFile;
use crate::store::Precondition;
use crate::sync::Mutex;

#[derive(Clone)]
pub struct Quarantined {
    pub key: String,
    pub file: Arc<StagedFile>,
    pub record: QuarantineRecord,
}

impl Quarantined {
    /// Whether `sync` is owed it. An open file is dirty after a close that the kernel has yet to confirm.
    pub fn was_promised(&self) -> bool {
        !self.record.was_open || self.record.was_dirty
    }

    /// Whether a stored object is neither the one that this file was to replace, nor an earlier save.
    fn is_outdated_by(&self, stored: &FileInfo, stamp: Stamp) -> bool {
        let modified = stored.attributes.and_then(|attributes| attributes.mtime).unwrap_or(stored.modified);
        !Precondition::from(&self.record.base).allows(Some(&stored.version)) && modified > stamp.changed
    }
}

/// One source's quarantined files. Its lock may be taken under the queue's.
pub struct Quarantine {
    queue: Arc<SharedQueue>,
    files: Mutex<Vec<Quarantined>>,
}

impl Quarantine {
    pub fn new(queue: Arc<SharedQueue>, files: Vec<Quarantined>) -> Self {
        Self { queue, files: Mutex::new(files) }
    }

    fn row_of(&self, it: &Quarantined) -> Vec<u8> {
        row_key(&self.queue.source.store.address(&it.key), it.file.id.0)
    }

    pub fn add(&self, locked: &mut Locked, it: Quarantined) {
        tracing::warn!(key = it.key, "setting an unfinished write aside: {}", it.record.reason);
        locked.unsaved.quarantine.insert(self.row_of(&it), Some(it.record.clone()));
        self.files.lock().push(it);
    }

    pub fn within(&self, tree: &str) -> Vec<Quarantined> {
        self.files.lock().iter().filter(|file| paths::is_within(path_of(&file.key), tree)).cloned().collect()
    }

    fn remove(&self, locked: &mut Locked, it: &Quarantined) {
        locked.unsaved.quarantine.insert(self.row_of(it), None);
        self.files.lock().retain(|other| other.file.id != it.file.id);
    }

    /// The files at or below `tree`, in the order to release them in, each with what the mount shows in its place.
    pub fn look_up(&self, io: &Blocking, tree: &str) -> Vec<(Quarantined, Option<DirEntry>)> {
        let mut files = self.within(tree);
        files.sort_by_key(|file| markers_last(&file.key, self.queue.role_of(&file.key)));
        let shown = |key: &str| self.queue.namespace.resolver.peek_blocking(io, &self.queue.path(key));
        files.into_iter().map(|file| (file.clone(), shown(&file.key))).collect()
    }

    /// Queues files as they are. They must have been looked up in the same step. Returns how many.
    pub fn release(&self, locked: &mut Locked, files: Vec<(Quarantined, Option<DirEntry>)>) -> usize {
        let namespace = &self.queue.namespace;
        let mut released = 0;
        for (it, shown) in files {
            let Ok(stamp) = it.file.stamp() else { continue };
            // A newer write to the same path wins, whether it is pending or stored.

            let is_pending = !view::changes_of_name(locked.queue.table(), path_of(&it.key)).is_empty();
            if is_pending || shown.as_ref().is_some_and(|entry| it.is_outdated_by(&entry.info, stamp)) {
                continue;
            }
            self.remove(locked, &it);
            if let Some(inode) = shown.and_then(|entry| namespace.inodes.get(entry.info.inode)) {
                namespace.kernel.invalidate(&inode);
            }
            let owner = (&it.record.owner).into();
            let mut change = Change::new(&it.key, Operation::Upload(it.file.id), owner, self.queue.role_of(&it.key));
            change.attributes = it.record.attributes.map(Into::into);
            locked.files.insert(it.file.id, it.file);
            locked.queue.put_whole(change, (&it.record.base).into(), Some(stamp));
            locked.name_updates.push(NameUpdate::Show(it.key));
            released += 1;
        }
        released
    }

    /// Forgets the files at or below `tree`, and returns them to be removed.
    pub fn discard(&self, locked: &mut Locked, tree: &str) -> Vec<Quarantined> {
        let files = self.within(tree);
        for it in &files {
            self.remove(locked, it);
        }
        files
    }
}
