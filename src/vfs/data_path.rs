//! How an open inode's data travels. The kernel fails an open that mixes passthrough with the
//! daemon path on one inode, or names a second backing file, so the first open decides for all.

use std::any::Any;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

use super::Vfs;
use super::handles::OpenInode;
use crate::cache::{Backing, StagedFile};
use crate::namespace::InodeData;

/// A registration saves the next open three system calls, and pins about 2 KiB in the kernel.
const MAX_KEPT_REGISTRATIONS: usize = 100_000;
static REGISTRATIONS: AtomicUsize = AtomicUsize::new(0);

/// Registers a file with the kernel for passthrough.
pub trait Register: Fn(&File) -> io::Result<Box<dyn Any + Send + Sync>> + Send + Sync {}
impl<F: Fn(&File) -> io::Result<Box<dyn Any + Send + Sync>> + Send + Sync> Register for F {}

pub fn no_passthrough(_: &File) -> io::Result<Box<dyn Any + Send + Sync>> {
    Err(io::ErrorKind::Unsupported.into())
}

pub struct Registration {
    pub id: Box<dyn Any + Send + Sync>,
    file: (u64, u64),
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

impl Registration {
    /// The file is read-only, or the registration itself would look like a writer to a lease.
    fn new(file: io::Result<File>, register: &impl Register) -> Option<Arc<Self>> {
        let made = file.and_then(|file| Ok((identity(&file.metadata()?), register(&file)?)));
        let (file, id) = made.inspect_err(|error| tracing::debug!(%error, "no passthrough for this file")).ok()?;
        REGISTRATIONS.fetch_add(1, Relaxed);
        Some(Arc::new(Self { id, file }))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        REGISTRATIONS.fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Default)]
pub enum DataPath {
    #[default]
    Undecided,
    Daemon,
    Passthrough(Arc<Registration>),
}

/// The inode is tied to a backing file other than its staged one.
pub struct WrongBacking;

impl Vfs {
    /// With `needs_daemon`, passthrough is used only if the inode already has it.
    pub(super) fn data_path(
        &self,
        open_inode: &OpenInode,
        needs_daemon: bool,
        register: &impl Register,
    ) -> Result<DataPath, WrongBacking> {
        let mut open = open_inode.state.lock();
        let may_pass = self.has_passthrough() && !needs_daemon && !self.activity.sees_every_read();
        let node_state = open_inode.inode.state();
        let staged: Option<&Arc<StagedFile>> = match &node_state.content {
            InodeData::Staged(file) => Some(file),
            InodeData::Clean(_) | InodeData::Elsewhere(_) => None,
        };
        let registration = match (&open.data_path, staged) {
            (DataPath::Daemon, _) => None,
            (DataPath::Passthrough(current), Some(staged))
                if !staged.metadata().is_ok_and(|it| identity(&it) == current.file) =>
            {
                return Err(WrongBacking);
            }
            (DataPath::Passthrough(current), _) => Some(current.clone()),
            (DataPath::Undecided, _) if !may_pass => None,
            // A writer who came later could map it unseen.
            (DataPath::Undecided, Some(_)) if !self.writer.staging().has_leases => None,
            (DataPath::Undecided, Some(staged)) => Registration::new(staged.open(false), register),
            (DataPath::Undecided, None) => open.source.as_ref().and_then(|source| {
                let worth_keeping = REGISTRATIONS.load(Relaxed) < MAX_KEPT_REGISTRATIONS;
                let make = |path| Some((Registration::new(File::open(path), register)? as Backing, worth_keeping));
                source.file.entry.backing(make)?.downcast().ok()
            }),
        };
        if let Some(staged) = staged.filter(|_| registration.is_some() && open.backing_staged.is_none()) {
            staged.passthrough_users.fetch_add(1, SeqCst);
            open.backing_staged = Some(staged.clone());
        }
        open.data_path = registration.map_or(DataPath::Daemon, DataPath::Passthrough);
        Ok(open.data_path.clone())
    }
}
