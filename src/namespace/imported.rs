//! A snapshot, loaded into a catalog of its own, where it stands in for every listing.

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::info::{FileInfo, InodeId, Kind};
use super::metadata::{NAMES, NameRecord};
use super::names::row_key;
use crate::cache::{BlockIndex, Digest, ExpectedDigests, Stamp};
use crate::catalog::{self, Batch, Catalog, CatalogError, Table, TableId};
use crate::clock::Timestamp;
use crate::runtime::{Blocking, Panicked, on_own_thread};
use crate::snapshot::{Item, SnapshotError, SnapshotReader};
use crate::store::ObjectVersion;

pub const SOURCE_ID: [u8; 8] = [0; 8];
/// By key, a NUL and block.
const BLOCKS: Table<SnapshotBlock> = Table::new(TableId::SnapshotBlocks);
/// Written last.
const IMPORT: Table<Import> = Table::new(TableId::Import);
/// Of the catalog that a snapshot is loaded into.
const VERSION: u32 = 1;
const ROWS_PER_BATCH: usize = 4000;

/// What a snapshot says of one block.
#[derive(Serialize, Deserialize)]
pub struct SnapshotBlock {
    version: ObjectVersion,
    pub version_id: Option<String>,
    pub digest: Digest,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct FileIdentity {
    device: u64,
    inode: u64,
    stamp: Stamp,
}

#[derive(Serialize, Deserialize)]
struct Import {
    /// While this stays the same, the snapshot is not read again.
    file: FileIdentity,
    digest: String,
    first_key: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    File(#[from] std::io::Error),
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error(transparent)]
    Panicked(#[from] Panicked),
}

/// What is learnt of a snapshot by reading all of it.
struct Summary {
    digest: String,
    first_key: Option<String>,
}

pub struct ImportedSnapshot {
    pub catalog: Arc<Catalog>,
    pub digest: String,
    pub first_key: Option<String>,
}

fn block_key(key: &str, index: BlockIndex) -> Vec<u8> {
    [key.as_bytes(), &[0], &index.0.to_be_bytes()].concat()
}

impl ImportedSnapshot {
    /// Loads the file `snapshot` into a catalog in `folder`, unless that has this very file already.
    pub fn open(io: &Blocking, snapshot: &Path, folder: &Path, memory_bytes: u64) -> Result<Self, ImportError> {
        let input = io.run(|| File::open(snapshot))?;
        let mut catalog = Catalog::open_index(io, folder, memory_bytes, VERSION)?;
        let metadata = input.metadata()?;
        let file = FileIdentity { device: metadata.dev(), inode: metadata.ino(), stamp: Stamp::from(&metadata) };
        let import = match catalog.get(io, &IMPORT, b"").ok().flatten().filter(|import| import.file == file) {
            Some(import) => import,
            None => {
                drop(catalog);
                catalog = Catalog::rebuild_index(io, folder, memory_bytes, VERSION)?;
                let reader = SnapshotReader::new(BufReader::with_capacity(1 << 20, input))?;
                let Summary { digest, first_key } = io.run(|| load(reader, &catalog))?;
                let import = Import { file, digest, first_key };
                catalog.write_durably(io, Batch::default().put(&IMPORT, b"", &import))?;
                import
            }
        };
        Ok(Self { catalog: catalog.into(), digest: import.digest, first_key: import.first_key })
    }

    /// The snapshot that was last loaded into `folder`, whatever has become of its file.
    pub fn reopen(io: &Blocking, folder: &Path, memory_bytes: u64) -> Option<Self> {
        let catalog = Catalog::open_index(io, folder, memory_bytes, VERSION).ok()?;
        let import = catalog.get(io, &IMPORT, b"").ok()??;
        Some(Self { catalog: catalog.into(), digest: import.digest, first_key: import.first_key })
    }

    /// `None` if the snapshot does not have this version of the object.
    pub fn block(
        &self,
        io: &Blocking,
        key: &str,
        version: &ObjectVersion,
        index: BlockIndex,
    ) -> catalog::Result<Option<SnapshotBlock>> {
        Ok(self.catalog.get(io, &BLOCKS, &block_key(key, index))?.filter(|block| block.version == *version))
    }

    /// Its digests, for the cache, where the source that it is mounted as has the address `root`.
    pub fn digests_at(self: &Arc<Self>, root: String) -> Arc<dyn ExpectedDigests> {
        Arc::new(SnapshotDigests { snapshot: self.clone(), root })
    }
}

struct SnapshotDigests {
    snapshot: Arc<ImportedSnapshot>,
    root: String,
}

impl ExpectedDigests for SnapshotDigests {
    fn digest(
        &self,
        io: &Blocking,
        address: &str,
        version: &ObjectVersion,
        index: BlockIndex,
    ) -> catalog::Result<Option<Digest>> {
        let Some(key) = address.strip_prefix(&self.root) else { return Ok(None) };
        Ok(self.snapshot.block(io, key, version, index)?.map(|block| block.digest))
    }
}

/// One thread parses while another writes.
fn load(mut reader: SnapshotReader<BufReader<File>>, catalog: &Catalog) -> Result<Summary, ImportError> {
    let (sender, batches) = std::sync::mpsc::sync_channel::<Batch>(4);
    let write = move |io: &Blocking| {
        for batch in batches {
            catalog.write_unlogged(io, batch)?;
        }
        catalog.flush(io)
    };
    std::thread::scope(move |scope| {
        let writing = scope.spawn(move || on_own_thread(write));
        let mut batch = Batch::default();
        let mut rows = 0;
        let mut first_key = None;
        // False once the writing thread has failed.
        let mut count_row = |batch: &mut Batch| {
            rows += 1;
            rows % ROWS_PER_BATCH != 0 || sender.send(std::mem::take(batch)).is_ok()
        };
        for (inode, item) in (InodeId::FIRST_OF_A_NAME.0..).map(InodeId).zip(&mut reader) {
            let Item { path, content } = item?;
            let mut info = FileInfo::plain_folder(inode);
            if let Some(content) = content {
                let key = content.key(&path);
                for (index, &digest) in (0..).map(BlockIndex).zip(&content.digests) {
                    let block = SnapshotBlock {
                        version: content.version.clone(),
                        version_id: content.version_id.clone(),
                        digest,
                    };
                    count_row(batch.put(&BLOCKS, &block_key(&key, index), &block));
                }
                first_key.get_or_insert(key);
                info.kind = if content.is_link { Kind::Symlink } else { Kind::File };
                info.version = content.version;
                info.modified = content.modified;
            }
            let record = NameRecord { info: Some(info), seen: Timestamp::default() };
            if !count_row(batch.put(&NAMES, &[&SOURCE_ID, row_key(&path).as_bytes()].concat(), &record)) {
                break;
            }
        }
        let _ = sender.send(batch);
        drop(sender);
        writing.join().map_err(|_| Panicked)??;
        Ok(Summary { digest: reader.digest.hex(), first_key })
    })
}
