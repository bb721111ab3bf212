//! Write-back: staging, the journal, and the ordered drain to the store. `docs/checkpoints.md` has the
//! invariants W1 to W7, and `docs/architecture.md` how the parts fit.
//!
//! | type | owns |
//! |---|---|
//! | `WriteBack`, `Journal`, `Backpressure` | what the volumes of a node share: the records, and the backlog's limit |
//! | `SourceWriter` | the parts below, for one volume |
//! | `Files`, `Names`, `Renamer`, `Linker` | a program's calls, which they turn into events for the queue |
//! | `Queue`, `SharedQueue` | the state machine of pending changes, and the lock around it |
//! | `Executor`, `Sender`, `Uploader` | the attempts that the queue starts |
//! | `MarkerWriter` | the directory markers, which carry the attributes and times of folders |
//! | `Authors` | whose a change is |
//! | `WritePermission` | where the credentials can write |
//! | `Waiter`, `Barrier` | waiting for the store, and for peers |
//! | `intents`, `call_off` | what the group is told of each change, and what follows when one of its writers is lost |
//! | `Recovery`, `Quarantine` | what a crash has left in the journal, and the files that it has cut short |
//! | `StepRecords`, `Receipts`, `Survivors` | what steps leave for the next daemon of the mount, and taking that up |

mod authors;
mod backpressure;
mod barrier;
mod call_off;
mod error;
mod executor;
mod files;
mod former_keys;
mod intents;
mod journal;
mod link;
mod markers;
mod names;
mod permission;
mod quarantine;
mod queue;
mod receipts;
mod recovery;
mod rename;
mod report;
mod sender;
mod settings;
mod shared_queue;
mod source_writer;
mod step_records;
mod survivors;
mod uploader;
mod view;
mod waiter;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use tokio_util::sync::CancellationToken;

pub use authors::AuthorFilter;
use backpressure::Backpressure;
pub use error::WriteError;
pub use files::{WriteHandle, WriteMode};
pub use journal::Journal;
#[cfg(any(test, fuzzing))]
pub use journal::fuzz_record;
pub use link::Link;
pub use names::{IfTaken, NewContent, NewInode, Removal};
use queue::Sequence;
pub use queue::{Owner, UploadStatus};
pub use receipts::{Receipt, Receipts};
use recovery::Recovery;
pub use rename::{NameIn, Rename};
pub use report::{Action, Pending};
pub use settings::{Durability, WriteSettings};
pub use source_writer::SourceWriter;

use crate::cache::Cache;
use crate::clock::Instant;
use crate::counter::Counter;
use crate::group::Group;
use crate::handover::CommittedSteps;
use crate::ledger::Ledger;
use crate::runtime::Blocking;
use crate::staging::{StagedFile, Staging};
use crate::store::Store;
use crate::sync::Mutex;

/// After a take-over, the kernel has sent every unanswered request again well within these 10 s. They are counted one
/// by one, so that a time in which the daemon is frozen is not among them.
pub async fn wait_for_resent_requests() {
    for _ in 0..10 {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}

type Result<T> = std::result::Result<T, WriteError>;

/// What the writers of all volumes of a node share.
///
/// Each record in the journal belongs to the queue of exactly one running `SourceWriter`, or else is in `unclaimed`.
pub struct WriteBack {
    settings: WriteSettings,
    journal: Journal,
    cache: Arc<Cache>,
    group: Option<Arc<Group>>,
    ledger: Arc<Ledger>,
    sequence: Sequence,
    backpressure: Backpressure,
    unclaimed: Mutex<Recovery>,
    /// Those that are written to.
    stores: Mutex<Vec<Weak<Store>>>,
    /// In all queues together.
    pending_changes: AtomicUsize,
    skipped_checkpoints: Counter,
    last_skip: Mutex<Option<Instant>>,
    called_off_checkpoints: Counter,
    pub receipts: Receipts,
    /// During a take-over: the staged files that only an inode with no name needs.
    orphans: Mutex<Vec<Arc<StagedFile>>>,
    /// Cancelled once it is known which files are open. Nothing is sent before that.
    handles_known: CancellationToken,
}

/// What earlier daemons of the mount have left for write-back.
pub struct Inheritance<'a> {
    pub committed: &'a CommittedSteps,
    /// Programs may have these open, although they have no name.
    pub unlinked_files: &'a [Arc<StagedFile>],
}

impl WriteBack {
    /// Reads what the last mount left. Each change waits until a `SourceWriter` is started for its source.
    pub fn open(
        io: &Blocking,
        settings: WriteSettings,
        journal: Journal,
        cache: Arc<Cache>,
        group: Option<Arc<Group>>,
        ledger: Arc<Ledger>,
        inheritance: Inheritance<'_>,
    ) -> Result<Arc<Self>> {
        let sequence = Sequence::default();
        let mut orphans = inheritance.unlinked_files.to_vec();
        let recovery = Recovery::after_last_mount(io, &journal, &sequence, &mut orphans)?;
        let receipts = Receipts::inherit(&journal.staging.handover, inheritance.committed);
        let handles_known = CancellationToken::new();
        if !journal.staging.handover.is_inherited() {
            handles_known.cancel();
        }
        Ok(Arc::new(Self {
            settings,
            journal,
            cache,
            group,
            ledger,
            sequence,
            backpressure: Backpressure::default(),
            unclaimed: Mutex::new(recovery),
            stores: Mutex::default(),
            pending_changes: AtomicUsize::new(0),
            skipped_checkpoints: Counter::default(),
            last_skip: Mutex::default(),
            called_off_checkpoints: Counter::default(),
            receipts,
            orphans: Mutex::new(orphans),
            handles_known,
        }))
    }

    /// After a take-over, once the handles of the earlier daemon are open again.
    pub fn finish_take_over(&self) {
        let orphans = std::mem::take(&mut *self.orphans.lock());
        for file in orphans {
            file.remove_when_unused();
        }
        self.handles_known.cancel();
    }

    fn is_taking_over(&self) -> bool {
        !self.handles_known.is_cancelled()
    }

    pub fn staging(&self) -> &Staging {
        &self.journal.staging
    }

    pub fn is_idle(&self) -> bool {
        self.pending_changes.load(Relaxed) == 0
    }

    /// Pending changes for sources that this node does not have at present, or has read-only.
    pub fn unclaimed_changes(&self) -> u64 {
        self.unclaimed.lock().len() as u64
    }

    pub fn skipped_checkpoints(&self) -> u64 {
        self.skipped_checkpoints.get()
    }

    /// When a checkpoint was last skipped.
    pub fn last_skip(&self) -> Option<Instant> {
        *self.last_skip.lock()
    }

    pub fn called_off_checkpoints(&self) -> u64 {
        self.called_off_checkpoints.get()
    }

    /// A number that comes after every close so far, in any source, and before every later one.
    pub fn new_moment(&self) -> u64 {
        self.sequence.tick().0
    }

    fn add_store(&self, store: &Arc<Store>) {
        let mut stores = self.stores.lock();
        stores.retain(|other| other.strong_count() > 0);
        stores.push(Arc::downgrade(store));
    }

    fn uploaded_bytes(&self) -> u64 {
        self.stores.lock().iter().filter_map(Weak::upgrade).map(|store| store.traffic.uploaded_bytes.get()).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::FutureExt;

    #[tokio::test(start_paused = true)]
    async fn a_time_in_which_the_daemon_is_frozen_is_not_taken_for_the_wait_for_resent_requests() {
        let mut waiting = std::pin::pin!(super::wait_for_resent_requests());
        assert!(waiting.as_mut().now_or_never().is_none());
        tokio::time::advance(Duration::from_secs(60)).await;
        let thawed = tokio::time::Instant::now();
        waiting.await;
        assert_eq!(thawed.elapsed().as_secs(), 9);
    }
}
