//! Records of the group that outlive the daemon, in a table of the journal.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::catalog::{Batch, Catalog, Table, TableId};
use crate::runtime::{Blocking, Pool};
use crate::sync::{IoLock, Mutex};

/// Changes are queued in memory, which callers may do under their own locks, and are written by `save`. Each record is
/// JSON, which lets it gain fields.
///
/// Lock order: `saving`, and then `unsaved`.
pub struct JournalRows<T> {
    journal: Arc<Catalog>,
    table: Table<String>,
    /// The latest change of each key. `None` deletes it.
    unsaved: Mutex<BTreeMap<Vec<u8>, Option<T>>>,
    /// This keeps an older batch from being written after a newer one.
    saving: IoLock,
}

impl<T: Serialize + DeserializeOwned + Send> JournalRows<T> {
    pub fn new(journal: Arc<Catalog>, table: TableId) -> Self {
        Self { journal, table: Table::new(table), unsaved: Mutex::default(), saving: IoLock::default() }
    }

    /// Records that cannot be read are left out, since the nodes that are alive tell this one again.
    pub async fn load(&self) -> Vec<T> {
        let rows = Pool::Staging.run(|io| self.journal.rows(io, &self.table, b"")).await.unwrap_or_default();
        rows.iter().filter_map(|(_, json)| serde_json::from_str(json).ok()).collect()
    }

    pub fn put(&self, key: impl Into<Vec<u8>>, record: T) {
        self.unsaved.lock().insert(key.into(), Some(record));
    }

    pub fn delete(&self, key: impl Into<Vec<u8>>) {
        self.unsaved.lock().insert(key.into(), None);
    }

    /// Writes the changes so far. If this is cancelled, the next call writes them.
    pub async fn save(&self) {
        let has_changes = !self.unsaved.lock().is_empty();
        if has_changes {
            Pool::Staging.run(|io| self.save_blocking(io)).await;
        }
    }

    fn save_blocking(&self, io: &Blocking) {
        let _saving = self.saving.exclusive(io);
        let changes = std::mem::take(&mut *self.unsaved.lock());
        let mut batch = Batch::default();
        for (key, record) in changes {
            match record {
                Some(record) => batch.put(&self.table, &key, &serde_json::json!(record).to_string()),
                None => batch.delete(&self.table, &key),
            };
        }
        // The catalog logs a failed write, and the group works from memory all the same.
        let _ = self.journal.write(io, &batch);
    }
}
