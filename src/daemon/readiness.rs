//! The daemon as its `Monitor` sees it.

use std::sync::Arc;

use async_trait::async_trait;

use super::monitor::{Monitored, NotReady};
use super::node::Node;
use super::shutdown::Shutdown;
use super::status::StatusReporter;
use crate::control::protocol::{ProblemKind, Status};
use crate::jobs::{JobId, JobState, Jobs};
use crate::store::IfIdle;
use crate::volume::Volumes;

pub struct Readiness {
    volumes: Arc<Volumes>,
    jobs: Arc<Jobs>,
    first_warm_up: Option<JobId>,
    reporter: Arc<StatusReporter>,
    shutdown: Arc<Shutdown>,
}

impl Readiness {
    pub fn new(node: &Node, reporter: Arc<StatusReporter>, shutdown: Arc<Shutdown>) -> Self {
        Self {
            volumes: node.volumes.clone(),
            jobs: node.jobs.clone(),
            first_warm_up: node.first_warm_up,
            reporter,
            shutdown,
        }
    }
}

#[async_trait]
impl Monitored for Readiness {
    async fn node_status(&self) -> Status {
        self.reporter.status(String::new(), &self.volumes.paths(""), IfIdle::Ask).await
    }

    async fn check_ready(&self) -> Result<(), NotReady> {
        let volumes = self.volumes.all();
        // An idle node would otherwise never learn that the store is back.
        for volume in &volumes {
            if volume.source.store.is_down() {
                let _ = volume.source.store.ping().await;
            }
        }
        if self.shutdown.has_begun() {
            return Err(NotReady::Stopping);
        }
        let status = self.node_status().await;
        for problem in status.problems {
            return Err(match problem.kind {
                ProblemKind::CredentialsRefused => NotReady::CredentialsRefused,
                ProblemKind::StoreUnreachable => NotReady::StoreUnreachable,
                ProblemKind::DiskFailed if status.disks.iter().all(|disk| disk.failed) => NotReady::DisksFailed,
                ProblemKind::DiskFull => NotReady::DiskFull,
                ProblemKind::UploadsStuck => NotReady::UploadsStuck,
                ProblemKind::DrainOutpaced => NotReady::DrainOutpaced,
                ProblemKind::DiskFailed | ProblemKind::Other => continue,
            });
        }
        match self.jobs.runner().reports().into_iter().find(|job| Some(job.id) == self.first_warm_up) {
            Some(warm_up) if !warm_up.state.has_ended() => Err(NotReady::Warming),
            Some(warm_up) if warm_up.state == JobState::Failed => Err(NotReady::WarmUpFailed),
            _ => Ok(()),
        }
    }
}
