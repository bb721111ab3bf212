//! What programs hold, and the calls that they have under way, when the daemon is killed.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::process::Stdio;

use rustix::process::{Signal, kill_process};

use crate::support::*;

const BOTH_PATHS: [DataPath; 2] = [DataPath::Passthrough, DataPath::Daemon];

fn open_for_update(mount: &Mount, name: &str) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(mount.path(name)).unwrap()
}

fn content(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

#[test]
fn descriptors_for_reading_go_on_and_their_files_can_be_opened_again() {
    for path in BOTH_PATHS {
        let s3 = S3::new();
        let files = [("small", bytes(1, 10 * KIB)), ("dir/large", bytes(2, 30 * MIB))];
        files.iter().for_each(|(key, bytes)| s3.put(key, bytes.clone()));
        let mount = Mount::on(&s3, path, "");
        let held = files.each_ref().map(|(key, _)| File::open(mount.path(key)).unwrap());
        mount.crash();
        mount.crash();
        assert_eq!((mount.glance()["daemon_restarts"].as_u64(), mount.counter("open_files")), (Some(2), 2));
        for ((key, bytes), held) in files.iter().zip(&held) {
            assert_same(&content(held), bytes);
            assert_same(&mount.read(key), bytes);
            assert_eq!(held.metadata().unwrap().ino(), mount.path(key).metadata().unwrap().ino());
        }
        drop(held);
        eventually("they are released", || mount.counter("open_files") == 0);
    }
}

#[test]
fn a_file_that_is_being_written_is_neither_set_aside_nor_published_early() {
    for path in BOTH_PATHS {
        let s3 = S3::new();
        ["replaced", "edited"].iter().for_each(|key| s3.put(key, "good old"));
        let mount = Mount::on(&s3, path, "--metadata-ttl 0s");
        let new = File::create(mount.path("new")).unwrap();
        let replaced = File::create(mount.path("replaced")).unwrap();
        let mut files = [("new", new), ("replaced", replaced), ("edited", open_for_update(&mount, "edited"))];
        files.iter_mut().for_each(|(_, file)| file.write_all(b"half").unwrap());
        mount.crash();
        mount.write("other", "whole");
        mount.run("sync mnt/other").succeeds();
        mount.crash();
        mount.run("sync mnt");
        assert_eq!(
            ["new", "replaced", "edited"].map(|key| s3.get(key)),
            [None, Some("good old".into()), Some("good old".into())]
        );
        for (name, mut file) in files {
            assert_eq!(mount.upload(name)["state"], "open");
            file.write_all(b" and the rest").unwrap();
            assert_eq!(mount.read(name), b"half and the rest");
            assert_eq!(file.metadata().unwrap().ino(), mount.path(name).metadata().unwrap().ino());
        }
        mount.sync();
        ["new", "replaced", "edited"].iter().for_each(|key| s3.assert_has(key, "half and the rest"));
        assert_eq!(mount.glance()["interrupted_uploads"], 0);
    }
}

#[test]
fn mappings_go_on() {
    for path in BOTH_PATHS {
        let s3 = S3::new();
        let data = bytes(1, 3 * MIB);
        s3.put("read", data.clone());
        let mount = Mount::on(&s3, path, "");
        let written = open_for_update(&mount, "written");
        written.set_len(data.len() as u64).unwrap();
        // SAFETY: nothing else changes either file.
        let (from, mut to) = unsafe {
            (
                memmap2::Mmap::map(&File::open(mount.path("read")).unwrap()).unwrap(),
                memmap2::MmapMut::map_mut(&written).unwrap(),
            )
        };
        to[..MIB].copy_from_slice(&from[..MIB]);
        mount.crash();
        to[MIB..].copy_from_slice(&from[MIB..]);
        to.flush().unwrap();
        drop((to, written));
        eventually("the store has it", || mount.run("sync mnt").code == 0 && s3.get("written").as_ref() == Some(&data));
    }
}

#[test]
fn unlinked_files_stay_usable_until_they_are_closed() {
    for path in BOTH_PATHS {
        let s3 = S3::embedded();
        let data = bytes(1, 20 * MIB);
        s3.put("stored", data.clone());
        let mount = Mount::on(&s3, path, "");
        let stored = File::open(mount.path("stored")).unwrap();
        let mut temporary = open_for_update(&mount, "temporary");
        temporary.write_all(b"before").unwrap();
        s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Hold));
        mount.shell("rm mnt/stored mnt/temporary; echo new > mnt/temporary").succeeds();
        mount.crash();
        mount.run("sync mnt/temporary").succeeds();
        s3.heal();
        temporary.write_all(b" and after").unwrap();
        mount.sync();
        mount.crash();
        assert_eq!((content(&temporary), temporary.metadata().unwrap().nlink()), (b"before and after".to_vec(), 0));
        assert_same(&content(&stored), &data);
        assert_eq!((s3.keys(), mount.read("temporary")), (vec!["temporary".to_owned()], b"new\n".to_vec()));
        drop((stored, temporary));
        eventually("their space is free", || {
            files_below(&mount.file("cache/staging/files")).is_empty() && mount.cache_files().len() == 1
        });
    }
}

#[test]
fn working_folders_bind_mounts_and_locks_go_on() {
    let s3 = S3::new();
    s3.put("stored/sub/file", "hello\n");
    let mount = Mount::new(&s3, "--metadata-ttl 0s");
    let script = r#"
        home=$PWD
        mkdir bound; mount --bind mnt/stored/sub bound
        mkdir -p mnt/made/deep; cd mnt/made/deep
        exec 9>lock; flock 9
        mv ../../made ../../moved
        echo ready; read -r _
        /bin/pwd | grep -q '/mnt/moved/deep$'
        if flock -n lock true; then exit 1; fi
        cat "$home/bound/file" > copy
        echo more > "$home/bound/more"
        ls "$home/mnt/stored/sub" "$home/bound" | grep -c more"#;
    let mut job = mount.program("unshare");
    let mut job = job.args(["-m", "sh", "-ec", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(job.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    mount.crash();
    assert_eq!(mount.shell("flock -n mnt/moved/deep/lock true").code, 1);
    writeln!(job.stdin.take().unwrap()).unwrap();
    assert_eq!(lines.next().unwrap().unwrap(), "2");
    assert!(job.wait().unwrap().success());
    mount.sync();
    s3.assert_has("moved/deep/copy", "hello\n");
    s3.assert_has("stored/sub/more", "more\n");
}

#[test]
fn each_source_keeps_its_folder() {
    let mount = Mount::with_arguments("mnt")
        .configured("cache-dir = 'cache'\n[[sources]]\nname = 'a'\nurl = 'a'\n[[sources]]\nname = 'b'\nurl = 'b'");
    mount.shell("mkdir a b; echo a > a/file; echo b > b/file").succeeds();
    let mount = mount.started();
    let folder = File::open(mount.path("b")).unwrap();
    mount.crash();
    let file = rustix::fs::openat(&folder, "file", rustix::fs::OFlags::RDONLY, rustix::fs::Mode::empty()).unwrap();
    assert_eq!((content(&file.into()), mount.read("a/file")), (b"b\n".to_vec(), b"a\n".to_vec()));
    assert_eq!(folder.metadata().unwrap().ino(), mount.path("b").metadata().unwrap().ino());
}

#[test]
fn a_folder_that_is_emptied_while_it_is_read_gives_each_name_once() {
    let s3 = S3::embedded();
    let expected: Vec<String> = (0..1500).map(|index| format!("{index:05}-{}", "x".repeat(100))).collect();
    in_parallel(&expected, |name| s3.put(&format!("dir/{name}"), ""));
    let mount = Mount::new(&s3, "");
    let mut seen = Vec::new();
    for entry in fs::read_dir(mount.path("dir")).unwrap().map(Result::unwrap) {
        fs::remove_file(entry.path()).unwrap();
        seen.push(entry.file_name().into_string().unwrap());
        if seen.len() % 400 == 0 {
            mount.crash();
        }
    }
    assert_eq!(seen, expected);
}

#[test]
fn a_request_that_was_in_flight_takes_effect_exactly_once() {
    // Each of these would fail if it were carried out twice, or not at all.
    let calls = [
        "mkdir dir",
        "set -C; echo new > dir/new",
        "ln -s new dir/link",
        "mv dir/new dir/renamed",
        "mv dir moved",
        "echo more >> stored",
        "dd if=stored of=moved/synced.tmp conv=fsync,excl status=none",
        "mv moved/synced.tmp moved/synced",
        "rm moved/link",
        "mkdir empty; rmdir empty",
        "truncate -s 3 moved/renamed",
        "chmod 600 moved/renamed",
    ];
    let steps = ["created", "opened", "closed", "sealed", "renamed", "unlinked", "step-recorded"];
    for (step, path) in steps.into_iter().zip(BOTH_PATHS.into_iter().cycle()) {
        let s3 = S3::embedded();
        s3.put("stored", "old\n");
        // A step that was cut short is made again, and must then get through.
        let passes = match step {
            "step-recorded" => "4*off->",
            "sealed" | "closed" => "1*off->",
            _ => "",
        };
        let mount = Mount::of(&s3).path_is(path).variable("FAILPOINTS", format!("{step}={passes}return(daemon)"));
        let mount = mount.started();
        for call in calls.into_iter().chain(["sync moved/renamed"]) {
            // Daemons that are killed sooner than this, one after the other, are given up.
            let ran = mount.shell(&format!("sleep 0.2; cd mnt; {call}"));
            assert_eq!(ran.code, 0, "{step}: {call}: {}", ran.err);
        }
        mount.sync();
        let status = mount.glance();
        assert!(status["daemon_restarts"].as_u64() > Some(0), "{step} was never reached");
        assert_eq!(status["interrupted_uploads"], 0, "{step}");
        assert_eq!(s3.keys(), ["moved/renamed", "moved/synced", "stored"], "{step}");
        s3.assert_has("moved/renamed", "new");
        ["moved/synced", "stored"].iter().for_each(|key| s3.assert_has(key, "old\nmore\n"));
        eventually("no handle is left over", || mount.counter("open_files") == 0);
    }
}

#[test]
fn saves_during_the_pause_go_to_the_bucket() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    // With its supervisor stopped, the mount has no daemon for as long as the test likes.
    let daemon = mount.daemon_pid();
    mount.signal(Signal::STOP);
    kill_process(daemon, Signal::KILL).unwrap();
    let mut job = mount.program("sh").args(["-ec", "mkdir -p mnt/run; echo saved > mnt/run/ck"]).spawn().unwrap();
    assert!(mount.is_mounted());
    mount.signal(Signal::CONT);
    assert!(job.wait().unwrap().success());
    mount.sync();
    s3.assert_has("run/ck", "saved\n");
}

/// Starts a program whose lookup waits for the store.
fn waiting_reader(s3: &S3, mount: &Mount) -> std::process::Child {
    s3.put("stalled", "hello");
    s3.take();
    s3.fail(|seen| seen.key.contains("stalled").then_some(Fault::Hold));
    let reader = mount.program("cat").arg("mnt/stalled").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    eventually("its request is at the store", || s3.take().iter().any(|seen| seen.key.contains("stalled")));
    reader
}

/// Leaves the daemon in a notification that waits for a page, which a reader has locked until the store answers.
fn stuck_in_notification(s3: &S3, mount: &Mount) -> std::process::Child {
    s3.put("large", bytes(1, 64 * MIB));
    let _held = File::open(mount.path("large")).unwrap();
    s3.take();
    s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Hold));
    let mut reader = mount.program("dd");
    let reader = reader.args(["if=mnt/large", "bs=4k", "skip=10000", "count=1", "status=none"]).stdout(Stdio::piped());
    let reader = reader.spawn().unwrap();
    let is_far = |seen: &Seen| seen.headers.get("range").is_some_and(|range| range == "bytes=40894464-41943039");
    eventually("its read is at the store", || s3.take().iter().any(is_far));
    File::options().write(true).open(&mount.cache_files()[0]).unwrap().write_all(b"damage").unwrap();
    assert_eq!(mount.run("verify mnt/large").code, 1);
    eventually("the notification waits for the page", || notifying_thread(mount).is_some());
    reader
}

/// The folder in `/proc` of the daemon's thread that waits for a page's lock in a notification.
fn notifying_thread(mount: &Mount) -> Option<PathBuf> {
    let threads = fs::read_dir(format!("/proc/{}/task", mount.daemon_pid())).unwrap();
    threads.flatten().map(|thread| thread.path()).find(|thread| {
        let stack = fs::read_to_string(thread.join("stack")).unwrap_or_default();
        stack.contains("invalidate_inode_pages2") && stack.contains("_bit")
    })
}

/// Whether a kill ends its wait depends on the kernel. Where it does not, the thread keeps what it has open.
#[test]
fn a_thread_that_waits_in_a_notification_has_only_the_device_open() {
    let s3 = S3::embedded();
    let mount = Mount::new(&s3, "--store-timeout 1h");
    let mut reader = stuck_in_notification(&s3, &mount);
    let descriptors = notifying_thread(&mount).unwrap().join("fd");
    let mut numbers = names(&descriptors);
    numbers.retain(|number| !["0", "1", "2"].contains(&number.as_str()));
    let files: Vec<_> = numbers.iter().map(|number| fs::read_link(descriptors.join(number)).unwrap()).collect();
    s3.heal();
    assert_eq!(files, [PathBuf::from("/dev/fuse")]);
    assert!(reader.wait().unwrap().success());
}

#[test]
fn a_daemon_that_is_killed_during_a_notification_is_replaced() {
    let s3 = S3::embedded();
    let mount = Mount::new(&s3, "--store-timeout 1h");
    let reader = stuck_in_notification(&s3, &mount);
    let daemon = mount.daemon_pid();
    mount.crash();
    s3.heal();
    assert_same(&reader.wait_with_output().unwrap().stdout, &bytes(1, 64 * MIB)[40_960_000..][..4096]);
    eventually("the old daemon is gone", || thread_states(daemon).is_empty());
}

#[test]
fn a_whole_mount_that_is_killed_during_a_notification_can_be_mounted_over() {
    let s3 = S3::embedded();
    let mut mount = Mount::new(&s3, "--store-timeout 1h");
    let mut reader = stuck_in_notification(&s3, &mount);
    mount.kill();
    s3.heal();
    eventually("it is known to be dead", || mount.run("status mnt").err.contains("not running"));
    mount.try_mount().succeeds();
    assert!(!reader.wait().unwrap().success());
    assert_same(&mount.read("large"), &bytes(1, 64 * MIB));
}

#[test]
fn on_a_kernel_that_cannot_resend_only_the_calls_under_way_fail() {
    let s3 = S3::embedded();
    let mount = Mount::of(&s3).variable("FAILPOINTS", "kernel-cannot-resend=return;unlinked=return(daemon)");
    let mount = mount.flags("--store-timeout 1h").started();
    let mut file = File::create(mount.path("file")).unwrap();
    mount.write("dir/doomed", "");
    let reader = waiting_reader(&s3, &mount);
    assert_eq!(errno(fs::remove_file(mount.path("dir/doomed"))), libc::EIO);
    assert!(String::from_utf8_lossy(&reader.wait_with_output().unwrap().stderr).contains("Input/output error"));
    s3.heal();
    file.write_all(b"whole").and_then(|()| file.sync_all()).unwrap();
    s3.assert_has("file", "whole");
}

#[test]
fn what_no_open_file_needs_is_let_go() {
    let s3 = S3::embedded();
    let dataset = Dataset::put(&s3, "set", 200, KIB);
    let mount = Mount::on(&s3, DataPath::Passthrough, "");
    dataset.epoch(&mount, 1);
    let _held = File::open(mount.path(&dataset.key(0))).unwrap();
    let with_inodes = mount.counter("handover_bytes");
    mount.crash();
    eventually("only the open file is registered", || mount.counter("backing_files") <= 1);
    mount.shell("mount -i -o remount mnt").succeeds();
    eventually("the records go with the inodes", || mount.counter("handover_bytes") < with_inodes / 10);
}

#[test]
fn an_inode_whose_forget_was_lost_does_not_stay() {
    let s3 = S3::embedded();
    let mount = Mount::of(&s3).variable("FAILPOINTS", "forget=return").started();
    let file = File::create(mount.path("temporary")).unwrap();
    fs::remove_file(mount.path("temporary")).unwrap();
    drop(file);
    eventually("it is released", || mount.counter("open_files") == 0);
    let staged = || files_below(&mount.file("cache/staging/files")).len();
    assert_eq!(staged(), 1);
    mount.crash();
    eventually("its file is removed", || staged() == 0 && mount.counter("inodes") == 1);
}

#[test]
fn a_write_that_fails_on_a_full_disk_is_remembered_through_a_crash() {
    let s3 = S3::embedded();
    s3.put("file", "good");
    let disk = SmallDisk::new(400);
    let mount =
        Mount::of(&s3).path_is(DataPath::Passthrough).variable("TIERFS_CACHE_DIR", disk.path("cache")).started();
    let mut file = File::create(mount.path("file")).unwrap();
    fs::write(disk.path("filler"), vec![1; 400 * MIB]).unwrap_err();
    assert_eq!(errno(file.write_all(&vec![1; 50 * MIB])), libc::ENOSPC);
    // This makes the daemon look at the disk, as it does by itself many times a second.
    mount.shell("touch mnt/other || true");
    fs::remove_file(disk.path("filler")).unwrap();
    mount.crash();
    drop(file);
    mount.run("sync mnt/file").exits(1, &["interrupted"]);
    s3.assert_has("file", "good");
}
