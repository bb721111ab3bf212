//! A catalog's rows in memory, for the simulation. It knows which writes a power cut may undo.

use std::collections::BTreeMap;

use super::Batch;
use super::scan::RawRow;
use crate::sync::Mutex;

type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

/// What a batch found at each key that it changed, in order.
type Undo = Vec<(Vec<u8>, Option<Vec<u8>>)>;

#[derive(Clone, Default)]
struct State {
    rows: Rows,
    /// One for each batch since the last sync.
    unsynced: Vec<Undo>,
    rows_read: usize,
    refuses_writes: bool,
}

#[derive(Default)]
pub struct MemoryDb(Mutex<State>);

struct Applier<'a> {
    rows: &'a mut Rows,
    undo: Undo,
}

impl rocksdb::WriteBatchIterator for Applier<'_> {
    fn put(&mut self, key: &[u8], value: &[u8]) {
        self.undo.push((key.to_vec(), self.rows.insert(key.to_vec(), value.to_vec())));
    }

    fn delete(&mut self, key: &[u8]) {
        self.undo.push((key.to_vec(), self.rows.remove(key)));
    }
}

impl MemoryDb {
    pub(super) fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        let mut state = self.0.lock();
        state.rows_read += 1;
        state.rows.get(key).cloned()
    }

    pub(super) fn page(&self, prefix: &[u8], from: &[u8], limit: usize) -> Vec<RawRow> {
        let mut state = self.0.lock();
        let rows = state.rows.range(from.to_vec()..).take_while(|(key, _)| key.starts_with(prefix));
        let page: Vec<_> =
            rows.take(limit).map(|(key, value)| RawRow { key: key.clone(), value: value.clone() }).collect();
        state.rows_read += page.len();
        page
    }

    /// By lookups and scans, so far.
    pub fn rows_read(&self) -> usize {
        self.0.lock().rows_read
    }

    /// As on a full disk.
    pub fn refuse_writes(&self, refuses: bool) {
        self.0.lock().refuses_writes = refuses;
    }

    /// False if it was refused.
    pub(super) fn write(&self, batch: &Batch) -> bool {
        let mut state = self.0.lock();
        if state.refuses_writes {
            return false;
        }
        let mut applier = Applier { rows: &mut state.rows, undo: Vec::new() };
        batch.0.iterate(&mut applier);
        let undo = applier.undo;
        state.unsynced.push(undo);
        true
    }

    pub(super) fn sync(&self) {
        self.0.lock().unsynced.clear();
    }

    /// What the next process finds. Later writes to `self` do not reach it.
    pub fn after_crash(&self) -> Self {
        Self(Mutex::new(self.0.lock().clone()))
    }

    /// The same, less some of the latest batches that were not synced.
    pub fn after_power_cut(&self, random: &mut fastrand::Rng) -> Self {
        let State { mut rows, mut unsynced, .. } = self.0.lock().clone();
        let lost = unsynced.split_off(random.usize(..=unsynced.len()));
        for (key, value) in lost.into_iter().flatten().rev() {
            match value {
                Some(value) => rows.insert(key, value),
                None => rows.remove(&key),
            };
        }
        Self(Mutex::new(State { rows, ..State::default() }))
    }
}
