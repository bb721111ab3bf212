//! Modes, owners and times, from one node to the next.

use std::fs;
use std::time::{Duration, SystemTime};

use http::Method;

use super::stat;
use crate::support::*;

const RIGHTS_AND_TIME: &str = "%n %F %a %u %g %y";

on_both_paths!(an_upload_or_a_rename_changes_nothing_that_stat_shows, tar_finds_no_file_changed_by_its_upload);

#[test]
fn a_private_folder_is_private_on_every_node() {
    let s3 = S3::new();
    s3.put("home/readme", "from elsewhere");
    let [a, b] = [(); 2].map(|()| Mount::new(&s3, "--allow-other --negative-ttl 0s"));
    // It knows the folders from before tierfs wrote in them.
    b.shell_as_another_user("ls -lR mnt").succeeds();
    a.shell("cd mnt/home; mkdir -m 700 private; echo secret > private/file; umask 77; echo secret > own").succeeds();
    a.sync();
    for node in [&b, &Mount::new(&s3, "--allow-other")] {
        for path in ["private/file", "own"] {
            node.shell_as_another_user(&format!("cat mnt/home/{path}")).exits(1, &["Permission denied"]);
        }
        node.shell_as_another_user("cat mnt/home/readme").succeeds();
    }
}

#[test]
fn a_file_never_reaches_the_store_before_the_rights_of_the_folders_above_it() {
    let s3 = S3::embedded();
    let mount = Mount::new(&s3, "");
    mount.shell("cd mnt; mkdir -m 700 a; mkdir -p a/b/c; echo secret | dd of=a/b/c/file conv=fsync").succeeds();
    let mut stored = s3.take_with_markers();
    stored.retain(|seen| seen.verb == Verb::Put);
    let first = |key: &str| stored.iter().position(|seen| seen.key == key).unwrap();
    assert!([".tierfs-root/", "a/", "a/b/", "a/b/c/", "a/b/c/file"].map(first).is_sorted());
    assert_eq!(stored[first("a/")].headers["x-amz-meta-mode"], 0o40700.to_string());
}

#[test]
fn attributes_hold_on_another_node_and_after_a_lost_cache() {
    let s3 = S3::new();
    s3.put("theirs/old", "from elsewhere");
    s3.put("theirs/inner/file", "from elsewhere");
    let a = Mount::new(&s3, "");
    a.shell(
        "cd mnt; printf '#!/bin/sh\\necho ran' > script; chmod +x script; mkdir -p shared/deep; chmod 3775 shared
         echo x > shared/deep/file; chown 7:8 shared/deep shared/deep/file; ln -s script link; chown -h 9:9 link
         chmod 640 theirs/old; chmod 750 theirs/inner; mkdir dated; touch -d '2001-02-03 04:05:06.789' dated script",
    )
    .succeeds();
    let paths = "script link shared shared/deep shared/deep/file theirs/old theirs/inner theirs/inner/file dated";
    let expected = stat(&a, RIGHTS_AND_TIME, paths);
    a.sync();
    assert_eq!(stat(&a, RIGHTS_AND_TIME, paths), expected);
    for lists_first in [true, false] {
        let b = Mount::new(&s3, "");
        if lists_first {
            b.shell("ls -R mnt").succeeds();
        }
        assert_eq!(stat(&b, RIGHTS_AND_TIME, paths), expected);
        assert_eq!(b.shell("mnt/script").succeeds().out, "ran\n");
        assert_eq!(names(b.path("")), ["dated", "link", "script", "shared", "theirs"]);
    }
}

#[test]
fn attributes_hold_in_a_local_folder_that_is_a_source() {
    let source = tempfile::tempdir().unwrap();
    let mount =
        || Mount::with_arguments(&format!("file://{} mnt --cache-dir cache", source.path().display())).started();
    let a = mount();
    a.shell("cd mnt; mkdir -m 1777 shared; echo x > shared/file; chown 7:8 shared/file; chmod 200 shared/file")
        .succeeds();
    a.sync();
    assert_eq!(stat(&mount(), "%a %u %g", "shared shared/file"), "1777 0 0\n200 7 8\n");
}

#[test]
fn a_change_of_attributes_reaches_a_node_that_has_the_old_ones() {
    let s3 = S3::new();
    let [a, b] = [(); 2].map(|()| Mount::new(&s3, ""));
    a.write("d/file", "x");
    a.sync();
    let shown = |mount| stat(mount, "%a", "d d/file");
    assert_eq!(shown(&b), "755\n644\n");
    // Each follows the write before it at once, so a listing's whole seconds could hide it.
    for (changer, other, mode) in [(&b, &a, "700"), (&a, &b, "711"), (&b, &a, "750")] {
        changer.shell(&format!("chmod {mode} mnt/d/file mnt/d")).succeeds();
        changer.sync();
        other.run("refresh mnt").succeeds();
        assert_eq!(shown(other), format!("{mode}\n{mode}\n"));
    }
    let brief = Mount::new(&s3, "--metadata-ttl 1s");
    assert_eq!(shown(&brief), "750\n750\n");
    a.shell("chmod 500 mnt/d/file mnt/d").succeeds();
    eventually("its TTL has ended", || shown(&brief) == "500\n500\n");
}

#[test]
fn a_group_sees_a_change_of_rights_at_once() {
    let s3 = S3::new();
    s3.put("d/file", "x");
    let cluster = Cluster::new(&s3, 2);
    let [a, b] = cluster.start("");
    for (changer, other, mode) in [(&a, &b, "700"), (&b, &a, "711"), (&a, &b, "750")] {
        stat(other, "%a", "d d/file");
        changer.shell(&format!("chmod {mode} mnt/d/file mnt/d")).succeeds();
        assert_eq!(stat(other, "%a", "d d/file"), format!("{mode}\n{mode}\n"));
        changer.sync();
        assert_eq!(stat(other, "%a", "d d/file"), format!("{mode}\n{mode}\n"));
    }
}

#[test]
fn writing_in_a_folder_keeps_the_mode_that_another_node_has_given_it() {
    let s3 = S3::new();
    let [a, b] = [(); 2].map(|()| Mount::new(&s3, ""));
    a.write("d/first", "x");
    a.sync();
    b.shell("chmod 700 mnt/d").succeeds();
    b.sync();
    for change in ["echo x > mnt/d/second", "rm mnt/d/first mnt/d/second"] {
        a.shell(change).succeeds();
        a.sync();
        assert_eq!(stat(&Mount::new(&s3, ""), "%a %y", "d"), format!("700 {}", stat(&a, "%y", "d")), "{change}");
    }
}

#[test]
fn checkpoints_sort_by_time_in_the_order_of_their_saves_on_any_node() {
    let s3 = S3::new();
    let a = Mount::new(&s3, "");
    let save = |node: &Mount, step: u32| {
        let folder = format!("mnt/run/tmp-{step}");
        node.shell(&format!("mkdir -p {folder}; echo x > {folder}/model; mv {folder} mnt/run/checkpoint-{step}"))
            .succeeds();
        node.sync();
    };
    for step in [800, 900, 1000] {
        save(&a, step);
    }
    let b = Mount::new(&s3, "");
    save(&b, 1100);
    for node in [&b, &Mount::new(&s3, "")] {
        let sorted = node.shell("ls -tr mnt/run").succeeds().out;
        assert_eq!(sorted, "checkpoint-800\ncheckpoint-900\ncheckpoint-1000\ncheckpoint-1100\n");
    }
}

#[test]
fn a_folder_that_another_tool_has_written_has_one_time_everywhere() {
    let s3 = S3::new();
    s3.put("a/b/file", "x");
    assert_eq!(stat(&Mount::new(&s3, ""), "%Y", ". a a/b"), "946684800\n".repeat(3));
}

fn an_upload_or_a_rename_changes_nothing_that_stat_shows(path: DataPath) {
    let s3 = S3::new();
    s3.put("theirs/file", "from elsewhere");
    s3.put("theirs/inner/file", "from elsewhere");
    let mount = Mount::on(&s3, path, "");
    s3.hold_writes();
    mount.shell("cd mnt; mkdir d; echo x > d/new; ln -s new d/link; cp -p /etc/passwd d/copy").succeeds();
    let everything = "%i %s %b %h %a %u %g %x %y %z";
    let written = stat(&mount, everything, "d d/*");
    s3.heal();
    mount.sync();
    mount.run("refresh mnt").succeeds();
    assert_eq!(stat(&mount, everything, "d d/*"), written);

    let kept = "%s %a %u %g %y";
    let before = stat(&mount, kept, "d d/* theirs theirs/* theirs/inner/*");
    mount.shell("cd mnt; mv d e; mv theirs ours").succeeds();
    let moved = "e e/* ours ours/* ours/inner/*";
    let renamed = stat(&mount, everything, moved);
    mount.sync();
    mount.run("refresh mnt").succeeds();
    assert_eq!(stat(&mount, everything, moved), renamed);
    assert_eq!([stat(&mount, kept, moved), stat(&Mount::new(&s3, ""), kept, moved)], [before.clone(), before]);
}

#[test]
fn the_rename_of_a_folder_keeps_attributes_that_this_node_has_never_read() {
    let s3 = S3::new();
    let a = Mount::new(&s3, "");
    a.shell("cd mnt; mkdir -p d; mkdir -m 700 d/inner; umask 77; echo x > d/inner/file; chown 7 d/inner/file")
        .succeeds();
    a.sync();
    let expected = stat(&a, "%a %u %y", "d/inner d/inner/file");
    let b = Mount::new(&s3, "");
    s3.hold_writes();
    fs::rename(b.path("d"), b.path("e")).unwrap();
    assert_eq!(stat(&b, "%a %u %y", "e/inner e/inner/file"), expected);
    s3.heal();
    b.sync();
    assert_eq!(stat(&Mount::new(&s3, ""), "%a %u %y", "e/inner e/inner/file"), expected);
}

fn tar_finds_no_file_changed_by_its_upload(path: DataPath) {
    let s3 = S3::new();
    let mount = Mount::on(&s3, path, "");
    s3.hold_writes();
    mount.write("d/file", bytes(1, 3 * MIB));
    // The pipe is full, and tar in the middle of the file, until the upload is over.
    let script =
        "tar -C mnt -cf - d | { head -c 100000; : > reading; until [ -e go ]; do sleep 0.05; done; cat; } > /dev/null";
    std::thread::scope(|scope| {
        let tar = scope.spawn(|| Ran::of(mount.program("bash").args(["-o", "pipefail", "-c", script]), b""));
        eventually("tar is reading", || mount.file("reading").exists());
        s3.heal();
        mount.sync();
        mount.run("refresh mnt").succeeds();
        fs::write(mount.file("go"), "").unwrap();
        tar.join().unwrap().succeeds();
    });
}

#[test]
fn storing_the_same_bytes_again_gives_a_newer_mtime() {
    let s3 = S3::new();
    for flags in ["", "--attributes listing"] {
        s3.request(Method::PUT, "done", &[], b"same");
        let mount = Mount::new(&s3, &format!("--metadata-ttl 1s {flags}"));
        let mtime = || mount.path("done").metadata().unwrap().modified().unwrap();
        let first = mtime();
        assert_eq!(mount.read("done"), b"same");
        eventually("a later second has begun", || SystemTime::now() > first + Duration::from_millis(1100));
        s3.request(Method::PUT, "done", &[], b"same");
        eventually("its TTL has ended", || mtime() > first);
    }
}

#[test]
fn a_dataset_from_another_tool_costs_no_request_for_each_file_even_where_tierfs_has_written() {
    let s3 = S3::embedded();
    let dataset = Dataset::put(&s3, "set", 200, 10);
    let mount = Mount::new(&s3, "");
    mount.shell("ls -lR mnt").succeeds();
    dataset.epoch(&mount, 1);
    let heads = || s3.take_with_markers().into_iter().filter(|seen| seen.verb == Verb::Head).map(|seen| seen.key);
    assert_eq!(heads().collect::<Vec<_>>(), [""; 0]);

    mount.write("set/class0/labels.cache", "x");
    mount.sync();
    let fresh = Mount::new(&s3, "");
    s3.take();
    fresh.shell("ls -lR mnt").succeeds();
    dataset.epoch(&fresh, 2);
    assert_eq!(heads().filter(|key| !key.ends_with('/')).collect::<Vec<_>>(), ["set/class0/labels.cache"]);
}

#[test]
fn files_that_tierfs_has_written_cost_one_request_each_which_a_warm_up_pays() {
    let s3 = S3::embedded();
    let writer = Mount::new(&s3, "");
    writer.shell("mkdir mnt/set; cd mnt/set; umask 27; for name in $(seq 40); do echo x > $name; done").succeeds();
    writer.sync();
    let mut reader = Mount::new(&s3, "");
    s3.take();
    reader.run("pin mnt/set").succeeds();
    assert_eq!(s3.take().iter().filter(|seen| seen.verb == Verb::Head).count(), 40);
    reader.remount();
    s3.go_down();
    assert_eq!(reader.shell("cat mnt/set/* | wc -l; stat -c %a mnt/set/* | uniq").succeeds().out, "40\n640\n");
}

#[test]
fn lookups_of_some_files_load_the_attributes_of_the_others() {
    let s3 = S3::embedded();
    let writer = Mount::new(&s3, "");
    writer.shell("mkdir mnt/set; cd mnt/set; for name in $(seq 40); do echo x > $name; done").succeeds();
    writer.sync();
    let reader = Mount::new(&s3, "");
    s3.take();
    reader.shell("cd mnt/set; cat $(seq 10)").succeeds();
    eventually("they are loaded", || (1..=40).all(|name| s3.has_seen(Verb::Head, &format!("set/{name}"))));
}

#[test]
fn a_file_whose_attributes_cannot_be_read_is_listed_but_not_shown_with_the_default_mode() {
    let s3 = S3::embedded();
    let writer = Mount::new(&s3, "");
    writer.shell("umask 77; echo secret > mnt/own").succeeds();
    writer.sync();
    let reader = Mount::new(&s3, "--allow-other --store-timeout 1s");
    s3.fail(|seen| (seen.verb == Verb::Head && seen.key == "own").then_some(Fault::Error(500, "InternalError")));
    reader.shell_as_another_user("ls mnt; cat mnt/own").exits(1, &["Input/output error"]);
    s3.heal();
    reader.shell_as_another_user("cat mnt/own").exits(1, &["Permission denied"]);
}

#[test]
fn wrong_metadata_gives_the_defaults_and_never_set_id_bits() {
    let s3 = S3::embedded();
    let writer = Mount::new(&s3, "");
    writer.write("ours", "x");
    writer.sync();
    let cases = [
        ("octal", ["100755", "7", "1000"], "644 7 1000"),
        ("text", ["rwx", "-1", "soon"], "644 0"),
        ("huge", ["99999999999", "4294967295", "99999999999999999999999"], "644 0"),
        ("fifo", ["4607", "7", "1000.5"], "644 7 1000"),
        ("set-id", ["36333", "0", "1000"], "755 0 1000"),
    ];
    for (name, [mode, uid, mtime], _) in cases {
        let metadata = [("x-amz-meta-mode", mode), ("x-amz-meta-uid", uid), ("x-amz-meta-mtime", mtime)];
        s3.request(Method::PUT, name, &metadata, b"x");
    }
    for flags in ["", "--attributes object"] {
        let mount = Mount::new(&s3, flags);
        for (name, _, expected) in cases {
            let shown = stat(&mount, "%F %a %u %Y", name);
            assert!(shown.starts_with(&format!("regular file {expected}")), "{name}: {shown}");
        }
    }
    // This one copies the metadata unread.
    let blind = Mount::new(&s3, "--attributes listing");
    blind.shell("mv mnt/set-id mnt/moved").succeeds();
    blind.sync();
    assert_eq!(stat(&Mount::new(&s3, ""), "%a", "moved"), "755\n");
}

#[test]
fn a_store_that_refuses_markers_still_takes_the_files() {
    let s3 = S3::embedded();
    s3.put("theirs/old", "x");
    let mount = Mount::new(&s3, "");
    s3.fail(|seen| (seen.key.ends_with('/') && seen.verb != Verb::List).then_some(Fault::Error(403, "AccessDenied")));
    mount.write("theirs/new", "x");
    mount.sync();
    assert_eq!((s3.keys().len(), s3.markers().len()), (2, 0));
    assert!(mount.log().contains("cannot store a directory marker"));
}

/// The commands are those of the manual.
#[test]
fn folders_from_the_first_release_get_their_attributes_by_the_upgrade_step() {
    let s3 = S3::embedded();
    for (step, mtime) in [(800, "1600000000"), (900, "1600000100"), (1000, "1600000200")] {
        let key = format!("runs/checkpoint-{step}/model");
        s3.put(&key, "x");
        let labels = [("x-amz-meta-mode", "33152"), ("x-amz-meta-mtime", mtime), ("x-amz-meta-tierfswriter", "0")];
        let labels = labels.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        s3.contents().objects.get_mut(&key).unwrap().labels.extend::<[(http::HeaderName, _); 3]>(labels);
    }
    let running = Mount::new(&s3, "--metadata-ttl 1s");
    let shown = |mount: &Mount| mount.shell("cd mnt/runs; ls -tr; stat -c %a */model | uniq").succeeds().out;
    assert!(shown(&running).ends_with("644\n"));

    let manual = include_str!("../../../docs/attributes.md");
    let step = manual.lines().find(|line| line.starts_with("find /mnt/upgrade/")).unwrap();
    let mut upgrading = Mount::new(&s3, "--attributes object");
    upgrading.shell(&step.replace("/mnt/upgrade", "mnt")).succeeds();
    upgrading.unmount();
    let expected = "checkpoint-800\ncheckpoint-900\ncheckpoint-1000\n600\n";
    assert_eq!(shown(&Mount::new(&s3, "")), expected);
    eventually("the running mount follows", || shown(&running) == expected);
}
