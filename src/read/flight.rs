//! What is being fetched, for whom, and who waits for it.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use tokio::sync::watch;

use super::turns::Priority;
use super::{Reader, Result};
use crate::cache::{Admission, Block, BlockIndex, CacheKey, EntryHandle, block_count};
use crate::counter::Counter;
use crate::store::{Object, RateLimit, StoreError};

/// An object, with its place in the cache.
pub struct CachedObject {
    pub object: Object,
    pub entry: EntryHandle,
    /// The disk did not take its latest block.
    pub(super) bypassed: AtomicBool,
    /// Nobody wants its background fetches any more.
    pub(super) abandoned: AtomicBool,
    /// It is fetched for a peer, and so no other node is asked to fetch it in turn.
    pub(super) is_for_peer: bool,
    /// Why nothing more may be read from it.
    pub(super) fault: OnceLock<StoreError>,
    pub(super) landing: watch::Sender<Vec<BlockIndex>>,
}

impl CachedObject {
    pub fn new(object: Object, entry: EntryHandle) -> Arc<Self> {
        Self::on_behalf(object, entry, false)
    }

    pub(super) fn on_behalf(object: Object, entry: EntryHandle, is_for_peer: bool) -> Arc<Self> {
        Arc::new(Self {
            object,
            entry,
            bypassed: false.into(),
            abandoned: false.into(),
            is_for_peer,
            fault: OnceLock::new(),
            landing: watch::Sender::default(),
        })
    }

    pub fn blocks(&self) -> u64 {
        block_count(self.object.version.size)
    }

    pub fn bytes_of(&self, blocks: impl Iterator<Item = BlockIndex>) -> u64 {
        blocks.map(|index| index.len_in(self.object.version.size) as u64).sum()
    }
}

/// On whose behalf blocks are fetched.
#[derive(Clone)]
pub struct FetchOptions {
    pub priority: Priority,
    pub admission: Admission,
    pub limit: Option<Arc<RateLimit>>,
    /// Grows by the size of each run that is dealt with, fetched or not.
    pub progress: Option<Arc<Counter>>,
}

impl FetchOptions {
    pub const fn new(priority: Priority, admission: Admission) -> Self {
        Self { priority, admission, limit: None, progress: None }
    }
}

#[derive(Clone)]
pub struct Arrival {
    /// Gets its value as soon as the block is there.
    pub block: watch::Receiver<Option<Result<Block>>>,
    /// Closes once the block has been stored. Unlike `block`, it keeps no bytes in memory.
    pub end: watch::Receiver<Result<()>>,
}

pub type Flights = HashMap<(CacheKey, BlockIndex), Arrival>;

/// The duty to fetch one block. If it is dropped undone, those who wait try for themselves.
pub(super) struct Flight {
    reader: Arc<Reader>,
    key: CacheKey,
    pub index: BlockIndex,
    block: watch::Sender<Option<Result<Block>>>,
    end: watch::Sender<Result<()>>,
}

impl Flight {
    pub fn begin(reader: Arc<Reader>, key: CacheKey, index: BlockIndex) -> (Self, Arrival) {
        let (block, end) = (watch::Sender::new(None), watch::Sender::new(Ok(())));
        let arrival = Arrival { block: block.subscribe(), end: end.subscribe() };
        (Self { reader, key, index, block, end }, arrival)
    }

    pub fn land(self, file: &CachedObject, block: Block, admission: Admission) {
        self.block.send_replace(Some(Ok(block.clone())));
        let on_disk = file.entry.store(&block, admission);
        file.bypassed.store(!on_disk, Relaxed);
        if !on_disk {
            self.reader.memory.insert(self.key, block);
        }
    }

    pub fn fail(self, error: &StoreError) {
        let _ = (self.block.send(Some(Err(error.clone()))), self.end.send(Err(error.clone())));
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.reader.flights.lock().remove(&(self.key, self.index));
    }
}

/// The adjacent blocks at the front, which make one request.
pub(super) fn first_stretch(flights: &VecDeque<Flight>) -> Option<Range<u64>> {
    let first = flights.front()?.index.0;
    Some(
        first
            ..first + flights.iter().zip(first..).take_while(|(flight, index)| flight.index.0 == *index).count() as u64,
    )
}
