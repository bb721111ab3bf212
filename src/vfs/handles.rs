//! Open files, and what all handles of one inode share.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock};

use super::data_path::DataPath;
use super::{Result, Vfs, VfsError};
use crate::cache::{StagedFile, StagedId};
use crate::namespace::{Inode, InodeId, SourcePath};
use crate::read::{OpenFile, Pattern};
use crate::store::Object;
use crate::write::WriteHandle;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HandleId(pub u64);

pub struct HandleTable<T> {
    next: AtomicU64,
    handles: RwLock<HashMap<HandleId, Arc<T>>>,
}

impl<T> Default for HandleTable<T> {
    fn default() -> Self {
        Self { next: 1.into(), handles: RwLock::default() }
    }
}

impl<T> HandleTable<T> {
    pub fn insert(&self, handle: T) -> HandleId {
        let id = HandleId(self.next.fetch_add(1, Relaxed));
        self.handles.write().insert(id, Arc::new(handle));
        id
    }

    pub fn get(&self, id: HandleId) -> Result<Arc<T>> {
        self.handles.read().get(&id).cloned().ok_or(VfsError::BadHandle)
    }

    pub fn remove(&self, id: HandleId) -> Option<Arc<T>> {
        self.handles.write().remove(&id)
    }

    pub fn remove_where(&self, unwanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        self.handles.write().extract_if(|_, handle| unwanted(handle)).map(|(_, handle)| handle).collect()
    }

    pub fn count(&self) -> usize {
        self.handles.read().len()
    }
}

pub struct OpenInode {
    pub inode: Arc<Inode>,
    /// Held from the start of an open for writing until its route is decided.
    pub opening_for_write: tokio::sync::Mutex<()>,
    pub state: Mutex<OpenState>,
}

#[derive(Default)]
pub struct OpenState {
    pub data_path: DataPath,
    /// The object that was last read through this inode.
    pub source: Option<Arc<OpenFile>>,
    /// The staged file that was last read through this inode.
    pub staged_reader: Option<(StagedId, Arc<File>)>,
    pub backing_staged: Option<Arc<StagedFile>>,
}

/// Dropping it closes it, whether or not the open got as far as the kernel.
pub struct Handle {
    vfs: Arc<Vfs>,
    pub open_inode: Arc<OpenInode>,
    pub pattern: Pattern,
    /// Where the latest read ended, and how far the pages behind it have been dropped.
    pub read_to: AtomicU64,
    pub dropped_to: AtomicU64,
    pub writing: Option<WriteHandle>,
    /// The id of the thread that opened it.
    pub opener: u32,
    /// `O_SYNC`, on a path where the kernel sends no FSYNC of its own.
    pub syncs_each_write: bool,
}

pub type OpenInodes = Mutex<HashMap<InodeId, (Arc<OpenInode>, usize)>>;

impl Vfs {
    pub(super) fn new_handle(self: &Arc<Self>, inode: Arc<Inode>) -> Handle {
        let mut open = self.open_inodes.lock();
        let new = || {
            (
                Arc::new(OpenInode {
                    inode: inode.clone(),
                    opening_for_write: Default::default(),
                    state: Mutex::default(),
                }),
                0,
            )
        };
        let (open_inode, handles) = open.entry(inode.id).or_insert_with(new);
        *handles += 1;
        Handle {
            vfs: self.clone(),
            open_inode: open_inode.clone(),
            pattern: Pattern::default(),
            read_to: 0.into(),
            dropped_to: 0.into(),
            writing: None,
            opener: 0,
            syncs_each_write: false,
        }
    }

    /// The reader's state for `object`, which changes when the file is renamed or uploaded.
    pub(super) fn source_of(
        &self,
        open_inode: &OpenInode,
        object: Object,
        sampled_at: Option<&SourcePath>,
    ) -> Arc<OpenFile> {
        let mut open = open_inode.state.lock();
        let is_current = |source: &&Arc<OpenFile>| {
            source.file.object.key == object.key && source.file.object.version == object.version
        };
        if let Some(source) = open.source.as_ref().filter(is_current) {
            return source.clone();
        }
        open.source.insert(Arc::new(self.reader.open(object, sampled_at))).clone()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.leave_inode();
        // Last, because whoever waits for the close counts on passthrough having let go of the file.
        drop(self.writing.take());
    }
}

impl Handle {
    fn leave_inode(&self) {
        let mut open = self.vfs.open_inodes.lock();
        let Entry::Occupied(mut known) = open.entry(self.open_inode.inode.id) else { return };
        known.get_mut().1 -= 1;
        if known.get().1 == 0 {
            known.remove();
            drop(open);
            let backing = std::mem::take(&mut *self.open_inode.state.lock()).backing_staged;
            if let (Some(staged), Ok(writer)) = (backing, self.vfs.writer.of(&self.open_inode.inode)) {
                writer.files.record_unused(&staged);
            }
        }
    }
}
