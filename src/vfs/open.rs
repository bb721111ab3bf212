//! Opening files.

use std::sync::Arc;

use super::data_path::{DataPath, Register, WrongBacking};
use super::handles::{Handle, HandleId, OpenInode};
use super::{Caller, Result, Vfs, VfsError};
use crate::namespace::{Inode, InodeData, InodeId};
use crate::store::{Object, StoreError};
use crate::write::{Owner, WriteError, WriteMode};

/// `open(2)`'s flags.
#[derive(Clone, Copy)]
pub struct OpenMode(pub i32);

impl OpenMode {
    fn has(self, flag: i32) -> bool {
        self.0 & flag != 0
    }

    pub fn writes(self) -> bool {
        self.0 & libc::O_ACCMODE != libc::O_RDONLY || self.has(libc::O_TRUNC)
    }
}

pub struct Opened {
    pub handle: HandleId,
    pub data_path: DataPath,
    /// On a passthrough inode: reads and writes must come to the daemon all the same.
    pub is_direct: bool,
    pub keeps_pages: bool,
}

impl Vfs {
    pub async fn open(
        self: &Arc<Self>,
        id: InodeId,
        mode: OpenMode,
        caller: Caller,
        register: &impl Register,
    ) -> Result<Opened> {
        let mut handle = self.new_handle(self.inode(id)?);
        handle.opener = caller.thread;
        let (handle, data_path, is_direct) = match mode.writes() {
            true => self.open_for_writing(handle, mode, caller, register).await?,
            false => self.open_for_reading(handle, register).await?,
        };
        let opens = if matches!(data_path, DataPath::Passthrough(_)) {
            &self.stats.passthrough_opens
        } else {
            &self.stats.daemon_opens
        };
        opens.add(1);
        self.activity.note(|recorder| {
            let is_unseen = matches!(data_path, DataPath::Passthrough(_));
            recorder.totals.passthrough_opens += u64::from(is_unseen);
            recorder.record_file(&handle.open_inode.inode, |file| {
                (file.opens, file.was_opened_for_writing) =
                    (file.opens + 1, file.was_opened_for_writing || mode.writes());
                file.unseen_bytes += if is_unseen { file.size } else { 0 };
            });
        });
        self.datasets.record_use(&handle.open_inode.inode, || self.ledger.jobs.of_thread(caller.thread));
        let mut state = handle.open_inode.inode.state();
        state.has_stale_pages |= matches!(data_path, DataPath::Passthrough(_)) && mode.writes();
        let drops_pages = matches!(data_path, DataPath::Daemon) && std::mem::take(&mut state.has_stale_pages);
        drop(state);
        let keeps_pages = !drops_pages && !self.activity.sees_every_read();
        Ok(Opened { handle: self.files.insert(handle), data_path, is_direct, keeps_pages })
    }

    async fn open_for_reading(&self, handle: Handle, register: &impl Register) -> Result<(Handle, DataPath, bool)> {
        let (open_inode, inode) = (&handle.open_inode, &handle.open_inode.inode);
        self.namespace.keep_fresh(inode);
        while let Some(object) = inode.object() {
            let path = inode.source.as_ref().map(|source| source.path(&object.key));
            let source = self.source_of(open_inode, object, path.as_ref());
            match source.prepare(self.has_passthrough()).await {
                Ok(()) => break,
                Err(error) => self.unless_moved(inode, &source.file.object, error).await?,
            }
        }
        // A writer is about to move to a new inode; the lookup that follows finds it.
        let data_path = self.data_path(open_inode, false, register).map_err(|WrongBacking| VfsError::Stale)?;
        Ok((handle, data_path, false))
    }

    pub(super) async fn open_for_writing(
        &self,
        mut handle: Handle,
        mode: OpenMode,
        caller: Caller,
        register: &impl Register,
    ) -> Result<(Handle, DataPath, bool)> {
        let open_inode = handle.open_inode.clone();
        let (_only_opener, inode) = (open_inode.opening_for_write.lock().await, &open_inode.inode);
        let (truncates, mut before) = (mode.has(libc::O_TRUNC), None);
        let writer = self.writer.of(inode)?;
        let owner = self.owner(caller);
        writer.files.wait_for_closed_handle(inode).await;
        while handle.writing.is_none() {
            handle.writing =
                writer.files.open(inode, WriteMode { appends: mode.has(libc::O_APPEND), truncates }, &owner)?;
            if handle.writing.is_none() {
                before = self.stage(&open_inode, truncates, &owner).await?;
            }
        }
        // Under passthrough, neither O_SYNC nor a failed write would reach the daemon.
        let syncs = mode.has(libc::O_SYNC | libc::O_DSYNC);
        let needs_daemon = syncs || !self.writer.staging().allows_passthrough();
        let Ok(data_path) = self.data_path(&open_inode, needs_daemon, register) else {
            writer.names.move_to_new_inode(inode, before.ok_or(WriteError::Busy)?).await?;
            return Err(VfsError::Stale);
        };
        let has_backing = matches!(data_path, DataPath::Passthrough(_));
        if let Some(writing) = handle.writing.as_mut().filter(|_| has_backing && !needs_daemon) {
            writing.set_passthrough();
        }
        handle.syncs_each_write = syncs && (has_backing || mode.has(libc::O_DIRECT));
        Ok((handle, data_path, has_backing && needs_daemon))
    }

    /// Returns what the node's content was.
    async fn stage(&self, open_inode: &OpenInode, truncates: bool, owner: &Owner) -> Result<Option<InodeData>> {
        let inode = &open_inode.inode;
        let path = inode.path().ok_or(WriteError::ReadOnly)?;
        self.namespace.revalidate(&path).await;
        if inode.state().unlinked || self.namespace.peek(&path).is_none_or(|entry| entry.info.inode != inode.id) {
            return Err(VfsError::Stale);
        }
        let Some(object) = inode.object() else { return Ok(None) };
        // Readers on passthrough see the new bytes only if their very file is taken over.
        let keeps_file = !truncates || matches!(open_inode.state.lock().data_path, DataPath::Passthrough(_));
        let source = keeps_file.then(|| self.source_of(open_inode, object.clone(), None));
        let before = InodeData::Elsewhere(Box::new((object.key.clone(), object.version.clone())));
        match self.writer.of(inode)?.files.stage(inode, object.clone(), source.as_deref(), owner).await {
            Err(WriteError::Store(error)) => self.unless_moved(inode, &object, error).await?,
            other => other?,
        }
        Ok(Some(before))
    }

    /// After a failed read of `object`. Returns `Ok` if the node's bytes have only moved, by a
    /// local rename or upload, so that the read can be tried again.
    pub(super) async fn unless_moved(&self, inode: &Inode, object: &Object, error: StoreError) -> Result<()> {
        if !matches!(error, StoreError::Changed | StoreError::NotFound) {
            return Err(error.into());
        }
        let has_moved = || inode.object().is_none_or(|now| now.key != object.key || now.version != object.version);
        if let Some(writer) = self.writer.of(inode).ok().filter(|_| !has_moved()) {
            let _ = writer.files.wait_for_copy(inode).await;
        }
        if has_moved() {
            return Ok(());
        }
        if let Some(path) =
            inode.path().filter(|path| self.namespace.peek(path).is_some_and(|it| it.info.inode == inode.id))
        {
            let _ = self.namespace.recheck(&path).await;
        }
        Err(VfsError::Stale)
    }

    pub fn release(&self, handle: HandleId) {
        fail::fail_point!("release", |_| ());
        self.files.remove(handle);
    }

    /// After an unmount, for which the kernel drops the releases that it has not delivered yet. Files may
    /// still be open then: `umount --lazy --force` looks the same from here.
    pub fn release_closed(&self) {
        self.files.remove_where(|handle| handle.writing.as_ref().is_some_and(|it| it.seems_closed()));
    }
}
