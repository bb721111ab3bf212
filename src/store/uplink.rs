//! Permits to upload, and the watch over each attempt. This is the part of `scheduler` and `window`
//! that reads the clock and wakes tasks. It spawns nothing, so a paused clock makes it deterministic.
//!
//! Lock order: `UploadPermit::in_use`, then the `UploadMemory`.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::error::{Cause, Result, StoreError};
use super::rate::RateLimit;
use super::scheduler::{LinkId, RequestId, UploadScheduler, Urgency};
use super::window::{SendWindow, TransferHealth, TransferId};
use crate::clock::Instant;
use crate::sync::Mutex;

const CHECK_HEALTH_EVERY: Duration = Duration::from_millis(500);
const LARGEST_PIECE_BYTES: u64 = 128 << 10;
const SMALLEST_PIECE_BYTES: u64 = 1 << 10;
/// Under a rate limit pieces shrink, so that no connection is idle for long enough to be closed.
const PIECES_PER_SECOND: u64 = 50;

tokio::task_local! {
    static PROGRESS: Progress;
}

/// The memory for the bodies of uploads, and the queue for it. All stores of a daemon share one.
pub struct UploadMemory(Mutex<UploadQueue>);

struct UploadQueue {
    scheduler: UploadScheduler,
    /// Of the requests that wait to be admitted.
    wakers: BTreeMap<RequestId, Waker>,
}

impl UploadMemory {
    pub fn new(bytes: u64) -> Self {
        Self(Mutex::new(UploadQueue { scheduler: UploadScheduler::new(bytes), wakers: BTreeMap::new() }))
    }

    /// Fits the window of each link to another upload limit.
    pub(super) fn set_rate_limit(&self, bytes_per_second: Option<u64>) {
        self.update(|scheduler| scheduler.set_rate_limit(bytes_per_second));
    }

    /// Makes a change, and wakes the requests that it lets in.
    fn update<T>(&self, change: impl FnOnce(&mut UploadScheduler) -> T) -> T {
        let mut state = self.0.lock();
        let outcome = change(&mut state.scheduler);
        let admitted = state.scheduler.admit();
        let wakers: Vec<Waker> = admitted.iter().filter_map(|id| state.wakers.remove(id)).collect();
        drop(state);
        for waker in wakers {
            waker.wake();
        }
        outcome
    }

    /// For what cannot admit a waiter.
    fn with_scheduler<T>(&self, action: impl FnOnce(&mut UploadScheduler) -> T) -> T {
        action(&mut self.0.lock().scheduler)
    }

    fn remove(&self, id: RequestId) {
        self.update(|scheduler| scheduler.remove(id));
        self.0.lock().wakers.remove(&id);
    }

    #[cfg(test)]
    pub(super) fn link_count(&self) -> usize {
        self.with_scheduler(|scheduler| scheduler.link_count())
    }

    async fn wait_until_admitted(&self, id: RequestId) {
        poll_fn(|context| {
            let mut state = self.0.lock();
            if state.scheduler.may_send(id) {
                return Poll::Ready(());
            }
            state.wakers.insert(id, context.waker().clone());
            Poll::Pending
        })
        .await;
    }
}

/// The link to one store. The store and its permits share it, and the scheduler forgets it when they are all gone.
pub struct Uplink {
    memory: Arc<UploadMemory>,
    limit: Arc<RateLimit>,
    link: LinkId,
}

impl Uplink {
    pub fn new(memory: Arc<UploadMemory>, limit: Arc<RateLimit>) -> Arc<Self> {
        let link = memory.update(|scheduler| scheduler.add_link(limit.bytes_per_second()));
        Arc::new(Self { memory, limit, link })
    }

    pub async fn permit(self: &Arc<Self>, user: u32, bytes: u64, urgency: Urgency) -> UploadPermit {
        let id = self.memory.update(|scheduler| scheduler.add_for(user, self.link, bytes, urgency));
        // It exists before the wait, so that a caller who gives up leaves the queue.
        let permit = UploadPermit { uplink: self.clone(), id, urgency, in_use: tokio::sync::Mutex::new(()) };
        self.memory.wait_until_admitted(id).await;
        permit
    }

    /// For what cannot admit a waiter.
    fn with_window<T>(&self, action: impl FnOnce(&mut SendWindow) -> T) -> T {
        self.memory.with_scheduler(|scheduler| action(scheduler.window(self.link)))
    }

    fn piece_bytes(&self) -> usize {
        let bytes = self.limit.bytes_per_second().map_or(LARGEST_PIECE_BYTES, |rate| rate / PIECES_PER_SECOND);
        bytes.clamp(SMALLEST_PIECE_BYTES, LARGEST_PIECE_BYTES) as usize
    }
}

impl Drop for Uplink {
    fn drop(&mut self) {
        self.memory.with_scheduler(|scheduler| scheduler.remove_link(self.link));
    }
}

/// The right to hold one body in memory and to send it. Drop it together with the body.
pub struct UploadPermit {
    uplink: Arc<Uplink>,
    id: RequestId,
    urgency: Urgency,
    /// A permit has one place in the window, so it carries one attempt at a time.
    in_use: tokio::sync::Mutex<()>,
}

/// How one attempt ended.
pub struct SendOutcome<T> {
    pub answer: Result<T>,
    pub has_stalled: bool,
    pub elapsed: Duration,
    pub time_spent_moving: Duration,
}

impl UploadPermit {
    /// Runs `request` once the window admits it, and until it is answered or has stalled.
    /// `timeout` is the silence that it is allowed on top of what the link explains.
    pub(super) async fn send<T>(
        &self,
        bytes: u64,
        timeout: Duration,
        request: impl Future<Output = Result<T>>,
    ) -> SendOutcome<T> {
        let _only_attempt = self.in_use.lock().await;
        let mut guard = WindowGuard { permit: self, transfer: None };
        let Uplink { memory, link, .. } = &*self.uplink;
        memory.update(|scheduler| scheduler.requeue(self.id));
        memory.wait_until_admitted(self.id).await;

        let started = Instant::now();
        let transfer = self.uplink.with_window(|window| window.start(bytes, started));
        guard.transfer = Some(transfer);
        let is_express = memory.with_scheduler(|scheduler| scheduler.is_express(self.id));
        let progress = Progress(Some(TrackedTransfer { uplink: self.uplink.clone(), transfer, is_express }));
        let outcome = tokio::select! {
            biased;
            answer = PROGRESS.scope(progress, request) => Ok(answer),
            stall = self.wait_for_stall(transfer, timeout) => Err(stall),
        };

        let now = Instant::now();
        let time_spent_moving = self.uplink.with_window(|window| window.time_spent_moving(transfer));
        memory.update(|scheduler| match &outcome {
            Ok(Ok(_)) => scheduler.window(*link).record_success(transfer, now),
            Ok(Err(_)) => scheduler.record_failure(self.id),
            Err(_) => {
                scheduler.window(*link).record_stall(transfer, now);
                scheduler.record_failure(self.id);
            }
        });
        SendOutcome {
            has_stalled: outcome.is_err(),
            answer: outcome.flatten(),
            elapsed: now - started,
            time_spent_moving: time_spent_moving.unwrap_or_default(),
        }
    }

    async fn wait_for_stall(&self, transfer: TransferId, timeout: Duration) -> StoreError {
        let mut previous = TransferHealth::Moving;
        loop {
            tokio::time::sleep(CHECK_HEALTH_EVERY).await;
            let health = self.uplink.with_window(|window| window.health(transfer, timeout, Instant::now()));
            match health {
                TransferHealth::Stalled { silence } => return StoreError::Unavailable(Cause::Stalled(silence)),
                _ if health == previous => {}
                TransferHealth::Overdue => self.uplink.memory.update(|scheduler| scheduler.record_failure(self.id)),
                TransferHealth::Moving => self.uplink.memory.update(|scheduler| scheduler.record_moving(self.id)),
            }
            previous = health;
        }
    }

    /// Whether other uploads cannot start unless failing ones such as this give their memory back.
    /// An awaited one is never asked to, since its caller would get an error for a short failure.
    pub(super) fn should_yield_memory(&self) -> bool {
        self.urgency != Urgency::Awaited
            && self.uplink.memory.with_scheduler(|scheduler| scheduler.is_memory_held_by_failures())
    }
}

impl Drop for UploadPermit {
    fn drop(&mut self) {
        self.uplink.memory.remove(self.id);
    }
}

/// Frees the window however an attempt ends, cancellation included.
struct WindowGuard<'a> {
    permit: &'a UploadPermit,
    transfer: Option<TransferId>,
}

impl Drop for WindowGuard<'_> {
    fn drop(&mut self) {
        let UploadPermit { uplink, id, .. } = self.permit;
        uplink.memory.update(|scheduler| {
            if let Some(transfer) = self.transfer {
                scheduler.window(uplink.link).forget(transfer);
            }
            scheduler.leave_window(*id);
        });
    }
}

/// How a backend shows that the body of a `put` or `put_part` is moving, and keeps to the rate limit.
///
/// ```text
/// let progress = Progress::current();
/// for piece in body.chunks(progress.piece_bytes()) {
///     progress.advance(piece.len()).await;
///     // Send the piece.
/// }
/// ```
#[derive(Clone)]
pub struct Progress(Option<TrackedTransfer>);

#[derive(Clone)]
struct TrackedTransfer {
    uplink: Arc<Uplink>,
    transfer: TransferId,
    is_express: bool,
}

impl Progress {
    /// That of the attempt which is calling the backend. It may be handed to another task.
    /// Outside an upload, and after the attempt has ended, its reports have no effect.
    pub fn current() -> Self {
        PROGRESS.try_with(Self::clone).unwrap_or(Self(None))
    }

    /// How much to send at a time.
    pub fn piece_bytes(&self) -> usize {
        self.0.as_ref().map_or(LARGEST_PIECE_BYTES as usize, |tracked| tracked.uplink.piece_bytes())
    }

    /// Reports that the connection can take `bytes` more, and returns when the rate limit allows them.
    pub async fn advance(&self, bytes: usize) {
        let Some(TrackedTransfer { uplink, transfer, is_express }) = &self.0 else { return };
        if uplink.limit.is_limited() {
            uplink.with_window(|window| window.record_pause(*transfer));
            // The limit serves in order, so a whole body at once would make all others wait for it.
            for offset in (0..bytes).step_by(self.piece_bytes()) {
                let piece = self.piece_bytes().min(bytes - offset) as u64;
                if *is_express {
                    uplink.limit.take_urgently(piece).await;
                } else {
                    uplink.limit.take(piece).await;
                }
            }
        }
        uplink.with_window(|window| window.record_progress(*transfer, Instant::now()));
    }
}
