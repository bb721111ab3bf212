//! Decides what state each change is in, and which one starts next.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::change::{ChangeId, ChangeState, FileRole, Owner, UploadStatus};
use super::table::HurriedPuts;
use super::table::{ChangeTable, OwnerAccount};
use super::{Effect, REMOVAL_SETTLE, batches, outcome, planner};
use crate::clock::{Instant, Timestamp};
use crate::store::{Precondition, Urgency};

/// An owner who never stops removing files still has each delete sent after this.
pub const LONGEST_REMOVAL: Duration = Duration::from_secs(10);

pub struct Scheduler {
    has_peers: bool,
    /// Keys whose objects open handles still need, with the number of such needs.
    in_use: BTreeMap<Arc<str>, u32>,
}

/// When an owner will have removed nothing for a while, unless that is so already. An `rm -r` comes
/// as single unlinks, and the marker that must go first may be the last of them.
pub fn still_removing_until(table: &ChangeTable, owner: &Owner) -> Option<Instant> {
    removing_until(table.find_account(owner)?, table.now)
}

fn removing_until(account: &OwnerAccount, now: Instant) -> Option<Instant> {
    let last = if account.removals_under_way > 0 { Some(now) } else { account.last_removal };
    last.map(|last| last + REMOVAL_SETTLE).filter(|until| *until > now)
}

pub fn is_anybody_removing(table: &ChangeTable, now: Instant) -> bool {
    table.accounts().any(|account| removing_until(account, now).is_some())
}

/// A delete of something that never reached the store.
fn deletes_nothing(table: &ChangeTable, id: ChangeId) -> bool {
    let change = &table[id];
    let is_absent = table.key(&change.key).is_some_and(|key| key.base == Precondition::Nothing && !key.is_uncertain);
    // While the store still has something in a folder, the mount must go on hiding it.
    let is_emptied = || !change.key.ends_with('/') || !table.below(&change.key).any(|other| table[other].is_delete());
    change.is_delete() && is_absent && table.predecessor(id).is_none() && is_emptied()
}

/// Nothing needs to wait for a change until its file is closed again.
pub fn mark_clean(table: &mut ChangeTable, id: ChangeId) {
    table.cut_edges(id);
    table.edit(id, |change| {
        change.plan = None;
        change.due = None;
        change.dirty_since = None;
        change.dirty_until = None;
        change.is_frozen = false;
        change.is_hurried = false;
        change.peers_have_answered = false;
        change.urgency = Urgency::Background;
    });
}

/// Makes a change due now, unless that would only hammer a store that is failing.
fn skip_settling(table: &mut ChangeTable, id: ChangeId) {
    let now = table.now;
    if table[id].last_error.is_none() && table[id].due.is_some_and(|due| due > now) {
        table.edit_in_memory(id, |change| change.due = Some(now));
        table.wake(id);
    }
}

/// Somebody waits for a change, and so for all that it waits for.
pub fn hurry(table: &mut ChangeTable, id: ChangeId, urgency: Urgency) {
    let mut waiting = vec![id];
    while let Some(id) = waiting.pop() {
        let change = &table[id];
        if change.dirty_since.is_none() || (change.is_hurried && change.urgency <= urgency) {
            continue;
        }
        planner::plan(table, id);
        table.edit_in_memory(id, |change| change.is_hurried = true);
        batches::raise_urgency(table, id, urgency);
        skip_settling(table, id);
        waiting.extend(table.dependencies(id));
        let Some(plan) = table[id].plan.filter(|_| table[id].is_delete()) else { continue };
        let owner = table[id].owner.clone();
        let account = table.account_mut(&owner);
        let hurried_enough = account.hurried.filter(|hurried| hurried.urgency <= urgency);
        let from = hurried_enough.map(|hurried| hurried.before).unwrap_or_default();
        if from < plan.puts_before {
            account.hurried = Some(HurriedPuts { before: plan.puts_before, urgency });
            let puts = account.puts.range((from, ChangeId::MIN)..(plan.puts_before, ChangeId::MIN));
            waiting.extend(puts.map(|(_, put)| *put));
        }
    }
}

impl Scheduler {
    pub fn new(has_peers: bool) -> Self {
        Self { has_peers, in_use: BTreeMap::new() }
    }

    pub fn hold_key(&mut self, key: &str) {
        *self.in_use.entry(key.into()).or_default() += 1;
    }

    pub fn release_key(&mut self, table: &mut ChangeTable, key: &str) {
        if let Some((key, users)) = self.in_use.remove_entry(key).filter(|(_, users)| *users > 1) {
            self.in_use.insert(key, users - 1);
        }
        for id in table.changes_at(key).to_vec() {
            table.wake(id);
        }
    }

    /// Brings every change into the state that it should be in at the table's time.
    pub fn run(&self, table: &mut ChangeTable) {
        while let Some((_, id)) = table.next_wake_up().filter(|(at, _)| *at <= table.now) {
            table.wake(id);
        }
        loop {
            batches::sweep(table);
            if let Some(id) = table.next_unexamined() {
                self.examine(table, id);
            } else if let Some(owner) = table.touched_owners.pop_first() {
                if table.keep_account(&owner) {
                    batches::freeze_if_idle(table, &owner);
                }
            } else {
                return;
            }
        }
    }

    fn examine(&self, table: &mut ChangeTable, id: ChangeId) {
        if deletes_nothing(table, id) {
            return outcome::complete(table, id);
        }
        let state = Self::wait_for_itself(table, id).unwrap_or_else(|| self.wait_for_others(table, id));
        table.edit_in_memory(id, |change| change.state = state);
    }

    /// The state of a change that is not to go yet, whatever other changes do.
    fn wait_for_itself(table: &mut ChangeTable, id: ChangeId) -> Option<ChangeState> {
        let change = &table[id];
        let file = table.file_of(change);
        let needs_a_person = change.last_error.as_ref().is_some_and(|error| error.status == UploadStatus::Conflict)
            || file.is_some_and(|file| file.damage.is_some());
        if change.role == FileRole::Scratch || needs_a_person {
            return Some(ChangeState::Parked);
        }
        if file.is_some_and(|file| file.is_half_written()) {
            match change.dirty_until {
                Some(until) if until > table.now => return Some(ChangeState::Sleeping(until)),
                Some(_) => mark_clean(table, id),
                None => {}
            }
            return Some(ChangeState::Parked);
        }
        let Some(due) = change.due else { return Some(ChangeState::Parked) };
        if due > table.now {
            return Some(ChangeState::Sleeping(due));
        }
        if let Some(called_off) = change.called_off_at {
            let settled = Some(called_off + REMOVAL_SETTLE).filter(|at| *at > table.now);
            let removed =
                still_removing_until(table, &change.owner).filter(|_| table.now < called_off + LONGEST_REMOVAL);
            if let Some(until) = settled.or(removed) {
                return Some(ChangeState::Sleeping(until));
            }
            table.edit_in_memory(id, |change| change.called_off_at = None);
            if table[id].is_delete() && table[id].plan.is_some() {
                planner::postpone(table, id);
            }
        } else if change.is_delete() && change.plan.is_none() && !change.is_removal_over {
            let removed = still_removing_until(table, &change.owner).filter(|_| table.now < due + LONGEST_REMOVAL);
            if let Some(until) = removed {
                return Some(ChangeState::Sleeping(until));
            }
            table.edit_in_memory(id, |change| change.is_removal_over = true);
        }
        None
    }

    fn wait_for_others(&self, table: &mut ChangeTable, id: ChangeId) -> ChangeState {
        planner::plan(table, id);
        let publishes_marker = table[id].is_marker() && table[id].has_new_bytes();
        if publishes_marker && planner::blocker(table, id).is_none() {
            planner::wait_for_renamed_files(table, id);
        }
        if let Some(blocker) = planner::blocker(table, id) {
            if table[id].is_put() || table[id].is_delete() {
                skip_settling(table, blocker);
            }
            return ChangeState::Blocked(blocker);
        }
        let change = &table[id];
        if self.in_use.contains_key(&change.key) {
            return ChangeState::Parked;
        }
        // A delete that a put waits for asks nobody, or two nodes could wait for each other.
        let is_ordered = match change.is_delete() {
            true => self.has_peers && !planner::clears_the_way(table, id),
            false => self.has_peers && publishes_marker,
        };
        if is_ordered && !change.peers_have_answered {
            table.effects.push(Effect::AskPeers(id));
            return ChangeState::AwaitingPeers;
        }
        ChangeState::Ready
    }
}

/// A change, the one that it waits for, and so on.
pub fn blockers(table: &ChangeTable, id: ChangeId) -> impl Iterator<Item = ChangeId> {
    let next = |id: &ChangeId| match table[*id].state {
        ChangeState::Blocked(blocker) => Some(blocker),
        _ => None,
    };
    // There are no cycles (W4). If there were one, it would show as a stuck change and not hang the mount.
    std::iter::successors(Some(id), next).take(table.len())
}

/// Whether a change waits, however indirectly, for a marker that is no older than `closed_at` and
/// is itself waiting for peers. A peer's marker of that age must not wait for it in turn.
pub fn waits_for_later_marker(table: &ChangeTable, id: ChangeId, closed_at: Timestamp) -> bool {
    let last = blockers(table, id).last().map(|last| &table[last]);
    last.is_some_and(|last| last.state == ChangeState::AwaitingPeers && last.closed_at >= closed_at)
}
