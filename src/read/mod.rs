//! Getting bytes to readers.
//!
//! | type | there is one for each | owns |
//! |---|---|---|
//! | `Fetcher` | node | one fetch for each block, and which `BlockSource` it goes to |
//! | `IoScheduler`, `InFlightFetches`, `MemoryBlocks` | node | permits for requests, who waits for which block, and blocks that the disk did not take |
//! | `Concurrency` | scheduler | how many long requests fill the link |
//! | `Reader`, `DatasetPrefetcher`, `BlockServer` | volume | opening objects, prefetching sampled trees, and serving peers |
//! | `DownloadState` | object that is being fetched | its checksum, and whether it has failed that |
//! | `CachedObject` | use of an object | caching all of it, and the right to read it |
//! | `OpenObject`, `ReadAhead` | open inode | serving reads, and fetching ahead of them |

mod concurrency;
mod download_state;
mod error;
mod fetcher;
mod in_flight;
mod lanes;
mod memory;
mod object;
mod open_object;
mod pattern;
mod prefetch;
mod read_ahead;
mod sampler;
mod scheduler;
mod serve;
mod sources;
mod weights;

use std::sync::Arc;

pub use error::ReadError;
pub use fetcher::{FetchOptions, Fetcher};
pub use object::CachedObject;
use object::Requester;
pub use open_object::OpenObject;
pub use pattern::MAX_RUN_BLOCKS;
use prefetch::DatasetPrefetcher;
pub use read_ahead::ReadPattern;
pub use scheduler::Priority;
use serve::BlockServer;

use crate::cache::{BlockIndex, OpenedEntry};
use crate::clock::Instant;
use crate::counter::Counter;
use crate::namespace::Namespace;
use crate::store::Object;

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

impl ReadStats {
    fn record_lookup(&self, is_hit: bool) {
        if is_hit { self.hits.add(1) } else { self.misses.add(1) }
    }

    /// Counts a reader's wait for blocks that were missing at `started`.
    ///
    /// Callers decide that by looking before they fetch. Whether the fetch was ever pending says nothing: it may
    /// finish on other threads while this one is off the CPU.
    fn record_wait(&self, started: Instant) {
        let waited = started.elapsed();
        self.waits.add(1);
        self.waited_micros.add(waited.as_micros() as u64);
        crate::latency::WAIT.observe(waited.as_secs_f64());
    }
}

/// Why an object is being opened.
#[derive(Clone, Copy, PartialEq)]
pub enum OpenPurpose {
    /// A program has opened it to read it, which may be a loader's sample of a dataset.
    Sample,
    Other,
}

/// The read path of one volume. Every object that is given to it must be in that volume's store.
pub struct Reader {
    fetcher: Arc<Fetcher>,
    namespace: Arc<Namespace>,
    prefetcher: Arc<DatasetPrefetcher>,
    pub for_peers: BlockServer,
}

impl Reader {
    pub fn new(fetcher: Arc<Fetcher>, namespace: Arc<Namespace>) -> Arc<Self> {
        fetcher.record_store(&namespace.source.store);
        let prefetcher = DatasetPrefetcher::new(fetcher.clone(), namespace.clone());
        let for_peers = BlockServer::new(fetcher.clone(), namespace.clone());
        Arc::new(Self { fetcher, namespace, prefetcher, for_peers })
    }

    /// For work that does not count as a use.
    pub async fn cached_object(&self, object: Object) -> Arc<CachedObject> {
        CachedObject::for_work(object, &self.fetcher, &self.namespace).await
    }

    /// For a program's reads. It counts as one use, and sends no request.
    pub async fn open(&self, object: Object, purpose: OpenPurpose) -> OpenObject {
        let fetcher = &self.fetcher;
        let OpenedEntry { entry, was_prefetched } =
            fetcher.cache.open_for_reader(&object.address(), &object.version).await;
        let is_cold = object.version.size > 0 && !entry.has(BlockIndex(0));
        fetcher.stats().record_lookup(entry.missing_blocks() == 0);
        let is_followed = fetcher.announce_open(entry.key());
        let may_prefetch = purpose == OpenPurpose::Sample && fetcher.settings.prefetch && !is_followed;
        let shows_interest = may_prefetch && (was_prefetched || (is_cold && entry.is_cacheable()));
        let interest = if shows_interest { self.prefetcher.record_open(&object, is_cold) } else { None };
        let file = CachedObject::new(object, entry, fetcher.clone(), self.namespace.clone(), Requester::ThisNode);
        OpenObject::new(file, interest)
    }
}
