//! Which puts are finished, and which are dropped, when their files go before they have been sent.
//!
//! Whenever an owner has no batch under way, all of its closed files are frozen as the next one. A
//! batch is a state that the mount has had, so it holds a whole checkpoint if the mount did. While
//! newer files wait, it is finished even if rotation removes its files here; files outside it are
//! simply dropped. So whole checkpoints keep arriving however slow the uplink is (W3).

use std::time::Duration;

use super::change::{Change, ChangeId, ChangeState, FileRole, Operation, Owner};
use super::table::{ChangeTable, SkippedPut};
use super::{Effect, REMOVAL_SETTLE, SETTLE, planner, scheduler};
use crate::paths;
use crate::staging::StagedId;
use crate::store::Urgency;

/// Files that are overwritten within this of each other count as one skipped checkpoint.
const ONE_ROTATION_LASTS: Duration = REMOVAL_SETTLE;

/// Whether a put has had its time to settle, and so is no passing name such as a temporary file's.
fn has_settled(table: &ChangeTable, change: &Change) -> bool {
    change.has_started() || change.failures > 0 || change.due.is_some_and(|due| due <= table.now)
}

fn is_intact(table: &ChangeTable, change: &Change) -> bool {
    table.file_of(change).is_none_or(|file| file.damage.is_none() && !file.is_half_written())
}

fn is_intact_and_closed(table: &ChangeTable, change: &Change) -> bool {
    table.file_of(change).is_none_or(|file| file.damage.is_none() && !file.is_open)
}

/// Whether a put can stand in for the same file under a new name.
pub fn can_be_finished(table: &ChangeTable, id: ChangeId) -> bool {
    let change = &table[id];
    change.dirty_since.is_some() && !change.is_stuck() && is_intact_and_closed(table, change)
}

/// With nothing newer outside the batch, what is left of it is the mount's present state anyway.
pub fn is_batch_to_be_finished(table: &ChangeTable, id: ChangeId) -> bool {
    let change = &table[id];
    change.is_frozen && has_settled(table, change) && !table.account(&change.owner).unfrozen.is_empty()
}

/// The puts of markers, at other keys, that wait for `id`.
pub fn waiting_markers(table: &ChangeTable, id: ChangeId) -> impl Iterator<Item = &Change> {
    let dependents = table.dependents(id).map(|other| &table[other]);
    dependents.filter(move |dependent| dependent.is_put() && dependent.is_marker() && dependent.key != table[id].key)
}

pub fn is_awaited_by_marker(table: &ChangeTable, id: ChangeId) -> bool {
    waiting_markers(table, id).next().is_some()
}

/// Whether a marker that is being copied waits for a put. If that marker is renamed again it has to
/// pass through this name, and so have its files.
pub fn is_awaited_by_copied_marker(table: &ChangeTable, id: ChangeId, is_renamed: impl Fn(ChangeId) -> bool) -> bool {
    table.dependents(id).any(|dependent| {
        table[dependent].operation == Operation::Copy && table[dependent].is_marker() && is_renamed(dependent)
    })
}

/// Whether a put has to be finished although it is stuck. The copied marker that waits for it is the only
/// way to the marker's next name, and must not arrive alone (W2).
pub fn is_needed_by_renamed_marker(table: &ChangeTable, id: ChangeId, is_renamed: impl Fn(ChangeId) -> bool) -> bool {
    let change = &table[id];
    let is_whole = is_intact_and_closed(table, change);
    let is_other_renamed_marker = |marker| is_renamed(marker) && table.pending_origin(marker) != Some(id);
    change.is_put() && change.is_stuck() && is_whole && is_awaited_by_copied_marker(table, id, is_other_renamed_marker)
}

/// Whether a put copies a part of a checkpoint that the mount still shows another part of. That part may
/// take the place of the store's only whole checkpoint, so the copy is given up whole or not at all (W3).
fn is_partly_shown(table: &ChangeTable, id: ChangeId) -> bool {
    let is_copy = |id: &ChangeId| table[*id].origin.is_some();
    let markers = table.dependents(id).chain([id]).filter(|id| table[*id].role == FileRole::Marker).filter(is_copy);
    let parts = markers.flat_map(|marker| table.dependencies(marker).rev().chain([marker]));
    is_copy(&id) && parts.filter(is_copy).any(|part| table.is_current(part))
}

enum Supersession {
    Keep,
    FinishWithBatch,
    Drop,
}

/// What becomes of a change that the mount no longer shows, because `next` has come after it.
fn supersession_of(table: &ChangeTable, id: ChangeId, next: ChangeId) -> Supersession {
    let change = &table[id];
    let next = &table[next];
    // As after `mv a b`, where `b` is to be copied from what this change puts at `a`.
    let has_readers = !table.readers_of(id).is_empty();
    match change.operation {
        // What comes next takes over the delete's precondition. A marker's removal is a step of its own.
        Operation::Delete if change.has_started() || (change.is_marker() && !next.is_delete()) => {
            return Supersession::Keep;
        }
        Operation::Delete if table.dependents(id).any(|other| table[other].key != change.key) => {
            return Supersession::Keep;
        }
        // That never takes the object's place in the store.
        Operation::Delete if next.is_special() => return Supersession::Keep,
        Operation::MakeFolder if change.has_started() => return Supersession::Keep,
        Operation::Delete | Operation::MakeFolder => return Supersession::Drop,
        // Its readers have no other way to their bytes.
        Operation::Copy if has_readers => return Supersession::Keep,
        Operation::Upload(_) if change.has_started() && change.operation == next.operation => {
            return Supersession::Keep;
        }
        Operation::Upload(_) | Operation::Copy => {}
    }
    // Until it is whole, the next file replaces nothing: a crash would set it aside.
    let is_next_unfinished = next.operation != change.operation
        && table.file_of(next).is_some_and(|file| file.damage.is_some() || (file.is_open && !file.may_go_while_open()));
    // A marker that has moved with its folder has been left in place, not removed.
    let is_called_off = next.is_delete() && change.called_off_at.is_some() && !has_readers;
    let is_sendable = change.dirty_since.is_some() && !is_called_off;
    let is_whole = change.operation == next.operation || is_intact(table, change);
    // As when `shard` is written, then its marker, and then `shard` again: the marker is for the first.
    let is_renamed = |marker| !table.readers_of(marker).is_empty();
    let is_vouched_for =
        (next.is_put() && is_awaited_by_marker(table, id)) || is_awaited_by_copied_marker(table, id, is_renamed);
    if !is_sendable || !is_whole {
        Supersession::Drop
    } else if is_next_unfinished || is_vouched_for {
        // Even if it is stuck: nothing else holds back its marker, or the delete that ends its rename.
        Supersession::Keep
    } else if change.is_stuck() {
        Supersession::Drop
    } else if change.must_finish || has_readers || is_partly_shown(table, id) {
        Supersession::Keep
    } else if is_batch_to_be_finished(table, id) && !change.has_lost_its_marker {
        Supersession::FinishWithBatch
    } else {
        Supersession::Drop
    }
}

fn reconsider(table: &mut ChangeTable, id: ChangeId) {
    let Some(next) = table.successor(id).filter(|_| table[id].state != ChangeState::Cancelled) else { return };
    match supersession_of(table, id, next) {
        Supersession::Keep => {}
        Supersession::FinishWithBatch => {
            let owner = table[id].owner.clone();
            table.account_mut(&owner).finishing.insert(id);
        }
        Supersession::Drop => {
            report_if_skipped(table, id);
            drop_change(table, id);
        }
    }
}

/// A file is skipped if it had been waiting behind a batch, and something newer has been saved.
fn report_if_skipped(table: &mut ChangeTable, id: ChangeId) {
    let change = &table[id];
    let account = table.account(&change.owner);
    let has_newer = account.unfrozen.last().is_some_and(|newest| *newest > id);
    // Otherwise it is more likely a temporary file.
    let is_rotated = has_settled(table, change) || change.is_marker() || !account.finishing.is_empty();
    let is_waiting = account.unfrozen.contains(&id) && account.active > 0 && is_rotated;
    let is_same_file = table.successor(id).is_some_and(|next| table[next].operation == change.operation);
    if !is_waiting || !has_newer || is_same_file || change.is_stuck() {
        return;
    }
    let newest = account.unfrozen.last().copied();
    let is_same_rotation = |skipped: SkippedPut| {
        // A save between two drops ends a rotation, unless it is the very thing that replaces the files.
        let is_overwritten = table.successor(id).is_some_and(|next| table[next].is_put());
        skipped.newest == newest || (is_overwritten && table.now - skipped.at < ONE_ROTATION_LASTS)
    };
    if !account.last_skip.is_some_and(is_same_rotation) {
        table.effects.push(Effect::Skipped(change.key.clone()));
    }
    let owner = table[id].owner.clone();
    table.account_mut(&owner).last_skip = Some(SkippedPut { at: table.now, newest });
}

/// Gives a change up, and tells whatever was counting on it.
pub fn drop_change(table: &mut ChangeTable, id: ChangeId) {
    let Some(change) = table.get(id).filter(|change| change.state != ChangeState::Cancelled).cloned() else { return };
    let successor = table.successor(id);
    let markers = planner::markers_that_need(table, id);
    if change.is_put() && change.role == FileRole::Marker && successor.is_some_and(|next| table[next].is_delete()) {
        let is_marked = |file: &ChangeId| table[*file].key.starts_with(paths::split(&change.key).0);
        for file in table.dependencies(id).filter(is_marked).collect::<Vec<_>>() {
            table.edit_in_memory(file, |file| file.has_lost_its_marker = true);
        }
    }
    for reader in table.readers_of(id) {
        table.edit(reader, |reader| reader.origin = None);
    }
    table.to_reconsider.extend(table.pending_origin(id));
    if change.state == ChangeState::Running {
        table.clear_dependencies(id);
        table.account_mut(&change.owner).finishing.remove(&id);
        table.edit(id, |change| {
            change.state = ChangeState::Cancelled;
            change.dirty_since = None;
            change.origin = None;
        });
        table.effects.push(Effect::Cancel(id));
    } else {
        let predecessor = table.predecessor(id);
        table.remove(id);
        if let (Some(before), Some(next)) = (predecessor, successor.filter(|next| table[*next].plan.is_some())) {
            table.add_dependency(next, before);
            table.edit(next, |_| {});
        }
    }
    let Some(since) = change.dirty_since.filter(|_| change.is_put()) else { return };
    if let Some(next) = successor.filter(|next| table[*next].is_put() && table[*next].dirty_since.is_some()) {
        table.edit(next, |next| {
            next.dirty_since = next.dirty_since.min(Some(since));
            // Or a file that is rewritten all the time would never settle.
            next.due = next.due.into_iter().chain(change.due.filter(|_| next.file().is_some())).min();
            next.dirty_until = None;
        });
    }
    table.account_mut(&change.owner).last_drop = table.sequence.tick();
    if let Some(plan) = change.plan {
        let earliest = table.dropped.entry(change.owner.clone()).or_insert((since, plan.order));
        *earliest = (since.min(earliest.0), plan.order.min(earliest.1));
    }
    for marker in markers {
        if table.get(marker).is_some_and(|marker| !marker.has_started()) {
            call_off(table, marker);
        }
    }
}

/// W2. A marker that the mount still shows goes after all if its owner leaves it in place, since the
/// bucket must come to agree with the mount.
fn call_off(table: &mut ChangeTable, marker: ChangeId) {
    let is_superseded = table.successor(marker).is_some_and(|next| table[next].dirty_since.is_some());
    let is_only_source = table[marker].operation == Operation::Copy && !table.readers_of(marker).is_empty();
    if is_superseded && !is_only_source {
        return drop_change(table, marker);
    }
    hold_until_removal_ends(table, marker);
}

/// W2. A file is about to be written over, so a marker that the mount no longer shows cannot have it as it was.
pub fn call_off_removed_markers(table: &mut ChangeTable, file: StagedId) {
    let markers = table.changes_of_file(file).flat_map(|id| planner::markers_that_need(table, id));
    for marker in markers.collect::<Vec<_>>() {
        if table.get(marker).is_some_and(|marker| !marker.has_started()) && !table.is_current(marker) {
            call_off(table, marker);
        }
    }
}

pub fn hold_until_removal_ends(table: &mut ChangeTable, id: ChangeId) {
    let now = table.now;
    table.edit_in_memory(id, |change| change.called_off_at = Some(now));
    table.wake(id);
}

/// Drops every change that has lost its reason to stay, and takes back the plans that counted on them.
pub fn sweep(table: &mut ChangeTable) {
    loop {
        while let Some(id) = table.to_reconsider.pop_first() {
            reconsider(table, id);
        }
        for owner in table.touched_owners.clone() {
            let account = table.account_mut(&owner);
            if account.unfrozen.is_empty() {
                let finishing = std::mem::take(&mut account.finishing);
                table.to_reconsider.extend(finishing);
            }
        }
        if table.to_reconsider.is_empty() {
            break;
        }
    }
    for (owner, (since, order)) in std::mem::take(&mut table.dropped) {
        let deletes = table.account(&owner).planned_deletes.range((since, ChangeId::MAX)..);
        for delete in deletes.map(|(_, id)| *id).collect::<Vec<_>>() {
            if table[delete].plan.is_none_or(|plan| plan.order < order) {
                continue;
            }
            if planner::can_be_unplanned(table, delete) {
                planner::unplan(table, delete);
            } else {
                // The puts that wait for it may be about to be removed as well.
                planner::wait_for_replacements(table, delete);
                hold_until_removal_ends(table, delete);
            }
        }
    }
}

/// Begins an owner's next batch, if the last one has ended and a put is due.
pub fn freeze_if_idle(table: &mut ChangeTable, owner: &Owner) {
    let now = table.now;
    let account = table.account_mut(owner);
    if account.unfrozen.is_empty() {
        account.unfrozen_since = None;
        return;
    }
    // Saves can come so fast that each is removed before it has settled.
    let is_overdue = now - *account.unfrozen_since.get_or_insert(now) >= 2 * SETTLE;
    if account.active > 0 || (account.unfrozen_planned == 0 && !is_overdue) {
        return;
    }
    // The batch may only be waiting for something outside it.
    let will_go = |id: &ChangeId| {
        let last = scheduler::blockers(table, *id).last().map(|last| &table[last]);
        last.is_some_and(|last| !last.is_stuck() && last.state != ChangeState::Parked)
    };
    if table.account(owner).finishing.iter().any(will_go) {
        return;
    }
    let account = table.account_mut(owner);
    account.unfrozen_since = None;
    // What is left of the last batch waits for something that is stuck, and would only pile up.
    for id in std::mem::take(&mut account.finishing) {
        table.edit_in_memory(id, |change| change.is_frozen = false);
        table.to_reconsider.insert(id);
    }
    sweep(table);
    let mut batch: Vec<ChangeId> = table.account(owner).unfrozen.iter().copied().collect();
    batch.retain(|id| table[*id].plan.is_some() || table.file_of(&table[*id]).is_none_or(|file| !file.is_open));
    for id in &batch {
        planner::plan(table, *id);
        let skips_settling = is_overdue && table[*id].last_error.is_none();
        table.edit(*id, |change| {
            change.is_frozen = true;
            if skips_settling {
                change.due = Some(now);
            }
        });
    }
    // The newest checkpoint goes first, and then the older ones that are still wanted.
    let newest_marker = batch.iter().copied().filter(|id| table[*id].is_marker()).max_by_key(|id| table[*id].closed);
    let first = newest_marker.map(|marker| table.dependencies(marker).chain([marker]).collect::<Vec<_>>());
    for id in first.as_ref().unwrap_or(&batch) {
        raise_urgency(table, *id, Urgency::First);
    }
    for id in batch {
        raise_urgency(table, id, Urgency::Batch);
    }
    // From now on the puts that they wait for stay, so they cannot be put off for ever.
    for delete in table.account(owner).deletes_to_plan.clone() {
        planner::plan(table, delete);
    }
}

/// The puts among `changes` are finished whatever becomes of their names.
pub fn insist_on(table: &mut ChangeTable, changes: Vec<ChangeId>) {
    for id in changes {
        if table[id].is_put() && table[id].dirty_since.is_some() && !table[id].must_finish {
            // As a draft it could come to wait for the removal of its own marker.
            planner::plan(table, id);
            table.edit(id, |change| change.must_finish = true);
        }
    }
}

/// W3, as a change to a marker starts. The store is about to lose a checkpoint, or to gain one under a name
/// that it has left on the mount. What is copied into the place of the one, or from the other, must get there.
pub fn insist_on_copies(table: &mut ChangeTable, marker: ChangeId) {
    let mut copies: Vec<ChangeId> = match table[marker].is_delete() {
        true => table.dependents(marker).collect(),
        false => table.readers_of(marker).into_iter().flat_map(|copy| table.dependencies(copy).chain([copy])).collect(),
    };
    copies.retain(|id| table[*id].origin.is_some());
    insist_on(table, copies);
}

pub fn raise_urgency(table: &mut ChangeTable, id: ChangeId, urgency: Urgency) {
    if urgency < table[id].urgency {
        table.edit_in_memory(id, |change| change.urgency = urgency);
        if table[id].state == ChangeState::Running {
            table.effects.push(Effect::Expedite(id, urgency));
        }
    }
}
