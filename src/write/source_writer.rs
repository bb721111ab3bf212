//! Write-back for one writable source: its parts, and the commands that act on all of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::authors::{AuthorFilter, Authors};
use super::executor::Executor;
use super::files::Files;
use super::link::{Link, Linker};
use super::names::Names;
use super::quarantine::Quarantine;
use super::queue::{ChangeId, ChangeState, ChangeTable, Discarded, Refusal, Seq, UploadStatus, path_of};
use super::recovery::Recovery;
use super::rename::{Rename, Renamer};
use super::report::{self, Pending};
use super::shared_queue::SharedQueue;
use super::survivors::Survivors;
use super::uploader::Uploader;
use super::waiter::{Closes, Waiter, wait_for_closes};
use super::{Result, WriteBack, WriteError, barrier, intents, wait_for_resent_requests};
use crate::clock::{Instant, Timestamp};
use crate::group::wire::{Blocker, Scope, Selection};
use crate::namespace::{DirEntry, Inode, Kind, Namespace, SourcePath};
use crate::runtime::{Blocking, Pool};
use crate::staging::StagedId;
use crate::store::{Head, Precondition, Urgency, found};
use crate::user::{Permissions, User};

const MAINTAIN_EVERY: Duration = Duration::from_secs(1);
/// Some stores take one write a second to an object.
const SEND_FOLDER_TIMES_EVERY: Duration = Duration::from_secs(2);

/// Its tasks are those of its source. When they have been stopped, it sends nothing more.
pub struct SourceWriter {
    pub files: Arc<Files>,
    pub names: Names,
    pub(super) queue: Arc<SharedQueue>,
    executor: Arc<Executor>,
    quarantine: Arc<Quarantine>,
}

async fn abort_abandoned_uploads(executor: Arc<Executor>) {
    loop {
        tokio::time::sleep(MAINTAIN_EVERY).await;
        executor.uploader.abort_abandoned().await;
    }
}

async fn send_folder_times(executor: Arc<Executor>) {
    loop {
        tokio::time::sleep(SEND_FOLDER_TIMES_EVERY).await;
        executor.markers.send_times("").await;
    }
}

async fn seal_closed_files(queue: Arc<SharedQueue>, files: Arc<Files>) {
    queue.services.handles_known.cancelled().await;
    loop {
        tokio::time::sleep(MAINTAIN_EVERY).await;
        let seal = |io: &Blocking| {
            files.seal_closed(io);
            if queue.read(ChangeTable::len) > 0 {
                queue.staging().keep_ballast(io);
            }
        };
        Pool::Staging.run(seal).await;
    }
}

async fn close_unclaimed_files(queue: Arc<SharedQueue>, files: Arc<Files>, open: Vec<StagedId>) {
    queue.services.handles_known.cancelled().await;
    wait_for_resent_requests().await;
    Pool::Staging.run(|io| files.close_unclaimed(io, &open)).await;
}

/// The failed changes at or below `tree`. Unless `only_failed`, also any change of a file at exactly that path.
fn chosen(table: &ChangeTable, tree: &str, only_failed: bool) -> Vec<ChangeId> {
    let mut ids = SharedQueue::changes_within(table, tree);
    ids.retain(|id| {
        let change = &table[*id];
        // The files of the marker that this removes may be changing already, so it must not come back (W2).
        let clears_old_marker = change.is_delete() && change.is_marker() && !table.is_current(*id);
        let is_at_path = path_of(&change.key) == tree && !change.key.ends_with('/');
        let is_named = !only_failed && is_at_path && !clears_old_marker;
        change.state != ChangeState::Cancelled && (table.has_failed(*id) || is_named)
    });
    ids
}

fn is_conflict(table: &ChangeTable, id: ChangeId) -> bool {
    table[id].last_error.as_ref().is_some_and(|error| error.status == UploadStatus::Conflict)
}

fn give_back_changes(io: &Blocking, queue: &SharedQueue, quarantine: &Quarantine) -> Result<()> {
    queue.services.pending_changes.fetch_sub(queue.read(ChangeTable::len), Relaxed);
    let left = Recovery::left_by(io, queue, quarantine)?;
    queue.services.unclaimed.lock().add(left);
    Ok(())
}

impl SourceWriter {
    /// Takes the source's changes from the journal, and starts draining. After an error they are still there to take.
    /// `inherited` are the source's inodes that the kernel got from earlier daemons.
    pub fn start(
        io: &Blocking,
        services: &Arc<WriteBack>,
        namespace: Arc<Namespace>,
        inherited: Vec<Arc<Inode>>,
    ) -> Result<Self> {
        let queue = SharedQueue::new(namespace, services.clone());
        let uploader = Uploader::load(io, queue.clone())?;
        let recovery = services.unclaimed.lock().take_source(&queue.source.store.address(""));
        let survivors = Survivors::new(inherited, services.receipts.new_files());
        let quarantine = Arc::new(recovery.restore(io, &queue, &survivors));
        survivors.show(io, &queue);
        queue.former_keys().sweep(io, |file| queue.read(|table| table.file(file).is_some()));
        if let Err(error) = queue.save_durably_blocking(io) {
            let _ = give_back_changes(io, &queue, &quarantine);
            return Err(error);
        }
        services.add_store(&queue.source.store);
        let files = Files::new(queue.clone());
        let executor = Executor::start(queue.clone(), uploader, quarantine.clone());
        queue.source.tasks.spawn(abort_abandoned_uploads(executor.clone()));
        queue.source.tasks.spawn(send_folder_times(executor.clone()));
        queue.source.tasks.spawn(seal_closed_files(queue.clone(), files.clone()));
        let open: Vec<StagedId> = queue.read(|table| {
            let files = table.ids().into_iter().filter_map(|id| table[id].file());
            files.filter(|file| table.file(*file).is_some_and(|state| state.is_open)).collect()
        });
        if !open.is_empty() {
            queue.source.tasks.spawn(close_unclaimed_files(queue.clone(), files.clone(), open));
        }
        Ok(Self { names: Names::new(queue.clone(), files.clone()), files, queue, executor, quarantine })
    }

    /// Puts the queue's timers off by the time for which its clock has stood still. Call it just before
    /// `WriteBack::finish_take_over`, which lets that clock run again.
    pub async fn end_pause(&self) {
        self.queue.edit(|locked| locked.queue.end_pause(Instant::now())).await;
    }

    /// Waits until the kernel has confirmed each recent close, but no longer than a second after it.
    pub async fn wait_for_closes(&self) {
        wait_for_closes(&self.queue, Closes::All, ChangeTable::ids).await;
    }

    /// Leaves what is pending to the next writer that is started for this source. Its tasks must have been stopped,
    /// and no file of it may be open.
    pub fn close(self, io: &Blocking) -> Result<()> {
        self.files.seal_closed(io);
        let saved = self.queue.save_durably_blocking(io);
        saved.and(give_back_changes(io, &self.queue, &self.quarantine))
    }

    /// Whether its queue has anything, be it only a scratch file.
    pub fn has_changes(&self) -> bool {
        self.queue.read(ChangeTable::len) > 0
    }

    pub async fn rename(&self, rename: Rename<'_>) -> Result<()> {
        Renamer { queue: &self.queue, files: &self.files, names: &self.names, rename }.run().await
    }

    pub async fn link(&self, link: Link<'_>) -> Result<DirEntry> {
        Linker { queue: &self.queue, files: &self.files, names: &self.names, link }.run().await
    }

    /// Returns once the other nodes of the group see what has been done at a path.
    pub async fn publish(&self, path: &SourcePath) -> Result<()> {
        intents::publish(&self.queue, &[path]).await
    }

    pub async fn expire_folder_on_peers(&self, folder: &SourcePath) {
        intents::expire_folder_on_peers(&self.queue, folder).await;
    }

    /// What the store lacks at or below `tree`.
    pub async fn pending(&self, tree: &str) -> Vec<Pending> {
        Pool::Staging.run(|io| report::pending(io, &self.queue, &self.quarantine, tree, None)).await
    }

    /// Sends every earlier write at or below `tree` that `filter` admits and that can be sent. Returns the rest of those.
    pub async fn sync(&self, tree: &str, filter: &AuthorFilter) -> Vec<Pending> {
        let find = |table: &ChangeTable| {
            let mut ids = SharedQueue::changes_within(table, tree);
            ids.retain(|id| filter.admits(&Authors::of(table, *id, self.queue.source.access)));
            ids
        };
        // A file that is sent while it counts as open stays staged, and becomes pending again.
        wait_for_closes(&self.queue, Closes::KnownLast, find).await;
        Pool::Staging.run(|io| self.queue_unannounced_writes(io, find)).await;
        let mut waiter = Waiter::new(&self.queue, Urgency::First);
        // Whatever has failed is among what is returned.
        let _ = waiter.until_all_stored(find).await;
        self.executor.caught_up().await;
        self.executor.markers.send_times(tree).await;
        let _ = self.queue.save_durably().await;
        if let Some(group) = &self.queue.services.group {
            group.intents().settle().await;
        }
        if !self.queue.source.store.is_down() {
            self.executor.uploader.abort_abandoned().await;
        }
        let describe = |io: &Blocking| report::pending(io, &self.queue, &self.quarantine, tree, Some(waiter.through));
        let mut left = Pool::Staging.run(describe).await;
        left.retain(|change| change.authors.as_ref().is_none_or(|authors| filter.admits(authors)));
        left
    }

    /// Logs and mapped files change with no close to say so.
    fn queue_unannounced_writes(&self, io: &Blocking, find: impl Fn(&ChangeTable) -> Vec<ChangeId>) {
        let step = self.queue.begin_step(io);
        let mut stamps = Vec::new();
        for id in self.queue.read(find) {
            let clean_file = self.queue.read(|table| table[id].file().filter(|_| table[id].dirty_since.is_none()));
            if let Some(staged) = clean_file.and_then(|file| self.queue.staged_file(file)) {
                stamps.push((id, staged.stamp(io).ok()));
            }
        }
        step.edit(|locked| {
            for (id, stamp) in stamps {
                let table = locked.queue.table();
                let state = table.file_of(&table[id]);
                let is_half_written = state.zip(stamp).is_some_and(|(state, stamp)| state.is_half_written_at(stamp));
                if !is_half_written {
                    locked.queue.staged().may_have_changed(id);
                }
            }
        });
    }

    /// With a `user`, only those of the chosen changes that are wholly that user's.
    fn chosen_of(&self, table: &ChangeTable, tree: &str, only_failed: bool, user: Option<u32>) -> Vec<ChangeId> {
        let mut ids = chosen(table, tree, only_failed);
        ids.retain(|id| user.is_none_or(|uid| Authors::of(table, *id, self.queue.source.access).are_only(uid)));
        ids
    }

    /// The keys of a user's conflicts at which the store has nothing that the user may not replace, and what it has.
    async fn replaceable_by(&self, user: &User, tree: &str) -> Result<BTreeMap<Arc<str>, Precondition>> {
        let conflicts: Vec<Arc<str>> = self.queue.read(|table| {
            let ids = self.chosen_of(table, tree, false, Some(user.uid)).into_iter();
            ids.filter(|id| is_conflict(table, *id)).map(|id| table[id].key.clone()).collect()
        });
        let source = &self.queue.source;
        let mut replaceable = BTreeMap::new();
        for key in conflicts {
            let folder = self.permissions_of_folder(&self.queue.path(&key).parent()).await?;
            let may_replace = |head: &Head| {
                user.may_replace(source.access.permissions(Kind::File, Some(head.metadata.attributes)), folder)
            };
            let stored = match found(source.store.head(&key).await)? {
                None => Precondition::Nothing,
                Some(head) if may_replace(&head) => Precondition::Version(head.version),
                Some(_) => continue,
            };
            replaceable.insert(key, stored);
        }
        Ok(replaceable)
    }

    async fn permissions_of_folder(&self, folder: &SourcePath) -> Result<Permissions> {
        let namespace = &self.queue.namespace;
        let mut entry = namespace.resolve(folder, Timestamp::now()).await?.ok_or(WriteError::NotFound)?;
        namespace.attributes.load(folder, &mut entry).await?;
        Ok(folder.source.access.permissions(Kind::Folder, entry.info.attributes))
    }

    /// Sends stuck changes again as they are, over whatever the store has. Returns how many.
    /// A `user` retries only their own, and only over what they may replace.
    pub async fn retry(&self, tree: &str, user: Option<&User>) -> Result<usize> {
        let uid = user.map(|user| user.uid);
        let replaceable = match user {
            Some(user) => Some(self.replaceable_by(user, tree).await?),
            None => None,
        };
        for lost in self.quarantine.within(tree) {
            self.queue.namespace.resolver.revalidate(&self.queue.path(&lost.key)).await;
        }
        let retry = |io: &Blocking| {
            let step = self.queue.begin_step(io);
            let quarantined = self.quarantine.look_up(io, tree, uid);
            let count = step.edit(|locked| {
                let table = locked.queue.table();
                let mut stuck = self.chosen_of(table, tree, false, uid);
                if let Some(replaceable) = &replaceable {
                    stuck.retain(|id| !is_conflict(table, *id) || replaceable.contains_key(&table[*id].key));
                }
                for id in &stuck {
                    let key = &locked.queue.table()[*id].key;
                    let seen = replaceable.as_ref().and_then(|replaceable| replaceable.get(key)).cloned();
                    locked.queue.retry(*id, seen.unwrap_or(Precondition::Anything));
                }
                stuck.len() + self.quarantine.release(locked, quarantined)
            });
            self.queue.save_durably_blocking(io).map(|()| count)
        };
        Pool::Staging.run(retry).await
    }

    /// Drops stuck changes, so that the mount shows what the store has. Returns how many.
    /// If one has to stay, the error names it, and the others are dropped all the same. A `user` drops only their own.
    pub async fn discard(&self, tree: &str, user: Option<u32>) -> Result<usize> {
        let (quarantined, Discarded { keys, refusal }) = self
            .queue
            .edit(|locked| {
                let quarantined = self.quarantine.discard(locked, tree, user);
                // A healthy newer write to the path of a quarantined file is not what was meant.
                let ids = self.chosen_of(locked.queue.table(), tree, !quarantined.is_empty(), user);
                (quarantined, locked.queue.discard(&ids, user))
            })
            .await;
        let save = |io: &Blocking| {
            self.queue.save_durably_blocking(io)?;
            // While the journal names a file, it stays. A later mount sweeps it up once no record does.
            for lost in &quarantined {
                lost.file.detach(io);
            }
            Result::Ok(())
        };
        let saved = Pool::Staging.run(save).await;
        for key in &keys {
            self.queue.namespace.resolver.revalidate(&self.queue.path(key)).await;
        }
        saved?;
        let path = |key: &str| self.queue.path(key).in_mount();
        match refusal {
            Some(Refusal { key, needed_by }) => {
                Err(WriteError::ChangeNeeded { path: path(&key), needed_by: path(&needed_by) })
            }
            None => Ok(keys.len() + quarantined.len()),
        }
    }

    /// The part of this source that a peer's question is about: a folder with its slash, or one name.
    fn part_in(&self, scope: &Scope) -> Option<String> {
        let root = self.queue.source.store.address("");
        match &scope.every_change {
            Some(Selection::Name { name, .. }) => {
                Some(self.queue.source.path_at(&[scope.tree.as_str(), name].concat())?.relative)
            }
            Some(Selection::All) | None => {
                scope.tree.strip_prefix(&root).or(root.starts_with(&scope.tree).then_some("")).map(str::to_owned)
            }
        }
    }

    /// Before a peer takes some names: a file that is sent while it counts as open becomes pending again.
    pub async fn wait_for_closes_in(&self, scope: &Scope) {
        if let Some(part) = self.part_in(scope) {
            wait_for_closes(&self.queue, Closes::All, |table| SharedQueue::changes_within(table, path_of(&part))).await;
        }
    }

    /// A peer's question. Hurries the files in its scope that were closed before `moment`, which is from
    /// `WriteBack::new_moment`. Returns when they are sent, or at `deadline` with one that is not.
    pub async fn flush_for_peer(&self, scope: &Scope, moment: u64, deadline: Instant) -> Option<Blocker> {
        let part = &self.part_in(scope)?;
        if let Some(Selection::Name { will_change, .. }) = scope.every_change {
            let path = self.queue.source.path(part);
            return barrier::answer_for_name(&self.queue, &path, will_change, Seq(moment), deadline).await;
        }
        let is_askers =
            |uid, job: &Option<String>| scope.owner.as_ref().is_none_or(|asker| asker.uid == uid && asker.job == *job);
        let mut lost = self.quarantine.within(part).into_iter();
        if let Some(lost) =
            lost.find(|file| file.record.was_dirty && is_askers(file.record.owner.uid, &file.record.owner.job))
        {
            let stuck_reason = Some("it was set aside after a crash; retry or discard it there".into());
            return Some(Blocker { what: self.queue.path(&lost.key).in_mount(), stuck_reason });
        }
        barrier::answer(&self.queue, part, scope, Seq(moment), deadline).await
    }
}
