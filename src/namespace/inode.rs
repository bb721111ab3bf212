//! Inodes: the files and folders that the kernel, or a pending write, refers to.

use std::collections::HashMap;
use std::collections::hash_map::Entry as MapEntry;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard, RwLock};

use super::entry::{FileInfo, InodeId, Kind, Source, SourcePath};
use crate::cache::StagedFile;
use crate::clock::Timestamp;
use crate::store::{Attributes, Object, ObjectVersion};

#[derive(Clone)]
pub enum InodeData {
    /// In the store, under the node's own path.
    Clean(ObjectVersion),
    /// In the store, under this key: the node has been renamed or unlinked.
    Elsewhere(Box<(String, ObjectVersion)>),
    Staged(Arc<StagedFile>),
}

#[derive(Clone)]
pub struct InodeState {
    /// `None` for the root of the mount or of a source.
    pub parent: Option<Arc<Inode>>,
    pub name: Box<str>,
    pub content: InodeData,
    pub modified: Timestamp,
    /// The last local change to its name or attributes.
    pub changed: Timestamp,
    pub attributes: Option<Attributes>,
    /// It no longer has a name on this mount.
    pub unlinked: bool,
    pub made_here: bool,
    /// A folder in which this mount has made or removed a name.
    pub written_in: bool,
    /// It has been written on passthrough, past any pages that `fadvise` had put in the mount's own cache.
    pub has_stale_pages: bool,
    /// When an open should next check that the name is not about to expire.
    pub(super) check_at: Timestamp,
}

pub struct Inode {
    pub id: InodeId,
    pub kind: Kind,
    /// `None` for the root of a mount with several sources.
    pub source: Option<Arc<Source>>,
    state: Mutex<InodeState>,
}

impl Inode {
    pub fn new(source: Option<Arc<Source>>, parent: Option<Arc<Inode>>, name: &str, info: FileInfo) -> Arc<Self> {
        let FileInfo { inode, kind, version, modified, attributes } = info;
        let (name, content, check_at) = (name.into(), InodeData::Clean(version), Timestamp::LONG_AGO);
        let state = InodeState {
            parent,
            name,
            content,
            modified,
            changed: modified,
            attributes,
            unlinked: false,
            made_here: false,
            written_in: false,
            has_stale_pages: false,
            check_at,
        };
        Arc::new(Self { id: inode, kind, source, state: Mutex::new(state) })
    }

    pub fn state(&self) -> MutexGuard<'_, InodeState> {
        self.state.lock()
    }

    pub fn staged(&self) -> Option<Arc<StagedFile>> {
        match &self.state().content {
            InodeData::Staged(file) => Some(file.clone()),
            InodeData::Clean(_) | InodeData::Elsewhere(_) => None,
        }
    }

    fn relative_path(&self) -> String {
        let state = self.state();
        let Some(parent) = state.parent.clone() else { return String::new() };
        let name = state.name.clone();
        drop(state);
        let mut path = parent.relative_path();
        if !path.is_empty() {
            path.push('/');
        }
        path + &name
    }

    pub fn path(&self) -> Option<SourcePath> {
        Some(SourcePath { source: self.source.clone()?, relative: self.relative_path() })
    }

    /// Where the store has its bytes. `None` while it is staged.
    pub fn object(&self) -> Option<Object> {
        // The path is read first: a rename changes the content before it changes the name.
        let path = self.path()?;
        match &self.state().content {
            InodeData::Clean(version) => Some(path.object(self.kind, version.clone())),
            InodeData::Elsewhere(at) => {
                Some(Object { store: path.source.store.clone(), key: at.0.clone(), version: at.1.clone() })
            }
            InodeData::Staged(_) => None,
        }
    }

    pub fn info(&self) -> FileInfo {
        let state = self.state();
        let version = match &state.content {
            InodeData::Clean(version) => version.clone(),
            InodeData::Elsewhere(at) => at.1.clone(),
            InodeData::Staged(file) => ObjectVersion::new("", file.metadata().map_or(0, |metadata| metadata.len())),
        };
        FileInfo { inode: self.id, kind: self.kind, version, modified: state.modified, attributes: state.attributes }
    }
}

/// The nodes that the kernel knows, each with the number of lookups that it has yet to forget.
#[derive(Default)]
pub struct InodeTable(RwLock<HashMap<InodeId, (Arc<Inode>, u64)>>);

impl InodeTable {
    pub fn get(&self, id: InodeId) -> Option<Arc<Inode>> {
        self.0.read().get(&id).map(|(inode, _)| inode.clone())
    }

    /// Counts one lookup. A node that is known already wins, since it may be newer than any record.
    pub fn remember(&self, id: InodeId, make: impl FnOnce() -> Arc<Inode>) -> Arc<Inode> {
        let mut nodes = self.0.write();
        let (inode, lookups) = nodes.entry(id).or_insert_with(|| (make(), 0));
        *lookups += 1;
        inode.clone()
    }

    pub fn forget(&self, id: InodeId, lookups: u64) {
        if id != InodeId::ROOT
            && let MapEntry::Occupied(mut known) = self.0.write().entry(id)
        {
            known.get_mut().1 = known.get().1.saturating_sub(lookups);
            if known.get().1 == 0 {
                known.remove();
            }
        }
    }

    pub fn count(&self) -> usize {
        self.0.read().len()
    }
}
