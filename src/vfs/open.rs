//! Opening files.

use std::sync::Arc;

use super::handles::{Handle, HandleId, OpenInode};
use super::route::{Register, Route, WrongBacking};
use super::{Caller, Result, Vfs, VfsError};
use crate::namespace::{Content, InodeId, Node};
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
    pub route: Route,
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
        let mut handle = self.new_handle(self.node(id)?);
        handle.opener = caller.thread;
        let (handle, route, is_direct) = match mode.writes() {
            true => self.open_for_writing(handle, mode, caller, register).await?,
            false => self.open_for_reading(handle, register).await?,
        };
        let opens = if matches!(route, Route::Passthrough(_)) {
            &self.stats.passthrough_opens
        } else {
            &self.stats.daemon_opens
        };
        opens.add(1);
        self.activity.note(|recorder| {
            let is_unseen = matches!(route, Route::Passthrough(_));
            recorder.totals.passthrough_opens += u64::from(is_unseen);
            recorder.note_file(&handle.inode.node, |file| {
                (file.opens, file.was_opened_for_writing) =
                    (file.opens + 1, file.was_opened_for_writing || mode.writes());
                file.unseen_bytes += if is_unseen { file.size } else { 0 };
            });
        });
        self.datasets.note_use(&handle.inode.node, || self.ledger.jobs.of_thread(caller.thread));
        let mut state = handle.inode.node.state();
        state.has_stale_pages |= matches!(route, Route::Passthrough(_)) && mode.writes();
        let drops_pages = matches!(route, Route::Daemon) && std::mem::take(&mut state.has_stale_pages);
        drop(state);
        let keeps_pages = !drops_pages && !self.activity.sees_every_read();
        Ok(Opened { handle: self.files.insert(handle), route, is_direct, keeps_pages })
    }

    async fn open_for_reading(&self, handle: Handle, register: &impl Register) -> Result<(Handle, Route, bool)> {
        let (inode, node) = (&handle.inode, &handle.inode.node);
        self.namespace.keep_fresh(node);
        while let Some(object) = node.object() {
            let place = node.source.as_ref().map(|source| source.place(&object.key));
            let source = self.source_of(inode, object, place.as_ref());
            match source.prepare(self.has_passthrough()).await {
                Ok(()) => break,
                Err(error) => self.unless_moved(node, &source.file.object, error).await?,
            }
        }
        // A writer is about to move to a new inode; the lookup that follows finds it.
        let route = self.route(inode, false, register).map_err(|WrongBacking| VfsError::Stale)?;
        Ok((handle, route, false))
    }

    pub(super) async fn open_for_writing(
        &self,
        mut handle: Handle,
        mode: OpenMode,
        caller: Caller,
        register: &impl Register,
    ) -> Result<(Handle, Route, bool)> {
        let inode = handle.inode.clone();
        let (_only_opener, node) = (inode.opening_for_write.lock().await, &inode.node);
        let (truncates, mut before) = (mode.has(libc::O_TRUNC), None);
        let writer = self.writer.of(node)?;
        let owner = self.owner(caller);
        writer.files.wait_for_closed_handle(node).await;
        while handle.writing.is_none() {
            handle.writing =
                writer.files.open(node, WriteMode { appends: mode.has(libc::O_APPEND), truncates }, &owner)?;
            if handle.writing.is_none() {
                before = self.stage(&inode, truncates, &owner).await?;
            }
        }
        // Under passthrough, neither O_SYNC nor a failed write would reach the daemon.
        let syncs = mode.has(libc::O_SYNC | libc::O_DSYNC);
        let needs_daemon = syncs || !self.writer.staging().allows_passthrough();
        let Ok(route) = self.route(&inode, needs_daemon, register) else {
            writer.names.move_to_new_inode(node, before.ok_or(WriteError::Busy)?).await?;
            return Err(VfsError::Stale);
        };
        let has_backing = matches!(route, Route::Passthrough(_));
        if let Some(writing) = handle.writing.as_mut().filter(|_| has_backing && !needs_daemon) {
            writing.set_passthrough();
        }
        handle.syncs_each_write = syncs && (has_backing || mode.has(libc::O_DIRECT));
        Ok((handle, route, has_backing && needs_daemon))
    }

    /// Returns what the node's content was.
    async fn stage(&self, inode: &OpenInode, truncates: bool, owner: &Owner) -> Result<Option<Content>> {
        let node = &inode.node;
        let place = node.place().ok_or(WriteError::ReadOnly)?;
        self.namespace.confirm(&place).await;
        if node.state().unlinked || self.namespace.peek(&place).is_none_or(|named| named.entry.inode != node.id) {
            return Err(VfsError::Stale);
        }
        let Some(object) = node.object() else { return Ok(None) };
        // Readers on passthrough see the new bytes only if their very file is taken over.
        let keeps_file = !truncates || matches!(inode.state.lock().route, Route::Passthrough(_));
        let source = keeps_file.then(|| self.source_of(inode, object.clone(), None));
        let before = Content::Elsewhere(Box::new((object.key.clone(), object.version.clone())));
        match self.writer.of(node)?.files.stage(node, object.clone(), source.as_deref(), owner).await {
            Err(WriteError::Store(error)) => self.unless_moved(node, &object, error).await?,
            other => other?,
        }
        Ok(Some(before))
    }

    /// After a failed read of `object`. Returns `Ok` if the node's bytes have only moved, by a
    /// local rename or upload, so that the read can be tried again.
    pub(super) async fn unless_moved(&self, node: &Node, object: &Object, error: StoreError) -> Result<()> {
        if !matches!(error, StoreError::Changed | StoreError::NotFound) {
            return Err(error.into());
        }
        let has_moved = || node.object().is_none_or(|now| now.key != object.key || now.version != object.version);
        if let Some(writer) = self.writer.of(node).ok().filter(|_| !has_moved()) {
            let _ = writer.files.wait_for_copy(node).await;
        }
        if has_moved() {
            return Ok(());
        }
        if let Some(place) =
            node.place().filter(|place| self.namespace.peek(place).is_some_and(|it| it.entry.inode == node.id))
        {
            let _ = self.namespace.recheck(&place).await;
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
