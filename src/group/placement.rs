//! Weighted rendezvous hashing, which says what nodes own a stripe. It is pure, and part of the peer protocol.
//! `benches/placement.rs` compiles this file as it is, so it imports nothing from the crate.

/// A node that may own a stripe. One of weight zero never does.
pub struct WeightedNode<T> {
    pub id: u64,
    pub weight: u64,
    /// What `rank` returns for this candidate.
    pub node: T,
}

struct Scored<T> {
    score: f64,
    node: T,
}

/// SplitMix64's finalizer.
fn mix(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// The number that stands for one stripe of one object version, given a hash of that version.
pub fn point(object: u64, stripe: u64) -> u64 {
    mix(object ^ mix(stripe))
}

/// The lowest score wins. It is drawn from an exponential distribution whose rate is the node's weight, so a node wins
/// in proportion to its weight.
fn score(point: u64, id: u64, weight: u64) -> f64 {
    let uniform = ((mix(point ^ mix(id)) >> 11) + 1) as f64 / (1u64 << 53) as f64;
    -uniform.ln() / weight as f64
}

/// The first `count` of the candidates for a point, in order. The order of two nodes depends on no third, which is why
/// a node that joins or leaves moves only its own share.
pub fn rank<T>(point: u64, candidates: impl Iterator<Item = WeightedNode<T>>, count: usize) -> Vec<T> {
    let mut best: Vec<Scored<T>> = Vec::with_capacity(count + 1);
    for candidate in candidates.filter(|candidate| candidate.weight > 0) {
        let score = score(point, candidate.id, candidate.weight);
        let position = best.partition_point(|other| other.score < score);
        if position < count {
            best.insert(position, Scored { score, node: candidate.node });
            best.truncate(count);
        }
    }
    best.into_iter().map(|scored| scored.node).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn shares_follow_weights_and_a_leaving_node_moves_only_its_own() {
        use super::{WeightedNode, point, rank};

        let weights = [1, 1, 2, 4, 0];
        let owners = |stripe, without| {
            let nodes = (0..5).filter(|&node| node != without);
            rank(point(7, stripe), nodes.map(|node| WeightedNode { id: node as u64, weight: weights[node], node }), 2)
        };
        let mut owned = [0; 5];
        for stripe in 0..16_000 {
            let before = owners(stripe, 9);
            let after = owners(stripe, 2);
            owned[before[0]] += 1;
            assert_eq!(after[0], before[usize::from(before[0] == 2)]);
        }
        for (count, weight) in owned.into_iter().zip(weights) {
            assert!(u64::abs_diff(count, weight * 2000) <= weight * 150, "{owned:?}");
        }
    }

    /// Nodes of different releases must agree on these.
    #[test]
    fn placement_never_changes() {
        use super::{WeightedNode, point, rank};

        let candidates = || (0..10).map(|node| WeightedNode { id: node, weight: 5 + node, node });
        let owner = |stripe| rank(point(1, stripe), candidates(), 1)[0];
        assert_eq!((0..12).map(owner).collect::<Vec<_>>(), [9, 5, 6, 0, 8, 0, 5, 6, 3, 4, 9, 8]);
    }
}
