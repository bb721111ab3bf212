//! The changes of one source, with every index that the rules need.
//!
//! Changes and files are written only through this type's methods, which keep the indexes true. The
//! table decides nothing: its public fields are lists of what has to be looked at again, and of what
//! the world has to be told.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use super::Effect;
use super::change::{
    Change, ChangeId, ChangeState, FileRole, OriginVersion, Owner, Plan, Published, Seq, Sequence, StagedState,
};
use super::turns::Turns;
use crate::cache::Stamp;
use crate::clock::{Instant, Timestamp};
use crate::paths;
use crate::staging::StagedId;
use crate::store::{LINK_SUFFIX, ObjectVersion, Precondition, Urgency};

/// One key's pending changes, and what the store has there.
pub struct PendingKey {
    /// Oldest first. They run in this order, and the mount shows the last.
    pub changes: Vec<ChangeId>,
    /// What the first of them expects to replace (W1).
    pub base: Precondition,
    /// An attempt of unknown outcome may have left an object of ours, whatever `base` says.
    pub is_uncertain: bool,
    /// Describes `base`, if its content is known.
    pub published: Option<Box<Published>>,
    /// The staged file as it was when `published` was read from it. The journal does not record this.
    pub published_at: Option<Box<Stamp>>,
}

/// One owner's part of the table.
#[derive(Default)]
pub struct OwnerAccount {
    pub changes: usize,
    /// Those that will not go by waiting alone: scratch files, stuck changes, and uploads of damaged files.
    pub undrainable: usize,
    /// Dirty puts, by `dirty_since`.
    pub puts: BTreeSet<(Seq, ChangeId)>,
    /// Those of them that are drafts.
    pub draft_puts: BTreeSet<(Seq, ChangeId)>,
    /// Those of them, but for logs, that are not in a batch.
    pub unfrozen: BTreeSet<ChangeId>,
    /// How many of those are planned.
    pub unfrozen_planned: usize,
    /// Since when there have been any, without a break.
    pub unfrozen_since: Option<Instant>,
    /// Frozen changes that are running, or will run by themselves.
    pub active: usize,
    /// Superseded puts that are kept only because their batch is to be finished.
    pub finishing: BTreeSet<ChangeId>,
    /// Deletes that have not started, by `Plan::puts_before`.
    pub planned_deletes: BTreeSet<(Seq, ChangeId)>,
    pub deletes_to_plan: BTreeSet<ChangeId>,
    /// When a dirty put was last dropped. A delete may have been waiting for it as the replacement of
    /// what it deletes, and must then wait for whatever replaced that in turn.
    pub last_drop: Seq,
    pub last_removal: Option<Instant>,
    pub removals_under_way: u32,
    pub hurried: Option<HurriedPuts>,
    pub last_skip: Option<SkippedPut>,
}

/// An owner's puts from before a moment have all been hurried with this urgency.
#[derive(Clone, Copy)]
pub struct HurriedPuts {
    pub before: Seq,
    pub urgency: Urgency,
}

#[derive(Clone, Copy)]
pub struct SkippedPut {
    pub at: Instant,
    /// The owner's newest put at that time.
    pub newest: Option<ChangeId>,
}

/// The changes of one source, with their keys, staged files and owners.
///
/// Each index has a change exactly while the change's own fields put it there, and `reverse_edges` mirrors `edges`.
/// Debug builds check every insertion and removal.
pub struct ChangeTable {
    pub now: Instant,
    pub wall_clock: Timestamp,
    pub sequence: Sequence,
    changes: BTreeMap<ChangeId, Box<Change>>,
    keys: BTreeMap<Arc<str>, PendingKey>,
    files: BTreeMap<StagedId, StagedState>,
    accounts: BTreeMap<Owner, OwnerAccount>,
    /// Each pair is a change and one that it waits for.
    edges: BTreeSet<(ChangeId, ChangeId)>,
    reverse_edges: BTreeSet<(ChangeId, ChangeId)>,
    by_file: BTreeSet<(StagedId, ChangeId)>,
    by_origin: BTreeSet<(Arc<str>, ChangeId)>,
    /// Puts and deletes of commit markers, by folder.
    markers: BTreeSet<(Arc<str>, ChangeId)>,
    sleeping: BTreeSet<(Instant, ChangeId)>,
    /// By blocker.
    blocked: BTreeSet<(ChangeId, ChangeId)>,
    turns: Turns,
    unexamined: BTreeSet<ChangeId>,
    /// Closed files that are not known to be on the disk.
    pub unsealed: BTreeSet<StagedId>,
    /// Changes whose journal records are out of date, with their keys.
    pub unsaved: BTreeMap<ChangeId, Arc<str>>,
    /// The same for the journal's notes.
    pub unsaved_notes: BTreeMap<ChangeId, Arc<str>>,
    /// Changes that may have lost their reason to stay.
    pub to_reconsider: BTreeSet<ChangeId>,
    /// Owners whose batch may have ended, or may be ready to begin.
    pub touched_owners: BTreeSet<Owner>,
    /// For each owner, the earliest `dirty_since` and order among the planned puts that have just been dropped.
    pub dropped: BTreeMap<Owner, (Seq, Seq)>,
    pub effects: Vec<Effect>,
    /// Grows with every write.
    pub revision: u64,
}

fn toggle<T: Ord>(index: &mut BTreeSet<T>, entry: T, is_member: bool) {
    let changed = if is_member { index.insert(entry) } else { index.remove(&entry) };
    debug_assert!(changed, "an index is out of step");
}

fn count(counter: &mut usize, is_member: bool) {
    *counter = if is_member { *counter + 1 } else { *counter - 1 };
}

/// The ids that an index has under `first`.
fn under<T: Ord + Clone>(index: &BTreeSet<(T, ChangeId)>, first: T) -> impl DoubleEndedIterator<Item = ChangeId> {
    index.range((first.clone(), ChangeId::MIN)..=(first, ChangeId::MAX)).map(|(_, id)| *id)
}

impl ChangeTable {
    pub fn new(sequence: Sequence, now: Instant) -> Self {
        Self {
            now,
            wall_clock: Timestamp::default(),
            sequence,
            changes: BTreeMap::new(),
            keys: BTreeMap::new(),
            files: BTreeMap::new(),
            accounts: BTreeMap::new(),
            edges: BTreeSet::new(),
            reverse_edges: BTreeSet::new(),
            by_file: BTreeSet::new(),
            by_origin: BTreeSet::new(),
            markers: BTreeSet::new(),
            sleeping: BTreeSet::new(),
            blocked: BTreeSet::new(),
            turns: Turns::default(),
            unexamined: BTreeSet::new(),
            unsealed: BTreeSet::new(),
            unsaved: BTreeMap::new(),
            unsaved_notes: BTreeMap::new(),
            to_reconsider: BTreeSet::new(),
            touched_owners: BTreeSet::new(),
            dropped: BTreeMap::new(),
            effects: Vec::new(),
            revision: 0,
        }
    }

    /// Enters a change into every index that it belongs in, or takes it out of them.
    fn index(&mut self, id: ChangeId, change: &Change, is_member: bool) {
        self.revision += 1;
        let order = change.plan.map_or(Seq::default(), |plan| plan.order);
        match change.state {
            ChangeState::Unexamined => toggle(&mut self.unexamined, id, is_member),
            ChangeState::Sleeping(until) => toggle(&mut self.sleeping, (until, id), is_member),
            ChangeState::Blocked(blocker) => toggle(&mut self.blocked, (blocker, id), is_member),
            ChangeState::Ready => self.turns.set_ready(change.owner.uid, (change.urgency, order, id), is_member),
            ChangeState::Running | ChangeState::Cancelled => self.turns.count_running(change.owner.uid, is_member),
            ChangeState::Parked | ChangeState::AwaitingPeers => {}
        }
        if let Some(origin) = &change.origin {
            toggle(&mut self.by_origin, (origin.key.clone(), id), is_member);
        }
        let file = change.file().and_then(|file| self.files.get(&file));
        // Each edit comes here before and after, so this sees the need for a note begin and end, whichever way it does.
        let needs_note = |file: &StagedState| file.unconfirmed_close().is_some() || file.stays_damaged();
        if change.called_off_at.is_some() || file.is_some_and(needs_note) {
            self.unsaved_notes.insert(id, change.key.clone());
        }
        let is_log = file.is_some_and(|file| file.is_log);
        let account = self.accounts.entry(change.owner.clone()).or_default();
        count(&mut account.changes, is_member);
        if change.role == FileRole::Scratch || change.is_stuck() || file.is_some_and(|file| file.damage.is_some()) {
            count(&mut account.undrainable, is_member);
        }
        if let Some(since) = change.dirty_since.filter(|_| change.is_put()) {
            toggle(&mut account.puts, (since, id), is_member);
            if change.plan.is_none() {
                toggle(&mut account.draft_puts, (since, id), is_member);
            }
            if !change.is_frozen && !is_log {
                toggle(&mut account.unfrozen, id, is_member);
                if change.plan.is_some() {
                    count(&mut account.unfrozen_planned, is_member);
                }
            }
        }
        if change.is_frozen
            && !change.is_stuck()
            && !matches!(change.state, ChangeState::Parked | ChangeState::Blocked(_))
        {
            count(&mut account.active, is_member);
        }
        match change.plan {
            _ if !change.is_delete() || change.has_started() => {}
            Some(plan) => toggle(&mut account.planned_deletes, (plan.puts_before, id), is_member),
            None if change.is_removal_over => toggle(&mut account.deletes_to_plan, id, is_member),
            None => {}
        }
        if !self.touched_owners.contains(&change.owner) {
            self.touched_owners.insert(change.owner.clone());
        }
    }

    /// Adds a change after the others of its key. `base` counts only if there are none.
    pub fn insert(&mut self, id: ChangeId, mut change: Change, base: Precondition) {
        if let Some((shared, _)) = self.keys.get_key_value(&change.key) {
            change.key = shared.clone();
        }
        let new_key = || PendingKey {
            changes: Vec::with_capacity(1),
            base,
            is_uncertain: false,
            published: None,
            published_at: None,
        };
        let key = self.keys.entry(change.key.clone()).or_insert_with(new_key);
        self.to_reconsider.extend(key.changes.last());
        key.changes.push(id);
        if let Some(file) = change.file() {
            self.files.entry(file).or_default();
            self.by_file.insert((file, id));
        }
        if change.is_marker() {
            self.markers.insert((paths::split(&change.key).0.into(), id));
        }
        self.index(id, &change, true);
        self.unsaved.insert(id, change.key.clone());
        self.changes.insert(id, Box::new(change));
    }

    /// For what a change's record does not have. The key, operation, owner and role must stay as they are.
    pub fn edit_in_memory(&mut self, id: ChangeId, work: impl FnOnce(&mut Change)) {
        let Some(mut change) = self.changes.remove(&id) else { return };
        self.index(id, &change, false);
        work(&mut change);
        self.index(id, &change, true);
        self.changes.insert(id, change);
    }

    /// For what a change's record has. The scheduler looks at the change again.
    pub fn edit(&mut self, id: ChangeId, work: impl FnOnce(&mut Change)) {
        self.edit_in_memory(id, |change| {
            work(change);
            if !change.has_started() {
                change.state = ChangeState::Unexamined;
            }
        });
        self.unsaved.extend(self.changes.get(&id).map(|change| (id, change.key.clone())));
    }

    pub fn wake(&mut self, id: ChangeId) {
        if self.get(id).is_some_and(|change| !change.has_started() && change.state != ChangeState::Unexamined) {
            self.edit_in_memory(id, |change| change.state = ChangeState::Unexamined);
        }
    }

    /// Nothing waits for the change any longer, and it waits for nothing.
    pub fn cut_edges(&mut self, id: ChangeId) {
        for dependent in self.dependents(id).collect::<Vec<_>>() {
            self.edges.remove(&(dependent, id));
            self.reverse_edges.remove(&(id, dependent));
        }
        for blocked in under(&self.blocked, id).collect::<Vec<_>>() {
            self.wake(blocked);
        }
        self.clear_dependencies(id);
    }

    pub fn clear_dependencies(&mut self, id: ChangeId) {
        for dependency in self.dependencies(id).collect::<Vec<_>>() {
            self.edges.remove(&(id, dependency));
            self.reverse_edges.remove(&(dependency, id));
            self.to_reconsider.insert(dependency);
        }
    }

    pub fn add_dependency(&mut self, id: ChangeId, dependency: ChangeId) {
        self.edges.insert((id, dependency));
        self.reverse_edges.insert((dependency, id));
    }

    pub fn set_plan(&mut self, id: ChangeId, plan: Plan, dependencies: Vec<ChangeId>) {
        for dependency in dependencies {
            debug_assert!(self[dependency].plan.is_some_and(|its| its.order < plan.order), "W4: a newer dependency");
            self.add_dependency(id, dependency);
        }
        self.edit(id, |change| change.plan = Some(plan));
    }

    pub fn remove(&mut self, id: ChangeId) -> Option<Box<Change>> {
        self.to_reconsider.extend(self.predecessor(id));
        self.cut_edges(id);
        let change = self.changes.remove(&id)?;
        self.index(id, &change, false);
        self.unsaved.insert(id, change.key.clone());
        self.account_mut(&change.owner).finishing.remove(&id);
        if change.is_marker() {
            self.markers.remove(&(paths::split(&change.key).0.into(), id));
        }
        let key = self.keys.get_mut(&change.key)?;
        key.changes.retain(|other| *other != id);
        match key.changes.first().copied() {
            Some(first) => self.wake(first),
            None => {
                self.keys.remove(&change.key);
            }
        }
        if let Some(file) = change.file() {
            self.by_file.remove(&(file, id));
            if self.changes_of_file(file).next().is_none() {
                let state = self.files.remove(&file).unwrap_or_default();
                self.unsealed.remove(&file);
                self.effects.push(Effect::Release { file, was_durable: state.is_sealed || state.was_fsynced });
            }
        }
        Some(change)
    }

    pub fn get(&self, id: ChangeId) -> Option<&Change> {
        self.changes.get(&id).map(|change| &**change)
    }

    pub fn len(&self) -> usize {
        self.changes.len()
    }

    pub fn ids(&self) -> Vec<ChangeId> {
        self.changes.keys().copied().collect()
    }

    pub fn key(&self, key: &str) -> Option<&PendingKey> {
        self.keys.get(key)
    }

    /// Each of the key's records holds its base, so they are all written again.
    pub fn edit_key(&mut self, name: &Arc<str>, work: impl FnOnce(&mut PendingKey)) {
        let Some(key) = self.keys.get_mut(name) else { return };
        let before = (key.base.clone(), key.published.clone());
        work(key);
        if (&key.base, &key.published) != (&before.0, &before.1) {
            self.unsaved.extend(key.changes.iter().map(|id| (*id, name.clone())));
        }
    }

    pub fn changes_at(&self, key: &str) -> &[ChangeId] {
        self.keys.get(key).map_or(&[], |key| &key.changes)
    }

    /// The change that the mount shows at a key.
    pub fn current(&self, key: &str) -> Option<ChangeId> {
        self.changes_at(key).last().copied().filter(|id| self[*id].state != ChangeState::Cancelled)
    }

    pub fn is_current(&self, id: ChangeId) -> bool {
        self.get(id).is_some_and(|change| self.current(&change.key) == Some(id))
    }

    /// The pending delete, if any, of the link with a file's name, or of the file with a link's.
    pub fn delete_of_namesake(&self, key: &str) -> Option<ChangeId> {
        self.change_of_namesake(key).filter(|id| self[*id].is_delete())
    }

    fn change_of_namesake(&self, key: &str) -> Option<ChangeId> {
        let namesake = key.strip_suffix(LINK_SUFFIX).map_or_else(|| [key, LINK_SUFFIX].concat(), str::to_owned);
        self.current(&namesake)
    }

    /// Whether a delete removes a link that a file has replaced, or the other way round.
    pub fn makes_way_for_namesake(&self, delete: ChangeId) -> bool {
        let is_replacement = |id: ChangeId| self[id].is_put() && self[id].role != FileRole::Scratch;
        let is_pending = self.change_of_namesake(&self[delete].key).is_some_and(is_replacement);
        self.is_current(delete) && (is_pending || self[delete].superseded_by.is_some())
    }

    /// Whether a change's last attempt has failed, or its file may be cut short.
    pub fn has_failed(&self, id: ChangeId) -> bool {
        self[id].last_error.is_some() || self.file_of(&self[id]).is_some_and(|file| file.damage.is_some())
    }

    pub fn predecessor(&self, id: ChangeId) -> Option<ChangeId> {
        self.changes_at(&self.get(id)?.key).windows(2).find(|pair| pair[1] == id).map(|pair| pair[0])
    }

    pub fn successor(&self, id: ChangeId) -> Option<ChangeId> {
        self.changes_at(&self.get(id)?.key).windows(2).find(|pair| pair[0] == id).map(|pair| pair[1])
    }

    /// The changes below a folder, which ends in a slash or is empty, by key.
    pub fn below<'a>(&'a self, folder: &str) -> impl DoubleEndedIterator<Item = ChangeId> + use<'a> {
        // '0' is the character after '/'.
        let end = folder.strip_suffix('/').map(|path| format!("{path}0"));
        let end = end.as_deref().map_or(Bound::Unbounded, Bound::Excluded);
        self.keys.range::<str, _>((Bound::Excluded(folder), end)).flat_map(|(_, key)| key.changes.iter().copied())
    }

    /// The changes to a folder's own entries. What lies deeper is skipped, not read.
    pub fn inside<'a>(&'a self, folder: &'a str) -> impl Iterator<Item = ChangeId> {
        let first_after = move |start: Bound<&str>| {
            let next = self.keys.range::<str, _>((start, Bound::Unbounded)).next();
            next.filter(|(name, _)| name.starts_with(folder))
        };
        let visited = std::iter::successors(first_after(Bound::Excluded(folder)), move |(name, _)| {
            match name[folder.len()..].find('/') {
                Some(slash) => first_after(Bound::Included(&format!("{}0", &name[..folder.len() + slash]))),
                None => first_after(Bound::Excluded(name)),
            }
        });
        let entries = visited.filter(move |(name, _)| paths::split(name).0 == folder);
        entries.flat_map(|(_, key)| key.changes.iter().copied())
    }

    /// The changes to commit markers in the folders above a key, its own folder included.
    pub fn markers_above(&self, key: &str) -> Vec<ChangeId> {
        if self.markers.is_empty() {
            return Vec::new();
        }
        paths::folders_above(key).flat_map(|folder| under(&self.markers, folder.into())).collect()
    }

    pub fn dependencies(&self, id: ChangeId) -> impl DoubleEndedIterator<Item = ChangeId> {
        under(&self.edges, id)
    }

    pub fn has_dependency(&self, id: ChangeId, dependency: ChangeId) -> bool {
        self.edges.contains(&(id, dependency))
    }

    pub fn dependents(&self, id: ChangeId) -> impl DoubleEndedIterator<Item = ChangeId> {
        under(&self.reverse_edges, id)
    }

    /// The changes that copy from a key.
    pub fn readers_of_key(&self, key: &Arc<str>) -> impl Iterator<Item = ChangeId> {
        under(&self.by_origin, key.clone())
    }

    /// The changes that copy what a change is going to put.
    pub fn readers_of(&self, id: ChangeId) -> Vec<ChangeId> {
        let is_its = |reader: &ChangeId| self.pending_origin(*reader) == Some(id);
        self.get(id).into_iter().flat_map(|change| self.readers_of_key(&change.key)).filter(is_its).collect()
    }

    pub fn pending_origin(&self, id: ChangeId) -> Option<ChangeId> {
        match self.get(id)?.origin.as_ref()?.version {
            OriginVersion::ResultOf(origin) => Some(origin),
            OriginVersion::Stored(_) => None,
        }
    }

    /// Where the store has a copy's bytes now, however many renames are pending.
    pub fn stored_origin(&self, id: ChangeId) -> Option<(Arc<str>, ObjectVersion)> {
        let first = std::iter::successors(Some(id), |id| self.pending_origin(*id)).last()?;
        let origin = self.get(first)?.origin.as_ref()?;
        match &origin.version {
            OriginVersion::Stored(version) => Some((origin.key.clone(), version.clone())),
            OriginVersion::ResultOf(_) => None,
        }
    }

    pub fn file(&self, file: StagedId) -> Option<&StagedState> {
        self.files.get(&file)
    }

    pub fn file_of(&self, change: &Change) -> Option<&StagedState> {
        self.file(change.file()?)
    }

    pub fn changes_of_file(&self, file: StagedId) -> impl DoubleEndedIterator<Item = ChangeId> {
        under(&self.by_file, file)
    }

    pub fn edit_file(&mut self, file: StagedId, work: impl FnOnce(&mut StagedState)) {
        let ids: Vec<ChangeId> = self.changes_of_file(file).collect();
        // The indexes depend on the file, so its changes leave them meanwhile.
        let changes: Vec<_> = ids.iter().filter_map(|id| self.changes.remove_entry(id)).collect();
        for (id, change) in &changes {
            self.index(*id, change, false);
        }
        if let Some(state) = self.files.get_mut(&file) {
            work(state);
            if !state.is_open && !state.is_sealed {
                self.unsealed.insert(file);
            }
        }
        for (id, mut change) in changes {
            if !change.has_started() {
                change.state = ChangeState::Unexamined;
            }
            self.index(id, &change, true);
            self.unsaved.insert(id, change.key.clone());
            self.changes.insert(id, change);
            self.to_reconsider.insert(id);
            self.to_reconsider.extend(self.predecessor(id));
        }
    }

    pub fn accounts(&self) -> impl Iterator<Item = &OwnerAccount> {
        self.accounts.values()
    }

    pub fn accounts_mut(&mut self) -> impl Iterator<Item = &mut OwnerAccount> {
        self.accounts.values_mut()
    }

    pub fn find_account(&self, owner: &Owner) -> Option<&OwnerAccount> {
        self.accounts.get(owner)
    }

    /// For the owner of a change in the table.
    pub fn account(&self, owner: &Owner) -> &OwnerAccount {
        &self.accounts[owner]
    }

    pub fn account_mut(&mut self, owner: &Owner) -> &mut OwnerAccount {
        self.accounts.entry(owner.clone()).or_default()
    }

    /// Forgets an owner who has nothing pending. False if there is no account left.
    pub fn keep_account(&mut self, owner: &Owner) -> bool {
        let is_in_use =
            self.accounts.get(owner).is_some_and(|account| account.changes > 0 || account.removals_under_way > 0);
        if !is_in_use {
            self.accounts.remove(owner);
        }
        is_in_use
    }

    pub fn next_wake_up(&self) -> Option<(Instant, ChangeId)> {
        self.sleeping.first().copied()
    }

    pub fn next_unexamined(&self) -> Option<ChangeId> {
        self.unexamined.first().copied()
    }

    /// The next change that has a turn, if any.
    pub fn next_to_start(&self) -> Option<ChangeId> {
        self.turns.next_to_start()
    }
}

/// For ids that an index of this table has just given.
impl std::ops::Index<ChangeId> for ChangeTable {
    type Output = Change;

    fn index(&self, id: ChangeId) -> &Change {
        &self.changes[&id]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::write::queue::Operation;

    #[test]
    fn a_folders_own_entries_are_those_below_it_that_lie_no_deeper() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut table = ChangeTable::new(Sequence::default(), Instant::now());
            for id in 0..30 {
                let mut key = String::new();
                for _ in 0..random.usize(1..4) {
                    key = paths::as_folder(&key) + ["a", "a.b", "a0", "b"][random.usize(..4)];
                }
                let key = if random.bool() { paths::as_folder(&key) } else { key };
                let change = Change::new(&key, Operation::Delete, Owner { uid: 0, job: None }, FileRole::Data);
                table.insert(ChangeId(id), change, Precondition::Anything);
            }
            for folder in ["", "a/", "a/a0/"] {
                let expected: Vec<_> =
                    table.below(folder).filter(|id| paths::split(&table[*id].key).0 == folder).collect();
                assert_eq!(table.inside(folder).collect::<Vec<_>>(), expected);
            }
        }
    }
}
