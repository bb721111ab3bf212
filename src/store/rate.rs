//! A bandwidth limit.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Unused time that may be made up for later.
const BURST: Duration = Duration::from_millis(50);

pub struct RateLimit {
    bytes_per_second: Option<u64>,
    paid_until: Mutex<Instant>,
    background: tokio::sync::Mutex<()>,
}

impl RateLimit {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self { bytes_per_second, paid_until: Mutex::new(Instant::now()), background: tokio::sync::Mutex::new(()) }
    }

    pub fn is_limited(&self) -> bool {
        self.bytes_per_second.is_some()
    }

    /// Waits until all that was taken before has been paid for.
    pub async fn take(&self, bytes: u64) {
        let Some(rate) = self.bytes_per_second else { return };
        let turn = {
            let mut paid_until = self.paid_until.lock();
            let turn = (*paid_until).max(Instant::now() - BURST);
            *paid_until = turn + Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64);
            turn
        };
        if turn > Instant::now() {
            tokio::time::sleep_until(turn).await;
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
