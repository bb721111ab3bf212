//! The kernel's side: mounting, passthrough, and the FUSE protocol.

mod bind;
mod buffers;
mod caller;
mod connection;
mod dispatch;
mod errno;
mod interrupts;
mod locks;
mod notify;
mod operations;
mod replies;
mod self_access;
mod session;
pub mod table;
mod unanswered;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

pub use bind::MountBinder;
pub use connection::{Connection, MountRequest};
pub use session::{ProgressCheck, ReadySession};

use crate::backing::PassthroughOff;

const DEVICE: &str = "/dev/fuse";

pub struct MountSettings {
    pub mountpoint: PathBuf,
    pub source_urls: Vec<String>,
    pub cache_dir: PathBuf,
    /// Every folder that may hold a backing file.
    pub data_dirs: Vec<PathBuf>,
    pub read_only: bool,
    pub allow_other: bool,
    pub skips_opens: bool,
    /// File locks hold across a cache group, so the kernel leaves them to the daemon.
    pub shares_locks: bool,
    /// An error says why it is not wanted.
    pub passthrough: Result<(), PassthroughOff>,
}

#[derive(Debug, thiserror::Error)]
pub enum MountError {
    #[error("{DEVICE} is missing: run `modprobe fuse`, or start the container with `--device {DEVICE}`")]
    NoDevice,
    #[error("cannot open {DEVICE}: {0} (it is normally mode 666; a container needs `--device {DEVICE}`)")]
    Device(io::Error),
    #[error("{0} is a tierfs mount already; `tierfs unmount` it first")]
    AlreadyMounted(PathBuf),
    #[error("cannot mount on {0}: {1} (the mount point must be an existing folder)")]
    Mountpoint(PathBuf, io::Error),
    #[error("cannot mount on {0}: {1} (mounting takes root, CAP_SYS_ADMIN, or fusermount3 from the fuse3 package)")]
    Refused(PathBuf, io::Error),
}

/// Checks what can be checked early, and clears away a mount whose daemon has died.
pub fn prepare(mountpoint: &Path) -> Result<(), MountError> {
    match File::options().read(true).write(true).open(DEVICE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(MountError::NoDevice),
        Err(error) => return Err(MountError::Device(error)),
        Ok(_) => {}
    }
    while table::mounted_at(mountpoint).is_some() {
        if !matches!(rustix::fs::statfs(mountpoint), Err(rustix::io::Errno::NOTCONN | rustix::io::Errno::CONNABORTED)) {
            return Err(MountError::AlreadyMounted(mountpoint.into()));
        }
        table::unmount(mountpoint, true).map_err(|error| MountError::Refused(mountpoint.into(), error))?;
    }
    std::fs::read_dir(mountpoint).map(drop).map_err(|error| MountError::Mountpoint(mountpoint.into(), error))
}
