//! A snapshot, loaded into a catalog of its own, where it stands in for every listing.

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::entry::{InodeId, Kind};
use super::overlay::row_key;
use super::records::{NAMES, Row};
use crate::cache::{BlockIndex, Digest, Stamp};
use crate::catalog::{self, Batch, Catalog, CatalogError, Table, TableId};
use crate::clock::Timestamp;
use crate::runtime::Blocking;
use crate::snapshot::{Item, SnapshotError, SnapshotReader};
use crate::store::ObjectVersion;

pub const SOURCE_ID: [u8; 8] = [0; 8];
/// By key, a NUL and block.
const PROOFS: Table<Proof> = Table::new(TableId::Proofs);
/// Written last.
const IMPORT: Table<Import> = Table::new(TableId::Import);
const ROWS_PER_BATCH: usize = 4000;
/// Above those of the root and of sources.
const FIRST_INODE: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Proof {
    version: ObjectVersion,
    pub version_id: Option<String>,
    pub digest: Digest,
}

#[derive(Serialize, Deserialize)]
struct Import {
    /// The file's device, inode and stamp. While they stay the same it is not read again.
    file: (u64, u64, Stamp),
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
}

pub struct ImportedSnapshot {
    pub catalog: Arc<Catalog>,
    pub digest: String,
    pub first_key: Option<String>,
}

fn proof_key(key: &str, index: BlockIndex) -> Vec<u8> {
    [key.as_bytes(), &[0], &index.0.to_be_bytes()].concat()
}

impl ImportedSnapshot {
    pub fn open(snapshot: &Path, folder: &Path, memory_bytes: u64) -> Result<Self, ImportError> {
        let (input, mut catalog) =
            (File::open(snapshot)?, Catalog::open_index(Blocking::assumed(), folder, memory_bytes)?);
        let metadata = input.metadata()?;
        let file = (metadata.dev(), metadata.ino(), Stamp::from(&metadata));
        let import =
            match catalog.get(Blocking::assumed(), &IMPORT, b"").ok().flatten().filter(|import| import.file == file) {
                Some(import) => import,
                None => {
                    drop(catalog);
                    catalog = Catalog::rebuild_index(Blocking::assumed(), folder, memory_bytes)?;
                    let (digest, first_key) =
                        load(SnapshotReader::new(BufReader::with_capacity(1 << 20, input))?, &catalog)?;
                    let import = Import { file, digest, first_key };
                    catalog.write_durably(Blocking::assumed(), Batch::default().put(&IMPORT, b"", &import))?;
                    import
                }
            };
        Ok(Self { catalog: catalog.into(), digest: import.digest, first_key: import.first_key })
    }

    /// `None` if the snapshot does not have this version of the object.
    pub fn proof(&self, key: &str, version: &ObjectVersion, index: BlockIndex) -> catalog::Result<Option<Proof>> {
        Ok(self
            .catalog
            .get(Blocking::assumed(), &PROOFS, &proof_key(key, index))?
            .filter(|proof| proof.version == *version))
    }
}

/// One thread parses while another writes. Returns the dataset's digest and its first key.
fn load(
    mut reader: SnapshotReader<BufReader<File>>,
    catalog: &Catalog,
) -> Result<(String, Option<String>), ImportError> {
    let (sender, batches) = std::sync::mpsc::sync_channel::<Batch>(4);
    std::thread::scope(move |scope| {
        let writing = scope.spawn(move || {
            batches
                .into_iter()
                .try_for_each(|batch| catalog.write_unlogged(Blocking::assumed(), batch))
                .and_then(|()| catalog.flush(Blocking::assumed()))
        });
        let (mut batch, mut rows, mut first_key) = (Batch::default(), 0, None);
        let mut count_row = |batch: &mut Batch| {
            rows += 1;
            rows % ROWS_PER_BATCH != 0 || sender.send(std::mem::take(batch)).is_ok()
        };
        for (inode, item) in (FIRST_INODE..).map(InodeId).zip(&mut reader) {
            let Item { path, content } = item?;
            let mut info = super::folder_info(inode);
            if let Some(content) = content {
                let key = content.key(&path);
                for (index, &digest) in (0..).map(BlockIndex).zip(&content.digests) {
                    let proof =
                        Proof { version: content.version.clone(), version_id: content.version_id.clone(), digest };
                    count_row(batch.put(&PROOFS, &proof_key(&key, index), &proof));
                }
                first_key.get_or_insert(key);
                (info.kind, info.version, info.modified) =
                    (if content.is_link { Kind::Symlink } else { Kind::File }, content.version, content.modified);
            }
            let row = Row { info: Some(info), seen: Timestamp::default() };
            if !count_row(batch.put(&NAMES, &[&SOURCE_ID, row_key(&path).as_bytes()].concat(), &row)) {
                break;
            }
        }
        let _ = sender.send(batch);
        drop(sender);
        writing.join().map_err(|_| std::io::Error::other("an internal error; see the log"))??;
        Ok((reader.digest.hex(), first_key))
    })
}
