//! Attributes as programs see them.

use std::io::Read;
use std::time::Duration;

use crate::cache::Stamp;
use crate::clock::Timestamp;
use crate::namespace::{Access, Inode, InodeContent, InodeId, Kind, is_placeholder};
use crate::runtime::without_waiting;
use crate::staging::StagedFile;
use crate::user::Permissions;

/// A mapping can change a staged file without the kernel's copy of its attributes noticing.
const STAGED_ATTRIBUTES_TTL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Stat {
    pub inode: InodeId,
    /// What `st_ino` shows.
    pub number: InodeId,
    /// A FIFO, a socket and a device node are of the kind `File`.
    pub kind: Kind,
    pub type_bits: u32,
    pub device: u32,
    pub size: u64,
    pub permissions: u32,
    pub uid: u32,
    pub gid: u32,
    pub atime: Timestamp,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
    pub is_linked: bool,
    pub valid_for: Duration,
}

impl Stat {
    /// `defaults` stand in for the attributes that the inode lacks.
    pub(super) fn of(inode: &Inode, defaults: Access, ttl: Duration) -> Self {
        let mut stat = inode.inspect(|state, staged| {
            let attributes = state.attributes.unwrap_or_default();
            let Permissions { mode, uid, gid, .. } = defaults.permissions(inode.kind, state.attributes);
            let mut stat = Self {
                inode: inode.id,
                number: inode.id,
                kind: inode.kind,
                type_bits: attributes.special_type().unwrap_or(inode.kind.type_bits()),
                device: 0,
                size: state.content.size(staged),
                permissions: mode,
                uid,
                gid,
                atime: Timestamp::default(),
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
            let extras = state.extras.as_deref().copied().unwrap_or_default();
            stat.atime = extras.atime.unwrap_or(stat.mtime);
            if let Some((original, _)) = extras.passes_for.filter(|(_, until)| Timestamp::now() < *until) {
                // The answer to a lookup cannot have another number, so the kernel must ask for it each time.
                stat.number = original;
                stat.valid_for = Duration::ZERO;
            }
            stat
        });
        if stat.is_special() {
            stat.device = inode.staged().and_then(|file| device_number(&file)).unwrap_or_default();
            stat.size = 0;
        }
        stat
    }

    pub fn is_special(&self) -> bool {
        self.type_bits != self.kind.type_bits()
    }
}

/// It is all that the staged file of a device node holds.
fn device_number(file: &StagedFile) -> Option<u32> {
    let mut number = [0; size_of::<u32>()];
    without_waiting(|io| file.open(io, false)?.read_exact(&mut number)).ok()?;
    Some(u32::from_le_bytes(number))
}
