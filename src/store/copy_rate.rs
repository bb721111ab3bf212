//! How long to wait for work that a store does by itself: a copy, or joining the parts of an upload.
//! Such work shows no progress, so its deadline follows from its size and from how this store has done.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// The rates are in bytes per second. The clouds are several times faster.
const HIGHEST: u64 = 8 << 20;
const LOWEST: u64 = 64 << 10;

/// The rate to expect of one store. It stays between `LOWEST` and `HIGHEST`.
pub struct CopyRate(AtomicU64);

impl CopyRate {
    pub fn new() -> Self {
        Self(AtomicU64::new(HIGHEST))
    }

    pub fn time_for(&self, bytes: u64) -> Duration {
        Duration::from_secs(bytes / self.0.load(Relaxed))
    }

    /// The next attempt gets twice the time that was `allowed`, so that a slow store finishes in the end.
    pub fn record_timeout(&self, bytes: u64, allowed: Duration) {
        if let Some(rate) = bytes.checked_div(2 * allowed.as_secs()) {
            self.0.fetch_min(rate.max(LOWEST), Relaxed);
        }
    }

    /// Takes back what an outage has taught, and keeps a margin of two.
    pub fn record_success(&self, bytes: u64, taken: Duration) {
        let rate = bytes as f64 / (2.0 * taken.as_secs_f64());
        self.0.fetch_max(HIGHEST.min(rate as u64), Relaxed);
    }
}
