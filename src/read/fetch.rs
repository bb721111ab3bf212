//! One fetch per block, shared by every handle and job.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use tokio::sync::watch;
use tokio::task::JoinSet;

use super::pattern::MAX_RUN_BLOCKS;
use super::turns::Priority;
use super::{Reader, Result};
use crate::cache::{Admission, Block, BlockIndex, CacheKey, Condition, Hold, block_count};
use crate::counter::Counter;
use crate::group::wire::by_stripe;
use crate::store::{Object, RateLimit, StoreError};

const PARALLEL_RUNS_PER_FILE: usize = 32;

/// An object, with its place in the cache.
pub struct Fetchable {
    pub object: Object,
    pub hold: Hold,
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

impl Fetchable {
    pub fn new(object: Object, hold: Hold) -> Arc<Self> {
        Self::on_behalf(object, hold, false)
    }

    pub(super) fn on_behalf(object: Object, hold: Hold, is_for_peer: bool) -> Arc<Self> {
        Arc::new(Self {
            object,
            hold,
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

    pub(super) fn bytes_of(&self, blocks: impl Iterator<Item = BlockIndex>) -> u64 {
        blocks.map(|index| index.len_in(self.object.version.size) as u64).sum()
    }
}

/// On whose behalf blocks are fetched.
#[derive(Clone)]
pub struct Errand {
    pub priority: Priority,
    pub admission: Admission,
    pub limit: Option<Arc<RateLimit>>,
    /// Grows by the size of each run that is dealt with, fetched or not.
    pub progress: Option<Arc<Counter>>,
}

impl Errand {
    pub const fn new(priority: Priority, admission: Admission) -> Self {
        Self { priority, admission, limit: None, progress: None }
    }
}

#[derive(Clone)]
pub struct Arrival {
    /// Gets its value as soon as the block is there.
    block: watch::Receiver<Option<Result<Block>>>,
    /// Closes once the block has been stored. Unlike `block`, it keeps no bytes in memory.
    end: watch::Receiver<Result<()>>,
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
    pub fn land(self, file: &Fetchable, block: Block, admission: Admission) {
        self.block.send_replace(Some(Ok(block.clone())));
        let on_disk = file.hold.store(&block, admission);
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

fn joined(outcome: std::result::Result<Result<()>, tokio::task::JoinError>) -> Result<()> {
    outcome.unwrap_or_else(|error| Err(StoreError::Rejected(error.to_string())))
}

impl Reader {
    pub(super) fn is_at_hand(&self, file: &Fetchable, index: BlockIndex, admission: Admission) -> bool {
        let memory_will_do = matches!(admission, Admission::Speculative | Admission::Demand);
        file.hold.has(index) || (memory_will_do && self.memory.get(file.hold.key(), index).is_some())
    }

    /// Takes on the wanted blocks that nobody is fetching. Returns those, and the arrivals of all.
    fn take_on(
        self: &Arc<Self>,
        file: &Fetchable,
        blocks: Range<u64>,
        wanted: impl Fn(BlockIndex) -> bool,
    ) -> (Vec<Flight>, Vec<Arrival>) {
        let (key, mut ours, mut arrivals) = (file.hold.key(), Vec::new(), Vec::new());
        let mut flights = self.flights.lock();
        for index in blocks.map(BlockIndex) {
            if let Some(arrival) = flights.get(&(key, index)) {
                arrivals.push(arrival.clone());
            } else if wanted(index) {
                let (block, end) = (watch::Sender::new(None), watch::Sender::new(Ok(())));
                let arrival = Arrival { block: block.subscribe(), end: end.subscribe() };
                flights.insert((key, index), arrival.clone());
                ours.push(Flight { reader: self.clone(), key, index, block, end });
                arrivals.push(arrival);
            }
        }
        (ours, arrivals)
    }

    /// A block that a reader is waiting for.
    pub(super) async fn block(self: &Arc<Self>, file: &Arc<Fetchable>, index: BlockIndex) -> Result<Block> {
        const ROUNDS: u32 = 8;
        for round in 0..ROUNDS {
            if let Some(block) = self.memory.get(file.hold.key(), index) {
                return Ok(block);
            }
            if let Some(block) = file.hold.read_block(index) {
                if self.cache.verify == crate::cache::Verify::Always {
                    // Reads are smaller than blocks; this saves checking it again for each.
                    self.memory.insert(file.hold.key(), block.clone());
                }
                return Ok(block);
            }
            // It may have landed just now. If it keeps seeming so, the disk is not to be believed.
            let wanted = |index| round >= ROUNDS / 2 || !self.is_at_hand(file, index, Admission::Demand);
            let (flights, mut arrivals) = self.take_on(file, index.0..index.0 + 1, wanted);
            let Some(mut arrival) = arrivals.pop() else { continue };
            if !flights.is_empty() {
                let (reader, file) = (self.clone(), file.clone());
                tokio::spawn(async move {
                    let (route, errand) =
                        (reader.route(&file, index), Errand::new(Priority::Demand, Admission::Demand));
                    let _turn =
                        reader.take_turn(&file, &route, Priority::Demand, file.bytes_of([index].into_iter())).await;
                    reader.transfer(&file, flights, route, &errand).await;
                });
            }
            if let Some(outcome) =
                self.waiting(arrival.block.wait_for(Option::is_some)).await.ok().and_then(|it| it.clone())
            {
                return outcome;
            }
        }
        Err(StoreError::Rejected("the fetch kept being interrupted".into()))
    }

    /// Fetches what is missing of one run, and waits until it is stored or refused.
    pub(super) async fn fetch_run(
        self: &Arc<Self>,
        file: &Arc<Fetchable>,
        blocks: Range<u64>,
        errand: &Errand,
    ) -> Result<()> {
        if self.group.is_none() || by_stripe(blocks.clone()).count() < 2 {
            return self.fetch_piece(file, blocks, errand).await;
        }
        // Tasks, because storing one piece's block would hold up the other's connection.
        let spawn = |piece| {
            let (reader, file, errand) = (self.clone(), file.clone(), errand.clone());
            async move { reader.fetch_piece(&file, piece, &errand).await }
        };
        let mut pieces: JoinSet<_> = by_stripe(blocks).map(spawn).collect();
        while let Some(outcome) = pieces.join_next().await {
            joined(outcome)?;
        }
        Ok(())
    }

    /// Blocks are taken on only once the turn has come, so a reader never waits behind queued background work.
    async fn fetch_piece(self: &Arc<Self>, file: &Fetchable, blocks: Range<u64>, errand: &Errand) -> Result<()> {
        let wanted = |index| !self.is_at_hand(file, index, errand.admission);
        let missing_bytes = || file.bytes_of(blocks.clone().map(BlockIndex).filter(|&index| wanted(index)));
        let mut ends = Vec::new();
        if missing_bytes() > 0 {
            if let Some(limit) = &errand.limit {
                limit.take(missing_bytes()).await;
            }
            let route = self.route(file, BlockIndex(blocks.start));
            let _turn = self.take_turn(file, &route, errand.priority, missing_bytes()).await;
            if file.abandoned.load(Relaxed) {
                return Ok(());
            }
            let (flights, arrivals) = self.take_on(file, blocks.clone(), wanted);
            ends.extend(arrivals.into_iter().map(|arrival| arrival.end));
            self.transfer(file, flights, route, errand).await;
        }
        if let Some(fault) = file.fault.get() {
            return Err(fault.clone());
        }
        for mut end in ends {
            while end.changed().await.is_ok() {}
            end.borrow().clone()?;
        }
        errand.progress.iter().for_each(|progress| progress.add(file.bytes_of(blocks.clone().map(BlockIndex))));
        Ok(())
    }

    /// Fetches a range of blocks with several requests at once. It stops early, without an error,
    /// if the disk does not take them or `go_on` says so. Dropping it cancels the requests.
    pub async fn fill(
        self: &Arc<Self>,
        file: &Arc<Fetchable>,
        blocks: Range<u64>,
        errand: &Errand,
        mut go_on: impl FnMut(u64) -> bool,
    ) -> Result<()> {
        // Under a bandwidth limit, long runs would come as bursts.
        let is_limited = errand.limit.is_some() || file.object.store.limits.download.is_limited();
        let run = if is_limited { 1 } else { MAX_RUN_BLOCKS };
        file.bypassed.store(false, Relaxed);
        if blocks.end - blocks.start <= run {
            return self.fetch_run(file, blocks, errand).await;
        }
        let mut runs = JoinSet::new();
        for start in blocks.clone().step_by(run as usize) {
            if runs.len() >= PARALLEL_RUNS_PER_FILE {
                runs.join_next().await.map_or(Ok(()), joined)?;
            }
            if file.bypassed.load(Relaxed) || file.abandoned.load(Relaxed) || !go_on(start) {
                break;
            }
            let (reader, file, errand, end) = (self.clone(), file.clone(), errand.clone(), blocks.end.min(start + run));
            runs.spawn(async move { reader.fetch_run(&file, start..end, &errand).await });
        }
        while let Some(outcome) = runs.join_next().await {
            joined(outcome)?;
        }
        Ok(())
    }

    /// Gets a whole file onto the disk, checked. False if the cache does not take it.
    pub async fn cache_whole(self: &Arc<Self>, file: &Arc<Fetchable>, errand: &Errand) -> Result<bool> {
        // A second round picks up damage, and blocks that somebody else fetched but did not store.
        let mut errand = errand.clone();
        for _ in 0..3 {
            if !file.hold.is_cacheable() {
                break;
            }
            self.fill(file, 0..file.blocks(), &errand, |_| true).await?;
            errand.progress = None;
            if self.check_whole(file).await {
                return Ok(true);
            }
        }
        Ok(file.blocks() == 0)
    }

    /// Like `cache_whole`, for blocks of one stripe.
    pub async fn cache_piece(
        self: &Arc<Self>,
        file: &Arc<Fetchable>,
        blocks: Range<u64>,
        errand: &Errand,
    ) -> Result<bool> {
        for _ in 0..3 {
            self.fill(file, blocks.clone(), errand, |_| true).await?;
            if self.check_piece(file, blocks.clone()).await {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub async fn check_piece(&self, file: &Fetchable, blocks: Range<u64>) -> bool {
        let _turn = self.checkers.acquire().await;
        // This notices a complete file that has been changed or removed.
        file.hold.condition();
        file.hold.check(blocks)
    }

    /// Whether the whole file is on the disk and matches its digests.
    pub async fn check_whole(&self, file: &Fetchable) -> bool {
        match file.hold.condition() {
            Condition::Incomplete => file.blocks() == 0,
            Condition::Checked => true,
            Condition::Unchecked => {
                let _turn = self.checkers.acquire().await;
                file.hold.check_all()
            }
        }
    }
}
