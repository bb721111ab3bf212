//! One daemon, as its supervisor sees it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::io::FdFlags;
use rustix::net::RecvFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::channel::Channel;
use super::protocol::{CHANNEL_VARIABLE, KeptDescriptors, Order, Report, VERSION};

const PREPARED_WITHIN: Duration = Duration::from_secs(10);
/// A process closes its descriptors a moment before its exit status is known.
const STATUS_FOLLOWS_WITHIN: Duration = Duration::from_millis(100);
/// These are meant for the supervisor.
const SYSTEMD_VARIABLES: [&str; 4] = ["NOTIFY_SOCKET", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"];

/// How every daemon of a mount is started.
pub struct Launch {
    /// What follows the program's name.
    pub arguments: Vec<OsString>,
    pub is_foreground: bool,
}

/// Dropping it kills the process.
///
/// It counts as gone when its channel has closed, because all of its locks are free by then, and it answers no request
/// any more. One of its threads may still be waiting in the kernel for the next daemon.
pub struct Daemon {
    process: Child,
    channel: AsyncFd<Channel>,
}

pub fn describe_exit(status: Option<ExitStatus>) -> String {
    match status.map(|status| (status.code(), status.signal())) {
        Some((Some(code), _)) => format!("it exited with status {code}"),
        Some((_, Some(signal))) => format!("it was killed by signal {signal}"),
        _ => "it was killed".into(),
    }
}

impl Daemon {
    fn spawn(program: &Path, launch: &Launch) -> io::Result<Self> {
        let (ours, theirs) = Channel::pair()?;
        // The supervisor has one thread, so no other process gets it meanwhile.
        rustix::io::fcntl_setfd(&theirs.0, FdFlags::empty())?;
        let mut command = Command::new(program);
        command.arg0("tierfs").args(&launch.arguments).kill_on_drop(true);
        command.env(CHANNEL_VARIABLE, theirs.as_raw_fd().to_string());
        for name in SYSTEMD_VARIABLES {
            command.env_remove(name);
        }
        if !launch.is_foreground {
            command.stdout(Stdio::null());
        }
        // SAFETY: a channel owns its descriptor, and never changes it.
        let channel = unsafe { AsyncFd::register_with_interest(ours, Interest::READABLE) }?;
        Ok(Self { process: command.spawn()?, channel })
    }

    /// Starts a program, and has it check that it could take over. That disturbs no daemon that is serving.
    pub async fn prepare(program: &Path, launch: &Launch, kept: &KeptDescriptors) -> Result<Self, String> {
        let mut daemon = Self::spawn(program, launch).map_err(|error| format!("it cannot be run: {error}"))?;
        daemon.send_with(|names| Order::Prepare { version: VERSION, names }, kept);
        match timeout(PREPARED_WITHIN, daemon.receive()).await {
            Ok(Some((Report::Prepared, _))) => Ok(daemon),
            Ok(Some((Report::Failed(reason), _))) => Err(reason),
            Ok(_) => Err(describe_exit(daemon.status().await)),
            Err(_) => Err(format!("it did not answer within {} s", PREPARED_WITHIN.as_secs())),
        }
    }

    /// A daemon that misses an order has died or hangs, and that is noticed by other means.
    pub fn send(&self, order: &Order) {
        let _ = self.channel.get_ref().send(order, &[]);
    }

    /// `order` gets the names of the descriptors.
    pub fn send_with(&self, order: impl FnOnce(Vec<String>) -> Order, kept: &KeptDescriptors) {
        let descriptors: Vec<_> = kept.values().map(AsFd::as_fd).collect();
        let _ = self.channel.get_ref().send(&order(kept.keys().cloned().collect()), &descriptors);
    }

    /// `None` once it has gone.
    pub async fn receive(&self) -> Option<(Report, Vec<OwnedFd>)> {
        self.channel.async_io(Interest::READABLE, |channel| channel.receive(RecvFlags::DONTWAIT)).await.ok()?
    }

    pub fn kill(&mut self) {
        let _ = self.process.start_kill();
    }

    /// For one that has gone. `None` if one of its threads is still waiting.
    pub async fn status(&mut self) -> Option<ExitStatus> {
        self.exit_within(STATUS_FOLLOWS_WITHIN).await
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    pub async fn exit_within(&mut self, time: Duration) -> Option<ExitStatus> {
        timeout(time, self.process.wait()).await.ok()?.ok()
    }

    /// The file that it runs, which stays usable when an upgrade takes its name away.
    pub fn program(&self) -> Option<File> {
        File::open(format!("/proc/{}/exe", self.process.id()?)).ok()
    }
}
