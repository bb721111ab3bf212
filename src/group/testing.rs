//! Members, memberships and a service for the unit tests. None of these opens a connection.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::membership::{Evidence, Membership, MembershipSettings, Peer};
use super::secret::Secret;
use super::service::{Expiry, PeerService, ServiceError, ServiceResult, WarmupService};
use super::transport::{BlockSink, Link, Network, PeerError, ReplyChunks, Responder, UnreachableReason};
use super::wire::*;
use crate::cache::{BLOCK_BYTES, Evicted};
use crate::catalog::Catalog;
use crate::clock::Timestamp;

pub const GRACE: Duration = Duration::from_secs(300);
/// `member(1)` as released versions store it, and as they spell it in a reply.
pub const MEMBER_AS_STORED: &str = r#"{"address":"127.0.0.1:1","host":"node1","id":"0000000000000001","replicas":1,"roots":[{"address":"s3:bucket/data/","writable":true}],"stage":"serving","started":100,"weight":1000}"#;

pub fn secret() -> Secret {
    Secret::new("a test secret of more than 32 characters").unwrap()
}

pub fn journal() -> Arc<Catalog> {
    Arc::new(Catalog::in_memory(Arc::default(), false))
}

pub fn root(address: &str) -> Root {
    Root { address: address.into(), writable: true }
}

pub fn member(id: u64) -> Member {
    Member {
        id: NodeId::from_u64(id),
        started: Timestamp(100),
        stage: MemberStage::Serving,
        host: format!("node{id}"),
        address: format!("127.0.0.1:{id}"),
        weight: 1000,
        replicas: 1,
        roots: vec![root("s3:bucket/data/")],
        protocol: None,
        revision: 0,
    }
}

struct NoNetwork;

impl Network for NoNetwork {
    fn link(&self, _: &str, _: Option<NodeId>) -> Box<dyn Link> {
        Box::new(Self)
    }

    fn serve(&self, _: Arc<Responder>) {}
}

#[async_trait]
impl Link for NoNetwork {
    async fn send(&self, _: Bytes) -> Result<ReplyChunks, PeerError> {
        Err(UnreachableReason::NotListening.into())
    }

    fn disconnect(&self) {}
}

/// The membership of `member(0)`.
pub(super) fn membership(journal: Arc<Catalog>) -> Arc<Membership> {
    let settings = MembershipSettings { grace: GRACE, send_budget_bytes: BLOCK_BYTES };
    Membership::new(member(0), settings, Arc::new(NoNetwork), journal)
}

/// Adds a reachable peer.
pub(super) fn add_peer(membership: &Membership, member: Member) -> Arc<Peer> {
    let id = member.id;
    membership.learn_all([(member, Evidence::Answered)]);
    membership.peer(id).unwrap()
}

pub(super) fn lose(peer: &Peer) {
    peer.record_failure(&UnreachableReason::CutShort.into());
}

/// A node with no files.
#[derive(Default)]
pub struct CannedService {
    pub listing_began: Notify,
    pub listing_dropped: CancellationToken,
}

#[async_trait]
impl PeerService for CannedService {
    async fn send_blocks(&self, _: GetBlocks, _: BlockSink) -> ServiceResult<()> {
        Ok(())
    }

    async fn recheck(&self, _: Recheck) -> ServiceResult<()> {
        Err(ServiceError::Invalid("not ours".into()))
    }

    async fn replicate(&self, _: Replicate) -> ServiceResult<()> {
        Err(ServiceError::Failed("no space".into()))
    }

    async fn invalidate(&self, _: Invalidate) -> ServiceResult<()> {
        Ok(())
    }

    async fn expire(&self, _: Expiry) {}

    async fn kernel_caught_up(&self) {}

    async fn list_folder(&self, _: ListFolder) -> ServiceResult<SharedPage> {
        let _guard = self.listing_dropped.clone().drop_guard();
        self.listing_began.notify_one();
        std::future::pending().await
    }

    async fn flush_writes(&self, _: FlushWrites) -> ServiceResult<FlushReply> {
        Ok(FlushReply { ticket: FlushTicket { started: Timestamp(100), moment: 0 }, blocker: None })
    }

    async fn unpin_tree(&self, _: UnpinTree) -> ServiceResult<u64> {
        Ok(1)
    }

    async fn evict_tree(&self, _: EvictTree) -> ServiceResult<Evicted> {
        Ok(Evicted { files: 2, ..Evicted::default() })
    }

    async fn refresh_tree(&self, _: RefreshTree) -> ServiceResult<u64> {
        Ok(3)
    }

    async fn count_tree(&self, _: CountTree) -> ServiceResult<TreeReport> {
        Ok(TreeReport::default())
    }

    async fn report(&self) -> ServiceResult<NodeReport> {
        Ok(NodeReport::default())
    }

    fn warmups(&self) -> &dyn WarmupService {
        panic!("no test warms this node")
    }
}
