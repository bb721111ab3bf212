//! The supervisor: a small process that mounts, holds what must outlive a daemon, and starts the next one.
//!
//! | type | does |
//! |---|---|
//! | `Supervisor` | decides which daemon runs next |
//! | `DaemonRun` | follows one daemon from its start until it has gone |
//! | `Daemon`, `SupervisorLink` | are the two ends of the channel between the processes |
//! | `DescriptorStore` | holds the descriptors |
//! | `RestartPolicy` | says when to give up |
//!
//! It reads no settings and touches no path in its mount, which has no daemon for some of the time. A restart is a crash
//! that is announced, so the daemon has one way of taking over.

mod channel;
mod child;
mod daemon_run;
mod descriptor_store;
mod link;
pub mod memfd;
mod memory;
mod protocol;
mod restart_policy;
mod signals;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;
use sd_notify::NotifyState;

pub use child::Launch;
pub use descriptor_store::DescriptorStore;
pub use link::{Start, SupervisorLink};
pub use protocol::{CONFIG, CONTROL, Cause, DEVICE, KeptDescriptors, Order, Report, STATE};

use crate::fuse::table::{self, MountedAt};
use child::Daemon;
use daemon_run::{DaemonRun, Death, End};
use restart_policy::{MAX_TRIES, RestartPolicy};
use signals::Signals;

/// Past this, a daemon that has gone has a thread that waits in the kernel.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// The exit status after which the unit is started again, and is given the mount.
const START_ME_AGAIN: u8 = 75;

/// The path that this program was started by, with no symlink followed, so that it leads to whatever is installed.
pub fn installed_program() -> io::Result<PathBuf> {
    std::path::absolute(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()))
}

/// Runs daemons until the mount ends, and returns the exit status. An error means that none has served.
/// `first_config` is for a mount that is still to be made.
pub fn run(
    mut launch: Launch,
    mut store: DescriptorStore,
    first_config: Option<String>,
    on_serving: impl FnOnce() + 'static,
) -> anyhow::Result<u8> {
    let installed = installed_program()?;
    if !launch.is_foreground {
        std::env::set_current_dir("/")?;
    }
    let has_served = !store.is_empty();
    if has_served {
        start_log(None);
    }
    if let Some(config) = first_config {
        store.keep(CONFIG, memfd::write(config.as_bytes())?);
    }
    let arguments = store.keep_first_arguments(&launch.arguments)?;
    if std::mem::replace(&mut launch.arguments, arguments) != launch.arguments {
        tracing::error!("the mount goes on with its old command line; stop and start it to use the new one");
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let mut supervisor = Supervisor {
            has_served,
            launch,
            installed,
            store,
            signals: Signals::listen()?,
            mount: None,
            stops: 0,
            is_stopping: false,
            must_reload: false,
            must_restart: false,
            on_serving: Some(Box::new(on_serving)),
            departed: Vec::new(),
        };
        supervisor.run().await
    })
}

/// The file is opened for each line, since the daemon rotates it.
fn start_log(file: Option<PathBuf>) {
    let colours = file.is_none() && io::stderr().is_terminal();
    let writer = move || -> Box<dyn Write> {
        match file.as_ref().and_then(|path| File::options().append(true).open(path).ok()) {
            Some(file) => Box::new(file),
            None => Box::new(io::stderr()),
        }
    };
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::ERROR).with_target(false);
    let _ = subscriber.with_writer(writer).with_ansi(colours).log_internal_errors(false).try_init();
}

struct Supervisor {
    launch: Launch,
    installed: PathBuf,
    store: DescriptorStore,
    signals: Signals,
    /// `None` if an earlier supervisor has mounted.
    mount: Option<MountedAt>,
    /// Whether any daemon has served. Until one has, a failure ends the supervisor.
    has_served: bool,
    /// How often it has been told to stop. Each daemon is told in turn.
    stops: u32,
    /// A daemon has begun to end the mount, so any later one must finish that.
    is_stopping: bool,
    /// A reload has been asked for while no daemon served.
    must_reload: bool,
    /// The same for a restart.
    must_restart: bool,
    on_serving: Option<Box<dyn FnOnce()>>,
    /// Daemons that have gone, and whose last thread has not.
    departed: Vec<Daemon>,
}

impl Supervisor {
    async fn run(&mut self) -> anyhow::Result<u8> {
        let mut policy = RestartPolicy::default();
        let mut cause = if self.has_served { Cause::Restart } else { Cause::Mount };
        let mut next = self.prepare_installed().await;
        loop {
            let end = match next {
                Ok(daemon) => DaemonRun::new(self, daemon).run(cause.clone()).await,
                Err(reason) => End::Died(Death { reason, served_for: None, was_killed: false }),
            };
            let death = match end {
                End::Unmounted(status) => return Ok(self.finish(status).await),
                End::LeftToSystemd => return Ok(START_ME_AGAIN),
                End::Replaced(daemon) => {
                    next = Ok(daemon);
                    cause = Cause::Restart;
                    continue;
                }
                End::Died(death) => death,
            };
            if !self.has_served {
                self.unmount();
                bail!(death.reason);
            }
            let reason = death.reason;
            if self.stops >= 2 {
                tracing::error!(reason, "stopping with no daemon; what is pending waits for the next mount");
                self.unmount();
                return Ok(self.finish(1).await);
            }
            let Some(delay) = policy.record_death(death.served_for.unwrap_or_default(), death.was_killed) else {
                tracing::error!(reason, "giving up after {MAX_TRIES} daemons in a row have failed; mount it again");
                return Ok(self.finish(1).await);
            };
            cause = if cause == Cause::Restart && death.served_for.is_none() {
                tracing::error!(reason, "the installed program has failed to start; going back to the one before");
                Cause::FailedRestart(reason)
            } else {
                tracing::error!(reason, "the daemon has died; starting another");
                Cause::Crash
            };
            tokio::time::sleep(delay).await;
            // Not the installed one, which nobody has asked for yet.
            let program = self.store.program().unwrap_or_else(|| self.installed.clone());
            next = Daemon::prepare(&program, &self.launch, self.store.descriptors()).await;
        }
    }

    async fn prepare_installed(&self) -> Result<Daemon, String> {
        let prepared = Daemon::prepare(&self.installed, &self.launch, self.store.descriptors()).await;
        prepared.map_err(|reason| format!("{}: {reason}", self.installed.display()))
    }

    /// For when no daemon is left to do it.
    fn unmount(&self) {
        if let Some(mount) = &self.mount {
            let _ = mount.unmount(true);
        }
    }

    fn is_under_systemd(&self) -> bool {
        self.launch.is_foreground && descriptor_store::is_under_systemd()
    }

    fn record_serving(&mut self, daemon: &Daemon, log_file: Option<PathBuf>) {
        self.has_served = true;
        if let Some(program) = daemon.program() {
            self.store.keep(protocol::PROGRAM, program.into());
        }
        if let Some(on_serving) = self.on_serving.take() {
            start_log(log_file);
            if self.is_under_systemd() {
                self.store.store_with_systemd();
            }
            let _ = sd_notify::notify(&[NotifyState::Ready]);
            on_serving();
        }
        memory::unmap_code();
    }

    /// When this process ends, the kernel fails every call on the mount, unless a departed daemon still has the device.
    /// A mount that has been given up stays in place, so that nothing is written to the bare folder under it.
    async fn finish(&mut self, status: u8) -> u8 {
        self.store.close_all();
        for daemon in &mut self.departed {
            if daemon.exit_within(EXIT_TIMEOUT).await.is_none()
                && let Some(mount) = self.mount.take()
            {
                table::abort(&mount);
            }
        }
        status
    }
}
