//! Holding a large object to the store's checksum, which covers all of it, without reading it back from the disk.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use futures_util::FutureExt;
use futures_util::future::Shared;

use crate::cache::{Block, BlockIndex, Digest};
use crate::read::object::CachedObject;
use crate::runtime::{Blocking, OwnedTask, Pool};
use crate::store::{Checksum, PartialCrc, StoreError};
use crate::sync::Mutex;

/// Several runs' worth, so that the sum catches up with the downloads, and no one of them is held up for long.
const BLOCKS_SUMMED_AT_ONCE: u64 = 64;

type Offer = Result<Option<Checksum>, StoreError>;

/// The CRC of adjacent blocks.
#[derive(Clone, Copy)]
struct SummedRun {
    end: u64,
    crc: PartialCrc,
    fingerprint: Fingerprint,
}

/// A checksum that cannot be joined, as far as the block before `end`.
#[derive(Clone)]
struct SummedStart {
    end: u64,
    checksum: Checksum,
    fingerprint: Fingerprint,
}

/// The BLAKE3 digests of some blocks, folded into one. A digest depends on its block's place, so none cancels another.
#[derive(Clone, Copy, Default, PartialEq)]
struct Fingerprint([u8; 32]);

impl Fingerprint {
    fn with(self, digest: Digest) -> Self {
        Self(std::array::from_fn(|index| self.0[index] ^ digest.0[index]))
    }
}

/// The store's checksum of one object, and the sums of the runs that have been downloaded since that was known.
///
/// Only CRCs can be joined. When the object is complete, whatever has no sum here is read back. So is a run whose blocks
/// on the disk are not the ones that were summed, since any reader or job may have fetched one of them again.
#[derive(Default)]
pub struct ObjectChecksum {
    early_request: OnceLock<Shared<OwnedTask<Offer>>>,
    /// By first block.
    runs: Mutex<BTreeMap<u64, SummedRun>>,
    start: Mutex<Option<SummedStart>>,
    /// Held by whoever is making `start` longer.
    summing: tokio::sync::Mutex<()>,
}

/// Sums the blocks of one download, which come in order.
pub struct RunSummer<'a> {
    object: &'a ObjectChecksum,
    file_size: u64,
    /// The first block that it has summed, and the sum so far.
    sum: Option<(u64, Checksum)>,
    fingerprint: Fingerprint,
}

impl ObjectChecksum {
    /// Asks the store in the background, once.
    pub fn request_early(&self, file: &CachedObject) {
        self.early_request.get_or_init(|| {
            let object = file.object.clone();
            file.source().tasks.spawn_owned(async move { object.checksum().await }).shared()
        });
    }

    pub async fn offer(&self, file: &CachedObject) -> Offer {
        if let Some(request) = self.early_request.get()
            && let Ok(Ok(checksum)) = request.clone().await
        {
            return Ok(checksum);
        }
        file.object.checksum().await
    }

    fn if_known(&self) -> Option<Checksum> {
        self.early_request.get()?.clone().now_or_never()?.ok()?.ok()?.filter(Checksum::is_crc)
    }

    pub fn begin_run(&self, file_size: u64) -> RunSummer<'_> {
        RunSummer { object: self, file_size, sum: None, fingerprint: Fingerprint::default() }
    }

    /// Sums the blocks that have arrived with no gap before them, while the rest are on their way. Otherwise the reader
    /// of the last block would wait for a pass over the whole object.
    pub async fn sum_ahead(&self, file: &CachedObject) {
        let Some(checksum) = file.object.known_checksum() else { return };
        let Ok(_summing) = self.summing.try_lock() else { return };
        let start = self.start.lock().clone();
        let mut start = start.unwrap_or(SummedStart { end: 0, checksum, fingerprint: Fingerprint::default() });
        let blocks = (start.end..file.blocks().min(start.end + BLOCKS_SUMMED_AT_ONCE)).map(BlockIndex);
        let sum = |io: &Blocking| {
            for index in blocks.take_while(|index| file.entry.has(*index)) {
                let Some((bytes, digest)) = file.entry.read_with_digest(io, index) else { return };
                start.checksum.update(&bytes);
                start.fingerprint = start.fingerprint.with(digest);
                start.end += 1;
                *self.start.lock() = Some(start.clone());
            }
        };
        Pool::Cache.run(sum).await;
    }

    /// False also if a block has left the cache, so that there is no telling.
    pub fn is_mismatch(
        &self,
        io: &Blocking,
        file: &CachedObject,
        held_back: Option<&Block>,
        mut checksum: Checksum,
    ) -> bool {
        let runs = self.runs.lock().clone();
        let held_back_at = |index| held_back.filter(|block| block.index() == index);
        let digest = |index| match held_back_at(index) {
            Some(block) => Some(block.digest(file.size())),
            None => file.entry.digest(io, index),
        };
        let fingerprint = |blocks: Range<u64>| {
            blocks.map(BlockIndex).try_fold(Fingerprint::default(), |so_far, index| Some(so_far.with(digest(index)?)))
        };
        let mut next = 0;
        let start = self.start.lock().clone();
        if let Some(start) = start.filter(|start| fingerprint(0..start.end) == Some(start.fingerprint)) {
            checksum = start.checksum;
            next = start.end;
        }
        while next < file.blocks() {
            if let Some(run) = runs.get(&next).filter(|run| fingerprint(next..run.end) == Some(run.fingerprint)) {
                checksum.append(run.crc);
                next = run.end;
                continue;
            }
            let index = BlockIndex(next);
            if let Some(block) = held_back_at(index) {
                checksum.update(block.bytes());
            } else if let Some((bytes, _)) = file.entry.read_with_digest(io, index) {
                checksum.update(&bytes);
            } else {
                return false;
            }
            next += 1;
        }
        !checksum.matches()
    }
}

impl RunSummer<'_> {
    pub fn add(&mut self, block: &Block) {
        let index = block.index().0;
        if self.sum.is_none() {
            self.sum = self.object.if_known().map(|checksum| (index, checksum));
        }
        let Some((start, sum)) = &mut self.sum else { return };
        sum.update(block.bytes());
        self.fingerprint = self.fingerprint.with(block.digest(self.file_size));
        if let Some(crc) = sum.partial_crc() {
            self.object.runs.lock().insert(*start, SummedRun { end: index + 1, crc, fingerprint: self.fingerprint });
        }
    }
}
