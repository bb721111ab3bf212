//! What programs still hold of one source when a daemon takes the mount over.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::queue::path_of;
use super::shared_queue::SharedQueue;
use crate::namespace::{Inode, Kind, SourcePath};
use crate::paths;
use crate::runtime::Blocking;
use crate::staging::{StagedFile, StagedId};

/// It is empty at the start of a mount, when every writer that the journal knows of is gone.
#[derive(Default)]
pub struct Survivors {
    inodes: Vec<Arc<Inode>>,
    files: BTreeMap<StagedId, Arc<StagedFile>>,
    /// The kernel has no inode for these yet.
    new_files: Vec<StagedId>,
}

fn has_same_bytes(inherited: &Inode, shown: &Inode) -> bool {
    let staged_id = |inode: &Inode| inode.staged().map(|file| file.id);
    let version = |inode: &Inode| inode.state().content.version().cloned();
    let is_folder = shown.kind == Kind::Folder;
    inherited.kind == shown.kind
        && (is_folder || staged_id(inherited) == staged_id(shown) && version(inherited) == version(shown))
}

impl Survivors {
    /// `inodes` are those that the kernel holds, and `new_files` those of creates that it is about to send again.
    pub fn new(inodes: Vec<Arc<Inode>>, new_files: Vec<StagedId>) -> Self {
        let files = inodes.iter().filter_map(|inode| inode.staged()).map(|file| (file.id, file)).collect();
        Self { inodes, files, new_files }
    }

    /// The queue must share it with its inode, since it counts its writers.
    pub fn file(&self, id: StagedId) -> Option<Arc<StagedFile>> {
        self.files.get(&id).cloned()
    }

    /// Whether a file that the journal calls open still is.
    pub fn may_be_writing(&self, id: StagedId) -> bool {
        self.files.contains_key(&id) || self.is_being_made(id)
    }

    /// Whether the request that has made a file is still to be answered.
    pub fn is_being_made(&self, id: StagedId) -> bool {
        self.new_files.contains(&id)
    }

    /// Recovery shows each pending change by a new inode. This puts the one that the kernel holds in its place, or an
    /// open file and its name would become two files.
    pub fn show(&self, io: &Blocking, queue: &SharedQueue) {
        if self.inodes.is_empty() {
            return;
        }
        queue.edit_blocking(io, |locked| {
            let table = locked.queue.table();
            let names: BTreeSet<&str> =
                table.ids().into_iter().map(|id| paths::split(path_of(&table[id].key)).1).collect();
            let mut candidates: Vec<&Arc<Inode>> =
                self.inodes.iter().filter(|inode| inode.has_name_that(|name| names.contains(name))).collect();
            // The kernel may hold older inodes of the same name too. The last one wins.
            candidates.sort_by_key(|inode| (!inode.state().is_replaced, inode.id.0));
            for inode in candidates {
                if let Some(path) = inode.path() {
                    show_in_place(queue, &path, inode);
                }
            }
        });
        for inode in self.inodes.iter().filter(|inode| is_lost(queue, inode)) {
            let path = inode.path().map(|path| path.in_mount());
            tracing::warn!(path, "the journal has lost a file that was being written; its writers get errors");
            queue.namespace.kernel.invalidate(inode);
            queue.namespace.inodes.forget(inode.id, u64::MAX);
        }
    }
}

fn show_in_place(queue: &SharedQueue, path: &SourcePath, inode: &Arc<Inode>) {
    let local = &queue.namespace.local;
    let Some(shown) = local.inode_at(path).filter(|shown| has_same_bytes(inode, shown)) else { return };
    // The rename of a folder does not write the records of all the inodes below it.
    let content = shown.state().content.clone();
    inode.state().content = content;
    local.show(path, inode.clone());
}

/// Whether it has a name and a staged file that nothing is going to upload. Its row could not be written then.
fn is_lost(queue: &SharedQueue, inode: &Inode) -> bool {
    let Some(file) = inode.staged() else { return false };
    let is_unlinked = inode.state().unlinked;
    !is_unlinked && queue.staged_file(file.id).is_none()
}
