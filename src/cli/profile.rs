//! `profile`: records what a job does on a mount, and advises on settings.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use serde::Serialize;

use super::interrupt;
use super::output::{Output, complain, counted, labelled, size, table};
use super::target::Target;
use super::{Outcome, jobs};
use crate::clock::Instant;
use crate::config::Span;
use crate::control::protocol::{Request, Status};
use crate::vfs::{Extent, FileSeen, Operation, ProcessSeen, Recording};

const SIZE_CLASSES: [u64; 5] = [64 << 10, 1 << 20, 16 << 20, 256 << 20, u64::MAX];
const PROCESSES_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct ProfileArgs {
    /// A path in the mount; the whole mount is recorded [default: the only mount]
    path: Option<PathBuf>,
    /// Ctrl-C ends it sooner [default: 30s, or until COMMAND ends]
    #[arg(long = "for", value_name = "DURATION")]
    duration: Option<Span>,
    /// Write the files that were read, in order, as a list for `warm --from-file`
    #[arg(long, value_name = "FILE")]
    list: Option<PathBuf>,
    /// Leave passthrough on: the job keeps its speed, but only opens of cached files are seen
    #[arg(long)]
    light: bool,
    /// A job to run meanwhile
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Serialize)]
struct SizeClass {
    up_to_bytes: Option<u64>,
    files: u64,
}

#[derive(Serialize)]
struct Profile {
    seconds: f64,
    files: u64,
    more_files_than_counted: bool,
    median_file_bytes: u64,
    file_sizes: Vec<SizeClass>,
    working_set_bytes: u64,
    read_bytes: u64,
    written_bytes: u64,
    sequential_read_bytes: u64,
    random_read_bytes: u64,
    passthrough_opens: u64,
    requests: std::collections::BTreeMap<Operation, u64>,
    metadata_requests_per_second: f64,
    mean_concurrency: f64,
    peak_concurrency: u64,
    downloaded_bytes: u64,
    store_wait_seconds: f64,
    processes: Vec<ProcessSeen>,
    advice: Vec<String>,
}

fn is_input(file: &&FileSeen) -> bool {
    !file.was_opened_for_writing && file.written_bytes == 0
}

fn sum_up(recording: &Recording, before: &Status, after: &Status) -> Profile {
    let grown = |name: &str| {
        after.counters.get(name).zip(before.counters.get(name)).map_or(0, |(now, then)| now.saturating_sub(*then))
    };
    let (seconds, mut sizes) =
        (recording.seconds.max(0.001), recording.files.iter().map(|file| file.size).collect::<Vec<_>>());
    sizes.sort_unstable();
    let class = |(from, to): (u64, u64)| SizeClass {
        up_to_bytes: (to < u64::MAX).then_some(to),
        files: sizes.iter().filter(|&&size| (from..to).contains(&size)).count() as u64,
    };
    let metadata: u64 = [Operation::Lookup, Operation::Stat, Operation::List, Operation::Open, Operation::Change]
        .iter()
        .filter_map(|it| recording.requests.get(it))
        .sum();
    let mut profile = Profile {
        seconds,
        files: sizes.len() as u64,
        more_files_than_counted: recording.is_cut,
        median_file_bytes: sizes.get(sizes.len() / 2).copied().unwrap_or(0),
        file_sizes: [0].into_iter().chain(SIZE_CLASSES).zip(SIZE_CLASSES).map(class).collect(),
        working_set_bytes: recording.files.iter().filter(is_input).map(|file| file.size).sum(),
        read_bytes: recording.sequential_read_bytes + recording.random_read_bytes,
        written_bytes: recording.written_bytes,
        sequential_read_bytes: recording.sequential_read_bytes,
        random_read_bytes: recording.random_read_bytes,
        passthrough_opens: recording.passthrough_opens,
        requests: recording.requests.clone(),
        metadata_requests_per_second: metadata as f64 / seconds,
        mean_concurrency: recording.processes.iter().fold(0.0, |sum, process| sum + process.waited_seconds) / seconds,
        peak_concurrency: recording.peak_concurrency,
        downloaded_bytes: grown("downloaded_bytes"),
        store_wait_seconds: grown("store_wait_micros") as f64 / 1e6,
        processes: recording.processes.clone(),
        advice: Vec::new(),
    };
    profile.advice = advice(&profile, after, grown("list_requests"));
    profile
}

fn advice(it: &Profile, status: &Status, listings: u64) -> Vec<String> {
    let capacity: u64 = status.disks.iter().map(|disk| disk.capacity_bytes).sum();
    let (wanted, is_waiting) = (size(it.working_set_bytes / 10 * 11), it.store_wait_seconds > 0.1 * it.seconds);
    let (is_small, only_reads) = (
        it.files >= 100 && it.median_file_bytes < 1 << 20,
        it.written_bytes == 0 && !it.requests.contains_key(&Operation::Change),
    );
    let syncs = it.requests.get(&Operation::Sync).copied().unwrap_or(0);
    let advice = [
(it.requests.is_empty(), "Nothing used the mount. Start the job first, or name it after `--`.".to_owned()),
(it.working_set_bytes > capacity, format!("The files read do not fit in the cache's {}. Give it --cache-size {wanted} or more, pool nodes in a cache group, or use `warm --follow`.", size(capacity))),
(it.files > 0 && it.working_set_bytes <= capacity, format!("The files read so far take --cache-size {wanted}, and the cache has {}. A whole epoch may take more.", size(capacity))),
(is_waiting && it.working_set_bytes <= capacity, "Readers waited for the store. Run `tierfs warm` on the dataset before the job.".into()),
(is_waiting && it.peak_concurrency < 8, "Few requests ran at once, so each paid the store's whole latency. Give the loader more workers.".into()),
(is_waiting && it.random_read_bytes > it.sequential_read_bytes, "Most reads were scattered, and each miss fetches 1 MiB. Warm these files whole, and keep --prefetch on.".into()),
(is_small && only_reads && status.sources.iter().any(|source| !source.read_only), "Nothing was written. --read-only makes opening small files cheaper.".into()),
(is_small && it.metadata_requests_per_second > 2000.0, "Opening small files is the main cost. Read them from a `tierfs export`, which has no FUSE in its path.".into()),
(listings as f64 > 20.0 * it.seconds, "Names were often asked of the store. If the dataset does not change, `tierfs pin` it or raise --metadata-ttl.".into()),
(syncs as f64 > 2.0 * it.seconds, "The job calls fsync often, and by default each one is an upload. Put such files under --scratch, or weigh --fsync local.".into()),
(it.files > 0 && !status.passthrough, format!("Passthrough is off ({}), so cached reads go through the daemon. See `tierfs doctor`.", status.passthrough_off_reason.as_deref().unwrap_or_default())),
];
    advice.into_iter().filter(|advice| advice.0).map(|advice| advice.1).collect()
}

fn lines(it: &Profile) -> Vec<String> {
    let (share, at_least) = (
        |part: u64, whole: u64| format!("{:.0}%", 100.0 * part as f64 / whole.max(1) as f64),
        if it.more_files_than_counted { "at least " } else { "" },
    );
    let flow = |bytes: u64| {
        format!(
            "{} ({}/s, {} of all bytes)",
            size(bytes),
            size((bytes as f64 / it.seconds) as u64),
            share(bytes, it.read_bytes + it.written_bytes)
        )
    };
    let classes = it.file_sizes.iter().filter(|class| class.files > 0).map(|class| {
        format!(
            "{} {}",
            class.files,
            class.up_to_bytes.map_or("larger".into(), |bytes| format!("under {}", size(bytes)))
        )
    });
    let mut rows = vec![
        (
            "files",
            format!(
                "{at_least}{}, median {}: {}",
                it.files,
                size(it.median_file_bytes),
                classes.collect::<Vec<_>>().join(", ")
            ),
        ),
        ("working set", format!("{at_least}{}", size(it.working_set_bytes))),
        ("read", flow(it.read_bytes)),
        (
            "pattern",
            format!(
                "{} sequential, {} random",
                share(it.sequential_read_bytes, it.read_bytes),
                share(it.random_read_bytes, it.read_bytes)
            ),
        ),
        ("written", flow(it.written_bytes)),
        ("metadata", format!("{:.0} requests/s", it.metadata_requests_per_second)),
        ("concurrency", format!("{:.1} requests on average, {} at most", it.mean_concurrency, it.peak_concurrency)),
        ("store", format!("{} downloaded; readers waited {:.1} s", size(it.downloaded_bytes), it.store_wait_seconds)),
    ];
    rows.extend((it.passthrough_opens > 0).then(|| {
        ("unseen", format!("the reads and writes of {} on passthrough", counted(it.passthrough_opens, "open")))
    }));
    let process = |it: &ProcessSeen| {
        [it.pid.to_string(), it.name.clone(), it.requests.to_string(), format!("{:.2} s", it.waited_seconds)]
    };
    let processes =
        table(["pid", "process", "requests", "waited"], it.processes.iter().take(PROCESSES_SHOWN).map(process));
    let advice = it.advice.iter().map(|advice| format!("- {advice}")).collect();
    [labelled(format!("recorded for {:.1} s", it.seconds), rows), processes, advice].join(&String::new())
}

pub fn profile(args: ProfileArgs, output: Output) -> Outcome {
    let (target, id) = (Target::or_only_mount(args.path.as_deref())?, fastrand::u64(..));
    let unwritable = |path: &PathBuf| format!("cannot write {}", path.display());
    let list = args
        .list
        .as_ref()
        .map(|path| File::options().create(true).append(true).open(path).with_context(|| unwritable(path)))
        .transpose()?;
    let status = || target.status();
    let watch = |extent| target.ask::<Recording>(&Request::Watch { id, sees_every_read: !args.light, extent });
    let (before, _) = (status()?, watch(Extent::Nothing)?);
    // The job's own output must not end up in a JSON report.
    let start = |(program, rest): (&String, &[String])| {
        Command::new(program)
            .args(rest)
            .stdout(std::io::stderr())
            .spawn()
            .with_context(|| format!("cannot run {program}"))
    };
    let mut job = args.command.split_first().map(start).transpose().inspect_err(|_| drop(watch(Extent::AllAndStop)))?;
    let (started, limit) = (
        Instant::now(),
        args.duration.map_or(if job.is_some() { Duration::MAX } else { Duration::from_secs(30) }, |span| span.0),
    );
    interrupt::catch_interrupt();
    if job.is_none() {
        complain(format!("recording for {}; Ctrl-C ends it sooner", humantime::format_duration(limit)));
    }
    while started.elapsed() < limit
        && !interrupt::is_interrupted()
        && job.as_mut().is_none_or(|job| matches!(job.try_wait(), Ok(None)))
    {
        std::thread::sleep(Duration::from_millis(jobs::POLL_MILLIS));
        watch(Extent::Nothing)?;
    }
    let recording = watch(Extent::AllAndStop)?;
    if let (Some(list), Some(path)) = (list, &args.list) {
        let (_, mut list, root) = (list.set_len(0), BufWriter::new(&list), target.mount.mountpoint.display());
        let written =
            recording.files.iter().filter(is_input).try_for_each(|file| writeln!(list, "{root}/{}", file.path));
        written.and_then(|()| list.flush()).with_context(|| unwritable(path))?;
    }
    let profile = sum_up(&recording, &before, &status()?);
    output.report(&profile, || lines(&profile));
    let failure = job.map(|mut job| job.wait()).transpose()?.filter(|ended| !ended.success());
    Ok(failure.inspect(|ended| complain(format!("the job ended with {ended}"))).is_none())
}
