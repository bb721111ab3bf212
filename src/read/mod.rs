//! Getting bytes to readers: shared fetches, read-ahead, dataset prefetch and priorities.

mod dataset;
mod digests;
mod fetch;
mod fill;
mod flight;
mod memory;
mod open_file;
mod origin;
mod pattern;
mod sampler;
mod serve;
mod transfer;
mod turns;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, broadcast};

pub use flight::{CachedObject, FetchOptions};
use memory::MemoryBlocks;
pub use open_file::{OpenFile, Pattern};
pub use pattern::MAX_RUN_BLOCKS;
pub use turns::Priority;
use turns::Turns;

use crate::cache::{BLOCK_BYTES, Cache, CacheKey};
use crate::clock::Instant;
use crate::counter::Counter;
use crate::group::Group;
use crate::namespace::Namespace;
use crate::store::{Object, StoreError};

type Result<T> = std::result::Result<T, StoreError>;

/// A block being filled, and the connection's own buffer.
const BYTES_PER_REQUEST: u64 = BLOCK_BYTES * 3 / 2;
const MAX_REQUESTS: u64 = 1024;
/// More streams than the cores can hash and store only delay the block that a reader needs next.
const LONG_RUNS_PER_CORE: usize = 6;
const ONE_USE_LASTS: Duration = Duration::from_secs(5);
const UNSEEN_OPENS: usize = 8192;

#[derive(Clone, Copy)]
pub struct ReadSettings {
    pub prefetch: bool,
    pub checks_store_checksums: bool,
    pub request_memory_bytes: u64,
    pub block_memory_bytes: u64,
    pub peer_memory_bytes: u64,
}

#[derive(Default)]
pub struct ReadStats {
    pub daemon_reads: Counter,
    /// Opens and reads that had to wait for the store.
    pub waits: Counter,
    pub waited_micros: Counter,
    /// Of opens and of peers' requests: whether all of it was cached here.
    pub hits: Counter,
    pub misses: Counter,
    /// Downloads that differed from the store's own checksum, or from the snapshot.
    pub checksum_mismatches: Counter,
    pub snapshot_mismatches: Counter,
}

pub struct Reader {
    cache: Arc<Cache>,
    namespace: Arc<Namespace>,
    prefetch: bool,
    checks_store_checksums: bool,
    /// In blocks: those fetched only for their digests must fit in `memory` until they are hashed.
    hashing: Semaphore,
    group: Option<Arc<Group>>,
    turns: Arc<Turns>,
    /// Apart from `turns`, or two nodes could each use all of theirs up in waiting for the other.
    peer_turns: Arc<Turns>,
    /// Files that peers have just been reading, so that one pass over a file counts as one use.
    served: moka::sync::Cache<CacheKey, ()>,
    flights: Mutex<flight::Flights>,
    memory: MemoryBlocks,
    streaming_files: AtomicU64,
    datasets: Mutex<dataset::Datasets>,
    straddling_reads: Semaphore,
    checkers: Semaphore,
    background_checker: Arc<Semaphore>,
    opens: broadcast::Sender<CacheKey>,
    pub stats: ReadStats,
}

impl Reader {
    pub fn new(
        settings: ReadSettings,
        cache: Arc<Cache>,
        namespace: Arc<Namespace>,
        group: Option<Arc<Group>>,
    ) -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        let [turns, peer_turns] = [settings.request_memory_bytes, settings.peer_memory_bytes]
            .map(|bytes| (bytes / BYTES_PER_REQUEST).clamp(8, MAX_REQUESTS) as usize);
        Arc::new(Self {
            cache,
            namespace,
            prefetch: settings.prefetch,
            checks_store_checksums: settings.checks_store_checksums,
            hashing: Semaphore::new(digests::RUN_BLOCKS.max(settings.block_memory_bytes / 2 / BLOCK_BYTES) as usize),
            group,
            turns: Turns::new(turns, LONG_RUNS_PER_CORE * cores),
            peer_turns: Turns::new(peer_turns, LONG_RUNS_PER_CORE * cores),
            served: moka::sync::Cache::builder().max_capacity(4096).time_to_idle(ONE_USE_LASTS).build(),
            flights: Mutex::default(),
            memory: MemoryBlocks::new(settings.block_memory_bytes),
            streaming_files: 0.into(),
            datasets: Mutex::default(),
            straddling_reads: Semaphore::new(turns),
            checkers: Semaphore::new(cores.clamp(2, 16)),
            background_checker: Arc::new(Semaphore::new(1)),
            opens: broadcast::Sender::new(UNSEEN_OPENS),
            stats: ReadStats::default(),
        })
    }

    /// For work that does not count as a use.
    pub fn cached_object(&self, object: Object) -> Arc<CachedObject> {
        let entry = self.cache.entry(&object);
        CachedObject::new(object, entry)
    }

    /// How many files are worth fetching at once.
    pub fn parallelism(&self) -> usize {
        self.turns.total
    }

    /// Every file that a reader opens from now on. Guessing is off while anybody listens.
    pub fn watch_opens(&self) -> broadcast::Receiver<CacheKey> {
        self.opens.subscribe()
    }

    fn count_hit(&self, is_hit: bool) {
        if is_hit { self.stats.hits.add(1) } else { self.stats.misses.add(1) }
    }

    /// For when the mount is idle.
    pub fn release_memory(&self) {
        self.memory.clear();
    }

    /// Counts a reader's wait for blocks that were missing at `started`.
    ///
    /// Callers decide that by looking before they fetch. Whether the fetch was ever pending says nothing: it may
    /// finish on other threads while this one is off the CPU.
    fn count_wait(&self, started: Instant) {
        let waited = started.elapsed();
        self.stats.waits.add(1);
        self.stats.waited_micros.add(waited.as_micros() as u64);
        crate::latency::WAIT.observe(waited.as_secs_f64());
    }
}
