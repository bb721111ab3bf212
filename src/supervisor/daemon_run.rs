//! Following one daemon, from its start until it has gone.

use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::time::MissedTickBehavior;

use super::child::{Daemon, describe_exit};
use super::protocol::{Cause, DEVICE, KeptDescriptors, Order, Report};
use super::signals::Asked;
use super::{Supervisor, memory};
use crate::clock::Instant;
use crate::fuse::{Connection, MountRequest, table};

/// Silence is counted in these, so that it does not count while the supervisor is stopped too.
const TICK: Duration = Duration::from_secs(1);
const TICKS_TO_TAKE_OVER: u32 = 60;
const TICKS_UNTIL_HUNG: u32 = 20;
const TICKS_TO_HAND_OVER: u32 = 5;
/// A process that waits for a disk cannot be killed. The next daemon then finds its locks, and says so.
const TICKS_TO_DIE: u32 = 60;

pub struct Death {
    pub reason: String,
    /// How long it served, or `None` if it never began to.
    pub served_for: Option<Duration>,
    /// By a SIGKILL that came neither from the supervisor nor from a lack of memory.
    pub was_killed: bool,
}

pub enum End {
    /// The mount has ended, with this exit status.
    Unmounted(u8),
    /// A restart was asked for, and this daemon is ready to take over.
    Replaced(Daemon),
    /// systemd restarts the unit, and gives the mount to its next supervisor.
    LeftToSystemd,
    Died(Death),
}

pub struct DaemonRun<'a> {
    supervisor: &'a mut Supervisor,
    daemon: Daemon,
    serving_since: Option<Instant>,
    /// What its going will mean, if that has been announced.
    planned_end: Option<End>,
    /// Why it is dying, if that is known.
    failure: Option<String>,
    is_killed: bool,
    /// Until it is killed for its silence. `None` at the first start, which may take as long as the store does.
    ticks_left: Option<u32>,
    earlier_out_of_memory_kills: u64,
}

fn ticks_until_hung() -> u32 {
    fail::fail_point!("hung-after", |ticks| ticks.and_then(|ticks| ticks.parse().ok()).unwrap_or(1));
    TICKS_UNTIL_HUNG
}

impl<'a> DaemonRun<'a> {
    pub(super) fn new(supervisor: &'a mut Supervisor, daemon: Daemon) -> Self {
        let ticks_left = supervisor.has_served.then_some(TICKS_TO_TAKE_OVER);
        Self {
            supervisor,
            daemon,
            serving_since: None,
            planned_end: None,
            failure: None,
            is_killed: false,
            ticks_left,
            earlier_out_of_memory_kills: memory::out_of_memory_kills(),
        }
    }

    pub async fn run(mut self, cause: Cause) -> End {
        let is_stopping = self.supervisor.is_stopping;
        let is_foreground = self.supervisor.launch.is_foreground;
        let start = |names| Order::Start { cause, names, is_foreground, is_stopping };
        self.daemon.send_with(start, self.supervisor.store.descriptors());
        let mut ticks = tokio::time::interval_at(Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                received = self.daemon.receive() => match received {
                    Some((report, descriptors)) => self.handle(report, descriptors).await,
                    None => break,
                },
                asked = self.supervisor.signals.next() => self.pass_on(asked).await,
                _ = ticks.tick() => if !self.tick() {
                    break;
                },
            }
        }
        self.end().await
    }

    fn is_serving(&self) -> bool {
        self.serving_since.is_some() && self.planned_end.is_none() && !self.is_killed
    }

    async fn handle(&mut self, report: Report, mut descriptors: Vec<OwnedFd>) {
        match report {
            Report::Keep(name) => {
                if let Some(descriptor) = descriptors.pop() {
                    self.supervisor.store.keep(&name, descriptor);
                }
            }
            Report::Mount(request) => self.mount(&request),
            Report::Serving { log_file } => {
                self.serving_since = Some(Instant::now());
                self.supervisor.record_serving(&self.daemon, log_file.map(Into::into));
                self.record_sign_of_life();
                self.supervisor.stops = self.supervisor.stops.max(self.supervisor.is_stopping.into());
                self.carry_out_pending().await;
            }
            Report::Alive => self.record_sign_of_life(),
            // The restart that is under way answers it.
            Report::Restart if self.planned_end.is_some() => {}
            Report::Restart => {
                self.supervisor.must_restart = true;
                self.carry_out_pending().await;
            }
            Report::Stopping => {
                self.supervisor.is_stopping = true;
                let _ = sd_notify::notify(&[NotifyState::Stopping, NotifyState::Status("uploading what is pending")]);
            }
            Report::Ended(status) => self.planned_end = Some(End::Unmounted(status)),
            Report::Failed(reason) => self.failure = Some(reason),
            Report::Prepared => {}
        }
    }

    fn record_sign_of_life(&mut self) {
        if self.is_serving() {
            self.ticks_left = Some(ticks_until_hung());
        }
    }

    fn mount(&mut self, request: &MountRequest) {
        let Connection { device, terms } = match Connection::mount(request) {
            Ok(connection) => connection,
            Err(error) => return self.daemon.send(&Order::Mounted(Err(error.to_string()))),
        };
        self.supervisor.mount = table::mounted_at(Path::new(&request.mountpoint));
        let device = KeptDescriptors::from([(DEVICE.to_owned(), device)]);
        self.daemon.send_with(|_| Order::Mounted(Ok(terms)), &device);
        for (name, descriptor) in device {
            self.supervisor.store.keep(&name, descriptor);
        }
    }

    async fn pass_on(&mut self, asked: Asked) {
        match asked {
            Asked::Stop if !self.supervisor.has_served => self.kill("stopped before it had started".into()),
            Asked::Stop => {
                self.supervisor.stops += 1;
                if self.supervisor.stops >= 2 && self.serving_since.is_none() {
                    self.kill("it had not taken over at the second signal".into());
                }
            }
            Asked::Reload => self.supervisor.must_reload = true,
            Asked::Restart if self.supervisor.is_under_systemd() => self.hand_over(End::LeftToSystemd),
            Asked::Restart => self.supervisor.must_restart = true,
        }
        self.carry_out_pending().await;
    }

    /// What is asked for while no daemon serves waits for the next.
    async fn carry_out_pending(&mut self) {
        if !self.is_serving() {
            return;
        }
        if self.supervisor.stops > 0 {
            self.daemon.send(&Order::Stop(self.supervisor.stops));
        }
        if std::mem::take(&mut self.supervisor.must_reload) {
            self.daemon.send(&Order::Reload);
        }
        if std::mem::take(&mut self.supervisor.must_restart) {
            self.restart().await;
        }
    }

    async fn restart(&mut self) {
        match self.supervisor.prepare_installed().await {
            Ok(next) => self.hand_over(End::Replaced(next)),
            Err(reason) => {
                tracing::error!(reason, "the installed program cannot take over; this one serves on");
                self.daemon.send(&Order::RestartRefused(reason));
            }
        }
    }

    fn hand_over(&mut self, end: End) {
        self.daemon.send(&Order::HandOver);
        if !matches!(self.planned_end, Some(End::Unmounted(_))) {
            self.planned_end = Some(end);
        }
        self.ticks_left = Some(TICKS_TO_HAND_OVER);
    }

    fn kill(&mut self, reason: String) {
        self.daemon.kill();
        self.failure.get_or_insert(reason);
        self.is_killed = true;
        self.ticks_left = Some(TICKS_TO_DIE);
    }

    /// False if there is no use in waiting any longer.
    fn tick(&mut self) -> bool {
        self.supervisor.departed.retain_mut(|daemon| !daemon.has_exited());
        match self.ticks_left {
            Some(..=1) if self.is_killed => return false,
            Some(..=1) => self.kill("it hung, and was killed".into()),
            _ => self.ticks_left = self.ticks_left.map(|ticks| ticks - 1),
        }
        true
    }

    async fn end(mut self) -> End {
        let served_for = self.serving_since.map(|since| since.elapsed());
        let end = match (self.planned_end, self.failure) {
            (Some(end), _) => end,
            (None, Some(reason)) => End::Died(Death { reason, served_for, was_killed: false }),
            (None, None) => {
                let status = self.daemon.status().await;
                let mut was_killed = status.is_some_and(|status| status.signal() == Some(libc::SIGKILL));
                let mut reason = describe_exit(status);
                if was_killed && memory::out_of_memory_kills() != self.earlier_out_of_memory_kills {
                    was_killed = false;
                    reason += ", probably for lack of memory";
                }
                if !self.supervisor.has_served {
                    reason = format!("the daemon died while starting: {reason}");
                }
                End::Died(Death { reason, served_for, was_killed })
            }
        };
        self.supervisor.departed.push(self.daemon);
        self.supervisor.departed.retain_mut(|daemon| !daemon.has_exited());
        end
    }
}
