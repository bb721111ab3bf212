//! Undoes the rename of `rm -r ck; mv ck.tmp ck` when a crash has lost the new checkpoint's marker. The rest of
//! the new checkpoint would overwrite the old one, and leave nothing whole in the store (W3).

use super::change::{ChangeId, FileRole};
use super::table::ChangeTable;
use super::{planner, restore};
use crate::paths;

/// The rename of a checkpoint's folder into the place of one whose marker the store has not lost yet.
pub struct Replacement {
    /// The delete of the old checkpoint's marker. Every put of the new checkpoint waits for it.
    removal: ChangeId,
    from_folder: String,
    to_folder: String,
}

impl Replacement {
    /// The replacement whose marker is `id`, if there is one. Ask before the change is taken back.
    pub fn of_lost_marker(table: &ChangeTable, id: ChangeId) -> Option<Self> {
        let marker = &table[id];
        let (from_folder, _) = paths::split(&marker.origin.as_ref()?.key);
        let (to_folder, _) = paths::split(&marker.key);
        if marker.role != FileRole::Marker || !table.is_current(id) || from_folder == to_folder {
            return None;
        }
        let removal = table.predecessor(id)?;
        // `undo_deletes` brings the old checkpoint back only if its removal was waiting for this marker.
        let was_waiting = restore::waits_for_put(&table[removal], &marker.owner, marker.dirty_since?);
        was_waiting.then(|| Self { removal, from_folder: from_folder.into(), to_folder: to_folder.into() })
    }

    /// How many folders deep the checkpoint lies.
    pub fn depth(&self) -> usize {
        self.to_folder.matches('/').count()
    }

    /// The key that a file of the new checkpoint had before the rename.
    pub fn old_key(&self, key: &str) -> Option<String> {
        key.strip_prefix(&self.to_folder).map(|rest| [&self.from_folder, rest].concat())
    }

    /// Gives the new checkpoint's remaining files their old names back: all of them, or none. Call it
    /// once the lost changes have been taken back. Returns whether it has moved any.
    pub fn undo(&self, table: &mut ChangeTable) -> bool {
        if table.get(self.removal).is_none() {
            return false;
        }
        let mut puts = planner::waiting_for_removal(table, self.removal);
        puts.retain(|id| table[*id].is_put());
        if puts.is_empty() || !puts.iter().all(|id| self.can_go_back(table, *id)) {
            return false;
        }
        for id in puts {
            let Some(old_key) = table.get(id).and_then(|put| self.old_key(&put.key)) else { continue };
            restore::take_back(table, id);
            if let Some(delete) = table.current(&old_key) {
                restore::undo_delete(table, delete);
            }
        }
        true
    }

    /// Whether a put is a part of the rename, and its bytes would be under its old name without it.
    fn can_go_back(&self, table: &ChangeTable, id: ChangeId) -> bool {
        let put = &table[id];
        let Some(origin) = &put.origin else { return false };
        if !table.is_current(id) || self.old_key(&put.key).as_deref() != Some(&origin.key) {
            return false;
        }
        table.current(&origin.key).is_none_or(|delete| {
            table.predecessor(delete) == table.pending_origin(id) && restore::is_needless_delete(table, delete)
        })
    }
}
