//! The datasets of the config file: who owns each, which training jobs use it, and what has outlived its use.

mod report;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};

pub use report::DatasetReport;

use crate::catalog::{Batch, Catalog, Table, TableId};
use crate::clock::Timestamp;
use crate::namespace::Inode;
use crate::paths;
use crate::runtime::Blocking;
use crate::sync::Mutex;
use crate::volume::Volumes;

/// By the dataset's name, as JSON.
const USES: Table<String> = Table::new(TableId::DatasetUse);
const JOBS_REMEMBERED: usize = 50;
const RECENT_USES: usize = 16;

#[derive(Clone, Default)]
pub struct Dataset {
    pub name: String,
    /// From the mount point.
    pub path: String,
    pub owner: Option<String>,
    pub purpose: Option<String>,
    pub retention: Option<Duration>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Use {
    last: Option<Timestamp>,
    jobs: BTreeMap<Arc<str>, Timestamp>,
    #[serde(skip)]
    is_unsaved: bool,
}

impl Use {
    fn record(&mut self, training_job: Option<Arc<str>>, now: Timestamp) {
        self.last = Some(now);
        self.is_unsaved = true;
        if let Some(job) = training_job {
            self.jobs.insert(job, now);
        }
        if self.jobs.len() > JOBS_REMEMBERED {
            let oldest = self.jobs.values().min().copied();
            self.jobs.retain(|_, at| Some(*at) != oldest);
        }
    }
}

struct Declared {
    dataset: Dataset,
    /// It is passed on when the dataset is declared anew.
    used: Arc<Mutex<Use>>,
    /// A hash of the second and the training job of each use that has just been recorded, so that the same use again
    /// takes no lock.
    recent_uses: [AtomicU64; RECENT_USES],
}

impl Declared {
    fn record_use(&self, training_job: Option<Arc<str>>) {
        let now = Timestamp::now();
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let recent = &self.recent_uses[hasher.hash_one(&training_job) as usize % RECENT_USES];
        let this_use = hasher.hash_one((now.seconds(), &training_job));
        if recent.load(Relaxed) != this_use {
            recent.store(this_use, Relaxed);
            self.used.lock().record(training_job, now);
        }
    }
}

pub struct Datasets {
    journal: Arc<Catalog>,
    declared: ArcSwap<Vec<Declared>>,
}

impl Datasets {
    pub fn load(io: &Blocking, datasets: Vec<Dataset>, journal: Arc<Catalog>) -> Self {
        let loaded = Self { declared: ArcSwap::default(), journal };
        loaded.declare(io, datasets);
        loaded
    }

    /// Puts these in place of the datasets so far. A dataset's use goes by its name. One caller at a time.
    pub fn declare(&self, io: &Blocking, datasets: Vec<Dataset>) {
        let before = self.declared.load_full();
        if !before.is_empty() {
            self.save(io);
        }
        let with_use = |dataset: Dataset| {
            let used = match before.iter().find(|declared| declared.dataset.name == dataset.name) {
                Some(declared) => declared.used.clone(),
                None => {
                    let json = self.journal.get(io, &USES, dataset.name.as_bytes()).ok().flatten().unwrap_or_default();
                    Arc::new(Mutex::new(serde_json::from_str(&json).unwrap_or_default()))
                }
            };
            Declared { dataset, used, recent_uses: Default::default() }
        };
        self.declared.store(Arc::new(datasets.into_iter().map(with_use).collect()));
    }

    /// Called at each open.
    pub fn record_use(&self, inode: &Inode, job: impl Fn() -> Option<Arc<str>>) {
        let all = self.declared.load();
        if all.is_empty() {
            return;
        }
        let Some(path) = inode.path().map(|path| path.in_mount()) else { return };
        for declared in all.iter().filter(|declared| paths::is_within(&path, &declared.dataset.path)) {
            declared.record_use(job());
        }
    }

    /// The datasets in or around `path`. Where the config names none, `path` itself stands for one.
    pub async fn report(&self, path: &str, unused_for: Duration, volumes: &Volumes) -> Vec<DatasetReport> {
        let overlaps =
            |dataset: &Dataset| paths::is_within(&dataset.path, path) || paths::is_within(path, &dataset.path);
        let unused_since = Timestamp::now().minus(unused_for);
        let mut reports = Vec::new();
        let all = self.declared.load_full();
        for Declared { dataset, used, .. } in all.iter().filter(|declared| overlaps(&declared.dataset)) {
            let used = used.lock().clone();
            reports.push(report::sum_up(dataset.clone(), used, unused_since, volumes).await);
        }
        if reports.is_empty() {
            let dataset = Dataset { name: "(undeclared)".into(), path: path.into(), ..Dataset::default() };
            reports.push(report::sum_up(dataset, Use::default(), unused_since, volumes).await);
        }
        reports
    }

    pub fn save(&self, io: &Blocking) {
        let mut batch = Batch::default();
        for Declared { dataset, used, .. } in self.declared.load().iter() {
            let mut used = used.lock();
            if std::mem::take(&mut used.is_unsaved) {
                batch.put(&USES, dataset.name.as_bytes(), &serde_json::json!(*used).to_string());
            }
        }
        let _ = self.journal.write(io, &batch);
    }
}
