//! `verify`: hash what is cached again, and compare it with the store or a snapshot if asked.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Semaphore;

use super::error::{Damage, FileError, JobFailure};
use super::progress::JobProgress;
use super::repair::{Repairer, find_damaged};
use super::select::{FileSelector, Selected, SelectedFile};
use super::spec::VerifySpec;
use crate::cache::{Admission, BLOCK_BYTES, BlockIndex, Cache, Condition, Digest, file_hash};
use crate::clock::{Instant, Timestamp};
use crate::read::{CachedObject, FetchOptions, MAX_RUN_BLOCKS, Priority};
use crate::runtime::{Blocking, Panicked, Pool, spawn_owned};
use crate::store::{LINK_SUFFIX, Object, StoreError};
use crate::volume::Volumes;

const BLOCKS_PER_TASK: usize = 32;
const FILES_PER_TASK: usize = 64;
const PARALLEL_COMPARISONS: usize = 32;
const PARALLEL_COMPARISONS_PER_FILE: usize = 8;

/// A file whose cached blocks have been listed.
struct InspectedFile {
    file: SelectedFile,
    cached: Arc<CachedObject>,
    blocks: Vec<BlockIndex>,
    /// `None` if the file is too large for one task, and so is still to be hashed.
    damaged: Option<Vec<BlockIndex>>,
}

/// Small files are hashed many to a task, and large ones by several tasks at once. A task hashes only while it has a
/// permit of `cores`, and never waits for a second one.
pub struct Verifier {
    spec: VerifySpec,
    selector: FileSelector,
    repairer: Repairer,
    volumes: Arc<Volumes>,
    cache: Arc<Cache>,
    progress: Arc<JobProgress>,
    core_count: usize,
    cores: Arc<Semaphore>,
    downloads: Semaphore,
}

impl Verifier {
    pub fn new(
        spec: VerifySpec,
        selector: FileSelector,
        repairer: Repairer,
        volumes: Arc<Volumes>,
        progress: Arc<JobProgress>,
    ) -> Arc<Self> {
        let cache = volumes.node().cache.clone();
        let core_count = std::thread::available_parallelism().map_or(2, usize::from);
        let cores = Arc::new(Semaphore::new(core_count));
        let downloads = Semaphore::new(PARALLEL_COMPARISONS);
        Arc::new(Self { spec, selector, repairer, volumes, cache, progress, core_count, cores, downloads })
    }

    pub async fn run(self: Arc<Self>) -> Result<(), JobFailure> {
        // A task takes its files one after another, so files that wait for the store get a task each.
        let needs_store = self.spec.compares_with_store || self.spec.files.is_snapshot();
        let files_per_task = if needs_store { 1 } else { FILES_PER_TASK };
        let max_tasks = if needs_store { self.volumes.node().fetcher.parallelism() } else { 2 * self.core_count };

        let mut stream = self.selector.select(Timestamp::now()).await?;
        let mut tasks = FuturesUnordered::new();
        self.progress.set_running();
        while let Some(batch) = stream.next_batch(files_per_task).await? {
            let mut files = Vec::new();
            for selected in batch {
                match selected {
                    Selected::File(file) => files.push(file),
                    Selected::Problem(problem) => self.progress.record_problem(problem),
                    Selected::Root(_) | Selected::Folder(_) => {}
                }
            }
            tasks.push(spawn_owned(self.clone().verify_files(files)));
            if tasks.len() >= max_tasks
                && let Some(outcome) = tasks.next().await
            {
                outcome??;
            }
        }
        while let Some(outcome) = tasks.next().await {
            outcome??;
        }
        self.volumes.kernel().caught_up().await;
        Ok(())
    }

    async fn verify_files(self: Arc<Self>, files: Vec<SelectedFile>) -> Result<(), Panicked> {
        for InspectedFile { file, cached, blocks, damaged } in self.inspect_files(files).await {
            let damaged = match damaged {
                Some(damaged) => damaged,
                None => self.hash_in_parallel(&cached, &blocks).await?,
            };
            match self.conclude(&file, &cached, &blocks, &damaged).await {
                Ok(()) => self.progress.record_done_file(),
                Err(error) => self.progress.record_problem(file.problem(error)),
            }
        }
        Ok(())
    }

    async fn inspect_files(&self, files: Vec<SelectedFile>) -> Vec<InspectedFile> {
        let _core = self.cores.acquire().await;
        let mut opened = Vec::new();
        for file in Pool::Background.run(|io| self.count_files(io, files)).await {
            let cached = file.cached().await;
            opened.push((file, cached));
        }
        Pool::Background
            .run(|io| opened.into_iter().map(|(file, cached)| self.inspect(io, file, cached)).collect())
            .await
    }

    /// Counts all the files, and returns those of which there is anything to verify.
    fn count_files(&self, io: &Blocking, files: Vec<SelectedFile>) -> Vec<SelectedFile> {
        let mut to_verify = Vec::new();
        for file in files {
            let residency = self.cache.residency(io, &file.object.address(), &file.object.version);
            self.progress.record_file(residency.map_or(0, |residency| residency.bytes));
            if residency.is_some() || file.expected_hash.is_some() || self.must_be_linked(&file.object) {
                to_verify.push(file);
            }
        }
        to_verify
    }

    fn inspect(&self, io: &Blocking, file: SelectedFile, cached: Arc<CachedObject>) -> InspectedFile {
        let entry = &cached.entry;
        let blocks = entry.blocks_with_digests(io);
        // This notices a cache file that has been replaced since it was opened.
        let is_gone = entry.missing_blocks() == 0 && entry.condition(io) == Condition::Incomplete;
        let damaged = if is_gone {
            Some(blocks.clone())
        } else if blocks.len() <= BLOCKS_PER_TASK {
            Some(find_damaged(io, entry, &blocks, self.progress.done_bytes()))
        } else {
            None
        };
        InspectedFile { file, cached, blocks, damaged }
    }

    /// Returns the damaged blocks, in order.
    async fn hash_in_parallel(
        &self,
        cached: &Arc<CachedObject>,
        blocks: &[BlockIndex],
    ) -> Result<Vec<BlockIndex>, Panicked> {
        let mut tasks = Vec::new();
        for blocks in blocks.chunks(BLOCKS_PER_TASK) {
            let core = self.cores.clone().acquire_owned().await;
            let blocks = blocks.to_vec();
            let cached = cached.clone();
            let done_bytes = self.progress.done_bytes().clone();
            tasks.push(spawn_owned(async move {
                let _core = core;
                Pool::Background.run(|io| find_damaged(io, &cached.entry, &blocks, &done_bytes)).await
            }));
        }
        let mut damaged = Vec::new();
        for task in tasks {
            damaged.extend(task.await?);
        }
        Ok(damaged)
    }

    /// Does the rest of the checks on a file that has been hashed. Damage is reported before any other finding.
    async fn conclude(
        &self,
        file: &SelectedFile,
        cached: &Arc<CachedObject>,
        blocks: &[BlockIndex],
        damaged: &[BlockIndex],
    ) -> Result<(), FileError> {
        let agrees =
            if self.spec.compares_with_store { self.agrees_with_store(file, cached, blocks).await } else { Ok(true) };
        if matches!(agrees, Ok(false)) {
            Pool::Background.run(|io| cached.entry.discard(io)).await;
            return Err(self.handle_damage(file, cached, blocks, Damage::DiffersFromStore).await);
        }
        if !damaged.is_empty() {
            let damage = Damage::Blocks { failed: damaged.len(), cached: blocks.len() };
            return Err(self.handle_damage(file, cached, damaged, damage).await);
        }
        if self.is_cut_from_export(cached).await {
            return Err(FileError::CutFromExport);
        }
        agrees.map_err(FileError::NotCompared)?;
        if let Some(expected) = file.expected_hash {
            let digests = cached.digests(&FetchOptions::new(Priority::Warm, Admission::Prefetch)).await?;
            if file_hash(&digests) != expected {
                return Err(FileError::DiffersFromSnapshot);
            }
        }
        Ok(())
    }

    /// Repairs the blocks if asked to. The file is a problem in the report even then.
    async fn handle_damage(
        &self,
        file: &SelectedFile,
        cached: &Arc<CachedObject>,
        blocks: &[BlockIndex],
        damage: Damage,
    ) -> FileError {
        self.progress.update(|report| report.damaged_blocks += blocks.len() as u64);
        self.volumes.drop_pages(&cached.object.address()).await;
        if !self.spec.repair {
            let is_linked = self.must_be_linked(&cached.object);
            return if is_linked { FileError::DamagedWhileLinked(damage) } else { FileError::Damaged(damage) };
        }
        if let Err(cause) = self.repairer.repair(cached, file.path.in_mount(), blocks).await {
            return FileError::Unrepairable { damage, cause: Box::new(cause) };
        }
        self.progress.update(|report| report.repaired_files += 1);
        if self.is_cut_from_export(cached).await {
            FileError::RepairedButCutFromExport(damage)
        } else {
            FileError::Repaired(damage)
        }
    }

    /// Whether an export or a native pin should hold a hard link to the object's cache file.
    fn must_be_linked(&self, object: &Object) -> bool {
        self.cache.pins().is_linked(&object.address()) && object.version.size > 0 && !object.key.ends_with(LINK_SUFFIX)
    }

    async fn is_cut_from_export(&self, cached: &CachedObject) -> bool {
        if !self.must_be_linked(&cached.object) {
            return false;
        }
        let Some(path) = cached.entry.path() else { return true };
        let metadata = Pool::Background.run(|io| io.run(|| path.metadata())).await;
        !metadata.is_ok_and(|metadata| metadata.nlink() > 1)
    }

    async fn agrees_with_store(
        &self,
        file: &SelectedFile,
        cached: &CachedObject,
        blocks: &[BlockIndex],
    ) -> Result<bool, StoreError> {
        let version_id = file.recorded_version_id().await;
        let mut runs = download_runs(blocks).into_iter();
        let mut comparisons = FuturesUnordered::new();
        loop {
            while comparisons.len() < PARALLEL_COMPARISONS_PER_FILE
                && let Some(run) = runs.next()
            {
                comparisons.push(self.run_agrees_with_store(cached, run, version_id.as_deref()));
            }
            match comparisons.next().await {
                None => return Ok(true),
                Some(Ok(true)) => {}
                Some(differs_or_failed) => return differs_or_failed,
            }
        }
    }

    async fn run_agrees_with_store(
        &self,
        cached: &CachedObject,
        run: &[BlockIndex],
        version_id: Option<&str>,
    ) -> Result<bool, StoreError> {
        let _permit = self.downloads.acquire().await;
        let size = cached.object.version.size;
        let start = run[0].start();
        let end = size.min(start + run.len() as u64 * BLOCK_BYTES);
        let user = self.spec.files.user.as_ref().map_or(0, |user| user.uid);
        cached.object.store.limits.download.take_when_idle(user, end - start).await;
        let started = Instant::now();
        let mut download = cached.object.download(start..end).of_version(version_id);
        let mut in_store = Vec::new();
        while let Some(&index) = run.get(in_store.len()) {
            match download.read(index.len_in(size)).await {
                Ok(bytes) => in_store.push(Digest::of(&bytes, index, size)),
                Err(error) if cached.object.store.wait_out(&error, started).await => {
                    download = cached.object.download(index.start()..end).of_version(version_id);
                }
                Err(error) => return Err(error),
            }
        }
        let all_agree = |io: &Blocking| {
            let mut pairs = run.iter().zip(in_store);
            pairs.all(|(&index, theirs)| cached.entry.digest(io, index).is_none_or(|ours| ours == theirs))
        };
        Ok(Pool::Background.run(all_agree).await)
    }
}

/// Cuts blocks into runs of adjacent ones, each short enough for one request.
fn download_runs(blocks: &[BlockIndex]) -> Vec<&[BlockIndex]> {
    let adjacent = blocks.chunk_by(|block, next| block.0 + 1 == next.0);
    adjacent.flat_map(|run| run.chunks(MAX_RUN_BLOCKS as usize)).collect()
}
