//! Makes writers wait while the mount has as many pending changes as its memory allows.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;

use super::queue::Owner;
use super::shared_queue::SharedQueue;
use super::{Result, WriteError};
use crate::clock::Instant;
use crate::sync::Mutex;

const LOOK_EVERY: Duration = Duration::from_millis(20);
/// A full backlog is waited for only while it has moved within this.
const FULL_BACKLOG_TIMEOUT: Duration = Duration::from_secs(30);
/// Each owner may have this fraction of the limit pending even when others have used it all up (W7).
const OWNERS_SHARE: usize = 64;

/// A wait is worth it as long as this changes.
#[derive(Clone, Copy, PartialEq)]
struct DrainProgress {
    pending_changes: usize,
    uploaded_bytes: u64,
}

#[derive(Clone, Copy)]
struct LastProgress {
    progress: DrainProgress,
    since: Instant,
}

#[derive(Default)]
pub struct Backpressure {
    /// The owners who have been kept waiting.
    waiting: Mutex<BTreeMap<Owner, LastProgress>>,
}

/// Whether an owner may add so many changes. One step that needs more than half of the limit goes when
/// the other half is free.
pub fn has_space(queue: &SharedQueue, owner: &Owner, changes: usize) -> bool {
    let limit = queue.services.settings.max_changes;
    let pending = queue.services.pending_changes.load(Relaxed);
    let own = || queue.read(|table| table.find_account(owner).map_or(0, |account| account.changes));
    pending + changes.min(limit / 2) <= limit || (pending < 2 * limit && own() <= limit / OWNERS_SHARE)
}

fn progress(queue: &SharedQueue, owner: &Owner) -> DrainProgress {
    let services = &queue.services;
    // What other owners send frees no space for one whose own changes cannot drain.
    let undrainable_backlog = queue.read(|table| {
        let account = table.find_account(owner)?;
        (account.undrainable > 0 && account.active == 0).then_some(account.changes)
    });
    match undrainable_backlog {
        Some(pending_changes) => DrainProgress { pending_changes, uploaded_bytes: 0 },
        None => DrainProgress {
            pending_changes: services.pending_changes.load(Relaxed),
            uploaded_bytes: services.uploaded_bytes(),
        },
    }
}

impl Backpressure {
    /// Returns once there is space for so many more changes.
    pub async fn admit(&self, queue: &SharedQueue, owner: &Owner, changes: usize) -> Result<()> {
        while !has_space(queue, owner, changes) {
            if self.stalled_for(owner, progress(queue, owner)) >= FULL_BACKLOG_TIMEOUT {
                return Err(WriteError::BacklogFull(queue.services.pending_changes.load(Relaxed)));
            }
            sleep(LOOK_EVERY).await;
        }
        self.waiting.lock().remove(owner);
        Ok(())
    }

    fn stalled_for(&self, owner: &Owner, progress: DrainProgress) -> Duration {
        let now = Instant::now();
        let mut waiting = self.waiting.lock();
        let current = LastProgress { progress, since: now };
        let last = waiting.entry(owner.clone()).or_insert(current);
        if last.progress != progress {
            *last = current;
        }
        now - last.since
    }
}
