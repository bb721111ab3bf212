//! Inodes: the files and folders that the kernel, or a pending write, refers to.
//!
//! No two inodes are locked at once.

use std::fs::Metadata;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use arc_swap::ArcSwapOption;

use super::info::{FileInfo, InodeId, Kind};
use super::remote::is_placeholder;
use super::source::{Source, SourcePath};
use crate::clock::Timestamp;
use crate::handover::Record;
use crate::runtime::without_waiting;
use crate::staging::StagedFile;
use crate::store::{Attributes, Object, ObjectVersion};
use crate::sync::{Mutex, MutexGuard};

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

    /// `None` while it is staged.
    pub fn version(&self) -> Option<&ObjectVersion> {
        match self {
            Self::Clean(version) => Some(version),
            Self::Elsewhere(stored) => Some(&stored.version),
            Self::Staged(_) => None,
        }
    }

    /// `staged` is what `Inode::inspect` has found.
    pub fn size(&self, staged: Option<&Metadata>) -> u64 {
        self.version().map_or_else(|| staged.map_or(0, Metadata::len), |version| version.size)
    }
}

#[derive(Clone)]
pub struct StoredAt {
    key: String,
    pub version: ObjectVersion,
}

impl StoredAt {
    pub(super) fn key(&self) -> &str {
        &self.key
    }

    pub(super) fn object_in(&self, source: &Source) -> Object {
        Object { store: source.store.clone(), key: self.key.clone(), version: self.version.clone() }
    }
}

/// How many renames a mount has seen. It tells whether a lookup began before an inode's latest one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RenameCount(pub(super) u64);

/// When a lookup began. What it finds must not undo a later change on this mount.
#[derive(Clone, Copy)]
pub struct LookupStart {
    pub(super) renames: RenameCount,
    pub(super) at: Timestamp,
}

/// Where an inode is in the tree.
#[derive(Clone)]
pub struct Link {
    pub parent: Arc<Inode>,
    pub name: Box<str>,
}

/// When something should next be looked at.
pub(super) struct DueTime(AtomicI64);

impl DueTime {
    fn new() -> Self {
        Self(Timestamp::LONG_AGO.0.into())
    }

    pub fn is_due(&self, now: Timestamp) -> bool {
        now.0 >= self.0.load(Relaxed)
    }

    pub fn put_off(&self, until: Timestamp) {
        self.0.store(until.0, Relaxed);
    }
}

/// What every open below a folder needs of it, and so can read with no lock.
struct SharedFolder {
    /// A copy of the state's, which is stored under the state's lock.
    link: ArcSwapOption<Link>,
    /// Until then, no name in it needs a refresh.
    names_refresh: DueTime,
    /// Its record, once the kernel has forgotten it. That of an inode below it is of no use without.
    last_record: Mutex<Record>,
}

/// Whoever changes it must have the inode's record written again: see `InodeTable::save`.
#[derive(Clone)]
pub struct InodeState {
    /// `None` for the root of the mount or of a source. Only `InodeTable` changes these two.
    link: Option<Link>,
    pub(super) renamed_at: RenameCount,
    pub content: InodeContent,
    pub modified: Timestamp,
    /// Its ctime, unless a staged file has a later one. An upload leaves it as it is.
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
    pub was_fsynced: bool,
    /// Few inodes have any.
    pub extras: Option<Box<Extras>>,
}

/// What `stat` shows of an inode only while this daemon holds it.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// Without one, the atime is the mtime.
    pub atime: Option<Timestamp>,
    /// For a copy that `link` has just made: the original's id, and until when that is shown as its own.
    pub passes_for: Option<(InodeId, Timestamp)>,
}

impl InodeState {
    pub(super) fn link(&self) -> Option<&Link> {
        self.link.as_ref()
    }

    /// Its attributes, with the mtime that it shows unless it is staged.
    pub fn timed_attributes(&self) -> Attributes {
        self.attributes.unwrap_or_default().or(Attributes { mtime: Some(self.modified), ..Attributes::default() })
    }

    /// Takes over what others have changed, from a lookup that began at `asked`. False if that is nothing.
    pub(super) fn catch_up(&mut self, info: &FileInfo, asked: Timestamp) -> bool {
        let attributes = info.attributes.or(self.attributes);
        let modified = self.modified.max(info.modified);
        let is_stored = !matches!(self.content, InodeContent::Staged(_)) && !is_placeholder(&self.content);
        if !is_stored || (attributes, modified) == (self.attributes, self.modified) {
            return false;
        }
        let now = Timestamp::now();
        if asked < self.changed && self.changed <= now {
            return false;
        }
        let shown = self.timed_attributes();
        self.attributes = attributes;
        self.modified = modified;
        if self.timed_attributes() != shown {
            self.changed = now;
        }
        true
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
    /// When an open should next check that the name is not about to expire.
    pub(super) refresh: DueTime,
    folder: Option<Box<SharedFolder>>,
    state: Mutex<InodeState>,
}

impl Inode {
    /// It gets its parent and name when it is looked up. Until then it must not be asked for its path, unless it is a
    /// root.
    pub fn new(source: Option<Arc<Source>>, info: FileInfo) -> Arc<Self> {
        let FileInfo { inode, kind, version, modified, attributes } = info;
        let state = InodeState {
            link: None,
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
            was_fsynced: false,
            extras: None,
        };
        Self::with_state(inode, kind, source, state)
    }

    fn with_state(id: InodeId, kind: Kind, source: Option<Arc<Source>>, state: InodeState) -> Arc<Self> {
        let shared = || SharedFolder {
            link: ArcSwapOption::from_pointee(state.link.clone()),
            names_refresh: DueTime::new(),
            last_record: Mutex::default(),
        };
        let folder = (kind == Kind::Folder).then(|| Box::new(shared()));
        Arc::new(Self { id, kind, source, refresh: DueTime::new(), folder, state: Mutex::new(state) })
    }

    /// For a name that is being made.
    pub fn new_in(parent: &Arc<Self>, name: &str, info: FileInfo) -> Arc<Self> {
        let inode = Self::new(parent.source.clone(), info);
        inode.set_link(&mut inode.state(), parent, name);
        inode
    }

    /// The same file under another id.
    pub fn successor(&self, id: InodeId) -> Arc<Self> {
        let state = self.state().clone();
        Self::with_state(id, self.kind, self.source.clone(), state)
    }

    /// `state` must be this inode's. False if it had that link already.
    pub(super) fn set_link(&self, state: &mut InodeState, parent: &Arc<Self>, name: &str) -> bool {
        if state.link.as_ref().is_some_and(|link| Arc::ptr_eq(&link.parent, parent) && *link.name == *name) {
            return false;
        }
        state.link = Some(Link { parent: parent.clone(), name: name.into() });
        if let Some(folder) = &self.folder {
            folder.link.store(state.link.clone().map(Arc::new));
        }
        true
    }

    /// `None` for the root of the mount or of a source.
    pub fn link(&self) -> Option<Link> {
        self.read_link(Link::clone)
    }

    /// False for one that has been unlinked.
    pub fn has_name_that(&self, fits: impl FnOnce(&str) -> bool) -> bool {
        let state = self.state();
        !state.unlinked && state.link.as_ref().is_some_and(|link| fits(&link.name))
    }

    pub fn parent(&self) -> Option<Arc<Self>> {
        self.read_link(|link| link.parent.clone())
    }

    /// For a file, `read` runs under its lock. It may read the links of folders, which takes none.
    fn read_link<T>(&self, read: impl FnOnce(&Link) -> T) -> Option<T> {
        match &self.folder {
            Some(folder) => folder.link.load().as_deref().map(read),
            None => self.state().link.as_ref().map(read),
        }
    }

    /// For when the kernel holds it no longer. A folder keeps the record for as long as it lives.
    pub(super) fn retire(&self, record: Record) {
        if let Some(folder) = &self.folder {
            record.set_counter(0);
            *folder.last_record.lock() = record;
        }
    }

    /// Whether the names in this folder may need a refresh.
    pub(super) fn are_names_due(&self, now: Timestamp) -> bool {
        self.folder.as_ref().is_none_or(|folder| folder.names_refresh.is_due(now))
    }

    pub(super) fn put_off_names(&self, until: Timestamp) {
        if let Some(folder) = &self.folder {
            folder.names_refresh.put_off(until);
        }
    }

    pub fn state(&self) -> MutexGuard<'_, InodeState> {
        self.state.lock()
    }

    /// Whether it stands for a file that is still on another node.
    pub fn is_placeholder(&self) -> bool {
        is_placeholder(&self.state().content)
    }

    /// False if it is a placeholder no longer.
    pub(super) fn fill_placeholder(&self, version: ObjectVersion) -> bool {
        let mut state = self.state();
        let was_placeholder = is_placeholder(&state.content);
        if was_placeholder {
            state.content = InodeContent::Clean(version);
        }
        was_placeholder
    }

    pub fn staged(&self) -> Option<Arc<StagedFile>> {
        match &self.state().content {
            InodeContent::Staged(file) => Some(file.clone()),
            InodeContent::Clean(_) | InodeContent::Elsewhere(_) => None,
        }
    }

    fn relative_path(&self) -> String {
        let path_of = |link: &Link| {
            let mut path = link.parent.relative_path();
            if !path.is_empty() {
                path.push('/');
            }
            path + &link.name
        };
        self.read_link(path_of).unwrap_or_default()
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
            let of_staged_file = || ObjectVersion::new("", state.content.size(staged));
            let version = state.content.version().cloned().unwrap_or_else(of_staged_file);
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
