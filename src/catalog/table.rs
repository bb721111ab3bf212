//! Typed tables. Each is a range of keys under one leading byte, with values in postcard's encoding.

use std::marker::PhantomData;

use serde::Serialize;

/// Every table's leading byte. These are stored: never reuse or renumber one.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum TableId {
    Format = 0,
    Settings = 1,
    Names = 2,
    Listings = 3,
    Files = 4,
    Digests = 5,
    UsageV1 = 6,
    Pins = 7,
    Jobs = 8,
    ChangesV1 = 9,
    Uploads = 10,
    Parts = 11,
    Members = 12,
    Ledger = 13,
    SnapshotBlocks = 14,
    Exports = 15,
    DatasetUse = 16,
    Import = 17,
    FileIdsV1 = 18,
    Changes = 19,
    Quarantine = 20,
    WrittenFolders = 21,
    ReadersV1 = 22,
    EarlierReadersV1 = 23,
    Entries = 24,
    Queues = 25,
    Totals = 26,
    History = 27,
    HistoryRows = 28,
    CleanEnd = 29,
    Migration = 30,
    NativePins = 31,
    FormerKeys = 32,
    Steps = 33,
    Notes = 34,
    Terms = 35,
    Losses = 36,
    KeptTrees = 37,
    Markers = 38,
    UserPins = 39,
}

pub struct Table<V> {
    id: TableId,
    values: PhantomData<fn(V) -> V>,
}

impl<V> Table<V> {
    pub const fn new(id: TableId) -> Self {
        Self { id, values: PhantomData }
    }

    pub(super) fn key(&self, key: &[u8]) -> Vec<u8> {
        [&[self.id as u8], key].concat()
    }
}

/// Writes that take effect together or not at all.
#[derive(Default)]
pub struct Batch(pub(super) rocksdb::WriteBatch);

impl Batch {
    pub fn put<V: Serialize>(&mut self, table: &Table<V>, key: &[u8], value: &V) -> &mut Self {
        self.0.put(table.key(key), postcard::to_stdvec(value).expect("records hold only plain data"));
        self
    }

    pub fn delete<V>(&mut self, table: &Table<V>, key: &[u8]) -> &mut Self {
        self.0.delete(table.key(key));
        self
    }
}
