//! A daemon that has started: waiting for the end of its mount, and uploading what is pending then.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use tokio::sync::oneshot;

use super::node::Node;
use super::reload::Reloader;
use super::shutdown::Shutdown;
use super::supervised::Supervised;
use super::trees::TreeActions;
use super::{mount_point, status};
use crate::control::protocol::Backlog;
use crate::runtime::Pool;
use crate::supervisor::{Report, SupervisorLink};

const UPLOADS_NAMED_AT_EXIT: usize = 100;

pub struct Serving {
    pub node: Node,
    pub link: SupervisorLink,
    pub supervised: Arc<Supervised>,
    pub reloader: Arc<Reloader>,
    pub shutdown: Arc<Shutdown>,
    pub mountpoint: PathBuf,
    pub cache_dir: PathBuf,
    /// `None` for a cache node.
    pub unmounted: Option<oneshot::Receiver<io::Result<()>>>,
    /// Whether the mount has been told to stop, by a signal or under an earlier daemon.
    pub is_told_to_stop: bool,
}

impl Serving {
    /// True if nothing is left to upload, or the user has said not to wait for that.
    pub async fn run_to_end(mut self) -> bool {
        self.wait_for_end().await;
        self.shutdown.begin();
        self.link.report(&Report::Stopping);
        self.reloader.stop().await;
        let Self { mountpoint, cache_dir, .. } = &self;
        Pool::Background.run(|io| io.run(|| mount_point::unmount_if_ours(mountpoint, cache_dir))).await;
        let left = self.drain().await;
        self.node.close(left.pending_uploads == 0).await;
        self.shutdown.finish(&left).await;
        left.pending_uploads == 0 || self.shutdown.skips_drain()
    }

    async fn wait_for_end(&mut self) {
        tokio::select! {
            Some(outcome) = OptionFuture::from(self.unmounted.take()) => match outcome {
                Ok(Err(error)) => tracing::info!(%error, "unmounted"),
                _ => tracing::info!("unmounted"),
            },
            () = self.supervised.wait_for_stops(1) => {
                tracing::info!("stopping on a signal; a second one skips the drain");
                self.is_told_to_stop = true;
            }
            () = self.shutdown.asked_to_skip_drain() => {}
        }
    }

    /// Uploads what is pending, unless the user says not to wait. Returns what is left for the next mount.
    async fn drain(&self) -> Backlog {
        let everything = self.node.volumes.paths("");
        // Any signal but the one that has ended the mount.
        let signalled = self.supervised.wait_for_stops(1 + u32::from(self.is_told_to_stop));
        let drained = tokio::select! {
            biased;
            () = self.shutdown.asked_to_skip_drain() => None,
            () = signalled => None,
            left = TreeActions::sync(&everything) => Some(left),
        };
        // A file that was closed a moment ago still counts as open, and `Node::close` seals only closed ones.
        self.node.volumes.wait_for_closes().await;
        let left = match drained {
            Some(left) => left,
            None => status::backlog(status::pending(&everything).await, UPLOADS_NAMED_AT_EXIT),
        };
        for pending in &left.uploads {
            tracing::warn!(path = pending.path, state = %pending.state, reason = pending.reason, "left for the next mount");
        }
        left
    }
}
