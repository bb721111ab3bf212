//! What the group needs from the rest of the node in order to answer its peers.

use std::sync::{Arc, OnceLock, Weak};

use async_trait::async_trait;

use super::transport::BlockSink;
use super::wire::{
    CheckShare, CountTree, EvictTree, FetchShare, FlushReply, FlushWrites, GetBlocks, Invalidate, KeyInvalidation,
    ListFolder, NodeReport, PinShare, PlanShare, RangeErrors, Recheck, RefreshTree, Replicate, SharePlan, SharedPage,
    TreeReport, UnpinTree,
};
use crate::cache::Evicted;

/// Why this node did not do what a peer asked. The text is what the peer is sent.
#[derive(Debug, thiserror::Error)]
pub enum ServiceError {
    /// The call should never have been made, so it is counted as a refusal.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Failed(String),
}

pub type ServiceResult<T> = Result<T, ServiceError>;

/// What this node should no longer trust, by its address. One that is not in its sources means nothing to it.
#[derive(Debug, PartialEq)]
pub enum Expiry {
    /// The names that the kernel has cached directly in a folder.
    KernelNames(String),
    KernelName(String),
    /// What is on record about the names directly in a folder. The store may have changed unannounced.
    Records(String),
}

/// This node's side of the calls. The type of each call says what it asks for.
///
/// The group has checked that the caller knows the secret, and keeps the reply alive for as long as a method takes.
/// It drops the method's future if the caller hangs up. It has checked nothing inside the call: the service must
/// answer `Invalid` to an address outside this node's sources, and to a `StripeRange` that is not valid.
#[async_trait]
pub trait PeerService: Send + Sync {
    /// Sends the blocks in order, and stops at the first that it cannot give. It must not ask a third node to fetch
    /// them, or a circle of waits could form.
    async fn send_blocks(&self, call: GetBlocks, sink: BlockSink) -> ServiceResult<()>;

    async fn recheck(&self, call: Recheck) -> ServiceResult<()>;

    async fn replicate(&self, call: Replicate) -> ServiceResult<()>;

    /// Returns once programs on this node see the changes, because the writer's `fsync` is waiting for that.
    async fn invalidate(&self, call: Invalidate) -> ServiceResult<()>;

    /// Returns once the kernel's notifications are queued.
    async fn expire(&self, expiry: Expiry);

    /// Returns once the kernel has had the notifications that have been queued so far, or after a short time.
    async fn kernel_caught_up(&self);

    async fn list_folder(&self, call: ListFolder) -> ServiceResult<SharedPage>;

    async fn flush_writes(&self, call: FlushWrites) -> ServiceResult<FlushReply>;

    async fn unpin_tree(&self, call: UnpinTree) -> ServiceResult<u64>;

    async fn evict_tree(&self, call: EvictTree) -> ServiceResult<Evicted>;

    async fn refresh_tree(&self, call: RefreshTree) -> ServiceResult<u64>;

    async fn count_tree(&self, call: CountTree) -> ServiceResult<TreeReport>;

    async fn report(&self) -> ServiceResult<NodeReport>;

    fn warmups(&self) -> &dyn WarmupService;
}

/// The `PeerService`, for what the group does to this node by itself. It does nothing before the group has joined, or
/// after it has stopped.
#[derive(Clone, Default)]
pub struct LocalService(Arc<OnceLock<Weak<dyn PeerService>>>);

impl LocalService {
    pub fn set(&self, service: &Arc<dyn PeerService>) {
        let _ = self.0.set(Arc::downgrade(service));
    }

    fn get(&self) -> Option<Arc<dyn PeerService>> {
        self.0.get()?.upgrade()
    }

    pub async fn invalidate(&self, keys: Vec<KeyInvalidation>) {
        if let Some(service) = self.get() {
            // It fails only for the keys that are not in this node's sources.
            let _ = service.invalidate(Invalidate(keys)).await;
        }
    }

    pub async fn expire(&self, expiry: Expiry) {
        if let Some(service) = self.get() {
            service.expire(expiry).await;
        }
    }

    pub async fn kernel_caught_up(&self) {
        if let Some(service) = self.get() {
            service.kernel_caught_up().await;
        }
    }
}

/// This node's shares of group warm-ups, on the same terms as `PeerService`. `id` names the warm-up.
///
/// Only `plan` may begin a share. Every other step fails for an `id` that is unknown, which is how the node that runs
/// the warm-up learns that this one has restarted.
#[async_trait]
pub trait WarmupService: Send + Sync {
    async fn plan(&self, id: u64, step: PlanShare) -> ServiceResult<SharePlan>;

    async fn fetch(&self, id: u64, step: FetchShare) -> ServiceResult<RangeErrors>;

    async fn check(&self, id: u64, step: CheckShare) -> ServiceResult<RangeErrors>;

    async fn pin(&self, id: u64, step: PinShare) -> ServiceResult<()>;

    async fn renew(&self, id: u64) -> ServiceResult<()>;

    async fn finish(&self, id: u64) -> ServiceResult<u64>;
}
