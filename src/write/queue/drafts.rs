//! Making drafts, and giving them their place in the order. Every kind of event does that through these.

use std::time::Duration;

use super::{Change, ChangeId, ChangeTable, FileRole, Operation, Origin, OriginVersion, Owner};
use super::{REMOVAL_SETTLE, SETTLE, batches, planner};
use crate::paths;
use crate::store::Precondition;

pub fn add(table: &mut ChangeTable, change: Change, base: Precondition) -> ChangeId {
    let id = ChangeId(table.sequence.tick().0);
    table.insert(id, change, base);
    id
}

/// Gives a change its place in the order, as of now, and makes it due within `delay`.
pub fn mark_dirty(table: &mut ChangeTable, id: ChangeId, delay: Duration) {
    if table[id].role == FileRole::Scratch {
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

pub fn delete(table: &mut ChangeTable, key: &str, owner: Owner, role: FileRole, base: Precondition) {
    let role = if role == FileRole::Scratch { FileRole::Data } else { role };
    table.account_mut(&owner).last_removal = Some(table.now);
    if let Some(namesake) = table.delete_of_namesake(key) {
        table.edit(namesake, |delete| delete.superseded_by = None);
    }
    if role == FileRole::Marker {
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

/// The current change of a key, or a successor if that one can take on nothing more.
pub fn editable(table: &mut ChangeTable, id: ChangeId, has_new_bytes: bool) -> ChangeId {
    let old = &table[id];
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
    let successor = add(table, change, Precondition::Anything);
    if is_outdated {
        mark_dirty(table, successor, SETTLE);
        batches::drop_change(table, id);
    }
    successor
}
