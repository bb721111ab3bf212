//! `verify`: hash what is cached again, and compare it with the store or a snapshot if asked.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::repair::damaged_among;
use super::report::State;
use super::select::{DIFFERS, Selected, Wanted};
use super::{Job, Jobs};
use crate::cache::{Admission, BLOCK_BYTES, BlockIndex, CacheKey, Condition, Digest, file_hash};
use crate::clock::Timestamp;
use crate::read::{CachedObject, FetchOptions, MAX_RUN_BLOCKS, Priority};
use crate::runtime::legacy_blocking;
use crate::store::{LINK_SUFFIX, Object, StoreError};

const BLOCKS_PER_TASK: usize = 32;
const FILES_PER_TASK: usize = 64;
const PARALLEL_COMPARISONS: usize = 32;
const CUT_FROM_EXPORT: &str = "its export is no longer the cached file; release that, and export it again";

struct Verifier {
    jobs: Arc<Jobs>,
    job: Arc<Job>,
    cores: Arc<Semaphore>,
    downloads: Semaphore,
}

impl Jobs {
    pub(super) async fn verify(self: &Arc<Self>, job: &Arc<Job>) -> Result<(), String> {
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        let verifier = Arc::new(Verifier {
            jobs: self.clone(),
            job: job.clone(),
            cores: Semaphore::new(cores).into(),
            downloads: Semaphore::new(PARALLEL_COMPARISONS),
        });
        let (mut selection, mut tasks, mut items) = (self.select(job, Timestamp::now())?, JoinSet::new(), Vec::new());
        let needs_store = job.spec.compares_with_store || job.spec.list_is_snapshot;
        let (per_task, max_tasks) =
            if needs_store { (1, self.reader.parallelism()) } else { (FILES_PER_TASK, 2 * cores) };
        job.report.lock().state = State::Running;
        while selection.items.recv_many(&mut items, per_task).await > 0 {
            let files: Vec<Wanted> = items.drain(..).filter_map(|selected| verifier.take_in(selected)).collect();
            let verifier = verifier.clone();
            tasks.spawn(async move { verifier.verify(files).await });
            if tasks.len() >= max_tasks {
                tasks.join_next().await.transpose().map_err(|error| error.to_string())?;
            }
        }
        while tasks.join_next().await.transpose().map_err(|error| error.to_string())?.is_some() {}
        self.namespace.kernel_caught_up().await;
        selection.finish().await
    }
}

impl Verifier {
    fn take_in(&self, selected: Selected) -> Option<Wanted> {
        if let Selected::Problem(problem) = selected {
            self.job.report.lock().note(problem);
            return None;
        }
        let wanted = selected.file()?;
        let cached = self.jobs.cache.residency(CacheKey::of(&wanted.object)).map(|it| it.bytes);
        let mut report = self.job.report.lock();
        (report.files, report.bytes) = (report.files + 1, report.bytes + cached.unwrap_or(0));
        (cached.is_some() || wanted.expected.is_some() || self.must_be_linked(&wanted.object)).then_some(wanted)
    }

    async fn verify(self: Arc<Self>, files: Vec<Wanted>) {
        // Small files are hashed many to a turn, and large ones by several cores at once.
        let turn = self.cores.acquire().await;
        let look = |wanted: Wanted| {
            let file = self.jobs.reader.cached_object(wanted.object.clone());
            let blocks = file.entry.blocks_with_digests();
            // This notices a file that has been replaced since it was opened.
            let is_gone = file.entry.missing_blocks() == 0 && file.entry.condition() == Condition::Incomplete;
            let damaged = if is_gone {
                Some(blocks.clone())
            } else {
                (blocks.len() <= BLOCKS_PER_TASK)
                    .then(|| damaged_among(&file.entry, &blocks, |bytes| self.job.done_bytes.add(bytes)))
            };
            (wanted, file, blocks, damaged)
        };
        let looked: Vec<_> = legacy_blocking(|| files.into_iter().map(look).collect());
        drop(turn);
        for (wanted, file, blocks, damaged) in looked {
            let damaged = match damaged {
                Some(damaged) => damaged,
                None => self.hash_in_parallel(&file, &blocks).await,
            };
            match self.judge(&wanted, &file, blocks, damaged).await {
                Ok(()) => self.job.report.lock().done_files += 1,
                Err(reason) => self.job.report.lock().note(wanted.problem(reason)),
            }
        }
    }

    async fn hash_in_parallel(&self, file: &Arc<CachedObject>, blocks: &[BlockIndex]) -> Vec<BlockIndex> {
        let mut tasks = JoinSet::new();
        for blocks in blocks.chunks(BLOCKS_PER_TASK).map(<[_]>::to_vec) {
            let (file, job, turn) = (file.clone(), self.job.clone(), self.cores.clone().acquire_owned().await);
            tasks.spawn_blocking(move || {
                (damaged_among(&file.entry, &blocks, |bytes| job.done_bytes.add(bytes)), turn).0
            });
        }
        let mut damaged = tasks.join_all().await.concat();
        damaged.sort();
        damaged
    }

    async fn judge(
        &self,
        wanted: &Wanted,
        file: &Arc<CachedObject>,
        blocks: Vec<BlockIndex>,
        mut damaged: Vec<BlockIndex>,
    ) -> Result<(), String> {
        let (spec, mut what) =
            (&self.job.spec, format!("{} of its {} cached blocks failed the check", damaged.len(), blocks.len()));
        let agrees = if spec.compares_with_store {
            self.agrees_with_store(file, &blocks, wanted.recorded_version_id().as_deref()).await
        } else {
            Ok(true)
        };
        if agrees == Ok(false) {
            file.entry.discard();
            (damaged, what) = (blocks, "the cached copy differs from the store's object".into());
        }
        if !damaged.is_empty() {
            self.job.report.lock().damaged_blocks += damaged.len() as u64;
            self.jobs.namespace.drop_pages(&file.object.address());
            if !spec.repair {
                return Err(format!("{what}; they will be fetched again when read, or with --repair"));
            }
            self.jobs
                .repair(file, wanted.place.in_mount(), &damaged, spec.job.clone())
                .await
                .map_err(|why| format!("{what}, and it cannot be repaired: {why}"))?;
            self.job.report.lock().repaired_files += 1;
            return Err(format!(
                "{what}; repaired{}",
                if self.is_cut_from_export(file) { format!(", but {CUT_FROM_EXPORT}") } else { String::new() }
            ));
        }
        if self.is_cut_from_export(file) {
            return Err(CUT_FROM_EXPORT.into());
        }
        agrees.map_err(|error| format!("cannot compare it with the store: {error}"))?;
        let Some(expected) = wanted.expected else { return Ok(()) };
        let digests = self
            .jobs
            .reader
            .digests(file, &FetchOptions::new(Priority::Warm, Admission::Prefetch))
            .await
            .map_err(|error| error.to_string())?;
        if file_hash(&digests) == expected { Ok(()) } else { Err(DIFFERS.into()) }
    }

    fn is_cut_from_export(&self, file: &CachedObject) -> bool {
        let is_linked =
            || file.entry.path().and_then(|path| path.metadata().ok()).is_some_and(|metadata| metadata.nlink() > 1);
        self.must_be_linked(&file.object) && !is_linked()
    }

    fn must_be_linked(&self, object: &Object) -> bool {
        self.jobs.cache.pins.is_exported(&object.address())
            && object.version.size > 0
            && !object.key.ends_with(LINK_SUFFIX)
    }

    async fn agrees_with_store(
        &self,
        file: &CachedObject,
        blocks: &[BlockIndex],
        version_id: Option<&str>,
    ) -> Result<bool, StoreError> {
        let size = file.object.version.size;
        let runs = blocks
            .chunk_by(|block, next| block.0 + 1 == next.0)
            .flat_map(|run| run.chunks(MAX_RUN_BLOCKS as usize))
            .map(<[_]>::to_vec)
            .collect::<Vec<_>>();
        let compare = |run: Vec<BlockIndex>| async move {
            let (_turn, bytes) = (
                self.downloads.acquire().await,
                run[0].start()..size.min(run[0].start() + run.len() as u64 * BLOCK_BYTES),
            );
            file.object.store.limits.download.take_when_idle(bytes.end - bytes.start).await;
            let (mut download, mut agrees) = (file.object.download(bytes).of_version(version_id), true);
            for index in run {
                let theirs = Digest::of(&download.read(index.len_in(size)).await?, index, size);
                agrees &= file.entry.digest(index).is_none_or(|ours| ours == theirs);
            }
            Ok(agrees)
        };
        stream::iter(runs).map(compare).buffer_unordered(8).try_all(std::future::ready).await
    }
}
