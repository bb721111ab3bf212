//! The report of a background job while its tasks work on it.

use std::sync::Arc;

use super::error::JobFailure;
use super::report::{JobReport, JobState, Problem};
use super::spec::{JobMode, JobSpec};
use crate::clock::Instant;
use crate::counter::Counter;
use crate::sync::Mutex;

/// How the work of a background job ended.
pub enum JobOutcome {
    /// It got to the end, though maybe with problems.
    Completed,
    Failed(JobFailure),
    Cancelled,
}

/// Shared by the runner and by all the tasks of one background job.
///
/// Only `end` gives the report a state that has ended, and nothing changes the report after that.
pub struct JobProgress {
    report: Mutex<JobReport>,
    /// This is apart from the report because the reader adds to it for each block.
    done_bytes: Arc<Counter>,
    /// The part of that which was counted before the latest `start_over`.
    earlier_bytes: Counter,
    started: Instant,
}

impl JobProgress {
    pub fn new(report: JobReport) -> Arc<Self> {
        Arc::new(Self {
            report: Mutex::new(report),
            done_bytes: Arc::default(),
            earlier_bytes: Counter::default(),
            started: Instant::now(),
        })
    }

    pub fn report(&self) -> JobReport {
        let mut report = self.report.lock().clone();
        if !report.state.has_ended() {
            report.done_bytes = self.done_bytes.get().saturating_sub(self.earlier_bytes.get()).min(report.bytes);
            report.seconds = self.started.elapsed().as_secs_f64();
        }
        report
    }

    pub fn done_bytes(&self) -> &Arc<Counter> {
        &self.done_bytes
    }

    pub fn problem_count(&self) -> u64 {
        self.report.lock().missing_count
    }

    /// `change` runs under the report's lock. It is skipped once the background job has ended, because the tasks of
    /// one that was cancelled may still take a last step.
    pub fn update(&self, change: impl FnOnce(&mut JobReport)) {
        let mut report = self.report.lock();
        if !report.state.has_ended() {
            change(&mut report);
            debug_assert!(!report.state.has_ended(), "only the runner ends a background job");
        }
    }

    /// For a background job that goes through its files again.
    pub fn start_over(&self, spec: &JobSpec) {
        self.earlier_bytes.add(self.done_bytes.get() - self.earlier_bytes.get());
        self.update(|report| *report = JobReport { started: report.started, ..JobReport::new(report.id, spec) });
    }

    pub fn set_running(&self) {
        self.update(|report| report.state = JobState::Running);
    }

    pub fn record_file(&self, bytes: u64) {
        self.update(|report| report.record_file(bytes));
    }

    pub fn record_done_file(&self) {
        self.update(|report| report.done_files += 1);
    }

    pub fn record_problem(&self, problem: Problem) {
        self.update(|report| report.record_problem(problem));
    }

    /// What the report comes to with this outcome. Nobody else sees it until it is passed to `end`.
    pub fn final_report(&self, outcome: JobOutcome) -> JobReport {
        let mut report = self.report();
        report.state = match outcome {
            JobOutcome::Completed if report.missing_count == 0 => JobState::Done,
            JobOutcome::Completed => JobState::Failed,
            JobOutcome::Cancelled => JobState::Cancelled,
            JobOutcome::Failed(failure) => {
                if report.state == JobState::Running
                    && matches!(report.mode, JobMode::Warm | JobMode::Check | JobMode::NativePin)
                {
                    // It stopped early, so the files that it never got to are missing too.
                    report.missing_count = report.missing_count.max(report.files.saturating_sub(report.done_files));
                }
                report.error = Some(failure.to_string());
                JobState::Failed
            }
        };
        report
    }

    pub fn end(&self, report: JobReport) {
        debug_assert!(report.state.has_ended());
        *self.report.lock() = report;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three_files_and_one_done() -> Arc<JobProgress> {
        JobProgress::new(JobReport { files: 3, done_files: 1, ..JobReport::default() })
    }

    #[test]
    fn files_that_a_failed_warm_up_never_got_to_are_missing_once_it_had_begun_to_fetch() {
        let progress = three_files_and_one_done();
        let missing_after = |outcome| progress.final_report(outcome).missing_count;
        assert_eq!(missing_after(JobOutcome::Failed(JobFailure::StoreDown(None))), 0);
        progress.set_running();
        assert_eq!(missing_after(JobOutcome::Failed(JobFailure::StoreDown(None))), 2);
        assert_eq!(missing_after(JobOutcome::Cancelled), 0);
    }

    #[test]
    fn a_late_task_does_not_change_the_final_report() {
        let progress = three_files_and_one_done();
        progress.end(progress.final_report(JobOutcome::Cancelled));
        progress.set_running();
        progress.record_done_file();
        assert_eq!(progress.report().state, JobState::Cancelled);
        assert_eq!(progress.report().done_files, 1);
    }
}
