//! The cache group, with a real process for each node.

mod faults;
mod membership;
mod namespace;
mod reading;
mod strangers;
mod warming;

use crate::support::*;

/// An epoch on each node at once, each in its own order.
fn read_together(nodes: &[Mount], dataset: &Dataset, seed: u64) {
    std::thread::scope(|scope| {
        for (node, seed) in nodes.iter().zip(seed * 100..) {
            scope.spawn(move || dataset.epoch(node, seed));
        }
    });
}

fn used_bytes(node: &Mount) -> usize {
    node.glance()["disks"][0]["used_bytes"].as_u64().unwrap() as usize
}
