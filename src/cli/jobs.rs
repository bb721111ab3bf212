//! Starting a job in the daemon and waiting for it, and the `jobs` command.

use std::io::Read;
use std::path::Path;

use anyhow::Context;

use super::Outcome;
use super::args::JobAction;
use super::interrupt::{catch_interrupt, is_interrupted};
use super::output::{Output, complain, counted, progress_bar, size, word};
use super::target::Target;
use crate::control::protocol::{Request, Status};
use crate::jobs::{JobId, Mode, Report, Spec, State};

pub const POLL_MILLIS: u64 = 100;

pub fn submit(target: &Target, spec: Spec, mut list: Option<Box<dyn Read>>) -> anyhow::Result<Report> {
    let sent = target.send(&Request::Submit(spec), list.as_mut().map(|list| list as &mut dyn Read));
    sent.and_then(|sent| sent.answer()).with_context(|| target.resolved.display().to_string())
}

/// Runs a job on the target's path to its end.
pub fn run(target: &Target, spec: Spec, list: Option<Box<dyn Read>>) -> anyhow::Result<Report> {
    let id = submit(target, Spec { paths: vec![target.path.clone()], ..spec }, list)?.id;
    catch_interrupt();
    let report = wait(target, id)?;
    if report.state == State::Cancelled {
        complain("cancelled");
    }
    let status: Status = target
        .ask(&Request::Status { path: target.path.clone(), scan_millis: Some(0) })
        .or_else(|_| target.status())?;
    if let Some(skipped @ 1..) = status.tree.map(|tree| tree.skipped_keys) {
        complain(format!(
            "note: left out {} that cannot be a file's name, as with a control character in it",
            counted(skipped, "key")
        ));
    }
    Ok(report)
}

/// Shows progress, and then names what went wrong. An interrupt cancels the job, which would otherwise go on.
pub fn wait(target: &Target, id: JobId) -> anyhow::Result<Report> {
    let bar = progress_bar(0);
    let report = loop {
        let request =
            if is_interrupted() { Request::CancelJob(id) } else { Request::WaitForJob { id, millis: POLL_MILLIS } };
        let report: Report = target.ask(&request).inspect_err(|_| bar.finish_and_clear())?;
        if report.state.has_ended() {
            break report;
        }
        bar.set_length(report.bytes);
        bar.set_position(report.done_bytes);
        bar.set_message(match report.state {
            State::Listing => format!("listing, {}", counted(report.files, "file")),
            _ => format!("{}/{} files", report.done_files, report.files),
        });
    };
    bar.finish_and_clear();
    for problem in &report.missing {
        let line = problem.line.map(|line| format!("line {line}: ")).unwrap_or_default();
        complain(format!("{line}{}: {}", problem.path, problem.reason));
    }
    if let more @ 1.. = report.missing_count - report.missing.len() as u64 {
        complain(format!("and {more} more"));
    }
    report.error.iter().for_each(complain);
    Ok(report)
}

pub fn one_line(job: &Report) -> String {
    let paths: Vec<String> = job.paths.iter().map(|path| format!("/{path}")).collect();
    let (mode, progress) = (
        if job.pin { "pin".into() } else { word(job.mode) },
        format!("{} of {}", size(job.done_bytes), size(job.bytes)),
    );
    let error = job.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    format!("{:<4} {:<9} {mode} {}, {progress}{error}", job.id.0, word(job.state), paths.join(" "))
}

pub fn jobs(mountpoint: &Path, action: Option<JobAction>, output: Output) -> Outcome {
    let target = Target::find(mountpoint)?;
    match action {
        Some(JobAction::Wait { id }) => {
            let report = wait(&target, JobId(id))?;
            if !matches!(report.mode, Mode::Verify | Mode::Snapshot | Mode::Export) {
                return super::warm::conclude(&report, output);
            }
            output.report(&report, || vec![one_line(&report)]);
            return Ok(report.state == State::Done);
        }
        Some(JobAction::Cancel { id }) => {
            let report: Report = target.ask(&Request::CancelJob(JobId(id)))?;
            output.report(&report, || vec![one_line(&report)]);
        }
        None => {
            let reports: Vec<Report> = target.ask(&Request::Jobs)?;
            output.report(&reports, || {
                if reports.is_empty() { vec!["no jobs".into()] } else { reports.iter().map(one_line).collect() }
            });
        }
    }
    Ok(true)
}
