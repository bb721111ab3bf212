//! Sources, and paths in them.

use std::sync::Arc;

use super::imported::{self, ImportedSnapshot};
use super::info::Kind;
use crate::paths;
use crate::runtime::Tasks;
use crate::store::{Attributes, Object, ObjectVersion, Store};
use crate::user::Permissions;

/// What is shown for objects that carry no attributes.
#[derive(Clone, Copy)]
pub struct Access {
    pub uid: u32,
    pub gid: u32,
    pub file_mode: u32,
    pub folder_mode: u32,
}

impl Access {
    /// What `stat` shows for something with these attributes.
    pub fn permissions(self, kind: Kind, attributes: Option<Attributes>) -> Permissions {
        let attributes = attributes.unwrap_or_default();
        Permissions {
            is_folder: kind == Kind::Folder,
            mode: match kind {
                Kind::File => attributes.mode.unwrap_or(self.file_mode) & 0o7777,
                Kind::Folder => attributes.mode.unwrap_or(self.folder_mode) & 0o7777,
                Kind::Symlink => 0o777,
            },
            uid: attributes.uid.unwrap_or(self.uid),
            gid: attributes.gid.unwrap_or(self.gid),
        }
    }
}

/// One bucket prefix or local folder in the mount. It is the part of a volume that every layer knows.
pub struct Source {
    /// Its folder under the mount point. It is empty if the source is the whole mount.
    pub name: String,
    /// It has the source's credentials.
    pub store: Arc<Store>,
    pub read_only: bool,
    pub access: Access,
    /// If it has one, its names are exactly the snapshot's, and the store is never listed.
    pub snapshot: Option<Arc<ImportedSnapshot>>,
    /// All background work for this source runs here, so that it ends when the volume stops.
    pub tasks: Tasks,
    /// Starts the key of each of its rows in the index.
    pub(super) id: [u8; 8],
}

impl Source {
    pub fn new(
        name: String,
        store: Store,
        read_only: bool,
        access: Access,
        snapshot: Option<Arc<ImportedSnapshot>>,
    ) -> Arc<Self> {
        let read_only = read_only || !store.is_writable();
        let id = if snapshot.is_some() { imported::SOURCE_ID } else { Self::id_of(&name, &store.address("")) };
        Arc::new(Self { name, store: Arc::new(store), read_only, access, snapshot, tasks: Tasks::default(), id })
    }

    /// The id of a source that has no snapshot. The name is part of it, so that one bucket mounted twice never shares
    /// an inode.
    pub fn id_of(name: &str, root_address: &str) -> [u8; 8] {
        let hash = blake3::hash(format!("{name}\0{root_address}").as_bytes());
        std::array::from_fn(|index| hash.as_bytes()[index])
    }

    pub fn path(self: &Arc<Self>, relative: &str) -> SourcePath {
        SourcePath { source: self.clone(), relative: relative.to_owned() }
    }

    /// This source's part of a normalized path from the mount point. The mount's root covers all of every source.
    pub fn path_in_mount(self: &Arc<Self>, in_mount: &str) -> Option<SourcePath> {
        if self.name.is_empty() || in_mount.is_empty() {
            return Some(self.path(in_mount));
        }
        let (first, rest) = in_mount.split_once('/').unwrap_or((in_mount, ""));
        (first == self.name).then(|| self.path(rest))
    }

    /// The path of an address that a peer has named, if it lies in this source. A folder's slash is kept.
    pub fn path_at(self: &Arc<Self>, address: &str) -> Option<SourcePath> {
        let relative = address.strip_prefix(&self.store.address(""))?;
        let is_plain =
            relative.split_terminator('/').all(|name| !matches!(name, "" | "." | "..") && !name.contains('\0'));
        (is_plain && self.store.key_fits(relative)).then(|| self.path(relative))
    }

    /// This source's part of the tree at an address, which may be wider than the source.
    pub fn path_within(self: &Arc<Self>, tree: &str) -> Option<SourcePath> {
        if paths::is_within(&self.store.address(""), tree) {
            return Some(self.path(""));
        }
        self.path_at(tree).filter(|path| !path.is_root())
    }
}

/// A path in a source.
#[derive(Clone)]
pub struct SourcePath {
    pub source: Arc<Source>,
    /// With no leading or trailing slash.
    pub relative: String,
}

impl SourcePath {
    pub fn is_root(&self) -> bool {
        self.relative.is_empty()
    }

    pub fn child(&self, name: &str) -> Self {
        let relative = if self.is_root() { name.to_owned() } else { [&self.relative, "/", name].concat() };
        Self { source: self.source.clone(), relative }
    }

    pub fn parent(&self) -> Self {
        self.source.path(paths::split(&self.relative).0.trim_end_matches('/'))
    }

    /// The folders above it, without the source's root. The nearest comes first.
    pub fn folders_above(&self) -> impl Iterator<Item = Self> {
        let folders = paths::folders_above(&self.relative).filter_map(|folder| folder.strip_suffix('/'));
        folders.map(|folder| self.source.path(folder))
    }

    pub fn name(&self) -> &str {
        paths::split(&self.relative).1
    }

    pub fn key(&self, kind: Kind) -> String {
        [&self.relative, kind.suffix()].concat()
    }

    /// Names it among all stores, alike on every node.
    pub fn address(&self) -> String {
        self.source.store.address(&self.relative)
    }

    /// What the address of everything below it starts with.
    pub fn folder_address(&self) -> String {
        self.source.store.address(&paths::as_folder(&self.relative))
    }

    pub fn object(&self, kind: Kind, version: ObjectVersion) -> Object {
        Object { store: self.source.store.clone(), key: self.key(kind), version }
    }

    pub fn url(&self) -> String {
        format!("{}/{}", self.source.store.url(), self.relative).trim_end_matches('/').to_owned()
    }

    /// Like `url`, but in a repository it names the commit, and so goes on meaning the same files.
    pub fn lasting_url(&self) -> String {
        let Some(repository) = self.source.store.repository() else { return self.url() };
        format!("{}/{}", repository.url_at_commit(), self.relative).trim_end_matches('/').to_owned()
    }

    /// As seen from the mount point.
    pub fn in_mount(&self) -> String {
        [paths::as_folder(&self.source.name).as_str(), &self.relative].concat().trim_end_matches('/').to_owned()
    }
}
