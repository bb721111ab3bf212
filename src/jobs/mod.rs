//! Background jobs: warm-ups, checks, snapshots and exports. They run in the daemon, can be awaited and cancelled, and
//! resume after a remount.
//!
//! A type whose name starts with `Job` is about such a background job. The user's own job, whose name `--job` gives to
//! the ledger, is always called the *training job*.
//!
//! `JobRunner` keeps the table of background jobs, and `JobDispatcher` builds the type that does each kind's work.
//! `Scrubber`, `GroupShares` and `ShareKeeper` work in the background too, but are not in the table.

mod check;
mod dispatch;
mod error;
mod export;
mod fetch;
mod follow;
mod group_warm;
mod ledger;
mod list;
mod lists_folder;
mod native;
mod passes;
mod peer_object;
mod pin_list;
mod pin_quota;
mod progress;
mod repair;
mod report;
mod runner;
mod scrub;
mod select;
mod share;
mod share_keeper;
mod share_owner;
mod snapshot;
pub mod spec;
mod tree_list;
mod verify;
mod warm;
mod window;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use error::JobError;
pub use export::{ExportLink, Rights};
#[cfg(any(test, fuzzing))]
pub use list::fuzz_list;
pub use native::{Binder, NATIVE_FOLDER, NativeError, NativePinReport, NativePins};
pub use peer_object::object_for_peer;
pub use pin_quota::{PinQuota, PinQuotaSize, PinUsage};
pub use report::{JobId, JobReport, JobState};
pub use runner::JobRunner;
pub use scrub::{ScrubSettings, Scrubber};
pub use share::GroupShares;
pub use share_keeper::ShareKeeper;
pub use spec::{JobMode, JobSpec, Spec};

use crate::cache::Cache;
use crate::catalog::Catalog;
use crate::runtime::{Blocking, Pool, Tasks};
use crate::volume::Volumes;
use dispatch::JobDispatcher;
use lists_folder::ListsFolder;
use native::Restorer;

const WAIT_FOR_NATIVE_PINS: Duration = Duration::from_secs(2);

/// Builds this module's owners and hands them out. It has no state of its own.
pub struct Jobs {
    runner: Arc<JobRunner>,
    shares: Arc<GroupShares>,
    native: Arc<NativePins>,
    pin_quota: Arc<PinQuota>,
    scrubber: Scrubber,
    tasks: Tasks,
    lists: ListsFolder,
    cache: Arc<Cache>,
}

impl Jobs {
    /// Resumes the background jobs that the last mount left unfinished. They and all later ones run among `tasks`.
    pub fn open(
        io: &Blocking,
        volumes: Arc<Volumes>,
        journal: Arc<Catalog>,
        lists_folder: PathBuf,
        max_listed_files: usize,
        pin_quota: PinQuotaSize,
        tasks: Tasks,
    ) -> Result<Arc<Self>, JobError> {
        let cache = volumes.node().cache.clone();
        let lists = ListsFolder::create(io, lists_folder)?;
        let shares = Arc::new(GroupShares::new(volumes.clone()));
        let native = Arc::new(NativePins::new(volumes.clone()));
        let pin_quota = Arc::new(PinQuota::new(pin_quota, volumes.clone()));
        let dispatcher = JobDispatcher::new(
            volumes.clone(),
            shares.clone(),
            native.clone(),
            pin_quota.clone(),
            lists.clone(),
            max_listed_files,
        );
        let runner = JobRunner::start(io, Box::new(dispatcher), journal.clone(), lists.clone(), tasks.clone())?;

        let mut in_use: HashSet<PathBuf> =
            cache.pins().exports().keys().map(|folder| lists.links_path(folder)).collect();
        let resumed = runner.reports().into_iter().filter(|report| !report.state.has_ended());
        in_use.extend(resumed.map(|report| lists.list_path(report.id)));
        lists.remove_all_but(io, &in_use)?;

        let scrubber = Scrubber::new(volumes, journal);
        Ok(Arc::new(Self { runner, shares, native, pin_quota, scrubber, tasks, lists, cache }))
    }

    pub fn runner(&self) -> &Arc<JobRunner> {
        &self.runner
    }

    pub fn shares(&self) -> &Arc<GroupShares> {
        &self.shares
    }

    pub fn native(&self) -> &Arc<NativePins> {
        &self.native
    }

    /// Once there is a mount. It waits a moment for the native pins of the last mount, so that small ones are back when
    /// the mount is reported ready.
    pub async fn start_native_pins(&self, binder: Arc<dyn Binder>) {
        Pool::Background.run(|io| self.native.start(io, binder)).await;
        let restorer = Restorer::start(self.native.clone(), self.runner.clone()).await;
        restorer.wait(WAIT_FOR_NATIVE_PINS).await;
        self.tasks.spawn(restorer.retry_until_done());
        let native = self.native.clone();
        self.tasks.spawn(async move { native.tend().await });
    }

    pub fn pin_quota(&self) -> &PinQuota {
        &self.pin_quota
    }

    pub fn scrubber(&self) -> &Scrubber {
        &self.scrubber
    }

    /// Where to write a list before handing it to `JobRunner::submit`.
    pub fn incoming_list_path(&self) -> PathBuf {
        self.lists.incoming_path()
    }

    /// The file that lists the links of the export to `folder`.
    pub fn links_path(&self, folder: &str) -> PathBuf {
        self.lists.links_path(folder)
    }

    /// Lets the files of the export to `folder` be evicted again. Its links are the command's to remove.
    pub fn end_export(&self, io: &Blocking, folder: &str) -> Result<(), JobError> {
        self.cache.set_export(io, folder, None)?;
        self.lists.remove_links(io, folder);
        Ok(())
    }
}
