//! A file that is being written, or waiting to be uploaded. It is never evicted.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use crate::cache::Stamp;
use crate::runtime::{Blocking, without_waiting};
use crate::sync::RwLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StagedId(pub u64);

/// How a staged file is reached.
struct Name {
    path: PathBuf,
    /// Once its name in the staging folder is gone, this keeps the bytes, and `path` leads through it.
    descriptor: Option<File>,
}

/// It can be opened for as long as anybody refers to it, even after `detach`.
pub struct StagedFile {
    pub id: StagedId,
    name: RwLock<Arc<Name>>,
    pub writers: AtomicU32,
    /// Those of the writers that may do more than append.
    pub rewriters: AtomicU32,
    /// While the kernel uses it for passthrough, it must stay its inode's file.
    pub passthrough_users: AtomicU32,
    /// A write that the daemon did not see may have failed.
    pub may_be_cut: AtomicBool,
    has_leases: bool,
    is_unwanted: AtomicBool,
}

/// Takes a read lease, which closing the file ends. The kernel refuses it while anything can write to the file.
fn take_lease(file: &File) -> io::Result<()> {
    fail::fail_point!("no-leases", |_| Err(io::Error::from_raw_os_error(libc::EINVAL)));
    fail::fail_point!("leases-refused", |_| Err(io::Error::from_raw_os_error(libc::EAGAIN)));
    // SAFETY: `file` is open, and F_SETLEASE takes an integer.
    let outcome = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The kernel keeps the inode of an open file in memory.
pub fn stamp_of_open(file: &File) -> io::Result<Stamp> {
    without_waiting(|io| io.run(|| file.metadata())).map(|metadata| Stamp::from(&metadata))
}

/// Whether a lease is granted on a file that nobody writes to. Some filesystems have none, and NFS
/// refuses them all as if there were a writer.
pub fn has_leases(io: &Blocking, idle_file: &Path) -> bool {
    io.run(|| File::open(idle_file)).and_then(|file| take_lease(&file)).is_ok()
}

impl StagedFile {
    pub fn new(id: StagedId, path: PathBuf, has_leases: bool) -> Self {
        Self {
            id,
            name: RwLock::new(Arc::new(Name { path, descriptor: None })),
            writers: 0.into(),
            rewriters: 0.into(),
            passthrough_users: 0.into(),
            may_be_cut: false.into(),
            has_leases,
            is_unwanted: false.into(),
        }
    }

    pub fn path(&self) -> PathBuf {
        self.name.read().path.clone()
    }

    /// Runs a system call on the file's path, and again if `detach` has taken that away meanwhile.
    fn with_path<T>(&self, call: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
        let name = self.name.read().clone();
        let outcome = call(&name.path);
        if outcome.is_ok() {
            return outcome;
        }
        let current = self.name.read().clone();
        if Arc::ptr_eq(&name, &current) { outcome } else { call(&current.path) }
    }

    pub fn open(&self, io: &Blocking, for_writing: bool) -> io::Result<File> {
        io.run(|| self.with_path(|path| File::options().read(true).write(for_writing).open(path)))
    }

    pub fn metadata(&self, io: &Blocking) -> io::Result<fs::Metadata> {
        io.run(|| self.with_path(|path| fs::metadata(path)))
    }

    pub fn stamp(&self, io: &Blocking) -> io::Result<Stamp> {
        Ok(Stamp::from(&self.metadata(io)?))
    }

    pub fn has_writers(&self) -> bool {
        self.writers.load(SeqCst) > 0
    }

    pub fn backs_inode(&self) -> bool {
        self.passthrough_users.load(SeqCst) > 0
    }

    /// Has it removed when its last user lets go. Until then it keeps its name, by which the next daemon finds it if a
    /// program still has it open.
    pub fn remove_when_unused(&self) {
        self.is_unwanted.store(true, SeqCst);
    }

    /// Removes its name from the staging area. The space is freed when the last user lets go.
    pub fn detach(&self, io: &Blocking) {
        let name = self.name.read().clone();
        if name.descriptor.is_some() {
            return;
        }
        if let Ok(file) = io.run(|| File::open(&name.path)) {
            let path = format!("/proc/self/fd/{}", file.as_raw_fd()).into();
            let mut current = self.name.write();
            // Somebody may hold the path through the descriptor of a `detach` that came first.
            if current.descriptor.is_none() {
                *current = Arc::new(Name { path, descriptor: Some(file) });
            }
        }
        let _ = crate::runtime::remove_file(&name.path);
    }

    /// On passthrough a shared mapping outlives its handle and changes no timestamp, but the kernel
    /// refuses a read lease for as long as it exists. Without leases no writer gets passthrough.
    pub fn is_mapped(&self, io: &Blocking) -> bool {
        self.has_leases && self.open(io, false).is_ok_and(|file| take_lease(&file).is_err())
    }

    /// Whether anything can still write to it.
    pub fn may_change(&self, io: &Blocking) -> bool {
        self.has_writers() || self.is_mapped(io)
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        let name = self.name.read().clone();
        if self.is_unwanted.load(SeqCst) && name.descriptor.is_none() {
            let _ = crate::runtime::remove_file(&name.path);
        }
    }
}
