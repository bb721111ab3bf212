//! One fetch per block, shared by every handle and job.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::task::JoinSet;

use super::flight::{Arrival, CachedObject, FetchOptions, Flight};
use super::turns::Priority;
use super::{Reader, Result};
use crate::cache::{Admission, Block, BlockIndex};
use crate::clock::Instant;
use crate::group::wire::by_stripe;
use crate::store::StoreError;

impl Reader {
    pub(super) fn is_at_hand(&self, file: &CachedObject, index: BlockIndex, admission: Admission) -> bool {
        let memory_will_do = matches!(admission, Admission::Prefetch | Admission::Demand);
        file.entry.has(index) || (memory_will_do && self.memory.get(file.entry.key(), index).is_some())
    }

    /// Takes on the wanted blocks that nobody is fetching. Returns those, and the arrivals of all.
    fn take_on(
        self: &Arc<Self>,
        file: &CachedObject,
        blocks: Range<u64>,
        wanted: impl Fn(BlockIndex) -> bool,
    ) -> (Vec<Flight>, Vec<Arrival>) {
        let (key, mut ours, mut arrivals) = (file.entry.key(), Vec::new(), Vec::new());
        let mut flights = self.flights.lock();
        for index in blocks.map(BlockIndex) {
            if let Some(arrival) = flights.get(&(key, index)) {
                arrivals.push(arrival.clone());
            } else if wanted(index) {
                let (flight, arrival) = Flight::begin(self.clone(), key, index);
                flights.insert((key, index), arrival.clone());
                ours.push(flight);
                arrivals.push(arrival);
            }
        }
        (ours, arrivals)
    }

    /// A block that a reader is waiting for.
    pub(super) async fn block(self: &Arc<Self>, file: &Arc<CachedObject>, index: BlockIndex) -> Result<Block> {
        const ROUNDS: u32 = 8;
        for round in 0..ROUNDS {
            if let Some(block) = self.memory.get(file.entry.key(), index) {
                return Ok(block);
            }
            if let Some(block) = file.entry.read_block(index) {
                if self.cache.verify == crate::cache::Verify::Always {
                    // Reads are smaller than blocks; this saves checking it again for each.
                    self.memory.insert(file.entry.key(), block.clone());
                }
                return Ok(block);
            }
            // It may have landed just now. If it keeps seeming so, the disk is not to be believed.
            let wanted = |index| round >= ROUNDS / 2 || !self.is_at_hand(file, index, Admission::Demand);
            let (flights, mut arrivals) = self.take_on(file, index.0..index.0 + 1, wanted);
            let Some(mut arrival) = arrivals.pop() else { continue };
            let must_wait = arrival.block.borrow().is_none();
            let started = Instant::now();
            if !flights.is_empty() {
                let (reader, file) = (self.clone(), file.clone());
                crate::runtime::spawn(async move {
                    let (route, options) =
                        (reader.route(&file, index), FetchOptions::new(Priority::Demand, Admission::Demand));
                    let _turn =
                        reader.take_turn(&file, &route, Priority::Demand, file.bytes_of([index].into_iter())).await;
                    reader.transfer(&file, flights, route, &options).await;
                });
            }
            let outcome = arrival.block.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
            if must_wait {
                self.count_wait(started);
            }
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
        Err(StoreError::Rejected("the fetch kept being interrupted".into()))
    }

    /// Fetches what is missing of one run, and waits until it is stored or refused.
    pub(super) async fn fetch_run(
        self: &Arc<Self>,
        file: &Arc<CachedObject>,
        blocks: Range<u64>,
        options: &FetchOptions,
    ) -> Result<()> {
        if self.group.is_none() || by_stripe(blocks.clone()).count() < 2 {
            return self.fetch_piece(file, blocks, options).await;
        }
        // Tasks, because storing one piece's block would hold up the other's connection.
        let spawn = |piece| {
            let (reader, file, options) = (self.clone(), file.clone(), options.clone());
            async move { reader.fetch_piece(&file, piece, &options).await }
        };
        let mut pieces: JoinSet<_> = by_stripe(blocks).map(spawn).collect();
        while let Some(outcome) = pieces.join_next().await {
            outcome??;
        }
        Ok(())
    }

    /// Blocks are taken on only once the turn has come, so a reader never waits behind queued background work.
    async fn fetch_piece(
        self: &Arc<Self>,
        file: &CachedObject,
        blocks: Range<u64>,
        options: &FetchOptions,
    ) -> Result<()> {
        let wanted = |index| !self.is_at_hand(file, index, options.admission);
        let missing_bytes = || file.bytes_of(blocks.clone().map(BlockIndex).filter(|&index| wanted(index)));
        let mut ends = Vec::new();
        if missing_bytes() > 0 {
            if let Some(limit) = &options.limit {
                limit.take(missing_bytes()).await;
            }
            let route = self.route(file, BlockIndex(blocks.start));
            let _turn = self.take_turn(file, &route, options.priority, missing_bytes()).await;
            if file.abandoned.load(Relaxed) {
                return Ok(());
            }
            let (flights, arrivals) = self.take_on(file, blocks.clone(), wanted);
            ends.extend(arrivals.into_iter().map(|arrival| arrival.end));
            self.transfer(file, flights, route, options).await;
        }
        if let Some(fault) = file.fault.get() {
            return Err(fault.clone());
        }
        for mut end in ends {
            while end.changed().await.is_ok() {}
            end.borrow().clone()?;
        }
        options.progress.iter().for_each(|progress| progress.add(file.bytes_of(blocks.clone().map(BlockIndex))));
        Ok(())
    }
}
