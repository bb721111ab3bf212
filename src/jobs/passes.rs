//! The passes of a warm-up or a check over its files: count them, keep what is cached, work on each, and digest the tree.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::error::{FileError, JobFailure};
use super::pin_list::PinList;
use super::progress::JobProgress;
use super::select::{FileSelector, Selected, SelectedFile};
use super::spec::ListKind;
use crate::cache::{BLOCK_BYTES, Cache, CacheKey, Capacity, Hold, file_hash, footprint};
use crate::clock::Timestamp;
use crate::read::MAX_RUN_BLOCKS;
use crate::runtime::{Blocking, Pool, Task, spawn_owned};
use crate::snapshot::DatasetDigest;

/// Going to a pool costs more than asking the cache about a file does, so it is asked about up to this many at a time.
const FILES_PER_BATCH: usize = 1000;

/// The files that the first pass has counted, so that one that is selected twice is counted and worked on once.
///
/// It remembers up to `limit` files. Others are never known to be repeats.
pub struct PlannedFiles {
    is_pending: HashMap<CacheKey, bool>,
    limit: usize,
}

impl PlannedFiles {
    fn new(limit: usize) -> Self {
        Self { is_pending: HashMap::new(), limit }
    }

    /// False if the file has been counted before.
    fn add(&mut self, key: CacheKey) -> bool {
        if self.is_pending.contains_key(&key) {
            return false;
        }
        if self.is_pending.len() < self.limit {
            self.is_pending.insert(key, true);
        }
        true
    }

    /// False if the file has been taken before. One that has appeared since the first pass is worked on too.
    fn take(&mut self, key: CacheKey) -> bool {
        self.is_pending.get_mut(&key).is_none_or(std::mem::take)
    }
}

/// How much of the cache the files may take.
struct SpaceBudget {
    capacity: u64,
    /// `None` if there is no limit on them.
    inodes: Option<u64>,
    /// By the tree that each quota is for.
    quotas: HashMap<String, QuotaDemand>,
}

struct QuotaDemand {
    quota: u64,
    needed: u64,
}

impl SpaceBudget {
    fn new(unpinned: Capacity) -> Self {
        Self { capacity: unpinned.bytes, inodes: unpinned.files, quotas: HashMap::new() }
    }

    /// A file that is pinned already brings its space and its inode with it.
    fn record_pinned(&mut self, bytes: u64) {
        self.capacity += bytes;
        self.inodes = self.inodes.map(|inodes| inodes.saturating_add(1));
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
    /// The bound on how many files and pins it remembers.
    pub max_listed_files: usize,
    asked: Timestamp,
}

impl Passes {
    pub fn new(selector: FileSelector, cache: Arc<Cache>, progress: Arc<JobProgress>, max_listed_files: usize) -> Self {
        Self { selector, cache, progress, max_listed_files, asked: Timestamp::now() }
    }

    pub fn has_withheld(&self) -> bool {
        self.selector.has_withheld()
    }

    /// Fills in the report's totals and whether the files fit, and collects what to pin.
    pub async fn count(&self, pins: &mut PinList) -> Result<PlannedFiles, JobFailure> {
        let mut stream = self.selector.select(self.asked).await?;
        let mut planned = PlannedFiles::new(if self.selector.may_repeat() { self.max_listed_files } else { 0 });
        let mut budget = SpaceBudget::new(self.cache.unpinned_capacity());
        while let Some(batch) = stream.next_batch(FILES_PER_BATCH).await? {
            let count_batch = |io: &Blocking| {
                for selected in batch {
                    pins.record(&selected)?;
                    match selected {
                        Selected::File(file) => self.count_file(io, &file, &mut planned, &mut budget),
                        Selected::Problem(problem) => self.progress.record_problem(problem),
                        Selected::Root(_) | Selected::Folder(_) => {}
                    }
                }
                Ok::<(), JobFailure>(())
            };
            Pool::Cache.run(count_batch).await?;
        }
        self.progress.update(|report| {
            report.available_bytes = budget.available(report.needed_bytes);
            report.available_inodes = budget.inodes;
            report.fits = report.needed_bytes <= report.available_bytes && !report.lacks_inodes();
        });
        Ok(planned)
    }

    fn count_file(&self, io: &Blocking, file: &SelectedFile, planned: &mut PlannedFiles, budget: &mut SpaceBudget) {
        let key = file.cache_key();
        if !planned.add(key) {
            return;
        }
        let size = file.size();
        let address = file.object.address();
        let residency = self.cache.residency(io, &address, &file.object.version);
        let cached_bytes = residency.map_or(0, |residency| residency.bytes);
        if residency.is_some_and(|residency| residency.pinned) {
            budget.record_pinned(footprint(cached_bytes));
        }
        if let Some((tree, quota)) = self.cache.quota_over(&address) {
            budget.record_under_quota(&tree, quota, footprint(size));
        }
        self.progress.update(|report| {
            report.record_file(size);
            report.already_cached_bytes += cached_bytes;
            report.needed_bytes = report.needed_bytes.saturating_add(footprint(size));
            report.needed_inodes += u64::from(size > 0);
            report.requests += (size - cached_bytes).div_ceil(MAX_RUN_BLOCKS * BLOCK_BYTES);
        });
    }

    /// Keeps whatever is cached of the files for as long as `hold` lasts.
    pub async fn keep_cached(&self, hold: &Hold) -> Result<(), JobFailure> {
        let mut stream = self.selector.select(self.asked).await?;
        while let Some(batch) = stream.next_batch(FILES_PER_BATCH).await? {
            let keep_batch = |io: &Blocking| {
                for selected in batch {
                    let Selected::File(SelectedFile { object, .. }) = selected else { continue };
                    hold.keep_any(&self.cache.entry_at(io, &object.address(), &object.version).claim());
                }
            };
            Pool::Cache.run(keep_batch).await;
        }
        Ok(())
    }

    /// Runs `work` on each file in a task of its own. The first error cancels the rest.
    pub async fn work_through<F>(
        &self,
        mut planned: PlannedFiles,
        parallelism: usize,
        work: impl Fn(SelectedFile) -> F,
    ) -> Result<(), JobFailure>
    where
        F: Future<Output = Result<(), JobFailure>> + Send + 'static,
    {
        let mut stream = self.selector.select(self.asked).await?;
        let mut stream_has_ended = false;
        // The first pass has reported its own.
        let mut problems_to_skip = self.progress.problem_count();
        let mut tasks = FuturesUnordered::<Task<F::Output>>::new();
        loop {
            tokio::select! {
                biased;
                Some(outcome) = tasks.next() => outcome??,
                selected = stream.next(), if !stream_has_ended && tasks.len() < parallelism => match selected? {
                    Some(Selected::File(file)) if planned.take(file.cache_key()) => tasks.push(spawn_owned(work(file))),
                    Some(Selected::Problem(_)) if problems_to_skip > 0 => problems_to_skip -= 1,
                    Some(Selected::Problem(problem)) => self.progress.record_problem(problem),
                    Some(Selected::File(_) | Selected::Root(_) | Selected::Folder(_)) => {}
                    None => stream_has_ended = true,
                },
                else => return Ok(()),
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
        let entry = self.cache.entry_at(io, &file.object.address(), &file.object.version);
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
    fn only_as_many_files_as_the_limit_are_remembered() {
        let mut planned = PlannedFiles::new(2);
        assert_eq!(["a", "b", "c", "b", "c"].map(|name| planned.add(key(name))), [true, true, true, false, true]);
    }

    #[test]
    fn a_quota_limits_the_space_only_once_it_is_exceeded() {
        let mut budget = SpaceBudget::new(Capacity { bytes: 90, files: None });
        budget.record_pinned(10);
        budget.record_under_quota("a", 20, 15);
        budget.record_under_quota("b", 20, 15);
        assert_eq!(budget.available(30), 100);
        budget.record_under_quota("a", 20, 15);
        assert_eq!(budget.available(45), 35);
    }
}
