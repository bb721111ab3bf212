//! Version 1 of the journal's records, and their conversion to version 2.
//!
//! Version 1 had one record for each key, with no dependencies and no owner. Its changes become
//! drafts of one unknown owner, and are planned like any others.

use serde::Deserialize;

use super::records::{
    AttributesRecord, CHANGES, ChangeRecord, FileRecord, OperationRecord, OriginRecord, OwnerRecord,
    PreconditionRecord, QUARANTINE, QuarantineRecord, StampRecord, VersionRecord, row_key,
};
use crate::catalog::{self, Batch, Catalog, Table, TableId};
use crate::runtime::Blocking;

/// Keyed by the object's address. A file that was set aside adds a NUL and its id.
const CHANGES_V1: Table<RecordV1> = Table::new(TableId::ChangesV1);
const UNKNOWN_OWNER: OwnerRecord = OwnerRecord { uid: u32::MAX, job: None };

#[derive(Deserialize)]
enum Subject {
    Delete,
    Folder,
    Copy(VersionRecord),
    Staged(u64),
    SetAside(u64),
}

#[derive(Deserialize)]
struct Item {
    _is_delete: bool,
    _is_marker: bool,
    _recreates: bool,
    copy_from: Option<String>,
    owed_since: Option<u64>,
    closed: u64,
    closed_at: i64,
}

#[derive(Deserialize)]
struct Writing {
    is_open: bool,
    is_log: bool,
    was_fsynced: bool,
    whole_at: Option<StampRecord>,
    closing_at: Option<StampRecord>,
    is_sealed: bool,
}

#[derive(PartialEq, Deserialize)]
enum Standing {
    Pending,
    Open,
    Scratch,
    Held,
    Retrying,
    Failed,
    Conflict,
    Interrupted,
}

#[derive(Deserialize)]
pub struct RecordV1 {
    subject: Subject,
    item: Item,
    base: PreconditionRecord,
    attributes: Option<AttributesRecord>,
    writing: Writing,
    failure: Option<(Standing, String)>,
    boot: String,
}

impl RecordV1 {
    fn reason_if(&self, wanted: Standing) -> Option<String> {
        self.failure.as_ref().filter(|(standing, _)| *standing == wanted).map(|(_, reason)| reason.clone())
    }
}

/// The writes that turn every record of version 1 into version 2.
pub fn from_version_1(io: &Blocking, catalog: &Catalog) -> catalog::Result<Batch> {
    let rows = catalog.rows(io, &CHANGES_V1, b"")?;
    let last_moment = rows.iter().map(|(_, record)| record.item.closed).max().unwrap_or_default();
    let mut batch = Batch::default();
    for ((key, record), id) in rows.into_iter().zip(last_moment.saturating_add(1)..) {
        batch.delete(&CHANGES_V1, &key);
        let key = String::from_utf8_lossy(&key);
        let address = key.split('\0').next().unwrap_or_default();
        let mut origin = None;
        let operation = match &record.subject {
            Subject::Delete => OperationRecord::Delete { superseded_by: None },
            Subject::Folder => OperationRecord::MakeFolder,
            Subject::Copy(version) => {
                let from = record.item.copy_from.clone();
                origin = from.map(|key| OriginRecord::Stored { key, version: version.clone() });
                OperationRecord::Copy
            }
            Subject::Staged(file) => OperationRecord::Upload(FileRecord {
                id: *file,
                is_open: record.writing.is_open,
                is_log: record.writing.is_log,
                was_fsynced: record.writing.was_fsynced,
                is_sealed: record.writing.is_sealed,
                whole_at: record.writing.whole_at,
                closing_at: record.writing.closing_at,
                damage: record.reason_if(Standing::Interrupted),
                boot: record.boot.clone(),
            }),
            Subject::SetAside(file) => {
                let quarantined = QuarantineRecord {
                    reason: record.reason_if(Standing::Interrupted).unwrap_or_default(),
                    base: record.base,
                    attributes: record.attributes,
                    owner: UNKNOWN_OWNER,
                    was_open: record.writing.is_open,
                    was_dirty: record.item.owed_since.is_some(),
                };
                batch.put(&QUARANTINE, &row_key(address, *file), &quarantined);
                continue;
            }
        };
        let change = ChangeRecord {
            root_bytes: None,
            conflict: record.reason_if(Standing::Conflict),
            operation,
            origin,
            published: None,
            base: record.base,
            attributes: record.attributes,
            owner: UNKNOWN_OWNER,
            dirty_since: record.item.owed_since,
            closed: record.item.closed,
            closed_at: record.item.closed_at,
            plan: None,
            is_frozen: false,
            must_finish: false,
        };
        batch.put(&CHANGES, &row_key(address, id), &change);
    }
    Ok(batch)
}
