//! The kernel's requests about file locks.

use fuser::{Errno, FileHandle, INodeNo, LockOwner, ReplyEmpty, ReplyLock, Request};

use super::dispatch::Dispatcher;
use super::replies;
use crate::group::wire::{FileLock, LockFamily};
use crate::namespace::InodeId;
use crate::vfs::{HandleId, LockHolder, RequestKind};

pub struct LockRequest {
    pub ino: INodeNo,
    pub handle: FileHandle,
    pub owner: LockOwner,
    pub pid: u32,
    pub family: LockFamily,
    pub first: u64,
    pub last: u64,
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub kind: i32,
}

impl LockRequest {
    fn holder(&self) -> LockHolder {
        LockHolder { inode: InodeId(self.ino.0), handle: HandleId(self.handle.0), owner: self.owner.0, pid: self.pid }
    }

    fn lock(&self) -> FileLock {
        FileLock { family: self.family, first: self.first, last: self.last, is_exclusive: self.kind == libc::F_WRLCK }
    }

    pub fn test(self, dispatcher: &Dispatcher, request: &Request, reply: ReplyLock) {
        dispatcher.serve(dispatcher.begin(RequestKind::Lock, request), |vfs| async move {
            match vfs.locks.test(self.holder(), self.lock()).await {
                Ok(Some(conflict)) => {
                    let kind = if conflict.lock.is_exclusive { libc::F_WRLCK } else { libc::F_RDLCK };
                    reply.locked(conflict.lock.first, conflict.lock.last, kind, conflict.pid.unwrap_or(0));
                }
                Ok(None) => reply.locked(self.first, self.last, libc::F_UNLCK, 0),
                Err(error) => reply.error(error.into()),
            }
        });
    }

    pub fn set(self, dispatcher: &Dispatcher, request: &Request, waits: bool, reply: ReplyEmpty) {
        let ticket = dispatcher.begin(RequestKind::Lock, request);
        let (holder, lock) = (self.holder(), self.lock());
        if self.kind == libc::F_UNLCK {
            return dispatcher
                .serve(ticket, |vfs| async move { replies::done(reply, vfs.locks.unlock(holder, lock).await) });
        }
        if !waits {
            return dispatcher
                .serve(ticket, |vfs| async move { replies::done(reply, vfs.locks.lock(holder, lock, false).await) });
        }
        dispatcher.serve(ticket.uninterruptible(), |vfs| {
            let locking = async move { vfs.locks.lock(holder, lock, true).await };
            let locking = dispatcher.interrupts.unless_signalled(request.request_id(), locking);
            async move {
                match locking.await {
                    Some(outcome) => replies::done(reply, outcome),
                    // The kernel starts the call again if the signal's handler asks for that.
                    None => reply.error(Errno::EINTR),
                }
            }
        });
    }
}
