//! `warm` and `pin`: count what is wanted, refuse if it cannot fit, then fetch and check it.

use std::sync::Arc;

use bytesize::ByteSize;

use super::error::JobFailure;
use super::fetch::FileFetcher;
use super::passes::{Passes, PlannedFiles};
use super::pin_list::PinList;
use super::progress::JobProgress;
use super::spec::{WarmAction, WarmSpec};
use crate::cache::{Cache, EvictionGuard, Pin, PinScope};
use crate::runtime::Pool;

/// A warm-up of this node's cache.
///
/// Nothing is pinned or fetched unless all of it fits. Until the end every file that is cached has a guard, so if the
/// warm-up succeeds, all its files were cached at one moment.
pub struct WarmUp {
    spec: WarmSpec,
    passes: Passes,
    fetcher: Arc<FileFetcher>,
    cache: Arc<Cache>,
    progress: Arc<JobProgress>,
    /// Whether `--group` would be a way out if the files do not fit.
    is_in_group: bool,
}

impl WarmUp {
    pub fn new(
        spec: WarmSpec,
        passes: Passes,
        fetcher: FileFetcher,
        cache: Arc<Cache>,
        progress: Arc<JobProgress>,
        is_in_group: bool,
    ) -> Self {
        Self { spec, passes, fetcher: Arc::new(fetcher), cache, progress, is_in_group }
    }

    pub async fn run(self) -> Result<(), JobFailure> {
        let planned = self.prepare().await?;
        match self.spec.action {
            WarmAction::Fetch => self.fetch(planned).await,
            WarmAction::DryRun | WarmAction::MetadataOnly => Ok(()),
        }
    }

    /// Does all that comes before the first fetch: it counts the files, and pins them if asked to.
    pub async fn prepare(&self) -> Result<PlannedFiles, JobFailure> {
        let mut pins = PinList::new(self.spec.pin, &self.spec.files, self.cache.max_files());
        let planned = self.passes.count(&mut pins).await?;
        match self.spec.action {
            WarmAction::Fetch => {
                self.ensure_fits()?;
                self.pin(&pins, PinScope::All).await?;
            }
            WarmAction::MetadataOnly => self.pin(&pins, PinScope::Nothing).await?,
            WarmAction::DryRun => {}
        }
        Ok(planned)
    }

    fn ensure_fits(&self) -> Result<(), JobFailure> {
        let report = self.progress.report();
        if report.fits {
            Ok(())
        } else if report.needed_bytes > report.available_bytes {
            Err(JobFailure::TooLarge {
                needed: ByteSize(report.needed_bytes),
                available: ByteSize(report.available_bytes),
                is_in_group: self.is_in_group,
            })
        } else {
            Err(JobFailure::TooManyFiles { files: report.files, limit: self.cache.max_files() })
        }
    }

    async fn pin(&self, pins: &PinList, scope: PinScope) -> Result<(), JobFailure> {
        if let Some(spec) = self.spec.pin {
            let pin = Pin { expires: spec.expires, scope };
            Pool::Background.run(|io| self.cache.pin(io, pins.addresses(), pin)).await?;
        }
        Ok(())
    }

    pub async fn fetch(&self, planned: PlannedFiles) -> Result<(), JobFailure> {
        self.progress.set_running();
        // What is there already must not be evicted for what is not, nor the first files for the last.
        let mut guards: Vec<EvictionGuard> = Vec::new();
        for key in planned.keys() {
            guards.extend(self.cache.guard(key).await);
        }
        let fetch = |file| self.fetcher.clone().fetch(file);
        let fetched = self.passes.work_through(planned, self.fetcher.parallelism(), fetch).await?;
        guards.extend(fetched);

        let lost = guards.iter().filter(|guard| !guard.is_still_cached()).count();
        if lost > 0 && self.progress.problem_count() == 0 {
            return Err(JobFailure::FilesLost(lost));
        }
        self.passes.digest().await
    }
}
