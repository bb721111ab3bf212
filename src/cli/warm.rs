//! `warm` and `pin`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::args::{PinArgs, WarmArgs};
use super::interrupt::catch_interrupt;
use super::jobs::{self, POLL_MILLIS};
use super::mount_path::MountPath;
use super::output::{Output, complain, counted, rate, size};
use super::{CommandResult, UsageError, snapshot};
use crate::clock::Timestamp;
use crate::config::as_text;
use crate::control::request::WaitForJob;
use crate::globs::Globs;
use crate::jobs::{JobId, JobMode, JobReport, JobState, Spec};

const HEAD_START_MILLIS: u64 = 2000;
const HEAD_START_FILES: u64 = 128;

pub fn pin(args: PinArgs, output: Output) -> CommandResult {
    let PinArgs { paths, duration, background, native, group, job } = args;
    let args = WarmArgs { paths, pin: true, pin_for: duration, background, group, job, ..WarmArgs::default() };
    run(args, if native { JobMode::NativePin } else { JobMode::Warm }, output)
}

pub fn warm(args: WarmArgs, output: Output) -> CommandResult {
    let mode = mode_of(&args);
    run(args, mode, output)
}

fn run(mut args: WarmArgs, mode: JobMode, output: Output) -> CommandResult {
    if args.paths.is_empty() {
        args.paths.push(PathBuf::from("."));
    }
    let has_list = args.from_file.is_some() || args.snapshot.is_some();
    ensure!(!has_list || args.paths.len() == 1, UsageError::ListWithSeveralPaths);
    for globs in [&args.include, &args.exclude] {
        Globs::new(globs).map_err(|error| UsageError::Glob(error.into()))?;
    }
    let trees = args.paths.iter().map(|path| MountPath::find(path)).collect::<anyhow::Result<Vec<_>>>()?;
    let mount = &trees[0];
    ensure!(trees.iter().all(|tree| tree.cache_dir() == mount.cache_dir()), UsageError::DifferentMounts);

    let list = match (&args.from_file, &args.snapshot) {
        (Some(list), _) => Some(open_list(list)?),
        (None, Some(snapshot)) => Some(snapshot::open_checked(snapshot)?),
        (None, None) => None,
    };
    let spec = Spec {
        mode,
        paths: trees.iter().map(MountPath::in_mount).collect(),
        has_list,
        list_is_snapshot: args.snapshot.is_some(),
        job: args.job.name(),
        spellings: spellings(mount, &args.paths[0]),
        include: args.include,
        exclude: args.exclude,
        pin: args.pin,
        group: args.group,
        pin_expires: args.pin_for.map(|span| Timestamp::now().plus(span.0)),
        bytes_per_second: args.bandwidth.map(|rate| rate.0),
        ..Spec::default()
    };
    let report = jobs::submit(mount, spec, list)?;
    if args.background {
        if args.follow {
            give_head_start(mount, report.id)?;
        }
        output.report(&report, || vec![format!("started job {}", report.id.0)]);
        return Ok(true);
    }
    catch_interrupt();
    conclude(&jobs::wait(mount, report.id)?, output)
}

fn mode_of(args: &WarmArgs) -> JobMode {
    if args.check {
        JobMode::Check
    } else if args.dry_run {
        JobMode::DryRun
    } else if args.metadata_only {
        JobMode::MetadataOnly
    } else if args.follow {
        JobMode::Follow
    } else {
        JobMode::Warm
    }
}

fn open_list(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(as_text(io::stdin())));
    }
    let open = || {
        let file = File::open(path)?;
        if file.metadata()?.is_dir() {
            return Err(io::Error::from(io::ErrorKind::IsADirectory));
        }
        Ok(file)
    };
    let file = open().with_context(|| format!("cannot read the list {}", path.display()))?;
    Ok(Box::new(as_text(file)))
}

/// The ways in which a list may spell the mount: as the kernel has it, and as the user typed it. Each is an absolute
/// path, with the path in the mount that it stands for.
fn spellings(tree: &MountPath, typed: &Path) -> Vec<(String, String)> {
    let text = |path: &Path| path.to_string_lossy().trim_end_matches('/').to_owned();
    let subtree = tree.mount().map(|mount| text(&mount.subtree)).unwrap_or_default();
    let mut spellings = vec![(text(tree.mountpoint()), subtree)];
    let Ok(typed) = std::path::absolute(typed) else { return spellings };
    for folder in typed.ancestors() {
        if let Ok(above) = MountPath::find(folder)
            && above.mountpoint() == tree.mountpoint()
        {
            spellings.push((text(folder), above.in_mount()));
        }
    }
    spellings
}

/// Readers that start together with the job would miss until it had overtaken them.
fn give_head_start(mount: &MountPath, id: JobId) -> anyhow::Result<()> {
    for _ in 0..HEAD_START_MILLIS / POLL_MILLIS {
        let report = mount.ask(WaitForJob { id, millis: POLL_MILLIS })?;
        if report.state.has_ended() || report.done_files >= HEAD_START_FILES {
            break;
        }
    }
    Ok(())
}

/// Reports on a warm-up that has ended.
pub fn conclude(report: &JobReport, output: Output) -> CommandResult {
    if report.state == JobState::Done && report.files == 0 {
        complain("note: no file was selected");
    }
    let failed_at_once = report.state == JobState::Failed && report.error.is_some() && report.done_files == 0;
    output.report(report, || if failed_at_once { Vec::new() } else { vec![summary(report)] });
    Ok(report.state == JobState::Done && (report.mode != JobMode::DryRun || report.fits))
}

fn summary(report: &JobReport) -> String {
    let all = format!("{} ({})", counted(report.files, "file"), size(report.bytes));
    let some = format!("{} of {all}", report.done_files);
    let uncached_bytes = report.bytes.saturating_sub(report.already_cached_bytes);
    let uncached = size(uncached_bytes);
    let in_group = if report.group { " in the group" } else { "" };
    let seconds = report.seconds;
    match (report.state, report.mode) {
        (JobState::Cancelled, _) => format!("cancelled after {some}; what was fetched stays cached"),
        (_, JobMode::MetadataOnly) => format!("listed {all} in {seconds:.1} s"),
        (_, JobMode::DryRun) => {
            let requests = counted(report.requests, "request");
            let verdict = if report.fits { "fits" } else { "does not fit" };
            let mut space =
                format!("it needs {} of the cache's {}", size(report.needed_bytes), size(report.available_bytes));
            if let Some(available) = report.available_inodes.filter(|_| report.lacks_inodes()) {
                space +=
                    &format!(", and {} inodes where its filesystem has room for {available}", report.needed_inodes);
            }
            format!("{all}, {uncached} of it to fetch in {requests}; it {verdict}: {space}")
        }
        (_, JobMode::Follow) => format!("fetched {some} ahead of the readers"),
        (JobState::Done, JobMode::Check) => format!("{all} cached{in_group} and checked"),
        (JobState::Done, mode @ (JobMode::Warm | JobMode::NativePin)) => {
            let pinned = match (mode, report.pin) {
                (JobMode::NativePin, _) => ", pinned natively",
                (_, true) => ", pinned",
                (_, false) => "",
            };
            let speed = rate(uncached_bytes as f64 / seconds.max(0.001));
            format!("{all} cached{in_group}{pinned} and checked; fetched {uncached} in {seconds:.1} s ({speed})")
        }
        _ => format!("{some} cached and checked; {} missing", report.missing_count),
    }
}
