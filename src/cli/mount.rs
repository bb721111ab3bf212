//! `mount` and `serve`. One command line starts three kinds of process: the command, the supervisor, which in the
//! foreground is the command itself, and each daemon.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};

use super::args::MountArgs;
use super::output::complain;
use super::{CommandResult, UsageError};
use crate::causes::describe;
use crate::config::{InForce, Options, Role, Settings};
use crate::daemon;
use crate::runtime::on_own_thread;
use crate::supervisor::{self, Cause, DescriptorStore, KeptDescriptors, Launch, Report, SupervisorLink};

/// It is set for a supervisor in the background, whose standard input then has the config in force, and whose
/// standard output takes one `StartReport` as a line of JSON.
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

fn read_config(args: MountArgs, role: Role) -> anyhow::Result<InForce> {
    ensure!(
        role == Role::Mount || args.options.mountpoint.is_none(),
        "serve takes one source and no mount point; list several in a --config file"
    );
    let working_folder = std::env::current_dir().unwrap_or_default();
    Ok(on_own_thread(|io| InForce::read(io, role, args.options, args.config.as_deref(), working_folder))?)
}

/// The flags, laid over the config file.
pub fn options(args: MountArgs, role: Role) -> anyhow::Result<Options> {
    Ok(read_config(args, role)?.options()?)
}

fn first_config(args: MountArgs, role: Role) -> anyhow::Result<(InForce, Settings)> {
    let mut config = read_config(args, role)?;
    let settings = on_own_thread(|io| config.settings(io))?;
    Ok((config, settings))
}

/// Only the command reads the config file at first, since it may be a pipe. A daemon gets what that has found.
fn settings_of_daemon(
    args: &MountArgs,
    role: Role,
    kept: &KeptDescriptors,
    is_restart: bool,
) -> anyhow::Result<(InForce, Settings)> {
    let mut config = daemon::inherited_config(kept, role, &args.options)?;
    if is_restart {
        config = on_own_thread(|io| config.for_restart(io));
    }
    let settings = on_own_thread(|io| config.settings(io))?;
    Ok((config, settings))
}

pub fn mount(args: MountArgs, role: Role) -> CommandResult {
    daemon::ignore_hangups();
    if let Some(link) = SupervisorLink::inherit() {
        run_daemon(args, role, link)
    }
    let store = DescriptorStore::inherit(role == Role::Mount);
    // A live mount that systemd has kept must not be lost to a mistake in the config file.
    if !store.is_empty() {
        daemon::exit(supervisor::run(launch(true), store, None, || {})?)
    }
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        supervise_in_background(args, role, store)
    }
    let (config, settings) = first_config(args, role).map_err(UsageError::Settings)?;
    if !settings.foreground {
        return start_child(&config, &settings);
    }
    daemon::exit(supervisor::run(launch(true), store, Some(config.to_text()), || {})?)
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
        let start = link.wait_for_turn(|kept| {
            let (_, settings) = settings_of_daemon(&args, role, kept, false)?;
            daemon::check_take_over(kept, &settings)
        })?;
        let (config, settings) = settings_of_daemon(&args, role, &start.kept, start.cause == Cause::Restart)?;
        let is_on_terminal = start.is_foreground && start.cause == Cause::Mount;
        let cache_dir = settings.cache_dir().to_owned();
        let on_ready = |warnings: &[String]| {
            // The log is standard error, so at other levels the warnings are there already.
            if is_on_terminal && !tracing::enabled!(tracing::Level::WARN) {
                print_warnings(warnings);
                super::status::warn_of_sources(&cache_dir);
            }
        };
        daemon::run(config, settings, link.clone(), start, on_ready)
    };
    let (report, status) = match serve() {
        Ok(is_drained) => (Report::Ended((!is_drained).into()), (!is_drained).into()),
        Err(error) => (Report::Failed(describe(error.as_ref())), 1),
    };
    link.report(&report);
    daemon::exit(status)
}

fn supervise_in_background(args: MountArgs, role: Role, store: DescriptorStore) -> ! {
    let _ = rustix::process::setsid();
    let supervise = || {
        let mut config = std::io::read_to_string(std::io::stdin())?;
        // A parent of an earlier release sends none.
        if config.is_empty() {
            config = read_config(args, role)?.to_text();
        }
        supervisor::run(launch(false), store, Some(config), || tell_parent(StartReport::Serving(())))
    };
    match supervise() {
        Ok(status) => daemon::exit(status),
        Err(error) => {
            tell_parent(StartReport::Failed(describe(error.as_ref())));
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
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    Ok(command)
}

fn start_child(config: &InForce, settings: &Settings) -> CommandResult {
    // These come first, since they may also explain why the daemon fails to start.
    print_warnings(&daemon::folder_warnings(settings));
    let mut child = child_command()?.spawn().context("cannot start the daemon")?;
    // If this fails, the child has died, and the lack of a report says so.
    let _ = child.stdin.take().context("the daemon has no input")?.write_all(config.to_text().as_bytes());
    let mut line = String::new();
    BufReader::new(child.stdout.take().context("the daemon has no output")?).read_line(&mut line)?;
    let failure = match serde_json::from_str(&line) {
        Ok(StartReport::Serving(())) => {
            super::status::warn_of_sources(settings.cache_dir());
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
