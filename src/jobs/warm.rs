//! `warm` and `pin`: count what is wanted, refuse if it cannot fit, then fetch and check it.

use std::sync::Arc;

use bytesize::ByteSize;

use super::error::JobFailure;
use super::fetch::FileFetcher;
use super::passes::{Passes, PlannedFiles};
use super::pin_list::PinList;
use super::pin_quota::PinQuota;
use super::progress::JobProgress;
use super::spec::{WarmAction, WarmSpec};
use crate::cache::{Cache, Pin, PinScope};
use crate::runtime::Pool;

/// A warm-up of this node's cache.
///
/// Nothing is pinned or fetched unless all of it fits. Until the end every file that is cached is held, so if the
/// warm-up succeeds, all its files were cached at one moment.
pub struct WarmUp {
    spec: WarmSpec,
    passes: Passes,
    fetcher: Arc<FileFetcher>,
    cache: Arc<Cache>,
    pin_quota: Arc<PinQuota>,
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
        pin_quota: Arc<PinQuota>,
        progress: Arc<JobProgress>,
        is_in_group: bool,
    ) -> Self {
        Self { spec, passes, fetcher: Arc::new(fetcher), cache, pin_quota, progress, is_in_group }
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
        let mut pins = PinList::new(self.spec.pin, &self.spec.files, self.passes.max_listed_files);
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
            let available = report.available_inodes.unwrap_or_default();
            Err(JobFailure::TooFewInodes { node: None, needed: report.needed_inodes, available })
        }
    }

    async fn pin(&self, pins: &PinList, scope: PinScope) -> Result<(), JobFailure> {
        let Some(spec) = self.spec.pin else { return Ok(()) };
        let Some(user) = &self.spec.files.user else {
            let pin = Pin { expires: spec.expires, scope };
            return Ok(Pool::Background.run(|io| self.cache.pin(io, pins.addresses(), pin)).await?);
        };
        if pins.pins_whole_trees() && self.passes.has_withheld() {
            return Err(JobFailure::PinsWithheldFiles);
        }
        Pool::Background.run(|io| self.pin_quota.pin(io, user.uid, pins.for_user(user.uid, spec))).await
    }

    pub async fn fetch(&self, planned: PlannedFiles) -> Result<(), JobFailure> {
        self.progress.set_running();
        // What is there already must not be evicted for what is not, nor the first files for the last.
        let cached_before = self.cache.hold();
        if self.progress.report().already_cached_bytes > 0 {
            self.passes.keep_cached(&cached_before).await?;
        }
        // A hold of its own, because a file that is lost before its turn is simply fetched.
        let fetched = Arc::new(self.cache.hold());
        let fetch = |file| {
            let fetching = self.fetcher.clone().fetch(file);
            let fetched = fetched.clone();
            async move {
                if let Some(guard) = fetching.await? {
                    fetched.keep_whole(&guard);
                }
                Ok(())
            }
        };
        self.passes.work_through(planned, self.fetcher.parallelism(), fetch).await?;

        let lost = fetched.lost_files();
        if lost > 0 && self.progress.problem_count() == 0 {
            return Err(JobFailure::FilesLost(lost));
        }
        self.passes.digest().await
    }
}
