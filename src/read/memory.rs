//! Checked blocks in memory: the small area that data streams through when the disk does not take it.

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::cache::{Block, BlockIndex, CacheKey};

const BLOCK_OVERHEAD_BYTES: u64 = 200;

type Blocks = LinkedHashMap<(CacheKey, BlockIndex), Block>;

/// First in, first out: under LRU, blocks already read would push out those read ahead.
pub struct MemoryBlocks {
    pub capacity_bytes: u64,
    blocks: Mutex<(Blocks, u64)>,
}

fn cost(block: &Block) -> u64 {
    block.bytes().len() as u64 + BLOCK_OVERHEAD_BYTES
}

impl MemoryBlocks {
    pub fn new(capacity_bytes: u64) -> Self {
        Self { capacity_bytes, blocks: Mutex::default() }
    }

    pub fn get(&self, key: CacheKey, index: BlockIndex) -> Option<Block> {
        self.blocks.lock().0.get(&(key, index)).cloned()
    }

    pub fn insert(&self, key: CacheKey, block: Block) {
        let (blocks, bytes) = &mut *self.blocks.lock();
        *bytes += cost(&block);
        *bytes -= blocks.insert((key, block.index()), block).map_or(0, |old| cost(&old));
        while *bytes > self.capacity_bytes
            && let Some((_, oldest)) = blocks.pop_front()
        {
            *bytes -= cost(&oldest);
        }
    }

    /// Frees what a file that has been closed was using.
    pub fn remove(&self, key: CacheKey, indexes: impl Iterator<Item = BlockIndex>) {
        let (blocks, bytes) = &mut *self.blocks.lock();
        *bytes -= indexes.filter_map(|index| blocks.remove(&(key, index))).map(|block| cost(&block)).sum::<u64>();
    }

    pub fn clear(&self) {
        *self.blocks.lock() = Default::default();
    }
}
