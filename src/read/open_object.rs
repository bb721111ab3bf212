//! Serving the reads of an object that programs have open.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::error::Result;
use super::fetcher::FetchOptions;
use super::object::CachedObject;
use super::prefetch::Interest;
use super::read_ahead::{ReadAhead, ReadPattern};
use super::scheduler::Priority;
use super::sources::HELD_BACK_BLOCKS;
use crate::cache::{Admission, BlockIndex, Condition, blocks_of};
use crate::clock::Instant;
use crate::runtime::Pool;

/// Up to this, a file is fetched whole when it is opened: one request, and then passthrough.
const FETCHED_AT_OPEN_BLOCKS: u64 = HELD_BACK_BLOCKS;
/// Up to this, a cached file is checked when it is opened. Larger ones are checked as they are read.
const CHECKED_AT_OPEN_BLOCKS: u64 = 64;

/// One object version, as all handles of an inode share it. Every byte that it returns is of that version. If the store
/// has replaced the object and a block is not cached, the read fails.
pub struct OpenObject {
    pub file: Arc<CachedObject>,
    read_ahead: ReadAhead,
    /// Keeps the prefetch of its dataset going.
    _interest: Option<Arc<Interest>>,
}

impl OpenObject {
    pub(super) fn new(file: Arc<CachedObject>, interest: Option<Arc<Interest>>) -> Self {
        Self { read_ahead: ReadAhead::new(file.clone()), file, _interest: interest }
    }

    /// Makes the file fit for passthrough where that is cheap. A cold file always gets one request here, because an
    /// open is the last moment at which the kernel can retry with a newer version.
    pub async fn prepare(&self, wants_passthrough: bool) -> Result<()> {
        let file = &self.file;
        let is_ready = match file.condition().await {
            Condition::Checked => true,
            Condition::Unchecked if !wants_passthrough => true,
            Condition::Unchecked if file.blocks() > CHECKED_AT_OPEN_BLOCKS => {
                self.check_in_background();
                true
            }
            Condition::Unchecked => Pool::Cache.run(|io| file.entry.check_all(io)).await,
            Condition::Incomplete => false,
        };
        if !is_ready {
            self.fetch_first_blocks().await?;
        }
        file.authorize().await
    }

    async fn fetch_first_blocks(&self) -> Result<()> {
        let file = &self.file;
        let fetcher = file.fetcher();
        let is_cold = file.entry.missing_blocks() == file.blocks();
        if is_cold {
            self.read_ahead.record_cold_open();
        }
        let wanted = if file.blocks() <= FETCHED_AT_OPEN_BLOCKS { 0..file.blocks() } else { 0..u64::from(is_cold) };
        let options = FetchOptions::new(Priority::Demand, Admission::Demand);
        let must_wait = wanted.clone().any(|index| !fetcher.has_block(file, BlockIndex(index), options.admission));
        let started = Instant::now();
        let outcome = fetcher.fetch_run(file, wanted, &options).await;
        if must_wait {
            fetcher.stats().record_wait(started);
        }
        outcome
    }

    fn check_in_background(&self) {
        if let Ok(permit) = self.file.fetcher().budgets.background_checks.clone().try_acquire_owned() {
            let file = self.file.clone();
            self.file.source().tasks.spawn(async move {
                Pool::Background.run(|io| file.entry.check_all(io)).await;
                drop(permit);
            });
        }
    }

    /// The bytes of `range` that the file has, in pieces.
    pub async fn read(&self, range: Range<u64>, pattern: &ReadPattern) -> Result<Vec<Bytes>> {
        let file = &self.file;
        let range = range.start..range.end.min(file.size());
        if range.is_empty() {
            return Ok(Vec::new());
        }
        file.stats().daemon_reads.add(1);
        if file.entry.missing_blocks() > 0 {
            self.read_ahead.record_read(BlockIndex::containing(range.end - 1), pattern);
        }
        let has_kept_blocks = self.read_ahead.has_kept_blocks();
        let at_once = if has_kept_blocks { None } else { self.read_checked(range.clone()).await };
        let pieces = match at_once {
            Some(bytes) => vec![bytes],
            None => self.read_by_block(&range).await?,
        };
        if has_kept_blocks {
            file.fetcher().memory.record_read(file.entry.key(), &range);
        }
        // Another use may have cached these bytes since, but earlier reads of this one were perhaps wrong.
        file.check_not_corrupt()?;
        file.authorize().await?;
        Ok(pieces)
    }

    async fn read_checked(&self, range: Range<u64>) -> Option<Bytes> {
        let entry = &self.file.entry;
        if !entry.has_checked(&range) {
            return None;
        }
        Pool::Cache.run(|io| entry.read_checked(io, range)).await
    }

    async fn read_by_block(&self, range: &Range<u64>) -> Result<Vec<Bytes>> {
        let file = &self.file;
        let fetcher = file.fetcher();
        let is_straddling = blocks_of(range).count() > 1;
        let _permit = if is_straddling { fetcher.budgets.straddling_reads.acquire().await.ok() } else { None };
        let piece = |index: BlockIndex| async move {
            if self.read_ahead.has_kept_blocks()
                && let Some(block) = fetcher.memory.unread(file.entry.key(), index)
            {
                return Ok(block.slice(range));
            }
            let block = index.bytes_in(file.size());
            match self.read_checked(block.start.max(range.start)..block.end.min(range.end)).await {
                Some(bytes) => Ok(bytes),
                None => fetcher.block(file, index).await.map(|block| block.slice(range)),
            }
        };
        try_join_all(blocks_of(range).map(piece)).await
    }
}

impl Drop for OpenObject {
    fn drop(&mut self) {
        let file = &self.file;
        if file.is_bypassed() && file.blocks() <= FETCHED_AT_OPEN_BLOCKS {
            file.fetcher().memory.remove(file.entry.key(), (0..file.blocks()).map(BlockIndex));
        }
    }
}
