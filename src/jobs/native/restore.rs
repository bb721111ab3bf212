//! Bringing back the native pins of the last mount.

use std::sync::Arc;
use std::time::Duration;

use super::NativePins;
use crate::cache::NativePin;
use crate::clock::Instant;
use crate::jobs::{JobId, JobRunner, JobSpec};
use crate::runtime::Pool;

const FIRST_PAUSE: Duration = Duration::from_secs(2);
/// Each try leaves a job in the history, and may check the whole tree.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// Whether this is a `Restorer`'s job for that pin, and not one that a user asked for.
pub fn brings_back(job: &JobSpec, pin: &NativePin) -> bool {
    matches!(job, JobSpec::NativePin(spec) if spec.is_restore && spec.paths.contains(&pin.in_mount))
}

/// Submits a background job for each pin that this mount has not bound yet.
pub struct Restorer {
    pins: Arc<NativePins>,
    runner: Arc<JobRunner>,
    submitted: Vec<JobId>,
}

impl Restorer {
    pub async fn start(pins: Arc<NativePins>, runner: Arc<JobRunner>) -> Self {
        let mut restorer = Self { pins, runner, submitted: Vec::new() };
        restorer.submit_jobs().await;
        restorer
    }

    /// Returns whether the jobs have ended within `timeout`.
    pub async fn wait(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        for id in &self.submitted {
            let report = self.runner.wait(*id, deadline.saturating_duration_since(Instant::now())).await;
            if report.is_ok_and(|report| !report.state.has_ended()) {
                return false;
            }
        }
        true
    }

    /// A job fails, for example, if a block is damaged while the store is down.
    pub async fn retry_until_done(mut self) {
        let mut pause = FIRST_PAUSE;
        loop {
            while !self.wait(LONGEST_PAUSE).await {}
            if self.pins.to_restore().is_empty() {
                return;
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
            self.submit_jobs().await;
        }
    }

    async fn submit_jobs(&mut self) {
        self.submitted.clear();
        for spec in self.pins.to_restore() {
            match Pool::Background.run(|io| self.runner.submit(io, JobSpec::NativePin(spec), None)).await {
                Ok(job) => self.submitted.push(job.id),
                Err(error) => tracing::warn!(%error, "cannot bring a native pin back"),
            }
        }
    }
}
