//! What people see of pending changes, and what they can do about those that are stuck.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::change::Standing;
use super::journal::{CHANGES, Record};
use super::order::{Seq, path_of};
use super::queue::Queue;
use super::recover::SetAside;
use super::{Lane, Result, WriteError, Writer};
use crate::cache::StagedFile;
use crate::catalog::Batch;
use crate::namespace::{Content, Place};
use crate::paths;
use crate::store::Expect;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Upload,
    Copy,
    Mkdir,
    Delete,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pending {
    /// From the mount point.
    pub path: String,
    pub action: Action,
    pub state: Standing,
    pub bytes: u64,
    pub reason: Option<String>,
    pub waiting_for: Option<String>,
    /// Where its bytes are on this node.
    pub staged_file: Option<String>,
    /// Since the store has lacked it.
    pub age_seconds: f64,
}

fn describe(lane: &Lane, key: &str, action: Action, state: Standing, file: Option<&StagedFile>) -> Pending {
    Pending {
        path: lane.source.place(path_of(key)).in_mount(),
        bytes: file.and_then(|file| file.metadata().ok()).map_or(0, |metadata| metadata.len()),
        staged_file: file.filter(|file| file.metadata().is_ok()).map(|file| file.path().display().to_string()),
        action,
        state,
        reason: None,
        waiting_for: None,
        age_seconds: 0.0,
    }
}

fn describe_change(lane: &Lane, queue: &Queue, key: &str, as_of: Option<Seq>) -> Option<Pending> {
    let (change, item) = (queue.get(key)?, queue.order.get(key)?);
    let staged = change.staged();
    let is_owed = item.owed_since.is_some_and(|since| as_of.is_none_or(|moment| since <= moment));
    let has_grown = || {
        staged.as_ref().and_then(|file| file.metadata().ok()).map(|it| it.len()) != change.published.map(|it| it.size)
    };
    let holdup = queue.gate.holdup(key);
    let state = match &change.trouble {
        _ if change.is_scratch => Standing::Scratch,
        Some(trouble) => trouble.standing,
        None if change.is_half_written() => Standing::Open,
        None if is_owed && holdup.is_some_and(|it| it.trouble.is_some()) => Standing::Held,
        None if is_owed || (as_of.is_none() && change.writing.is_log && has_grown()) => Standing::Pending,
        None => return None,
    };
    let action = match (&staged, item.is_delete) {
        (_, true) => Action::Delete,
        (Some(_), _) => Action::Upload,
        (None, _) if key.ends_with('/') => Action::Mkdir,
        (None, _) => Action::Copy,
    };
    let reason = change.trouble.as_ref().map(|trouble| trouble.reason.clone()).or_else(|| holdup?.trouble.clone());
    let waiting_for = queue.order.blocker(key).map(|blocker| lane.source.place(path_of(blocker)).in_mount());
    let waiting_for = waiting_for.or_else(|| Some(holdup?.what.clone()));
    let age_seconds = if is_owed { crate::clock::Timestamp::now().since(item.closed_at).as_secs_f64() } else { 0.0 };
    Some(Pending { reason, waiting_for, age_seconds, ..describe(lane, key, action, state, staged.as_deref()) })
}

impl Writer {
    /// What the store lacks at or below `tree`.
    pub fn pending(&self, tree: &Place) -> Vec<Pending> {
        self.pending_as_of(tree, None)
    }

    /// With `as_of`, files closed later are left out.
    pub(super) fn pending_as_of(&self, tree: &Place, as_of: Option<Seq>) -> Vec<Pending> {
        let Some(lane) = self.lane_of(&tree.source) else { return Vec::new() };
        let keys = lane.queue.lock().keys_within(&tree.path);
        let mut pending: Vec<Pending> =
            keys.iter().filter_map(|key| describe_change(&lane, &lane.queue.lock(), key, as_of)).collect();
        // A file that its writer never closed was never promised, so no `sync` is owed it.
        let counts = |it: &&SetAside| as_of.is_none() || !it.record.writing.is_open;
        for it in
            lane.set_aside.lock().iter().filter(counts).filter(|it| paths::is_within(path_of(&it.key), &tree.path))
        {
            let reason = it.record.trouble.as_ref().map(|trouble| trouble.reason.clone());
            pending.push(Pending {
                reason,
                ..describe(&lane, &it.key, Action::Upload, Standing::Interrupted, Some(&it.file))
            });
        }
        pending
    }

    /// The troubled changes at or below `tree`, and any change at exactly that path.
    fn chosen(&self, queue: &Queue, tree: &Place) -> Vec<String> {
        let is_chosen = |key: &String| {
            queue.get(key).is_some_and(|it| it.trouble.is_some()) || (path_of(key) == tree.path && !key.ends_with('/'))
        };
        queue.keys_within(&tree.path).into_iter().filter(is_chosen).collect()
    }

    /// Sends stuck changes again as they are, over whatever the store has. Returns how many.
    pub fn retry(&self, tree: &Place) -> Result<usize> {
        let lane = self.lane_of(&tree.source).ok_or(WriteError::ReadOnly)?;
        self.edit(&lane, |queue| {
            let mut batch = Batch::default();
            let mut set_aside = lane.set_aside.lock();
            let mut count = self.chosen(queue, tree).len();
            // A newer write to the same path wins over one that was set aside.
            while let Some(at) = set_aside.iter().position(|it| {
                paths::is_within(path_of(&it.key), &tree.path)
                    && queue.get(&it.key).is_none()
                    && it.file.metadata().is_ok()
            }) {
                let it = set_aside.remove(at);
                batch.delete(&CHANGES, &it.journal_key(&lane));
                let record = Record { trouble: None, item: self.item(&lane, &it.key), ..it.record };
                self.namespace
                    .peek(&lane.source.place(path_of(&it.key)))
                    .and_then(|named| self.namespace.inodes.get(named.entry.inode))
                    .iter()
                    .for_each(|node| self.namespace.expire(node));
                self.restore(&lane, queue, &it.key, Some(Content::Staged(it.file)), record);
                count += 1;
            }
            for key in self.chosen(queue, tree) {
                if let Some(change) = queue.edit(&key)
                    && change.trouble.take().is_some_and(|trouble| trouble.standing == Standing::Conflict)
                {
                    change.base = Expect::Anything;
                }
                queue.schedule(&key, Duration::ZERO);
            }
            self.journal.save(&lane.source, queue)?;
            self.journal.write(&batch)?;
            Ok(count)
        })
    }

    /// Drops stuck changes, so that the mount shows what the store has. Returns how many.
    pub async fn discard(&self, tree: &Place) -> Result<usize> {
        let lane = self.lane_of(&tree.source).ok_or(WriteError::ReadOnly)?;
        let mut keys = self.chosen(&lane.queue.lock(), tree);
        let mut batch = Batch::default();
        let set_aside: Vec<_> =
            lane.set_aside.lock().extract_if(.., |it| paths::is_within(path_of(&it.key), &tree.path)).collect();
        for it in &set_aside {
            batch.delete(&CHANGES, &it.journal_key(&lane));
        }
        self.journal.write(&batch)?;
        set_aside.iter().for_each(|it| it.file.detach());
        if !set_aside.is_empty() {
            // A healthy newer write to the same path is not what was meant.
            keys.retain(|key| lane.queue.lock().get(key).is_some_and(|change| change.trouble.is_some()));
        }
        let dropped: Vec<_> = self.edit(&lane, |queue| {
            // Giving up a rename must not delete the original.
            let originals = keys.iter().filter_map(|key| queue.order.get(key)?.copy_from.clone());
            let originals: Vec<String> =
                originals.filter(|from| queue.order.get(from).is_some_and(|it| it.is_delete)).collect();
            let drop_change = |key: String| {
                let change = queue.remove(&key)?;
                change.running.iter().for_each(|cancelled| cancelled.store(true, SeqCst));
                change.node.iter().filter(|_| !key.ends_with('/')).for_each(|node| node.state().unlinked = true);
                let place = Some(lane.source.place(path_of(&key))).filter(|_| !queue.has_change_for_name(&key));
                place.iter().for_each(|place| self.namespace.revert(place));
                Some((change.staged(), place))
            };
            keys.into_iter().chain(originals).filter_map(drop_change).collect()
        });
        for (staged, place) in &dropped {
            staged.iter().for_each(|file| file.detach());
            if let Some(place) = place {
                self.namespace.confirm(place).await;
            }
        }
        self.save_durably(&lane)?;
        Ok(dropped.len() + set_aside.len())
    }
}
