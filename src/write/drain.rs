//! Takes changes off the queue as they fall due, and starts an attempt at each.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::Semaphore;

use super::attempt::Attempt;
use super::queue::Queue;
use super::{Lane, Writer};
use crate::ledger::{Transfer, TransferKind};
use crate::store::{Expect, Metadata, StoreError, Target};

const PARALLEL_CHANGES: usize = 96;
/// If a `close` was the last one, the kernel says so well within this.
const RELEASE_FOLLOWS_WITHIN: Duration = Duration::from_secs(1);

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
}
