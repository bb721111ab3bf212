//! The cache's tables in the index: every cached file, the order to evict them in, and their totals.
//!
//! The index is never synced. Every block is checked before it is first served after a mount, which catches whatever a
//! power cut has torn, and a row that names a missing file is only a miss.

mod filer;
mod front;
mod migrate;
mod records;
mod writer;

use std::path::Path;
use std::sync::Arc;

pub use filer::{Filer, Saved};
pub use front::Queued;
pub use migrate::migrate;
#[cfg(test)]
pub use migrate::write_as_version_1;
use records::{CLEAN_END, DIGESTS, ENTRIES, FILES, HISTORY, digest_key, entry_key, file_key, last_number};
pub use records::{EntryRow, FileRow, Fingerprints, Place, Position, QueueId, Totals};
pub use writer::IndexWriter;
use writer::WriterState;

use super::block::{BlockIndex, Digest, blocks_of};
use super::disk::FileId;
use super::file::{CacheKey, EntryName};
use crate::catalog::{self, Batch, Catalog};
use crate::paths;
use crate::runtime::Blocking;
use crate::sync::IoLock;

/// Covers the encoding of every table of the index, those of the metadata cache too.
const INDEX_VERSION: u32 = 2;

/// Opens the index in a folder, and starts it afresh if not even its totals can be read.
pub fn open_index(io: &Blocking, path: &Path, memory_bytes: u64) -> catalog::Result<Catalog> {
    let catalog = Catalog::open_index(io, path, memory_bytes, INDEX_VERSION)?;
    let Err(error) = WriterState::read(io, &catalog) else { return Ok(catalog) };
    tracing::warn!(%error, "rebuilding the index");
    drop(catalog);
    Catalog::rebuild_index(io, path, memory_bytes, INDEX_VERSION)
}

/// An entry as a scan finds it. If the entry is in the working set, the row may lag.
pub struct StoredEntry {
    pub address: String,
    pub key: CacheKey,
    pub row: EntryRow,
}

impl StoredEntry {
    pub fn name(&self) -> EntryName<'_> {
        EntryName { key: self.key, address: &self.address, size: self.row.size }
    }
}

pub struct CacheIndex {
    catalog: Arc<Catalog>,
    filer: Filer,
    writer: IoLock<WriterState>,
}

impl CacheIndex {
    pub fn open(io: &Blocking, catalog: Arc<Catalog>, filer: Filer) -> catalog::Result<Self> {
        let writer = IoLock::new(WriterState::read(io, &catalog)?);
        Ok(Self { catalog, filer, writer })
    }

    pub fn filer(&self) -> &Filer {
        &self.filer
    }

    pub fn writer<'a>(&'a self, io: &'a Blocking) -> IndexWriter<'a> {
        IndexWriter { io, catalog: &self.catalog, filer: &self.filer, state: self.writer.exclusive(io) }
    }

    pub fn row(&self, io: &Blocking, name: EntryName<'_>) -> catalog::Result<Option<EntryRow>> {
        Ok(self.catalog.get(io, &ENTRIES, &entry_key(name))?.map(|row| self.filer.without_old_notes(row)))
    }

    /// Whatever there is for an entry: its row, or else its history.
    pub fn read(&self, io: &Blocking, name: EntryName<'_>) -> catalog::Result<Saved> {
        if let Some(row) = self.row(io, name)? {
            return Ok(Saved::File(Box::new(row)));
        }
        Ok(self.catalog.get(io, &HISTORY, &name.key.0)?.map_or(Saved::Nothing, Saved::History))
    }

    /// Every version of every file at or below an address. No other row is read.
    pub fn entries_within<'a>(
        &'a self,
        io: &'a Blocking,
        tree: &str,
    ) -> impl Iterator<Item = catalog::Result<StoredEntry>> + use<'a> {
        let itself = [tree.trim_end_matches('/'), "\0"].concat();
        let prefixes = [itself, paths::as_folder(tree)];
        let rows = prefixes.into_iter().flat_map(|prefix| self.catalog.scan(io, &ENTRIES, prefix.as_bytes()));
        let stored = |(row_key, row): (Vec<u8>, EntryRow)| {
            let (address, key) = records::split_entry_key(&row_key)?;
            Some(StoredEntry { address: address.to_owned(), key, row: self.filer.without_old_notes(row) })
        };
        rows.filter_map(move |row| row.map(stored).transpose())
    }

    pub fn file(&self, io: &Blocking, id: FileId) -> catalog::Result<Option<FileRow>> {
        self.catalog.get(io, &FILES, &file_key(id))
    }

    /// Up to `limit` files from `first` on, in the order that they were cached in.
    pub fn files(&self, io: &Blocking, first: FileId, limit: usize) -> catalog::Result<Vec<(FileId, FileRow)>> {
        let rows = self.catalog.scan(io, &FILES, b"").starting_at(&file_key(first)).expecting(limit).take(limit);
        rows.map(|row| row.map(|(key, row)| (FileId(last_number(&key)), row))).collect()
    }

    pub fn digest(&self, io: &Blocking, id: FileId, index: BlockIndex) -> Option<Digest> {
        self.catalog.get(io, &DIGESTS, &digest_key(id, index)).ok()?
    }

    /// In the order of the blocks.
    pub fn digests(&self, io: &Blocking, id: FileId) -> catalog::Result<Vec<(BlockIndex, Digest)>> {
        let rows = self.catalog.scan(io, &DIGESTS, &file_key(id));
        rows.map(|row| row.map(|(key, digest)| (BlockIndex(last_number(&key)), digest))).collect()
    }

    /// The blocks that a file has, in order.
    pub fn blocks(&self, io: &Blocking, id: FileId, size: u64, is_complete: bool) -> catalog::Result<Vec<BlockIndex>> {
        if is_complete {
            return Ok(blocks_of(&(0..size)).collect());
        }
        Ok(self.digests(io, id)?.into_iter().map(|(block, _)| block).collect())
    }

    /// What the last mount left, if it ended with the rows and the disks in agreement. The record is gone afterwards,
    /// so a crash of this mount leaves none.
    pub fn take_clean_end(&self, io: &Blocking) -> Option<Fingerprints> {
        let recorded = self.catalog.get(io, &CLEAN_END, b"").ok()??;
        self.catalog.write(io, Batch::default().delete(&CLEAN_END, b"")).ok()?;
        Some(recorded).filter(|_| !self.catalog.lost_writes_earlier())
    }

    /// If this fails, the next mount only checks the whole cache.
    pub fn record_clean_end(&self, io: &Blocking, fingerprints: Fingerprints) {
        let _ = self.catalog.write(io, Batch::default().put(&CLEAN_END, b"", &fingerprints));
    }

    /// Checks the queues, the totals and the files' rows against the rows of the entries.
    #[cfg(test)]
    pub fn audit(&self, io: &Blocking) {
        use std::collections::{BTreeMap, BTreeSet};

        let mut totals = BTreeMap::<_, Totals>::new();
        let mut queued = BTreeMap::new();
        let mut ids = BTreeSet::new();
        for StoredEntry { key, row, .. } in self.entries_within(io, "").map(Result::unwrap) {
            totals.entry(row.totals_of()).or_default().add(&row);
            queued.extend(row.places().into_iter().flatten().map(|place| (place.key(), key)));
            assert_eq!(self.file(io, row.id).unwrap().map(|file| file.name().key), Some(key), "index: a file's row");
            ids.insert(row.id);
        }
        let stored = WriterState::read(io, &self.catalog).unwrap();
        assert_eq!(stored.totals, self.writer(io).totals(), "index: the totals in memory");
        for (of, stored) in stored.totals {
            let summed = totals.remove(&of).unwrap_or_default();
            assert_eq!(Totals { highest_id: summed.highest_id, ..stored }, summed, "index: the totals");
        }
        assert!(totals.is_empty(), "index: files that no totals count");
        let queues = self.catalog.rows(io, &records::QUEUES, b"").unwrap();
        assert_eq!(BTreeMap::from_iter(queues), queued, "index: the queues");
        assert_eq!(self.catalog.scan(io, &FILES, b"").count(), ids.len(), "index: a file with no entry");
        for (key, _) in self.catalog.rows(io, &DIGESTS, b"").unwrap() {
            assert!(ids.contains(&FileId(last_number(&key[..8]))), "index: a digest with no file");
        }
        assert_eq!(self.catalog.scan(io, &HISTORY, b"").count() as u64, stored.history_rows, "index: the history");
    }
}
