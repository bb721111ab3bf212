//! Recording how an attempt went, and when the next is due.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::attempt::{Attempt, Sent, Setback};
use super::change::{Standing, Trouble};
use super::order::{Seq, path_of};
use super::queue::Queue;
use super::upload::Uploaded;
use super::{Lane, SETTLE, Writer, crash_point};
use crate::namespace::{Content, Kind, Node};
use crate::paths;
use crate::store::{Expect, Object, ObjectVersion, StoreError};

const RECHECK_MAPPED_EVERY: Duration = Duration::from_secs(2);
const RETRY_UNAVAILABLE_AFTER: Duration = Duration::from_secs(1);
const RETRY_REFUSED_AFTER: Duration = Duration::from_secs(60);
const TRIES_WHILE_CHANGING: u32 = 10;

impl Writer {
    pub(super) fn conclude(&self, lane: &Lane, attempt: &Attempt, outcome: Result<Sent, Setback>) {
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
