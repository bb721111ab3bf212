//! More files than memory holds.

use std::fs::{self, File};
use std::io::Read;

use crate::support::*;

/// With `--memory 128MiB`.
const MAX_INODES: usize = 41_000;
const WORKING_SET_FILES: usize = 18_800;

/// In folders of 1,000 under `set`, each with the same bytes.
fn store_with(files: usize) -> S3 {
    let s3 = S3::embedded();
    s3.put("model", "sample");
    let sample = s3.contents().objects["model"].clone();
    s3.contents().objects.extend((0..files).map(|n| (format!("set/{}/{}", n / 1000, n % 1000), sample.clone())));
    s3
}

fn the_kernel_is_asked_to_forget_inodes_but_not_those_in_use(fail_points: &str) {
    let s3 = store_with(70_000);
    let mount = Mount::of(&s3).flags("--memory 128MiB").variable("FAILPOINTS", fail_points).started();
    let mut open = File::open(mount.path("set/0/0")).unwrap();
    let script = "cd mnt/set/1 && inode=$(stat -c %i 7) && find .. -size +0 -type f | wc -l && /bin/pwd && stat -c %i 7 | grep -qx $inode";
    let out = mount.shell(script).succeeds().out;
    assert_eq!(out, format!("70000\n{}\n", mount.path("set/1").display()));
    eventually("the kernel has let go", || mount.counter("inodes") <= MAX_INODES * 11 / 10);
    let link = fs::read_link(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&open))).unwrap();
    let mut bytes = String::new();
    open.read_to_string(&mut bytes).unwrap();
    assert_eq!((bytes.as_str(), link), ("sample", mount.path("set/0/0")));
}

#[test]
fn the_inodes_that_the_kernel_holds_are_bounded() {
    the_kernel_is_asked_to_forget_inodes_but_not_those_in_use("");
}

#[test]
fn so_they_are_on_a_kernel_that_cannot_prune() {
    the_kernel_is_asked_to_forget_inodes_but_not_those_in_use("kernel-cannot-prune=return");
}

#[test]
fn more_files_than_the_working_set_has_are_warmed_pinned_and_evicted() {
    const FILES: usize = WORKING_SET_FILES + 1200;
    let s3 = store_with(FILES);
    let mut mount = Mount::new(&s3, "--memory 128MiB --metadata-ttl 1h");
    mount.run("warm mnt/set").succeeds();
    mount.run("pin mnt/set/1").succeeds();
    mount.remount();
    assert_eq!(mount.counter("files_in_cache"), FILES);
    s3.take();
    assert_eq!((mount.read("set/0/0"), s3.count(Verb::Get)), (b"sample".to_vec(), 0));
    eventually("it is closed", || mount.counter("open_files") == 0);
    mount.run("evict mnt/set").exits(1, &["pinned"]);
    assert_eq!((mount.counter("files_in_cache"), mount.cache_files().len()), (1000, 1000));
}

#[test]
fn an_object_that_two_sources_show_needs_its_space_once() {
    let s3 = store_with(10);
    let source =
        |name: &str, prefix: &str| format!("[[sources]]\nname = '{name}'\nurl = 's3://{}/{prefix}'\n", s3.bucket);
    let mount = Mount::with_arguments(&format!("mnt --cache-dir cache --endpoint-url {}", s3.url));
    let mount = mount.configured(&(source("outer", "set") + &source("inner", "set/0"))).started();
    let plan = |path: &str| mount.run(&format!("warm {path} --dry-run --json")).json()["files"].clone();
    assert_eq!([plan("mnt/outer"), plan("mnt")], [10, 10]);
}

#[test]
fn too_few_inodes_are_named_before_anything_is_fetched() {
    let (s3, disk) = (store_with(5000), SmallDisk::new(200));
    // That leaves fewer inodes than files, and space for all of them.
    let free = rustix::fs::statvfs(disk.path("")).unwrap().f_favail;
    (0..free - 1000).for_each(|number| fs::write(disk.path(&number.to_string()), "").unwrap());
    let mount = Mount::of(&s3).variable("TIERFS_CACHE_DIR", disk.path("cache")).started();
    let verdict = mount.run("warm mnt/set --dry-run").exits(1, &[]).out;
    assert!(verdict.contains("does not fit") && verdict.contains("5000 inodes"), "{verdict}");
    mount.run("warm mnt/set").exits(1, &["needs 5000 inodes", "nothing was fetched"]);
    assert_eq!(s3.count(Verb::Get), 0);
    mount.read("model");
    assert!(mount.run("status mnt --scan-time 0s").out.contains("1 file, and its filesystem has inodes for"));
    let figures = mount.run("size --dataset-size 1GB --file-size 1KB --json").json();
    assert_eq!(figures["node_inodes_alone"]["value"], 1e6);
}
