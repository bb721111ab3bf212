//! A bandwidth limit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::Notify;

use crate::clock::Instant;
use crate::sync::Mutex;

/// Unused time that may be made up for later.
const BURST: Duration = Duration::from_millis(50);
/// Users who wait for background work take turns at this much.
const TURN_BYTES: u64 = 64 << 10;

/// Callers are served in order of arrival. A caller waits for the bytes before its own, not for its own, so a lone
/// request is never delayed.
pub struct RateLimit {
    /// Zero for no limit.
    bytes_per_second: AtomicU64,
    rate_changed: Notify,
    /// It counts the urgent bytes too.
    all: Schedule,
    urgent: Schedule,
    /// Held by the one background caller that may wait in `all`.
    background: tokio::sync::Mutex<()>,
    /// For each user, held by the one caller of theirs that may wait for `background`.
    lanes: Mutex<BTreeMap<u32, Arc<tokio::sync::Mutex<()>>>>,
}

/// When all that was taken so far will have been paid for.
struct Schedule(Mutex<Instant>);

impl Schedule {
    fn new() -> Self {
        Self(Mutex::new(Instant::now()))
    }

    /// Returns when the bytes may go.
    fn reserve(&self, bytes: u64, rate: u64) -> Instant {
        let mut paid_until = self.0.lock();
        let start = (*paid_until).max(Instant::now() - BURST);
        *paid_until = start + Duration::from_secs_f64(bytes as f64 / rate as f64);
        start
    }
}

fn stored(bytes_per_second: Option<u64>) -> u64 {
    bytes_per_second.map_or(0, |rate| rate.max(1))
}

impl RateLimit {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self {
            bytes_per_second: stored(bytes_per_second).into(),
            rate_changed: Notify::new(),
            all: Schedule::new(),
            urgent: Schedule::new(),
            background: tokio::sync::Mutex::new(()),
            lanes: Mutex::default(),
        }
    }

    pub fn bytes_per_second(&self) -> Option<u64> {
        Some(self.bytes_per_second.load(SeqCst)).filter(|rate| *rate > 0)
    }

    /// What was owed at the old rate is forgiven, and those who wait queue again at the new one.
    pub(super) fn set(&self, bytes_per_second: Option<u64>) {
        if self.bytes_per_second.swap(stored(bytes_per_second), SeqCst) != stored(bytes_per_second) {
            *self.all.0.lock() = Instant::now();
            *self.urgent.0.lock() = Instant::now();
            self.rate_changed.notify_waiters();
        }
    }

    /// `reserve` takes the rate, and returns when the bytes may go.
    async fn wait_for_turn(&self, reserve: impl Fn(u64) -> Instant) {
        while self.is_limited() {
            // It is made before the rate is read, so that it misses no change.
            let rate_changed = self.rate_changed.notified();
            let Some(start) = self.bytes_per_second().map(&reserve) else { return };
            if start <= Instant::now() || tokio::time::timeout_at(start, rate_changed).await.is_err() {
                return;
            }
        }
    }

    pub fn is_limited(&self) -> bool {
        self.bytes_per_second().is_some()
    }

    /// Waits until all that was taken before has been paid for.
    pub async fn take(&self, bytes: u64) {
        self.wait_for_turn(|rate| self.all.reserve(bytes, rate)).await;
    }

    /// Like `take`, but waits only for other urgent bytes. Later callers of `take` make up for it.
    pub async fn take_urgently(&self, bytes: u64) {
        let reserve = |rate| {
            self.all.reserve(bytes, rate);
            self.urgent.reserve(bytes, rate)
        };
        self.wait_for_turn(reserve).await;
    }

    /// Like `take`, but builds no queue for readers to wait behind. For background work, of which each user gets an
    /// even share.
    pub async fn take_when_idle(&self, user: u32, mut bytes: u64) {
        if !self.is_limited() {
            return;
        }
        let lane = self.lanes.lock().entry(user).or_default().clone();
        let _only_waiter_of_user = lane.lock().await;
        while bytes > 0 {
            let _only_background_waiter = self.background.lock().await;
            self.take(0).await;
            let piece = if self.waiting_users() > 1 { bytes.min(TURN_BYTES) } else { bytes };
            self.take(piece).await;
            bytes -= piece;
        }
    }

    fn waiting_users(&self) -> usize {
        let mut lanes = self.lanes.lock();
        lanes.retain(|_, lane| Arc::strong_count(lane) > 1);
        lanes.len()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_user_with_small_files_gets_half_of_the_rate_beside_anothers_backlog() {
        const MIB: u64 = 1 << 20;
        let limit = RateLimit::new(Some(MIB));
        let backlog = join_all((0..20).map(|_| limit.take_when_idle(1, 4 * MIB)));
        let small_files = async {
            let started = Instant::now();
            join_all((0..32).map(|_| limit.take_when_idle(2, MIB / 16))).await;
            started.elapsed()
        };
        let (_, taken) = tokio::join!(backlog, small_files);
        // One large request has gone ahead, and 2 MiB at half the rate follow.
        assert!((7.5..8.5).contains(&taken.as_secs_f64()), "{taken:?}");
    }
}
