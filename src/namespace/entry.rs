//! Names and what they stand for, apart from any inode that the kernel holds.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::imported::{self, ImportedSnapshot};
use super::overlay::Overlay;
use crate::clock::Timestamp;
use crate::paths;
use crate::store::{Attributes, LINK_SUFFIX, Object, ObjectVersion, Store};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InodeId(pub u64);

impl InodeId {
    pub const ROOT: Self = Self(1);
}

/// Where one name has several keys, the later kind hides the earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    File,
    Symlink,
    Folder,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::File, Self::Symlink, Self::Folder];

    /// What the key adds to the name.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::File => "",
            Self::Symlink => LINK_SUFFIX,
            Self::Folder => "/",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileInfo {
    pub inode: InodeId,
    pub kind: Kind,
    pub version: ObjectVersion,
    pub modified: Timestamp,
    /// `None` until a HEAD or a local write has told them.
    pub attributes: Option<Attributes>,
}

/// What is shown for objects that carry no attributes.
#[derive(Clone, Copy)]
pub struct Access {
    pub uid: u32,
    pub gid: u32,
    pub file_mode: u32,
    pub folder_mode: u32,
}

/// One bucket prefix or folder in the mount.
pub struct Source {
    /// Its folder under the mount point; empty if it is the whole mount.
    pub name: String,
    pub store: Arc<Store>,
    pub read_only: bool,
    pub access: Access,
    /// If so, its names are exactly these, and the store is never listed.
    pub snapshot: Option<Arc<ImportedSnapshot>>,
    pub(super) id: [u8; 8],
    pub(super) overlay: Overlay,
}

impl Source {
    pub fn new(
        name: String,
        store: Store,
        read_only: bool,
        access: Access,
        snapshot: Option<Arc<ImportedSnapshot>>,
    ) -> Arc<Self> {
        // The name is part of it, so that one bucket mounted twice never shares an inode.
        let hash = blake3::hash(format!("{name}\0{}", store.address("")).as_bytes());
        let id =
            if snapshot.is_some() { imported::SOURCE_ID } else { std::array::from_fn(|index| hash.as_bytes()[index]) };
        Arc::new(Self { name, store: Arc::new(store), read_only, access, snapshot, id, overlay: Overlay::default() })
    }

    #[cfg(test)]
    pub fn clear_overlay(&self) {
        self.overlay.clear_all();
    }

    pub fn path(self: &Arc<Self>, path: &str) -> SourcePath {
        SourcePath { source: self.clone(), relative: path.to_owned() }
    }
}

/// A path in a source, with no leading or trailing slash.
#[derive(Clone)]
pub struct SourcePath {
    pub source: Arc<Source>,
    pub relative: String,
}

impl SourcePath {
    pub fn child(&self, name: &str) -> Self {
        let path = if self.relative.is_empty() { name.to_owned() } else { [&self.relative, "/", name].concat() };
        Self { source: self.source.clone(), relative: path }
    }

    pub fn parent(&self) -> Self {
        self.source.path(paths::split(&self.relative).0.trim_end_matches('/'))
    }

    pub fn name(&self) -> &str {
        paths::split(&self.relative).1
    }

    pub fn key(&self, kind: Kind) -> String {
        [&self.relative, kind.suffix()].concat()
    }

    pub fn address(&self) -> String {
        self.source.store.address(&self.relative)
    }

    pub fn object(&self, kind: Kind, version: ObjectVersion) -> Object {
        Object { store: self.source.store.clone(), key: self.key(kind), version }
    }

    pub fn url(&self) -> String {
        format!("{}/{}", self.source.store.url(), self.relative).trim_end_matches('/').to_owned()
    }

    /// As seen from the mount point.
    pub fn in_mount(&self) -> String {
        [paths::as_folder(&self.source.name).as_str(), &self.relative].concat().trim_end_matches('/').to_owned()
    }
}
