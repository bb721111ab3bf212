//! Several nodes write in one folder, and one of them renames or removes it.

use std::sync::Arc;

use super::*;

fn two_mounts(s3: &S3) -> [Mount; 2] {
    [Mount::new(s3, ""), Mount::new(s3, "")]
}

fn two_nodes_of_a_group(s3: &S3) -> [Mount; 2] {
    Cluster::new(s3, 2).start("")
}

/// Each node saves its own shard of step 1.
fn fsync_shards(nodes: &[Mount; 2], folder: &str) {
    for (rank, node) in nodes.iter().enumerate() {
        write_and_fsync(node, &format!("{folder}/shard{rank}"), SHARDED.shard_content(1, rank));
    }
}

#[test]
fn a_folder_rename_takes_the_other_nodes_fsynced_shard() {
    let s3 = Arc::new(S3::new());
    let observer = Observer::start(&s3, |objects| SHARDED.check_whole(objects));
    let nodes = two_mounts(&s3);
    fsync_shards(&nodes, "ck.tmp");
    let [a, _b] = nodes;
    write_and_fsync(&a, "ck.tmp/.metadata", SHARDED.marker_content(1));

    fs::rename(a.path("ck.tmp"), a.path("ck")).unwrap();
    a.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 1));
    assert_eq!(names(a.path("")), ["ck"]);
    assert_eq!(a.read("ck/shard1"), SHARDED.shard_content(1, 1));
}

#[test]
fn in_a_group_a_folder_rename_takes_a_shard_that_was_only_closed() {
    let s3 = Arc::new(S3::new());
    let observer = Observer::start(&s3, |objects| SHARDED.check_whole(objects));
    let [a, b] = two_nodes_of_a_group(&s3);
    a.write("ck.tmp/shard0", SHARDED.shard_content(1, 0));
    b.write("ck.tmp/shard1", SHARDED.shard_content(1, 1));
    a.write("ck.tmp/.metadata", SHARDED.marker_content(1));

    fs::rename(a.path("ck.tmp"), a.path("ck")).unwrap();
    a.sync();
    b.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 1));
    assert_eq!(b.read("ck/shard1"), SHARDED.shard_content(1, 1));
}

#[test]
fn removing_a_tree_removes_the_other_nodes_shard() {
    let s3 = S3::new();
    let nodes = two_mounts(&s3);
    fsync_shards(&nodes, "ck");
    let [a, _b] = nodes;

    a.shell("rm -r mnt/ck").succeeds();
    a.sync();
    assert_eq!(s3.keys(), [""; 0]);
    assert_eq!(names(a.path("")), [""; 0]);
}

/// One node clears the folder for the next save, and the other's shard arrives before the deletes do.
fn clear_the_folder_while_the_other_node_saves(start: fn(&S3) -> [Mount; 2], new_shard: &[u8]) {
    let s3 = S3::new();
    let nodes = start(&s3);
    fsync_shards(&nodes, "ck");
    let [a, b] = nodes;
    a.run("refresh mnt").succeeds();
    assert_eq!(names(a.path("ck")), ["shard0", "shard1"]);

    refuse_deletes(&s3);
    a.shell("rm -r mnt/ck; mkdir mnt/ck").succeeds();
    write_and_fsync(&b, "ck/shard1", new_shard);
    s3.heal();
    a.sync();
    b.sync();
    assert_objects(&s3, [("ck/shard1", new_shard)]);
    assert_eq!(a.read("ck/shard1"), new_shard);
}

#[test]
fn a_late_delete_spares_the_other_nodes_new_shard() {
    clear_the_folder_while_the_other_node_saves(two_mounts, &SHARDED.shard_content(2, 1));
}

#[test]
fn in_a_group_a_late_delete_spares_the_other_nodes_new_shard() {
    clear_the_folder_while_the_other_node_saves(two_nodes_of_a_group, &SHARDED.shard_content(2, 1));
}

/// As with frozen weights. The ETag is then the same, so it cannot tell the two objects apart.
#[test]
fn a_late_delete_spares_a_new_shard_that_has_the_bytes_of_the_old_one() {
    clear_the_folder_while_the_other_node_saves(two_mounts, &SHARDED.shard_content(1, 1));
}
