//! Asking one node of the group to take the steps of its share.

use std::sync::Arc;

use super::error::JobFailure;
use super::share::GroupShares;
use crate::group::wire::WarmupCall;
use crate::group::{Group, Peer, PlacementNode, RunStep};

enum ShareRoute {
    ThisNode(Arc<GroupShares>),
    Peer(Arc<Peer>),
}

/// A node that owns stripes, as one group warm-up sees it. Each step is that of `GroupShares`, here or on the peer.
pub struct ShareOwner {
    route: ShareRoute,
    name: String,
    warm_up: u64,
}

impl ShareOwner {
    pub fn new(node: &PlacementNode, group: &Group, own_shares: &Arc<GroupShares>, warm_up: u64) -> Self {
        match &node.peer {
            Some(peer) => Self { route: ShareRoute::Peer(peer.clone()), name: peer.address(), warm_up },
            None => Self { route: ShareRoute::ThisNode(own_shares.clone()), name: group.me().address, warm_up },
        }
    }

    /// Its address, for messages.
    pub fn name(&self) -> String {
        self.name.clone()
    }

    pub async fn run<S: RunStep>(&self, step: S) -> Result<S::Reply, JobFailure> {
        let peer = match &self.route {
            ShareRoute::ThisNode(shares) => return Ok(step.run(shares, self.warm_up).await?),
            ShareRoute::Peer(peer) => peer,
        };
        match peer.call(WarmupCall { id: self.warm_up, step }).await {
            Ok(reply) => Ok(reply),
            Err(cause) if peer.is_reachable() => Err(JobFailure::ShareDeclined { node: self.name(), cause }),
            Err(cause) => Err(JobFailure::NodeUnreachable { node: self.name(), cause }),
        }
    }
}
