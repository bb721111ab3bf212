//! Builds the parts of a daemon from its settings, from the bottom up.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;

use super::logs;
use super::sources::{INDEX_FOLDER, connect};
use crate::cache::{
    Cache, CacheDisk, CacheSettings, ExpectedDigests, FolderError, OwnedFolder, Pins, Rule, open_index,
};
use crate::catalog::Catalog;
use crate::config::Settings;
use crate::datasets::Datasets;
use crate::group::wire::NodeId;
use crate::group::{Group, NodeSetup};
use crate::handover::Handover;
use crate::jobs::{JobError, JobId, JobSpec, Jobs};
use crate::ledger::Ledger;
use crate::namespace::{KernelInvalidation, Source};
use crate::port::IfTaken;
use crate::runtime::{Blocking, Pool, Tasks};
use crate::store::Limits;
use crate::vfs::Vfs;
use crate::volume::{NodeParts, NodeServices, Volumes};
use crate::write::Journal;

/// Past this, the process ends without waiting for a job that hangs on a disk.
const STOP_JOBS_TIMEOUT: Duration = Duration::from_secs(2);

/// Everything that a daemon has, ready to be mounted. Its volumes are running, and it has not yet joined its group.
pub struct Node {
    pub volumes: Arc<Volumes>,
    pub vfs: Arc<Vfs>,
    pub jobs: Arc<Jobs>,
    pub datasets: Arc<Datasets>,
    pub limits: Limits,
    /// The cache disks that had failed when this daemon took over. The cache does not know them.
    pub failed_disks: Vec<PathBuf>,
    /// The job of `--warm`.
    pub first_warm_up: Option<JobId>,
    /// The tasks that answer commands, peers and scrapes. They run until the process ends.
    pub tasks: Tasks,
    job_tasks: Tasks,
    index: Arc<Catalog>,
    journal: Arc<Catalog>,
}

/// What a node's start depends on besides its settings. The default is for a node with no supervisor.
#[derive(Default)]
pub struct NodeStart {
    pub logs_to_file: bool,
    pub handover: Arc<Handover>,
    pub if_port_taken: IfTaken,
}

/// The folders that this daemon has locked for itself.
struct Folders {
    disks: Vec<CacheDisk>,
    failed_disks: Vec<PathBuf>,
    staging: OwnedFolder,
}

impl Folders {
    fn claim(io: &Blocking, settings: &Settings, takes_over: bool) -> anyhow::Result<Self> {
        let claim = |dir: &Path| io.run(|| OwnedFolder::claim(dir, settings.cache_key.as_ref()));
        let mut disks = Vec::new();
        let mut failed_disks = Vec::new();
        for disk in &settings.disks {
            match claim(&disk.dir) {
                Ok(folder) => disks.push(CacheDisk { folder, tier: disk.tier, size: disk.size }),
                // The daemon before has served on without it too.
                Err(FolderError::Unwritable(..)) if takes_over && !disks.is_empty() => {
                    failed_disks.push(disk.dir.clone());
                }
                Err(error) => return Err(error).context("the cache folder"),
            }
        }
        Ok(Self { disks, failed_disks, staging: claim(&settings.staging_dir).context("the staging folder")? })
    }
}

/// What the node keeps on its disks.
struct Storage {
    cache: Arc<Cache>,
    index: Arc<Catalog>,
    journal: Journal,
    ledger: Arc<Ledger>,
}

impl Storage {
    fn open(
        io: &Blocking,
        settings: &Settings,
        folders: Folders,
        sources: &[Arc<Source>],
        handover: Arc<Handover>,
    ) -> anyhow::Result<Self> {
        let waits_for_check = !handover.is_inherited();
        let journal = Journal::open(io, folders.staging, settings.memory.journal, handover)
            .context("cannot open the journal; the files that it has not uploaded are untouched")?;
        let index = Arc::new(open_index(io, &settings.cache_dir().join(INDEX_FOLDER), settings.memory.index)?);
        let cache_settings = CacheSettings {
            disks: folders.disks,
            rules: rules_by_address(&settings.rules, sources),
            eviction: settings.eviction,
            verify: settings.verify,
            working_set_files: settings.memory.working_set_files,
            is_in_group: settings.group.is_some(),
            waits_for_check,
            expected_digests: snapshot_digests(sources),
            principals: sources.iter().map(|source| source.store.principal()).collect(),
        };
        let ledger = Arc::new(Ledger::open(io, journal.catalog.clone(), settings.job.clone())?);
        let pins = Pins::load(io, journal.catalog.clone())?;
        let cache =
            Cache::open(io, cache_settings, index.clone(), pins, ledger.clone()).context("cannot open the cache")?;
        Ok(Self { cache, index, journal, ledger })
    }
}

impl Node {
    /// What the kernel must be told comes out of the receiver.
    pub async fn open(
        mut settings: Settings,
        NodeStart { logs_to_file, handover, if_port_taken }: NodeStart,
    ) -> anyhow::Result<(Self, Receiver<KernelInvalidation>)> {
        let takes_over = handover.is_inherited();
        settings.check_trees()?;
        let cache_dir = settings.cache_dir().to_owned();
        let folders = Pool::Background.run(|io| Folders::claim(io, &settings, takes_over)).await?;
        let folder_id = folders.disks[0].folder.id;
        let lists_folder = folders.staging.path.join("lists");
        logs::start(&settings.log_level, logs_to_file.then_some(&cache_dir)).context("cannot open the log")?;
        let failed_disks = folders.failed_disks.clone();
        for dir in &failed_disks {
            tracing::error!("the cache disk {} has failed, and is left out", dir.display());
        }

        let limits = Limits::new(settings.download_limit, settings.upload_limit, settings.memory.uploads);
        let connect = |source| connect(source, limits.clone(), &cache_dir, settings.memory.snapshot, takes_over);
        let sources = try_join_all(std::mem::take(&mut settings.sources).into_iter().map(connect)).await?;

        let storage = Pool::Background.run(|io| Storage::open(io, &settings, folders, &sources, handover)).await?;
        let index = storage.index.clone();
        let journal = storage.journal.catalog.clone();
        let mut group = None;
        if let Some(group_settings) = settings.group {
            let capacity = storage.cache.totals().limit_bytes();
            let node = NodeSetup { id: NodeId::from_u64(folder_id), capacity, journal: journal.clone() };
            group = Some(Group::new(group_settings, if_port_taken, node).await?);
        }
        let snapshot = sources.iter().find_map(|source| source.snapshot.as_ref());
        let parts = NodeParts {
            cache: storage.cache,
            group,
            ledger: storage.ledger,
            journal: storage.journal,
            index: storage.index,
            names: snapshot.map_or(&index, |snapshot| &snapshot.catalog).clone(),
            namespace: settings.namespace,
            read: settings.read,
            write: settings.write,
        };

        let start = |io: &Blocking| {
            let (volumes, invalidations) = start_volumes(io, parts, sources)?;
            let job_tasks = Tasks::default();
            let max_listed_files = settings.memory.max_listed_files;
            let jobs = Jobs::open(
                io,
                volumes.clone(),
                journal.clone(),
                lists_folder,
                max_listed_files,
                settings.user_pin_quota,
                job_tasks.clone(),
            )?;
            let scrubbing = jobs.clone();
            job_tasks.spawn(async move { scrubbing.scrubber().run(settings.scrub).await });
            let enforcing = jobs.clone();
            job_tasks.spawn(async move { enforcing.pin_quota().enforce_for_ever().await });
            let first_warm_up = start_warm_up(io, &jobs, settings.warm, takes_over)?;
            let datasets = Arc::new(Datasets::load(io, settings.datasets, journal.clone()));
            let vfs = Vfs::new(settings.access, volumes.clone(), datasets.clone());
            let tasks = Tasks::default();
            Ok((
                Self {
                    volumes,
                    vfs,
                    jobs,
                    datasets,
                    limits,
                    failed_disks,
                    first_warm_up,
                    tasks,
                    job_tasks,
                    index,
                    journal,
                },
                invalidations,
            ))
        };
        Pool::Background.run(start).await
    }

    /// Puts on the disks whatever the next mount needs. `is_drained` says whether the stores have every change.
    pub async fn close(&self, is_drained: bool) {
        let services = self.volumes.node();
        // A job that outlived its volume would fail, and then not be resumed.
        let _ = tokio::time::timeout(STOP_JOBS_TIMEOUT, self.job_tasks.stop()).await;
        self.volumes.shut_down().await;
        if let Some(group) = &services.group {
            group.leave(is_drained).await;
        }
        let close = |io: &Blocking| {
            services.cache.close(io);
            self.datasets.save(io);
            self.index.close(io);
            self.journal.close(io);
        };
        Pool::Background.run(close).await;
    }
}

/// A mount has at most one snapshot, and then no other source.
fn snapshot_digests(sources: &[Arc<Source>]) -> Option<Arc<dyn ExpectedDigests>> {
    sources.iter().find_map(|source| Some(source.snapshot.as_ref()?.digests_at(source.store.address(""))))
}

/// Rules name paths in the mount, and the cache knows files by address.
pub(super) fn rules_by_address(rules: &[Rule], sources: &[Arc<Source>]) -> Vec<Rule> {
    let mut by_address = Vec::new();
    for rule in rules {
        let paths = sources.iter().filter_map(|source| source.path_in_mount(&rule.tree));
        by_address.extend(paths.map(|path| Rule { tree: path.address(), ..rule.clone() }));
    }
    by_address
}

fn start_volumes(
    io: &Blocking,
    parts: NodeParts,
    sources: Vec<Arc<Source>>,
) -> anyhow::Result<(Arc<Volumes>, Receiver<KernelInvalidation>)> {
    let whole_mount = sources.iter().find(|source| source.name.is_empty()).cloned();
    let (volumes, invalidations) = Volumes::new(NodeServices::open(io, parts)?, whole_mount);
    for source in sources {
        volumes.start(io, source)?;
    }
    let unclaimed = volumes.node().write_back.unclaimed_changes();
    if unclaimed > 0 {
        tracing::warn!(
            "{unclaimed} pending changes are for a source that this mount cannot write; they are kept for one that can"
        );
    }
    Ok((volumes, invalidations))
}

/// Starts the job of `--warm`, unless that of the last mount has been resumed. A daemon that `takes_over` goes on
/// with the job that its mount has, even if that has ended.
fn start_warm_up(io: &Blocking, jobs: &Jobs, paths: Vec<String>, takes_over: bool) -> Result<Option<JobId>, JobError> {
    if paths.is_empty() {
        return Ok(None);
    }
    let earlier = jobs.runner().reports().into_iter().filter(|job| job.paths == paths);
    let resumed = earlier.filter(|job| takes_over || !job.state.has_ended()).max_by_key(|job| job.id);
    let report = match resumed {
        Some(report) => report,
        None if takes_over => return Ok(None),
        None => jobs.runner().submit(io, JobSpec::warm(paths), None)?,
    };
    Ok(Some(report.id))
}
