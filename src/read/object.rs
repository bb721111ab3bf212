//! One object version as one volume uses it: getting it onto the disk, checked, and showing the right to read it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::SetOnce;

use super::ReadStats;
use super::download_state::DownloadState;
use super::error::{ReadError, Result};
use super::fetcher::{FetchOptions, Fetcher};
use super::pattern::MAX_RUN_BLOCKS;
use super::sources::HELD_BACK_BLOCKS;
use crate::cache::{Admission, BLOCK_BYTES, Block, BlockIndex, Condition, Digest, EntryHandle, Pages, block_count};
use crate::clock::Timestamp;
use crate::group::wire::by_stripe;
use crate::namespace::{Namespace, Source};
use crate::runtime::{Blocking, OwnedTask, Pool};
use crate::store::{Object, Principal};

const MIN_PARALLEL_RUNS: usize = 32;
const PARALLEL_HASHED_RUNS: usize = 16;
/// A second round picks up damage, and blocks that somebody else fetched but did not store.
const CACHING_ROUNDS: usize = 3;

/// Who an object is fetched for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Requester {
    ThisNode,
    Peer,
}

/// An object version, with its entry in the cache.
///
/// The entry may hold bytes that another volume has fetched. So nothing that comes from it may reach a user before
/// `authorize` has succeeded. The methods here that return bytes or digests, or say that it is cached, call that.
pub struct CachedObject {
    pub object: Object,
    pub entry: EntryHandle,
    fetcher: Arc<Fetcher>,
    namespace: Arc<Namespace>,
    requester: Requester,
    is_authorized: AtomicBool,
    /// The disk did not take its latest block.
    is_bypassed: AtomicBool,
    /// Nobody wants its background fetches any more.
    abandonment: SetOnce<()>,
    /// Joined at once if somebody else could complete the object while this reads it, and else at the first fetch.
    download: OnceLock<Arc<DownloadState>>,
}

impl CachedObject {
    pub(super) fn new(
        object: Object,
        entry: EntryHandle,
        fetcher: Arc<Fetcher>,
        namespace: Arc<Namespace>,
        requester: Requester,
    ) -> Arc<Self> {
        debug_assert!(Arc::ptr_eq(&object.store, &namespace.source.store));
        let file = Arc::new(Self {
            // An empty object has no bytes to keep from anybody.
            is_authorized: (object.version.size == 0).into(),
            object,
            entry,
            fetcher,
            namespace,
            requester,
            is_bypassed: false.into(),
            abandonment: SetOnce::new(),
            download: OnceLock::new(),
        });
        if file.blocks() > HELD_BACK_BLOCKS && file.entry.missing_blocks() > 0 {
            file.download();
        }
        file
    }

    /// For this node's work that does not count as a use.
    pub(super) async fn for_work(object: Object, fetcher: &Arc<Fetcher>, namespace: &Arc<Namespace>) -> Arc<Self> {
        let entry = fetcher.cache.entry(&object).await;
        Self::new(object, entry, fetcher.clone(), namespace.clone(), Requester::ThisNode)
    }

    /// The object that the volume now has at `key`, if it can be found.
    pub(super) async fn in_same_volume(&self, key: String) -> Option<Arc<Self>> {
        let path = self.namespace.source.path(&key);
        let found = self.namespace.resolver.find(&path, Timestamp::now()).await.ok()?;
        let object = found.entry()?.object(&path)?;
        Some(Self::for_work(object, &self.fetcher, &self.namespace).await)
    }

    /// Whether the disk would take the rest of it without evicting anything.
    pub(super) fn fits_in_free_space(&self) -> bool {
        let fits = self.entry.missing_blocks() * BLOCK_BYTES <= self.fetcher.cache.free_bytes();
        fits && self.entry.is_cacheable() && !self.is_bypassed()
    }

    pub fn size(&self) -> u64 {
        self.object.version.size
    }

    pub fn blocks(&self) -> u64 {
        block_count(self.size())
    }

    pub fn bytes_of(&self, blocks: impl Iterator<Item = BlockIndex>) -> u64 {
        blocks.map(|index| index.len_in(self.size()) as u64).sum()
    }

    pub(super) fn principal(&self) -> Principal {
        self.object.store.principal()
    }

    pub(super) fn source(&self) -> &Source {
        &self.namespace.source
    }

    pub(super) fn fetcher(&self) -> &Arc<Fetcher> {
        &self.fetcher
    }

    pub(super) fn stats(&self) -> &ReadStats {
        self.fetcher.stats()
    }

    pub(super) fn download(&self) -> &DownloadState {
        self.download.get_or_init(|| self.fetcher.downloads.join(self.entry.key()))
    }

    /// Whether this node is likely to get all of it from the store. In a group, it gets only its own stripes there.
    pub(super) fn is_likely_to_come_whole(&self) -> bool {
        self.entry.is_cacheable() && !self.is_bypassed() && !self.fetcher.is_in_group()
    }

    pub(super) fn is_for_peer(&self) -> bool {
        self.requester == Requester::Peer
    }

    pub(super) fn is_bypassed(&self) -> bool {
        self.is_bypassed.load(Relaxed)
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.abandonment.initialized()
    }

    pub(super) async fn wait_until_abandoned(&self) {
        self.abandonment.wait().await;
    }

    pub(super) fn abandon(&self) {
        let _ = self.abandonment.set(());
    }

    /// Makes sure that the store lets this volume read this version. That costs nothing if the volume's credentials
    /// have ever fetched a block of the entry, and one request for one byte otherwise. A HEAD would not do: it can
    /// succeed for credentials that lack the object's encryption key.
    pub async fn authorize(&self) -> Result<()> {
        if self.is_authorized.load(Relaxed) {
            return Ok(());
        }
        let principal = self.principal();
        let is_known = self.entry.may_be_read_by(principal)
            || self.fetcher.uncached_readers.contains_key(&(self.entry.key(), principal));
        if !is_known {
            self.object.read(0..1).await?;
        }
        self.record_right_to_read().await;
        Ok(())
    }

    /// The store has just given this volume bytes of this version.
    pub(super) async fn record_right_to_read(&self) {
        if self.is_authorized.load(Relaxed) {
            return;
        }
        let principal = self.principal();
        if !self.entry.try_add_reader(principal) {
            Pool::Cache.run(|io| self.entry.add_reader(io, principal)).await;
        }
        self.is_authorized.store(true, Relaxed);
    }

    /// For a block that was fetched ahead of a reader. False if there is no memory for it.
    pub(super) fn keep_until_read(&self, block: &Block) -> bool {
        let memory = &self.fetcher.memory;
        let is_kept = memory.keep_unread(self.entry.key(), block);
        // Closing the file frees its blocks, and this one may have come after that.
        if self.is_abandoned() {
            memory.drop_unread(self.entry.key());
        }
        is_kept
    }

    /// Puts a block on the disk, or in memory if the disk does not take it.
    pub(super) async fn store_block(&self, block: Block, admission: Admission, pages: Pages) {
        let Fetcher { cache, memory, uncached_readers, .. } = &*self.fetcher;
        let is_on_disk = self.entry.is_cacheable()
            && Pool::Cache.run(|io| cache.insert_block(io, &self.entry, &block, admission, pages)).await;
        self.is_bypassed.store(!is_on_disk, Relaxed);
        if !is_on_disk {
            if self.is_authorized.load(Relaxed) {
                uncached_readers.insert((self.entry.key(), self.principal()), ());
            }
            memory.insert(self.entry.key(), block);
        }
    }

    /// The object does not match the store's own checksum. Neither the cache nor the kernel keeps any of it.
    pub(super) fn declare_corrupt(&self, io: &Blocking, error: ReadError) {
        self.download().set_corruption(error);
        self.fetcher.spoiled_in_group.insert(self.entry.key(), ());
        self.entry.discard(io);
        self.fetcher.memory.drop_unread(self.entry.key());
        if let Some(entry) = self.namespace.resolver.peek_blocking(io, &self.namespace.source.path(&self.object.key)) {
            self.namespace.kernel.drop_all_pages(entry.info.inode);
        }
    }

    pub(super) fn check_not_corrupt(&self) -> Result<()> {
        self.download.get().and_then(|download| download.corruption()).cloned().map_or(Ok(()), Err)
    }

    /// Fetches a range of blocks with several requests at once. It stops early, without an error, if the disk does not
    /// take them, or if `may_go_on` says so when it is given the next block. Dropping it cancels the requests.
    pub async fn fill(
        self: &Arc<Self>,
        blocks: Range<u64>,
        options: &FetchOptions,
        mut may_go_on: impl FnMut(u64) -> bool,
    ) -> Result<()> {
        // Under a bandwidth limit, long runs would come as bursts.
        let is_limited = options.limit.is_some() || self.object.store.limits.download.is_limited();
        let run_blocks = if is_limited { 1 } else { MAX_RUN_BLOCKS };
        self.is_bypassed.store(false, Relaxed);
        if blocks.end - blocks.start <= run_blocks {
            return if may_go_on(blocks.start) { self.fetcher.fetch_run(self, blocks, options).await } else { Ok(()) };
        }
        let mut runs = FuturesUnordered::<OwnedTask<Result<()>>>::new();
        for start in blocks.clone().step_by(run_blocks as usize) {
            while runs.len() >= self.fetcher.parallel_runs().max(MIN_PARALLEL_RUNS)
                && let Some(outcome) = runs.try_next().await?
            {
                outcome?;
            }
            if self.is_bypassed() || self.is_abandoned() || !may_go_on(start) {
                break;
            }
            let run = start..blocks.end.min(start + run_blocks);
            runs.push(self.source().tasks.spawn_owned(self.clone().fetch_run(run, options.clone())));
        }
        while let Some(outcome) = runs.try_next().await? {
            outcome?;
        }
        Ok(())
    }

    pub(super) async fn fetch_run(self: Arc<Self>, blocks: Range<u64>, options: FetchOptions) -> Result<()> {
        self.fetcher.fetch_run(&self, blocks, &options).await
    }

    /// Gets the whole file onto the disk, checked. False if the cache does not take it.
    pub async fn cache_whole(self: &Arc<Self>, options: &FetchOptions) -> Result<bool> {
        let mut options = options.clone();
        for _ in 0..CACHING_ROUNDS {
            if !self.entry.is_cacheable() {
                break;
            }
            self.fill(0..self.blocks(), &options, |_| true).await?;
            options.progress = None;
            if self.check_whole().await {
                self.authorize().await?;
                return Ok(true);
            }
        }
        Ok(self.blocks() == 0)
    }

    /// Like `cache_whole`, for blocks of one stripe that this node keeps for its group.
    pub async fn cache_range(self: &Arc<Self>, blocks: Range<u64>, options: &FetchOptions) -> Result<bool> {
        for _ in 0..CACHING_ROUNDS {
            self.fill(blocks.clone(), options, |_| true).await?;
            if self.check_range(blocks.clone()).await {
                self.authorize().await?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the blocks are on the disk and match their digests.
    pub async fn check_range(&self, blocks: Range<u64>) -> bool {
        let check = |io: &Blocking| {
            // This notices a complete file that has been changed or removed.
            self.entry.condition(io);
            self.entry.check(io, blocks)
        };
        self.run_check(check).await
    }

    /// Whether the whole file is on the disk and matches its digests.
    pub async fn check_whole(&self) -> bool {
        match self.condition().await {
            Condition::Incomplete => self.blocks() == 0,
            Condition::Checked => true,
            Condition::Unchecked => self.run_check(|io| self.entry.check_all(io)).await,
        }
    }

    pub(super) async fn condition(&self) -> Condition {
        if self.entry.missing_blocks() > 0 || self.blocks() == 0 {
            return Condition::Incomplete;
        }
        Pool::Cache.run(|io| self.entry.condition(io)).await
    }

    /// Runs a pass over the cached file, once there is a core for it.
    pub(super) async fn run_check(&self, check: impl FnOnce(&Blocking) -> bool) -> bool {
        let _permit = self.fetcher.budgets.checks.acquire().await;
        Pool::Cache.run(check).await
    }

    /// The digests of all blocks: those on record, and for the rest, those of a fresh download.
    pub async fn digests(self: &Arc<Self>, options: &FetchOptions) -> Result<Vec<Digest>> {
        let spawn = |run| self.source().tasks.spawn_owned(self.clone().digests_of_run(run, options.clone()));
        let runs = stream::iter(by_stripe(0..self.blocks())).map(spawn).buffered(PARALLEL_HASHED_RUNS);
        let digests = runs.map(|joined| joined?).try_concat().await?;
        self.authorize().await?;
        Ok(digests)
    }

    async fn digests_of_run(self: Arc<Self>, run: Range<u64>, options: FetchOptions) -> Result<Vec<Digest>> {
        let indexes = || run.clone().map(BlockIndex);
        let recorded = |io: &Blocking| indexes().map(|index| self.entry.digest(io, index)).collect::<Vec<_>>();
        if indexes().all(|index| self.entry.has(index))
            && let Some(digests) = Pool::Cache.run(recorded).await.into_iter().collect()
        {
            options.record_progress(self.bytes_of(indexes()));
            return Ok(digests);
        }
        let _memory = self.fetcher.budgets.hashing.acquire_many((run.end - run.start) as u32).await;
        self.fetcher.fetch_run(&self, run.clone(), &options).await?;
        let mut digests = Vec::new();
        for (index, recorded) in indexes().zip(Pool::Cache.run(recorded).await) {
            digests.push(match recorded {
                Some(digest) => digest,
                None => self.fetcher.block(&self, index).await?.digest(self.size()),
            });
        }
        Ok(digests)
    }
}
