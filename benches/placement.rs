//! Simulates the placement of stripes on 10, 100 and 1,000 nodes. It fails if a target is missed.

#[path = "../src/group/placement.rs"]
#[cfg_attr(test, allow(dead_code, reason = "its unit tests have no harness here"))]
mod placement;

use placement::WeightedNode;

const STRIPES_PER_NODE: usize = 1000;
const STRIPES_PER_FILE: usize = 125;

struct Node {
    id: u64,
    weight: u64,
}

/// For each stripe, the index of its owner.
fn owners(nodes: &[Node], stripes: usize) -> Vec<usize> {
    let owner = |stripe: usize| {
        let point = placement::point((stripe / STRIPES_PER_FILE) as u64, (stripe % STRIPES_PER_FILE) as u64);
        let candidates = nodes.iter().enumerate().map(|(index, node)| WeightedNode {
            id: node.id,
            weight: node.weight,
            node: index,
        });
        placement::rank(point, candidates, 1)[0]
    };
    (0..stripes).map(owner).collect()
}

/// The most that any node holds, as a multiple of what its weight entitles it to.
fn fullest(nodes: &[Node], owners: &[usize]) -> f64 {
    let mut held = vec![0.0; nodes.len()];
    for &owner in owners {
        held[owner] += 1.0;
    }
    let total_weight = nodes.iter().map(|node| node.weight).sum::<u64>() as f64;
    let due = |node: &Node| owners.len() as f64 * node.weight as f64 / total_weight;
    held.iter().zip(nodes).map(|(held, node)| held / due(node)).fold(0.0, f64::max)
}

fn main() {
    // A debug build, as in `cargo test`, would take minutes for the largest.
    let sizes: &[usize] = if cfg!(debug_assertions) { &[10, 100] } else { &[10, 100, 1000] };
    println!(
        "| nodes | fullest node | with disks of 1, 2 and 4 units | moved by one node more or less |\n|---:|---:|---:|---:|"
    );
    for &count in sizes {
        let mut random = fastrand::Rng::with_seed(1);
        let nodes: Vec<Node> = (0..count).map(|_| Node { id: random.u64(..), weight: 1 << 40 }).collect();
        let uneven_nodes: Vec<Node> = nodes
            .iter()
            .enumerate()
            .map(|(index, node)| Node { weight: node.weight << (index % 3), ..*node })
            .collect();
        let stripes = count * STRIPES_PER_NODE;
        let with = owners(&nodes, stripes);
        let without = owners(&nodes[..count - 1], stripes);
        let moved: Vec<_> = with.iter().zip(&without).filter(|(with, without)| with != without).collect();
        assert!(moved.iter().all(|(with, _)| **with == count - 1), "only that node's stripes may move");
        let even = fullest(&nodes, &with);
        let uneven = fullest(&uneven_nodes, &owners(&uneven_nodes, stripes));
        let share = moved.len() as f64 / STRIPES_PER_NODE as f64;
        println!("| {count} | {even:.3} of the mean | {uneven:.3} of its due | {share:.2} / {count} |");
        assert!(even <= 1.15 && (0.85..=1.15).contains(&share));
    }
}
