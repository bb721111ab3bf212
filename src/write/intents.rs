//! Telling the group what this node has under way at each name, so that other nodes see a change before the store does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::queue::{Change, ChangeId, ChangeState, ChangeTable, FileRole, StagedState, UploadStatus, path_of};
use super::shared_queue::SharedQueue;
use super::waiter::{STUCK_TIMEOUT, Waiter};
use super::{IfTaken, Result, WriteError, view};
use crate::clock::Instant;
use crate::group::wire::{ClosedName, Invalidation, NameState, PendingName};
use crate::group::{Group, Reservation, Reserved};
use crate::namespace::{DirEntry, FileInfo, Kind, Need, SourcePath};
use crate::paths;
use crate::runtime::Blocking;
use crate::store::{ObjectVersion, Precondition, Urgency};

/// Each attempt but the last has found the name removed by another node, and has had that delete sent.
const MAX_RESERVATION_ATTEMPTS: usize = 4;
/// A node that has only stood still finds its group again within this.
const MAJORITY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a rename waits for another node's rename of the same name.
const RIVAL_RENAME_TIMEOUT: Duration = Duration::from_secs(10);
const LOOK_FOR_RIVAL_EVERY: Duration = Duration::from_millis(20);
const LOOK_FOR_MAJORITY_EVERY: Duration = Duration::from_millis(200);

/// Whether a file may have been closed for good, although the kernel has yet to confirm that.
fn is_closing(table: &ChangeTable, file: &StagedState) -> bool {
    file.confirm_close_by.is_some_and(|deadline| deadline > table.now)
}

/// Whether hurrying a change could get it into the store now.
pub fn is_sendable(table: &ChangeTable, id: ChangeId) -> bool {
    let change = &table[id];
    let is_half_written = table.file_of(change).is_some_and(|file| file.is_half_written() && !is_closing(table, file));
    change.dirty_since.is_some() && !is_half_written && !needs_a_person(table, change)
}

/// Whether the store has a closed file that this mount still shows from the staging folder, because the kernel has yet
/// to confirm the close, or a reader is using it. The mount would not notice if another node changed it.
fn is_lingering(table: &ChangeTable, id: ChangeId) -> bool {
    let is_closed = |file: &StagedState| !file.is_open || is_closing(table, file);
    let is_stored = table.key(&table[id].key).is_some_and(|key| matches!(key.base, Precondition::Version(_)));
    table[id].dirty_since.is_none() && is_stored && table.file_of(&table[id]).is_some_and(is_closed)
}

/// Gives up the lingering files among some changes, for a peer that is about to change their names. Their readers read
/// on. A file that a mapping may still write to stays, so that such a write becomes a conflict and is not lost.
pub async fn give_up_lingering(queue: &SharedQueue, find: impl Fn(&ChangeTable) -> Vec<ChangeId>) {
    queue
        .edit(|locked| {
            for id in find(locked.queue.table()) {
                let table = locked.queue.table();
                let is_unused = |change: &Change| change.due.is_none() && !change.has_started();
                let is_closed = |change: &Change| table.file_of(change).is_some_and(|file| !file.is_open);
                if table.is_current(id) && is_lingering(table, id) && is_unused(&table[id]) && is_closed(&table[id]) {
                    locked.queue.take_back(id);
                }
            }
        })
        .await;
}

/// Other nodes are not shown such a change, or it would keep them from the version that has won.
fn needs_a_person(table: &ChangeTable, change: &Change) -> bool {
    let is_conflict = change.last_error.as_ref().is_some_and(|error| error.status == UploadStatus::Conflict);
    is_conflict || table.file_of(change).is_some_and(|file| file.damage.is_some())
}

fn closed_name(table: &ChangeTable, id: ChangeId) -> ClosedName {
    let change = &table[id];
    let staged_size = table.file_of(change).and_then(|file| file.ordered_at.or(file.whole_at)).map(|stamp| stamp.size);
    let size = staged_size.or_else(|| Some(table.stored_origin(id)?.1.size)).unwrap_or(0);
    let suffix = Kind::of_key(&change.key).suffix().to_owned();
    ClosedName { suffix, size, modified: change.closed_at, attributes: change.attributes }
}

fn state_of(table: &ChangeTable, path: &str) -> NameState {
    let mut ids = view::changes_of_name(table, path);
    ids.retain(|id| table[*id].role != FileRole::Scratch && table[*id].state != ChangeState::Cancelled);
    let unsent = ids.iter().map(|id| &table[*id]).find(|change| change.is_put() && change.dirty_since.is_some());
    let mut current = ids.iter().copied().filter(|id| table.is_current(*id));
    let pending = match current.clone().rfind(|id| !table[*id].is_delete()) {
        Some(shown) => {
            // While a file is written anew, its last save may still be on its way.
            let saves = table.changes_at(&table[shown].key).iter().copied();
            let saved = saves.rev().find(|id| ids.contains(id) && !table[*id].is_delete() && is_sendable(table, *id));
            // The version that the store has counts while a file is open, so that needs no intent.
            let is_open = table.file_of(&table[shown]).is_some_and(|file| file.is_open);
            let is_new = table.key(&table[shown].key).is_some_and(|key| key.base == Precondition::Nothing);
            match saved.or(is_lingering(table, shown).then_some(shown)) {
                Some(closed) => Some(PendingName::Closed(closed_name(table, closed))),
                None => (is_open && is_new).then_some(PendingName::Open { attributes: table[shown].attributes }),
            }
        }
        None => current.any(|id| is_sendable(table, id)).then_some(PendingName::Removed),
    };
    NameState { pending, unsent_by: unsent.map(|change| change.owner.uid) }
}

/// For the end of a step that has touched these keys. It only changes memory.
pub fn record(io: &Blocking, queue: &SharedQueue, keys: BTreeSet<Arc<str>>) {
    let Some(group) = &queue.services.group else { return };
    let holder = &group.intents().holder;
    for key in keys {
        let path = queue.path(&key);
        // A folder's change can end with no request, when the store gets a file in it.
        if key.ends_with('/') && queue.read(|table| table.key(&key).is_none()) {
            let resolver = &queue.namespace.resolver;
            let outcome = match resolver.peek_blocking(io, &path) {
                Some(entry) if entry.info.is_folder() => Invalidation::Put(ObjectVersion::default()),
                // Its change was taken back, as when a removal is undone.
                None if !resolver.is_known(io, &path) => Invalidation::Changed,
                Some(_) | None => Invalidation::Deleted,
            };
            holder.record_stored(&path.address(), paths::split(&key).1, outcome);
        }
        let mut state = queue.read(|table| state_of(table, path_of(&key)));
        // A link that has replaced a file, or the other way round, is stored before the old key is deleted.
        if state.pending == Some(PendingName::Removed)
            && let Some(DirEntry { info, .. }) = queue.namespace.resolver.peek_blocking(io, &path)
            && !info.is_folder()
        {
            let FileInfo { kind, version, modified, attributes, .. } = info;
            let closed = ClosedName { suffix: kind.suffix().to_owned(), size: version.size, modified, attributes };
            state.pending = Some(PendingName::Closed(closed));
        }
        holder.record(&path.address(), state);
    }
}

/// Returns once other nodes see a change that the store has just taken.
pub async fn announce_stored(queue: &SharedQueue, key: &str, mut invalidation: Invalidation) {
    let Some(group) = &queue.services.group else { return };
    let holder = &group.intents().holder;
    let path = queue.path(key);
    // A file that has replaced a link has another key, so the link's delete does not mean that the name has gone.
    if matches!(invalidation, Invalidation::Deleted)
        && queue.namespace.resolver.peek(&path).await.is_some_and(|entry| entry.info.kind != Kind::of_key(key))
    {
        invalidation = Invalidation::Changed;
    }
    holder.record_stored(&path.address(), paths::split(key).1, invalidation.clone());
    futures_util::join!(
        holder.tell([path.parent().folder_address()].into()),
        group.announce_to_members_without_intents(queue.source.store.address(key), invalidation),
    );
}

/// Returns once the coordinators know of the changes so far at and below these paths. False if a commit marker on
/// another node could still miss them.
pub async fn tell(queue: &SharedQueue, paths: &[&SourcePath]) -> bool {
    let Some(group) = &queue.services.group else { return true };
    let holder = &group.intents().holder;
    let mut folders = BTreeSet::new();
    for path in paths {
        folders.insert(path.parent().folder_address());
        folders.extend(holder.folders_within(&path.folder_address()));
    }
    holder.tell(folders).await
}

/// For the end of a call that has changed these paths. Where the group cannot be told, the store is, so that no
/// commit marker can overtake the files.
pub async fn publish(queue: &SharedQueue, paths: &[&SourcePath]) -> Result<()> {
    if tell(queue, paths).await {
        return Ok(());
    }
    let closed_files = |table: &ChangeTable| {
        let changes = paths.iter().flat_map(|path| SharedQueue::changes_within(table, &path.relative));
        changes.filter(|id| table[*id].is_put() && is_sendable(table, *id)).collect()
    };
    Waiter::new(queue, Urgency::Awaited).until_all_stored(closed_files).await
}

/// The same for a folder that has been removed, renamed or given other rights, which other kernels may have cached.
pub async fn expire_folder_on_peers(queue: &SharedQueue, folder: &SourcePath) {
    if let Some(group) = &queue.services.group {
        group.intents().expire_name_on_peers(folder.address()).await;
    }
}

/// With `is_exclusive` the caller counts on being the only one to get the name, which a minority cannot promise.
async fn reserve_once(group: &Group, path: &SourcePath, pending: &PendingName, is_exclusive: bool) -> Result<Reserved> {
    let began = Instant::now();
    loop {
        let reserved = group.intents().holder.reserve(path.address(), pending.clone()).await;
        if !is_exclusive || reserved.is_witnessed || reserved.reservation.is_none() || !group.is_in_minority() {
            return Ok(reserved);
        }
        drop(reserved);
        if began.elapsed() >= MAJORITY_TIMEOUT {
            return Err(WriteError::NoMajority(path.in_mount()));
        }
        tokio::time::sleep(LOOK_FOR_MAJORITY_EVERY).await;
    }
}

/// Keeps other nodes from making a name, until this one has. It fails if one of them already has, unless the store has
/// that by now: then it is on record afterwards.
pub async fn reserve(
    queue: &SharedQueue,
    path: &SourcePath,
    pending: PendingName,
    if_taken: IfTaken,
) -> Result<Option<Reservation>> {
    let Some(group) = &queue.services.group else { return Ok(None) };
    if queue.role_of(&path.relative) == FileRole::Scratch {
        return Ok(None);
    }
    let remote = &queue.namespace.remote;
    for _ in 0..MAX_RESERVATION_ATTEMPTS {
        let Reserved { reservation, others, .. } =
            reserve_once(group, path, &pending, if_taken == IfTaken::Fail).await?;
        remote.record_stored(&path.parent(), &others).await;
        if reservation.is_some() {
            return Ok(reservation);
        }
        if others.intents.iter().any(|other| other.pending != PendingName::Removed) {
            return Err(WriteError::Exists);
        }
        if remote.is_removal_ignored(path) {
            return Ok(None);
        }
        match remote.flush_intents(path, &others.intents, Need::Change).await {
            // The delete is stuck. It will spare a later version, so the stored one can be overwritten instead.
            Err(_) if if_taken == IfTaken::Truncate => {
                remote.ignore_removal(path);
                return Err(WriteError::Exists);
            }
            outcome => outcome?,
        };
    }
    Err(WriteError::Busy)
}

/// Keeps other nodes from moving a name away, until this one has. It fails if one of them already has.
pub async fn reserve_source(queue: &SharedQueue, path: &SourcePath) -> Result<Option<Reservation>> {
    let Some(group) = &queue.services.group else { return Ok(None) };
    if queue.role_of(&path.relative) == FileRole::Scratch {
        return Ok(None);
    }
    let began = Instant::now();
    while began.elapsed() < RIVAL_RENAME_TIMEOUT {
        let Reserved { reservation, others, .. } =
            group.intents().holder.reserve(path.address(), PendingName::Leaving).await;
        queue.namespace.remote.record_stored(&path.parent(), &others).await;
        let rivals = others.intents.iter().filter(|other| group.is_reachable(other.holder));
        let has_rival = |fits: fn(&PendingName) -> bool| rivals.clone().any(|other| fits(&other.pending));
        // A version of this node's own is not the one that the others have moved or are saving.
        let is_shared = queue.namespace.local.inode_at(path).is_none();
        if is_shared && has_rival(|pending| *pending == PendingName::Removed) {
            return Err(WriteError::NotFound);
        }
        // The node that closed it may be about to rename it. That is not waited for long, since it may still be mapped.
        if is_shared
            && has_rival(|pending| matches!(pending, PendingName::Closed(_)))
            && began.elapsed() < STUCK_TIMEOUT
        {
            queue.namespace.remote.flush(path, Need::Change).await?;
        } else if !has_rival(|pending| *pending == PendingName::Leaving) {
            return Ok(reservation);
        }
        tokio::time::sleep(LOOK_FOR_RIVAL_EVERY).await;
    }
    Err(WriteError::Busy)
}
