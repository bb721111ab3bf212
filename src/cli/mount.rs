//! `mount` and `serve`: in the foreground, or as a child that says when it serves.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};

use super::args::MountArgs;
use super::output::complain;
use super::{CommandResult, UsageError};
use crate::config::{self, Options, Role, Settings};
use crate::daemon;

/// It is set for the child, whose standard output is then a pipe that takes one `StartReport` as a line of JSON.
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

/// The flags, laid over the config file.
pub fn options(args: MountArgs, role: Role) -> anyhow::Result<Options> {
    let mut options = args.options;
    ensure!(
        role == Role::Mount || options.mountpoint.is_none(),
        "serve takes one source and no mount point; list several in a --config file"
    );
    let from_file = match &args.config {
        Some(path) => config::read_file(path)?,
        None => Options::default(),
    };
    // A config file or a snapshot names the sources, so a lone argument is the mount point.
    let has_sources = from_file.source.is_some()
        || from_file.sources.is_some()
        || options.snapshot.is_some()
        || from_file.snapshot.is_some();
    if options.mountpoint.is_none() && has_sources && role == Role::Mount {
        options.mountpoint = options.source.take_if(|argument| !argument.contains("://")).map(Into::into);
    }
    Ok(options.over_file(from_file))
}

pub fn mount(args: MountArgs, role: Role) -> CommandResult {
    let options = options(args, role).map_err(UsageError::Settings)?;
    let settings = options.settings(role).map_err(|error| UsageError::Settings(error.into()))?;
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        serve_as_child(settings)
    } else if settings.foreground {
        serve_in_foreground(settings)
    } else {
        start_child(&settings)
    }
}

fn print_warnings(warnings: &[String]) {
    for warning in warnings {
        complain(format!("warning: {warning}"));
    }
}

fn serve_in_foreground(settings: Settings) -> ! {
    let warnings = daemon::folder_warnings(&settings);
    let on_ready = || {
        // The log is standard error, so at other levels the warnings are there already.
        if !tracing::enabled!(tracing::Level::WARN) {
            print_warnings(&warnings);
        }
    };
    match daemon::run(settings, false, on_ready) {
        Ok(is_drained) => daemon::exit((!is_drained).into()),
        Err(error) => {
            complain(format!("{error:#}"));
            daemon::exit(1)
        }
    }
}

fn serve_as_child(settings: Settings) -> ! {
    let _ = rustix::process::setsid();
    let _ = std::env::set_current_dir("/");
    match daemon::run(settings, true, || tell_parent(StartReport::Serving(()))) {
        Ok(is_drained) => daemon::exit((!is_drained).into()),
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
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0("tierfs").args(super::command_line().unwrap_or_default().iter().skip(1));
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
            if settings.group.is_some() {
                super::group::print_warnings(settings.cache_dir());
            }
            return Ok(true);
        }
        Ok(StartReport::Failed(reason)) => reason,
        Err(_) => {
            let log = settings.cache_dir().join(daemon::LOG_FILE);
            format!("the daemon died while starting; see {}", log.display())
        }
    };
    child.wait()?;
    bail!(failure)
}
