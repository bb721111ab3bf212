//! Warm-ups, checks, snapshots and exports. They run in the daemon, can be awaited and cancelled, and resume after a remount.

mod account;
mod export;
mod follow;
mod list;
mod repair;
mod report;
mod scrub;
mod select;
mod share;
mod snapshot;
mod spread;
mod verify;
mod warm;
mod window;

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use export::{Link, Rights};
pub use report::{JobId, Mode, Report, Spec, State};
pub use scrub::ScrubSettings;

use crate::cache::Cache;
use crate::catalog::{Batch, Catalog, CatalogError, Table, TableId};
use crate::clock::{Instant, Timestamp};
use crate::counter::Counter;
use crate::group::Group;
use crate::ledger::Ledger;
use crate::namespace::Namespace;
use crate::read::Reader;
use crate::runtime::Blocking;

/// A job's spec and report as JSON, which lets either gain fields.
const JOBS: Table<String> = Table::new(TableId::Jobs);
const MAX_RUNNING: usize = 32;
const ENDED_JOBS_KEPT: usize = 100;

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error("{MAX_RUNNING} jobs are running already; wait for one or cancel it")]
    TooMany,
    #[error("there is no job {}", .0.0)]
    Unknown(JobId),
    #[error("cannot keep the job's list: {0}")]
    List(#[from] std::io::Error),
    #[error(transparent)]
    Journal(#[from] CatalogError),
}

struct Job {
    id: JobId,
    spec: Spec,
    report: Mutex<Report>,
    done_bytes: Arc<Counter>,
    started: Instant,
    cancelled: CancellationToken,
    ended: CancellationToken,
}

impl Job {
    fn new(spec: Spec, report: Report) -> Arc<Self> {
        let (done_bytes, cancelled, ended) = Default::default();
        Arc::new(Self {
            id: report.id,
            spec,
            report: Mutex::new(report),
            done_bytes,
            started: Instant::now(),
            cancelled,
            ended,
        })
    }

    fn report(&self) -> Report {
        let report = self.report.lock().clone();
        if report.state.has_ended() {
            return report;
        }
        Report {
            done_bytes: self.done_bytes.get().min(report.bytes),
            seconds: self.started.elapsed().as_secs_f64(),
            ..report
        }
    }
}

pub struct Jobs {
    namespace: Arc<Namespace>,
    cache: Arc<Cache>,
    reader: Arc<Reader>,
    group: Option<Arc<Group>>,
    shares: share::Sessions,
    ledger: Arc<Ledger>,
    pub scrubbed_bytes: Counter,
    journal: Arc<Catalog>,
    lists_folder: PathBuf,
    jobs: Mutex<BTreeMap<JobId, Arc<Job>>>,
}

fn blank_report(id: JobId, spec: &Spec) -> Report {
    Report {
        id,
        mode: spec.mode,
        paths: spec.paths.clone(),
        pin: spec.pin,
        group: spec.group,
        job: spec.job.clone(),
        started: Timestamp::now(),
        ..Report::default()
    }
}

impl Jobs {
    /// Jobs that the last mount left unfinished start again; what they had fetched is not fetched twice.
    pub fn start(
        namespace: Arc<Namespace>,
        cache: Arc<Cache>,
        reader: Arc<Reader>,
        group: Option<Arc<Group>>,
        ledger: Arc<Ledger>,
        journal: Arc<Catalog>,
        lists_folder: PathBuf,
    ) -> Result<Arc<Self>, JobError> {
        std::fs::create_dir_all(&lists_folder)?;
        let jobs = Arc::new(Self {
            namespace,
            cache,
            reader,
            group,
            shares: Default::default(),
            ledger,
            scrubbed_bytes: Counter::default(),
            journal,
            lists_folder,
            jobs: Mutex::default(),
        });
        let mut wanted_lists: Vec<_> = jobs.cache.pins.exports().keys().map(|folder| jobs.links_path(folder)).collect();
        for (_, json) in jobs.journal.rows(Blocking::assumed(), &JOBS, b"")? {
            let Ok((spec, mut report)) = serde_json::from_str::<(Spec, Report)>(&json) else { continue };
            if !report.state.has_ended() {
                let cut_short = Report { state: State::Cancelled, error: Some("the daemon stopped".into()), ..report };
                jobs.account_for(&spec, &cut_short);
                // These three are of no use without the command that was waiting for them.
                let has_caller = matches!(spec.mode, Mode::Verify | Mode::Snapshot | Mode::Export);
                report = if has_caller { cut_short } else { blank_report(cut_short.id, &spec) };
                jobs.journal.write(Blocking::assumed(), &jobs.record(&Job::new(spec.clone(), report.clone())))?;
            }
            let job = Job::new(spec, report);
            jobs.jobs.lock().insert(job.id, job.clone());
            if job.report().state.has_ended() {
                job.ended.cancel();
            } else {
                wanted_lists.push(jobs.list_path(job.id));
                tokio::spawn(jobs.clone().run(job));
            }
        }
        for path in std::fs::read_dir(&jobs.lists_folder)?.flatten().map(|entry| entry.path()) {
            if !wanted_lists.contains(&path) {
                let _ = std::fs::remove_file(path);
            }
        }
        Ok(jobs)
    }

    fn list_path(&self, id: JobId) -> PathBuf {
        self.lists_folder.join(id.0.to_string())
    }

    /// Where to write a list before handing it to `submit`.
    pub fn incoming_list_path(&self) -> PathBuf {
        self.lists_folder.join(format!("incoming-{:x}", fastrand::u64(..)))
    }

    pub fn submit(self: &Arc<Self>, spec: Spec, list: Option<&std::path::Path>) -> Result<Report, JobError> {
        let mut jobs = self.jobs.lock();
        let ended: Vec<JobId> = jobs.values().filter(|job| job.ended.is_cancelled()).map(|job| job.id).collect();
        if jobs.len() - ended.len() >= MAX_RUNNING {
            return Err(JobError::TooMany);
        }
        let id = JobId(jobs.last_key_value().map_or(1, |(last, _)| last.0 + 1));
        list.map_or(Ok(()), |list| std::fs::rename(list, self.list_path(id)))?;
        let job = Job::new(spec.clone(), blank_report(id, &spec));
        let mut batch = self.record(&job);
        for old in ended.iter().rev().skip(ENDED_JOBS_KEPT) {
            jobs.remove(old);
            batch.delete(&JOBS, &old.0.to_be_bytes());
        }
        self.journal.write(Blocking::assumed(), &batch)?;
        jobs.insert(id, job.clone());
        tokio::spawn(self.clone().run(job.clone()));
        Ok(job.report())
    }

    fn record(&self, job: &Job) -> Batch {
        let mut batch = Batch::default();
        batch.put(&JOBS, &job.id.0.to_be_bytes(), &serde_json::json!([job.spec, job.report()]).to_string());
        batch
    }

    async fn run(self: Arc<Self>, job: Arc<Job>) {
        let work = async {
            if let Some(group) = &self.group {
                group.joined().await;
            }
            match job.spec.mode {
                Mode::Follow => self.follow(&job).await,
                Mode::Verify => self.verify(&job).await,
                Mode::Snapshot => self.snapshot(&job).await,
                Mode::Export => self.export(&job).await,
                _ if job.spec.group => self.warm_group(&job).await,
                _ => self.warm(&job).await,
            }
        };
        let outcome = job.cancelled.run_until_cancelled(AssertUnwindSafe(work).catch_unwind()).await;
        let mut report = job.report();
        if report.state == State::Running
            && matches!(job.spec.mode, Mode::Warm | Mode::Check)
            && matches!(outcome, Some(Ok(Err(_))))
        {
            // It stopped early, so files that it never got to are missing too.
            report.missing_count = report.missing_count.max(report.files.saturating_sub(report.done_files));
        }
        (report.state, report.error) = match outcome {
            None => (State::Cancelled, None),
            Some(Err(_)) => (State::Failed, Some("an internal error; see the log".into())),
            Some(Ok(Err(error))) => (State::Failed, Some(error)),
            Some(Ok(Ok(()))) if report.missing_count > 0 => (State::Failed, None),
            Some(Ok(Ok(()))) => (State::Done, None),
        };
        tracing::info!(job = job.id.0, state = ?report.state, files = report.done_files, error = report.error, "a job has ended");
        self.account_for(&job.spec, &report);
        *job.report.lock() = report;
        let _ = self.journal.write(Blocking::assumed(), &self.record(&job));
        let _ = std::fs::remove_file(self.list_path(job.id));
        job.ended.cancel();
    }

    fn job(&self, id: JobId) -> Result<Arc<Job>, JobError> {
        self.jobs.lock().get(&id).cloned().ok_or(JobError::Unknown(id))
    }

    pub fn reports(&self) -> Vec<Report> {
        self.jobs.lock().values().map(|job| job.report()).collect()
    }

    /// Reports when the job ends, or after `patience`.
    pub async fn wait(&self, id: JobId, patience: Duration) -> Result<Report, JobError> {
        let job = self.job(id)?;
        let _ = tokio::time::timeout(patience, job.ended.cancelled()).await;
        Ok(job.report())
    }

    pub async fn cancel(&self, id: JobId) -> Result<Report, JobError> {
        self.job(id)?.cancelled.cancel();
        self.wait(id, Duration::from_secs(60)).await
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz_list(bytes: &[u8]) {
    for (_, line) in list::Lines::new(bytes).flatten() {
        let paths = list::readings(&line).into_iter().filter_map(|text| {
            list::path_in_mount(text, "base", &[("/mnt".into(), String::new()), ("s3://b".into(), "b".into())])
        });
        paths.for_each(|path| assert!(!path.starts_with('/') && path.split('/').all(|name| name != "..")));
    }
}
