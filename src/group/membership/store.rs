//! The members' records in the journal. With them, a node that restarts gives its peers their stripes while they come
//! back up, and still knows whose writes it has to wait for.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::catalog::{Batch, Catalog, Table, TableId};
use crate::group::wire::{Member, NodeId};
use crate::runtime::Blocking;
use crate::sync::{IoLock, Mutex};

/// Each record is JSON, which lets it gain fields.
const MEMBERS: Table<String> = Table::new(TableId::Members);

enum UnsavedChange {
    Put(Member),
    Delete,
}

/// Changes are queued in memory, which callers may do under their own locks, and are written by `save`.
///
/// Lock order: `saving`, and then `unsaved`.
pub struct MemberStore {
    journal: Arc<Catalog>,
    /// The latest change of each member.
    unsaved: Mutex<BTreeMap<NodeId, UnsavedChange>>,
    /// This keeps an older batch from being written after a newer one.
    saving: IoLock,
}

impl MemberStore {
    pub fn new(journal: Arc<Catalog>) -> Self {
        Self { journal, unsaved: Mutex::default(), saving: IoLock::default() }
    }

    /// Records that cannot be read are left out, since heartbeats bring back every member that is alive.
    pub fn load(&self, io: &Blocking) -> Vec<Member> {
        let rows = self.journal.rows(io, &MEMBERS, b"").unwrap_or_default();
        rows.iter().filter_map(|(_, json)| serde_json::from_str(json).ok()).collect()
    }

    pub fn put(&self, member: Member) {
        self.unsaved.lock().insert(member.id, UnsavedChange::Put(member));
    }

    pub fn delete(&self, id: NodeId) {
        self.unsaved.lock().insert(id, UnsavedChange::Delete);
    }

    pub fn has_unsaved_changes(&self) -> bool {
        !self.unsaved.lock().is_empty()
    }

    pub fn save(&self, io: &Blocking) {
        let _saving = self.saving.exclusive(io);
        let changes = std::mem::take(&mut *self.unsaved.lock());
        let mut batch = Batch::default();
        for (id, change) in changes {
            match change {
                UnsavedChange::Put(member) => batch.put(&MEMBERS, &id.0, &serde_json::json!(member).to_string()),
                UnsavedChange::Delete => batch.delete(&MEMBERS, &id.0),
            };
        }
        // The catalog logs a failed write, and the group works from memory all the same.
        let _ = self.journal.write(io, &batch);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::testing::{MEMBER_AS_STORED, journal, member};
    use crate::runtime::on_own_thread;

    #[test]
    fn the_stored_record_never_changes() {
        let journal = journal();
        let store = MemberStore::new(journal.clone());
        on_own_thread(|io| {
            store.put(member(1));
            store.save(io);
            let rows = journal.rows(io, &MEMBERS, b"").unwrap();
            assert_eq!(rows, [(vec![0, 0, 0, 0, 0, 0, 0, 1], MEMBER_AS_STORED.to_owned())]);
            assert_eq!(store.load(io), [member(1)]);
        });
    }
}
