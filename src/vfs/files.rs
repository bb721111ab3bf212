//! Opening files, and the calls on their handles.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::activity::Activity;
use super::file_handle::{FileHandle, ReadOutcome, Writing};
use super::handles::{HandleId, HandleTable};
use super::open_inode::{OpenInode, OpenInodes, PassthroughRules, WrongBacking};
use super::staging::{self, IfUnlinked};
use super::tree::MountTree;
use super::{Caller, Result, VfsError};
use crate::backing::{BackingFile, NoPassthrough, PassthroughOff, Registrar};
use crate::cache::{Admission, BlockIndex, file_hash};
use crate::counter::Counter;
use crate::datasets::Datasets;
use crate::handover::Record;
use crate::handover::records::FileHandleRecord;
use crate::namespace::{InodeId, Kind, Need, SourcePath};
use crate::read::{FetchOptions, OpenPurpose, Priority, ReadPattern};
use crate::runtime::{Blocking, Pool, crash_point};
use crate::sync::Mutex;
use crate::write::{IfTaken, WriteError, WriteMode};

const MAX_LINK_BYTES: u64 = 4096;
/// Larger files are not rewritten many times a second.
pub const MAX_CONTENDED_FILE_BYTES: u64 = 1 << 20;

/// `open(2)`'s flags.
#[derive(Clone, Copy)]
pub struct OpenMode(pub i32);

impl OpenMode {
    fn has(self, flag: i32) -> bool {
        self.0 & flag != 0
    }

    pub(super) fn need(self) -> Need {
        match (self.has(libc::O_TRUNC), self.writes()) {
            (true, _) => Need::Replace,
            (false, true) => Need::Change,
            (false, false) => Need::Read,
        }
    }

    fn syncs(self) -> bool {
        self.has(libc::O_SYNC | libc::O_DSYNC)
    }

    pub(super) fn write_mode(self) -> WriteMode {
        WriteMode { appends: self.has(libc::O_APPEND), truncates: self.has(libc::O_TRUNC) }
    }

    pub fn if_taken(self) -> IfTaken {
        match (self.has(libc::O_EXCL), self.has(libc::O_TRUNC)) {
            (true, _) => IfTaken::Fail,
            (false, true) => IfTaken::Truncate,
            (false, false) => IfTaken::Open,
        }
    }

    pub fn writes(self) -> bool {
        self.0 & libc::O_ACCMODE != libc::O_RDONLY || self.has(libc::O_TRUNC)
    }
}

pub struct Opened {
    pub inode: InodeId,
    pub handle: HandleId,
    /// With one, the kernel reads and writes that file by itself.
    pub backing: Option<Arc<BackingFile>>,
    /// Reads and writes must come to the daemon, although the inode has a backing file.
    pub is_direct: bool,
    pub keeps_pages: bool,
}

/// How the data of one open travels.
#[derive(Default)]
struct DataRoute {
    backing: Option<Arc<BackingFile>>,
    is_direct: bool,
}

#[derive(Default)]
pub struct OpenStats {
    pub passthrough_opens: Counter,
    pub daemon_opens: Counter,
}

/// The open files of a mount.
pub struct OpenFiles {
    tree: Arc<MountTree>,
    activity: Arc<Activity>,
    datasets: Arc<Datasets>,
    handles: HandleTable<FileHandle>,
    inodes: Arc<OpenInodes>,
    /// Known once the kernel has been asked. An error says why there is none.
    passthrough: OnceLock<std::result::Result<(), PassthroughOff>>,
    stats: OpenStats,
}

impl OpenFiles {
    pub(super) fn new(tree: Arc<MountTree>, activity: Arc<Activity>, datasets: Arc<Datasets>) -> Self {
        Self {
            handles: HandleTable::new(&tree.node().handover),
            tree,
            activity,
            datasets,
            inodes: Arc::default(),
            passthrough: OnceLock::new(),
            stats: OpenStats::default(),
        }
    }

    /// Only the first call counts.
    pub fn set_passthrough(&self, support: std::result::Result<(), PassthroughOff>) {
        let _ = self.passthrough.set(support);
    }

    pub fn passthrough_off(&self) -> Option<&PassthroughOff> {
        self.passthrough.get()?.as_ref().err()
    }

    fn has_passthrough(&self) -> bool {
        matches!(self.passthrough.get(), Some(Ok(())))
    }

    pub fn count(&self) -> usize {
        self.handles.count()
    }

    /// Where the open files are. One that has been unlinked is nowhere.
    pub fn paths(&self) -> Vec<SourcePath> {
        let handles = self.handles.ids().into_iter().filter_map(|id| self.handles.get(id).ok());
        handles.filter_map(|handle| handle.open.inode.path()).collect()
    }

    pub fn stats(&self) -> &OpenStats {
        &self.stats
    }

    pub(super) fn open_inode(&self, id: InodeId) -> Option<Arc<OpenInode>> {
        self.inodes.get(id)
    }

    fn new_handle(&self, id: InodeId, opener: Caller) -> Result<FileHandle> {
        let inode = self.tree.inode(id)?;
        let volume = self.tree.volume_of(&inode)?;
        Ok(FileHandle::new(self.inodes.join(inode, volume), opener))
    }

    pub async fn open(&self, id: InodeId, mode: OpenMode, caller: Caller, registrar: &dyn Registrar) -> Result<Opened> {
        let mut handle = self.new_handle(id, caller)?;
        self.tree.check_name(&handle.open.inode).await?;
        self.tree.fill_placeholder(&handle.open.inode, mode.need()).await?;
        let route = if mode.writes() && Box::pin(self.defers_staging(&handle.open, mode)).await? {
            DataRoute::default()
        } else if mode.writes() {
            self.open_for_writing(&handle, mode, caller, registrar).await?
        } else {
            self.prepare_reading(&handle.open).await?;
            refuse_if_replaced(&handle.open)?;
            self.route_for_reading(&handle.open, caller, registrar).await?
        };
        let DataRoute { backing, is_direct } = route;
        let keeps_pages = self.record_open(&handle, mode, caller, backing.is_some());
        handle.is_direct = is_direct;
        let backing_id = backing.as_deref().map(BackingFile::id);
        let handle = self.handles.insert(|id| handle.keep(id, backing_id, &self.tree.node().handover));
        crash_point("opened");
        Ok(Opened { inode: id, handle, backing, is_direct, keeps_pages })
    }

    /// What an earlier daemon has opened for the same request.
    pub fn opened_already(&self, caller: Caller) -> Option<Opened> {
        let id = self.handles.opened_already(caller)?;
        let handle = self.handles.get(id).ok()?;
        let FileHandle { open, is_direct, .. } = &*handle;
        Some(Opened {
            inode: open.inode.id,
            handle: id,
            backing: open.backing(),
            is_direct: *is_direct,
            keeps_pages: false,
        })
    }

    /// Opens a handle of an earlier daemon again, under its old id and on its old data path.
    pub(super) fn reopen(
        &self,
        io: &Blocking,
        kept: &FileHandleRecord,
        record: Record,
        backings: &BTreeMap<u32, Arc<BackingFile>>,
    ) -> Result<(HandleId, Arc<OpenInode>)> {
        let opener = Caller { thread: kept.thread, request: kept.request, ..Caller::default() };
        let mut handle = self.new_handle(InodeId(kept.inode), opener)?;
        let open = Arc::clone(&handle.open);
        // A close that was cut short may have let go of the backing file, and may have closed the staged one. Only the
        // rest is left to do.
        let is_released = FileHandle::is_released(kept, &record);
        if !is_released {
            let backing = kept.backing.map(|id| backings.get(&id).cloned().ok_or(VfsError::BadHandle)).transpose()?;
            open.inherit_data_path(io, backing);
        }
        if let Some(writing) = kept.writing {
            let files = &open.volume.writer()?.files;
            if !is_released || files.counts_as_open(&open.inode) {
                let reopened = files.reopen(io, &open.inode, writing)?;
                handle.writing = Writing { handle: reopened, syncs_each_write: writing.syncs_each_write }.into();
            }
        }
        handle.is_direct = kept.is_direct;
        handle.record = Mutex::new(record);
        self.handles.insert_inherited(HandleId(kept.id), kept.request, handle);
        Ok((HandleId(kept.id), open))
    }

    /// Closes what an earlier daemon has opened for a request that has failed after all.
    pub fn release_opened_by(&self, request: u64) {
        if let Some(handle) = self.handles.inherited_from(request) {
            self.release(handle);
        }
    }

    /// A handle for reading that the kernel has not asked for, and knows nothing of.
    pub(super) async fn open_unasked(&self, id: InodeId, caller: Caller) -> Result<FileHandle> {
        let handle = self.new_handle(id, caller)?;
        self.tree.fill_placeholder(&handle.open.inode, Need::Read).await?;
        self.prepare_reading(&handle.open).await?;
        self.route_for_reading(&handle.open, caller, &NoPassthrough).await?;
        self.record_open(&handle, OpenMode(libc::O_RDONLY), caller, false);
        Ok(handle)
    }

    /// Returns whether the kernel may keep the pages that it has of the file.
    fn record_open(&self, handle: &FileHandle, mode: OpenMode, caller: Caller, is_passthrough: bool) -> bool {
        let inode = &handle.open.inode;
        let opens = if is_passthrough { &self.stats.passthrough_opens } else { &self.stats.daemon_opens };
        opens.add(1);
        self.activity
            .record_use(inode, caller.uid, |recorder, used| recorder.record_open(used, mode.writes(), is_passthrough));
        self.datasets.record_use(inode, || self.tree.owner(caller).job);
        let mut state = inode.state();
        let becomes_stale = is_passthrough && mode.writes() && !std::mem::replace(&mut state.has_stale_pages, true);
        let drops_pages = !is_passthrough && std::mem::take(&mut state.has_stale_pages);
        drop(state);
        if becomes_stale {
            self.tree.volumes().inodes().save(inode.id);
        }
        !drops_pages && !self.activity.sees_every_read(caller.uid)
    }

    async fn prepare_reading(&self, open: &OpenInode) -> Result<()> {
        if open.inode.is_placeholder() {
            return Ok(());
        }
        open.volume.namespace.refresher.keep_fresh(&open.inode).await;
        while let Some(object) = open.inode.object() {
            let opened = open.open_object(object, OpenPurpose::Sample).await;
            match opened.prepare(self.has_passthrough()).await {
                Ok(()) => break,
                Err(error) => open.recover(&opened.file.object, error).await?,
            }
        }
        Ok(())
    }

    fn passthrough_rules<'a>(
        &self,
        caller: Caller,
        registrar: &'a dyn Registrar,
        needs_daemon: bool,
    ) -> PassthroughRules<'a> {
        let is_allowed = self.has_passthrough() && !needs_daemon && !self.activity.sees_every_read(caller.uid);
        // Without leases, a writer who came later could map a staged file unseen.
        let allows_staged = is_allowed && self.tree.node().write_back.staging().has_leases;
        PassthroughRules { registrar, allows_cached: is_allowed, allows_staged }
    }

    async fn route_for_reading(
        &self,
        open: &OpenInode,
        caller: Caller,
        registrar: &dyn Registrar,
    ) -> Result<DataRoute> {
        match open.choose_data_path(self.passthrough_rules(caller, registrar, false)).await {
            Ok(backing) => Ok(DataRoute { backing, is_direct: false }),
            // A writer is about to move to a new inode, which the lookup that follows finds.
            Err(WrongBacking) => Err(VfsError::Stale),
        }
    }

    /// Whether an open for writing can leave the object where it is, until something is written. Such a handle writes
    /// through the daemon, which would never see a first write on passthrough.
    async fn defers_staging(&self, open: &OpenInode, mode: OpenMode) -> Result<bool> {
        let inode = &open.inode;
        let Some(object) = inode.object().filter(|_| !mode.has(libc::O_TRUNC) && !inode.is_placeholder()) else {
            return Ok(false);
        };
        // Nodes take turns at such files, and only an open is tried again if another node has been quicker.
        if self.tree.node().group.is_some() && object.version.size <= MAX_CONTENDED_FILE_BYTES {
            return Ok(false);
        }
        if open.open_object(object, OpenPurpose::Other).await.file.entry.missing_blocks() == 0 {
            return Ok(false);
        }
        open.volume.writer()?.names.check_permission(inode).await?;
        let _change = self.tree.begin_change(inode, None)?;
        staging::check_name(open).await?;
        let through_daemon = self.passthrough_rules(Caller::default(), &NoPassthrough, true);
        Ok(matches!(open.choose_data_path(through_daemon).await, Ok(None)))
    }

    /// Whether a handle that the kernel writes through must have `begin_writing` first.
    pub fn is_deferred(&self, handle: HandleId) -> bool {
        self.handles.get(handle).is_ok_and(|handle| handle.writing.get().is_none())
    }

    /// Stages the file of a handle whose open has not done that. The kernel has checked that it may write.
    pub async fn begin_writing(&self, id: HandleId, mode: OpenMode, caller: Caller) -> Result<()> {
        let handle = self.handles.get(id)?;
        let open = &handle.open;
        let _only_opener = open.opening_for_write.lock().await;
        if handle.writing.get().is_some() {
            return Ok(());
        }
        let _change = self.tree.begin_change(&open.inode, None)?;
        // The pages of a mapping are written by no thread of the program.
        let owner = self.tree.owner(if caller.thread == 0 { handle.opener } else { caller });
        let opened = staging::open_staged(open, mode, &owner, IfUnlinked::Stage).await?;
        let syncs_each_write = mode.syncs() && mode.has(libc::O_DIRECT);
        let _ = handle.writing.set(Writing { handle: opened.handle, syncs_each_write });
        crash_point("first-write");
        handle.keep_again(id, &self.tree.node().handover);
        Ok(())
    }

    async fn open_for_writing(
        &self,
        handle: &FileHandle,
        mode: OpenMode,
        caller: Caller,
        registrar: &dyn Registrar,
    ) -> Result<DataRoute> {
        let open = &handle.open;
        let _only_opener = open.opening_for_write.lock().await;
        let writer = open.volume.writer()?;
        let _change = self.tree.begin_change(&open.inode, None)?;
        let mut opened = staging::open_staged(open, mode, &self.tree.owner(caller), IfUnlinked::Fail).await?;
        // Under passthrough, neither O_SYNC nor a failed write would reach the daemon.
        let needs_daemon = mode.syncs() || !opened.allows_passthrough;
        let choice = open.choose_data_path(self.passthrough_rules(caller, registrar, needs_daemon)).await;
        let is_passthrough = matches!(choice, Ok(Some(_)));
        if is_passthrough && !needs_daemon {
            Pool::Staging.run(|io| opened.handle.set_passthrough(io)).await;
        }
        let syncs_each_write = mode.syncs() && (is_passthrough || mode.has(libc::O_DIRECT));
        let _ = handle.writing.set(Writing { handle: opened.handle, syncs_each_write });
        let Ok(backing) = choice else {
            // An earlier daemon may have staged it for this very request.
            let from_queue = || writer.names.content_before_staging(&open.inode).filter(|_| caller.is_resent);
            let content_before = opened.content_before.or_else(from_queue).ok_or(WriteError::Busy)?;
            writer.names.move_to_new_inode(&open.inode, content_before).await?;
            return Err(VfsError::Stale);
        };
        Ok(DataRoute { is_direct: is_passthrough && needs_daemon, backing })
    }

    /// Less than `range` comes back only at the end of the file.
    pub async fn read(&self, handle: HandleId, range: Range<u64>) -> Result<Vec<Bytes>> {
        fail::fail_point!("read");
        self.read_through(&*self.handles.get(handle)?, range).await
    }

    pub(super) async fn read_through(&self, handle: &FileHandle, range: Range<u64>) -> Result<Vec<Bytes>> {
        let ReadOutcome { pieces, is_sequential } = handle.read(range, self.has_passthrough()).await?;
        let bytes = pieces.iter().map(|piece| piece.len() as u64).sum();
        self.activity.record_use(&handle.open.inode, handle.opener.uid, |recorder, used| {
            recorder.record_read(used, bytes, is_sequential)
        });
        Ok(pieces)
    }

    pub async fn read_link(&self, id: InodeId) -> Result<Vec<u8>> {
        self.read_start(id, MAX_LINK_BYTES).await
    }

    pub(super) async fn read_start(&self, id: InodeId, length: u64) -> Result<Vec<u8>> {
        let handle = self.new_handle(id, Caller::default())?;
        self.tree.fill_placeholder(&handle.open.inode, Need::Read).await?;
        Ok(handle.open.read(0..length, &ReadPattern::default()).await?.concat())
    }

    /// What `b3sum` would print. Whatever is not cached has to be downloaded for it.
    pub async fn hash(&self, id: InodeId) -> Result<blake3::Hash> {
        if self.tree.inode(id)?.kind != Kind::File {
            return Err(VfsError::NoAttribute);
        }
        let handle = self.new_handle(id, Caller::default())?;
        self.tree.fill_placeholder(&handle.open.inode, Need::Read).await?;
        let open = &handle.open;
        loop {
            if let Some(staged) = open.inode.staged() {
                let hash = |io: &Blocking| Ok(blake3::Hasher::new().update_reader(staged.open(io, false)?)?.finalize());
                return Pool::Staging.run(hash).await;
            }
            let Some(object) = open.inode.object() else { continue };
            let file = open.volume.reader.cached_object(object).await;
            let from_snapshot = |io: &Blocking| -> Option<Vec<_>> {
                (0..file.blocks()).map(|index| file.entry.expected_digest(io, BlockIndex(index)).ok()?).collect()
            };
            if let Some(digests) = Pool::Cache.run(from_snapshot).await {
                return Ok(file_hash(&digests));
            }
            match file.digests(&FetchOptions::new(Priority::ReadAhead, Admission::Demand)).await {
                Ok(digests) => return Ok(file_hash(&digests)),
                Err(error) => open.recover(&file.object, error).await?,
            }
        }
    }

    /// True if the handle is `O_SYNC`, and `fsync` must follow before the write is answered.
    pub fn write(&self, io: &Blocking, handle: HandleId, offset: u64, bytes: &[u8]) -> Result<bool> {
        let handle = self.handles.get(handle)?;
        let written = handle.write(io, offset, bytes);
        self.activity.record_use(&handle.open.inode, handle.opener.uid, |recorder, used| {
            recorder.record_write(used, offset, bytes.len() as u64)
        });
        written.map(|()| handle.writing.get().is_some_and(|writing| writing.syncs_each_write))
    }

    pub async fn allocate(&self, handle: HandleId, range: Range<u64>, mode: u32, caller: Caller) -> Result<()> {
        self.begin_writing(handle, OpenMode(libc::O_WRONLY), caller).await?;
        let handle = self.handles.get(handle)?;
        let flags = rustix::fs::FallocateFlags::from_bits_retain(mode);
        let allocate = |file: &File| Ok(rustix::fs::fallocate(file, flags, range.start, range.end - range.start)?);
        Pool::Staging.run(|io| handle.change(io, range.end, allocate)).await
    }

    /// Sets a file's size, through `handle` if there is one, and else through one of its own.
    pub(super) async fn truncate(
        &self,
        id: InodeId,
        handle: Option<HandleId>,
        size: u64,
        caller: Caller,
    ) -> Result<()> {
        let mode = OpenMode(libc::O_WRONLY | if size == 0 { libc::O_TRUNC } else { 0 });
        let handle = match handle {
            Some(handle) => {
                self.begin_writing(handle, mode, caller).await?;
                self.handles.get(handle)?
            }
            None => {
                let handle = self.new_handle(id, Caller::default())?;
                self.open_for_writing(&handle, mode, caller, &NoPassthrough).await?;
                Arc::new(handle)
            }
        };
        Pool::Staging.run(move |io| handle.change(io, size, |file| file.set_len(size))).await
    }

    /// For each `close`. `has_another` tells whether the thread may still have a descriptor of a file with the given
    /// name.
    pub async fn flush<F: Future<Output = bool>>(
        &self,
        handle: HandleId,
        thread: u32,
        has_another: impl FnOnce(String) -> F,
    ) -> Result<()> {
        self.handles.get(handle)?.flush(thread, has_another).await
    }

    pub async fn fsync(&self, id: InodeId) -> Result<()> {
        let inode = self.tree.inode(id)?;
        let volume = self.tree.volume_of(&inode)?;
        let Ok(writer) = volume.writer() else { return Ok(()) };
        Ok(writer.files.fsync(&inode).await?)
    }

    pub fn release(&self, handle: HandleId) {
        fail::fail_point!("release", |_| ());
        self.remove(handle);
    }

    fn remove(&self, handle: HandleId) {
        // A call that is under way may keep the handle beyond the kernel's release, which is then not sent again.
        if let Some(handle) = self.handles.remove(handle) {
            handle.mark_released();
        }
    }

    /// After an unmount, for which the kernel drops the releases that it has not delivered yet. Files may still be open
    /// then: `umount --lazy --force` looks the same from here.
    pub fn release_closed(&self) {
        let seems_closed =
            |handle: Arc<FileHandle>| handle.writing.get().is_some_and(|writing| writing.handle.seems_closed());
        // All are judged before any is released: a release writes to the journal, and a close is recent only for a moment.
        let mut closed = self.handles.ids();
        closed.retain(|id| self.handles.get(*id).is_ok_and(seems_closed));
        for id in closed {
            self.remove(id);
        }
    }
}

/// The kernel is told in the background that a name has a new inode, so an open can still come for the old one. Unless
/// all of that version is cached, its reads would fail. ESTALE makes the kernel look the name up again instead.
fn refuse_if_replaced(open: &OpenInode) -> Result<()> {
    let is_replaced = open.inode.state().is_replaced;
    let lacks_blocks =
        || open.inode.staged().is_none() && open.last_object().is_some_and(|open| open.file.entry.missing_blocks() > 0);
    if is_replaced && lacks_blocks() { Err(VfsError::Stale) } else { Ok(()) }
}
