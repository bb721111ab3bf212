//! `pin --native`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Stdio};

use crate::support::*;

fn store() -> S3 {
    let s3 = S3::embedded();
    s3.put("set/a/small", "small");
    s3.put("set/a/empty", "");
    s3.put("set/large", bytes(1, 3 * MIB));
    s3.put("set/link.rclonelink", "a/small");
    s3.put("other/file", "other");
    s3
}

fn is_native(mount: &Mount, path: &str) -> bool {
    rustix::fs::statfs(mount.path(path)).unwrap().f_type != libc::FUSE_SUPER_MAGIC
}

fn assert_reads_right(mount: &Mount) {
    assert_eq!(names(mount.path("set")), ["a", "large", "link"]);
    assert_eq!([mount.read("set/link"), mount.read("set/a/empty")], [&b"small"[..], b""]);
    assert_same(&mount.read("set/large"), &bytes(1, 3 * MIB));
}

fn damage_largest_file(mount: &Mount) {
    let large = mount.cache_files().into_iter().max_by_key(|file| file.metadata().unwrap().len()).unwrap();
    File::options().write(true).open(large).unwrap().write_all(b"damage").unwrap();
}

/// A shell in a mount namespace of its own, as in a container.
struct Container(Child);

impl Container {
    fn start(mount: &Mount, propagation: &str) -> Self {
        let mut command = mount.program("timeout");
        command.args(["-s", "KILL", "120", "unshare", "--mount", "--propagation", propagation, "sh"]);
        let mut container = Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        // A copy of other tests' mounts would keep their daemons alive.
        let own = mount.file("").display().to_string();
        container.run(&format!("grep -o ' /tmp/[^ ]*' /proc/self/mountinfo | grep -vF {own} | xargs -rn1 umount -lc"));
        container
    }

    /// Returns what the line prints, on one line.
    fn run(&mut self, line: &str) -> String {
        writeln!(self.0.stdin.as_mut().unwrap(), "echo $({{ {line}; }} 2>&1)").unwrap();
        let mut printed = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut printed).unwrap();
        printed.trim_end().to_owned()
    }

    fn sees_fuse(&mut self) -> bool {
        self.run("stat -f -c %T mnt/set").starts_with("fuse")
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        // This closes its input, and so ends it.
        let _ = self.0.wait();
    }
}

#[test]
fn a_tree_is_read_without_fuse_and_is_read_only_until_it_is_unpinned() {
    let s3 = store();
    let mount = Mount::new(&s3, "");
    let modified = |path| fs::metadata(mount.path(path)).unwrap().mtime();
    let modified_before = modified("set/large");
    mount.run("pin --native mnt/set").succeeds();
    let opens = || mount.counter("passthrough_opens") + mount.counter("daemon_opens");
    assert_reads_right(&mount);
    assert_eq!((is_native(&mount, "set/a/small"), is_native(&mount, "other"), opens()), (true, false, 0));
    assert_eq!(modified("set/large"), modified_before);
    assert_eq!(mount.glance()["native_pins"], serde_json::json!([{"path": "set", "bound": true}]));
    assert_eq!(errno(fs::write(mount.path("set/new"), "x")), libc::EROFS);
    mount.run("evict mnt/set").exits(1, &["pinned"]);
    mount.run("refresh mnt/set").exits(1, &["pinned natively"]);
    s3.put("set/later", "later");
    mount.run("refresh mnt").succeeds();
    assert_eq!(mount.status("set")["files"], 4);
    s3.delete("set/later");
    mount.run("pin --native mnt/set/a").exits(1, &["inside each other"]);
    mount.run("unpin mnt/set/a").exits(1, &["above it is pinned"]);
    mount.run("verify mnt/set").succeeds();

    let open = File::open(mount.path("set/large")).unwrap();
    mount.run("unpin mnt/set").exits(1, &["has a file open"]);
    drop(open);
    assert_eq!(mount.run("unpin mnt --json").json()["removed_pins"], 1);
    assert_reads_right(&mount);
    assert!(!is_native(&mount, "set") && names(mount.file("cache/native")).is_empty());
    mount.write("set/large", "rewritten");
    mount.sync();
    s3.assert_has("set/large", "rewritten");
}

#[test]
fn it_outlives_a_remount_and_a_crash_and_is_checked_before_it_is_back() {
    for tree in ["set", ""] {
        let s3 = store();
        let mut mount = Mount::new(&s3, "");
        mount.run(&format!("pin --native mnt/{tree}")).succeeds();
        s3.take();
        mount.remount();
        eventually("it is back", || is_native(&mount, "set"));
        assert_eq!(s3.take_fetched_bytes(), 0);

        mount.kill();
        damage_largest_file(&mount);
        mount.start();
        eventually("it is back", || is_native(&mount, "set"));
        assert_reads_right(&mount);
        assert_eq!(s3.take_fetched_bytes(), MIB);
        mount.run("unmount mnt").succeeds();
        assert!(!mount.is_mounted() && names(mount.path("")).is_empty());
    }
}

#[test]
fn it_stays_in_place_when_the_daemon_is_replaced() {
    for tree in ["set", ""] {
        let s3 = store();
        let mount = Mount::new(&s3, "");
        mount.run(&format!("pin --native mnt/{tree}")).succeeds();
        let folder = fs::File::open(mount.path("set/a")).unwrap();
        let jobs = mount.run("jobs mnt --json").succeeds().out;
        mount.crash();
        mount.run("restart mnt").succeeds();
        assert!(is_native(&mount, "set"));
        assert_reads_right(&mount);
        assert_eq!(names(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&folder))), ["empty", "small"]);
        assert_eq!(mount.glance()["native_pins"][0]["bound"], true);
        assert_eq!(mount.run("jobs mnt --json").succeeds().out, jobs, "its files have been checked again");
        drop(folder);
        mount.run(&format!("unpin mnt/{tree}")).succeeds();
        assert!(!is_native(&mount, "set"));
    }
}

#[test]
fn a_daemon_that_is_killed_while_it_looks_up_a_path_in_its_own_mount_ends() {
    let s3 = store();
    let mut mount = Mount::of(&s3).variable("FAILPOINTS", "lookup=pause").started();
    let threads = format!("/proc/{}/task", mount.glance()["pid"]);
    mount.run("pin --native mnt/set --background").succeeds();
    let is_opening = |thread: &String| {
        let call = fs::read_to_string(format!("{threads}/{thread}/syscall")).unwrap_or_default();
        call.starts_with(&format!("{} ", libc::SYS_openat))
    };
    let has_links = || mount.shell("test -e cache/native/*/link").code == 0;
    eventually("it waits for the lookup", || has_links() && names(&threads).iter().any(is_opening));
    mount.signal(rustix::process::Signal::KILL);
    assert_eq!(mount.wait_for_exit(), None);
}

#[test]
fn after_the_index_is_lost_it_shows_the_tree_as_the_mount_now_has_it() {
    let s3 = store();
    let mut mount = Mount::new(&s3, "");
    mount.run("pin --native mnt/set").succeeds();
    mount.unmount();
    fs::remove_dir_all(mount.file("cache/index")).unwrap();
    s3.delete("set/large");
    s3.put("set/a/small", "newer");
    mount.start();
    eventually("it is back", || is_native(&mount, "set"));
    assert_eq!(names(mount.path("set")), ["a", "link"]);
    assert_eq!(mount.read("set/link"), b"newer");
}

#[test]
fn containers_get_it_or_else_read_through_fuse_and_none_can_write() {
    let s3 = store();
    let mount = Mount::new(&s3, "");
    mount.shell("mount --make-shared mnt").succeeds();
    let mut follower = Container::start(&mount, "slave");
    let mut earlier = Container::start(&mount, "private");
    mount.run("pin --native mnt/set").succeeds();
    let mut later = Container::start(&mount, "private");
    assert_eq!([follower.sees_fuse(), earlier.sees_fuse(), later.sees_fuse()], [false, true, false]);
    for container in [&mut follower, &mut earlier, &mut later] {
        assert_eq!(container.run("cat mnt/set/link"), "small");
        for change in ["touch new", "echo >>large", "rm large", "chmod 600 large", "mv a b"] {
            let printed = container.run(&format!("cd mnt/set; {change}"));
            assert!(printed.contains("Read-only file system"), "{change}: {printed}");
        }
    }
    mount.run("unpin mnt/set").succeeds();
    for container in [&mut follower, &mut earlier, &mut later] {
        assert_eq!((container.sees_fuse(), container.run("cat mnt/set/link").as_str()), (true, "small"));
    }
}

#[test]
fn it_expires_and_comes_back_after_an_unmount_that_was_refused() {
    let s3 = store();
    let mount = Mount::new(&s3, "");
    mount.run("pin --native mnt/set/a").succeeds();
    assert_eq!(errno(fs::rename(mount.path("set"), mount.path("moved"))), libc::EBUSY);
    let open = File::open(mount.path("other/file")).unwrap();
    mount.run("unmount mnt").exits(1, &["busy"]);
    drop(open);
    eventually("it is back", || is_native(&mount, "set/a"));
    mount.run("pin --native mnt/set/a --for 1s").succeeds();
    eventually("it expires", || mount.glance()["native_pins"] == serde_json::json!([]));
    assert!(!is_native(&mount, "set/a"));
}

#[test]
fn one_that_cannot_be_made_says_why_and_leaves_nothing() {
    let s3 = store();
    let unprivileged = Mount::of(&s3).variable("FAILPOINTS", "cannot-bind=return").started();
    unprivileged.run("pin --native mnt/set").exits(1, &["CAP_SYS_ADMIN", "tierfs export"]);
    assert_eq!(s3.count(Verb::Get), 0);

    let mount = Mount::new(&s3, "");
    mount.run("pin --native mnt/set/large").exits(1, &["no such folder"]);
    let unfinished = File::create(mount.path("set/unfinished")).unwrap();
    mount.run("pin --native mnt/set").exits(1, &["unfinished"]);
    assert_eq!(s3.count(Verb::Get), 0);
    drop(unfinished);
    assert_eq!(mount.glance()["native_pins"], serde_json::json!([]));
    mount.write("set/new", "it can be written");
}

#[test]
fn a_plain_umount_does_not_end_it() {
    for (tree, code) in [("set", 32), ("", 0)] {
        let s3 = store();
        let mount = Mount::new(&s3, "");
        mount.run(&format!("pin --native mnt/{tree}")).succeeds();
        assert_eq!(mount.shell("umount mnt").code, code);
        assert_reads_right(&mount);
        eventually("it is back", || is_native(&mount, "set"));
        assert_reads_right(&mount);
    }
}

#[test]
fn a_mount_has_at_most_sixteen_and_all_of_them_come_back() {
    let s3 = S3::embedded();
    (0..=16).for_each(|number| s3.put(&format!("{number}/file"), number.to_string()));
    let mut mount = Mount::new(&s3, "");
    for number in 0..16 {
        mount.run(&format!("pin --native mnt/{number}")).succeeds();
    }
    mount.remount();
    mount.run("pin --native mnt/16").exits(1, &["16 trees", "unpin them"]);
    eventually("they are back", || (0..16).all(|number| is_native(&mount, &number.to_string())));
    mount.write("16/new", "it can be written");
    mount.sync();

    mount.run("pin --native mnt/0 --for 1h").succeeds();
    mount.run("unpin mnt/0").succeeds();
    mount.run("pin --native mnt/16").succeeds();
    assert_eq!((is_native(&mount, "16"), mount.read("16/file")), (true, b"16".to_vec()));
}

#[test]
fn a_cache_on_several_filesystems_cannot_have_one() {
    let (s3, disk) = (store(), SmallDisk::new(64));
    let mount = Mount::of(&s3).configured(&format!("[[disks]]\ndir = {:?}", disk.path("cache"))).started();
    mount.run("pin --native mnt/set").exits(1, &["several filesystems"]);
    assert_eq!((s3.count(Verb::Get), &mount.glance()["native_pins"]), (0, &serde_json::json!([])));
}

#[test]
fn one_that_is_still_on_its_way_back_can_be_unpinned() {
    let s3 = store();
    let mut mount = Mount::new(&s3, "");
    mount.run("pin --native mnt/set").succeeds();
    mount.unmount();
    damage_largest_file(&mount);
    s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Hold));
    s3.take();
    mount.start();
    eventually("it asks for the damaged block", || s3.count(Verb::Get) > 0);
    assert_eq!(mount.run("unpin mnt/set --json").succeeds().json()["removed_pins"], 1);
    s3.heal();
    mount.remount();
    assert_eq!(mount.glance()["native_pins"], serde_json::json!([]));
    assert_reads_right(&mount);
    assert!(!is_native(&mount, "set") && names(mount.file("cache/native")).is_empty());
}

#[test]
fn it_neither_hides_nor_removes_another_mount() {
    let s3 = store();
    let mount = Mount::new(&s3, "");
    mount.shell("mount -t tmpfs none mnt/set/a && echo kept > mnt/set/a/scratch").succeeds();
    for tree in ["set", "set/a"] {
        mount.run(&format!("pin --native mnt/{tree}")).exits(1, &["something else is mounted", "set/a"]);
    }
    assert_eq!(mount.shell("cat mnt/set/a/scratch && umount mnt/set/a").succeeds().out, "kept\n");

    let mut container = Container::start(&mount, "private");
    container.run("mount -t tmpfs none mnt/set/a && echo kept > mnt/set/a/scratch");
    s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Error(403, "AccessDenied")));
    mount.run("pin --native mnt/set").exits(1, &["AccessDenied"]);
    assert_eq!(container.run("cat mnt/set/a/scratch"), "kept");
}

#[test]
fn a_tree_that_two_sources_show_is_pinned_at_one_path_only() {
    let s3 = store();
    let source = |name: &str| format!("[[sources]]\nname = '{name}'\nurl = 's3://{}'\n", s3.bucket);
    let mount = Mount::with_arguments(&format!("mnt --cache-dir cache --endpoint-url {}", s3.url));
    let mount = mount.configured(&(source("one") + &source("two"))).started();
    mount.run("pin --native mnt/one/set").succeeds();
    mount.run("pin --native mnt/two/set").exits(1, &["/one/set is pinned natively"]);
    mount.run("unpin mnt/one/set").succeeds();
    assert!(!is_native(&mount, "one/set") && !is_native(&mount, "two/set"));
}

#[test]
fn a_change_that_has_begun_is_not_hidden_by_it() {
    let s3 = store();
    let mount = Mount::of(&s3).variable("FAILPOINTS", "change-begun=1*sleep(3000)").started();
    // Fewer calls then have to be answered while that one sleeps.
    mount.run("warm mnt/set").succeeds();
    let removed = std::thread::scope(|scope| {
        let removal = scope.spawn(|| fs::remove_file(mount.path("set/a/small")));
        std::thread::sleep(std::time::Duration::from_millis(500));
        mount.run("pin --native mnt/set").succeeds();
        removal.join().unwrap().is_ok()
    });
    assert_eq!(mount.path("set/a/small").exists(), !removed);
}

#[test]
fn one_that_cannot_be_brought_back_at_first_is_tried_again_and_verify_repairs_it_in_place() {
    let s3 = store();
    let mut mount = Mount::new(&s3, "");
    mount.run("pin --native mnt/set").succeeds();
    mount.unmount();
    damage_largest_file(&mount);
    s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Error(403, "AccessDenied")));
    mount.start();
    let has_failed = |job: &serde_json::Value| job["state"] == "failed";
    eventually("it fails", || mount.run("jobs mnt --json").json().as_array().unwrap().iter().any(has_failed));
    assert!(!is_native(&mount, "set"));
    s3.fail(|_| None);
    eventually("it is back", || is_native(&mount, "set"));
    assert_reads_right(&mount);

    damage_largest_file(&mount);
    mount.run("verify mnt/set").exits(1, &["set/large", "serves them as they are"]);
    mount.run("verify mnt/set --repair").exits(1, &["set/large", "repaired"]);
    assert_reads_right(&mount);
}

#[test]
fn covering_the_whole_mount_lets_no_other_user_in() {
    let s3 = store();
    for (flags, code) in [("", 1), ("--allow-other", 0)] {
        let mount = Mount::new(&s3, flags);
        mount.run("pin --native mnt").succeeds();
        assert_eq!(mount.shell_as_another_user("cat mnt/other/file").code, code);
    }
}
