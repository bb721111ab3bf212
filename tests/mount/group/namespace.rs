//! One namespace: changes show on every node at once, and reach the bucket in the group's order.

use std::fs;

use super::save;
use crate::support::*;

fn pending(node: &Mount, path: &str) -> serde_json::Value {
    let uploads = node.run("uploads mnt --json").succeeds().json();
    uploads["uploads"].as_array().unwrap().iter().find(|it| it["path"] == path).cloned().unwrap_or_default()
}

fn hold_shards(s3: &S3) {
    s3.fail(|seen| (seen.writes() && seen.key.contains("new/shard")).then_some(Fault::Hold));
}

#[test]
fn shards_that_were_probed_for_are_visible_and_whole_once_fsynced() {
    let s3 = S3::new();
    s3.put("run/config", "{}");
    let nodes: [Mount; 2] = Cluster::new(&s3, 2).start("--negative-ttl 1h");
    let shard = |rank: usize| format!("run/step1/shard{rank}");
    for node in &nodes {
        assert_eq!(names(node.path("run")), ["config"]);
        assert!(!node.path(&shard(0)).exists());
    }
    fs::create_dir(nodes[1].path("run/step1")).unwrap();
    assert!(!nodes[1].path(&shard(0)).exists());
    in_parallel(&[0, 1], |&rank| save(&nodes[rank], &shard(rank), &bytes(rank as u64, 9 * MIB)).unwrap());
    for node in &nodes {
        assert_eq!(names(node.path("run/step1")), ["shard0", "shard1"]);
        (0..2).for_each(|rank| assert_same(&node.read(&shard(rank)), &bytes(rank as u64, 9 * MIB)));
    }
}

#[test]
fn overwrites_renames_and_deletes_show_on_peers_at_once() {
    let s3 = S3::new();
    for key in ["changed", "moved/a", "removed"] {
        s3.put(key, "old");
    }
    let [a, b] = Cluster::new(&s3, 2).start("--negative-ttl 1h");
    assert_eq!([b.read("changed"), b.read("moved/a"), b.read("removed")], [b"old"; 3]);
    assert_eq!(names(b.path("")), ["changed", "moved", "removed"]);
    a.shell("cd mnt; echo newer >changed; mv moved there; rm removed; mkdir empty; ln -s changed link").succeeds();
    a.sync();
    assert_eq!(names(b.path("")), ["changed", "empty", "link", "there"]);
    assert_eq!([b.read("link"), b.read("there/a")], [b"newer\n".to_vec(), b"old".to_vec()]);
    assert!(!b.path("removed").exists() && !b.path("moved/a").exists());
}

#[test]
fn a_node_that_was_away_hears_what_it_missed() {
    let s3 = S3::new();
    s3.put("file", "old");
    let [a, mut b] = Cluster::new(&s3, 2).start("");
    assert_eq!(b.read("file"), b"old");
    b.unmount();
    save(&a, "file", b"newer").unwrap();
    b.start();
    eventually("it shows", || b.read("file") == b"newer");
}

#[test]
fn a_marker_and_a_delete_wait_for_another_nodes_shard() {
    let s3 = S3::new();
    s3.put("old/shard", "old");
    let cluster = Cluster::new(&s3, 2);
    let [a, b] = cluster.start("");
    hold_shards(&s3);
    b.write("new/shard1", "from b");
    fs::remove_file(a.path("old/shard")).unwrap();
    a.write("new/.metadata", "whole");
    a.write("elsewhere/_SUCCESS", "");

    for path in ["new/.metadata", "old/shard"] {
        eventually("it waits for the shard", || {
            pending(&a, path)["waiting_for"] == format!("new/shard1 on {}", cluster.addresses[1])
        });
    }
    eventually("an unrelated marker goes", || s3.get("elsewhere/_SUCCESS").is_some());
    assert!(s3.get("new/.metadata").is_none() && s3.get("old/shard").is_some());
    s3.heal();
    a.sync();
    s3.assert_has("new/shard1", "from b");
    assert!(s3.get("new/.metadata").is_some() && s3.get("old/shard").is_none());
}

#[test]
fn markers_of_two_nodes_in_one_folder_do_not_wait_for_each_other() {
    let s3 = S3::new();
    let [a, b] = Cluster::new(&s3, 2).start("");
    s3.hold_writes();
    for (node, name) in [(&a, "_SUCCESS"), (&b, "latest")] {
        node.write(&format!("run/shard-of-{name}"), "1");
        node.write(&format!("run/{name}"), "2");
    }
    s3.heal();
    a.sync();
    b.sync();
    assert_eq!(s3.keys().iter().filter(|key| key.len() > "run/".len()).count(), 4);
}

#[test]
fn a_marker_goes_after_an_earlier_one_and_names_the_upload_that_is_stuck() {
    let s3 = S3::new();
    let [a, b] = Cluster::new(&s3, 2).start("");
    s3.fail(|seen| (seen.writes() && seen.key.ends_with("z-shard")).then_some(Fault::Error(403, "AccessDenied")));
    b.write("run/z-shard", "1");
    b.write("run/.metadata", "2");
    a.write("run/_SUCCESS", "");
    a.run("sync mnt").exits(1, &["run/_SUCCESS", "run/z-shard", "AccessDenied"]);
    s3.fail(|seen| (seen.writes() && seen.key.ends_with(".metadata")).then_some(Fault::Hold));
    b.run("sync mnt/run/z-shard").succeeds();
    eventually("it waits for the marker", || {
        pending(&a, "run/_SUCCESS")["waiting_for"].to_string().contains("run/.metadata on")
    });
    s3.heal();
    a.sync();
}

#[test]
fn after_a_restart_only_a_lost_writer_that_is_still_listed_holds_markers_back() {
    let s3 = S3::new();
    let [mut a, mut b] = Cluster::new(&s3, 2).start("");
    hold_shards(&s3);
    b.write("new/shard1", "from b");
    a.unmount();
    b.kill();
    let listed = a.variables.clone();
    a.set("TIERFS_PEERS", "");
    a.start();
    save(&a, "new/_SUCCESS", b"").unwrap();
    a.variables = listed;
    a.remount();
    assert_eq!(errno(save(&a, "new/.metadata", b"")), libc::EIO);
}

#[test]
fn an_unreachable_member_holds_a_marker_back_until_it_returns() {
    let s3 = S3::new();
    let cluster = Cluster::new(&s3, 2);
    let [mut a, mut b] = cluster.start("");
    hold_shards(&s3);
    b.write("new/shard1", "from b");
    eventually("it is closed", || b.counter("open_files") == 0);
    b.kill();
    assert_eq!(errno(save(&a, "new/.metadata", b"whole")), libc::EIO);
    // Its own crash must not make it forget whom it is waiting for.
    a.kill();
    a.start();
    a.run("sync mnt").exits(1, &["new/.metadata", "is held", &cluster.addresses[1], "tierfs release"]);
    assert_eq!(a.glance()["held_uploads"], 1);
    assert!(s3.get("new/.metadata").is_none());
    s3.heal();
    b.start();
    eventually("the marker goes", || s3.get("new/.metadata").is_some());
    s3.assert_has("new/shard1", "from b");
}

#[test]
fn only_a_lost_writer_holds_things_back_and_an_operator_can_release_it() {
    let s3 = S3::new();
    let cluster = Cluster::new(&s3, 5);
    let [a, b, mut lost, mut left] = cluster.start("");
    let mut read_only = cluster.node(4).flags("--read-only").started();
    read_only.kill();
    left.unmount();
    save(&a, "first/_SUCCESS", b"").unwrap();
    hold_shards(&s3);
    lost.write("second/new/shard", "lost");
    lost.kill();
    b.write("second/_SUCCESS", "");
    eventually("it is held", || pending(&b, "second/_SUCCESS")["state"] == "held");
    eventually("the loss is seen", || health_of(&a, &cluster.addresses[2])["health"] == "unreachable");
    a.run(&format!("release mnt {}", cluster.addresses[2])).succeeds();
    eventually("it goes", || s3.get("second/_SUCCESS").is_some());
}
