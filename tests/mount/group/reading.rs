//! What leaves the store, and which node keeps what.

use std::os::unix::fs::MetadataExt;

use super::{read_together, used_bytes};
use crate::support::*;

#[test]
fn four_nodes_reading_cold_take_one_copy_and_one_listing() {
    let s3 = S3::new();
    let (small, large) = (Dataset::put(&s3, "small", 400, 20 * KIB), Dataset::put(&s3, "large", 2, 30 * MIB));
    let nodes: [Mount; 4] = Cluster::new(&s3, 4).start("--prefetch on");
    s3.take();
    nodes.iter().for_each(|node| drop(node.run("warm mnt --metadata-only").succeeds()));
    assert_eq!(s3.count(Verb::List), 1 + 11 + 3);
    read_together(&nodes, &small, 1);
    read_together(&nodes, &large, 2);
    let (fetched, total) = (s3.take_fetched_bytes_less_retries(&nodes), small.total_bytes() + large.total_bytes());
    assert!((total..=total * 105 / 100).contains(&fetched), "{fetched} of {total}");
    assert!(nodes.iter().all(|node| node.counter("peer_sent_bytes") > 0));
}

fn later_epochs_fetch_little(dataset: impl Fn(&S3) -> Dataset) {
    let s3 = S3::embedded();
    let dataset = dataset(&s3);
    let nodes: [Mount; 4] = Cluster::new(&s3, 4).start(&format!("--cache-size {}B", dataset.total_bytes() * 2 / 5));
    let epoch = |seed| {
        let order = dataset.order(seed);
        in_parallel(&[0, 1, 2, 3], |&rank| {
            order.iter().skip(rank).step_by(4).for_each(|&index| dataset.read(&nodes[rank], index))
        });
        s3.take_fetched_bytes()
    };
    epoch(1);
    let later = epoch(2) + epoch(3);
    assert!(later < 2 * dataset.total_bytes() / 20, "{later} in two epochs of {}", dataset.total_bytes());
    for node in &nodes {
        let allocated: u64 = node.cache_files().iter().map(|it| it.metadata().unwrap().blocks() * 512).sum();
        assert!(allocated as usize <= used_bytes(node) && used_bytes(node) <= dataset.total_bytes() * 2 / 5);
    }
}

#[test]
fn small_files_of_more_than_one_cache_stay_in_the_group() {
    later_epochs_fetch_little(|s3| Dataset::put(s3, "train", 1000, 64 * KIB));
}

#[test]
fn copies_in_a_file_of_several_stripes_give_way_to_owned_stripes() {
    a_file_is_trimmed(false);
}

#[test]
fn a_mapping_keeps_its_bytes_when_its_file_is_trimmed() {
    a_file_is_trimmed(true);
}

fn a_file_is_trimmed(is_mapped: bool) {
    let s3 = S3::embedded();
    let (shard, others) = (bytes(1, 160 * MIB), Dataset::put(&s3, "others", 60, MIB));
    s3.put("shard", shard.clone());
    let [a, b] = Cluster::new(&s3, 2).start("--cache-size 170MiB");
    assert_same(&a.read("shard"), &shard);
    // A block reaches its reader before the disk.
    eventually("all is stored", || a.status("shard")["cached_bytes"] == shard.len());
    let owned = shard.len() - b.counter("peer_sent_bytes");
    assert!((1..shard.len()).contains(&owned), "both own a part of it");
    eventually("it is closed", || a.counter("open_files") == 0);
    // SAFETY: nothing writes to the file, which is what this test checks.
    let mapping =
        is_mapped.then(|| unsafe { memmap2::Mmap::map(&std::fs::File::open(a.path("shard")).unwrap()) }.unwrap());
    let (file, inode) = (a.cache_files().remove(0), a.cache_files()[0].metadata().unwrap().ino());
    eventually("it is closed", || a.counter("open_files") == 0);
    others.epoch(&b, 1);
    assert_eq!(a.status("shard")["cached_bytes"], owned);
    assert!(file.metadata().unwrap().blocks() as usize * 512 < owned + MIB);
    assert_eq!(file.metadata().unwrap().ino() != inode, is_mapped, "it is copied only if it must be");
    mapping.iter().for_each(|mapping| assert_same(mapping, &shard));
    s3.take();
    assert_same(&b.read("shard"), &shard);
    assert_eq!(s3.take_fetched_bytes(), 0);
}

#[test]
fn cache_nodes_serve_a_consumer_that_gives_no_disk() {
    let s3 = S3::new();
    let (dataset, cluster) = (Dataset::put(&s3, "train", 60, 100 * KIB), Cluster::new(&s3, 3));
    let mut servers = [0, 1].map(|index| {
        let mut node = cluster.node(index);
        node.arguments.retain(|word| word != "mnt");
        node.is_cache_node = true;
        node.started()
    });
    let mut consumer = cluster.node(2).flags("--consumer --cache-size 0").started();
    dataset.epoch(&consumer, 1);
    consumer.remount();
    dataset.epoch(&consumer, 2);
    assert_eq!(s3.take_fetched_bytes(), dataset.total_bytes());
    assert_eq!((consumer.counter("downloaded_bytes"), used_bytes(&consumer)), (0, 0));
    assert!(!servers[0].is_mounted());
    servers[0].run("warm cache/train --group --check").succeeds();
    let text = consumer.run("status mnt --group").succeeds().out;
    assert!(text.contains("3 nodes") && text.contains("this node, consumer") && text.contains("slowest"), "{text}");
    servers[0].unmount();
    assert_eq!(health_of(&consumer, &cluster.addresses[0])["health"], "left");
}

#[test]
fn with_two_replicas_a_lost_node_costs_no_download() {
    let s3 = S3::new();
    let dataset = Dataset::put(&s3, "train", 90, 100 * KIB);
    let cluster = Cluster::new(&s3, 4);
    let mut owners: [Mount; 3] = cluster.start("--replicas 2");
    let reader = cluster.node(3).flags("--replicas 2 --consumer --cache-size 0").started();
    dataset.epoch(&reader, 1);
    eventually("each file has two copies", || {
        owners.iter().map(|it| it.counter("files_in_cache")).sum::<usize>() == 180
    });
    assert_eq!(s3.take_fetched_bytes(), dataset.total_bytes());
    owners[1].kill();
    dataset.epoch(&reader, 2);
    assert_eq!(s3.take_fetched_bytes(), 0);
}

#[test]
fn a_node_that_joins_takes_its_share_from_its_peers() {
    let s3 = S3::new();
    let (dataset, cluster) = (Dataset::put(&s3, "train", 300, 10 * KIB), Cluster::new(&s3, 4));
    let _owners: [Mount; 2] = cluster.start("");
    let reader = cluster.node(2).flags("--consumer --cache-size 0").started();
    dataset.epoch(&reader, 1);
    s3.take();
    let newcomer = cluster.node(3).started();
    dataset.epoch(&reader, 2);
    assert_eq!(s3.take_fetched_bytes(), 0);
    assert!((60..140).contains(&newcomer.counter("files_in_cache")), "{}", newcomer.counter("files_in_cache"));
}

#[test]
fn a_short_absence_moves_nothing_and_a_long_one_only_that_nodes_share() {
    let s3 = S3::new();
    let (dataset, cluster) = (Dataset::put(&s3, "train", 200, 60 * KIB), Cluster::new(&s3, 3));
    // Too small for all of it, so standing in could displace what it owns.
    let [mut absent, stays] = cluster.start("--cache-size 8500KiB");
    let reader = cluster.node(2).flags("--consumer --cache-size 0").started();
    dataset.epoch(&reader, 1);
    eventually("the reader holds no file", || reader.counter("open_files") == 0);
    let share = absent.counter("files_in_cache") * dataset.file_bytes;
    absent.kill();
    s3.take();
    dataset.epoch(&reader, 2);
    assert_eq!(s3.take_fetched_bytes(), share);
    absent.start();
    wait_until_all_are_up([&absent, &stays, &reader]);
    dataset.epoch(&reader, 3);
    assert_eq!(s3.take_fetched_bytes(), 0);

    let mut stays = stays.flags("--peer-grace 1s");
    stays.remount();
    absent.unmount();
    eventually("it is forgotten", || health_of(&stays, &cluster.addresses[0]).is_null());
    stays.run("warm mnt/train/class1 --group").succeeds();
}
