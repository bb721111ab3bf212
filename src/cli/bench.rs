//! `bench`: sets the stage in a new folder, runs the workloads, and holds them to their targets.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use indicatif::ProgressBar;

use super::interrupt;
use super::output::{Output, complain, size, table, word};
use super::target::Target;
use super::{Outcome, UsageError, jobs};
use crate::bench::{self, Plan, Results, Stage, Workload};
use crate::cache::Evicted;
use crate::config::{Size, Span};
use crate::control::protocol::{Backlog, Request};

/// MLPerf's own rule, which keeps the page cache from serving the dataset.
const TIMES_MEMORY: u64 = 5;
const MAX_FILES: u64 = 10_000_000;
const EVICT_WITHIN_MILLIS: u64 = 60_000;

#[derive(clap::Args)]
pub struct BenchArgs {
    /// Any folder, on any filesystem; a new one is made in it, and removed
    dir: PathBuf,
    /// May be repeated [default: all]
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Workload>,
    /// Where to start; with --target it must feed this many
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=256))]
    accelerators: u16,
    /// Where the search for the most ends
    #[arg(long, value_name = "N", default_value = "64", value_parser = clap::value_parser!(u16).range(1..=256))]
    max_accelerators: u16,
    /// Of each dataset; one exists at a time
    #[arg(long, value_name = "SIZE", default_value = "8GiB")]
    size: Size,
    /// Shrinks samples and steps alike, from 0.001 to 1
    #[arg(long, default_value = "1")]
    scale: f64,
    /// How long each number of accelerators is tried for
    #[arg(long, value_name = "DURATION", default_value = "5s")]
    trial_time: Span,
    /// Writers of the checkpoint
    #[arg(long, value_name = "N", default_value = "8", value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: u16,
    /// Of the checkpoint, in all [default: --size]
    #[arg(long, value_name = "SIZE")]
    checkpoint_size: Option<Size>,
    /// A shell command that empties another mount's cache
    #[arg(long, value_name = "COMMAND")]
    before_cold: Option<String>,
    /// Also write a report with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Exit 1 unless these epochs keep --accelerators above the workload's threshold
    #[arg(long, value_delimiter = ',', value_parser = ["cold", "warm"], help_heading = "Targets")]
    target: Vec<String>,
    /// Exit 1 if closing the checkpoint takes longer
    #[arg(long, value_name = "DURATION", help_heading = "Targets")]
    max_close: Option<Span>,
    /// The same, until it is durable
    #[arg(long, value_name = "DURATION", help_heading = "Targets")]
    max_durable: Option<Span>,
    /// The same, for restoring it
    #[arg(long, value_name = "DURATION", help_heading = "Targets")]
    max_restore: Option<Span>,
}

struct Surroundings {
    before_cold: Option<String>,
    spinner: ProgressBar,
}

fn each_file(folder: &Path, act: impl Fn(File) -> io::Result<()>) -> io::Result<()> {
    fs::read_dir(folder)?.try_for_each(|entry| act(File::open(entry?.path())?))
}

impl Surroundings {
    /// Returns once none of the folder is cached. An open file stays, and the kernel reports a close only later.
    fn evict(&self, target: &Target) -> io::Result<()> {
        let request = Request::Evict { path: target.path.clone(), job: Some("bench".into()) };
        for _ in 0..EVICT_WITHIN_MILLIS / jobs::POLL_MILLIS {
            let evicted: Evicted = target.ask(&request).map_err(io::Error::other)?;
            if evicted.pinned_files > 0 {
                return Err(io::Error::other("the folder is pinned, so it cannot be made cold"));
            }
            if evicted.open_files + evicted.files == 0 {
                return Ok(());
            }
            self.go_on()?;
            if evicted.open_files > 0 {
                std::thread::sleep(Duration::from_millis(jobs::POLL_MILLIS));
            }
        }
        Err(io::Error::other("files in the folder are still in use, so it cannot be made cold"))
    }
}

impl Stage for Surroundings {
    fn make_durable(&self, folder: &Path) -> io::Result<()> {
        let Ok(target) = Target::find(folder) else {
            return each_file(folder, |file| self.go_on().and_then(|()| file.sync_all()));
        };
        let sent = target.send(&Request::Sync(target.path.clone()), None).map_err(io::Error::other)?;
        while !sent.is_answered_within(Duration::from_millis(jobs::POLL_MILLIS)) {
            self.go_on()?;
        }
        let left: Backlog = sent.answer().map_err(io::Error::other)?;
        left.uploads.first().map_or(Ok(()), |stuck| Err(io::Error::other(super::uploads::one_line(stuck))))
    }

    fn make_cold(&self, folder: &Path) -> io::Result<()> {
        each_file(folder, |file| Ok(rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?))?;
        if let Ok(target) = Target::find(folder) {
            self.evict(&target)?;
        }
        let status = self
            .before_cold
            .as_ref()
            .map(|line| Command::new("sh").args(["-c", line]).stdout(io::stderr()).status())
            .transpose()?;
        if status.is_none_or(|status| status.success()) {
            Ok(())
        } else {
            Err(io::Error::other("--before-cold failed"))
        }
    }

    fn announce(&self, what: &str) {
        self.spinner.set_message(what.to_owned());
    }

    fn is_interrupted(&self) -> bool {
        interrupt::is_interrupted()
    }
}

impl BenchArgs {
    fn bytes_for(&self, workload: Workload) -> u64 {
        self.checkpoint_size.filter(|_| workload == Workload::Checkpoint).unwrap_or(self.size).0
    }

    fn check(&self) -> anyhow::Result<()> {
        ensure!((0.001..=1.0).contains(&self.scale), UsageError("--scale must be from 0.001 to 1".into()));
        let has_limit = [self.max_close, self.max_durable, self.max_restore].iter().any(Option::is_some);
        let is_measured = (!has_limit || self.workload.contains(&Workload::Checkpoint))
            && (self.target.is_empty() || self.workload != [Workload::Checkpoint]);
        ensure!(is_measured, UsageError("a target is for a workload that --workload leaves out".into()));
        ensure!(self.trial_time.0.as_secs() <= 86_400, UsageError("--trial-time is a day at most".into()));
        for (workload, shape) in
            self.workload.iter().filter_map(|workload| Some((workload, workload.shape(self.scale)?)))
        {
            let (name, least) = (word(workload), shape.least_bytes(self.accelerators.into()));
            ensure!(
                self.size.0 >= least,
                UsageError(format!(
                    "{name} needs a --size of more than {} for that many accelerators, or a smaller --scale",
                    size(least)
                ))
            );
            ensure!(
                self.size.0 / shape.file_bytes() <= MAX_FILES,
                UsageError(format!("{name} would have over ten million files: lower --size, or raise --scale"))
            );
        }
        // A tierfs mount reports no end to its space, but what is written has to be staged.
        let mount = Target::find(&self.dir).ok().map(|target| target.status()).transpose()?;
        let (disk, evictable) = mount
            .as_ref()
            .and_then(|it| it.disks.first())
            .map_or((self.dir.as_path(), 0), |disk| (Path::new(&disk.dir), disk.used_bytes));
        let stats = rustix::fs::statvfs(disk).with_context(|| format!("cannot use {}", self.dir.display()))?;
        let (free, needed) = (
            stats.f_bavail.saturating_mul(stats.f_frsize) + evictable,
            self.workload.iter().map(|&it| self.bytes_for(it)).max().unwrap_or(0),
        );
        ensure!(
            free > needed + needed / 10,
            "it needs {} and {} has {} free; lower --size",
            size(needed + needed / 10),
            disk.display(),
            size(free)
        );
        Ok(())
    }

    fn missed_targets(&self, results: &Results) -> Vec<String> {
        let mut missed = Vec::new();
        for (result, (name, phase)) in
            results.training.iter().flat_map(|result| result.phases().map(|phase| (result, phase)))
        {
            let (reached, needed) = (phase.asked.utilisation * 100.0, result.shape.needed_utilisation * 100.0);
            if self.target.iter().any(|target| target == name) && reached < needed {
                missed.push(format!(
                    "{}, {name}: {reached:.1}% utilisation, where {needed:.0}% is needed",
                    word(result.workload)
                ));
            }
        }
        if let Some(result) = &results.checkpoint {
            let limits = [self.max_close, self.max_durable, self.max_restore]
                .map(|limit| limit.map_or(f64::MAX, |span| span.0.as_secs_f64()));
            let late = result.phases().into_iter().zip(limits).filter(|((_, seconds), limit)| seconds > limit);
            missed.extend(late.map(|((name, seconds), limit)| {
                format!("checkpoint, {name}: {seconds:.2} s, where {limit} s is allowed")
            }));
            missed.extend((!result.intact).then(|| "the checkpoint did not read back as it was written".into()));
        }
        missed
    }

    fn notes(&self) -> Vec<String> {
        let (machine, is_other_mount) =
            (rustix::system::sysinfo(), Target::find(&self.dir).is_err() && self.before_cold.is_none());
        let notes = [
(self.scale < 1.0, format!("Samples and steps are scaled by {}, so there are more opens for the same bandwidth.", self.scale)),
(self.size.0 < TIMES_MEMORY * machine.totalram * u64::from(machine.mem_unit), "The dataset is under five times this machine's memory, so warm epochs may come from the page cache.".into()),
(is_other_mount, "Cold means that the page cache was dropped, and durable that fsync returned. For a mount with a cache of its own, see --before-cold.".into()),
];
        notes.into_iter().filter(|note| note.0).map(|note| note.1).collect()
    }

    fn run(&self, root: &Path, stage: &Surroundings) -> io::Result<Results> {
        let mut results = Results {
            label: bench::UNOFFICIAL,
            dir: self.dir.display().to_string(),
            notes: self.notes(),
            training: Vec::new(),
            checkpoint: None,
            missed_targets: Vec::new(),
        };
        let plan = Plan {
            dataset_bytes: self.size.0,
            accelerators: self.accelerators.into(),
            max_accelerators: self.max_accelerators.max(self.accelerators).into(),
            trial_time: self.trial_time.0,
        };
        for &workload in &self.workload {
            let folder = root.join(word(workload));
            fs::create_dir(&folder)?;
            match workload.shape(self.scale) {
                Some(shape) => results.training.push(bench::training(&folder, workload, shape, &plan, stage)?),
                None => {
                    results.checkpoint = Some(bench::checkpoint(
                        &folder,
                        self.ranks.into(),
                        self.bytes_for(workload) / u64::from(self.ranks),
                        stage,
                    )?)
                }
            }
            fs::remove_dir_all(folder)?;
        }
        Ok(Results { missed_targets: self.missed_targets(&results), ..results })
    }
}

fn lines(results: &Results) -> Vec<String> {
    let rate = |bytes: f64| format!("{}/s", size(bytes as u64));
    let rows = results.training.iter().flat_map(|result| {
        result.phases().map(|(name, phase)| {
            let it = &phase.asked;
            [
                word(result.workload),
                name.into(),
                it.accelerators.to_string(),
                format!("{:.1}% (needs {:.0}%)", it.utilisation * 100.0, result.shape.needed_utilisation * 100.0),
                rate(it.bytes_per_second),
                format!("#{} waited {:.2} s", it.slowest_worker, it.slowest_worker_wait_seconds),
                format!("{}{}", phase.most_accelerators, if phase.may_feed_more { " or more" } else { "" }),
            ]
        })
    });
    let mut sections = vec![table(
        ["workload", "epoch", "accelerators", "utilisation", "throughput", "slowest worker", "most fed"],
        rows,
    )];
    sections.retain(|_| !results.training.is_empty());
    if let Some(it) = &results.checkpoint {
        let rows = it
            .phases()
            .map(|(name, seconds)| [name.into(), format!("{seconds:.2} s"), rate(it.bytes as f64 / seconds)]);
        sections.push(table(
            [&format!("checkpoint, {} by {} ranks", size(it.bytes), it.ranks), "time", "throughput"],
            rows,
        ));
    }
    sections.push(results.notes.iter().cloned().chain([results.label.to_owned()]).collect());
    sections.join(&String::new())
}

pub fn bench(mut args: BenchArgs, output: Output) -> Outcome {
    let asked = std::mem::take(&mut args.workload);
    args.workload = Workload::value_variants()
        .iter()
        .copied()
        .filter(|workload| asked.is_empty() || asked.contains(workload))
        .collect();
    args.check()?;
    let unwritable = |path: &Path| format!("cannot write {}", path.display());
    let has_folder = |path: &&PathBuf| {
        !path.is_dir() && path.parent().is_none_or(|folder| folder.as_os_str().is_empty() || folder.is_dir())
    };
    args.html.iter().try_for_each(|path| {
        Some(path)
            .filter(has_folder)
            .map(drop)
            .with_context(|| format!("{}: name a file in an existing folder", unwritable(path)))
    })?;
    interrupt::catch_interrupt();
    let root = tempfile::Builder::new()
        .prefix("tierfs-bench-")
        .tempdir_in(&args.dir)
        .with_context(|| unwritable(&args.dir))?;
    let stage = Surroundings { before_cold: args.before_cold.clone(), spinner: ProgressBar::new_spinner() };
    stage.spinner.enable_steady_tick(Duration::from_millis(200));
    let (results, path) = (args.run(root.path(), &stage), root.path().to_owned());
    stage.announce("cleaning up");
    let removed = root.close();
    if let Ok(target) = Target::find(&path)
        && results.is_ok()
    {
        target.ask::<Backlog>(&Request::Sync(target.path.clone()))?;
    }
    stage.spinner.finish_and_clear();
    removed.unwrap_or_else(|error| complain(format!("cannot remove {}: {error}", path.display())));
    let results = results.context("the benchmark stopped")?;
    output.report(&results, || lines(&results));
    args.html.iter().try_for_each(|path| fs::write(path, bench::html(&results)).with_context(|| unwritable(path)))?;
    results.missed_targets.iter().for_each(|missed| complain(format!("missed: {missed}")));
    Ok(results.missed_targets.is_empty())
}
