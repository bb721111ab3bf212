//! `profile`: records what a training job does on a mount, and advises on settings.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::Context;
use serde::Serialize;

use super::jobs::POLL_MILLIS;
use super::mount_path::MountPath;
use super::output::{Output, Section, complain, copy_text, counted, paragraphs, rate, size, table};
use super::recording::RemoteRecording;
use super::{CommandResult, interrupt};
use crate::clock::Instant;
use crate::config::Span;
use crate::control::protocol::{Counters, Status};
use crate::paths;
use crate::vfs::{Extent, FileSeen, ProcessSeen, Recording, RequestKind};

/// The upper bounds of the classes of file sizes. One more class has no bound.
const SIZE_CLASSES: [u64; 4] = [64 << 10, 1 << 20, 16 << 20, 256 << 20];
const METADATA_OPERATIONS: [RequestKind; 5] =
    [RequestKind::Lookup, RequestKind::Stat, RequestKind::List, RequestKind::Open, RequestKind::Change];
/// The names in a list may be private.
const LIST_MODE: u32 = 0o600;
const PROCESSES_SHOWN: usize = 10;
const DEFAULT_DURATION: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct ProfileArgs {
    /// Record the whole mount that this path is in. It can be left out if there is only one mount.
    path: Option<PathBuf>,
    /// Record for this long, or until Ctrl-C. The default is 30s, or until COMMAND ends.
    #[arg(long = "for", value_name = "DURATION")]
    duration: Option<Span>,
    /// Write the names of the files that were read to this file, in order, for `tierfs warm --from-file`.
    #[arg(long, value_name = "FILE")]
    list: Option<PathBuf>,
    /// Leave passthrough and the page cache on. The job keeps its speed, but the reads that they serve are not seen.
    #[arg(long)]
    light: bool,
    /// Run this command while recording. Its standard output goes to standard error.
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn profile(args: ProfileArgs, output: Output) -> CommandResult {
    let mount = MountPath::or_only_mount(args.path.as_deref())?;
    // The list is opened now, so that a wrong path is found before the job runs. It is emptied only at the end.
    let list = match &args.list {
        Some(path) => Some(
            File::options().create(true).append(true).mode(LIST_MODE).open(path).with_context(|| unwritable(path))?,
        ),
        None => None,
    };
    let before = mount.status()?;
    let remote = RemoteRecording::new(&mount, !args.light);
    remote.take(Extent::Nothing)?;
    let mut job = start_job(&args.command)?;
    record(&remote, args.duration, job.as_mut())?;
    let recording = remote.finish()?;
    if let (Some(list), Some(path)) = (&list, &args.list) {
        write_list(list, mount.mountpoint(), &recording).with_context(|| unwritable(path))?;
    }
    let profile = Profile::new(&recording, &before.counters, &mount.status()?);
    output.report(&profile, || profile.lines());

    let Some(mut job) = job else { return Ok(true) };
    let exit = job.wait()?;
    if !exit.success() {
        complain(format!("the job ended with {exit}"));
    }
    Ok(exit.success())
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn start_job(command: &[String]) -> anyhow::Result<Option<Child>> {
    let Some((program, arguments)) = command.split_first() else { return Ok(None) };
    // The job's own output must not end up in a JSON report.
    let job = Command::new(program).args(arguments).stdout(io::stderr()).spawn();
    Ok(Some(job.with_context(|| format!("cannot run {program}"))?))
}

/// Keeps the recording going until its time is up, the job ends, or the user interrupts.
fn record(remote: &RemoteRecording, duration: Option<Span>, mut job: Option<&mut Child>) -> anyhow::Result<()> {
    let limit = match duration {
        Some(span) => span.0,
        None if job.is_some() => Duration::MAX,
        None => DEFAULT_DURATION,
    };
    let started = Instant::now();
    interrupt::catch_interrupt();
    if job.is_none() {
        complain(format!("recording for {}; Ctrl-C ends it sooner", humantime::format_duration(limit)));
    }
    while started.elapsed() < limit && !interrupt::is_interrupted() {
        if let Some(job) = &mut job
            && !matches!(job.try_wait(), Ok(None))
        {
            break;
        }
        std::thread::sleep(Duration::from_millis(POLL_MILLIS));
        remote.take(Extent::Nothing)?;
    }
    Ok(())
}

fn is_input(file: &FileSeen) -> bool {
    !file.was_opened_for_writing && file.written_bytes == 0
}

/// Each line is a path in the mount. A path that no file there could have is left out.
fn write_list(list: &File, mountpoint: &Path, recording: &Recording) -> io::Result<()> {
    let mut text = String::new();
    for file in &recording.files {
        if is_input(file) && file.path.split('/').all(paths::is_valid_name) {
            text += &format!("{}/{}\n", mountpoint.display(), file.path);
        }
    }
    // A pipe or a terminal has no length to set.
    let _ = list.set_len(0);
    copy_text(text.as_bytes(), list)
}

#[derive(Serialize)]
struct SizeClass {
    up_to_bytes: Option<u64>,
    files: u64,
}

fn size_classes(sizes: &[u64]) -> Vec<SizeClass> {
    let bounds = SIZE_CLASSES.map(Some).into_iter().chain([None]);
    let mut classes: Vec<SizeClass> = bounds.map(|up_to_bytes| SizeClass { up_to_bytes, files: 0 }).collect();
    for &size in sizes {
        classes[SIZE_CLASSES.partition_point(|&bound| bound <= size)].files += 1;
    }
    classes
}

/// The report. Its fields are those of `--json`.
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
    requests: BTreeMap<RequestKind, u64>,
    metadata_requests_per_second: f64,
    mean_concurrency: f64,
    peak_concurrency: u64,
    downloaded_bytes: u64,
    store_wait_seconds: f64,
    processes: Vec<ProcessSeen>,
    advice: Vec<String>,
}

impl Profile {
    fn new(recording: &Recording, before: &Counters, after: &Status) -> Self {
        let grown = |counter: fn(&Counters) -> u64| counter(&after.counters).saturating_sub(counter(before));
        let seconds = recording.seconds.max(0.001);
        let mut sizes: Vec<u64> = recording.files.iter().map(|file| file.size).collect();
        sizes.sort_unstable();
        let metadata_requests: u64 =
            METADATA_OPERATIONS.iter().filter_map(|operation| recording.requests.get(operation)).sum();
        // The sum of no floats would be -0.
        let waited_seconds = recording.processes.iter().fold(0.0, |sum, process| sum + process.waited_seconds);
        let mut profile = Self {
            seconds,
            files: sizes.len() as u64,
            more_files_than_counted: recording.is_cut,
            median_file_bytes: sizes.get(sizes.len() / 2).copied().unwrap_or(0),
            file_sizes: size_classes(&sizes),
            working_set_bytes: recording.files.iter().filter(|file| is_input(file)).map(|file| file.size).sum(),
            read_bytes: recording.sequential_read_bytes + recording.random_read_bytes,
            written_bytes: recording.written_bytes,
            sequential_read_bytes: recording.sequential_read_bytes,
            random_read_bytes: recording.random_read_bytes,
            passthrough_opens: recording.passthrough_opens,
            requests: recording.requests.clone(),
            metadata_requests_per_second: metadata_requests as f64 / seconds,
            mean_concurrency: waited_seconds / seconds,
            peak_concurrency: recording.peak_concurrency,
            downloaded_bytes: grown(|counters| counters.downloaded_bytes),
            store_wait_seconds: grown(|counters| counters.store_wait_micros) as f64 / 1e6,
            processes: recording.processes.clone(),
            advice: Vec::new(),
        };
        profile.advice = profile.advise(after, grown(|counters| counters.list_requests));
        profile
    }

    fn advise(&self, status: &Status, list_requests: u64) -> Vec<String> {
        let mut advice = Vec::new();
        let mut add = |text: &str| advice.push(text.to_owned());
        if self.requests.is_empty() {
            add("Nothing used the mount. Start the job first, or name it after `--`.");
        }

        let capacity_bytes: u64 = status.disks.iter().map(|disk| disk.capacity_bytes).sum();
        let capacity = size(capacity_bytes);
        let wanted = size(self.working_set_bytes / 10 * 11);
        let fits = self.working_set_bytes <= capacity_bytes;
        if !fits {
            add(&format!(
                "The files read do not fit in the cache's {capacity}. Give it --cache-size {wanted} or more, pool \
                 nodes in a cache group, or use `warm --follow`."
            ));
        } else if self.files > 0 {
            add(&format!(
                "The files read so far take --cache-size {wanted}, and the cache has {capacity}. A whole epoch may \
                 take more."
            ));
        }

        let is_waiting = self.store_wait_seconds > 0.1 * self.seconds;
        if is_waiting && fits {
            add("Readers waited for the store. Run `tierfs warm` on the dataset before the job.");
        }
        if is_waiting && self.peak_concurrency < 8 {
            add("Few requests ran at once, so each paid the store's whole latency. Give the loader more workers.");
        }
        if is_waiting && self.random_read_bytes > self.sequential_read_bytes {
            add("Most reads were scattered, and each miss fetches 1 MiB. Warm these files whole, and keep \
                 --prefetch on.");
        }

        let has_small_files = self.files >= 100 && self.median_file_bytes < 1 << 20;
        let only_reads = self.written_bytes == 0 && !self.requests.contains_key(&RequestKind::Change);
        if has_small_files && only_reads && status.sources.iter().any(|source| !source.read_only) {
            add("Nothing was written. --read-only makes opening small files cheaper.");
        }
        if has_small_files && self.metadata_requests_per_second > 2000.0 {
            add("Opening small files is the main cost. Read them from a `tierfs export`, which has no FUSE in its \
                 path.");
        }

        if list_requests as f64 > 20.0 * self.seconds {
            add("Names were often asked of the store. If the dataset does not change, `tierfs pin` it or raise \
                 --metadata-ttl.");
        }
        let syncs = self.requests.get(&RequestKind::Sync).copied().unwrap_or(0);
        if syncs as f64 > 2.0 * self.seconds {
            add("The job calls fsync often, and by default each one is an upload. Put such files under --scratch, \
                 or weigh --fsync local.");
        }
        if self.files > 0 && !status.passthrough {
            let reason = status.passthrough_off_reason.as_deref().unwrap_or_default();
            add(&format!("Passthrough is off ({reason}), so cached reads go through the daemon. See `tierfs doctor`."));
        }
        advice
    }

    fn lines(&self) -> Vec<String> {
        let row = |process: &ProcessSeen| {
            let waited = format!("{:.2} s", process.waited_seconds);
            [process.pid.to_string(), process.name.clone(), process.requests.to_string(), waited]
        };
        let rows = self.processes.iter().take(PROCESSES_SHOWN).map(row);
        let advice = self.advice.iter().map(|advice| format!("- {advice}")).collect();
        paragraphs([self.figures(), table(["pid", "process", "requests", "waited"], rows), advice])
    }

    fn figures(&self) -> Vec<String> {
        let mut section = Section::new(format!("recorded for {:.1} s", self.seconds));
        let at_least = if self.more_files_than_counted { "at least " } else { "" };
        let median = size(self.median_file_bytes);
        section.row("files", format!("{at_least}{}, median {median}: {}", self.files, self.describe_sizes()));
        section.row("working set", format!("{at_least}{}", size(self.working_set_bytes)));
        section.row("read", self.describe_traffic(self.read_bytes));
        let sequential = percent(self.sequential_read_bytes, self.read_bytes);
        let random = percent(self.random_read_bytes, self.read_bytes);
        section.row("pattern", format!("{sequential} sequential, {random} random"));
        section.row("written", self.describe_traffic(self.written_bytes));
        section.row("metadata", format!("{:.0} requests/s", self.metadata_requests_per_second));
        let mean = self.mean_concurrency;
        section.row("concurrency", format!("{mean:.1} requests on average, {} at most", self.peak_concurrency));
        let downloaded = size(self.downloaded_bytes);
        section.row("store", format!("{downloaded} downloaded; readers waited {:.1} s", self.store_wait_seconds));
        if self.passthrough_opens > 0 {
            let opens = counted(self.passthrough_opens, "open");
            section.row("unseen", format!("the reads and writes of {opens} on passthrough"));
        }
        section.into_lines()
    }

    fn describe_sizes(&self) -> String {
        let describe = |class: &SizeClass| match class.up_to_bytes {
            Some(bytes) => format!("{} under {}", class.files, size(bytes)),
            None => format!("{} larger", class.files),
        };
        self.file_sizes.iter().filter(|class| class.files > 0).map(describe).collect::<Vec<_>>().join(", ")
    }

    fn describe_traffic(&self, bytes: u64) -> String {
        let share = percent(bytes, self.read_bytes + self.written_bytes);
        format!("{} ({}, {share} of all bytes)", size(bytes), rate(bytes as f64 / self.seconds))
    }
}

fn percent(part: u64, whole: u64) -> String {
    format!("{:.0}%", 100.0 * part as f64 / whole.max(1) as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_exactly_a_bound_is_in_the_class_above() {
        let classes = size_classes(&[0, (64 << 10) - 1, 64 << 10, 256 << 20]);
        assert_eq!(classes.iter().map(|class| class.files).collect::<Vec<_>>(), [2, 1, 0, 0, 1]);
    }

    #[test]
    fn the_list_holds_only_paths_in_the_mount() {
        let seen = |path: &str| FileSeen { path: path.into(), ..FileSeen::default() };
        let files = ["a/b", "../etc/passwd", "a\n/etc/passwd"].map(seen).into();
        let list = tempfile::NamedTempFile::new().unwrap();
        write_list(list.as_file(), Path::new("/mnt"), &Recording { files, ..Recording::default() }).unwrap();
        assert_eq!(std::fs::read_to_string(list.path()).unwrap(), "/mnt/a/b\n");
    }
}
