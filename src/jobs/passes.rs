//! The three passes of a warm-up or a check over its files: count them, work on each, and digest the tree.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::error::{FileError, JobFailure};
use super::pin_list::PinList;
use super::progress::JobProgress;
use super::select::{FileSelector, Selected, SelectedFile};
use super::spec::ListKind;
use crate::cache::{BLOCK_BYTES, Cache, CacheKey, EvictionGuard, file_hash, footprint};
use crate::clock::Timestamp;
use crate::read::MAX_RUN_BLOCKS;
use crate::runtime::{Blocking, Pool, Task, spawn_owned};
use crate::snapshot::DatasetDigest;

/// Going to a pool costs more than asking the cache about a file does, so it is asked about up to this many at a time.
const FILES_PER_BATCH: usize = 1000;

/// The files that the first pass has counted, so that one that is selected twice is counted and worked on once.
///
/// It remembers one file more than the cache's limit on files, and no more. Others are never known to be repeats.
pub struct PlannedFiles {
    is_pending: HashMap<CacheKey, bool>,
    limit: usize,
}

impl PlannedFiles {
    fn new(limit: usize) -> Self {
        Self { is_pending: HashMap::new(), limit }
    }

    fn is_over_limit(&self) -> bool {
        self.is_pending.len() > self.limit
    }

    /// False if the file has been counted before.
    fn add(&mut self, key: CacheKey) -> bool {
        if self.is_pending.contains_key(&key) {
            return false;
        }
        if !self.is_over_limit() {
            self.is_pending.insert(key, true);
        }
        true
    }

    /// False if the file has been taken before. One that has appeared since the first pass is worked on too.
    fn take(&mut self, key: CacheKey) -> bool {
        self.is_pending.get_mut(&key).is_none_or(std::mem::take)
    }

    /// In an order that is the same in every run, as the simulation needs.
    pub fn keys(&self) -> Vec<CacheKey> {
        let mut keys: Vec<CacheKey> = self.is_pending.keys().copied().collect();
        keys.sort_unstable_by_key(|key| key.spread());
        keys
    }
}

/// How much of the cache the files may take.
struct SpaceBudget {
    capacity: u64,
    /// By the tree that each quota is for.
    quotas: HashMap<String, QuotaDemand>,
}

struct QuotaDemand {
    quota: u64,
    needed: u64,
}

impl SpaceBudget {
    fn new(unpinned_capacity: u64) -> Self {
        Self { capacity: unpinned_capacity, quotas: HashMap::new() }
    }

    /// A file that is pinned already brings its space with it.
    fn record_pinned(&mut self, bytes: u64) {
        self.capacity += bytes;
    }

    fn record_under_quota(&mut self, tree: &str, quota: u64, bytes: u64) {
        let demand = self.quotas.entry(tree.to_owned()).or_insert(QuotaDemand { quota, needed: 0 });
        demand.needed = demand.needed.saturating_add(bytes);
    }

    /// What the cache can give to files that need `needed` in all.
    fn available(&self, needed: u64) -> u64 {
        let excesses = self.quotas.values().map(|demand| demand.needed.saturating_sub(demand.quota));
        match excesses.fold(0, u64::saturating_add) {
            0 => self.capacity,
            excess => self.capacity.min(needed.saturating_sub(excess)),
        }
    }
}

/// Every pass accepts the listings that were valid when this was made, so only the first one costs requests.
pub struct Passes {
    selector: FileSelector,
    cache: Arc<Cache>,
    progress: Arc<JobProgress>,
    asked: Timestamp,
}

impl Passes {
    pub fn new(selector: FileSelector, cache: Arc<Cache>, progress: Arc<JobProgress>) -> Self {
        Self { selector, cache, progress, asked: Timestamp::now() }
    }

    /// Fills in the report's totals and whether the files fit, and collects what to pin.
    pub async fn count(&self, pins: &mut PinList) -> Result<PlannedFiles, JobFailure> {
        let mut stream = self.selector.select(self.asked).await?;
        let mut planned = PlannedFiles::new(self.cache.max_files());
        let mut budget = SpaceBudget::new(self.cache.unpinned_capacity().await);
        while let Some(selected) = stream.next().await? {
            pins.record(&selected)?;
            match selected {
                Selected::File(file) => self.count_file(&file, &mut planned, &mut budget).await,
                Selected::Problem(problem) => self.progress.record_problem(problem),
                Selected::Root(_) | Selected::Folder(_) => {}
            }
        }
        self.progress.update(|report| {
            report.available_bytes = budget.available(report.needed_bytes);
            report.fits = report.needed_bytes <= report.available_bytes && !planned.is_over_limit();
        });
        Ok(planned)
    }

    async fn count_file(&self, file: &SelectedFile, planned: &mut PlannedFiles, budget: &mut SpaceBudget) {
        let key = file.cache_key();
        if !planned.add(key) {
            return;
        }
        let size = file.size();
        let residency = self.cache.residency(key).await;
        let cached_bytes = residency.map_or(0, |residency| residency.bytes);
        if residency.is_some_and(|residency| residency.pinned) {
            budget.record_pinned(footprint(cached_bytes));
        }
        if let Some((tree, quota)) = self.cache.quota_over(&file.object) {
            budget.record_under_quota(tree, quota, footprint(size));
        }
        self.progress.update(|report| {
            report.record_file(size);
            report.already_cached_bytes += cached_bytes;
            report.needed_bytes = report.needed_bytes.saturating_add(footprint(size));
            report.requests += (size - cached_bytes).div_ceil(MAX_RUN_BLOCKS * BLOCK_BYTES);
        });
    }

    /// Runs `work` on each file in a task of its own, and returns the guards that those tasks give. The first error
    /// cancels the rest.
    pub async fn work_through<F>(
        &self,
        mut planned: PlannedFiles,
        parallelism: usize,
        work: impl Fn(SelectedFile) -> F,
    ) -> Result<Vec<EvictionGuard>, JobFailure>
    where
        F: Future<Output = Result<Option<EvictionGuard>, JobFailure>> + Send + 'static,
    {
        let mut stream = self.selector.select(self.asked).await?;
        let mut stream_has_ended = false;
        // The first pass has reported its own.
        let mut problems_to_skip = self.progress.problem_count();
        let mut tasks = FuturesUnordered::<Task<F::Output>>::new();
        let mut guards = Vec::new();
        loop {
            tokio::select! {
                biased;
                Some(outcome) = tasks.next() => {
                    if let Some(guard) = outcome?? {
                        guards.push(guard);
                    }
                }
                selected = stream.next(), if !stream_has_ended && tasks.len() < parallelism => match selected? {
                    Some(Selected::File(file)) if planned.take(file.cache_key()) => tasks.push(spawn_owned(work(file))),
                    Some(Selected::Problem(_)) if problems_to_skip > 0 => problems_to_skip -= 1,
                    Some(Selected::Problem(problem)) => self.progress.record_problem(problem),
                    Some(Selected::File(_) | Selected::Root(_) | Selected::Folder(_)) => {}
                    None => stream_has_ended = true,
                },
                else => return Ok(guards),
            }
        }
    }

    /// Puts the digest of the cached tree in the report, and holds each file to the snapshot's digest if there is one.
    pub async fn digest(&self) -> Result<(), JobFailure> {
        let files = self.selector.files();
        // Several trees, or a list of paths, have no order to be digested in.
        let has_order = files.paths.len() <= 1 && files.list != Some(ListKind::Paths);
        if !has_order || (self.progress.problem_count() > 0 && !files.is_snapshot()) {
            return Ok(());
        }
        let mut stream = self.selector.select(self.asked).await?;
        let mut digest = DatasetDigest::default();
        let mut is_whole = true;
        while let Some(batch) = stream.next_batch(FILES_PER_BATCH).await? {
            let digest_batch = |io: &Blocking| {
                for selected in batch {
                    let Selected::File(file) = selected else { continue };
                    let Some(hash) = self.cached_hash(io, &file) else {
                        is_whole = false;
                        continue;
                    };
                    digest.add(&file.key_from(files.base()), file.size(), &hash);
                    if file.expected_hash.is_some_and(|expected| expected != hash) {
                        self.progress.update(|report| {
                            report.done_files = report.done_files.saturating_sub(1);
                            report.record_problem(file.problem(FileError::DiffersFromSnapshot));
                        });
                    }
                }
            };
            Pool::Cache.run(digest_batch).await;
        }
        if is_whole {
            self.progress.update(|report| report.digest = Some(digest.hex()));
        }
        Ok(())
    }

    /// `None` unless all of the file is cached, and its volume may read it.
    fn cached_hash(&self, io: &Blocking, file: &SelectedFile) -> Option<blake3::Hash> {
        if file.size() == 0 {
            return Some(file_hash(&[]));
        }
        let entry = self.cache.entry_at(io, file.object.address(), &file.object.version);
        entry.digests(io).filter(|_| file.may_read(&entry)).map(|digests| file_hash(&digests))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::ObjectVersion;

    fn key(address: &str) -> CacheKey {
        CacheKey::new(address, &ObjectVersion::default())
    }

    #[test]
    fn a_file_that_is_selected_twice_is_counted_and_worked_on_once() {
        let mut planned = PlannedFiles::new(10);
        assert_eq!(["a", "b", "a"].map(|name| planned.add(key(name))), [true, true, false]);
        assert_eq!(["a", "new", "a", "b"].map(|name| planned.take(key(name))), [true, true, false, true]);
    }

    #[test]
    fn too_many_files_are_noticed_in_bounded_memory() {
        let mut planned = PlannedFiles::new(2);
        let mut is_over_limit_after = |name| planned.add(key(name)) && planned.is_over_limit();
        assert_eq!(["a", "b", "c", "d"].map(&mut is_over_limit_after), [false, false, true, true]);
        assert_eq!(planned.keys().len(), 3);
    }

    #[test]
    fn a_quota_limits_the_space_only_once_it_is_exceeded() {
        let mut budget = SpaceBudget::new(90);
        budget.record_pinned(10);
        budget.record_under_quota("a", 20, 15);
        budget.record_under_quota("b", 20, 15);
        assert_eq!(budget.available(30), 100);
        budget.record_under_quota("a", 20, 15);
        assert_eq!(budget.available(45), 35);
    }
}
