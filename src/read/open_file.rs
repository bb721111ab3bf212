//! A file that readers have open: serving its reads, and fetching ahead of them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;

use super::dataset::Interest;
use super::flight::{CachedObject, FetchOptions};
use super::pattern::{Step, Streams};
use super::turns::Priority;
use super::{Reader, Result};
use crate::cache::{Admission, BLOCK_BYTES, BlockIndex, Condition, blocks_of};
use crate::clock::Instant;
use crate::namespace::SourcePath;
use crate::store::Object;

/// Up to this, a file is fetched whole when it is opened: one request, and then passthrough.
const FETCHED_AT_OPEN_BLOCKS: u64 = super::origin::HELD_BACK_BLOCKS;
/// Up to this, a cached file is checked when it is opened. Larger ones are checked as they are read.
const CHECKED_AT_OPEN_BLOCKS: u64 = 64;
const MAX_WINDOW_BLOCKS: u64 = 256;
const JUMPS_BEFORE_FILL: u64 = 4;
/// Bounds the waste when a reader wants only a few parts of a huge file.
const FILL_BLOCKS_PER_BLOCK_READ: u64 = 64;

/// Shared by all handles of an inode.
pub struct OpenFile {
    reader: Arc<Reader>,
    pub file: Arc<CachedObject>,
    scatter: Arc<Scatter>,
    is_streaming: AtomicBool,
    _interest: Option<Arc<Interest>>,
}

#[derive(Default)]
struct Scatter {
    jumps: AtomicU64,
    blocks_read: AtomicU64,
    filled_to: AtomicU64,
    is_filling: AtomicBool,
}

/// One handle's way of reading.
#[derive(Default)]
pub struct Pattern(Mutex<Streams>);

impl Reader {
    /// `path` is given when the open should count towards prefetching the tree around it.
    pub fn open(self: &Arc<Self>, object: Object, path: Option<&SourcePath>) -> OpenFile {
        let (entry, was_prefetched) = self.cache.open_for_reader(&object);
        let is_cold = object.version.size > 0 && !entry.has(BlockIndex(0));
        self.count_hit(entry.missing_blocks() == 0);
        let is_followed = self.opens.send(entry.key()).is_ok();
        let sampled =
            path.filter(|_| self.prefetch && !is_followed && (was_prefetched || (is_cold && entry.is_cacheable())));
        let interest = sampled.and_then(|path| self.record_sample(path, object.version.size, is_cold));
        let file = CachedObject::new(object, entry);
        OpenFile {
            reader: self.clone(),
            file,
            scatter: Arc::default(),
            is_streaming: false.into(),
            _interest: interest,
        }
    }
}

impl OpenFile {
    /// Makes the file fit for passthrough where that is cheap. A cold file always gets one request
    /// here, because an open is the last moment at which the kernel can retry with a newer version.
    pub async fn prepare(&self, wants_passthrough: bool) -> Result<()> {
        let (reader, file, blocks) = (&self.reader, &self.file, self.file.blocks());
        match file.entry.condition() {
            Condition::Checked => return Ok(()),
            Condition::Unchecked if !wants_passthrough => return Ok(()),
            Condition::Unchecked if blocks > CHECKED_AT_OPEN_BLOCKS => {
                self.check_in_background();
                return Ok(());
            }
            Condition::Unchecked if file.entry.check_all() => return Ok(()),
            Condition::Unchecked | Condition::Incomplete => {}
        }
        let wanted =
            if blocks <= FETCHED_AT_OPEN_BLOCKS { blocks } else { u64::from(file.entry.missing_blocks() == blocks) };
        let options = FetchOptions::new(Priority::Demand, Admission::Demand);
        let must_wait = (0..wanted).any(|index| !reader.is_at_hand(file, BlockIndex(index), options.admission));
        let started = Instant::now();
        let outcome = reader.fetch_run(file, 0..wanted, &options).await;
        if must_wait {
            reader.count_wait(started);
        }
        outcome
    }

    fn check_in_background(&self) {
        if let Ok(turn) = self.reader.background_checker.clone().try_acquire_owned() {
            let file = self.file.clone();
            crate::runtime::spawn_thread(move || {
                file.entry.check_all();
                drop(turn);
            });
        }
    }

    /// The bytes of `range` that the file has, in pieces.
    pub async fn read(&self, range: Range<u64>, pattern: &Pattern) -> Result<Vec<Bytes>> {
        let (reader, file) = (&self.reader, &self.file);
        let range = range.start..range.end.min(file.object.version.size);
        if range.is_empty() {
            return Ok(Vec::new());
        }
        reader.stats.daemon_reads.add(1);
        if file.entry.missing_blocks() > 0 {
            self.fetch_ahead(BlockIndex::containing(range.end - 1), pattern);
        }
        if let Some(bytes) = file.entry.read_checked(range.clone()) {
            return Ok(vec![bytes]);
        }
        // A read across two blocks keeps the first in memory while it waits for the second.
        let _turn = if blocks_of(&range).count() > 1 { reader.straddling_reads.acquire().await.ok() } else { None };
        let range = &range;
        let piece = |index: BlockIndex| async move {
            let block = index.bytes_in(file.object.version.size);
            match file.entry.read_checked(block.start.max(range.start)..block.end.min(range.end)) {
                Some(bytes) => Ok(bytes),
                None => reader.block(file, index).await.map(|block| block.slice(range)),
            }
        };
        try_join_all(blocks_of(range).map(piece)).await
    }

    fn max_window(&self) -> u64 {
        let reader = &self.reader;
        let fits_on_disk = || reader.cache.free_bytes() >= MAX_WINDOW_BLOCKS * BLOCK_BYTES;
        if !self.file.bypassed.load(Relaxed) && fits_on_disk() {
            return MAX_WINDOW_BLOCKS;
        }
        // What the disk may refuse must survive in memory until it is read.
        let share = reader.memory.capacity_bytes / 2 / reader.streaming_files.load(Relaxed).max(1);
        MAX_WINDOW_BLOCKS.min(share / BLOCK_BYTES)
    }

    fn fetch_ahead(&self, block: BlockIndex, pattern: &Pattern) {
        let step = pattern.0.lock().observe(block.0, self.file.blocks(), self.max_window());
        match step {
            Step::Stay => return,
            Step::Jump => drop(self.scatter.jumps.fetch_add(1, Relaxed)),
            Step::Advance(runs) => {
                if !self.is_streaming.swap(true, Relaxed) {
                    self.reader.streaming_files.fetch_add(1, Relaxed);
                }
                for run in runs {
                    let (reader, file) = (self.reader.clone(), self.file.clone());
                    // A failure here is met again, and reported, by the read that needs the block.
                    let options = FetchOptions::new(Priority::ReadAhead, Admission::Demand);
                    crate::runtime::spawn(async move { drop(reader.fetch_run(&file, run, &options).await) });
                }
            }
        }
        self.scatter.blocks_read.fetch_add(1, Relaxed);
        if self.reader.prefetch && self.scatter.jumps.load(Relaxed) >= JUMPS_BEFORE_FILL {
            self.fill_in_background();
        }
    }

    /// A file that is read in scattered places is fetched whole, at streaming speed, if it fits.
    fn fill_in_background(&self) {
        let (reader, file, scatter) = (self.reader.clone(), self.file.clone(), self.scatter.clone());
        let fits =
            || file.entry.missing_blocks() * BLOCK_BYTES <= reader.cache.free_bytes() && !file.bypassed.load(Relaxed);
        if scatter.is_filling.load(Relaxed)
            || !fits()
            || !file.entry.is_cacheable()
            || scatter.is_filling.swap(true, Relaxed)
        {
            return;
        }
        crate::runtime::spawn(async move {
            let earned = |block| {
                scatter.filled_to.store(block, Relaxed);
                block < scatter.blocks_read.load(Relaxed) * FILL_BLOCKS_PER_BLOCK_READ
            };
            let (rest, options) = (
                scatter.filled_to.load(Relaxed)..file.blocks(),
                FetchOptions::new(Priority::Prefetch, Admission::Prefetch),
            );
            if reader.fill(&file, rest, &options, earned).await.is_ok() {
                scatter.is_filling.store(false, Relaxed);
            }
        });
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.file.abandoned.store(true, Relaxed);
        if self.is_streaming.load(Relaxed) {
            self.reader.streaming_files.fetch_sub(1, Relaxed);
        }
        if self.file.bypassed.load(Relaxed) && self.file.blocks() <= FETCHED_AT_OPEN_BLOCKS {
            self.reader.memory.remove(self.file.entry.key(), (0..self.file.blocks()).map(BlockIndex));
        }
    }
}
