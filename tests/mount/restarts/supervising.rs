//! The supervisor: upgrades, daemons that fail, and the end of a mount.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, getpgid, kill_process, kill_process_group};

use crate::support::*;

/// A mount in the background, made by the program at `bin/tierfs`.
fn mounted_by_installed_program(s3: &S3) -> Mount {
    let mount = Mount::of(s3);
    mount.shell("mkdir bin; cp \"$TIERFS\" old; ln -s ../old bin/tierfs").succeeds();
    Ran::of(mount.program(mount.file("bin/tierfs")).arg("mount").args(&mount.arguments), b"").succeeds();
    mount
}

fn install(mount: &Mount, script: &str) {
    fs::write(mount.file("bin/new"), format!("#!/bin/sh\n{script}\n")).unwrap();
    mount.shell("chmod +x bin/new; mv bin/new bin/tierfs").succeeds();
}

fn program_of(mount: &Mount) -> String {
    fs::read_link(format!("/proc/{}/exe", mount.daemon_pid())).unwrap().display().to_string()
}

fn has_ended(process: Pid) -> bool {
    thread_states(process).iter().all(|state| *state == 'Z')
}

fn processes(mount: &Mount) -> [Pid; 2] {
    let status = mount.glance();
    ["supervisor_pid", "daemon_pid"].map(|field| pid_of(&status[field]))
}

#[test]
fn restart_hands_the_mount_to_the_installed_program_and_a_crash_does_not() {
    let s3 = S3::new();
    let mount = mounted_by_installed_program(&s3);
    let mut file = File::create(mount.path("file")).unwrap();
    file.write_all(b"old, ").unwrap();
    mount.shell("ln -sf \"$TIERFS\" bin/tierfs; rm old").succeeds();
    mount.crash();
    assert!(program_of(&mount).ends_with("/old (deleted)"));
    assert_eq!(fs::read_to_string(format!("/proc/{}/comm", mount.daemon_pid())).unwrap(), "tierfs\n");
    let restarted = mount.run("restart mnt --json").succeeds().json();
    assert_eq!((pid_of(&restarted["daemon_pid"]), &restarted["daemon_restarts"]), (mount.daemon_pid(), &2.into()));
    mount.crash();
    assert_eq!(program_of(&mount), env!("CARGO_BIN_EXE_tierfs"));
    file.write_all(b"new").and_then(|()| file.sync_all()).unwrap();
    s3.assert_has("file", "old, new");
    assert!(mount.run("status mnt").succeeds().out.contains("restarted 3 times"));
    assert!(mount.log().contains("killed by signal 9"), "{}", mount.log());
}

#[test]
fn if_the_installed_program_fails_to_start_the_old_one_serves_on() {
    let s3 = S3::new();
    let mount = mounted_by_installed_program(&s3);
    let mut file = File::create(mount.path("file")).unwrap();
    let mut unlinked = File::create(mount.path("unlinked")).unwrap();
    fs::remove_file(mount.path("unlinked")).unwrap();
    let first = mount.daemon_pid();
    fs::remove_file(mount.file("bin/tierfs")).unwrap();
    mount.run("restart mnt").exits(1, &["serves on", "bin/tierfs", "No such file"]);
    install(&mount, "exit 3");
    mount.run("restart mnt").exits(1, &["serves on", "status 3"]);
    assert_eq!(mount.daemon_pid(), first, "these are noticed with no pause");

    install(&mount, "FAILPOINTS=take-over=return exec \"$TIERFS\" \"$@\"");
    mount.run("restart mnt").exits(1, &["serves on", "a test says so"]);
    assert!(program_of(&mount).ends_with("/old"));
    unlinked.write_all(b"still there").and_then(|()| unlinked.sync_all()).unwrap();
    file.write_all(b"whole").and_then(|()| file.sync_all()).unwrap();
    s3.assert_has("file", "whole");
}

#[test]
fn a_daemon_that_keeps_dying_is_given_up_and_its_callers_get_an_error() {
    let s3 = S3::embedded();
    let mut mount = Mount::of(&s3).variable("FAILPOINTS", "step-recorded=return(daemon)").started();
    let error = errno(fs::create_dir(mount.path("poison")));
    assert!([libc::ECONNABORTED, libc::ENOTCONN].contains(&error), "{error}");
    assert_eq!(mount.wait_for_exit(), Some(1));
    assert!(mount.log().contains("giving up after 10 daemons in a row") && mount.log().contains("signal 9"));
    assert_eq!(errno(fs::write(mount.path("file"), "not to the bare folder")), libc::ENOTCONN);
    mount.run("status mnt").exits(1, &["not running"]);
    mount.set("FAILPOINTS", "");
    mount.start();
    fs::create_dir(mount.path("poison")).unwrap();
}

#[test]
fn a_daemon_that_keeps_running_out_of_memory_is_given_up_too() {
    let s3 = S3::embedded();
    let mut mount = Mount::of(&s3).variable("FAILPOINTS", "out-of-memory=return").started();
    for _ in 0..10 {
        let daemon = mount.daemon_pid();
        // One that somebody kills after this long does not count.
        std::thread::sleep(std::time::Duration::from_millis(200));
        kill_process(daemon, Signal::KILL).unwrap();
        eventually("it has gone", || has_ended(daemon));
    }
    assert_eq!(mount.wait_for_exit(), Some(1));
    assert!(mount.log().contains("giving up") && mount.log().contains("lack of memory"));
}

#[test]
fn while_a_daemon_takes_over_a_restart_waits_for_it_and_a_second_signal_does_not() {
    let s3 = S3::embedded();
    let mut mount = Mount::of(&s3).variable("FAILPOINTS", "take-over=sleep(1000)").started();
    let kill_daemon = |mount: &Mount| {
        let deaths = mount.log().matches("starting another").count();
        kill_process(mount.daemon_pid(), Signal::KILL).unwrap();
        eventually("another is starting", || mount.log().matches("starting another").count() > deaths);
    };
    kill_daemon(&mount);
    mount.signal(Signal::USR2);
    eventually("the restart has followed", || mount.glance()["daemon_restarts"] == 2);

    kill_daemon(&mount);
    mount.signal(Signal::TERM);
    mount.signal(Signal::INT);
    assert_eq!(mount.wait_for_exit(), Some(1));
    assert!(!mount.is_mounted() && mount.log().contains("stopping with no daemon"));
}

#[test]
fn a_daemon_that_is_stopped_is_replaced() {
    let s3 = S3::embedded();
    s3.put("file", "hello");
    let mount = Mount::of(&s3).variable("FAILPOINTS", "hung-after=return(3)").started();
    kill_process(mount.daemon_pid(), Signal::STOP).unwrap();
    assert_eq!(mount.read("file"), b"hello");
    eventually("the log says why", || mount.log().contains("it hung"));
}

#[test]
fn a_daemon_whose_fuse_threads_are_all_stuck_is_replaced() {
    let s3 = S3::embedded();
    // Each daemon serves 100 lookups, and then none.
    let mount = Mount::of(&s3).variable("FAILPOINTS", "hung-after=return(3);lookup=100*off->sleep(600000)").started();
    let missing = |number: usize| assert_eq!(errno(mount.path(&number.to_string()).metadata()), libc::ENOENT);
    (0..100).for_each(missing);
    std::thread::scope(|scope| (100..180).for_each(|number| drop(scope.spawn(move || missing(number)))));
    assert_eq!(mount.glance()["daemon_restarts"], 1);
}

#[test]
fn a_store_that_hangs_is_no_reason_to_replace_the_daemon() {
    let s3 = S3::embedded();
    let mount = Mount::of(&s3).flags("--store-timeout 6s").variable("FAILPOINTS", "hung-after=return(3)").started();
    s3.fail(|_| Some(Fault::Hold));
    assert_eq!(errno(fs::read(mount.path("file"))), libc::EIO);
    assert_eq!(mount.glance()["daemon_restarts"], 0);
}

#[test]
fn every_way_of_unmounting_drains_and_leaves_no_process() {
    let s3 = S3::new();
    let mount = Mount::of(&s3);
    for (number, way) in ["\"$TIERFS\" unmount mnt", "umount mnt", "kill $1", "kill $2"].into_iter().enumerate() {
        mount.try_mount().succeeds();
        mount.write(&number.to_string(), "saved");
        mount.crash();
        let [supervisor, daemon] = processes(&mount);
        eventually("it is not busy", || mount.shell(&format!("set -- {supervisor} {daemon}; {way}")).code == 0);
        eventually("both have ended", || has_ended(supervisor) && has_ended(daemon));
        assert!(!mount.is_mounted(), "{way}");
        s3.assert_has(&number.to_string(), "saved");
    }
}

#[test]
fn in_the_foreground_both_are_in_the_callers_group_and_its_signal_counts_once() {
    let s3 = S3::embedded();
    let mount = Mount::of(&s3);
    let mut command = mount.command("mount --foreground --log-level error");
    let mut supervisor = command.args(&mount.arguments).process_group(0).spawn().unwrap();
    let group = Pid::from_child(&supervisor);
    eventually("it serves", || mount.run("status mnt").code == 0);
    mount.crash();
    assert_eq!(processes(&mount).map(|process| getpgid(Some(process)).unwrap()), [group; 2]);
    s3.hold_writes_of_files();
    mount.write("file", "drained");
    kill_process_group(group, Signal::INT).unwrap();
    eventually("it drains", || !mount.is_mounted() && s3.has_seen(Verb::Put, "file"));
    s3.heal();
    assert!(supervisor.wait().unwrap().success());
}

#[test]
fn a_crash_during_the_drain_does_not_end_it() {
    // A node of a group finds its mount gone before it hears of the signal.
    for is_in_group in [false, true] {
        let s3 = S3::embedded();
        let cluster = Cluster::new(&s3, 2);
        let _other = cluster.node(1).started();
        let mut mount = if is_in_group { cluster.node(0).started() } else { Mount::new(&s3, "") };
        let daemon = mount.daemon_pid();
        s3.hold_writes_of_files();
        mount.write("file", "drained");
        mount.signal(Signal::TERM);
        eventually("it drains", || !mount.is_mounted() && s3.has_seen(Verb::Put, "file"));
        kill_process(daemon, Signal::KILL).unwrap();
        eventually("the next one drains", || mount.log().matches("serving").count() == 2);
        s3.heal();
        assert_eq!(mount.wait_for_exit(), Some(0));
        s3.assert_has("file", "drained");
    }
}

#[test]
fn a_command_that_is_waiting_goes_on_with_the_next_daemon() {
    let s3 = S3::embedded();
    let mount = Mount::new(&s3, "");
    s3.hold_writes_of_files();
    mount.write("file", "synced");
    let mut sync = mount.command("sync mnt").stdout(Stdio::null()).spawn().unwrap();
    eventually("it waits", || s3.has_seen(Verb::Put, "file"));
    mount.crash();
    s3.heal();
    assert!(sync.wait().unwrap().success());
    s3.assert_has("file", "synced");
}

#[test]
fn in_the_background_the_daemon_outlives_its_supervisor() {
    let s3 = S3::new();
    let mount = Mount::of(&s3);
    mount.try_mount().succeeds();
    let [supervisor, daemon] = processes(&mount);
    kill_process(supervisor, Signal::KILL).unwrap();
    eventually("it has noticed", || mount.run("restart mnt").err.contains("supervisor has been killed"));
    mount.write("file", "saved");
    eventually("it unmounts", || mount.run("unmount mnt").code == 0);
    eventually("it has ended", || has_ended(daemon));
    s3.assert_has("file", "saved");
}

#[test]
fn an_ordinary_users_mount_outlives_its_daemon_and_the_folder_that_it_was_made_from() {
    let mount = Mount::with_arguments("");
    // In a private mount namespace, with the device mode that distributions ship.
    let script = r#"
        mkdir dev src here; mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
        cp "$TIERFS" tierfs; chmod 755 .; chown -R 65534:65534 . 2>/dev/null
        trap './tierfs unmount --force mnt 2>/dev/null || true' EXIT
        setpriv --reuid 65534 --regid 65534 --clear-groups sh -ec '
            (cd here; "$HOME/tierfs" mount ../src ../mnt --cache-dir ../cache); rmdir here
            exec 3>mnt/file; echo before >&3
            kill -KILL $(./tierfs status mnt --json | sed -n "s/.*\"daemon_pid\": *\([0-9]*\).*/\1/p")
            echo between >&3
            ./tierfs restart mnt >/dev/null
            echo after >&3; exec 3>&-
            ./tierfs unmount mnt >/dev/null'
        cat src/file"#;
    let ran = Ran::of(mount.program("unshare").args(["-m", "sh", "-ec", script]), b"").succeeds();
    assert_eq!(ran.out, "before\nbetween\nafter\n");
}

#[test]
fn the_nodes_of_a_group_outlive_their_daemons() {
    let s3 = S3::embedded();
    let cluster = Cluster::new(&s3, 2);
    let writer = cluster.node(0).started();
    let mut other = cluster.node(1);
    other.arguments.retain(|argument| argument != "mnt");
    other.is_cache_node = true;
    let other = other.started();
    let mut shard = File::create(writer.path("shard")).unwrap();
    writer.crash();
    other.crash();
    other.run("restart cache").succeeds();
    shard.write_all(b"whole").unwrap();
    drop(shard);
    writer.write("_SUCCESS", "");
    writer.sync();
    assert_eq!(s3.keys(), ["_SUCCESS", "shard"]);
    eventually("they see each other", || writer.glance()["group"]["unreachable"] == 0);
}

#[test]
fn a_frozen_peer_holds_up_neither_a_take_over_nor_a_signal_and_still_holds_back_a_marker() {
    let s3 = S3::embedded();
    let cluster = Cluster::new(&s3, 2);
    // Waiting for that peer would take longer than a daemon is given to take over.
    let [mut mount, other] = cluster.start("--peer-timeout 1m");
    // Only a node that may have unsent files holds a marker back.
    s3.fail(|seen| (seen.writes() && seen.key.ends_with("of-the-peer")).then_some(Fault::Hold));
    other.write("of-the-peer", "whole");
    mount.write("shard", "whole");
    mount.write("_SUCCESS", "");
    let frozen = processes(&other);
    frozen.iter().for_each(|process| kill_process(*process, Signal::STOP).unwrap());
    mount.crash();
    mount.run("restart mnt").succeeds();
    assert_eq!(mount.glance()["daemon_restarts"], 2);
    eventually("the shard is uploaded", || s3.get("shard").is_some());
    mount.signal(Signal::TERM);
    eventually("it is unmounted", || !mount.is_mounted());
    assert_eq!(s3.keys(), ["shard"]);
    s3.heal();
    frozen.iter().for_each(|process| kill_process(*process, Signal::CONT).unwrap());
    assert_eq!(mount.wait_for_exit(), Some(0));
    assert_eq!(s3.keys(), ["_SUCCESS", "of-the-peer", "shard"]);
}
