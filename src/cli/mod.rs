//! The command line: arguments in, reports and an exit status out.
//!
//! Root may control any user's mount, and that user decides what the daemon replies. So a command opens a path from
//! a reply only through `DaemonUser` or `ConfinedFolder`, and prints a reply's text only through `output`.

mod args;
mod bench;
mod confined;
mod daemon_user;
mod doctor;
mod export;
mod group;
mod help;
mod helper;
mod interrupt;
mod jobs;
mod ledger;
mod mount;
mod mount_path;
mod output;
mod profile;
mod recording;
mod reload;
mod report;
mod restart;
mod size;
mod snapshot;
mod status;
mod top;
mod trees;
mod unmount;
mod uploads;
mod verify;
mod warm;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;

use crate::causes::describe;
use crate::config::Role;
use args::{Cli, Command};
use output::{Output, complain};

/// True if the command did all that was asked. If not, it has said why.
type CommandResult = anyhow::Result<bool>;

/// A mistake in the arguments that the parser cannot see. The exit status is 2, as for those that it can.
#[derive(Debug, thiserror::Error)]
enum UsageError {
    #[error("{0}")]
    Settings(anyhow::Error),
    #[error("{0}")]
    Glob(anyhow::Error),
    #[error("there are several mounts: name a path in one")]
    SeveralMounts,
    #[error("these paths are in different mounts; warm each mount by itself")]
    DifferentMounts,
    #[error("--from-file and --snapshot take one PATH, which their paths start from")]
    ListWithSeveralPaths,
    #[error("--scale must be from 0.001 to 1")]
    ScaleOutOfRange,
    #[error("a target is for a workload that --workload leaves out")]
    TargetNotMeasured,
    #[error("--trial-time is a day at most")]
    TrialTooLong,
    #[error(
        "{workload} needs a --size of more than {} for that many accelerators, or a smaller --scale",
        output::size(*.least_bytes)
    )]
    DatasetTooSmall { workload: String, least_bytes: u64 },
    #[error("{workload} would have over ten million files: lower --size, or raise --scale")]
    TooManyFiles { workload: String },
    #[error("sizes and durations must be above zero")]
    ZeroAmount,
    #[error(
        "give --parameters for checkpoints, --dataset-size for the cache, or --gpus, --batch, --sample-size and \
         --step-time for reads"
    )]
    NothingToSize,
}

fn dispatch(command: Command, output: Output) -> CommandResult {
    match command {
        Command::Mount(args) => mount::mount(*args, Role::Mount),
        Command::Serve(args) => mount::mount(*args, Role::CacheNode),
        Command::Unmount { mountpoint, force } => unmount::unmount(&mountpoint, force, output),
        Command::Reload { mountpoint } => reload::reload(&mountpoint, output),
        Command::Restart { mountpoint } => restart::restart(&mountpoint, output),
        Command::Status { path: Some(path), group: true, scan_time, .. } => group::status(&path, scan_time.0, output),
        Command::Status { path: Some(path), scan_time, .. } => status::of_path(&path, scan_time.0, output),
        Command::Status { path: None, .. } => status::of_every_mount(output),
        Command::Warm(args) => warm::warm(args, output),
        Command::Pin(args) => warm::pin(args, output),
        Command::Unpin(args) => trees::unpin(&args, output),
        Command::Evict(args) => trees::evict(&args, output),
        Command::Refresh(args) => trees::refresh(&args, output),
        Command::Jobs { mountpoint, action } => jobs::jobs(&mountpoint, action, output),
        Command::Sync { path, job } => uploads::sync(&path, job.as_deref(), output),
        Command::Uploads { path, action } => uploads::uploads(&path, action, output),
        Command::Verify(args) => verify::verify(args, output),
        Command::Snapshot(args) => snapshot::snapshot(args, output),
        Command::Export(args) => export::export(args, output),
        Command::Ledger(args) => ledger::ledger(args, output),
        Command::Report { path, unused_for } => report::report(path.as_deref(), unused_for.0, output),
        Command::Top { path, interval } => top::top(path.as_deref(), interval.0, output),
        Command::Profile(args) => profile::profile(args, output),
        Command::Doctor { write, mount } => doctor::doctor(*mount, write, output),
        Command::Bench(args) => bench::bench(args, output),
        Command::Size(args) => size::size(args, output),
        Command::Completions { shell } => print_completions(shell),
        Command::Manpages { folder } => write_manual_pages(&folder),
        Command::Secret { file } => group::secret(&file),
        Command::Release { mountpoint, node } => group::release(&mountpoint, node, output),
    }
}

fn print_completions(shell: clap_complete::Shell) -> CommandResult {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut help::command(), "tierfs", &mut script);
    Ok(std::io::stdout().write_all(&script).is_ok())
}

fn write_manual_pages(folder: &Path) -> CommandResult {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(help::command(), folder))
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    Ok(true)
}

/// This process's command line, as that of `tierfs`. It is `None` if there is nothing to do.
fn command_line() -> Option<Vec<OsString>> {
    let mut arguments = std::env::args_os().peekable();
    if arguments.next_if(helper::is_helper).is_some() {
        return helper::translate(arguments);
    }
    Some(helper::expand_options(arguments))
}

/// Runs the `tierfs` command with this process's arguments.
pub fn run() -> ExitCode {
    if fail::has_failpoints() {
        // Test builds only: reads the FAILPOINTS variable.
        std::mem::forget(fail::FailScenario::setup());
    }
    let Some(arguments) = command_line() else { return ExitCode::SUCCESS };
    let Cli { command, json } = args::parse(arguments);
    match dispatch(command, Output::new(json)) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            complain(describe(error.as_ref()));
            ExitCode::from(if error.is::<UsageError>() { 2 } else { 1 })
        }
    }
}
