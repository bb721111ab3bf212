//! What happens to a staged file, from its first open until it is sealed, and what that means for its changes.

use std::time::Duration;

use super::drafts::{add, editable, mark_dirty};
use super::{
    Change, ChangeId, ChangeState, ChangeTable, FileRole, LastError, Operation, Owner, Published, UploadStatus,
};
use super::{Effect, SETTLE, batches, scheduler};
use crate::cache::Stamp;
use crate::paths;
use crate::staging::StagedId;
use crate::store::Precondition;

/// If a `close` was the last one, the kernel says so well within this.
const RELEASE_FOLLOWS_WITHIN: Duration = Duration::from_secs(1);

/// How a handle opens a staged file.
#[derive(Clone, Copy)]
pub struct Opening {
    /// Every handle that is open on it only appends.
    pub is_log: bool,
    pub truncates: bool,
}

/// The events of a `Queue` that are about one staged file. They keep its `StagedState` true, and make its current
/// change dirty whenever it has bytes that are whole.
pub struct StagedFileEvents<'a> {
    table: &'a mut ChangeTable,
    log_interval: Duration,
}

impl<'a> StagedFileEvents<'a> {
    pub(super) fn new(table: &'a mut ChangeTable, log_interval: Duration) -> Self {
        Self { table, log_interval }
    }

    /// A name gets a new staged file, which counts as open so that a crash right here publishes
    /// nothing. `copy_of` describes it if it starts as a copy of the stored object.
    pub fn stage(&mut self, change: Change, base: Precondition, copy_of: Option<(Stamp, Published)>) {
        let key = change.key.clone();
        let file = change.file();
        let is_first_change = self.table.key(&key).is_none();
        add(self.table, change, base);
        if is_first_change {
            self.table.edit_key(&key, |key| {
                key.published = copy_of.map(|(_, published)| Box::new(published));
                key.published_at = copy_of.map(|(stamp, _)| Box::new(stamp));
            });
        }
        if let Some(file) = file {
            self.table.edit_file(file, |state| {
                state.is_open = true;
                state.whole_at = copy_of.map(|(stamp, _)| stamp);
            });
        }
    }

    /// Whether a file that is about to be truncated is worth keeping until its successor is whole.
    pub fn is_worth_keeping(&self, file: StagedId) -> bool {
        let has_bytes = self.table.file(file).is_some_and(|state| state.whole_at.is_some_and(|at| at.size > 0));
        has_bytes && current_of(self.table, file).is_some_and(|id| batches::can_be_finished(self.table, id))
    }

    /// A handle opens a staged file for writing.
    pub fn open(&mut self, file: StagedId, opening: Opening, writer: &Owner) {
        let Some(id) = current_of(self.table, file) else { return };
        let table = &mut *self.table;
        // What was to be sent under an earlier name is about to change.
        for other in table.changes_of_file(file).collect::<Vec<_>>() {
            if table.get(other).is_some_and(|other| other.key != table[id].key) {
                batches::drop_change(table, other);
            }
        }
        for other in table.changes_of_file(file).collect::<Vec<_>>() {
            table.edit(other, |change| change.origin = None);
        }
        if !opening.is_log {
            batches::call_off_removed_markers(table, file);
        }
        // An empty new file, as `touch` and `mkstemp` leave it, is nothing to wait for.
        let is_new =
            table.key(&table[id].key).is_some_and(|key| key.base == Precondition::Nothing && key.changes.len() == 1);
        let is_empty =
            table.file(file).is_some_and(|state| !state.is_open && state.whole_at.is_some_and(|at| at.size == 0));
        if is_new && is_empty && !table[id].has_started() {
            scheduler::mark_clean(table, id);
        }
        table.edit_file(file, |state| {
            state.is_open = true;
            state.opens += 1;
            state.record_writer(writer);
            state.closing_at = None;
            state.confirm_close_by = None;
            // Writing a file anew is one way to resolve it, and so is repairing it after a crash.
            let is_first_open_since_mount = state.opens == 1;
            if opening.truncates || (state.was_fsynced && is_first_open_since_mount) {
                state.damage = None;
            }
            if opening.truncates {
                state.was_fsynced = false;
                state.is_sealed = false;
                state.is_forced = false;
                state.is_modified = true;
            }
        });
        self.set_log(file, opening.is_log);
    }

    /// Whether every handle that is open on a file only appends.
    pub fn set_log(&mut self, file: StagedId, is_log: bool) {
        let Some(id) = current_of(self.table, file) else { return };
        // Each state of a marker has files of its own to wait for, so none goes out unannounced.
        let is_log = is_log && !self.table[id].is_marker();
        self.table.edit_file(file, |state| state.is_log = is_log);
        let due = self.table.now.checked_add(self.log_interval).filter(|_| is_log);
        self.table.edit_in_memory(id, |change| change.due = change.due.or(due));
    }

    /// A staged file, as it is at `stamp`, is to reach the store.
    fn mark_file_dirty(&mut self, file: StagedId, stamp: Option<Stamp>) -> Option<ChangeId> {
        let id = current_of(self.table, file)?;
        let state = self.table.file(file)?;
        let has_new_bytes = state.ordered_at != stamp;
        let delay = if state.is_log { self.log_interval } else { SETTLE };
        self.table.edit_file(file, |state| state.ordered_at = stamp);
        let id = editable(self.table, id, has_new_bytes);
        if has_new_bytes && self.table[id].is_marker() {
            // An earlier change would send these bytes too, without the files that they mark (W2).
            for earlier in self.table.changes_of_file(file).filter(|other| *other != id).collect::<Vec<_>>() {
                mark_dirty(self.table, id, delay);
                batches::drop_change(self.table, earlier);
            }
        }
        if has_new_bytes || self.table[id].dirty_since.is_none() {
            mark_dirty(self.table, id, delay);
        }
        self.table.edit_in_memory(id, |change| change.dirty_until = None);
        Some(id)
    }

    /// A descriptor has been closed. The kernel reports the last close only later, so the file takes
    /// its place in the order now, and gives it up if it turns out to stay open.
    pub fn flush(&mut self, file: StagedId, stamp: Stamp, is_last: bool) {
        let is_firm = |id: ChangeId| self.table[id].dirty_since.is_some() && self.table[id].dirty_until.is_none();
        let was_firm = current_of(self.table, file).is_some_and(|id| is_firm(id) && !self.table[id].has_started());
        let is_being_sent = current_of(self.table, file).is_some_and(|id| is_firm(id) && self.table[id].has_started());
        let until = self.table.now + RELEASE_FOLLOWS_WITHIN;
        self.table.edit_file(file, |state| {
            state.closing_at = is_last.then_some(stamp);
            state.confirm_close_by = Some(until);
            state.is_modified = state.whole_at != Some(stamp);
        });
        // A second change would outlast the fsync that forces this one, and send whatever is written next.
        if is_being_sent && self.table.file(file).is_some_and(|state| state.ordered_at == Some(stamp)) {
            return;
        }
        if let Some(id) = self.mark_file_dirty(file, Some(stamp)).filter(|_| !was_firm) {
            self.table.edit_in_memory(id, |change| change.dirty_until = Some(until));
        }
    }

    /// The `close` has yet to return, so the kernel cannot have confirmed it.
    pub fn prolong_flush(&mut self, file: StagedId) {
        let until = self.table.now + RELEASE_FOLLOWS_WITHIN;
        if self.table.file(file).is_none_or(|state| state.confirm_close_by.is_none()) {
            return;
        }
        self.table.edit_file(file, |state| state.confirm_close_by = Some(until));
        if let Some(id) = current_of(self.table, file) {
            self.table.edit_in_memory(id, |change| change.dirty_until = change.dirty_until.and(Some(until)));
        }
    }

    /// The last handle that could write to a file has gone.
    pub fn close(&mut self, file: StagedId, stamp: Option<Stamp>) {
        self.table.edit_file(file, |state| {
            state.is_sealed &= state.whole_at == stamp;
            state.whole_at = stamp;
            state.is_open = false;
            state.confirm_close_by = None;
            state.is_modified = false;
            state.is_forced = false;
        });
        if let Some(id) = self.mark_file_dirty(file, stamp) {
            retract_marker_if_overwritten(self.table, id);
        }
    }

    /// An fsync has put a file on the disk as it was at `stamp`.
    pub fn fsynced(&mut self, file: StagedId, stamp: Stamp, must_be_stored: bool) {
        let Some(state) = self.table.file(file) else { return };
        let is_known = state.whole_at == Some(stamp) && state.is_sealed && !state.is_open;
        self.table.edit_file(file, |state| {
            state.whole_at = Some(stamp);
            state.is_sealed = true;
            state.was_fsynced = true;
            state.is_modified = false;
            // With nobody waiting, it goes only as it was synced: the next write may be half of something.
            state.is_forced |= state.is_open && must_be_stored;
        });
        if !is_known {
            self.mark_file_dirty(file, Some(stamp));
        }
    }

    /// Logs and mapped files change with no close to say so.
    pub fn may_have_changed(&mut self, id: ChangeId) {
        let change = &self.table[id];
        if change.dirty_since.is_none() && change.role != FileRole::Scratch && self.table.is_current(id) {
            let id = editable(self.table, id, false);
            mark_dirty(self.table, id, Duration::ZERO);
        }
    }

    /// The kernel has stopped using a file for passthrough, so it may now become a cached one.
    pub fn unused(&mut self, file: StagedId) {
        let Some(id) = current_of(self.table, file) else { return };
        let due = self.table.now + SETTLE;
        self.table.edit_in_memory(id, |change| change.due = change.due.or(Some(due)));
        self.table.wake(id);
    }

    /// Keeps a file that lacks something its writer sent from replacing a good object.
    pub fn damaged(&mut self, file: StagedId, reason: String) {
        mark_damaged(self.table, file, reason);
    }

    /// The closed files that are not on the disk yet, each with its count of opens.
    pub fn take_unsealed(&mut self) -> Vec<(StagedId, u64)> {
        let files = std::mem::take(&mut self.table.unsealed).into_iter();
        let closed =
            |file| self.table.file(file).filter(|state| !state.is_open && !state.is_sealed && state.damage.is_none());
        files.filter_map(|file| Some((file, closed(file)?.opens))).collect()
    }

    /// A file is on the disk as of `stamp`, unless it has been opened since. `None` asks again later.
    pub fn sealed(&mut self, file: StagedId, opens: u64, stamp: Option<Stamp>) {
        match stamp {
            _ if self.table.file(file).is_none_or(|state| state.opens != opens) => {}
            None => {
                self.table.unsealed.insert(file);
            }
            Some(_) => self.table.edit_file(file, |state| {
                state.whole_at = stamp;
                state.is_sealed = true;
            }),
        }
    }

    /// Queues a file that is whole as it stands: a symlink, or one that a person has released.
    pub fn put_whole(&mut self, change: Change, base: Precondition, stamp: Option<Stamp>) {
        let Some(file) = change.file() else { return };
        add(self.table, change, base);
        self.close(file, stamp);
    }
}

/// Puts back what the journal does not record of a change whose file has stayed open through a restart.
pub fn resume_open(table: &mut ChangeTable, id: ChangeId) {
    let Some((file, state)) = table[id].file().zip(table.file_of(&table[id]).cloned()) else { return };
    let until = table.now + RELEASE_FOLLOWS_WITHIN;
    // Any close may be the last. It leaves a file dirty, unless that is a scratch file.
    if state.closing_at.is_some() || table[id].dirty_since.is_some() || table[id].role == FileRole::Scratch {
        table.edit_file(file, |state| state.confirm_close_by = Some(until));
    }
    // If it has no whole state that the store lacks, only the close of a duplicate can have made it dirty.
    let published = table.key(&table[id].key).and_then(|key| key.published.as_deref());
    let is_owed = state.whole_at.is_some() && published.is_none_or(|published| published.file != file);
    table.edit_in_memory(id, |change| {
        if change.dirty_since.is_none() && !state.is_log {
            change.due = None;
        } else if change.dirty_since.is_some() && !is_owed {
            change.dirty_until = Some(until);
        }
    });
}

/// The change that the mount shows a staged file by.
pub fn current_of(table: &ChangeTable, file: StagedId) -> Option<ChangeId> {
    table.changes_of_file(file).rev().find(|id| table.is_current(*id))
}

pub fn mark_damaged(table: &mut ChangeTable, file: StagedId, reason: String) {
    if table.file(file).is_none_or(|state| state.damage.is_some()) {
        return;
    }
    let error = LastError { status: UploadStatus::Interrupted, reason: reason.clone(), at: table.now };
    table.edit_file(file, |state| state.damage = Some(reason));
    for id in table.changes_of_file(file).filter(|id| table[*id].state == ChangeState::Running).collect::<Vec<_>>() {
        table.effects.push(Effect::Cancel(id));
    }
    let newest = table.changes_of_file(file).next_back();
    if let Some(id) = newest {
        table.effects.push(Effect::Stalled(table[id].key.clone(), error));
    }
}

/// Whether the store has an upload's bytes already, because they were fsynced before they were closed.
pub fn is_stored_by_fsync(table: &ChangeTable, upload: &Change) -> bool {
    let (Some(key), Some(file)) = (table.key(&upload.key), table.file_of(upload)) else { return false };
    let is_same_file = key.published.as_ref().map(|published| published.file) == upload.file();
    // After a crash it is not known which state of the file was stored.
    let is_unchanged = key.published_at.as_deref().is_none_or(|stored| Some(*stored) == file.whole_at);
    file.was_fsynced && is_same_file && is_unchanged
}

/// W2, for a checkpoint that is saved over an old one with nothing removed first. The old marker
/// leaves the store before the files under it are replaced, if any of those is still a draft.
pub fn retract_marker_if_overwritten(table: &mut ChangeTable, id: ChangeId) {
    let marker = &table[id];
    let is_stored = |key: &str| table.key(key).is_some_and(|key| key.base != Precondition::Nothing);
    if marker.role != FileRole::Marker || !marker.has_new_bytes() || marker.plan.is_some() || !is_stored(&marker.key) {
        return;
    }
    // The store's marker is then not an old one.
    if is_stored_by_fsync(table, marker) {
        return;
    }
    let is_overwrite = |other: &Change| {
        let is_draft = other.plan.is_none() && other.dirty_since.is_some() && !other.is_marker();
        let is_log = table.file_of(other).is_some_and(|file| file.is_log);
        is_draft && other.has_new_bytes() && is_stored(&other.key) && !is_log
    };
    let overwrites = table.below(paths::split(&marker.key).0).any(|other| is_overwrite(&table[other]));
    if overwrites && table.changes_at(&marker.key).len() == 1 {
        let marker = marker.clone();
        let removal = Change::new(&marker.key, Operation::Delete, marker.owner.clone(), marker.role);
        let removal = add(table, removal, Precondition::Anything);
        mark_dirty(table, removal, SETTLE);
        add(table, marker, Precondition::Anything);
        table.remove(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::{Instant, Timestamp};
    use crate::write::queue::{Queue, Sequence};

    #[test]
    fn a_close_that_is_slow_to_return_keeps_its_place() {
        let (file, began) = (StagedId(1), Instant::now());
        let mut queue = Queue::new(Sequence::default(), began, Duration::ZERO, true);
        let mut is_in_order_after = |elapsed: Duration, event: &dyn Fn(&mut StagedFileEvents<'_>)| {
            queue.begin(began + elapsed, Timestamp::now());
            event(&mut queue.staged());
            queue.end();
            queue.current_of(file).is_some_and(|id| queue.table()[id].dirty_since.is_some())
        };
        let change = Change::new("shard", Operation::Upload(file), Owner { uid: 0, job: None }, FileRole::Data);
        assert!(is_in_order_after(Duration::ZERO, &|events| {
            events.stage(change.clone(), Precondition::Nothing, None);
            events.flush(file, Stamp { size: 1, changed: Timestamp::now() }, false);
        }));
        assert!(is_in_order_after(RELEASE_FOLLOWS_WITHIN * 3 / 4, &|events| events.prolong_flush(file)));
        assert!(is_in_order_after(RELEASE_FOLLOWS_WITHIN * 3 / 2, &|_| {}));
        assert!(!is_in_order_after(RELEASE_FOLLOWS_WITHIN * 2, &|_| {}));
    }
}
