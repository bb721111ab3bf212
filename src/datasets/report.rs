//! Sums a dataset up. It changes nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Dataset, Use};
use crate::cache::{Cache, Residency, Tier};
use crate::clock::Timestamp;
use crate::namespace::{DirEntry, FileInfo, SourcePath};
use crate::paths;
use crate::runtime::{Blocking, Pool};
use crate::volume::{VolumePath, Volumes};

const MAX_NAMED_PARTS: usize = 100;

/// A file or folder at the top of a dataset, such as one checkpoint.
#[derive(Debug, Serialize, Deserialize)]
pub struct DatasetPart {
    pub path: String,
    pub files: u64,
    pub bytes: u64,
    #[serde(with = "crate::clock::as_text")]
    pub last_modified: Timestamp,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct DatasetReport {
    pub name: String,
    pub path: String,
    pub owner: Option<String>,
    pub purpose: Option<String>,
    pub retention_seconds: Option<u64>,
    pub files: u64,
    pub bytes: u64,
    pub hot_bytes: u64,
    pub warm_bytes: u64,
    pub pinned_bytes: u64,
    /// On this node.
    pub last_used: Option<String>,
    /// The latest first.
    pub jobs: Vec<String>,
    pub unused: bool,
    pub unused_cached_bytes: u64,
    pub past_retention_count: u64,
    pub past_retention_bytes: u64,
    /// The first hundred.
    pub past_retention: Vec<DatasetPart>,
    /// Why the figures are too low.
    pub error: Option<String>,
}

/// A report in the making. Files come in the order of a walk, so those of one part are adjacent.
struct Tally {
    report: DatasetReport,
    retention: Option<Duration>,
    unused_since: Timestamp,
    last_used: Option<Timestamp>,
    part: Option<DatasetPart>,
}

impl Tally {
    async fn count_tree(&mut self, VolumePath { volume, path }: VolumePath, volumes: &Volumes) {
        match volume.namespace.resolve(&path, Timestamp::now()).await {
            Ok(Some(entry)) if entry.info.is_folder() => {}
            Ok(_) => return self.fail("there is no such folder".into()),
            Err(error) => return self.fail(error.to_string()),
        }
        let mut walk = volume.namespace.walk(path, Timestamp::now());
        while let Some(batch) = walk.next_batch().await {
            let count_batch = |io: &Blocking| {
                for (path, entry) in batch {
                    match entry {
                        Ok(entry) => self.count_entry(io, &path, &entry, &volumes.node().cache),
                        Err(error) => self.fail(format!("cannot list {}: {error}", path.in_mount())),
                    }
                }
            };
            Pool::Cache.run(count_batch).await;
        }
    }

    fn count_entry(&mut self, io: &Blocking, path: &SourcePath, entry: &DirEntry, cache: &Cache) {
        if entry.info.is_folder() {
            return;
        }
        self.count_file(&path.in_mount(), &entry.info);
        if let Some(object) = entry.object(path)
            && let Some(cached) = cache.residency(io, &object.address(), &object.version)
        {
            self.count_cached(cached);
        }
    }

    fn fail(&mut self, reason: String) {
        self.report.error = Some(reason);
    }

    fn count_file(&mut self, path: &str, info: &FileInfo) {
        let size = info.version.size;
        self.report.files += 1;
        self.report.bytes = self.report.bytes.saturating_add(size);
        let start = paths::as_folder(&self.report.path).len();
        let top = path[start..].find('/').map_or(path, |slash| &path[..start + slash]);
        if self.part.as_ref().is_some_and(|part| part.path != top) {
            self.close_part();
        }
        let new_part = || DatasetPart { path: top.to_owned(), files: 0, bytes: 0, last_modified: info.modified };
        let part = self.part.get_or_insert_with(new_part);
        part.files += 1;
        part.bytes = part.bytes.saturating_add(size);
        part.last_modified = part.last_modified.max(info.modified);
    }

    fn count_cached(&mut self, cached: Residency) {
        match cached.tier {
            Tier::Hot => self.report.hot_bytes += cached.bytes,
            Tier::Warm => self.report.warm_bytes += cached.bytes,
        }
        if cached.pinned {
            self.report.pinned_bytes += cached.bytes;
        }
        if cached.last_opened.unwrap_or(cached.cached_at) < self.unused_since {
            self.report.unused_cached_bytes += cached.bytes;
        }
        self.last_used = self.last_used.max(cached.last_opened);
    }

    /// A part is as young as its newest file, so a checkpoint is never reported by halves.
    fn close_part(&mut self) {
        let (Some(part), Some(retention)) = (self.part.take(), self.retention) else { return };
        if Timestamp::now().since(part.last_modified) <= retention {
            return;
        }
        self.report.past_retention_count += 1;
        self.report.past_retention_bytes += part.bytes;
        if self.report.past_retention.len() < MAX_NAMED_PARTS {
            self.report.past_retention.push(part);
        }
    }
}

pub(super) async fn sum_up(dataset: Dataset, used: Use, unused_since: Timestamp, volumes: &Volumes) -> DatasetReport {
    let Dataset { name, path, owner, purpose, retention } = dataset;
    let roots = volumes.paths(&path);
    let retention_seconds = retention.map(|kept| kept.as_secs());
    let report = DatasetReport { name, path, owner, purpose, retention_seconds, ..DatasetReport::default() };
    let mut tally = Tally { report, retention, unused_since, last_used: used.last, part: None };
    for root in roots {
        tally.count_tree(root, volumes).await;
    }
    tally.close_part();
    let mut jobs: Vec<_> = used.jobs.into_iter().collect();
    jobs.sort_by_key(|(_, at)| std::cmp::Reverse(*at));
    DatasetReport {
        last_used: tally.last_used.map(|at| at.to_string()),
        jobs: jobs.into_iter().map(|(job, _)| job.to_string()).collect(),
        unused: tally.last_used.is_none_or(|at| at < unused_since),
        ..tally.report
    }
}
