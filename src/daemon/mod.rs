//! Wiring, start and stop.

mod logs;
mod members;
mod peers;
mod process;
mod requests;
mod status;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::future::{OptionFuture, try_join_all};
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub use logs::LOG_FILE;
pub use process::exit;

use crate::cache::{Cache, CacheSettings, OwnedFolder, Pins, Rule, Timers};
use crate::catalog::Catalog;
use crate::config::{Settings, SourceSettings};
use crate::control::{self, Call};
use crate::fuse::{self, MountSettings, table};
use crate::group::Group;
use crate::group::wire::Root;
use crate::jobs::{Jobs, Spec};
use crate::namespace::{Expired, Namespace, Source};
use crate::read::Reader;
use crate::store::{Limits, RateLimit, Store};
use crate::vfs::Vfs;
use crate::write::{Journal, Writer};

/// Passthrough writers can fill the disk's free margin in well under a second.
const UPKEEP_WHILE_WRITING: Duration = Duration::from_millis(50);
const UPKEEP_OTHERWISE: Duration = Duration::from_millis(250);
const IDLE_AFTER: Duration = Duration::from_secs(5);

struct Daemon {
    /// For a cache node, its cache folder.
    mountpoint: PathBuf,
    group: Option<Arc<Group>>,
    catalogs: [Arc<Catalog>; 2],
    cache: Arc<Cache>,
    namespace: Arc<Namespace>,
    reader: Arc<Reader>,
    writer: Arc<Writer>,
    jobs: Arc<Jobs>,
    vfs: Arc<Vfs>,
    stop_now: CancellationToken,
    awaiting_exit: Mutex<Vec<Call>>,
}

/// Serves a mount until it ends. True if nothing is left to upload. The caller must then `exit`.
pub fn run(settings: Settings, logs_to_file: bool, on_ready: impl FnOnce()) -> anyhow::Result<bool> {
    process::prepare();
    let workers = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 32);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let outcome = runtime.block_on(serve(settings, logs_to_file, on_ready));
    // FUSE threads may still be using it.
    std::mem::forget(runtime);
    outcome
}

async fn serve(settings: Settings, logs_to_file: bool, on_ready: impl FnOnce()) -> anyhow::Result<bool> {
    let cache_dir = settings.cache_dir().to_owned();
    let (daemon, mount, expirations) = Daemon::assemble(settings, logs_to_file).await?;
    let control = control::listen(&cache_dir).context("cannot make the control socket")?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let unmounted = mount.map(|mount| fuse::mount(mount, daemon.vfs.clone(), expirations)).transpose()?;
    daemon.vfs.passthrough.get_or_init(|| Err("a cache node has no mount".into()));
    daemon.join_group().await;
    tokio::spawn(daemon.clone().serve_control(control));
    let keeper = daemon.clone();
    std::thread::spawn(move || keeper.keep_house());
    tracing::info!(mountpoint = ?daemon.mountpoint, passthrough = ?daemon.vfs.passthrough.get(), "serving");
    on_ready();

    tokio::select! {
        Some(outcome) = OptionFuture::from(unmounted) => tracing::info!(?outcome, "unmounted"),
        () = signalled() => tracing::info!("stopping on a signal; a second one skips the drain"),
        () = daemon.stop_now.cancelled() => {}
    }
    if table::mounted_at(&daemon.mountpoint).is_some_and(|mount| mount.cache_dir == cache_dir) {
        let _ = table::unmount(&daemon.mountpoint, true).inspect_err(|error| tracing::warn!(%error, "cannot unmount"));
    }
    let everything = daemon.namespace.places("");
    let left = tokio::select! {
        biased;
        () = daemon.stop_now.cancelled() => None,
        () = signalled() => None,
        left = daemon.sync(&everything) => Some(left),
    };
    Ok(daemon.stop(left.unwrap_or_else(|| status::backlog(daemon.pending(&everything), 100))).await)
}

async fn connect(sources: Vec<SourceSettings>, limits: Limits) -> anyhow::Result<Vec<Arc<Source>>> {
    let connect = async |source: SourceSettings| {
        anyhow::Ok(Source::new(source.name, Store::connect(source.store, limits.clone()).await?, source.read_only))
    };
    try_join_all(sources.into_iter().map(connect)).await
}

/// Rules name paths in the mount, and the cache knows files by address.
fn rules_by_address(rules: Vec<Rule>, sources: &[Arc<Source>]) -> anyhow::Result<Vec<Rule>> {
    let mut by_address = Vec::new();
    for rule in rules {
        let places = crate::namespace::places(sources, &rule.tree);
        anyhow::ensure!(!places.is_empty(), "the rule for {:?} does not start with the name of a source", rule.tree);
        by_address.extend(places.iter().map(|place| Rule { tree: place.address(), ..rule.clone() }));
    }
    Ok(by_address)
}

impl Daemon {
    async fn assemble(
        settings: Settings,
        logs_to_file: bool,
    ) -> anyhow::Result<(Arc<Self>, Option<MountSettings>, Receiver<Expired>)> {
        let cache_dir = settings.cache_dir().to_owned();
        let Settings { mount, memory, .. } = settings;
        mount.iter().try_for_each(|mount| fuse::prepare(&mount.mountpoint))?;
        let claim = |(dir, tier, size): &(PathBuf, _, _)| {
            anyhow::Ok((OwnedFolder::claim(dir).context("the cache folder")?, *tier, *size))
        };
        let disks = settings.disks.iter().map(claim).collect::<anyhow::Result<Vec<_>>>()?;
        let staging = OwnedFolder::claim(&settings.staging_dir).context("the staging folder")?;
        logs::start(&settings.log_level, logs_to_file.then_some(&cache_dir)).context("cannot open the log")?;
        let [download, upload] =
            [settings.download_limit, settings.upload_limit].map(|rate| Arc::new(RateLimit::new(rate)));
        let sources = connect(settings.sources, Limits { download, upload }).await?;

        let lists_folder = staging.path.join("lists");
        let journal = Journal::open(staging, memory.journal)
            .context("cannot open the journal; the files that it has not uploaded are untouched")?;
        let (journal_catalog, index) =
            (journal.catalog.clone(), Arc::new(Catalog::open_index(&cache_dir.join("index"), memory.index)?));
        let (rules, folder_id) = (rules_by_address(settings.rules, &sources)?, disks[0].0.id);
        let cache_settings = CacheSettings {
            disks,
            rules,
            eviction: settings.eviction,
            verify: settings.verify,
            max_files: memory.max_cached_files,
        };
        let cache = Cache::open(cache_settings, index.clone(), Arc::new(Pins::load(journal_catalog.clone())?));
        let roots = sources.iter().map(|it| Root { address: it.store.address(""), writable: !it.read_only }).collect();
        let group = settings
            .group
            .map(|group| Group::new(group, folder_id, cache.limit_bytes(), roots, journal_catalog.clone()));
        let group = OptionFuture::from(group).await.transpose()?;
        let (expire, expirations) = std::sync::mpsc::channel();
        let namespace =
            Namespace::new(settings.namespace, sources, index.clone(), cache.clone(), group.clone(), expire);
        let reader = Reader::new(settings.read, cache.clone(), namespace.clone(), group.clone());
        let writer =
            Writer::start(settings.write, journal, namespace.clone(), cache.clone(), reader.clone(), group.clone())?;
        let jobs = Jobs::start(
            namespace.clone(),
            cache.clone(),
            reader.clone(),
            group.clone(),
            journal_catalog.clone(),
            lists_folder,
        )?;
        let is_resuming = jobs.reports().iter().any(|job| !job.state.has_ended() && job.paths == settings.warm);
        if !settings.warm.is_empty() && !is_resuming {
            jobs.submit(Spec { paths: settings.warm, ..Spec::default() }, None)?;
        }
        let daemon = Self {
            mountpoint: mount.as_ref().map_or(cache_dir, |mount| mount.mountpoint.clone()),
            group,
            catalogs: [index, journal_catalog],
            vfs: Vfs::new(settings.vfs, namespace.clone(), reader.clone(), writer.clone()),
            stop_now: CancellationToken::new(),
            awaiting_exit: Mutex::default(),
            cache,
            namespace,
            reader,
            writer,
            jobs,
        };
        Ok((Arc::new(daemon), mount, expirations))
    }

    fn keep_house(&self) {
        let (mut timers, mut activity, mut active_at) = (Timers::default(), 0, None);
        loop {
            std::thread::sleep(if self.writer.is_idle() { UPKEEP_OTHERWISE } else { UPKEEP_WHILE_WRITING });
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.cache.upkeep(&mut timers)));
            self.jobs.drop_abandoned_shares();
            let moved = self.over_stores(|store| {
                store.traffic.downloaded_bytes.get() + store.traffic.uploaded_bytes.get() + store.traffic.lists.get()
            });
            if std::mem::replace(
                &mut activity,
                moved + self.reader.stats.daemon_reads.get() + self.reader.stats.hits.get(),
            ) != activity
            {
                active_at = Some(Instant::now());
            } else if active_at.is_some_and(|at| at.elapsed() > IDLE_AFTER) {
                self.reader.release_memory();
                process::release_free_memory();
                // Once more later, when idle connections and threads have gone.
                active_at.take_if(|at| at.elapsed() > 4 * IDLE_AFTER);
            }
        }
    }

    async fn stop(&self, left: control::protocol::Backlog) -> bool {
        for pending in &left.uploads {
            tracing::warn!(path = pending.path, state = ?pending.state, reason = pending.reason, "left for the next mount");
        }
        self.writer.stop();
        if let Some(group) = &self.group {
            group.leave(left.pending_uploads == 0).await;
        }
        self.cache.close();
        self.catalogs.iter().for_each(|catalog| catalog.close());
        let calls = std::mem::take(&mut *self.awaiting_exit.lock());
        for call in calls {
            call.answer(Ok(serde_json::json!(left))).await;
        }
        left.pending_uploads == 0 || self.stop_now.is_cancelled()
    }
}
