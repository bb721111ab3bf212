//! Having the whole group forget a member before its grace is over, as `tierfs release` does.

use futures_util::future::join_all;

use super::intents::Intents;
use super::membership::Membership;
use super::wire::{MemberStage, NodeId, ReleaseMember};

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
pub async fn release(membership: &Membership, intents: &Intents, name: &str) -> Result<usize, ReleaseError> {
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
        forget_everywhere(membership, intents, released.id()).await;
    }
    Ok(named.len())
}

/// Has the group forget the members that have unmounted with nothing pending, so that their stripes pass to the others
/// before their grace is over.
pub async fn release_departed(membership: &Membership, intents: &Intents) {
    for peer in membership.peers().into_iter().filter(|peer| peer.stage() == MemberStage::Left) {
        forget_everywhere(membership, intents, peer.id()).await;
    }
}

async fn forget_everywhere(membership: &Membership, intents: &Intents, id: NodeId) {
    join_all(membership.peers().iter().map(|peer| peer.call(ReleaseMember(id)))).await;
    intents.forget(id).await;
}
