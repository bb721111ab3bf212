//! The datasets of the config file: who owns each, which jobs use it, and what has outlived its use.

mod report;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use report::DatasetReport;

use crate::catalog::{Batch, Catalog, Table, TableId};
use crate::clock::Timestamp;
use crate::namespace::Inode;
use crate::paths;
use crate::runtime::Blocking;

/// By the dataset's name, as JSON.
const USES: Table<String> = Table::new(TableId::DatasetUse);
const JOBS_REMEMBERED: usize = 50;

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

pub struct Datasets {
    journal: Arc<Catalog>,
    declared: Vec<(Dataset, Mutex<Use>)>,
}

impl Datasets {
    pub fn load(datasets: Vec<Dataset>, journal: Arc<Catalog>) -> Self {
        let with_use = |dataset: Dataset| {
            let json =
                journal.get(Blocking::assumed(), &USES, dataset.name.as_bytes()).ok().flatten().unwrap_or_default();
            (dataset, Mutex::new(serde_json::from_str(&json).unwrap_or_default()))
        };
        Self { declared: datasets.into_iter().map(with_use).collect(), journal }
    }

    /// Called at each open.
    pub fn record_use(&self, inode: &Inode, job: impl Fn() -> Option<Arc<str>>) {
        let Some(path) = (!self.declared.is_empty()).then(|| inode.path()).flatten().map(|place| place.in_mount())
        else {
            return;
        };
        for (_, used) in self.declared.iter().filter(|(dataset, _)| paths::is_within(&path, &dataset.path)) {
            let (job, now, mut used) = (job(), Timestamp::now(), used.lock());
            (used.last, used.is_unsaved) = (Some(now), true);
            used.jobs.extend(job.map(|job| (job, now)));
            if used.jobs.len() > JOBS_REMEMBERED {
                let oldest = used.jobs.values().min().copied();
                used.jobs.retain(|_, at| Some(*at) != oldest);
            }
        }
    }

    pub fn save(&self) {
        let mut batch = Batch::default();
        for (dataset, used) in &self.declared {
            let mut used = used.lock();
            if std::mem::take(&mut used.is_unsaved) {
                batch.put(&USES, dataset.name.as_bytes(), &serde_json::json!(*used).to_string());
            }
        }
        let _ = self.journal.write(Blocking::assumed(), &batch);
    }
}
