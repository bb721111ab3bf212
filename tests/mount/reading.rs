//! Never a wrong byte, whatever the store and the disk do.

use std::collections::HashSet;
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::support::*;

on_both_paths!(
    a_replaced_object_never_mixes_versions,
    damage_between_mounts_is_fetched_again,
    a_cache_file_changed_while_mounted_is_not_served,
    failed_cut_and_stalled_gets_give_exact_bytes,
    a_store_that_ignores_ranges_gives_the_right_bytes,
    small_files_cost_one_get_each_and_then_nothing,
    reads_go_on_when_cache_writes_fail,
    reads_go_on_when_the_cache_disk_fills,
    the_cache_outlives_a_remount_and_a_crash,
    a_file_larger_than_the_cache_reads_whole,
    mappings_and_direct_reads_work_cold_and_warm,
    cached_files_are_served_while_the_store_is_down,
);

fn read_at(file: &File, offset: usize, length: usize) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, offset as u64).map(|()| bytes)
}

fn flip_byte(mount: &Mount, offset: usize) {
    let file = File::options().read(true).write(true).open(&mount.cache_files()[0]).unwrap();
    file.write_all_at(&[!read_at(&file, offset, 1).unwrap()[0]], offset as u64).unwrap();
}

fn a_replaced_object_never_mixes_versions(path: DataPath) {
    for ignores_if_match in [false, true] {
        let s3 = if ignores_if_match { S3::embedded() } else { S3::new() };
        let (old, new) = (bytes(1, 40 * MIB), bytes(2, 40 * MIB));
        s3.put("file", old.clone());
        s3.fail(move |_| ignores_if_match.then_some(Fault::IgnoreIfMatch));
        let mount = Mount::on(&s3, path, "");
        let file = File::open(mount.path("file")).unwrap();
        assert_same(&read_at(&file, 0, 64 * KIB).unwrap(), &old[..64 * KIB]);
        s3.put("file", new.clone());
        assert_eq!(errno(read_at(&file, 30 * MIB, KIB)), libc::ESTALE);
        // SAFETY: no byte of the mapping is touched.
        let mapped = unsafe { memmap2::Mmap::map(&file) }.unwrap();
        // This gives EFAULT where touching the page would raise SIGBUS. It holds its process's address space meanwhile,
        // and so would block the S3 server in this one.
        let mut child = mount.program("true");
        // SAFETY: between fork and exec this makes one system call, and allocates nothing.
        unsafe { child.pre_exec(move || mapped.advise_range(memmap2::Advice::PopulateRead, 30 * MIB, KIB)) };
        assert_eq!(errno(child.status()), libc::EFAULT);
        assert!(!mount.log().contains("no answer"));
        assert_same(&mount.read("file"), &new);
        assert_same(&read_at(&file, 0, 64 * KIB).unwrap(), &old[..64 * KIB]);
    }
}

#[test]
fn opening_a_file_that_was_replaced_since_it_was_listed_gives_the_new_one() {
    let s3 = S3::new();
    s3.put("changed", "old");
    s3.put("gone", "old");
    let mount = Mount::new(&s3, "");
    assert_eq!(names(mount.path("")), ["changed", "gone"]);
    s3.put("changed", "newer");
    s3.delete("gone");
    assert_eq!(mount.read("changed"), b"newer");
    assert_eq!(errno(fs::read(mount.path("gone"))), libc::ENOENT);
}

fn damage_between_mounts_is_fetched_again(path: DataPath) {
    // The larger one is checked as it is read, not when it is opened.
    for size in [3 * MIB, 70 * MIB] {
        let (s3, data) = (S3::new(), bytes(3, size));
        s3.put("file", data.clone());
        let mut mount = Mount::on(&s3, path, "");
        mount.run("warm mnt").succeeds();
        mount.unmount();
        flip_byte(&mount, MIB + 5);
        mount.start();
        s3.take();
        assert_same(&read_at(&File::open(mount.path("file")).unwrap(), MIB, 4 * KIB).unwrap(), &data[MIB..][..4 * KIB]);
        assert_eq!(s3.take_fetched_bytes(), MIB);
        assert!(mount.counter("damaged_blocks") >= 1);
        assert_same(&mount.read("file"), &data);
    }
}

fn a_cache_file_changed_while_mounted_is_not_served(path: DataPath) {
    let (s3, data) = (S3::new(), bytes(4, 2 * MIB + 7));
    s3.put("file", data.clone());
    let mount = Mount::on(&s3, path, "");
    let resize =
        |size: usize| File::options().write(true).open(&mount.cache_files()[0]).unwrap().set_len(size as u64).unwrap();
    let harms: [&dyn Fn(); 4] = [&|| flip_byte(&mount, 9), &|| resize(MIB), &|| resize(3 * MIB), &|| {
        fs::remove_file(&mount.cache_files()[0]).unwrap()
    }];
    for harm in harms {
        mount.run("warm mnt").succeeds();
        harm();
        let file = File::open(mount.path("file")).unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        assert_same(&mount.read("file"), &data);
        drop(file);
        eventually("it is closed", || mount.counter("open_files") == 0);
    }
}

#[test]
fn verify_always_catches_damage_under_an_open_handle() {
    let (s3, data) = (S3::new(), bytes(5, 8 * MIB));
    s3.put("file", data.clone());
    let mount = Mount::new(&s3, "--verify always");
    mount.run("warm mnt").succeeds();
    assert!(mount.glance()["passthrough_off_reason"].as_str().unwrap().contains("--verify always"));
    let file = File::open(mount.path("file")).unwrap();
    flip_byte(&mount, 6 * MIB);
    assert_same(&read_at(&file, 6 * MIB, KIB).unwrap(), &data[6 * MIB..][..KIB]);
    assert_eq!(mount.counter("damaged_blocks"), 1);
}

fn failed_cut_and_stalled_gets_give_exact_bytes(path: DataPath) {
    let (s3, data) = (S3::new(), bytes(6, 24 * MIB));
    s3.put("large", data.clone());
    s3.put("other", "fine");
    let mount = Mount::on(&s3, path, "");
    let mut faults = [Fault::Error(500, "InternalError"), Fault::Cut, Fault::Stall].into_iter();
    s3.fail(move |seen| if seen.verb == Verb::Get && seen.key == "large" { faults.next() } else { None });
    assert_same(&mount.read("large"), &data);
    assert!(mount.counter("retries") >= 3);

    mount.run("evict mnt").succeeds();
    s3.put("stuck", "late");
    s3.fail(|seen| (seen.verb == Verb::Get && seen.key == "stuck").then_some(Fault::Hold));
    std::thread::scope(|scope| {
        s3.take();
        let stuck = scope.spawn(|| mount.read("stuck"));
        eventually("the GET hangs", || s3.count(Verb::Get) > 0);
        assert_eq!(mount.read("other"), b"fine");
        assert!(!stuck.is_finished());
        s3.heal();
        assert_eq!(stuck.join().unwrap(), b"late");
    });
}

fn a_store_that_ignores_ranges_gives_the_right_bytes(path: DataPath) {
    let (s3, data) = (S3::embedded(), bytes(7, 9 * MIB + 3));
    s3.put("file", data.clone());
    s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::IgnoreRange));
    let mount = Mount::on(&s3, path, "");
    assert_same(
        &read_at(&File::open(mount.path("file")).unwrap(), 7 * MIB + 1, KIB).unwrap(),
        &data[7 * MIB + 1..][..KIB],
    );
    assert_same(&mount.read("file"), &data);
}

fn small_files_cost_one_get_each_and_then_nothing(path: DataPath) {
    let s3 = S3::embedded();
    let dataset = Dataset::put(&s3, "set", 10_000, 100);
    let mount = Mount::on(&s3, path, "--prefetch on");
    assert_eq!(files_below(&mount.path("set")).len(), 10_000);
    s3.take();
    dataset.epoch(&mount, 1);
    // On a busy machine, an answer can take so long that its request is sent again.
    let (gets, retries) = (s3.count(Verb::Get), mount.counter("retries"));
    assert!((10_000..=10_000 + retries).contains(&gets), "{gets} GETs and {retries} retries");
    assert_eq!(s3.take().len(), gets);
    dataset.epoch(&mount, 2);
    assert_eq!(s3.take().len(), 0);
    if mount.glance()["passthrough"] == true {
        assert_eq!((mount.counter("passthrough_opens"), mount.counter("daemon_reads")), (20_000, 0));
    }
}

fn reads_go_on_when_cache_writes_fail(path: DataPath) {
    let (s3, large) = (S3::new(), bytes(8, 30 * MIB));
    let dataset = Dataset::put(&s3, "set", 200, 10 * KIB);
    s3.put("large", large.clone());
    let mount = Mount::of(&s3).path_is(path).variable("FAILPOINTS", "cache-write=10%return").started();
    for epoch in 0..2 {
        dataset.epoch(&mount, epoch);
        assert_same(&mount.read("large"), &large);
    }
    assert!(mount.counter("disk_errors") > 0);
    assert_eq!(mount.glance()["disks"][0]["failed"], false);
}

fn reads_go_on_when_the_cache_disk_fills(path: DataPath) {
    let (s3, disk, large) = (S3::new(), SmallDisk::new(48), bytes(9, 20 * MIB));
    let dataset = Dataset::put(&s3, "set", 300, 10 * KIB);
    s3.put("large", large.clone());
    let mount = Mount::of(&s3).path_is(path).variable("TIERFS_CACHE_DIR", disk.path("cache")).started();
    assert_eq!(errno(fs::write(disk.path("hog"), vec![1; 48 * MIB])), libc::ENOSPC);
    assert_eq!(files_below(&mount.path("set")).len(), 300);
    dataset.epoch(&mount, 1);
    assert_same(&mount.read("large"), &large);
    fs::remove_file(disk.path("hog")).unwrap();
    eventually("caching resumes", || mount.run("warm mnt/set").code == 0);
}

fn the_cache_outlives_a_remount_and_a_crash(path: DataPath) {
    let (s3, large) = (S3::new(), bytes(10, 12 * MIB + 1));
    let dataset = Dataset::put(&s3, "set", 50, 10 * KIB);
    s3.put("large", large.clone());
    let mut mount = Mount::on(&s3, path, "");
    let read_all = |mount: &Mount| {
        dataset.epoch(mount, 1);
        assert_same(&mount.read("large"), &large);
        fs::metadata(mount.path("large")).unwrap().ino()
    };
    let inode = read_all(&mount);
    eventually("all is stored", || mount.status("")["cached_bytes"] == dataset.total_bytes() + large.len());
    for stop in [Mount::kill, Mount::unmount] {
        stop(&mut mount);
        mount.start();
        s3.take();
        assert_eq!(read_all(&mount), inode);
        assert_eq!(s3.take().len(), 0);
    }
}

fn a_file_larger_than_the_cache_reads_whole(path: DataPath) {
    let (s3, data) = (S3::new(), bytes(11, 64 * MIB));
    s3.put("large", data.clone());
    let mount = Mount::on(&s3, path, "--cache-size 8MiB --memory 256MiB");
    assert_same(&mount.read("large"), &data);
    assert!(s3.take_fetched_bytes_less_retries([&mount]) <= 66 * MIB);
    assert!(
        mount.cache_files().iter().map(|file| file.metadata().unwrap().blocks() * 512).sum::<u64>() <= 8 * MIB as u64
    );
}

fn mappings_and_direct_reads_work_cold_and_warm(path: DataPath) {
    let (s3, data) = (S3::new(), bytes(12, 6 * MIB + 100));
    s3.put("mapped", data.clone());
    s3.put("direct", data.clone());
    let mount = Mount::on(&s3, path, "");
    for _ in 0..2 {
        // SAFETY: nothing changes the file while it is mapped.
        assert_same(&unsafe { memmap2::Mmap::map(&File::open(mount.path("mapped")).unwrap()) }.unwrap(), &data);
        let mut aligned = memmap2::MmapMut::map_anon(7 * MIB).unwrap();
        let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(mount.path("direct")).unwrap();
        let length = file.read_at(&mut aligned, 4096).unwrap();
        assert_same(&aligned[..length], &data[4096..]);
        drop(file);
        mount.run("warm mnt").succeeds();
        eventually("both are closed", || mount.counter("open_files") == 0);
    }
}

fn cached_files_are_served_while_the_store_is_down(path: DataPath) {
    let s3 = S3::new();
    s3.put("a/cached", "here");
    s3.put("a/cold", "there");
    let mount = Mount::on(&s3, path, "--metadata-ttl 0s --store-timeout 1s");
    assert_eq!((names(mount.path("a")).len(), mount.read("a/cached")), (2, b"here".to_vec()));
    s3.go_down();
    assert_eq!((names(mount.path("a")).len(), mount.read("a/cached")), (2, b"here".to_vec()));
    assert_eq!(errno(fs::read(mount.path("a/cold"))), libc::EIO);
    assert_eq!(errno(fs::metadata(mount.path("a/unknown"))), libc::EIO, "only the store can say that a name is absent");
    s3.heal();
    assert_eq!(mount.read("a/cold"), b"there");
}

#[test]
fn an_archived_object_says_so_in_the_log() {
    let s3 = S3::new();
    s3.put("frozen", "ice");
    s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Error(403, "InvalidObjectState")));
    let mount = Mount::new(&s3, "");
    assert_eq!(errno(fs::read(mount.path("frozen"))), libc::EIO);
    assert!(mount.log().lines().any(|line| line.contains("frozen") && line.contains("archived")));
}

#[test]
fn a_panic_costs_one_request() {
    let s3 = S3::new();
    s3.put("file", "fine");
    // More panics than there are FUSE threads.
    let mount = Mount::of(&s3).path_is(DataPath::Daemon).variable("FAILPOINTS", "read=100*panic").started();
    assert_eq!(errno(fs::read(mount.path("file"))), libc::EIO);
    eventually("the panics run out", || fs::read(mount.path("file")).is_ok_and(|read| read == b"fine"));
}

#[test]
fn with_no_open_the_daemon_hears_only_of_pages_that_the_kernel_lacks() {
    let (s3, large) = (S3::new(), bytes(1, 40 * MIB));
    let dataset = Dataset::put(&s3, "train", 30, 3 * KIB);
    s3.put("large", large.clone());
    Mount::of(&s3).flags("--no-open").try_mount().exits(2, &["--read-only"]);
    let mount = Mount::new(&s3, "--no-open --read-only");
    (0..3).for_each(|seed| dataset.epoch(&mount, seed));
    assert!(mount.counter("daemon_opens") < 2 * dataset.files);
    assert_same(&mount.read("large"), &large);
    assert_eq!(s3.take_fetched_bytes_less_retries([&mount]), dataset.total_bytes() + large.len());
    s3.put("large", "replaced");
    mount.run("refresh mnt").succeeds();
    assert_eq!(mount.read("large"), b"replaced");
    eventually("the old version is let go", || mount.counter("files_in_cache") == dataset.files + 1);
}

#[test]
fn an_open_after_a_stale_read_gives_the_new_object_while_the_folder_is_busy() {
    let s3 = S3::embedded();
    let new = bytes(2, 40 * MIB);
    s3.put("file", bytes(1, 40 * MIB));
    let mount = Mount::new(&s3, "");
    let file = File::open(mount.path("file")).unwrap();
    read_at(&file, 0, 64 * KIB).unwrap();
    s3.put("file", new.clone());
    // The kernel keeps the folder locked during this lookup, and cannot be told of the replacement until it ends.
    let mut held_since = None;
    let (is_held, lookup_is_held) = std::sync::mpsc::channel();
    s3.fail(move |seen| {
        if !seen.query.contains("other") {
            return None;
        }
        let _ = is_held.send(());
        (held_since.get_or_insert_with(std::time::Instant::now).elapsed().as_secs() < 2).then_some(Fault::Hold)
    });
    std::thread::scope(|scope| {
        scope.spawn(|| mount.path("other").exists());
        lookup_is_held.recv().unwrap();
        assert_eq!(errno(read_at(&file, 30 * MIB, KIB)), libc::ESTALE);
        assert_same(&mount.read("file"), &new);
    });
}

#[test]
fn a_cold_stream_is_served_from_the_blocks_just_received_and_is_cached_too() {
    // Azure's MD5 cannot be summed in parts, so there the file is read back for it.
    let s3 = S3::embedded();
    let data = bytes(3, 100 * MIB + 9);
    s3.put("stream", data.clone());
    let mount = Mount::new(&s3, "");
    assert_same(&mount.read("stream"), &data);
    assert!(mount.bytes_read_by_daemon() < 30 * MIB, "{}", mount.bytes_read_by_daemon());
    eventually("all is stored", || mount.status("")["cached_bytes"] == data.len());
    assert_same(&fs::read(&mount.cache_files()[0]).unwrap(), &data);
}

/// Passes connections on to `url`, and counts them.
fn relay(listener: TcpListener, url: &str) -> Arc<AtomicUsize> {
    let target = url.trim_start_matches("http://").to_owned();
    let connections = Arc::new(AtomicUsize::new(0));
    let counted = connections.clone();
    listener.set_nonblocking(true).unwrap();
    RUNTIME.spawn(async move {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        while let Ok((mut client, _)) = listener.accept().await {
            counted.fetch_add(1, Relaxed);
            let mut server = tokio::net::TcpStream::connect(&target).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
        }
    });
    connections
}

#[test]
fn downloads_spread_over_all_addresses_of_the_store() {
    let s3 = S3::embedded();
    Dataset::put(&s3, "set", 60, 10);
    let first = TcpListener::bind("127.0.0.2:0").unwrap();
    let port = first.local_addr().unwrap().port();
    // Nothing listens on the last address.
    let addresses = [first, TcpListener::bind(("127.0.0.3", port)).unwrap()].map(|listener| relay(listener, &s3.url));
    let mount = Mount::of(&s3).variable("RESOLV_MULTI", "on");
    fs::write(mount.file("hosts"), "127.0.0.2 store.test\n127.0.0.3 store.test\n127.0.0.4 store.test\n").unwrap();
    // Each file needs a connection of its own, since none is answered before all have been asked for.
    let mut asked = HashSet::new();
    s3.fail(move |seen| {
        asked.extend((seen.verb == Verb::Get).then(|| seen.key.clone()));
        (seen.verb == Verb::Get && asked.len() < 60).then_some(Fault::Hold)
    });
    let script = format!(
        "mount --bind hosts /etc/hosts
        $TIERFS mount s3://{} mnt --endpoint-url http://store.test:{port}
        trap '$TIERFS unmount mnt' EXIT
        $TIERFS warm mnt",
        s3.bucket
    );
    Ran::of(mount.program("unshare").args(["--mount", "sh", "-ec", &script]), b"").succeeds();
    let connections = addresses.map(|connections| connections.load(Relaxed));
    assert!(connections.iter().all(|count| *count >= 5), "{connections:?}");
}
