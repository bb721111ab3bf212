//! Starting a background job in the daemon and waiting for it, and the `jobs` command.

use std::io::Read;
use std::path::Path;

use indicatif::ProgressBar;

use super::CommandResult;
use super::args::JobAction;
use super::interrupt::{catch_interrupt, is_interrupted};
use super::mount_path::MountPath;
use super::output::{Output, complain, counted, json_name, progress_bar, size};
use crate::control::PendingReply;
use crate::control::request::{CancelJob, GetStatus, ListJobs, SubmitJob, WaitForJob};
use crate::jobs::{JobId, JobMode, JobReport, JobState, Spec};

pub const POLL_MILLIS: u64 = 100;

pub fn submit(mount: &MountPath, spec: Spec, mut list: Option<Box<dyn Read>>) -> anyhow::Result<JobReport> {
    let list = list.as_mut().map(|list| list as &mut dyn Read);
    mount.client().send(SubmitJob { spec }, list).and_then(PendingReply::wait).map_err(|error| mount.explain(error))
}

/// Runs a job on one tree to its end.
pub fn run(tree: &MountPath, spec: Spec, list: Option<Box<dyn Read>>) -> anyhow::Result<JobReport> {
    let id = submit(tree, Spec { paths: vec![tree.in_mount()], ..spec }, list)?.id;
    catch_interrupt();
    let report = wait(tree, id)?;
    if report.state == JobState::Cancelled {
        complain("cancelled");
    }
    let status = tree.ask(GetStatus { path: tree.in_mount(), scan_millis: Some(0) }).or_else(|_| tree.status())?;
    let skipped_keys = status.tree.map_or(0, |tree| tree.skipped_keys);
    if skipped_keys > 0 {
        let keys = counted(skipped_keys, "key");
        complain(format!("note: left out {keys} that cannot be a file's name, as with a control character in it"));
    }
    Ok(report)
}

/// Shows progress, and then names what went wrong. An interrupt cancels the job, which would otherwise go on.
pub fn wait(mount: &MountPath, id: JobId) -> anyhow::Result<JobReport> {
    let bar = progress_bar(0);
    let outcome = poll_until_ended(mount, id, &bar);
    bar.finish_and_clear();
    let report = outcome?;
    name_problems(&report);
    Ok(report)
}

fn poll_until_ended(mount: &MountPath, id: JobId, bar: &ProgressBar) -> anyhow::Result<JobReport> {
    loop {
        let report = if is_interrupted() {
            mount.ask(CancelJob { id })?
        } else {
            mount.ask(WaitForJob { id, millis: POLL_MILLIS })?
        };
        if report.state.has_ended() {
            return Ok(report);
        }
        bar.set_length(report.bytes);
        bar.set_position(report.done_bytes);
        bar.set_message(match report.state {
            JobState::Listing => format!("listing, {}", counted(report.files, "file")),
            _ => format!("{}/{} files", report.done_files, report.files),
        });
    }
}

fn name_problems(report: &JobReport) {
    for problem in &report.missing {
        let line = problem.line.map(|line| format!("line {line}: ")).unwrap_or_default();
        complain(format!("{line}{}: {}", problem.path, problem.reason));
    }
    let unnamed = report.missing_count.saturating_sub(report.missing.len() as u64);
    if unnamed > 0 {
        complain(format!("and {unnamed} more"));
    }
    if let Some(error) = &report.error {
        complain(error);
    }
}

pub fn one_line(job: &JobReport) -> String {
    let paths: Vec<String> = job.paths.iter().map(|path| format!("/{path}")).collect();
    let mode = if job.pin { "pin".into() } else { json_name(job.mode) };
    let progress = format!("{} of {}", size(job.done_bytes), size(job.bytes));
    let error = job.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    let user = job.user.map(|uid| format!(" for user {uid}")).unwrap_or_default();
    format!("{:<4} {:<9} {mode} {}{user}, {progress}{error}", job.id.0, json_name(job.state), paths.join(" "))
}

pub fn jobs(mountpoint: &Path, action: Option<JobAction>, output: Output) -> CommandResult {
    let mount = MountPath::find(mountpoint)?;
    match action {
        Some(JobAction::Wait { id }) => {
            let report = wait(&mount, JobId(id))?;
            if !matches!(report.mode, JobMode::Verify | JobMode::Snapshot | JobMode::Export) {
                return super::warm::conclude(&report, output);
            }
            output.report(&report, || vec![one_line(&report)]);
            Ok(report.state == JobState::Done)
        }
        Some(JobAction::Cancel { id }) => {
            let report = mount.ask(CancelJob { id: JobId(id) })?;
            output.report(&report, || vec![one_line(&report)]);
            Ok(true)
        }
        None => {
            let reports = mount.ask(ListJobs)?;
            output.report(&reports, || {
                if reports.is_empty() { vec!["no jobs".into()] } else { reports.iter().map(one_line).collect() }
            });
            Ok(true)
        }
    }
}
