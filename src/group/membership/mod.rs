//! Who is in the group: learning of members, forgetting them, and remembering them across a restart. Nothing here
//! talks to the network; `heartbeat` and `discovery` bring the evidence.
//!
//! Lock order: the view, then the map of peers, then one peer's state or the store's queue. The lock on this node's
//! own record is taken last.

mod member_state;
mod peer;
mod store;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

pub use member_state::Evidence;
pub use peer::Peer;
use store::MemberStore;

use super::transport::{Dialer, SendBudget};
use super::view::{PlacementNode, View};
use super::wire::{Member, MemberStage, NodeId, Root};
use crate::catalog::Catalog;
use crate::runtime::Pool;
use crate::sync::Mutex;

pub const MAX_MEMBERS: usize = 4096;

pub struct MembershipSettings {
    /// How long an unreachable member keeps its stripes.
    pub grace: Duration,
    /// The memory for blocks on their way to any one peer.
    pub send_budget_bytes: u64,
}

/// What a member's record has meant to the membership.
pub enum Learned {
    Nothing,
    /// There is something to `save`.
    Change,
    /// There is something to `save`, and the caller must start sending heartbeats to this peer.
    NewPeer(Arc<Peer>),
}

/// This node's own record, its peers, and the `View` that follows from them.
///
/// Invariants:
/// - The peers never include this node or a forgotten member, and number at most `MAX_MEMBERS`.
/// - The view has this node first, and then the peers that kept their stripes at the last `update_view`.
/// - A member that may have pending writes is forgotten only on an operator's request, however long it is away.
pub struct Membership {
    own_id: NodeId,
    me: Mutex<Member>,
    peers: Mutex<BTreeMap<NodeId, Arc<Peer>>>,
    view: watch::Sender<Arc<View>>,
    store: MemberStore,
    dialer: Arc<Dialer>,
    settings: MembershipSettings,
}

impl Membership {
    pub fn new(me: Member, settings: MembershipSettings, dialer: Arc<Dialer>, journal: Arc<Catalog>) -> Arc<Self> {
        let view = View { nodes: vec![PlacementNode::new(&me, None)], replicas: me.replicas };
        Arc::new(Self {
            own_id: me.id,
            me: Mutex::new(me),
            peers: Mutex::default(),
            view: watch::Sender::new(Arc::new(view)),
            store: MemberStore::new(journal),
            dialer,
            settings,
        })
    }

    pub fn own_id(&self) -> NodeId {
        self.own_id
    }

    pub fn me(&self) -> Member {
        self.me.lock().clone()
    }

    pub fn peer(&self, id: NodeId) -> Option<Arc<Peer>> {
        self.peers.lock().get(&id).cloned()
    }

    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().values().cloned().collect()
    }

    pub fn reachable_peers(&self) -> Vec<Arc<Peer>> {
        self.peers().into_iter().filter(|peer| peer.is_reachable()).collect()
    }

    pub fn peer_count(&self) -> usize {
        self.peers.lock().len()
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn watch_view(&self) -> watch::Receiver<Arc<View>> {
        self.view.subscribe()
    }

    pub fn set_roots(&self, roots: Vec<Root>) {
        self.me.lock().roots = roots;
        self.update_view();
    }

    pub fn set_weight(&self, weight: u64) {
        self.me.lock().weight = weight;
        self.update_view();
    }

    pub fn set_stage(&self, stage: MemberStage) {
        self.me.lock().stage = stage;
    }

    /// Takes in a member's record, and updates the view if that is needed.
    pub fn learn(&self, member: Member, evidence: Evidence) -> Learned {
        if member.id == self.own_id {
            return Learned::Nothing;
        }
        let is_in_view = self.view().nodes.iter().any(|node| node.id == member.id);
        let learned = self.update_peer(member, evidence, is_in_view);
        if !matches!(learned, Learned::Nothing) {
            self.update_view();
        }
        learned
    }

    fn update_peer(&self, member: Member, evidence: Evidence, is_in_view: bool) -> Learned {
        let mut peers = self.peers.lock();
        if let Some(peer) = peers.get(&member.id) {
            let Some(accepted) = peer.learn(member, evidence, &self.dialer) else { return Learned::Nothing };
            if is_in_view && !accepted.has_changed {
                return Learned::Nothing;
            }
            self.store.put(peer.member());
            return Learned::Change;
        }
        if peers.len() >= MAX_MEMBERS {
            return Learned::Nothing;
        }
        let peer = Peer::new(member, evidence, &self.dialer, SendBudget::new(self.settings.send_budget_bytes));
        if evidence != Evidence::Stored {
            self.store.put(peer.member());
        }
        peers.insert(peer.id(), peer.clone());
        Learned::NewPeer(peer)
    }

    /// The members that an earlier run of this node knew. The caller passes them to `learn`.
    pub async fn stored_members(&self) -> Vec<Member> {
        Pool::Staging.run(|io| self.store.load(io)).await
    }

    /// Writes the changes so far to the journal. If this is cancelled, the next call writes them.
    pub async fn save(&self) {
        if self.store.has_unsaved_changes() {
            Pool::Staging.run(|io| self.store.save(io)).await;
        }
    }

    /// This is for a start with no pending writes. A stored member that nothing lists any more, such as a node of
    /// yesterday's job, must not hold back today's commit markers.
    pub fn stop_waiting_for_unlisted(&self, listed_addresses: &[String]) {
        for peer in self.peers() {
            if !listed_addresses.contains(&peer.address()) {
                peer.assume_no_writes_if_unconfirmed();
            }
        }
    }

    /// Brings the view up to date, and forgets the members that have been away too long and have no pending writes.
    pub fn update_view(&self) {
        let mut expired = Vec::new();
        // The members are read under the view's lock, so that an older view never replaces a newer one.
        self.view.send_if_modified(|view| {
            let me = self.me();
            let mut nodes = vec![PlacementNode::new(&me, None)];
            for peer in self.peers() {
                if peer.keeps_stripes(self.settings.grace) {
                    nodes.push(PlacementNode::new(&peer.member(), Some(peer)));
                } else {
                    expired.push(peer);
                }
            }
            let updated = View { nodes, replicas: me.replicas };
            if updated == **view {
                return false;
            }
            *view = Arc::new(updated);
            true
        });
        for peer in expired {
            if !peer.may_have_writes("") {
                self.forget(peer.id());
            }
        }
    }

    /// Does nothing to a member that is reachable. The view follows at the next `update_view`.
    pub fn forget(&self, id: NodeId) {
        let mut peers = self.peers.lock();
        let Some(peer) = peers.get(&id) else { return };
        if peer.forget_if_unreachable() {
            tracing::info!(node = peer.address(), "forgetting a member");
            peers.remove(&id);
            self.store.delete(id);
        }
    }
}
