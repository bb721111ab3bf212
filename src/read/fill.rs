//! Getting whole files and stripes onto the disk, checked.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::flight::{CachedObject, FetchOptions};
use super::pattern::MAX_RUN_BLOCKS;
use super::{Reader, Result};
use crate::cache::Condition;
use crate::runtime::{Task, spawn_owned};

const PARALLEL_RUNS_PER_FILE: usize = 32;

impl Reader {
    /// Fetches a range of blocks with several requests at once. It stops early, without an error,
    /// if the disk does not take them or `go_on` says so. Dropping it cancels the requests.
    pub async fn fill(
        self: &Arc<Self>,
        file: &Arc<CachedObject>,
        blocks: Range<u64>,
        options: &FetchOptions,
        mut go_on: impl FnMut(u64) -> bool,
    ) -> Result<()> {
        // Under a bandwidth limit, long runs would come as bursts.
        let is_limited = options.limit.is_some() || file.object.store.limits.download.is_limited();
        let run = if is_limited { 1 } else { MAX_RUN_BLOCKS };
        file.bypassed.store(false, Relaxed);
        if blocks.end - blocks.start <= run {
            return self.fetch_run(file, blocks, options).await;
        }
        let mut runs = FuturesUnordered::<Task<Result<()>>>::new();
        for start in blocks.clone().step_by(run as usize) {
            if runs.len() >= PARALLEL_RUNS_PER_FILE {
                runs.next().await.transpose()?.transpose()?;
            }
            if file.bypassed.load(Relaxed) || file.abandoned.load(Relaxed) || !go_on(start) {
                break;
            }
            let (reader, file, options, end) =
                (self.clone(), file.clone(), options.clone(), blocks.end.min(start + run));
            runs.push(spawn_owned(async move { reader.fetch_run(&file, start..end, &options).await }));
        }
        while let Some(outcome) = runs.next().await {
            outcome??;
        }
        Ok(())
    }

    /// Gets a whole file onto the disk, checked. False if the cache does not take it.
    pub async fn cache_whole(self: &Arc<Self>, file: &Arc<CachedObject>, options: &FetchOptions) -> Result<bool> {
        // A second round picks up damage, and blocks that somebody else fetched but did not store.
        let mut options = options.clone();
        for _ in 0..3 {
            if !file.entry.is_cacheable() {
                break;
            }
            self.fill(file, 0..file.blocks(), &options, |_| true).await?;
            options.progress = None;
            if self.check_whole(file).await {
                return Ok(true);
            }
        }
        Ok(file.blocks() == 0)
    }

    /// Like `cache_whole`, for blocks of one stripe.
    pub async fn cache_range(
        self: &Arc<Self>,
        file: &Arc<CachedObject>,
        blocks: Range<u64>,
        options: &FetchOptions,
    ) -> Result<bool> {
        for _ in 0..3 {
            self.fill(file, blocks.clone(), options, |_| true).await?;
            if self.check_range(file, blocks.clone()).await {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub async fn check_range(&self, file: &CachedObject, blocks: Range<u64>) -> bool {
        let _turn = self.checkers.acquire().await;
        // This notices a complete file that has been changed or removed.
        file.entry.condition();
        file.entry.check(blocks)
    }

    /// Whether the whole file is on the disk and matches its digests.
    pub async fn check_whole(&self, file: &CachedObject) -> bool {
        match file.entry.condition() {
            Condition::Incomplete => file.blocks() == 0,
            Condition::Checked => true,
            Condition::Unchecked => {
                let _turn = self.checkers.acquire().await;
                file.entry.check_all()
            }
        }
    }
}
