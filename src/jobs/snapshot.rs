//! `snapshot`: hash a tree, and write its manifest for the command to pick up.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;

use super::error::{FileError, JobFailure};
use super::progress::JobProgress;
use super::report::Problem;
use super::select::{FileSelector, Selected, SelectedFile};
use crate::cache::Admission;
use crate::clock::Timestamp;
use crate::namespace::SourcePath;
use crate::paths;
use crate::read::{FetchOptions, Priority, ReadError};
use crate::runtime::{Blocking, Pool, Task, spawn_owned};
use crate::snapshot::{SnapshotContent, SnapshotItem, SnapshotWriter};

/// Going to a pool costs more than writing an item does, so this many are written at a time.
const ITEMS_PER_WRITE: usize = 256;

type ManifestWriter = SnapshotWriter<BufWriter<File>>;

/// Files are hashed side by side, and written in the order of the walk.
///
/// The report names the manifest and its digest only if every file is in it. Otherwise the runner removes it.
pub struct Snapshotter {
    root: SourcePath,
    selector: FileSelector,
    parallelism: usize,
    output: PathBuf,
    progress: Arc<JobProgress>,
}

impl Snapshotter {
    /// `selector` must select the tree at `root`.
    pub fn new(
        root: SourcePath,
        selector: FileSelector,
        parallelism: usize,
        output: PathBuf,
        progress: Arc<JobProgress>,
    ) -> Arc<Self> {
        Arc::new(Self { root, selector, parallelism, output, progress })
    }

    pub async fn run(self: Arc<Self>) -> Result<(), JobFailure> {
        let url = self.root.lasting_url();
        let create = || SnapshotWriter::new(BufWriter::new(File::create(&self.output)?), &url);
        let mut writer = Pool::Background.run(|io| io.run(create)).await.map_err(JobFailure::SnapshotUnwritable)?;
        self.write_tree(&mut writer).await?;
        if self.root.lasting_url() != url {
            return Err(JobFailure::CommitChanged);
        }
        let finished = Pool::Background.run(|io| io.run(|| writer.finish())).await;
        let digest = finished.map_err(JobFailure::SnapshotUnwritable)?;
        self.progress.update(|report| {
            if report.missing_count == 0 {
                report.digest = Some(digest.hex());
                report.output = Some(self.output.display().to_string());
            }
        });
        Ok(())
    }

    async fn write_tree(self: &Arc<Self>, writer: &mut ManifestWriter) -> Result<(), JobFailure> {
        let mut stream = self.selector.select(Timestamp::now()).await?;
        let mut stream_has_ended = false;
        let mut tasks = FuturesOrdered::<Task<Result<Option<SnapshotItem>, Problem>>>::new();
        let mut unwritten = Vec::new();
        self.progress.set_running();
        loop {
            tokio::select! {
                biased;
                Some(described) = tasks.next() => match described? {
                    Ok(Some(item)) => unwritten.push(item),
                    Ok(None) => {}
                    Err(problem) => self.record_problem(problem)?,
                },
                selected = stream.next(), if !stream_has_ended && tasks.len() < self.parallelism => {
                    match selected? {
                        Some(selected) => tasks.push_back(spawn_owned(self.clone().describe(selected))),
                        None => stream_has_ended = true,
                    }
                }
                else => return write_items(writer, unwritten).await,
            }
            if unwritten.len() >= ITEMS_PER_WRITE {
                write_items(writer, std::mem::take(&mut unwritten)).await?;
            }
        }
    }

    fn record_problem(&self, problem: Problem) -> Result<(), JobFailure> {
        self.progress.record_problem(problem);
        if self.root.source.store.is_down() { Err(JobFailure::StoreDown(None)) } else { Ok(()) }
    }

    /// The root itself has no item.
    async fn describe(self: Arc<Self>, selected: Selected) -> Result<Option<SnapshotItem>, Problem> {
        let item = |path: &SourcePath, content| SnapshotItem {
            path: paths::below(&path.relative, &self.root.relative).into(),
            content,
        };
        match selected {
            Selected::Root(_) => Ok(None),
            Selected::Folder(path) => Ok(Some(item(&path, None))),
            Selected::File(file) => match self.content_of(&file).await {
                Ok(content) => Ok(Some(item(&file.path, Some(content)))),
                Err(error) => Err(file.problem(error)),
            },
            Selected::Problem(problem) => Err(problem),
        }
    }

    async fn content_of(&self, file: &SelectedFile) -> Result<SnapshotContent, FileError> {
        self.progress.record_file(file.size());
        let cached = file.cached().await;
        let options = FetchOptions {
            progress: Some(self.progress.done_bytes().clone()),
            ..FetchOptions::new(Priority::Warm, Admission::Prefetch)
        };
        let digests = async { Ok(cached.digests(&options).await?) };
        let (version_id, digests) = tokio::try_join!(version_id_of(file), digests)?;
        self.progress.record_done_file();
        let version = file.object.version.clone();
        Ok(SnapshotContent { is_link: file.is_link(), version, version_id, modified: file.modified, digests })
    }
}

/// A listing has no version ids, and may be out of date, so this asks the store.
async fn version_id_of(file: &SelectedFile) -> Result<Option<String>, FileError> {
    if file.path.source.snapshot.is_some() {
        return Ok(file.recorded_version_id().await);
    }
    let head = file.object.store.head(&file.object.key).await.map_err(ReadError::Store)?;
    if head.version == file.object.version { Ok(head.version_id) } else { Err(FileError::ChangedSinceListed) }
}

async fn write_items(writer: &mut ManifestWriter, items: Vec<SnapshotItem>) -> Result<(), JobFailure> {
    let write = |io: &Blocking| -> io::Result<()> {
        for item in &items {
            io.run(|| writer.add(item))?;
        }
        Ok(())
    };
    Pool::Background.run(write).await.map_err(JobFailure::SnapshotUnwritable)
}
