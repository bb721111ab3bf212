//! `tierfs uploads PATH discard` in a checkpoint that is being removed, renamed or replaced.

use std::sync::Arc;

use super::*;

const DENIED: Fault = Fault::Error(403, "AccessDenied");

/// A mount of a bucket that has a checkpoint in `ck`, and in which every marked checkpoint must be whole.
fn with_a_stored_checkpoint() -> (Arc<S3>, Observer, Mount) {
    let s3 = Arc::new(S3::new());
    SHARDED.put(&s3, "ck", 1);
    let observer = Observer::start(&s3, |objects| SHARDED.check_whole(objects));
    let mount = Mount::new(&s3, "--store-timeout 2s");
    (s3, observer, mount)
}

fn removes_the_marker(seen: &Seen) -> bool {
    seen.verb == Verb::Delete && seen.key == "ck/.metadata"
}

#[track_caller]
fn assert_shown(mount: &Mount, step: u64) {
    for (path, content) in SHARDED.files("ck", step) {
        assert_eq!(mount.read(&path), content, "{path}");
    }
}

#[test]
fn discarding_a_new_marker_does_not_bring_back_the_old_one_whose_shards_were_removed() {
    let (s3, observer, mount) = with_a_stored_checkpoint();
    // The marker's delete waits for this file, and so has not started when it is discarded.
    observer.fail(|seen| (seen.writes() && seen.key == "log").then_some(UNAVAILABLE));

    mount.shell("cd mnt; echo saving > log; rm ck/.metadata; rm ck/*; echo draft > ck/.metadata").succeeds();
    mount.run("uploads mnt/ck/.metadata discard").succeeds();
    assert!(!mount.path("ck/.metadata").exists());
    observer.heal();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, [("log", "saving\n")]);
}

#[test]
fn discarding_the_refused_removal_of_a_marker_brings_its_checkpoint_back_whole() {
    let (s3, observer, mut mount) = with_a_stored_checkpoint();
    observer.fail(|seen| removes_the_marker(seen).then_some(DENIED));
    mount.shell("rm -r mnt/ck").succeeds();
    mount.run("sync mnt").exits(1, &["ck/.metadata", "AccessDenied"]);

    mount.run("uploads mnt discard").succeeds();
    assert_shown(&mount, 1);
    mount.kill();
    mount.start();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 1));
}

#[test]
fn discarding_the_removal_of_a_marker_by_its_name_brings_its_checkpoint_back_whole() {
    let (s3, observer, mount) = with_a_stored_checkpoint();
    // The deletes wait for this file, and so none has started.
    observer.fail(|seen| (seen.writes() && seen.key == "log").then_some(UNAVAILABLE));
    mount.shell("cd mnt; echo saving > log; rm ck/.metadata ck/*").succeeds();

    mount.run("uploads mnt/ck/.metadata discard").succeeds();
    assert_shown(&mount, 1);
    observer.heal();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 1).into_iter().chain([("log".into(), "saving\n".into())]));
}

#[test]
fn the_removal_of_a_marker_is_not_discarded_while_new_shards_wait_for_it_and_it_can_still_succeed() {
    let (s3, observer, mount) = with_a_stored_checkpoint();
    observer.fail(|seen| removes_the_marker(seen).then_some(UNAVAILABLE));
    mount.shell("rm -r mnt/ck").succeeds();
    SHARDED.save(&mount, "ck", 2);
    mount.run("sync mnt").exits(1, &["ck/.metadata"]);

    mount.run("uploads mnt discard").exits(1, &["cannot discard the change to ck/.metadata"]);
    observer.heal();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 2));
}

#[test]
fn discarding_lets_new_shards_go_where_the_store_refuses_to_remove_the_marker() {
    let s3 = S3::new();
    SHARDED.put(&s3, "ck", 1);
    let mount = Mount::new(&s3, "");
    s3.fail(|seen| removes_the_marker(seen).then_some(DENIED));
    mount.shell("rm -r mnt/ck").succeeds();
    SHARDED.save(&mount, "ck", 2);
    mount.run("sync mnt").exits(1, &["ck/.metadata", "AccessDenied"]);

    mount.run("uploads mnt discard").succeeds();
    mount.sync();
    assert_shown(&mount, 2);
    assert_objects(&s3, SHARDED.files("ck", 2));
}

#[test]
fn discarding_the_refused_copy_of_a_marker_keeps_the_checkpoint_whole_under_its_old_name() {
    let (s3, observer, mount) = with_a_stored_checkpoint();
    observer.fail(|seen| (seen.writes() && seen.key == "renamed/.metadata").then_some(DENIED));
    mount.shell("mv mnt/ck mnt/renamed").succeeds();
    mount.run("sync mnt").exits(1, &["renamed/.metadata", "AccessDenied"]);

    mount.run("uploads mnt discard").succeeds();
    mount.sync();
    observer.assert_no_violation();
    assert_shown(&mount, 1);
    let copied_shards = SHARDED.files("renamed", 1).into_iter().filter(|(key, _)| key != "renamed/.metadata");
    assert_objects(&s3, SHARDED.files("ck", 1).into_iter().chain(copied_shards));
}

#[test]
fn discarding_a_rename_of_which_nothing_has_arrived_takes_all_of_it_back() {
    for fault in [DENIED, UNAVAILABLE] {
        let (s3, observer, mount) = with_a_stored_checkpoint();
        observer.fail(move |seen| seen.writes().then_some(fault));
        mount.shell("mv mnt/ck mnt/renamed").succeeds();
        mount.run("sync mnt").exits(1, &["renamed/shard0"]);

        mount.run("uploads mnt discard").succeeds();
        assert_shown(&mount, 1);
        assert!(!mount.path("renamed").exists());
        mount.sync();
        assert_objects(&s3, SHARDED.files("ck", 1));
    }
}

#[test]
fn discarding_a_rename_there_and_back_keeps_the_marker() {
    let (s3, observer, mount) = with_a_stored_checkpoint();
    observer.fail(|seen| (seen.writes() && seen.key == "away/.metadata").then_some(DENIED));
    mount.shell("cd mnt; mv ck away; mv away ck").succeeds();
    mount.run("sync mnt").exits(1, &["away/.metadata", "AccessDenied"]);

    mount.run("uploads mnt discard").succeeds();
    mount.sync();
    observer.assert_no_violation();
    assert_shown(&mount, 1);
    let copied_shards = SHARDED.files("away", 1).into_iter().filter(|(key, _)| key != "away/.metadata");
    assert_objects(&s3, SHARDED.files("ck", 1).into_iter().chain(copied_shards));
}

#[test]
fn discarding_a_part_of_a_replacement_keeps_the_new_checkpoint_whole_under_its_first_name() {
    for refused in ["ck/.metadata", "ck/shard0"] {
        let (s3, observer, mount) = with_a_stored_checkpoint();
        observer
            .fail(move |seen| (seen.writes() && !removes_the_marker(seen) && seen.key == refused).then_some(DENIED));
        SHARDED.save(&mount, "ck.tmp", 2);
        mount.shell("cd mnt; rm -r ck; mv ck.tmp ck").succeeds();
        mount.run("sync mnt").exits(1, &[refused, "AccessDenied"]);

        mount.run("uploads mnt discard").succeeds();
        mount.sync();
        observer.assert_no_violation();
        for (path, content) in SHARDED.files("ck.tmp", 2) {
            assert_eq!(mount.read(&path), content, "{path}");
            s3.assert_has(&path, content);
        }
    }
}

#[test]
fn a_removal_is_not_discarded_until_what_has_taken_its_place_is_moved_away() {
    let cases = [
        ("ln -s elsewhere ck", "ck", "moved.rclonelink"),
        ("printf elsewhere > ck", "ck", "moved"),
        ("mkdir ck; printf elsewhere > ck/notes", "ck/notes", "moved"),
        ("mkdir ck; ln -s elsewhere ck/shard0", "ck/shard0", "moved.rclonelink"),
    ];
    for (reuse, in_the_way, key) in cases {
        let (s3, observer, mount) = with_a_stored_checkpoint();
        observer.fail(|seen| removes_the_marker(seen).then_some(DENIED));
        mount.shell(&format!("cd mnt; rm -r ck; {reuse}")).succeeds();
        mount.run("sync mnt").exits(1, &["ck/.metadata", "AccessDenied"]);

        mount.run("uploads mnt discard").exits(1, &[&format!("without giving up {in_the_way}:")]);
        mount.shell(&format!("cd mnt; mv {in_the_way} moved")).succeeds();
        mount.run("uploads mnt discard").succeeds();
        mount.sync();
        observer.assert_no_violation();
        assert_shown(&mount, 1);
        assert_objects(&s3, SHARDED.files("ck", 1).into_iter().chain([(key.into(), "elsewhere".into())]));
    }
}

#[test]
fn a_link_is_not_brought_back_over_a_file_that_has_been_stored_under_its_name() {
    let (s3, observer, mount) = with_a_stored_checkpoint();
    mount.shell("ln -s elsewhere mnt/name").succeeds();
    mount.sync();
    observer.fail(|seen| (seen.verb == Verb::Delete && seen.key == "name.rclonelink").then_some(DENIED));
    mount.shell("cd mnt; rm name; printf new > name").succeeds();
    mount.run("sync mnt").exits(1, &["AccessDenied"]);
    s3.assert_has("name", "new");

    mount.run("uploads mnt discard").exits(1, &["without giving up name:"]);
    assert_eq!(mount.read("name"), b"new");
    mount.shell("cd mnt; mv name moved").succeeds();
    mount.run("uploads mnt discard").succeeds();
    mount.sync();
    assert_eq!(fs::read_link(mount.path("name")).unwrap().to_str(), Some("elsewhere"));
    let others = [("moved".into(), "new".into()), ("name.rclonelink".into(), "elsewhere".into())];
    assert_objects(&s3, SHARDED.files("ck", 1).into_iter().chain(others));
}

#[test]
fn a_link_that_comes_back_does_not_keep_a_stuck_file_of_its_name_from_being_discarded() {
    let (s3, observer, mount) = with_a_stored_checkpoint();
    mount.shell("ln -s elsewhere mnt/ck/name").succeeds();
    mount.sync();
    observer.fail(|seen| (seen.writes() && seen.key == "ck/name").then_some(DENIED));
    mount.shell("cd mnt/ck; mv .metadata name").succeeds();
    mount.run("sync mnt").exits(1, &["AccessDenied"]);
    // Outside `ck`, the marker would be copied straight to its last name, and nothing would be stuck.
    mount.shell("cd mnt/ck; mv name other").succeeds();

    mount.run("uploads mnt/ck/name discard").succeeds();
    mount.sync();
    observer.assert_no_violation();
    assert_shown(&mount, 1);
    assert_eq!(fs::read_link(mount.path("ck/name")).unwrap().to_str(), Some("elsewhere"));
    assert_objects(&s3, SHARDED.files("ck", 1).into_iter().chain([("ck/name.rclonelink".into(), "elsewhere".into())]));
}

/// The store has a file and a link called `name`, and refuses every delete. The mount shows the link.
fn with_a_link_over_a_file_that_cannot_be_deleted() -> (Arc<S3>, Observer, Mount) {
    let (s3, observer, mount) = with_a_stored_checkpoint();
    mount.shell("printf old > mnt/name").succeeds();
    mount.sync();
    observer.fail(|seen| (seen.verb == Verb::Delete).then_some(DENIED));
    mount.shell("cd mnt; rm name; ln -s elsewhere name").succeeds();
    mount.run("sync mnt").exits(1, &["AccessDenied"]);
    s3.assert_has("name.rclonelink", "elsewhere");
    mount.run("uploads mnt/name discard").exits(1, &["without giving up name:"]);
    (s3, observer, mount)
}

#[test]
fn a_link_that_was_removed_to_let_a_file_come_back_stays_removed() {
    let (s3, observer, mount) = with_a_link_over_a_file_that_cannot_be_deleted();
    // The link's delete waits for this file, and so has not started at the discard.
    observer.fail(|seen| match seen.verb {
        Verb::Delete => Some(DENIED),
        _ => (seen.writes() && seen.key == "log").then_some(UNAVAILABLE),
    });
    mount.shell("cd mnt; printf saving > log; rm name").succeeds();

    mount.run("uploads mnt/name discard").succeeds();
    observer.heal();
    mount.sync();
    assert_eq!(mount.read("name"), b"old");
    let others = [("log".into(), "saving".into()), ("name".into(), "old".into())];
    assert_objects(&s3, SHARDED.files("ck", 1).into_iter().chain(others));
}

#[test]
fn discarding_fails_while_the_store_refuses_to_delete_either_of_a_file_and_a_link() {
    let (s3, observer, mount) = with_a_link_over_a_file_that_cannot_be_deleted();
    mount.shell("rm mnt/name").succeeds();
    mount.run("sync mnt").exits(1, &["AccessDenied"]);

    mount.run("uploads mnt/name discard").exits(1, &["without giving up name:"]);
    observer.heal();
    mount.sync();
    assert_eq!(mount.read("name"), b"old");
    assert_objects(&s3, SHARDED.files("ck", 1).into_iter().chain([("name".into(), "old".into())]));
}

/// The mount has seen a link called `name`, which someone else has rewritten since.
fn with_a_link_that_someone_else_has_rewritten() -> (Arc<S3>, Mount) {
    let s3 = Arc::new(S3::new());
    let mount = Mount::new(&s3, "--metadata-ttl 1h");
    mount.shell("ln -s old mnt/name").succeeds();
    mount.sync();
    s3.put("name.rclonelink", "theirs");
    (s3, mount)
}

#[test]
fn a_file_in_the_place_of_a_link_that_someone_else_has_rewritten_is_a_conflict() {
    let (s3, mut mount) = with_a_link_that_someone_else_has_rewritten();
    mount.shell("cd mnt; rm name; printf mine > name").succeeds();

    mount.run("sync mnt").exits(1, &["name", "changed by someone else"]);
    assert_eq!(fs::read_link(Mount::new(&s3, "").path("name")).unwrap().to_str(), Some("theirs"));
    mount.kill();
    mount.start();
    mount.run("sync mnt").exits(1, &["name", "changed by someone else"]);
    assert_eq!(mount.read("name"), b"mine");
    mount.run("uploads mnt retry").succeeds();
    mount.sync();
    assert_objects(&s3, [("name", "mine")]);
}

#[test]
fn discarding_the_rename_of_a_link_does_not_hide_the_file_that_has_taken_its_name() {
    let (s3, mount) = with_a_link_that_someone_else_has_rewritten();
    mount.shell("cd mnt; mv name other; printf mine > name").succeeds();
    mount.run("sync mnt").exits(1, &["other"]);

    mount.run("uploads mnt/other discard").succeeds();
    mount.run("sync mnt").exits(1, &["name", "changed by someone else"]);
    mount.run("uploads mnt discard").exits(1, &["without giving up name:"]);
    mount.shell("cd mnt; mv name ../saved").succeeds();
    mount.run("uploads mnt discard").succeeds();
    mount.sync();
    mount.shell("grep -x mine saved").succeeds();
    mount.run("refresh mnt").succeeds();
    assert_eq!(fs::read_link(mount.path("name")).unwrap().to_str(), Some("theirs"));
    assert_objects(&s3, [("name.rclonelink", "theirs")]);
}

#[test]
fn discarding_by_name_brings_back_the_file_and_not_the_link_that_came_and_went_after_it() {
    let s3 = Arc::new(S3::new());
    let observer = Observer::start(&s3, |objects| SHARDED.check_whole(objects));
    let mount = Mount::new(&s3, "--store-timeout 2s");
    mount.shell("printf old > mnt/name").succeeds();
    mount.sync();
    // Both deletes wait for this copy, and so neither is stuck itself.
    observer.fail(|seen| (seen.writes() && seen.key == "other").then_some(DENIED));
    mount.shell("cd mnt; mv name other; ln -s elsewhere name").succeeds();
    mount.run("sync mnt").exits(1, &["AccessDenied"]);
    mount.shell("rm mnt/name").succeeds();

    mount.run("uploads mnt/name discard").succeeds();
    mount.run("uploads mnt/other discard").succeeds();
    mount.sync();
    assert_eq!(mount.read("name"), b"old");
    assert_objects(&s3, [("name", "old")]);
}

#[test]
fn a_folder_that_comes_back_is_not_hidden_by_a_file_that_had_its_name_for_a_while() {
    let (s3, observer, mut mount) = with_a_stored_checkpoint();
    observer.fail(|seen| (seen.writes() && seen.key == "renamed/shard0").then_some(DENIED));
    mount.shell("cd mnt; mv ck renamed; echo notes > ck").succeeds();
    // After a crash the store may have that file, so its rename leaves a delete behind.
    mount.kill();
    mount.start();
    mount.shell("cd mnt; mv ck notes").succeeds();
    mount.run("sync mnt").exits(1, &["renamed/shard0", "AccessDenied"]);

    mount.run("uploads mnt discard").succeeds();
    assert_shown(&mount, 1);
    mount.sync();
    observer.assert_no_violation();
    assert_shown(&mount, 1);
    s3.assert_has("notes", "notes\n");
}

#[test]
fn a_link_comes_back_when_the_rename_of_a_checkpoint_to_its_old_name_is_discarded() {
    let (_s3, observer, mount) = with_a_stored_checkpoint();
    mount.shell("ln -s elsewhere mnt/name").succeeds();
    mount.sync();
    observer.fail(|seen| (seen.writes() && seen.key == "moved/shard0").then_some(DENIED));
    mount.shell("cd mnt; mv ck moved; mv name ck").succeeds();
    mount.run("sync mnt").exits(1, &["moved/shard0", "AccessDenied"]);
    mount.shell("cd mnt; mv moved name").succeeds();

    mount.run("uploads mnt discard").succeeds();
    assert_eq!(fs::read_link(mount.path("name")).unwrap().to_str(), Some("elsewhere"));
    mount.sync();
    observer.assert_no_violation();
    assert_shown(&mount, 1);
}

#[test]
fn a_removal_is_discarded_once_the_new_save_that_waits_for_it_is_moved_or_removed() {
    for clear_the_way in ["mv ck/shard0 ck/shard1 ck/.metadata kept/", "rm ck/shard0 ck/shard1 ck/.metadata"] {
        let (s3, observer, mount) = with_a_stored_checkpoint();
        observer.fail(|seen| removes_the_marker(seen).then_some(UNAVAILABLE));
        mount.shell("cd mnt; rm -r ck; mkdir kept").succeeds();
        SHARDED.save(&mount, "ck", 2);
        mount.run("sync mnt").exits(1, &["ck/.metadata"]);
        mount.run("uploads mnt discard").exits(1, &["cannot discard the change to ck/.metadata"]);

        mount.shell(&format!("cd mnt; {clear_the_way}")).succeeds();
        mount.run("sync mnt").exits(1, &["ck/.metadata"]);
        mount.run("uploads mnt discard").succeeds();
        mount.sync();
        assert_shown(&mount, 1);
        let kept = SHARDED.files("kept", 2).into_iter().filter(|_| clear_the_way.starts_with("mv"));
        assert_objects(&s3, SHARDED.files("ck", 1).into_iter().chain(kept));
    }
}

#[test]
fn a_rename_is_not_discarded_from_under_a_marker_that_was_written_after_it() {
    let (s3, observer, mount) = with_a_stored_checkpoint();
    observer.fail(|seen| seen.writes().then_some(DENIED));
    mount.shell("cd mnt; mv ck renamed; echo done > renamed/_SUCCESS").succeeds();
    mount.run("sync mnt").exits(1, &["renamed/shard0"]);

    mount.run("uploads mnt discard").exits(1, &["without giving up renamed/_SUCCESS"]);
    mount.run("uploads mnt/renamed/_SUCCESS discard").succeeds();
    mount.run("uploads mnt discard").succeeds();
    mount.sync();
    assert_objects(&s3, SHARDED.files("ck", 1));
}

#[test]
fn discarding_a_rename_keeps_the_checkpoints_empty_folders() {
    let (s3, observer, mount) = with_a_stored_checkpoint();
    mount.shell("mkdir mnt/ck/empty").succeeds();
    mount.sync();
    observer.fail(|seen| (seen.writes() && seen.key.starts_with("renamed/")).then_some(DENIED));
    mount.shell("mv mnt/ck mnt/renamed").succeeds();
    mount.run("sync mnt").exits(1, &["renamed/shard0"]);

    mount.run("uploads mnt discard").succeeds();
    observer.heal();
    mount.sync();
    assert!(mount.path("ck/empty").is_dir());
    assert!(Mount::new(&s3, "").path("ck/empty").is_dir());
}

#[test]
fn the_rename_of_a_checkpoint_that_has_just_been_fsynced_is_discarded_whole() {
    let s3 = Arc::new(S3::new());
    let observer = Observer::start(&s3, |objects| SHARDED.check_whole(objects));
    let mount = Mount::new(&s3, "");
    observer.fail(|seen| (seen.writes() && seen.key == "ck/shard0").then_some(DENIED));
    for (path, content) in SHARDED.files("ck.tmp", 1) {
        write_and_fsync(&mount, &path, content);
    }
    // It fails if a file is still staged, since that is then owed to the store under its new name.
    let _ = fs::rename(mount.path("ck.tmp"), mount.path("ck"));
    mount.run("sync mnt").exits(1, &["ck/shard0", "AccessDenied"]);

    mount.run("uploads mnt discard").succeeds();
    mount.sync();
    observer.assert_no_violation();
    for (path, content) in SHARDED.files("ck.tmp", 1) {
        assert_eq!(mount.read(&path), content, "{path}");
        s3.assert_has(&path, content);
    }
}

#[test]
fn opening_a_shard_whose_copy_is_refused_does_not_let_its_marker_go() {
    let (s3, observer, mount) = with_a_stored_checkpoint();
    observer.fail(|seen| (seen.writes() && seen.key == "renamed/shard0").then_some(DENIED));
    mount.shell("mv mnt/ck mnt/renamed").succeeds();
    mount.run("sync mnt").exits(1, &["renamed/shard0", "AccessDenied"]);

    mount.shell("cd mnt; cat renamed/shard0 > ../same; cat ../same > renamed/shard0").succeeds();
    mount.run("sync mnt").exits(1, &["renamed/shard0", "AccessDenied"]);
    assert_eq!(mount.upload("renamed/.metadata")["waiting_for"], "renamed/shard0");
    observer.heal();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("renamed", 1));
}

#[test]
fn a_marker_that_is_renamed_again_does_not_arrive_without_its_refused_shards() {
    let (s3, observer, mount) = with_a_stored_checkpoint();
    observer.fail(|seen| (seen.writes() && seen.key == "second/shard0").then_some(DENIED));
    mount.shell("mv mnt/ck mnt/second").succeeds();
    mount.run("sync mnt").exits(1, &["second/shard0", "AccessDenied"]);

    mount.shell("mv mnt/second mnt/third").succeeds();
    observer.heal();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("third", 1));
}

#[test]
fn the_removal_of_a_pointer_is_not_discarded_while_a_checkpoint_below_it_is_being_replaced() {
    let s3 = Arc::new(S3::new());
    SHARDED.put(&s3, "ck", 1);
    s3.put("latest", "ck");
    let observer = Observer::start(&s3, |objects| SHARDED.check_whole(objects));
    let mount = Mount::new(&s3, "");
    observer.fail(|seen| (seen.writes() && seen.key == "log").then_some(UNAVAILABLE));
    mount.shell("cd mnt; echo saving > log; rm latest; rm -r ck; mkdir ck").succeeds();
    let mut unfinished = File::create(mount.path("ck/other-shard")).unwrap();
    unfinished.write_all(b"new").unwrap();

    mount.run("uploads mnt/latest discard").exits(1, &["the change to latest without giving up ck/other-shard"]);
    drop(unfinished);
    observer.heal();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, [("ck/other-shard", "new"), ("log", "saving\n")]);
}
