//! `mount` and `serve`: in the foreground, or as a child that says when it serves.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, anyhow, ensure};

use super::args::MountArgs;
use super::output::complain;
use super::{Outcome, UsageError};
use crate::config::Role;
use crate::{config, daemon};

/// Set for the child. Its standard output is then a pipe that takes one line of JSON.
const CHILD_VARIABLE: &str = "TIERFS_INTERNAL_DAEMON";
/// These are read again later, when the daemon has left its working folder.
const PATH_VARIABLES: [&str; 3] = ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"];

/// The flags, over the config file.
pub fn options(MountArgs { config, mut options }: MountArgs, role: Role) -> anyhow::Result<config::Options> {
    ensure!(
        role == Role::Mount || options.mountpoint.is_none(),
        "serve takes one source and no mount point; list several in a --config file"
    );
    let from_file = config.as_deref().map(config::read_file).transpose()?.unwrap_or_default();
    // A config file or a snapshot names the sources, so a lone argument is the mount point.
    let has_sources = from_file.source.is_some()
        || from_file.sources.is_some()
        || options.snapshot.is_some()
        || from_file.snapshot.is_some();
    if options.mountpoint.is_none() && has_sources && role == Role::Mount {
        options.mountpoint = options.source.take_if(|word| !word.contains("://")).map(Into::into);
    }
    Ok(options.or(from_file))
}

fn tell_parent(outcome: Result<(), String>) {
    let _ = writeln!(std::io::stdout(), "{}", serde_json::json!(outcome));
}

fn warn(warnings: &[String]) {
    for warning in warnings {
        complain(format!("warning: {warning}"));
    }
}

pub fn mount(args: MountArgs, role: Role) -> Outcome {
    let settings = options(args, role).and_then(|options| Ok(options.settings(role)?));
    let settings = settings.map_err(|error| UsageError(error.to_string()))?;
    let is_child = std::env::var_os(CHILD_VARIABLE).is_some();
    if !is_child && !settings.foreground {
        return start_child(&settings);
    }
    if is_child {
        let _ = rustix::process::setsid();
        let _ = std::env::set_current_dir("/");
    }
    let warnings = daemon::folder_warnings(&settings);
    let on_ready = || {
        if is_child {
            tell_parent(Ok(()));
        } else if !tracing::enabled!(tracing::Level::WARN) {
            // In the foreground the log is standard error, so at other levels they are there already.
            warn(&warnings);
        }
    };
    match daemon::run(settings, is_child, on_ready) {
        Ok(drained) => daemon::exit((!drained).into()),
        Err(error) if is_child => tell_parent(Err(format!("{error:#}"))),
        Err(error) => complain(format!("{error:#}")),
    }
    daemon::exit(1)
}

fn start_child(settings: &config::Settings) -> Outcome {
    // First, since it may also explain why the daemon fails to start.
    warn(&daemon::folder_warnings(settings));
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0("tierfs").args(super::words().into_iter().flatten().skip(1)).env(CHILD_VARIABLE, "1");
    for name in PATH_VARIABLES {
        let relative = std::env::var_os(name).filter(|path| !path.as_encoded_bytes().starts_with(b"~"));
        command.envs(relative.and_then(|path| std::path::absolute(path).ok()).map(|path| (name, path)));
    }
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot start the daemon")?;
    let mut line = String::new();
    BufReader::new(child.stdout.take().context("the daemon has no output")?).read_line(&mut line)?;
    let log = settings.cache_dir().join(daemon::LOG_FILE);
    let outcome: Result<(), String> = serde_json::from_str(&line)
        .unwrap_or_else(|_| Err(format!("the daemon died while starting; see {}", log.display())));
    if outcome.is_err() {
        child.wait()?;
    }
    outcome.map_err(|error| anyhow!(error))?;
    if settings.group.is_some() {
        super::group::warn_of_trouble(settings.cache_dir());
    }
    Ok(true)
}
