//! Write-back: staging, the journal, and the ordered drain to the store. `docs/checkpoints.md` has the
//! invariants W1 to W7, and `docs/architecture.md` how the parts fit.
//!
//! `files`, `names` and `rename` turn a program's calls into events for `queue`, the state machine.
//! `executor` runs what that starts, through `sender` and `uploader`. `recovery` refills it from
//! the `journal`.

mod backpressure;
mod barrier;
mod error;
mod executor;
mod files;
mod journal;
mod names;
mod quarantine;
mod queue;
mod recovery;
mod rename;
mod report;
mod sender;
mod settings;
mod shared_queue;
mod source_writer;
mod staging;
mod uploader;
mod view;
mod waiter;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use backpressure::Backpressure;
pub use barrier::Peers;
#[cfg(test)]
pub use barrier::Report;
pub use error::WriteError;
pub use files::{WriteHandle, WriteMode};
pub use journal::Journal;
#[cfg(any(test, fuzzing))]
pub use journal::fuzz_record;
pub use names::{NewInode, Removal};
pub use queue::{Owner, Status as UploadStatus};
use queue::{Seq, Sequence, Table};
use recovery::Recovery;
pub use rename::Rename;
pub use report::{Action, Pending};
pub use settings::{Durability, WriteSettings};
use shared_queue::SharedQueue;
pub use source_writer::SourceWriter;
pub use staging::Staging;
use waiter::Closes;

use crate::cache::Cache;
use crate::clock::Instant;
use crate::counter::Counter;
use crate::group::wire::{Blocker, Scope};
use crate::ledger::Ledger;
use crate::namespace::{Inode, Namespace, Source};
use crate::read::Reader;

type Result<T> = std::result::Result<T, WriteError>;

const ANSWER_PEERS_WITHIN: Duration = Duration::from_millis(500);

/// What the writers of all sources use.
pub struct Services {
    settings: WriteSettings,
    journal: Journal,
    namespace: Arc<Namespace>,
    cache: Arc<Cache>,
    reader: Arc<Reader>,
    peers: Option<Arc<dyn Peers>>,
    ledger: Arc<Ledger>,
    backpressure: Backpressure,
    /// In all queues together.
    pending_changes: AtomicUsize,
    skipped_checkpoints: Counter,
}

pub struct Writer {
    services: Arc<Services>,
    sequence: Sequence,
    sources: Vec<SourceWriter>,
    /// Pending changes for sources that this mount does not have, or has read-only.
    pub foreign_changes: u64,
}

impl Writer {
    /// Recovers what the last mount left, and starts draining.
    pub fn start(
        settings: WriteSettings,
        journal: Journal,
        namespace: Arc<Namespace>,
        cache: Arc<Cache>,
        reader: Arc<Reader>,
        peers: Option<Arc<dyn Peers>>,
        ledger: Arc<Ledger>,
    ) -> Result<Arc<Self>> {
        let sequence = Sequence::default();
        let mut recovery = Recovery::load(&journal, &sequence)?;
        let services = Arc::new(Services {
            settings,
            journal,
            namespace,
            cache,
            reader,
            peers,
            ledger,
            backpressure: Backpressure::default(),
            pending_changes: AtomicUsize::new(0),
            skipped_checkpoints: Counter::default(),
        });
        let mut sources = Vec::new();
        for source in services.namespace.sources.iter().filter(|source| !source.read_only) {
            let queue = SharedQueue::new(source.clone(), services.clone(), sequence.clone());
            sources.push(SourceWriter::start(queue, &mut recovery)?);
        }
        let foreign_changes = recovery.left_over() as u64;
        if foreign_changes > 0 {
            tracing::warn!(
                "{foreign_changes} pending changes are for a source that this mount cannot write; they are kept for one that can"
            );
        }
        Ok(Arc::new(Self { services, sequence, sources, foreign_changes }))
    }

    pub fn of_source(&self, source: &Arc<Source>) -> Result<&SourceWriter> {
        self.sources.iter().find(|writer| Arc::ptr_eq(&writer.queue.source, source)).ok_or(WriteError::ReadOnly)
    }

    pub fn of(&self, inode: &Inode) -> Result<&SourceWriter> {
        self.of_source(inode.source.as_ref().ok_or(WriteError::ReadOnly)?)
    }

    pub fn staging(&self) -> &Staging {
        &self.services.journal.staging
    }

    /// Waits until the kernel has confirmed each recent close, but no longer than a second after it.
    pub async fn wait_for_closes(&self) {
        for source in &self.sources {
            waiter::wait_for_closes(&source.queue, Closes::All, Table::ids).await;
        }
    }

    /// Puts on the disk whatever the next mount will have to send.
    pub fn stop(&self) {
        for source in &self.sources {
            source.files.seal_closed();
        }
    }

    pub fn is_idle(&self) -> bool {
        self.services.pending_changes.load(Relaxed) == 0
    }

    pub fn skipped_checkpoints(&self) -> u64 {
        self.services.skipped_checkpoints.get()
    }

    /// A peer's question. Hurries what it waits for, and names one file that is still to go, if any.
    /// `moment` is from an earlier answer to the same question, and is returned.
    pub async fn flush_for_peer(&self, scope: &Scope, moment: Option<u64>) -> (u64, Option<Blocker>) {
        let moment = moment.map_or_else(|| self.sequence.tick(), Seq);
        let deadline = Instant::now() + ANSWER_PEERS_WITHIN;
        for source in &self.sources {
            let root = source.queue.source.store.address("");
            let folder = scope.tree.strip_prefix(&root).or(root.starts_with(&scope.tree).then_some(""));
            if let Some(folder) = folder
                && let Some(blocker) = source.flush_for_peer(folder, scope, moment, deadline).await
            {
                return (moment.0, Some(blocker));
            }
        }
        (moment.0, None)
    }
}
