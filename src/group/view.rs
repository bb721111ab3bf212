//! The nodes that own stripes at one time, and whom to ask for what.

use std::sync::Arc;

use super::membership::Peer;
use super::placement::{self, WeightedNode};
use super::wire::{Member, MemberStage, NodeId, STRIPE_BLOCKS, short_hash};
use crate::cache::{BlockIndex, CacheKey, Placement};
use crate::store::ObjectVersion;

/// With the store after them, two silent peers are as many as a read should wait for.
const PEERS_TO_TRY: usize = 2;
/// How far down the ranking a stand-in for absent owners is looked for.
const STAND_INS: usize = 6;

/// What placement needs to know about a member.
#[derive(Clone)]
pub struct PlacementNode {
    pub id: NodeId,
    pub weight: u64,
    /// The addresses of the node's sources. It owns stripes only within them.
    roots: Vec<String>,
    /// This is `None` for this node.
    pub peer: Option<Arc<Peer>>,
}

impl PlacementNode {
    pub(super) fn new(member: &Member, peer: Option<Arc<Peer>>) -> Self {
        let roots = member.roots.iter().map(|root| root.address.clone()).collect();
        Self { id: member.id, weight: member.weight, roots, peer }
    }

    pub fn is_this_node(&self) -> bool {
        self.peer.is_none()
    }

    fn serves(&self, address: &str) -> bool {
        self.roots.iter().any(|root| address.starts_with(root))
    }

    fn is_usable_for_blocks(&self) -> bool {
        self.peer.as_ref().is_none_or(|peer| peer.is_reachable() && !peer.is_bypassed())
    }
}

impl PartialEq for PlacementNode {
    fn eq(&self, other: &Self) -> bool {
        // A member that was forgotten and has returned has a new `Peer`, which the view must come to hold.
        let is_same_peer = self.peer.as_ref().map(Arc::as_ptr) == other.peer.as_ref().map(Arc::as_ptr);
        is_same_peer && self.id == other.id && self.weight == other.weight && self.roots == other.roots
    }
}

/// A snapshot of the members that own stripes.
///
/// A view never changes, and neither do `owners` and `is_foreign`, which take no lock. A member stays in the view
/// through a short absence, so `route` and `lister` also ask how each peer is doing now. Two nodes whose views differ
/// cost a download more, and never a wrong byte.
#[derive(Clone, PartialEq)]
pub struct View {
    pub nodes: Vec<PlacementNode>,
    pub replicas: usize,
}

/// Where to get blocks that this node lacks, before the store.
pub enum StripeRoute {
    /// These peers rank before this node, and fetch the blocks if they must.
    Ask(Vec<Arc<Peer>>),
    /// This node fetches the blocks. The peer that ranks next may have them cached, because it owned them before this
    /// node joined, or stood in for it.
    Fetch { next: Option<Arc<Peer>> },
}

fn stripe_point(key: CacheKey, block: BlockIndex) -> u64 {
    placement::point(key.spread(), block.0 / STRIPE_BLOCKS)
}

impl View {
    fn ranked(&self, address: &str, point: u64, count: usize) -> Vec<&PlacementNode> {
        let serving = self.nodes.iter().filter(|node| node.serves(address));
        let candidates = serving.map(|node| WeightedNode { id: node.id.as_u64(), weight: node.weight, node });
        placement::rank(point, candidates, count)
    }

    /// The view as it will be once the members that have unmounted with nothing pending are forgotten.
    pub fn without_departed(&self) -> Self {
        let stays = |node: &&PlacementNode| node.peer.as_ref().is_none_or(|peer| peer.stage() != MemberStage::Left);
        Self { nodes: self.nodes.iter().filter(stays).cloned().collect(), replicas: self.replicas }
    }

    pub fn has_absent_owner(&self) -> bool {
        self.nodes.iter().any(|node| node.weight > 0 && node.peer.as_ref().is_some_and(|peer| !peer.is_reachable()))
    }

    /// The same on every node whose view gives each stripe the same owners.
    pub fn owners_hash(&self) -> u64 {
        let owners = self.nodes.iter().filter(|node| node.weight > 0);
        let mut owners: Vec<_> = owners.map(|node| (node.id, node.weight, &node.roots)).collect();
        owners.sort();
        short_hash(&(self.replicas, owners))
    }

    /// The nodes that keep the stripe of `block`, the first owner first.
    pub fn owners(&self, address: &str, key: CacheKey, block: BlockIndex) -> Vec<&PlacementNode> {
        self.ranked(address, stripe_point(key, block), self.replicas)
    }

    pub fn route(&self, address: &str, key: CacheKey, block: BlockIndex) -> StripeRoute {
        let ranked = self.ranked(address, stripe_point(key, block), self.replicas + STAND_INS);
        let mut usable = ranked.into_iter().filter(|node| node.is_usable_for_blocks());
        let mut peers_before = Vec::new();
        for node in usable.by_ref().take(PEERS_TO_TRY) {
            let Some(peer) = &node.peer else { break };
            peers_before.push(peer.clone());
        }
        if peers_before.is_empty() {
            StripeRoute::Fetch { next: usable.next().and_then(|node| node.peer.clone()) }
        } else {
            StripeRoute::Ask(peers_before)
        }
    }

    /// The peer that lists a folder for everyone, or `None` if this node should list it.
    pub fn lister(&self, folder: &str) -> Option<Arc<Peer>> {
        let point = CacheKey::new(folder, &ObjectVersion::default()).spread();
        for node in self.ranked(folder, point, STAND_INS) {
            let Some(peer) = &node.peer else { break };
            if peer.is_reachable() {
                return Some(peer.clone());
            }
        }
        None
    }
}

impl Placement for View {
    fn is_foreign(&self, address: &str, key: CacheKey, index: BlockIndex) -> bool {
        let owners = self.owners(address, key, index);
        !owners.is_empty() && !owners.iter().any(|owner| owner.is_this_node())
    }

    fn fingerprint(&self) -> [u8; 32] {
        let mut nodes: Vec<_> =
            self.nodes.iter().map(|node| (node.id, node.weight, &node.roots, node.is_this_node())).collect();
        nodes.sort();
        blake3::hash(serde_json::json!([self.replicas, nodes]).to_string().as_bytes()).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::testing::{add_peer, journal, lose, member, membership};
    use crate::group::transport::PeerError;

    const ADDRESS: &str = "s3:bucket/data/file";

    #[test]
    fn a_read_asks_the_usable_peers_that_rank_before_this_node_and_absence_moves_no_stripe() {
        let membership = membership(journal());
        for id in 1..=4 {
            add_peer(&membership, member(id));
        }
        let view = membership.view();
        let key = CacheKey::new(ADDRESS, &ObjectVersion::new("etag", 1 << 40));
        let ranking = |block| view.ranked(ADDRESS, stripe_point(key, block), 5);
        let mut stripes = (0..1000).map(|stripe| BlockIndex(stripe * STRIPE_BLOCKS));
        let block = stripes.find(|block| ranking(*block)[3].is_this_node()).unwrap();
        let peers: Vec<Arc<Peer>> = ranking(block).iter().filter_map(|node| node.peer.clone()).collect();
        let asked = || match view.route(ADDRESS, key, block) {
            StripeRoute::Ask(asked) => asked.iter().map(|peer| peer.id()).collect(),
            StripeRoute::Fetch { .. } => Vec::new(),
        };

        assert_eq!(asked(), [peers[0].id(), peers[1].id()]);
        lose(&peers[0]);
        peers[1].record_failure(&PeerError::Stalled);
        assert_eq!(asked(), [peers[2].id()]);
        lose(&peers[2]);
        let route = view.route(ADDRESS, key, block);
        assert!(matches!(route, StripeRoute::Fetch { next: Some(next) } if next.id() == peers[3].id()));
        assert!(view.is_foreign(ADDRESS, key, block));
        assert!(!view.is_foreign("s3:other/file", key, block), "nobody owns a block outside every source");
    }
}
