//! What the tests stand on.

mod bucket;
mod checkpoint;
mod dialect;
mod disks;
mod footprint;
mod google;
mod group;
mod hub;
mod mount;
mod network;
mod observer;
mod private_root;
mod server;
mod systemd;

use std::path::Path;
use std::time::{Duration, Instant};

pub use checkpoint::{Layout, SHARDED, TRAINER};
pub use dialect::{Conditions, DOMAIN, Dialect};
pub use disks::SmallDisk;
pub use footprint::Footprint;
pub use group::{Cluster, Discovery, Etcd, SECRET, free_address, health_of, wait_until_all_are_up};
pub use hub::{Ask, HUB_TOKEN, Hub, HubFault, Visibility};
pub use mount::{DataPath, Mount, Ran, pid_of, thread_states};
pub use network::Network;
pub use observer::{Objects, Observer, assert_objects, objects};
pub use private_root::{INSTALLED, PrivateRoot};
pub use server::{ACCESS_KEY, Fault, RUNTIME, S3, SECRET_KEY, Seen, Verb, serve};
pub use systemd::Systemd;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub fn bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// A number from the environment, with which a longer or different run is asked for.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Waits on a condition, never on a length of time.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(60), "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(folder).unwrap();
    let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Every file below a folder.
pub fn files_below(folder: &Path) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .flat_map(|it| if it.file_type().unwrap().is_dir() { files_below(&it.path()) } else { vec![it.path()] })
        .collect()
}

#[track_caller]
pub fn errno<T>(outcome: std::io::Result<T>) -> i32 {
    outcome.err().and_then(|error| error.raw_os_error()).expect("it should have failed with an errno")
}

/// `assert_eq` would print megabytes.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    if actual != expected {
        let first = actual.iter().zip(expected).position(|(a, b)| a != b);
        panic!("{} bytes where {} were expected; first difference at {first:?}", actual.len(), expected.len());
    }
}

/// Runs `work` on each item, eight at a time, as a loader does.
pub fn in_parallel<T: Sync>(items: &[T], work: impl Fn(&T) + Sync) {
    std::thread::scope(|scope| {
        for worker in 0..8 {
            let work = &work;
            scope.spawn(move || items.iter().skip(worker).step_by(8).for_each(work));
        }
    });
}

/// Small files in class folders, like an image dataset.
pub struct Dataset {
    pub root: &'static str,
    pub files: usize,
    pub file_bytes: usize,
}

impl Dataset {
    pub fn put(s3: &S3, root: &'static str, files: usize, file_bytes: usize) -> Self {
        let dataset = Self { root, files, file_bytes };
        in_parallel(&dataset.order(0), |&index| s3.put(&dataset.key(index), dataset.content(index)));
        dataset
    }

    pub fn key(&self, index: usize) -> String {
        format!("{}/class{}/{index:05}.bin", self.root, index % 10)
    }

    pub fn content(&self, index: usize) -> Vec<u8> {
        bytes(index as u64 + self.root.bytes().map(u64::from).sum::<u64>() * 100_000, self.file_bytes)
    }

    pub fn total_bytes(&self) -> usize {
        self.files * self.file_bytes
    }

    pub fn order(&self, seed: u64) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.files).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        order
    }

    pub fn read(&self, mount: &Mount, index: usize) {
        assert_same(&mount.read(&self.key(index)), &self.content(index));
    }

    pub fn epoch(&self, mount: &Mount, seed: u64) {
        in_parallel(&self.order(seed), |&index| self.read(mount, index));
    }
}
