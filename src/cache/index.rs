//! The cache's tables in the index, and loading them at start.

use serde::{Deserialize, Serialize};

use super::accounts::Slot;
use super::block::{BlockIndex, Digest, block_count};
use super::disk::{DiskIndex, FileId};
use super::file::{BlockState, CacheKey, CachedFile, FileState, Location};
use super::policy::Usage;
use super::{Cache, FILE_OVERHEAD_BYTES, allocated};
use crate::catalog::{self, Batch, Table, TableId};
use crate::store::ObjectVersion;

/// All three are keyed by file id, so removing an old copy can never touch the rows of a new one.
pub const FILES: Table<FileRecord> = Table::new(TableId::Files);
pub const DIGESTS: Table<Digest> = Table::new(TableId::Digests);
pub const USAGE: Table<Usage> = Table::new(TableId::Usage);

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

fn number(bytes: &[u8]) -> u64 {
    bytes.try_into().map_or(0, u64::from_be_bytes)
}

impl Cache {
    /// Returns the ids of the files that it knows, in order. Damage ends the loading early.
    pub(super) fn load(&self) -> Vec<(FileId, DiskIndex)> {
        let (mut usages, mut known, mut unwanted) = (Vec::new(), Vec::new(), Vec::new());
        let usage_loaded = self.index.scan(&USAGE, b"", b"", |key, usage| {
            usages.push((FileId(number(key)), usage));
            true
        });
        let mut accounts = self.accounts.lock();
        let files_loaded = self.index.scan(&FILES, b"", b"", |key, record| {
            let (id, key, class) = (FileId(number(key)), record.key(), self.rules.class_of(&record.address));
            self.next_file_id.fetch_max(id.0 + 1, std::sync::atomic::Ordering::Relaxed);
            let disk = self.disk_indexes().find(|&disk| self.disk(disk).folder.id == record.folder_id);
            let usage = usages.binary_search_by_key(&id, |(id, _)| *id).map_or(Usage::default(), |at| usages[at].1);
            if let Some(disk) = disk.filter(|_| accounts.slot(key).is_none() && !self.rules.get(class).never_cache)
                && let Ok((file, bytes)) = self.load_file(Location { disk, id }, &record)
            {
                let slot = Slot { bytes, pinned: self.pins.holds(&record.address), ..Slot::new(file, class, usage) };
                accounts.restore(key, slot, disk);
                known.push((id, disk));
            } else {
                unwanted.push(id);
            }
            true
        });
        drop(accounts);
        if let Err(error) = usage_loaded.and(files_loaded) {
            tracing::warn!(%error, "part of the cache is lost; the next mount rebuilds the index");
        }
        unwanted.into_iter().for_each(|id| self.remove_rows(id));
        known
    }

    fn load_file(&self, location: Location, record: &FileRecord) -> catalog::Result<(std::sync::Arc<CachedFile>, u64)> {
        let (mut state, mut bytes, size) = (FileState::at(location), FILE_OVERHEAD_BYTES, record.version.size);
        let mut note_block = |index: BlockIndex| {
            state.set_block(index, BlockState::Unchecked);
            bytes += allocated(index.len_in(size) as u64);
            true
        };
        if record.complete {
            (0..block_count(size)).map(BlockIndex).all(note_block);
        } else {
            self.index
                .scan(&DIGESTS, &file_key(location.id), b"", |key, _| note_block(BlockIndex(number(&key[8..]))))?;
        }
        Ok((CachedFile::new(size, state), bytes))
    }

    pub(super) fn record(&self, address: &str, version: &ObjectVersion, disk: DiskIndex, complete: bool) -> FileRecord {
        FileRecord { address: address.into(), version: version.clone(), folder_id: self.disk(disk).folder.id, complete }
    }

    /// A row that a failed write leaves behind names a missing file, which is only a miss.
    pub(super) fn remove_rows(&self, id: FileId) {
        let mut batch = Batch::default();
        batch.delete(&FILES, &file_key(id)).delete(&USAGE, &file_key(id));
        let _ = self.index.scan(&DIGESTS, &file_key(id), b"", |key, _| {
            batch.delete(&DIGESTS, key);
            true
        });
        let _ = self.index.write(&batch);
    }

    /// Visits the key and address of every cached file.
    pub(super) fn visit_files(&self, mut visit: impl FnMut(CacheKey, &str)) -> catalog::Result<()> {
        self.index.scan(&FILES, b"", b"", |_, record| {
            visit(record.key(), &record.address);
            true
        })
    }

    /// Some of the cached files, in the order that they were cached in, each with its position.
    pub fn files_from(&self, position: u64) -> catalog::Result<Vec<(u64, String, ObjectVersion)>> {
        let mut files = Vec::new();
        self.index.scan(&FILES, b"", &position.to_be_bytes(), |key, record| {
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
            let _ = self.index.write(&batch);
        }
    }
}
