//! Backing files: local files that the kernel reads and writes by itself, in place of asking the daemon. This is
//! called passthrough.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fuser::BackingId;

use crate::handover::records::BackingRecord;
use crate::handover::{Handover, Record};

const FUSE_DEV_IOC_BACKING_CLOSE: libc::Ioctl = libc::_IOW::<u32>(229, 2);
/// A registration gets its record right after its id, so fewer than this many others come between.
const UNRECORDED_AMONG_LAST: u32 = 1024;
/// A registration that is kept saves the next open three system calls, and pins about 2 KiB in the kernel.
const MAX_KEPT_REGISTRATIONS: usize = 100_000;
static REGISTRATIONS: AtomicUsize = AtomicUsize::new(0);

/// Whoever can give the kernel a backing file.
pub trait Registrar: Send + Sync {
    /// An error only means that the daemon serves the file itself.
    fn register(&self, file: &File) -> io::Result<BackingFile>;
}

/// For opens that the kernel did not ask for.
pub struct NoPassthrough;

impl Registrar for NoPassthrough {
    fn register(&self, _: &File) -> io::Result<BackingFile> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// The registrations of one mount. They belong to its connection, and so outlive the daemon that has made them.
pub struct Registrations {
    device: OwnedFd,
    handover: Arc<Handover>,
}

impl Registrar for Arc<Registrations> {
    fn register(&self, file: &File) -> io::Result<BackingFile> {
        let metadata = file.metadata()?;
        let id = BackingId::create_raw(&self.device, file)?;
        let kept = BackingRecord { id, device: metadata.dev(), inode: metadata.ino() };
        Ok(BackingFile::new(self.clone(), kept, self.handover.keep(id.into(), &kept)))
    }
}

impl Registrations {
    pub fn new(device: OwnedFd, handover: Arc<Handover>) -> Arc<Self> {
        Arc::new(Self { device, handover })
    }

    /// Those of earlier daemons, by id. Each pins its file's space until it is dropped. `first_own` is the first one
    /// that this daemon has made: the kernel counts its ids up, so any that has no record is just before that.
    pub fn inherit(self: &Arc<Self>, first_own: Option<&BackingFile>) -> BTreeMap<u32, Arc<BackingFile>> {
        let adopt =
            |(kept, record): (BackingRecord, _)| (kept.id, Arc::new(BackingFile::new(self.clone(), kept, record)));
        let inherited: BTreeMap<_, _> = self.handover.inherit().into_iter().map(adopt).collect();
        let end = first_own.map_or(0, BackingFile::id);
        for id in (end.saturating_sub(UNRECORDED_AMONG_LAST)..end).filter(|id| !inherited.contains_key(id)) {
            self.close(id);
        }
        inherited
    }

    /// An id that is not open is refused, which does no harm.
    fn close(&self, id: u32) {
        // SAFETY: the descriptor is open, and the kernel reads one `u32` through the pointer.
        unsafe { libc::ioctl(self.device.as_raw_fd(), FUSE_DEV_IOC_BACKING_CLOSE, &id) };
    }
}

/// A file that is registered with the kernel, until this is dropped.
pub struct BackingFile {
    registrations: Arc<Registrations>,
    kept: BackingRecord,
    _record: Record,
}

impl BackingFile {
    fn new(registrations: Arc<Registrations>, kept: BackingRecord, record: Record) -> Self {
        REGISTRATIONS.fetch_add(1, Relaxed);
        Self { registrations, kept, _record: record }
    }

    /// `file` must be read-only, or the registration itself would look like a writer to whoever asks for a lease.
    pub fn register(file: io::Result<File>, registrar: &dyn Registrar) -> Option<Arc<Self>> {
        let registered = file.and_then(|file| registrar.register(&file));
        registered.inspect_err(|error| tracing::debug!(%error, "no passthrough for this file")).ok().map(Arc::new)
    }

    pub fn count() -> usize {
        REGISTRATIONS.load(Relaxed)
    }

    /// Whether one more registration may outlive the open that makes it.
    pub fn may_keep_another() -> bool {
        Self::count() < MAX_KEPT_REGISTRATIONS
    }

    pub fn id(&self) -> u32 {
        self.kept.id
    }

    pub fn is_same_file(&self, other: &Metadata) -> bool {
        self.kept.device == other.dev() && self.kept.inode == other.ino()
    }
}

impl Drop for BackingFile {
    fn drop(&mut self) {
        self.registrations.close(self.kept.id);
        REGISTRATIONS.fetch_sub(1, Relaxed);
    }
}

/// Why a mount does not use passthrough.
#[derive(Debug, thiserror::Error)]
pub enum PassthroughOff {
    /// With the flag that rules it out.
    #[error("{0}")]
    Flag(&'static str),
    #[error("a cache node has no mount")]
    NoMount,
    #[error("it takes CAP_SYS_ADMIN")]
    LacksPrivilege,
    #[error("this kernel lacks it; it came with Linux 6.9")]
    KernelTooOld,
    #[error("the kernel refused a cache file as backing: {0}")]
    Refused(io::Error),
}

/// What would have to change for passthrough to be on.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PassthroughCause {
    Settings,
    Privilege,
    Kernel,
    Filesystem,
}

impl PassthroughOff {
    pub fn cause(&self) -> PassthroughCause {
        match self {
            Self::Flag(_) | Self::NoMount => PassthroughCause::Settings,
            Self::LacksPrivilege => PassthroughCause::Privilege,
            Self::KernelTooOld => PassthroughCause::Kernel,
            Self::Refused(_) => PassthroughCause::Filesystem,
        }
    }
}
