//! The cache folders: where a file lies, the system calls on it, and whether each disk still works.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use rustix::fs::FallocateFlags;
use serde::{Deserialize, Serialize};

use super::block::{BLOCK_BYTES, Block, BlockIndex, runs_of};
use super::folder::OwnedFolder;
use crate::clock::Timestamp;
use crate::runtime::{self, Blocking};

const ERRORS_IN_A_ROW_FOR_FAILURE: u32 = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    #[default]
    Hot,
    Warm,
}

/// A position in the node's list of disks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiskIndex(pub u8);

impl DiskIndex {
    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..count as u8).map(Self)
    }

    pub fn position(self) -> usize {
        self.0.into()
    }
}

/// An opaque file name, so that a rename in the store touches only the index. None is ever used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileLocation {
    pub id: FileId,
    pub disk: DiskIndex,
}

pub struct Disk {
    pub folder: OwnedFolder,
    pub tier: Tier,
    errors_in_a_row: AtomicU32,
    has_failed: AtomicBool,
    /// A file could not be removed, or a directory could not be swept.
    has_strays: AtomicBool,
}

impl Disk {
    pub fn new(folder: OwnedFolder, tier: Tier) -> Self {
        Self { folder, tier, errors_in_a_row: 0.into(), has_failed: false.into(), has_strays: false.into() }
    }

    pub fn record_success(&self) {
        self.errors_in_a_row.store(0, Relaxed);
    }

    pub fn record_error(&self, error: &io::Error) {
        let shortages = [libc::ENOSPC, libc::EDQUOT, libc::EMFILE, libc::ENFILE, libc::EFBIG];
        if error.raw_os_error().is_some_and(|errno| shortages.contains(&errno)) {
            return;
        }
        let errors = self.errors_in_a_row.fetch_add(1, Relaxed) + 1;
        if errors >= ERRORS_IN_A_ROW_FOR_FAILURE && !self.has_failed.swap(true, Relaxed) {
            tracing::error!(folder = self.folder.path.to_str(), %error, "dropping a failed cache disk until the next mount");
        }
    }

    /// Whether it may have files that the index does not know.
    pub fn may_have_strays(&self) -> bool {
        self.has_failed() || self.has_strays.load(Relaxed)
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }
}

/// How a whole file got into the cache folder.
#[derive(Clone, Copy, PartialEq)]
pub enum Installed {
    Linked,
    Copied,
}

/// All disks of a node. It knows nothing of which files are in use.
pub struct Disks {
    disks: Vec<Disk>,
    next_file_id: AtomicU64,
}

impl Disks {
    pub fn new(disks: Vec<Disk>) -> Self {
        // Counting on from the time keeps ids unique even when the index has been lost.
        Self { disks, next_file_id: AtomicU64::new(Timestamp::now().0.unsigned_abs() >> 10) }
    }

    pub fn get(&self, index: DiskIndex) -> &Disk {
        &self.disks[index.position()]
    }

    pub fn indexes(&self) -> impl Iterator<Item = DiskIndex> + use<> {
        DiskIndex::all(self.disks.len())
    }

    /// `None` if the folder is not among this mount's.
    pub fn with_folder(&self, folder_id: u64) -> Option<DiskIndex> {
        self.indexes().find(|disk| self.get(*disk).folder.id == folder_id)
    }

    /// The id that the next new file gets.
    pub fn next_file_id(&self) -> FileId {
        FileId(self.next_file_id.load(Relaxed))
    }

    pub fn record_used_id(&self, id: FileId) {
        self.next_file_id.fetch_max(id.0 + 1, Relaxed);
    }

    pub fn new_location(&self, disk: DiskIndex) -> FileLocation {
        FileLocation { disk, id: FileId(self.next_file_id.fetch_add(1, Relaxed)) }
    }

    /// Files cached together share a directory, and there are 256 directories at most.
    pub fn path_of(&self, FileLocation { disk, id }: FileLocation) -> PathBuf {
        self.get(disk).folder.path.join(format!("data/{:02x}/{:x}", (id.0 >> 10) & 0xff, id.0))
    }

    /// Runs `create`, again if the file's directory had to be made first.
    fn creating<T>(&self, io: &Blocking, at: FileLocation, create: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
        let path = self.path_of(at);
        io.run(|| match create(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.get(at.disk).folder.path.exists() => {
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                create(&path)
            }
            outcome => outcome,
        })
    }

    pub fn create(&self, io: &Blocking, at: FileLocation) -> io::Result<File> {
        self.creating(io, at, |path| OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path))
    }

    /// An exported file has no write permission, which only root can ignore. It is then opened for reading.
    pub fn open(&self, io: &Blocking, at: FileLocation) -> io::Result<File> {
        let path = self.path_of(at);
        io.run(|| match OpenOptions::new().read(true).write(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => File::open(path),
            outcome => outcome,
        })
    }

    /// The file's metadata, once any bytes past `size` have been cut off. Under passthrough a reader would get those.
    pub fn metadata_within(&self, io: &Blocking, at: FileLocation, size: u64) -> io::Result<Metadata> {
        let path = self.path_of(at);
        io.run(|| {
            let metadata = fs::metadata(&path)?;
            if metadata.len() <= size {
                return Ok(metadata);
            }
            let file = File::options().write(true).open(&path)?;
            file.set_len(size)?;
            file.metadata()
        })
    }

    /// As a file has while it is exported.
    pub fn has_other_names(&self, io: &Blocking, at: FileLocation) -> bool {
        io.run(|| fs::metadata(self.path_of(at))).is_ok_and(|metadata| metadata.nlink() > 1)
    }

    /// Zero for a file that is gone.
    pub fn bytes_taken(&self, io: &Blocking, at: FileLocation) -> u64 {
        io.run(|| fs::metadata(self.path_of(at))).map_or(0, |metadata| metadata.blocks() * 512)
    }

    /// `file` is the file at `at`. With `is_bulk`, its pages are not kept in memory.
    pub fn write_block(
        &self,
        io: &Blocking,
        at: FileLocation,
        file: &File,
        block: &Block,
        is_bulk: bool,
    ) -> io::Result<()> {
        io.run(|| {
            if is_bulk && write_uncached(file, block) {
                return Ok(());
            }
            match write(file, block) {
                Err(error) if error.raw_os_error() == Some(libc::EBADF) => {
                    write(&open_despite_mode(&self.path_of(at))?, block)
                }
                outcome => outcome,
            }
        })
    }

    pub fn remove(&self, io: &Blocking, at: FileLocation) {
        if let Err(error) = io.run(|| runtime::remove_file(&self.path_of(at)))
            && error.kind() != io::ErrorKind::NotFound
        {
            self.get(at.disk).record_error(&error);
            self.get(at.disk).has_strays.store(true, Relaxed);
        }
    }

    /// Both must be on one disk.
    pub fn rename(&self, io: &Blocking, from: FileLocation, to: FileLocation) -> io::Result<()> {
        self.creating(io, to, |path| fs::rename(self.path_of(from), path))
    }

    /// Moves a file out of the cache folder, to be written to.
    pub fn move_out(&self, io: &Blocking, from: FileLocation, to: &Path) -> io::Result<()> {
        let from = self.path_of(from);
        io.run(|| {
            fs::set_permissions(&from, PermissionsExt::from_mode(0o600))?;
            fs::rename(from, to)
        })
    }

    /// Links `path` in where the filesystem allows, and copies it otherwise.
    pub fn link_or_copy(&self, io: &Blocking, path: &Path, to: FileLocation) -> io::Result<Installed> {
        if self.creating(io, to, |target| fs::hard_link(path, target)).is_ok() {
            return Ok(Installed::Linked);
        }
        self.creating(io, to, |target| fs::copy(path, target))?;
        Ok(Installed::Copied)
    }

    /// Makes a new sparse file of some blocks of another.
    pub fn copy_blocks(
        &self,
        io: &Blocking,
        from: FileLocation,
        to: FileLocation,
        blocks: &[BlockIndex],
    ) -> io::Result<()> {
        let mut source = io.run(|| File::open(self.path_of(from)))?;
        let mut copy = self.create(io, to)?;
        for run in runs_of(blocks) {
            let start = SeekFrom::Start(run.start * BLOCK_BYTES);
            source.seek(start)?;
            copy.seek(start)?;
            io::copy(&mut (&source).take((run.end - run.start) * BLOCK_BYTES), &mut copy)?;
        }
        Ok(())
    }

    /// Frees some blocks of a file. A hole would show as zeros in a mapping, which can outlive every handle, so this
    /// fails unless the kernel grants a write lease: it does that only while nothing else has the file open or mapped.
    pub fn punch_holes(&self, io: &Blocking, at: FileLocation, blocks: &[BlockIndex]) -> io::Result<()> {
        let file = self.open(io, at)?;
        // SAFETY: `file` is open, and F_SETLEASE takes an integer. Closing the file ends the lease.
        let is_leased = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) } == 0;
        if !is_leased || file.metadata()?.nlink() > 1 {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        for run in runs_of(blocks) {
            rustix::fs::fallocate(&file, flags, run.start * BLOCK_BYTES, (run.end - run.start) * BLOCK_BYTES)?;
        }
        Ok(())
    }

    /// Every file that is on a disk, whatever the index says. Those of one directory come in order, because the index
    /// is quicker to ask in that order.
    pub fn files_on(&self, io: &Blocking, disk: DiskIndex) -> impl Iterator<Item = FileLocation> {
        let record_miss = move |error: &io::Error| {
            if !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) {
                self.get(disk).has_strays.store(true, Relaxed);
            }
        };
        let entries = move |path: PathBuf| {
            let entries = io.run(|| fs::read_dir(path)).inspect_err(record_miss).into_iter().flatten();
            entries.filter_map(move |entry| entry.inspect_err(record_miss).ok())
        };
        let ids_in = move |folder: fs::DirEntry| {
            let ids =
                entries(folder.path()).filter_map(|file| u64::from_str_radix(file.file_name().to_str()?, 16).ok());
            let mut ids: Vec<u64> = ids.collect();
            ids.sort_unstable();
            ids
        };
        let ids = entries(self.get(disk).folder.path.join("data")).flat_map(ids_in);
        ids.map(move |id| FileLocation { disk, id: FileId(id) })
    }
}

/// To repair an exported file.
fn open_despite_mode(path: &Path) -> io::Result<File> {
    let mode = fs::metadata(path)?.permissions();
    fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
    let file = OpenOptions::new().write(true).open(path);
    fs::set_permissions(path, mode)?;
    file
}

fn write(file: &File, block: &Block) -> io::Result<()> {
    fail::fail_point!("cache-write", |_| Err(io::Error::from_raw_os_error(libc::EIO)));
    file.write_all_at(block.bytes(), block.index().start())
}

/// Linux drops such pages once they are on the disk. False if it refuses, as before 6.14 and on some filesystems.
fn write_uncached(file: &File, block: &Block) -> bool {
    let flags = rustix::io::ReadWriteFlags::from_bits_retain(libc::RWF_DONTCACHE as u32);
    let written = rustix::io::pwritev2(file, &[io::IoSlice::new(block.bytes())], block.index().start(), flags);
    written == Ok(block.bytes().len())
}
