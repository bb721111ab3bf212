//! Making a change exactly once, although its request may be sent again to the next daemon.

use std::collections::BTreeMap;

use crate::handover::records::ReceiptRecord;
use crate::handover::{CommittedSteps, Handover, Record};
use crate::staging::StagedId;
use crate::sync::Mutex;

/// Goes with a request that cannot be repeated: one that makes, removes or renames a name. The step that makes the
/// change records that here. It must be kept until the request has been answered.
#[derive(Default)]
pub struct Receipt {
    pub(super) request: u64,
    pub(super) record: Mutex<Record>,
    is_inherited: bool,
}

impl Receipt {
    /// Whether an earlier daemon has made the change, and died before it had answered.
    pub fn is_done_already(&self) -> bool {
        self.is_inherited
    }

    /// For a request that makes a name, once its lookup has been counted. True if an earlier daemon had done that too.
    pub fn record_lookup(&self) -> bool {
        let record = self.record.lock();
        let was_counted = record.counter() > 0;
        record.set_counter(1);
        was_counted
    }
}

/// The receipts that earlier daemons have left, by request.
pub struct Receipts(Mutex<BTreeMap<u64, (ReceiptRecord, Record)>>);

impl Receipts {
    pub(super) fn inherit(handover: &Handover, committed: &CommittedSteps) -> Self {
        let keep = |(receipt, record): (ReceiptRecord, _)| {
            Some((receipt.request, (receipt, committed.keep_if_committed(record)?)))
        };
        Self(Mutex::new(handover.inherit().into_iter().filter_map(keep).collect()))
    }

    /// `request` is the kernel's id, which it never uses for another.
    pub fn for_request(&self, request: u64) -> Receipt {
        let record = self.0.lock().remove(&request).map(|(_, record)| record);
        Receipt { request, is_inherited: record.is_some(), record: Mutex::new(record.unwrap_or_default()) }
    }

    /// The files that have been made for requests which will go on to open them.
    pub(super) fn new_files(&self) -> Vec<StagedId> {
        self.0.lock().values().filter_map(|(receipt, _)| receipt.file.map(StagedId)).collect()
    }

    /// For when no more requests will be sent again. Those that are left had been answered.
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
