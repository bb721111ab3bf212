//! A serving daemon's dealings with its supervisor: signs of life, orders, and `tierfs restart`.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, watch};

use super::process;
use crate::control::request::Restart;
use crate::datasets::Datasets;
use crate::fuse::ProgressCheck;
use crate::runtime::{Blocking, Pool, Tasks};
use crate::supervisor::{Cause, Order, Report, SupervisorLink};
use crate::volume::Volumes;

const ALIVE_EVERY: Duration = Duration::from_millis(500);
/// Nothing depends on what a daemon does before it hands over, so it gets only this long.
const TIDY_UP_WITHIN: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum RestartError {
    #[error("its supervisor has been killed, so it can only be unmounted and mounted again")]
    NoSupervisor,
    #[error("the installed program has not started, so the one before it serves on: {0}")]
    Failed(String),
}

pub struct Supervised {
    link: SupervisorLink,
    pub cause: Cause,
    /// How many daemons the mount has had before this one.
    pub restarts: u64,
    has_supervisor: AtomicBool,
    /// The reason of the latest one.
    refused_restarts: watch::Sender<String>,
    /// How often this process, or else its supervisor, has been told to stop. Ctrl-C reaches both, and counts once.
    stops: watch::Sender<u32>,
    pub reload_asked: Notify,
}

impl Supervised {
    pub fn new(link: SupervisorLink, cause: Cause, restarts: u64) -> Arc<Self> {
        Arc::new(Self {
            link,
            cause,
            restarts,
            has_supervisor: true.into(),
            refused_restarts: watch::Sender::default(),
            stops: watch::Sender::new(0),
            reload_asked: Notify::new(),
        })
    }

    pub fn supervisor_pid(&self) -> Option<u32> {
        self.has_supervisor.load(Relaxed).then_some(self.link.pid)
    }

    /// Returns once the mount has been told to stop this many times.
    pub async fn wait_for_stops(&self, count: u32) {
        let _ = self.stops.subscribe().wait_for(|stops| *stops >= count).await;
    }

    fn record_stops(&self, count: u32) {
        self.stops.send_if_modified(|stops| count > std::mem::replace(stops, count.max(*stops)));
    }

    pub fn listen_for_signals(self: &Arc<Self>, tasks: &Tasks) -> std::io::Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let supervised = self.clone();
        tasks.spawn(async move {
            for count in 1.. {
                tokio::select! {
                    _ = terminate.recv() => {}
                    _ = interrupt.recv() => {}
                }
                supervised.record_stops(count);
            }
        });
        Ok(())
    }

    /// These stop when the runtime hangs, or all of the FUSE threads do.
    pub async fn send_signs_of_life(self: Arc<Self>, mut progress: Option<ProgressCheck>) {
        loop {
            tokio::time::sleep(ALIVE_EVERY).await;
            if progress.as_mut().is_none_or(ProgressCheck::has_progressed) {
                self.link.report(&Report::Alive);
            }
        }
    }

    pub async fn follow_orders(self: Arc<Self>, volumes: Arc<Volumes>, datasets: Arc<Datasets>, control: OwnedFd) {
        let mut orders = self.link.orders();
        while let Some(order) = orders.recv().await {
            match order {
                Order::Stop(count) => self.record_stops(count),
                Order::Reload => self.reload_asked.notify_one(),
                Order::RestartRefused(reason) => drop(self.refused_restarts.send_replace(reason)),
                Order::HandOver => hand_over(volumes.clone(), datasets.clone()).await,
                Order::Prepare { .. } | Order::Start { .. } | Order::Mounted(_) => {}
            }
        }
        tracing::warn!("the supervisor has gone, so the mount will end with this daemon");
        // This makes `SO_PEERCRED` report this process, which commands check for being alive.
        let _ = rustix::net::listen(control, -1);
        self.has_supervisor.store(false, Relaxed);
        self.refused_restarts.send_replace(RestartError::NoSupervisor.to_string());
    }

    /// It succeeds in the daemon that the restart has started. In the one before, this returns only if it is refused.
    pub async fn restart(&self, request: &Restart) -> Result<(), RestartError> {
        match &self.cause {
            _ if self.restarts <= request.earlier_restarts => {}
            Cause::Restart => return Ok(()),
            Cause::FailedRestart(reason) => return Err(RestartError::Failed(reason.clone())),
            Cause::Mount | Cause::Crash => {}
        }
        let mut refusals = self.refused_restarts.subscribe();
        if self.supervisor_pid().is_none() {
            return Err(RestartError::NoSupervisor);
        }
        self.link.report(&Report::Restart);
        let _ = refusals.changed().await;
        Err(RestartError::Failed(refusals.borrow().clone()))
    }
}

/// It serves until its last instruction, and then ends as a crash would. Destructors would answer the requests that are
/// under way with errors, and drop the records that the next daemon needs.
async fn hand_over(volumes: Arc<Volumes>, datasets: Arc<Datasets>) {
    tracing::info!("handing the mount over");
    let tidying = crate::runtime::spawn_owned(async move {
        let save = |io: &Blocking| {
            volumes.node().cache.maintenance.save_usage(io);
            datasets.save(io);
        };
        Pool::Background.run(save).await;
        // systemd would wait for a thread that is left in a notification, and that thread for the next daemon.
        volumes.kernel().stop().await;
    });
    let _ = tokio::time::timeout(TIDY_UP_WITHIN, tidying).await;
    process::exit(0)
}
