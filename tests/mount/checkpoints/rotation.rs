//! Replacing and rotating checkpoints: at every request, a marked checkpoint in the bucket is whole.

use std::sync::Arc;
use std::time::Duration;

use super::*;

#[test]
fn replacing_a_checkpoint_with_a_pending_one_never_marks_mixed_shards() {
    let s3 = Arc::new(S3::new());
    SHARDED.put(&s3, "ck", 1);
    let observer = Observer::start(&s3, |objects| SHARDED.check_whole(objects));
    let mount = Mount::new(&s3, "");

    SHARDED.save(&mount, "ck.tmp", 2);
    mount.shell("cd mnt; rm -r ck; mv ck.tmp ck").succeeds();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 2));
}

#[test]
fn replacing_a_checkpoint_with_a_stored_one_always_leaves_a_whole_one() {
    let s3 = Arc::new(S3::new());
    SHARDED.put(&s3, "ck", 1);
    let observer = Observer::start(&s3, |objects| SHARDED.check_resumable(objects));
    let mount = Mount::new(&s3, "");

    SHARDED.save(&mount, "ck.tmp", 2);
    mount.sync();
    mount.shell("cd mnt; rm -r ck; mv ck.tmp ck").succeeds();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 2));
}

#[test]
fn replacing_a_checkpoint_with_one_whose_marker_was_just_renamed_always_leaves_a_whole_one() {
    let s3 = Arc::new(S3::new());
    SHARDED.put(&s3, "ck", 1);
    let observer = Observer::start(&s3, |objects| SHARDED.check_resumable(objects));
    let mount = Mount::new(&s3, "");

    for (path, content) in SHARDED.files("ck.tmp", 2) {
        mount.write(&format!("{path}.part"), content);
        fs::rename(mount.path(&format!("{path}.part")), mount.path(&path)).unwrap();
    }
    mount.shell("cd mnt; rm -r ck; mv ck.tmp ck").succeeds();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 2));
}

#[test]
fn replacing_a_checkpoint_with_one_whose_lock_was_just_removed_always_leaves_a_whole_one() {
    let s3 = Arc::new(S3::new());
    SHARDED.put(&s3, "ck", 1);
    let observer = Observer::start(&s3, |objects| SHARDED.check_resumable(objects));
    let mount = Mount::new(&s3, "");

    mount.write("ck.tmp/lock", "held");
    SHARDED.save(&mount, "ck.tmp", 2);
    mount.shell("cd mnt; rm ck.tmp/lock; rm -r ck; mv ck.tmp ck").succeeds();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 2));
}

#[test]
fn a_marker_is_not_published_after_its_shard_was_deleted_unsent() {
    let s3 = Arc::new(S3::new());
    let observer = Observer::start(&s3, |objects| TRAINER.check_whole(objects));
    let mount = Mount::new(&s3, "");
    observer.fail(|seen| (seen.writes() && seen.key.ends_with("optimizer.pt")).then_some(UNAVAILABLE));
    TRAINER.save(&mount, "ck1", 1);
    TRAINER.save(&mount, "ck2", 2);
    eventually("the uploads are under way", || s3.has_seen(Verb::Put, "ck1/optimizer.pt"));

    // The pause is the job's: unlinking a large file takes a while.
    for name in ["optimizer.pt", "trainer_state.json", "model.safetensors"] {
        fs::remove_file(mount.path("ck1").join(name)).unwrap();
        std::thread::sleep(Duration::from_millis(50));
    }
    fs::remove_dir(mount.path("ck1")).unwrap();
    observer.heal();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, TRAINER.files("ck2", 2));
}

/// Both files are stored, and `latest` is a commit marker.
fn back_up_the_latest_pointer(before_the_drain: impl Fn(&mut Mount)) {
    let s3 = Arc::new(S3::new());
    s3.put("latest", "step 2");
    s3.put("latest.bak", "step 1");
    s3.put("unrelated/file", "stored");
    let observer = Observer::start(&s3, |objects| {
        let is_kept = objects.values().any(|body| body == "step 2");
        if is_kept { Ok(()) } else { Err("the pointer was deleted before it was copied".into()) }
    });
    let mut mount = Mount::new(&s3, "");

    observer.fail(|seen| seen.writes().then_some(UNAVAILABLE));
    mount.shell("cd mnt; rm latest.bak; mv latest latest.bak; rm unrelated/file").succeeds();
    before_the_drain(&mut mount);
    observer.heal();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, [("latest.bak", "step 2")]);
}

#[test]
fn renaming_a_marker_over_a_deleted_file_drains() {
    back_up_the_latest_pointer(|_| {});
}

#[test]
fn renaming_a_marker_over_a_deleted_file_drains_after_a_crash() {
    back_up_the_latest_pointer(|mount| {
        mount.kill();
        mount.start();
    });
}

/// `work` moves a shard that cannot be sent to `ck/new/shard`, while a marker waits for it.
fn assert_marker_still_waits(fault: Fault, work: &str) {
    let s3 = Arc::new(S3::new());
    let observer = Observer::start(&s3, |objects| {
        let has_shard = objects.keys().any(|key| key.ends_with("/shard"));
        if has_shard || !objects.contains_key("ck/_SUCCESS") { Ok(()) } else { Err("the marker is alone".into()) }
    });
    let mount = Mount::new(&s3, "--store-timeout 2s");
    observer.fail(move |seen| (seen.writes() && seen.key.ends_with("/shard")).then_some(fault));
    mount.shell("mkdir -p mnt/ck/old; cd mnt/ck; printf weights > old/shard; printf done > _SUCCESS").succeeds();
    mount.run("sync mnt").exits(1, &["ck/_SUCCESS"]);

    mount.shell(&format!("cd mnt/ck; {work}")).succeeds();
    mount.run("sync mnt").exits(1, &["ck/_SUCCESS"]);
    observer.heal();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, [("ck/_SUCCESS", "done"), ("ck/new/shard", "weights")]);
}

#[test]
fn a_marker_still_waits_for_a_shard_whose_folder_is_renamed_below_it() {
    assert_marker_still_waits(UNAVAILABLE, "mv old new");
    assert_marker_still_waits(UNAVAILABLE, "mv old between; mv between new");
}

#[test]
fn a_marker_still_waits_for_a_shard_that_is_renamed_and_written_again() {
    assert_marker_still_waits(UNAVAILABLE, "mv old new; printf weights 1<> new/shard");
}

#[test]
fn a_marker_still_waits_for_a_refused_shard_that_is_renamed() {
    assert_marker_still_waits(Fault::Error(403, "AccessDenied"), "mv old new");
}

/// The removal of each marker waits for all earlier ones, so there are 2^64 paths through them.
#[test]
fn a_folder_with_a_marker_for_each_rank_can_be_replaced() {
    let s3 = S3::new();
    for rank in 0..64 {
        s3.put(&format!("ck/{rank}.done"), "old");
    }
    let mount = Mount::new(&s3, "--marker *.done");

    assert_returns(&mount, "cd mnt; rm -r ck; mkdir ck; printf new > ck/shard; sync ck/shard");
    mount.sync();
    assert_objects(&s3, [("ck/shard", "new")]);
}

/// Removing a marker asks of each planned delete in its folder whether any put waits for it.
#[test]
fn a_marker_can_be_removed_while_the_removals_of_many_others_wait() {
    let s3 = S3::new();
    for name in (0..64).map(|rank| format!("ck/{rank}.done")).chain(["ck/_SUCCESS".into()]) {
        s3.put(&name, "old");
    }
    let mount = Mount::new(&s3, "--marker *.done --store-timeout 2s");
    refuse_deletes(&s3);
    mount.shell("rm mnt/ck/*.done").succeeds();
    mount.run("sync mnt").exits(1, &[".done"]);

    assert_returns(&mount, "rm mnt/ck/_SUCCESS");
    s3.heal();
    mount.sync();
    assert_eq!(names(mount.path("ck")), [""; 0]);
}
