//! Who is in the group: learning of members, forgetting them, and remembering them across a restart. Nothing here
//! talks to the network; `hello` brings the evidence.
//!
//! Lock order: the view, then the map of peers, then one peer's state or the journal's queue. The lock on this node's
//! own record is taken last.

mod member_state;
mod peer;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

pub use member_state::Evidence;
use peer::HelloRequests;
pub use peer::Peer;

use super::journal_rows::JournalRows;
use super::transport::{Network, PeerClient, SendBudget};
use super::view::{PlacementNode, View};
use super::wire::{Member, MemberStage, NodeId, Root};
use crate::catalog::{Catalog, TableId};
use crate::sync::Mutex;

pub const MAX_MEMBERS: usize = 4096;
/// A daemon's port is closed for less than this while another takes its mount over.
pub const RESTART_TAKES: Duration = Duration::from_secs(2);

pub struct MembershipSettings {
    /// How long an unreachable member is waited for.
    pub grace: Duration,
    /// The memory for blocks on their way to any one peer.
    pub send_budget_bytes: u64,
}

/// This node's own record, its peers, and the `View` that follows from them.
///
/// Invariants:
/// - The peers never include this node or a forgotten member, and number at most `MAX_MEMBERS`.
/// - The view has this node first, and then every peer.
pub struct Membership {
    own_id: NodeId,
    me: Mutex<Member>,
    peers: Mutex<BTreeMap<NodeId, Arc<Peer>>>,
    view: watch::Sender<Arc<View>>,
    /// With these, a node that restarts gives its peers their stripes while they come back up, and still knows whose
    /// writes it may have to wait for.
    rows: JournalRows<Member>,
    hello_requests: Arc<HelloRequests>,
    network: Arc<dyn Network>,
    settings: MembershipSettings,
}

impl Membership {
    pub fn new(
        me: Member,
        settings: MembershipSettings,
        network: Arc<dyn Network>,
        journal: Arc<Catalog>,
    ) -> Arc<Self> {
        let view = View { nodes: vec![PlacementNode::new(&me, None)], replicas: me.replicas };
        Arc::new(Self {
            own_id: me.id,
            me: Mutex::new(me),
            peers: Mutex::default(),
            view: watch::Sender::new(Arc::new(view)),
            rows: JournalRows::new(journal, TableId::Members),
            hello_requests: Arc::default(),
            network,
            settings,
        })
    }

    pub fn own_id(&self) -> NodeId {
        self.own_id
    }

    pub fn me(&self) -> Member {
        self.me.lock().clone()
    }

    pub fn grace(&self) -> Duration {
        self.settings.grace
    }

    pub fn peer(&self, id: NodeId) -> Option<Arc<Peer>> {
        self.peers.lock().get(&id).cloned()
    }

    /// In the order of their ids.
    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().values().cloned().collect()
    }

    pub fn reachable_peers(&self) -> Vec<Arc<Peer>> {
        self.peers().into_iter().filter(|peer| peer.is_reachable()).collect()
    }

    /// The reachable peers that can take the calls about intents.
    pub fn witnesses(&self) -> Vec<Arc<Peer>> {
        self.peers().into_iter().filter(|peer| peer.is_reachable() && peer.speaks_protocol_2()).collect()
    }

    pub fn has_left(&self, id: NodeId) -> bool {
        self.peer(id).is_some_and(|peer| peer.has_left())
    }

    /// The members that cannot be reached, and could have file locks.
    pub fn absent_members(&self) -> Vec<NodeId> {
        let is_absent = |peer: &&Arc<Peer>| {
            !peer.is_reachable() && peer.speaks_protocol_2() && !peer.has_left() && !peer.is_dismissed()
        };
        self.peers().iter().filter(is_absent).map(|peer| peer.id()).collect()
    }

    /// The members that cannot be reached, and could have unsent files.
    pub fn absent_writers(&self) -> Vec<NodeId> {
        let is_absent_writer = |peer: &&Arc<Peer>| !peer.is_reachable() && peer.may_have_writes("");
        self.peers().iter().filter(is_absent_writer).map(|peer| peer.id()).collect()
    }

    /// Whether every node that writes a commit marker is sure to ask this node or a peer that `has_heard`: they are
    /// either all the writable members, or more than half of all members.
    pub fn is_majority(&self, has_heard: impl Fn(&Peer) -> bool) -> bool {
        let voters = self.voters(RESTART_TAKES);
        let missing: Vec<_> = voters.iter().filter(|peer| !has_heard(peer)).collect();
        !missing.iter().any(|peer| peer.may_have_writes("")) || 2 * missing.len() < voters.len() + 1
    }

    /// Whether the peers that `has_answered` leaves out could be a majority, and so could have intents of their own.
    pub fn could_be_outvoted(&self, has_answered: impl Fn(&Peer) -> bool) -> bool {
        let voters = self.voters(Duration::ZERO);
        2 * voters.iter().filter(|peer| !has_answered(peer)).count() > voters.len() + 1
    }

    /// A member that is known not to be running cannot be on the other side of a partition.
    pub fn voters(&self, stopped_for: Duration) -> Vec<Arc<Peer>> {
        let is_stopped = |peer: &Peer| peer.has_left() || peer.stopped_for().is_some_and(|time| time >= stopped_for);
        self.peers()
            .into_iter()
            .filter(|peer| peer.speaks_protocol_2() && !peer.is_dismissed() && !is_stopped(peer))
            .collect()
    }

    pub fn client(&self, address: String) -> Arc<PeerClient> {
        PeerClient::new(&*self.network, address, None)
    }

    /// The next peer that has been marked for a hello.
    pub async fn next_hello_request(&self) -> Arc<Peer> {
        self.hello_requests.next().await
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn watch_view(&self) -> watch::Receiver<Arc<View>> {
        self.view.subscribe()
    }

    pub fn set_roots(&self, roots: Vec<Root>) {
        self.change_own_record(|me| me.roots = roots);
    }

    pub fn set_weight(&self, weight: u64) {
        self.change_own_record(|me| me.weight = weight);
    }

    pub fn set_stage(&self, stage: MemberStage) {
        self.change_own_record(|me| me.stage = stage);
    }

    fn change_own_record(&self, change: impl FnOnce(&mut Member)) {
        let mut me = self.me.lock();
        change(&mut me);
        me.revision += 1;
        drop(me);
        self.update_view();
    }

    /// Takes in members' records, and updates the view if that is needed. Returns whether there is something to `save`.
    pub fn learn_all(&self, records: impl IntoIterator<Item = (Member, Evidence)>) -> bool {
        let mut has_changed = false;
        for (member, evidence) in records {
            has_changed |= member.id != self.own_id && self.learn(member, evidence);
        }
        if has_changed {
            self.update_view();
        }
        has_changed
    }

    fn learn(&self, member: Member, evidence: Evidence) -> bool {
        let mut peers = self.peers.lock();
        let peer = match peers.get(&member.id) {
            Some(peer) if peer.learn(member.clone(), evidence, &*self.network) => peer.clone(),
            Some(_) => return false,
            None if peers.len() >= MAX_MEMBERS => return false,
            None => {
                let budget = SendBudget::new(self.settings.send_budget_bytes);
                let peer = Peer::new(member, evidence, &*self.network, budget, self.hello_requests.clone());
                peers.insert(peer.id(), peer.clone());
                peer
            }
        };
        if evidence != Evidence::Stored {
            self.rows.put(peer.id().0, peer.member());
        }
        true
    }

    /// Takes in the members that an earlier run of this node knew.
    pub async fn load(&self) {
        self.learn_all(self.rows.load().await.into_iter().map(|member| (member, Evidence::Stored)));
    }

    /// Writes the changes so far to the journal. If this is cancelled, the next call writes them.
    pub async fn save(&self) {
        self.rows.save().await;
    }

    /// This is for a new mount with no pending writes. A stored member that nothing lists any more, such as a node of
    /// yesterday's job, must not hold back today's commit markers and locks.
    pub fn stop_waiting_for_unlisted(&self, listed_addresses: &BTreeSet<String>) {
        for peer in self.peers() {
            if !listed_addresses.contains(&peer.address()) {
                peer.dismiss_if_unconfirmed();
            }
        }
    }

    fn update_view(&self) {
        // The members are read under the view's lock, so that an older view never replaces a newer one.
        self.view.send_if_modified(|view| {
            let me = self.me();
            let mut nodes = vec![PlacementNode::new(&me, None)];
            nodes.extend(self.peers().iter().map(Peer::placement_node));
            let updated = View { nodes, replicas: me.replicas };
            if updated == **view {
                return false;
            }
            *view = Arc::new(updated);
            true
        });
    }

    /// The peers that have been away for longer than the grace.
    pub fn overdue_peers(&self) -> Vec<Arc<Peer>> {
        self.peers().into_iter().filter(|peer| peer.is_overdue(self.settings.grace)).collect()
    }

    /// Does nothing to a member that is reachable. Unlike `Intents::write_off`, it calls no checkpoint off.
    pub fn forget(&self, id: NodeId) {
        let mut peers = self.peers.lock();
        let Some(peer) = peers.get(&id) else { return };
        if peer.forget_if_unreachable() {
            tracing::info!(node = peer.address(), "forgetting a member");
            peers.remove(&id);
            self.rows.delete(id.0);
            drop(peers);
            self.update_view();
        }
    }
}
