//! Inodes: the files and folders that the kernel, or a pending write, refers to.

use std::collections::HashMap;
use std::collections::hash_map::Entry as MapEntry;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard, RwLock};

use super::entry::{Entry, InodeId, Kind, Place, Source};
use crate::cache::StagedFile;
use crate::clock::Timestamp;
use crate::store::{Attributes, Object, ObjectVersion};

#[derive(Clone)]
pub enum Content {
    /// In the store, under the node's own path.
    Clean(ObjectVersion),
    /// In the store, under this key: the node has been renamed or unlinked.
    Elsewhere(Box<(String, ObjectVersion)>),
    Staged(Arc<StagedFile>),
}

#[derive(Clone)]
pub struct NodeState {
    /// `None` for the root of the mount or of a source.
    pub parent: Option<Arc<Node>>,
    pub name: Box<str>,
    pub content: Content,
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

pub struct Node {
    pub id: InodeId,
    pub kind: Kind,
    /// `None` for the root of a mount with several sources.
    pub source: Option<Arc<Source>>,
    state: Mutex<NodeState>,
}

impl Node {
    pub fn new(source: Option<Arc<Source>>, parent: Option<Arc<Node>>, name: &str, entry: Entry) -> Arc<Self> {
        let Entry { inode, kind, version, modified, attributes } = entry;
        let (name, content, check_at) = (name.into(), Content::Clean(version), Timestamp::LONG_AGO);
        let state = NodeState {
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

    pub fn state(&self) -> MutexGuard<'_, NodeState> {
        self.state.lock()
    }

    pub fn staged(&self) -> Option<Arc<StagedFile>> {
        match &self.state().content {
            Content::Staged(file) => Some(file.clone()),
            Content::Clean(_) | Content::Elsewhere(_) => None,
        }
    }

    fn path(&self) -> String {
        let state = self.state();
        let Some(parent) = state.parent.clone() else { return String::new() };
        let name = state.name.clone();
        drop(state);
        let mut path = parent.path();
        if !path.is_empty() {
            path.push('/');
        }
        path + &name
    }

    pub fn place(&self) -> Option<Place> {
        Some(Place { source: self.source.clone()?, path: self.path() })
    }

    /// Where the store has its bytes. `None` while it is staged.
    pub fn object(&self) -> Option<Object> {
        // The path is read first: a rename changes the content before it changes the name.
        let place = self.place()?;
        match &self.state().content {
            Content::Clean(version) => Some(place.object(self.kind, version.clone())),
            Content::Elsewhere(at) => {
                Some(Object { store: place.source.store.clone(), key: at.0.clone(), version: at.1.clone() })
            }
            Content::Staged(_) => None,
        }
    }

    pub fn entry(&self) -> Entry {
        let state = self.state();
        let version = match &state.content {
            Content::Clean(version) => version.clone(),
            Content::Elsewhere(at) => at.1.clone(),
            Content::Staged(file) => ObjectVersion::new("", file.metadata().map_or(0, |metadata| metadata.len())),
        };
        Entry { inode: self.id, kind: self.kind, version, modified: state.modified, attributes: state.attributes }
    }
}

/// The nodes that the kernel knows, each with the number of lookups that it has yet to forget.
#[derive(Default)]
pub struct Inodes(RwLock<HashMap<InodeId, (Arc<Node>, u64)>>);

impl Inodes {
    pub fn get(&self, id: InodeId) -> Option<Arc<Node>> {
        self.0.read().get(&id).map(|(node, _)| node.clone())
    }

    /// Counts one lookup. A node that is known already wins, since it may be newer than any record.
    pub fn remember(&self, id: InodeId, make: impl FnOnce() -> Arc<Node>) -> Arc<Node> {
        let mut nodes = self.0.write();
        let (node, lookups) = nodes.entry(id).or_insert_with(|| (make(), 0));
        *lookups += 1;
        node.clone()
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
