//! Answers the calls of peers, for this node's own sources only.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use tokio::sync::watch;

use super::node::Node;
use super::status::node_report;
use super::trees::TreeActions;
use crate::cache::{Cache, Evicted};
use crate::clock::Timestamp;
use crate::group::wire::{
    CountTree, EvictTree, FlushReply, FlushTicket, FlushWrites, GetBlocks, Invalidate, Invalidation, ListFolder,
    NodeReport, Recheck, RefreshTree, Replicate, SharedPage, StripeRange, TreeReport, UnpinTree,
};
use crate::group::{BlockSink, Expiry, PeerService, ServiceError, ServiceResult, View, WarmupService};
use crate::jobs::{GroupShares, Jobs, ShareKeeper, object_for_peer};
use crate::runtime::{Blocking, Pool};
use crate::volume::{VolumeObject, VolumePath, Volumes};

const PARALLEL_INVALIDATIONS: usize = 16;
/// The kernel may need a folder's lock, held by a rename that in turn waits for the caller.
const KERNEL_TIMEOUT: Duration = Duration::from_millis(500);
/// Until a daemon has started, commands and signals wait, and its supervisor's patience runs out. A silent peer could
/// make that minutes.
const REJOIN_TIMEOUT: Duration = Duration::from_secs(2);

fn outside(address: &str) -> ServiceError {
    let address = format!("{address:.200}");
    ServiceError::Invalid(format!("{address:?} is not in this node's sources, or has no such blocks"))
}

fn failed(error: impl std::fmt::Display) -> ServiceError {
    ServiceError::Failed(format!("{error:#}"))
}

/// A peer's invalidation, for one of the paths that its key has on this node.
struct PathInvalidation {
    key: VolumePath,
    invalidation: Invalidation,
    changed_at: Timestamp,
}

/// Returns once the nodes that are up know of this one, if it is in a group. After a take-over they do already, so the
/// joining is soon left to go on in the background. Whatever needs the group waits for it by itself.
pub async fn join_group(node: &Node) {
    let services = node.volumes.node();
    let Some(group) = &services.group else { return };
    node.tasks.spawn(serve_group(node.volumes.clone(), node.jobs.clone()));
    if services.handover.is_inherited() {
        let _ = tokio::time::timeout(REJOIN_TIMEOUT, group.joined()).await;
    } else {
        group.joined().await;
    }
}

/// Joins the node's group, if it has one, and then keeps the cache's placement and its shares up to date.
pub async fn serve_group(volumes: Arc<Volumes>, jobs: Arc<Jobs>) {
    let services = volumes.node();
    let Some(group) = &services.group else { return };
    let answers = PeerAnswers {
        volumes: volumes.clone(),
        trees: TreeActions::new(volumes.clone(), &jobs),
        shares: jobs.shares().clone(),
        started: group.me().started,
    };
    let resumes_work = !services.write_back.is_idle() || services.handover.is_inherited();
    group.join(Arc::new(answers), resumes_work).await;
    let keeper = ShareKeeper::new(group.clone(), volumes.clone(), jobs.runner().clone());
    futures_util::join!(follow_placement(services.cache.clone(), group.watch_view()), keeper.run());
}

async fn follow_placement(cache: Arc<Cache>, mut views: watch::Receiver<Arc<View>>) {
    views.mark_changed();
    while views.changed().await.is_ok() {
        let view = views.borrow_and_update().clone();
        cache.set_placement(view);
    }
}

struct PeerAnswers {
    volumes: Arc<Volumes>,
    trees: TreeActions,
    shares: Arc<GroupShares>,
    /// When this run of the node began.
    started: Timestamp,
}

impl PeerAnswers {
    async fn object_of(&self, range: &StripeRange) -> ServiceResult<VolumeObject> {
        object_for_peer(&self.volumes, range).await.ok_or_else(|| outside(&range.address))
    }
}

#[async_trait]
impl PeerService for PeerAnswers {
    async fn send_blocks(&self, GetBlocks { range, effort, .. }: GetBlocks, sink: BlockSink) -> ServiceResult<()> {
        let VolumeObject { volume, object } = self.object_of(&range).await?;
        volume.reader.for_peers.serve(object, range.blocks, effort, sink).await.map_err(failed)
    }

    async fn recheck(&self, Recheck(range): Recheck) -> ServiceResult<()> {
        let VolumeObject { volume, object } = self.object_of(&range).await?;
        volume.reader.for_peers.recheck(&object, range.blocks).await;
        Ok(())
    }

    async fn replicate(&self, Replicate(range): Replicate) -> ServiceResult<()> {
        let VolumeObject { volume, object } = self.object_of(&range).await?;
        volume.reader.for_peers.replicate(object, range.blocks).await.map_err(failed)
    }

    async fn invalidate(&self, Invalidate(keys): Invalidate) -> ServiceResult<()> {
        let mut changes = Vec::new();
        let mut outcome = Ok(());
        for key in keys {
            let paths = self.volumes.paths_at(&key.address);
            if paths.is_empty() {
                outcome = Err(outside(&key.address));
            }
            let changed_at = Timestamp::now().minus(key.age);
            for path in paths {
                changes.push(PathInvalidation { key: path, invalidation: key.invalidation.clone(), changed_at });
            }
        }
        stream::iter(changes)
            .for_each_concurrent(PARALLEL_INVALIDATIONS, |change| async move {
                let VolumePath { volume, path } = &change.key;
                volume.namespace.store_changes.apply(path, &change.invalidation, change.changed_at).await
            })
            .await;
        self.kernel_caught_up().await;
        outcome
    }

    async fn expire(&self, expiry: Expiry) {
        let (Expiry::KernelNames(address) | Expiry::KernelName(address) | Expiry::Records(address)) = &expiry;
        for VolumePath { volume, path } in self.volumes.paths_at(address) {
            let path = path.source.path(path.relative.trim_end_matches('/'));
            let remote = &volume.namespace.remote;
            let expire = |io: &Blocking| match expiry {
                Expiry::KernelNames(_) => remote.expire_in_kernel(io, &path),
                Expiry::KernelName(_) => remote.expire_name_in_kernel(io, &path),
                Expiry::Records(_) => remote.expire_records(io, &path),
            };
            Pool::Cache.run(expire).await;
        }
    }

    async fn kernel_caught_up(&self) {
        let _ = tokio::time::timeout(KERNEL_TIMEOUT, self.volumes.kernel().caught_up()).await;
    }

    async fn list_folder(&self, call: ListFolder) -> ServiceResult<SharedPage> {
        let VolumePath { volume, path } =
            self.volumes.paths_at(&call.folder).pop().ok_or_else(|| outside(&call.folder))?;
        let path = path.source.path(path.relative.trim_end_matches('/'));
        volume.namespace.sharing.page(&path, &call.after, call.max_age).await.map_err(failed)
    }

    async fn flush_writes(&self, call: FlushWrites) -> ServiceResult<FlushReply> {
        let started = self.started;
        // A moment means nothing in another run of this node.
        let moment = match call.ticket {
            Some(ticket) if ticket.started == started => Some(ticket.moment),
            _ => None,
        };
        let (moment, blocker) = self.volumes.flush_for_peer(&call.scope, moment).await;
        Ok(FlushReply { ticket: FlushTicket { started, moment }, blocker })
    }

    async fn unpin_tree(&self, UnpinTree(target): UnpinTree) -> ServiceResult<u64> {
        self.trees.unpin(&self.volumes.paths_within(&target.address)).await.map_err(failed)
    }

    async fn evict_tree(&self, EvictTree(target): EvictTree) -> ServiceResult<Evicted> {
        self.trees.evict(&self.volumes.paths_within(&target.address), target.job).await.map_err(failed)
    }

    async fn refresh_tree(&self, RefreshTree(target): RefreshTree) -> ServiceResult<u64> {
        self.trees.refresh(&self.volumes.paths_within(&target.address)).await.map_err(failed)
    }

    async fn count_tree(&self, call: CountTree) -> ServiceResult<TreeReport> {
        let trees: Vec<_> = call.addresses.iter().flat_map(|address| self.volumes.paths_within(address)).collect();
        Ok(self.trees.count(&trees, call.time_limit).await.map_err(failed)?.into())
    }

    async fn report(&self) -> ServiceResult<NodeReport> {
        Ok(node_report(&self.volumes).await)
    }

    fn warmups(&self) -> &dyn WarmupService {
        &self.shares
    }
}
