//! What the store last said about the directory marker of each folder.

use std::sync::Arc;
use std::time::Duration;

use moka::sync::Cache;
use serde::{Deserialize, Serialize};

use super::info::Kind;
use super::metadata::{bounded_cache, path_of_key, tree_key};
use super::source::SourcePath;
use crate::catalog::{Batch, Catalog, Table, TableId};
use crate::clock::Timestamp;
use crate::group::wire::ListedMarker;
use crate::runtime::Blocking;
use crate::store::{Attributes, Head};
use crate::sync::IoLock;

/// Keyed by `tree_key`. An index may lack these rows.
const MARKERS: Table<MarkerRecord> = Table::new(TableId::Markers);
/// Listings give whole seconds, and the clocks of a store's servers differ a little.
pub const TIME_SLACK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    /// The folder's own. They always have an mtime.
    pub attributes: Attributes,
    /// When the store took it.
    pub modified: Timestamp,
    /// If tierfs has written in the folder, when it first did.
    pub entries_since: Option<Timestamp>,
}

impl Marker {
    pub fn of(head: &Head) -> Self {
        let attributes = head.metadata.attributes.for_file_type(Kind::Folder.type_bits());
        Self {
            attributes: Attributes { mtime: attributes.mtime.or(Some(head.modified)), ..attributes },
            modified: head.modified,
            // The writer's clock may be ahead of the store's, which is the one that files are compared by.
            entries_since: head.metadata.entries_since.map(|since| since.min(head.modified)),
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MarkerRecord {
    /// `None` if the folder has none.
    pub marker: Option<Marker>,
    /// When the request that told this began.
    pub seen: Timestamp,
    /// The marker may have changed by `seen`. The record then serves only while the store cannot be asked.
    is_outdated: bool,
}

impl MarkerRecord {
    pub fn new(marker: Option<Marker>, seen: Timestamp) -> Self {
        Self { marker, seen, is_outdated: false }
    }

    /// Whether it tells what the store had at `time` or later.
    pub fn is_as_new_as(&self, time: Timestamp) -> bool {
        !self.is_outdated && self.seen >= time && self.seen <= Timestamp::now()
    }

    pub fn entries_since(&self) -> Option<Timestamp> {
        self.marker?.entries_since
    }

    /// For a peer that is given a listing which began at `started`.
    pub fn as_listed_at(&self, started: Timestamp) -> ListedMarker {
        match self.marker {
            _ if !self.is_as_new_as(started) => ListedMarker::Unknown,
            Some(marker) => ListedMarker::Present(marker.modified),
            None => ListedMarker::Absent,
        }
    }
}

/// The records of all sources of a node: the index, with moka in front.
///
/// A record is never replaced by one from a request that began earlier. A write that the index loses leaves an older
/// record, which is only asked about again.
pub struct MarkerRecords {
    index: Arc<Catalog>,
    /// `None` says that the index has no such row.
    in_memory: Cache<Vec<u8>, Option<MarkerRecord>>,
    /// Memory and the index change together, under this.
    changing: IoLock,
}

impl MarkerRecords {
    pub fn new(index: Arc<Catalog>, memory_bytes: u64) -> Self {
        Self { index, in_memory: bounded_cache(memory_bytes), changing: IoLock::default() }
    }

    /// The caller holds the lock.
    fn load(&self, io: &Blocking, key: &[u8]) -> Option<MarkerRecord> {
        self.in_memory.get(key).unwrap_or_else(|| {
            let record = self.index.get(io, &MARKERS, key).ok().flatten();
            self.in_memory.insert(key.to_vec(), record);
            record
        })
    }

    pub fn get(&self, io: &Blocking, folder: &SourcePath) -> Option<MarkerRecord> {
        let key = tree_key(folder);
        self.in_memory.get(&key).unwrap_or_else(|| {
            let _unchanging = self.changing.shared(io);
            self.load(io, &key)
        })
    }

    /// Replaces a record that is no newer than `seen` by what `change` makes of it. False if it stays.
    fn update(
        &self,
        io: &Blocking,
        folder: &SourcePath,
        seen: Timestamp,
        change: impl FnOnce(Option<MarkerRecord>) -> Option<MarkerRecord>,
    ) -> bool {
        let key = tree_key(folder);
        let _changing = self.changing.exclusive(io);
        let old = self.load(io, &key);
        // One from the future is from before the clock was set back.
        if old.is_some_and(|old| old.seen > seen && old.seen <= Timestamp::now()) {
            return false;
        }
        let Some(new) = change(old) else { return false };
        let _ = self.index.write(io, Batch::default().put(&MARKERS, &key, &new));
        self.in_memory.insert(key, Some(new));
        true
    }

    pub fn put(&self, io: &Blocking, folder: &SourcePath, record: MarkerRecord) {
        self.update(io, folder, record.seen, |_| Some(record));
    }

    /// The marker may have changed at `at`. False if the record is from later.
    pub fn outdate(&self, io: &Blocking, folder: &SourcePath, at: Timestamp) -> bool {
        let outdated = |old: Option<MarkerRecord>| MarkerRecord {
            marker: old.and_then(|old| old.marker),
            seen: at,
            is_outdated: true,
        };
        self.update(io, folder, at, |old| Some(outdated(old)))
    }

    /// The folders at or below `tree` that have a record.
    pub fn folders_in(&self, io: &Blocking, tree: &SourcePath) -> Vec<SourcePath> {
        let rows = self.index.scan(io, &MARKERS, &tree_key(tree)).flatten();
        rows.map(|(key, _)| path_of_key(tree, &key)).collect()
    }

    pub fn drop_tree(&self, io: &Blocking, tree: &SourcePath) {
        for folder in self.folders_in(io, tree) {
            let key = tree_key(&folder);
            let _changing = self.changing.exclusive(io);
            let _ = self.index.write(io, Batch::default().delete(&MARKERS, &key));
            self.in_memory.invalidate(&key);
        }
    }
}
