//! Close-to-open: what has returned on one node shows on every other, with no fsync and before the upload.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::Barrier;

use rustix::process::Signal;

use crate::support::*;

on_etcd_and_on_peers!(
    a_closed_file_shows_at_once_and_is_read_once_it_is_stored,
    new_removed_and_renamed_names_show_before_the_store_has_them,
    the_rename_of_a_folder_takes_every_nodes_changes_along,
    of_the_nodes_that_make_a_name_at_once_one_wins,
);

/// With these, nothing that a node has cached expires by itself.
const LONG_TTLS: &str = "--negative-ttl 1h --metadata-ttl 1h";

fn a_closed_file_shows_at_once_and_is_read_once_it_is_stored(discovery: Discovery) {
    let s3 = S3::embedded();
    s3.put("run/old", "old");
    let cluster = Cluster::found_by(discovery, &s3, 2);
    let [a, b] = cluster.start(LONG_TTLS);
    assert_eq!(b.read("run/old"), b"old");
    assert!(!b.path("run/new").exists());
    s3.hold_writes();
    a.write("run/old", "overwritten");
    a.write("run/new", bytes(1, 9 * MIB));
    let sizes = ["run/old", "run/new"].map(|path| b.path(path).metadata().unwrap().len() as usize);
    assert_eq!(sizes, ["overwritten".len(), 9 * MIB]);
    assert_eq!(names(b.path("run")), ["new", "old"]);
    s3.heal();
    assert_eq!(b.read("run/old"), b"overwritten");
    assert_same(&b.read("run/new"), &bytes(1, 9 * MIB));

    let mut expected = String::from("overwritten");
    for turn in 0..10 {
        let [writer, reader] = if turn % 2 == 0 { [&b, &a] } else { [&a, &b] };
        writer.shell(&format!("printf {turn} >> mnt/run/old")).succeeds();
        expected += &turn.to_string();
        assert_eq!(reader.read("run/old"), expected.as_bytes());
    }
    for node in [&a, &b] {
        node.sync();
    }
    s3.assert_has("run/old", expected);
}

fn new_removed_and_renamed_names_show_before_the_store_has_them(discovery: Discovery) {
    let s3 = S3::embedded();
    for key in ["moved/inner/file", "removed", "emptied/file"] {
        s3.put(key, "old");
    }
    let cluster = Cluster::found_by(discovery, &s3, 2);
    let [a, b] = cluster.start(LONG_TTLS);
    b.shell("find mnt -type f -exec cat {} +").succeeds();
    s3.hold_writes();
    a.shell("cd mnt; mkdir made; mv moved there; rm removed; rm -r emptied; ln -s there link").succeeds();
    for gone in ["moved", "moved/inner/file", "removed", "emptied"] {
        assert!(!b.path(gone).exists(), "{gone}");
    }
    assert_eq!(names(b.path("")), ["link", "made", "there"]);
    assert_eq!(names(b.path("there/inner")), ["file"]);
    let inode = b.path("made").metadata().unwrap().ino();
    b.write("made/from-b", "b");
    assert_eq!(names(a.path("made")), ["from-b"]);
    s3.heal();
    assert_eq!(b.read("link/inner/file"), b"old");
    b.write("removed", "again");
    for node in [&a, &b] {
        node.sync();
    }
    assert_eq!([a.read("removed"), a.read("made/from-b")], [b"again".to_vec(), b"b".to_vec()]);
    assert_eq!(b.path("made").metadata().unwrap().ino(), inode, "a working folder would be lost");
}

fn the_rename_of_a_folder_takes_every_nodes_changes_along(discovery: Discovery) {
    let s3 = S3::embedded();
    s3.put("ck.tmp/leftover", "old");
    let cluster = Cluster::found_by(discovery, &s3, 2);
    let [a, b] = cluster.start(LONG_TTLS);
    a.write("ck.tmp/shard0", "a");
    b.write("ck.tmp/shard1", "b");
    fs::remove_file(b.path("ck.tmp/leftover")).unwrap();
    fs::rename(a.path("ck.tmp"), a.path("ck")).unwrap();
    for node in [&a, &b] {
        assert_eq!(names(node.path("")), ["ck"]);
        assert_eq!(names(node.path("ck")), ["shard0", "shard1"]);
        assert_eq!([node.read("ck/shard0"), node.read("ck/shard1")], [b"a", b"b"]);
    }
    a.sync();
    assert_eq!(s3.keys(), ["ck/shard0", "ck/shard1"]);
}

fn of_the_nodes_that_make_a_name_at_once_one_wins(discovery: Discovery) {
    let s3 = S3::embedded();
    let cluster = Cluster::found_by(discovery, &s3, 3);
    let nodes: [Mount; 3] = cluster.start(LONG_TTLS);
    let start = Barrier::new(nodes.len());
    let at_once = |call: &(dyn Fn(&Mount) -> std::io::Result<()> + Sync)| {
        let outcomes = parking_lot::Mutex::new(Vec::new());
        in_parallel(&nodes, |node| {
            start.wait();
            let outcome = call(node).map_err(|error| error.raw_os_error().unwrap());
            outcomes.lock().push(outcome);
        });
        let mut outcomes = outcomes.into_inner();
        outcomes.sort();
        outcomes
    };
    let one_wins = [Ok(()), Err(libc::EEXIST), Err(libc::EEXIST)];
    for round in 0..10 {
        assert_eq!(at_once(&|node| fs::create_dir(node.path(&format!("{round}")))), one_wins);
        let path = |node: &Mount, name| node.path(&format!("{round}/{name}"));
        assert_eq!(at_once(&|node| File::create_new(path(node, "exclusive")).map(drop)), one_wins);
        let poll = |node: &Mount| (0..3).try_for_each(|_| File::create(path(node, "shared.lock")).map(drop));
        assert_eq!(at_once(&poll), [Ok(()); 3]);
        fs::write(path(&nodes[0], "job"), "work").unwrap();
        let claim =
            |node: &Mount| fs::rename(path(node, "job"), node.path(&format!("{round}/job-{}", fastrand::u64(..))));
        assert_eq!(at_once(&claim), [Ok(()), Err(libc::ENOENT), Err(libc::ENOENT)]);
    }
    for node in &nodes {
        node.sync();
    }
}

/// As the ranks of a job do with the lock file of a model that one of them is downloading.
#[test]
fn programs_on_every_node_can_keep_opening_one_file_for_writing() {
    let s3 = S3::embedded();
    let cluster = Cluster::new(&s3, 3);
    // The delay comes between an open's lookup and its change, where others overtake it.
    let nodes =
        [0, 1, 2].map(|number| cluster.node(number).variable("FAILPOINTS", "change-begun=30%sleep(10)").started());
    wait_until_all_are_up(&nodes);
    let programs: Vec<&Mount> = nodes.iter().cycle().take(8).collect();
    for round in 0..25 {
        in_parallel(&programs, |node| {
            for _ in 0..4 {
                File::create(node.path(&format!("{round}.lock"))).unwrap();
            }
        });
    }
    for node in &nodes {
        eventually("the daemon's own opens have ended", || node.glance()["counters"]["open_files"] == 0);
        node.sync();
    }
    assert_eq!(s3.keys().len(), 25);
}

#[test]
fn a_file_and_a_link_that_replace_each_other_stay_in_view() {
    let s3 = S3::embedded();
    let [a, b] = Cluster::new(&s3, 2).start(LONG_TTLS);
    s3.put("run/target", "target");
    for (make, expected) in [("ln -s target new", "target"), ("printf file > new", "file")].repeat(2) {
        a.shell(&format!("cd mnt/run; {make}; mv new latest; $TIERFS sync .")).succeeds();
        assert_eq!(b.read("run/latest"), expected.as_bytes());
    }
}

#[test]
fn a_folder_whose_marker_only_a_peer_has_stored_is_removed_from_the_store() {
    let s3 = S3::embedded();
    let [a, b] = Cluster::new(&s3, 2).start(LONG_TTLS);
    for round in 0..5 {
        let folder = format!("folder-{round}");
        fs::create_dir(a.path(&folder)).unwrap();
        fs::set_permissions(b.path(&folder), PermissionsExt::from_mode(0o700)).unwrap();
        fs::remove_dir(a.path(&folder)).unwrap();

        // Unlike a chmod, this has the marker stored without the other node's mkdir being sent.
        let folder = format!("emptied-{round}");
        fs::create_dir(a.path(&folder)).unwrap();
        b.write(&format!("{folder}/file"), "");
        fs::remove_file(b.path(&format!("{folder}/file"))).unwrap();
        fs::remove_dir(a.path(&folder)).unwrap();
    }
    a.sync();
    b.sync();
    assert_eq!(s3.keys(), [""; 0]);
}

#[test]
fn a_peers_new_file_is_found_while_other_files_are_being_renamed() {
    let s3 = S3::embedded();
    let [a, b] = Cluster::new(&s3, 2).start(&format!("{LONG_TTLS} --fsync local"));
    b.write("other/0", "");
    s3.hold_writes();
    std::thread::scope(|scope| {
        let renaming = scope.spawn(|| {
            for turn in 0..300 {
                fs::rename(b.path(&format!("other/{turn}")), b.path(&format!("other/{}", turn + 1))).unwrap();
            }
        });
        for name in (0..300).map(|number| format!("run/{number}")).take_while(|_| !renaming.is_finished()) {
            a.write(&name, "new");
            assert!(b.path(&name).exists(), "{name}");
        }
    });
}

#[test]
fn an_open_sees_a_peers_change_before_the_kernel_has_been_told() {
    let s3 = S3::embedded();
    s3.put("run/status", "old");
    let cluster = Cluster::new(&s3, 2);
    let a = cluster.node(0).started();
    let b = cluster.node(1).variable("FAILPOINTS", "telling-kernel=1*sleep(5000)").started();
    wait_until_all_are_up([&a, &b]);
    assert_eq!(b.read("run/status"), b"old");
    a.write("run/status", "new");
    assert_eq!(b.read("run/status"), b"new");
}

#[test]
fn a_change_to_a_peers_new_folder_follows_the_delete_of_the_file_that_it_replaces() {
    let s3 = S3::embedded();
    s3.put("name", "file");
    let [a, b] = Cluster::new(&s3, 2).start(LONG_TTLS);
    a.shell("rm mnt/name; mkdir mnt/name").succeeds();
    b.shell("chmod 700 mnt/name; $TIERFS sync mnt").succeeds();
    assert_eq!([s3.markers(), s3.keys()].concat(), ["name/"]);
}

#[test]
fn a_folder_stays_when_its_last_files_are_removed_by_two_nodes() {
    let s3 = S3::embedded();
    s3.put("run/first", "1");
    let [a, b] = Cluster::new(&s3, 2).start(LONG_TTLS);
    s3.fail(|seen| (seen.verb == Verb::Delete && seen.key == "run/first").then_some(Fault::Hold));
    a.shell("rm mnt/run/first; echo 2 > mnt/run/second; $TIERFS sync mnt/run/second").succeeds();
    b.shell("rm mnt/run/second").succeeds();
    eventually("the folder has a marker", || s3.get("run/").is_some());
    s3.heal();
    a.sync();
    b.sync();
    assert_eq!([s3.markers(), s3.keys()].concat(), ["run/"]);
}

#[test]
fn a_file_that_is_still_open_on_another_node_is_empty_and_cannot_be_removed() {
    let s3 = S3::embedded();
    let [a, b] = Cluster::new(&s3, 2).start(LONG_TTLS);
    fs::create_dir(a.path("run")).unwrap();
    let mut file = File::create(a.path("run/growing")).unwrap();
    file.write_all(b"half").unwrap();
    assert_eq!(b.read("run/growing"), b"");
    assert_eq!(errno(fs::remove_file(b.path("run/growing"))), libc::EBUSY);
    assert_eq!(errno(fs::remove_dir(b.path("run"))), libc::ENOTEMPTY);
    drop(file);
    assert_eq!(b.read("run/growing"), b"half");
}

#[test]
fn a_node_sees_a_peers_change_to_a_name_that_it_has_just_made_or_moved_to() {
    let s3 = S3::embedded();
    s3.put("quiet/old", "old");
    let [a, b] = Cluster::new(&s3, 2).start(LONG_TTLS);
    assert_eq!(a.read("quiet/old"), b"old");
    fs::rename(a.path("quiet/old"), a.path("quiet/moved")).unwrap();
    b.write("quiet/moved", "from b");
    assert_eq!(a.read("quiet/moved"), b"from b");
    for round in 0..5 {
        let [overwritten, removed] = ["overwritten", "removed"].map(|name| format!("{name}-{round}"));
        a.write(&overwritten, "from a");
        b.write(&overwritten, "from b");
        assert_eq!(a.read(&overwritten), b"from b");
        a.write(&removed, "from a");
        fs::remove_file(b.path(&removed)).unwrap();
        assert_eq!(errno(fs::read(a.path(&removed))), libc::ENOENT);
    }
}

#[test]
fn edits_that_save_by_a_rename_are_all_kept_when_nodes_take_turns() {
    let s3 = S3::embedded();
    let nodes: [Mount; 2] = Cluster::new(&s3, 2).start(LONG_TTLS);
    nodes[0].write("notes", "0\n");
    for turn in 1..=6 {
        nodes[turn % 2].shell(&format!("sed -i '$a {turn}' mnt/notes")).succeeds();
    }
    nodes.iter().for_each(Mount::sync);
    s3.assert_has("notes", "0\n1\n2\n3\n4\n5\n6\n");
}

#[test]
fn a_reader_of_a_file_that_its_node_has_written_does_not_hide_another_nodes_change() {
    let s3 = S3::embedded();
    let [a, b] = Cluster::new(&s3, 2).start(LONG_TTLS);
    a.write("file", "first");
    let reader = File::open(a.path("file")).unwrap();
    b.write("file", "second");
    assert_eq!(a.read("file"), b"second");
    assert_eq!(std::io::read_to_string(reader).unwrap(), "first");
}

#[test]
fn folders_that_nobody_writes_in_are_read_with_no_call_to_the_writer() {
    let s3 = S3::embedded();
    let dataset = Dataset::put(&s3, "train", 30, KIB);
    let cluster = Cluster::new(&s3, 2);
    let writer = cluster.node(0).flags("--consumer").started();
    let reader = cluster.node(1).started();
    wait_until_all_are_up([&writer, &reader]);
    s3.hold_writes();
    writer.write("being-written", "");
    assert_eq!(names(reader.path("")), ["being-written", "train"]);
    assert!(reader.path("train").is_dir());
    writer.signal(Signal::STOP);
    dataset.epoch(&reader, 1);
    let unreachable = reader.glance()["group"]["unreachable"].clone();
    writer.signal(Signal::CONT);
    assert_eq!(unreachable, 0, "a call to it would have returned only when it counted as lost");
}

#[test]
fn unsent_changes_stay_in_view_when_a_daemon_is_replaced() {
    let s3 = S3::embedded();
    let nodes: [Mount; 3] = Cluster::new(&s3, 3).start(LONG_TTLS);
    s3.hold_writes();
    nodes[0].write("run/first", "1");
    nodes[1].write("run/second", "2");
    for crashed in &nodes {
        crashed.crash();
        for node in &nodes {
            assert_eq!(names(node.path("run")), ["first", "second"]);
        }
    }
    s3.heal();
    assert_eq!([nodes[2].read("run/first"), nodes[2].read("run/second")], [b"1", b"2"]);
}

#[test]
fn a_warm_up_finds_what_another_node_has_just_stored() {
    let s3 = S3::embedded();
    s3.put("set/old", "old");
    let [a, b] = Cluster::new(&s3, 2).start(LONG_TTLS);
    assert_eq!(names(b.path("set")), ["old"]);
    // It keeps the folder's term from ending, and the other node from being told of the upload.
    let _still_open = File::create(a.path("set/open")).unwrap();
    a.write("set/new", "new");
    a.run("sync mnt/set/new").succeeds();
    assert_eq!(b.run("warm mnt/set --json").succeeds().json()["done_files"], 2);
}
