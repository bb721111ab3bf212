//! What the next mount makes of the changes that a crash or a forced unmount left.

use std::sync::Arc;

use super::*;

on_both_paths!(closing_a_duplicate_descriptor_just_before_a_crash_publishes_nothing);

#[test]
fn a_file_that_replaced_a_symlink_is_there_after_a_crash() {
    let s3 = S3::new();
    s3.put("best.rclonelink", "ck1/model");
    let mut mount = Mount::new(&s3, "");
    assert_eq!(names(mount.path("")), ["best"]);

    refuse_deletes(&s3);
    fs::remove_file(mount.path("best")).unwrap();
    write_and_fsync(&mount, "best", "a file now");
    eventually("only the delete is left", || files_below(&mount.file("cache/staging/files")).is_empty());
    mount.kill();
    mount.start();
    assert_eq!(mount.read("best"), b"a file now");
    assert_eq!(names(mount.path("")), ["best"]);

    s3.heal();
    mount.sync();
    assert_objects(&s3, [("best", "a file now")]);
    assert_eq!(mount.read("best"), b"a file now");
}

#[test]
fn sync_returns_when_a_pending_upload_has_become_scratch() {
    let s3 = S3::new();
    let mut mount = Mount::new(&s3, "");
    refuse_writes(&s3);
    mount.write("work/file", "pending");
    mount.run("unmount mnt --force").succeeds();
    mount.wait_for_exit();
    s3.heal();

    let mut mount = mount.flags("--scratch work").started();
    assert_returns(&mount, "$TIERFS sync mnt");
    assert_eq!(mount.read("work/file"), b"pending");
    mount.unmount();
}

fn closing_a_duplicate_descriptor_just_before_a_crash_publishes_nothing(path: DataPath) {
    let s3 = S3::new();
    s3.put("model", "good");
    let mut mount = Mount::on(&s3, path, "");
    let mut files = ["model", "new"].map(|name| File::create(mount.path(name)).unwrap());
    for file in &mut files {
        file.write_all(b"half").unwrap();
        drop(file.try_clone().unwrap());
    }
    mount.kill();
    drop(files);

    mount.start();
    // Its exit status depends on whether the close counts as a promise, which is not the point here.
    mount.run("sync mnt");
    assert_objects(&s3, [("model", "good")]);
    for name in ["model", "new"] {
        assert_eq!(mount.upload(name)["state"], "interrupted", "{name}");
    }
}

#[test]
fn closing_a_file_that_a_child_has_inherited_just_before_a_crash_publishes_nothing() {
    let s3 = S3::new();
    s3.put("model", "good");
    let mut mount = Mount::new(&s3, "");
    let mut file = File::create(mount.path("model")).unwrap();
    file.write_all(b"half").unwrap();
    let mut cat = std::process::Command::new("cat");
    let mut child = cat.stdin(Stdio::piped()).stdout(file).spawn().unwrap();
    // This closes the file here.
    drop(cat);
    mount.kill();
    child.wait().unwrap();

    mount.start();
    mount.run("sync mnt");
    assert_objects(&s3, [("model", "good")]);
    assert_eq!(mount.upload("model")["state"], "interrupted");
}

#[test]
fn a_file_lost_in_a_reboot_calls_off_only_the_deletes_of_its_own_job() {
    let s3 = S3::new();
    s3.put("train/1/shard", "old");
    s3.put("cleanup/file", "old");
    // No closed file is put on the disk, so the reboot leaves each of them in doubt.
    let mut mount = Mount::of(&s3).variable("FAILPOINTS", "seal=return").started();
    refuse_writes(&s3);
    let mut train = mount.program("sh");
    train.env("TIERFS_JOB", "train").args(["-ec", "cd mnt/train; mkdir 2; echo new > 2/shard; rm 1/shard"]);
    Ran::of(&mut train, b"").succeeds();
    mount.shell("TIERFS_JOB=cleanup rm mnt/cleanup/file").succeeds();
    eventually("the shard is closed", || mount.counter("open_files") == 0);
    mount.kill();

    s3.heal();
    mount.set("FAILPOINTS", "rebooted=return(later)");
    mount.start();
    mount.run("sync mnt/cleanup").succeeds();
    mount.run("sync mnt").exits(1, &["train/2/shard", "interrupted"]);
    assert_objects(&s3, [("train/1/shard", "old")]);
}

const REPLACE: &str = "rm -r ck; mv ck.tmp ck";

/// `script` puts step 2 in the place of step 1. So many of its shards are in the store, so many more are on the
/// disk, and the rest of it is neither when the power fails. The mount is left dead.
fn cut_the_power_after_a_replacement(s3: &S3, layout: Layout, stored: usize, sealed: usize, script: &str) -> Mount {
    let mut mount = Mount::new(s3, "");
    let mut files = layout.files("ck.tmp", 2).into_iter();
    for (path, content) in files.by_ref().take(stored) {
        write_and_fsync(&mount, &path, content);
    }
    mount.sync();
    refuse_writes(s3);
    for (path, content) in files.by_ref().take(sealed) {
        mount.write(&path, content);
    }
    mount.run("unmount mnt --force").succeeds();
    mount.wait_for_exit();

    mount.set("FAILPOINTS", "seal=return");
    mount.start();
    for (path, content) in files {
        mount.write(&path, content);
    }
    mount.shell(&format!("cd mnt; {script}")).succeeds();
    mount.kill();
    mount.set("FAILPOINTS", "rebooted=return(later)");
    mount
}

fn assert_replacement_is_undone(layout: Layout, stored: usize, sealed: usize, script: &str) {
    let s3 = Arc::new(S3::new());
    layout.put(&s3, "ck", 1);
    let mut mount = cut_the_power_after_a_replacement(&s3, layout, stored, sealed, script);
    let observer = Observer::start(&s3, move |objects| layout.check_resumable(objects));
    mount.start();
    mount.run("sync mnt").exits(1, &["ck.tmp/.metadata", "interrupted"]);
    let mut expected = layout.files("ck", 1);
    expected.extend(layout.files("ck.tmp", 2).into_iter().take(stored + sealed));
    for (path, content) in &expected {
        assert_same(&mount.read(path), content);
    }
    assert_objects(&s3, expected);

    mount.run("uploads mnt retry").succeeds();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, [layout.files("ck", 1), layout.files("ck.tmp", 2)].concat());
}

#[test]
fn a_replacement_that_loses_its_marker_in_a_reboot_is_undone() {
    for (stored, sealed) in [(0, 2), (2, 0), (1, 1), (1, 0), (0, 1)] {
        assert_replacement_is_undone(SHARDED, stored, sealed, REPLACE);
    }
}

#[test]
fn a_lost_shard_that_was_written_after_an_undone_replacement_goes_back_too() {
    let script = format!("{REPLACE}; cp ck/shard1 ../copy; cp ../copy ck/shard1");
    assert_replacement_is_undone(SHARDED, 2, 0, &script);
}

/// As `torch.distributed.checkpoint` writes its marker.
#[test]
fn a_replacement_whose_marker_had_a_temporary_name_is_undone() {
    let script =
        format!("cat ck.tmp/.metadata > ck.tmp/.metadata.tmp; mv ck.tmp/.metadata.tmp ck.tmp/.metadata; {REPLACE}");
    for (stored, sealed) in [(0, 2), (2, 0), (1, 1)] {
        assert_replacement_is_undone(SHARDED, stored, sealed, &script);
    }
}

#[test]
fn a_replacement_with_a_marked_subfolder_is_undone_as_a_whole() {
    let nested = Layout { shards: ["part/shard", "part/_SUCCESS"], ..SHARDED };
    for (stored, sealed) in [(1, 0), (0, 1)] {
        assert_replacement_is_undone(nested, stored, sealed, REPLACE);
    }
}

#[test]
fn a_replacement_that_a_reboot_loses_whole_is_set_aside_under_its_new_name() {
    let s3 = S3::new();
    SHARDED.put(&s3, "ck", 1);
    let mut mount = cut_the_power_after_a_replacement(&s3, SHARDED, 0, 0, REPLACE);
    s3.heal();
    mount.start();
    mount.run("sync mnt").exits(1, &["ck/.metadata", "ck/shard0", "ck/shard1", "interrupted"]);
    assert_objects(&s3, SHARDED.files("ck", 1));

    mount.run("uploads mnt retry").succeeds();
    mount.sync();
    assert_objects(&s3, SHARDED.files("ck", 2));
}

#[test]
fn a_replacement_is_not_undone_if_another_job_has_removed_the_old_checkpoint() {
    let s3 = S3::new();
    SHARDED.put(&s3, "ck", 1);
    let mut mount = cut_the_power_after_a_replacement(&s3, SHARDED, 1, 1, "TIERFS_JOB=cleanup rm -r ck; mv ck.tmp ck");
    s3.heal();
    mount.start();
    mount.run("sync mnt").exits(1, &["ck/.metadata", "interrupted"]);
    mount.run("uploads mnt retry").succeeds();
    mount.sync();
    for (key, content) in SHARDED.files("ck", 2) {
        s3.assert_has(&key, content);
    }
}

/// The daemon dies while `model` is being written. It is left dead.
fn crash_while_writing(s3: &S3) -> Mount {
    let mut mount = Mount::new(s3, "");
    let mut file = File::create(mount.path("model")).unwrap();
    file.write_all(b"torn").unwrap();
    mount.kill();
    mount
}

#[test]
fn a_file_that_is_set_aside_while_the_journal_fails_is_still_known_to_the_next_mount() {
    let s3 = S3::new();
    let mut mount = crash_while_writing(&s3);
    mount.set("FAILPOINTS", "journal-save=1*return");
    mount.start();
    mount.kill();

    mount.set("FAILPOINTS", "");
    mount.start();
    mount.run("uploads mnt save saved").succeeds();
    assert_eq!(fs::read(mount.file("saved/model")).unwrap(), b"torn");
}

#[test]
fn retry_does_not_put_a_torn_file_over_a_later_save() {
    let s3 = S3::new();
    let mut mount = crash_while_writing(&s3);
    mount.start();
    write_and_fsync(&mount, "model", "saved again");
    mount.sync();

    mount.run("uploads mnt retry").exits(0, &["model", "set aside"]);
    assert_objects(&s3, [("model", "saved again")]);
    assert_eq!(mount.upload("model")["state"], "interrupted");
}

#[test]
fn a_file_that_is_being_sealed_during_an_unmount_survives_a_reboot() {
    let s3 = S3::new();
    let mut mount = Mount::of(&s3).variable("FAILPOINTS", "seal-file=1*sleep(6000)").started();
    refuse_writes(&s3);
    mount.write("model", "closed");
    // Sealing starts within a second. If it has not, the unmount does it, and the test passes as well.
    std::thread::sleep(std::time::Duration::from_millis(1500));
    mount.run("unmount mnt --force").succeeds();
    mount.wait_for_exit();

    s3.heal();
    mount.set("FAILPOINTS", "rebooted=return(later)");
    mount.start();
    mount.sync();
    assert_objects(&s3, [("model", "closed")]);
}
