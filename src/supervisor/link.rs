//! The daemon's side of the channel to its supervisor.

use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use rustix::io::FdFlags;
use rustix::net::RecvFlags;
use rustix::process::Signal;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::channel::Channel;
use super::protocol::{CHANNEL_VARIABLE, Cause, KeptDescriptors, Order, Report, VERSION};
use crate::fuse::{Connection, MountRequest};

/// What a daemon starts from.
pub struct Start {
    pub cause: Cause,
    pub kept: KeptDescriptors,
    pub is_foreground: bool,
    /// An earlier daemon has begun to end the mount.
    pub is_stopping: bool,
}

#[derive(Clone)]
pub struct SupervisorLink {
    channel: Arc<Channel>,
    pub pid: u32,
}

impl SupervisorLink {
    /// `None` unless this process is a supervisor's daemon. Call it once.
    pub fn inherit() -> Option<Self> {
        let number = std::env::var(CHANNEL_VARIABLE).ok()?.parse().ok().filter(|number| *number > 2)?;
        // SAFETY: a number that is not open only makes the call fail.
        rustix::io::fcntl_setfd(unsafe { BorrowedFd::borrow_raw(number) }, FdFlags::CLOEXEC).ok()?;
        // SAFETY: it is open, and the supervisor has left it to this process, in which nothing else knows of it.
        let channel = Channel(unsafe { OwnedFd::from_raw_fd(number) });
        Some(Self { channel: Arc::new(channel), pid: std::os::unix::process::parent_id() })
    }

    fn receive(&self) -> anyhow::Result<(Order, Vec<OwnedFd>)> {
        self.channel.receive(RecvFlags::empty())?.context("the supervisor has gone")
    }

    /// Returns when the daemon before this one has gone. If `check` fails, that one serves on.
    pub fn wait_for_turn(&self, check: impl FnOnce(&KeptDescriptors) -> anyhow::Result<()>) -> anyhow::Result<Start> {
        // A program that was started from a descriptor is named after its number.
        let _ = rustix::thread::set_name(c"tierfs");
        let (Order::Prepare { version, names }, descriptors) = self.receive()? else { bail!("an unexpected order") };
        ensure!(version <= VERSION, "the supervisor speaks version {version}, and this tierfs up to {VERSION}");
        check(&names.into_iter().zip(descriptors).collect())?;
        self.report(&Report::Prepared);
        let (Order::Start { cause, names, is_foreground, is_stopping }, descriptors) = self.receive()? else {
            bail!("an unexpected order")
        };
        if is_foreground {
            // Whoever kills the process that they have started expects the mount to end.
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        }
        Ok(Start { cause, kept: names.into_iter().zip(descriptors).collect(), is_foreground, is_stopping })
    }

    /// A supervisor that has gone needs no report.
    pub fn report(&self, report: &Report) {
        let _ = self.channel.send(report, &[]);
    }

    pub fn report_serving(&self, log_file: Option<&Path>) {
        self.report(&Report::Serving { log_file: log_file.map(Into::into) });
    }

    /// Once this returns, the next daemon will get the descriptor.
    pub fn keep(&self, name: &str, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        self.channel.send(&Report::Keep(name.into()), &[descriptor])
    }

    /// It must come before `orders`.
    pub fn mount(&self, request: MountRequest) -> anyhow::Result<Connection> {
        self.channel.send(&Report::Mount(request), &[])?;
        let (Order::Mounted(outcome), mut descriptors) = self.receive()? else { bail!("an unexpected order") };
        let terms = outcome.map_err(|reason| anyhow!(reason))?;
        Ok(Connection { device: descriptors.pop().context("the supervisor has sent no device")?, terms })
    }

    /// The orders that come while the daemon serves. They end if the supervisor goes.
    pub fn orders(&self) -> UnboundedReceiver<Order> {
        let (sender, orders) = unbounded_channel();
        let link = self.clone();
        std::thread::spawn(move || while link.receive().is_ok_and(|(order, _)| sender.send(order).is_ok()) {});
        orders
    }
}
