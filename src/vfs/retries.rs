//! Makes the kernel's retry of an open for writing succeed, in a cache group.
//!
//! An open fails with ESTALE if its name has got another inode since the lookup. The kernel then looks the name up and
//! opens it again, but only once. A lock file that programs on several nodes keep opening changes so often that the
//! retry would sometimes fail too. So before it answers ESTALE, the daemon opens the file itself, with as many attempts
//! as that takes. A name that is open for writing here keeps its inode, and the retry finds that one.
//!
//! The kernel has yet to check the caller's permissions then, so the daemon's open must be harmless without a retry.

use std::sync::Arc;
use std::time::Duration;

use super::file_handle::NO_REQUEST;
use super::files::{MAX_CONTENDED_FILE_BYTES, OpenFiles, OpenMode};
use super::handles::HandleId;
use super::tree::{Lookup, MountTree};
use super::{Caller, NameAt, Result, Stat, VfsError};
use crate::backing::NoPassthrough;
use crate::namespace::{InodeId, Kind};
use crate::runtime;
use crate::sync::Mutex;

const MAX_ATTEMPTS: usize = 20;
/// No retry comes if the caller is killed, or lacks permission.
const RETRY_COMES_WITHIN: Duration = Duration::from_secs(1);

/// The daemon's own open. It counts as one lookup of the inode.
struct RetryHandle {
    inode: InodeId,
    id: HandleId,
    for_thread: u32,
}

/// The daemon does not know a caller's groups, so the group's bits and the others' must both allow it.
fn surely_may_write(uid: u32, file: &Stat) -> bool {
    let needed = if uid == file.uid { 0o600 } else { 0o066 };
    uid == 0 || file.permissions & needed == needed
}

pub struct OpenRetries {
    tree: Arc<MountTree>,
    files: Arc<OpenFiles>,
    handles: Mutex<Vec<RetryHandle>>,
}

impl OpenRetries {
    pub(super) fn new(tree: Arc<MountTree>, files: Arc<OpenFiles>) -> Arc<Self> {
        Arc::new(Self { tree, files, handles: Mutex::default() })
    }

    /// Call this before an open is answered with ESTALE. If it fails, the retry takes its chance.
    pub async fn open_before_retry(self: &Arc<Self>, at: NameAt<'_>, mode: OpenMode, caller: Caller) {
        if self.tree.node().group.is_none() || !mode.writes() {
            return;
        }
        for _ in 0..MAX_ATTEMPTS {
            let lookup = self.tree.lookup(at.parent, at.name, caller, || None);
            let Ok(Lookup::Found(found)) = Box::pin(lookup).await else { return };
            let inode = found.stat.inode;
            let outcome = Box::pin(self.open(&found.stat, mode, caller)).await;
            if let Ok(Some(id)) = outcome {
                return self.keep(RetryHandle { inode, id, for_thread: caller.thread });
            }
            self.tree.forget(inode, 1);
            if !matches!(outcome, Err(VfsError::Stale)) {
                return;
            }
        }
    }

    /// `None` for a file that is better left alone.
    async fn open(&self, file: &Stat, mode: OpenMode, caller: Caller) -> Result<Option<HandleId>> {
        if file.kind != Kind::File || file.is_special() || file.size > MAX_CONTENDED_FILE_BYTES {
            return Ok(None);
        }
        let inode = self.tree.inode(file.inode)?;
        self.tree.fill_placeholder(&inode, mode.need()).await?;
        let mut flags = libc::O_WRONLY;
        // With no object to start from, this open makes an empty file that competes with the other node's.
        if inode.is_placeholder() {
            if !surely_may_write(caller.uid, file) {
                return Ok(None);
            }
            flags |= mode.0 & libc::O_TRUNC;
        }
        let daemon = Caller { request: NO_REQUEST, is_resent: false, ..caller };
        Ok(Some(self.files.open(file.inode, OpenMode(flags), daemon, &NoPassthrough).await?.handle))
    }

    fn keep(self: &Arc<Self>, handle: RetryHandle) {
        let id = handle.id;
        self.handles.lock().push(handle);
        let retries = Arc::downgrade(self);
        runtime::spawn(async move {
            tokio::time::sleep(RETRY_COMES_WITHIN).await;
            if let Some(retries) = retries.upgrade() {
                retries.release_one(|handle| handle.id == id);
            }
        });
    }

    /// Call this once an open for writing has its own handle, so that the caller's close is the file's last.
    pub(super) fn release_for(&self, inode: InodeId, caller: Caller) {
        self.release_one(|handle| handle.inode == inode && handle.for_thread == caller.thread);
    }

    pub fn release_all(&self) {
        while self.release_one(|_| true) {}
    }

    fn release_one(&self, fits: impl Fn(&RetryHandle) -> bool) -> bool {
        let found = self.handles.lock().extract_if(.., |handle| fits(handle)).next();
        let Some(RetryHandle { inode, id, .. }) = found else { return false };
        self.files.release(id);
        self.tree.forget(inode, 1);
        true
    }
}
