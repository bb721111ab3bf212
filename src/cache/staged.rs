//! A file that is being written, or waiting to be uploaded. It is never evicted.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StagedId(pub u64);

pub struct StagedFile {
    pub id: StagedId,
    /// Once the name is gone, a descriptor keeps the bytes for whoever still has the file open.
    place: RwLock<(PathBuf, Option<File>)>,
    pub writers: AtomicU32,
    /// Those of the writers that may do more than append.
    pub rewriters: AtomicU32,
    /// While the kernel uses it for passthrough, it must stay its inode's file.
    pub passthrough_users: AtomicU32,
    /// Of its latest writer, for the ledger.
    pub job: RwLock<Option<Arc<str>>>,
}

impl StagedFile {
    pub fn new(id: StagedId, path: PathBuf) -> Self {
        Self {
            id,
            place: RwLock::new((path, None)),
            writers: 0.into(),
            rewriters: 0.into(),
            passthrough_users: 0.into(),
            job: RwLock::default(),
        }
    }

    pub fn path(&self) -> PathBuf {
        self.place.read().0.clone()
    }

    pub fn open(&self, for_writing: bool) -> io::Result<File> {
        File::options().read(true).write(for_writing).open(&self.place.read().0)
    }

    pub fn metadata(&self) -> io::Result<fs::Metadata> {
        fs::metadata(&self.place.read().0)
    }

    pub fn has_writers(&self) -> bool {
        self.writers.load(SeqCst) > 0
    }

    pub fn backs_inode(&self) -> bool {
        self.passthrough_users.load(SeqCst) > 0
    }

    /// Removes its name from the staging area. The space is freed when the last user lets go.
    pub fn detach(&self) {
        let mut place = self.place.write();
        if place.1.is_none() {
            let kept = File::open(&place.0);
            let _ = fs::remove_file(&place.0);
            if let Ok(file) = kept {
                *place = (format!("/proc/self/fd/{}", file.as_raw_fd()).into(), Some(file));
            }
        }
    }

    /// Whether anything can still write to it. A shared mapping outlives its handle and changes
    /// no timestamp, but the kernel refuses a read lease for as long as it exists.
    pub fn may_change(&self) -> bool {
        if self.has_writers() {
            return true;
        }
        let Ok(file) = self.open(false) else { return true };
        // SAFETY: `file` is open, and F_SETLEASE takes an integer. Closing the file ends the lease.
        let refused = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) } != 0;
        refused && io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)
    }
}
