//! The cache's tables in the index.

use serde::{Deserialize, Serialize};

use super::Cache;
use super::block::{BlockIndex, Digest};
use super::disk::{DiskIndex, FileId};
use super::entry::EntryHandle;
use super::file::{CacheKey, Location};
use super::policy::Usage;
use crate::catalog::{self, Batch, Table, TableId};
use crate::runtime::Blocking;
use crate::store::ObjectVersion;

/// All three are keyed by file id, so removing an old copy can never touch the rows of a new one.
pub const FILES: Table<FileRecord> = Table::new(TableId::Files);
pub const DIGESTS: Table<Digest> = Table::new(TableId::Digests);
pub const USAGE: Table<Usage> = Table::new(TableId::Usage);
/// By cache key. Only a hint, which lets a file be found before the rest have been loaded.
pub const FILE_IDS: Table<u64> = Table::new(TableId::FileIds);

#[derive(Serialize, Deserialize)]
pub struct FileRecord {
    pub address: String,
    pub version: ObjectVersion,
    pub folder_id: u64,
    pub complete: bool,
}

impl FileRecord {
    pub fn key(&self) -> CacheKey {
        CacheKey::new(&self.address, &self.version)
    }
}

pub fn file_key(id: FileId) -> [u8; 8] {
    id.0.to_be_bytes()
}

pub fn digest_key(id: FileId, index: BlockIndex) -> Vec<u8> {
    [file_key(id), index.0.to_be_bytes()].concat()
}

pub fn number(bytes: &[u8]) -> u64 {
    bytes.try_into().map_or(0, u64::from_be_bytes)
}

impl Cache {
    pub(super) fn record(&self, address: &str, version: &ObjectVersion, disk: DiskIndex, complete: bool) -> FileRecord {
        FileRecord { address: address.into(), version: version.clone(), folder_id: self.disk(disk).folder.id, complete }
    }

    /// Adds the rows of a file that is new to the index.
    pub(super) fn add_rows(&self, batch: &mut Batch, entry: &EntryHandle, at: Location, complete: bool) -> Option<()> {
        let usage = self.accounts.lock().slot(entry.key())?.usage;
        batch.put(&FILES, &file_key(at.id), &self.record(&entry.address, &entry.version, at.disk, complete));
        batch.put(&USAGE, &file_key(at.id), &usage).put(&FILE_IDS, &entry.key().0, &at.id.0);
        Some(())
    }

    /// A row that a failed write leaves behind names a missing file, which is only a miss.
    pub(super) fn remove_rows(&self, key: CacheKey, id: FileId) {
        let mut batch = Batch::default();
        batch.delete(&FILES, &file_key(id)).delete(&USAGE, &file_key(id)).delete(&FILE_IDS, &key.0);
        let _ = self.index.scan(Blocking::assumed(), &DIGESTS, &file_key(id), b"", |key, _| {
            batch.delete(&DIGESTS, key);
            true
        });
        let _ = self.index.write(Blocking::assumed(), &batch);
    }

    /// Visits the key and address of every cached file.
    pub(super) fn visit_files(&self, mut visit: impl FnMut(CacheKey, &str)) -> catalog::Result<()> {
        self.index.scan(Blocking::assumed(), &FILES, b"", b"", |_, record| {
            visit(record.key(), &record.address);
            true
        })
    }

    /// Some of the cached files, in the order that they were cached in, each with its position.
    pub fn files_from(&self, position: u64) -> catalog::Result<Vec<(u64, String, ObjectVersion)>> {
        let mut files = Vec::new();
        self.index.scan(Blocking::assumed(), &FILES, b"", &position.to_be_bytes(), |key, record| {
            files.push((number(key), record.address, record.version));
            files.len() < 100
        })?;
        Ok(files)
    }

    pub(super) fn save_usage(&self) {
        let keys: Vec<CacheKey> = std::mem::take(&mut self.accounts.lock().unsaved_usage).into_iter().collect();
        for keys in keys.chunks(1000) {
            let mut batch = Batch::default();
            for &key in keys {
                let found = self.accounts.lock().slot(key).map(|slot| (slot.file.clone(), slot.usage));
                if let Some((file, usage)) = found
                    && let Some(location) = file.state.lock().location
                {
                    batch.put(&USAGE, &file_key(location.id), &usage);
                }
            }
            let _ = self.index.write(Blocking::assumed(), &batch);
        }
    }
}
