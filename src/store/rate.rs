//! A bandwidth limit.

use std::time::Duration;

use crate::clock::Instant;
use crate::sync::Mutex;

/// Unused time that may be made up for later.
const BURST: Duration = Duration::from_millis(50);

/// Callers are served in order of arrival. A caller waits for the bytes before its own, not for its own, so a lone
/// request is never delayed.
pub struct RateLimit {
    bytes_per_second: Option<u64>,
    /// It counts the urgent bytes too.
    all: Schedule,
    urgent: Schedule,
    /// Held by the one background caller that may wait in `all`.
    background: tokio::sync::Mutex<()>,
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
        *paid_until = start + Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64);
        start
    }
}

async fn wait_until(start: Instant) {
    if start > Instant::now() {
        tokio::time::sleep_until(start).await;
    }
}

impl RateLimit {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self {
            bytes_per_second,
            all: Schedule::new(),
            urgent: Schedule::new(),
            background: tokio::sync::Mutex::new(()),
        }
    }

    pub fn bytes_per_second(&self) -> Option<u64> {
        self.bytes_per_second
    }

    pub fn is_limited(&self) -> bool {
        self.bytes_per_second.is_some()
    }

    /// Waits until all that was taken before has been paid for.
    pub async fn take(&self, bytes: u64) {
        if let Some(rate) = self.bytes_per_second {
            wait_until(self.all.reserve(bytes, rate)).await;
        }
    }

    /// Like `take`, but waits only for other urgent bytes. Later callers of `take` make up for it.
    pub async fn take_urgently(&self, bytes: u64) {
        if let Some(rate) = self.bytes_per_second {
            self.all.reserve(bytes, rate);
            wait_until(self.urgent.reserve(bytes, rate)).await;
        }
    }

    /// Like `take`, but builds no queue for readers to wait behind. For background work.
    pub async fn take_when_idle(&self, bytes: u64) {
        if self.is_limited() {
            let _only_background_waiter = self.background.lock().await;
            self.take(0).await;
            self.take(bytes).await;
        }
    }
}
