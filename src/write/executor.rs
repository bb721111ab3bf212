//! Runs the attempts that the queue starts, and tells the queue, the cache, the ledger and the peers
//! how each has ended.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::{RwLock, watch};

use super::authors::Authors;
use super::markers::MarkerWriter;
use super::quarantine::Quarantine;
use super::queue::{
    Attempt, AttemptError, AttemptOutcome, ChangeId, ChangeState, ChangeTable, Effect, Finality, Queue, UploadStatus,
};
use super::sender::{Sender, Sent};
use super::shared_queue::{Released, SharedQueue};
use super::uploader::{Control, Uploader};
use super::{barrier, intents, view};
use crate::cache::file_hash;
use crate::clock::Timestamp;
use crate::group::wire::Invalidation;
use crate::ledger::{Transfer, TransferKind};
use crate::namespace::InodeContent;
use crate::runtime::{Blocking, Pool, TaskError, crash_point};
use crate::store::{Object, ObjectVersion, Precondition, StoreError};
use crate::sync::Mutex;

/// A change that is in the store, and whose bytes are still to go to the cache. Its staged file is kept until then.
struct Uncached {
    sent: Sent,
    released: Released,
}

pub struct Executor {
    queue: Arc<SharedQueue>,
    pub uploader: Uploader,
    pub markers: MarkerWriter,
    quarantine: Arc<Quarantine>,
    /// The way to each running attempt.
    running: Mutex<BTreeMap<ChangeId, watch::Sender<Control>>>,
    /// Shared from when a change leaves the queue until its file is in the cache.
    concluding: RwLock<()>,
}

/// Caching an upload takes its staged file away, which may still be due under an earlier name.
fn is_file_needed_elsewhere(table: &ChangeTable, attempt: &Attempt) -> bool {
    let mut changes = attempt.change.file().into_iter().flat_map(|file| table.changes_of_file(file));
    changes.any(|id| id != attempt.id && table[id].state != ChangeState::Cancelled)
}

impl Executor {
    pub fn start(queue: Arc<SharedQueue>, uploader: Uploader, quarantine: Arc<Quarantine>) -> Arc<Self> {
        let markers = MarkerWriter::new(queue.clone());
        let executor = Arc::new(Self {
            queue,
            uploader,
            markers,
            quarantine,
            running: Mutex::default(),
            concluding: RwLock::new(()),
        });
        executor.queue.source.tasks.spawn(executor.clone().run());
        executor
    }

    /// Returns once every file that has been uploaded so far is cached.
    pub async fn caught_up(&self) {
        drop(self.concluding.write().await);
    }

    async fn run(self: Arc<Self>) {
        fail::fail_point!("no-uploads", |_| ());
        self.queue.services.handles_known.cancelled().await;
        loop {
            let (attempts, effects) = self
                .queue
                .edit(|locked| {
                    let attempts: Vec<Attempt> = std::iter::from_fn(|| locked.queue.start()).collect();
                    (attempts, std::mem::take(&mut locked.for_executor))
                })
                .await;
            // The effects are older than the attempts, and may be about an earlier one at the same change.
            for effect in effects {
                self.pass_on(effect);
            }
            for attempt in attempts {
                let (control, controlled) = watch::channel(Control::of(&attempt));
                self.running.lock().insert(attempt.id, control);
                self.queue.source.tasks.spawn(self.clone().attempt(attempt, controlled));
            }
            let woken = self.queue.wake_executor.notified();
            match self.queue.read(|table| table.next_wake_up()) {
                Some((at, _)) => {
                    let _ = tokio::time::timeout_at(at, woken).await;
                }
                None => woken.await,
            }
        }
    }

    fn pass_on(&self, effect: Effect) {
        let steer = |id, change: &dyn Fn(&mut Control)| {
            if let Some(control) = self.running.lock().get(&id) {
                control.send_modify(change);
            }
        };
        match effect {
            Effect::Cancel(id) => steer(id, &|control| control.is_cancelled = true),
            Effect::Expedite(id, urgency) => steer(id, &|control| control.urgency = urgency),
            Effect::AskPeers(id) => barrier::ask(&self.queue, &self.quarantine, id),
            _ => {}
        }
    }

    async fn attempt(self: Arc<Self>, attempt: Attempt, control: watch::Receiver<Control>) {
        let attempt = Arc::new(attempt);
        let authors = Authors::new(&attempt.change, Some(&attempt.file), self.queue.source.access);
        let job = authors.main().job.as_deref().map(str::to_owned);
        let transfer = Transfer { user: authors.sole_author_of_file(), ..Transfer::begin(TransferKind::Drain, job) };
        let executor = self.clone();
        let own_attempt = attempt.clone();
        let send = async move {
            Sender::new(&executor.queue, &executor.uploader, &executor.markers, &own_attempt, control).send().await
        };
        // A task of its own, so that a panic fails the change instead of leaving it running for ever.
        let sent = match self.queue.source.tasks.spawn_owned(send).await {
            Ok(sent) => sent,
            Err(TaskError::Panicked(panicked)) => Err(StoreError::from(panicked).into()),
            // As after a crash, the journal has what the next writer needs.
            Err(TaskError::Stopped) => return,
        };
        // Before the change counts as sent, so that peers see it by the time an fsync returns.
        self.report(&attempt, &sent, transfer).await;
        if attempt.change.is_marker() && matches!(sent, Ok(Sent::Deleted)) {
            // While the store is down, names come from the index. If a power cut lost this and kept the end of
            // the delete's record, a job would find the marker again and take its folder for whole (W3, W5).
            let path = self.queue.path(&attempt.change.key);
            Pool::Cache.run(|io| self.queue.namespace.local.record_absent_durably(io, &path)).await;
        }
        self.running.lock().remove(&attempt.id);
        let _concluding = self.concluding.read().await;
        if let Some(Uncached { sent, released }) = Pool::Staging.run(|io| self.conclude(io, &attempt, sent)).await {
            // This may wait long for the cache, and must not take a thread from the journal meanwhile.
            let cache_and_release = |io: &Blocking| {
                self.cache(io, &attempt, &sent);
                self.queue.release(io, released, attempt.change.file());
            };
            Pool::Cache.run(cache_and_release).await;
        }
    }

    async fn report(&self, attempt: &Attempt, sent: &Result<Sent, AttemptError>, mut transfer: Transfer) {
        let services = &self.queue.services;
        let store = &self.queue.source.store;
        let record = |transfer| Pool::Staging.run(move |io| services.ledger.record(io, transfer));
        let change = &attempt.change;
        let url = |key: &str| format!("{}/{key}", store.url());
        transfer.paths = vec![self.queue.path(&change.key).in_mount()];
        transfer.destination = if change.is_delete() { "deleted".into() } else { url(&change.key) };
        transfer.source = match (change.file(), attempt.origin()) {
            (Some(_), _) => "staging".into(),
            (None, origin) => url(origin.map_or(&change.key, |(key, _)| key)),
        };
        let invalidation = match sent {
            Err(AttemptError::Store(error)) => {
                // One record stands for all the retries of an outage.
                let is_repeated = change.last_error.as_ref().is_some_and(|earlier| {
                    let is_outage =
                        earlier.status == UploadStatus::Retrying && matches!(error, StoreError::Unavailable(_));
                    is_outage || earlier.reason == error.to_string()
                });
                if !is_repeated {
                    record(transfer.unless(Some(error.to_string()))).await;
                }
                return;
            }
            Err(AttemptError::OriginChanged(_)) => {
                return record(transfer.unless(Some(StoreError::Changed.to_string()))).await;
            }
            Ok(Sent::Spared) => {
                tracing::info!(key = &*change.key, "not deleting an object that somebody else has written since");
                return;
            }
            Err(_) => return,
            Ok(_) if attempt.is_void() => return,
            Ok(Sent::Uploaded(uploaded)) if attempt.published == Some(uploaded.published) => return,
            Ok(Sent::Deleted) => Invalidation::Deleted,
            Ok(Sent::FolderMade) => Invalidation::Put(ObjectVersion::default()),
            Ok(Sent::Copied(version)) => Invalidation::Put(version.clone()),
            Ok(Sent::Uploaded(uploaded)) => {
                transfer.digest = Some(file_hash(&uploaded.digests).to_string());
                Invalidation::Put(uploaded.version.clone())
            }
        };
        if !change.key.ends_with('/') {
            transfer.files = 1;
            transfer.bytes = if let Invalidation::Put(version) = &invalidation { version.size } else { 0 };
            record(transfer).await;
        }
        intents::announce_stored(&self.queue, &change.key, invalidation).await;
    }

    /// Points the inode that the mount shows at what has been stored, if nothing has come after it.
    fn adopt_result(&self, queue: &Queue, attempt: &Attempt, sent: &Sent) -> AttemptOutcome {
        let table = queue.table();
        let inode = view::inode_at(&self.queue, &attempt.change.key).filter(|_| table.is_current(attempt.id));
        if let Some(inode) = &inode {
            self.queue.records.record_change(inode);
        }
        match sent {
            Sent::Uploaded(uploaded) => {
                let mut finality = uploaded.finality;
                // Whoever takes the file for passthrough does so under the inode's lock.
                let mut state = inode.as_ref().map(|inode| inode.state());
                let is_open = table.file(uploaded.file.id).is_some_and(|file| file.is_open);
                if finality == Finality::Final && (is_open || uploaded.file.backs_inode()) {
                    finality = Finality::InUse;
                }
                if let Some(state) = state.as_mut() {
                    state.modified = Timestamp::now();
                    if finality == Finality::Final {
                        state.content = InodeContent::Clean(uploaded.version.clone());
                        state.attributes = Some(uploaded.published.attributes);
                        state.changed = state.changed.max(uploaded.changed);
                    }
                }
                AttemptOutcome::Uploaded { version: uploaded.version.clone(), published: uploaded.published, finality }
            }
            Sent::Copied(version) => {
                if let Some(inode) = inode {
                    let mut state = inode.state();
                    state.content = InodeContent::Clean(version.clone());
                    // Or the next listing would take the copy for somebody else's.
                    state.attributes = Some(state.timed_attributes());
                    state.modified = Timestamp::now();
                }
                AttemptOutcome::Copied(version.clone())
            }
            Sent::FolderMade => AttemptOutcome::FolderMade,
            Sent::Deleted => AttemptOutcome::Deleted,
            Sent::Spared => AttemptOutcome::Spared,
        }
    }

    fn conclude(&self, io: &Blocking, attempt: &Attempt, sent: Result<Sent, AttemptError>) -> Option<Uncached> {
        let sent = match sent {
            Ok(sent) => sent,
            Err(error) => {
                self.queue.edit_blocking(io, |locked| locked.queue.finish(attempt, AttemptOutcome::Failed(error)));
                return None;
            }
        };
        let (is_worth_caching, released) = self.queue.begin_step(io).edit_and_keep_files(|locked| {
            let table = locked.queue.table();
            let is_current = table.is_current(attempt.id);
            let is_copied_on =
                table[attempt.id].state == ChangeState::Running && !table.readers_of(attempt.id).is_empty();
            let outcome = self.adopt_result(&locked.queue, attempt, &sent);
            let is_worth_caching = match &outcome {
                AttemptOutcome::Uploaded { finality, .. } => {
                    is_current && *finality == Finality::Final && !is_file_needed_elsewhere(table, attempt)
                }
                _ => is_current || is_copied_on,
            };
            locked.queue.finish(attempt, outcome);
            is_worth_caching
        });
        crash_point("recorded");
        if self.queue.read(|table| table.delete_of_namesake(&attempt.change.key).is_some()) {
            // The delete of the link or file that it replaces would hide the name, had a power cut lost this.
            let _ = self.queue.save_durably_blocking(io);
        }
        if is_worth_caching && matches!(sent, Sent::Uploaded(_) | Sent::Copied(_)) {
            return Some(Uncached { sent, released });
        }
        self.queue.release(io, released, attempt.change.file());
        None
    }

    /// What has just been written is cached with no download.
    fn cache(&self, io: &Blocking, attempt: &Attempt, sent: &Sent) {
        let cache = &self.queue.services.cache;
        let store = &self.queue.source.store;
        let key = &*attempt.change.key;
        let object = |key: &str, version: &ObjectVersion| Object {
            store: store.clone(),
            key: key.into(),
            version: version.clone(),
        };
        match (sent, attempt.origin()) {
            (Sent::Uploaded(uploaded), _) => {
                self.queue.staging().watch_for_full_disk(io);
                if let Precondition::Version(old) = &attempt.base
                    && *old != uploaded.version
                {
                    cache.invalidate(io, &store.address(key), old);
                }
                let file = &uploaded.file;
                cache.adopt(io, &object(key, &uploaded.version), &file.path(), &uploaded.digests, || file.detach(io));
            }
            // The source of a link stays, and so keeps its cached file.
            (Sent::Copied(version), Some((from, old))) if !attempt.change.is_exclusive => {
                cache.rekey(io, &object(from, old), &object(key, version));
            }
            _ => {}
        }
    }
}
