//! Snapshots: making one, mounting it, and holding a tree to it.

use std::fs;

use crate::support::*;

on_both_paths!(a_snapshot_mounts_as_exactly_its_tree_with_no_listing);

const LARGE: usize = 6 * MIB + 3;

/// A mount that has written the snapshot `v1` of `set`.
fn with_snapshot(s3: &S3) -> Mount {
    s3.put("set/a/large", bytes(1, LARGE));
    for key in ["set/a/small", "set/a.b", "set/=x y", "outside"] {
        s3.put(key, key);
    }
    s3.put("set/empty", "");
    s3.put("set/link.rclonelink", "a/small");
    let mount = Mount::new(s3, "");
    mount.shell("mkdir mnt/set/hollow").succeeds();
    mount.sync();
    mount.run("snapshot mnt/set -o v1").succeeds();
    mount
}

/// Not started yet.
fn of_snapshot(s3: &S3, maker: &Mount) -> Mount {
    Mount::with_arguments(&format!(
        "--snapshot {} mnt --endpoint-url {} --cache-dir cache",
        maker.file("v1").display(),
        s3.url
    ))
}

fn a_snapshot_mounts_as_exactly_its_tree_with_no_listing(path: DataPath) {
    let s3 = S3::new();
    let maker = with_snapshot(&s3);
    let text = fs::read_to_string(maker.file("v1")).unwrap();
    assert!(text.contains(&format!("file\ta/large\t{LARGE}\t{}\t", blake3::hash(&bytes(1, LARGE)))), "{text}");
    fs::write(maker.file("v1"), text.replace('\n', "\r\n")).unwrap();
    s3.put("set/later", "new");
    s3.take();
    let mut mount = of_snapshot(&s3, &maker).path_is(path).flags("--metadata-ttl 0s").started();
    for _ in 0..2 {
        assert_eq!(names(mount.path("")), ["=x y", "a", "a.b", "empty", "hollow", "link"]);
        assert_same(&mount.read("a/large"), &bytes(1, LARGE));
        assert_eq!([mount.read("link"), mount.read("empty")], [b"set/a/small".to_vec(), Vec::new()]);
        assert_eq!(errno(fs::metadata(mount.path("later"))), libc::ENOENT);
        assert_eq!(errno(fs::write(mount.path("a.b"), "")), libc::EROFS);
        mount.run("warm mnt/nowhere/at/all").exits(1, &["no such file"]);
        mount.run("refresh mnt").succeeds();
        mount.remount();
    }
    let digest = mount.run("warm mnt --json").succeeds().json()["digest"].as_str().unwrap().to_owned();
    assert!(text.lines().last().unwrap().contains(&digest));
    assert_eq!(mount.glance()["sources"][0]["snapshot_digest"], digest);
    assert_eq!(s3.count(Verb::List), 0);
}

#[test]
fn a_changed_object_is_read_from_its_old_version_or_fails_loudly() {
    let s3 = S3::embedded();
    let maker = with_snapshot(&s3);
    s3.contents().keep_version("set/a/large");
    s3.put("set/a/large", bytes(2, LARGE));
    s3.put("set/a/small", "set/a/SMALL");
    s3.delete("set/a.b");
    s3.contents().objects.get_mut("set/=x y").unwrap().body = "same tag".into();
    let mount = of_snapshot(&s3, &maker).started();
    assert_same(&mount.read("a/large"), &bytes(1, LARGE));
    for path in ["a/small", "a.b", "=x y"] {
        assert_eq!(errno(fs::read(mount.path(path))), libc::EIO, "{path}");
    }
    mount.run("verify mnt/a/large --store").succeeds();
    mount
        .run(&format!("verify mnt --snapshot {}", maker.file("v1").display()))
        .exits(1, &["a/small", "since the snapshot"]);
    assert!(
        mount.log().contains("since the snapshot")
            && mount.run("status mnt").out.contains("did not match the snapshot")
    );
}

#[test]
fn a_snapshot_follows_its_tree_to_a_copy_elsewhere() {
    let s3 = S3::new();
    let maker = with_snapshot(&s3);
    maker.shell("cp -a mnt/set copy").succeeds();
    let mount = Mount::with_arguments(&format!(
        "{} mnt --snapshot {} --cache-dir cache",
        maker.file("copy").display(),
        maker.file("v1").display()
    ))
    .started();
    assert_same(&mount.read("a/large"), &bytes(1, LARGE));
    let from_bucket = Mount::new(&s3, &format!("--snapshot {}", maker.file("v1").display()));
    assert_eq!(from_bucket.read("a/small"), b"set/a/small");
}

#[test]
fn blocks_that_a_disk_or_a_peer_vouches_for_must_still_be_the_snapshots() {
    let s3 = S3::embedded();
    let (maker, cluster) = (with_snapshot(&s3), Cluster::new(&s3, 2));
    let (snapshot, mut misled) = (format!("--snapshot {}", maker.file("v1").display()), cluster.node(0).started());
    s3.contents().objects.get_mut("set/a/small").unwrap().body = "wrong bytes".into();
    assert_eq!(misled.read("set/a/small"), b"wrong bytes");
    s3.put("set/a/small", "set/a/small");
    let reader = cluster.node(1).flags(&snapshot).flags("--consumer").started();
    assert_eq!(reader.read("a/small"), b"set/a/small");
    assert!(misled.counter("peer_sent_bytes") > 0);
    misled = misled.flags(&snapshot);
    misled.remount();
    assert_eq!(misled.read("a/small"), b"set/a/small");
}

#[test]
fn diff_warm_and_verify_hold_a_tree_to_a_snapshot() {
    let s3 = S3::new();
    let mount = with_snapshot(&s3);
    mount.run("evict mnt").succeeds();
    mount.run("verify mnt/set --snapshot v1").succeeds();
    s3.put("set/extra", "more");
    mount.run("refresh mnt").succeeds();
    assert_eq!(mount.run("warm mnt/set --snapshot v1 --json").succeeds().json()["files"], 6);
    assert_eq!(mount.status("set/extra")["cached_bytes"], 0);
    s3.put("set/a/small", "set/a/SMALL");
    mount.run("snapshot mnt/set -o stale").exits(1, &["a/small", "tierfs refresh", "no snapshot"]);
    assert!(!mount.file("stale").exists());
    s3.delete("set/a.b");
    mount.run("refresh mnt").succeeds();
    mount.run("warm mnt/set --snapshot v1").exits(1, &["a.b: it is in the snapshot"]);
    mount.run("warm mnt/set --snapshot v1 --include small").exits(1, &["a/small: its bytes differ"]);
    mount
        .run("verify mnt/set --snapshot v1")
        .exits(1, &["a/small: its bytes differ", "a.b: it is in the snapshot", "extra: it is in the tree"]);
    mount.run("snapshot mnt/set -o v2").succeeds();
    let differences = mount.run("snapshot diff v1 v2 --json").exits(1, &[]).json();
    assert_eq!(differences, serde_json::json!({ "added": ["extra"], "removed": ["a.b"], "changed": ["a/small"] }));
    mount.shell("ln -s v2 alias; $TIERFS snapshot mnt/set -o alias; test -L alias; $TIERFS snapshot mnt/set -o /dev/stdout | cat >piped; $TIERFS snapshot diff v2 piped").succeeds();
    s3.hold_writes();
    mount.write("set/pending", "x");
    mount.run("snapshot mnt/set -o v3").exits(1, &["pending", "tierfs sync"]);
}

#[test]
fn a_cut_edited_or_newer_snapshot_is_refused_with_its_line() {
    let s3 = S3::new();
    let maker = with_snapshot(&s3);
    let (text, mut mount) = (fs::read_to_string(maker.file("v1")).unwrap(), of_snapshot(&s3, &maker).started());
    mount.unmount();
    let cases = [
        (text.lines().take(6).collect::<Vec<_>>().join("\n"), 1, "line 7: the file ends early"),
        (text.replace("\ta.b\t", "\t../b\t"), 1, "line 4: this line was edited"),
        (text.replace("snapshot\t1", "snapshot\t2"), 2, "line 1: it has format 2"),
        (String::new(), 2, "not a tierfs snapshot"),
    ];
    for (text, code, saying) in cases {
        fs::write(maker.file("v1"), text).unwrap();
        mount.try_mount().exits(code, &[saying]);
        for command in ["warm mnt/set --snapshot v1", "verify mnt/set --snapshot v1", "snapshot diff v1 v1"] {
            maker.run(command).exits(1, &[saying]);
        }
    }
}

#[test]
fn the_root_of_a_mount_with_one_named_source_is_held_to_its_snapshot() {
    let mount = Mount::with_arguments("mnt").configured("[[sources]]\nname = 'only'\nurl = 'src'\n");
    mount.shell("mkdir src; echo hello > src/file").succeeds();
    let mount = mount.started();
    mount.run("snapshot mnt -o v1").succeeds();
    mount.run("verify mnt --snapshot v1").succeeds();
}
