//! Weighted rendezvous hashing: which nodes own a stripe. Pure, and part of the peer protocol.
//! `benches/placement.rs` compiles this file as it is, so it imports nothing from the crate.

/// SplitMix64's finalizer.
fn mix(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// Stands for one stripe of one object version, given a hash of that version.
pub fn point(object: u64, stripe: u64) -> u64 {
    mix(object ^ mix(stripe))
}

/// Each node draws an exponential time at a rate of its weight, so it is first in that proportion.
fn wait(point: u64, node: u64, weight: u64) -> f64 {
    let uniform = ((mix(point ^ mix(node)) >> 11) + 1) as f64 / (1u64 << 53) as f64;
    -uniform.ln() / weight as f64
}

/// The first `count` of the nodes, each given as its id, its weight, and what to return for it.
/// The order of two nodes depends on no third, which is why a change moves only one node's share.
pub fn rank<T>(point: u64, nodes: impl Iterator<Item = (u64, u64, T)>, count: usize) -> Vec<T> {
    let mut best: Vec<(f64, T)> = Vec::with_capacity(count + 1);
    for (node, weight, value) in nodes.filter(|(_, weight, _)| *weight > 0) {
        let wait = wait(point, node, weight);
        let at = best.partition_point(|(other, _)| *other < wait);
        if at < count {
            best.insert(at, (wait, value));
            best.truncate(count);
        }
    }
    best.into_iter().map(|(_, value)| value).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn shares_follow_weights_and_a_leaving_node_moves_only_its_own() {
        use super::{point, rank};

        let weights = [1, 1, 2, 4, 0];
        let owners = |stripe, without| {
            let nodes = (0..5).filter(|&node| node != without).map(|node| (node as u64, weights[node], node));
            rank(point(7, stripe), nodes, 2)
        };
        let mut owned = [0; 5];
        for stripe in 0..16_000 {
            let (before, after) = (owners(stripe, 9), owners(stripe, 2));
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
        let owner = |stripe| super::rank(super::point(1, stripe), (0..10).map(|node| (node, 5 + node, node)), 1)[0];
        assert_eq!((0..12).map(owner).collect::<Vec<_>>(), [9, 5, 6, 0, 8, 0, 5, 6, 3, 4, 9, 8]);
    }
}
