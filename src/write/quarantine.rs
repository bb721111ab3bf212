//! Files that a crash may have torn, and commit markers that have lost their files. The mount shows what came before
//! them instead, until a person releases or discards them.

use std::sync::Arc;

use super::authors::Authors;
use super::journal::records::{QuarantineRecord, row_key};
use super::queue::{Change, Operation, markers_last, path_of};
use super::shared_queue::{Locked, NameUpdate, SharedQueue};
use super::view;
use crate::cache::Stamp;
use crate::group::wire::NameState;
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

/// A quarantined file that still has its bytes, as `Quarantine::look_up` has found it.
pub struct Releasable {
    quarantined: Quarantined,
    stamp: Stamp,
    /// What the mount shows in its place.
    shown: Option<DirEntry>,
}

/// One source's quarantined files. Its lock may be taken under the queue's.
pub struct Quarantine {
    queue: Arc<SharedQueue>,
    files: Mutex<Vec<Quarantined>>,
}

impl Quarantine {
    pub fn new(queue: Arc<SharedQueue>, files: Vec<Quarantined>) -> Self {
        let quarantine = Self { queue, files: Mutex::default() };
        for file in &files {
            quarantine.record_intent(file, true);
        }
        *quarantine.files.lock() = files;
        quarantine
    }

    /// Other nodes' commit markers wait for a file that was closed, so they must not go if this node is lost with it.
    /// The intent has a name that no file can have, since the file's own may be in use again.
    fn record_intent(&self, quarantined: &Quarantined, is_kept: bool) {
        let Some(group) = self.queue.services.group.as_ref().filter(|_| quarantined.record.was_dirty) else { return };
        let address = format!("{}\0{}", self.queue.path(&quarantined.key).address(), quarantined.file.id.0);
        let unsent_by = is_kept.then_some(quarantined.record.owner.uid);
        group.intents().holder.record(&address, NameState { pending: None, unsent_by });
    }

    fn row_of(&self, quarantined: &Quarantined) -> Vec<u8> {
        row_key(&self.queue.source.store.address(&quarantined.key), quarantined.file.id.0)
    }

    pub fn add(&self, locked: &mut Locked, quarantined: Quarantined) {
        tracing::warn!(key = quarantined.key, "setting an unfinished write aside: {}", quarantined.record.reason);
        locked.unsaved.quarantine.insert(self.row_of(&quarantined), Some(quarantined.record.clone()));
        self.record_intent(&quarantined, true);
        self.files.lock().push(quarantined);
    }

    pub fn within(&self, tree: &str) -> Vec<Quarantined> {
        self.files.lock().iter().filter(|file| paths::is_within(path_of(&file.key), tree)).cloned().collect()
    }

    /// With a `user`, only the files that are wholly that user's.
    fn chosen(&self, tree: &str, user: Option<u32>) -> Vec<Quarantined> {
        let mut files = self.within(tree);
        files.retain(|file| {
            user.is_none_or(|uid| Authors::of_quarantined(file, self.queue.source.access).are_only(uid))
        });
        files
    }

    fn remove(&self, locked: &mut Locked, quarantined: &Quarantined) {
        locked.unsaved.quarantine.insert(self.row_of(quarantined), None);
        self.record_intent(quarantined, false);
        self.files.lock().retain(|other| other.file.id != quarantined.file.id);
    }

    /// The files at or below `tree`, in the order to release them in.
    pub fn look_up(&self, io: &Blocking, tree: &str, user: Option<u32>) -> Vec<Releasable> {
        let mut files = self.chosen(tree, user);
        files.sort_by_key(|file| markers_last(&file.key, self.queue.role_of(&file.key)));
        let mut releasable = Vec::new();
        for quarantined in files {
            let Ok(stamp) = quarantined.file.stamp(io) else { continue };
            let shown = self.queue.namespace.resolver.peek_blocking(io, &self.queue.path(&quarantined.key));
            releasable.push(Releasable { quarantined, stamp, shown });
        }
        releasable
    }

    /// Queues files as they are. They must have been looked up in the same step. Returns how many.
    pub fn release(&self, locked: &mut Locked, files: Vec<Releasable>) -> usize {
        let namespace = &self.queue.namespace;
        let mut released = 0;
        for Releasable { quarantined, stamp, shown } in files {
            // A newer write to the same path wins, whether it is pending or stored.
            let is_pending = !view::changes_of_name(locked.queue.table(), path_of(&quarantined.key)).is_empty();
            if is_pending || shown.as_ref().is_some_and(|entry| quarantined.is_outdated_by(&entry.info, stamp)) {
                continue;
            }
            self.remove(locked, &quarantined);
            if let Some(inode) = shown.and_then(|entry| namespace.inodes.get(entry.info.inode)) {
                namespace.kernel.invalidate(&inode);
            }
            let owner = (&quarantined.record.owner).into();
            let attributes = quarantined.record.attributes.map(Into::into);
            let role = self.queue.role_with(&quarantined.key, attributes);
            let upload = Operation::Upload(quarantined.file.id);
            let change = Change { attributes, ..Change::new(&quarantined.key, upload, owner, role) };
            locked.files.insert(quarantined.file.id, quarantined.file);
            locked.queue.staged().put_whole(change, (&quarantined.record.base).into(), Some(stamp));
            locked.name_updates.push(NameUpdate::Show(quarantined.key));
            released += 1;
        }
        released
    }

    /// Forgets the files at or below `tree`, and returns them to be removed.
    pub fn discard(&self, locked: &mut Locked, tree: &str, user: Option<u32>) -> Vec<Quarantined> {
        let files = self.chosen(tree, user);
        for quarantined in &files {
            self.remove(locked, quarantined);
        }
        files
    }
}
