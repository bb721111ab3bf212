//! Inodes: the files and folders that the kernel, or a pending write, refers to.
//!
//! The table's lock is never held together with an inode's, and no two inodes are locked at once.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::Metadata;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::info::{DirEntry, FileInfo, InodeId, Kind};
use super::source::{Source, SourcePath};
use crate::clock::Timestamp;
use crate::runtime::without_waiting;
use crate::staging::StagedFile;
use crate::store::{Attributes, Object, ObjectVersion};
use crate::sync::{Mutex, MutexGuard, RwLock};

/// Where an inode's bytes are.
#[derive(Clone)]
pub enum InodeContent {
    /// In the store, under the inode's own path.
    Clean(ObjectVersion),
    /// In the store, under another key: the inode has been renamed or unlinked.
    Elsewhere(Box<StoredAt>),
    Staged(Arc<StagedFile>),
}

impl InodeContent {
    pub fn elsewhere(key: &str, version: ObjectVersion) -> Self {
        Self::Elsewhere(Box::new(StoredAt { key: key.to_owned(), version }))
    }

    /// `staged` is what `Inode::inspect` has found.
    pub fn size(&self, staged: Option<&Metadata>) -> u64 {
        match self {
            Self::Clean(version) => version.size,
            Self::Elsewhere(stored) => stored.version.size,
            Self::Staged(_) => staged.map_or(0, Metadata::len),
        }
    }
}

#[derive(Clone)]
pub struct StoredAt {
    key: String,
    pub version: ObjectVersion,
}

impl StoredAt {
    pub(super) fn object_in(&self, source: &Source) -> Object {
        Object { store: source.store.clone(), key: self.key.clone(), version: self.version.clone() }
    }
}

/// How many renames a mount has seen. It tells whether a lookup began before an inode's latest one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RenameCount(u64);

#[derive(Clone)]
pub struct InodeState {
    /// `None` for the root of the mount or of a source. Only `InodeTable` changes these three.
    parent: Option<Arc<Inode>>,
    name: Box<str>,
    renamed_at: RenameCount,
    pub content: InodeContent,
    pub modified: Timestamp,
    /// The last local change to its name or attributes.
    pub changed: Timestamp,
    pub attributes: Option<Attributes>,
    /// It no longer has a name on this mount.
    pub unlinked: bool,
    /// The store is known to have replaced or removed its version.
    pub is_replaced: bool,
    /// A folder that this mount has made.
    pub made_here: bool,
    /// A folder in which this mount has made or removed a name.
    pub written_in: bool,
    /// It has been written on passthrough, past any pages that `fadvise` had put in the mount's own cache.
    pub has_stale_pages: bool,
    /// When an open should next check that the name is not about to expire.
    pub(super) check_at: Timestamp,
}

impl InodeState {
    pub fn parent(&self) -> Option<&Arc<Inode>> {
        self.parent.as_ref()
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

/// One version of a file, or a folder.
///
/// It has no path of its own, only a parent and a name, so renaming a folder touches one inode. A rename makes the
/// content independent of the name before it changes the name, so whoever reads the path first and the content second
/// always finds the bytes.
pub struct Inode {
    pub id: InodeId,
    pub kind: Kind,
    /// `None` for the root of a mount with several sources.
    pub source: Option<Arc<Source>>,
    state: Mutex<InodeState>,
}

impl Inode {
    /// It gets its parent and name when it is looked up. Until then it must not be asked for its path, unless it is a
    /// root.
    pub fn new(source: Option<Arc<Source>>, info: FileInfo) -> Arc<Self> {
        let FileInfo { inode, kind, version, modified, attributes } = info;
        let state = InodeState {
            parent: None,
            name: "".into(),
            renamed_at: RenameCount::default(),
            content: InodeContent::Clean(version),
            modified,
            changed: modified,
            attributes,
            unlinked: false,
            is_replaced: false,
            made_here: false,
            written_in: false,
            has_stale_pages: false,
            check_at: Timestamp::LONG_AGO,
        };
        Arc::new(Self { id: inode, kind, source, state: Mutex::new(state) })
    }

    /// For a name that is being made.
    pub fn new_in(parent: &Arc<Self>, name: &str, info: FileInfo) -> Arc<Self> {
        let inode = Self::new(parent.source.clone(), info);
        let mut state = inode.state();
        state.parent = Some(parent.clone());
        state.name = name.into();
        drop(state);
        inode
    }

    /// The same file under another id.
    pub fn successor(&self, id: InodeId) -> Arc<Self> {
        let state = self.state().clone();
        Arc::new(Self { id, kind: self.kind, source: self.source.clone(), state: Mutex::new(state) })
    }

    pub fn state(&self) -> MutexGuard<'_, InodeState> {
        self.state.lock()
    }

    pub fn staged(&self) -> Option<Arc<StagedFile>> {
        match &self.state().content {
            InodeContent::Staged(file) => Some(file.clone()),
            InodeContent::Clean(_) | InodeContent::Elsewhere(_) => None,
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

    /// `None` for the root of a mount with several sources.
    pub fn path(&self) -> Option<SourcePath> {
        Some(SourcePath { source: self.source.clone()?, relative: self.relative_path() })
    }

    /// Where the store has its bytes. `None` while it is staged.
    pub fn object(&self) -> Option<Object> {
        let path = self.path()?;
        match &self.state().content {
            InodeContent::Clean(version) => Some(path.object(self.kind, version.clone())),
            InodeContent::Elsewhere(stored) => Some(stored.object_in(&path.source)),
            InodeContent::Staged(_) => None,
        }
    }

    /// Gives `look` the state, and the metadata of the staged file if it has one. Passthrough writes are never seen, so
    /// only that file knows its size and times. It is asked with no lock held, and again if it is replaced meanwhile.
    pub fn inspect<T>(&self, look: impl FnOnce(&InodeState, Option<&Metadata>) -> T) -> T {
        let mut asked = None;
        let mut metadata = None;
        loop {
            let state = self.state();
            let file = match &state.content {
                InodeContent::Clean(_) | InodeContent::Elsewhere(_) => return look(&state, None),
                InodeContent::Staged(file) if asked == Some(file.id) => return look(&state, metadata.as_ref()),
                InodeContent::Staged(file) => file.clone(),
            };
            drop(state);
            asked = Some(file.id);
            metadata = without_waiting(|io| file.metadata(io)).ok();
        }
    }

    pub fn size(&self) -> u64 {
        self.inspect(|state, staged| state.content.size(staged))
    }

    pub fn info(&self) -> FileInfo {
        self.inspect(|state, staged| {
            let version = match &state.content {
                InodeContent::Clean(version) => version.clone(),
                InodeContent::Elsewhere(stored) => stored.version.clone(),
                InodeContent::Staged(_) => ObjectVersion::new("", state.content.size(staged)),
            };
            FileInfo {
                inode: self.id,
                kind: self.kind,
                version,
                modified: state.modified,
                attributes: state.attributes,
            }
        })
    }
}

struct Known {
    inode: Arc<Inode>,
    /// How many lookups the kernel has yet to forget. It is never zero.
    lookups: u64,
}

/// The inodes that the kernel knows on one mount, and the only writer of an inode's parent and name.
///
/// An inode has the name of its latest rename, or of a lookup that began after that. The root is always there.
pub struct InodeTable {
    known: RwLock<HashMap<InodeId, Known>>,
    renames: AtomicU64,
}

impl InodeTable {
    /// `whole_mount` is the source that has no folder of its own, if there is one.
    pub fn new(whole_mount: Option<Arc<Source>>) -> Self {
        let root = Known { inode: Inode::new(whole_mount, FileInfo::new(InodeId::ROOT, Kind::Folder)), lookups: 1 };
        Self { known: RwLock::new([(InodeId::ROOT, root)].into()), renames: AtomicU64::new(0) }
    }

    pub fn get(&self, id: InodeId) -> Option<Arc<Inode>> {
        self.known.read().get(&id).map(|known| known.inode.clone())
    }

    /// Read this before looking a name up, and give it to `remember`.
    pub fn rename_count(&self) -> RenameCount {
        RenameCount(self.renames.load(SeqCst))
    }

    /// Counts one lookup by the kernel. An inode that is known already wins, since it may be newer than any record.
    ///
    /// `None`, with nothing counted, if the inode would have to be made from a record that a rename may have outdated.
    pub fn remember(&self, parent: &Arc<Inode>, entry: &DirEntry, lookup_began: RenameCount) -> Option<Arc<Inode>> {
        let mut table = self.known.write();
        let known = match (table.entry(entry.info.inode), &entry.local) {
            (Entry::Occupied(known), _) => known.into_mut(),
            (Entry::Vacant(place), Some(inode)) => place.insert(Known { inode: inode.clone(), lookups: 0 }),
            (Entry::Vacant(_), None) if self.rename_count() != lookup_began => return None,
            (Entry::Vacant(place), None) => {
                place.insert(Known { inode: Inode::new(parent.source.clone(), entry.info.clone()), lookups: 0 })
            }
        };
        known.lookups += 1;
        let inode = known.inode.clone();
        drop(table);
        if parent.source.is_some() {
            let mut state = inode.state();
            // It may have no name yet, be older than its parent's inode, or have moved with a folder.
            if state.renamed_at <= lookup_began {
                state.parent = Some(parent.clone());
                state.name = entry.name.as_str().into();
            }
            state.attributes = state.attributes.or(entry.info.attributes);
        }
        Some(inode)
    }

    /// Gives `inode` its new name. Call this once lookups find it there, and no longer under the old one. `below` are
    /// the inodes that move with a folder.
    pub fn rename(&self, inode: &Inode, parent: &Arc<Inode>, name: &str, below: &[Arc<Inode>]) {
        debug_assert!(parent.kind == Kind::Folder && parent.id != inode.id);
        let mut state = inode.state();
        state.renamed_at = RenameCount(self.renames.fetch_add(1, SeqCst) + 1);
        state.parent = Some(parent.clone());
        state.name = name.into();
        state.changed = Timestamp::now();
        drop(state);
        for inode in below {
            // A lookup may have made a twin from the record since the rename began. Only this one knows where its bytes
            // are.
            let Some(twin) = self.get(inode.id).filter(|known| !Arc::ptr_eq(known, inode)) else { continue };
            let InodeState { parent, name, .. } = twin.state().clone();
            let mut state = inode.state();
            state.parent = parent;
            state.name = name;
            drop(state);
            if let Some(known) = self.known.write().get_mut(&inode.id) {
                known.inode = inode.clone();
            }
        }
    }

    pub fn forget(&self, id: InodeId, lookups: u64) {
        if id != InodeId::ROOT
            && let Entry::Occupied(mut known) = self.known.write().entry(id)
        {
            known.get_mut().lookups = known.get().lookups.saturating_sub(lookups);
            if known.get().lookups == 0 {
                known.remove();
            }
        }
    }

    /// Forgets the inodes of a source that has stopped. The kernel then gets ESTALE for them.
    pub fn forget_source(&self, source: &Arc<Source>) {
        let is_of_source = |inode: &Inode| inode.source.as_ref().is_some_and(|its| Arc::ptr_eq(its, source));
        self.known.write().retain(|id, known| *id == InodeId::ROOT || !is_of_source(&known.inode));
    }

    pub fn count(&self) -> usize {
        self.known.read().len()
    }
}
