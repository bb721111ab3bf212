//! Fetching ahead of the reads of one open file.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::fetcher::FetchOptions;
use super::object::CachedObject;
use super::pattern::{ReadStep, Streams};
use super::scheduler::Priority;
use crate::cache::{Admission, BLOCK_BYTES, BlockIndex};
use crate::sync::Mutex;

const MAX_WINDOW_BLOCKS: u64 = 256;
const JUMPS_BEFORE_FILL: u64 = 4;
/// Bounds the waste when a reader wants only a few parts of a huge file.
const FILL_BLOCKS_PER_BLOCK_READ: u64 = 64;

/// One handle's way of reading.
#[derive(Default)]
pub struct ReadPattern(Mutex<Streams>);

/// How much of a file has been read at scattered places, and how far the fill that this earns has got.
#[derive(Default)]
struct RandomAccess {
    jumps: AtomicU64,
    blocks_read: AtomicU64,
    filled_to: AtomicU64,
    /// It stays set after a fill has failed, so that it is not tried at every read.
    is_filling: AtomicBool,
}

/// Reads ahead of streams, and fills in a file that is read at scattered places. Dropping it calls off the fetches
/// that have not begun. A failure here is met again, and reported, by the read that needs the block.
pub struct ReadAhead {
    file: Arc<CachedObject>,
    random_access: Arc<RandomAccess>,
    is_streaming: AtomicBool,
}

impl ReadAhead {
    pub fn new(file: Arc<CachedObject>) -> Self {
        Self { file, random_access: Arc::default(), is_streaming: false.into() }
    }

    /// A handle is reading up to `block`.
    pub fn record_read(&self, block: BlockIndex, pattern: &ReadPattern) {
        let fetcher = self.file.fetcher();
        let max_window = self.max_window();
        let step = pattern.0.lock().observe(block.0, self.file.blocks(), max_window);
        match step {
            ReadStep::Stay => return,
            ReadStep::Jump => {
                self.random_access.jumps.fetch_add(1, Relaxed);
            }
            ReadStep::Advance(runs) => {
                if !self.is_streaming.swap(true, Relaxed) {
                    fetcher.memory.add_stream();
                }
                for run in runs {
                    let fetch =
                        self.file.clone().fetch_run(run, FetchOptions::new(Priority::ReadAhead, Admission::Demand));
                    self.file.source().tasks.spawn(async move {
                        let _ = fetch.await;
                    });
                }
            }
        }
        self.random_access.blocks_read.fetch_add(1, Relaxed);
        if fetcher.settings.prefetch && self.random_access.jumps.load(Relaxed) >= JUMPS_BEFORE_FILL {
            self.fill_in_background();
        }
    }

    fn max_window(&self) -> u64 {
        let fetcher = self.file.fetcher();
        if !self.file.is_bypassed() && fetcher.cache.free_bytes() >= MAX_WINDOW_BLOCKS * BLOCK_BYTES {
            return MAX_WINDOW_BLOCKS;
        }
        // What the disk may refuse must survive in memory until it is read.
        MAX_WINDOW_BLOCKS.min(fetcher.memory.bytes_per_stream() / BLOCK_BYTES)
    }

    fn rest_fits_on_disk(&self) -> bool {
        let CachedObject { entry, .. } = &*self.file;
        let fits = entry.missing_blocks() * BLOCK_BYTES <= self.file.fetcher().cache.free_bytes();
        fits && entry.is_cacheable() && !self.file.is_bypassed()
    }

    /// Fetches the rest of the file at streaming speed, as far as the reads so far have earned.
    fn fill_in_background(&self) {
        let is_filling = &self.random_access.is_filling;
        if is_filling.load(Relaxed) || !self.rest_fits_on_disk() || is_filling.swap(true, Relaxed) {
            return;
        }
        let file = self.file.clone();
        let access = self.random_access.clone();
        self.file.source().tasks.spawn(async move {
            let is_earned = |block| {
                access.filled_to.store(block, Relaxed);
                block < access.blocks_read.load(Relaxed) * FILL_BLOCKS_PER_BLOCK_READ
            };
            let rest = access.filled_to.load(Relaxed)..file.blocks();
            let options = FetchOptions::new(Priority::Prefetch, Admission::Prefetch);
            if file.fill(rest, &options, is_earned).await.is_ok() {
                access.is_filling.store(false, Relaxed);
            }
        });
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.file.abandon();
        if self.is_streaming.load(Relaxed) {
            self.file.fetcher().memory.remove_stream();
        }
    }
}
