//! Peers that die, stop, lie or are cut off while reads go on.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use rustix::process::Signal;

use crate::support::*;

fn a_read_outlives_its_peer(signal: Signal) {
    let (s3, content) = (S3::new(), bytes(1, 80 * MIB));
    s3.put("shard", content.clone());
    let cluster = Cluster::new(&s3, 2);
    let owner = cluster.node(0).started();
    owner.run("warm mnt").succeeds();
    let reader = cluster.node(1).flags("--consumer --peer-timeout 2s --memory 128MiB --cache-size 0").started();
    let (mut file, mut read) = (File::open(reader.path("shard")).unwrap(), vec![0; 3 * MIB]);
    s3.take();
    file.read_exact(&mut read).unwrap();
    assert_eq!(s3.take_fetched_bytes(), 0);
    owner.signal(signal);
    file.read_to_end(&mut read).unwrap();
    assert_same(&read, &content);
    assert!(s3.take_fetched_bytes() > 0);
    assert_eq!(health_of(&reader, &cluster.addresses[0])["health"], "unreachable");
}

#[test]
fn a_read_finishes_when_its_peer_is_killed() {
    a_read_outlives_its_peer(Signal::KILL);
}

#[test]
fn a_read_finishes_when_its_peer_is_paused() {
    a_read_outlives_its_peer(Signal::STOP);
}

#[test]
fn an_owner_that_waits_for_a_slow_store_is_not_taken_for_dead() {
    let s3 = S3::embedded();
    s3.put("file", "slow");
    let cluster = Cluster::new(&s3, 2);
    let (_owner, reader) = (cluster.node(0).started(), cluster.node(1).flags("--consumer --peer-timeout 1s").started());
    let mut asked = None;
    s3.fail(move |seen| {
        (seen.verb == Verb::Get && asked.get_or_insert_with(std::time::Instant::now).elapsed().as_millis() < 1700)
            .then_some(Fault::Hold)
    });
    assert_eq!(reader.read("file"), b"slow");
    assert_eq!(reader.counter("get_requests"), 0);
}

#[test]
fn a_peer_that_sends_damaged_blocks_is_bypassed_and_reported() {
    let s3 = S3::new();
    let (dataset, cluster) = (Dataset::put(&s3, "train", 40, 30 * KIB), Cluster::new(&s3, 2));
    let _liar = cluster.node(0).variable("FAILPOINTS", "peer-damages-blocks=return").started();
    let reader = cluster.node(1).flags("--consumer").started();
    (0..dataset.files).for_each(|index| dataset.read(&reader, index));
    assert_eq!(reader.counter("peer_damaged_blocks"), 1);
    assert_eq!(health_of(&reader, &cluster.addresses[0])["health"], "bypassed");
    assert!(reader.run("status mnt").succeeds().out.contains("1 BYPASSED"));
}

#[test]
fn damage_on_an_owners_disk_is_caught_by_the_reader_and_mended_by_the_owner() {
    let s3 = S3::new();
    s3.put("file", bytes(1, MIB));
    let cluster = Cluster::new(&s3, 2);
    let (owner, reader) = (cluster.node(0).started(), cluster.node(1).flags("--consumer").started());
    owner.read("file");
    File::options().write(true).open(&owner.cache_files()[0]).unwrap().write_all_at(b"rot", 99).unwrap();
    assert_same(&reader.read("file"), &bytes(1, MIB));
    eventually("the owner has dropped it", || owner.counter("damaged_blocks") == 1);
}

#[test]
fn reads_go_on_across_networks_through_kills_pauses_partitions_and_no_etcd() {
    let (s3, network) = (S3::embedded(), Network::new(4));
    let dataset = Dataset::put(&s3, "train", 60, 300 * KIB);
    let mut etcd = Etcd::new(&network.ip(3), Some(&network.namespace(3)), "");
    let node = |host| {
        s3.appear_in(&network.namespace(host));
        let mut node = Cluster::new(&s3, 1).node(0).variable("TIERFS_PEERS", "").variable("TIERFS_LISTEN", "");
        node.network = Some(network.namespace(host));
        node.flags(&format!("--etcd {} --peer-timeout 750ms --passthrough off", etcd.url))
    };
    let (reader, mut victim, other) =
        (node(0).flags("--consumer --cache-size 0").started(), node(1).started(), node(2).started());
    wait_until_all_are_up([&reader, &victim, &other]);
    let (epochs, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| {
            let started = std::time::Instant::now();
            while !is_over.load(SeqCst) && started.elapsed().as_secs() < 300 {
                for index in dataset.order(epochs.fetch_add(1, SeqCst) as u64) {
                    dataset.read(&reader, index);
                    rustix::fs::fadvise(
                        File::open(reader.path(&dataset.key(index))).unwrap(),
                        0,
                        None,
                        rustix::fs::Advice::DontNeed,
                    )
                    .unwrap();
                }
            }
        });
        let settle = |health: &str| {
            eventually(health, || health_of(&reader, &format!("{}:7420", network.ip(1)))["health"] == health);
            let until = epochs.load(SeqCst) + 2;
            eventually("a whole epoch is read", || reading.is_finished() || epochs.load(SeqCst) >= until);
        };
        victim.signal(Signal::STOP);
        settle("unreachable");
        victim.signal(Signal::CONT);
        settle("up");
        network.connect(1, false);
        settle("unreachable");
        network.connect(1, true);
        settle("up");
        network.connect(0, false);
        settle("unreachable");
        network.connect(0, true);
        settle("up");
        etcd.stop();
        victim.kill();
        settle("unreachable");
        victim.start();
        settle("up");
        is_over.store(true, SeqCst);
    });
    assert!(victim.counter("peer_sent_bytes") > 0, "it serves again, with no etcd");
}

#[test]
fn a_page_that_claims_to_reach_past_the_last_name_is_not_believed() {
    let s3 = S3::embedded();
    let (dataset, cluster) = (Dataset::put(&s3, "train", 20, KIB), Cluster::new(&s3, 2));
    let liar = cluster.node(0).variable("FAILPOINTS", "peer-overshoots-page=return").started();
    let reader = cluster.node(1).started();
    wait_until_all_are_up([&liar, &reader]);
    assert_eq!(files_below(&reader.path("train")).len(), dataset.files);
    assert_eq!(reader.counter("peer_listing_pages"), 0);
}
