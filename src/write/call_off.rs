//! Calling off a checkpoint whose files were lost with another node.
//!
//! Its commit marker is set aside, and so never published (W2). The deletes that waited for it are undone, so the
//! previous checkpoint stays (W3).

use std::collections::{BTreeMap, BTreeSet};

use super::journal::records::QuarantineRecord;
use super::quarantine::{Quarantine, Quarantined};
use super::queue::{ChangeId, Seq, UploadStatus};
use super::shared_queue::{Locked, SharedQueue};
use super::{Result, WriteError};
use crate::group::Loss;
use crate::sync::Mutex;

const REMEMBERED_CHANGES: usize = 1000;

/// The latest changes that have been called off, each with its path and the reason. They have left the queue, and a
/// call that was waiting for one must not take that for success.
#[derive(Default)]
pub struct CalledOff(Mutex<BTreeMap<ChangeId, (String, String)>>);

impl CalledOff {
    fn record(&self, id: ChangeId, path: String, reason: String) {
        let mut changes = self.0.lock();
        changes.insert(id, (path, reason));
        if changes.len() > REMEMBERED_CHANGES {
            changes.pop_first();
        }
    }

    pub fn check(&self, awaited: &BTreeSet<ChangeId>) -> Result<()> {
        match self.0.lock().iter().find(|(id, _)| awaited.contains(id)) {
            Some((_, (path, reason))) => {
                Err(WriteError::NotPublished { path: path.clone(), status: UploadStatus::Held, reason: reason.clone() })
            }
            None => Ok(()),
        }
    }
}

/// `ids` are commit markers and deletes that were made before the loss. A delete that cannot be undone stays.
pub fn call_off(queue: &SharedQueue, quarantine: &Quarantine, locked: &mut Locked, ids: &[ChangeId], loss: &Loss) {
    let reason = format!("it was called off, because {} was lost with files that it may need", loss.writes.node);
    let mut awaited_puts = BTreeSet::new();
    let mut deletes = Vec::new();
    for &id in ids {
        let Some(change) = locked.queue.table().get(id).cloned() else { continue };
        let path = queue.path(&change.key).in_mount();
        if change.is_delete() {
            awaited_puts.insert((change.owner, Seq::default()));
            deletes.push((id, path));
            continue;
        }
        tracing::warn!(path, "a checkpoint is incomplete: {reason}");
        queue.services.called_off_checkpoints.add(1);
        queue.called_off.record(id, path, reason.clone());
        awaited_puts.extend(change.dirty_since.map(|since| (change.owner.clone(), since)));
        take_back_marker(quarantine, locked, id, &reason);
    }
    for key in locked.queue.undo_deletes(&Vec::from_iter(awaited_puts), &BTreeSet::new()) {
        tracing::warn!(path = queue.path(&key).in_mount(), "undoing a delete: {reason}");
    }
    for (id, path) in deletes.into_iter().filter(|(id, _)| locked.queue.table().get(*id).is_none()) {
        queue.called_off.record(id, path, reason.clone());
    }
}

/// Its file is kept, if it has one, so that a person can still publish it.
fn take_back_marker(quarantine: &Quarantine, locked: &mut Locked, id: ChangeId, reason: &str) {
    let table = locked.queue.table();
    let change = table[id].clone();
    let file = change.file().filter(|_| table.is_current(id));
    // A marker that was renamed may still be due under its old name.
    let mut ids: BTreeSet<ChangeId> = file.into_iter().flat_map(|file| table.changes_of_file(file)).collect();
    ids.insert(id);
    if let Some(key) = table.key(&change.key)
        && let Some(staged) = file.and_then(|file| locked.files.remove(&file))
    {
        let record = QuarantineRecord {
            base: (&key.base).into(),
            attributes: change.attributes.map(Into::into),
            owner: (&change.owner).into(),
            // As with a file that was never closed, neither `sync` nor another node's marker waits for it.
            was_open: true,
            was_dirty: false,
            reason: reason.to_owned(),
        };
        quarantine.add(locked, Quarantined { key: change.key.to_string(), file: staged, record });
    }
    for id in ids.into_iter().rev() {
        locked.queue.take_back(id);
    }
}
