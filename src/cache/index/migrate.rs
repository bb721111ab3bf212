//! From version 1 of the index, which had no queues and no totals, and kept a file's facts in four tables.
//!
//! Each batch of files moves in one write, together with the record of how far the migration has got. So one that is
//! interrupted goes on from there at the next mount.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::records::{DIGESTS, EntryRow, FILES, MountNotes, digest_key, file_key, last_number};
use super::{CacheIndex, INDEX_VERSION, Saved};
use crate::cache::disk::{Disks, FileId, FileLocation};
use crate::cache::file::{CacheKey, CachedFile, EntryName};
use crate::cache::footprint_of_blocks;
use crate::cache::pins::Pins;
use crate::cache::policy::Usage;
use crate::cache::readers::Readers;
use crate::catalog::{self, Batch, Table, TableId};
use crate::runtime::{Blocking, crash_point};
use crate::store::{ObjectVersion, Principal};

/// Tests interrupt a migration between two files.
const FILES_PER_WRITE: usize = if cfg!(debug_assertions) { 1 } else { 1000 };

const FILES_V1: Table<FileRowV1> = Table::new(TableId::Files);
const USAGE_V1: Table<Usage> = Table::new(TableId::UsageV1);
/// A file with no row here may be read by `Principal::NODE`, and by the `EarlierReaders` if it is old enough.
const READERS_V1: Table<Vec<Principal>> = Table::new(TableId::ReadersV1);
const FILE_IDS_V1: Table<u64> = Table::new(TableId::FileIdsV1);
/// These two have one row each. The second is there exactly while a migration is unfinished.
const EARLIER_READERS: Table<EarlierReaders> = Table::new(TableId::EarlierReadersV1);
const NEXT_FILE: Table<FileId> = Table::new(TableId::Migration);

#[derive(Serialize, Deserialize)]
struct FileRowV1 {
    address: String,
    version: ObjectVersion,
    folder_id: u64,
    is_complete: bool,
}

/// The first release recorded no readers, and shared all files among the sources of a mount. What it cached stays open
/// to the sources that the mount had when it was first started with a tierfs that does record them.
#[derive(Serialize, Deserialize)]
struct EarlierReaders {
    first_recorded_file: u64,
    principals: Vec<Principal>,
}

/// Brings an index up to date, if it is not. `principals` are those of the sources that the mount starts with.
pub fn migrate(
    io: &Blocking,
    index: &CacheIndex,
    disks: &Disks,
    pins: &Pins,
    principals: Vec<Principal>,
) -> catalog::Result<()> {
    let catalog = &index.catalog;
    if catalog.version(io)? < INDEX_VERSION {
        let mut start = Batch::default();
        if catalog.get(io, &EARLIER_READERS, b"")?.is_none() {
            start.put(&EARLIER_READERS, b"", &EarlierReaders { first_recorded_file: u64::MAX, principals });
        }
        start.put(&NEXT_FILE, b"", &FileId(0));
        // The version is raised first, because an older tierfs would take a half-migrated index for its own.
        catalog.upgrade(io, start, INDEX_VERSION)?;
    }
    let Some(mut next) = catalog.get(io, &NEXT_FILE, b"")? else { return Ok(()) };
    let Some(earlier_readers) = catalog.get(io, &EARLIER_READERS, b"")? else { return Ok(()) };
    let migration = Migration { io, index, disks, pins, earlier_readers };
    while let Some(later) = migration.migrate_files(next)? {
        next = later;
        crash_point("index-migrating");
    }
    catalog.write(io, Batch::default().delete(&NEXT_FILE, b"").delete(&EARLIER_READERS, b""))
}

struct Migration<'a> {
    io: &'a Blocking,
    index: &'a CacheIndex,
    disks: &'a Disks,
    pins: &'a Pins,
    earlier_readers: EarlierReaders,
}

impl Migration<'_> {
    /// Migrates some files from `first` on. Returns where to go on from, or `None` if there were none.
    fn migrate_files(&self, first: FileId) -> catalog::Result<Option<FileId>> {
        let rows = self.index.catalog.scan(self.io, &FILES_V1, b"").starting_at(&file_key(first));
        let mut batch = Batch::default();
        let mut files = Vec::new();
        let mut keys = HashSet::<CacheKey>::new();
        let mut next = None;
        for row in rows.expecting(FILES_PER_WRITE).take(FILES_PER_WRITE) {
            let (row_key, row) = row?;
            let id = FileId(last_number(&row_key));
            let name = EntryName::new(&row.address, &row.version);
            // A removal that failed half way could leave an entry with two files.
            let is_second = !keys.insert(name.key) || self.index.row(self.io, name)?.is_some();
            match self.disks.with_folder(row.folder_id).filter(|_| !is_second) {
                Some(disk) => files.push(self.entry_of(FileLocation { id, disk }, name, &row)?),
                None => self.drop_file(id, &mut batch)?,
            }
            batch.delete(&USAGE_V1, &row_key).delete(&READERS_V1, &row_key).delete(&FILE_IDS_V1, &name.key.0);
            next = Some(FileId(id.0 + 1));
        }
        if let Some(next) = &next {
            batch.put(&NEXT_FILE, b"", next);
        }
        self.index.writer(self.io).save_with(&files, batch)?;
        Ok(next)
    }

    fn entry_of(
        &self,
        location: FileLocation,
        name: EntryName<'_>,
        old: &FileRowV1,
    ) -> catalog::Result<Arc<CachedFile>> {
        let CacheIndex { catalog, filer, .. } = self.index;
        let id = location.id;
        let class = filer.rules.class_of(name.address);
        let blocks = self.index.blocks(self.io, id, name.size, old.is_complete)?;
        let usage = catalog.get(self.io, &USAGE_V1, &file_key(id))?.unwrap_or_default();
        let row = EntryRow {
            id,
            folder_id: old.folder_id,
            size: name.size,
            cached_bytes: blocks.iter().map(|block| block.len_in(name.size) as u64).sum(),
            counted_bytes: footprint_of_blocks(&blocks, name.size),
            usage,
            readers: self.readers_of(id)?,
            filing: filer.filing(class, &usage, self.pins.scope_of(name.address), false),
            notes: MountNotes::default(),
        };
        let file = CachedFile::new(name, class);
        file.restore(location, &row, &blocks);
        file.account().saved = Saved::Nothing;
        Ok(Arc::new(file))
    }

    fn readers_of(&self, id: FileId) -> catalog::Result<Readers> {
        if let Some(principals) = self.index.catalog.get(self.io, &READERS_V1, &file_key(id))? {
            return Ok(principals.into_iter().collect());
        }
        let EarlierReaders { first_recorded_file, principals } = &self.earlier_readers;
        let earlier = if id.0 < *first_recorded_file { &principals[..] } else { &[] };
        Ok(earlier.iter().copied().chain([Principal::NODE]).collect())
    }

    /// The sweep that follows a migration removes the file itself.
    fn drop_file(&self, id: FileId, batch: &mut Batch) -> catalog::Result<()> {
        batch.delete(&FILES, &file_key(id));
        for (block, _) in self.index.digests(self.io, id)? {
            batch.delete(&DIGESTS, &digest_key(id, block));
        }
        Ok(())
    }
}

/// Copies the files of an index into an empty catalog, as the first release would have stored them.
#[cfg(test)]
pub fn write_as_version_1(io: &Blocking, index: &CacheIndex, to: &catalog::Catalog) {
    let mut batch = Batch::default();
    for (id, file) in index.files(io, FileId(0), usize::MAX).unwrap() {
        let row = index.row(io, file.name()).unwrap().unwrap();
        batch.put(&USAGE_V1, &file_key(id), &row.usage).put(&FILE_IDS_V1, &file.name().key.0, &id.0);
        let is_complete = row.is_complete();
        let old = FileRowV1 { address: file.address, version: file.version, folder_id: row.folder_id, is_complete };
        batch.put(&FILES_V1, &file_key(id), &old);
        for (block, digest) in index.digests(io, id).unwrap() {
            batch.put(&DIGESTS, &digest_key(id, block), &digest);
        }
    }
    to.upgrade(io, batch, 1).unwrap();
}
