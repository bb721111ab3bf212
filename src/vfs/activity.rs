//! What programs are doing on the mount: always timed, and recorded in detail while somebody watches.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use prometheus::Histogram;
use serde::{Deserialize, Serialize};

use super::recording::{Extent, FileInUse, Recorder, Recording};
use crate::clock::Instant;
use crate::namespace::Inode;
use crate::sync::Mutex;

/// A recording ends if its command stops asking for it.
const WATCHER_GONE_AFTER: Duration = Duration::from_secs(15);
const MAX_WATCHERS: usize = 8;
/// For each of the mount's other users.
const MAX_WATCHERS_PER_USER: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RequestKind {
    Lookup,
    Stat,
    List,
    Open,
    Read,
    Write,
    Close,
    Sync,
    Change,
    Lock,
}

static LATENCIES: LazyLock<[Histogram; 10]> = LazyLock::new(|| {
    ["lookup", "stat", "list", "open", "read", "write", "close", "sync", "change", "lock"]
        .map(|name| crate::latency::OPERATIONS.with_label_values(&[name]))
});

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct WatcherId {
    /// If it has one, it sees only what that user does.
    user: Option<u32>,
    number: u64,
}

impl WatcherId {
    fn sees(&self, uid: u32) -> bool {
        self.user.is_none_or(|user| user == uid)
    }
}

struct Watcher {
    recorder: Recorder,
    last_asked: Instant,
}

#[derive(Default)]
pub struct Activity {
    watchers: Mutex<HashMap<WatcherId, Watcher>>,
    is_watched: AtomicBool,
    sees_every_read: AtomicBool,
    in_flight: AtomicU64,
}

/// A request, which is accounted for when this is dropped.
pub struct RequestSpan {
    activity: Arc<Activity>,
    operation: RequestKind,
    uid: u32,
    thread: u32,
    started: Instant,
    is_watched: bool,
}

impl Drop for RequestSpan {
    fn drop(&mut self) {
        let taken = self.started.elapsed();
        LATENCIES[self.operation as usize].observe(taken.as_secs_f64());
        if self.is_watched {
            let in_flight = self.activity.in_flight.fetch_sub(1, Relaxed);
            self.activity
                .record(self.uid, |recorder| recorder.record_request(self.operation, self.thread, taken, in_flight));
        }
    }
}

impl Activity {
    pub fn begin(self: &Arc<Self>, operation: RequestKind, uid: u32, thread: u32) -> RequestSpan {
        let is_watched = self.is_watched.load(Relaxed);
        if is_watched {
            self.in_flight.fetch_add(1, Relaxed);
        }
        RequestSpan { activity: self.clone(), operation, uid, thread, started: Instant::now(), is_watched }
    }

    /// How many requests this process has finished.
    pub fn finished(&self) -> u64 {
        LATENCIES.iter().map(Histogram::get_sample_count).sum()
    }

    pub(super) fn record_use(&self, inode: &Inode, uid: u32, record: impl Fn(&mut Recorder, &FileInUse)) {
        if self.is_watched.load(Relaxed) {
            // The size of a staged file takes a system call, which must not be made under the watchers' lock.
            let used = FileInUse { inode, size: inode.size() };
            self.record(uid, |recorder| record(recorder, &used));
        }
    }

    fn record(&self, uid: u32, record: impl Fn(&mut Recorder)) {
        if self.is_watched.load(Relaxed) {
            for (_, watcher) in self.watchers.lock().iter_mut().filter(|(id, _)| id.sees(uid)) {
                record(&mut watcher.recorder);
            }
        }
    }

    /// If so, files that this user opens now get neither passthrough nor their pages from earlier opens.
    pub fn sees_every_read(&self, uid: u32) -> bool {
        self.sees_every_read.load(Relaxed)
            && self.watchers.lock().iter().any(|(id, watcher)| id.sees(uid) && watcher.recorder.sees_every_read())
    }

    pub fn drop_absent_watchers(&self) {
        let mut watchers = self.watchers.lock();
        watchers.retain(|_, watcher| watcher.last_asked.elapsed() < WATCHER_GONE_AFTER);
        self.is_watched.store(!watchers.is_empty(), Relaxed);
        self.sees_every_read.store(watchers.values().any(|watcher| watcher.recorder.sees_every_read()), Relaxed);
    }

    /// Starts a recording or keeps it going, and gives what `extent` asks for. `None` if there are too many.
    pub fn watch(&self, user: Option<u32>, number: u64, sees_every_read: bool, extent: Extent) -> Option<Recording> {
        let mut watchers = self.watchers.lock();
        let id = WatcherId { user, number };
        let limit = if user.is_some() { MAX_WATCHERS_PER_USER } else { MAX_WATCHERS };
        if !watchers.contains_key(&id) && watchers.keys().filter(|other| other.user == user).count() >= limit {
            return None;
        }
        let new = || Watcher { recorder: Recorder::new(sees_every_read), last_asked: Instant::now() };
        let taken = match extent {
            Extent::Nothing => {
                watchers.entry(id).or_insert_with(new).last_asked = Instant::now();
                None
            }
            Extent::Busiest => watchers.insert(id, new()),
            Extent::AllAndStop => watchers.remove(&id),
        };
        drop(watchers);
        self.drop_absent_watchers();
        Some(taken.map(|watcher| watcher.recorder.finish(extent)).unwrap_or_default())
    }
}
