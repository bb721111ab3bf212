//! Work that is done by the clock, on a thread of its own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::node::Node;
use super::process;
use super::status::sum_over_stores;
use crate::clock::{Instant, Timestamp};
use crate::datasets::Datasets;
use crate::jobs::Jobs;
use crate::runtime::Blocking;
use crate::vfs::Vfs;
use crate::volume::Volumes;

/// Passthrough writers can fill the disk's free margin in well under a second.
const TICK_WHILE_WRITING: Duration = Duration::from_millis(50);
const TICK_OTHERWISE: Duration = Duration::from_millis(250);
const EXPIRE_EVERY: Duration = Duration::from_secs(1);
const SAVE_USAGE_EVERY: Duration = Duration::from_secs(30);
const IDLE_AFTER: Duration = Duration::from_secs(5);
/// Idle connections and threads go only after a while, so memory is released again and again until then.
const RELEASE_MEMORY_UNTIL: Duration = Duration::from_secs(20);

struct Period {
    length: Duration,
    began: Instant,
}

impl Period {
    fn new(length: Duration) -> Self {
        Self { length, began: Instant::now() }
    }

    /// If it is over, the next one begins.
    fn is_over(&mut self) -> bool {
        let is_over = self.began.elapsed() >= self.length;
        if is_over {
            self.began = Instant::now();
        }
        is_over
    }
}

/// Watches a sum of counters that any work of the daemon raises.
#[derive(Default)]
struct IdleWatch {
    work_done: u64,
    /// `None` once all the memory that can be released has been.
    last_active: Option<Instant>,
}

impl IdleWatch {
    fn should_release_memory(&mut self, work_done: u64) -> bool {
        if work_done != self.work_done {
            self.work_done = work_done;
            self.last_active = Some(Instant::now());
        }
        let Some(idle_for) = self.last_active.map(|at| at.elapsed()) else { return false };
        if idle_for > RELEASE_MEMORY_UNTIL {
            self.last_active = None;
        }
        idle_for > IDLE_AFTER
    }
}

pub struct Housekeeper {
    volumes: Arc<Volumes>,
    vfs: Arc<Vfs>,
    jobs: Arc<Jobs>,
    datasets: Arc<Datasets>,
    expiry: Period,
    saving: Period,
    idle: IdleWatch,
}

impl Housekeeper {
    pub fn new(node: &Node) -> Self {
        Self {
            volumes: node.volumes.clone(),
            vfs: node.vfs.clone(),
            jobs: node.jobs.clone(),
            datasets: node.datasets.clone(),
            expiry: Period::new(EXPIRE_EVERY),
            saving: Period::new(SAVE_USAGE_EVERY),
            idle: IdleWatch::default(),
        }
    }

    /// Runs until the process ends.
    pub fn run(mut self, io: &Blocking) {
        loop {
            let is_writing = !self.volumes.node().write_back.is_idle();
            std::thread::sleep(if is_writing { TICK_WHILE_WRITING } else { TICK_OTHERWISE });
            // A panic is in the log, and must not leave the disks unwatched for good.
            let _ = catch_unwind(AssertUnwindSafe(|| self.tick(io)));
        }
    }

    fn tick(&mut self, io: &Blocking) {
        let node = self.volumes.node();
        // This comes first, because eviction frees space and so hides that the disk was full.
        node.write_back.staging().watch_for_full_disk(io);
        node.cache.maintenance.enforce_limits(io);
        node.cache.maintenance.trim(io);
        node.cache.maintenance.promote_opened_files(io);
        if self.expiry.is_over() {
            node.cache.maintenance.expire(io, Timestamp::now());
            node.cache.record_demotions(io);
        }
        self.jobs.shares().drop_abandoned();
        self.vfs.activity.drop_absent_watchers();
        self.vfs.unopened.close_idle_handles();
        if self.saving.is_over() {
            node.cache.maintenance.save_usage(io);
            self.datasets.save(io);
        }
        if self.idle.should_release_memory(work_done(&self.volumes)) {
            node.fetcher.release_memory();
            process::release_free_memory();
        }
    }
}

fn work_done(volumes: &Volumes) -> u64 {
    let with_stores = sum_over_stores(volumes, |store| {
        store.traffic.downloaded_bytes.get() + store.traffic.uploaded_bytes.get() + store.traffic.lists.get()
    });
    let reads = volumes.node().fetcher.stats();
    with_stores + reads.daemon_reads.get() + reads.hits.get()
}
