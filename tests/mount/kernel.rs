//! Corners of the kernel's side of FUSE.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::process::Child;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

/// A program whose lookup the store never answers.
fn stalled(s3: &S3, mount: &Mount, script: &str) -> Child {
    s3.fail(|seen| seen.query.contains("stalled").then_some(Fault::Hold));
    let program = mount.program("sh").args(["-c", script]).spawn().unwrap();
    eventually("it waits for the store", || s3.take().iter().any(|seen| seen.query.contains("stalled")));
    program
}

#[test]
fn a_waiting_program_can_be_killed_and_other_signals_leave_it_waiting() {
    let s3 = S3::embedded();
    s3.put("stalled", "hello");
    let mount = Mount::new(&s3, "--store-timeout 1h");
    let mut killed = stalled(&s3, &mount, "exec cat mnt/stalled-too");
    let mut signalled = stalled(&s3, &mount, "trap : USR1; read -r word < mnt/stalled; test $word = hello");
    kill_process(Pid::from_child(&signalled), Signal::USR1).unwrap();
    kill_process(Pid::from_child(&killed), Signal::TERM).unwrap();
    eventually("it has ended", || killed.try_wait().unwrap().is_some());
    s3.heal();
    assert!(signalled.wait().unwrap().success());
}

#[test]
fn pages_from_fadvise_do_not_outlive_a_passthrough_write() {
    let s3 = S3::new();
    s3.put("file", "old");
    let mount = Mount::on(&s3, DataPath::Passthrough, "");
    let file = File::options().read(true).write(true).open(mount.path("file")).unwrap();
    let reads = || mount.status("")["counters"]["daemon_reads"].clone();
    let before = reads();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::WillNeed).unwrap();
    // From Linux 7.4 the advice goes to the cache file, and no read comes to wait for.
    let _ = (0..20).find(|_| reads() != before);
    file.write_all_at(b"new", 0).unwrap();
    drop(file);
    eventually("it is released", || mount.counter("open_files") == 0);
    let through_daemon = File::options().read(true).write(true).custom_flags(libc::O_SYNC).open(mount.path("file"));
    assert_eq!(std::io::read_to_string(through_daemon.unwrap()).unwrap(), "new");
}

#[test]
fn creating_a_name_that_has_appeared_since_the_kernel_asked_opens_it() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "--negative-ttl 1h");
    assert!(!mount.path("file").exists());
    s3.put("file", "theirs, ");
    mount.run("refresh mnt/file").succeeds();
    assert_eq!(mount.shell("echo ours >> mnt/file; cat mnt/file").succeeds().out, "theirs, ours\n");
}

#[test]
fn a_closed_file_is_uploaded_though_the_unmount_overtook_its_release() {
    let s3 = S3::new();
    let mut mount = Mount::of(&s3).variable("FAILPOINTS", "release=return").started();
    mount.shell("echo whole > mnt/file").succeeds();
    mount.signal(Signal::TERM);
    assert_eq!(mount.wait_for_exit(), Some(0));
    s3.assert_has("file", "whole\n");
}
