//! What the steps of one queue leave in the hand-over state.

use std::sync::Arc;

use super::journal::JournalRows;
use super::receipts::Receipt;
use crate::handover::records::ReceiptRecord;
use crate::handover::{Handover, StepId};
use crate::namespace::{Inode, InodeId, InodeTable};
use crate::staging::StagedId;
use crate::sync::Mutex;

#[derive(Default)]
struct CurrentStep {
    /// It gets one with its first record.
    id: Option<StepId>,
    changed_inodes: Vec<InodeId>,
}

/// It may be used only inside a step, and under any of that step's locks.
pub struct StepRecords {
    handover: Arc<Handover>,
    stream: u16,
    current: Mutex<CurrentStep>,
}

impl StepRecords {
    pub fn new(handover: Arc<Handover>) -> Self {
        Self { stream: handover.new_stream(), handover, current: Mutex::default() }
    }

    /// The step has changed the state of an inode, or is about to.
    pub fn record_change(&self, inode: &Inode) {
        if self.handover.keeps_records() {
            self.current.lock().changed_inodes.push(inode.id);
        }
    }

    /// The step carries out a request. `file` is the staged file that it makes.
    pub fn record_request(&self, receipt: &Receipt, file: Option<StagedId>) {
        if self.handover.keeps_records() {
            let step = *self.current.lock().id.get_or_insert_with(|| self.handover.new_step(self.stream));
            let kept = ReceiptRecord { request: receipt.request, file: file.map(|file| file.0) };
            *receipt.record.lock() = self.handover.keep_in_step(step.number, &kept, 0, Some(step));
        }
    }

    /// Writes the records of the inodes, and adds to the step's rows what makes them count.
    pub fn end_step(&self, inodes: &InodeTable, rows: &mut JournalRows) {
        let CurrentStep { mut id, changed_inodes } = std::mem::take(&mut *self.current.lock());
        for inode in changed_inodes {
            let step = *id.get_or_insert_with(|| self.handover.new_step(self.stream));
            rows.replaced.extend(inodes.save_in_step(inode, step));
        }
        rows.step = id;
    }
}
