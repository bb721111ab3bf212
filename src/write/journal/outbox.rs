//! The rows that one source's queue has yet to write to the journal.

use std::collections::BTreeMap;

use serde::Serialize;

use super::records::{
    CHANGES, ChangeRecord, NOTES, NoteRecord, QUARANTINE, QuarantineRecord, STEPS, StepRecord, row_key,
};
use super::{Journal, convert};
use crate::catalog::{self, Batch, Table};
use crate::handover::{Record, StepId};
use crate::runtime::Blocking;
use crate::store::Store;
use crate::sync::{IoLock, Mutex};
use crate::write::queue::Queue;

/// By row key. `None` removes the row.
#[derive(Default)]
pub struct JournalRows {
    changes: BTreeMap<Vec<u8>, Option<ChangeRecord>>,
    notes: BTreeMap<Vec<u8>, Option<NoteRecord>>,
    pub quarantine: BTreeMap<Vec<u8>, Option<QuarantineRecord>>,
    /// The last of these steps that has made records in the hand-over state.
    pub step: Option<StepId>,
    /// The records that those replace. They go with these rows, and so count until the rows have been written.
    pub replaced: Vec<Record>,
}

impl JournalRows {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.notes.is_empty() && self.quarantine.is_empty() && self.step.is_none()
    }

    /// Takes the records that are out of date from the queue of `store`.
    pub fn take_changes(&mut self, store: &Store, queue: &mut Queue) {
        let table = queue.table();
        if table.unsaved.is_empty() && table.unsaved_notes.is_empty() {
            return;
        }
        let root = store.address("");
        for (id, key) in &table.unsaved {
            self.changes.insert(row_key(&store.address(key), id.0), convert::record_of(table, *id, &root));
        }
        for (id, key) in &table.unsaved_notes {
            self.notes.insert(row_key(&store.address(key), id.0), convert::note_of(table, *id));
        }
        queue.mark_saved();
    }

    fn add(&mut self, newer: Self) {
        self.changes.extend(newer.changes);
        self.notes.extend(newer.notes);
        self.quarantine.extend(newer.quarantine);
        self.step = newer.step.or(self.step);
        self.replaced.extend(newer.replaced);
    }

    fn batch(&self, mount: u64) -> Batch {
        let mut batch = Batch::default();
        if let Some(StepId { stream, number }) = self.step {
            batch.put(&STEPS, &stream.to_be_bytes(), &StepRecord { mount, number });
        }
        add_rows(&mut batch, &QUARANTINE, &self.quarantine);
        add_rows(&mut batch, &CHANGES, &self.changes);
        add_rows(&mut batch, &NOTES, &self.notes);
        batch
    }
}

fn add_rows<V: Serialize>(batch: &mut Batch, table: &Table<V>, rows: &BTreeMap<Vec<u8>, Option<V>>) {
    for (key, record) in rows {
        match record {
            Some(record) => batch.put(table, key, record),
            None => batch.delete(table, key),
        };
    }
}

/// Lets the queue go on while the staging disk is busy: a step leaves its rows here, and writes them after it has
/// released the queue.
///
/// Each write takes the rows of all steps so far, all or none. So the journal always shows the queue as it was after
/// some step. Rows that could not be written stay, under those of later steps.
#[derive(Default)]
pub struct Outbox {
    /// Held through a write, so that an older row never overwrites a newer one. It is taken before `waiting`.
    writing: IoLock,
    waiting: Mutex<JournalRows>,
}

impl Outbox {
    /// Steps must call this in their order. False if no row is then waiting.
    pub fn add(&self, rows: JournalRows) -> bool {
        let mut waiting = self.waiting.lock();
        waiting.add(rows);
        !waiting.is_empty()
    }

    /// Returns once every row that has been added is in the journal, whoever has written it.
    pub fn flush(&self, io: &Blocking, journal: &Journal) -> catalog::Result<()> {
        let _writing = self.writing.exclusive(io);
        let mut rows = std::mem::take(&mut *self.waiting.lock());
        if rows.is_empty() {
            return Ok(());
        }
        let outcome = write(io, journal, &rows);
        if outcome.is_err() {
            let mut waiting = self.waiting.lock();
            rows.add(std::mem::take(&mut waiting));
            *waiting = rows;
        }
        outcome
    }
}

fn write(io: &Blocking, journal: &Journal, rows: &JournalRows) -> catalog::Result<()> {
    fail::fail_point!("journal-save", |_| Err(catalog::CatalogError::Full("a test says so".into())));
    crate::runtime::race_point("journal-write");
    journal.write(io, &rows.batch(journal.staging.handover.mount_id()))
}
