//! Changes that a person gives up.
//!
//! Most are simply dropped, and what waited for them goes ahead. But the removal or the rename of a
//! checkpoint is many changes, and dropping some of them would leave a marker without its files (W2), or
//! the checkpoint whole under no name (W3). So these are rolled back together, with all that counts on
//! them. If a rollback would lose a file that the person did not choose, all of its changes stay.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::change::{Change, ChangeId, ChangeState, Operation};
use super::restore::{changes_reusing_path, clashing_changes, is_renamed, supersede_namesake, take_back, undo_delete};
use super::staged::is_stored_by_fsync;
use super::table::ChangeTable;
use super::{Effect, batches, path_of, planner};
use crate::paths;
use crate::staging::StagedId;

/// A change that has to stay, by its key, and the key of one that counts on it.
pub struct Refusal {
    pub key: Arc<str>,
    pub needed_by: Arc<str>,
}

#[derive(Default)]
pub struct Discarded {
    /// The keys of the chosen changes that were dropped.
    pub keys: Vec<Arc<str>>,
    /// Why one of the others was kept.
    pub refusal: Option<Refusal>,
}

/// Gives up the chosen changes, as far as that is safe. Those of one key must come in their order.
/// With a `user`, nobody else's change is rolled back along with them.
pub fn discard(table: &mut ChangeTable, chosen: &[ChangeId], user: Option<u32>) -> Discarded {
    let chosen = worst_keys_last(table, chosen);
    let keys: Vec<Arc<str>> = chosen.iter().map(|id| table[*id].key.clone()).collect();
    let selection = Selection::new(table, &chosen);
    let mut discarded = Discarded::default();
    // A folder's rename can have thousands of stuck changes, and they would all be refused alike.
    let mut refused = BTreeSet::new();
    for (id, key) in chosen.iter().zip(&keys).rev() {
        if !is_pending(table, *id) || refused.contains(id) || selection.must_go_ahead(table, *id) {
            continue;
        }
        if selection.moved_markers_that_need(table, *id).iter().any(|marker| refused.contains(marker)) {
            continue;
        }
        if !selection.needs_rollback(table, *id) {
            take_back(table, *id);
            continue;
        }
        let changes = selection.rolled_back_with(table, *id);
        let foreign = changes.iter().find(|change| user.is_some_and(|uid| table[**change].owner.uid != uid));
        let foreign = foreign.map(|change| table[*change].key.clone());
        match foreign.or_else(|| changes.iter().find_map(|change| selection.blocker(table, &changes, *change))) {
            None => roll_back(table, &changes),
            Some(_) if selection.can_become_save_in_place(table, *id) => take_back(table, *id),
            Some(needed_by) => {
                discarded.refusal = Some(Refusal { key: key.clone(), needed_by });
                refused.extend(changes);
            }
        }
    }
    discarded.keys = chosen.iter().zip(keys).filter(|(id, _)| !is_pending(table, **id)).map(|(_, key)| key).collect();
    // A later rollback may have dropped the refused change after all.
    discarded
        .refusal
        .take_if(|_| chosen.iter().all(|id| !is_pending(table, *id) || selection.must_go_ahead(table, *id)));
    // The mount keeps a folder for as long as it shows something in it, so inner names go first.
    table.effects.sort_by_key(|effect| match effect {
        Effect::Reverted(key) => Reverse(path_of(key).matches('/').count()),
        _ => Reverse(0),
    });
    discarded
}

/// Of a file and a link of one name only one can come back: the one that is stuck or has failed, or else the one
/// removed first. `discard` starts with the last. The sort is stable and by key, so each key's changes keep their
/// order.
fn worst_keys_last(table: &ChangeTable, chosen: &[ChangeId]) -> Vec<ChangeId> {
    let was_removed_first = |id: ChangeId| table.delete_of_namesake(&table[id].key).is_some_and(|other| id < other);
    let rank = |id: &ChangeId| (table[*id].is_stuck(), table.has_failed(*id), was_removed_first(*id));
    let mut chosen = chosen.to_vec();
    chosen.sort_by_cached_key(|id| table.changes_at(&table[*id].key).iter().map(rank).max());
    chosen
}

fn is_pending(table: &ChangeTable, id: ChangeId) -> bool {
    table.get(id).is_some_and(|change| change.state != ChangeState::Cancelled)
}

fn is_marker_removal(table: &ChangeTable, id: ChangeId) -> bool {
    table[id].is_delete() && table[id].is_marker()
}

/// The changes that come after one at its key.
fn successors(table: &ChangeTable, id: ChangeId) -> impl Iterator<Item = ChangeId> {
    std::iter::successors(table.successor(id), |id| table.successor(*id))
}

/// The changes that have no way to their bytes but through a put.
fn copies_of(table: &ChangeTable, id: ChangeId) -> impl Iterator<Item = ChangeId> {
    table.readers_of(id).into_iter().filter(|reader| table[*reader].operation == Operation::Copy)
}

/// The put that sends the same bytes under the name that they had before a rename.
fn put_at_old_name(table: &ChangeTable, id: ChangeId) -> Option<ChangeId> {
    let is_earlier = |other: &ChangeId| *other < id && table[*other].key != table[id].key && is_pending(table, *other);
    table.pending_origin(id).or_else(|| table.changes_of_file(table[id].file()?).rfind(is_earlier))
}

/// One person's choice of changes to give up.
struct Selection {
    chosen: BTreeSet<ChangeId>,
    /// The chosen deletes whose namesake the mount showed before anything was given up.
    superseded: BTreeSet<ChangeId>,
    /// The keys at which the store has had files that are still staged, as after an fsync. Such a file is
    /// uploaded anew after a rename, so nothing else tells where it came from.
    stored_files: BTreeMap<StagedId, Vec<Arc<str>>>,
}

impl Selection {
    fn new(table: &ChangeTable, chosen: &[ChangeId]) -> Self {
        let mut stored_files: BTreeMap<StagedId, Vec<Arc<str>>> = BTreeMap::new();
        for id in table.ids() {
            if let Some(published) = table.key(&table[id].key).and_then(|key| key.published.as_ref()) {
                stored_files.entry(published.file).or_default().push(table[id].key.clone());
            }
        }
        let superseded = chosen.iter().copied().filter(|id| table[*id].superseded_by.is_some()).collect();
        Self { chosen: chosen.iter().copied().collect(), superseded, stored_files }
    }

    /// Whether this very discard has brought back a delete's namesake. A refusal would tell the person to
    /// remove what they have just got back, so there is one only if the delete cannot go ahead.
    fn must_go_ahead(&self, table: &ChangeTable, id: ChangeId) -> bool {
        table[id].superseded_by.is_some() && !self.superseded.contains(&id) && !table[id].is_stuck()
    }

    /// The latest other key at which the store has an upload's file, though perhaps in an earlier state.
    fn stored_key(&self, table: &ChangeTable, id: ChangeId) -> Option<&Arc<str>> {
        self.stored_files.get(&table[id].file()?)?.iter().rfind(|key| **key != table[id].key)
    }

    /// Whether the store has an upload's very bytes under an earlier name.
    fn is_stored_under_old_name(&self, table: &ChangeTable, id: ChangeId) -> bool {
        let stored = self.stored_key(table, id).and_then(|key| table.key(key)).filter(|key| !key.is_uncertain);
        let now = table.file_of(&table[id]).filter(|file| !file.is_open).and_then(|file| file.whole_at);
        now.is_some() && now == stored.and_then(|key| key.published_at.as_deref().copied())
    }

    /// If a put is half of a rename: the changes that take its bytes away from the old name.
    fn at_old_name(&self, table: &ChangeTable, id: ChangeId) -> Vec<ChangeId> {
        let change = &table[id];
        let old_key = change.origin.as_ref().map(|origin| &origin.key).or_else(|| self.stored_key(table, id));
        let mut found: Vec<ChangeId> = match put_at_old_name(table, id) {
            Some(earlier) => successors(table, earlier).collect(),
            None => old_key.map_or(Vec::new(), |key| table.changes_at(key).to_vec()),
        };
        found.retain(|other| is_pending(table, *other) && table[*other].key != change.key);
        found
    }

    /// Whether a put brings a marker from another name, where the store has it or is going to.
    fn is_moved_marker(&self, table: &ChangeTable, id: ChangeId) -> bool {
        self.at_old_name(table, id).into_iter().any(|other| is_marker_removal(table, other))
    }

    fn moved_markers_that_need(&self, table: &ChangeTable, id: ChangeId) -> Vec<ChangeId> {
        let mut markers = planner::markers_that_need(table, id);
        markers.retain(|marker| self.is_moved_marker(table, *marker));
        markers
    }

    fn needs_rollback(&self, table: &ChangeTable, id: ChangeId) -> bool {
        table[id].is_delete()
            || self.is_moved_marker(table, id)
            || !self.moved_markers_that_need(table, id).is_empty()
            || copies_of(table, id).any(|copy| self.needs_rollback(table, copy))
    }

    /// A change, and all that cannot stay without it.
    fn rolled_back_with(&self, table: &ChangeTable, id: ChangeId) -> BTreeSet<ChangeId> {
        let mut changes = BTreeSet::new();
        let mut found = vec![id];
        while !found.is_empty() {
            while let Some(id) = found.pop() {
                if !is_pending(table, id) || !changes.insert(id) {
                    continue;
                }
                if table[id].is_delete() {
                    found.extend(dependents_of_delete(table, id));
                } else {
                    found.extend(self.dependents_of_put(table, id));
                }
            }
            found = later_names_of_uncovered_files(table, &changes);
        }
        changes
    }

    fn dependents_of_put(&self, table: &ChangeTable, id: ChangeId) -> Vec<ChangeId> {
        let mut found = self.at_old_name(table, id);
        found.extend(copies_of(table, id));
        found.extend(self.moved_markers_that_need(table, id));
        if table[id].is_marker() && self.is_moved_marker(table, id) {
            let came_with_it = |file: &ChangeId| {
                let has_old_name = table[*file].file().is_none()
                    || table.stored_origin(*file).is_some()
                    || self.is_stored_under_old_name(table, *file)
                    || put_at_old_name(table, *file).is_some_and(|earlier| !self.chosen.contains(&earlier));
                has_old_name && planner::needs(table, &table[id], *file)
            };
            found.extend(table.below(paths::split(&table[id].key).0).filter(came_with_it));
        }
        found
    }

    /// The key that keeps one of `changes` from being rolled back with the rest.
    fn blocker(&self, table: &ChangeTable, changes: &BTreeSet<ChangeId>, id: ChangeId) -> Option<Arc<str>> {
        if !table.is_current(id) {
            return None;
        }
        // A link would hide the file that the store has under its name by now, or be hidden by it.
        if table[id].superseded_by.is_some() {
            return Some(table[id].key.clone());
        }
        let stays = |change: &ChangeId| !self.chosen.contains(change) && !changes.contains(change);
        let is_lost = !self.chosen.contains(&id) && !self.has_bytes_elsewhere(table, changes, id);
        // A marker that was written under the new name would arrive without its files.
        let marker = || {
            planner::markers_that_need(table, id).into_iter().find(|marker| table.is_current(*marker) && stays(marker))
        };
        is_lost.then_some(id).or_else(marker).map(|blocker| table[blocker].key.clone())
    }

    fn has_bytes_elsewhere(&self, table: &ChangeTable, changes: &BTreeSet<ChangeId>, id: ChangeId) -> bool {
        match put_at_old_name(table, id) {
            _ if table[id].file().is_none() => true,
            Some(earlier) if changes.contains(&earlier) => self.has_bytes_elsewhere(table, changes, earlier),
            Some(earlier) => !self.chosen.contains(&earlier),
            None => table[id].origin.is_some() || self.is_stored_under_old_name(table, id),
        }
    }

    /// Where the store refuses to remove a marker, a new save can still replace it.
    fn can_become_save_in_place(&self, table: &ChangeTable, id: ChangeId) -> bool {
        let is_new = |next: ChangeId| {
            let was_renamed_away_and_back = is_stored_by_fsync(table, &table[next]);
            table[next].is_put() && !self.is_moved_marker(table, next) && !was_renamed_away_and_back
        };
        is_marker_removal(table, id) && table[id].is_stuck() && table.current(&table[id].key).is_some_and(is_new)
    }
}

fn dependents_of_delete(table: &ChangeTable, id: ChangeId) -> Vec<ChangeId> {
    let mut found = changes_reusing_path(table, id);
    // What has come and gone in its place never reached the store, and its delete would hide what comes back.
    // Only a file and a link of one name do not wait for each other.
    let key = &table[id].key;
    let is_namesake = |other: &str| path_of(other) == path_of(key) && !other.ends_with('/') && !key.ends_with('/');
    found.extend(
        clashing_changes(table, key).into_iter().filter(|other| *other > id && !is_namesake(&table[*other].key)),
    );
    if is_marker_removal(table, id) {
        found.extend(successors(table, id));
        found.extend(planner::waiting_for_removal(table, id));
    }
    found
}

/// An upload comes back into view when what came after it goes, and a staged file can have only one name.
fn later_names_of_uncovered_files(table: &ChangeTable, changes: &BTreeSet<ChangeId>) -> Vec<ChangeId> {
    let mut found = Vec::new();
    for earlier in changes.iter().filter_map(|id| table.predecessor(*id)) {
        if let Some(file) = table[earlier].file()
            && !changes.contains(&earlier)
            && is_pending(table, earlier)
            && is_renamed(table, earlier)
        {
            found.extend(table.changes_of_file(file).filter(|later| *later > earlier));
        }
    }
    found.retain(|id| is_pending(table, *id) && !changes.contains(id));
    found
}

fn roll_back(table: &mut ChangeTable, changes: &BTreeSet<ChangeId>) {
    let shown = changes.iter().filter(|id| table.is_current(**id));
    let shown: Vec<_> = shown.map(|id| table[*id].clone()).collect();
    for id in changes.iter().rev() {
        if table.is_current(*id) {
            supersede_namesake(table, *id);
        }
        batches::drop_change(table, *id);
    }
    for change in &shown {
        table.effects.push(Effect::Reverted(change.key.clone()));
        if let Some(folder) = table.current(paths::split(&change.key).0) {
            undo_delete(table, folder);
        }
    }
    // A checkpoint's empty folders come back too.
    for removal in shown.iter().filter(|change| change.is_delete() && change.is_marker()) {
        let folders = table.below(paths::split(&removal.key).0).filter(|id| table[*id].key.ends_with('/'));
        for folder in folders.collect::<Vec<_>>() {
            undo_delete(table, folder);
        }
    }
    take_back_emptied_folders(table, &shown);
}

/// A checkpoint's folders came with its rename, so they go with it unless something else is to be put in them.
fn take_back_emptied_folders(table: &mut ChangeTable, given_up: &[Change]) {
    let puts = given_up.iter().filter(|change| change.is_put());
    let marked: BTreeSet<&str> =
        puts.clone().filter(|put| put.is_marker()).map(|put| paths::split(&put.key).0).collect();
    let folders: BTreeSet<&str> = puts.flat_map(|put| paths::folders_above(&put.key)).collect();
    // Inner folders first.
    for folder in folders.into_iter().rev() {
        let is_marked = marked.contains(folder) || paths::folders_above(folder).any(|above| marked.contains(above));
        let made = table.current(folder).filter(|id| table[*id].operation == Operation::MakeFolder);
        let is_empty = || table.below(folder).all(|below| table[below].is_delete() || !is_pending(table, below));
        if let Some(id) = made.filter(|_| is_marked && is_empty()) {
            take_back(table, id);
        }
    }
}
