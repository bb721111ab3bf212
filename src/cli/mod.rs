//! The command line: arguments in, reports and an exit status out.

mod args;
mod bench;
mod doctor;
mod export;
mod group;
mod helper;
mod interrupt;
mod jobs;
mod ledger;
mod mount;
mod output;
mod profile;
mod report;
mod size;
mod snapshot;
mod status;
mod target;
mod top;
mod trees;
mod unmount;
mod uploads;
mod verify;
mod warm;

use crate::config::Role;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;

use args::{Cli, Command, WarmArgs};
use output::{Output, complain};

/// True if the command did all that was asked. If not, it has said why.
type Outcome = anyhow::Result<bool>;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct UsageError(String);

fn dispatch(command: Command, output: Output) -> Outcome {
    match command {
        Command::Mount(args) => mount::mount(*args, Role::Mount),
        Command::Serve(args) => mount::mount(*args, Role::CacheNode),
        Command::Unmount { mountpoint, force } => unmount::unmount(&mountpoint, force, output),
        Command::Status { path: Some(path), group: true, .. } => group::status(&path, output),
        Command::Status { path, scan_time, .. } => status::status(path.as_deref(), scan_time.0, output),
        Command::Warm(args) => warm::warm(args, output),
        Command::Pin { paths, duration, background, group, job } => warm::warm(
            WarmArgs { paths, pin: true, pin_for: duration, background, group, job, ..WarmArgs::default() },
            output,
        ),
        Command::Unpin(args) => trees::unpin(&args, output),
        Command::Evict(args) => trees::evict(&args, output),
        Command::Refresh(args) => trees::refresh(&args, output),
        Command::Jobs { mountpoint, action } => jobs::jobs(&mountpoint, action, output),
        Command::Sync { path } => uploads::sync(&path, output),
        Command::Uploads { path, action } => uploads::uploads(&path, action, output),
        Command::Verify(args) => verify::verify(args, output),
        Command::Snapshot(args) => snapshot::snapshot(args, output),
        Command::Export(args) => export::export(args, output),
        Command::Ledger(args) => ledger::ledger(args, output),
        Command::Report { path, unused_for } => report::report(path.as_deref(), unused_for.0, output),
        Command::Top { path, interval } => top::top(path.as_deref(), interval.0, output),
        Command::Profile(args) => profile::profile(args, output),
        Command::Doctor(args) => doctor::doctor(*args, output),
        Command::Bench(args) => bench::bench(args, output),
        Command::Size(args) => size::size(args, output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tierfs", &mut script);
            Ok(std::io::stdout().write_all(&script).is_ok())
        }
        Command::Manpages { folder } => std::fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder))
            .map(|()| true)
            .with_context(|| format!("cannot write in {}", folder.display())),
        Command::Secret { file } => group::secret(&file),
        Command::Release { mountpoint, node } => group::release(&mountpoint, node, output),
    }
}

/// This process's command line, as that of `tierfs`. `None` if there is nothing to do.
fn words() -> Option<Vec<std::ffi::OsString>> {
    let mut words = std::env::args_os().peekable();
    if words.next_if(helper::is_helper).is_some() { helper::arguments(words) } else { Some(words.collect()) }
}

/// Runs the `tierfs` command with this process's arguments.
pub fn run() -> ExitCode {
    if fail::has_failpoints() {
        // Test builds only: reads the FAILPOINTS variable.
        std::mem::forget(fail::FailScenario::setup());
    }
    let Some(words) = words() else { return ExitCode::SUCCESS };
    let Cli { command, json } = args::parse(words);
    match dispatch(command, Output { json }) {
        Ok(done) => ExitCode::from(u8::from(!done)),
        Err(error) => {
            complain(format!("{error:#}"));
            ExitCode::from(if error.is::<UsageError>() { 2 } else { 1 })
        }
    }
}
