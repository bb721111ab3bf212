//! The asking side of the write barrier. Before a commit marker or a delete goes to the store, every peer that may
//! hold earlier writes is asked to send them, again and again until it has.

use std::time::Duration;

use futures_util::future::join_all;

use super::membership::{Membership, Peer};
use super::transport::PeerError;
use super::wire::{Blocker, FlushReply, FlushWrites, NodeId, Scope};

/// A peer that is making progress holds each call for a while itself, so this pause is only for one whose
/// changes are stuck.
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// Returns once every file that any peer has closed so far in `scope` is in the store. There is no timeout: an
/// unreachable peer is waited for until it returns or is released. `report` hears each peer's present blocker.
pub async fn wait_for_earlier_writes(membership: &Membership, scope: &Scope, report: impl Fn(NodeId, Option<Blocker>)) {
    let peers = membership.peers();
    join_all(peers.iter().map(|peer| wait_for_peer(peer, scope, &report))).await;
}

async fn wait_for_peer(peer: &Peer, scope: &Scope, report: &impl Fn(NodeId, Option<Blocker>)) {
    let mut ticket = None;
    while peer.may_have_writes(&scope.tree) {
        let blocker = match peer.call(FlushWrites { scope: scope.clone(), ticket }).await {
            Ok(FlushReply { blocker: None, .. }) => break,
            Ok(FlushReply { blocker: Some(blocker), ticket: given }) => {
                ticket = Some(given);
                blocker_on_node(&blocker, &peer.address())
            }
            Err(error) => node_as_blocker(peer.address(), &error),
        };
        let delay = if blocker.stuck_reason.is_some() { RETRY_DELAY } else { Duration::ZERO };
        report(peer.id(), Some(blocker));
        tokio::time::sleep(delay).await;
    }
    report(peer.id(), None);
}

fn blocker_on_node(blocker: &Blocker, node: &str) -> Blocker {
    let what = format!("{} on {node}", blocker.what);
    let reason = blocker.stuck_reason.as_ref().map(|reason| format!("it waits for {what}: {reason}"));
    Blocker { what, stuck_reason: reason }
}

fn node_as_blocker(node: String, error: &PeerError) -> Blocker {
    let advice = format!("if it is gone for good, run `tierfs release MOUNTPOINT {node}`");
    let reason = format!("{node} may have earlier writes and cannot be asked ({error}); {advice}");
    Blocker { what: node, stuck_reason: Some(reason) }
}
