//! Renames. One journal write turns a whole tree into puts at the new keys and deletes at the old,
//! so a rename is atomic on this mount and is resumed after a crash.

use std::sync::Arc;

use futures_util::future::Either;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::backpressure::has_room;
use super::files::Files;
use super::names::{Names, base_of, base_of_new, check_key, check_kind, child_of, pin_content};
use super::queue::{ChangeId, Move, Owner, Queue, Role, Status, replaces_checkpoint};
use super::sender::is_meant_by_delete;
use super::shared_queue::SharedQueue;
use super::waiter::{Closes, STUCK_TIMEOUT, wait_for_closes};
use super::{Durability, Result, WriteError, barrier};
use crate::clock::Timestamp;
use crate::namespace::{DirEntry, Freshness, Inode, Kind, SourcePath};
use crate::paths;
use crate::runtime::crash_point;
use crate::store::{StoreError, Urgency, found};

/// Past this the caller gets EXDEV, and `mv` then moves the files one by one.
const MAX_RENAMED_ENTRIES: usize = 100_000;
const PARALLEL_REQUESTS: usize = 32;

pub struct Rename<'a> {
    pub from: (&'a Arc<Inode>, &'a str),
    pub to: (&'a Arc<Inode>, &'a str),
    pub may_replace: bool,
    pub owner: &'a Owner,
}

/// One name that moves.
struct MovingName {
    from: SourcePath,
    to: SourcePath,
    entry: DirEntry,
}

struct Renamed {
    nodes: Vec<Arc<Inode>>,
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
        let renamed = self.rename_here().await?;
        crash_point("renamed");
        let durability = self.queue.services.settings.fsync;
        let fsynced: Vec<_> = renamed.nodes.iter().filter(|inode| self.files.was_fsynced(inode)).collect();
        let mut durable = fsynced.iter().try_for_each(|inode| self.files.seal_for_fsync(inode, durability));
        if renamed.must_be_durable || !fsynced.is_empty() {
            durable = durable.and(self.queue.save_durably());
        }
        if let Some(replaced) = &renamed.replaced {
            self.names.forget_cached(replaced);
        }
        durable?;
        if durability == Durability::Local || fsynced.is_empty() {
            return Ok(());
        }
        // All at once, since the waits below come one by one.
        self.queue.edit(|locked| {
            for key in renamed.nodes.iter().filter_map(|inode| Some(inode.path()?.key(inode.kind))) {
                if let Some(id) = locked.queue.table().current(&key).filter(|_| !key.ends_with('/')) {
                    locked.queue.hurry(id, Urgency::First);
                }
            }
        });
        for inode in fsynced {
            self.files.wait_until_stored(inode).await?;
        }
        Ok(())
    }

    fn source_paths(&self) -> Result<(SourcePath, SourcePath)> {
        let Rename { from, to, .. } = self.rename;
        Ok((child_of(from.0, from.1)?, child_of(to.0, to.1)?))
    }

    async fn rename_here(&self) -> Result<Renamed> {
        let services = &self.queue.services;
        let namespace = &services.namespace;
        let (from, to) = self.source_paths()?;
        let is_folder = namespace.peek(&from).ok_or(WriteError::NotFound)?.info.kind == Kind::Folder;
        if let Some(target) = namespace.peek(&to) {
            if !self.rename.may_replace {
                return Err(WriteError::Exists);
            }
            check_kind(target.info.kind, is_folder)?;
            if is_folder { self.names.check_empty(&to).await? } else { namespace.revalidate(&to).await }
        }
        if is_folder {
            self.gather(&from).await?;
            self.wait_for_closes_in(&from, &to).await;
        }
        let mut listed = self.hold_paths_and_list(is_folder).await?;
        let changes = 2 * listed.0.len();
        if !has_room(self.queue, self.rename.owner, changes) {
            // Other calls must go on meanwhile, not least the unlinks that make room.
            drop(listed);
            services.backpressure.admit(self.queue, self.rename.owner, changes).await?;
            listed = self.hold_paths_and_list(is_folder).await?;
        }
        let (entries, _paths_are_stable) = listed;
        let (renamed, released) = self.queue.edit_and_keep_files(|locked| self.apply(&mut locked.queue, entries));
        // Acknowledged bytes are about to go, so what replaces them must be on the disk first.
        let root =
            renamed.as_ref().ok().and_then(|renamed| renamed.nodes.first().filter(|_| renamed.replaced.is_some()));
        if let Some(root) = root.filter(|root| self.files.was_fsynced(root)) {
            // A failure is met again, and reported, in `run`.
            let _ = self.files.seal_for_fsync(root, services.settings.fsync);
        }
        self.queue.release(released, None);
        renamed
    }

    /// Only closed files can stand in for a checkpoint that the rename of a folder replaces (W3).
    async fn wait_for_closes_in(&self, from: &SourcePath, to: &SourcePath) {
        let is_replacement = self.queue.read(|table| replaces_checkpoint(table, &paths::as_folder(&to.relative)));
        let closes = if is_replacement { Closes::All } else { Closes::KnownLast };
        wait_for_closes(self.queue, closes, |table| SharedQueue::changes_within(table, &from.relative)).await;
    }

    /// What is to move. No folder moves while the guard lives, and if this is one, nothing else changes.
    async fn hold_paths_and_list(&self, is_folder: bool) -> Result<(Vec<MovingName>, impl Send)> {
        let guard = match is_folder {
            true => Either::Left(self.files.paths.write().await),
            false => Either::Right(self.files.paths.read().await),
        };
        let (from, to) = self.source_paths()?;
        Ok((self.list(from, to).await?, guard))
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
        let held = |reason| WriteError::NotPublished { path: folder.in_mount(), status: Status::Held, reason };
        barrier::flush_folder(self.queue, &folder.relative, STUCK_TIMEOUT).await.map_err(held)?;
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
        self.queue.edit(|locked| {
            let table = locked.queue.table();
            if let (Some(delete), Some(state)) = (table.get(id), table.key(&key))
                && !is_meant_by_delete(self.queue, &key, &state.base, delete.closed_at, &head)
            {
                locked.queue.spare(id);
            }
        });
        Ok(())
    }

    async fn spare_if_refilled(&self, id: ChangeId, folder: &str) -> std::result::Result<(), StoreError> {
        let doomed = |key: &str| self.queue.read(|table| table.current(key).is_some_and(|id| table[id].is_delete()));
        let mut token = None;
        loop {
            let page = self.queue.source.store.list(folder, token.as_ref(), None).await?;
            for item in page.items.iter().filter(|item| item.key != folder && !doomed(&item.key)) {
                // Its delete may have ended since the listing.
                if !self
                    .queue
                    .source
                    .store
                    .probe(item.key.trim_end_matches('/'))
                    .await?
                    .iter()
                    .any(|it| it.key == item.key)
                {
                    continue;
                }
                self.queue.edit(|locked| locked.queue.spare(id));
                return Ok(());
            }
            token = page.next;
            if token.is_none() {
                return Ok(());
            }
        }
    }

    async fn read_folder(&self, folder: SourcePath, limit: usize) -> Result<Vec<(SourcePath, DirEntry)>> {
        let mut reader = self.queue.services.namespace.read_folder_with(folder.clone(), self.freshness());
        let mut names = Vec::new();
        while names.len() <= limit {
            let batch = reader.next(1000).await?;
            if batch.is_empty() {
                break;
            }
            names.extend(batch.into_iter().map(|entry| (folder.child(&entry.name), entry)));
        }
        Ok(names)
    }

    /// The renamed name itself comes first.
    async fn list(&self, from: SourcePath, to: SourcePath) -> Result<Vec<MovingName>> {
        let services = &self.queue.services;
        let limit = MAX_RENAMED_ENTRIES.min(services.settings.max_changes);
        let entry = services.namespace.peek(&from).ok_or(WriteError::NotFound)?;
        check_key(&to, entry.info.kind)?;
        let mut folders: Vec<SourcePath> =
            (entry.info.kind == Kind::Folder).then(|| from.clone()).into_iter().collect();
        let mut entries = vec![MovingName { from: from.clone(), to: to.clone(), entry }];
        while !folders.is_empty() {
            let listings = stream::iter(std::mem::take(&mut folders)).map(|folder| self.read_folder(folder, limit));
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
                    folders.extend((entry.info.kind == Kind::Folder).then(|| path.clone()));
                    entries.push(MovingName { from: path, to, entry });
                }
            }
        }
        Ok(entries)
    }

    fn apply(&self, queue: &mut Queue, entries: Vec<MovingName>) -> Result<Renamed> {
        let namespace = &self.queue.services.namespace;
        let owner = self.rename.owner;
        // An upload may have finished since the listing.
        let current =
            |it: &MovingName| self.names.node_of(&namespace.peek(&it.from).unwrap_or_else(|| it.entry.clone()));
        let nodes: Vec<Arc<Inode>> = entries.iter().map(current).collect();
        let mut moves = Vec::new();
        let mut must_be_durable = false;
        for (inode, entry) in nodes.iter().zip(&entries) {
            let (from, to) = (entry.from.key(inode.kind), entry.to.key(inode.kind));
            let new_role = self.queue.role_of(&to);
            let is_stored = inode.kind != Kind::Folder && inode.staged().is_none();
            if is_stored && new_role == Role::Scratch {
                return Err(WriteError::NeedsCopy);
            }
            must_be_durable |= inode.staged().is_none();
            let (old_role, old_base) = (self.queue.role_of(&from), base_of(inode));
            let attributes = inode.state().attributes;
            let new_base = base_of_new(&self.queue.source.store, inode.kind);
            moves.push(Move { from, to, old_role, new_role, attributes, old_base, new_base });
        }
        let (root, target) = (&nodes[0], &entries[0].to);
        let replaced = namespace.peek(target).map(|entry| self.names.node_of(&entry));
        if let Some(replaced) = &replaced {
            check_kind(replaced.kind, root.kind == Kind::Folder)?;
            let key = target.key(replaced.kind);
            let state = replaced.staged().and_then(|staged| queue.table().file(staged.id));
            if state.is_some_and(|state| state.was_fsynced) {
                self.files.record_fsync(root);
            }
            if replaced.kind == root.kind {
                moves[0].new_base = base_of(replaced);
            } else {
                queue.delete(&key, owner, self.queue.role_of(&key), base_of(replaced));
            }
            pin_content(replaced, &key);
            replaced.state().unlinked = true;
        }
        if root.kind == Kind::Folder {
            namespace.record_new_folder(target);
        }
        for ((inode, entry), it) in nodes.iter().zip(&entries).zip(&moves) {
            // The content changes before the name, since readers look at the name first.
            pin_content(inode, &it.from);
            namespace.set_local(&entry.to, Some(inode.clone()));
            if inode.kind == Kind::Folder {
                namespace.record_folder_removed(&entry.from);
                namespace.record_written_in(&entry.to);
            }
        }
        for entry in &entries {
            namespace.set_local(&entry.from, None);
        }
        queue.rename(moves, owner);
        let Rename { from: (old_parent, _), to: (new_parent, new_name), .. } = self.rename;
        let mut state = root.state();
        state.parent = Some(new_parent.clone());
        state.name = new_name.into();
        state.changed = Timestamp::now();
        drop(state);
        self.names.touch_folder(queue, old_parent, !Arc::ptr_eq(old_parent, new_parent), owner);
        self.names.touch_folder(queue, new_parent, false, owner);
        Ok(Renamed { nodes, replaced, must_be_durable })
    }
}
