//! Members and memberships for the unit tests. None of these opens a connection.

use std::sync::Arc;
use std::time::Duration;

use super::membership::{Evidence, Learned, Membership, MembershipSettings, Peer};
use super::secret::Secret;
use super::transport::{Dialer, UnreachableReason};
use super::wire::{Member, MemberStage, NodeId, Root};
use crate::cache::BLOCK_BYTES;
use crate::catalog::Catalog;
use crate::clock::Timestamp;
use crate::runtime::Tasks;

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
    }
}

/// The membership of `member(0)`.
pub fn membership(journal: Arc<Catalog>) -> Arc<Membership> {
    let me = member(0);
    let tls = secret().tls().unwrap().connector;
    let dialer = Dialer::new(tls, "default".into(), me.id, Duration::from_secs(1), Tasks::default());
    Membership::new(me, MembershipSettings { grace: GRACE, send_budget_bytes: BLOCK_BYTES }, dialer, journal)
}

/// Adds a reachable peer.
pub fn add_peer(membership: &Membership, member: Member) -> Arc<Peer> {
    let Learned::NewPeer(peer) = membership.learn(member, Evidence::Answered) else { panic!("it is known already") };
    peer
}

pub fn lose(peer: &Peer) {
    peer.record_failure(&UnreachableReason::CutShort.into());
}
