//! One fetch for each block, shared by every handle, job and volume of a node.
//!
//! The table of fetches in flight is locked before a cache file's state and the blocks in memory.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_util::TryStreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{Semaphore, broadcast};

use super::download_state::DownloadStates;
use super::error::{ReadError, Result};
use super::in_flight::{InFlightFetch, InFlightFetches, Joined};
use super::memory::MemoryBlocks;
use super::object::CachedObject;
use super::scheduler::{IoPermit, IoScheduler, Priority};
use super::sources::{BlockSource, FetchBatch, PeerSource, SnapshotSource, StoreSource};
use super::{ReadSettings, ReadStats};
use crate::cache::{Admission, BLOCK_BYTES, Block, BlockIndex, Cache, CacheKey};
use crate::clock::Instant;
use crate::counter::Counter;
use crate::group::wire::{Effort, STRIPE_BLOCKS, StripeRange, by_stripe};
use crate::group::{Group, PeerError, StripeRoute};
use crate::runtime::Pool;
use crate::store::{Object, Principal, RateLimit, Store};
use crate::sync::RwLock;

/// A block being filled, and the connection's own buffer.
const BYTES_PER_REQUEST: u64 = BLOCK_BYTES * 3 / 2;
const MAX_REQUESTS: u64 = 1024;
/// To begin with. More streams than the cores can hash and store only delay the block that a reader needs next.
const LONG_REQUESTS_PER_CORE: usize = 6;
/// How many opens a follower may be behind.
const UNSEEN_OPENS: usize = 8192;
const REMEMBERED_UNCACHED_READERS: u64 = 4096;
const REMEMBERED_SPOILED_OBJECTS: u64 = 1024;
/// How often a reader takes over a fetch that was given up, before it gives up itself.
const ROUNDS: u32 = 8;

/// How blocks are fetched, and for whom.
#[derive(Clone)]
pub struct FetchOptions {
    pub priority: Priority,
    pub admission: Admission,
    /// A program is about to read the blocks, so they wait for it in memory if there is room.
    pub keeps_until_read: bool,
    pub limit: Option<Arc<RateLimit>>,
    /// Grows by the size of each run that is dealt with, fetched or not.
    pub progress: Option<Arc<Counter>>,
    /// The user whose background job it is for. It is 0 for the mount's own work.
    pub user: u32,
}

impl FetchOptions {
    pub const fn new(priority: Priority, admission: Admission) -> Self {
        Self { priority, admission, keeps_until_read: false, limit: None, progress: None, user: 0 }
    }

    pub(super) fn record_progress(&self, bytes: u64) {
        if let Some(progress) = &self.progress {
            progress.add(bytes);
        }
    }

    fn effort_of_peers(&self) -> Effort {
        match (self.priority, self.admission) {
            (_, Admission::Prefetch) => Effort::Prefetch,
            (Priority::Demand | Priority::ReadAhead, _) => Effort::Urgent,
            (Priority::Prefetch | Priority::Warm, _) => Effort::Background,
        }
    }
}

/// What bounds the work on blocks that have been fetched.
pub(super) struct Budgets {
    /// In blocks: those fetched only for their digests must fit in memory until they are hashed.
    pub hashing: Semaphore,
    /// A read across two blocks keeps the first in memory while it waits for the second.
    pub straddling_reads: Semaphore,
    /// Passes over whole cached files.
    pub checks: Semaphore,
    /// The same, where nobody waits for the outcome.
    pub background_checks: Arc<Semaphore>,
}

/// Gets blocks for all volumes of a node: from memory, from the cache disk, from a peer, or from the store.
///
/// A block is fetched once, however many want it. Background work takes a block on only after it has its permit, so a
/// reader who joins that fetch never waits behind a queue.
pub struct Fetcher {
    pub(super) cache: Arc<Cache>,
    pub(super) settings: ReadSettings,
    pub(super) memory: MemoryBlocks,
    pub(super) budgets: Budgets,
    pub(super) downloads: Arc<DownloadStates>,
    /// Who has read the objects that the disk did not take. Their blocks in memory outlast their cache entries.
    pub(super) uncached_readers: moka::sync::Cache<(CacheKey, Principal), ()>,
    /// Objects that have failed the store's checksum. A peer may keep the wrong bytes, so these come from the store.
    pub(super) spoiled_in_group: moka::sync::Cache<CacheKey, ()>,
    /// The root addresses of the volumes that have, or have had, other credentials than the node's.
    roots_of_others: RwLock<BTreeSet<String>>,
    group: Option<Arc<Group>>,
    store_requests: Arc<IoScheduler>,
    /// Apart from those, or two nodes could each use all of their permits up in waiting for the other.
    peer_requests: Arc<IoScheduler>,
    in_flight: Arc<InFlightFetches>,
    opens: broadcast::Sender<CacheKey>,
    /// Whether `opens` may have a receiver. Asking the channel takes its lock.
    may_be_watched: AtomicBool,
    stats: ReadStats,
}

impl Fetcher {
    pub fn new(settings: ReadSettings, cache: Arc<Cache>, group: Option<Arc<Group>>) -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        let scheduler = |memory_bytes: u64| {
            let slots = (memory_bytes / BYTES_PER_REQUEST).clamp(8, MAX_REQUESTS) as usize;
            IoScheduler::new(slots, LONG_REQUESTS_PER_CORE * cores)
        };
        let store_requests = scheduler(settings.request_memory_bytes);
        let budgets = Budgets {
            hashing: Semaphore::new(STRIPE_BLOCKS.max(settings.block_memory_bytes / 2 / BLOCK_BYTES) as usize),
            straddling_reads: Semaphore::new(store_requests.slots()),
            checks: Semaphore::new(cores.clamp(2, 16)),
            background_checks: Arc::new(Semaphore::new(1)),
        };
        let recent_first = moka::policy::EvictionPolicy::lru();
        let uncached_readers =
            moka::sync::Cache::builder().max_capacity(REMEMBERED_UNCACHED_READERS).eviction_policy(recent_first);
        Arc::new(Self {
            cache,
            settings,
            memory: MemoryBlocks::new(settings.block_memory_bytes),
            budgets,
            downloads: Arc::default(),
            uncached_readers: uncached_readers.build(),
            spoiled_in_group: moka::sync::Cache::new(REMEMBERED_SPOILED_OBJECTS),
            roots_of_others: RwLock::default(),
            group,
            store_requests,
            peer_requests: scheduler(settings.peer_memory_bytes),
            in_flight: Arc::default(),
            opens: broadcast::Sender::new(UNSEEN_OPENS),
            may_be_watched: false.into(),
            stats: ReadStats::default(),
        })
    }

    /// It must hear of a store before a volume reads with that store's credentials.
    pub fn record_store(&self, store: &Store) {
        if store.principal() != Principal::NODE {
            self.roots_of_others.write().insert(store.address(""));
        }
    }

    /// Whether a block from a peer shows that this object's volume may read it.
    ///
    /// The group's secret stands for the node's own credentials, and for no others. And where a volume with others has
    /// the object too, the peer may have fetched the block with those.
    pub(super) fn peers_vouch_for(&self, object: &Object) -> bool {
        let is_below = |root: &String| object.address().starts_with(root);
        object.store.principal() == Principal::NODE && !self.roots_of_others.read().iter().any(is_below)
    }

    pub(super) fn is_in_group(&self) -> bool {
        self.group.is_some()
    }

    pub fn stats(&self) -> &ReadStats {
        &self.stats
    }

    /// How many files are worth fetching at once.
    pub fn parallelism(&self) -> usize {
        self.store_requests.slots()
    }

    /// How many runs of one file to ask for at once: enough that some wait their turn, or the link would never be seen
    /// to take more.
    pub(super) fn parallel_runs(&self) -> usize {
        self.store_requests.long_requests() * 3 / 2
    }

    /// Every file that a reader opens from now on. Datasets are not prefetched while anybody listens.
    pub fn watch_opens(&self) -> broadcast::Receiver<CacheKey> {
        let receiver = self.opens.subscribe();
        self.may_be_watched.store(true, SeqCst);
        receiver
    }

    /// False if nobody listens.
    pub(super) fn announce_open(&self, key: CacheKey) -> bool {
        if !self.may_be_watched.load(SeqCst) {
            return false;
        }
        let is_heard = self.opens.send(key).is_ok();
        if !is_heard {
            self.may_be_watched.store(false, SeqCst);
            // Somebody may have begun to listen since the send.
            self.may_be_watched.fetch_or(self.opens.receiver_count() > 0, SeqCst);
        }
        is_heard
    }

    /// For when the node is idle.
    pub fn release_memory(&self) {
        self.memory.clear();
    }

    /// Whether a block need not be fetched for this kind of use.
    pub(super) fn has_block(&self, file: &CachedObject, index: BlockIndex, admission: Admission) -> bool {
        let memory_will_do = matches!(admission, Admission::Prefetch | Admission::Demand);
        file.entry.has(index) || (memory_will_do && self.memory.get(file.entry.key(), index).is_some())
    }

    /// A block that a reader is waiting for.
    pub(super) async fn block(self: &Arc<Self>, file: &Arc<CachedObject>, index: BlockIndex) -> Result<Block> {
        let key = file.entry.key();
        for round in 0..ROUNDS {
            if let Some(block) = self.memory.get(key, index) {
                return Ok(block);
            }
            if file.entry.has(index)
                && let Some(block) = Pool::Cache.run(|io| file.entry.read_block(io, index)).await
            {
                if self.cache.checks_every_read() {
                    // Reads are smaller than blocks, and this saves checking it again for each.
                    self.memory.insert(key, block.clone());
                }
                return Ok(block);
            }
            // It may have been stored just now. If it keeps seeming so, the disk is not to be believed.
            let is_missing = |index| round >= ROUNDS / 2 || !self.has_block(file, index, Admission::Demand);
            let Joined { own, mut arrivals } =
                self.in_flight.join(key, index.0..index.0 + 1, file.principal(), is_missing);
            let Some(arrival) = arrivals.pop() else { continue };
            let must_wait = !arrival.has_arrived();
            let started = Instant::now();
            if !own.is_empty() {
                // In a task, so that the reader has its bytes before they are stored.
                file.source().tasks.spawn(self.clone().fetch_on_demand(file.clone(), index, own));
            }
            let outcome = arrival.block().await;
            if must_wait {
                self.stats.record_wait(started);
            }
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
        Err(ReadError::Interrupted)
    }

    /// A block that is in memory, or on its way there. This starts no fetch.
    pub(super) async fn block_in_memory(&self, file: &CachedObject, index: BlockIndex) -> Option<Block> {
        let key = file.entry.key();
        match self.in_flight.join(key, index.0..index.0 + 1, file.principal(), |_| false).arrivals.pop() {
            Some(arrival) => arrival.block().await?.ok(),
            None => self.memory.get(key, index),
        }
    }

    async fn fetch_on_demand(self: Arc<Self>, file: Arc<CachedObject>, index: BlockIndex, fetches: Vec<InFlightFetch>) {
        let options = FetchOptions::new(Priority::Demand, Admission::Demand);
        let route = self.route(&file, index);
        let _permit = self.permit(&file, &route, &options, index.len_in(file.size()) as u64).await;
        Box::pin(self.transfer(&file, fetches, route, &options)).await;
    }

    /// Fetches what is missing of a run of blocks, and waits until it is stored or refused. If the file is abandoned
    /// first, it fetches nothing.
    pub(super) async fn fetch_run(
        self: &Arc<Self>,
        file: &Arc<CachedObject>,
        blocks: Range<u64>,
        options: &FetchOptions,
    ) -> Result<()> {
        if self.group.is_none() || by_stripe(blocks.clone()).count() < 2 {
            return self.fetch_from_one_source(file, blocks, options).await;
        }
        // Tasks, because storing one stripe's block would hold up the other's connection.
        let mut stripes = FuturesUnordered::new();
        for blocks in by_stripe(blocks) {
            let fetcher = self.clone();
            let own_file = file.clone();
            let options = options.clone();
            let fetch = async move { fetcher.fetch_from_one_source(&own_file, blocks, &options).await };
            stripes.push(file.source().tasks.spawn_owned(fetch));
        }
        while let Some(outcome) = stripes.try_next().await? {
            outcome?;
        }
        Ok(())
    }

    /// In a group, the blocks must lie in one stripe.
    async fn fetch_from_one_source(
        &self,
        file: &CachedObject,
        blocks: Range<u64>,
        options: &FetchOptions,
    ) -> Result<()> {
        let is_missing = |index| !self.has_block(file, index, options.admission);
        let missing_bytes = || file.bytes_of(blocks.clone().map(BlockIndex).filter(|index| is_missing(*index)));
        let mut ends = Vec::new();
        if missing_bytes() > 0 {
            if let Some(limit) = &options.limit {
                limit.take(missing_bytes()).await;
            }
            let route = self.route(file, BlockIndex(blocks.start));
            // While readers take every permit, the waits of files that have been closed would pile up.
            let permit = tokio::select! {
                biased;
                () = file.wait_until_abandoned() => return Ok(()),
                permit = self.permit(file, &route, options, missing_bytes()) => permit,
            };
            let Joined { own, arrivals } =
                self.in_flight.join(file.entry.key(), blocks.clone(), file.principal(), is_missing);
            ends.extend(arrivals.into_iter().map(|arrival| arrival.into_end()));
            let bytes = file.bytes_of(own.iter().map(|fetch| fetch.index));
            let has_succeeded = Box::pin(self.transfer(file, own, route, options)).await;
            if let Some(permit) = permit.filter(|_| has_succeeded) {
                permit.complete(bytes);
            }
        }
        file.check_not_corrupt()?;
        for end in ends {
            end.wait().await?;
        }
        options.record_progress(file.bytes_of(blocks.clone().map(BlockIndex)));
        Ok(())
    }

    fn route(&self, file: &CachedObject, index: BlockIndex) -> StripeRoute {
        let Some(group) = &self.group else { return StripeRoute::Fetch { next: None } };
        if self.spoiled_in_group.contains_key(&file.entry.key()) {
            return StripeRoute::Fetch { next: None };
        }
        match group.view().route(&file.object.address(), file.entry.key(), index) {
            // A node that is asked for a block never asks a third to fetch it, so no circle of waits can form.
            StripeRoute::Ask(_) if file.is_for_peer() => StripeRoute::Fetch { next: None },
            route => route,
        }
    }

    async fn permit(
        &self,
        file: &CachedObject,
        route: &StripeRoute,
        options: &FetchOptions,
        bytes: u64,
    ) -> Option<IoPermit> {
        let is_for_store = matches!(route, StripeRoute::Fetch { .. });
        let scheduler = if is_for_store { &self.store_requests } else { &self.peer_requests };
        let permit = scheduler.permit_for(options.user, options.priority, bytes).await;
        if is_for_store {
            wait_for_download_limit(file, options, bytes).await;
        }
        permit
    }

    /// Completes or fails every one of the fetches: from the stripe's owner, the next node in line, then the store.
    /// True if none has failed.
    ///
    /// Its future is large. Callers box it, so that the tasks that wait for a permit stay small.
    async fn transfer(
        &self,
        file: &CachedObject,
        fetches: Vec<InFlightFetch>,
        route: StripeRoute,
        options: &FetchOptions,
    ) -> bool {
        let mut batch = FetchBatch::new(file, fetches, options);
        match (route, &self.group) {
            (StripeRoute::Fetch { next: Some(peer) }, Some(group)) => {
                let _ = PeerSource { group, peer, effort: Effort::CachedOnly }.fetch(&mut batch).await;
            }
            (StripeRoute::Ask(peers), Some(group)) => {
                for peer in peers {
                    let outcome = PeerSource { group, peer, effort: options.effort_of_peers() }.fetch(&mut batch).await;
                    // If the owner is well and still has no answer, only the store can give one.
                    if matches!(outcome, Ok(()) | Err(PeerError::Declined(_) | PeerError::Stalled)) {
                        break;
                    }
                }
                if batch.next_run().is_some() {
                    wait_for_download_limit(file, options, batch.missing_bytes()).await;
                }
            }
            (StripeRoute::Fetch { next: None }, _) | (_, None) => {}
        }
        let Err(error) = self.fetch_from_origin(&mut batch).await else { return true };
        tracing::warn!(object = file.object.url(), %error, "cannot read");
        batch.fail(&error);
        false
    }

    async fn fetch_from_origin(&self, batch: &mut FetchBatch<'_>) -> Result<()> {
        let file = batch.file;
        let started = Instant::now();
        while let Some(blocks) = batch.next_run() {
            file.check_not_corrupt()?;
            let outcome = match SnapshotSource::of(file).await? {
                Some(snapshot) => snapshot.fetch(batch).await,
                None => StoreSource { checks_checksums: self.settings.checks_store_checksums }.fetch(batch).await,
            };
            if let Err(ReadError::Store(error)) = &outcome
                && file.object.store.wait_out(error, started).await
            {
                continue;
            }
            outcome?;
            if let Some(group) = self.group.as_ref().filter(|group| group.settings().replicas > 1) {
                group.replicate(&StripeRange::of(&file.object, blocks));
            }
        }
        Ok(())
    }
}

async fn wait_for_download_limit(file: &CachedObject, options: &FetchOptions, bytes: u64) {
    let limit = &file.object.store.limits.download;
    if options.priority == Priority::Demand {
        limit.take(bytes).await
    } else {
        limit.take_when_idle(options.user, bytes).await
    }
}
