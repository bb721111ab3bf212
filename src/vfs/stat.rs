//! Attributes as programs see them.

use std::time::Duration;

use crate::cache::Stamp;
use crate::clock::Timestamp;
use crate::namespace::{Access, Inode, InodeContent, InodeId, Kind, is_placeholder};

/// A mapping can change a staged file without the kernel's copy of its attributes noticing.
const STAGED_ATTRIBUTES_TTL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Stat {
    pub inode: InodeId,
    pub kind: Kind,
    pub size: u64,
    pub permissions: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
    pub is_linked: bool,
    pub valid_for: Duration,
}

impl Stat {
    /// `defaults` stand in for the attributes that the inode lacks.
    pub(super) fn of(inode: &Inode, defaults: Access, ttl: Duration) -> Self {
        inode.inspect(|state, staged| {
            let attributes = state.attributes.unwrap_or_default();
            let mut stat = Self {
                inode: inode.id,
                kind: inode.kind,
                size: state.content.size(staged),
                permissions: match inode.kind {
                    Kind::File => attributes.mode.unwrap_or(defaults.file_mode) & 0o7777,
                    Kind::Folder => attributes.mode.unwrap_or(defaults.folder_mode) & 0o7777,
                    Kind::Symlink => 0o777,
                },
                uid: attributes.uid.unwrap_or(defaults.uid),
                gid: attributes.gid.unwrap_or(defaults.gid),
                mtime: attributes.mtime.unwrap_or(state.modified),
                ctime: state.changed,
                is_linked: !state.unlinked,
                valid_for: ttl,
            };
            if let Some(metadata) = staged {
                stat.mtime = metadata.modified().map_or(stat.mtime, Timestamp::from);
                stat.ctime = stat.ctime.max(Stamp::from(metadata).changed);
            }
            if matches!(state.content, InodeContent::Staged(_)) {
                stat.valid_for = ttl.min(STAGED_ATTRIBUTES_TTL);
            }
            // Its size may change when it gets its object.
            if is_placeholder(&state.content) {
                stat.valid_for = Duration::ZERO;
            }
            stat
        })
    }
}
