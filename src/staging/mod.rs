//! The staging folder: the files that are being written or wait to be uploaded, and the disk under them.

mod file;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::fs::FallocateFlags;

use file::has_leases;
pub use file::{StagedFile, StagedId, stamp_of_open};

use crate::cache::OwnedFolder;
use crate::clock::Timestamp;
use crate::handover::records::FullDiskRecord;
use crate::handover::{Handover, Record};
use crate::runtime::{Blocking, sync_file};
use crate::sync::IoLock;

const BALLAST_FILE: &str = "ballast";
const LARGEST_BALLAST_BYTES: u64 = 32 << 20;
const FULL_PROBE_BYTES: u64 = 2 << 20;
/// Below this, writes go through the daemon, which then knows exactly which of them failed.
const PASSTHROUGH_NEEDS_FREE_BYTES: u64 = 256 << 20;
/// File times come from a clock that may be a tick behind.
const CLOCK_TICK: Duration = Duration::from_millis(20);

/// The files whose writes the daemon does not see, and so does not see fail.
#[derive(Default)]
struct UnseenWriters {
    /// One for each handle.
    files: Vec<Arc<StagedFile>>,
    had_space_at: Timestamp,
    was_full: bool,
    /// From when the disk is first found full until no such file is open. A full disk may take no row of the journal.
    full_disk: Option<Record>,
    /// When the disk last had space, if it was or may have been full while an earlier daemon served, or none did.
    inherited_had_space_at: Option<Timestamp>,
}

/// A write that fails still sets the ctime.
fn mark_if_written_since(io: &Blocking, file: &StagedFile, had_space_at: Timestamp) {
    if file.stamp(io).is_ok_and(|stamp| stamp.changed >= had_space_at.minus(CLOCK_TICK)) {
        file.may_be_cut.store(true, SeqCst);
    }
}

pub struct Staging {
    pub folder: OwnedFolder,
    /// Whether a read lease tells if a file is mapped for writing. Without that, writes must go
    /// through the daemon, where the kernel reports the end of a mapping as a close.
    pub has_leases: bool,
    pub handover: Arc<Handover>,
    /// Held through each look at the disk, so that the looks are judged in the order that they were made in.
    unseen_writers: IoLock<UnseenWriters>,
}

impl Staging {
    pub fn open(io: &Blocking, folder: OwnedFolder, handover: Arc<Handover>) -> io::Result<Self> {
        io.run(|| fs::create_dir_all(folder.path.join("files")))?;
        let has_leases = has_leases(io, &folder.path.join(crate::cache::FORMAT_FILE));
        if !has_leases {
            tracing::warn!(
                folder = folder.path.to_str(),
                "the staging folder has no file leases, so writes go through the daemon"
            );
        }
        let staging = Self { folder, has_leases, handover, unseen_writers: IoLock::default() };
        if staging.handover.is_inherited() {
            staging.inherit_full_disk(io);
        }
        Ok(staging)
    }

    /// Writers on passthrough go on while no daemon watches. This must come before anything frees space.
    fn inherit_full_disk(&self, io: &Blocking) {
        let mut writers = self.unseen_writers.exclusive(io);
        if let Some((kept, record)) = self.handover.inherit::<FullDiskRecord>().pop() {
            writers.inherited_had_space_at = Some(Timestamp(kept.had_space_at));
            writers.full_disk = Some(record);
        } else if self.is_full(io) {
            writers.inherited_had_space_at = Some(Timestamp::LONG_AGO);
            writers.full_disk = Some(self.handover.keep(0, &FullDiskRecord { had_space_at: Timestamp::LONG_AGO.0 }));
        }
    }

    /// Like `add_unseen_writer`, for a handle that an earlier daemon has opened.
    pub fn add_inherited_writer(&self, io: &Blocking, file: &Arc<StagedFile>) {
        self.add_unseen_writer(io, file);
        if let Some(had_space_at) = self.unseen_writers.exclusive(io).inherited_had_space_at {
            mark_if_written_since(io, file, had_space_at);
        }
    }

    pub fn files_folder(&self) -> PathBuf {
        self.folder.path.join("files")
    }

    pub fn file(&self, id: StagedId) -> Arc<StagedFile> {
        Arc::new(StagedFile::new(id, self.files_folder().join(format!("{:016x}", id.0)), self.has_leases))
    }

    /// A name for a new file, which does not exist yet.
    pub fn new_file(&self) -> Arc<StagedFile> {
        self.file(StagedId(fastrand::u64(..)))
    }

    pub fn create(&self, io: &Blocking, file: &StagedFile) -> io::Result<File> {
        io.run(|| File::options().read(true).write(true).create_new(true).mode(0o600).open(file.path()))
    }

    /// Puts a file, and its name, on the disk.
    pub fn sync(&self, io: &Blocking, file: &StagedFile) -> io::Result<()> {
        sync_file(&file.open(io, false)?)?;
        sync_file(&File::open(self.files_folder())?)
    }

    pub fn free_bytes(&self, io: &Blocking) -> u64 {
        io.run(|| self.folder.space()).map_or(0, |space| space.free_bytes)
    }

    pub fn allows_passthrough(&self, io: &Blocking) -> bool {
        self.has_leases && self.free_bytes(io) >= PASSTHROUGH_NEEDS_FREE_BYTES
    }

    /// Tries it, because root can write on after `statvfs` has reached zero.
    pub fn is_full(&self, io: &Blocking) -> bool {
        let probe = || {
            let file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(&self.folder.path)?;
            io::Result::Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), 0, FULL_PROBE_BYTES)?)
        };
        io.run(|| self.folder.space()).is_ok_and(|space| space.free_bytes < 2 * FULL_PROBE_BYTES) && probe().is_err()
    }

    pub fn add_unseen_writer(&self, io: &Blocking, file: &Arc<StagedFile>) {
        let mut writers = self.unseen_writers.exclusive(io);
        if writers.files.is_empty() {
            writers.had_space_at = Timestamp::now();
            writers.was_full = false;
        }
        writers.files.push(file.clone());
    }

    pub fn remove_unseen_writer(&self, io: &Blocking, file: &Arc<StagedFile>) {
        let mut writers = self.unseen_writers.exclusive(io);
        if let Some(at) = writers.files.iter().position(|other| Arc::ptr_eq(other, file)) {
            writers.files.swap_remove(at);
        }
        if writers.files.is_empty() {
            writers.full_disk = None;
        }
    }

    /// Marks each file that was written to on passthrough while the disk was full, since such a write
    /// may have failed. Call it often, and always before freeing space, which hides the evidence.
    pub fn watch_for_full_disk(&self, io: &Blocking) {
        let mut writers = self.unseen_writers.exclusive(io);
        if writers.files.is_empty() {
            return;
        }
        let now = Timestamp::now();
        let is_full = self.is_full(io);
        if is_full || writers.was_full {
            let had_space_at = writers.had_space_at;
            let keep = || self.handover.keep(0, &FullDiskRecord { had_space_at: had_space_at.0 });
            writers.full_disk.get_or_insert_with(keep);
            for file in &writers.files {
                mark_if_written_since(io, file, had_space_at);
            }
        }
        writers.was_full = is_full;
        if !is_full {
            writers.had_space_at = now;
        }
    }

    /// Space that is given up when writers have filled the disk, so that the drain can be recorded.
    pub fn keep_ballast(&self, io: &Blocking) {
        let path = self.folder.path.join(BALLAST_FILE);
        let space = io.run(|| self.folder.space()).unwrap_or_default();
        let bytes = LARGEST_BALLAST_BYTES.min(space.total_bytes / 16);
        #[cfg(test)]
        let bytes = bytes.min(4096);
        if !path.exists()
            && space.free_bytes > 4 * bytes
            && let Ok(file) = File::create(path)
        {
            let _ = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes);
        }
    }

    /// False if there was none.
    pub fn give_up_ballast(&self, io: &Blocking) -> bool {
        self.watch_for_full_disk(io);
        fs::remove_file(self.folder.path.join(BALLAST_FILE)).is_ok()
    }
}
