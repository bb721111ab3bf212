//! File operations and handles, with nothing of the kernel's protocol in them.
//!
//! | type | owns |
//! |---|---|
//! | `MountTree` | finding inodes and their volumes, and their attributes |
//! | `OpenFiles`, `FileHandle` | opening files, and one open of one |
//! | `OpenInode` | what all handles of an inode share: its data path, and the object that they read |
//! | `OpenFolders` | reading folders |
//! | `Changes` | making, removing and renaming names, and setting attributes |
//! | `FileLocks` | `flock` and `fcntl` locks, in a cache group |
//! | `OpenRetries` | the files that are kept open for the kernel's retry after ESTALE, in a cache group |
//! | `UnopenedReads` | the handles of `--no-open` |
//! | `Activity` | timing requests, and recordings |

mod activity;
mod changes;
mod error;
mod file_handle;
mod files;
mod folders;
mod handles;
mod locks;
mod open_inode;
mod recording;
mod retries;
mod staging;
mod stat;
mod take_over;
mod tree;
mod unopened;

use std::sync::Arc;

use activity::Activity;
pub use activity::{RequestKind, RequestSpan};
use changes::Changes;
pub use changes::{NameAt, NewAttributes, NewName};
pub use error::VfsError;
use files::OpenFiles;
pub use files::{OpenMode, Opened};
pub use folders::FIRST_NAME_OFFSET;
use folders::OpenFolders;
pub use handles::HandleId;
use locks::FileLocks;
pub use locks::{LockError, LockHolder};
pub use recording::{Extent, FileSeen, ProcessSeen, Recording};
use retries::OpenRetries;
pub use stat::Stat;
pub use take_over::take_over;
use tree::MountTree;
pub use tree::{Found, Lookup};
use unopened::UnopenedReads;

use crate::backing::Registrar;
use crate::datasets::Datasets;
use crate::namespace::{Access, InodeId};
use crate::runtime::Pool;
use crate::volume::Volumes;

pub type Result<T> = std::result::Result<T, VfsError>;

/// Who is making a call.
#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub uid: u32,
    /// Every caller from another PID namespace has the id 0.
    pub thread: u32,
    /// The kernel's id of the request.
    pub request: u64,
    /// An earlier daemon has got the request too, and may have carried it out.
    pub is_resent: bool,
}

/// One mount, as the kernel calls it.
pub struct Vfs {
    pub tree: Arc<MountTree>,
    pub files: Arc<OpenFiles>,
    pub folders: OpenFolders,
    pub changes: Changes,
    pub locks: Arc<FileLocks>,
    pub retries: Arc<OpenRetries>,
    pub unopened: UnopenedReads,
    pub activity: Arc<Activity>,
}

impl Vfs {
    /// `root_access` is for the root of a mount with several sources.
    pub fn new(root_access: Access, volumes: Arc<Volumes>, datasets: Arc<Datasets>) -> Arc<Self> {
        let tree = Arc::new(MountTree::new(root_access, volumes));
        let activity = Arc::new(Activity::default());
        let files = Arc::new(OpenFiles::new(tree.clone(), activity.clone(), datasets));
        let locks = Arc::new(FileLocks::new(tree.clone()));
        Arc::new(Self {
            folders: OpenFolders::new(tree.clone()),
            changes: Changes::new(tree.clone(), files.clone(), locks.clone()),
            locks,
            retries: OpenRetries::new(tree.clone(), files.clone()),
            unopened: UnopenedReads::new(files.clone()),
            tree,
            files,
            activity,
        })
    }

    /// For an open by the kernel, which tries once more after ESTALE.
    pub async fn open(&self, id: InodeId, mode: OpenMode, caller: Caller, registrar: &dyn Registrar) -> Result<Opened> {
        let opened = self.files.open(id, mode, caller, registrar).await;
        match &opened {
            Ok(_) if mode.writes() => self.retries.release_for(id, caller),
            Err(VfsError::Stale) => {
                if let Some(link) = self.tree.inode(id)?.link() {
                    let at = NameAt { parent: link.parent.id, name: &link.name };
                    self.retries.open_before_retry(at, mode, caller).await;
                }
            }
            Ok(_) | Err(_) => {}
        }
        opened
    }

    /// For a write through a handle that `is_deferred`, which may have to download the file first.
    pub async fn write_first(
        &self,
        inode: InodeId,
        handle: HandleId,
        mode: OpenMode,
        offset: u64,
        bytes: &[u8],
        caller: Caller,
    ) -> Result<()> {
        self.files.begin_writing(handle, OpenMode(mode.0 & !libc::O_TRUNC), caller).await?;
        self.locks.check(inode, handle)?;
        if Pool::Staging.run(|io| self.files.write(io, handle, offset, bytes)).await? {
            self.files.fsync(inode).await?;
        }
        Ok(())
    }

    /// For the last close of an open file. Its locks end first, since the next daemon finishes only the rest by itself.
    pub fn release(&self, inode: InodeId, handle: HandleId) {
        self.locks.release(inode, handle);
        self.files.release(handle);
    }
}
