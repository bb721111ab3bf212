//! Checked blocks in memory: the small area that data streams through when the disk does not take it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashlink::LinkedHashMap;

use crate::cache::{Block, BlockIndex, CacheKey};
use crate::sync::Mutex;

const BLOCK_OVERHEAD_BYTES: u64 = 200;

#[derive(Default)]
struct Blocks {
    oldest_first: LinkedHashMap<(CacheKey, BlockIndex), Block>,
    /// The cost of all of them.
    bytes: u64,
}

/// First in, first out: under LRU, blocks already read would push out those read ahead.
pub struct MemoryBlocks {
    capacity_bytes: u64,
    blocks: Mutex<Blocks>,
    /// How many open files are being read ahead.
    streams: AtomicU64,
}

fn cost(block: &Block) -> u64 {
    block.bytes().len() as u64 + BLOCK_OVERHEAD_BYTES
}

impl MemoryBlocks {
    pub fn new(capacity_bytes: u64) -> Self {
        Self { capacity_bytes, blocks: Mutex::default(), streams: 0.into() }
    }

    pub fn get(&self, key: CacheKey, index: BlockIndex) -> Option<Block> {
        self.blocks.lock().oldest_first.get(&(key, index)).cloned()
    }

    pub fn insert(&self, key: CacheKey, block: Block) {
        let mut blocks = self.blocks.lock();
        blocks.bytes += cost(&block);
        if let Some(old) = blocks.oldest_first.insert((key, block.index()), block) {
            blocks.bytes -= cost(&old);
        }
        while blocks.bytes > self.capacity_bytes
            && let Some((_, oldest)) = blocks.oldest_first.pop_front()
        {
            blocks.bytes -= cost(&oldest);
        }
    }

    /// Frees what a file that has been closed was using.
    pub fn remove(&self, key: CacheKey, indexes: impl Iterator<Item = BlockIndex>) {
        let mut blocks = self.blocks.lock();
        for index in indexes {
            if let Some(block) = blocks.oldest_first.remove(&(key, index)) {
                blocks.bytes -= cost(&block);
            }
        }
    }

    pub fn clear(&self) {
        *self.blocks.lock() = Blocks::default();
    }

    pub fn add_stream(&self) {
        self.streams.fetch_add(1, Relaxed);
    }

    pub fn remove_stream(&self) {
        self.streams.fetch_sub(1, Relaxed);
    }

    /// How much each stream may read ahead, and still find in memory when it gets there.
    pub fn bytes_per_stream(&self) -> u64 {
        self.capacity_bytes / 2 / self.streams.load(Relaxed).max(1)
    }
}
