//! The pause between two daemons of a mount, which the programs outlive.
//!
//! They can do nothing during it, so it must not count as time in which a save or an `rm -r` has come to rest, or in
//! which the kernel would have confirmed a close (W2). The journal has no timers. So each wait that may have been
//! running begins again, and the queue's clock stands still until the new daemon serves.

use std::collections::BTreeSet;

use super::table::ChangeTable;
use super::{SETTLE, scheduler};
use crate::clock::Instant;

/// Begins the waits that the last daemon may have been in.
pub fn restart_waits(table: &mut ChangeTable) {
    let now = table.now;
    for id in table.ids() {
        let change = &table[id];
        let is_recent = table.wall_clock.since(change.closed_at) < scheduler::LONGEST_REMOVAL;
        if change.plan.is_some() || change.dirty_since.is_none() || !is_recent {
            continue;
        }
        if change.is_delete() {
            let owner = change.owner.clone();
            table.account_mut(&owner).last_removal = Some(now);
        }
        table.edit_in_memory(id, |change| change.due = change.due.map(|due| due.max(now + SETTLE)));
    }
}

/// Moves the clock on to `now`, and every timer by as much.
pub fn skip_to(table: &mut ChangeTable, now: Instant) {
    let skipped = now - std::mem::replace(&mut table.now, now);
    let put_off = |timer: &mut Option<Instant>| *timer = timer.and_then(|at| at.checked_add(skipped));
    for account in table.accounts_mut() {
        put_off(&mut account.last_removal);
        put_off(&mut account.unfrozen_since);
    }
    for id in table.ids() {
        table.edit_in_memory(id, |change| {
            put_off(&mut change.due);
            put_off(&mut change.dirty_until);
            put_off(&mut change.called_off_at);
        });
    }
    let files: BTreeSet<_> = table.ids().into_iter().filter_map(|id| table[id].file()).collect();
    for file in files {
        if table.file(file).is_some_and(|state| state.confirm_close_by.is_some()) {
            table.edit_file(file, |state| put_off(&mut state.confirm_close_by));
        }
    }
}
