//! Turns drafts into planned changes, and records what each must wait for.
//!
//! - The changes of one key go in order, and after every copy that reads the key.
//! - A marker goes after every file closed earlier in or below its folder (W2).
//! - Nothing below a marker that has been removed changes until the store has lost it too (W2).
//! - A put goes after the delete of a file or folder that was in its way.
//! - A folder is deleted after what was in it.
//! - A delete goes after its owner's earlier puts, which may be what replaces it (W3, W7).
//!
//! Whatever a change waits for is planned before it, and so has a lower order (W4).

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::change::{Change, ChangeId, FileRole, Operation, Owner, Plan, Seq};
use super::table::ChangeTable;
use super::{REMOVAL_SETTLE, path_of};
use crate::namespace::Kind;
use crate::paths;
use crate::store::{LINK_SUFFIX, Precondition};

/// Whether a marker above a change was closed after it, and before anything took its place.
fn vouches_for(table: &ChangeTable, marker: &Change, id: ChangeId) -> bool {
    let change = &table[id];
    // Between two markers only the latest closes count, or each could wait for the other.
    let since = change.dirty_since.map(|since| if change.is_marker() { change.closed } else { since });
    let next = table.successor(id).map(|next| &table[next]).filter(|next| next.dirty_since.is_some());
    path_of(&change.key) != path_of(&marker.key)
        && since.is_some_and(|since| since < marker.closed)
        && next.is_none_or(|next| marker.closed < next.closed)
}

/// The markers that must not be published without a put.
pub fn markers_that_need(table: &ChangeTable, id: ChangeId) -> Vec<ChangeId> {
    let mut markers = table.markers_above(&table[id].key);
    markers.retain(|marker| needs(table, &table[*marker], id));
    markers
}

/// Whether a marker above a change must not be published without it.
pub fn needs(table: &ChangeTable, marker: &Change, id: ChangeId) -> bool {
    // A marker that was written under a temporary name does not mark its own upload to that name.
    let is_own_file = marker.file().is_some() && marker.file() == table[id].file();
    table[id].is_put() && !is_own_file && marker.has_new_bytes() && vouches_for(table, marker, id)
}

/// The puts that a marker vouches for, and the deletes of links that would hide them.
fn marked_files(table: &ChangeTable, id: ChangeId) -> impl Iterator<Item = ChangeId> {
    let marker = &table[id];
    table.below(paths::split(&marker.key).0).filter(move |other| {
        let change = &table[*other];
        let file = change.key.strip_suffix(LINK_SUFFIX).and_then(|file| table.current(file));
        let hides_a_file = change.superseded_by.is_some() || file.is_some_and(|file| table[file].is_put());
        (change.is_put() || hides_a_file) && vouches_for(table, marker, *other)
    })
}

/// Of several markers in one folder, those that complete it are written last and removed first. An
/// index of weights is only one of a checkpoint's files, and so is a pointer.
fn completes_folder(key: &str, role: FileRole) -> bool {
    role == FileRole::Marker && !key.ends_with(".index.json")
}

/// A sort key for files that are queued at once. Markers go last, and inner ones before outer ones, so
/// that each waits for the rest.
pub fn markers_last(key: &str, role: FileRole) -> Option<(Reverse<usize>, bool)> {
    role.is_marker().then(|| (Reverse(key.matches('/').count()), completes_folder(key, role)))
}

/// The removals of the markers that vouch for what a change would alter.
fn marker_removals(table: &ChangeTable, id: ChangeId) -> Vec<ChangeId> {
    let mut removals = table.markers_above(&table[id].key);
    removals.retain(|removal| must_follow_removal(table, id, *removal));
    removals
}

/// Whether `candidate`, a change to a marker above `id`, is a removal that `id` has to wait for.
fn must_follow_removal(table: &ChangeTable, id: ChangeId, candidate: ChangeId) -> bool {
    let change = &table[id];
    let is_new_key = || {
        table.predecessor(id).is_none() && table.key(&change.key).is_some_and(|key| key.base == Precondition::Nothing)
    };
    let turn = |removal: &Change| (!completes_folder(&removal.key, removal.role), removal.closed);
    let applies = |removal: &Change| {
        let is_beside = paths::split(&removal.key).0 == paths::split(&change.key).0;
        let is_exempt = path_of(&removal.key) == path_of(&change.key)
            || (removal.role == FileRole::Pointer && change.is_put() && is_new_key())
            || (change.is_delete() && change.is_marker() && is_beside && turn(removal) > turn(change));
        removal.is_delete() && removal.is_marker() && !is_exempt
    };
    // The last removal of a marker waits for the earlier ones, which were of earlier checkpoints.
    let later = || table.changes_at(&table[candidate].key).iter().filter(|other| **other > candidate);
    applies(&table[candidate]) && !later().any(|other| applies(&table[*other]))
}

/// The changes to files below a marker that wait for its removal, or will once they are planned.
pub fn waiting_for_removal(table: &ChangeTable, removal: ChangeId) -> Vec<ChangeId> {
    let waits = |id: &ChangeId| match table[*id].plan {
        Some(_) => table.has_dependency(*id, removal),
        None => must_follow_removal(table, *id, removal),
    };
    let is_of_marked_file = |id: &ChangeId| table[*id].role != FileRole::Scratch && !table[*id].key.ends_with('/');
    table.below(paths::split(&table[removal].key).0).filter(is_of_marked_file).filter(waits).collect()
}

/// A folder cannot share its path with a file or a link in every store.
fn deletes_in_the_way(table: &ChangeTable, id: ChangeId) -> Vec<ChangeId> {
    let key = &*table[id].key;
    let mut found = Vec::new();
    let own_folder = Some(key).filter(|key| key.ends_with('/'));
    for folder in paths::folders_above(key).filter(|folder| !folder.is_empty()).chain(own_folder) {
        for kind in [Kind::File, Kind::Symlink] {
            found.extend(table.changes_at(&[path_of(folder), kind.suffix()].concat()));
        }
    }
    if own_folder.is_none() {
        let folder = paths::as_folder(path_of(key));
        found.extend(table.changes_at(&folder));
        found.extend(table.below(&folder));
    }
    found.retain(|other| table[*other].is_delete());
    found
}

/// All that must go before a draft, but for a delete's wait for its owner's puts.
fn prerequisites(table: &ChangeTable, id: ChangeId) -> Vec<ChangeId> {
    let change = &table[id];
    let mut found: Vec<ChangeId> = table.predecessor(id).into_iter().collect();
    found.extend(table.readers_of_key(&change.key).filter(|reader| table[*reader].key != change.key));
    found.extend(table.pending_origin(id));
    match change.operation {
        Operation::Upload(_) | Operation::Copy => {
            found.extend(marker_removals(table, id));
            found.extend(deletes_in_the_way(table, id));
            if change.is_marker() && change.has_new_bytes() {
                found.extend(marked_files(table, id));
            }
        }
        Operation::MakeFolder => found.extend(deletes_in_the_way(table, id)),
        Operation::Delete if change.key.ends_with('/') => {
            found.extend(table.inside(&change.key).filter(|other| table[*other].is_delete()));
        }
        Operation::Delete => found.extend(marker_removals(table, id)),
    }
    found
}

/// Whether planning a draft would have to plan one that `is_wanted` picks, or is that one itself.
fn leads_to(table: &ChangeTable, id: ChangeId, is_wanted: impl Fn(ChangeId) -> bool) -> bool {
    let mut seen = BTreeSet::new();
    let mut drafts = vec![id];
    while let Some(id) = drafts.pop() {
        if table[id].plan.is_some() || !seen.insert(id) {
            continue;
        }
        if is_wanted(id) {
            return true;
        }
        drafts.extend(prerequisites(table, id));
    }
    false
}

fn puts_before(table: &ChangeTable, delete: ChangeId) -> Seq {
    table[delete].closed.max(table.account(&table[delete].owner).last_drop)
}

fn earlier_draft_puts(table: &ChangeTable, delete: ChangeId) -> Vec<ChangeId> {
    let drafts = &table.account(&table[delete].owner).draft_puts;
    drafts.range(..(puts_before(table, delete), ChangeId::MIN)).map(|(_, id)| *id).collect()
}

/// Plans a change, and all that it must wait for.
pub fn plan(table: &mut ChangeTable, id: ChangeId) {
    if table[id].plan.is_none() && table[id].is_delete() {
        for put in earlier_draft_puts(table, id) {
            plan_after_prerequisites(table, put, &mut Vec::new());
        }
    }
    plan_after_prerequisites(table, id, &mut Vec::new());
}

/// `dependents` are the drafts that are being planned, and wait for this one.
fn plan_after_prerequisites(table: &mut ChangeTable, id: ChangeId, dependents: &mut Vec<ChangeId>) {
    debug_assert!(!dependents.contains(&id), "W4: the prerequisites of {:?} form a cycle", table[id]);
    if table[id].plan.is_some() || dependents.contains(&id) {
        return;
    }
    dependents.push(id);
    let mut needed = prerequisites(table, id);
    if table[id].origin.is_some() {
        // A copy is planned before its source can change, so only a migrated journal has such a
        // cycle. The copy must then go first, since its source holds the only bytes.
        needed.retain(|other| !leads_to(table, *other, |draft| draft == id));
    }
    for other in &needed {
        plan_after_prerequisites(table, *other, dependents);
    }
    let mut plan = Plan { order: Seq::default(), puts_before: Seq::default() };
    if table[id].is_delete() {
        // Some put waits for this delete. The delete in turn waits for every put that does not.
        for put in earlier_draft_puts(table, id) {
            if !leads_to(table, put, |draft| table[draft].is_delete()) {
                plan_after_prerequisites(table, put, dependents);
            }
        }
        plan.puts_before = puts_before(table, id);
    }
    dependents.pop();
    needed.retain(|other| table[*other].plan.is_some());
    plan.order = table.sequence.tick();
    table.set_plan(id, plan, needed);
    if !table[id].is_delete() {
        wake_deletes_before(table, id);
    }
}

/// A delete that a put now waits for must stop waiting for peers.
fn wake_deletes_before(table: &mut ChangeTable, id: ChangeId) {
    // Each removal of a marker waits for all earlier ones in its folder, so many paths lead to one delete.
    let mut seen = BTreeSet::new();
    let mut to_visit = vec![id];
    // If another put waits for a delete, the deletes before that one have been woken already.
    let has_other_put = |delete| table.dependents(delete).rev().any(|other| other != id && !table[other].is_delete());
    while let Some(next) = to_visit.pop() {
        let deletes = table.dependencies(next).filter(|other| table[*other].is_delete() && seen.insert(*other));
        to_visit.extend(deletes.filter(|delete| !has_other_put(*delete)));
    }
    for delete in seen {
        table.wake(delete);
    }
}

/// Whether anything but another delete waits for a delete, however indirectly.
pub fn clears_the_way(table: &ChangeTable, delete: ChangeId) -> bool {
    let mut seen = BTreeSet::new();
    let mut to_visit = vec![delete];
    while let Some(delete) = to_visit.pop() {
        // Newest first, since a put that waits for a delete mostly comes after it.
        for other in table.dependents(delete).rev().filter(|other| seen.insert(*other)) {
            if !table[other].is_delete() {
                return true;
            }
            to_visit.push(other);
        }
    }
    false
}

/// Whether a change is a planned delete that can still be made a draft again.
pub fn can_be_unplanned(table: &ChangeTable, id: ChangeId) -> bool {
    let change = &table[id];
    change.is_delete() && change.plan.is_some() && !change.has_started() && !clears_the_way(table, id)
}

/// Makes a draft again of such a delete, and of the deletes that wait for it. Each edge is followed once,
/// since it is then cut.
pub fn unplan(table: &mut ChangeTable, delete: ChangeId) {
    for dependent in table.dependents(delete).collect::<Vec<_>>() {
        unplan(table, dependent);
    }
    table.cut_edges(delete);
    let due = table.now + REMOVAL_SETTLE;
    table.edit(delete, |change| {
        change.plan = None;
        change.due = Some(due);
        change.peers_have_answered = false;
        change.is_hurried = false;
    });
}

/// Records that a delete counts on all that its owner had closed when a put was last dropped.
pub fn wait_for_replacements(table: &mut ChangeTable, delete: ChangeId) {
    let last_drop = table.account(&table[delete].owner).last_drop;
    table.edit(delete, |change| {
        change.plan = change.plan.map(|plan| Plan { puts_before: last_drop.max(plan.puts_before), ..plan })
    });
}

/// For a delete that has lost a put which it was waiting for, and that cannot be unplanned. It moves
/// to the end of the order with all that waits for it, and so comes to wait for its owner's newer puts.
pub fn postpone(table: &mut ChangeTable, delete: ChangeId) {
    let owner = table[delete].owner.clone();
    let last_drop = table.account(&owner).last_drop;
    wait_for_replacements(table, delete);
    for put in table.account(&owner).draft_puts.range(..(last_drop, ChangeId::MIN)).copied().collect::<Vec<_>>() {
        plan(table, put.1);
    }
    move_to_end(table, with_all_that_waits(table, delete));
}

/// W2. A file that is renamed below a planned marker becomes a newer put, which the marker does not wait
/// for. So a marker that has nothing left to wait for moves behind such puts.
pub fn wait_for_renamed_files(table: &mut ChangeTable, marker: ChangeId) {
    let mut files: Vec<ChangeId> = marked_files(table, marker).filter(|id| table[*id].file().is_some()).collect();
    if files.is_empty() {
        return;
    }
    for file in &files {
        plan(table, *file);
    }
    let moved = with_all_that_waits(table, marker);
    // A file's new name may be freed by a delete that waits for the marker (W4).
    files.retain(|file| table[*file].plan.is_some_and(|plan| !moved.contains(&(plan.order, *file))));
    move_to_end(table, moved);
    for file in files {
        table.add_dependency(marker, file);
    }
}

/// A planned change and all that waits for it, however indirectly, in their order.
fn with_all_that_waits(table: &ChangeTable, id: ChangeId) -> BTreeSet<(Seq, ChangeId)> {
    let mut changes = BTreeSet::new();
    let mut found = BTreeSet::from_iter(table[id].plan.map(|plan| (plan.order, id)));
    // For each owner, the earliest `dirty_since` among the puts so far. The deletes after it have been found.
    let mut earliest: BTreeMap<Owner, Seq> = BTreeMap::new();
    while let Some((order, id)) = found.pop_first() {
        changes.insert((order, id));
        let mut waiting: Vec<ChangeId> = table.dependents(id).collect();
        let change = &table[id];
        if let Some(since) = change.dirty_since.filter(|_| change.is_put())
            && earliest.get(&change.owner).is_none_or(|earlier| since < *earlier)
        {
            earliest.insert(change.owner.clone(), since);
            let deletes = table.account(&change.owner).planned_deletes.range((since, ChangeId::MAX)..);
            waiting.extend(deletes.map(|(_, delete)| *delete));
        }
        let waiting = waiting.into_iter().filter_map(|id| Some((table[id].plan?.order, id)));
        found.extend(waiting.filter(|(its_order, _)| *its_order > order));
    }
    changes
}

fn move_to_end(table: &mut ChangeTable, changes: BTreeSet<(Seq, ChangeId)>) {
    for (_, id) in changes {
        let order = table.sequence.tick();
        table.edit(id, |change| change.plan = change.plan.map(|plan| Plan { order, ..plan }));
    }
}

/// What a planned change has to wait for. Among many the latest is named, which is likely to end last.
pub fn blocker(table: &ChangeTable, id: ChangeId) -> Option<ChangeId> {
    let change = &table[id];
    let plan = change.plan?;
    let is_older = |other: &ChangeId| table[*other].plan.is_some_and(|its| its.order < plan.order);
    table.dependencies(id).next_back().or_else(|| match change.operation {
        Operation::Delete => {
            let puts = table.account(&change.owner).puts.range(..(plan.puts_before, ChangeId::MIN));
            puts.rev().map(|(_, put)| *put).find(is_older)
        }
        // Whether a folder needs its marker shows only once the store has what is in it. Nothing
        // waits for a directory marker that has not started, so this can close no cycle.
        Operation::MakeFolder => {
            let is_plain = change.folder_attributes().is_none();
            let bears_on_it =
                |other: &Change| other.dirty_since.is_some_and(|since| !other.is_delete() || since < change.closed);
            table.below(&change.key).rev().find(|other| bears_on_it(&table[*other])).filter(|_| is_plain)
        }
        Operation::Upload(_) | Operation::Copy => None,
    })
}
