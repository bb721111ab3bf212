//! The rounds that tell every member of this node's terms. Changes that come during one round share the next.

use std::sync::Arc;

use futures_util::{StreamExt, stream};

use super::Intents;
use crate::clock::{Instant, Timestamp};
use crate::group::membership::Peer;
use crate::group::transport::{PeerError, UnreachableReason};
use crate::group::wire::{Announce, AnnounceReply, NodeId};

const PARALLEL_CALLS: usize = 512;

pub async fn run(intents: Arc<Intents>) {
    loop {
        intents.coordinator.announcement_due().await;
        let (changes, to_audit) = intents.coordinator.begin_round();
        let round = Round { intents: &intents, changes: &changes };
        let me = intents.membership.me();
        // This node is first, so that it never finds a peer using a term of which it knows nothing itself.
        round.tell(None, me.id, me.started, to_audit.contains(&me.id)).await;
        let tell = |peer: Arc<Peer>| {
            let is_audited = to_audit.contains(&peer.id());
            async move { round.tell(Some(&peer), peer.id(), peer.started(), is_audited).await }
        };
        stream::iter(intents.membership.witnesses()).for_each_concurrent(PARALLEL_CALLS, tell).await;
        intents.coordinator.end_round(changes.sequence);
    }
}

#[derive(Clone, Copy)]
struct Round<'a> {
    intents: &'a Intents,
    changes: &'a Announce,
}

impl Round<'_> {
    /// Brings one member up to date. With no `peer` that is this node.
    async fn tell(self, peer: Option<&Peer>, id: NodeId, run: Timestamp, is_audited: bool) {
        let coordinator = &self.intents.coordinator;
        let heard = coordinator.acknowledged(id).filter(|(its_run, _)| *its_run == run && !is_audited);
        let heard = heard.map(|(_, sequence)| sequence);
        if heard == Some(self.changes.sequence) {
            return;
        }
        if heard == self.changes.follows && self.send(peer, id, self.changes.clone()).await {
            return;
        }
        self.send(peer, id, coordinator.snapshot()).await;
    }

    /// False if the member needs every term.
    async fn send(self, peer: Option<&Peer>, id: NodeId, announce: Announce) -> bool {
        let asked = Instant::now();
        let reply = match peer {
            Some(peer) => peer.call(announce.clone()).await,
            None => Ok(self.intents.acknowledge(announce.clone()).await),
        };
        match (reply, peer) {
            (Ok(AnnounceReply::NeedsAll), _) => return false,
            (Ok(AnnounceReply::Applied(reply)), _) => {
                self.intents.coordinator.record_reply(id, &announce, asked, reply)
            }
            // It gets the terms with the hello that makes it reachable again.
            (Err(PeerError::Declined(_)), Some(peer)) => {
                peer.record_failure(&UnreachableReason::Local("it has declined an announcement").into());
            }
            (Err(_), _) => {}
        }
        true
    }
}
