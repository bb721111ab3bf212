//! Checked blocks in memory: those that the disk did not take, and those that a program is about to read.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hashlink::LinkedHashMap;

use crate::cache::{Block, BlockIndex, CacheKey, blocks_of};
use crate::clock::Instant;
use crate::sync::Mutex;

const BLOCK_OVERHEAD_BYTES: u64 = 200;
/// After this, a block that nobody has come for makes way for a newer one. A file can stay open for days.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30);

/// A block that is on the disk too, or about to be. Having it here only saves reading it back.
struct Unread {
    block: Block,
    bytes_left: usize,
    kept: Instant,
}

#[derive(Default)]
struct Blocks {
    oldest_first: LinkedHashMap<(CacheKey, BlockIndex), Block>,
    /// When the latest of those came or was read.
    last_used: Option<Instant>,
    /// These make way for the others.
    unread: LinkedHashMap<(CacheKey, BlockIndex), Unread>,
    /// The cost of all of them.
    bytes: u64,
}

impl Blocks {
    fn remove_one_if_forgotten(&mut self) {
        if let Some((&oldest, _)) = self.unread.front().filter(|(_, unread)| unread.kept.elapsed() > FORGOTTEN_AFTER) {
            self.remove_unread(oldest);
        } else if self.last_used.is_some_and(|at| at.elapsed() > FORGOTTEN_AFTER)
            && let Some((_, oldest)) = self.oldest_first.pop_front()
        {
            self.bytes -= cost(&oldest);
        }
    }

    fn remove_unread(&mut self, name: (CacheKey, BlockIndex)) {
        if let Some(unread) = self.unread.remove(&name) {
            self.bytes -= cost(&unread.block);
        }
    }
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
        let mut blocks = self.blocks.lock();
        let block = blocks.oldest_first.get(&(key, index)).cloned()?;
        blocks.last_used = Some(Instant::now());
        Some(block)
    }

    pub fn insert(&self, key: CacheKey, block: Block) {
        let mut blocks = self.blocks.lock();
        blocks.remove_unread((key, block.index()));
        blocks.last_used = Some(Instant::now());
        blocks.bytes += cost(&block);
        if let Some(old) = blocks.oldest_first.insert((key, block.index()), block) {
            blocks.bytes -= cost(&old);
        }
        while blocks.bytes > self.capacity_bytes {
            let spare = blocks.unread.pop_front().map(|(_, unread)| unread.block);
            let Some(oldest) = spare.or_else(|| Some(blocks.oldest_first.pop_front()?.1)) else { break };
            blocks.bytes -= cost(&oldest);
        }
    }

    /// Keeps a block until each of its bytes has been read once. False if there is no room.
    pub fn keep_unread(&self, key: CacheKey, block: &Block) -> bool {
        let mut blocks = self.blocks.lock();
        blocks.remove_unread((key, block.index()));
        if blocks.bytes + cost(block) > self.capacity_bytes {
            blocks.remove_one_if_forgotten();
        }
        let fits = blocks.bytes + cost(block) <= self.capacity_bytes;
        if fits {
            blocks.bytes += cost(block);
            let unread = Unread { block: block.clone(), bytes_left: block.bytes().len(), kept: Instant::now() };
            blocks.unread.insert((key, block.index()), unread);
        }
        fits
    }

    pub fn unread(&self, key: CacheKey, index: BlockIndex) -> Option<Block> {
        self.blocks.lock().unread.get(&(key, index)).map(|unread| unread.block.clone())
    }

    /// These bytes of a file have gone to a reader. The kernel asks for the parts of a block in any order.
    pub fn record_read(&self, key: CacheKey, range: &Range<u64>) {
        let mut blocks = self.blocks.lock();
        for index in blocks_of(range) {
            let Some(unread) = blocks.unread.get_mut(&(key, index)) else { continue };
            unread.bytes_left = unread.bytes_left.saturating_sub(unread.block.slice(range).len());
            if unread.bytes_left == 0 {
                blocks.remove_unread((key, index));
            }
        }
    }

    /// Frees the blocks of a file that has been closed before they were read.
    pub fn drop_unread(&self, key: CacheKey) {
        let mut blocks = self.blocks.lock();
        let names: Vec<_> = blocks.unread.keys().copied().filter(|(of_file, _)| *of_file == key).collect();
        for name in names {
            blocks.remove_unread(name);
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
        self.capacity_bytes / 2 / self.streams()
    }

    /// At least one, for the caller's own.
    pub fn streams(&self) -> u64 {
        self.streams.load(Relaxed).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::BLOCK_BYTES;

    fn block(index: u64) -> Block {
        Block::from_store(BlockIndex(index), vec![0; BLOCK_BYTES as usize].into())
    }

    #[tokio::test(start_paused = true)]
    async fn an_unread_block_leaves_when_it_is_read_needed_or_old() {
        let key = CacheKey::new("store/key", &Default::default());
        let memory = MemoryBlocks::new(2 * cost(&block(0)));
        let unread = || (0..5).filter(|index| memory.unread(key, BlockIndex(*index)).is_some()).collect::<Vec<_>>();
        assert_eq!([0, 1, 2].map(|index| memory.keep_unread(key, &block(index))), [true, true, false]);

        memory.record_read(key, &(1000..BLOCK_BYTES + 1000));
        assert_eq!(unread(), [0, 1]);
        memory.record_read(key, &(0..1000));
        assert_eq!(unread(), [1]);

        assert!(memory.keep_unread(key, &block(2)));
        memory.insert(key, block(3));
        assert_eq!(unread(), [2]);

        tokio::time::sleep(2 * FORGOTTEN_AFTER).await;
        assert!(memory.keep_unread(key, &block(4)));
        assert_eq!(unread(), [4]);
        assert!(memory.keep_unread(key, &block(0)));
        assert!(memory.get(key, BlockIndex(3)).is_none());
        memory.drop_unread(key);
        assert_eq!(memory.blocks.lock().bytes, 0);
    }
}
