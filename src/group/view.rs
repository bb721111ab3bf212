//! The nodes that own stripes at one time, and whom to ask for what.

use std::sync::Arc;

use super::peer::Peer;
use super::placement;
use super::wire::{NodeId, STRIPE_BLOCKS};
use crate::cache::{BlockIndex, CacheKey};

/// With the store after them, two silent peers are as many as a read should wait for.
const PEERS_TO_TRY: usize = 2;
/// How far down the order a stand-in for absent owners is looked for.
const STAND_INS: usize = 6;

#[derive(Clone)]
pub struct PlacementNode {
    pub id: NodeId,
    pub weight: u64,
    pub roots: Vec<String>,
    /// `None` for this node.
    pub peer: Option<Arc<Peer>>,
}

impl PartialEq for PlacementNode {
    fn eq(&self, other: &Self) -> bool {
        let identity = |seat: &Self| (seat.id, seat.weight, seat.peer.as_ref().map(Arc::as_ptr));
        identity(self) == identity(other) && self.roots == other.roots
    }
}

/// A member keeps its seat through a short absence.
#[derive(Default, PartialEq)]
pub struct View {
    pub nodes: Vec<PlacementNode>,
    pub replicas: usize,
}

/// Where to get something that this node lacks, before the store.
pub enum Route {
    /// These come before this node, and fetch it if they must.
    Ask(Vec<Arc<Peer>>),
    /// This node fetches it. The next in line had it before this one joined, or stood in for it.
    Fetch { next: Option<Arc<Peer>> },
}

impl View {
    fn ranked(&self, address: &str, point: u64, count: usize) -> Vec<&PlacementNode> {
        let serving = self.nodes.iter().filter(|seat| seat.roots.iter().any(|root| address.starts_with(root)));
        placement::rank(point, serving.map(|seat| (u64::from_be_bytes(seat.id.0), seat.weight, seat)), count)
    }

    pub fn owners(&self, address: &str, key: CacheKey, block: BlockIndex) -> Vec<&PlacementNode> {
        self.ranked(address, placement::point(key.spread(), block.0 / STRIPE_BLOCKS), self.replicas)
    }

    pub fn is_foreign(&self, address: &str, key: CacheKey, block: BlockIndex) -> bool {
        let owners = self.owners(address, key, block);
        !owners.is_empty() && owners.iter().all(|seat| seat.peer.is_some())
    }

    pub fn route(&self, address: &str, key: CacheKey, block: BlockIndex) -> Route {
        let point = placement::point(key.spread(), block.0 / STRIPE_BLOCKS);
        let ranked = self.ranked(address, point, self.replicas + STAND_INS);
        let is_usable = |peer: &Arc<Peer>| peer.is_reachable() && !peer.is_bypassed();
        let mut line = ranked.into_iter().map(|seat| seat.peer.clone()).filter(|it| it.as_ref().is_none_or(is_usable));
        let before: Vec<_> = line.by_ref().map_while(|peer| peer).take(PEERS_TO_TRY).collect();
        if before.is_empty() { Route::Fetch { next: line.next().flatten() } } else { Route::Ask(before) }
    }

    /// The peer that lists a folder for everyone, unless that is this node.
    pub fn lister(&self, folder: &str) -> Option<Arc<Peer>> {
        let point = CacheKey::new(folder, &Default::default()).spread();
        let mut line = self.ranked(folder, point, STAND_INS).into_iter().map(|seat| seat.peer.clone());
        line.find(|peer| peer.as_ref().is_none_or(|peer| peer.is_reachable())).flatten()
    }
}
