//! Makes the kernel's retry of an open for writing succeed, in a cache group.
//!
//! An open fails with ESTALE if its name has got another inode since the lookup. The kernel then looks the name up and
//! opens it again, but only once. A lock file that programs on several nodes keep opening changes so often that the
//! retry would sometimes fail too. So before it answers ESTALE, the daemon opens the file itself, with as many attempts
//! as that takes. A name that is open for writing here keeps its inode, and the retry finds that one.
//!
//! The daemon's open changes no byte, because the kernel has yet to check the caller's permissions.

use std::sync::Arc;
use std::time::Duration;

use super::files::{OpenFiles, OpenMode};
use super::handles::HandleId;
use super::tree::{Lookup, MountTree};
use super::{Caller, NameAt, Result, VfsError};
use crate::backing::NoPassthrough;
use crate::namespace::{InodeId, Kind};
use crate::runtime;
use crate::sync::Mutex;

const MAX_ATTEMPTS: usize = 20;
/// Opening a file without truncating it downloads it. Larger ones are not rewritten many times a second.
const MAX_FILE_BYTES: u64 = 1 << 20;
/// No retry comes if the caller is killed, or lacks permission.
const RETRY_COMES_WITHIN: Duration = Duration::from_secs(1);

/// The daemon's own open, with the lookup that it has counted.
struct HeldFile {
    inode: InodeId,
    handle: HandleId,
    for_thread: u32,
}

pub struct OpenRetries {
    tree: Arc<MountTree>,
    files: Arc<OpenFiles>,
    held: Mutex<Vec<HeldFile>>,
}

impl OpenRetries {
    pub(super) fn new(tree: Arc<MountTree>, files: Arc<OpenFiles>) -> Arc<Self> {
        Arc::new(Self { tree, files, held: Mutex::default() })
    }

    /// Call this before an open for writing is answered with ESTALE. If it fails, the retry takes its chance.
    pub async fn prepare(self: &Arc<Self>, at: NameAt<'_>, caller: Caller) {
        if self.tree.node().group.is_none() {
            return;
        }
        for _ in 0..MAX_ATTEMPTS {
            if !matches!(Box::pin(self.hold(at, caller)).await, Err(VfsError::Stale)) {
                return;
            }
        }
    }

    async fn hold(self: &Arc<Self>, at: NameAt<'_>, caller: Caller) -> Result<()> {
        let Lookup::Found(found) = self.tree.lookup(at.parent, at.name, caller, || None).await? else { return Ok(()) };
        let inode = found.stat.inode;
        if found.stat.kind != Kind::File || found.stat.size > MAX_FILE_BYTES {
            self.tree.forget(inode, 1);
            return Ok(());
        }
        // With the request's id, the next daemon would take this open for the answer to that request.
        let daemon = Caller { request: 0, is_resent: false, ..caller };
        let opened = self.files.open(inode, OpenMode(libc::O_WRONLY), daemon, &NoPassthrough).await;
        let handle = opened.inspect_err(|_| self.tree.forget(inode, 1))?.handle;
        self.files.disown(handle);
        self.held.lock().push(HeldFile { inode, handle, for_thread: caller.thread });
        runtime::crash_point("held-for-retry");
        let retries = Arc::downgrade(self);
        runtime::spawn(async move {
            tokio::time::sleep(RETRY_COMES_WITHIN).await;
            if let Some(retries) = retries.upgrade() {
                retries.release_one(|held| held.handle == handle);
            }
        });
        Ok(())
    }

    /// Call this once an open for writing has its handle, so that the caller's close is the file's last.
    pub(super) fn record_open(&self, inode: InodeId, caller: Caller) {
        self.release_one(|held| held.inode == inode && held.for_thread == caller.thread);
    }

    pub fn release_all(&self) {
        while self.release_one(|_| true) {}
    }

    fn release_one(&self, fits: impl Fn(&HeldFile) -> bool) -> bool {
        let found = self.held.lock().extract_if(.., |held| fits(held)).next();
        let Some(HeldFile { inode, handle, .. }) = found else { return false };
        self.files.release(handle);
        self.tree.forget(inode, 1);
        true
    }
}
