//! `warm --group` and the other commands that take `--group`.

use super::used_bytes;
use crate::support::*;

on_etcd_and_on_peers!(a_warm_up_gives_the_share_of_a_node_that_has_unmounted_to_the_others);

fn uneven(cluster: &Cluster) -> [Mount; 3] {
    [(0, 4), (1, 8), (2, 20)]
        .map(|(index, mebibytes)| cluster.node(index).flags(&format!("--cache-size {mebibytes}MiB")).started())
}

#[test]
fn uneven_disks_take_all_of_it_or_the_warm_up_is_refused() {
    let s3 = S3::new();
    let (fits, _too_large) = (Dataset::put(&s3, "fits", 900, 20 * KIB), Dataset::put(&s3, "large", 40, MIB));
    let nodes = uneven(&Cluster::new(&s3, 3));
    nodes[0].run("warm mnt/large --group").exits(1, &["the share of 127.", "nothing was fetched"]);
    nodes[0].run("warm mnt/large --group --dry-run").exits(1, &[]);
    nodes[0].run("warm mnt/fits --group --check").exits(1, &["not wholly cached"]);
    assert_eq!(s3.take_fetched_bytes(), 0);
    let report = nodes[0].run("warm mnt/fits --group --json").succeeds().json();
    assert_eq!((&report["done_files"], &report["done_bytes"]), (&900.into(), &fits.total_bytes().into()));
    assert_eq!(s3.take_fetched_bytes_less_retries(&nodes), fits.total_bytes());
    assert!(used_bytes(&nodes[0]) < used_bytes(&nodes[1]) && used_bytes(&nodes[1]) < used_bytes(&nodes[2]));
    assert_eq!(nodes[0].counter("peer_received_bytes"), 0);
    nodes[1].run("warm mnt/fits --group --check").succeeds();
    s3.go_down();
    fits.epoch(&nodes[0], 1);
}

#[test]
fn a_pinned_share_outlasts_other_reads_and_a_restart() {
    let s3 = S3::new();
    let (pinned, other) = (Dataset::put(&s3, "pinned", 200, 60 * KIB), Dataset::put(&s3, "other", 100, 500 * KIB));
    let mut nodes = uneven(&Cluster::new(&s3, 3));
    nodes[0].run("pin mnt/pinned --group").succeeds();
    nodes[2].remount();
    wait_until_all_are_up(&nodes);
    pinned.epoch(&nodes[2], 1);
    other.epoch(&nodes[1], 1);
    nodes[1].run("warm mnt/pinned --group --check").succeeds();
    let pinned_bytes = || nodes.iter().map(|node| node.status("pinned")["pinned_bytes"].as_u64().unwrap()).sum::<u64>();
    assert_eq!(pinned_bytes(), pinned.total_bytes() as u64, "copies are not pinned");
    nodes[0].run("evict mnt/pinned --group").exits(1, &["pinned"]);
    assert_eq!(nodes[1].run("unpin mnt/pinned --group --json").succeeds().json()["removed_pins"], 3);
    nodes[0].run("evict mnt --group").succeeds();
    eventually("all is evicted", || nodes.iter().all(|node| used_bytes(node) == 0));
}

#[test]
fn a_warm_up_names_the_owner_that_is_missing() {
    let s3 = S3::new();
    let cluster = Cluster::new(&s3, 2);
    Dataset::put(&s3, "train", 20, KIB);
    let [a, mut b] = cluster.start("");
    a.run(&format!("release mnt {}", cluster.addresses[1])).exits(1, &["can be reached"]);
    b.kill();
    a.run("warm mnt --group").exits(1, &[&cluster.addresses[1], "cannot be reached"]);
    a.run("release mnt nobody").exits(1, &["no member"]);
    a.run(&format!("release mnt {}", cluster.addresses[1])).succeeds();
    a.run("warm mnt --group").succeeds();
}

fn a_warm_up_gives_the_share_of_a_node_that_has_unmounted_to_the_others(discovery: Discovery) {
    let s3 = S3::embedded();
    let dataset = Dataset::put(&s3, "train", 60, KIB);
    let cluster = Cluster::found_by(discovery, &s3, 3);
    let [a, b, mut unmounted] = cluster.start("");
    unmounted.unmount();
    a.run("warm mnt --group --dry-run").succeeds();
    assert_eq!(health_of(&b, &cluster.addresses[2])["health"], "left");
    a.run("pin mnt/train --group").succeeds();
    b.run("warm mnt --group --check").succeeds();
    let pinned_bytes = || [&a, &b].map(|node| node.status("train")["pinned_bytes"].as_u64().unwrap() as usize);
    eventually("all of it is pinned", || pinned_bytes().iter().sum::<usize>() == dataset.total_bytes());
}
