//! Telling the kernel what it should no longer trust.

use std::ops::Range;
use std::time::Duration;

use super::freshness::PATIENCE_WITH_FALLBACK;
use super::{Inode, InodeId, Namespace};
use crate::clock::Timestamp;

/// The kernel rounds a TTL up to its clock's ticks.
const KERNEL_TICKS: Duration = Duration::from_millis(30);

/// For the kernel, in order.
pub enum KernelInvalidation {
    /// A name that it should look up again.
    Name { parent: InodeId, name: String },
    /// Bytes of a file that it should not keep. An empty range means all.
    Pages(InodeId, Range<u64>),
    /// Dropped once all that came before has been passed on.
    Barrier(tokio::sync::oneshot::Sender<()>),
}

impl Namespace {
    pub fn expire(&self, inode: &Inode) {
        let state = inode.state();
        state.parent.iter().for_each(|parent| self.expire_name(parent.id, &state.name));
    }

    /// The queue needs no bound of its own: only names that the kernel holds enter it.
    pub fn expire_name(&self, parent: InodeId, name: &str) {
        let _ = self.expirations.send(KernelInvalidation::Name { parent, name: name.to_owned() });
    }

    pub fn drop_pages(&self, address: &str) {
        for entry in self.paths_at(address).iter().filter_map(|path| self.peek(path)) {
            self.drop_range(entry.info.inode, 0..0);
        }
    }

    pub fn drop_range(&self, inode: InodeId, bytes: Range<u64>) {
        let _ = self.expirations.send(KernelInvalidation::Pages(inode, bytes));
    }

    /// How long the kernel may trust an absence that holds until `expires`. In a group a peer may
    /// end it at any moment, so the kernel always asks.
    pub fn negative_ttl(&self, expires: Timestamp) -> Duration {
        if self.group.is_some() {
            return Duration::ZERO;
        }
        let (span, mut end) = (expires.since(Timestamp::now()), self.absences_end.lock());
        if !span.is_zero() {
            *end = expires.plus(KERNEL_TICKS).max(*end);
        }
        span
    }

    /// Returns once the kernel has been told of every name that has expired so far.
    pub async fn kernel_caught_up(&self) {
        let (barrier, passed) = tokio::sync::oneshot::channel();
        let _ = self.expirations.send(KernelInvalidation::Barrier(barrier));
        // Absences are not tracked by name, so they are waited out.
        let absences_last = self.absences_end.lock().since(Timestamp::now());
        let _ = tokio::time::timeout(PATIENCE_WITH_FALLBACK, async {
            (tokio::time::sleep(absences_last).await, passed.await)
        })
        .await;
    }
}
