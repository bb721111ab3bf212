//! Renames. One journal write turns a whole tree into puts at the new keys and deletes at the old,
//! so a rename is atomic on this mount and is resumed after a crash.

use std::sync::Arc;

use futures_util::future::Either;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{RwLockReadGuard, RwLockWriteGuard};

use super::backpressure::has_space;
use super::files::Files;
use super::names::{Names, base_of, base_of_new, check_key, check_kind, child_of, pin_content};
use super::queue::{ChangeId, ChangeTable, FileRole, Move, Owner, replaces_checkpoint};
use super::receipts::Receipt;
use super::sender::is_meant_by_delete;
use super::shared_queue::{Locked, NameUpdate, SharedQueue};
use super::waiter::{Closes, STUCK_TIMEOUT, wait_for_closes};
use super::{Durability, IfTaken, Result, WriteError, barrier, intents, view};
use crate::clock::Timestamp;
use crate::group::wire::PendingName;
use crate::namespace::{DirEntry, Freshness, Inode, Kind, Need, SourcePath};
use crate::paths;
use crate::runtime::{Blocking, Pool, crash_point};
use crate::store::{Attributes, Precondition, StoreError, Urgency, found};

/// Past this the caller gets EXDEV, and `mv` then moves the files one by one.
const MAX_RENAMED_ENTRIES: usize = 100_000;
const PARALLEL_REQUESTS: usize = 32;

/// A name in a folder.
#[derive(Clone, Copy)]
pub struct NameIn<'a> {
    pub folder: &'a Arc<Inode>,
    pub name: &'a str,
}

pub struct Rename<'a> {
    pub from: NameIn<'a>,
    pub to: NameIn<'a>,
    pub may_replace: bool,
    pub owner: &'a Owner,
    pub receipt: &'a Receipt,
}

/// One name that moves.
struct MovingName {
    from: SourcePath,
    to: SourcePath,
    entry: DirEntry,
}

/// What is to move. No folder moves while this lives, and if it is a folder, nothing else changes.
struct MovingNames<'a> {
    names: Vec<MovingName>,
    _paths: Either<RwLockWriteGuard<'a, ()>, RwLockReadGuard<'a, ()>>,
}

struct Renamed {
    /// The renamed name itself comes first.
    inodes: Vec<Arc<Inode>>,
    replaced: Option<Arc<Inode>>,
    /// An object's only copy depends on the journal's record of this.
    must_be_durable: bool,
}

/// One rename under way.
pub struct Renamer<'a> {
    pub queue: &'a SharedQueue,
    pub files: &'a Files,
    pub names: &'a Names,
    pub rename: Rename<'a>,
}

impl Renamer<'_> {
    pub async fn run(&self) -> Result<()> {
        let renamed = match self.rename.receipt.is_done_already() {
            true => self.renamed_earlier()?,
            false => self.rename_here().await.inspect(|_| crash_point("renamed"))?,
        };
        let durability = self.queue.services.settings.fsync;
        let fsynced: Vec<_> = renamed.inodes.iter().filter(|inode| self.files.was_fsynced(inode)).collect();
        let save = |io: &Blocking| {
            let mut durable = fsynced.iter().try_for_each(|inode| self.files.seal_for_fsync(io, inode, durability));
            if renamed.must_be_durable || !fsynced.is_empty() {
                durable = durable.and(self.queue.save_durably_blocking(io));
            }
            if let Some(replaced) = &renamed.replaced {
                self.names.invalidate_cached(io, replaced);
            }
            durable
        };
        Pool::Staging.run(save).await?;
        self.publish().await?;
        if durability == Durability::Local || fsynced.is_empty() {
            return Ok(());
        }
        // All at once, since the waits below come one by one.
        self.queue
            .edit(|locked| {
                for key in renamed.inodes.iter().filter_map(|inode| Some(inode.path()?.key(inode.kind))) {
                    if let Some(id) = locked.queue.table().current(&key).filter(|_| !key.ends_with('/')) {
                        locked.queue.hurry(id, Urgency::First);
                    }
                }
            })
            .await;
        for inode in fsynced {
            self.files.wait_until_stored(inode).await?;
        }
        Ok(())
    }

    /// Returns once the other nodes of the group see the rename.
    async fn publish(&self) -> Result<()> {
        if self.queue.services.group.is_none() {
            return Ok(());
        }
        let (from, to) = self.source_paths()?;
        intents::publish(self.queue, &[&from, &to]).await?;
        if self.queue.namespace.resolver.peek(&to).await.is_some_and(|entry| entry.info.is_folder()) {
            intents::expire_folder_on_peers(self.queue, &from).await;
        }
        Ok(())
    }

    fn source_paths(&self) -> Result<(SourcePath, SourcePath)> {
        let Rename { from, to, .. } = self.rename;
        Ok((child_of(from.folder, from.name)?, child_of(to.folder, to.name)?))
    }

    /// An earlier daemon has moved the names, and it only remains to wait for those that the store still lacks.
    fn renamed_earlier(&self) -> Result<Renamed> {
        let (_, to) = self.source_paths()?;
        let keys: Vec<Arc<str>> = self.queue.read(|table| {
            let changes = SharedQueue::changes_within(table, &to.relative).into_iter();
            changes.filter(|id| table.is_current(*id)).map(|id| table[id].key.clone()).collect()
        });
        let inodes = keys.iter().filter_map(|key| view::inode_at(self.queue, key)).collect();
        Ok(Renamed { inodes, replaced: None, must_be_durable: true })
    }

    async fn rename_here(&self) -> Result<Renamed> {
        let services = &self.queue.services;
        let resolver = &self.queue.namespace.resolver;
        let (from, to) = self.source_paths()?;
        self.names.take_from_peers(&from).await?;
        let _source_reservation = intents::reserve_source(self.queue, &from).await?;
        let _reservation = if self.rename.may_replace {
            self.queue.namespace.remote.flush(&to, Need::Replace).await?;
            None
        } else {
            intents::reserve(self.queue, &to, PendingName::Open { attributes: None }, IfTaken::Fail).await?
        };
        let info = resolver.peek(&from).await.ok_or(WriteError::NotFound)?.info;
        let is_folder = info.is_folder();
        if info.attributes.and_then(Attributes::special_type).is_none() {
            self.queue.check_permission_at(&from, info.kind).await?;
            self.queue.check_permission(&to.key(info.kind)).await?;
        }
        if let Some(target) = resolver.peek(&to).await {
            if !self.rename.may_replace {
                return Err(WriteError::Exists);
            }
            check_kind(target.info.kind, is_folder)?;
            if is_folder { self.names.check_empty(&to).await? } else { resolver.revalidate(&to).await }
        }
        if is_folder {
            self.gather(&from).await?;
            self.wait_for_closes_in(&from, &to).await;
        }
        self.wait_for_scratch_closes(&from).await;
        let mut moving = self.list_and_hold_paths(is_folder).await?;
        let changes = 2 * moving.names.len();
        if !has_space(self.queue, self.rename.owner, changes) {
            // Other calls must go on meanwhile, not least the unlinks that free space.
            drop(moving);
            services.backpressure.admit(self.queue, self.rename.owner, changes).await?;
            moving = self.list_and_hold_paths(is_folder).await?;
        }
        Pool::Staging.run(|io| self.move_names(io, &moving.names)).await
    }

    fn move_names(&self, io: &Blocking, entries: &[MovingName]) -> Result<Renamed> {
        let step = self.queue.begin_step(io);
        let (renamed, moves) = self.prepare(io, entries)?;
        for (inode, moved) in renamed.inodes.iter().zip(&moves) {
            if let Some(staged) = inode.staged()
                && self.queue.read(|table| table.key(&moved.from).is_some_and(|key| key.base != Precondition::Nothing))
            {
                self.queue.former_keys().record(io, staged.id, &moved.from);
            }
        }
        let ((), released) = step.edit_and_keep_files(|locked| self.apply(locked, entries, &renamed, moves));
        // Acknowledged bytes are about to go, so what replaces them must be on the disk first.
        let root = &renamed.inodes[0];
        if renamed.replaced.is_some() && self.files.was_fsynced(root) {
            // A failure is met again, and reported, in `run`.
            let _ = self.files.seal_for_fsync(io, root, self.queue.services.settings.fsync);
        }
        self.queue.release(io, released, None);
        Ok(renamed)
    }

    /// Only closed files can stand in for a checkpoint that the rename of a folder replaces (W3).
    async fn wait_for_closes_in(&self, from: &SourcePath, to: &SourcePath) {
        let is_replacement = self.queue.read(|table| replaces_checkpoint(table, &paths::as_folder(&to.relative)));
        let closes = if is_replacement { Closes::All } else { Closes::KnownLast };
        wait_for_closes(self.queue, closes, |table| SharedQueue::changes_within(table, &from.relative)).await;
    }

    /// A close gives a scratch file no place in the order, so markers wait for it only if it is moved as closed (W2).
    async fn wait_for_scratch_closes(&self, from: &SourcePath) {
        let scratch_files = |table: &ChangeTable| {
            let mut moving = SharedQueue::changes_within(table, &from.relative);
            moving.retain(|id| table[*id].role == FileRole::Scratch);
            moving
        };
        wait_for_closes(self.queue, Closes::All, scratch_files).await;
    }

    async fn list_and_hold_paths(&self, is_folder: bool) -> Result<MovingNames<'_>> {
        let asked = Timestamp::now();
        let paths = if is_folder {
            // The store is asked before the paths are held, so that no other call waits for it. What it says is then
            // on record for the second pass.
            self.list(asked, self.freshness()).await?;
            Either::Left(self.files.paths.write().await)
        } else {
            Either::Right(self.files.paths.read().await)
        };
        Ok(MovingNames { names: self.list(asked, Freshness::Cached).await?, _paths: paths })
    }

    /// With `--fsync local` no other node can count on the store, and writing must go on without it.
    fn freshness(&self) -> Freshness {
        match self.queue.services.settings.fsync {
            Durability::Store => Freshness::Ask,
            Durability::Local => Freshness::AskIfPossible,
        }
    }

    /// Brings into view all that other nodes have written in a folder, or the rename would leave it behind.
    async fn gather(&self, folder: &SourcePath) -> Result<()> {
        barrier::flush_folder(self.queue, folder, STUCK_TIMEOUT).await?;
        let store = &self.queue.source.store;
        if self.freshness() == Freshness::AskIfPossible && store.is_failing_now() {
            return Ok(());
        }
        // A pending delete hides its name, which somebody else may have written again since.
        let mut deletes: Vec<(ChangeId, String)> = self.queue.read(|table| {
            let deletes = table.below(&paths::as_folder(&folder.relative)).filter(|id| table[*id].is_delete());
            deletes.filter(|id| table.is_current(*id)).map(|id| (id, table[id].key.to_string())).collect()
        });
        let folders: Vec<_> = deletes.extract_if(.., |(_, key)| key.ends_with('/')).collect();
        let files = stream::iter(deletes).map(|(id, key)| self.spare_if_rewritten(id, key));
        files.buffer_unordered(PARALLEL_REQUESTS).try_collect::<()>().await?;
        // Inner folders first.
        for (id, key) in folders.into_iter().rev() {
            self.spare_if_refilled(id, &key).await?;
        }
        Ok(())
    }

    async fn spare_if_rewritten(&self, id: ChangeId, key: String) -> std::result::Result<(), StoreError> {
        let Some(head) = found(self.queue.source.store.head(&key).await)? else { return Ok(()) };
        self.queue
            .edit(|locked| {
                let table = locked.queue.table();
                if let (Some(delete), Some(state)) = (table.get(id), table.key(&key))
                    && !is_meant_by_delete(self.queue, &key, &state.base, delete.closed_at, &head)
                {
                    locked.queue.spare(id);
                }
            })
            .await;
        Ok(())
    }

    async fn spare_if_refilled(&self, id: ChangeId, folder: &str) -> std::result::Result<(), StoreError> {
        let doomed = |key: &str| self.queue.read(|table| table.current(key).is_some_and(|id| table[id].is_delete()));
        let mut token = None;
        loop {
            let page = self.queue.source.store.list(folder, token.as_ref(), None).await?;
            for item in page.items.iter().filter(|item| item.key != folder && !doomed(&item.key)) {
                // Its delete may have ended since the listing.
                let keys = self.queue.source.store.probe(item.key.trim_end_matches('/')).await?;
                if keys.iter().any(|listed| listed.key == item.key) {
                    self.queue.edit(|locked| locked.queue.spare(id)).await;
                    return Ok(());
                }
            }
            token = page.next;
            if token.is_none() {
                return Ok(());
            }
        }
    }

    async fn read_folder(
        &self,
        folder: SourcePath,
        limit: usize,
        asked: Timestamp,
        freshness: Freshness,
    ) -> Result<Vec<(SourcePath, DirEntry)>> {
        let mut reader = self.queue.namespace.read_folder_as_of(folder.clone(), asked, freshness);
        let mut names = Vec::new();
        while names.len() <= limit {
            let mut batch = reader.next(1000).await?;
            if batch.is_empty() {
                break;
            }
            // Until its copy is made, a name shows what is known now.
            self.queue.namespace.attributes.load_all(&folder, &mut batch).await?;
            names.extend(batch.into_iter().map(|entry| (folder.child(&entry.name), entry)));
        }
        Ok(names)
    }

    /// The renamed name itself comes first.
    async fn list(&self, asked: Timestamp, freshness: Freshness) -> Result<Vec<MovingName>> {
        let (from, to) = self.source_paths()?;
        let services = &self.queue.services;
        let limit = MAX_RENAMED_ENTRIES.min(services.settings.max_changes);
        let mut entry = self.queue.namespace.resolver.peek(&from).await.ok_or(WriteError::NotFound)?;
        self.queue.namespace.attributes.load(&from, &mut entry).await?;
        check_key(&to, entry.info.kind)?;
        let mut folders = if entry.info.is_folder() { vec![from.clone()] } else { Vec::new() };
        let mut entries = vec![MovingName { from: from.clone(), to: to.clone(), entry }];
        while !folders.is_empty() {
            let listings = stream::iter(std::mem::take(&mut folders))
                .map(|folder| self.read_folder(folder, limit, asked, freshness));
            let mut listings = listings.buffered(PARALLEL_REQUESTS);
            while let Some(names) = listings.try_next().await? {
                for (path, entry) in names {
                    let to = to.child(&path.relative[from.relative.len() + 1..]);
                    if !to.source.store.key_fits(&to.key(entry.info.kind)) {
                        return Err(WriteError::NameTooLong);
                    }
                    if entries.len() == limit {
                        return Err(WriteError::NeedsCopy);
                    }
                    if entry.info.is_folder() {
                        folders.push(path.clone());
                    }
                    entries.push(MovingName { from: path, to, entry });
                }
            }
        }
        Ok(entries)
    }

    /// Looks up what the names stand for now, and checks that they can move. The step must have begun.
    fn prepare(&self, io: &Blocking, entries: &[MovingName]) -> Result<(Renamed, Vec<Move>)> {
        let namespace = &self.queue.namespace;
        let mut inodes = Vec::new();
        let mut moves = Vec::new();
        let mut must_be_durable = false;
        for moving in entries {
            // An upload may have finished since the listing.
            let current = namespace.resolver.peek_blocking(io, &moving.from);
            // A folder's record lacks a time that has yet to be sent.
            let current = current.filter(|current| current.local.is_some() || !current.info.is_folder());
            let inode = self.names.inode_of(current.as_ref().unwrap_or(&moving.entry));
            let from = moving.from.key(inode.kind);
            let to = moving.to.key(inode.kind);
            let attributes = self.names.attributes_to_keep(&inode.state());
            let new_role = self.queue.role_with(&to, attributes);
            let is_stored = inode.kind != Kind::Folder && inode.staged().is_none();
            if is_stored && new_role == FileRole::Scratch {
                return Err(WriteError::NeedsCopy);
            }
            must_be_durable |= inode.staged().is_none();
            let old_role = self.queue.role_with(&from, attributes);
            let old_base = base_of(&inode);
            let new_base = base_of_new(self.queue, inode.kind);
            moves.push(Move { from, to, old_role, new_role, attributes, old_base, new_base });
            inodes.push(inode);
        }
        let is_folder = inodes[0].kind == Kind::Folder;
        let target = &entries[0].to;
        let replaced = namespace.resolver.peek_blocking(io, target).map(|entry| self.names.inode_of(&entry));
        if let Some(replaced) = &replaced {
            check_kind(replaced.kind, is_folder)?;
        }
        if is_folder {
            namespace.local.record_new_folder(io, target);
        }
        Ok((Renamed { inodes, replaced, must_be_durable }, moves))
    }

    fn apply(&self, locked: &mut Locked, entries: &[MovingName], renamed: &Renamed, mut moves: Vec<Move>) {
        let namespace = &self.queue.namespace;
        let Rename { from, to, owner, receipt, .. } = self.rename;
        let root = &renamed.inodes[0];
        self.queue.records.record_request(receipt, None);
        self.queue.records.record_change(root);
        if let Some(replaced) = &renamed.replaced {
            let key = entries[0].to.key(replaced.kind);
            let state = replaced.staged().and_then(|staged| locked.queue.table().file(staged.id));
            if state.is_some_and(|state| state.was_fsynced) {
                self.files.record_fsync(root);
            }
            let is_special = moves[0].attributes.and_then(Attributes::special_type).is_some();
            if replaced.kind == root.kind && !is_special {
                moves[0].new_base = base_of(replaced);
            } else {
                let role = self.queue.role_with(&key, replaced.state().attributes);
                locked.queue.delete(&key, owner, role, base_of(replaced));
            }
            pin_content(replaced, &key);
            replaced.state().unlinked = true;
            self.queue.records.record_change(replaced);
        }
        for ((inode, moving), keys) in renamed.inodes.iter().zip(entries).zip(&moves) {
            // The content changes before the name, since readers look at the name first.
            pin_content(inode, &keys.from);
            inode.state().attributes = keys.attributes;
            namespace.local.show(&moving.to, inode.clone());
            if inode.kind == Kind::Folder {
                locked.name_updates.push(NameUpdate::FolderRemoved(moving.from.clone()));
                locked.name_updates.push(NameUpdate::WrittenIn(moving.to.clone()));
            }
        }
        for moving in entries {
            namespace.local.hide(&moving.from);
        }
        locked.queue.rename(moves, owner);
        namespace.inodes.rename(root, to.folder, to.name, &renamed.inodes[1..]);
        self.names.touch_folder(locked, from.folder, !Arc::ptr_eq(from.folder, to.folder), owner);
        self.names.touch_folder(locked, to.folder, false, owner);
    }
}
