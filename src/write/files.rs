//! A written file's life on this node: staging, opening, closing, fsync and sealing.
//!
//! `Files::paths` and `Files::sealing` are each taken before the locks of the `SharedQueue`, and never under them.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::fs::{Timespec, Timestamps, UTIME_NOW, futimens};
use tokio::sync::RwLock;

use super::queue::{Fingerprint, Opening, Operation, Owner, Published, Queue, StagedState};
use super::shared_queue::SharedQueue;
use super::uploader::CUT_BY_FULL_DISK;
use super::waiter::{Closes, STUCK_TIMEOUT, Waiter, wait_for_closes};
use super::{Durability, Result, WriteError, intents};
use crate::cache::{Admission, Digest, Stamp, blocks_of};
use crate::clock::{Instant, Timestamp};
use crate::handover::records::WritingRecord;
use crate::namespace::{Inode, InodeContent, InodeId};
use crate::read::{FetchOptions, OpenObject, Priority, ReadPattern};
use crate::runtime::{Blocking, Pool, crash_point, in_destructor};
use crate::staging::{StagedFile, StagedId, stamp_of_open};
use crate::store::{Attributes, Object, Precondition, Urgency};
use crate::sync::{IoLock, Mutex};

const REMEMBERED_FSYNCS: u64 = 100_000;
const PROLONG_FLUSH_EVERY: Duration = Duration::from_millis(100);

/// How a program opens a file for writing.
#[derive(Clone, Copy)]
pub struct WriteMode {
    pub appends: bool,
    pub truncates: bool,
}

/// One open handle that can write. Dropping it closes it.
pub struct WriteHandle {
    /// `None` only while it is being dropped.
    file: Option<File>,
    staged: Arc<StagedFile>,
    files: Arc<Files>,
    is_log: bool,
    /// Its writes bypass the daemon.
    is_passthrough: bool,
    /// The file as it was at the latest `close`, of a duplicate or not.
    stamp_at_close: Mutex<Option<Stamp>>,
}

impl WriteHandle {
    pub fn set_passthrough(&mut self, io: &Blocking) {
        self.is_passthrough = true;
        self.files.queue.staging().add_unseen_writer(io, &self.staged);
    }

    pub fn is_log(&self) -> bool {
        self.is_log
    }

    pub fn is_passthrough(&self) -> bool {
        self.is_passthrough
    }

    pub fn is_only_writer(&self) -> bool {
        self.staged.writers.load(SeqCst) == 1
    }

    /// Whether its latest `close` can still be the last, with nothing written since.
    pub fn seems_closed(&self) -> bool {
        let may_be_last = |state: &StagedState| {
            state.closing_at.is_some() || state.confirm_close_by.is_some_and(|deadline| Instant::now() < deadline)
        };
        let stamp_at_close = *self.stamp_at_close.lock();
        let stamp = self.file.as_ref().and_then(|file| stamp_of_open(file).ok());
        stamp_at_close.is_some()
            && stamp == stamp_at_close
            && self.files.queue.read(|table| table.file(self.staged.id).is_some_and(may_be_last))
    }

    /// Changes the file, again if cached files had to be evicted for it first.
    pub fn change(&self, io: &Blocking, change: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
        let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        self.files.with_space(io, || change(file))
    }

    /// Keeps a file that lacks something its writer sent from replacing a good object.
    pub fn record_failed_write(&self, io: &Blocking, error: &io::Error) {
        let reason = format!("a write to it failed: {error}");
        self.files.queue.edit_blocking(io, |locked| locked.queue.staged().damaged(self.staged.id, reason));
    }

    /// Comes with every `close`, while the last one is reported only later. `is_last` says that no other
    /// descriptor of the file is left.
    pub async fn flush(&self, inode: &Inode, is_last: bool) -> Result<()> {
        let is_whole = Pool::Staging.run(|io| self.record_flush(io, is_last)).await?;
        // If the group cannot be told of the file, only the store can keep a commit marker from overtaking it.
        let is_announced = self.announce_close(inode).await;
        if is_whole && (self.files.queue.services.settings.close == Durability::Store || !is_announced) {
            self.files.make_durable(inode, Durability::Store).await?;
        }
        Ok(())
    }

    /// A silent peer can delay this beyond the close's deadline, so that is extended until the group has been told.
    async fn announce_close(&self, inode: &Inode) -> bool {
        let mut telling = pin!(self.files.tell_group(inode));
        loop {
            match tokio::time::timeout(PROLONG_FLUSH_EVERY, &mut telling).await {
                Ok(is_announced) => return is_announced,
                Err(_) => self.files.queue.edit(|locked| locked.queue.staged().prolong_flush(self.staged.id)).await,
            }
        }
    }

    /// Returns whether the file could be published as it is.
    fn record_flush(&self, io: &Blocking, is_last: bool) -> Result<bool> {
        let id = self.staged.id;
        self.files.check_for_cut(io, &self.staged);
        let stamp = self.staged.stamp(io)?;
        let is_whole = self.files.queue.edit_blocking(io, |locked| {
            let table = locked.queue.table();
            let Some(key) = locked.queue.current_of(id).and_then(|change| table.key(&table[change].key)) else {
                return false;
            };
            // A shell closes a duplicate before anything is written. That must not empty the object.
            let is_premature = key.base != Precondition::Nothing && stamp.size == 0 && !is_last;
            locked.queue.staged().flush(id, stamp, is_last);
            !is_premature
        });
        *self.stamp_at_close.lock() = is_whole.then_some(stamp);
        Ok(is_whole)
    }

    fn close(&mut self, io: &Blocking) {
        // The descriptor goes first, or it would look like a mapping to whoever asks for a lease.
        self.file = None;
        let queue = &self.files.queue;
        let staged = &self.staged;
        self.files.check_for_cut(io, staged);
        if self.is_passthrough {
            queue.staging().remove_unseen_writer(io, staged);
        }
        // No other handle opens or closes during the step, so if this is the last one, the stamp is final.
        let step = queue.begin_step(io);
        let stamp = staged.stamp(io).ok();
        step.edit(|locked| {
            let was_last = staged.writers.fetch_sub(1, SeqCst) == 1;
            let rewriters = u32::from(!self.is_log);
            let only_logs = staged.rewriters.fetch_sub(rewriters, SeqCst) == rewriters;
            if was_last {
                locked.queue.staged().close(staged.id, stamp);
            } else if only_logs {
                locked.queue.staged().set_log(staged.id, true);
            }
        });
    }
}

impl Drop for WriteHandle {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            crash_point("closing");
        }
        in_destructor(|io| self.close(io));
        if !std::thread::panicking() {
            crash_point("closed");
        }
    }
}

/// The sync was never tried, so the file is as good as it was.
fn could_not_open(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

/// The files of one source that are being written, or wait to be uploaded.
pub struct Files {
    queue: Arc<SharedQueue>,
    /// Held exclusively while a folder moves, and shared by whatever turns an inode into a key.
    pub paths: RwLock<()>,
    /// Renaming one of these is as durable as an fsync. The inode knows it too, but only until the kernel forgets it.
    fsynced: moka::sync::Cache<InodeId, ()>,
    /// Held through a round of sealing, so that the last one at unmount outlasts one that is under way.
    sealing: IoLock,
}

impl Files {
    pub fn new(queue: Arc<SharedQueue>) -> Arc<Self> {
        let recent_first = moka::policy::EvictionPolicy::lru();
        let fsynced =
            moka::sync::Cache::builder().max_capacity(REMEMBERED_FSYNCS).eviction_policy(recent_first).build();
        Arc::new(Self { queue, paths: RwLock::new(()), fsynced, sealing: IoLock::default() })
    }

    /// Runs a write to the staging disk, again if cached files had to be evicted for it first.
    fn with_space<T>(&self, io: &Blocking, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        // A truncation frees space, and so does an eviction.
        self.queue.staging().watch_for_full_disk(io);
        match io.run(&write) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                self.queue.staging().watch_for_full_disk(io);
                self.queue.services.cache.maintenance.enforce_limits(io);
                write()
            }
            outcome => outcome,
        }
    }

    pub fn allows_passthrough(&self, io: &Blocking) -> bool {
        self.queue.staging().allows_passthrough(io)
    }

    /// A new, empty file that no change names yet.
    pub fn create(&self, io: &Blocking) -> io::Result<(Arc<StagedFile>, File)> {
        let staged = self.queue.staging().new_file();
        let file = self.with_space(io, || self.queue.staging().create(io, &staged))?;
        Ok((staged, file))
    }

    /// A new file with the bytes that a staged one has now. No change names it yet.
    pub fn duplicate(
        &self,
        io: &Blocking,
        original: &StagedFile,
        mtime: Option<Timestamp>,
    ) -> io::Result<(Arc<StagedFile>, u64)> {
        let (staged, file) = self.create(io)?;
        let copy = || {
            let mut file = &file;
            file.rewind()?;
            let size = io::copy(&mut original.open(io, false)?, &mut file)?;
            mtime.map_or(Ok(()), |time| file.set_modified(time.into()))?;
            Ok(size)
        };
        let size = self.with_space(io, copy).inspect_err(|_| staged.detach(io))?;
        Ok((staged, size))
    }

    /// Why a staged file may lack something that its writer sent, if it may.
    pub fn damage_of(&self, io: &Blocking, staged: &StagedFile) -> Option<String> {
        self.check_for_cut(io, staged);
        self.queue.read(|table| table.file(staged.id)?.damage.clone())
    }

    fn check_for_cut(&self, io: &Blocking, staged: &StagedFile) {
        self.queue.staging().watch_for_full_disk(io);
        if staged.may_be_cut.load(SeqCst) {
            self.queue.edit_blocking(io, |locked| locked.queue.staged().damaged(staged.id, CUT_BY_FULL_DISK.into()));
            staged.may_be_cut.store(false, SeqCst);
        }
    }

    /// Gives an inode that is in the store a staged file: with its bytes if `from` is given, and
    /// empty otherwise. The cached file itself is taken if it can be.
    pub async fn stage(
        &self,
        inode: &Arc<Inode>,
        object: Object,
        from: Option<&OpenObject>,
        owner: &Owner,
    ) -> Result<()> {
        let services = &self.queue.services;
        if services.cache.pins().is_linked(&object.address()) {
            return Err(WriteError::Exported);
        }
        services.backpressure.admit(&self.queue, owner, 1).await?;
        let info = inode.info();
        let attributes = info.attributes.unwrap_or_default();
        let modified = info.mtime();
        let (staged, copy_of) = match from {
            None => (Pool::Staging.run(|io| self.create(io)).await?.0, None),
            Some(from) => {
                let staged = self.queue.staging().new_file();
                let filled = self.fill(&staged, from).await;
                let finish = |io: &Blocking| {
                    let digests = filled.inspect_err(|_| staged.detach(io))?;
                    staged.open(io, false)?.set_modified(modified.into())?;
                    Result::Ok((digests, staged.stamp(io)?))
                };
                let (digests, stamp) = Pool::Staging.run(finish).await?;
                let attributes = Attributes { mtime: Some(modified), ..attributes };
                let published =
                    Published { file: staged.id, size: stamp.size, fingerprint: Fingerprint::of(&digests), attributes };
                (staged, Some((stamp, published)))
            }
        };
        let _paths_are_stable = self.paths.read().await;
        let has_name = self
            .queue
            .edit(|locked| {
                // A copy that has finished meanwhile may have changed the version.
                let version = inode.object().unwrap_or(object).version;
                let base = if inode.is_placeholder() { Precondition::Nothing } else { Precondition::Version(version) };
                inode.state().content = InodeContent::Staged(staged.clone());
                self.queue.records.record_change(inode);
                let Some(path) = inode.path().filter(|_| !inode.state().unlinked) else { return false };
                let change = self.queue.draft(&path.key(inode.kind), Operation::Upload(staged.id), owner, inode);
                locked.files.insert(staged.id, staged.clone());
                locked.queue.staged().stage(change, base, copy_of);
                self.queue.namespace.local.show(&path, inode.clone());
                true
            })
            .await;
        if !has_name {
            staged.remove_when_unused();
        }
        Ok(())
    }

    async fn fill(&self, staged: &StagedFile, from: &OpenObject) -> Result<Vec<Digest>> {
        let cache = &self.queue.services.cache;
        let staging = self.queue.staging();
        let size = from.file.size();
        let take_cached_file = |io: &Blocking| {
            let digests = from.file.entry.digests(io)?;
            cache.take_for_write(io, &from.file.entry, 1, &staged.path(), staging.folder.device).then_some(digests)
        };
        // A reader's passthrough would let a writer map the file, which only a lease can show.
        if staging.has_leases
            && size <= cache.unpinned_capacity().bytes
            && from.file.cache_whole(&FetchOptions::new(Priority::ReadAhead, Admission::Required)).await?
            && let Some(digests) = Pool::Cache.run(take_cached_file).await
        {
            return Ok(digests);
        }
        let file = Pool::Staging.run(|io| self.with_space(io, || staging.create(io, staged))).await?;
        let pattern = ReadPattern::default();
        let mut digests = Vec::new();
        for index in blocks_of(&(0..size)) {
            let bytes = from.read(index.bytes_in(size), &pattern).await?.concat();
            Pool::Staging.run(|io| self.with_space(io, || file.write_all_at(&bytes, index.start()))).await?;
            digests.push(Digest::of(&bytes, index, size));
        }
        Ok(digests)
    }

    /// A file that is saved over before it has been sent gets a new staged file, so that its upload
    /// can be finished, and so that a crash in the middle of the save does not lose both.
    fn replace_for_truncation(&self, io: &Blocking, inode: &Inode, owner: &Owner) -> io::Result<()> {
        let Some(old) = inode.staged() else { return Ok(()) };
        let has_space = || old.stamp(io).is_ok_and(|stamp| self.queue.staging().free_bytes(io) / 2 > stamp.size);
        let is_worth_keeping = self.queue.edit_blocking(io, |locked| locked.queue.staged().is_worth_keeping(old.id));
        if !is_worth_keeping || old.may_change(io) || !has_space() {
            return Ok(());
        }
        let (new, _) = self.create(io)?;
        let is_replaced = self.queue.edit_blocking(io, |locked| {
            let Some(current) = locked.queue.current_of(old.id) else { return false };
            let change = self.queue.draft(&locked.queue.table()[current].key, Operation::Upload(new.id), owner, inode);
            // Readers on passthrough are tied to the old file, and take it under the inode's lock.
            let mut state = inode.state();
            if old.backs_inode() {
                return false;
            }
            state.content = InodeContent::Staged(new.clone());
            self.queue.records.record_change(inode);
            locked.files.insert(new.id, new.clone());
            locked.queue.staged().stage(change, Precondition::Anything, None);
            true
        });
        if !is_replaced {
            new.detach(io);
        }
        Ok(())
    }

    /// Waits until the kernel has confirmed a close of the inode that is known to be the last. Call it before
    /// `open`: beside a handle that seems to be open, the new one's close could not be known as the last.
    /// Call it also before setting the file's time, which after a crash would look like a write since the close.
    pub async fn wait_for_closed_handle(&self, inode: &Inode) {
        let Some(staged) = inode.staged() else { return };
        wait_for_closes(&self.queue, Closes::KnownLast, |table| table.changes_of_file(staged.id).collect()).await;
    }

    /// `None` if the inode is not staged, or no longer. Opens of one inode must not overlap.
    pub fn open(
        self: &Arc<Self>,
        io: &Blocking,
        inode: &Inode,
        mode: WriteMode,
        owner: &Owner,
    ) -> Result<Option<WriteHandle>> {
        let logs = &self.queue.services.settings.logs;
        let is_log = mode.appends || inode.path().is_some_and(|path| logs.matches(&path.in_mount()));
        if mode.truncates {
            self.replace_for_truncation(io, inode, owner)?;
        }
        let opened = self.queue.edit_blocking(io, |locked| {
            let staged = inode.staged()?;
            staged.writers.fetch_add(1, SeqCst);
            let only_logs = staged.rewriters.fetch_add((!is_log).into(), SeqCst) == 0 && is_log;
            let was_sealed = locked.queue.table().file(staged.id).is_some_and(|file| file.is_sealed && !file.is_open);
            locked.queue.staged().open(staged.id, Opening { is_log: only_logs, truncates: mode.truncates }, owner);
            Some((staged, was_sealed))
        });
        let Some((staged, was_sealed)) = opened else { return Ok(None) };
        let mut handle = WriteHandle {
            file: None,
            staged,
            files: self.clone(),
            is_log,
            is_passthrough: false,
            stamp_at_close: Mutex::default(),
        };
        if was_sealed && !mode.appends {
            // Or a power cut could leave a record that calls a half-rewritten file whole.
            self.queue.save_durably_blocking(io)?;
        }
        let file = handle.staged.open(io, true)?;
        if mode.truncates {
            self.with_space(io, || truncate(&file))?;
        }
        handle.file = Some(file);
        Ok(Some(handle))
    }

    /// Whether the queue has yet to hear of the last close of an inode's file.
    pub fn counts_as_open(&self, inode: &Inode) -> bool {
        let Some(staged) = inode.staged() else { return false };
        self.queue.read(|table| table.file(staged.id).is_some_and(|state| state.is_open))
    }

    /// Opens again a handle that an earlier daemon of the mount had.
    pub fn reopen(self: &Arc<Self>, io: &Blocking, inode: &Inode, kept: WritingRecord) -> io::Result<WriteHandle> {
        let WritingRecord { is_log, is_passthrough, .. } = kept;
        let staged = inode.staged().ok_or(io::ErrorKind::NotFound)?;
        let file = staged.open(io, true)?;
        let stamp_at_close = self.queue.edit_blocking(io, |locked| {
            staged.writers.fetch_add(1, SeqCst);
            staged.rewriters.fetch_add((!is_log).into(), SeqCst);
            let table = locked.queue.table();
            let state = table.file(staged.id)?;
            if state.is_open {
                return state.closing_at;
            }
            // That daemon could not write the open to the journal.
            let owner = table[locked.queue.current_of(staged.id)?].owner.clone();
            locked.queue.staged().open(staged.id, Opening { is_log, truncates: false }, &owner);
            None
        });
        if is_passthrough {
            self.queue.staging().add_inherited_writer(io, &staged);
        }
        let stamp_at_close = Mutex::new(stamp_at_close);
        Ok(WriteHandle { file: Some(file), staged, files: self.clone(), is_log, is_passthrough, stamp_at_close })
    }

    /// Closes the files that an earlier daemon was opening for a request which has not come again. They never had a
    /// handle, so nothing has been written to them.
    pub fn close_unclaimed(&self, io: &Blocking, files: &[StagedId]) {
        for staged in files.iter().filter_map(|id| self.queue.staged_file(*id)) {
            let step = self.queue.begin_step(io);
            let stamp = staged.stamp(io).ok();
            step.edit(|locked| {
                if !staged.has_writers() && locked.queue.table().file(staged.id).is_some_and(|file| file.is_open) {
                    locked.queue.staged().close(staged.id, stamp);
                }
            });
        }
    }

    /// The kernel has stopped using a staged file for passthrough, so it may now become clean.
    pub fn record_unused(&self, io: &Blocking, staged: &StagedFile) {
        staged.passthrough_users.fetch_sub(1, SeqCst);
        self.queue.edit_blocking(io, |locked| locked.queue.staged().unused(staged.id));
    }

    pub fn was_fsynced(&self, inode: &Inode) -> bool {
        let is_known_to_inode = inode.state().was_fsynced;
        is_known_to_inode || self.fsynced.contains_key(&inode.id)
    }

    pub fn record_fsync(&self, inode: &Inode) {
        self.fsynced.insert(inode.id, ());
        if !std::mem::replace(&mut inode.state().was_fsynced, true) {
            self.queue.namespace.inodes.save(inode.id);
        }
    }

    pub async fn fsync(&self, inode: &Inode) -> Result<()> {
        self.record_fsync(inode);
        self.make_durable(inode, self.queue.services.settings.fsync).await?;
        if !self.tell_group(inode).await {
            self.wait_until_stored(inode).await?;
        }
        Ok(())
    }

    /// Returns once other nodes see the file as it is. False if the group cannot be told.
    async fn tell_group(&self, inode: &Inode) -> bool {
        match self.queue.services.group.as_ref().and_then(|_| inode.path()) {
            Some(path) => intents::tell(&self.queue, &[&path]).await,
            None => true,
        }
    }

    /// Puts an inode's staged file, if it has one, on the disk, and makes it due as it is now.
    pub fn seal_for_fsync(&self, io: &Blocking, inode: &Inode, durability: Durability) -> Result<()> {
        let Some(staged) = inode.staged() else { return Ok(()) };
        self.check_for_cut(io, &staged);
        let stamp = staged.stamp(io)?;
        let synced = self.queue.staging().sync(io, &staged);
        crash_point("file-synced");
        self.queue.edit_blocking(io, |locked| match &synced {
            Ok(()) => locked.queue.staged().fsynced(staged.id, stamp, durability == Durability::Store),
            Err(error) if could_not_open(error) => {}
            Err(error) => locked.queue.staged().damaged(staged.id, format!("syncing it failed: {error}")),
        });
        Ok(synced?)
    }

    /// The local copy is sealed in either mode: after a crash, it is what the mount would show.
    async fn make_durable(&self, inode: &Inode, durability: Durability) -> Result<()> {
        let seal = |io: &Blocking| {
            self.seal_for_fsync(io, inode, durability)?;
            self.queue.save_durably_blocking(io)
        };
        Pool::Staging.run(seal).await?;
        crash_point("sealed");
        if durability == Durability::Store {
            self.wait_until_stored(inode).await?;
        }
        Ok(())
    }

    /// The key that the queue has an inode's changes under.
    fn key_of(queue: &Queue, inode: &Inode) -> Option<String> {
        match inode.staged() {
            Some(staged) => queue.current_of(staged.id).map(|id| queue.table()[id].key.to_string()),
            None => inode.path().filter(|_| !inode.state().unlinked).map(|path| path.key(inode.kind)),
        }
    }

    pub async fn wait_until_stored(&self, inode: &Inode) -> Result<()> {
        let mut waiter = Waiter::new(&self.queue, Urgency::Awaited);
        // Not only the latest change: a close during the upload puts a newer one behind it.
        let own = |queue: &Queue| Self::key_of(queue, inode).map(|key| queue.table().changes_at(&key).to_vec());
        waiter.until_stored(|queue| own(queue).into_iter().flatten().rev().collect()).await?;
        // A link that the file has replaced hides it until its own delete is done. That can depend on
        // much else, and the bytes are safe by now, so it gets only a moment.
        let link = |queue: &Queue| Self::key_of(queue, inode).and_then(|key| queue.table().delete_of_namesake(&key));
        let _ =
            tokio::time::timeout(STUCK_TIMEOUT, waiter.until_stored(|queue| link(queue).into_iter().collect())).await;
        // Or a power cut could bring back a record that calls the file unfinished.
        let _ = self.queue.save_durably().await;
        Ok(())
    }

    /// Waits until an inode's pending copy, if it has one, is done.
    pub async fn wait_for_copy(&self, inode: &Inode) -> Result<()> {
        let copy = |queue: &Queue| {
            let id = queue.table().current(&Self::key_of(queue, inode)?)?;
            (queue.table()[id].operation == Operation::Copy).then_some(id)
        };
        Waiter::new(&self.queue, Urgency::Awaited).until_stored(|queue| copy(queue).into_iter().collect()).await
    }

    /// Puts closed files on the disk, so that they survive a power cut while they wait to be sent.
    pub fn seal_closed(&self, io: &Blocking) {
        fail::fail_point!("seal", |_| ());
        let _sealing = self.sealing.exclusive(io);
        for (id, opens) in self.queue.edit_blocking(io, |locked| locked.queue.staged().take_unsealed()) {
            fail::fail_point!("seal-file");
            let Some(staged) = self.queue.staged_file(id) else { continue };
            let sealed = match staged.may_change(io) {
                true => Ok(None),
                false => staged.stamp(io).and_then(|stamp| {
                    self.queue.staging().sync(io, &staged)?;
                    Ok(Some(stamp))
                }),
            };
            self.queue.edit_blocking(io, |locked| match sealed {
                Ok(stamp) => locked.queue.staged().sealed(id, opens, stamp),
                Err(error) if could_not_open(&error) => locked.queue.staged().sealed(id, opens, None),
                // Its upload says so, unless that is what has just taken the file away.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                // The kernel reports a failed write-back once, and may then drop the pages.
                Err(error) => locked.queue.staged().damaged(id, format!("syncing it failed: {error}")),
            });
        }
        let _ = self.queue.save_durably_blocking(io);
    }
}

/// Does what `O_TRUNC` does.
fn truncate(file: &File) -> io::Result<()> {
    if file.metadata()?.len() > 0 {
        return file.set_len(0);
    }
    // After a truncation to zero, even of an empty file, ext4 starts writing it out at close. So only set the time.
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    Ok(futimens(file, &Timestamps { last_access: now, last_modification: now })?)
}
