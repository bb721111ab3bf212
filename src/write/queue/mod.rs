//! The core of write-back: one source's pending changes, as a state machine with no I/O.
//!
//! Each method of `Queue` and of `StagedFileEvents` is an event. The caller supplies the time with `begin`, and
//! afterwards `end` settles every change into its state and returns what has to be done in the world.
//!
//! A change starts as a *draft*, which a rename or an unlink can still merge away. When it is due it
//! is *planned*: its dependencies are recorded, all on older plans. A put may then be *frozen* into
//! its owner's batch. A key can have several changes, which run in order.

mod batches;
mod change;
mod discard;
mod drafts;
mod moves;
mod outcome;
mod pause;
mod planner;
mod replacement;
mod restore;
mod scheduler;
mod staged;
mod table;
mod turns;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

pub use change::{
    Change, ChangeId, ChangeState, FileRole, Fingerprint, LastError, Operation, Origin, OriginVersion, Owner, Plan,
    Published, Seq, Sequence, StagedState, UploadStatus,
};
pub use discard::{Discarded, Refusal};
use drafts::{add, editable, mark_dirty};
pub use moves::{Move, replaces_checkpoint};
pub use outcome::{Attempt, AttemptError, AttemptOutcome, Finality};
pub use planner::{markers_last, markers_that_need};
pub use replacement::Replacement;
pub use restore::Recovered;
use scheduler::Scheduler;
pub use scheduler::{blockers, is_anybody_removing, waits_for_later_marker};
pub use staged::{Opening, StagedFileEvents};
pub use table::ChangeTable;

use crate::cache::Stamp;
use crate::clock::{Instant, Timestamp};

use crate::staging::StagedId;
use crate::store::{LINK_SUFFIX, Precondition, Urgency};

/// A closed file waits this long, because a rename, chmod or unlink so often follows.
pub const SETTLE: Duration = Duration::from_millis(500);
/// A delete waits until its owner has removed nothing for this long.
const REMOVAL_SETTLE: Duration = Duration::from_secs(1);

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

/// The pending changes of one source, and the order in which they go to the store.
///
/// Events come between `begin` and `end`. After `end`, each change's state says what it waits for, and it waits only
/// for changes that were planned before it (W4).
pub struct Queue {
    table: ChangeTable,
    scheduler: Scheduler,
    log_interval: Duration,
    pauses: pause::Pauses,
}

impl Queue {
    pub fn new(sequence: Sequence, now: Instant, log_interval: Duration, has_peers: bool) -> Self {
        Self {
            table: ChangeTable::new(sequence, now),
            scheduler: Scheduler::new(has_peers),
            log_interval,
            pauses: pause::Pauses::default(),
        }
    }

    pub fn table(&self) -> &ChangeTable {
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
        self.table.unsaved_notes.clear();
    }

    /// The change that the mount shows a staged file by.
    pub fn current_of(&self, file: StagedId) -> Option<ChangeId> {
        staged::current_of(&self.table, file)
    }

    pub fn staged(&mut self) -> StagedFileEvents<'_> {
        StagedFileEvents::new(&mut self.table, self.log_interval)
    }

    /// A folder has been made, or may have become empty. In the second case `change` has no attributes.
    pub fn make_folder(&mut self, change: Change, base: Precondition) {
        let attributes = change.attributes;
        let id = match self.table.current(&change.key).filter(|id| !self.table[*id].is_delete()) {
            Some(id) => editable(&mut self.table, id, false),
            None => add(&mut self.table, change, base),
        };
        self.table.edit(id, |change| change.attributes = attributes.or(change.attributes));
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
        let id = editable(&mut self.table, id, false);
        self.table.edit(id, |change| change.attributes = attributes);
        if self.table[id].dirty_since.is_none() {
            mark_dirty(&mut self.table, id, SETTLE);
        }
    }

    /// A new name is to be a copy of an object that has no pending change.
    pub fn copy(&mut self, change: Change, base: Precondition) {
        let id = add(&mut self.table, change, base);
        mark_dirty(&mut self.table, id, SETTLE);
        // It is planned now, while nothing later can have changed what it reads.
        batches::sweep(&mut self.table);
        planner::plan(&mut self.table, id);
    }

    /// A name has been removed. `base` is what the mount has seen there.
    pub fn delete(&mut self, key: &str, owner: &Owner, role: FileRole, base: Precondition) {
        drafts::delete(&mut self.table, key, owner.clone(), role, base);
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
        if matches!(self.table[id].state, ChangeState::Sleeping(_)) && self.table[id].due > Some(now) {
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
        self.table.next_to_start().is_some()
    }

    /// Each attempt must be given back to `finish`.
    pub fn start(&mut self) -> Option<Attempt> {
        self.table.next_to_start().map(|id| outcome::start(&mut self.table, id))
    }

    pub fn finish(&mut self, attempt: &Attempt, outcome: AttemptOutcome) {
        outcome::finish(&mut self.table, attempt, outcome, self.log_interval);
    }

    /// A person wants a stuck change sent as it is. One in conflict then replaces what `replaces` allows.
    pub fn retry(&mut self, id: ChangeId, replaces: Precondition) {
        let change = self.table[id].clone();
        if change.last_error.is_some_and(|error| error.status == UploadStatus::Conflict) {
            self.table.edit_key(&change.key, |key| key.base = replaces);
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
    pub fn discard(&mut self, chosen: &[ChangeId], user: Option<u32>) -> Discarded {
        discard::discard(&mut self.table, chosen, user)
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

    /// Has the records of a file's changes written again.
    pub fn save_file(&mut self, file: StagedId) {
        self.table.edit_file(file, |_| {});
    }

    /// Has a change's note written again, or removed if it no longer holds.
    pub fn save_note(&mut self, id: ChangeId) {
        self.table.unsaved_notes.insert(id, self.table[id].key.clone());
    }

    /// Makes every change that a crash has left due, as if it had just been closed if it had not. A file that is still
    /// open is left to its writer.
    pub fn resume(&mut self) {
        let is_open = |table: &ChangeTable, id: ChangeId| table.file_of(&table[id]).is_some_and(|file| file.is_open);
        for id in self.table.ids() {
            if self.table[id].role == FileRole::Scratch {
                scheduler::mark_clean(&mut self.table, id);
            }
            if is_open(&self.table, id) {
                staged::resume_open(&mut self.table, id);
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
            if !is_open(&self.table, id) {
                staged::retract_marker_if_overwritten(&mut self.table, id);
            }
        }
    }

    /// After `resume`, if the programs have outlived the daemon.
    pub fn resume_under_programs(&mut self) {
        pause::resume_under_programs(&mut self.table);
    }

    /// Before `begin`, in a daemon that wakes up for every timer unless it is kept from that.
    pub fn skip_pause(&mut self, now: Instant) {
        self.pauses.skip(&mut self.table, now);
    }

    /// The programs go on at `now`. The time since the last event has not passed for them.
    pub fn end_pause(&mut self, now: Instant) {
        pause::end_pause(&mut self.table, now);
    }
}
