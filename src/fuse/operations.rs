//! Turns each kernel request into a `vfs` call.
//!
//! `listxattr`, `setxattr`, `lseek` and `copy_file_range` are left out on purpose: the kernel then falls back or
//! refuses.

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, INodeNo, IoctlFlags, KernelConfig, LockOwner, OpenFlags,
    Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyIoctl, ReplyLock, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};

use super::buffers::RequestBuffers;
use super::dispatch::Dispatcher;
use super::locks::LockRequest;
use super::replies::{self, GENERATION, attributes, file_type, ttl};
use super::{caller, connection, unanswered};
use crate::backing::Registrations;
use crate::clock::Timestamp;
use crate::group::wire::{LAST_BYTE, LockFamily};
use crate::handover::records::ConnectionRecord;
use crate::namespace::{InodeId, Kind, MAX_NAME_BYTES};
use crate::runtime::on_own_thread;
use crate::store::Attributes;
use crate::user::SOCKET_ATTRIBUTE;
use crate::vfs::{
    Caller, FIRST_NAME_OFFSET, Found, HandleId, Lookup, NameAt, NewAttributes, NewName, OpenMode, RequestKind, Vfs,
    VfsError,
};
use crate::write::{IfTaken, NewContent};

/// A bucket has no size, and download tools check for free space.
const REPORTED_FREE_BYTES: u64 = 1 << 50;
const HASH_ATTRIBUTE: &str = "user.tierfs.blake3";
const TYPICAL_ENTRY_BYTES: usize = 40;
const TYPICAL_PLUS_ENTRY_BYTES: usize = 168;

pub struct Operations {
    pub vfs: Arc<Vfs>,
    pub mountpoint: PathBuf,
    pub dispatcher: Dispatcher,
    pub terms: ConnectionRecord,
    pub registrations: Arc<Registrations>,
    pub skips_opens: bool,
    /// The value of `SOCKET_ATTRIBUTE`, if other users may send commands.
    pub user_socket: Option<Vec<u8>>,
    pub buffers: Arc<RequestBuffers>,
}

/// A name that is not UTF-8 cannot be a key. The NUL makes it invalid as a name too.
fn text(name: &OsStr) -> String {
    name.to_str().unwrap_or("\0").to_owned()
}

fn caller_of(request: &Request) -> Caller {
    Caller {
        uid: request.uid().unwrap_or(u32::MAX),
        thread: request.pid(),
        request: unanswered::id_of(request),
        is_resent: unanswered::is_resent(request),
    }
}

/// What `mknod`, `mkdir` and `symlink` ask for.
struct Making<'a> {
    parent: INodeNo,
    name: &'a OsStr,
    kind: Kind,
    mode: u32,
    owner: Owner,
    /// A symlink's target, or the device number of any other special file.
    content: Option<Vec<u8>>,
}

impl Operations {
    fn serve<F>(&self, operation: RequestKind, request: &Request, work: impl FnOnce(Arc<Vfs>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.dispatcher.serve(self.dispatcher.begin(operation, request), work);
    }

    fn serve_aside<F>(&self, operation: RequestKind, request: &Request, work: impl FnOnce(Arc<Vfs>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.dispatcher.serve_aside(self.dispatcher.begin(operation, request), work);
    }

    fn make(&self, request: &Request, making: Making<'_>, reply: ReplyEntry) {
        let Making { kind, mode, owner, content, .. } = making;
        let parent = InodeId(making.parent.0);
        let name = text(making.name);
        let caller = caller_of(request);
        self.serve(RequestKind::Change, request, |vfs| async move {
            let new = NewName {
                parent,
                name: &name,
                kind,
                mode,
                uid: owner.uid,
                gid: owner.gid,
                content: content.as_deref().map_or(NewContent::Empty, NewContent::Bytes),
                if_taken: IfTaken::Fail,
            };
            let receipt = vfs.changes.receipt(caller);
            let mut made = vfs.changes.create(new, caller, &receipt).await;
            if let (Ok(found), Kind::File, None) = (&made, kind, &content) {
                // Nothing will open and close it, and it is the close that queues a file.
                let empty = NewAttributes { size: Some(0), ..NewAttributes::default() };
                made = vfs.changes.set_attributes(found.stat.inode, None, empty, caller).await.and(made);
            }
            replies::entry(reply, made.map(Lookup::Found));
        });
    }

    fn remove(&self, request: &Request, parent: INodeNo, name: &OsStr, is_folder: bool, reply: ReplyEmpty) {
        let name = text(name);
        let caller = caller_of(request);
        self.serve(RequestKind::Change, request, |vfs| async move {
            let at = NameAt { parent: InodeId(parent.0), name: &name };
            let receipt = vfs.changes.receipt(caller);
            replies::done(reply, vfs.changes.remove(at, is_folder, caller, &receipt).await);
        });
    }
}

impl Filesystem for Operations {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        connection::apply_terms(&self.terms, config)
    }

    fn destroy(&self) {
        // If it is still mounted, its connection was aborted, and files may be half written.
        if super::table::mounted_at(&self.mountpoint).is_none() {
            let _in_runtime = self.dispatcher.enter_runtime();
            self.vfs.retries.release_all();
            self.vfs.files.release_closed();
        }
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), Errno> {
        self.dispatcher.interrupts.record_signal(request);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = text(name);
        let caller = caller_of(request);
        self.serve(RequestKind::Lookup, request, |vfs| async move {
            replies::entry(
                reply,
                vfs.tree.lookup(InodeId(parent.0), &name, caller, || caller::is_creating(caller.thread)).await,
            )
        });
    }

    fn forget(&self, request: &Request, ino: INodeNo, lookups: u64) {
        self.dispatcher.unanswered.record_arrival(request);
        self.vfs.tree.forget(InodeId(ino.0), lookups);
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.serve(
            RequestKind::Stat,
            request,
            |vfs| async move { replies::stat(reply, vfs.tree.stat(InodeId(ino.0))) },
        );
    }

    fn setattr(
        &self,
        request: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        handle: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _flags: Option<BsdFileFlags>,
        kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let now = Timestamp::now();
        let timestamp = |time| match time {
            TimeOrNow::SpecificTime(time) => time.into(),
            TimeOrNow::Now => now,
        };
        let handle = handle.map(|handle| HandleId(handle.0));
        let stored = Attributes { mode, uid, gid, mtime: mtime.map(timestamp) };
        let new = NewAttributes { size, atime: atime.map(timestamp), stored };
        let caller = caller_of(request);
        self.serve(RequestKind::Change, request, |vfs| async move {
            let id = InodeId(ino.0);
            if kill_suid_gid && let Err(error) = vfs.changes.drop_privileges(id, caller).await {
                return reply.error(error.into());
            }
            replies::stat(reply, vfs.changes.set_attributes(id, handle, new, caller).await);
        });
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        self.serve(RequestKind::Read, request, |vfs| async move {
            match vfs.files.read_link(InodeId(ino.0)).await {
                Ok(target) => reply.data(&target),
                Err(error) => reply.error(error.into()),
            }
        });
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        device: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let content = (mode & libc::S_IFMT != libc::S_IFREG).then(|| device.to_le_bytes().to_vec());
        self.make(request, Making { parent, name, kind: Kind::File, mode, owner, content }, reply);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make(request, Making { parent, name, kind: Kind::Folder, mode, owner, content: None }, reply);
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let content = Some(target.as_os_str().as_bytes().to_vec());
        self.make(request, Making { parent, name, kind: Kind::Symlink, mode: 0o777, owner, content }, reply);
    }

    fn link(&self, request: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = text(name);
        let caller = caller_of(request);
        self.serve_aside(RequestKind::Change, request, |vfs| async move {
            let to = NameAt { parent: InodeId(parent.0), name: &name };
            let receipt = vfs.changes.receipt(caller);
            replies::entry(reply, vfs.changes.link(InodeId(ino.0), to, caller, &receipt).await.map(Lookup::Found));
        });
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, false, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, true, reply);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(Errno::EINVAL);
        }
        let name = text(name);
        let new_name = text(new_name);
        let caller = caller_of(request);
        self.serve_aside(RequestKind::Change, request, |vfs| async move {
            let from = NameAt { parent: InodeId(parent.0), name: &name };
            let to = NameAt { parent: InodeId(new_parent.0), name: &new_name };
            let receipt = vfs.changes.receipt(caller);
            replies::done(reply, vfs.changes.rename(from, to, flags.is_empty(), caller, &receipt).await);
        });
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        if self.skips_opens {
            // The kernel takes this as success, and never asks again.
            return reply.error(Errno::ENOSYS);
        }
        let mode = OpenMode(flags.0);
        let caller = caller_of(request);
        if let Some(opened) = self.vfs.files.opened_already(caller) {
            return replies::opened(reply, &opened, mode);
        }
        let registrations = self.registrations.clone();
        let open = |vfs: Arc<Vfs>| async move {
            // At the open, because passthrough writes are never seen.
            if mode.writes()
                && caller.uid != 0
                && let Err(error) = vfs.changes.drop_privileges(InodeId(ino.0), caller).await
            {
                return reply.error(error.into());
            }
            match vfs.open(InodeId(ino.0), mode, caller, &registrations).await {
                Ok(opened) => replies::opened(reply, &opened, mode),
                Err(error) => reply.error(error.into()),
            }
        };
        if mode.writes() {
            self.dispatcher.serve_aside(self.dispatcher.begin(RequestKind::Open, request).uninterruptible(), open)
        } else {
            self.serve(RequestKind::Open, request, open)
        }
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        permissions: u32,
        _: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let parent = InodeId(parent.0);
        let name = text(name);
        let caller = caller_of(request);
        // A file that is created read-only still has to be closed by a writer to be queued.
        let mode = OpenMode(flags & !libc::O_ACCMODE | libc::O_RDWR);
        if let Some(opened) = self.vfs.files.opened_already(caller)
            && let Ok(stat) = self.vfs.tree.stat(opened.inode)
        {
            return replies::created(reply, &Found { stat, name_valid_for: Duration::ZERO }, &opened, mode);
        }
        let registrations = self.registrations.clone();
        self.dispatcher.serve(self.dispatcher.begin(RequestKind::Open, request).uninterruptible(), |vfs| async move {
            let new = NewName {
                parent,
                name: &name,
                kind: Kind::File,
                mode: permissions,
                uid: owner.uid,
                gid: owner.gid,
                content: NewContent::Empty,
                if_taken: OpenMode(flags).if_taken(),
            };
            let receipt = vfs.changes.receipt(caller);
            let found = match vfs.changes.create(new, caller, &receipt).await {
                Ok(found) => found,
                // The kernel went by an absence that has ended since. On ESTALE it looks again.
                Err(error) if error.is_name_taken() && flags & libc::O_EXCL == 0 => {
                    vfs.retries.open_before_retry(NameAt { parent, name: &name }, OpenMode(flags), caller).await;
                    return reply.error(VfsError::Stale.into());
                }
                Err(error) => return reply.error(error.into()),
            };
            match vfs.files.open(found.stat.inode, mode, caller, &registrations).await {
                Ok(opened) => replies::created(reply, &found, &opened, mode),
                Err(error) => {
                    vfs.tree.forget(found.stat.inode, 1);
                    reply.error(error.into());
                }
            }
        });
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let range = offset..offset.saturating_add(size.into());
        let caller = caller_of(request);
        let is_unopened = self.skips_opens;
        self.serve(RequestKind::Read, request, |vfs| async move {
            let read = if is_unopened {
                vfs.unopened.read(InodeId(ino.0), range, caller).await
            } else {
                vfs.files.read(HandleId(handle.0), range).await
            };
            match read {
                Ok(pieces) => reply.data_vectored(&pieces.iter().map(|piece| IoSlice::new(piece)).collect::<Vec<_>>()),
                Err(error) => reply.error(error.into()),
            }
        });
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let length = bytes.len() as u32;
        let ticket = self.dispatcher.begin(RequestKind::Write, request);
        if self.vfs.files.is_deferred(HandleId(handle.0)) {
            let bytes = bytes.to_vec();
            let caller = caller_of(request);
            return self.dispatcher.serve_aside(ticket.uninterruptible(), |vfs| async move {
                match vfs
                    .write_first(InodeId(ino.0), HandleId(handle.0), OpenMode(flags.0), offset, &bytes, caller)
                    .await
                {
                    Ok(()) => reply.written(length),
                    Err(error) => reply.error(error.into()),
                }
            });
        }
        let write = || {
            self.vfs.locks.check(InodeId(ino.0), HandleId(handle.0))?;
            on_own_thread(|io| self.vfs.files.write(io, HandleId(handle.0), offset, bytes))
        };
        match catch_unwind(AssertUnwindSafe(write)) {
            Ok(Ok(false)) => reply.written(length),
            Ok(Ok(true)) => self.serve_aside(RequestKind::Sync, request, |vfs| async move {
                match vfs.files.fsync(InodeId(ino.0)).await {
                    Ok(()) => reply.written(length),
                    Err(error) => reply.error(error.into()),
                }
            }),
            Ok(Err(error)) => reply.error(error.into()),
            Err(_) => reply.error(Errno::EIO),
        }
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let range = offset..offset.saturating_add(length);
        let caller = caller_of(request);
        self.serve(RequestKind::Write, request, |vfs| async move {
            replies::done(reply, vfs.files.allocate(HandleId(handle.0), range, mode as u32, caller).await)
        });
    }

    fn flush(&self, request: &Request, ino: INodeNo, handle: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        if self.skips_opens {
            return reply.error(Errno::ENOSYS);
        }
        let thread = request.pid();
        self.serve(RequestKind::Close, request, |vfs| async move {
            let handle = HandleId(handle.0);
            // Whoever gets the lock next must see the file, so its close comes first.
            let closed = vfs.files.flush(handle, thread, |name| caller::may_have_open(thread, name)).await;
            let unlocked = vfs.locks.flush(InodeId(ino.0), handle, owner.0).await;
            replies::done(reply, closed.and(unlocked))
        });
    }

    fn release(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(RequestKind::Close, request, |vfs| async move {
            vfs.release(InodeId(ino.0), HandleId(handle.0));
            reply.ok();
        });
    }

    fn fsync(&self, request: &Request, ino: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        self.serve_aside(RequestKind::Sync, request, |vfs| async move {
            if let Err(error) = vfs.locks.check(InodeId(ino.0), HandleId(handle.0)) {
                return reply.error(error.into());
            }
            replies::done(reply, vfs.files.fsync(InodeId(ino.0)).await)
        });
    }

    fn getlk(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        reply: ReplyLock,
    ) {
        let lock = LockRequest { ino, handle, owner, pid, family: LockFamily::Fcntl, first, last, kind };
        lock.test(&self.dispatcher, request, reply);
    }

    fn setlk(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let lock = LockRequest { ino, handle, owner, pid, family: LockFamily::Fcntl, first, last, kind };
        lock.set(&self.dispatcher, request, waits, reply);
    }

    fn flock(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let lock = LockRequest { ino, handle, owner, pid, family: LockFamily::Flock, first: 0, last: LAST_BYTE, kind };
        lock.set(&self.dispatcher, request, waits, reply);
    }

    fn opendir(&self, request: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        match self.vfs.folders.open(InodeId(ino.0), caller_of(request)) {
            Ok(handle) => reply.opened(FileHandle(handle.0), FopenFlags::empty()),
            Err(error) => reply.error(error.into()),
        }
    }

    fn readdir(&self, request: &Request, _: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let limit = 1 + reply.remaining_capacity() / TYPICAL_ENTRY_BYTES;
        let caller = caller_of(request);
        self.serve(RequestKind::List, request, |vfs| async move {
            let batch = match vfs.folders.read(HandleId(handle.0), offset, limit, false, caller).await {
                Ok(batch) => batch,
                Err(error) => return reply.error(error.into()),
            };
            for ((stat, name), next) in vfs.folders.dots(&batch).iter().zip([".", ".."]).zip(1..).skip(offset as usize)
            {
                let _ = reply.add(INodeNo(stat.inode.0), next, file_type(stat.type_bits), name);
            }
            for (entry, next) in batch.entries.iter().zip(offset.max(FIRST_NAME_OFFSET) + 1..) {
                let is_full =
                    reply.add(INodeNo(entry.info.inode.0), next, file_type(entry.info.type_bits()), &entry.name);
                if is_full {
                    break;
                }
            }
            reply.ok();
        });
    }

    fn readdirplus(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let limit = 1 + reply.remaining_capacity() / TYPICAL_PLUS_ENTRY_BYTES;
        let caller = caller_of(request);
        self.serve(RequestKind::List, request, |vfs| async move {
            let batch = match vfs.folders.read(HandleId(handle.0), offset, limit, true, caller).await {
                Ok(batch) => batch,
                Err(error) => return reply.error(error.into()),
            };
            for ((stat, name), next) in vfs.folders.dots(&batch).iter().zip([".", ".."]).zip(1..).skip(offset as usize)
            {
                let _ = reply.add(INodeNo(stat.inode.0), next, name, &Duration::ZERO, &attributes(stat), GENERATION);
            }
            for (entry, next) in batch.entries.iter().zip(offset.max(FIRST_NAME_OFFSET) + 1..) {
                let Some(Found { stat, name_valid_for }) = vfs.folders.enter(&batch, entry).await else { continue };
                let inode = INodeNo(stat.inode.0);
                let attributes_ttl = ttl(stat.valid_for);
                let name_ttl = ttl(name_valid_for);
                let is_full = reply.add_with_ttls(
                    inode,
                    next,
                    &entry.name,
                    &attributes_ttl,
                    &name_ttl,
                    &attributes(&stat),
                    GENERATION,
                );
                if is_full {
                    vfs.tree.forget(stat.inode, 1);
                    break;
                }
            }
            reply.ok();
        });
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.vfs.folders.release(HandleId(handle.0));
        reply.ok();
    }

    fn fsyncdir(&self, request: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.serve_aside(RequestKind::Sync, request, |vfs| async move {
            replies::done(reply, vfs.folders.fsync(InodeId(ino.0)).await)
        });
    }

    /// It is not listed, or `cp -a` would put a digest on a copy that may then change.
    fn getxattr(&self, request: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        const HEX_DIGITS: u32 = 2 * blake3::OUT_LEN as u32;
        if let Some(address) = self.user_socket.as_ref().filter(|_| name == SOCKET_ATTRIBUTE) {
            return match size as usize {
                0 => reply.size(address.len() as u32),
                size if size < address.len() => reply.error(Errno::ERANGE),
                _ => reply.data(address),
            };
        }
        match size {
            // With this answer, `ls -l` stops asking about each file's ACL.
            _ if name != HASH_ATTRIBUTE => {
                reply.error(if name.as_bytes().starts_with(b"user.") { Errno::ENODATA } else { Errno::EOPNOTSUPP })
            }
            0 => reply.size(HEX_DIGITS),
            1..HEX_DIGITS => reply.error(Errno::ERANGE),
            _ => self.serve_aside(RequestKind::Stat, request, |vfs| async move {
                match vfs.files.hash(InodeId(ino.0)).await {
                    Ok(hash) => reply.data(hash.to_hex().as_bytes()),
                    Err(error) => reply.error(error.into()),
                }
            }),
        }
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        let block = 4096;
        let free = REPORTED_FREE_BYTES / u64::from(block);
        reply.statfs(free, free, free, free, free, block, MAX_NAME_BYTES as u32, block);
        self.buffers.report_and_wait(request);
    }

    /// Python asks every file that it opens whether it is a terminal, so this must be quick.
    fn ioctl(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        _: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        reply.error(Errno::ENOTTY);
    }
}
