//! The folders that this node has lately written in.
//!
//! Where one node of a training job writes, the others are likely to. A listing there may be the start of an
//! `rm -r`, which has to find their files too, so it does not come from the records.

use std::sync::Arc;
use std::time::Duration;

use super::metadata::tree_key;
use super::source::SourcePath;
use crate::catalog::{Batch, Catalog, Table, TableId};
use crate::clock::Timestamp;
use crate::runtime::Blocking;

/// In the index, so that a remount does not forget.
const WRITTEN_AT: Table<Timestamp> = Table::new(TableId::WrittenFolders);
/// A listing that began this long after the last write here is as good as any other folder's.
const SHARED_FOR: Duration = Duration::from_secs(3600);
const RECORD_EVERY: Duration = Duration::from_secs(60);
const FOLDERS_IN_MEMORY: u64 = 1000;

pub struct WrittenFolders {
    index: Arc<Catalog>,
    /// What the index has for the latest ones.
    recorded: moka::sync::Cache<Vec<u8>, Timestamp>,
}

impl WrittenFolders {
    pub fn new(index: Arc<Catalog>) -> Self {
        let recent_first = moka::policy::EvictionPolicy::lru();
        let recorded =
            moka::sync::Cache::builder().max_capacity(FOLDERS_IN_MEMORY).eviction_policy(recent_first).build();
        Self { index, recorded }
    }

    pub fn record(&self, io: &Blocking, folder: &SourcePath) {
        let key = tree_key(folder);
        let now = Timestamp::now();
        if self.recorded.get(&key).is_none_or(|recorded| now.since(recorded) > RECORD_EVERY) {
            let _ = self.index.write(io, Batch::default().put(&WRITTEN_AT, &key, &now));
            self.recorded.insert(key, now);
        }
    }

    pub fn forget(&self, io: &Blocking, folder: &SourcePath) {
        let key = tree_key(folder);
        let _ = self.index.write(io, Batch::default().delete(&WRITTEN_AT, &key));
        self.recorded.invalidate(&key);
    }

    /// Whether other nodes may have added to a folder since a listing that began at `listed`.
    pub fn is_shared(&self, io: &Blocking, folder: &SourcePath, listed: Timestamp) -> bool {
        let key = tree_key(folder);
        let written = self.recorded.get(&key).or_else(|| self.index.get(io, &WRITTEN_AT, &key).ok()?);
        written.is_some_and(|written| listed < written.plus(SHARED_FOR))
    }
}
