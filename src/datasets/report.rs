//! Sums a dataset up. It changes nothing.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Dataset, Datasets, Use};
use crate::cache::{Cache, CacheKey, Residency, Tier};
use crate::clock::Timestamp;
use crate::namespace::{Kind, Namespace};
use crate::paths;

const MAX_NAMED_PARTS: usize = 100;

/// A file or folder at the top of a dataset, such as one checkpoint.
#[derive(Debug, Serialize, Deserialize)]
pub struct Part {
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
    pub past_retention: Vec<Part>,
    /// Why the figures are too low.
    pub error: Option<String>,
}

impl DatasetReport {
    fn count_cached(&mut self, cached: Residency, unused_since: Timestamp) {
        *if cached.tier == Tier::Hot { &mut self.hot_bytes } else { &mut self.warm_bytes } += cached.bytes;
        self.pinned_bytes += if cached.pinned { cached.bytes } else { 0 };
        self.unused_cached_bytes +=
            if cached.last_opened.unwrap_or(cached.cached_at) < unused_since { cached.bytes } else { 0 };
    }

    /// A part is as young as its newest file, so a checkpoint is never reported by halves.
    fn close_part(&mut self, part: Option<Part>, retention: Option<Duration>) {
        if let Some(part) =
            part.filter(|part| retention.is_some_and(|kept| Timestamp::now().since(part.last_modified) > kept))
        {
            (self.past_retention_count, self.past_retention_bytes) =
                (self.past_retention_count + 1, self.past_retention_bytes + part.bytes);
            self.past_retention.extend((self.past_retention.len() < MAX_NAMED_PARTS).then_some(part));
        }
    }
}

impl Datasets {
    /// The datasets in or around `path`. Where the config names none, `path` itself stands for one.
    pub async fn report(
        &self,
        path: &str,
        unused_for: Duration,
        namespace: &Arc<Namespace>,
        cache: &Cache,
    ) -> Vec<DatasetReport> {
        let overlaps =
            |dataset: &Dataset| paths::is_within(&dataset.path, path) || paths::is_within(path, &dataset.path);
        let mut chosen: Vec<_> = self
            .declared
            .iter()
            .filter(|it| overlaps(&it.0))
            .map(|(dataset, used)| (dataset.clone(), used.lock().clone()))
            .collect();
        if chosen.is_empty() {
            chosen.push((
                Dataset { name: "(undeclared)".into(), path: path.into(), ..Dataset::default() },
                Use::default(),
            ));
        }
        let mut reports = Vec::new();
        for (dataset, used) in chosen {
            reports.push(sum_up(dataset, used, Timestamp::now().minus(unused_for), namespace, cache).await);
        }
        reports
    }
}

async fn sum_up(
    dataset: Dataset,
    used: Use,
    unused_since: Timestamp,
    namespace: &Arc<Namespace>,
    cache: &Cache,
) -> DatasetReport {
    let Dataset { name, path, owner, purpose, retention } = dataset;
    let (folder, retention_seconds) = (paths::as_folder(&path), retention.map(|kept| kept.as_secs()));
    let mut report = DatasetReport { name, path, owner, purpose, retention_seconds, ..DatasetReport::default() };
    let (mut last_used, mut part) = (used.last, None::<Part>);
    for root in namespace.source_paths(&report.path) {
        match namespace.resolve(&root, Timestamp::now()).await {
            Ok(Some(named)) if named.info.kind == Kind::Folder => {}
            Ok(_) => {
                report.error = Some("there is no such folder".into());
                continue;
            }
            Err(error) => {
                report.error = Some(error.to_string());
                continue;
            }
        }
        let mut walk = namespace.walk(root, Timestamp::now());
        while let Some((place, named)) = walk.next().await {
            let named =
                named.inspect_err(|error| report.error = Some(format!("cannot list {}: {error}", place.in_mount())));
            let Some(named) = named.ok().filter(|named| named.info.kind != Kind::Folder) else { continue };
            let (size, modified, path) = (named.info.version.size, named.info.modified, place.in_mount());
            (report.files, report.bytes) = (report.files + 1, report.bytes.saturating_add(size));
            if let Some(cached) = named.object(&place).and_then(|object| cache.residency(CacheKey::of(&object))) {
                report.count_cached(cached, unused_since);
                last_used = last_used.max(cached.last_opened);
            }
            let top = path[folder.len()..].find('/').map_or(path.as_str(), |slash| &path[..folder.len() + slash]);
            report.close_part(part.take_if(|part| part.path != top), retention);
            let part =
                part.get_or_insert_with(|| Part { path: top.to_owned(), files: 0, bytes: 0, last_modified: modified });
            (part.files, part.bytes, part.last_modified) =
                (part.files + 1, part.bytes.saturating_add(size), part.last_modified.max(modified));
        }
    }
    report.close_part(part, retention);
    let mut jobs: Vec<_> = used.jobs.into_iter().collect();
    jobs.sort_by_key(|(_, at)| std::cmp::Reverse(*at));
    DatasetReport {
        last_used: last_used.map(|at| at.to_string()),
        jobs: jobs.into_iter().map(|(job, _)| job.to_string()).collect(),
        unused: last_used.is_none_or(|at| at < unused_since),
        ..report
    }
}
