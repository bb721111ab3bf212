//! Fetching ahead of the reads of one open file.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::fetcher::FetchOptions;
use super::object::CachedObject;
use super::pattern::{MAX_RUN_BLOCKS, ReadStep, Streams, USUAL_WINDOW_BLOCKS};
use super::scheduler::Priority;
use super::weights;
use crate::cache::{Admission, BLOCK_BYTES, BlockIndex};
use crate::runtime::OwnedTask;
use crate::sync::Mutex;

const JUMPS_BEFORE_FILL: u64 = 4;
/// A program that wants only the header of a file of weights reads up to two, with the kernel's read-ahead.
const WEIGHT_BLOCKS_BEFORE_FILL: u64 = 3;
/// Bounds the waste when a reader wants only a few parts of a huge file.
const FILL_BLOCKS_PER_BLOCK_READ: u64 = 64;

/// One handle's way of reading.
#[derive(Default)]
pub struct ReadPattern(Mutex<Streams>);

/// How much of a file has been read, and how far the fill that this earns has got.
#[derive(Default)]
struct Fill {
    jumps: AtomicU64,
    blocks_read: AtomicU64,
    filled_to: AtomicU64,
    /// It stays set after a fill has failed, so that it is not tried at every read.
    is_running: AtomicBool,
    /// Dropping it calls that prefetch off. The next shard, if it is opened, then goes on with a fill of its own.
    later_shards: OnceLock<OwnedTask<()>>,
}

impl Fill {
    /// The block at which the fill must stop, until more has been read.
    fn earned_to(&self) -> u64 {
        self.blocks_read.load(Relaxed) * FILL_BLOCKS_PER_BLOCK_READ
    }

    async fn run(&self, file: Arc<CachedObject>, options: FetchOptions, is_weights: bool) {
        let may_go_on = |block| {
            self.filled_to.store(block, Relaxed);
            let is_earned = block < self.earned_to();
            let is_last_run = block + MAX_RUN_BLOCKS >= file.blocks();
            if is_earned && is_last_run && is_weights {
                let prefetch = || file.source().tasks.spawn_owned(weights::prefetch_later_weights(file.clone()));
                self.later_shards.get_or_init(prefetch);
            }
            is_earned
        };
        let first = self.filled_to.load(Relaxed);
        if file.fill(first..file.blocks(), &options, may_go_on).await.is_ok() {
            self.is_running.store(false, Relaxed);
        }
    }
}

/// Reads ahead of streams, and fills in a file that is read at scattered places or holds weights. Dropping it calls off
/// the fetches that have not begun. A failure here is met again, and reported, by the read that needs the block.
pub struct ReadAhead {
    file: Arc<CachedObject>,
    fill: Arc<Fill>,
    is_streaming: AtomicBool,
    has_kept_blocks: AtomicBool,
}

impl ReadAhead {
    pub fn new(file: Arc<CachedObject>) -> Self {
        Self { file, fill: Arc::default(), is_streaming: false.into(), has_kept_blocks: false.into() }
    }

    fn may_prefetch_weights(&self) -> bool {
        self.file.fetcher().settings.prefetch && weights::is_weights(&self.file.object.key)
    }

    /// The file is being opened, and none of it is cached.
    pub fn record_cold_open(&self) {
        if self.may_prefetch_weights() {
            self.file.source().tasks.spawn(weights::prefetch_later_headers(self.file.clone()));
        }
    }

    /// A handle is reading up to `block`.
    pub fn record_read(&self, block: BlockIndex, pattern: &ReadPattern) {
        let max_window = self.max_window();
        let fill_reach = self.fill_reach();
        let step = pattern.0.lock().observe(block.0, self.file.blocks(), max_window, fill_reach);
        match step {
            ReadStep::Stay => return,
            ReadStep::Jump => {
                self.fill.jumps.fetch_add(1, Relaxed);
            }
            ReadStep::Advance(runs) => self.fetch_ahead(runs, true),
            // Only a loader of weights is sure to come for all of these blocks.
            ReadStep::JoinFill(runs) => self.fetch_ahead(runs, self.may_prefetch_weights()),
        }
        let blocks_read = self.fill.blocks_read.fetch_add(1, Relaxed) + 1;
        if self.is_scattered() || (blocks_read >= WEIGHT_BLOCKS_BEFORE_FILL && self.may_prefetch_weights()) {
            self.fill_in_background();
        }
    }

    fn is_scattered(&self) -> bool {
        self.file.fetcher().settings.prefetch && self.fill.jumps.load(Relaxed) >= JUMPS_BEFORE_FILL
    }

    /// How far the fill for a scattered reader is going to get, in whole runs and without evicting anything. Under a
    /// download limit it goes block by block instead.
    fn fill_reach(&self) -> u64 {
        let is_filling = self.is_scattered() && self.fill.is_running.load(Relaxed);
        let is_limited = self.file.object.store.limits.download.is_limited();
        if is_filling && !is_limited && self.file.fits_in_free_space() { self.fill.earned_to() } else { 0 }
    }

    fn fetch_ahead(&self, runs: Vec<Range<u64>>, keeps_until_read: bool) {
        if !self.is_streaming.swap(true, Relaxed) {
            self.file.fetcher().memory.add_stream();
        }
        let mut options = FetchOptions::new(Priority::ReadAhead, Admission::Demand);
        if keeps_until_read {
            options = self.keeping_blocks(options);
        }
        for run in runs {
            let fetch = self.file.clone().fetch_run(run, options.clone());
            self.file.source().tasks.spawn(async move {
                let _ = fetch.await;
            });
        }
    }

    /// Whether some of its blocks may be waiting in memory.
    pub fn has_kept_blocks(&self) -> bool {
        self.has_kept_blocks.load(Relaxed)
    }

    fn keeping_blocks(&self, options: FetchOptions) -> FetchOptions {
        self.has_kept_blocks.store(true, Relaxed);
        FetchOptions { keeps_until_read: true, ..options }
    }

    fn max_window(&self) -> u64 {
        let fetcher = self.file.fetcher();
        let wanted = USUAL_WINDOW_BLOCKS.max(fetcher.parallel_runs() as u64 * MAX_RUN_BLOCKS);
        let on_disk = if self.file.is_bypassed() { 0 } else { fetcher.cache.free_bytes() / BLOCK_BYTES };
        if on_disk >= USUAL_WINDOW_BLOCKS {
            return wanted.min(USUAL_WINDOW_BLOCKS.max(on_disk / fetcher.memory.streams()));
        }
        // What the disk may refuse must survive in memory until it is read.
        wanted.min(fetcher.memory.bytes_per_stream() / BLOCK_BYTES)
    }

    /// Fetches the rest of the file at streaming speed, as far as the reads so far have earned.
    fn fill_in_background(&self) {
        let is_running = &self.fill.is_running;
        if is_running.load(Relaxed) || !self.file.fits_in_free_space() || is_running.swap(true, Relaxed) {
            return;
        }
        let file = self.file.clone();
        let fill = self.fill.clone();
        let is_weights = self.may_prefetch_weights();
        let mut options = FetchOptions::new(Priority::Prefetch, Admission::Prefetch);
        if is_weights {
            options = self.keeping_blocks(options);
        }
        self.file.source().tasks.spawn(async move { fill.run(file, options, is_weights).await });
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.file.abandon();
        let memory = &self.file.fetcher().memory;
        if self.is_streaming.load(Relaxed) {
            memory.remove_stream();
        }
        if self.has_kept_blocks() {
            memory.drop_unread(self.file.entry.key());
        }
    }
}
