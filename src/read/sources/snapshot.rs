//! Blocks of an object that a mounted snapshot has recorded.

use super::{BlockSource, FetchBatch, byte_range};
use crate::cache::{Block, BlockIndex};
use crate::read::error::{ReadError, Result};
use crate::read::object::CachedObject;
use crate::runtime::Pool;
use crate::store::{Object, StoreError};

/// S3's id for a version from before versions were kept.
const UNVERSIONED: &str = "null";

/// Any object will do whose bytes have the snapshot's digests: the same one, its old version, or a copy.
pub struct SnapshotSource {
    /// In a bucket that keeps old versions, the recorded one.
    version_id: Option<String>,
}

impl SnapshotSource {
    /// `None` unless the file's source is a snapshot that has this version of it.
    pub async fn of(file: &CachedObject) -> Result<Option<Self>> {
        let Some(snapshot) = &file.source().snapshot else { return Ok(None) };
        let first =
            Pool::Cache.run(|io| snapshot.block(io, &file.object.key, &file.object.version, BlockIndex(0))).await?;
        Ok(first.map(|block| Self { version_id: block.version_id }))
    }

    async fn fetch_from_anywhere(&self, batch: &mut FetchBatch<'_>) -> Result<()> {
        let object = &batch.file.object;
        let Err(error) = fetch_checked(batch, object, None).await else { return Ok(()) };
        // Credentials that may not list get a denial for a key that has gone.
        let may_be_gone = matches!(error, ReadError::Store(StoreError::Denied(_))) && self.version_id.is_some();
        if !error.is_replaced() && !may_be_gone {
            return Err(error);
        }
        let outcome = fetch_checked(batch, object, Some(self.version_id.as_deref().unwrap_or(UNVERSIONED))).await;
        if matches!(outcome, Ok(()) | Err(ReadError::Store(StoreError::Unavailable(_)))) {
            return outcome;
        }
        let current = object.store.head(&object.key).await?.version;
        if current.size != object.version.size {
            return Err(StoreError::Changed.into());
        }
        fetch_checked(batch, &Object { version: current, ..object.clone() }, None).await
    }
}

impl BlockSource for SnapshotSource {
    type Error = ReadError;

    async fn fetch(&self, batch: &mut FetchBatch<'_>) -> Result<()> {
        match self.fetch_from_anywhere(batch).await {
            Err(error) if error.is_replaced() => {
                batch.file.stats().snapshot_mismatches.add(1);
                Err(ReadError::ChangedSinceSnapshot)
            }
            outcome => outcome,
        }
    }
}

/// A block that lacks the snapshot's digest counts as a changed object.
async fn fetch_checked(batch: &mut FetchBatch<'_>, from: &Object, version_id: Option<&str>) -> Result<()> {
    let Some(blocks) = batch.next_run() else { return Ok(()) };
    let file = batch.file;
    let size = file.size();
    let mut download = from.download(byte_range(&blocks, size)).of_version(version_id);
    for index in blocks.map(BlockIndex) {
        let expected = Pool::Cache.run(|io| file.entry.expected_digest(io, index)).await?;
        let bytes = download.read(index.len_in(size)).await?;
        let block = expected.and_then(|digest| Block::check(index, bytes, size, digest)).ok_or(StoreError::Changed)?;
        file.record_right_to_read().await;
        batch.commit(block).await;
    }
    Ok(())
}
