//! The daemon is killed, or the power is cut. Nothing acknowledged is lost, no torn file is
//! published, no marker precedes its shards, and the bucket always holds a whole checkpoint.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use crate::support::*;

const FILES: [&str; 4] = ["shard0", "shard1", "shard2", ".metadata"];

/// A training job that saves checkpoints and keeps the last one, and what it has been promised.
struct Job {
    step: u64,
    /// Every so many steps, one shard is large enough to go in parts.
    large_every: u64,
    fsynced: BTreeSet<String>,
}

impl Job {
    /// The bucket starts with a whole checkpoint.
    fn new(s3: &S3, large_every: u64) -> Self {
        let job = Self { step: 1, large_every, fsynced: BTreeSet::new() };
        FILES.map(|name| format!("00001/{name}")).iter().for_each(|key| s3.put(key, job.content(key)));
        job
    }

    fn content(&self, key: &str) -> Vec<u8> {
        let (step, name) = key.trim_end_matches(".tmp").split_once('/').unwrap();
        let (step, index) = (step.parse::<u64>().unwrap(), FILES.iter().position(|file| *file == name).unwrap());
        bytes(step * 10 + index as u64, if index == 0 && step % self.large_every == 0 { 9 * MIB } else { 40 * KIB })
    }

    fn save(&mut self, root: &Path, fsyncs: bool) -> io::Result<()> {
        self.step += 1;
        let folder = format!("{:05}", self.step);
        fs::create_dir(root.join(&folder))?;
        for key in FILES.map(|name| format!("{folder}/{name}")) {
            let first_name = if key.ends_with(".metadata") { format!("{key}.tmp") } else { key.clone() };
            let mut file = File::create(root.join(&first_name))?;
            self.content(&key).chunks(20 * KIB).try_for_each(|piece| file.write_all(piece))?;
            if fsyncs {
                file.sync_all()?;
            }
            drop(file);
            fs::rename(root.join(first_name), root.join(&key))?;
            self.fsynced.extend(fsyncs.then_some(key));
        }
        for old in
            fs::read_dir(root)?.collect::<io::Result<Vec<_>>>()?.iter().filter(|old| old.file_name() != folder.as_str())
        {
            self.fsynced.retain(|key| !key.starts_with(old.file_name().to_str().unwrap()));
            // As careful jobs do: the marker first, so that a crash leaves no marked rubble.
            fs::remove_file(old.path().join(".metadata"))
                .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
            fs::remove_dir_all(old.path())?;
        }
        Ok(())
    }

    /// Looks at one instant of the bucket, since requests of a dead daemon may still be landing.
    #[track_caller]
    fn check(&self, s3: &S3, has_fsynced: bool, context: &str) {
        let objects = s3.contents().objects.clone();
        let keys: Vec<&String> = objects.keys().filter(|key| !key.ends_with('/')).collect();
        for key in &keys {
            assert!(objects[*key].body == self.content(key), "{context}: {key} is torn");
        }
        let marked: Vec<&str> = keys.iter().filter_map(|key| key.strip_suffix(".metadata")).collect();
        assert!(!marked.is_empty(), "{context}: no checkpoint is left in {keys:?}");
        for shard in marked.iter().flat_map(|folder| FILES.map(|name| format!("{folder}{name}"))) {
            assert!(objects.contains_key(&shard), "{context}: a marker lacks {shard} in {keys:?}");
        }
        for key in self.fsynced.iter().filter(|_| has_fsynced) {
            assert!(objects.contains_key(key), "{context}: the fsynced {key} is not in {keys:?}");
        }
    }

    /// Checks the bucket as the crash left it, and again once the next mount has drained.
    #[track_caller]
    fn recover(&self, s3: &S3, mount: &mut Mount, fsync: &str, context: &str) {
        self.check(s3, fsync == "store", context);
        mount.start();
        for key in &self.fsynced {
            let read = fs::read(mount.path(key)).unwrap_or_else(|error| panic!("{context}: lost {key}: {error}"));
            assert!(read == self.content(key), "{context}: {key} has changed");
        }
        // It may name files that the crash cut short, and nothing else.
        let left = mount.run("sync mnt --json").json();
        assert_eq!(left["pending_uploads"], left["interrupted_uploads"], "{context}: {left}");
        self.check(s3, true, &format!("{context}, after recovery"));
        mount.run("uploads mnt discard").succeeds();
    }
}

#[test]
fn a_kill_at_each_step_of_the_journal_loses_nothing() {
    let steps = [
        "created",
        "file-synced",
        "sealed",
        "closing",
        "closed",
        "renamed",
        "unlinked",
        "sending",
        "upload-begun",
        "part-sent",
        "parts-sent",
        "sent",
        "recorded",
    ];
    for (step, (skipped, fsync)) in
        steps.iter().flat_map(|step| [(0, "store"), (2, "local"), (5, "store")].map(|it| (step, it)))
    {
        let s3 = S3::embedded();
        let mut job = Job::new(&s3, 1);
        let failpoint =
            format!("{step}={}return", if skipped > 0 { format!("{skipped}*off->") } else { String::new() });
        let mut mount = Mount::of(&s3).flags(&format!("--fsync {fsync}")).variable("FAILPOINTS", &failpoint).started();
        let died = (0..8).any(|_| job.save(&mount.path(""), true).is_err() || mount.run("sync mnt").code != 0);
        assert!(died && mount.wait_for_exit().is_none(), "{failpoint} was never reached");
        mount.set("FAILPOINTS", "");
        job.recover(&s3, &mut mount, fsync, &failpoint);
    }
}

fn crash_at_random_moments(seeds: std::ops::Range<u64>, path: DataPath, fsync: &str, disk: Option<SmallDisk>) {
    let s3 = S3::embedded();
    let (mut job, mut mount) =
        (Job::new(&s3, 23), Mount::of(&s3).path_is(path).flags(&format!("--fsync {fsync} --cache-size 20MiB")));
    disk.iter().for_each(|disk| mount.set("TIERFS_CACHE_DIR", disk.path("cache")));
    mount.start();
    for seed in seeds {
        let (mut random, root) = (fastrand::Rng::with_seed(seed), mount.path(""));
        let longest = [100, 100, 300, 1300][random.usize(..4)];
        let moment = Duration::from_micros(random.u64(..longest * 1000));
        std::thread::scope(|scope| {
            scope.spawn(|| (0..100).try_for_each(|_| job.save(&root, random.u8(..3) == 0)));
            std::thread::sleep(moment);
            disk.iter().for_each(SmallDisk::cut_power);
            mount.kill();
        });
        if let Some(disk) = &disk {
            mount.detach();
            disk.reboot();
            mount.set("FAILPOINTS", format!("rebooted=return(boot{seed})"));
        }
        job.recover(&s3, &mut mount, fsync, &format!("seed {seed}"));
    }
}

#[test]
fn random_kills_on_passthrough_with_fsync_store() {
    crash_at_random_moments(0..50, DataPath::Passthrough, "store", None);
}

#[test]
fn random_kills_on_passthrough_with_fsync_local() {
    crash_at_random_moments(50..100, DataPath::Passthrough, "local", None);
}

#[test]
fn random_kills_on_the_daemon_path_with_fsync_store() {
    crash_at_random_moments(100..150, DataPath::Daemon, "store", None);
}

#[test]
fn random_kills_on_the_daemon_path_with_fsync_local() {
    crash_at_random_moments(150..200, DataPath::Daemon, "local", None);
}

#[test]
fn random_power_cuts_with_fsync_store() {
    crash_at_random_moments(200..220, DataPath::Passthrough, "store", Some(SmallDisk::new(600)));
}

#[test]
fn random_power_cuts_with_fsync_local() {
    crash_at_random_moments(220..240, DataPath::Passthrough, "local", Some(SmallDisk::new(600)));
}

#[test]
fn closed_files_resume_and_unfinished_ones_are_kept_and_reported() {
    let s3 = S3::new();
    ["torn", "database"].iter().for_each(|key| s3.put(key, "good"));
    let mut mount = Mount::new(&s3, "--fsync local");
    let (mut torn, mut database) =
        (File::create(mount.path("torn")).unwrap(), File::create(mount.path("database")).unwrap());
    torn.write_all(b"half").unwrap();
    database
        .write_all(b"synced")
        .and_then(|()| database.sync_all())
        .and_then(|()| database.write_all(b", then more"))
        .unwrap();
    mount.write("closed", "whole");
    mount.kill();
    drop((torn, database));
    mount.start();
    mount.run("sync mnt").exits(1, &["database", "interrupted"]);
    assert_eq!(["closed", "torn", "database"].map(|key| s3.get(key).unwrap()), [&b"whole"[..], b"good", b"good"]);
    assert_eq!([mount.read("torn"), mount.read("database")], [&b"good"[..], b"synced, then more"]);
    assert_eq!(mount.glance()["interrupted_uploads"], 2);
    mount.run("sync mnt/torn").exits(0, &["torn was not known to be closed"]);
    mount.run("uploads mnt retry").succeeds();
    assert_eq!([s3.get("torn").unwrap(), mount.read("torn")], [b"half"; 2]);
    s3.assert_has("database", "synced, then more");
}

#[test]
fn after_a_reboot_nothing_goes_ahead_of_a_file_that_was_not_on_the_disk_yet() {
    let s3 = S3::new();
    ["1/shard", "3/latest.tmp"].iter().for_each(|key| s3.put(key, "old"));
    let mut mount = Mount::of(&s3).variable("FAILPOINTS", "seal=return").started();
    s3.hold_writes();
    mount
        .shell("cd mnt; mkdir 2; echo > 2/shard; rm 1/shard; echo > 3/shard; mv 3/latest.tmp 3/latest; rm 2/shard")
        .succeeds();
    mount.kill();
    s3.fail(|seen| {
        (seen.key.ends_with("shard") && seen.verb == Verb::Put).then_some(Fault::Error(403, "AccessDenied"))
    });
    mount.set("FAILPOINTS", "rebooted=return(later)");
    mount.start();
    mount.run("sync mnt").exits(1, &["3/shard", "interrupted"]);
    assert!(s3.get("1/shard").is_some() && s3.get("3/latest").is_none(), "{:?}", s3.keys());
    assert!(mount.run("status mnt").out.contains("3/shard (1 B) is interrupted"));
}

#[test]
fn an_upload_resumes_with_the_parts_that_are_missing_and_leftovers_are_aborted() {
    let (s3, data) = (S3::embedded(), bytes(1, 40 * MIB));
    let mut mount = Mount::new(&s3, "");
    s3.fail(|seen| (seen.verb == Verb::Complete).then_some(Fault::Error(503, "SlowDown")));
    ["kept", "removed"].iter().for_each(|name| mount.write(name, &data));
    eventually("every part is there", || ["kept", "removed"].iter().all(|key| s3.has_seen(Verb::Complete, key)));
    fs::remove_file(mount.path("removed")).unwrap();
    mount.kill();
    s3.take();
    s3.heal();
    mount.start();
    mount.sync();
    assert_eq!((s3.keys(), s3.count(Verb::Part)), (vec!["kept".to_owned()], 0));
    s3.assert_has("kept", data);
    eventually("no upload is left over", || s3.contents().uploads.is_empty());
}

#[test]
fn a_folder_rename_is_finished_after_a_crash() {
    let s3 = S3::new();
    let dataset = Dataset::put(&s3, "run/old", 1000, 100);
    let mut mount = Mount::of(&s3).variable("FAILPOINTS", "sent=400*off->return").started();
    fs::rename(mount.path("run/old"), mount.path("run/new")).unwrap();
    assert_eq!(mount.wait_for_exit(), None);
    mount.set("FAILPOINTS", "");
    s3.hold_writes();
    mount.start();
    assert_eq!((names(mount.path("run")), files_below(&mount.path("run")).len()), (vec!["new".to_owned()], 1000));
    s3.heal();
    in_parallel(&dataset.order(0), |&index| {
        assert_same(&mount.read(&dataset.key(index).replace("old", "new")), &dataset.content(index))
    });
    mount.sync();
    assert_eq!(s3.keys().iter().filter(|key| key.starts_with("run/new/class") && key.ends_with(".bin")).count(), 1000);
    assert_eq!(s3.keys().len(), 1000);
}

#[test]
fn pending_writes_outlive_a_lost_index_and_a_mount_of_something_else() {
    let (s3, other) = (S3::new(), S3::new());
    let mut mount = Mount::new(&s3, "");
    s3.hold_writes();
    mount.write("file", "precious");
    mount.run("unmount mnt --force").succeeds();
    mount.wait_for_exit();
    s3.go_down();
    fs::remove_dir_all(mount.file("cache/index")).unwrap();
    let mut elsewhere = Mount::of(&other).variable("TIERFS_CACHE_DIR", mount.file("cache")).started();
    assert!(elsewhere.run("status mnt").out.contains("1 change kept"));
    elsewhere.unmount();
    s3.heal();
    mount.start();
    mount.sync();
    assert_eq!((s3.get("file").unwrap(), other.keys().len()), (b"precious".to_vec(), 0));
}
