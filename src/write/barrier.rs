//! The order of the drain across a cache group: a marker or a delete waits until the other nodes
//! have sent the files that they closed earlier, and so do folder renames and removals.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::timeout_at;

use super::queue::{Change, ChangeId, ChangeState, ChangeTable, Seq, waits_for_later_marker};
use super::shared_queue::SharedQueue;
use super::waiter::obstacle;
use super::{Result, UploadStatus, WriteError};
use crate::clock::{Instant, Timestamp};
use crate::group::Group;
use crate::group::wire::{Blocker, Invalidation, NodeId, Scope, ScopeOwner};
use crate::namespace::SourcePath;
use crate::paths;
use crate::store::Urgency;
use crate::sync::Mutex;

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Hears what each peer is holding a wait up with.
pub type Report<'a> = &'a (dyn Fn(NodeId, Option<Blocker>) + Sync);

/// What write-back needs of the other nodes.
#[async_trait]
pub trait Peers: Send + Sync {
    /// Returns once every file that any peer has closed so far in `scope` is in the store.
    async fn earlier_writes(&self, scope: &Scope, report: Report<'_>);

    /// Returns once every peer that can be reached knows of a change in the store.
    async fn announce(&self, address: String, invalidation: Invalidation);
}

#[async_trait]
impl Peers for Group {
    async fn earlier_writes(&self, scope: &Scope, report: Report<'_>) {
        Group::earlier_writes(self, scope, report).await;
    }

    async fn announce(&self, address: String, invalidation: Invalidation) {
        Group::announce(self, address, invalidation).await;
    }
}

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
        Scope { tree: store.address(""), marker_closed_at: None, owner }
    } else {
        Scope {
            tree: store.address(paths::split(&change.key).0),
            marker_closed_at: Some(change.closed_at),
            owner: None,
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
pub fn ask(queue: &Arc<SharedQueue>, id: ChangeId) {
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
    queue.source.tasks.spawn(keep_asking(queue.clone(), scope));
}

async fn keep_asking(queue: Arc<SharedQueue>, scope: Scope) {
    let Some(peers) = &queue.services.peers else { return };
    let report = |node, blocker| {
        if let Some(question) = queue.barrier.0.lock().get_mut(&scope) {
            record_blocker(&mut question.blockers, node, blocker);
        }
    };
    let mut has_askers = true;
    while has_askers {
        peers.earlier_writes(&scope, &report).await;
        let answered = {
            let mut questions = queue.barrier.0.lock();
            let Question { asked_for, for_next_time, .. } = questions.remove(&scope).unwrap_or_default();
            has_askers = !for_next_time.is_empty();
            if has_askers {
                questions.insert(scope.clone(), Question { asked_for: for_next_time, ..Question::default() });
            }
            asked_for
        };
        queue
            .edit(|locked| {
                for (id, order) in answered {
                    locked.queue.peers_answered(id, order);
                }
            })
            .await;
    }
}

/// Waits until the peers have sent what they have closed below a folder. Gives up once one of them has been
/// unreachable, or has had a stuck change, for `stuck_timeout`.
pub async fn flush_folder(queue: &SharedQueue, folder: &SourcePath, stuck_timeout: Duration) -> Result<()> {
    let Some(peers) = &queue.services.peers else { return Ok(()) };
    let tree = queue.source.store.address(&paths::as_folder(&folder.relative));
    let scope = Scope { tree, marker_closed_at: Some(Timestamp(i64::MAX)), owner: None };
    let blockers = Mutex::new(BTreeMap::new());
    let report = |node, blocker| record_blocker(&mut blockers.lock(), node, blocker);
    let stuck = async {
        let mut moving_at = Instant::now();
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            match blockers.lock().values().find_map(|blocker| blocker.stuck_reason.clone()) {
                Some(reason) if moving_at.elapsed() >= stuck_timeout => return reason,
                Some(_) => {}
                None => moving_at = Instant::now(),
            }
        }
    };
    tokio::select! {
        biased;
        () = peers.earlier_writes(&scope, &report) => Ok(()),
        reason = stuck => Err(WriteError::NotPublished { path: folder.in_mount(), status: UploadStatus::Held, reason }),
    }
}

/// Whether a peer's marker or delete has to wait for a change of this node.
fn concerns(queue: &SharedQueue, table: &ChangeTable, id: ChangeId, scope: &Scope, moment: Seq) -> bool {
    let change = &table[id];
    if !change.is_put() || change.dirty_since.is_none_or(|since| since >= moment) {
        return false;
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
    let is_awaited =
        |table: &ChangeTable, id: ChangeId| table.get(id).is_some() && concerns(queue, table, id, scope, moment);
    let mut changed = queue.watch();
    // A rename or a rewrite can put one change in the place of another, so it ends with a look at all of them.
    loop {
        let (mut files, blocker) = queue
            .edit(|locked| {
                let table = locked.queue.table();
                let files: Vec<ChangeId> = table.below(folder).filter(|id| is_awaited(table, *id)).collect();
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
