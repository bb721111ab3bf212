//! The staging folder: files being written, and the records that say what is to become of them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use rustix::fs::FallocateFlags;
use serde::{Deserialize, Serialize};

use super::change::{Trouble, Writing};
use super::order::Item;
use super::queue::Queue;
use crate::cache::{OwnedFolder, StagedFile, StagedId};
use crate::catalog::{self, Batch, Catalog, CatalogError, Table, TableId};
use crate::clock::boot_id;
use crate::namespace::{Content, Source};
use crate::store::{Attributes, Expect, ObjectVersion};

/// Keyed by the object's address.
pub const CHANGES: Table<Record> = Table::new(TableId::Changes);
const BALLAST_FILE: &str = "ballast";
const LARGEST_BALLAST_BYTES: u64 = 32 << 20;
const FULL_PROBE_BYTES: u64 = 2 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub enum Subject {
    Delete,
    Folder,
    Copy(ObjectVersion),
    Staged(StagedId),
    /// Possibly torn, and so not shown in the mount. Its key is the address, a NUL and the id.
    SetAside(StagedId),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub subject: Subject,
    pub item: Item,
    pub base: Expect,
    pub attributes: Option<Attributes>,
    pub writing: Writing,
    /// Only a trouble that needs a person.
    pub trouble: Option<Trouble>,
    pub boot: String,
}

pub struct Journal {
    pub folder: OwnedFolder,
    pub catalog: Arc<Catalog>,
    /// Whether a staged file with no record may still be somebody's data.
    pub may_lack_records: bool,
    writes: AtomicU64,
    /// How many of `writes` are durable. Held while syncing, so that one sync serves many.
    synced: Mutex<u64>,
}

impl Journal {
    pub fn open(folder: OwnedFolder, memory_bytes: u64) -> super::Result<Self> {
        let path = folder.path.join("journal");
        let (is_new, ballast) = (!path.exists(), folder.path.join(BALLAST_FILE));
        let catalog = Catalog::open(&path, memory_bytes).or_else(|error| match fs::remove_file(ballast) {
            Ok(()) => Catalog::open(&path, memory_bytes),
            Err(_) => Err(error),
        })?;
        let may_lack_records = is_new || catalog.lost_writes_earlier();
        let journal =
            Self { folder, catalog: catalog.into(), may_lack_records, writes: 0.into(), synced: Mutex::new(0) };
        fs::create_dir_all(journal.files_folder())?;
        Ok(journal)
    }

    pub fn files_folder(&self) -> PathBuf {
        self.folder.path.join("files")
    }

    pub fn staged(&self, id: StagedId) -> Arc<StagedFile> {
        Arc::new(StagedFile::new(id, self.files_folder().join(format!("{:016x}", id.0))))
    }

    /// A name for a new file, which does not exist yet.
    pub fn new_staged(&self) -> Arc<StagedFile> {
        self.staged(StagedId(fastrand::u64(..)))
    }

    pub fn create(&self, file: &StagedFile) -> io::Result<File> {
        File::options().read(true).write(true).create_new(true).mode(0o600).open(file.path())
    }

    /// Puts files, and their names, on the disk.
    pub fn sync_files<'a>(&self, files: impl IntoIterator<Item = &'a StagedFile>) -> io::Result<()> {
        // Not fdatasync: the ctime tells after a crash whether the file has changed since.
        files.into_iter().try_for_each(|file| file.open(false)?.sync_all())?;
        File::open(self.files_folder())?.sync_all()
    }

    pub fn free_bytes(&self) -> u64 {
        self.folder.space().map_or(0, |space| space.free_bytes)
    }

    /// Tries it, because root can write on after `statvfs` has reached zero.
    pub fn is_full(&self) -> bool {
        let probe = || {
            let file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(&self.folder.path)?;
            io::Result::Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), 0, FULL_PROBE_BYTES)?)
        };
        self.free_bytes() < 2 * FULL_PROBE_BYTES && probe().is_err()
    }

    /// Space that is given up when writers have filled the disk, so that the drain can be recorded.
    pub fn keep_ballast(&self) {
        let (path, space) = (self.folder.path.join(BALLAST_FILE), self.folder.space().unwrap_or_default());
        let bytes = LARGEST_BALLAST_BYTES.min(space.total_bytes / 16);
        if !path.exists() && space.free_bytes > 4 * bytes {
            let _ = File::create(path).map(|file| rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes));
        }
    }

    pub fn write(&self, batch: &Batch) -> catalog::Result<()> {
        let outcome = match self.catalog.write(batch) {
            Err(CatalogError::Full(_)) if fs::remove_file(self.folder.path.join(BALLAST_FILE)).is_ok() => {
                self.catalog.reopen();
                self.catalog.write(batch)
            }
            other => other,
        };
        self.writes.fetch_add(1, SeqCst);
        outcome
    }

    /// Makes every earlier write survive a power cut.
    pub fn sync(&self) -> catalog::Result<()> {
        let needed = self.writes.load(SeqCst);
        tokio::task::block_in_place(|| {
            let mut synced = self.synced.lock();
            if *synced < needed {
                let covered = self.writes.load(SeqCst);
                self.catalog.sync()?;
                *synced = covered;
            }
            Ok(())
        })
    }

    /// Writes the records that are out of date, all or none. After a failure they stay marked.
    pub fn save(&self, source: &Source, queue: &mut Queue) -> catalog::Result<()> {
        if queue.unsaved.is_empty() {
            return Ok(());
        }
        let mut batch = Batch::default();
        for key in &queue.unsaved {
            let address = source.store.address(key);
            match record_of(key, queue) {
                Some(record) => batch.put(&CHANGES, address.as_bytes(), &record),
                None => batch.delete(&CHANGES, address.as_bytes()),
            };
        }
        self.write(&batch).inspect(|()| queue.unsaved.clear())
    }
}

fn record_of(key: &str, queue: &Queue) -> Option<Record> {
    let (change, item) = (queue.get(key)?, queue.order.get(key)?.clone());
    let state = change.node.as_ref().map(|node| node.state().clone());
    let subject = match state.as_ref().map(|state| &state.content) {
        None => Subject::Delete,
        Some(_) if key.ends_with('/') => Subject::Folder,
        Some(Content::Staged(file)) => Subject::Staged(file.id),
        // It is in the store already, and only its cache entry is being made.
        Some(_) if item.copy_from.is_none() => return None,
        Some(Content::Clean(version)) => Subject::Copy(version.clone()),
        Some(Content::Elsewhere(at)) => Subject::Copy(at.1.clone()),
    };
    Some(Record {
        subject,
        item,
        base: change.base.clone(),
        attributes: state.and_then(|state| state.attributes),
        writing: change.writing,
        trouble: change.trouble.clone().filter(|trouble| trouble.standing.needs_a_person()),
        boot: boot_id().to_owned(),
    })
}
