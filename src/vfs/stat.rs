//! Attributes as programs see them.

use std::time::Duration;

use super::Vfs;
use crate::clock::Timestamp;
use crate::namespace::{Inode, InodeData, InodeId, Kind};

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

impl Vfs {
    pub(super) fn stat_of(&self, inode: &Inode) -> Stat {
        let state = inode.state();
        let (attributes, defaults) = (state.attributes.unwrap_or_default(), self.access(inode));
        let mut stat = Stat {
            inode: inode.id,
            kind: inode.kind,
            size: 0,
            permissions: match inode.kind {
                Kind::File => attributes.mode.unwrap_or(defaults.file_mode) & 0o7777,
                Kind::Folder => attributes.mode.unwrap_or(defaults.folder_mode) & 0o7777,
                Kind::Symlink => 0o777,
            },
            uid: attributes.uid.unwrap_or(defaults.uid),
            gid: attributes.gid.unwrap_or(defaults.gid),
            mtime: attributes.mtime.unwrap_or(state.modified),
            ctime: state.modified.max(state.changed),
            is_linked: !state.unlinked,
            valid_for: self.namespace.settings.metadata_ttl,
        };
        match &state.content {
            InodeData::Clean(version) => stat.size = version.size,
            InodeData::Elsewhere(at) => stat.size = at.1.size,
            // Passthrough writes are never seen, so the file itself is asked.
            InodeData::Staged(file) => {
                if let Ok(metadata) = file.metadata() {
                    stat.size = metadata.len();
                    stat.mtime = metadata.modified().map_or(stat.mtime, Timestamp::from);
                    stat.ctime = stat.ctime.max(crate::cache::Stamp::from(&metadata).changed);
                }
                stat.valid_for = stat.valid_for.min(STAGED_ATTRIBUTES_TTL);
            }
        }
        stat
    }
}
