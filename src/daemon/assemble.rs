//! Builds a daemon from its settings, from the bottom up.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use anyhow::Context;
use futures_util::future::{OptionFuture, try_join_all};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Daemon, logs};
use crate::cache::{Cache, CacheSettings, OwnedFolder, Pins, Rule};
use crate::catalog::Catalog;
use crate::config::{Settings, SourceSettings};
use crate::datasets::Datasets;
use crate::fuse::{self, MountSettings};
use crate::group::Group;
use crate::group::wire::Root;
use crate::jobs::{Jobs, Spec};
use crate::ledger::Ledger;
use crate::namespace::{ImportedSnapshot, KernelInvalidation, Namespace, Source};
use crate::read::Reader;
use crate::runtime::Blocking;
use crate::store::{Limits, Store};
use crate::vfs::Vfs;
use crate::write::{Journal, Peers, Writer};

async fn connect(
    sources: Vec<SourceSettings>,
    limits: Limits,
    cache_dir: &Path,
    memory_bytes: u64,
) -> anyhow::Result<Vec<Arc<Source>>> {
    let connect = async |SourceSettings { name, mut store, read_only, access, snapshot }| {
        let import = |path: PathBuf| {
            ImportedSnapshot::open(&path, &cache_dir.join("snapshot"), memory_bytes)
                .with_context(|| format!("cannot use the snapshot {}", path.display()))
        };
        let snapshot = snapshot.map(import).transpose()?.map(Arc::new);
        store.known_key = snapshot.as_ref().map(|snapshot| snapshot.first_key.clone().unwrap_or("any".into()));
        anyhow::Ok(Source::new(name, Store::connect(store, limits.clone()).await?, read_only, access, snapshot))
    };
    try_join_all(sources.into_iter().map(connect)).await
}

/// Rules name paths in the mount, and the cache knows files by address.
fn rules_by_address(rules: Vec<Rule>, sources: &[Arc<Source>]) -> anyhow::Result<Vec<Rule>> {
    let mut by_address = Vec::new();
    for rule in rules {
        let source_paths = crate::namespace::source_paths(sources, &rule.tree);
        anyhow::ensure!(
            !source_paths.is_empty(),
            "the rule for {:?} does not start with the name of a source",
            rule.tree
        );
        by_address.extend(source_paths.iter().map(|path| Rule { tree: path.address(), ..rule.clone() }));
    }
    Ok(by_address)
}

impl Daemon {
    pub(super) async fn assemble(
        settings: Settings,
        logs_to_file: bool,
    ) -> anyhow::Result<(Arc<Self>, Option<MountSettings>, Receiver<KernelInvalidation>)> {
        let cache_dir = settings.cache_dir().to_owned();
        let Settings { mount, memory, .. } = settings;
        let old_mount = mount.as_ref().and_then(|mount| fuse::table::mounted_at(&mount.mountpoint));
        old_mount.filter(|old| crate::control::is_stuck_in_death(&old.cache_dir)).inspect(fuse::table::abort);
        mount.iter().try_for_each(|mount| fuse::prepare(&mount.mountpoint))?;
        let claim = |(dir, tier, size): &(PathBuf, _, _)| {
            anyhow::Ok((
                OwnedFolder::claim(dir, settings.cache_key.as_ref()).context("the cache folder")?,
                *tier,
                *size,
            ))
        };
        let disks = settings.disks.iter().map(claim).collect::<anyhow::Result<Vec<_>>>()?;
        let staging =
            OwnedFolder::claim(&settings.staging_dir, settings.cache_key.as_ref()).context("the staging folder")?;
        logs::start(&settings.log_level, logs_to_file.then_some(&cache_dir)).context("cannot open the log")?;
        let limits = Limits::new(settings.download_limit, settings.upload_limit, memory.uploads);
        let sources = connect(settings.sources, limits, &cache_dir, memory.snapshot).await?;

        let lists_folder = staging.path.join("lists");
        let journal = Journal::open(staging, memory.journal)
            .context("cannot open the journal; the files that it has not uploaded are untouched")?;
        let (journal_catalog, index) = (
            journal.catalog.clone(),
            Arc::new(Catalog::open_index(Blocking::assumed(), &cache_dir.join("index"), memory.index)?),
        );
        let (rules, folder_id) = (rules_by_address(settings.rules, &sources)?, disks[0].0.id);
        let cache_settings = CacheSettings {
            disks,
            rules,
            eviction: settings.eviction,
            verify: settings.verify,
            max_files: memory.max_cached_files,
        };
        let ledger = Arc::new(Ledger::open(journal_catalog.clone(), settings.job)?);
        let cache =
            Cache::open(cache_settings, index.clone(), Arc::new(Pins::load(journal_catalog.clone())?), ledger.clone());
        if let Some((snapshot, root)) = sources.iter().find_map(|it| Some((it.snapshot.clone()?, it.store.address(""))))
        {
            cache.demands.get_or_init(|| {
                Arc::new(move |address, version, index| {
                    let proof = address.strip_prefix(&root).map(|key| snapshot.proof(key, version, index));
                    Ok(proof.transpose()?.flatten().map(|proof| proof.digest))
                })
            });
        }
        let roots = sources.iter().map(|it| Root { address: it.store.address(""), writable: !it.read_only }).collect();
        let group = settings
            .group
            .map(|group| Group::new(group, folder_id, cache.limit_bytes(), roots, journal_catalog.clone()));
        let group = OptionFuture::from(group).await.transpose()?;
        let (expire, expirations) = std::sync::mpsc::channel();
        let namespace =
            Namespace::new(settings.namespace, sources, index.clone(), cache.clone(), group.clone(), expire);
        let reader = Reader::new(settings.read, cache.clone(), namespace.clone(), group.clone());
        let writer = Writer::start(
            settings.write,
            journal,
            namespace.clone(),
            cache.clone(),
            reader.clone(),
            group.clone().map(|group| group as Arc<dyn Peers>),
            ledger.clone(),
        )?;
        let jobs = Jobs::start(
            namespace.clone(),
            cache.clone(),
            reader.clone(),
            group.clone(),
            ledger.clone(),
            journal_catalog.clone(),
            lists_folder,
        )?;
        tokio::spawn(jobs.clone().scrub(settings.scrub));
        let resumed = jobs.reports().into_iter().find(|job| !job.state.has_ended() && job.paths == settings.warm);
        let warm_up =
            || resumed.map_or_else(|| jobs.submit(Spec { paths: settings.warm.clone(), ..Spec::default() }, None), Ok);
        let first_job = (!settings.warm.is_empty()).then(warm_up).transpose()?.map(|job| job.id);
        for dataset in &settings.datasets {
            anyhow::ensure!(
                !namespace.source_paths(&dataset.path).is_empty(),
                "the path of the dataset {:?} does not start with the name of a source",
                dataset.name
            );
        }
        let datasets = Arc::new(Datasets::load(settings.datasets, journal_catalog.clone()));
        let daemon = Self {
            mountpoint: mount.as_ref().map_or(cache_dir, |mount| mount.mountpoint.clone()),
            group,
            catalogs: [index, journal_catalog],
            vfs: Vfs::new(
                settings.access,
                namespace.clone(),
                reader.clone(),
                writer.clone(),
                ledger.clone(),
                datasets.clone(),
            ),
            first_job,
            is_stopping: false.into(),
            stop_now: CancellationToken::new(),
            awaiting_exit: Mutex::default(),
            cache,
            namespace,
            reader,
            writer,
            jobs,
            ledger,
            datasets,
        };
        Ok((Arc::new(daemon), mount, expirations))
    }
}
