//! A rename, as puts at the new keys and deletes at the old ones.

use std::collections::BTreeSet;

use super::change::{Change, ChangeId, FileRole, Operation, Origin, OriginVersion, Owner};
use super::table::ChangeTable;
use super::{SETTLE, batches, drafts, planner};
use crate::paths;
use crate::store::{Attributes, Precondition};

/// One file, link or folder of a rename.
pub struct Move {
    pub from: String,
    pub to: String,
    pub old_role: FileRole,
    pub new_role: FileRole,
    pub attributes: Option<Attributes>,
    /// What the mount has seen at each key. These count only where nothing is pending.
    pub old_base: Precondition,
    pub new_base: Precondition,
}

/// Whether a checkpoint that the store still has was removed to make way for the folder `to`.
pub fn replaces_checkpoint(table: &ChangeTable, to: &str) -> bool {
    to.ends_with('/') && table.below(to).any(|id| table[id].is_delete() && table[id].is_marker())
}

/// `moves` starts with the renamed name itself.
pub fn rename(table: &mut ChangeTable, mut moves: Vec<Move>, owner: &Owner) {
    let Some(root) = moves.first() else { return };
    let replaces_checkpoint = replaces_checkpoint(table, &root.to);
    let old_root = root.from.clone();
    let closed = |moved: &Move| table.current(&moved.from).map(|id| table[id].closed);
    moves.sort_by_key(|moved| planner::markers_last(&moved.to, moved.new_role).map(|turn| (turn, closed(moved))));
    let markers: BTreeSet<ChangeId> = moves
        .iter()
        .filter(|moved| moved.old_role.is_marker())
        .filter_map(|moved| table.current(&moved.from))
        .collect();
    let is_renamed = |marker| markers.contains(&marker) || !table.readers_of(marker).is_empty();
    let must_pass = |moved: &Move| {
        table.current(&moved.from).is_some_and(|id| batches::is_needed_by_renamed_marker(table, id, is_renamed))
    };
    // An upload is finished under its old name, and then copied, where something counts on that: the
    // store must keep a whole checkpoint while the one at the new name is replaced (W3), and a marker
    // that stays where it is must not arrive without the file (W2).
    let goes_by_old_name = |moved: &Move| {
        let Some(id) = table.current(&moved.from).filter(|id| table[*id].file().is_some()) else { return false };
        let is_counted_on = replaces_checkpoint
            || batches::is_batch_to_be_finished(table, id)
            || batches::is_awaited_by_copied_marker(table, id, |_| true)
            || batches::waiting_markers(table, id).any(|marker| !paths::is_within(&marker.key, &old_root));
        is_counted_on && batches::can_be_finished(table, id)
    };
    let is_kept = |moved: &Move| moved.new_role != FileRole::Scratch && (must_pass(moved) || goes_by_old_name(moved));
    let by_old_name: Vec<bool> = moves.iter().map(is_kept).collect();
    for (moved, _) in moves.iter().zip(&by_old_name).filter(|(_, by_old_name)| **by_old_name) {
        if let Some(id) = table.current(&moved.from) {
            planner::plan(table, id);
        }
    }
    let mut needless = Vec::new();
    for (moved, by_old_name) in moves.iter().zip(by_old_name) {
        needless.extend(put_at_new_key(table, moved, owner, by_old_name));
    }
    finish_if_checkpoint_is_stored(table, &moves);
    for moved in moves {
        drafts::delete(table, &moved.from, owner.clone(), moved.old_role, moved.old_base);
    }
    // Only now, since a key with no change left would forget what the store has there.
    for id in needless {
        batches::drop_change(table, id);
    }
}

/// The store may have its only whole checkpoint under the old name, where the next save is about to go (W3).
fn finish_if_checkpoint_is_stored(table: &mut ChangeTable, moves: &[Move]) {
    let may_be_stored = |moved: &Move| match table.key(&moved.from) {
        Some(key) => key.is_uncertain || matches!(key.base, Precondition::Version(_)),
        None => true,
    };
    if moves.len() > 1 && moves.iter().any(|moved| moved.old_role == FileRole::Marker && may_be_stored(moved)) {
        batches::insist_on(table, moves.iter().filter_map(|moved| table.current(&moved.to)).collect());
    }
}

/// Returns the change at the old key, if nothing needs that any longer.
fn put_at_new_key(table: &mut ChangeTable, moved: &Move, owner: &Owner, by_old_name: bool) -> Option<ChangeId> {
    let old = table.current(&moved.from);
    let operation = match old.and_then(|old| table[old].file()) {
        Some(file) => Operation::Upload(file),
        None if moved.to.ends_with('/') => Operation::MakeFolder,
        None => Operation::Copy,
    };
    let mut change = Change::new(&moved.to, operation, owner.clone(), moved.new_role);
    change.attributes = moved.attributes;
    let version = match (old, &moved.old_base) {
        (Some(old), _) => Some(OriginVersion::ResultOf(old)),
        (None, Precondition::Version(version)) => Some(OriginVersion::Stored(version.clone())),
        (None, _) => None,
    };
    let has_origin = by_old_name || operation == Operation::Copy;
    change.origin = version.filter(|_| has_origin).map(|version| Origin { key: moved.from.as_str().into(), version });
    let id = drafts::add(table, change, moved.new_base.clone());
    match old {
        Some(old) if operation != Operation::Copy && operation != Operation::MakeFolder => move_upload(table, old, id),
        _ => drafts::mark_dirty(table, id, SETTLE),
    }
    if !has_origin {
        return old;
    }
    // A change of attributes that has not begun is made by the new copy instead.
    let draft = old.filter(|old| operation == Operation::Copy && table[*old].plan.is_none());
    if let Some(draft) = draft {
        let origin = table[draft].origin.clone();
        table.edit(id, |change| change.origin = origin);
    }
    // It is planned now, while nothing later can have changed what it reads.
    batches::sweep(table);
    planner::plan(table, id);
    if by_old_name { draft } else { draft.or_else(|| skip_intermediate_copy(table, id)) }
}

fn move_upload(table: &mut ChangeTable, old: ChangeId, new: ChangeId) {
    let Some(file) = table[old].file() else { return };
    if table[new].is_marker() {
        table.edit_file(file, |file| file.is_log = false);
    }
    let before = table[old].clone();
    let has_object = table.predecessor(old).is_some()
        || table.key(&before.key).is_some_and(|key| key.base != Precondition::Nothing || key.is_uncertain);
    // An open file is not waited for yet, unless its old object is about to be deleted.
    if table.file(file).is_some_and(|file| file.is_open) && !has_object {
        if table[new].role != FileRole::Scratch {
            let due =
                before.due.or(Some(table.now + SETTLE).filter(|_| table.file(file).is_some_and(|file| file.is_log)));
            table.edit(new, |change| {
                change.dirty_since = before.dirty_since;
                change.dirty_until = before.dirty_until;
                change.closed = before.closed;
                change.closed_at = before.closed_at;
                change.due = due;
            });
        }
        if before.dirty_since.is_none() || !table[new].is_marker() {
            return;
        }
    }
    drafts::mark_dirty(table, new, SETTLE);
    if let Some(since) = before.dirty_since.filter(|_| table[new].dirty_since.is_some()) {
        table.edit(new, |change| change.dirty_since = Some(since));
    }
}

/// After `mv a b; mv b c`, copies `a` straight to `c`. That is possible only while nothing but a
/// delete that can still be put off is planned for `a`. Returns the copy to `b` if so.
fn skip_intermediate_copy(table: &mut ChangeTable, id: ChangeId) -> Option<ChangeId> {
    let between = table.pending_origin(id).filter(|between| table[*between].operation == Operation::Copy)?;
    let origin = table[between].origin.clone()?;
    let later = table.changes_at(&origin.key).to_vec();
    let can_be_put_off = |other: &ChangeId| table[*other].plan.is_none() || planner::can_be_unplanned(table, *other);
    let is_stored = matches!(origin.version, OriginVersion::Stored(_));
    let is_needed_there = batches::is_awaited_by_marker(table, between) && !table[between].is_stuck();
    if !is_stored || is_needed_there || !later.iter().all(can_be_put_off) {
        return None;
    }
    for delete in later {
        if table[delete].plan.is_some() {
            planner::unplan(table, delete);
        }
    }
    table.edit(id, |change| change.origin = Some(origin));
    Some(between)
}
