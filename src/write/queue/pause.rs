//! The pause between two daemons of a mount, which the programs outlive.
//!
//! They can do nothing during it, so it must not count as time in which a save or an `rm -r` has come to rest, or in
//! which the kernel would have confirmed a close (W2, W3). The journal has no timers. So the waits that may have been
//! running begin again at recovery, and the queue's clock then stands still until the handles have been taken over.
//!
//! The same goes for a daemon that has stood still, as in a machine that was paused.

use std::collections::BTreeSet;
use std::time::Duration;

use super::table::ChangeTable;
use super::{SETTLE, scheduler};
use crate::clock::Instant;

/// A timer that is this late shows that the daemon has stood still.
const MAX_TIMER_LATENESS: Duration = Duration::from_millis(250);
/// A timer is put off until this long after the pause at most, and not again soon, so that it does fire on a machine
/// that is always late.
const MAX_POSTPONEMENT: Duration = Duration::from_secs(1);
const MIN_PAUSE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Pauses {
    latest: Option<Instant>,
}

impl Pauses {
    /// For just before the clock moves on to `now`.
    pub fn skip(&mut self, table: &mut ChangeTable, now: Instant) {
        let Some((due, _)) = table.next_wake_up() else { return };
        if now - due > MAX_TIMER_LATENESS && self.latest.is_none_or(|latest| now - latest > MIN_PAUSE_INTERVAL) {
            self.latest = Some(now);
            table.now = due.checked_sub(MAX_POSTPONEMENT).map_or(table.now, |at| at.max(table.now));
            end_pause(table, now);
        }
    }
}

/// Begins again the waits that the last daemon may have been in.
pub fn resume_under_programs(table: &mut ChangeTable) {
    let now = table.now;
    for id in table.ids() {
        let change = &table[id];
        let is_settling = change.plan.is_none() && change.dirty_since.is_some();
        let may_be_removing = change.called_off_at.is_some() || (is_settling && change.is_delete());
        // This has no time limit: it is better to put a delete off again than to take a marker's files from under it.
        if may_be_removing {
            let owner = change.owner.clone();
            table.account_mut(&owner).last_removal = Some(now);
        }
        // An older change does not settle again, so that a row of short-lived daemons still gets to upload it.
        let is_recent = table.wall_clock.since(table[id].closed_at) < scheduler::LONGEST_REMOVAL;
        if is_settling && is_recent {
            table.edit_in_memory(id, |change| change.due = change.due.map(|due| due.max(now + SETTLE)));
        }
    }
}

/// Moves the clock on to `now`, and every timer by as much.
pub fn end_pause(table: &mut ChangeTable, now: Instant) {
    let skipped = now - std::mem::replace(&mut table.now, now);
    let put_off = |timer: &mut Option<Instant>| *timer = timer.and_then(|at| at.checked_add(skipped));
    for account in table.accounts_mut() {
        put_off(&mut account.last_removal);
        put_off(&mut account.unfrozen_since);
    }
    let mut files = BTreeSet::new();
    for id in table.ids() {
        files.extend(table[id].file());
        table.edit_in_memory(id, |change| {
            put_off(&mut change.due);
            put_off(&mut change.dirty_until);
            put_off(&mut change.called_off_at);
        });
    }
    for file in files {
        if table.file(file).is_some_and(|state| state.confirm_close_by.is_some()) {
            table.edit_file(file, |state| put_off(&mut state.confirm_close_by));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Precondition;
    use crate::write::queue::{Change, FileRole, Operation, Owner, Sequence, drafts};

    /// The delete of a file that was never sent leaves no row, so the marker is the only sign of the `rm -r`.
    #[test]
    fn the_owner_of_a_marker_that_was_held_back_is_still_removing() {
        let owner = Owner { uid: 0, job: None };
        let mut table = ChangeTable::new(Sequence::default(), Instant::now());
        let mut marker = Change::new("ck/_SUCCESS", Operation::Copy, owner.clone(), FileRole::Marker);
        marker.called_off_at = Some(table.now);
        drafts::add(&mut table, marker, Precondition::Nothing);
        resume_under_programs(&mut table);
        assert!(scheduler::still_removing_until(&table, &owner).is_some());
    }
}
