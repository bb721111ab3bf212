//! The journal: what is to become of each staged file, and every other pending change.

pub mod convert;
mod migrate;
pub mod records;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::Result;
use super::queue::Queue;
use super::staging::Staging;
use crate::cache::OwnedFolder;
use crate::catalog::{self, Batch, Catalog, CatalogError};
use crate::runtime::{Blocking, legacy_blocking};
use crate::store::Store;
use records::{CHANGES, QUARANTINE, QuarantineRecord, row_key};

const VERSION: u32 = 2;
/// Says the version too, since even opening RocksDB rewrites some of its files.
const FORMAT_FILE: &str = "FORMAT";
const FORMAT_PREFIX: &str = "tierfs journal ";

/// By row key. `None` removes the row.
pub type QuarantineRows = BTreeMap<Vec<u8>, Option<QuarantineRecord>>;

pub struct Journal {
    pub staging: Staging,
    pub catalog: Arc<Catalog>,
    /// Whether a staged file with no record may still be somebody's data.
    pub may_lack_records: bool,
    writes: AtomicU64,
    /// How many of `writes` are durable. Held while syncing, so that one sync serves many.
    synced: Mutex<u64>,
}

fn version_in(format_file: &Path) -> Option<u32> {
    fs::read_to_string(format_file).ok()?.strip_prefix(FORMAT_PREFIX)?.trim().parse().ok()
}

impl Journal {
    /// Migrates an older journal, and refuses a newer one without touching it.
    pub fn open(folder: OwnedFolder, memory_bytes: u64) -> Result<Self> {
        let path = folder.path.join("journal");
        let format_file = folder.path.join(FORMAT_FILE);
        let stated = version_in(&format_file);
        if let Some(found) = stated.filter(|found| *found > VERSION) {
            return Err(CatalogError::Newer { path, found, known: VERSION }.into());
        }
        let is_new = !path.exists();
        let staging = Staging::open(folder)?;
        let open = || Catalog::open_version(Blocking::assumed(), &path, memory_bytes, VERSION);
        let catalog = open().or_else(|error| if staging.give_up_ballast() { open() } else { Err(error) })?;
        if catalog.version(Blocking::assumed())? < VERSION {
            // One write, so that a crash leaves one version or the other. An older tierfs then refuses it.
            catalog.upgrade(Blocking::assumed(), migrate::from_version_1(&catalog)?, VERSION)?;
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
            synced: Mutex::new(0),
        }
    }

    /// Survives a crash of the daemon, but maybe not a power cut.
    pub fn write(&self, batch: &Batch) -> catalog::Result<()> {
        let outcome = match self.catalog.write(Blocking::assumed(), batch) {
            Err(CatalogError::Full(_)) if self.staging.give_up_ballast() => {
                self.catalog.reopen(Blocking::assumed());
                self.catalog.write(Blocking::assumed(), batch)
            }
            other => other,
        };
        self.writes.fetch_add(1, SeqCst);
        outcome
    }

    /// Makes every earlier write survive a power cut.
    pub fn sync(&self) -> catalog::Result<()> {
        let needed = self.writes.load(SeqCst);
        legacy_blocking(|| {
            let mut synced = self.synced.lock();
            if *synced < needed {
                let covered = self.writes.load(SeqCst);
                self.catalog.sync(Blocking::assumed())?;
                *synced = covered;
            }
            Ok(())
        })
    }

    /// Writes the records that are out of date, all or none. After a failure they stay marked.
    pub fn save(&self, store: &Store, queue: &mut Queue, quarantine: &mut QuarantineRows) -> catalog::Result<()> {
        if quarantine.is_empty() && queue.table().unsaved.is_empty() {
            return Ok(());
        }
        fail::fail_point!("journal-save", |_| Err(CatalogError::Full("a test says so".into())));
        let mut batch = Batch::default();
        for (row, record) in quarantine.iter() {
            match record {
                Some(record) => batch.put(&QUARANTINE, row, record),
                None => batch.delete(&QUARANTINE, row),
            };
        }
        let root = store.address("");
        for (id, key) in &queue.table().unsaved {
            let row = row_key(&store.address(key), id.0);
            match convert::record_of(queue.table(), *id, &root) {
                Some(record) => batch.put(&CHANGES, &row, &record),
                None => batch.delete(&CHANGES, &row),
            };
        }
        self.write(&batch)?;
        queue.mark_saved();
        quarantine.clear();
        Ok(())
    }
}

/// No bytes in the journal may cause a panic.
#[cfg(any(test, fuzzing))]
pub fn fuzz_record(bytes: &[u8]) {
    drop(postcard::from_bytes::<migrate::RecordV1>(bytes));
    if let Ok(record) = postcard::from_bytes(bytes) {
        convert::recovered(1, "key", super::queue::Role::Data, &record);
    }
}
