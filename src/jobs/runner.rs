//! The table of background jobs and its rows in the journal: starting, resuming, waiting and cancelling.
//!
//! Lock order: `submitting`, then `table`.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;

use super::error::{JobError, JobFailure};
use super::lists_folder::ListsFolder;
use super::progress::{JobOutcome, JobProgress};
use super::report::{JobId, JobReport, JobState};
use super::spec::JobSpec;
use crate::catalog::{Batch, Catalog, Table, TableId};
use crate::runtime::{Blocking, Panicked, Pool, Tasks};
use crate::sync::{IoLock, Mutex};

/// By id, a background job's spec and report as JSON, which lets either gain fields.
const JOBS: Table<String> = Table::new(TableId::Jobs);
pub const MAX_RUNNING: usize = 32;
/// For each of the mount's other users.
const MAX_RUNNING_PER_USER: usize = 8;
/// For each user apart, so that nobody pushes out another's.
const ENDED_JOBS_KEPT: usize = 100;
const CANCEL_TIMEOUT: Duration = Duration::from_secs(60);

/// Does the work of background jobs for a `JobRunner`.
#[async_trait]
pub trait JobExecutor: Send + Sync {
    /// The runner cancels the work by dropping this future, so that must end every task that it has started. The
    /// runner keeps the list in place until then, and it alone ends the report. After a remount it may ask for the same
    /// background job again.
    async fn execute(&self, id: JobId, spec: &JobSpec, progress: Arc<JobProgress>) -> Result<(), JobFailure>;

    /// The runner calls this once for each run, before anybody can see that it has ended. For a run that the daemon's
    /// end cut short, the next mount's runner does.
    fn record_end(&self, io: &Blocking, spec: &JobSpec, report: &JobReport);
}

struct BackgroundJob {
    id: JobId,
    user: Option<u32>,
    spec: JobSpec,
    progress: Arc<JobProgress>,
    cancelled: CancellationToken,
    /// Set once the final report is in the journal.
    ended: CancellationToken,
}

impl BackgroundJob {
    fn new(spec: JobSpec, report: JobReport) -> Arc<Self> {
        let ended = CancellationToken::new();
        if report.state.has_ended() {
            ended.cancel();
        }
        let cancelled = CancellationToken::new();
        Arc::new(Self { id: report.id, user: report.user, spec, progress: JobProgress::new(report), cancelled, ended })
    }

    fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    /// A batch that writes its row.
    fn row(&self) -> Batch {
        let mut batch = Batch::default();
        batch.put(&JOBS, &row_key(self.id), &serde_json::json!([self.spec, self.progress.report()]).to_string());
        batch
    }
}

fn row_key(id: JobId) -> [u8; 8] {
    id.0.to_be_bytes()
}

/// Runs background jobs, and remembers the latest that have ended.
///
/// - A background job has its row in the journal and its list in the folder before it enters the table.
/// - Each one in the table that has not ended has one task, and `submit` lets there be only so many for each user.
/// - The newest one is never forgotten, so no id is given twice.
pub struct JobRunner {
    executor: Box<dyn JobExecutor>,
    journal: Arc<Catalog>,
    lists: ListsFolder,
    tasks: Tasks,
    /// Held from the choice of an id until its background job is in the table. Only other submissions wait for it.
    submitting: IoLock,
    table: Mutex<BTreeMap<JobId, Arc<BackgroundJob>>>,
}

impl JobRunner {
    /// Starts again what the last mount left unfinished. What that had fetched is not fetched twice.
    ///
    /// Stopping `tasks` leaves the running background jobs unfinished in the journal, for the next runner to resume.
    pub fn start(
        io: &Blocking,
        executor: Box<dyn JobExecutor>,
        journal: Arc<Catalog>,
        lists: ListsFolder,
        tasks: Tasks,
    ) -> Result<Arc<Self>, JobError> {
        let submitting = IoLock::default();
        let runner = Arc::new(Self { executor, journal, lists, tasks, submitting, table: Mutex::default() });
        for (_, json) in runner.journal.rows(io, &JOBS, b"")? {
            // A later release may have written a kind that this one does not know.
            if let Ok((spec, report)) = serde_json::from_str(&json) {
                runner.add(runner.restore(io, spec, report)?);
            }
        }
        Ok(runner)
    }

    fn restore(&self, io: &Blocking, spec: JobSpec, mut report: JobReport) -> Result<Arc<BackgroundJob>, JobError> {
        if report.state.has_ended() {
            return Ok(BackgroundJob::new(spec, report));
        }
        report.state = JobState::Cancelled;
        report.error = Some(JobFailure::DaemonStopped.to_string());
        self.executor.record_end(io, &spec, &report);
        if spec.resumes_after_remount() {
            report = JobReport::new(report.id, &spec);
        }
        let restored = BackgroundJob::new(spec, report);
        self.journal.write(io, &restored.row())?;
        Ok(restored)
    }

    /// Starts a background job. `list` is moved into the lists folder, so it must be on the same filesystem.
    pub fn submit(self: &Arc<Self>, io: &Blocking, spec: JobSpec, list: Option<&Path>) -> Result<JobReport, JobError> {
        let _submitting = self.submitting.exclusive(io);
        let mut known = self.all();
        let report = JobReport::new(JobId(known.last().map_or(1, |newest| newest.id.0 + 1)), &spec);
        let id = report.id;
        known.retain(|known| known.user == report.user);
        let ended: Vec<JobId> = known.iter().filter(|known| known.has_ended()).map(|known| known.id).collect();
        let limit = if report.user.is_some() { MAX_RUNNING_PER_USER } else { MAX_RUNNING };
        if known.len() - ended.len() >= limit {
            return Err(JobError::TooMany { limit });
        }
        let to_forget = &ended[..ended.len().saturating_sub(ENDED_JOBS_KEPT)];

        if let Some(list) = list {
            self.lists.adopt_list(io, list, id)?;
        }
        let submitted = BackgroundJob::new(spec, report);
        let mut batch = submitted.row();
        for &old in to_forget {
            batch.delete(&JOBS, &row_key(old));
        }
        if let Err(error) = self.journal.write(io, &batch) {
            self.lists.remove_list(io, id);
            return Err(error.into());
        }

        self.table.lock().retain(|id, _| !to_forget.contains(id));
        self.add(submitted.clone());
        Ok(submitted.progress.report())
    }

    fn add(self: &Arc<Self>, added: Arc<BackgroundJob>) {
        let replaced = self.table.lock().insert(added.id, added.clone());
        debug_assert!(replaced.is_none(), "an id was given twice");
        if !added.has_ended() {
            self.tasks.spawn(self.clone().run(added));
        }
    }

    async fn run(self: Arc<Self>, running: Arc<BackgroundJob>) {
        let work = self.executor.execute(running.id, &running.spec, running.progress.clone());
        let outcome = match running.cancelled.run_until_cancelled(AssertUnwindSafe(work).catch_unwind()).await {
            None => JobOutcome::Cancelled,
            Some(Ok(Ok(()))) => JobOutcome::Completed,
            Some(Ok(Err(failure))) => JobOutcome::Failed(failure),
            Some(Err(_panic)) => JobOutcome::Failed(Panicked.into()),
        };
        Pool::Background.run(|io| self.finish(io, &running, outcome)).await;
    }

    fn finish(&self, io: &Blocking, finished: &BackgroundJob, outcome: JobOutcome) {
        let id = finished.id;
        let report = finished.progress.final_report(outcome);
        tracing::info!(job = id.0, state = %report.state, files = report.done_files, error = report.error, "a job has ended");
        self.executor.record_end(io, &finished.spec, &report);
        if report.output.is_none() {
            // No command will come for what it has half written.
            self.lists.remove_snapshot(io, id);
        }
        finished.progress.end(report);
        // If this fails, the next mount takes the background job for unfinished, which costs only time.
        let _ = self.journal.write(io, &finished.row());
        self.lists.remove_list(io, id);
        finished.ended.cancel();
    }

    /// Oldest first.
    fn all(&self) -> Vec<Arc<BackgroundJob>> {
        self.table.lock().values().cloned().collect()
    }

    fn get(&self, id: JobId) -> Result<Arc<BackgroundJob>, JobError> {
        self.table.lock().get(&id).cloned().ok_or(JobError::Unknown(id))
    }

    pub fn user_of(&self, id: JobId) -> Option<u32> {
        self.get(id).ok()?.user
    }

    /// Oldest first.
    pub fn reports(&self) -> Vec<JobReport> {
        self.all().iter().map(|known| known.progress.report()).collect()
    }

    /// Reports when the background job ends, or after `timeout`.
    pub async fn wait(&self, id: JobId, timeout: Duration) -> Result<JobReport, JobError> {
        let awaited = self.get(id)?;
        let _ = tokio::time::timeout(timeout, awaited.ended.cancelled()).await;
        Ok(awaited.progress.report())
    }

    pub async fn cancel(&self, id: JobId) -> Result<JobReport, JobError> {
        self.get(id)?.cancelled.cancel();
        self.wait(id, CANCEL_TIMEOUT).await
    }

    /// Cancels the chosen background jobs that are still running, and waits for them as `cancel` does.
    pub async fn cancel_where(&self, is_chosen: impl Fn(&JobSpec) -> bool) {
        for chosen in self.all().iter().filter(|known| !known.has_ended() && is_chosen(&known.spec)) {
            // This fails only for one that has ended and been forgotten meanwhile.
            let _ = self.cancel(chosen.id).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::runtime::{on_own_thread, simulated};

    const LONG: Duration = Duration::from_secs(1000);

    /// Each background job takes `LONG`.
    struct SlowExecutor {
        ends: Arc<Mutex<Vec<JobState>>>,
    }

    #[async_trait]
    impl JobExecutor for SlowExecutor {
        async fn execute(&self, _: JobId, _: &JobSpec, progress: Arc<JobProgress>) -> Result<(), JobFailure> {
            tokio::time::sleep(LONG).await;
            progress.record_done_file();
            Ok(())
        }

        fn record_end(&self, _: &Blocking, _: &JobSpec, report: &JobReport) {
            self.ends.lock().push(report.state);
        }
    }

    /// What outlasts a runner. The journal is a real one, which checks that no lock is held when it is written.
    struct StagingDisk {
        journal: Arc<Catalog>,
        lists: ListsFolder,
        ends: Arc<Mutex<Vec<JobState>>>,
        _folder: tempfile::TempDir,
    }

    impl StagingDisk {
        fn new(io: &Blocking) -> Self {
            let folder = tempfile::tempdir().unwrap();
            let journal = Arc::new(Catalog::open(io, &folder.path().join("journal"), 8 << 20, 1).unwrap());
            let lists = ListsFolder::create(io, folder.path().join("lists")).unwrap();
            Self { journal, lists, ends: Arc::default(), _folder: folder }
        }

        fn start(&self, tasks: &Tasks) -> Arc<JobRunner> {
            let executor = Box::new(SlowExecutor { ends: self.ends.clone() });
            on_own_thread(|io| JobRunner::start(io, executor, self.journal.clone(), self.lists.clone(), tasks.clone()))
                .unwrap()
        }
    }

    fn simulate(test: impl AsyncFnOnce(StagingDisk) + 'static) {
        simulated::run(1, async move { test(on_own_thread(StagingDisk::new)).await }).unwrap();
    }

    fn submit(runner: &Arc<JobRunner>, spec: JobSpec, list: Option<&Path>) -> Result<JobId, JobError> {
        on_own_thread(|io| runner.submit(io, spec, list)).map(|report| report.id)
    }

    fn warm_up() -> JobSpec {
        JobSpec::warm(vec!["a".into()])
    }

    #[test]
    fn a_warm_up_resumes_with_its_list_and_a_snapshot_does_not() {
        simulate(async |disk| {
            let tasks = Tasks::default();
            let runner = disk.start(&tasks);
            let list = disk.lists.incoming_path();
            fs::write(&list, "a").unwrap();
            let warm_up = submit(&runner, warm_up(), Some(&list)).unwrap();
            let snapshot = submit(&runner, JobSpec::snapshot("a".into(), None), None).unwrap();
            tasks.stop().await;

            let runner = disk.start(&Tasks::default());
            assert!(disk.lists.list_path(warm_up).exists());
            assert_eq!(runner.wait(snapshot, 2 * LONG).await.unwrap().error.unwrap(), "the daemon stopped");
            assert_eq!(runner.wait(warm_up, 2 * LONG).await.unwrap().state, JobState::Done);
            assert!(!disk.lists.list_path(warm_up).exists());

            let runner = disk.start(&Tasks::default());
            assert_eq!(runner.reports()[0].done_files, 1);
            assert_eq!(*disk.ends.lock(), [JobState::Cancelled, JobState::Cancelled, JobState::Done]);
        });
    }

    #[test]
    fn one_too_many_is_refused_until_another_is_cancelled() {
        simulate(async |disk| {
            let runner = disk.start(&Tasks::default());
            for _ in 0..MAX_RUNNING {
                submit(&runner, warm_up(), None).unwrap();
            }
            assert!(matches!(submit(&runner, warm_up(), None), Err(JobError::TooMany { .. })));
            assert_eq!(runner.cancel(JobId(1)).await.unwrap().state, JobState::Cancelled);
            assert_eq!(submit(&runner, warm_up(), None).unwrap(), JobId(MAX_RUNNING as u64 + 1));
        });
    }

    #[test]
    fn the_oldest_that_have_ended_leave_the_table_and_the_journal() {
        simulate(async |disk| {
            let runner = disk.start(&Tasks::default());
            let still_running = submit(&runner, warm_up(), None).unwrap();
            for _ in 0..ENDED_JOBS_KEPT + 3 {
                runner.cancel(submit(&runner, warm_up(), None).unwrap()).await.unwrap();
            }
            for runner in [runner, disk.start(&Tasks::default())] {
                let ids: Vec<JobId> = runner.reports().iter().map(|report| report.id).collect();
                assert_eq!(ids[..2], [still_running, JobId(4)]);
            }
        });
    }

    #[test]
    fn a_cancelled_snapshot_leaves_no_file() {
        simulate(async |disk| {
            let runner = disk.start(&Tasks::default());
            let id = submit(&runner, JobSpec::snapshot("a".into(), None), None).unwrap();
            fs::write(disk.lists.snapshot_path(id), "half").unwrap();
            runner.cancel(id).await.unwrap();
            assert!(!disk.lists.snapshot_path(id).exists());
        });
    }
}
