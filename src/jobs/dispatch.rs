//! Builds the type that does each kind of background job, and gives it only what it needs.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::check::CacheCheck;
use super::error::JobFailure;
use super::export::Exporter;
use super::fetch::FileFetcher;
use super::follow::Follower;
use super::group_warm::GroupWarmUp;
use super::ledger::transfer_of;
use super::lists_folder::ListsFolder;
use super::native::NativePins;
use super::passes::Passes;
use super::pin_quota::PinQuota;
use super::progress::JobProgress;
use super::repair::Repairer;
use super::report::{JobId, JobReport, JobState};
use super::runner::JobExecutor;
use super::select::{FileSelector, SelectorOptions};
use super::share::GroupShares;
use super::snapshot::Snapshotter;
use super::spec::{FileSet, GroupAction, GroupWarmSpec, JobSpec, WarmAction, WarmSpec};
use super::verify::Verifier;
use super::warm::WarmUp;
use crate::clock::Timestamp;
use crate::namespace::Kind;
use crate::read::Priority;
use crate::runtime::{Blocking, Pool};
use crate::volume::{NodeServices, VolumePath, Volumes};

const MAX_GROUP_PLANS: usize = 10;
const LOOK_FOR_OWNERS_EVERY: Duration = Duration::from_millis(500);

pub struct JobDispatcher {
    volumes: Arc<Volumes>,
    shares: Arc<GroupShares>,
    native: Arc<NativePins>,
    pin_quota: Arc<PinQuota>,
    lists: ListsFolder,
    /// The bound on how many files and pins a job remembers.
    max_listed_files: usize,
}

impl JobDispatcher {
    pub fn new(
        volumes: Arc<Volumes>,
        shares: Arc<GroupShares>,
        native: Arc<NativePins>,
        pin_quota: Arc<PinQuota>,
        lists: ListsFolder,
        max_listed_files: usize,
    ) -> Self {
        Self { volumes, shares, native, pin_quota, lists, max_listed_files }
    }

    fn selector(&self, id: JobId, files: &FileSet, options: SelectorOptions) -> FileSelector {
        FileSelector::new(self.volumes.clone(), files.clone(), self.lists.list_path(id), options)
    }

    fn fetcher(&self, priority: Priority, bytes_per_second: Option<u64>, progress: Arc<JobProgress>) -> FileFetcher {
        FileFetcher::new(self.volumes.node().fetcher.parallelism(), progress, priority, bytes_per_second)
    }

    fn warm_up(&self, spec: WarmSpec, selector: FileSelector, progress: Arc<JobProgress>) -> WarmUp {
        let NodeServices { cache, group, .. } = &**self.volumes.node();
        let passes = Passes::new(selector, cache.clone(), progress.clone(), self.max_listed_files);
        let fetcher = self.fetcher(Priority::Warm, spec.bytes_per_second, progress.clone());
        WarmUp::new(spec, passes, fetcher, cache.clone(), self.pin_quota.clone(), progress, group.is_some())
    }

    /// A fetch that has begun outlasts the loss of an owner. It is planned anew once that is back or written off.
    async fn warm_group(&self, id: JobId, spec: &GroupWarmSpec, progress: Arc<JobProgress>) -> Result<(), JobFailure> {
        let group = self.volumes.node().group.as_ref().ok_or(JobFailure::NoGroup)?;
        let options = SelectorOptions { resolves_ancestors: spec.pin.is_some(), ..Default::default() };
        let mut plans = 0;
        loop {
            if spec.action == GroupAction::Fetch {
                group.release_departed().await;
            }
            let selector = self.selector(id, &spec.files, options);
            let warm_up =
                GroupWarmUp::new(spec.clone(), selector, group, &self.shares, self.max_listed_files, progress.clone());
            let outcome = warm_up.run().await;
            plans += 1;
            let has_begun =
                spec.action == GroupAction::Fetch && (plans > 1 || progress.report().state == JobState::Running);
            let is_owner_lost =
                matches!(outcome, Err(JobFailure::NodeUnreachable { .. } | JobFailure::ShareDeclined { .. }));
            if !has_begun || !is_owner_lost || plans == MAX_GROUP_PLANS {
                return outcome;
            }
            tracing::warn!(job = id.0, "a group warm-up has lost an owner, and waits until it is back or written off");
            tokio::time::sleep(LOOK_FOR_OWNERS_EVERY).await;
            while group.view().without_departed().has_absent_owner() {
                tokio::time::sleep(LOOK_FOR_OWNERS_EVERY).await;
            }
            progress.start_over(&JobSpec::GroupWarm(spec.clone()));
        }
    }

    fn exporter(&self, id: JobId, root: VolumePath, progress: Arc<JobProgress>) -> Exporter {
        let files = FileSet::trees(vec![root.path.in_mount()]);
        let options = SelectorOptions {
            resolves_ancestors: true,
            loads_attributes: true,
            reports_local_changes: true,
            ..Default::default()
        };
        let selector = self.selector(id, &files, options);
        let warm_up = self.warm_up(WarmSpec { files, ..WarmSpec::default() }, selector.clone(), progress.clone());
        Exporter::new(root, selector, warm_up, self.volumes.clone(), progress)
    }

    /// For snapshots and exports, whose paths must come to one folder in one source.
    async fn only_folder(&self, mount_paths: &[String]) -> Result<VolumePath, JobFailure> {
        let paths: Vec<VolumePath> = mount_paths.iter().flat_map(|path| self.volumes.paths(path)).collect();
        let [only] = <[VolumePath; 1]>::try_from(paths).map_err(|_| JobFailure::NotOneFolder)?;
        match only.volume.namespace.resolve(&only.path, Timestamp::now()).await? {
            Some(entry) if entry.info.kind == Kind::Folder => Ok(only),
            _ => Err(JobFailure::NoSuchFolder(mount_paths.concat())),
        }
    }
}

#[async_trait]
impl JobExecutor for JobDispatcher {
    async fn execute(&self, id: JobId, spec: &JobSpec, progress: Arc<JobProgress>) -> Result<(), JobFailure> {
        let node = self.volumes.node();
        let cache = node.cache.clone();
        let parallelism = node.fetcher.parallelism();
        if let Some(group) = &node.group {
            group.joined().await;
        }
        let plain = SelectorOptions::default();
        match spec {
            JobSpec::Warm(spec) => {
                let options = SelectorOptions {
                    resolves_ancestors: spec.pin.is_some(),
                    loads_attributes: spec.action != WarmAction::DryRun,
                    ..plain
                };
                self.warm_up(spec.clone(), self.selector(id, &spec.files, options), progress).run().await
            }
            JobSpec::Check(spec) => {
                let passes =
                    Passes::new(self.selector(id, &spec.files, plain), cache, progress.clone(), self.max_listed_files);
                CacheCheck::new(passes, parallelism, progress).run().await
            }
            JobSpec::Follow(spec) => {
                let fetcher = self.fetcher(Priority::Prefetch, spec.bytes_per_second, progress.clone());
                Follower::new(
                    self.selector(id, &spec.files, plain),
                    fetcher,
                    cache,
                    node.fetcher.watch_opens(),
                    progress,
                )
                .run()
                .await
            }
            JobSpec::GroupWarm(spec) => self.warm_group(id, spec, progress).await,
            JobSpec::Verify(spec) => {
                let selector = self.selector(id, &spec.files, SelectorOptions { reports_extra_files: true, ..plain });
                let repairer = Repairer::new(node.ledger.clone(), spec.training_job.clone(), progress.report().user);
                Verifier::new(spec.clone(), selector, repairer, self.volumes.clone(), progress).run().await
            }
            JobSpec::Snapshot(spec) => {
                let root = self.only_folder(&spec.paths).await?;
                let options = SelectorOptions { reports_local_changes: true, ..plain };
                let selector = self.selector(id, &FileSet::trees(spec.paths.clone()), options);
                Snapshotter::new(root.path, selector, parallelism, self.lists.snapshot_path(id), progress).run().await
            }
            JobSpec::Export(spec) => {
                let root = self.only_folder(&spec.paths).await?;
                let folder = spec.folder.as_deref().ok_or(JobFailure::NoExportFolder)?;
                let exporter = self.exporter(id, root.clone(), progress.clone());
                let planned = exporter.prepare().await?;
                Pool::Background.run(|io| cache.set_export(io, folder, Some(root.path.address()))).await?;
                let list = self.lists.links_path(folder);
                exporter.fetch_and_list(planned, &list).await?;
                progress.update(|report| report.output = Some(list.display().to_string()));
                Ok(())
            }
            JobSpec::NativePin(spec) => {
                let root = self.only_folder(&spec.paths).await?;
                let exporter = self.exporter(id, root.clone(), progress.clone());
                // The runner removes that file when the job ends.
                self.native.pin(&root, spec, exporter, &self.lists.list_path(id), &progress).await
            }
        }
    }

    fn record_end(&self, io: &Blocking, spec: &JobSpec, report: &JobReport) {
        let source_paths = report.paths.iter().flat_map(|path| self.volumes.paths(path));
        let urls: Vec<String> = source_paths.map(|found| found.path.url()).collect();
        // A user may have named a source that is not theirs to see.
        let source = if report.user.is_some() { "store".to_owned() } else { urls.join(" ") };
        if let Some(transfer) = transfer_of(spec, report, source) {
            self.volumes.node().ledger.record(io, transfer);
        }
    }
}
