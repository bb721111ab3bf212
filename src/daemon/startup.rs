//! The order in which a daemon's parts start.
//!
//! All that can fail comes before the FUSE session starts. The session takes over the handles of the daemon before, and
//! an error that was returned later would close them.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use anyhow::{Context, anyhow};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;

use super::housekeeping::Housekeeper;
use super::monitor::Monitor;
use super::node::{Node, NodeStart};
use super::readiness::Readiness;
use super::reload::{Reloader, Running};
use super::requests::ControlService;
use super::serving::Serving;
use super::shutdown::Shutdown;
use super::status::StatusReporter;
use super::succession::Succession;
use super::supervised::Supervised;
use super::users::UserService;
use super::warnings::exposed_root;
use super::{empty_source, folder_warnings, logs, mount_point, peers};
use crate::backing::PassthroughOff;
use crate::config::{InForce, Settings};
use crate::control::UserListener;
use crate::fuse::{MountBinder, MountSettings, ProgressCheck, ReadySession};
use crate::namespace::KernelInvalidation;
use crate::port::{IfTaken, Port};
use crate::runtime;
use crate::supervisor::{Cause, Start, SupervisorLink};
use crate::volume::Volume;

pub async fn start(
    mut config: InForce,
    mut settings: Settings,
    link: SupervisorLink,
    Start { cause, kept, is_foreground, is_stopping }: Start,
    on_ready: impl FnOnce(&[String]),
) -> anyhow::Result<Serving> {
    // One that comes during the start is acted on after it.
    let hangups = signal(SignalKind::hangup())?;
    config.choose_servers(&mut settings.sources).await;
    let running = Running::new(config, &settings);
    let mut succession = Succession::begin(link.clone(), kept)?;
    let handover = succession.handover.clone();
    // A restart is allowed to fail, since the supervisor then goes back to the program and the settings before it.
    let if_port_taken = if matches!(cause, Cause::Mount | Cause::Restart) { IfTaken::Fail } else { IfTaken::Wait };
    let monitor_port = bind_monitor(settings.metrics, if_port_taken).await?;
    let cache_dir = settings.cache_dir().to_owned();
    // The first daemon has given them, and a network filesystem may be slow to answer.
    let warnings = if handover.is_inherited() { Vec::new() } else { folder_warnings(&settings) };
    let mount = settings.mount.take();
    // A cache node goes by its cache folder.
    let mountpoint = mount.as_ref().map_or(&cache_dir, |mount| &mount.mountpoint).clone();
    if mount.is_some() && !handover.is_inherited() {
        mount_point::prepare(&mountpoint)?;
    }
    let node_start = NodeStart { logs_to_file: !is_foreground, handover: handover.clone(), if_port_taken };
    let (node, invalidations) = Node::open(settings, node_start).await?;
    let is_shared = mount.as_ref().is_some_and(|mount| mount.allow_other);
    let mut exposed_roots = Vec::new();
    if is_shared && !handover.is_inherited() {
        let volumes = node.volumes.all();
        let checks = volumes.iter().map(|volume| exposed_root(&volume.source));
        exposed_roots.extend(futures_util::future::join_all(checks).await.into_iter().flatten());
    }
    for warning in warnings.iter().chain(&exposed_roots) {
        tracing::warn!("{warning}");
    }
    if !handover.is_inherited() {
        warn_of_empty_sources(&node).await;
    }
    let control_socket = succession.control_socket(&cache_dir)?;
    let control = control_socket.descriptors()[0].try_clone_to_owned()?;
    let user_listener = is_shared.then(UserListener::bind).transpose().context("cannot make the users' socket")?;
    let user_socket = user_listener.as_ref().map(UserListener::attribute).transpose()?;
    let supervised = Supervised::new(link.clone(), cause, handover.predecessors());
    supervised.listen_for_signals(&node.tasks)?;
    let binder = mount.as_ref().map(|mount| MountBinder {
        mountpoint: mountpoint.clone(),
        cache_dir: cache_dir.clone(),
        allow_other: mount.allow_other,
        volumes: node.volumes.clone(),
    });

    let (unmounted, progress) = start_session(&node, mount, succession, invalidations, user_socket).await?.unzip();
    node.tasks.spawn(supervised.clone().follow_orders(node.volumes.clone(), node.datasets.clone(), control));
    node.tasks.spawn(supervised.clone().send_signs_of_life(progress));
    let shutdown = Arc::new(Shutdown::default());
    let reporter = Arc::new(StatusReporter::new(&node, mountpoint.clone(), supervised.clone(), exposed_roots));
    peers::join_group(&node).await;
    if let Some(binder) = binder {
        node.jobs.start_native_pins(Arc::new(binder)).await;
    }
    let reloader = start_reloader(&node, running, link.clone(), &supervised, hangups);
    let service = ControlService::new(&node, reporter.clone(), shutdown.clone(), reloader.clone(), supervised.clone());
    node.tasks.spawn(service.serve(control_socket));
    if let Some(listener) = user_listener {
        node.tasks.spawn(UserService::new(&node, reporter.clone()).serve(listener));
    }
    let housekeeper = Housekeeper::new(&node);
    runtime::spawn_thread(move |io| housekeeper.run(io));
    if let Some(port) = monitor_port {
        let readiness = Readiness::new(&node, reporter, shutdown.clone());
        node.tasks.spawn(Monitor::new(Arc::new(readiness)).serve(port, node.tasks.clone()));
    }

    match node.vfs.files.passthrough_off() {
        None => tracing::info!(mountpoint = mountpoint.to_str(), passthrough = true, "serving"),
        Some(reason) => tracing::info!(mountpoint = mountpoint.to_str(), passthrough = false, %reason, "serving"),
    }
    on_ready(&warnings);
    link.report_serving((!is_foreground).then(|| cache_dir.join(logs::LOG_FILE)).as_deref());
    let is_told_to_stop = is_stopping;
    Ok(Serving { node, link, supervised, reloader, shutdown, mountpoint, cache_dir, unmounted, is_told_to_stop })
}

async fn bind_monitor(address: Option<SocketAddr>, if_taken: IfTaken) -> anyhow::Result<Option<Port>> {
    let Some(address) = address else { return Ok(None) };
    let port = Port::bind(address, if_taken).await;
    port.map(Some).map_err(|error| anyhow!("cannot serve --metrics on {address}: {error}"))
}

/// Begins to serve the kernel, unless this is a cache node. The receiver gets the outcome of the unmount.
async fn start_session(
    node: &Node,
    mount: Option<MountSettings>,
    mut succession: Succession,
    invalidations: Receiver<KernelInvalidation>,
    user_socket: Option<Vec<u8>>,
) -> anyhow::Result<Option<(oneshot::Receiver<io::Result<()>>, ProgressCheck)>> {
    let Some(mount) = mount else {
        // Whoever waits for the kernel to catch up must not wait for a receiver that nobody reads.
        drop(invalidations);
        node.vfs.files.set_passthrough(Err(PassthroughOff::NoMount));
        node.volumes.finish_take_over();
        return Ok(None);
    };
    let (connection, record) = succession.connection(&mount)?;
    let session =
        ReadySession::new(mount, connection, record, node.vfs.clone(), succession.handover, user_socket).await?;
    Ok(Some(session.run(invalidations)))
}

/// The config is handed on only now, so that a daemon which cannot start with new settings leaves the old ones.
fn start_reloader(
    node: &Node,
    running: Running,
    link: SupervisorLink,
    supervised: &Arc<Supervised>,
    hangups: Signal,
) -> Arc<Reloader> {
    running.keep_for_next_daemon(&link);
    let reloader = Arc::new(Reloader::new(node, running, link));
    if supervised.cause == Cause::Restart {
        let reloader = reloader.clone();
        node.tasks.spawn(async move { drop(reloader.reload_after_restart().await) });
    }
    node.tasks.spawn(reloader.clone().reload_when_signalled(hangups, supervised.clone()));
    reloader
}

/// A mistyped prefix mounts as well as any other.
async fn warn_of_empty_sources(node: &Node) {
    let check = async |volume: Arc<Volume>| {
        let source = &volume.source;
        if source.snapshot.is_none() && source.store.check_for_empty_prefix().await {
            tracing::warn!("{}", empty_source(source.store.url()));
        }
    };
    futures_util::future::join_all(node.volumes.all().into_iter().map(check)).await;
}
