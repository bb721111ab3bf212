//! Takes changes off the queue as they fall due, sends them, and records how that went.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::Semaphore;

use super::change::{Published, Standing, Trouble};
use super::order::{Seq, path_of};
use super::queue::Queue;
use super::upload::Uploaded;
use super::{Lane, SETTLE, Writer, crash_point};
use crate::cache::{StagedFile, Stamp};
use crate::ledger::{Transfer, TransferKind};
use crate::namespace::{Content, Kind, Node};
use crate::paths;
use crate::store::{Expect, Metadata, Object, ObjectVersion, StoreError, Target, found};

const PARALLEL_CHANGES: usize = 96;
/// If a `close` was the last one, the kernel says so well within this.
const RELEASE_FOLLOWS_WITHIN: Duration = Duration::from_secs(1);
const RECHECK_MAPPED_EVERY: Duration = Duration::from_secs(2);
const RETRY_UNAVAILABLE_AFTER: Duration = Duration::from_secs(1);
const RETRY_REFUSED_AFTER: Duration = Duration::from_secs(60);
const TRIES_WHILE_CHANGING: u32 = 10;

/// A change as it was when an attempt at it began.
pub struct Attempt {
    pub key: String,
    node: Option<Arc<Node>>,
    pub content: Option<Content>,
    pub earlier_trouble: Option<Trouble>,
    target: Target,
    base_is_uncertain: bool,
    generation: u64,
    closed: Seq,
    pub whole_at: Option<Stamp>,
    pub published: Option<Published>,
    /// A log, or a file whose writer asked for it: it may be published while it is being written.
    pub may_be_open: bool,
    pub cancelled: Arc<AtomicBool>,
}

impl Attempt {
    /// A delete of something that never reached the store.
    pub fn is_void(&self) -> bool {
        self.content.is_none() && self.target.expect == Expect::Nothing && !self.base_is_uncertain
    }
}

pub enum Setback {
    /// There is a newer state to send.
    Outdated,
    /// The bytes changed while they were being read.
    Changing,
    Store(StoreError),
}

impl From<StoreError> for Setback {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl From<std::io::Error> for Setback {
    fn from(error: std::io::Error) -> Self {
        Self::Store(StoreError::Rejected(format!("cannot read the staged file: {error}")))
    }
}

pub enum Sent {
    Deleted,
    Folder,
    Copied(Object, ObjectVersion),
    Uploaded(Arc<StagedFile>, Uploaded),
}

impl Writer {
    pub(super) async fn drain(self: Arc<Self>, lane: Arc<Lane>) {
        let slots = Arc::new(Semaphore::new(PARALLEL_CHANGES));
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let attempt = loop {
                let (attempt, next_due) = {
                    let mut queue = lane.queue.lock();
                    let attempt = std::iter::from_fn(|| queue.pop_due().map(|key| self.begin(&lane, &mut queue, key)))
                        .flatten()
                        .next();
                    (attempt, queue.next_due())
                };
                match (attempt, next_due) {
                    (Some(attempt), _) => break attempt,
                    (None, Some(due)) => drop(tokio::time::timeout_at(due.into(), lane.wake.notified()).await),
                    (None, None) => lane.wake.notified().await,
                }
            };
            let (writer, lane) = (self.clone(), lane.clone());
            tokio::spawn(async move {
                let begun = Transfer::begin(TransferKind::Drain, None);
                let panicked = |_| Err(StoreError::Rejected("an internal error; see the log".into()).into());
                let outcome =
                    AssertUnwindSafe(writer.send(&lane, &attempt)).catch_unwind().await.unwrap_or_else(panicked);
                writer.account_for(&lane, &attempt, &outcome, begun).await;
                writer.conclude(&lane, &attempt, outcome);
                drop(slot);
            });
        }
    }

    /// `None` if the change cannot go now. Whatever stops it schedules it again when it ends.
    fn begin(self: &Arc<Self>, lane: &Arc<Lane>, queue: &mut Queue, key: String) -> Option<Attempt> {
        let change = queue.get(&key).filter(|change| change.running.is_none() && !change.is_held())?;
        if change.is_half_written() {
            match change.flushed.map(|at| RELEASE_FOLLOWS_WITHIN.checked_sub(at.elapsed())) {
                Some(Some(left)) => queue.schedule(&key, left),
                Some(None) => {
                    // Only a duplicate was closed, so nothing needs to wait for this file.
                    let change = queue.edit(&key)?;
                    (change.writing.closing_at, change.flushed) = (None, None);
                    queue.forgive(&key);
                    lane.changed.send_replace(());
                }
                None => queue.edit(&key)?.writing.closing_at = None,
            }
            return None;
        }
        if queue.in_use.contains_key(&key) {
            return None;
        }
        // A delete of something that never reached the store has nothing to wait for.
        let is_void = change.node.is_none() && change.base == Expect::Nothing && !change.base_is_uncertain;
        if let Some(blocker) = queue.order.blocker(&key).filter(|_| !is_void).map(str::to_owned) {
            if queue.get(&blocker).is_some_and(|it| it.due.is_some() && it.node.is_some()) && !key.ends_with('/') {
                queue.hurry(&blocker);
            }
            // A delete that waits for the group may now have to clear the way for this one instead.
            if queue.gate.holds(&blocker) {
                queue.schedule(&blocker, Duration::ZERO);
            }
            queue.park(key, &blocker);
            return None;
        }
        if !is_void && self.waits_for_group(lane, queue, &key) {
            return None;
        }
        let (closed, cancelled) = (queue.order.get(&key)?.closed, Arc::new(AtomicBool::new(false)));
        let change = queue.edit(&key)?;
        let state = change.node.as_ref().map(|node| node.state().clone());
        let attributes = state.as_ref().and_then(|state| state.attributes).unwrap_or_default();
        let metadata = Metadata { attributes, writer: Some(self.signature(lane, &key)) };
        let base_is_uncertain = std::mem::replace(&mut change.base_is_uncertain, true);
        change.running = Some(cancelled.clone());
        Some(Attempt {
            node: change.node.clone(),
            content: state.map(|state| state.content),
            target: Target { key: key.clone(), metadata, expect: change.base.clone() },
            generation: change.generation,
            earlier_trouble: change.trouble.clone(),
            whole_at: change.writing.whole_at,
            published: change.published,
            may_be_open: change.is_forced || change.writing.is_log,
            key,
            base_is_uncertain,
            closed,
            cancelled,
        })
    }

    /// Marks an object as written at this key from this staging folder.
    fn signature(&self, lane: &Lane, key: &str) -> String {
        let text = format!("{} {}", self.journal.folder.id, lane.source.store.address(key));
        blake3::hash(text.as_bytes()).to_hex()[..16].to_owned()
    }

    async fn send(self: &Arc<Self>, lane: &Arc<Lane>, attempt: &Attempt) -> Result<Sent, Setback> {
        if attempt.is_void() {
            return Ok(Sent::Deleted);
        }
        // A power cut must not bring back an older record, which would undo what is sent now. If the
        // journal cannot be written the disk is full, and only draining frees it.
        let _ = self.save_durably(lane);
        crash_point("sending");
        let mut target = attempt.target.clone();
        let mut outcome = self.send_to(lane, attempt, &target).await;
        if let Err(Setback::Store(StoreError::Changed | StoreError::NotFound)) = outcome {
            // It is no conflict if the object is gone, or is an earlier attempt whose answer was lost.
            let current = found(lane.source.store.head(&attempt.key).await)?;
            let staged_mtime = || Some(attempt.node.as_ref()?.staged()?.metadata().ok()?.modified().ok()?.into());
            let is_ours = |metadata: &Metadata| match &metadata.writer {
                Some(_) => metadata.writer == target.metadata.writer,
                None => {
                    metadata.attributes.mtime.is_some_and(|at| at.subsec_nanos() != 0 && Some(at) == staged_mtime())
                }
            };
            target.expect = match current {
                None => Expect::Nothing,
                Some(head) if is_ours(&head.metadata) || target.expect == Expect::Version(head.version.clone()) => {
                    Expect::Version(head.version)
                }
                Some(_) if target.expect == Expect::Anything => Expect::Anything,
                Some(_) => return Err(StoreError::Changed.into()),
            };
            // A copy onto itself that has in fact happened has replaced its own source.
            if let (Some(Content::Clean(old)), Expect::Version(new)) = (&attempt.content, &target.expect) {
                let store = lane.source.store.clone();
                return Ok(Sent::Copied(Object { store, key: attempt.key.clone(), version: old.clone() }, new.clone()));
            }
            outcome = self.send_to(lane, attempt, &target).await;
        }
        crash_point("sent");
        outcome
    }

    async fn send_to(self: &Arc<Self>, lane: &Arc<Lane>, attempt: &Attempt, target: &Target) -> Result<Sent, Setback> {
        let (store, key) = (&lane.source.store, &attempt.key);
        let (from, version) = match &attempt.content {
            None => return Ok(store.delete(key).await.map(|()| Sent::Deleted)?),
            Some(_) if key.ends_with('/') => {
                if target.metadata.attributes != Default::default()
                    || store.list(key, None, Some(2)).await?.items.is_empty()
                {
                    let target = Target { expect: Expect::Anything, ..target.clone() };
                    store.put(&target, Bytes::new()).await?;
                }
                return Ok(Sent::Folder);
            }
            Some(Content::Staged(file)) => {
                return Ok(Sent::Uploaded(file.clone(), self.upload(lane, attempt, file, target.clone()).await?));
            }
            Some(Content::Clean(version)) => (key, version),
            Some(Content::Elsewhere(at)) => (&at.0, &at.1),
        };
        let copied = store.copy(from, version, target).await?;
        Ok(Sent::Copied(Object { store: store.clone(), key: from.clone(), version: version.clone() }, copied))
    }

    fn conclude(&self, lane: &Lane, attempt: &Attempt, outcome: Result<Sent, Setback>) {
        let key = &attempt.key;
        let is_done = self.edit(lane, |queue| match &outcome {
            Ok(sent) => self.note_sent(queue, attempt, sent).inspect(|()| {
                // Before the journal lets go of it, or a crash would leave the name in neither.
                attempt.node.iter().for_each(|node| self.namespace.record(&lane.source.place(path_of(key)), node));
            }),
            Err(setback) => note_setback(queue, attempt, setback).and(None),
        });
        crash_point("recorded");
        // The change stays in the queue meanwhile, so that `sync` returns with the file cached.
        let at_key = |version: &ObjectVersion| Object {
            store: lane.source.store.clone(),
            key: key.clone(),
            version: version.clone(),
        };
        match &outcome {
            Ok(Sent::Uploaded(file, uploaded)) if is_done.is_some() => {
                if let Expect::Version(old) = &attempt.target.expect
                    && *old != uploaded.version
                {
                    self.cache.forget(crate::cache::CacheKey::new(&lane.source.store.address(key), old));
                }
                self.cache.adopt(&at_key(&uploaded.version), &file.path(), &uploaded.digests, || file.detach());
                file.detach();
            }
            Ok(Sent::Copied(old, version)) if !attempt.cancelled.load(SeqCst) => {
                self.cache.rekey(old, &at_key(version))
            }
            _ => {}
        }
        self.edit(lane, |queue| {
            let change = queue.edit(key)?;
            if is_done.is_some() && change.generation == attempt.generation {
                self.finish(lane, queue, key);
                return Some(());
            }
            change.running = None;
            if outcome.is_ok() {
                queue.unpark(key, Duration::ZERO);
            }
            let delay = self.delay_after(queue, attempt, &outcome)?;
            queue.schedule(key, delay);
            Some(())
        });
    }

    /// `Some` if nothing is left to do for the change.
    fn note_sent(&self, queue: &mut Queue, attempt: &Attempt, sent: &Sent) -> Option<()> {
        let closed_again = queue.order.get(&attempt.key)?.closed != attempt.closed;
        let change = queue.edit(&attempt.key)?;
        (change.base_is_uncertain, change.failures) = (false, 0);
        change.base = match sent {
            Sent::Deleted => Expect::Nothing,
            Sent::Folder => Expect::Anything,
            Sent::Copied(_, version) | Sent::Uploaded(_, Uploaded { version, .. }) => Expect::Version(version.clone()),
        };
        if attempt.cancelled.load(SeqCst) {
            change.published = None;
            return None;
        }
        change.trouble = None;
        let mut is_current = change.generation == attempt.generation;
        match (sent, &attempt.node) {
            (Sent::Copied(_, version), Some(node)) => {
                node.state().content = Content::Clean(version.clone());
                // If its attributes changed meanwhile, it is copied once more, onto itself.
                queue.order.update(&attempt.key, |item| item.copy_from = (!is_current).then(|| attempt.key.clone()));
            }
            (Sent::Uploaded(file, uploaded), Some(node)) => {
                (change.published, change.is_forced) = (Some(uploaded.published), change.is_forced && closed_again);
                // Whoever takes the file for passthrough does so under the same lock.
                let mut state = node.state();
                is_current &= uploaded.is_final && !change.writing.is_open && !file.backs_inode();
                if is_current {
                    (state.content, state.attributes) =
                        (Content::Clean(uploaded.version.clone()), Some(uploaded.published.attributes));
                    state.modified = crate::clock::Timestamp::now();
                    queue.forget_staged(file.id);
                }
                if !is_current {
                    queue.order.update(&attempt.key, |item| {
                        item.owed_since = closed_again.then_some(Seq(attempt.closed.0 + 1))
                    });
                }
            }
            _ => {}
        }
        is_current.then_some(())
    }

    fn delay_after(&self, queue: &Queue, attempt: &Attempt, outcome: &Result<Sent, Setback>) -> Option<Duration> {
        let (change, is_owed) = (queue.get(&attempt.key)?, queue.order.get(&attempt.key)?.owed_since.is_some());
        match (change.trouble.as_ref().map(|trouble| trouble.standing), outcome) {
            (Some(Standing::Retrying), _) => Some(RETRY_UNAVAILABLE_AFTER),
            (Some(Standing::Failed), _) => Some(RETRY_REFUSED_AFTER),
            (Some(_), _) => None,
            (None, _) if change.is_forced => Some(Duration::ZERO),
            (None, _) if change.writing.is_log => Some(self.settings.log_interval),
            (None, Ok(Sent::Uploaded(file, uploaded))) if !is_owed && change.generation == attempt.generation => {
                // While it is open or backs an inode, the end of that schedules it.
                let is_waiting = change.writing.is_open || (uploaded.is_final && file.backs_inode());
                (!is_waiting).then_some(RECHECK_MAPPED_EVERY)
            }
            (None, _) => Some(SETTLE),
        }
    }

    /// Drops a change that the store now reflects.
    pub(super) fn finish(&self, lane: &Lane, queue: &mut Queue, key: &str) {
        let was_file =
            queue.remove(key).is_some_and(|change| change.node.is_some_and(|node| node.kind != Kind::Folder));
        if !queue.has_change_for_name(key) {
            self.namespace.settle(&lane.source.place(path_of(key)));
        }
        // Folders that hold an object need no marker, unless it is to carry attributes.
        for folder in paths::folders_above(key).filter(|_| was_file) {
            let is_plain = |node: &Arc<Node>| node.state().attributes.unwrap_or_default() == Default::default();
            let is_needless =
                queue.get(folder).is_some_and(|it| it.running.is_none() && it.node.as_ref().is_some_and(is_plain));
            if is_needless {
                self.finish(lane, queue, folder);
            }
        }
    }
}

fn note_setback(queue: &mut Queue, attempt: &Attempt, setback: &Setback) -> Option<()> {
    let change = queue.edit(&attempt.key)?;
    if !matches!(setback, Setback::Store(StoreError::Unavailable(_))) {
        change.base_is_uncertain = attempt.base_is_uncertain;
    }
    if attempt.cancelled.load(SeqCst) {
        return None;
    }
    change.failures += 1;
    let (standing, reason) = match setback {
        Setback::Outdated => return None,
        Setback::Changing if change.failures < TRIES_WHILE_CHANGING => return None,
        Setback::Changing => (Standing::Retrying, "it keeps changing while it is uploaded".into()),
        Setback::Store(error @ StoreError::Unavailable(_)) => (Standing::Retrying, error.to_string()),
        Setback::Store(StoreError::Changed | StoreError::NotFound) => {
            (Standing::Conflict, StoreError::Changed.to_string())
        }
        Setback::Store(error) => (Standing::Failed, error.to_string()),
    };
    tracing::warn!(key = attempt.key, ?standing, reason, "a change has not reached the store");
    change.trouble = Some(Trouble { standing, reason });
    change.troubled_at = Instant::now();
    Some(())
}
