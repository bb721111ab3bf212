//! What a name stands for, apart from any inode that the kernel holds.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::inode::{Inode, InodeContent};
use super::source::SourcePath;
use crate::clock::Timestamp;
use crate::store::{Attributes, LINK_SUFFIX, Object, ObjectVersion};

/// The time of a folder for which the store has none: 2000-01-01, as rclone shows it. It is the same on every node, and
/// late enough for a ZIP file.
pub const UNKNOWN_FOLDER_TIME: Timestamp = Timestamp(946_684_800 * 1_000_000_000);

/// Each version of an object gets its own, and none is ever used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct InodeId(pub u64);

impl InodeId {
    pub const ROOT: Self = Self(1);
    /// The ids below this are those of the mount's root and of its sources.
    pub const FIRST_OF_A_NAME: Self = Self(1 << 20);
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

    pub fn of_key(key: &str) -> Self {
        Self::ALL.into_iter().rfind(|kind| key.ends_with(kind.suffix())).unwrap_or(Self::File)
    }

    /// Its part of a mode.
    pub fn type_bits(self) -> u32 {
        match self {
            Self::File => libc::S_IFREG,
            Self::Symlink => libc::S_IFLNK,
            Self::Folder => libc::S_IFDIR,
        }
    }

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
    /// When the store took it.
    pub modified: Timestamp,
    /// `None` until a HEAD or a local write has told them. A file's lack an mtime if they may be out of date.
    pub attributes: Option<Attributes>,
}

impl FileInfo {
    /// Of something that is new, and has no object yet.
    pub fn new(inode: InodeId, kind: Kind) -> Self {
        Self { inode, kind, version: ObjectVersion::default(), modified: Timestamp::now(), attributes: None }
    }

    /// Of a folder that only its name is known of.
    pub fn plain_folder(inode: InodeId) -> Self {
        Self { modified: UNKNOWN_FOLDER_TIME, ..Self::new(inode, Kind::Folder) }
    }

    pub fn type_bits(&self) -> u32 {
        self.attributes.and_then(Attributes::special_type).unwrap_or(self.kind.type_bits())
    }

    /// What `stat` shows.
    pub fn mtime(&self) -> Timestamp {
        self.attributes.and_then(|attributes| attributes.mtime).unwrap_or(self.modified)
    }

    /// Makes `time` the mtime, in place of any that its attributes have.
    pub fn touch(&mut self, time: Timestamp) {
        self.modified = time;
        if let Some(attributes) = &mut self.attributes {
            attributes.mtime = None;
        }
    }

    pub fn is_folder(&self) -> bool {
        self.kind == Kind::Folder
    }
}

/// A name in a folder.
#[derive(Clone)]
pub struct DirEntry {
    pub name: String,
    pub info: FileInfo,
    /// The inode that stands for it, if it has changes that the store lacks.
    pub local: Option<Arc<Inode>>,
    /// How long the kernel may trust it.
    pub expires: Timestamp,
}

impl DirEntry {
    /// Where the store has its bytes. `None` for a folder, and for a file that is staged.
    pub fn object(&self, path: &SourcePath) -> Option<Object> {
        if self.info.is_folder() {
            return None;
        }
        match self.local.as_ref().map(|inode| inode.state().content.clone()) {
            Some(InodeContent::Staged(_)) => None,
            Some(InodeContent::Elsewhere(stored)) => Some(stored.object_in(&path.source)),
            Some(InodeContent::Clean(_)) | None => Some(path.object(self.info.kind, self.info.version.clone())),
        }
    }
}
