//! The size limit, policies, rules and tiers.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::support::*;

/// With its overhead, a file of this size takes 65 KiB.
const FILE: usize = 64 * KIB;

fn room_for(files: usize) -> String {
    format!("{}KiB", files * 65)
}

fn cached(mount: &Mount, path: &str) -> u64 {
    mount.status(path)["cached_files"].as_u64().unwrap()
}

/// An open file cannot be evicted, and the kernel reports a close a moment after it.
fn read_in_turn(mount: &Mount, dataset: &Dataset, indexes: impl IntoIterator<Item = usize>) {
    for index in indexes {
        dataset.read(mount, index);
        eventually("it is closed", || mount.counter("open_files") == 0);
    }
}

fn with_config(s3: &S3, config: &str) -> Mount {
    let mount = Mount::of(s3).flags("--config tierfs.toml");
    fs::write(mount.file("tierfs.toml"), config).unwrap();
    mount.started()
}

#[test]
fn later_epochs_fetch_only_what_cannot_fit() {
    let s3 = S3::new();
    let dataset = Dataset::put(&s3, "set", 500, FILE);
    let mount = Mount::new(&s3, &format!("--prefetch on --cache-size {}", room_for(400)));
    for epoch in 0..3 {
        dataset.epoch(&mount, epoch);
        let percent = 100 * s3.take_fetched_bytes() / dataset.total_bytes();
        assert!(epoch == 0 || (10..=25).contains(&percent), "epoch {epoch} fetched {percent}%");
    }
}

#[test]
fn a_new_dataset_takes_over_from_an_idle_one() {
    let s3 = S3::new();
    let (old, new) = (Dataset::put(&s3, "old", 100, FILE), Dataset::put(&s3, "new", 80, FILE));
    let mount = Mount::new(&s3, &format!("--cache-size {}", room_for(100)));
    (0..3).for_each(|epoch| old.epoch(&mount, epoch));
    new.epoch(&mount, 0);
    assert_eq!(cached(&mount, "new"), 80);
}

on_both_paths!(the_limit_holds_at_every_moment);

fn the_limit_holds_at_every_moment(path: DataPath) {
    let s3 = S3::new();
    let dataset = Dataset::put(&s3, "set", 2000, 10 * KIB + 1);
    let (mount, done) =
        (Mount::on(&s3, path, "--cache-size 2MiB --prefetch on --eviction lru"), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| dataset.epoch(&mount, 1));
        while !done.swap(reading.is_finished(), Relaxed) {
            // Listed first and measured after, so that a file and its replacement are not both counted.
            let allocated: u64 =
                mount.cache_files().iter().filter_map(|file| file.metadata().ok()).map(|it| it.blocks() * 512).sum();
            assert!(allocated <= 2 * MIB as u64, "{allocated} bytes are allocated");
        }
    });
    assert!(mount.counter("evicted_files") > 1000);
}

#[test]
fn each_policy_picks_its_own_victim_and_remembers_use_across_a_remount() {
    let s3 = S3::new();
    let dataset = Dataset::put(&s3, "set", 4, FILE);
    for (policy, victim) in [("fifo", 0), ("lru", 1), ("lfu", 2)] {
        let mut mount = Mount::new(&s3, &format!("--eviction {policy} --cache-size {}", room_for(3)));
        read_in_turn(&mount, &dataset, [0, 1, 1, 2, 0]);
        mount.remount();
        dataset.read(&mount, 3);
        assert_eq!((cached(&mount, &dataset.key(victim)), cached(&mount, "")), (0, 3), "{policy}");
    }
}

#[test]
fn a_smaller_limit_takes_effect_at_the_next_mount() {
    let s3 = S3::new();
    Dataset::put(&s3, "set", 20, FILE);
    let mut mount = Mount::new(&s3, "");
    mount.run("warm mnt").succeeds();
    mount.set("TIERFS_CACHE_SIZE", room_for(5));
    mount.remount();
    eventually("the excess has gone", || mount.cache_files().len() == 5);
}

#[test]
fn a_mapping_outlives_the_eviction_of_its_file() {
    let (s3, data) = (S3::new(), bytes(1, MIB));
    s3.put("file", data.clone());
    let mount = Mount::new(&s3, "");
    // SAFETY: nothing changes the file while it is mapped.
    let mapped = unsafe { memmap2::Mmap::map(&fs::File::open(mount.path("file")).unwrap()) }.unwrap();
    mount.run("evict mnt").succeeds();
    assert_same(&mapped, &data);
}

#[test]
fn rules_set_priority_quota_age_and_what_is_never_cached() {
    let s3 = S3::new();
    let [vital, capped, brief, never, plain] =
        ["vital", "capped", "brief", "never", "plain"].map(|root| Dataset::put(&s3, root, 20, FILE));
    let rules = "[[rules]]\npath = 'vital'\npriority = 1\n[[rules]]\npath = 'brief'\nmax-age = '1s'\n[[rules]]\npath = 'never/'\nnever-cache = true";
    let mount = with_config(
        &s3,
        &format!(
            "cache-size = '{}'\neviction = 'lru'\n{rules}\n[[rules]]\npath = '/capped'\nquota = '{}'",
            room_for(30),
            room_for(4)
        ),
    );
    [&vital, &capped, &never].iter().for_each(|dataset| read_in_turn(&mount, dataset, 0..20));
    assert_eq!(["vital", "capped", "never"].map(|tree| cached(&mount, tree)), [20, 4, 0]);
    mount.run("warm mnt/capped").exits(1, &["room for 260.0 KiB", "nothing was fetched"]);
    mount.run("warm mnt/never/class1").exits(1, &["never to cache"]);
    read_in_turn(&mount, &plain, 0..20);
    assert_eq!(["vital", "capped", "plain"].map(|tree| cached(&mount, tree)), [20, 0, 10]);
    mount.run(&format!("warm mnt/{}", brief.key(0))).succeeds();
    eventually("it ages out", || cached(&mount, "brief") == 0);
}

#[test]
fn files_are_demoted_when_evicted_and_promoted_when_used() {
    let s3 = S3::new();
    let dataset = Dataset::put(&s3, "set", 30, FILE);
    let mut mount = Mount::new(&s3, &format!("--eviction lru --cache-size {} --warm-tier-dir slow", room_for(10)));
    read_in_turn(&mount, &dataset, 0..30);
    mount.remount();
    let status = mount.status("");
    assert_eq!((&status["hot_bytes"], &status["warm_bytes"]), (&(10 * FILE).into(), &(20 * FILE).into()));
    s3.take();
    dataset.read(&mount, 0);
    eventually("it is promoted", || mount.status(&dataset.key(0))["hot_bytes"] == FILE);
    dataset.epoch(&mount, 1);
    assert_eq!(s3.take_fetched_bytes(), 0);
}

#[test]
fn the_copy_from_an_interrupted_move_is_swept() {
    let s3 = S3::new();
    Dataset::put(&s3, "set", 1, FILE);
    let mut mount = Mount::new(&s3, "--warm-tier-dir slow");
    mount.run("warm mnt").succeeds();
    mount.kill();
    mount.shell("cp -r cache/data slow/").succeeds();
    mount.start();
    eventually("the copy is gone", || files_below(&mount.file("slow/data")).is_empty());
    assert_eq!(mount.cache_files().len(), 1);
}

/// A mount that is not started, with the first 30 of 32 files cached on a disk that is a few inodes short.
fn short_of_inodes(s3: &S3, disk: &SmallDisk) -> (Mount, Dataset) {
    let dataset = Dataset::put(s3, "set", 32, KIB);
    let mut mount = Mount::of(s3).variable("TIERFS_CACHE_DIR", disk.path("cache")).started();
    read_in_turn(&mount, &dataset, 0..30);
    mount.unmount();
    // The cache leaves a hundred free.
    let free = rustix::fs::statvfs(disk.path("")).unwrap().f_favail;
    (0..free - 98).for_each(|number| fs::write(disk.path(&number.to_string()), "").unwrap());
    (mount, dataset)
}

#[test]
fn a_shortage_of_inodes_evicts_only_what_it_must() {
    // The index and the journal take 9 MiB, and bytes must not be short too.
    let (s3, disk) = (S3::new(), SmallDisk::new(32));
    let (mut mount, dataset) = short_of_inodes(&s3, &disk);
    mount.start();
    dataset.read(&mount, 30);
    let counts = (cached(&mount, ""), cached(&mount, &dataset.key(30)));
    assert!(matches!(counts, (18..30, 1)), "{counts:?}");
}

#[test]
fn what_is_evicted_while_the_disk_is_measured_counts_as_freed() {
    let (s3, disk) = (S3::new(), SmallDisk::new(32));
    let (mount, dataset) = short_of_inodes(&s3, &disk);
    let mount = mount.variable("FAILPOINTS", "disk-measured=sleep(2000)").started();
    // The first read falls between a measurement and its use, and the second between that and the next use.
    for (index, pause) in [(30, 1), (31, 2)] {
        std::thread::sleep(Duration::from_secs(pause));
        read_in_turn(&mount, &dataset, [index]);
    }
    let count = cached(&mount, "");
    assert!((18..30).contains(&count), "{count}");
}

#[test]
fn warming_fills_both_tiers() {
    let s3 = S3::new();
    Dataset::put(&s3, "set", 8, 3 * MIB);
    let mount = Mount::new(&s3, "--cache-size 8MiB --warm-tier-dir slow --warm-tier-size 20MiB");
    mount.run("pin mnt").succeeds();
    assert_eq!(
        (&mount.status("")["pinned_bytes"], s3.take_fetched_bytes_less_retries([&mount])),
        (&(24 * MIB).into(), 24 * MIB)
    );
}

#[test]
fn disks_share_the_load_and_a_failed_one_is_dropped() {
    let (s3, disk) = (S3::new(), SmallDisk::new(64));
    let dataset = Dataset::put(&s3, "set", 200, FILE);
    let mount = with_config(&s3, &format!("cache-size = '40MiB'\n[[disks]]\ndir = {:?}", disk.path("cache")));
    assert_eq!([0, 1].map(|disk| mount.glance()["disks"][disk]["limit_bytes"].as_u64()), [Some(20 << 20); 2]);
    mount.run("warm mnt").succeeds();
    assert!((60..140).contains(&mount.cache_files().len()));
    disk.cut_power();
    dataset.epoch(&mount, 1);
    eventually("the disk is reported", || mount.run("status mnt").out.contains("FAILED"));
    mount.run("warm mnt").succeeds();
    assert_eq!(mount.cache_files().len(), 200);
}
