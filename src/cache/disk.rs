//! One cache folder: where its files lie, and whether it still works.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::folder::OwnedFolder;

const ERRORS_IN_A_ROW_FOR_FAILURE: u32 = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    #[default]
    Hot,
    Warm,
}

/// A position in the mount's list of disks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiskIndex(pub u8);

/// An opaque file name, so that a rename in the store touches only the index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId(pub u64);

pub struct Disk {
    pub folder: OwnedFolder,
    pub tier: Tier,
    /// Held while evicting for this disk, so that many writers do not each evict for the same need.
    pub making_room: Mutex<()>,
    errors_in_a_row: AtomicU32,
    failed: AtomicBool,
}

impl Disk {
    pub fn new(folder: OwnedFolder, tier: Tier) -> Self {
        Self { folder, tier, making_room: Mutex::new(()), errors_in_a_row: 0.into(), failed: false.into() }
    }

    /// Files cached together share a directory, and there are 256 directories at most.
    pub fn path_of(&self, id: FileId) -> PathBuf {
        self.folder.path.join(format!("data/{:02x}/{:x}", (id.0 >> 10) & 0xff, id.0))
    }

    /// Runs `create`, again if the file's directory had to be made first.
    pub fn creating<T>(&self, id: FileId, create: impl Fn(&PathBuf) -> io::Result<T>) -> io::Result<T> {
        let path = self.path_of(id);
        create(&path).or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound || !self.folder.path.exists() {
                return Err(error);
            }
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            create(&path)
        })
    }

    pub fn create(&self, id: FileId) -> io::Result<File> {
        self.creating(id, |path| OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path))
    }

    /// An exported file has no write permission, which only root can ignore.
    pub fn open(&self, id: FileId) -> io::Result<File> {
        let path = self.path_of(id);
        OpenOptions::new().read(true).write(true).open(&path).or_else(|error| {
            if error.kind() == io::ErrorKind::PermissionDenied { File::open(path) } else { Err(error) }
        })
    }

    /// To repair such a file.
    pub fn open_despite_mode(&self, id: FileId) -> io::Result<File> {
        let path = self.path_of(id);
        let mode = fs::metadata(&path)?.permissions();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o600))?;
        let file = OpenOptions::new().write(true).open(&path);
        fs::set_permissions(path, mode).and(file)
    }

    pub fn remove(&self, id: FileId) {
        if let Err(error) = fs::remove_file(self.path_of(id))
            && error.kind() != io::ErrorKind::NotFound
        {
            self.record_error(&error);
        }
    }

    pub fn file_ids(&self) -> impl Iterator<Item = FileId> {
        let entries = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
        let files = entries(self.folder.path.join("data")).flat_map(move |directory| entries(directory.path()));
        files.filter_map(|file| u64::from_str_radix(file.file_name().to_str()?, 16).ok()).map(FileId)
    }

    pub fn record_success(&self) {
        self.errors_in_a_row.store(0, Relaxed);
    }

    pub fn record_error(&self, error: &io::Error) {
        if matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT | libc::EMFILE | libc::ENFILE | libc::EFBIG))
        {
            return;
        }
        let errors = self.errors_in_a_row.fetch_add(1, Relaxed) + 1;
        if errors >= ERRORS_IN_A_ROW_FOR_FAILURE && !self.failed.swap(true, Relaxed) {
            tracing::error!(folder = ?self.folder.path, %error, "dropping a failed cache disk until the next mount");
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }
}
