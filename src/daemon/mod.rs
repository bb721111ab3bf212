//! The process that serves a mount: building its parts, starting them, and stopping them.
//!
//! | type | does |
//! |---|---|
//! | `Node` | builds the parts from the settings, and closes them |
//! | `Succession`, `Supervised` | take over from the daemon before, and deal with the supervisor |
//! | `SourceRecord` | remembers a source, so that `sources::connect` can do without its store |
//! | `Shutdown` | knows whether the daemon is stopping, and who waits for that |
//! | `ControlService`, `PeerAnswers`, `Monitor` | answer commands, peers and `--metrics` |
//! | `StatusReporter`, `TreeActions`, `GroupCommands` | what those three have in common |
//! | `Reloader`, `SourcePlan` | apply a changed config file |
//! | `Housekeeper` | work that is done by the clock |

mod housekeeping;
mod logs;
mod members;
mod metrics;
mod monitor;
mod node;
mod peers;
mod process;
mod readiness;
mod reload;
mod reload_sources;
mod requests;
mod shutdown;
mod source_record;
mod sources;
mod status;
mod succession;
mod supervised;
#[cfg(test)]
mod tests;
mod trees;
mod warnings;

use std::path::Path;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub use node::Node;
pub use process::{exit, ignore_hangups};
pub use requests::ping;
pub use succession::{check_take_over, inherited_config};
pub use trees::TreeActions;
pub use warnings::folder_warnings;

use crate::backing::PassthroughOff;
use crate::config::{InForce, Settings};
use crate::control::request::GetUploadedBytes;
use crate::control::{self, ControlClient, ControlError, protocol::Backlog};
use crate::fuse::{self, ReadySession, table};
use crate::runtime::{self, Pool};
use crate::supervisor::{Cause, Report, Start, SupervisorLink};
use housekeeping::Housekeeper;
use monitor::{Monitor, MonitorPort};
use readiness::Readiness;
use reload::{Reloader, Running};
use requests::ControlService;
use shutdown::Shutdown;
use status::StatusReporter;
use succession::Succession;
use supervised::Supervised;

const UPLOADS_NAMED_AT_EXIT: usize = 100;

/// Serves a mount until it ends. True if nothing is left to upload. The caller must then `exit`.
/// `settings` are those of `config`.
pub fn run(
    config: InForce,
    settings: Settings,
    link: SupervisorLink,
    start: Start,
    on_ready: impl FnOnce(),
) -> anyhow::Result<bool> {
    process::prepare();
    let workers = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 32);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .max_blocking_threads(runtime::max_blocking_threads())
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(serve(config, settings, link, start, on_ready));
    // FUSE threads may still be using it.
    std::mem::forget(runtime);
    outcome
}

async fn serve(
    mut config: InForce,
    mut settings: Settings,
    link: SupervisorLink,
    start: Start,
    on_ready: impl FnOnce(),
) -> anyhow::Result<bool> {
    // One that comes during the start is acted on after it.
    let hangups = signal(SignalKind::hangup())?;
    config.choose_servers(&mut settings.sources).await;
    let config_text = config.to_text();
    let running = Running::new(config, &settings);
    let mut succession = Succession::begin(link.clone(), start.kept)?;
    let handover = succession.handover.clone();
    settings.takes_over = handover.is_inherited();
    let logs_to_file = !start.is_foreground;
    let cache_dir = settings.cache_dir().to_owned();
    let monitor_port = match settings.metrics {
        Some(address) => Some(MonitorPort::bind(address, settings.takes_over).await?),
        None => None,
    };
    let warnings = folder_warnings(&settings);
    let mount = settings.mount.take();
    // A cache node goes by its cache folder.
    let mountpoint = mount.as_ref().map_or(&cache_dir, |mount| &mount.mountpoint).clone();
    if mount.is_some() && !handover.is_inherited() {
        prepare_mountpoint(&mountpoint)?;
    }
    let (node, invalidations) = Node::open(settings, logs_to_file, handover.clone()).await?;
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    let control_socket = succession.control_socket(&cache_dir)?;
    let control = control_socket.descriptors()[0].try_clone_to_owned()?;
    let is_restart = start.cause == Cause::Restart;
    let supervised = Supervised::new(link.clone(), start.cause, handover.predecessors());
    let mut stops = supervised.stops();
    supervised.listen_for_signals(&node.tasks)?;
    let binder = mount.as_ref().map(|mount| fuse::MountBinder {
        mountpoint: mountpoint.clone(),
        cache_dir: cache_dir.clone(),
        allow_other: mount.allow_other,
        volumes: node.volumes.clone(),
    });
    // Nothing may fail once `ReadySession::new` has taken the handles over, since returning would close them.
    let (unmounted, progress) = match mount {
        Some(mount) => {
            let (connection, record) = succession.connection(&mount)?;
            let session = ReadySession::new(mount, connection, record, node.vfs.clone(), handover).await?;
            Some(session.run(invalidations)).unzip()
        }
        None => {
            // Whoever waits for the kernel to catch up must not wait for a receiver that nobody reads.
            drop(invalidations);
            node.vfs.files.set_passthrough(Err(PassthroughOff::NoMount));
            node.volumes.finish_take_over();
            (None, None)
        }
    };
    node.tasks.spawn(supervised.clone().follow_orders(node.volumes.clone(), node.datasets.clone(), control));
    node.tasks.spawn(supervised.clone().send_signs_of_life(progress));

    let shutdown = Arc::new(Shutdown::default());
    let reporter = Arc::new(StatusReporter::new(&node, mountpoint.clone(), Some(supervised.clone())));
    peers::join_group(&node, reporter.clone()).await;
    if let Some(binder) = binder {
        node.jobs.start_native_pins(Arc::new(binder)).await;
    }
    // Not before now, so that a daemon which cannot start with new settings leaves the old ones to the next.
    let keep_config = {
        let link = link.clone();
        move |text: String| succession::keep_config(&link, &text)
    };
    keep_config(config_text);
    let reloader = Arc::new(Reloader::new(&node, running, keep_config));
    if is_restart {
        let reloader = reloader.clone();
        node.tasks.spawn(async move { drop(reloader.reload_after_restart().await) });
    }
    node.tasks.spawn(reloader.clone().reload_when_signalled(hangups, supervised.clone()));
    let service = ControlService::new(&node, reporter.clone(), shutdown.clone(), reloader.clone(), Some(supervised));
    node.tasks.spawn(service.serve(control_socket));
    let housekeeper = Housekeeper::new(&node);
    runtime::spawn_thread(move |io| housekeeper.run(io));
    match node.vfs.files.passthrough_off() {
        None => tracing::info!(mountpoint = mountpoint.to_str(), passthrough = true, "serving"),
        Some(reason) => tracing::info!(mountpoint = mountpoint.to_str(), passthrough = false, %reason, "serving"),
    }
    if let Some(port) = monitor_port {
        let readiness = Readiness::new(&node, reporter, shutdown.clone());
        node.tasks.spawn(Monitor::new(Arc::new(readiness)).serve(port, node.tasks.clone()));
    }
    on_ready();
    link.report_serving(logs_to_file.then(|| cache_dir.join(logs::LOG_FILE)).as_deref());

    // The first signal ends the mount. One that comes when it is ending already skips the drain.
    let mut stops_to_skip_drain = if start.is_stopping { 2 } else { 1 };
    tokio::select! {
        Some(outcome) = OptionFuture::from(unmounted) => match outcome {
            Ok(Err(error)) => tracing::info!(%error, "unmounted"),
            _ => tracing::info!("unmounted"),
        },
        () = wait_for_stops(&mut stops, 1) => {
            tracing::info!("stopping on a signal; a second one skips the drain");
            stops_to_skip_drain = 2;
        }
        () = shutdown.asked_to_skip_drain() => {}
    }
    shutdown.begin();
    link.report(&Report::Stopping);
    reloader.stop().await;
    Pool::Background.run(|io| io.run(|| unmount_if_ours(&mountpoint, &cache_dir))).await;
    let left = drain(&node, &shutdown, wait_for_stops(&mut stops, stops_to_skip_drain)).await;
    node.close(left.pending_uploads == 0).await;
    shutdown.finish(&left).await;
    Ok(left.pending_uploads == 0 || shutdown.skips_drain())
}

async fn wait_for_stops(stops: &mut watch::Receiver<u32>, count: u32) {
    let _ = stops.wait_for(|stops| *stops >= count).await;
}

fn prepare_mountpoint(mountpoint: &Path) -> Result<(), fuse::MountError> {
    if let Some(old) = table::mounted_at(mountpoint)
        && control::is_hung_in_exit(&old.cache_dir, mountpoint)
    {
        table::abort(&old);
    }
    // Under a native pin, a dead mount looks alive. Only its control socket tells.
    if let Some(old) = table::mounted_at(mountpoint).filter(|old| old.is_covered())
        && let Err(ControlError::Dead) = ControlClient::new(old.cache_dir.clone(), old.owner).ask(GetUploadedBytes)
    {
        old.unmount(true).map_err(|error| fuse::MountError::Refused(mountpoint.into(), error))?;
    }
    fuse::prepare(mountpoint)
}

/// Another daemon may have been mounted there since.
fn unmount_if_ours(mountpoint: &Path, cache_dir: &Path) {
    if table::mounted_at(mountpoint).is_some_and(|mount| mount.cache_dir == cache_dir)
        && let Err(error) = table::unmount(mountpoint, true)
    {
        tracing::warn!(%error, "cannot unmount");
    }
}

/// Uploads what is pending, unless the user says not to wait. Returns what is left for the next mount.
async fn drain(node: &Node, shutdown: &Shutdown, signalled: impl Future<Output = ()>) -> Backlog {
    let everything = node.volumes.paths("");
    let drained = tokio::select! {
        biased;
        () = shutdown.asked_to_skip_drain() => None,
        () = signalled => None,
        left = TreeActions::sync(&everything) => Some(left),
    };
    // A file that was closed a moment ago still counts as open, and `Node::close` seals only closed ones.
    node.volumes.wait_for_closes().await;
    let left = match drained {
        Some(left) => left,
        None => status::backlog(status::pending(&everything).await, UPLOADS_NAMED_AT_EXIT),
    };
    for pending in &left.uploads {
        tracing::warn!(path = pending.path, state = %pending.state, reason = pending.reason, "left for the next mount");
    }
    left
}
