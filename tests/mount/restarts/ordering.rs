//! The bucket keeps its order (W2, W3) when the daemon is killed in the middle of a close or of an `rm -r`.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

/// Longer than any time that the queue gives a program to go on with what it has begun.
const SLOW_TAKE_OVER: &str = "taking-over=sleep(2000)";
/// In each daemon, the first release is overtaken by the calls that follow it.
const LATE_RELEASE: &str = "release=1*sleep(300)";
/// The supervisor gives up on a row of daemons that each served for under half of this.
const SHORTEST_LIFE: Duration = Duration::from_millis(200);

fn observed_store() -> (Arc<S3>, Observer) {
    let s3 = Arc::new(S3::embedded());
    let observer = Observer::start(&s3, |objects| SHARDED.check_whole(objects));
    (s3, observer)
}

/// Unlike `Mount::crash` it starts no command, which on a busy machine could outlast the daemon's timers.
fn crash(mount: &Mount, daemon: Pid) {
    kill_process(daemon, Signal::KILL).unwrap();
    eventually("the daemon is gone", || thread_states(daemon).is_empty());
    rustix::fs::statvfs(mount.path("")).unwrap();
}

/// Another thread closes the file than opened it, so tierfs cannot tell that it is the last close.
fn write_and_close_elsewhere(mount: &Mount, path: &str, content: Vec<u8>) {
    let mut file = File::create(mount.path(path)).unwrap();
    std::thread::spawn(move || file.write_all(&content).unwrap()).join().unwrap();
}

on_both_paths!(
    a_marker_waits_for_a_file_whose_release_was_cut_short,
    a_marker_waits_for_a_release_that_is_sent_again,
    a_release_that_is_sent_again_keeps_two_markers_in_order,
    a_replacement_waits_for_a_release_that_is_sent_again,
    a_rename_out_of_scratch_waits_for_a_release_that_is_sent_again,
    a_file_that_lacks_a_write_stays_unpublished_after_a_kill_at_its_close,
);

fn a_marker_waits_for_a_file_whose_release_was_cut_short(path: DataPath) {
    let (s3, observer) = observed_store();
    // Each daemon gets through its first close, which for a new one is the close that it has to finish.
    let mount = Mount::of(&s3).path_is(path).variable("FAILPOINTS", "closing=1*off->return(daemon)").started();
    let files = SHARDED.files("ck", 1);
    for (path, content) in &files {
        sleep(SHORTEST_LIFE);
        mount.write(path, content);
    }
    // A `sync` would hurry the shards.
    eventually("the marker arrives", || s3.get("ck/.metadata").is_some());
    observer.assert_no_violation();
    assert_objects(&s3, files);
    assert!(mount.log().contains("the daemon has died"));
}

fn a_marker_waits_for_a_release_that_is_sent_again(path: DataPath) {
    let (s3, observer) = observed_store();
    let mount =
        Mount::of(&s3).path_is(path).variable("FAILPOINTS", format!("{SLOW_TAKE_OVER};{LATE_RELEASE}")).started();
    let daemon = mount.daemon_pid();
    sleep(SHORTEST_LIFE);
    SHARDED.save(&mount, "ck", 1);
    // Time for the other releases.
    sleep(Duration::from_millis(50));
    crash(&mount, daemon);
    eventually("the marker arrives", || s3.get("ck/.metadata").is_some());
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 1));
}

fn a_release_that_is_sent_again_keeps_two_markers_in_order(path: DataPath) {
    let (index, state) = ("ck/model.safetensors.index.json", "ck/trainer_state.json");
    let s3 = Arc::new(S3::embedded());
    let observer = Observer::start(&s3, move |objects| match objects.contains_key(state) {
        true if !objects.contains_key(index) => Err("the checkpoint is marked and lacks its index".into()),
        _ => Ok(()),
    });
    let mount = Mount::of(&s3).path_is(path).variable("FAILPOINTS", LATE_RELEASE).started();
    let daemon = mount.daemon_pid();
    sleep(SHORTEST_LIFE);
    fs::create_dir(mount.path("ck")).unwrap();
    write_and_close_elsewhere(&mount, index, b"index".to_vec());
    mount.write(state, "state");
    // Time for the other release.
    sleep(Duration::from_millis(50));
    crash(&mount, daemon);
    eventually("both arrive", || s3.get(index).is_some() && s3.get(state).is_some());
    observer.assert_no_violation();
}

fn a_rename_out_of_scratch_waits_for_a_release_that_is_sent_again(path: DataPath) {
    let (s3, observer) = observed_store();
    // Later than the marker would be sent, and sooner than the rename gives up waiting.
    let mount = Mount::of(&s3).path_is(path).variable("FAILPOINTS", "release=1*sleep(700)");
    let mount = mount.flags("--scratch ck.tmp --scratch ck.new").started();
    let daemon = mount.daemon_pid();
    sleep(SHORTEST_LIFE);
    fs::create_dir(mount.path("ck.tmp")).unwrap();
    for (path, content) in SHARDED.files("ck.tmp", 1) {
        write_and_close_elsewhere(&mount, &path, content);
    }
    // Time for the other releases.
    sleep(Duration::from_millis(50));
    crash(&mount, daemon);
    // Markers wait anyway for a file that leaves the name which it was recovered under.
    fs::rename(mount.path("ck.tmp"), mount.path("ck.new")).unwrap();
    fs::rename(mount.path("ck.new"), mount.path("ck")).unwrap();
    eventually("the marker arrives", || s3.get("ck/.metadata").is_some());
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 1));
}

fn a_replacement_waits_for_a_release_that_is_sent_again(path: DataPath) {
    let s3 = Arc::new(S3::embedded());
    SHARDED.put(&s3, "ck", 1);
    let observer = Observer::start(&s3, |objects| SHARDED.check_resumable(objects));
    let mount = Mount::of(&s3).path_is(path).variable("FAILPOINTS", LATE_RELEASE).started();
    let daemon = mount.daemon_pid();
    assert_eq!(names(mount.path("ck")).len(), 3);
    sleep(SHORTEST_LIFE);

    fs::create_dir(mount.path("ck.tmp")).unwrap();
    for (path, content) in SHARDED.files("ck.tmp", 2) {
        write_and_close_elsewhere(&mount, &path, content);
    }
    // Time for the other releases.
    sleep(Duration::from_millis(50));
    crash(&mount, daemon);
    fs::remove_dir_all(mount.path("ck")).unwrap();
    fs::rename(mount.path("ck.tmp"), mount.path("ck")).unwrap();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 2));
}

fn a_file_that_lacks_a_write_stays_unpublished_after_a_kill_at_its_close(path: DataPath) {
    let s3 = S3::embedded();
    let disk = SmallDisk::new(400);
    let mount = Mount::of(&s3).path_is(path).variable("TIERFS_CACHE_DIR", disk.path("cache"));
    let mount = mount.variable("FAILPOINTS", "closed=1*off->return(daemon)").started();
    mount.write("first close", "");
    let mut file = File::create(mount.path("file")).unwrap();
    file.write_all(b"good").and_then(|()| file.sync_all()).unwrap();
    fs::write(disk.path("filler"), vec![1; 400 * MIB]).unwrap_err();
    assert_eq!(errno(file.write_all(&vec![1; 50 * MIB])), libc::ENOSPC);
    // An fsync makes the daemon look at the disk, as it does by itself many times a second.
    file.sync_all().unwrap_err();
    fs::remove_file(disk.path("filler")).unwrap();
    drop(file);
    eventually("the daemon has died", || mount.log().contains("the daemon has died"));
    mount.run("sync mnt/file").exits(1, &["interrupted"]);
    s3.assert_has("file", "good");

    // An open can be a repair only after the mount has ended.
    mount.run("restart mnt").succeeds();
    drop(File::options().append(true).open(mount.path("file")).unwrap());
    mount.run("sync mnt/file").exits(1, &["interrupted"]);
    s3.assert_has("file", "good");
}

/// Does what an `rm -r` does that comes to the marker last, with a kill just before that.
fn remove_through_a_crash(mount: &Mount, after_crash: impl FnOnce()) {
    let daemon = mount.daemon_pid();
    for shard in SHARDED.shards {
        fs::remove_file(mount.path(&format!("ck/{shard}"))).unwrap();
    }
    crash(mount, daemon);
    after_crash();
    // Time for whatever does not wait, and well under the second that the rest does.
    sleep(Duration::from_millis(200));
    fs::remove_dir_all(mount.path("ck")).unwrap();
    mount.sync();
}

#[test]
fn a_slow_take_over_does_not_count_as_the_end_of_a_removal() {
    let (s3, observer) = observed_store();
    let mount = Mount::of(&s3).variable("FAILPOINTS", SLOW_TAKE_OVER).started();
    SHARDED.save(&mount, "ck", 1);
    mount.sync();
    remove_through_a_crash(&mount, || ());
    observer.assert_no_violation();
    assert!(objects(&s3).is_empty());
}

#[test]
fn a_long_wait_for_the_next_daemon_does_not_count_as_the_end_of_a_removal() {
    let (s3, observer) = observed_store();
    let mount = Mount::new(&s3, "");
    SHARDED.save(&mount, "ck", 1);
    mount.sync();
    let supervisor = pid_of(&mount.glance()["supervisor_pid"]);
    let resuming = std::thread::spawn(move || {
        // Longer than a delete is ever held back while a daemon serves.
        sleep(Duration::from_secs(13));
        kill_process(supervisor, Signal::CONT).unwrap();
    });
    kill_process(supervisor, Signal::STOP).unwrap();
    remove_through_a_crash(&mount, || resuming.join().unwrap());
    observer.assert_no_violation();
    assert!(objects(&s3).is_empty());
}

#[test]
fn an_unsent_marker_whose_files_are_being_removed_stays_held_back() {
    let (s3, observer) = observed_store();
    let mount = Mount::new(&s3, "");
    let sends_shard = |seen: &Seen| seen.writes() && seen.key.contains("shard");
    observer.fail(move |seen| sends_shard(seen).then_some(Fault::Error(503, "SlowDown")));
    SHARDED.save(&mount, "ck", 1);
    eventually("the marker waits for its shards", || s3.take().iter().any(sends_shard));
    remove_through_a_crash(&mount, || observer.heal());
    observer.assert_no_violation();
    assert!(objects(&s3).is_empty());
}
