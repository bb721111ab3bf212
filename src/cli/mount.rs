//! `mount` and `serve`. One command line starts three kinds of process: the command, the supervisor, which in the
//! foreground is the command itself, and each daemon.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};

use super::args::MountArgs;
use super::output::complain;
use super::{CommandResult, UsageError};
use crate::config::{InForce, Options, Role, Settings};
use crate::daemon;
use crate::runtime::on_own_thread;
use crate::supervisor::{self, Cause, Keeper, Launch, Report, Start, SupervisorLink};

/// It is set for a supervisor in the background, whose standard output then takes one `StartReport` as a line of JSON.
const CHILD_VARIABLE: &str = "TIERFS_INTERNAL_DAEMON";
/// These are read again later, when the daemon has left its working folder.
const PATH_VARIABLES: [&str; 3] = ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"];

/// What the child tells its parent.
#[derive(serde::Serialize, serde::Deserialize)]
enum StartReport {
    /// It is spelled as a `Result`, since the program may be upgraded between the parent's start and the child's.
    #[serde(rename = "Ok")]
    Serving(()),
    #[serde(rename = "Err")]
    Failed(String),
}

/// The flags and the config file. Relative paths start from `working_folder`.
fn read_config(args: MountArgs, role: Role, working_folder: PathBuf) -> anyhow::Result<InForce> {
    ensure!(
        role == Role::Mount || args.options.mountpoint.is_none(),
        "serve takes one source and no mount point; list several in a --config file"
    );
    Ok(on_own_thread(|io| InForce::read(io, role, args.options, args.config.as_deref(), working_folder))?)
}

/// The flags, laid over the config file.
pub fn options(args: MountArgs, role: Role) -> anyhow::Result<Options> {
    Ok(read_config(args, role, std::env::current_dir().unwrap_or_default())?.options()?)
}

fn settings(args: MountArgs, role: Role) -> anyhow::Result<Settings> {
    let config = read_config(args, role, std::env::current_dir().unwrap_or_default()).map_err(UsageError::Settings)?;
    Ok(on_own_thread(|io| config.settings(io)).map_err(|error| UsageError::Settings(error.into()))?)
}

/// Only the first daemon of a mount depends on the config file.
fn config_of_daemon(args: MountArgs, role: Role, start: &Start) -> anyhow::Result<InForce> {
    match daemon::inherited_config(&start.kept, role, &args.options)? {
        Some(config) if start.cause == Cause::Restart => Ok(on_own_thread(|io| config.for_restart(io))),
        Some(config) => Ok(config),
        None => read_config(args, role, start.working_dir.clone()),
    }
}

pub fn mount(args: MountArgs, role: Role) -> CommandResult {
    daemon::ignore_hangups();
    if let Some(link) = SupervisorLink::inherit() {
        run_daemon(args, role, link)
    }
    let keeper = Keeper::inherit(role == Role::Mount);
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        supervise_in_background(keeper)
    }
    // A live mount that systemd has kept must not be lost to a mistake in the config file.
    if keeper.is_empty() {
        let settings = settings(args, role)?;
        if !settings.foreground {
            return start_child(&settings);
        }
    }
    daemon::exit(supervisor::run(launch(true), keeper, || {})?)
}

fn launch(is_foreground: bool) -> Launch {
    Launch { arguments: super::command_line().unwrap_or_default().into_iter().skip(1).collect(), is_foreground }
}

fn print_warnings(warnings: &[String]) {
    for warning in warnings {
        complain(format!("warning: {warning}"));
    }
}

fn run_daemon(args: MountArgs, role: Role, link: SupervisorLink) -> ! {
    let serve = || {
        let start = link.wait_for_turn()?;
        let config = config_of_daemon(args, role, &start)?;
        let settings = on_own_thread(|io| config.settings(io))?;
        let is_on_terminal = start.is_foreground && start.cause == Cause::Mount;
        let warnings = if is_on_terminal { daemon::folder_warnings(&settings) } else { Vec::new() };
        let cache_dir = settings.cache_dir().to_owned();
        let on_ready = || {
            // The log is standard error, so at other levels the warnings are there already.
            if is_on_terminal && !tracing::enabled!(tracing::Level::WARN) {
                print_warnings(&warnings);
                super::status::warn_of_unreachable_sources(&cache_dir);
            }
        };
        daemon::run(config, settings, link.clone(), start, on_ready)
    };
    let (report, status) = match serve() {
        Ok(is_drained) => (Report::Ended((!is_drained).into()), (!is_drained).into()),
        Err(error) => (Report::Failed(format!("{error:#}")), 1),
    };
    link.report(&report);
    daemon::exit(status)
}

fn supervise_in_background(keeper: Keeper) -> ! {
    let _ = rustix::process::setsid();
    match supervisor::run(launch(false), keeper, || tell_parent(StartReport::Serving(()))) {
        Ok(status) => daemon::exit(status),
        Err(error) => {
            tell_parent(StartReport::Failed(format!("{error:#}")));
            daemon::exit(1)
        }
    }
}

fn tell_parent(report: StartReport) {
    let _ = writeln!(std::io::stdout(), "{}", serde_json::json!(report));
}

/// This program again, with the same arguments.
fn child_command() -> anyhow::Result<Command> {
    let mut command = Command::new(supervisor::installed_program()?);
    command.arg0("tierfs").args(launch(false).arguments);
    command.env(CHILD_VARIABLE, "1");
    for name in PATH_VARIABLES {
        if let Some(path) = std::env::var_os(name)
            && !path.as_encoded_bytes().starts_with(b"~")
            && let Ok(absolute) = std::path::absolute(path)
        {
            command.env(name, absolute);
        }
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    Ok(command)
}

fn start_child(settings: &Settings) -> CommandResult {
    // These come first, since they may also explain why the daemon fails to start.
    print_warnings(&daemon::folder_warnings(settings));
    let mut child = child_command()?.spawn().context("cannot start the daemon")?;
    let mut line = String::new();
    BufReader::new(child.stdout.take().context("the daemon has no output")?).read_line(&mut line)?;
    let failure = match serde_json::from_str(&line) {
        Ok(StartReport::Serving(())) => {
            super::status::warn_of_unreachable_sources(settings.cache_dir());
            if settings.group.is_some() {
                super::group::print_warnings(settings.cache_dir());
            }
            return Ok(true);
        }
        Ok(StartReport::Failed(reason)) => reason,
        Err(_) => "the supervisor died while starting".to_owned(),
    };
    child.wait()?;
    bail!(failure)
}
