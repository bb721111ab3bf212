//! Finding a folder's coordinator, making one where there is none, and calling it.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::coordinator::Coordinator;
use super::terms::{TermId, Terms};
use crate::cache::CacheKey;
use crate::group::membership::{Membership, Peer};
use crate::group::placement::{self, WeightedNode};
use crate::group::wire::{Claim, ClaimReply, Coordinated, IntentPage, ListIntents, NameRange, NodeId, Nominate};
use crate::store::ObjectVersion;

/// Nodes that disagree about who can be reached could pass a call around for ever.
const MAX_HOPS: usize = 6;
const LOOK_FOR_RESTART_EVERY: Duration = Duration::from_millis(20);

enum Route {
    ThisNode,
    Peer(Arc<Peer>),
}

pub struct Router {
    membership: Arc<Membership>,
    terms: Arc<Terms>,
    coordinator: Arc<Coordinator>,
    /// This is cancelled once the node has joined.
    opened: CancellationToken,
}

impl Router {
    pub(super) fn new(membership: Arc<Membership>, terms: Arc<Terms>, coordinator: Arc<Coordinator>) -> Self {
        Self { membership, terms, coordinator, opened: CancellationToken::new() }
    }

    pub(super) fn open(&self) {
        self.opened.cancel();
    }

    pub async fn opened(&self) {
        self.opened.cancelled().await;
    }

    /// `None` if the member cannot be reached.
    fn route_to(&self, id: NodeId) -> Option<Route> {
        if id == self.membership.own_id() {
            return Some(Route::ThisNode);
        }
        self.membership.peer(id).filter(|peer| peer.is_reachable()).map(Route::Peer)
    }

    pub(super) fn is_reachable(&self, id: NodeId) -> bool {
        self.route_to(id).is_some()
    }

    /// The way to the folder's present coordinator. One whose daemon has just gone is given time to be replaced, since
    /// nobody else knows of its own intents.
    async fn route_to_coordinator(&self, folder: &str) -> Option<Route> {
        self.opened().await;
        loop {
            let id = self.terms.active(folder)?.coordinator;
            if !self.membership.peer(id).is_some_and(|peer| peer.may_be_restarting()) {
                return self.route_to(id);
            }
            tokio::time::sleep(LOOK_FOR_RESTART_EVERY).await;
        }
    }

    /// Asks the member that ranks first for the folder who should coordinate it. It also serves for other offices.
    pub async fn nominate(&self, folder: &str) -> NodeId {
        let own_id = self.membership.own_id();
        let peers = self.membership.witnesses().into_iter().map(|peer| (peer.id(), Route::Peer(peer)));
        let candidates = peers.chain([(own_id, Route::ThisNode)]);
        let candidates = candidates.map(|(id, node)| WeightedNode { id: id.as_u64(), weight: 1, node });
        let point = CacheKey::new(folder, &ObjectVersion::default()).spread();
        let call = Nominate { folder: folder.to_owned(), candidate: own_id };
        let nominee = match placement::rank(point, candidates, 1).pop() {
            Some(Route::Peer(peer)) => peer.call(call).await.unwrap_or(own_id),
            Some(Route::ThisNode) | None => self.coordinator.nominate(call),
        };
        if self.is_reachable(nominee) { nominee } else { own_id }
    }

    /// `None` if no node takes the claim.
    pub(super) async fn claim(&self, claim: Claim) -> Option<(TermId, ClaimReply)> {
        let mut next = None;
        for _ in 0..MAX_HOPS {
            let route = match next.take() {
                Some(route) => route,
                None => match self.route_to_coordinator(&claim.folder).await {
                    Some(route) => route,
                    None => self.route_to(self.nominate(&claim.folder).await).unwrap_or(Route::ThisNode),
                },
            };
            let (coordinator, reply) = match &route {
                Route::ThisNode => (self.membership.own_id(), Ok(self.coordinator.claim(claim.clone()).await)),
                Route::Peer(peer) => (peer.id(), peer.call(claim.clone()).await),
            };
            match (reply, route) {
                (Ok(Coordinated::Here(reply)), _) => {
                    return Some((TermId { number: reply.term_number, coordinator, run: reply.run }, reply));
                }
                (Ok(Coordinated::Elsewhere(other)), _) => next = self.route_to(other).or(Some(Route::ThisNode)),
                (Ok(Coordinated::Nowhere), Route::ThisNode) => return None,
                (Ok(Coordinated::Nowhere), Route::Peer(peer)) => {
                    // It may have forgotten this node.
                    peer.request_hello();
                    next = Some(Route::ThisNode);
                }
                (Err(_), _) => {}
            }
        }
        None
    }

    /// What other nodes have done to some names of a folder. `None` if nobody is writing there, which takes no call.
    pub async fn list(&self, folder: &str, names: NameRange) -> Option<IntentPage> {
        let asker = self.membership.own_id();
        let mut next = None;
        for _ in 0..MAX_HOPS {
            self.terms.active(folder)?;
            let route = match next.take() {
                Some(route) => route,
                None => match self.route_to_coordinator(folder).await {
                    Some(route) => route,
                    None => self.take_over(folder).await?,
                },
            };
            let call = ListIntents { folder: folder.to_owned(), asker, names: names.clone() };
            let reply = match route {
                Route::ThisNode => Ok(self.coordinator.list(call).await),
                Route::Peer(peer) => peer.call(call).await,
            };
            match reply {
                Ok(Coordinated::Here(page)) => return Some(page),
                Ok(Coordinated::Elsewhere(other)) => next = self.route_to(other),
                Ok(Coordinated::Nowhere) => return None,
                Err(_) => {}
            }
        }
        None
    }

    /// For a folder whose coordinator is lost. An empty claim makes another, which gathers the intents.
    async fn take_over(&self, folder: &str) -> Option<Route> {
        self.terms.active(folder)?;
        let me = self.membership.me();
        let (intents, reservation) = Default::default();
        let claim = Claim {
            folder: folder.to_owned(),
            holder: me.id,
            run: me.started,
            intents,
            is_complete: false,
            reservation,
        };
        self.route_to(self.claim(claim).await?.0.coordinator)
    }
}
