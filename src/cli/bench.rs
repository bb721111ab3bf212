//! `bench`: runs the workloads in a new folder, and holds them to their targets.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use indicatif::ProgressBar;

use super::daemon_user::DaemonUser;
use super::jobs::POLL_MILLIS;
use super::mount_path::MountPath;
use super::output::{Output, Section, complain, json_name, paragraphs, rate, size, table};
use super::{CommandResult, UsageError, interrupt, uploads};
use crate::bench::{self, BenchHost, CheckpointResult, Results, Setup, TrainingPlan, TrainingResult, Workload};
use crate::clock::Timestamp;
use crate::config::{Size, Span};
use crate::control::request::{Evict, SyncUploads};
use crate::fuse::table::filesystem_of;

/// MLPerf's own rule, which keeps the page cache from serving the dataset.
const TIMES_MEMORY: u64 = 5;
const MAX_FILES: u64 = 10_000_000;
const MAX_TRIAL_SECONDS: u64 = 86_400;
const EVICT_TIMEOUT_MILLIS: u64 = 60_000;

#[derive(clap::Args)]
pub struct BenchArgs {
    /// Work in a new subfolder of this folder, and remove it afterwards. It can be on any filesystem.
    dir: PathBuf,
    /// Run this workload. It may be repeated, and by default all of them run.
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Workload>,
    /// Start with this many accelerators. It is also the number that --target asks for.
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=256))]
    accelerators: u16,
    /// End the search for the most accelerators that can be fed at this number.
    #[arg(long, value_name = "N", default_value = "64", value_parser = clap::value_parser!(u16).range(1..=256))]
    max_accelerators: u16,
    /// Make each workload's dataset this large. Only one exists at a time.
    #[arg(long, value_name = "SIZE", default_value = "8GiB")]
    size: Size,
    /// Shrink the samples and the steps by this factor, from 0.001 to 1.
    #[arg(long, default_value = "1")]
    scale: f64,
    /// Try each number of accelerators for this long.
    #[arg(long, value_name = "DURATION", default_value = "5s")]
    trial_time: Span,
    /// Have this many writers save the checkpoint at the same time.
    #[arg(long, value_name = "N", default_value = "8", value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: u16,
    /// Make the whole checkpoint this large. The default is --size.
    #[arg(long, value_name = "SIZE")]
    checkpoint_size: Option<Size>,
    /// Run this shell command before each cold trial, to empty the cache of a mount other than tierfs.
    #[arg(long, value_name = "COMMAND")]
    before_cold: Option<String>,
    /// Also write a report with charts to this file.
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Exit 1 unless these epochs keep --accelerators above the utilisation that the workload needs.
    #[arg(long, value_delimiter = ',', value_parser = ["cold", "warm"], help_heading = "Targets")]
    target: Vec<String>,
    /// Exit 1 if it takes longer than this until the checkpoint's files are closed.
    #[arg(long, value_name = "DURATION", help_heading = "Targets")]
    max_close: Option<Span>,
    /// Exit 1 if it takes longer than this until the checkpoint is durable.
    #[arg(long, value_name = "DURATION", help_heading = "Targets")]
    max_durable: Option<Span>,
    /// Exit 1 if it takes longer than this to restore the checkpoint.
    #[arg(long, value_name = "DURATION", help_heading = "Targets")]
    max_restore: Option<Span>,
}

pub fn bench(mut args: BenchArgs, output: Output) -> CommandResult {
    args.select_workloads();
    args.check_usage()?;
    let mount = MountPath::find(&args.dir).ok();
    args.check_space(mount.as_ref())?;
    if let Some(path) = &args.html {
        let has_folder = path.parent().is_none_or(|folder| folder.as_os_str().is_empty() || folder.is_dir());
        ensure!(has_folder && !path.is_dir(), "{}: name a file in an existing folder", unwritable(path));
    }
    // A mount's daemon can turn any name in it into a symlink, so the workloads get only its user's rights.
    let user = match &mount {
        Some(mount) => mount.daemon_user()?,
        None => DaemonUser::caller(),
    };
    let setup = args.setup(mount.as_ref())?;
    interrupt::catch_interrupt();
    let host = CommandLineHost { before_cold: args.before_cold.clone(), spinner: ProgressBar::new_spinner() };
    host.spinner.enable_steady_tick(Duration::from_millis(200));
    let outcome = user.run(|| args.run_in_new_folder(setup, &host));
    host.spinner.finish_and_clear();
    let results = outcome?;

    output.report(&results, || lines(&results));
    if let Some(path) = &args.html {
        fs::write(path, bench::html(&results)).with_context(|| unwritable(path))?;
    }
    for missed in &results.missed_targets {
        complain(format!("missed: {missed}"));
    }
    Ok(results.missed_targets.is_empty())
}

fn memory_bytes() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram * u64::from(machine.mem_unit)
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

impl BenchArgs {
    /// Leaves each workload that is to run once, in the usual order.
    fn select_workloads(&mut self) {
        let is_asked = |workload: &Workload| self.workload.is_empty() || self.workload.contains(workload);
        self.workload = Workload::value_variants().iter().copied().filter(is_asked).collect();
    }

    fn bytes_for(&self, workload: Workload) -> u64 {
        match self.checkpoint_size {
            Some(size) if workload == Workload::Checkpoint => size.0,
            _ => self.size.0,
        }
    }

    /// The limits are in the order of `CheckpointResult::phases`.
    fn checkpoint_limits(&self) -> [Option<Span>; 3] {
        [self.max_close, self.max_durable, self.max_restore]
    }

    fn check_usage(&self) -> Result<(), UsageError> {
        if !(0.001..=1.0).contains(&self.scale) {
            return Err(UsageError::ScaleOutOfRange);
        }
        let has_checkpoint_limit = self.checkpoint_limits().iter().any(Option::is_some);
        let lacks_checkpoint = has_checkpoint_limit && !self.workload.contains(&Workload::Checkpoint);
        let lacks_training = !self.target.is_empty() && self.workload == [Workload::Checkpoint];
        if lacks_checkpoint || lacks_training {
            return Err(UsageError::TargetNotMeasured);
        }
        if self.trial_time.0.as_secs() > MAX_TRIAL_SECONDS {
            return Err(UsageError::TrialTooLong);
        }
        for workload in &self.workload {
            let Some(shape) = workload.shape(self.scale) else { continue };
            let least_bytes = shape.least_bytes(self.accelerators.into());
            if self.size.0 < least_bytes {
                return Err(UsageError::DatasetTooSmall { workload: json_name(workload), least_bytes });
            }
            if self.size.0 / shape.file_bytes() > MAX_FILES {
                return Err(UsageError::TooManyFiles { workload: json_name(workload) });
            }
        }
        Ok(())
    }

    fn check_space(&self, mount: Option<&MountPath>) -> anyhow::Result<()> {
        let mut folder = self.dir.clone();
        let mut evictable_bytes = 0;
        let mut user = DaemonUser::caller();
        // A tierfs mount reports no end to its space, but what is written has to be staged.
        if let Some(mount) = mount
            && let Some(disk) = mount.status()?.disks.first()
        {
            folder = PathBuf::from(&disk.dir);
            evictable_bytes = disk.used_bytes;
            user = mount.daemon_user()?;
        }
        let stats = user.run(|| rustix::fs::statvfs(&folder).map_err(io::Error::from));
        let stats = stats.with_context(|| format!("cannot use {}", self.dir.display()))?;
        let free = stats.f_bavail.saturating_mul(stats.f_frsize).saturating_add(evictable_bytes);
        let largest = self.workload.iter().map(|&workload| self.bytes_for(workload)).max().unwrap_or(0);
        let needed = largest.saturating_add(largest / 10);
        ensure!(
            free > needed,
            "it needs {} and {} has {} free; lower --size",
            size(needed),
            folder.display(),
            size(free)
        );
        Ok(())
    }

    fn setup(&self, mount: Option<&MountPath>) -> anyhow::Result<Setup> {
        let mut settings = BTreeMap::from([
            ("accelerators", self.accelerators.to_string()),
            ("max_accelerators", self.max_accelerators.to_string()),
            ("size", size(self.size.0)),
            ("scale", self.scale.to_string()),
            ("trial_time", humantime::format_duration(self.trial_time.0).to_string()),
            ("ranks", self.ranks.to_string()),
            ("checkpoint_size", size(self.bytes_for(Workload::Checkpoint))),
        ]);
        let mut version = env!("CARGO_PKG_VERSION").to_owned();
        let mut source = filesystem_of(&self.dir).unwrap_or_else(|| "unknown".to_owned());
        if let Some(status) = mount.map(MountPath::status).transpose()? {
            source = status.sources.iter().map(|source| source.url.as_str()).collect::<Vec<_>>().join(", ");
            settings.insert("cache_size", size(status.disks.iter().map(|disk| disk.limit_bytes).sum()));
            settings.insert("passthrough", if status.passthrough { "on" } else { "off" }.to_owned());
            settings.insert("cache_group", if status.group.is_some() { "yes" } else { "no" }.to_owned());
            version = status.version;
        }
        let system = rustix::system::uname();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Setup {
            host: system.nodename().to_string_lossy().into_owned(),
            machine: format!("Linux {}, {cores} cores, {}", system.release().to_string_lossy(), size(memory_bytes())),
            date: Timestamp::now().to_string(),
            version,
            source,
            settings,
        })
    }

    /// The folder is removed afterwards, even if the workloads fail or are interrupted.
    fn run_in_new_folder(&self, setup: Setup, host: &CommandLineHost) -> anyhow::Result<Results> {
        let root = tempfile::Builder::new().prefix("tierfs-bench-").tempdir_in(&self.dir);
        let root = root.with_context(|| unwritable(&self.dir))?;
        let path = root.path().to_owned();
        let outcome = self.run_workloads(&path, setup, host);
        host.announce("cleaning up");
        if let Err(error) = root.close() {
            host.spinner.suspend(|| complain(format!("cannot remove {}: {error}", path.display())));
        }
        let results = outcome.context("the benchmark stopped")?;
        if let Ok(tree) = MountPath::find(&path) {
            tree.ask(SyncUploads { path: tree.in_mount() })?;
        }
        Ok(results)
    }

    fn run_workloads(&self, root: &Path, setup: Setup, host: &CommandLineHost) -> io::Result<Results> {
        let plan = TrainingPlan {
            dataset_bytes: self.size.0,
            accelerators: self.accelerators.into(),
            max_accelerators: self.max_accelerators.max(self.accelerators).into(),
            trial_time: self.trial_time.0,
        };
        let mut training = Vec::new();
        let mut checkpoint = None;
        for &workload in &self.workload {
            let folder = root.join(json_name(workload));
            fs::create_dir(&folder)?;
            if let Some(shape) = workload.shape(self.scale) {
                training.push(bench::training(&folder, workload, shape, &plan, host)?);
            } else {
                let bytes_per_rank = self.bytes_for(workload) / u64::from(self.ranks);
                checkpoint = Some(bench::checkpoint(&folder, self.ranks.into(), bytes_per_rank, host)?);
            }
            fs::remove_dir_all(folder)?;
        }
        let missed_targets = self.missed_targets(&training, checkpoint.as_ref());
        let has_targets = !self.target.is_empty() || self.checkpoint_limits().iter().any(Option::is_some);
        Ok(Results {
            verdict: bench::verdict(has_targets, missed_targets.len(), &training, checkpoint.as_ref()),
            setup,
            label: bench::UNOFFICIAL,
            dir: self.dir.display().to_string(),
            notes: self.notes(),
            missed_targets,
            training,
            checkpoint,
        })
    }

    fn missed_targets(&self, training: &[TrainingResult], checkpoint: Option<&CheckpointResult>) -> Vec<String> {
        let mut missed = Vec::new();
        for result in training {
            let workload = json_name(result.workload);
            let needed = result.shape.needed_utilisation * 100.0;
            for (epoch, phase) in result.phases() {
                let reached = phase.asked.utilisation * 100.0;
                if self.target.iter().any(|target| target == epoch) && reached < needed {
                    missed
                        .push(format!("{workload}, {epoch}: {reached:.1}% utilisation, where {needed:.0}% is needed"));
                }
            }
        }
        let Some(checkpoint) = checkpoint else { return missed };
        for ((phase, seconds), limit) in checkpoint.phases().into_iter().zip(self.checkpoint_limits()) {
            if let Some(limit) = limit.map(|span| span.0.as_secs_f64())
                && seconds > limit
            {
                missed.push(format!("checkpoint, {phase}: {seconds:.2} s, where {limit} s is allowed"));
            }
        }
        if !checkpoint.intact {
            missed.push("the checkpoint did not read back as it was written".into());
        }
        missed
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.scale < 1.0 {
            let scale = self.scale;
            notes.push(format!(
                "Samples and steps are scaled by {scale}, so there are more opens for the same bandwidth."
            ));
        }
        if self.size.0 < TIMES_MEMORY * memory_bytes() {
            let note =
                "The dataset is under five times this machine's memory, so warm epochs may come from the page cache.";
            notes.push(note.into());
        }
        if MountPath::find(&self.dir).is_err() && self.before_cold.is_none() {
            let note = "Cold means that the page cache was dropped, and durable that fsync returned. For a mount with \
                        a cache of its own, see --before-cold.";
            notes.push(note.into());
        }
        notes
    }
}

/// Gives the workloads what they need from a tierfs mount or any other folder, and shows their progress.
struct CommandLineHost {
    before_cold: Option<String>,
    spinner: ProgressBar,
}

impl CommandLineHost {
    /// Returns once none of the tree is cached. An open file stays, and the kernel reports a close only later.
    fn evict(&self, tree: &MountPath) -> io::Result<()> {
        for _ in 0..EVICT_TIMEOUT_MILLIS / POLL_MILLIS {
            let request = Evict { path: tree.in_mount(), job: Some("bench".into()) };
            let evicted = tree.ask(request).map_err(io::Error::other)?;
            if evicted.pinned_files > 0 {
                return Err(io::Error::other("the folder is pinned, so it cannot be made cold"));
            }
            if evicted.open_files == 0 && evicted.files == 0 {
                return Ok(());
            }
            self.go_on()?;
            if evicted.open_files > 0 {
                std::thread::sleep(Duration::from_millis(POLL_MILLIS));
            }
        }
        Err(io::Error::other("files in the folder are still in use, so it cannot be made cold"))
    }

    fn sync(&self, tree: &MountPath) -> io::Result<()> {
        let reply = tree.client().send(SyncUploads { path: tree.in_mount() }, None).map_err(io::Error::other)?;
        while !reply.arrives_within(Duration::from_millis(POLL_MILLIS)) {
            self.go_on()?;
        }
        match reply.wait().map_err(io::Error::other)?.uploads.first() {
            Some(stuck) => Err(io::Error::other(uploads::one_line(stuck))),
            None => Ok(()),
        }
    }
}

impl BenchHost for CommandLineHost {
    fn make_durable(&self, folder: &Path) -> io::Result<()> {
        if let Ok(tree) = MountPath::find(folder) {
            return self.sync(&tree);
        }
        for entry in fs::read_dir(folder)? {
            self.go_on()?;
            File::open(entry?.path())?.sync_all()?;
        }
        Ok(())
    }

    fn make_cold(&self, folder: &Path) -> io::Result<()> {
        for entry in fs::read_dir(folder)? {
            rustix::fs::fadvise(File::open(entry?.path())?, 0, None, rustix::fs::Advice::DontNeed)?;
        }
        if let Ok(tree) = MountPath::find(folder) {
            self.evict(&tree)?;
        }
        if let Some(line) = &self.before_cold
            && !Command::new("sh").args(["-c", line]).stdout(io::stderr()).status()?.success()
        {
            return Err(io::Error::other("--before-cold failed"));
        }
        Ok(())
    }

    fn announce(&self, what: &str) {
        self.spinner.set_message(what.to_owned());
    }

    fn is_interrupted(&self) -> bool {
        interrupt::is_interrupted()
    }
}

fn lines(results: &Results) -> Vec<String> {
    let mut opening = Section::new(results.verdict.clone());
    for (name, value) in results.setup.rows() {
        opening.row(name, value);
    }
    let mut sections = vec![opening.into_lines()];
    if !results.training.is_empty() {
        sections.push(training_table(&results.training));
    }
    if let Some(checkpoint) = &results.checkpoint {
        sections.push(checkpoint_table(checkpoint));
    }
    let mut notes = results.notes.clone();
    notes.push(results.label.to_owned());
    sections.push(notes);
    paragraphs(sections)
}

fn training_table(results: &[TrainingResult]) -> Vec<String> {
    let mut rows = Vec::new();
    for result in results {
        for (epoch, phase) in result.phases() {
            let trial = &phase.asked;
            rows.push([
                json_name(result.workload),
                epoch.into(),
                trial.accelerators.to_string(),
                format!("{:.1}% (needs {:.0}%)", trial.utilisation * 100.0, result.shape.needed_utilisation * 100.0),
                rate(trial.bytes_per_second),
                format!("#{} waited {:.2} s", trial.slowest_worker, trial.slowest_worker_wait_seconds),
                format!("{}{}", phase.most_accelerators, if phase.may_feed_more { " or more" } else { "" }),
            ]);
        }
    }
    table(["workload", "epoch", "accelerators", "utilisation", "throughput", "slowest worker", "most fed"], rows)
}

fn checkpoint_table(result: &CheckpointResult) -> Vec<String> {
    let title = format!("checkpoint, {} by {} ranks", size(result.bytes), result.ranks);
    let row =
        |(phase, seconds): (&str, f64)| [phase.into(), format!("{seconds:.2} s"), rate(result.bytes as f64 / seconds)];
    table([&title, "time", "throughput"], result.phases().map(row))
}
