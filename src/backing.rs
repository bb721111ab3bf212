//! Backing files: local files that the kernel reads and writes by itself, in place of asking the daemon. This is
//! called passthrough.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub use fuser::BackingId;

/// A registration that is kept saves the next open three system calls, and pins about 2 KiB in the kernel.
const MAX_KEPT_REGISTRATIONS: usize = 100_000;
static REGISTRATIONS: AtomicUsize = AtomicUsize::new(0);

/// The kernel's side of one open.
pub trait Registrar: Send + Sync {
    /// Registers a file for passthrough. An error only means that the daemon serves the file itself.
    fn register(&self, file: &File) -> io::Result<BackingId>;
}

/// For opens that the kernel did not ask for.
pub struct NoPassthrough;

impl Registrar for NoPassthrough {
    fn register(&self, _: &File) -> io::Result<BackingId> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A file that is registered with the kernel, until this is dropped.
pub struct BackingFile {
    id: BackingId,
    device: u64,
    inode: u64,
}

impl BackingFile {
    /// `file` must be read-only, or the registration itself would look like a writer to whoever asks for a lease.
    pub fn register(file: io::Result<File>, registrar: &dyn Registrar) -> Option<Arc<Self>> {
        let register = || {
            let file = file?;
            let metadata = file.metadata()?;
            let id = registrar.register(&file)?;
            REGISTRATIONS.fetch_add(1, Relaxed);
            io::Result::Ok(Arc::new(Self { id, device: metadata.dev(), inode: metadata.ino() }))
        };
        register().inspect_err(|error| tracing::debug!(%error, "no passthrough for this file")).ok()
    }

    /// Whether one more registration may outlive the open that makes it.
    pub fn may_keep_another() -> bool {
        REGISTRATIONS.load(Relaxed) < MAX_KEPT_REGISTRATIONS
    }

    pub fn id(&self) -> &BackingId {
        &self.id
    }

    pub fn is_same_file(&self, other: &Metadata) -> bool {
        self.device == other.dev() && self.inode == other.ino()
    }
}

impl Drop for BackingFile {
    fn drop(&mut self) {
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
