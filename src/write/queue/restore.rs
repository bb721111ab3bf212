//! Taking changes back: those that a crash has lost, and whatever must not go ahead without them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::change::{Change, ChangeId, ChangeState, Operation, Owner, Published, Seq, StagedState};
use super::table::ChangeTable;
use super::{Effect, batches, drafts, path_of, planner};
use crate::paths;
use crate::store::{LINK_SUFFIX, Precondition};

/// A change as the journal had it.
pub struct Recovered {
    pub id: ChangeId,
    pub change: Change,
    pub base: Precondition,
    pub published: Option<Published>,
    pub file: Option<StagedState>,
    pub dependencies: Vec<ChangeId>,
}

/// The changes of one key must come in their order.
pub fn load(table: &mut ChangeTable, recovered: Vec<Recovered>) {
    let mut edges = Vec::new();
    for Recovered { id, mut change, base, published, file, dependencies } in recovered {
        change.due = Some(table.now);
        let key = change.key.clone();
        let owner = change.owner.clone();
        let staged = change.file();
        table.insert(id, change, base);
        table.edit_key(&key, |key| {
            key.is_uncertain = true;
            key.published = published.map(Box::new);
        });
        table.account_mut(&owner).last_drop = table.sequence.tick();
        if let (Some(staged), Some(file)) = (staged, file) {
            table.edit_file(staged, |state| *state = file);
        }
        edges.extend(dependencies.into_iter().map(|dependency| (id, dependency)));
    }
    // A record is not written again when one of its dependencies ends, so it may name a change that has
    // gone, or that was sent and has since been planned anew. Waiting for that one could form a cycle (W4).
    for (id, dependency) in edges {
        let order = |id| table.get(id).and_then(|change| change.plan).map(|plan| plan.order);
        if order(dependency).is_some() && order(dependency) < order(id) {
            table.add_dependency(id, dependency);
        }
    }
    table.unsaved.clear();
}

/// Whether an upload's file has been given another name since.
pub fn is_renamed(table: &ChangeTable, upload: ChangeId) -> bool {
    let newest = table[upload].file().and_then(|file| table.changes_of_file(file).next_back());
    newest.is_some_and(|newest| table[newest].key != table[upload].key)
}

/// Drops a change so that the mount shows what came before it, with every copy of its result.
pub fn take_back(table: &mut ChangeTable, id: ChangeId) {
    for reader in table.readers_of(id) {
        if table.get(reader).is_some_and(|reader| reader.operation == Operation::Copy) {
            take_back(table, reader);
        }
    }
    let Some(change) = table.get(id).cloned() else { return };
    let was_current = table.is_current(id);
    batches::drop_change(table, id);
    // An earlier upload comes back into view, unless its file has since been given another name.
    while let Some(earlier) = table.current(&change.key).filter(|earlier| was_current && is_renamed(table, *earlier)) {
        if table.readers_of(earlier).is_empty() {
            batches::drop_change(table, earlier);
        } else {
            // It is to pass through this name, so that the store always has a whole checkpoint (W3).
            drafts::delete(table, &change.key, table[earlier].owner.clone(), change.role, Precondition::Anything);
        }
    }
    if was_current {
        table.effects.push(Effect::Reverted(change.key.clone()));
    }
    // Giving up a rename must not delete the original.
    let original = change.origin.filter(|_| change.operation == Operation::Copy);
    if let Some(delete) = original.and_then(|origin| table.current(&origin.key)) {
        undo_delete(table, delete);
    }
}

/// The changes to the keys that cannot be shown together with `key`: another kind of thing at its path,
/// or a file or link at that of a folder above it.
pub fn clashing_changes(table: &ChangeTable, key: &str) -> Vec<ChangeId> {
    let mut found = Vec::new();
    for path in paths::folders_above(key).chain([key]).map(path_of) {
        found.extend(table.changes_at(path));
        found.extend(table.changes_at(&[path, LINK_SUFFIX].concat()));
    }
    if !key.ends_with('/') {
        let folder = paths::as_folder(path_of(key));
        found.extend(table.changes_at(&folder));
        found.extend(table.below(&folder));
    }
    found.retain(|id| *table[*id].key != *key);
    found
}

/// What the mount shows in the place of what a delete removes. Drafts have no recorded dependencies, so
/// this goes by the keys.
pub fn changes_reusing_path(table: &ChangeTable, delete: ChangeId) -> Vec<ChangeId> {
    let mut found = clashing_changes(table, &table[delete].key);
    found.retain(|id| table.is_current(*id) && !table[*id].is_delete());
    found
}

/// A change is about to be given up. If that brings back a stored file while a link of the same name is
/// being deleted, or the other way round, that delete must not hide it.
pub fn supersede_namesake(table: &mut ChangeTable, id: ChangeId) {
    let change = &table[id];
    if change.is_delete()
        && !change.has_started()
        && let Some(namesake) = table.delete_of_namesake(&change.key)
        && let Some(Precondition::Version(version)) = table.key(&change.key).map(|key| key.base.clone())
    {
        table.edit(namesake, |delete| delete.superseded_by = Some(Box::new(version)));
    }
}

/// Whether a change is a delete that has not started, and whose place no later change needs.
pub fn is_needless_delete(table: &ChangeTable, id: ChangeId) -> bool {
    table.get(id).is_some_and(|change| change.is_delete() && change.state != ChangeState::Running)
        && table[id].superseded_by.is_none()
        && table.is_current(id)
        && !planner::clears_the_way(table, id)
        && changes_reusing_path(table, id).is_empty()
}

fn can_be_undone(table: &ChangeTable, id: ChangeId) -> bool {
    // A staged file can be shown under one name only.
    let ends_a_rename = || {
        table.predecessor(id).is_some_and(|earlier| is_renamed(table, earlier) && !table.readers_of(earlier).is_empty())
    };
    is_needless_delete(table, id) && !ends_a_rename()
}

/// Takes back a delete and those of the folders above it, as far as they can be undone.
pub fn undo_delete(table: &mut ChangeTable, id: ChangeId) {
    if !can_be_undone(table, id) {
        return;
    }
    let key = table[id].key.clone();
    supersede_namesake(table, id);
    take_back(table, id);
    if let Some(folder) = table.current(paths::split(&key).0) {
        undo_delete(table, folder);
    }
}

/// Whether a change is a delete that waits for a put with this owner and `dirty_since`, or will once it is planned.
pub fn waits_for_put(change: &Change, owner: &Owner, since: Seq) -> bool {
    change.is_delete() && change.owner == *owner && change.plan.is_none_or(|plan| since < plan.puts_before)
}

/// Takes back the deletes that were waiting for lost puts as their replacement (W3). Each entry of
/// `lost` is such a put's owner and `dirty_since`. Returns the keys that stay.
///
/// The paths in `reused` have been given to a file in place of a link or the other way round, which
/// the store may have by now. It must not be left with both.
pub fn undo_deletes(table: &mut ChangeTable, lost: &[(Owner, Seq)], reused: &BTreeSet<String>) -> Vec<Arc<str>> {
    let was_waiting = |change: &Change| {
        let has_namesake = change.superseded_by.is_some() || table.delete_of_namesake(&change.key).is_some();
        let is_reused = has_namesake || reused.contains(path_of(&change.key));
        !is_reused && lost.iter().any(|(owner, since)| waits_for_put(change, owner, *since))
    };
    let mut deletes = table.ids();
    deletes.retain(|id| was_waiting(&table[*id]));
    if deletes.is_empty() {
        return Vec::new();
    }
    // Planning shows which deletes the remaining changes count on.
    for id in table.ids() {
        if table[id].dirty_since.is_some() {
            planner::plan(table, id);
        }
    }
    // Dependents first: a marker stays only if all that it marks does.
    deletes.sort_by_key(|id| std::cmp::Reverse(table[*id].plan.map(|plan| plan.order)));
    let mut kept = Vec::new();
    for id in deletes {
        let is_needed =
            |id| table.dependents(id).any(|other| !table[other].is_delete() || !table[other].key.ends_with('/'));
        // Such a folder stays only together with something in it.
        let is_being_emptied = |key: &str| key.ends_with('/') && table.below(key).next().is_some();
        if table.is_current(id)
            && !is_being_emptied(&table[id].key)
            && !is_needed(id)
            && !planner::clears_the_way(table, id)
        {
            let key = table[id].key.clone();
            undo_delete(table, id);
            kept.extend(table.get(id).is_none().then_some(key));
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::Instant;
    use crate::write::queue::{FileRole, Plan, Sequence};

    fn recovered(id: u64, key: &str, order: Option<u64>, dependencies: &[u64]) -> Recovered {
        let mut change = Change::new(key, Operation::Delete, Owner { uid: 0, job: None }, FileRole::Data);
        change.plan = order.map(|order| Plan { order: Seq(order), puts_before: Seq(0) });
        let dependencies = dependencies.iter().copied().map(ChangeId).collect();
        Recovered { id: ChangeId(id), change, base: Precondition::Anything, published: None, file: None, dependencies }
    }

    #[test]
    fn a_dependency_that_has_gone_or_was_planned_anew_is_not_restored() {
        let mut table = ChangeTable::new(Sequence::default(), Instant::now());
        let changes = vec![
            recovered(1, "older", Some(10), &[]),
            recovered(2, "waiting", Some(20), &[1, 3, 4, 5]),
            recovered(3, "planned anew", Some(30), &[2]),
            recovered(4, "a draft again", None, &[]),
        ];
        load(&mut table, changes);
        assert_eq!(table.dependencies(ChangeId(2)).collect::<Vec<_>>(), [ChangeId(1)]);
        assert_eq!(table.dependencies(ChangeId(3)).collect::<Vec<_>>(), [ChangeId(2)]);
    }
}
