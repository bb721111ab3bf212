//! `warm` and `pin`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::args::WarmArgs;
use super::interrupt::catch_interrupt;
use super::jobs::{POLL_MILLIS, submit, wait};
use super::output::{Output, complain, counted, size};
use super::target::Target;
use super::{Outcome, UsageError};
use crate::clock::Timestamp;
use crate::config::as_text;
use crate::control::protocol::Request;
use crate::globs::Globs;
use crate::jobs::{JobId, Mode, Report, Spec, State};

const HEAD_START_MILLIS: u64 = 2000;
const HEAD_START_FILES: u64 = 128;

fn open_list(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(as_text(std::io::stdin())));
    }
    let file = File::open(path).and_then(|file| {
        if file.metadata()?.is_dir() { Err(std::io::ErrorKind::IsADirectory.into()) } else { Ok(file) }
    });
    Ok(Box::new(as_text(file.with_context(|| format!("cannot read the list {}", path.display()))?)))
}

/// The ways in which a list may spell the mount: as the kernel has it, and as the user typed it.
fn spellings(target: &Target, typed: &Path) -> Vec<(String, String)> {
    let text = |path: &Path| path.to_string_lossy().trim_end_matches('/').to_owned();
    let mut spellings = vec![(text(&target.mount.mountpoint), text(&target.mount.subtree))];
    for folder in std::path::absolute(typed).iter().flat_map(|typed| typed.ancestors()) {
        spellings
            .extend(Target::find(folder).ok().filter(|it| it.mount == target.mount).map(|it| (text(folder), it.path)));
    }
    spellings
}

pub fn warm(mut args: WarmArgs, output: Output) -> Outcome {
    if args.paths.is_empty() {
        args.paths.push(PathBuf::from("."));
    }
    if (args.from_file.is_some() || args.snapshot.is_some()) && args.paths.len() > 1 {
        return Err(UsageError("--from-file and --snapshot take one PATH, which their paths start from".into()).into());
    }
    Globs::new(&args.include).and(Globs::new(&args.exclude)).map_err(|error| UsageError(error.to_string()))?;
    let targets = args.paths.iter().map(|path| Target::find(path)).collect::<anyhow::Result<Vec<_>>>()?;
    let target = &targets[0];
    if targets.iter().any(|other| other.mount.cache_dir != target.mount.cache_dir) {
        return Err(UsageError("these paths are in different mounts; warm each mount by itself".into()).into());
    }
    let modes = [
        (args.check, Mode::Check),
        (args.dry_run, Mode::DryRun),
        (args.metadata_only, Mode::MetadataOnly),
        (args.follow, Mode::Follow),
    ];
    let spec = Spec {
        mode: modes.into_iter().find(|mode| mode.0).map_or(Mode::Warm, |mode| mode.1),
        paths: targets.iter().map(|target| target.path.clone()).collect(),
        has_list: args.from_file.is_some() || args.snapshot.is_some(),
        list_is_snapshot: args.snapshot.is_some(),
        job: args.job.name(),
        spellings: spellings(target, &args.paths[0]),
        include: args.include,
        exclude: args.exclude,
        pin: args.pin,
        group: args.group,
        pin_expires: args.pin_for.map(|span| Timestamp::now().plus(span.0)),
        bytes_per_second: args.bandwidth.map(|rate| rate.0),
        ..Spec::default()
    };
    let list = args.from_file.as_deref().map(open_list).or(args.snapshot.as_deref().map(super::snapshot::open_checked));
    let report = submit(target, spec, list.transpose()?)?;
    if args.background {
        if args.follow {
            give_head_start(target, report.id)?;
        }
        output.report(&report, || vec![format!("started job {}", report.id.0)]);
        return Ok(true);
    }
    catch_interrupt();
    conclude(&wait(target, report.id)?, output)
}

/// Readers that start together with the job would miss until it had overtaken them.
fn give_head_start(target: &Target, id: JobId) -> anyhow::Result<()> {
    for _ in 0..HEAD_START_MILLIS / POLL_MILLIS {
        let report: Report = target.ask(&Request::WaitForJob { id, millis: POLL_MILLIS })?;
        if report.state.has_ended() || report.done_files >= HEAD_START_FILES {
            break;
        }
    }
    Ok(())
}

pub fn conclude(report: &Report, output: Output) -> Outcome {
    if report.state == State::Done && report.files == 0 {
        complain("note: no file was selected");
    }
    output.report(report, || summary(report).into_iter().collect());
    Ok(report.state == State::Done && (report.mode != Mode::DryRun || report.fits))
}

fn summary(report: &Report) -> Option<String> {
    let (all, to_fetch) = (
        format!("{} ({})", counted(report.files, "file"), size(report.bytes)),
        report.bytes - report.already_cached_bytes,
    );
    let place = if report.group { " in the group" } else { "" };
    let some = format!("{} of {all}", report.done_files);
    Some(match (report.state, report.mode) {
        (State::Cancelled, _) => format!("cancelled after {some}; what was fetched stays cached"),
        (State::Failed, _) if report.error.is_some() && report.done_files == 0 => return None,
        (_, Mode::MetadataOnly) => format!("listed {all} in {:.1} s", report.seconds),
        (_, Mode::DryRun) => {
            let verdict = if report.fits { "fits" } else { "does not fit" };
            let (needed, available, requests) =
                (size(report.needed_bytes), size(report.available_bytes), counted(report.requests, "request"));
            format!(
                "{all}, {} of it to fetch in {requests}; it {verdict}: it needs {needed} of the cache's {available}",
                size(to_fetch)
            )
        }
        (_, Mode::Follow) => format!("fetched {some} ahead of the readers"),
        (State::Done, Mode::Check) => format!("{all} cached{place} and checked"),
        (State::Done, Mode::Warm) => {
            let (pinned, rate) =
                (if report.pin { ", pinned" } else { "" }, (to_fetch as f64 / report.seconds.max(0.001)) as u64);
            format!(
                "{all} cached{place}{pinned} and checked; fetched {} in {:.1} s ({}/s)",
                size(to_fetch),
                report.seconds,
                size(rate)
            )
        }
        _ => format!("{some} cached and checked; {} missing", report.missing_count),
    })
}
