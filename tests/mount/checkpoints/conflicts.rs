//! Two writers of one name: nobody's version is destroyed, and a conflict holds back only its own job.

use std::os::unix::fs::symlink;

use super::*;

/// The mount writes "mine" over the stored `path`, and another writer gets "theirs" in first.
fn lose_a_conflict(s3: &S3, mount: &Mount, path: &str) {
    let mut file = File::create(mount.path(path)).unwrap();
    file.write_all(b"mine").unwrap();
    s3.put(path, "theirs");
    drop(file);
    eventually("it is in conflict", || mount.upload(path)["state"] == "conflict");
}

#[test]
fn a_delete_that_waited_out_an_outage_spares_a_newer_object() {
    let s3 = S3::new();
    s3.put("x", "old");
    let mount = Mount::new(&s3, "");
    assert_eq!(mount.read("x"), b"old");

    s3.go_down();
    fs::remove_file(mount.path("x")).unwrap();
    s3.take();
    eventually("the delete has been tried", || s3.take().iter().any(|seen| seen.key == "x"));
    s3.put("x", "newer");
    s3.heal();
    mount.sync();
    assert_objects(&s3, [("x", "newer")]);
    assert_eq!(mount.read("x"), b"newer");
}

#[test]
fn renaming_a_file_out_of_a_conflict_keeps_both_versions() {
    let s3 = S3::new();
    s3.put("x", "old");
    let mount = Mount::new(&s3, "");
    lose_a_conflict(&s3, &mount, "x");

    fs::rename(mount.path("x"), mount.path("x.mine")).unwrap();
    mount.sync();
    assert_objects(&s3, [("x", "theirs"), ("x.mine", "mine")]);
    assert_eq!(mount.read("x"), b"theirs");
}

#[test]
fn a_rename_of_an_object_that_has_since_changed_names_it_and_can_be_saved_from_the_cache() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    mount.write("run/x", "mine");
    mount.sync();
    s3.put("run/x", "theirs, and longer");

    fs::rename(mount.path("run/x"), mount.path("run/renamed")).unwrap();
    mount.run("sync mnt").exits(1, &["run/renamed", "in conflict", "comes from run/x"]);
    mount.run("uploads mnt/run save saved").succeeds();
    assert_eq!(fs::read(mount.file("saved/run/renamed")).unwrap(), b"mine");

    mount.run("uploads mnt/run discard").succeeds();
    mount.sync();
    assert_objects(&s3, [("run/x", "theirs, and longer")]);
}

#[test]
fn a_rename_that_the_store_refuses_can_be_saved_before_a_new_file_replaces_its_source() {
    let s3 = S3::new();
    s3.put("model.pt", "old");
    let mount = Mount::new(&s3, "");
    s3.fail(|seen| (seen.writes() && seen.key == "model.bak").then_some(Fault::Error(403, "AccessDenied")));
    mount.shell("cd mnt; mv model.pt model.bak; printf new > model.pt").succeeds();
    mount.run("sync mnt").exits(1, &["model.bak", "AccessDenied"]);

    mount.run("uploads mnt save saved").succeeds();
    assert_eq!(fs::read(mount.file("saved/model.bak")).unwrap(), b"old");
    mount.run("uploads mnt discard").succeeds();
    mount.sync();
    assert_objects(&s3, [("model.pt", "new")]);
}

#[test]
fn a_refused_rename_is_not_saved_with_the_bytes_of_a_file_that_has_taken_its_name() {
    let s3 = S3::new();
    s3.put("a", "old");
    let mount = Mount::new(&s3, "");
    s3.fail(|seen| (seen.writes() && seen.key == "b").then_some(Fault::Error(403, "AccessDenied")));
    mount.shell("cd mnt; mv a b; printf new > a").succeeds();
    mount.run("sync mnt").exits(1, &["AccessDenied"]);
    mount.shell("cd mnt; mv b c; mv a b; printf newest > a").succeeds();

    mount.run("uploads mnt save saved").exits(1, &["b has been renamed or replaced"]);
    assert!(!mount.file("saved/b").exists());
    mount.run("uploads mnt/c save saved").succeeds();
    assert_eq!(fs::read(mount.file("saved/c")).unwrap(), b"old");
}

/// Two mounts each do `work` before either one's writes have reached the store.
fn assert_no_conflict_between_equal_writers(s3: &S3, work: impl Fn(&Mount)) {
    let mut mounts = [Mount::new(s3, ""), Mount::new(s3, "")];
    s3.hold_writes();
    mounts.iter().for_each(work);
    s3.heal();
    for mount in &mut mounts {
        mount.sync();
        assert_eq!(mount.glance()["conflicts"], 0);
        mount.unmount();
    }
}

#[test]
fn one_empty_lock_file_from_two_nodes_is_no_conflict() {
    let s3 = S3::new();
    assert_no_conflict_between_equal_writers(&s3, |mount| mount.write("job.lock", ""));
    assert_objects(&s3, [("job.lock", "")]);
}

#[test]
fn one_model_downloaded_by_two_nodes_is_no_conflict() {
    let s3 = S3::new();
    // Large enough to go in parts, so that its ETag is no digest of its bytes.
    let weights = bytes(1, 9 * MIB);
    assert_no_conflict_between_equal_writers(&s3, |mount| {
        // As `huggingface_hub` fills HF_HOME.
        mount.write("hub/.locks/model/1.lock", "");
        mount.write("hub/model/refs/main", "commit");
        mount.write("hub/model/blobs/1.incomplete", &weights);
        fs::rename(mount.path("hub/model/blobs/1.incomplete"), mount.path("hub/model/blobs/1")).unwrap();
        fs::create_dir_all(mount.path("hub/model/snapshots/commit")).unwrap();
        symlink("../../blobs/1", mount.path("hub/model/snapshots/commit/weights")).unwrap();
    });
    let expected: [(&str, &[u8]); 4] = [
        ("hub/.locks/model/1.lock", b""),
        ("hub/model/refs/main", b"commit"),
        ("hub/model/blobs/1", &weights),
        ("hub/model/snapshots/commit/weights.rclonelink", b"../../blobs/1"),
    ];
    assert_objects(&s3, expected);
}

/// The test itself has a conflict and then rotates. After that, `delete` removes `elsewhere/file` as someone else.
fn assert_a_conflict_holds_back_only_its_owner(delete: impl Fn(&Mount) -> Ran) {
    let s3 = S3::new();
    for key in ["run/new", "run/old", "elsewhere/file"] {
        s3.put(key, "stored");
    }
    let mount = Mount::new(&s3, "--allow-other --dir-mode 777");
    lose_a_conflict(&s3, &mount, "run/new");
    fs::remove_file(mount.path("run/old")).unwrap();

    delete(&mount).succeeds();
    mount.run("sync mnt/elsewhere").succeeds();
    mount.run("sync mnt/run").exits(1, &["run/new", "in conflict", "run/old"]);
    assert_objects(&s3, [("run/new", "theirs"), ("run/old", "stored")]);

    mount.run("uploads mnt/run/new retry").succeeds();
    mount.sync();
    assert_objects(&s3, [("run/new", "mine")]);
}

#[test]
fn a_conflict_does_not_hold_back_another_users_delete() {
    assert_a_conflict_holds_back_only_its_owner(|mount| mount.shell_as_another_user("rm -f mnt/elsewhere/file"));
}

#[test]
fn a_conflict_does_not_hold_back_another_jobs_delete() {
    assert_a_conflict_holds_back_only_its_owner(|mount| mount.shell("TIERFS_JOB=other rm mnt/elsewhere/file"));
}
