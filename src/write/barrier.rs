//! The order of the drain across a cache group: a marker or a delete waits until the other nodes
//! have sent the files that they closed earlier, and so do folder renames and removals.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout_at;

use super::call_off::call_off;
use super::quarantine::Quarantine;
use super::queue::{Change, ChangeId, ChangeState, ChangeTable, Seq, waits_for_later_marker};
use super::shared_queue::SharedQueue;
use super::waiter::obstacle;
use super::{Result, UploadStatus, WriteError, intents, view};
use crate::clock::{Instant, Timestamp};
use crate::group::Loss;
use crate::group::wire::{Blocker, NodeId, Scope, ScopeOwner, Selection};
use crate::namespace::SourcePath;
use crate::paths;
use crate::store::Urgency;
use crate::sync::Mutex;

/// One question serves every change in its scope that was planned before it was put.
#[derive(Default)]
struct Question {
    /// Each change is named with the order of its plan.
    asked_for: BTreeSet<(ChangeId, Seq)>,
    for_next_time: BTreeSet<(ChangeId, Seq)>,
    blockers: BTreeMap<NodeId, Blocker>,
}

/// The questions that are out. Its lock may be taken under the queue's.
#[derive(Default)]
pub struct Barrier(Mutex<HashMap<Scope, Question>>);

fn scope_of(queue: &SharedQueue, change: &Change) -> Scope {
    let store = &queue.source.store;
    if change.is_delete() {
        let owner = Some(ScopeOwner { uid: change.owner.uid, job: change.owner.job.as_deref().map(str::to_owned) });
        Scope { tree: store.address(""), marker_closed_at: None, owner, every_change: None }
    } else {
        Scope {
            tree: store.address(paths::split(&change.key).0),
            marker_closed_at: Some(change.closed_at),
            owner: None,
            every_change: None,
        }
    }
}

fn record_blocker(blockers: &mut BTreeMap<NodeId, Blocker>, node: NodeId, blocker: Option<Blocker>) {
    match blocker {
        Some(blocker) => blockers.insert(node, blocker),
        None => blockers.remove(&node),
    };
}

/// The worst of what a change is waiting for on other nodes.
pub fn blocker(queue: &SharedQueue, change: &Change) -> Option<Blocker> {
    let scope = (change.state == ChangeState::AwaitingPeers).then(|| scope_of(queue, change))?;
    queue.barrier.0.lock().get(&scope)?.blockers.values().max_by_key(|blocker| blocker.stuck_reason.is_some()).cloned()
}

/// Lets a change go once the peers have answered.
pub fn ask(queue: &Arc<SharedQueue>, quarantine: &Arc<Quarantine>, id: ChangeId) {
    let asker =
        queue.read(|table| table.get(id).and_then(|change| Some((scope_of(queue, change), change.plan?.order))));
    let Some((scope, order)) = asker else { return };
    let mut questions = queue.barrier.0.lock();
    if let Some(question) = questions.get_mut(&scope) {
        if !question.asked_for.contains(&(id, order)) {
            question.for_next_time.insert((id, order));
        }
        return;
    }
    questions.insert(scope.clone(), Question { asked_for: [(id, order)].into(), ..Question::default() });
    queue.source.tasks.spawn(keep_asking(queue.clone(), quarantine.clone(), scope));
}

async fn keep_asking(queue: Arc<SharedQueue>, quarantine: Arc<Quarantine>, scope: Scope) {
    let Some(group) = &queue.services.group else { return };
    let report = |node, blocker| {
        if let Some(question) = queue.barrier.0.lock().get_mut(&scope) {
            record_blocker(&mut question.blockers, node, blocker);
        }
    };
    let mut has_askers = true;
    while has_askers {
        let loss = group.earlier_writes(&scope, &report).await;
        let answered = {
            let mut questions = queue.barrier.0.lock();
            let Question { asked_for, for_next_time, .. } = questions.remove(&scope).unwrap_or_default();
            has_askers = !for_next_time.is_empty();
            if has_askers {
                questions.insert(scope.clone(), Question { asked_for: for_next_time, ..Question::default() });
            }
            asked_for
        };
        let doomed = |table: &ChangeTable| made_before(table, &answered, loss.as_ref());
        if queue.read(|table| doomed(table).iter().any(|id| !table[*id].is_delete())) {
            // Other nodes' deletes may be waiting for these markers, and must not take their end for success.
            group.intents().share_losses().await;
        }
        queue
            .edit(|locked| {
                if let Some(loss) = &loss {
                    let ids = doomed(locked.queue.table());
                    call_off(&queue, &quarantine, locked, &ids, loss);
                }
                for &(id, order) in &answered {
                    locked.queue.peers_answered(id, order);
                }
            })
            .await;
    }
}

/// Those of the changes that still have the plan that was asked about, and were made before a loss.
fn made_before(table: &ChangeTable, asked: &BTreeSet<(ChangeId, Seq)>, loss: Option<&Loss>) -> Vec<ChangeId> {
    let is_concerned = |change: &Change, order: Seq| {
        let is_waiting = change.plan.is_some_and(|plan| plan.order == order) && !change.has_started();
        is_waiting && loss.is_some_and(|loss| change.closed_at <= loss.at)
    };
    let concerned = asked.iter().filter(|(id, order)| table.get(*id).is_some_and(|it| is_concerned(it, *order)));
    concerned.map(|(id, _)| *id).collect()
}

/// Waits until the peers have sent what they have changed below a folder. Gives up once one of them has been
/// unreachable, or has had a stuck change, for `stuck_timeout`.
pub async fn flush_folder(queue: &SharedQueue, folder: &SourcePath, stuck_timeout: Duration) -> Result<()> {
    let Some(group) = &queue.services.group else { return Ok(()) };
    let asked = Timestamp::now();
    let marker_closed_at = Some(Timestamp(i64::MAX));
    let scope =
        Scope { tree: folder.folder_address(), marker_closed_at, owner: None, every_change: Some(Selection::All) };
    let reason = match group.flush_all(&scope, stuck_timeout).await {
        Ok(Some(loss)) if loss.at >= asked => format!("{} has just been lost with files in it", loss.writes.node),
        Ok(_) => return Ok(()),
        Err(reason) => reason,
    };
    Err(WriteError::NotPublished { path: folder.in_mount(), status: UploadStatus::Held, reason })
}

/// Whether a peer's marker or delete has to wait for a change of this node.
fn concerns(queue: &SharedQueue, table: &ChangeTable, id: ChangeId, scope: &Scope, moment: Seq) -> bool {
    let change = &table[id];
    if change.dirty_since.is_none_or(|since| since >= moment) {
        return false;
    }
    if !change.is_put() {
        return scope.every_change.is_some() && intents::is_sendable(table, id);
    }
    match (scope.marker_closed_at, &scope.owner) {
        (Some(closed_at), _) => {
            let is_beside = queue.source.store.address(paths::split(&change.key).0) == scope.tree;
            let is_later_marker = change.is_marker() && is_beside && change.closed_at >= closed_at;
            !is_later_marker && !waits_for_later_marker(table, id, closed_at)
        }
        // W7. The pods of one job have names of their own, so a user's other jobs count unless they are stuck.
        (None, Some(ScopeOwner { uid, job })) => {
            let is_same_job = change.owner.job.as_deref() == job.as_deref();
            change.owner.uid == *uid && (is_same_job || obstacle(queue, table, id).is_none())
        }
        (None, None) => true,
    }
}

/// A peer's question about `folder`. Hurries the files that were closed before `moment`. Returns when they
/// are sent, or at `deadline` with one that is not.
pub async fn answer(
    queue: &SharedQueue,
    folder: &str,
    scope: &Scope,
    moment: Seq,
    deadline: Instant,
) -> Option<Blocker> {
    let is_awaited = |table: &ChangeTable, id: ChangeId| concerns(queue, table, id, scope, moment);
    let candidates = |table: &ChangeTable| {
        let mut ids: Vec<ChangeId> = table.below(folder).collect();
        // The folder's own marker would bring it back after the peer has removed or renamed it.
        if scope.every_change.is_some() {
            ids.extend(table.changes_at(folder));
        }
        ids
    };
    let blocker = hurry_and_wait(queue, candidates, is_awaited, deadline).await;
    if blocker.is_none() && scope.every_change.is_some() {
        intents::give_up_lingering(queue, candidates).await;
        intents::tell(queue, &[&queue.path(folder)]).await;
    }
    blocker
}

/// The same for a peer that needs one name, and will then ask the folder's coordinator what has become of it.
pub async fn answer_for_name(
    queue: &SharedQueue,
    path: &SourcePath,
    will_change: bool,
    moment: Seq,
    deadline: Instant,
) -> Option<Blocker> {
    let is_awaited = |table: &ChangeTable, id: ChangeId| {
        intents::is_sendable(table, id) && table[id].dirty_since.is_some_and(|since| since < moment)
    };
    let candidates = |table: &ChangeTable| view::changes_of_name(table, &path.relative);
    let blocker = hurry_and_wait(queue, candidates, is_awaited, deadline).await;
    if let Some(group) = queue.services.group.as_ref().filter(|_| blocker.is_none()) {
        if will_change {
            intents::give_up_lingering(queue, candidates).await;
        }
        group.intents().holder.repeat(&path.address());
        intents::tell(queue, &[path]).await;
    }
    blocker
}

async fn hurry_and_wait(
    queue: &SharedQueue,
    candidates: impl Fn(&ChangeTable) -> Vec<ChangeId>,
    is_awaited: impl Fn(&ChangeTable, ChangeId) -> bool,
    deadline: Instant,
) -> Option<Blocker> {
    let is_awaited = |table: &ChangeTable, id: ChangeId| table.get(id).is_some() && is_awaited(table, id);
    let mut changed = queue.watch();
    // A rename or a rewrite can put one change in the place of another, so it ends with a look at all of them.
    loop {
        let (mut files, blocker) = queue
            .edit(|locked| {
                let table = locked.queue.table();
                let mut files = candidates(table);
                files.retain(|id| is_awaited(table, *id));
                let blocker = match files.iter().find_map(|id| obstacle(queue, table, *id)) {
                    Some(obstacle) => Blocker { what: obstacle.path, stuck_reason: Some(obstacle.reason) },
                    None => Blocker { what: queue.path(&table[*files.first()?].key).in_mount(), stuck_reason: None },
                };
                for id in &files {
                    locked.queue.hurry(*id, Urgency::First);
                }
                Some((files, blocker))
            })
            .await?;
        if Instant::now() >= deadline {
            return Some(blocker);
        }
        while let Some(id) = files.last().filter(|_| Instant::now() < deadline) {
            if queue.read(|table| is_awaited(table, *id)) {
                let _ = timeout_at(deadline, changed.changed()).await;
            } else {
                files.pop();
            }
        }
    }
}
