//! What a mount takes from its machine, for the tests that nothing grows.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use super::{KIB, Mount, files_below};

/// Memory is in resident bytes.
#[derive(Debug)]
pub struct Footprint {
    pub daemon_memory: usize,
    pub supervisor_memory: usize,
    pub daemon_descriptors: usize,
    pub supervisor_descriptors: usize,
    pub backing_files: usize,
    pub handover_bytes: usize,
    pub staged_files: usize,
    /// In the cache folder, beside the cached data.
    pub other_files: usize,
    pub other_bytes: usize,
}

impl Footprint {
    /// The daemon must not be replaced meanwhile.
    pub fn of(mount: &Mount) -> Self {
        let status = mount.glance();
        let counter = |name: &str| status["counters"][name].as_u64().unwrap() as usize;
        let cached = mount.file("cache/data");
        let mut others: Vec<PathBuf> = files_below(&mount.file("cache"));
        others.retain(|file| !file.starts_with(&cached));
        Self {
            daemon_memory: resident_bytes(&status["daemon_pid"]),
            supervisor_memory: resident_bytes(&status["supervisor_pid"]),
            daemon_descriptors: descriptors(&status["daemon_pid"]),
            supervisor_descriptors: descriptors(&status["supervisor_pid"]),
            backing_files: counter("backing_files"),
            handover_bytes: counter("handover_bytes"),
            staged_files: files_below(&mount.file("cache/staging/files")).len(),
            other_files: others.len(),
            other_bytes: others.iter().filter_map(|file| file.metadata().ok()).map(|it| it.len() as usize).sum(),
        }
    }
}

fn resident_bytes(pid: &Value) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB
}

fn descriptors(pid: &Value) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}
