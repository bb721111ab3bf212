//! The cache group, with a real process for each node.

/// Makes two tests of each function that takes a `Discovery`.
macro_rules! on_etcd_and_on_peers {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use crate::support::Discovery;

            #[test]
            fn etcd() {
                super::$name(Discovery::Etcd);
            }

            #[test]
            fn peers() {
                super::$name(Discovery::Peers);
            }
        }
    )+};
}

mod coherence;
mod faults;
mod locks;
mod losses;
mod membership;
mod namespace;
mod reading;
mod spreading;
mod strangers;
mod upgrading;
mod warming;

use std::fs::{self, File};
use std::io::Write;

use crate::support::*;

/// An epoch on each node at once, each in its own order.
fn read_together(nodes: &[Mount], dataset: &Dataset, seed: u64) {
    std::thread::scope(|scope| {
        for (node, seed) in nodes.iter().zip(seed * 100..) {
            scope.spawn(move || dataset.epoch(node, seed));
        }
    });
}

/// Writes a file, and fsyncs it.
fn save(node: &Mount, path: &str, content: &[u8]) -> std::io::Result<()> {
    fs::create_dir_all(node.path(path).parent().unwrap())?;
    File::create(node.path(path)).and_then(|mut file| file.write_all(content).and_then(|()| file.sync_all()))
}

fn used_bytes(node: &Mount) -> usize {
    node.glance()["disks"][0]["used_bytes"].as_u64().unwrap() as usize
}
