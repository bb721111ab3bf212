//! Whether the daemon is stopping, and the commands that wait for it to stop.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio_util::sync::CancellationToken;

use crate::control::Exchange;
use crate::control::protocol::Backlog;
use crate::control::request::Leave;
use crate::sync::Mutex;

#[derive(Default)]
pub struct Shutdown {
    has_begun: AtomicBool,
    skip_drain: CancellationToken,
    waiting: Mutex<Vec<Exchange>>,
}

impl Shutdown {
    pub fn begin(&self) {
        self.has_begun.store(true, Relaxed);
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Relaxed)
    }

    /// The command gets its reply from `finish`.
    pub fn add_waiter(&self, request: Leave, exchange: Exchange) {
        self.waiting.lock().push(exchange);
        if request.now {
            self.skip_drain.cancel();
        }
    }

    /// Returns once a command has asked the daemon to stop at once, with whatever is not uploaded.
    pub async fn asked_to_skip_drain(&self) {
        self.skip_drain.cancelled().await;
    }

    pub fn skips_drain(&self) -> bool {
        self.skip_drain.is_cancelled()
    }

    /// Tells the waiting commands what is left for the next mount.
    pub async fn finish(&self, left: &Backlog) {
        let waiting = std::mem::take(&mut *self.waiting.lock());
        for exchange in waiting {
            exchange.reply::<Leave>(left.clone()).await;
        }
    }
}
