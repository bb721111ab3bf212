//! `flock` and `fcntl` locks across the nodes of a group.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Child;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

on_etcd_and_on_peers!(
    a_node_waits_for_the_lock_that_another_holds,
    a_lock_keeps_the_nodes_from_losing_each_others_updates,
    a_dead_nodes_locks_end_and_the_others_stay,
);

/// As Python's `filelock` opens it.
fn open(node: &Mount, path: &str) -> File {
    File::options().read(true).write(true).create(true).truncate(true).open(node.path(path)).unwrap()
}

fn locked(node: &Mount, path: &str) -> File {
    let file = open(node, path);
    file.lock().unwrap();
    file
}

fn is_free(node: &Mount, path: &str) -> bool {
    match File::open(node.path(path)).unwrap().try_lock() {
        Ok(()) => true,
        Err(TryLockError::WouldBlock) => false,
        Err(TryLockError::Error(error)) => panic!("{error}"),
    }
}

/// A `flock` that has got as far as waiting for its lock.
fn waiter(node: &Mount, path: &str) -> Child {
    let child = node.program("flock").args([&format!("mnt/{path}"), "true"]).spawn().unwrap();
    let call = Path::new("/proc").join(child.id().to_string()).join("syscall");
    let is_in_flock = || fs::read_to_string(&call).unwrap().starts_with(&format!("{} ", libc::SYS_flock));
    eventually("it waits", is_in_flock);
    child
}

fn fcntl(file: &File, command: i32, kind: i32, start: i64, length: i64) -> io::Result<(i32, i64, i64)> {
    let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: start, l_len: length, l_pid: 0 };
    // SAFETY: the descriptor is open, and `lock` outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        0 => Ok((lock.l_type.into(), lock.l_start, lock.l_len)),
        _ => Err(io::Error::last_os_error()),
    }
}

fn a_node_waits_for_the_lock_that_another_holds(discovery: Discovery) {
    let s3 = S3::embedded();
    let cluster = Cluster::found_by(discovery, &s3, 2);
    let [a, b] = cluster.start("");
    let held = locked(&a, "lock");
    assert_eq!([is_free(&a, "lock"), is_free(&b, "lock")], [false; 2]);
    let mut waiting = waiter(&b, "lock");
    let mut interrupted = waiter(&b, "lock");
    kill_process(Pid::from_child(&interrupted), Signal::TERM).unwrap();
    assert_eq!(interrupted.wait().unwrap().signal(), Some(libc::SIGTERM));
    b.shell("flock --timeout 0.2 mnt/lock true").exits(1, &[]);
    assert!(waiting.try_wait().unwrap().is_none());
    held.unlock().unwrap();
    assert!(waiting.wait().unwrap().success());

    let [on_a, on_b] = [&a, &b].map(|node| File::open(node.path("lock")).unwrap());
    on_a.lock_shared().unwrap();
    on_b.try_lock_shared().unwrap();
    assert!(matches!(held.try_lock(), Err(TryLockError::WouldBlock)));
    on_a.unlock().unwrap();
    on_b.try_lock().unwrap();
    drop(on_b);
    held.lock().unwrap();
}

fn a_lock_keeps_the_nodes_from_losing_each_others_updates(discovery: Discovery) {
    let s3 = S3::embedded();
    let cluster = Cluster::found_by(discovery, &s3, 3);
    let nodes: [Mount; 3] = cluster.start("");
    nodes[0].write("count", "0");
    in_parallel(&[0, 0, 1, 2], |node| {
        for _ in 0..10 {
            let _lock = locked(&nodes[*node], "count.lock");
            let count: u32 = String::from_utf8(nodes[*node].read("count")).unwrap().parse().unwrap();
            nodes[*node].write("count", (count + 1).to_string());
        }
    });
    nodes.iter().for_each(Mount::sync);
    s3.assert_has("count", "40");
}

/// The node that dies has taken the first lock, and so is the lock server.
fn a_dead_nodes_locks_end_and_the_others_stay(discovery: Discovery) {
    let s3 = S3::embedded();
    s3.put("of-the-dead", "");
    let cluster = Cluster::found_by(discovery, &s3, 3);
    let [mut dead, holder, other] = cluster.start("");
    let _of_the_dead = locked(&dead, "of-the-dead");
    let kept = locked(&holder, "kept");
    let mut waiting = waiter(&other, "of-the-dead");
    dead.kill();
    assert!(waiting.wait().unwrap().success());
    assert!(!is_free(&other, "kept"));
    kept.unlock().unwrap();
    assert!(is_free(&other, "kept"));
}

#[test]
fn fcntl_locks_cover_ranges_and_end_with_any_close_by_their_process() {
    let s3 = S3::embedded();
    let [a, b] = Cluster::new(&s3, 2).start("");
    let [on_a, on_b] = [open(&a, "db"), open(&b, "db")];
    fcntl(&on_a, libc::F_SETLK, libc::F_WRLCK, 0, 100).unwrap();
    fcntl(&on_a, libc::F_SETLK, libc::F_UNLCK, 40, 20).unwrap();
    fcntl(&on_a, libc::F_SETLK, libc::F_RDLCK, 80, 0).unwrap();
    assert_eq!(fcntl(&on_b, libc::F_GETLK, libc::F_RDLCK, 50, 0).unwrap(), (libc::F_WRLCK, 60, 20));
    assert_eq!(fcntl(&on_b, libc::F_GETLK, libc::F_WRLCK, 500, 1).unwrap(), (libc::F_RDLCK, 80, 0));
    assert_eq!(fcntl(&on_b, libc::F_GETLK, libc::F_WRLCK, 40, 20).unwrap().0, libc::F_UNLCK);
    assert_eq!(errno(fcntl(&on_b, libc::F_SETLK, libc::F_RDLCK, 39, 2)), libc::EAGAIN);
    fcntl(&on_b, libc::F_OFD_SETLK, libc::F_WRLCK, 40, 20).unwrap();
    assert_eq!(errno(fcntl(&on_b, libc::F_SETLK, libc::F_RDLCK, 45, 1)), libc::EAGAIN);
    on_b.try_lock().expect("flock and fcntl do not meet");

    drop(on_a.try_clone().unwrap());
    fcntl(&on_b, libc::F_OFD_SETLK, libc::F_WRLCK, 0, 0).unwrap();
    drop(on_b.try_clone().unwrap());
    assert_eq!(errno(fcntl(&on_a, libc::F_SETLK, libc::F_RDLCK, 0, 1)), libc::EAGAIN);
    drop(on_b);
    fcntl(&on_a, libc::F_SETLKW, libc::F_WRLCK, 0, 0).unwrap();
}

#[test]
fn a_lock_follows_its_file_when_the_holders_node_renames_or_removes_it() {
    let s3 = S3::embedded();
    s3.put("run/lock", "");
    let [a, b] = Cluster::new(&s3, 2).start("");
    let held = File::open(a.path("run/lock")).unwrap();
    held.lock().unwrap();
    fs::rename(a.path("run"), a.path("moved")).unwrap();
    b.write("run/lock", "");
    assert_eq!([is_free(&a, "moved/lock"), is_free(&b, "moved/lock"), is_free(&b, "run/lock")], [false, false, true]);

    let of_the_same_file = File::open(a.path("moved/lock")).unwrap();
    fs::remove_file(a.path("moved/lock")).unwrap();
    a.write("moved/lock", "");
    assert!(is_free(&b, "moved/lock"));
    assert!(matches!(of_the_same_file.try_lock(), Err(TryLockError::WouldBlock)));
}

#[test]
fn locks_and_their_waiters_outlive_the_daemons() {
    let s3 = S3::embedded();
    let nodes: [Mount; 3] = Cluster::new(&s3, 3).start("");
    let on_server = locked(&nodes[0], "first");
    let elsewhere = locked(&nodes[1], "second");
    let mut waiting = waiter(&nodes[2], "second");
    for crashed in &nodes {
        crashed.crash();
        for node in &nodes {
            assert_eq!([is_free(node, "first"), is_free(node, "second")], [false; 2]);
        }
    }
    nodes[1].run("restart mnt").succeeds();
    assert!(waiting.try_wait().unwrap().is_none());
    on_server.unlock().unwrap();
    elsewhere.unlock().unwrap();
    assert!(waiting.wait().unwrap().success());
}

#[test]
fn locks_go_on_when_the_lock_server_unmounts_and_while_etcd_is_down() {
    let s3 = S3::embedded();
    let mut cluster = Cluster::found_by(Discovery::Etcd, &s3, 3);
    let [mut server, holder, other] = cluster.start("");
    let first = locked(&server, "first");
    let kept = locked(&holder, "kept");
    cluster.etcd.take().unwrap().stop();
    drop(first);
    server.unmount();
    assert_eq!([is_free(&other, "first"), is_free(&other, "kept")], [true, false]);
    kept.unlock().unwrap();
}

#[test]
fn a_node_that_is_cut_off_gets_no_lock_and_learns_that_it_has_lost_its_own() {
    let (s3, network) = (S3::embedded(), Network::new(3));
    s3.put("lost", "");
    let [a, _b, cut_off] = network.start_group(&s3, "--peer-timeout 2s");
    let [lost, wanted] = [locked(&cut_off, "lost"), open(&cut_off, "wanted")];
    network.connect(2, false);
    let taken_over = File::open(a.path("lost")).unwrap();
    taken_over.lock().unwrap();
    assert_eq!(errno(lost.sync_all()), libc::EIO);
    assert_eq!(errno(wanted.try_lock().map_err(io::Error::from)), libc::ENOLCK);
    assert!(cut_off.log().contains("reaches no lock server"), "{}", cut_off.log());

    network.connect(2, true);
    wanted.lock().unwrap();
    assert_eq!(errno(lost.unlock()), libc::EIO);
    assert!(matches!(lost.try_lock(), Err(TryLockError::WouldBlock)));
    taken_over.unlock().unwrap();
    lost.try_lock().unwrap();
}

#[test]
fn the_silent_members_of_an_earlier_mount_hold_back_no_lock_and_no_folder() {
    let (s3, network) = (S3::embedded(), Network::new(3));
    let [mut seed, _others @ ..] = network.start_group::<3>(&s3, "--peer-timeout 2s");
    seed.unmount();
    network.connect(0, false);
    seed.start();
    fs::create_dir(seed.path("run")).unwrap();
    open(&seed, "run/lock").try_lock().unwrap();
}
