//! A file that is being written, or waiting to be uploaded. It is never evicted.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use parking_lot::RwLock;

use super::Stamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
    /// A write that the daemon did not see may have failed.
    pub may_be_cut: AtomicBool,
    has_leases: bool,
}

/// Takes a read lease, which closing the file ends. The kernel refuses it while anything can write to the file.
fn take_lease(file: &File) -> io::Result<()> {
    fail::fail_point!("no-leases", |_| Err(io::Error::from_raw_os_error(libc::EINVAL)));
    fail::fail_point!("leases-refused", |_| Err(io::Error::from_raw_os_error(libc::EAGAIN)));
    // SAFETY: `file` is open, and F_SETLEASE takes an integer.
    let outcome = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Whether a lease is granted on a file that nobody writes to. Some filesystems have none, and NFS
/// refuses them all as if there were a writer.
pub fn has_leases(idle_file: &Path) -> bool {
    File::open(idle_file).and_then(|file| take_lease(&file)).is_ok()
}

impl StagedFile {
    pub fn new(id: StagedId, path: PathBuf, has_leases: bool) -> Self {
        Self {
            id,
            place: RwLock::new((path, None)),
            writers: 0.into(),
            rewriters: 0.into(),
            passthrough_users: 0.into(),
            may_be_cut: false.into(),
            has_leases,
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

    pub fn stamp(&self) -> io::Result<Stamp> {
        Ok(Stamp::from(&self.metadata()?))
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
            let _ = crate::runtime::remove_file(&place.0);
            if let Ok(file) = kept {
                *place = (format!("/proc/self/fd/{}", file.as_raw_fd()).into(), Some(file));
            }
        }
    }

    /// On passthrough a shared mapping outlives its handle and changes no timestamp, but the kernel
    /// refuses a read lease for as long as it exists. Without leases no writer gets passthrough.
    pub fn is_mapped(&self) -> bool {
        self.has_leases && self.open(false).is_ok_and(|file| take_lease(&file).is_err())
    }

    /// Whether anything can still write to it.
    pub fn may_change(&self) -> bool {
        self.has_writers() || self.is_mapped()
    }
}
