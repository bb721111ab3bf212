//! Blocks: the unit of fetching, hashing and checking.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use blake3::hazmat::{HasherExt, Mode, merge_subtrees_non_root, merge_subtrees_root};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// A format constant.
pub const BLOCK_BYTES: u64 = 1 << 20;
const _: () = assert!(BLOCK_BYTES.is_power_of_two() && BLOCK_BYTES >= blake3::CHUNK_LEN as u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockIndex(pub u64);

impl BlockIndex {
    pub fn containing(offset: u64) -> Self {
        Self(offset / BLOCK_BYTES)
    }

    pub fn start(self) -> u64 {
        self.0 * BLOCK_BYTES
    }

    pub fn bytes_in(self, file_size: u64) -> Range<u64> {
        self.start()..file_size.min(self.start().saturating_add(BLOCK_BYTES))
    }

    pub fn len_in(self, file_size: u64) -> usize {
        file_size.saturating_sub(self.start()).min(BLOCK_BYTES) as usize
    }
}

pub fn block_count(file_size: u64) -> u64 {
    file_size.div_ceil(BLOCK_BYTES)
}

/// The blocks that a range of bytes touches.
pub fn blocks_of(bytes: &Range<u64>) -> impl Iterator<Item = BlockIndex> + use<> {
    (bytes.start / BLOCK_BYTES..block_count(bytes.end)).map(BlockIndex)
}

/// Adjacent blocks, taken together.
pub fn runs_of(blocks: &[BlockIndex]) -> impl Iterator<Item = Range<u64>> {
    blocks.chunk_by(|block, next| block.0 + 1 == next.0).map(|run| run[0].0..run[0].0 + run.len() as u64)
}

/// A block's node in the BLAKE3 tree of its file, so a file's digests merge into its `b3sum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8], index: BlockIndex, file_size: u64) -> Self {
        if file_size <= BLOCK_BYTES || bytes.is_empty() {
            return Self(blake3::hash(bytes).into());
        }
        Self(blake3::Hasher::new().set_input_offset(index.start()).update(bytes).finalize_non_root())
    }
}

/// What `b3sum` gives for the file that has these blocks.
pub fn file_hash(digests: &[Digest]) -> blake3::Hash {
    fn halves(digests: &[Digest]) -> [[u8; 32]; 2] {
        let (left, right) = digests.split_at(digests.len().next_power_of_two() / 2);
        [left, right].map(|half| match half {
            [only] => only.0,
            _ => {
                let [left, right] = halves(half);
                merge_subtrees_non_root(&left, &right, Mode::Hash)
            }
        })
    }
    match digests {
        [] => blake3::hash(b""),
        [only] => only.0.into(),
        _ => {
            let [left, right] = halves(digests);
            merge_subtrees_root(&left, &right, Mode::Hash)
        }
    }
}

/// Bytes that came from the store, or that matched their digest. There is no third way to get one.
#[derive(Clone)]
pub struct Block {
    index: BlockIndex,
    bytes: Bytes,
    /// Shared by its clones, so that it is hashed once at most.
    digest: Arc<OnceLock<Digest>>,
}

impl Block {
    pub fn from_store(index: BlockIndex, bytes: Bytes) -> Self {
        Self { index, bytes, digest: Arc::default() }
    }

    pub fn check(index: BlockIndex, unchecked: Bytes, file_size: u64, expected: Digest) -> Option<Self> {
        Some(Self::from_store(index, unchecked)).filter(|block| block.digest(file_size) == expected)
    }

    pub fn digest(&self, file_size: u64) -> Digest {
        *self.digest.get_or_init(|| Digest::of(&self.bytes, self.index, file_size))
    }

    pub fn index(&self) -> BlockIndex {
        self.index
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// This block's share of a range of the file.
    pub fn slice(&self, range: &Range<u64>) -> Bytes {
        let within = |offset: u64| offset.saturating_sub(self.index.start()).min(self.bytes.len() as u64) as usize;
        self.bytes.slice(within(range.start)..within(range.end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn block_digests_merge_into_the_files_blake3() {
        let mut bytes = vec![0; 9 * BLOCK_BYTES as usize];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        for size in (0..9).flat_map(|blocks| [0, 1, 1025].map(|extra| blocks * BLOCK_BYTES + extra)) {
            let file = &bytes[..size as usize];
            let digests: Vec<_> = (0..)
                .zip(file.chunks(BLOCK_BYTES as usize))
                .map(|(at, block)| Digest::of(block, BlockIndex(at), size))
                .collect();
            assert_eq!(file_hash(&digests), blake3::hash(file), "{size} bytes");
        }
    }

    #[test]
    fn the_right_bytes_in_the_wrong_place_fail_the_check() {
        let bytes = Bytes::from(vec![7; BLOCK_BYTES as usize]);
        let size = 3 * BLOCK_BYTES;
        let digest = Digest::of(&bytes, BlockIndex(1), size);
        assert!(Block::check(BlockIndex(1), bytes.clone(), size, digest).is_some());
        assert!(Block::check(BlockIndex(2), bytes, size, digest).is_none());
    }
}
