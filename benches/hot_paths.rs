//! The cost of the calls that a loader makes most, on a real mount of a cached folder and on that folder itself.

#[path = "../src/cache/block.rs"]
#[expect(dead_code, reason = "only its digests are measured")]
#[cfg_attr(test, allow(unused_imports, reason = "its unit tests have no harness here"))]
mod block;

use std::fs::{self, File};
use std::hint::black_box;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};

use block::{BLOCK_BYTES, BlockIndex, Digest};

const FILES: usize = 1000;

fn tierfs(home: &Path, line: &str) {
    let status = Command::new(env!("CARGO_BIN_EXE_tierfs")).current_dir(home).args(line.split(' ')).status();
    assert!(status.is_ok_and(|status| status.success()), "tierfs {line}");
}

struct Mounted<'a>(&'a Path);

impl Drop for Mounted<'_> {
    fn drop(&mut self) {
        tierfs(self.0, "unmount mnt --force");
    }
}

fn calls(criterion: &mut Criterion, name: &str, folder: &Path) {
    let mut group = criterion.benchmark_group(name);
    let mut random = fastrand::Rng::with_seed(1);
    let mut any_file = || folder.join(random.usize(..FILES).to_string());
    group.bench_function("stat", |timer| timer.iter(|| fs::metadata(any_file()).unwrap()));
    group.bench_function("read a 110 KiB file", |timer| timer.iter(|| fs::read(any_file()).unwrap()));
    group.bench_function("list 1,000 names", |timer| timer.iter(|| fs::read_dir(folder).unwrap().count()));
    // Direct, so that the kernel's own cache cannot answer for the daemon.
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(any_file()).unwrap();
    let mut page = memmap2::MmapMut::map_anon(4096).unwrap();
    group.bench_function("read 4 KiB, direct", |timer| timer.iter(|| file.read_exact_at(&mut page, 0).unwrap()));
}

fn mounts(criterion: &mut Criterion) {
    let folder = tempfile::tempdir().unwrap();
    let home = folder.path();
    ["source", "mnt"].iter().for_each(|name| fs::create_dir(home.join(name)).unwrap());
    (0..FILES).for_each(|number| fs::write(home.join(format!("source/{number}")), [7; 110 << 10]).unwrap());
    calls(criterion, "disk", &home.join("source"));
    for (name, flags) in
        [("tierfs", "--passthrough auto"), ("daemon", "--passthrough off"), ("no-open", "--read-only --no-open")]
    {
        tierfs(home, &format!("mount source mnt --cache-dir cache --metadata-ttl 1h {flags}"));
        let _mounted = Mounted(home);
        tierfs(home, "warm mnt");
        calls(criterion, name, &home.join("mnt"));
    }
}

fn digests(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("blake3");
    let bytes = vec![7; BLOCK_BYTES as usize];
    group.throughput(Throughput::Bytes(BLOCK_BYTES));
    group.bench_function("a block", |timer| timer.iter(|| Digest::of(black_box(&bytes), BlockIndex(1), u64::MAX)));
}

criterion_group!(benches, mounts, digests);
criterion_main!(benches);
