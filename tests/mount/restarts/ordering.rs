//! A checkpoint that is being saved or removed when the daemon is killed is never marked while it lacks a file (W2).

use std::fs;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Signal, kill_process};

use crate::support::*;

/// Longer than any time that the queue gives a program to go on with what it has begun.
const SLOW_TAKE_OVER: &str = "taking-over=sleep(2000)";
/// A daemon that is killed sooner than this counts as one that cannot start.
const SHORTEST_LIFE: Duration = Duration::from_millis(200);

fn observed_store() -> (Arc<S3>, Observer) {
    let s3 = Arc::new(S3::embedded());
    let observer = Observer::start(&s3, |objects| SHARDED.check_whole(objects));
    (s3, observer)
}

fn wait_for_a_restart(mount: &Mount) {
    eventually("the daemon has been replaced", || mount.glance()["daemon_restarts"].as_u64() > Some(0));
}

on_both_paths!(a_marker_waits_for_a_file_whose_release_was_cut_short, a_marker_waits_for_a_release_that_is_sent_again);

fn a_marker_waits_for_a_file_whose_release_was_cut_short(path: DataPath) {
    let (s3, observer) = observed_store();
    // The next daemon has to get through the same release.
    let mount = Mount::of(&s3).path_is(path).variable("FAILPOINTS", "closing=1*off->return(daemon)").started();
    let files = SHARDED.files("ck", 1);
    for (path, content) in &files {
        sleep(SHORTEST_LIFE);
        mount.write(path, content);
    }
    wait_for_a_restart(&mount);
    // A `sync` would hurry the shards.
    eventually("the marker arrives", || s3.get("ck/.metadata").is_some());
    observer.assert_no_violation();
    assert_objects(&s3, files);
}

fn a_marker_waits_for_a_release_that_is_sent_again(path: DataPath) {
    let (s3, observer) = observed_store();
    // In each daemon the first release is overtaken by the marker's.
    let failpoints = format!("{SLOW_TAKE_OVER};release=1*sleep(300)");
    let mount = Mount::of(&s3).path_is(path).variable("FAILPOINTS", failpoints).started();
    let daemon = mount.daemon_pid();
    sleep(SHORTEST_LIFE);
    SHARDED.save(&mount, "ck", 1);
    // Time for the other releases.
    sleep(Duration::from_millis(50));
    kill_process(daemon, Signal::KILL).unwrap();
    eventually("the marker arrives", || s3.get("ck/.metadata").is_some());
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 1));
}

/// Does what an `rm -r` does that comes to the marker last, with a kill just before that.
fn remove_through_a_crash(mount: &Mount, after_crash: impl FnOnce()) {
    for shard in SHARDED.shards {
        fs::remove_file(mount.path(&format!("ck/{shard}"))).unwrap();
    }
    mount.crash();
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
fn an_unsent_marker_whose_files_are_being_removed_stays_held_back() {
    let (s3, observer) = observed_store();
    let mount = Mount::new(&s3, "");
    observer.fail(|seen| (seen.writes() && seen.key.contains("shard")).then_some(Fault::Error(503, "SlowDown")));
    SHARDED.save(&mount, "ck", 1);
    eventually("the marker waits for its shards", || s3.take().iter().any(|seen| seen.key.contains("shard")));
    remove_through_a_crash(&mount, || observer.heal());
    observer.assert_no_violation();
    assert!(objects(&s3).is_empty());
}
