//! Simulates the placement of stripes on 10, 100 and 1,000 nodes. It fails if a target is missed.

#[path = "../src/group/placement.rs"]
#[cfg_attr(test, allow(dead_code, reason = "its unit tests have no harness here"))]
mod placement;

const STRIPES_PER_NODE: usize = 1000;
const STRIPES_PER_FILE: usize = 125;

fn owners(nodes: &[(u64, u64)], stripes: usize) -> Vec<usize> {
    let owner = |stripe: usize| {
        let point = placement::point((stripe / STRIPES_PER_FILE) as u64, (stripe % STRIPES_PER_FILE) as u64);
        placement::rank(point, nodes.iter().enumerate().map(|(index, &(id, weight))| (id, weight, index)), 1)[0]
    };
    (0..stripes).map(owner).collect()
}

/// The most that any node holds, against its due.
fn fullest(nodes: &[(u64, u64)], owners: &[usize]) -> f64 {
    let (mut held, total) = (vec![0.0; nodes.len()], nodes.iter().map(|node| node.1).sum::<u64>() as f64);
    owners.iter().for_each(|&owner| held[owner] += 1.0);
    held.iter().zip(nodes).map(|(held, node)| held / (owners.len() as f64 * node.1 as f64 / total)).fold(0.0, f64::max)
}

fn main() {
    // A debug build, as in `cargo test`, would take minutes for the largest.
    let sizes: &[usize] = if cfg!(debug_assertions) { &[10, 100] } else { &[10, 100, 1000] };
    println!(
        "| nodes | fullest node | with disks of 1, 2 and 4 units | moved by one node more or less |\n|---:|---:|---:|---:|"
    );
    for &count in sizes {
        let mut random = fastrand::Rng::with_seed(1);
        let nodes: Vec<(u64, u64)> = (0..count).map(|_| (random.u64(..), 1 << 40)).collect();
        let uneven: Vec<_> = nodes.iter().enumerate().map(|(index, node)| (node.0, node.1 << (index % 3))).collect();
        let stripes = count * STRIPES_PER_NODE;
        let (with, without) = (owners(&nodes, stripes), owners(&nodes[..count - 1], stripes));
        let moved: Vec<_> = with.iter().zip(&without).filter(|(with, without)| with != without).collect();
        assert!(moved.iter().all(|(with, _)| **with == count - 1), "only that node's stripes may move");
        let (even, uneven) = (fullest(&nodes, &with), fullest(&uneven, &owners(&uneven, stripes)));
        let share = moved.len() as f64 / STRIPES_PER_NODE as f64;
        println!("| {count} | {even:.3} of the mean | {uneven:.3} of its due | {share:.2} / {count} |");
        assert!(even <= 1.15 && (0.85..=1.15).contains(&share));
    }
}
