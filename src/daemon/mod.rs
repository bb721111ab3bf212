//! Wiring, start and stop.

mod assemble;
mod logs;
mod members;
mod metrics;
mod monitor;
mod peers;
mod process;
mod requests;
mod status;
mod warnings;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub use logs::LOG_FILE;
pub use process::exit;
pub use warnings::folder_warnings;

use crate::cache::{Cache, Timers};
use crate::catalog::Catalog;
use crate::clock::Instant;
use crate::config::Settings;
use crate::control::{self, Call};
use crate::datasets::Datasets;
use crate::fuse::{self, table};
use crate::group::Group;
use crate::jobs::{JobId, Jobs};
use crate::ledger::Ledger;
use crate::namespace::Namespace;
use crate::read::Reader;
use crate::runtime::Blocking;
use crate::store::Store;
use crate::vfs::Vfs;
use crate::write::Writer;

/// Passthrough writers can fill the disk's free margin in well under a second.
const UPKEEP_WHILE_WRITING: Duration = Duration::from_millis(50);
const UPKEEP_OTHERWISE: Duration = Duration::from_millis(250);
const SAVE_USE_EVERY: Duration = Duration::from_secs(30);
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
    ledger: Arc<Ledger>,
    datasets: Arc<Datasets>,
    vfs: Arc<Vfs>,
    /// That of `--warm`.
    first_job: Option<JobId>,
    is_stopping: AtomicBool,
    stop_now: CancellationToken,
    awaiting_exit: Mutex<Vec<Call>>,
}

/// Serves a mount until it ends. True if nothing is left to upload. The caller must then `exit`.
pub fn run(settings: Settings, logs_to_file: bool, on_ready: impl FnOnce()) -> anyhow::Result<bool> {
    process::prepare();
    let workers = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 32);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .max_blocking_threads(crate::runtime::MAX_BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(serve(settings, logs_to_file, on_ready));
    // FUSE threads may still be using it.
    std::mem::forget(runtime);
    outcome
}

async fn serve(settings: Settings, logs_to_file: bool, on_ready: impl FnOnce()) -> anyhow::Result<bool> {
    let cache_dir = settings.cache_dir().to_owned();
    let bind = async |address| {
        tokio::net::TcpListener::bind(address).await.with_context(|| format!("cannot serve --metrics on {address}"))
    };
    let monitor = OptionFuture::from(settings.metrics.map(bind)).await.transpose()?;
    let warnings = folder_warnings(&settings);
    let (daemon, mount, expirations) = Daemon::assemble(settings, logs_to_file).await?;
    for warning in warnings {
        tracing::warn!("{warning}");
    }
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
    monitor.map(|listener| tokio::spawn(daemon.clone().serve_monitor(listener)));
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    on_ready();

    tokio::select! {
        Some(outcome) = OptionFuture::from(unmounted) => tracing::info!(?outcome, "unmounted"),
        () = signalled() => tracing::info!("stopping on a signal; a second one skips the drain"),
        () = daemon.stop_now.cancelled() => {}
    }
    daemon.is_stopping.store(true, Relaxed);
    let _ = sd_notify::notify(&[NotifyState::Stopping, NotifyState::Status("uploading what is pending")]);
    if table::mounted_at(&daemon.mountpoint).is_some_and(|mount| mount.cache_dir == cache_dir) {
        let _ = table::unmount(&daemon.mountpoint, true).inspect_err(|error| tracing::warn!(%error, "cannot unmount"));
    }
    let everything = daemon.namespace.source_paths("");
    let left = tokio::select! {
        biased;
        () = daemon.stop_now.cancelled() => None,
        () = signalled() => None,
        left = daemon.sync(&everything) => Some(left),
    };
    // A file that was closed a moment ago still counts as open, and `stop` seals only closed ones.
    daemon.writer.wait_for_closes().await;
    Ok(daemon.stop(left.unwrap_or_else(|| status::backlog(daemon.pending(&everything), 100))).await)
}

/// A source's URL, and how long each of a few requests took.
pub type Ping = (String, Result<Vec<Duration>, String>);

pub async fn ping(store: &Store) -> Ping {
    let mut times = Vec::new();
    for _ in 0..7 {
        match store.ping().await {
            Ok(time) => times.push(time),
            Err(error) => return (store.url().to_owned(), Err(error.to_string())),
        }
    }
    (store.url().to_owned(), Ok(times))
}

impl Daemon {
    fn keep_house(&self) {
        let (mut timers, mut activity, mut active_at, mut saved_at) = (Timers::default(), 0, None, Instant::now());
        loop {
            std::thread::sleep(if self.writer.is_idle() { UPKEEP_OTHERWISE } else { UPKEEP_WHILE_WRITING });
            // First, because eviction frees space.
            self.writer.staging().watch_for_full_disk();
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.cache.maintain(&mut timers)));
            self.jobs.drop_abandoned_shares();
            self.vfs.activity.drop_absent_watchers();
            self.vfs.close_idle_handles();
            if saved_at.elapsed() > SAVE_USE_EVERY {
                saved_at = Instant::now();
                self.datasets.save();
            }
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
        self.datasets.save();
        self.catalogs.iter().for_each(|catalog| catalog.close(Blocking::assumed()));
        let calls = std::mem::take(&mut *self.awaiting_exit.lock());
        for call in calls {
            call.answer(Ok(serde_json::json!(left))).await;
        }
        left.pending_uploads == 0 || self.stop_now.is_cancelled()
    }
}
