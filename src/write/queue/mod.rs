//! The core of write-back: one source's pending changes, as a state machine with no I/O.
//!
//! Each method of `Queue` is an event. The caller supplies the time with `begin`, and afterwards
//! `end` settles every change into its state and returns what has to be done in the world.
//!
//! A change starts as a *draft*, which a rename or an unlink can still merge away. When it is due it
//! is *planned*: its dependencies are recorded, all on older plans. A put may then be *frozen* into
//! its owner's batch. A key can have several changes, which run in order.

mod batches;
mod change;
mod discard;
mod moves;
mod outcome;
mod planner;
mod replacement;
mod restore;
mod scheduler;
mod table;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

pub use change::{
    Change, ChangeId, FileState, Fingerprint, LastError, Operation, Origin, OriginVersion, Owner, Plan, Published,
    Role, Seq, Sequence, State, Status,
};
pub use discard::{Discarded, Refusal};
pub use moves::{Move, replaces_checkpoint};
pub use outcome::{Attempt, AttemptError, Finality, Outcome};
pub use planner::{markers_last, markers_that_need};
pub use replacement::Replacement;
pub use restore::Recovered;
use scheduler::Scheduler;
pub use scheduler::{blockers, is_anybody_removing, waits_for_later_marker};
pub use table::Table;

use crate::cache::Stamp;
use crate::clock::{Instant, Timestamp};
use crate::paths;
use crate::staging::StagedId;
use crate::store::{LINK_SUFFIX, Precondition, Urgency};

/// A closed file waits this long, because a rename, chmod or unlink so often follows.
pub const SETTLE: Duration = Duration::from_millis(500);
/// A delete waits until its owner has removed nothing for this long.
const REMOVAL_SETTLE: Duration = Duration::from_secs(1);
/// If a `close` was the last one, the kernel says so well within this.
const RELEASE_FOLLOWS_WITHIN: Duration = Duration::from_secs(1);

/// What the queue needs done, or wants known.
#[derive(Debug)]
pub enum Effect {
    /// The store now has at this key what the mount shows.
    Stored(Arc<str>),
    /// What the mount shows at this key has been given up.
    Reverted(Arc<str>),
    /// The bytes of this pending copy are now at another key.
    OriginMoved(ChangeId),
    /// No change needs this staged file any longer. If its record was durable, then the end of the
    /// record must be too before the file goes.
    Release {
        file: StagedId,
        was_durable: bool,
    },
    /// The running attempt should stop.
    Cancel(ChangeId),
    Expedite(ChangeId, Urgency),
    /// The change goes once `peers_answered` has been called for it.
    AskPeers(ChangeId),
    /// A newer checkpoint has taken the place of the one that this key was in.
    Skipped(Arc<str>),
    Stalled(Arc<str>, LastError),
}

/// The path that a key stands for.
pub fn path_of(key: &str) -> &str {
    key.strip_suffix('/').or(key.strip_suffix(LINK_SUFFIX)).unwrap_or(key)
}

fn add(table: &mut Table, change: Change, base: Precondition) -> ChangeId {
    let id = ChangeId(table.sequence.tick().0);
    table.insert(id, change, base);
    id
}

/// Gives a change its place in the order, as of now, and makes it due within `delay`.
fn mark_dirty(table: &mut Table, id: ChangeId, delay: Duration) {
    if table[id].role == Role::Scratch {
        return;
    }
    let moment = table.sequence.tick();
    let due = table.now.checked_add(delay);
    let wall_clock = table.wall_clock;
    table.edit(id, |change| {
        change.dirty_since = change.dirty_since.or(Some(moment));
        change.closed = moment;
        change.closed_at = wall_clock;
        change.due = change.due.into_iter().chain(due).min();
        change.dirty_until = None;
    });
    table.to_reconsider.extend(table.predecessor(id));
}

fn delete(table: &mut Table, key: &str, owner: Owner, role: Role, base: Precondition) {
    let role = if role == Role::Scratch { Role::Data } else { role };
    table.account_mut(&owner).last_removal = Some(table.now);
    if let Some(namesake) = table.delete_of_namesake(key) {
        table.edit(namesake, |delete| delete.superseded_by = None);
    }
    if role == Role::Marker {
        // Deletes that came so long before their marker's as to be planned must wait for it all the same.
        for earlier in table.below(paths::split(key).0).collect::<Vec<_>>() {
            if planner::can_be_unplanned(table, earlier) {
                planner::unplan(table, earlier);
            }
        }
    }
    let id = add(table, Change::new(key, Operation::Delete, owner, role), base);
    mark_dirty(table, id, REMOVAL_SETTLE);
}

fn mark_damaged(table: &mut Table, file: StagedId, reason: String) {
    if table.file(file).is_none_or(|state| state.damage.is_some()) {
        return;
    }
    let error = LastError { status: Status::Interrupted, reason: reason.clone(), at: table.now };
    table.edit_file(file, |state| state.damage = Some(reason));
    for id in table.changes_of_file(file).filter(|id| table[*id].state == State::Running).collect::<Vec<_>>() {
        table.effects.push(Effect::Cancel(id));
    }
    let newest = table.changes_of_file(file).next_back();
    if let Some(id) = newest {
        table.effects.push(Effect::Stalled(table[id].key.clone(), error));
    }
}

/// Whether the store has an upload's bytes already, because they were fsynced before they were closed.
fn is_stored_by_fsync(table: &Table, upload: &Change) -> bool {
    let (Some(key), Some(file)) = (table.key(&upload.key), table.file_of(upload)) else { return false };
    let is_same_file = key.published.as_ref().map(|published| published.file) == upload.file();
    // After a crash it is not known which state of the file was stored.
    let is_unchanged = key.published_at.as_deref().is_none_or(|stored| Some(*stored) == file.whole_at);
    file.was_fsynced && is_same_file && is_unchanged
}

/// How a handle opens a staged file.
#[derive(Clone, Copy)]
pub struct Opening {
    /// Every handle that is open on it only appends.
    pub is_log: bool,
    pub truncates: bool,
}

pub struct Queue {
    table: Table,
    scheduler: Scheduler,
    log_interval: Duration,
}

impl Queue {
    pub fn new(sequence: Sequence, now: Instant, log_interval: Duration, has_peers: bool) -> Self {
        Self { table: Table::new(sequence, now), scheduler: Scheduler::new(has_peers), log_interval }
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    pub fn begin(&mut self, now: Instant, wall_clock: Timestamp) {
        self.table.now = now;
        self.table.wall_clock = wall_clock;
    }

    pub fn end(&mut self) -> Vec<Effect> {
        self.scheduler.run(&mut self.table);
        std::mem::take(&mut self.table.effects)
    }

    /// Every change is now on its way to the journal as it is.
    pub fn mark_saved(&mut self) {
        self.table.unsaved.clear();
    }

    /// The change that the mount shows a staged file by.
    pub fn current_of(&self, file: StagedId) -> Option<ChangeId> {
        self.table.changes_of_file(file).rev().find(|id| self.table.is_current(*id))
    }

    /// A name gets a new staged file, which counts as open so that a crash right here publishes
    /// nothing. `copy_of` describes it if it starts as a copy of the stored object.
    pub fn stage(&mut self, change: Change, base: Precondition, copy_of: Option<(Stamp, Published)>) {
        let key = change.key.clone();
        let file = change.file();
        if self.table.key(&key).is_none() {
            add(&mut self.table, change, base);
            self.table.edit_key(&key, |key| {
                key.published = copy_of.map(|(_, published)| Box::new(published));
                key.published_at = copy_of.map(|(stamp, _)| Box::new(stamp));
            });
        } else {
            add(&mut self.table, change, base);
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
        has_bytes && self.current_of(file).is_some_and(|id| batches::can_be_finished(&self.table, id))
    }

    /// A handle opens a staged file for writing.
    pub fn open(&mut self, file: StagedId, opening: Opening, writer: &Owner) {
        let Some(id) = self.current_of(file) else { return };
        let table = &mut self.table;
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
            state.writer = Some(writer.clone());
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
        let Some(id) = self.current_of(file) else { return };
        // Each state of a marker has files of its own to wait for, so none goes out unannounced.
        let is_log = is_log && !self.table[id].is_marker();
        self.table.edit_file(file, |state| state.is_log = is_log);
        let due = self.table.now.checked_add(self.log_interval).filter(|_| is_log);
        self.table.edit_in_memory(id, |change| change.due = change.due.or(due));
    }

    /// The current change of a key, or a successor if that one can take on nothing more.
    fn editable(&mut self, id: ChangeId, has_new_bytes: bool) -> ChangeId {
        let old = &self.table[id];
        // A plan says what the marker's earlier bytes wait for, which is not enough for later ones.
        let is_outdated = has_new_bytes && old.is_marker() && old.plan.is_some();
        if !is_outdated && !old.has_started() {
            return id;
        }
        let mut change = Change::new(&old.key, old.operation, old.owner.clone(), old.role);
        change.attributes = old.attributes;
        if old.operation == Operation::Copy {
            change.origin = Some(Origin { key: old.key.clone(), version: OriginVersion::ResultOf(id) });
        }
        let successor = add(&mut self.table, change, Precondition::Anything);
        if is_outdated {
            mark_dirty(&mut self.table, successor, SETTLE);
            batches::drop_change(&mut self.table, id);
        }
        successor
    }

    /// A staged file, as it is at `stamp`, is to reach the store.
    fn mark_file_dirty(&mut self, file: StagedId, stamp: Option<Stamp>) -> Option<ChangeId> {
        let id = self.current_of(file)?;
        let state = self.table.file(file)?;
        let has_new_bytes = state.ordered_at != stamp;
        let delay = if state.is_log { self.log_interval } else { SETTLE };
        self.table.edit_file(file, |state| state.ordered_at = stamp);
        let id = self.editable(id, has_new_bytes);
        if has_new_bytes && self.table[id].is_marker() {
            // An earlier change would send these bytes too, without the files that they mark (W2).
            for earlier in self.table.changes_of_file(file).filter(|other| *other != id).collect::<Vec<_>>() {
                mark_dirty(&mut self.table, id, delay);
                batches::drop_change(&mut self.table, earlier);
            }
        }
        if has_new_bytes || self.table[id].dirty_since.is_none() {
            mark_dirty(&mut self.table, id, delay);
        }
        self.table.edit_in_memory(id, |change| change.dirty_until = None);
        Some(id)
    }

    /// A descriptor has been closed. The kernel reports the last close only later, so the file takes
    /// its place in the order now, and gives it up if it turns out to stay open.
    pub fn flush(&mut self, file: StagedId, stamp: Stamp, is_last: bool) {
        let is_firm = |id: ChangeId| self.table[id].dirty_since.is_some() && self.table[id].dirty_until.is_none();
        let was_firm = self.current_of(file).is_some_and(|id| is_firm(id) && !self.table[id].has_started());
        let is_being_sent = self.current_of(file).is_some_and(|id| is_firm(id) && self.table[id].has_started());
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
            self.retract_marker_if_overwritten(id);
        }
    }

    /// W2, for a checkpoint that is saved over an old one with nothing removed first. The old marker
    /// leaves the store before the files under it are replaced, if any of those is still a draft.
    fn retract_marker_if_overwritten(&mut self, id: ChangeId) {
        let table = &mut self.table;
        let marker = &table[id];
        let is_stored = |key: &str| table.key(key).is_some_and(|key| key.base != Precondition::Nothing);
        if marker.role != Role::Marker || !marker.has_new_bytes() || marker.plan.is_some() || !is_stored(&marker.key) {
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
        if change.dirty_since.is_none() && change.role != Role::Scratch && self.table.is_current(id) {
            let id = self.editable(id, false);
            mark_dirty(&mut self.table, id, Duration::ZERO);
        }
    }

    /// The kernel has stopped using a file for passthrough, so it may now become a cached one.
    pub fn unused(&mut self, file: StagedId) {
        let Some(id) = self.current_of(file) else { return };
        let due = self.table.now + SETTLE;
        self.table.edit_in_memory(id, |change| change.due = change.due.or(Some(due)));
        self.table.wake(id);
    }

    /// Keeps a file that lacks something its writer sent from replacing a good object.
    pub fn damaged(&mut self, file: StagedId, reason: String) {
        mark_damaged(&mut self.table, file, reason);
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
            None => drop(self.table.unsealed.insert(file)),
            Some(_) => self.table.edit_file(file, |state| {
                state.whole_at = stamp;
                state.is_sealed = true;
            }),
        }
    }

    /// A folder has been made, or may have become empty.
    pub fn make_folder(&mut self, change: Change, base: Precondition) {
        let attributes = change.attributes;
        let id = match self.table.current(&change.key).filter(|id| !self.table[*id].is_delete()) {
            Some(id) => self.editable(id, false),
            None => add(&mut self.table, change, base),
        };
        self.table.edit(id, |change| change.attributes = attributes);
        mark_dirty(&mut self.table, id, SETTLE);
    }

    /// `change` is what it takes if nothing is pending at its key. `stamp` is a staged file's new one,
    /// if its time has been set.
    pub fn set_attributes(&mut self, change: Change, base: Precondition, stamp: Option<Stamp>) {
        let attributes = change.attributes;
        let Some(id) = self.table.current(&change.key) else {
            let id = add(&mut self.table, change, base);
            return mark_dirty(&mut self.table, id, SETTLE);
        };
        if self.table.file_of(&self.table[id]).is_some_and(|file| file.is_open) {
            return self.table.edit(id, |change| change.attributes = attributes);
        }
        if let Some(file) = self.table[id].file().filter(|_| stamp.is_some()) {
            self.table.edit_file(file, |state| {
                state.whole_at = stamp;
                state.is_sealed = false;
                state.opens += 1;
            });
        }
        let id = self.editable(id, false);
        self.table.edit(id, |change| change.attributes = attributes);
        if self.table[id].dirty_since.is_none() {
            mark_dirty(&mut self.table, id, SETTLE);
        }
    }

    /// A name has been removed. `base` is what the mount has seen there.
    pub fn delete(&mut self, key: &str, owner: &Owner, role: Role, base: Precondition) {
        delete(&mut self.table, key, owner.clone(), role, base);
    }

    /// Whether an owner has removed something so lately that it may be in the middle of an `rm -r`.
    pub fn is_removing(&self, owner: &Owner) -> bool {
        scheduler::still_removing_until(&self.table, owner).is_some()
    }

    /// One call of an `rm -r` can take seconds, which is no sign that it has ended.
    pub fn set_removing(&mut self, owner: &Owner, is_under_way: bool) {
        let now = self.table.now;
        let account = self.table.account_mut(owner);
        account.last_removal = Some(now);
        account.removals_under_way =
            account.removals_under_way.saturating_add_signed(if is_under_way { 1 } else { -1 });
        self.table.touched_owners.insert(owner.clone());
    }

    pub fn rename(&mut self, moves: Vec<Move>, owner: &Owner) {
        moves::rename(&mut self.table, moves, owner);
    }

    /// A pending delete has turned out to be for a version that is gone.
    pub fn spare(&mut self, id: ChangeId) {
        let table = &mut self.table;
        let is_alone = table.is_current(id) && table.predecessor(id).is_none();
        // One that makes way for a file or link goes on, to become a conflict.
        if is_alone && !table[id].has_started() && !table.makes_way_for_namesake(id) {
            outcome::withdraw(table, id);
        }
    }

    /// Holds back changes to a key while open handles still need its object.
    pub fn hold_key(&mut self, key: &str) {
        self.scheduler.hold_key(key);
        for id in self.table.changes_at(key).to_vec() {
            self.table.wake(id);
        }
    }

    pub fn release_key(&mut self, key: &str) {
        self.scheduler.release_key(&mut self.table, key);
    }

    pub fn hurry(&mut self, id: ChangeId, urgency: Urgency) {
        scheduler::hurry(&mut self.table, id, urgency);
    }

    /// Ends the wait after a failure.
    pub fn try_again(&mut self, id: ChangeId) {
        let now = self.table.now;
        if matches!(self.table[id].state, State::Sleeping(_)) && self.table[id].due > Some(now) {
            self.table.edit_in_memory(id, |change| change.due = Some(now));
            self.table.wake(id);
        }
    }

    /// The answer counts only for the plan that the change had when the question was put.
    pub fn peers_answered(&mut self, id: ChangeId, order: Seq) {
        if self.table.get(id).and_then(|change| change.plan).is_some_and(|plan| plan.order == order) {
            self.table.edit_in_memory(id, |change| change.peers_have_answered = true);
            self.table.wake(id);
        }
    }

    pub fn can_start(&self) -> bool {
        Scheduler::next_to_start(&self.table).is_some()
    }

    /// Each attempt must be given back to `finish`.
    pub fn start(&mut self) -> Option<Attempt> {
        Scheduler::next_to_start(&self.table).map(|id| outcome::start(&mut self.table, id))
    }

    pub fn finish(&mut self, attempt: &Attempt, outcome: Outcome) {
        outcome::finish(&mut self.table, attempt, outcome, self.log_interval);
    }

    /// A person wants a stuck change sent as it is, over whatever the store has.
    pub fn retry(&mut self, id: ChangeId) {
        let change = self.table[id].clone();
        if change.last_error.is_some_and(|error| error.status == Status::Conflict) {
            self.table.edit_key(&change.key, |key| key.base = Precondition::Anything);
        }
        if let Operation::Upload(file) = change.operation {
            self.table.edit_file(file, |state| state.damage = None);
        }
        let now = self.table.now;
        self.table.edit(id, |change| {
            change.last_error = None;
            change.due = Some(now);
        });
    }

    /// Drops a change, so that the mount shows what came before it.
    pub fn take_back(&mut self, id: ChangeId) {
        restore::take_back(&mut self.table, id);
    }

    /// Like `take_back`, for a person. A change stays if a checkpoint or another file counts on it.
    pub fn discard(&mut self, chosen: &[ChangeId]) -> Discarded {
        discard::discard(&mut self.table, chosen)
    }

    pub fn load(&mut self, recovered: Vec<Recovered>) {
        restore::load(&mut self.table, recovered);
    }

    /// An upload turns out to have reached the store before the crash.
    pub fn forget(&mut self, id: ChangeId) {
        for reader in self.table.readers_of(id) {
            self.table.edit(reader, |reader| reader.origin = None);
        }
        outcome::withdraw(&mut self.table, id);
    }

    pub fn undo_replacement(&mut self, replacement: &Replacement) -> bool {
        replacement.undo(&mut self.table)
    }

    pub fn undo_deletes(&mut self, lost: &[(Owner, Seq)], reused: &BTreeSet<String>) -> Vec<Arc<str>> {
        restore::undo_deletes(&mut self.table, lost, reused)
    }

    /// Makes every change that a crash has left due, as if it had just been closed if it had not.
    pub fn resume(&mut self) {
        for id in self.table.ids() {
            if self.table[id].role == Role::Scratch {
                scheduler::mark_clean(&mut self.table, id);
            } else if self.table[id].dirty_since.is_none() && self.table.is_current(id) {
                scheduler::mark_clean(&mut self.table, id);
                mark_dirty(&mut self.table, id, Duration::ZERO);
            }
        }
        for id in self.table.ids() {
            // The crash may have come while it was about to be postponed.
            if self.table[id].is_delete() && self.table[id].is_marker() && planner::clears_the_way(&self.table, id) {
                batches::hold_until_removal_ends(&mut self.table, id);
            }
            self.retract_marker_if_overwritten(id);
        }
    }

    /// Queues a file that is whole as it stands: a symlink, or one that a person has released.
    pub fn put_whole(&mut self, change: Change, base: Precondition, stamp: Option<Stamp>) {
        let Some(file) = change.file() else { return };
        add(&mut self.table, change, base);
        self.close(file, stamp);
    }
}
