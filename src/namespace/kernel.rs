//! Telling the kernel what it should no longer trust.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use tokio::sync::oneshot;

use super::info::InodeId;
use super::inode::Inode;
use crate::clock::Timestamp;
use crate::sync::Mutex;

/// The kernel rounds a TTL up to its clock's ticks.
const KERNEL_TICKS: Duration = Duration::from_millis(30);
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(3);

/// For the kernel, in order.
pub enum KernelInvalidation {
    /// A name that it should look up again. `pending` is dropped once it has been told.
    Name { parent: InodeId, name: String, pending: Arc<()> },
    /// A name that it should drop now, with whatever is mounted on it in any namespace.
    NameAndMounts { parent: InodeId, name: String },
    /// Bytes of a file that it should not keep. An empty range means all.
    Pages(InodeId, Range<u64>),
    /// Inodes that it should forget, unless something uses them.
    Unused(Vec<Arc<Inode>>),
    /// Answered with those of the inodes that it does not hold.
    Question(Vec<InodeId>, oneshot::Sender<Vec<InodeId>>),
    /// Answered once all that came before has been passed on.
    Barrier(oneshot::Sender<()>),
    /// The same, and nothing is passed on after it.
    Stop(oneshot::Sender<()>),
}

/// The kernel's own cache of one mount's names and pages. Telling it blocks, so a thread does that from a queue. The
/// queue needs no bound of its own: only what the kernel holds enters it.
pub struct KernelCache {
    queue: Sender<KernelInvalidation>,
    /// In a cache group a peer may make a name at any moment, so the kernel must always ask.
    may_cache_absences: bool,
    /// When the kernel will have forgotten every absence that it has been told of.
    absences_end: Mutex<Timestamp>,
    /// Each name that the kernel has yet to be told of has a clone.
    pending_names: Arc<()>,
}

impl KernelCache {
    pub fn new(may_cache_absences: bool) -> (Self, Receiver<KernelInvalidation>) {
        let (queue, invalidations) = channel();
        (
            Self { queue, may_cache_absences, absences_end: Mutex::default(), pending_names: Arc::default() },
            invalidations,
        )
    }

    /// Invalidates the inode's name.
    pub fn invalidate(&self, inode: &Inode) {
        if let Some(link) = inode.link() {
            self.invalidate_name(link.parent.id, &link.name);
        }
    }

    pub(super) fn ask_to_forget(&self, inodes: Vec<Arc<Inode>>) {
        let _ = self.queue.send(KernelInvalidation::Unused(inodes));
    }

    /// Those of the inodes that the kernel does not hold. It will ask again for the attributes of the others.
    pub(super) async fn unknown_among(&self, inodes: Vec<InodeId>) -> Vec<InodeId> {
        let (answer, unknown) = oneshot::channel();
        let _ = self.queue.send(KernelInvalidation::Question(inodes, answer));
        unknown.await.unwrap_or_default()
    }

    /// Has the kernel ask again for an inode's attributes. It waits only briefly, since an earlier notification may be
    /// waiting for a folder that the caller's own request has locked.
    pub async fn expire_attributes(&self, inode: InodeId) {
        let _ = tokio::time::timeout(KERNEL_TICKS, self.unknown_among(vec![inode])).await;
    }

    pub fn invalidate_name(&self, parent: InodeId, name: &str) {
        let pending = self.pending_names.clone();
        let _ = self.queue.send(KernelInvalidation::Name { parent, name: name.to_owned(), pending });
    }

    /// Whether it may still trust a name that has been invalidated. Telling it takes the folder's lock, which a slow
    /// call can hold for seconds, and the names behind that one wait too.
    pub fn has_pending_names(&self) -> bool {
        Arc::strong_count(&self.pending_names) > 1
    }

    pub fn drop_name(&self, parent: InodeId, name: &str) {
        let _ = self.queue.send(KernelInvalidation::NameAndMounts { parent, name: name.to_owned() });
    }

    pub fn drop_pages(&self, inode: InodeId, bytes: Range<u64>) {
        let _ = self.queue.send(KernelInvalidation::Pages(inode, bytes));
    }

    pub fn drop_all_pages(&self, inode: InodeId) {
        self.drop_pages(inode, 0..0);
    }

    /// How long the kernel may trust an absence that holds until `expires`.
    pub fn negative_ttl(&self, expires: Timestamp) -> Duration {
        let ttl = if self.may_cache_absences { expires.since(Timestamp::now()) } else { Duration::ZERO };
        if !ttl.is_zero() {
            let mut end = self.absences_end.lock();
            *end = expires.plus(KERNEL_TICKS).max(*end);
        }
        ttl
    }

    /// For the end of the process. Returns once no notification is under way, and none will be.
    pub async fn stop(&self) {
        let (stop, stopped) = oneshot::channel();
        let _ = self.queue.send(KernelInvalidation::Stop(stop));
        let _ = stopped.await;
    }

    /// Returns once the kernel has been told of every name that has been invalidated so far, or after a few seconds.
    pub async fn caught_up(&self) {
        let (barrier, passed) = oneshot::channel();
        let _ = self.queue.send(KernelInvalidation::Barrier(barrier));
        // Absences are not tracked by name, so they are waited out.
        let absences_last = self.absences_end.lock().since(Timestamp::now());
        let waiting = async {
            tokio::time::sleep(absences_last).await;
            passed.await
        };
        let _ = tokio::time::timeout(CATCH_UP_TIMEOUT, waiting).await;
    }
}
