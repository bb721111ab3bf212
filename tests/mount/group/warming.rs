//! `warm --group` and the other commands that take `--group`.

use std::process::Stdio;

use super::used_bytes;
use crate::support::*;

on_etcd_and_on_peers!(
    a_warm_up_gives_the_share_of_a_node_that_has_unmounted_to_the_others,
    a_pin_follows_a_join_and_the_loss_of_the_node_that_made_it,
);

/// One figure of `status PATH --group`, for each node that has answered.
fn by_node(asked: &Mount, path: &str, figure: &str) -> Vec<usize> {
    let status = asked.run(&format!("status mnt/{path} --group --json")).succeeds().json();
    let nodes = status["nodes"].as_array().unwrap();
    nodes.iter().filter_map(|node| Some(node["tree"][figure].as_u64()? as usize)).collect()
}

fn wait_until_all_is_pinned(asked: &Mount, path: &str, nodes: usize, bytes: usize) {
    eventually("each node has pinned its share", || {
        let pinned = by_node(asked, path, "pinned_bytes");
        pinned.len() == nodes && !pinned.contains(&0) && pinned.iter().sum::<usize>() == bytes
    });
}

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

fn a_pin_follows_a_join_and_the_loss_of_the_node_that_made_it(discovery: Discovery) {
    let s3 = S3::embedded();
    let dataset = Dataset::put(&s3, "train", 60, KIB);
    s3.put("train/large", bytes(1, 50 * MIB));
    s3.put("other", "not asked about");
    let total = dataset.total_bytes() + 50 * MIB;
    let cluster = Cluster::found_by(discovery, &s3, 3);
    let [mut first, second] = cluster.start("--peer-grace 5s");
    first.run("pin mnt/train --group").succeeds();
    assert_eq!(by_node(&second, "train", "bytes"), [total; 2]);
    wait_until_all_is_pinned(&second, "train", 2, total);
    s3.take();

    let joined = cluster.node(2).flags("--peer-grace 5s").started();
    wait_until_all_is_pinned(&second, "train", 3, total);
    assert_eq!(s3.take_fetched_bytes(), 0, "a stripe comes from its previous owner");
    let shown = joined.run("status mnt/train --group").succeeds();
    assert!(shown.out.contains("/train") && shown.out.matches("61 files").count() == 3, "{}", shown.out);

    first.kill();
    wait_until_all_is_pinned(&second, "train", 2, total);
    second.run("warm mnt/train --group --check").succeeds();
}

#[test]
fn a_node_that_was_away_for_an_unpin_drops_its_pin_and_brings_none_back() {
    let s3 = S3::embedded();
    let dataset = Dataset::put(&s3, "train", 60, KIB);
    let [a, mut away] = Cluster::new(&s3, 2).start("");
    a.run("pin mnt/train --group").succeeds();
    away.unmount();
    a.run("unpin mnt/train --group").succeeds();
    away.start();
    eventually("its pin has gone", || away.counter("pins") == 0);
    assert_eq!(by_node(&a, "train", "pinned_bytes"), [0; 2]);
    assert_eq!(by_node(&a, "train", "cached_bytes").iter().sum::<usize>(), dataset.total_bytes());
}

#[test]
fn a_warm_up_follows_a_join_with_its_globs_unless_it_has_been_evicted() {
    let s3 = S3::embedded();
    let [kept, _evicted] = ["kept", "evicted"].map(|root| Dataset::put(&s3, root, 60, KIB));
    for number in 0..30 {
        s3.put(&format!("kept/{number}.log"), "left out");
    }
    let cluster = Cluster::new(&s3, 2);
    let first = cluster.node(0).started();
    first.run("warm mnt/kept --group --exclude *.log").succeeds();
    // The later of two warm-ups is followed first.
    first.run("warm mnt/evicted --group").succeeds();
    first.run("evict mnt/evicted --group").succeeds();
    s3.take();
    let joined = cluster.node(1).started();
    let jobs = || joined.run("jobs mnt --json").succeeds().json();
    eventually("it has fetched its share", || jobs()[0]["state"] == "done");
    assert_eq!(jobs()[0]["paths"], serde_json::json!(["kept"]));
    assert!((1..kept.total_bytes()).contains(&(jobs()[0]["done_bytes"].as_u64().unwrap() as usize)));
    joined.run("warm mnt/kept --group --check --exclude *.log").succeeds();
    assert_eq!(s3.take_fetched_bytes(), 0);
}

#[test]
fn a_running_warm_up_outlasts_the_loss_of_an_owner() {
    let s3 = S3::embedded();
    let dataset = Dataset::put(&s3, "train", 60, KIB);
    let [a, _b, mut lost] = Cluster::new(&s3, 3).start("--peer-grace 5s");
    s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Hold));
    let warm_up = a.command("warm mnt/train --group --json").stdout(Stdio::piped()).spawn().unwrap();
    eventually("it is fetching", || a.run("jobs mnt --json").succeeds().json()[0]["state"] == "running");
    lost.kill();
    s3.heal();
    let output = warm_up.wait_with_output().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&report["state"], &report["done_files"]), (&"done".into(), &60.into()), "{report}");
    assert_eq!(report["done_bytes"], dataset.total_bytes());
    a.run("warm mnt/train --group --check").succeeds();
}
