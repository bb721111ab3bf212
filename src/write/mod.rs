//! Staging, the journal, and the ordered drain to the store. `docs/checkpoints.md` has the promises.

mod account;
mod attempt;
mod change;
mod drain;
mod error;
mod files;
mod gate;
mod journal;
mod names;
mod order;
mod outcome;
mod queue;
mod recover;
mod rename;
mod resolve;
mod send;
mod upload;
mod wait;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, RwLock, Semaphore, watch};
use tokio::task::block_in_place;

use change::Change;
pub use change::Standing;
pub use error::WriteError;
pub use files::WriteHandle;
pub use journal::Journal;
#[cfg(any(test, fuzzing))]
pub use journal::Record;
use queue::Queue;
pub use rename::Rename;
pub use resolve::{Action, Pending};

use crate::cache::Cache;
use crate::globs::Globs;
use crate::group::Group;
use crate::ledger::Ledger;
use crate::namespace::{InodeId, Namespace, Node, Source};
use crate::read::Reader;

type Result<T> = std::result::Result<T, WriteError>;

/// A closed file waits this long, because a rename, chmod or unlink so often follows.
const SETTLE: Duration = Duration::from_millis(500);
const SEAL_EVERY: Duration = Duration::from_secs(1);
const REMEMBERED_FSYNCS: u64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    Store,
    Local,
}

pub struct WriteSettings {
    pub fsync: Durability,
    pub close: Durability,
    pub scratch: Globs,
    pub markers: Globs,
    pub logs: Globs,
    pub log_interval: Duration,
    pub memory_bytes: u64,
}

/// The changes of one writable source.
pub struct Lane {
    source: Arc<Source>,
    queue: Mutex<Queue>,
    set_aside: Mutex<Vec<recover::SetAside>>,
    /// Wakes the drain.
    wake: Notify,
    /// Wakes those who wait for a change.
    changed: watch::Sender<()>,
}

pub struct Writer {
    settings: WriteSettings,
    journal: Journal,
    lanes: Vec<Arc<Lane>>,
    namespace: Arc<Namespace>,
    cache: Arc<Cache>,
    reader: Arc<Reader>,
    group: Option<Arc<Group>>,
    ledger: Arc<Ledger>,
    /// Held exclusively while a folder moves, and shared by whatever turns a node into a key.
    folder_renames: RwLock<()>,
    /// Renaming one of these is as durable as an fsync.
    fsynced: moka::sync::Cache<InodeId, ()>,
    memory: Arc<Semaphore>,
    uploads: Mutex<upload::Uploads>,
    /// Pending changes for sources that this mount does not have, or has read-only.
    pub foreign_changes: crate::counter::Counter,
}

/// Tests kill the daemon at these steps. In a normal build this is empty.
fn crash_point(_step: &str) {
    fail::fail_point!(_step, |_| {
        let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    });
}

impl Writer {
    /// Recovers what the last mount left, and starts draining.
    pub fn start(
        settings: WriteSettings,
        journal: Journal,
        namespace: Arc<Namespace>,
        cache: Arc<Cache>,
        reader: Arc<Reader>,
        group: Option<Arc<Group>>,
        ledger: Arc<Ledger>,
    ) -> Result<Arc<Self>> {
        let lane = |source: &Arc<Source>| {
            let (queue, set_aside, changed) = (Mutex::default(), Mutex::default(), watch::Sender::new(()));
            Arc::new(Lane { source: source.clone(), queue, set_aside, wake: Notify::new(), changed })
        };
        let writer = Arc::new(Self {
            lanes: namespace.sources.iter().filter(|source| !source.read_only).map(lane).collect(),
            memory: Arc::new(Semaphore::new((settings.memory_bytes / upload::MEMORY_UNIT_BYTES) as usize)),
            folder_renames: RwLock::new(()),
            fsynced: moka::sync::Cache::builder()
                .max_capacity(REMEMBERED_FSYNCS)
                .eviction_policy(moka::policy::EvictionPolicy::lru())
                .build(),
            uploads: Mutex::default(),
            foreign_changes: Default::default(),
            settings,
            journal,
            namespace,
            cache,
            reader,
            group,
            ledger,
        });
        writer.recover()?;
        writer.load_uploads()?;
        for lane in &writer.lanes {
            tokio::spawn(writer.clone().drain(lane.clone()));
            writer.every_second(lane, async |writer, lane| writer.abort_abandoned(&lane).await);
            writer.every_second(lane, async |writer, lane| {
                block_in_place(|| {
                    writer.seal_closed(&lane);
                    if !lane.queue.lock().is_empty() {
                        writer.journal.keep_ballast();
                    }
                });
            });
        }
        Ok(writer)
    }

    fn every_second<F: Future<Output = ()> + Send>(
        self: &Arc<Self>,
        lane: &Arc<Lane>,
        work: impl Fn(Arc<Self>, Arc<Lane>) -> F + Send + 'static,
    ) {
        let (writer, lane) = (self.clone(), lane.clone());
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SEAL_EVERY).await;
                work(writer.clone(), lane.clone()).await;
            }
        });
    }

    /// Puts on the disk whatever the next mount will have to send.
    pub fn stop(&self) {
        self.lanes.iter().for_each(|lane| self.seal_closed(lane));
    }

    pub fn is_idle(&self) -> bool {
        self.lanes.iter().all(|lane| lane.queue.lock().is_empty())
    }

    fn lane_of(&self, source: &Arc<Source>) -> Option<Arc<Lane>> {
        self.lanes.iter().find(|lane| Arc::ptr_eq(&lane.source, source)).cloned()
    }

    fn lane(&self, node: &Node) -> Result<Arc<Lane>> {
        node.source.as_ref().and_then(|source| self.lane_of(source)).ok_or(WriteError::ReadOnly)
    }

    fn is_scratch(&self, lane: &Lane, key: &str) -> bool {
        self.settings.scratch.matches_at_or_above(&lane.source.place(order::path_of(key)).in_mount())
    }

    /// Changes a queue and journals that, as one step. A journal that cannot be written does not
    /// undo the change: it is written with the next one, and `save_durably` fails until then.
    fn edit<T>(&self, lane: &Lane, change: impl FnOnce(&mut Queue) -> T) -> T {
        block_in_place(|| {
            let mut queue = lane.queue.lock();
            let (was_due, outcome) = (queue.next_due(), change(&mut queue));
            let _ = self.journal.save(&lane.source, &mut queue);
            if queue.next_due() != was_due {
                lane.wake.notify_one();
            }
            lane.changed.send_replace(());
            outcome
        })
    }

    fn save_durably(&self, lane: &Lane) -> Result<()> {
        block_in_place(|| self.journal.save(&lane.source, &mut lane.queue.lock()))?;
        Ok(self.journal.sync()?)
    }
}
