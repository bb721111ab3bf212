//! A group that mixes this release with one of peer protocol 1. `scripts/upgrade` builds that, and runs these tests.

use std::fs;

use super::{read_together, save};
use crate::support::*;

fn of_protocol_1(mut node: Mount) -> Mount {
    node.binary = std::env::var_os("TIERFS_TEST_PROTOCOL_1").expect("run this through scripts/upgrade").into();
    node
}

fn mixed(cluster: &Cluster) -> [Mount; 3] {
    let nodes = [of_protocol_1(cluster.node(0)), cluster.node(1), cluster.node(2)].map(Mount::started);
    wait_until_all_are_up(&nodes);
    nodes
}

#[test]
fn a_mixed_group_takes_one_copy_and_shows_what_has_been_synced() {
    let s3 = S3::embedded();
    let dataset = Dataset::put(&s3, "train", 40, 600 * KIB);
    let nodes = mixed(&Cluster::new(&s3, 3));
    read_together(&nodes, &dataset, 1);
    assert_eq!(s3.take_fetched_bytes(), dataset.total_bytes());
    assert!(nodes.iter().all(|node| node.counter("peer_sent_bytes") > 0));
    for (turn, writer) in nodes.iter().cycle().take(6).enumerate() {
        save(writer, "shared", turn.to_string().as_bytes()).unwrap();
        for reader in &nodes {
            eventually("the writer has let go of it", || writer.glance()["pending_uploads"] == 0);
            assert_eq!(reader.read("shared"), turn.to_string().as_bytes());
        }
    }
}

#[test]
fn no_marker_overtakes_a_shard_in_either_direction() {
    let s3 = S3::embedded();
    let [old, new, _other] = mixed(&Cluster::new(&s3, 3));
    for (folder, writer, marker) in [("first", &old, &new), ("second", &new, &old)] {
        s3.fail(|seen| (seen.writes() && seen.key.ends_with("shard")).then_some(Fault::Hold));
        writer.write(&format!("{folder}/shard"), "1");
        marker.write(&format!("{folder}/_SUCCESS"), "");
        let waits_for = || marker.upload(&format!("{folder}/_SUCCESS"))["waiting_for"].to_string();
        eventually("it waits for the shard", || waits_for().contains("shard on"));
        s3.heal();
        marker.sync();
        s3.assert_has(&format!("{folder}/shard"), "1");
    }
}

#[test]
fn a_lost_node_of_protocol_1_may_have_had_files_anywhere_until_it_is_upgraded() {
    let s3 = S3::embedded();
    let [mut old, new, _other] = mixed(&Cluster::new(&s3, 3));
    old.kill();
    assert_eq!(errno(save(&new, "first/_SUCCESS", b"")), libc::EIO);
    old.binary = new.binary.clone();
    old.start();
    new.sync();
    old.kill();
    save(&new, "second/_SUCCESS", b"").unwrap();
    assert!(fs::exists(new.path("first/_SUCCESS")).unwrap());
}
