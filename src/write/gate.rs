//! The order of `order.rs`, across a cache group: a marker or a delete waits at this gate until the
//! other nodes have sent the files that they closed earlier.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::order::{Seq, path_of};
use super::queue::Queue;
use super::{Lane, Writer};
use crate::clock::Timestamp;
use crate::group::wire::{Holdup, NodeId, Scope};
use crate::paths;

const ANSWER_WITHIN: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Gate {
    waiting: HashMap<String, Scope>,
    /// The questions that are out. One serves every change in its scope that was made before it.
    asking: HashMap<Scope, BTreeMap<NodeId, Holdup>>,
}

impl Gate {
    pub fn holds(&self, key: &str) -> bool {
        self.waiting.contains_key(key)
    }

    pub fn leave(&mut self, key: &str) {
        self.waiting.remove(key);
    }

    /// The worst of what a change is waiting for.
    pub fn holdup(&self, key: &str) -> Option<&Holdup> {
        self.asking.get(self.waiting.get(key)?)?.values().max_by_key(|holdup| holdup.trouble.is_some())
    }
}

impl Writer {
    /// If so, the change is scheduled again when the group has answered.
    pub(super) fn waits_for_group(self: &Arc<Self>, lane: &Arc<Lane>, queue: &mut Queue, key: &str) -> bool {
        let (Some(group), Some(item), Some(change)) = (self.group.clone(), queue.order.get(key), queue.get(key)) else {
            return false;
        };
        let is_ordered =
            if item.is_delete { !queue.order.clears_the_way(key, item) } else { item.is_marker && !key.ends_with('/') };
        if !is_ordered || change.group_cleared > item.closed {
            queue.gate.leave(key);
            return false;
        }
        let tree = lane.source.store.address(if item.is_delete { "" } else { paths::split(key).0 });
        let scope = Scope { tree, marker_closed_at: (!item.is_delete).then_some(item.closed_at) };
        queue.gate.waiting.insert(key.to_owned(), scope.clone());
        if queue.gate.asking.contains_key(&scope) {
            return true;
        }
        queue.gate.asking.insert(scope.clone(), BTreeMap::new());
        let (writer, lane, asked) = (self.clone(), lane.clone(), queue.order.tick());
        tokio::spawn(async move {
            let report = |node, holdup: Option<Holdup>| {
                if let Some(holdups) = lane.queue.lock().gate.asking.get_mut(&scope) {
                    holdups.remove(&node);
                    holdups.extend(holdup.map(|it| (node, it)));
                }
            };
            group.earlier_writes(&scope, report).await;
            writer.edit(&lane, |queue| {
                queue.gate.asking.remove(&scope);
                for (key, _) in queue.gate.waiting.extract_if(|_, its| *its == scope).collect::<Vec<_>>() {
                    queue.edit(&key).into_iter().for_each(|change| change.group_cleared = asked);
                    queue.schedule(&key, Duration::ZERO);
                }
            });
        });
        true
    }

    /// A peer's question. Hurries what it waits for, and names one file that is still to go, if any.
    /// `moment` is from an earlier answer to the same question, and is returned.
    pub async fn flush_for_peer(&self, scope: &Scope, moment: Option<u64>) -> (u64, Option<Holdup>) {
        // One moment serves all lanes, so their clocks are brought level.
        let moment = moment.map(Seq).unwrap_or_else(|| {
            let latest = self.lanes.iter().map(|lane| lane.queue.lock().order.tick()).max().unwrap_or_default();
            self.lanes.iter().for_each(|lane| lane.queue.lock().order.advance_to(latest));
            latest
        });
        let deadline = tokio::time::Instant::now() + ANSWER_WITHIN;
        for lane in &self.lanes {
            let root = lane.source.store.address("");
            let Some(folder) = scope.tree.strip_prefix(&root).or(root.starts_with(&scope.tree).then_some("")) else {
                continue;
            };
            let mut changed = lane.changed.subscribe();
            while let Some(holdup) = self.holdup_for_peer(lane, folder, scope.marker_closed_at, moment) {
                if !matches!(tokio::time::timeout_at(deadline, changed.changed()).await, Ok(Ok(())))
                    || deadline <= tokio::time::Instant::now()
                {
                    return (moment.0, Some(holdup));
                }
            }
        }
        (moment.0, None)
    }

    fn holdup_for_peer(
        &self,
        lane: &Lane,
        folder: &str,
        marker_closed_at: Option<Timestamp>,
        moment: Seq,
    ) -> Option<Holdup> {
        let holdup = |key: &str, trouble| Holdup { what: lane.source.place(path_of(key)).in_mount(), trouble };
        let is_lost =
            |it: &&super::recover::SetAside| it.record.item.owed_since.is_some() && it.key.starts_with(folder);
        if let Some(lost) = lane.set_aside.lock().iter().find(is_lost) {
            return Some(holdup(&lost.key, Some("it was set aside after a crash; retry or discard it there".into())));
        }
        let mut queue = lane.queue.lock();
        let first = match marker_closed_at {
            Some(closed_at) => queue.order.files_before_foreign_marker(folder, moment, closed_at).next(),
            None => queue.order.file_before_delete(moment),
        }?
        .to_owned();
        let chain = queue.order.chain(&first);
        chain.iter().for_each(|link| queue.hurry(link));
        lane.wake.notify_one();
        let trouble = |link: &String| {
            let change = queue.get(link)?;
            let is_held = queue.gate.holdup(link).is_some_and(|it| it.trouble.is_some());
            let reason = change
                .trouble
                .as_ref()
                .map(|trouble| trouble.reason.as_str())
                .or(is_held.then_some("that is held for another node"));
            Some(holdup(
                link,
                Some(reason.or(change.is_half_written().then_some("it is still open for writing"))?.into()),
            ))
        };
        chain.iter().find_map(trouble).or(Some(holdup(&first, None)))
    }
}
