//! `tierfs release`: an operator's request that the whole group stop waiting for a member that is gone for good.

use futures_util::future::join_all;

use super::membership::Membership;
use super::wire::ReleaseMember;

#[derive(Debug, thiserror::Error)]
pub enum ReleaseError {
    #[error("no member has the address or id {0:?}; `tierfs status --group` lists them")]
    Unknown(String),
    #[error("{0} can be reached, so there is nothing to release; unmount it first")]
    Reachable(String),
    #[error("{0} is this node, and can be reached, so there is nothing to release; unmount it first")]
    ThisNode(String),
}

/// Has every reachable node forget the unreachable members that have this address or id. Returns how many those are.
pub async fn release(membership: &Membership, name: &str) -> Result<usize, ReleaseError> {
    let peers = membership.peers();
    let mut named: Vec<_> =
        peers.iter().filter(|peer| peer.address() == name || peer.id().to_string() == name).collect();
    if named.is_empty() {
        let me = membership.me();
        if me.address == name || me.id.to_string() == name {
            return Err(ReleaseError::ThisNode(name.into()));
        }
        return Err(ReleaseError::Unknown(name.into()));
    }
    named.retain(|peer| !peer.is_reachable());
    if named.is_empty() {
        return Err(ReleaseError::Reachable(name.into()));
    }
    for released in &named {
        join_all(peers.iter().map(|peer| peer.call(ReleaseMember(released.id())))).await;
        membership.forget(released.id());
    }
    membership.update_view();
    membership.save().await;
    Ok(named.len())
}
