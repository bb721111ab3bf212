//! One source's queue as its users share it: behind a lock, in step with the journal and with what
//! the mount shows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::barrier::Barrier;
use super::journal::QuarantineRows;
use super::queue::{Change, ChangeId, Effect, Operation, Owner, Queue, Role, Sequence, Table, path_of};
use super::{Result, Services, view};
use crate::cache::{StagedFile, StagedId};
use crate::clock::{Instant, Timestamp};
use crate::namespace::{Inode, Source, SourcePath};
use crate::runtime::legacy_blocking;

/// The staged files that the queue's changes name.
pub type StagedFiles = BTreeMap<StagedId, Arc<StagedFile>>;

/// What the lock guards. Locks are taken in this order: this one, then a node's, then the records'.
pub struct Locked {
    pub queue: Queue,
    pub files: StagedFiles,
    /// Written to the journal together with the queue's own changes.
    pub unsaved_quarantine: QuarantineRows,
    /// The effects that concern running attempts and peers.
    pub for_executor: Vec<Effect>,
}

/// Staged files that no change needs any longer. Give them to `SharedQueue::release`.
#[derive(Default)]
#[must_use]
pub struct Released {
    files: Vec<Arc<StagedFile>>,
    /// Those whose records a power cut could bring back as whole.
    durable: Vec<StagedId>,
}

pub struct SharedQueue {
    pub source: Arc<Source>,
    pub services: Arc<Services>,
    pub barrier: Barrier,
    locked: Mutex<Locked>,
    pub wake_executor: Notify,
    changed: watch::Sender<()>,
}

impl SharedQueue {
    pub fn new(source: Arc<Source>, services: Arc<Services>, sequence: Sequence) -> Arc<Self> {
        let queue = Queue::new(sequence, Instant::now(), services.settings.log_interval, services.peers.is_some());
        let locked = Locked {
            queue,
            files: StagedFiles::new(),
            unsaved_quarantine: QuarantineRows::new(),
            for_executor: Vec::new(),
        };
        Arc::new(Self {
            source,
            services,
            barrier: Barrier::default(),
            locked: Mutex::new(locked),
            wake_executor: Notify::new(),
            changed: watch::Sender::new(()),
        })
    }

    pub fn path(&self, key: &str) -> SourcePath {
        self.source.path(path_of(key))
    }

    pub fn role_of(&self, key: &str) -> Role {
        self.services.settings.role_of(&self.source, key)
    }

    /// A draft that gives `key` the attributes of `inode`.
    pub fn draft(&self, key: &str, operation: Operation, owner: &Owner, inode: &Inode) -> Change {
        let mut change = Change::new(key, operation, owner.clone(), self.role_of(key));
        change.attributes = inode.state().attributes;
        change
    }

    pub fn read<T>(&self, look: impl FnOnce(&Table) -> T) -> T {
        look(self.locked.lock().queue.table())
    }

    pub fn staged_file(&self, id: StagedId) -> Option<Arc<StagedFile>> {
        self.locked.lock().files.get(&id).cloned()
    }

    /// Ends each time that the queue has changed since the last time.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Applies events, and journals the result, as one step. A journal that cannot be written does
    /// not undo the step: it is written with the next one, and `save_durably` fails until then.
    pub fn edit<T>(&self, events: impl FnOnce(&mut Locked) -> T) -> T {
        let (outcome, released) = self.edit_and_keep_files(events);
        self.release(released, None);
        outcome
    }

    pub fn edit_and_keep_files<T>(&self, events: impl FnOnce(&mut Locked) -> T) -> (T, Released) {
        legacy_blocking(|| {
            let mut locked = self.locked.lock();
            let table = locked.queue.table();
            let (revision, changes) = (table.revision, table.len());
            let wake_up = table.next_wake_up().map(|(at, _)| at);
            locked.queue.begin(Instant::now(), Timestamp::now());
            let outcome = events(&mut locked);
            let mut released = Released::default();
            // The namespace hears first, or a crash could leave a name in neither it nor the journal.
            for effect in locked.queue.end() {
                self.apply(&mut locked, effect, &mut released);
            }
            let _ = self.save(&mut locked);
            let table = locked.queue.table();
            self.services.pending_changes.fetch_add(table.len().wrapping_sub(changes), Relaxed);
            let wakes_earlier = table.next_wake_up().is_some_and(|(at, _)| wake_up.is_none_or(|before| at < before));
            if wakes_earlier || locked.queue.can_start() || !locked.for_executor.is_empty() {
                self.wake_executor.notify_one();
            }
            if table.revision != revision {
                self.changed.send_replace(());
            }
            (outcome, released)
        })
    }

    fn apply(&self, locked: &mut Locked, effect: Effect, released: &mut Released) {
        let table = locked.queue.table();
        match effect {
            Effect::Stored(key) => view::settle(self, table, &key),
            Effect::Reverted(key) => view::show(self, table, &locked.files, &key),
            Effect::OriginMoved(id) => view::follow_origin(self, table, id),
            Effect::Release { file, was_durable } if table.file(file).is_none() => {
                released.files.extend(locked.files.remove(&file));
                released.durable.extend(was_durable.then_some(file));
            }
            Effect::Release { .. } => {}
            Effect::Skipped(key) => {
                self.services.skipped_checkpoints.add(1);
                let path = self.path(&key).in_mount();
                tracing::warn!(path, "skipped a checkpoint that was replaced before the uplink had time for it");
            }
            Effect::Stalled(key, error) => {
                tracing::warn!(key = &*key, status = ?error.status, reason = error.reason, "a change has not reached the store");
            }
            Effect::Cancel(_) | Effect::Expedite(..) | Effect::AskPeers(_) => locked.for_executor.push(effect),
        }
    }

    /// Removes staged files. `uploaded` is one that is in the store, so that its record may come back.
    pub fn release(&self, released: Released, uploaded: Option<StagedId>) {
        if released.files.is_empty() {
            return;
        }
        if released.durable.iter().any(|file| Some(*file) != uploaded) {
            // A power cut must not keep the record and lose the file.
            let _ = self.save_durably();
        }
        legacy_blocking(|| {
            self.services.journal.staging.watch_for_full_disk();
            for file in released.files {
                file.detach();
            }
        });
    }

    fn save(&self, locked: &mut Locked) -> Result<()> {
        Ok(self.services.journal.save(&self.source.store, &mut locked.queue, &mut locked.unsaved_quarantine)?)
    }

    /// Makes all that has happened so far survive a power cut.
    pub fn save_durably(&self) -> Result<()> {
        legacy_blocking(|| self.save(&mut self.locked.lock()))?;
        Ok(self.services.journal.sync()?)
    }

    /// The changes at or below a path, by key.
    pub fn changes_within(table: &Table, path: &str) -> Vec<ChangeId> {
        let mut ids = view::changes_of_name(table, path);
        ids.extend(table.below(&crate::paths::as_folder(path)));
        ids
    }
}
