//! `link`, as a copy that is published only if nobody has the new name.
//!
//! Lance, Delta and others commit by linking a finished file to its final name, and take EEXIST to mean that another
//! writer has been quicker. So the call returns only once the store has decided, and after the files that such a commit
//! refers to.

use std::sync::Arc;

use super::files::Files;
use super::names::{IfTaken, Names, NewContent, NewInode, check_key, child_of};
use super::queue::{ChangeId, ChangeTable, FileRole, Owner, UploadStatus};
use super::receipts::Receipt;
use super::rename::NameIn;
use super::sender::is_ours;
use super::shared_queue::SharedQueue;
use super::waiter::{Closes, STUCK_TIMEOUT, Waiter, wait_for_closes};
use super::{Durability, Result, WriteError, barrier, intents, view};
use crate::namespace::{DirEntry, Inode, SourcePath};
use crate::paths;
use crate::runtime::{Pool, crash_point};
use crate::store::{Attributes, Urgency, found};

pub struct Link<'a> {
    pub original: &'a Arc<Inode>,
    /// All of the original's, if it is small.
    pub bytes: Option<&'a [u8]>,
    pub attributes: Attributes,
    pub to: NameIn<'a>,
    pub owner: &'a Owner,
    pub receipt: &'a Receipt,
}

/// One link under way.
pub struct Linker<'a> {
    pub queue: &'a SharedQueue,
    pub files: &'a Files,
    pub names: &'a Names,
    pub link: Link<'a>,
}

impl Linker<'_> {
    pub async fn run(&self) -> Result<DirEntry> {
        let Link { original, attributes, to, receipt, .. } = self.link;
        let path = child_of(to.folder, to.name)?;
        check_key(&path, original.kind)?;
        let key = path.key(original.kind);
        let stays_here = self.queue.role_with(&key, Some(attributes)) == FileRole::Scratch;
        // With `--fsync local`, writing must go on without the store.
        let waits = !stays_here && self.queue.services.settings.fsync == Durability::Store;
        if !receipt.is_done_already() {
            if waits {
                self.store_earlier_changes(&path).await?;
            }
            self.make_copy(stays_here).await?;
            crash_point("linked");
        }
        if waits {
            self.store_or_take_back(&path, &key).await?;
        }
        self.queue.namespace.resolver.peek(&path).await.ok_or(WriteError::NotFound)
    }

    /// A table keeps its commits in one folder, and its data beside that. So this is about all that is below the folder
    /// above: the caller's closed files, whatever other nodes have there, and the removal of an earlier file of the name.
    async fn store_earlier_changes(&self, path: &SourcePath) -> Result<()> {
        let table_root = path.parent().parent();
        let tree = paths::as_folder(&table_root.relative);
        let original = self.link.original.staged().map(|file| file.id);
        let earlier = |table: &ChangeTable| {
            let is_data = |id: &ChangeId| {
                let change = &table[*id];
                let is_original = original.is_some() && change.file() == original;
                change.is_put() && change.owner == *self.link.owner && !is_original && intents::is_sendable(table, *id)
            };
            table.below(&tree).filter(is_data).chain(view::changes_of_name(table, &path.relative)).collect::<Vec<_>>()
        };
        wait_for_closes(self.queue, Closes::KnownLast, earlier).await;
        let mut waiter = Waiter::new(self.queue, Urgency::Awaited);
        tokio::try_join!(
            waiter.until_all_stored(earlier),
            barrier::flush_folder(self.queue, &table_root, STUCK_TIMEOUT)
        )?;
        Ok(())
    }

    async fn make_copy(&self, stays_here: bool) -> Result<()> {
        let Link { original, bytes, attributes, to, owner, receipt } = self.link;
        if bytes.is_none() {
            self.files.wait_for_copy(original).await?;
        }
        let mut duplicate = None;
        if let Some(staged) = original.staged() {
            if let Some(reason) = Pool::Staging.run(|io| self.files.damage_of(io, &staged)).await {
                let path = original.path().map(|path| path.in_mount()).unwrap_or_default();
                return Err(WriteError::NotPublished { path, status: UploadStatus::Interrupted, reason });
            }
            if bytes.is_none() {
                duplicate = Some(Pool::Staging.run(|io| self.files.duplicate(io, &staged, attributes.mtime)).await?);
            }
        }
        let content = match (bytes, &duplicate) {
            (Some(bytes), _) => NewContent::Bytes(bytes),
            (None, Some((staged, size))) => NewContent::Staged(staged, *size),
            (None, None) if stays_here => return Err(WriteError::NeedsCopy),
            (None, None) => NewContent::StoredAs(original),
        };
        let new = NewInode {
            parent: to.folder,
            name: to.name,
            kind: original.kind,
            attributes,
            content,
            if_taken: IfTaken::Fail,
            is_link: true,
            receipt,
        };
        let made = self.names.create(new, owner).await;
        if let Some((unused, _)) = duplicate.filter(|(staged, _)| self.queue.staged_file(staged.id).is_none()) {
            unused.remove_when_unused();
        }
        made.map(drop)
    }

    /// Unless the store takes the copy, the name goes again.
    async fn store_or_take_back(&self, path: &SourcePath, key: &str) -> Result<()> {
        let mut waiter = Waiter::new(self.queue, Urgency::Awaited);
        let outcome = waiter.until_stored(|queue| queue.table().changes_at(key).to_vec()).await;
        let Err(error) = outcome else {
            // An earlier daemon may have taken it back, and died before it could say so.
            let store = &self.queue.source.store;
            if self.link.receipt.is_done_already()
                && !found(store.head(key).await)?.is_some_and(|head| is_ours(self.queue, key, &head))
            {
                return Err(WriteError::Exists);
            }
            // Or a power cut could bring back a record that takes a later version for a conflict.
            return self.queue.save_durably().await;
        };
        self.queue
            .edit(|locked| {
                if let Some(id) = locked.queue.table().current(key) {
                    locked.queue.take_back(id);
                }
            })
            .await;
        crash_point("link-taken-back");
        intents::tell(self.queue, &[path]).await;
        let is_conflict = matches!(error, WriteError::NotPublished { status: UploadStatus::Conflict, .. });
        if !is_conflict {
            return Err(error);
        }
        // The winner may have removed the name again by now. But a large file's conflict may also be at its original.
        let is_taken = self.queue.namespace.resolver.recheck(path).await?.is_some() || self.link.bytes.is_some();
        Err(if is_taken { WriteError::Exists } else { error })
    }
}
