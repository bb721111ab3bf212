//! A private folder that one daemon owns: a cache disk or the staging area.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};

use super::encryption::{EncryptionError, EncryptionKey, is_locked};
use crate::clock::Instant;

/// Covers the layout of the folder and the size of a block.
const FORMAT_VERSION: u32 = 1;
pub const FORMAT_FILE: &str = "TIERFS";
/// After `umount` returns, the daemon before us needs a moment to let go.
const LOCK_WAIT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum FolderError {
    #[error("{0} is in use by another tierfs: unmount that one, or choose another folder")]
    InUse(PathBuf),
    #[error("{0} holds other files: choose a new or empty folder, such as {0}/tierfs")]
    Foreign(PathBuf),
    #[error("{0} belongs to another user: choose a folder of your own")]
    OtherOwner(PathBuf),
    #[error("{0} has format {1}, and this tierfs reads up to {FORMAT_VERSION}: upgrade tierfs")]
    Newer(PathBuf, u32),
    #[error("cannot write to {0}: {1}; choose another folder")]
    Unwritable(PathBuf, io::Error),
    #[error("{0}: {1}")]
    Encryption(PathBuf, EncryptionError),
}

pub struct OwnedFolder {
    pub path: PathBuf,
    /// Stays with the folder when it is moved or mounted elsewhere.
    pub id: u64,
    pub device: u64,
    /// The folder itself, locked.
    lock: File,
}

fn parse_format(text: &str) -> Option<(u32, Option<u64>)> {
    let mut words = text.strip_prefix("tierfs ")?.split_whitespace();
    Some((words.next()?.parse().ok()?, words.next().and_then(|id| id.parse().ok())))
}

/// Goes through the descriptor, so that another folder that has taken the same path is never marked as ours.
fn write_format_file(folder: &File, id: u64) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::openat(folder, FORMAT_FILE, flags, Mode::from_raw_mode(0o644))?);
    writeln!(file, "tierfs {FORMAT_VERSION} {id}")?;
    file.sync_all()?;
    folder.sync_all()
}

impl OwnedFolder {
    pub fn claim(path: &Path, key: Option<&EncryptionKey>) -> Result<Self, FolderError> {
        let unwritable = |error| FolderError::Unwritable(path.into(), error);
        DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(unwritable)?;
        let lock = File::open(path).map_err(unwritable)?;
        let format_path = path.join(FORMAT_FILE);
        let metadata = lock.metadata().map_err(unwritable)?;
        let asked = Instant::now();
        while let Err(error) = lock.try_lock() {
            match error {
                TryLockError::WouldBlock if asked.elapsed() < LOCK_WAIT => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                TryLockError::WouldBlock => return Err(FolderError::InUse(path.into())),
                TryLockError::Error(error) => return Err(unwritable(error)),
            }
        }
        let unlocked = match key {
            Some(key) => key.apply(&lock),
            None if is_locked(&lock) => Err(EncryptionError::Locked),
            None => Ok(()),
        };
        unlocked.map_err(|error| FolderError::Encryption(path.into(), error))?;
        // What tierfs does not know, it sweeps away. So it must never move into a folder that is in use.
        let mut entries = fs::read_dir(path).map_err(unwritable)?.flatten();
        if !format_path.exists() && entries.any(|entry| entry.file_name() != "lost+found") {
            return Err(FolderError::Foreign(path.into()));
        }
        if metadata.uid() != rustix::process::geteuid().as_raw() {
            return Err(FolderError::OtherOwner(path.into()));
        }
        rustix::fs::access(path, rustix::fs::Access::WRITE_OK).map_err(|errno| unwritable(errno.into()))?;
        lock.set_permissions(fs::Permissions::from_mode(0o700)).map_err(unwritable)?;
        let id = match fs::read_to_string(&format_path).ok().as_deref().and_then(parse_format) {
            Some((version, _)) if version > FORMAT_VERSION => return Err(FolderError::Newer(path.into(), version)),
            Some((_, Some(id))) => id,
            _ => {
                let id = fastrand::u64(..);
                write_format_file(&lock, id).map_err(unwritable)?;
                id
            }
        };
        Ok(Self { path: path.canonicalize().map_err(unwritable)?, id, device: metadata.dev(), lock })
    }

    /// If the folder was emptied while in use, the next mount would refuse the files put there since as foreign.
    pub fn restore_format_file(&self) {
        if !self.path.join(FORMAT_FILE).exists() {
            // This fails if the folder itself was deleted, which leaves nothing to refuse.
            let _ = write_format_file(&self.lock, self.id);
        }
    }

    pub fn space(&self) -> io::Result<Space> {
        let disk = rustix::fs::statvfs(&self.path)?;
        Ok(Space {
            total_bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
            free_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
            // Filesystems with no inode limit report zero of them.
            free_inodes: (disk.f_files > 0).then_some(disk.f_favail),
        })
    }
}

#[derive(Clone, Copy, Default)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// `None` if it has no limit on them.
    pub free_inodes: Option<u64>,
}
