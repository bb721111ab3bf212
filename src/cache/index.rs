//! The cache's tables in the index. A row that a failed write leaves behind names a missing file, which is only a miss.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::block::{BlockIndex, Digest};
use super::disk::FileId;
use super::file::CacheKey;
use super::policy::Usage;
use super::readers::Readers;
use crate::catalog::{self, Batch, Catalog, Table, TableId};
use crate::runtime::Blocking;
use crate::store::{ObjectVersion, Principal};

/// These four are keyed by file id, so removing an old copy can never touch the rows of a new one.
const FILES: Table<FileRow> = Table::new(TableId::Files);
const DIGESTS: Table<Digest> = Table::new(TableId::Digests);
const USAGE: Table<Usage> = Table::new(TableId::Usage);
/// A file with no row here may be read by `Principal::NODE` alone.
const READERS: Table<Vec<Principal>> = Table::new(TableId::Readers);
/// By cache key. Only a hint, which lets a file be found before the rest have been loaded.
const FILE_IDS: Table<u64> = Table::new(TableId::FileIds);
/// It has one row.
const EARLIER_READERS: Table<EarlierReaders> = Table::new(TableId::EarlierReaders);

#[derive(Serialize, Deserialize)]
pub struct FileRow {
    pub address: String,
    pub version: ObjectVersion,
    /// Of the disk that has the file.
    pub folder_id: u64,
    /// If not, the rows of its digests tell which blocks it has.
    pub is_complete: bool,
}

impl FileRow {
    pub fn key(&self) -> CacheKey {
        CacheKey::new(&self.address, &self.version)
    }
}

/// An older tierfs recorded no readers, and shared all files among the sources of a mount. What it cached stays open
/// to the sources that the mount had when it was first started with a tierfs that does record them.
#[derive(Default, Serialize, Deserialize)]
struct EarlierReaders {
    first_recorded_file: u64,
    principals: Vec<Principal>,
}

fn file_key(id: FileId) -> [u8; 8] {
    id.0.to_be_bytes()
}

fn digest_key(id: FileId, index: BlockIndex) -> Vec<u8> {
    [file_key(id), index.0.to_be_bytes()].concat()
}

fn number_in(bytes: &[u8]) -> u64 {
    bytes.try_into().map_or(0, u64::from_be_bytes)
}

/// Changes to the rows of one file, which take effect together.
pub struct FileUpdate {
    id: FileId,
    batch: Batch,
}

impl FileUpdate {
    pub fn new(id: FileId) -> Self {
        Self { id, batch: Batch::default() }
    }

    /// For a file that is new to the index.
    pub fn add_file(&mut self, key: CacheKey, row: &FileRow, usage: &Usage, readers: &Readers) -> &mut Self {
        self.batch.put(&USAGE, &file_key(self.id), usage).put(&FILE_IDS, &key.0, &self.id.0);
        if !readers.is_only_node() {
            self.set_readers(readers);
        }
        self.set_row(row)
    }

    pub fn set_row(&mut self, row: &FileRow) -> &mut Self {
        self.batch.put(&FILES, &file_key(self.id), row);
        self
    }

    pub fn set_readers(&mut self, readers: &Readers) -> &mut Self {
        self.batch.put(&READERS, &file_key(self.id), &readers.to_vec());
        self
    }

    pub fn add_digest(&mut self, index: BlockIndex, digest: &Digest) -> &mut Self {
        self.batch.put(&DIGESTS, &digest_key(self.id, index), digest);
        self
    }

    pub fn remove_digest(&mut self, index: BlockIndex) -> &mut Self {
        self.batch.delete(&DIGESTS, &digest_key(self.id, index));
        self
    }
}

/// What the next mount will know of the cached files. It is never synced: every block is checked before it is first
/// served after a mount, which catches whatever a power cut has torn.
pub struct CacheIndex {
    catalog: Arc<Catalog>,
    earlier_readers: EarlierReaders,
}

impl CacheIndex {
    /// `principals` are those of the sources that the mount starts with, and `next_file` is the id of its first file.
    pub fn open(io: &Blocking, catalog: Arc<Catalog>, principals: Vec<Principal>, next_file: FileId) -> Self {
        let earlier_readers = match catalog.get(io, &EARLIER_READERS, b"") {
            Ok(Some(recorded)) => recorded,
            Ok(None) => {
                let first = EarlierReaders { first_recorded_file: next_file.0, principals };
                let _ = catalog.write(io, Batch::default().put(&EARLIER_READERS, b"", &first));
                first
            }
            Err(_) => EarlierReaders::default(),
        };
        Self { catalog, earlier_readers }
    }

    pub fn apply(&self, io: &Blocking, update: &FileUpdate) -> catalog::Result<()> {
        self.catalog.write(io, &update.batch)
    }

    pub fn remove(&self, io: &Blocking, key: CacheKey, id: FileId) {
        let mut batch = Batch::default();
        batch.delete(&FILES, &file_key(id)).delete(&USAGE, &file_key(id)).delete(&READERS, &file_key(id));
        batch.delete(&FILE_IDS, &key.0);
        for (row_key, _) in self.catalog.scan(io, &DIGESTS, &file_key(id)).flatten() {
            batch.delete(&DIGESTS, &row_key);
        }
        let _ = self.catalog.write(io, &batch);
    }

    /// The file that an entry may have. Its row tells whether it does.
    pub fn likely_id(&self, io: &Blocking, key: CacheKey) -> Option<FileId> {
        self.catalog.get(io, &FILE_IDS, &key.0).ok()?.map(FileId)
    }

    pub fn row(&self, io: &Blocking, id: FileId) -> Option<FileRow> {
        self.catalog.get(io, &FILES, &file_key(id)).ok()?
    }

    /// The files from `first` on, in the order that they were cached in.
    pub fn rows<'a>(
        &'a self,
        io: &'a Blocking,
        first: FileId,
    ) -> impl Iterator<Item = catalog::Result<(FileId, FileRow)>> + 'a {
        self.catalog.scan(io, &FILES, b"").starting_at(&file_key(first)).map(with_file_id)
    }

    pub fn digest(&self, io: &Blocking, id: FileId, index: BlockIndex) -> Option<Digest> {
        self.catalog.get(io, &DIGESTS, &digest_key(id, index)).ok()?
    }

    /// In the order of the blocks.
    pub fn digests(&self, io: &Blocking, id: FileId) -> catalog::Result<Vec<(BlockIndex, Digest)>> {
        let rows = self.catalog.scan(io, &DIGESTS, &file_key(id));
        rows.map(|row| row.map(|(key, digest)| (BlockIndex(number_in(&key[8..])), digest))).collect()
    }

    pub fn usage(&self, io: &Blocking, id: FileId) -> catalog::Result<Option<Usage>> {
        self.catalog.get(io, &USAGE, &file_key(id))
    }

    /// In the order of the ids.
    pub fn all_usage(&self, io: &Blocking) -> catalog::Result<Vec<(FileId, Usage)>> {
        self.catalog.scan(io, &USAGE, b"").map(with_file_id).collect()
    }

    pub fn save_usage(&self, io: &Blocking, files: impl Iterator<Item = (FileId, Usage)>) {
        let mut batch = Batch::default();
        for (id, usage) in files {
            batch.put(&USAGE, &file_key(id), &usage);
        }
        let _ = self.catalog.write(io, &batch);
    }

    pub fn readers(&self, io: &Blocking, id: FileId) -> catalog::Result<Readers> {
        Ok(match self.catalog.get(io, &READERS, &file_key(id))? {
            Some(principals) => principals.into_iter().collect(),
            None => self.unrecorded_readers(id),
        })
    }

    /// In the order of the ids. A file that is not among them has `unrecorded_readers`.
    pub fn all_recorded_readers(&self, io: &Blocking) -> catalog::Result<Vec<(FileId, Readers)>> {
        let rows = self.catalog.scan(io, &READERS, b"").map(with_file_id);
        rows.map(|row| row.map(|(id, principals)| (id, principals.into_iter().collect()))).collect()
    }

    /// Leaves the index as a tierfs that recorded no readers would have.
    #[cfg(test)]
    pub fn forget_earlier_readers(&self, io: &Blocking) {
        self.catalog.write(io, Batch::default().delete(&EARLIER_READERS, b"")).unwrap();
    }

    pub fn unrecorded_readers(&self, id: FileId) -> Readers {
        let EarlierReaders { first_recorded_file, principals } = &self.earlier_readers;
        let earlier = if id.0 < *first_recorded_file { &principals[..] } else { &[] };
        earlier.iter().copied().chain([Principal::NODE]).collect()
    }
}

fn with_file_id<V>(row: catalog::Result<(Vec<u8>, V)>) -> catalog::Result<(FileId, V)> {
    row.map(|(key, value)| (FileId(number_in(&key)), value))
}
