//! One source's queue as its users share it: behind a lock, in step with the journal and with what the mount shows.
//!
//! Locks are taken in this order: the order of steps, the queue's state, then an inode's, the barrier's, the
//! quarantine's or the uploader's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{Notify, watch};

use super::barrier::Barrier;
use super::call_off::CalledOff;
use super::former_keys::FormerKeys;
use super::journal::{JournalRows, Outbox};
use super::permission::WritePermission;
use super::queue::{Change, ChangeId, ChangeTable, Effect, FileRole, Operation, Owner, Queue, path_of};
use super::step_records::StepRecords;
use super::{Result, WriteBack, intents, view};
use crate::clock::{Instant, Timestamp};
use crate::namespace::{Inode, Kind, Namespace, Source, SourcePath};
use crate::runtime::{Blocking, Pool, crash_point};
use crate::staging::{StagedFile, StagedId, Staging};
use crate::store::Attributes;
use crate::sync::{ExclusiveIoGuard, IoLock, Mutex};

/// The staged files that the queue's changes name.
pub type StagedFiles = BTreeMap<StagedId, Arc<StagedFile>>;

/// What a step leaves for the namespace, which has to use the index for it.
pub enum NameUpdate {
    WrittenIn(SourcePath),
    FolderRemoved(SourcePath),
    /// The mount is to show what the queue now has for this key.
    Show(String),
    /// Every folder that has a pending change below it is to be shown.
    ShowFoldersAboveChanges,
}

/// What a step can change. It is all in memory.
pub struct Locked {
    pub queue: Queue,
    pub files: StagedFiles,
    /// Written to the journal together with the queue's own changes.
    pub unsaved: JournalRows,
    pub name_updates: Vec<NameUpdate>,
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

/// The queue changes in *steps*, one at a time. A step has three parts.
///
/// 1. Its events are applied to the state, in memory. Only this part holds the state's lock, so `read` never waits
///    for a disk.
/// 2. The namespace and the intents are brought up to date, which may use the index. The next step waits for this,
///    because it must see the names that this one has left.
/// 3. Its rows are written to the journal. The next step does not wait for this, unless it has rows of its own.
///
/// The namespace comes before the journal, or a crash could leave a name in neither. A journal that cannot be written
/// does not undo a step: its rows go with the next one, and `save_durably` fails until then.
pub struct SharedQueue {
    pub source: Arc<Source>,
    pub namespace: Arc<Namespace>,
    pub services: Arc<WriteBack>,
    pub barrier: Barrier,
    pub called_off: CalledOff,
    pub wake_executor: Notify,
    pub records: StepRecords,
    permission: WritePermission,
    step_order: IoLock,
    locked: Mutex<Locked>,
    outbox: Outbox,
    changed: watch::Sender<()>,
}

/// A step that has begun. Until it ends, no other changes the queue, the local names, or the content of an inode. So
/// what is looked up now still holds when the events are applied.
pub struct Step<'a> {
    queue: &'a SharedQueue,
    io: &'a Blocking,
    order: ExclusiveIoGuard<'a>,
}

impl SharedQueue {
    pub fn new(namespace: Arc<Namespace>, services: Arc<WriteBack>) -> Arc<Self> {
        let sequence = services.sequence.clone();
        let queue = Queue::new(sequence, Instant::now(), services.settings.log_interval, services.group.is_some());
        let locked = Locked {
            queue,
            files: StagedFiles::new(),
            unsaved: JournalRows::default(),
            name_updates: Vec::new(),
            for_executor: Vec::new(),
        };
        Arc::new(Self {
            source: namespace.source.clone(),
            namespace,
            records: StepRecords::new(services.staging().handover.clone()),
            services,
            barrier: Barrier::default(),
            called_off: CalledOff::default(),
            wake_executor: Notify::new(),
            permission: WritePermission::default(),
            step_order: IoLock::default(),
            locked: Mutex::new(locked),
            outbox: Outbox::default(),
            changed: watch::Sender::new(()),
        })
    }

    pub fn former_keys(&self) -> FormerKeys<'_> {
        FormerKeys { journal: &self.services.journal, store: &self.source.store }
    }

    pub fn staging(&self) -> &Staging {
        &self.services.journal.staging
    }

    pub fn path(&self, key: &str) -> SourcePath {
        self.source.path(path_of(key))
    }

    pub fn role_of(&self, key: &str) -> FileRole {
        self.services.settings.role_of(&self.source, key)
    }

    /// Fails if the credentials could never make a change to `key`.
    pub async fn check_permission(&self, key: &str) -> Result<()> {
        self.permission.check(self, key).await
    }

    /// Whether `check_permission` would pass without a request.
    pub fn is_known_to_allow(&self, key: &str) -> bool {
        self.permission.is_known_to_allow(key)
    }

    /// The same as `check_permission`, for a name that is there. One whose change is pending can always be changed again, or removed.
    pub async fn check_permission_at(&self, path: &SourcePath, kind: Kind) -> Result<()> {
        if path.is_root() || self.namespace.local.inode_at(path).is_some() {
            return Ok(());
        }
        self.check_permission(&path.key(kind)).await
    }

    /// A FIFO, a socket or a device node is a scratch file under any name.
    pub fn role_with(&self, key: &str, attributes: Option<Attributes>) -> FileRole {
        if attributes.and_then(Attributes::special_type).is_some() { FileRole::Scratch } else { self.role_of(key) }
    }

    /// A draft that gives `key` the attributes of `inode`.
    pub fn draft(&self, key: &str, operation: Operation, owner: &Owner, inode: &Inode) -> Change {
        let attributes = inode.state().attributes;
        Change { attributes, ..Change::new(key, operation, owner.clone(), self.role_with(key, attributes)) }
    }

    pub fn read<T>(&self, look: impl FnOnce(&ChangeTable) -> T) -> T {
        look(self.locked.lock().queue.table())
    }

    pub fn staged_file(&self, id: StagedId) -> Option<Arc<StagedFile>> {
        self.locked.lock().files.get(&id).cloned()
    }

    /// Ends each time that the queue has changed since the last time.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// For a step that has to look something up first.
    pub fn begin_step<'a>(&'a self, io: &'a Blocking) -> Step<'a> {
        Step { queue: self, io, order: self.step_order.exclusive(io) }
    }

    /// One whole step.
    pub fn edit_blocking<T>(&self, io: &Blocking, events: impl FnOnce(&mut Locked) -> T) -> T {
        self.begin_step(io).edit(events)
    }

    pub async fn edit<T>(&self, events: impl FnOnce(&mut Locked) -> T) -> T {
        Pool::Staging.run(|io| self.edit_blocking(io, events)).await
    }

    fn update_name(&self, io: &Blocking, update: NameUpdate) {
        match update {
            NameUpdate::WrittenIn(folder) => self.namespace.local.record_written_in(io, &folder),
            NameUpdate::FolderRemoved(folder) => {
                self.namespace.unsent_times.forget(&folder);
                self.namespace.local.record_folder_removed(io, &folder);
            }
            NameUpdate::Show(key) => view::show(io, self, &key),
            NameUpdate::ShowFoldersAboveChanges => view::show_folders_above_changes(io, self),
        }
    }

    fn apply(&self, io: &Blocking, effect: Effect, released: &mut Released) {
        match effect {
            Effect::Stored(key) => view::settle(io, self, &key),
            Effect::Reverted(key) => view::show(io, self, &key),
            Effect::OriginMoved(id) => view::follow_origin(self, id),
            Effect::Release { file, was_durable } => {
                let mut locked = self.locked.lock();
                if locked.queue.table().file(file).is_none() {
                    released.files.extend(locked.files.remove(&file));
                    if was_durable {
                        released.durable.push(file);
                    }
                }
            }
            Effect::Skipped(key) => {
                self.services.skipped_checkpoints.add(1);
                *self.services.last_skip.lock() = Some(Instant::now());
                let path = self.path(&key).in_mount();
                tracing::warn!(path, "skipped a checkpoint that was replaced before the uplink had time for it");
            }
            Effect::Stalled(key, error) => {
                tracing::warn!(key = &*key, status = %error.status, reason = error.reason, "a change has not reached the store");
            }
            Effect::Cancel(_) | Effect::Expedite(..) | Effect::AskPeers(_) => {
                self.locked.lock().for_executor.push(effect)
            }
        }
    }

    /// Removes staged files. `uploaded` is one that is in the store, so that its record may come back.
    pub fn release(&self, io: &Blocking, released: Released, uploaded: Option<StagedId>) {
        if released.files.is_empty() {
            return;
        }
        if released.durable.iter().any(|file| Some(*file) != uploaded) {
            // A power cut must not keep the record and lose the file.
            let _ = self.save_durably_blocking(io);
        }
        self.staging().watch_for_full_disk(io);
        for file in released.files {
            file.remove_when_unused();
        }
    }

    /// Makes every step that has ended survive a power cut.
    pub fn save_durably_blocking(&self, io: &Blocking) -> Result<()> {
        self.outbox.flush(io, &self.services.journal)?;
        Ok(self.services.journal.sync(io)?)
    }

    pub async fn save_durably(&self) -> Result<()> {
        Pool::Staging.run(|io| self.save_durably_blocking(io)).await
    }

    /// The changes at or below a path, by key.
    pub fn changes_within(table: &ChangeTable, path: &str) -> Vec<ChangeId> {
        let mut ids = view::changes_of_name(table, path);
        ids.extend(table.below(&crate::paths::as_folder(path)));
        ids
    }
}

/// The keys whose changes a step has made, altered, ended or recovered.
fn touched_keys(locked: &Locked, name_updates: &[NameUpdate]) -> BTreeSet<Arc<str>> {
    let shown = name_updates.iter().filter_map(|update| match update {
        NameUpdate::Show(key) => Some(key.as_str().into()),
        _ => None,
    });
    locked.queue.table().unsaved.values().cloned().chain(shown).collect()
}

impl Step<'_> {
    /// Applies events, and ends the step.
    pub fn edit<T>(self, events: impl FnOnce(&mut Locked) -> T) -> T {
        let Self { queue, io, .. } = self;
        let (outcome, released) = self.edit_and_keep_files(events);
        queue.release(io, released, None);
        outcome
    }

    /// The same, for a caller that still needs the staged files which the step lets go of.
    pub fn edit_and_keep_files<T>(self, events: impl FnOnce(&mut Locked) -> T) -> (T, Released) {
        let Self { queue, io, order } = self;
        let mut locked = queue.locked.lock();
        let table = locked.queue.table();
        let old_revision = table.revision;
        let old_changes = table.len();
        let old_wake_up = table.next_wake_up().map(|(at, _)| at);
        // The clock stands still while no program can go on: see `queue::pause`.
        let now = if queue.services.is_taking_over() { table.now } else { Instant::now() };
        locked.queue.skip_pause(now);
        locked.queue.begin(now, Timestamp::now());
        let outcome = events(&mut locked);
        let effects = locked.queue.end();
        let name_updates = std::mem::take(&mut locked.name_updates);
        let touched_keys =
            if queue.services.group.is_some() { touched_keys(&locked, &name_updates) } else { BTreeSet::new() };
        let mut rows = std::mem::take(&mut locked.unsaved);
        rows.take_changes(&queue.source.store, &mut locked.queue);
        let table = locked.queue.table();
        queue.services.pending_changes.fetch_add(table.len().wrapping_sub(old_changes), Relaxed);
        let has_changed = table.revision != old_revision;
        let wakes_earlier = table.next_wake_up().is_some_and(|(at, _)| old_wake_up.is_none_or(|old| at < old));
        let can_start = locked.queue.can_start();
        drop(locked);

        let mut released = Released::default();
        for update in name_updates {
            queue.update_name(io, update);
        }
        for effect in effects {
            queue.apply(io, effect, &mut released);
        }
        intents::record(io, queue, touched_keys);
        queue.records.end_step(&queue.namespace.inodes, &mut rows);
        if rows.step.is_some() {
            crash_point("step-recorded");
        }
        let has_waiting_rows = queue.outbox.add(rows);
        let has_effects_for_executor = !queue.locked.lock().for_executor.is_empty();
        drop(order);

        if has_waiting_rows {
            let _ = queue.outbox.flush(io, &queue.services.journal);
        }
        if wakes_earlier || can_start || has_effects_for_executor {
            queue.wake_executor.notify_one();
        }
        if has_changed {
            queue.changed.send_replace(());
        }
        (outcome, released)
    }
}
