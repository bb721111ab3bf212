//! Nodes that are lost during a checkpoint, with no operator to help.

use std::fs;

use super::save;
use crate::support::*;

on_etcd_and_on_peers!(
    nodes_that_have_only_read_or_have_drained_hold_nothing_back,
    a_lost_writers_checkpoint_is_called_off_and_the_previous_one_stays,
    a_new_node_at_a_lost_writers_address_does_not_answer_for_it,
);

fn put_previous_checkpoint(s3: &S3) {
    s3.put("run/old/shard", "old");
    s3.put("run/old/.metadata", "whole");
}

fn nodes_that_have_only_read_or_have_drained_hold_nothing_back(discovery: Discovery) {
    let s3 = S3::embedded();
    put_previous_checkpoint(&s3);
    let cluster = Cluster::found_by(discovery, &s3, 4);
    let [a, b, mut reader, mut drained] = cluster.start("");
    reader.read("run/old/shard");
    drained.write("run/config", "{}");
    drained.sync();
    reader.kill();
    drained.kill();
    save(&a, "run/new.tmp/shard0", b"a").unwrap();
    save(&b, "run/new.tmp/shard1", b"b").unwrap();
    save(&a, "run/new.tmp/.metadata", b"whole").unwrap();
    a.shell("cd mnt/run; mv new.tmp new; rm -r old").succeeds();
    a.sync();
    assert_eq!(s3.keys(), ["run/config", "run/new/.metadata", "run/new/shard0", "run/new/shard1"]);
}

/// Each node in turn is the first to write, and so the folder's coordinator.
fn a_lost_writers_checkpoint_is_called_off_and_the_previous_one_stays(discovery: Discovery) {
    for is_coordinator_lost in [false, true] {
        let s3 = S3::embedded();
        put_previous_checkpoint(&s3);
        let cluster = Cluster::found_by(discovery, &s3, 3);
        let [a, mut lost, other] = cluster.start("--peer-grace 10s");
        s3.fail(|seen| (seen.writes() && seen.key.contains("/shard-")).then_some(Fault::Hold));
        let [first, second] = if is_coordinator_lost { [&lost, &a] } else { [&a, &lost] };
        first.write("run/new/shard-first", "1");
        second.write("run/new/shard-second", "2");
        // The lost node has a marker of its own, above the checkpoint.
        lost.write("run/latest", "new");
        a.write("run/new/.metadata", "whole");
        other.shell("rm -r mnt/run/old").succeeds();
        eventually("its files are closed", || lost.counter("open_files") == 0);
        lost.kill();
        s3.heal();

        eventually("it is called off", || a.counter("called_off_checkpoints") == 1);
        let marker = a.upload("run/new/.metadata");
        assert_eq!(marker["state"], "interrupted");
        assert!(marker["reason"].as_str().unwrap().contains(&format!("called off, because {}", cluster.addresses[1])));
        eventually("the removal is undone", || other.glance()["pending_uploads"] == 0);
        for node in [&other, &a] {
            node.sync();
            assert_eq!(node.read("run/old/.metadata"), b"whole");
            assert!(!node.path("run/new/.metadata").exists());
        }
        save(&other, "run/next/.metadata", b"whole").unwrap();

        lost.start();
        eventually("it calls its own marker off", || lost.counter("called_off_checkpoints") == 1);
        lost.sync();
        let shards = ["run/new/shard-first", "run/new/shard-second"];
        assert_eq!(s3.keys(), [&shards[..], &["run/next/.metadata", "run/old/.metadata", "run/old/shard"]].concat());
        a.run("uploads mnt/run/new/.metadata retry").succeeds();
        a.sync();
        s3.assert_has("run/new/.metadata", "whole");
    }
}

/// As when a spot machine is replaced by one with the same address and an empty disk.
fn a_new_node_at_a_lost_writers_address_does_not_answer_for_it(discovery: Discovery) {
    let s3 = S3::embedded();
    let cluster = Cluster::found_by(discovery, &s3, 3);
    let [a, mut lost, _other] = cluster.start("--peer-grace 25s");
    s3.fail(|seen| (seen.writes() && seen.key.ends_with("/shard1")).then_some(Fault::Hold));
    a.write("run/shard0", "0");
    lost.write("run/shard1", "1");
    lost.kill();
    let _replacement = cluster.node(1).started();
    a.write("run/.metadata", "whole");
    eventually("the marker is called off", || {
        assert_eq!(s3.get("run/.metadata"), None, "the marker has gone without a shard");
        a.counter("called_off_checkpoints") == 1
    });
}

#[test]
fn a_lost_nodes_unsent_file_cannot_be_read_and_can_be_replaced() {
    let s3 = S3::embedded();
    let [a, mut lost, _other] = Cluster::new(&s3, 3).start("");
    s3.hold_writes();
    a.write("run/first", "a");
    lost.write("run/shard", "lost");
    lost.kill();
    assert_eq!(errno(fs::read(a.path("run/shard"))), libc::EIO);
    assert!(a.log().contains("run/shard is not in the store yet"), "{}", a.log());
    a.write("run/shard", "again");
    assert_eq!(a.read("run/shard"), b"again");
}

#[test]
fn a_node_that_is_cut_off_from_its_group_closes_a_file_only_once_it_is_stored() {
    let (s3, network) = (S3::embedded(), Network::new(3));
    for folder in ["run", "other"] {
        s3.put(&format!("{folder}/config"), "{}");
    }
    let [a, _b, cut_off] = &network.start_group(&s3, "--peer-timeout 2s");
    network.connect(2, false);
    cut_off.write("run/shard2", "2");
    s3.assert_has("run/shard2", "2");
    a.write("run/_SUCCESS", "");
    eventually("the others go on", || s3.get("run/_SUCCESS").is_some());
    // The others could have announced files that it knows nothing of, and could make the same names.
    assert_eq!(errno(save(cut_off, "other/_SUCCESS", b"")), libc::EIO);
    assert_eq!(errno(fs::create_dir(cut_off.path("claimed"))), libc::EIO);
    assert!(cut_off.log().contains("cannot make claimed: this node reaches no majority"), "{}", cut_off.log());
    fs::create_dir(a.path("claimed")).unwrap();
    network.connect(2, true);
    eventually("it goes on too", || s3.get("other/_SUCCESS").is_some());
    eventually("each hears of the other", || names(a.path("run")) == ["_SUCCESS", "config", "shard2"]);
}

/// It never hears of the shard, and the members' graces end one after the other.
#[test]
fn a_cut_off_node_calls_its_marker_off_when_it_has_written_off_the_majority() {
    let (s3, network) = (S3::embedded(), Network::new(3));
    s3.put("run/config", "{}");
    let mut nodes = network.start_group(&s3, "--peer-timeout 2s --peer-grace 30s");
    nodes[0].unmount();
    nodes[0].set("TIERFS_READ_ONLY", "true");
    nodes[0].start();
    wait_until_all_are_up(&nodes);
    let [_reader, writer, cut_off] = &nodes;
    network.connect(0, false);
    eventually("it misses the reader", || cut_off.glance()["group"]["unreachable"] == 1);
    network.connect(2, false);
    network.connect(0, true);
    eventually("the others are a majority", || health_of(writer, &format!("{}:7420", network.ip(0)))["health"] == "up");
    s3.fail(|seen| (seen.writes() && seen.key.ends_with("shard")).then_some(Fault::Hold));
    writer.write("run/shard", "unsent");
    cut_off.write("run/_SUCCESS", "");
    eventually("it is called off", || cut_off.counter("called_off_checkpoints") == 1);
    assert_eq!(s3.keys(), ["run/config"]);
}
