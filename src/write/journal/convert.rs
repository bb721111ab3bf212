//! Between the journal's records and the types that the program works with.

use super::records::{
    AttributesRecord, ChangeRecord, FileRecord, NoteRecord, OperationRecord, OriginRecord, OwnerRecord, PlanRecord,
    PreconditionRecord, PublishedRecord, StampRecord, VersionRecord,
};
use crate::cache::Stamp;
use crate::clock::{Instant, Timestamp, boot_id};
use crate::staging::StagedId;
use crate::store::{Attributes, ObjectVersion, Precondition};
use crate::write::queue::{
    Change, ChangeId, ChangeState, ChangeTable, FileRole, Fingerprint, LastError, Operation, Origin, OriginVersion,
    Owner, Plan, Published, Recovered, Seq, StagedState, UploadStatus,
};

impl From<&ObjectVersion> for VersionRecord {
    fn from(version: &ObjectVersion) -> Self {
        Self { etag: version.etag().to_owned(), size: version.size }
    }
}

impl From<&VersionRecord> for ObjectVersion {
    fn from(record: &VersionRecord) -> Self {
        Self::new(&record.etag, record.size)
    }
}

impl From<&Precondition> for PreconditionRecord {
    fn from(expect: &Precondition) -> Self {
        match expect {
            Precondition::Anything => Self::Anything,
            Precondition::Nothing => Self::Nothing,
            Precondition::Version(version) => Self::Version(version.into()),
        }
    }
}

impl From<&PreconditionRecord> for Precondition {
    fn from(record: &PreconditionRecord) -> Self {
        match record {
            PreconditionRecord::Anything => Self::Anything,
            PreconditionRecord::Nothing => Self::Nothing,
            PreconditionRecord::Version(version) => Self::Version(version.into()),
        }
    }
}

impl From<Attributes> for AttributesRecord {
    fn from(Attributes { mode, uid, gid, mtime }: Attributes) -> Self {
        Self { mode, uid, gid, mtime: mtime.map(|time| time.0) }
    }
}

impl From<AttributesRecord> for Attributes {
    fn from(AttributesRecord { mode, uid, gid, mtime }: AttributesRecord) -> Self {
        Self { mode, uid, gid, mtime: mtime.map(Timestamp) }
    }
}

impl From<Stamp> for StampRecord {
    fn from(stamp: Stamp) -> Self {
        Self { size: stamp.size, ctime: stamp.changed.0 }
    }
}

impl From<StampRecord> for Stamp {
    fn from(record: StampRecord) -> Self {
        Self { size: record.size, changed: Timestamp(record.ctime) }
    }
}

impl From<&Published> for PublishedRecord {
    fn from(published: &Published) -> Self {
        Self {
            file: published.file.0,
            size: published.size,
            fingerprint: published.fingerprint.0,
            attributes: published.attributes.into(),
        }
    }
}

impl From<&PublishedRecord> for Published {
    fn from(record: &PublishedRecord) -> Self {
        let PublishedRecord { file, size, fingerprint, attributes } = *record;
        Self { file: StagedId(file), size, fingerprint: Fingerprint(fingerprint), attributes: attributes.into() }
    }
}

impl From<&Owner> for OwnerRecord {
    fn from(owner: &Owner) -> Self {
        Self { uid: owner.uid, job: owner.job.as_deref().map(str::to_owned) }
    }
}

impl From<&OwnerRecord> for Owner {
    fn from(record: &OwnerRecord) -> Self {
        Self { uid: record.uid, job: record.job.as_deref().map(Into::into) }
    }
}

impl From<&FileRecord> for StagedState {
    fn from(record: &FileRecord) -> Self {
        Self {
            is_open: record.is_open,
            is_log: record.is_log,
            was_fsynced: record.was_fsynced,
            is_sealed: record.is_sealed,
            whole_at: record.whole_at.map(Into::into),
            closing_at: record.closing_at.map(Into::into),
            damage: record.damage.clone(),
            has_unknown_writers: true,
            ..Self::default()
        }
    }
}

fn file_record(id: StagedId, state: &StagedState) -> FileRecord {
    FileRecord {
        id: id.0,
        is_open: state.is_open,
        is_log: state.is_log,
        was_fsynced: state.was_fsynced,
        is_sealed: state.is_sealed,
        whole_at: state.whole_at.map(Into::into),
        closing_at: state.closing_at.map(Into::into),
        damage: state.damage.clone(),
        boot: boot_id(),
    }
}

/// `None` if the change is gone, or there is nothing to note.
pub fn note_of(table: &ChangeTable, id: ChangeId) -> Option<NoteRecord> {
    let change = table.get(id)?;
    let file = table.file_of(change);
    let note = NoteRecord {
        is_called_off: change.called_off_at.is_some(),
        unconfirmed_close: file.and_then(StagedState::unconfirmed_close).map(Into::into),
        stays_damaged: file.is_some_and(StagedState::stays_damaged),
    };
    (note != NoteRecord::default()).then_some(note)
}

/// `None` if the change is gone, or must not come back after a crash.
pub fn record_of(table: &ChangeTable, id: ChangeId, root: &str) -> Option<ChangeRecord> {
    let change = table.get(id).filter(|change| change.state != ChangeState::Cancelled)?;
    let operation = match change.operation {
        Operation::Upload(file) => OperationRecord::Upload(file_record(file, table.file(file)?)),
        Operation::Copy => OperationRecord::Copy,
        Operation::MakeFolder => OperationRecord::MakeFolder,
        Operation::Delete => OperationRecord::Delete { superseded_by: change.superseded_by.as_deref().map(Into::into) },
    };
    let origin = change.origin.as_ref().map(|Origin { key, version }| match version {
        OriginVersion::Stored(version) => OriginRecord::Stored { key: key.to_string(), version: version.into() },
        OriginVersion::ResultOf(change) => OriginRecord::ResultOf { key: key.to_string(), change: change.0 },
    });
    let plan = change.plan.map(|plan| PlanRecord {
        order: plan.order.0,
        puts_before: plan.puts_before.0,
        dependencies: table.dependencies(id).map(|dependency| dependency.0).collect(),
    });
    let key = table.key(&change.key)?;
    let conflict = change.last_error.as_ref().filter(|error| error.status == UploadStatus::Conflict);
    Some(ChangeRecord {
        root_bytes: u32::try_from(root.len()).ok(),
        operation,
        origin,
        base: (&key.base).into(),
        published: key.published.as_deref().map(Into::into),
        attributes: change.attributes.map(Into::into),
        owner: (&change.owner).into(),
        dirty_since: change.dirty_since.map(|since| since.0),
        closed: change.closed.0,
        closed_at: change.closed_at.0,
        plan,
        is_frozen: change.is_frozen,
        must_finish: change.must_finish,
        conflict: conflict.map(|error| error.reason.clone()),
    })
}

/// The record's origin must already be relative to the source that `key` is.
pub fn recovered(id: u64, key: &str, role: FileRole, record: &ChangeRecord) -> Recovered {
    let (operation, file) = match &record.operation {
        OperationRecord::Upload(file) => (Operation::Upload(StagedId(file.id)), Some(file.into())),
        OperationRecord::Copy => (Operation::Copy, None),
        OperationRecord::MakeFolder => (Operation::MakeFolder, None),
        OperationRecord::Delete { .. } => (Operation::Delete, None),
    };
    let mut change = Change::new(key, operation, (&record.owner).into(), role);
    change.origin = record.origin.as_ref().map(|origin| match origin {
        OriginRecord::Stored { key, version } => {
            Origin { key: key.as_str().into(), version: OriginVersion::Stored(version.into()) }
        }
        OriginRecord::ResultOf { key, change } => {
            Origin { key: key.as_str().into(), version: OriginVersion::ResultOf(ChangeId(*change)) }
        }
    });
    change.attributes = record.attributes.map(Into::into);
    change.dirty_since = record.dirty_since.map(Seq);
    change.closed = Seq(record.closed);
    change.closed_at = Timestamp(record.closed_at);
    change.plan = record.plan.as_ref().map(|plan| Plan { order: Seq(plan.order), puts_before: Seq(plan.puts_before) });
    change.is_frozen = record.is_frozen;
    change.must_finish = record.must_finish;
    if let OperationRecord::Delete { superseded_by: Some(version) } = &record.operation {
        change.superseded_by = Some(Box::new(version.into()));
    }
    change.last_error =
        record.conflict.clone().map(|reason| LastError { status: UploadStatus::Conflict, reason, at: Instant::now() });
    let dependencies = record.plan.iter().flat_map(|plan| &plan.dependencies).copied().map(ChangeId).collect();
    Recovered {
        id: ChangeId(id),
        change,
        base: (&record.base).into(),
        published: record.published.as_ref().map(Into::into),
        file,
        dependencies,
    }
}
