//! The journal: what is to become of each staged file, and every other pending change.

pub mod convert;
mod migrate;
mod outbox;
pub mod records;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

pub use outbox::{JournalRows, Outbox};

use super::Result;

use crate::cache::OwnedFolder;
use crate::catalog::{self, Batch, Catalog, CatalogError};
use crate::handover::{CommittedSteps, Handover};
use crate::runtime::Blocking;
use crate::staging::Staging;
use crate::sync::IoLock;

const VERSION: u32 = 2;
/// Says the version too, since even opening RocksDB rewrites some of its files.
const FORMAT_FILE: &str = "FORMAT";
const FORMAT_PREFIX: &str = "tierfs journal ";

pub struct Journal {
    pub staging: Staging,
    pub catalog: Arc<Catalog>,
    /// Whether a staged file with no record may still be somebody's data.
    pub may_lack_records: bool,
    writes: AtomicU64,
    /// How many of `writes` are durable. Held while syncing, so that one sync serves many.
    synced: IoLock<u64>,
}

fn version_in(format_file: &Path) -> Option<u32> {
    fs::read_to_string(format_file).ok()?.strip_prefix(FORMAT_PREFIX)?.trim().parse().ok()
}

impl Journal {
    /// Migrates an older journal, and refuses a newer one without touching it.
    pub fn open(io: &Blocking, folder: OwnedFolder, memory_bytes: u64, handover: Arc<Handover>) -> Result<Self> {
        let path = folder.path.join("journal");
        let format_file = folder.path.join(FORMAT_FILE);
        let stated = version_in(&format_file);
        if let Some(found) = stated.filter(|found| *found > VERSION) {
            return Err(CatalogError::Newer { path, found, known: VERSION }.into());
        }
        let is_new = !path.exists();
        let staging = Staging::open(io, folder, handover)?;
        let open = || Catalog::open(io, &path, memory_bytes, VERSION);
        let catalog = open().or_else(|error| if staging.give_up_ballast(io) { open() } else { Err(error) })?;
        if catalog.version(io)? < VERSION {
            // One write, so that a crash leaves one version or the other. An older tierfs then refuses it.
            catalog.upgrade(io, migrate::from_version_1(io, &catalog)?, VERSION)?;
        }
        if stated != Some(VERSION) {
            // The catalog has the version as well, so a disk too full for this can still be drained.
            let _ = File::create(format_file).and_then(|mut file| writeln!(file, "{FORMAT_PREFIX}{VERSION}"));
        }
        Ok(Self::new(staging, catalog, is_new))
    }

    pub fn new(staging: Staging, catalog: Catalog, is_new: bool) -> Self {
        Self {
            may_lack_records: is_new || catalog.lost_writes_earlier(),
            staging,
            catalog: catalog.into(),
            writes: AtomicU64::new(0),
            synced: IoLock::new(0),
        }
    }

    /// Says which records of the hand-over state count.
    pub fn committed_steps(&self, io: &Blocking) -> catalog::Result<CommittedSteps> {
        let mut steps = CommittedSteps::default();
        for (key, step) in self.catalog.rows(io, &records::STEPS, b"")? {
            if let Ok(stream) = key.try_into()
                && step.mount == self.staging.handover.mount_id()
            {
                steps.0.insert(u16::from_be_bytes(stream), step.number);
            }
        }
        Ok(steps)
    }

    /// Survives a crash of the daemon, but maybe not a power cut.
    pub fn write(&self, io: &Blocking, batch: &Batch) -> catalog::Result<()> {
        let outcome = match self.catalog.write(io, batch) {
            Err(CatalogError::Full(_)) if self.staging.give_up_ballast(io) => {
                self.catalog.reopen(io);
                self.catalog.write(io, batch)
            }
            other => other,
        };
        self.writes.fetch_add(1, SeqCst);
        outcome
    }

    /// Makes every earlier write survive a power cut.
    pub fn sync(&self, io: &Blocking) -> catalog::Result<()> {
        let needed = self.writes.load(SeqCst);
        let mut synced = self.synced.exclusive(io);
        if *synced < needed {
            let covered = self.writes.load(SeqCst);
            self.catalog.sync(io)?;
            *synced = covered;
        }
        Ok(())
    }
}

/// No bytes in the journal may cause a panic.
#[cfg(any(test, fuzzing))]
pub fn fuzz_record(bytes: &[u8]) {
    drop(postcard::from_bytes::<migrate::RecordV1>(bytes));
    if let Ok(record) = postcard::from_bytes(bytes) {
        convert::recovered(1, "key", super::queue::FileRole::Data, &record);
    }
}
