//! Blocks from the store itself, by requests that are conditional on the object's version.

use std::ops::Range;

use tokio::sync::watch;

use super::{BlockSource, FetchBatch, byte_range};
use crate::cache::{Block, BlockIndex, blocks_of};
use crate::read::error::{ReadError, Result};
use crate::read::object::CachedObject;
use crate::read::scheduler::Priority;
use crate::runtime::Pool;
use crate::store::StoreError;

/// Up to this, no byte of a download is served before all of it has matched the store's checksum.
pub const HELD_BACK_BLOCKS: u64 = 4;
const TRIES_AT_A_CHECKSUM: u32 = 3;

/// The blocks of one object that have been downloaded and are not on the disk yet, oldest first.
#[derive(Default)]
pub struct PendingCommits(watch::Sender<Vec<BlockIndex>>);

/// One block's place in that list.
struct PendingCommit<'a> {
    list: &'a PendingCommits,
    index: BlockIndex,
    /// With the blocks before it in the list, it makes the file complete.
    completes_file: bool,
}

impl PendingCommits {
    fn add<'a>(&'a self, file: &CachedObject, index: BlockIndex) -> PendingCommit<'a> {
        let mut completes_file = false;
        self.0.send_modify(|pending| {
            pending.push(index);
            completes_file = !file.entry.has(index) && file.entry.lacks_only(pending);
        });
        PendingCommit { list: self, index, completes_file }
    }
}

impl PendingCommit<'_> {
    async fn wait_for_earlier_ones(&self) {
        let _ = self.list.0.subscribe().wait_for(|pending| pending.first() == Some(&self.index)).await;
    }
}

impl Drop for PendingCommit<'_> {
    fn drop(&mut self) {
        self.list.0.send_modify(|pending| pending.retain(|other| *other != self.index));
    }
}

pub struct StoreSource {
    /// Whether downloads are compared with the checksums that the store offers.
    pub checks_checksums: bool,
}

impl BlockSource for StoreSource {
    type Error = ReadError;

    async fn fetch(&self, batch: &mut FetchBatch<'_>) -> Result<()> {
        let Some(blocks) = batch.next_run() else { return Ok(()) };
        let file = batch.file;
        let is_small_and_whole = blocks == (0..file.blocks()) && blocks.end <= HELD_BACK_BLOCKS;
        if !(self.checks_checksums && is_small_and_whole) {
            return self.stream(batch, blocks).await;
        }
        let blocks = download_whole(file).await?;
        file.record_right_to_read().await;
        for block in blocks {
            batch.commit(block).await;
        }
        Ok(())
    }
}

impl StoreSource {
    async fn stream(&self, batch: &mut FetchBatch<'_>, blocks: Range<u64>) -> Result<()> {
        let file = batch.file;
        let mut download = file.object.download(byte_range(&blocks, file.size()));
        // More than a block is wanted by a stream or a job, and those mostly go on to the end.
        if self.checks_checksums && blocks.end - blocks.start > 1 && file.is_likely_to_come_whole() {
            file.download().checksum.request_early(file);
        }
        let mut summer = file.download().checksum.begin_run(file.size());
        let mut is_checked = false;
        for index in blocks.map(BlockIndex) {
            let block = Block::from_store(index, download.read(index.len_in(file.size())).await?);
            file.record_right_to_read().await;
            summer.add(&block);
            is_checked = self.commit(batch, block).await?;
        }
        if is_checked { Ok(()) } else { self.end_run(batch).await }
    }

    /// Commits a block of a large object. True if that was the last, and so the whole has been checked.
    pub(super) async fn commit(&self, batch: &mut FetchBatch<'_>, block: Block) -> Result<bool> {
        let file = batch.file;
        let pending = file.download().pending_commits.add(file, block.index());
        if pending.completes_file {
            // The last block is held back, so that reading all of a bad object cannot succeed.
            pending.wait_for_earlier_ones().await;
            self.check_whole_object(file, Some(&block)).await?;
        }
        batch.commit(block).await;
        Ok(pending.completes_file)
    }

    /// After a run whose last block did not complete the object.
    pub(super) async fn end_run(&self, batch: &FetchBatch<'_>) -> Result<()> {
        let file = batch.file;
        // A peer or a snapshot may have given the other of the last two blocks meanwhile.
        if file.entry.missing_blocks() == 0 {
            return self.check_whole_object(file, None).await;
        }
        // An open waits for the end of its fetch, and a peer for the end of its stripe.
        if self.checks_checksums && batch.options.priority != Priority::Demand && !file.is_for_peer() {
            file.download().checksum.sum_ahead(file).await;
        }
        Ok(())
    }

    /// A checksum covers a whole object, so a large one can be checked only when its last block is in.
    async fn check_whole_object(&self, file: &CachedObject, held_back: Option<&Block>) -> Result<()> {
        if !self.checks_checksums {
            return Ok(());
        }
        let checksum = match file.download().checksum.offer(file).await {
            Ok(Some(checksum)) => checksum,
            Ok(None) => return Ok(()),
            // The object stays incomplete, so that it is checked once the store answers again.
            Err(error @ StoreError::Unavailable(_)) if held_back.is_some() => return Err(error.into()),
            Err(error) => {
                tracing::warn!(object = file.object.url(), %error, "cannot get the store's checksum");
                return Ok(());
            }
        };
        let mismatch = ReadError::ChecksumMismatch(checksum.name);
        if !file.run_check(|io| file.download().checksum.is_mismatch(io, file, held_back, checksum)).await {
            return Ok(());
        }
        tracing::error!(object = file.object.url(), "{mismatch}; parts of it may have been read");
        file.stats().checksum_mismatches.add(1);
        Pool::Cache.run(|io| file.declare_corrupt(io, mismatch.clone())).await;
        Err(mismatch)
    }
}

/// All blocks of a small object, once they have matched the checksum that came with them, if any did.
async fn download_whole(file: &CachedObject) -> Result<Vec<Block>> {
    let size = file.size();
    let mut tries = 0;
    loop {
        let mut download = file.object.download(0..size).with_checksum();
        let mut blocks = Vec::new();
        for index in blocks_of(&(0..size)) {
            blocks.push(Block::from_store(index, download.read(index.len_in(size)).await?));
        }
        let Some(mut checksum) = download.checksum else { return Ok(blocks) };
        for block in &blocks {
            checksum.update(block.bytes());
        }
        let name = checksum.name;
        if checksum.matches() {
            return Ok(blocks);
        }
        file.stats().checksum_mismatches.add(1);
        tries += 1;
        if tries == TRIES_AT_A_CHECKSUM {
            return Err(ReadError::ChecksumMismatch(name));
        }
    }
}
