//! Sums up requests by file and by process, in bounded memory.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use hashlink::LinkedHashMap;
use serde::{Deserialize, Serialize};

use super::activity::RequestKind;
use crate::clock::Instant;
use crate::namespace::{Inode, InodeId};

pub const MAX_FILES: usize = 200_000;
const MAX_THREADS: usize = 10_000;
const BUSIEST_FILES: usize = 50;

/// How much of a recording to hand over. Any but `Nothing` starts it afresh.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    Nothing,
    Busiest,
    AllAndStop,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FileSeen {
    /// From the mount point.
    pub path: String,
    pub size: u64,
    pub opens: u64,
    pub was_opened_for_writing: bool,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// Its size, for each open on passthrough.
    pub unseen_bytes: u64,
}

impl FileSeen {
    pub fn bytes(&self) -> u64 {
        self.read_bytes + self.written_bytes + self.unseen_bytes
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProcessSeen {
    pub pid: u32,
    pub name: String,
    pub requests: u64,
    pub waited_seconds: f64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Recording {
    pub seconds: f64,
    pub requests: BTreeMap<RequestKind, u64>,
    pub sequential_read_bytes: u64,
    pub random_read_bytes: u64,
    pub written_bytes: u64,
    pub passthrough_opens: u64,
    pub peak_concurrency: u64,
    pub processes: Vec<ProcessSeen>,
    /// In the order that they were first opened in.
    pub files: Vec<FileSeen>,
    /// There were more files than it can hold.
    pub is_cut: bool,
}

/// The file that a request is about.
pub struct FileInUse<'a> {
    pub inode: &'a Inode,
    pub size: u64,
}

pub struct Recorder {
    sees_every_read: bool,
    totals: Recording,
    started: Instant,
    files: LinkedHashMap<InodeId, FileSeen>,
    threads: HashMap<u32, ProcessSeen>,
}

/// Asked at a thread's first request, while it is still likely to exist.
fn process_of(thread: u32) -> ProcessSeen {
    let status = std::fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
    let pid = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok()).unwrap_or(thread);
    let name = std::fs::read(format!("/proc/{pid}/comm"))
        .map_or("?".into(), |name| String::from_utf8_lossy(&name).trim().to_owned());
    ProcessSeen {
        pid,
        name: if thread == 0 { "(kernel, or another PID namespace)".into() } else { name },
        ..ProcessSeen::default()
    }
}

impl Recorder {
    pub fn new(sees_every_read: bool) -> Self {
        Self {
            sees_every_read,
            totals: Recording::default(),
            started: Instant::now(),
            files: LinkedHashMap::new(),
            threads: HashMap::new(),
        }
    }

    pub fn sees_every_read(&self) -> bool {
        self.sees_every_read
    }

    pub fn record_request(&mut self, operation: RequestKind, thread: u32, taken: Duration, in_flight: u64) {
        *self.totals.requests.entry(operation).or_default() += 1;
        self.totals.peak_concurrency = self.totals.peak_concurrency.max(in_flight);
        if self.threads.len() < MAX_THREADS || self.threads.contains_key(&thread) {
            let process = self.threads.entry(thread).or_insert_with(|| process_of(thread));
            process.requests += 1;
            process.waited_seconds += taken.as_secs_f64();
        }
    }

    pub fn record_open(&mut self, used: &FileInUse, writes: bool, is_passthrough: bool) {
        self.totals.passthrough_opens += u64::from(is_passthrough);
        let Some(file) = self.file(used) else { return };
        file.opens += 1;
        file.was_opened_for_writing |= writes;
        if is_passthrough {
            file.unseen_bytes += file.size;
        }
    }

    pub fn record_read(&mut self, used: &FileInUse, bytes: u64, is_sequential: bool) {
        if is_sequential {
            self.totals.sequential_read_bytes += bytes;
        } else {
            self.totals.random_read_bytes += bytes;
        }
        if let Some(file) = self.file(used) {
            file.read_bytes += bytes;
        }
    }

    pub fn record_write(&mut self, used: &FileInUse, offset: u64, bytes: u64) {
        self.totals.written_bytes += bytes;
        if let Some(file) = self.file(used) {
            file.written_bytes += bytes;
            file.size = file.size.max(offset.saturating_add(bytes));
        }
    }

    /// `None` for a new file once there are too many.
    fn file(&mut self, used: &FileInUse) -> Option<&mut FileSeen> {
        let FileInUse { inode, size } = *used;
        if !self.files.contains_key(&inode.id) {
            self.totals.is_cut |= self.files.len() == MAX_FILES;
            let path = inode.path().filter(|_| !self.totals.is_cut)?.in_mount();
            self.files.insert(inode.id, FileSeen { path, size, ..FileSeen::default() });
        }
        self.files.get_mut(&inode.id)
    }

    pub fn finish(self, extent: Extent) -> Recording {
        let mut processes = BTreeMap::new();
        for ProcessSeen { pid, name, requests, waited_seconds } in self.threads.into_values() {
            let process = processes.entry(pid).or_insert(ProcessSeen { pid, name, ..ProcessSeen::default() });
            process.requests += requests;
            process.waited_seconds += waited_seconds;
        }
        let mut processes: Vec<_> = processes.into_values().collect();
        processes.sort_by(|a, b| b.waited_seconds.total_cmp(&a.waited_seconds));
        let mut files: Vec<_> = self.files.into_iter().map(|(_, file)| file).collect();
        if extent == Extent::Busiest {
            files.sort_by_key(|file| std::cmp::Reverse(file.bytes()));
            files.truncate(BUSIEST_FILES);
        }
        Recording { seconds: self.started.elapsed().as_secs_f64(), processes, files, ..self.totals }
    }
}
