//! The hand-over state's records. Version 2 adds those of file locks.
//!
//! These types are the format: postcard stores their fields and variants by position. They name no other type of this
//! crate, so that changing one of those cannot change what a newer daemon finds. Never edit them. A new format gets new
//! types with new kinds, and goes on reading these. It raises the header's version before it writes the first
//! record of a new kind, so that no older daemon takes over without them.

use serde::{Deserialize, Serialize};

/// Says which type a slot holds.
pub trait Kept: Serialize + for<'de> Deserialize<'de> {
    const KIND: u8;
}

macro_rules! kinds {
    ($($record:ident = $kind:literal,)*) => {
        $(impl Kept for $record { const KIND: u8 = $kind; })*
    };
}

kinds! {
    ConnectionRecord = 1,
    InodeRecord = 2,
    FileHandleRecord = 3,
    FolderHandleRecord = 4,
    FolderNamesRecord = 5,
    BackingRecord = 6,
    ReceiptRecord = 7,
    FullDiskRecord = 8,
    RequestRecord = 9,
    LockRecord = 10,
    LeaseRecord = 11,
}

/// What was agreed with the kernel at the mount. On a kernel that cannot resend requests, the counter is the id of the
/// latest one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConnectionRecord {
    pub minor_version: u32,
    /// Both are `FUSE_INIT` flags.
    pub offered: u64,
    pub requested: u64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum PlaceRecord {
    /// The root of the mount, or of the source with this id.
    Root {
        source: Option<[u8; 8]>,
    },
    In {
        parent: u64,
        name: Box<str>,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum ContentRecord {
    /// With a key, the object is not under the inode's own path.
    Stored {
        key: Option<Box<str>>,
        etag: Box<str>,
        size: u64,
    },
    Staged {
        file: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum KindRecord {
    File,
    Symlink,
    Folder,
}

/// Times are nanoseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttributesRecord {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mtime: Option<i64>,
}

/// An inode that the kernel holds, or a folder above one. The counter is the number of its lookups.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct InodeRecord {
    pub id: u64,
    /// While a record is being replaced, there are several with one id.
    pub revision: u64,
    pub kind: KindRecord,
    pub place: PlaceRecord,
    pub content: ContentRecord,
    pub modified: i64,
    pub changed: i64,
    pub attributes: Option<AttributesRecord>,
    pub unlinked: bool,
    pub is_replaced: bool,
    pub made_here: bool,
    pub written_in: bool,
    pub has_stale_pages: bool,
    pub was_fsynced: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WritingRecord {
    pub is_log: bool,
    pub is_passthrough: bool,
    pub syncs_each_write: bool,
}

/// An open file. The counter is 1 once the kernel has released it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct FileHandleRecord {
    pub id: u64,
    pub inode: u64,
    /// The request that opened it, and the thread that made that.
    pub request: u64,
    pub thread: u32,
    pub backing: Option<u32>,
    pub is_direct: bool,
    pub writing: Option<WritingRecord>,
}

/// An open folder. The counter is 1 once the kernel has released it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct FolderHandleRecord {
    pub id: u64,
    pub inode: u64,
    pub request: u64,
}

/// Some of the names after which the kernel may ask an open folder to go on.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct FolderNamesRecord {
    pub handle: u64,
    /// How many names of the folder there are up to and including the first of these.
    pub offset: u64,
    /// With a slash after each.
    pub names: String,
}

/// A file that is registered with the kernel for passthrough.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackingRecord {
    pub id: u32,
    pub device: u64,
    pub inode: u64,
}

/// A request whose change has been made, and that may not have been answered.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ReceiptRecord {
    pub request: u64,
    /// The staged file that it has made.
    pub file: Option<u64>,
}

/// The staging disk has been full under writers on passthrough.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct FullDiskRecord {
    pub had_space_at: i64,
}

/// A request that is waiting, on a kernel that cannot resend it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct RequestRecord {
    pub id: u64,
}

/// A `flock` or `fcntl` lock, on a mount whose kernel leaves them to the daemon.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct LockRecord {
    pub inode: u64,
    pub handle: u64,
    pub owner: u64,
    pub pid: u32,
    pub is_flock: bool,
    pub first: u64,
    pub last: u64,
    pub is_exclusive: bool,
    /// A file that has been unlinked has none.
    pub address: Option<String>,
    /// The lease that the group has granted it on. It is lost unless that has a record.
    pub lease: Option<u64>,
}

/// The lease of this node's file locks. The counter is the time at which it ends.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct LeaseRecord {
    pub id: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_is_frozen() {
        let inode = InodeRecord {
            id: 1,
            revision: 2,
            kind: KindRecord::Symlink,
            place: PlaceRecord::In { parent: 3, name: "n".into() },
            content: ContentRecord::Stored { key: Some("k".into()), etag: "e".into(), size: 4 },
            modified: 5,
            changed: 6,
            attributes: Some(AttributesRecord { mode: Some(7), uid: None, gid: Some(8), mtime: Some(9) }),
            unlinked: true,
            is_replaced: false,
            made_here: true,
            written_in: true,
            has_stale_pages: false,
            was_fsynced: false,
        };
        let writing = Some(WritingRecord { is_log: true, is_passthrough: false, syncs_each_write: false });
        let file =
            FileHandleRecord { id: 1, inode: 2, request: 3, thread: 4, backing: Some(5), is_direct: true, writing };
        let lock = LockRecord {
            inode: 1,
            handle: 2,
            owner: 3,
            pid: 4,
            is_flock: true,
            first: 5,
            last: 6,
            is_exclusive: false,
            address: Some("a".into()),
            lease: Some(7),
        };
        let records = (
            ConnectionRecord { minor_version: 1, offered: 2, requested: 3 },
            inode,
            (PlaceRecord::Root { source: Some([1; 8]) }, ContentRecord::Staged { file: 2 }, KindRecord::Folder),
            file,
            FolderHandleRecord { id: 1, inode: 2, request: 3 },
            FolderNamesRecord { handle: 1, offset: 2, names: "a/".into() },
            BackingRecord { id: 1, device: 2, inode: 3 },
            ReceiptRecord { request: 1, file: Some(2) },
            FullDiskRecord { had_space_at: 1 },
            RequestRecord { id: 1 },
            lock,
            LeaseRecord { id: 1 },
        );
        let expected = [
            "010203",
            "010201 0103016e 0001016b016504 0a0c 01010700010801 12 010001010000",
            "00010101010101010101 0102 02",
            "01020304 0105 01 01010000",
            "010203 010202612f 010203 010102 02 01",
            "01020304 01 0506 00 010161 0107 01",
        ];
        assert_eq!(hex::encode(postcard::to_stdvec(&records).unwrap()), expected.concat().replace(' ', ""));
    }
}
