//! Version 2 of the journal's records.
//!
//! These types are the format: postcard stores their fields and variants by position. They name no
//! other type of this crate, so that changing one of those cannot change what is on disk. Never edit
//! them. A new format gets new types, a new table and a migration.

use serde::{Deserialize, Serialize};

use crate::catalog::{Table, TableId};

/// Keyed by the object's address, a NUL, and the change's id in big-endian order.
pub const CHANGES: Table<ChangeRecord> = Table::new(TableId::Changes);
/// Keyed as `CHANGES` is. Few changes have a row here. Earlier builds neither write nor remove these rows, so one may be
/// missing or stale. A stale one can only hold its change back.
pub const NOTES: Table<NoteRecord> = Table::new(TableId::Notes);
/// Keyed by the object's address, a NUL, and the staged file's id in big-endian order.
pub const QUARANTINE: Table<QuarantineRecord> = Table::new(TableId::Quarantine);
/// Keyed by a number that is the upload's own.
pub const UPLOADS: Table<UploadRecord> = Table::new(TableId::Uploads);
/// Keyed by the upload's number and the part's index.
pub const PARTS: Table<PartRecord> = Table::new(TableId::Parts);
/// Keyed by a staged file's id in big-endian order. It holds an object's address. A journal may lack these rows.
pub const FORMER_KEYS: Table<String> = Table::new(TableId::FormerKeys);
/// Keyed by a stream's number in big-endian order. A journal may lack these rows, and they mean nothing to a later mount.
pub const STEPS: Table<StepRecord> = Table::new(TableId::Steps);

/// What a daemon that takes over a live mount must know of a change, beyond its `ChangeRecord`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NoteRecord {
    /// It is a marker or a delete that is held back for an `rm -r`, because a put that it waited for has been removed.
    pub is_called_off: bool,
    /// Its file is open, and took its place in the order as it was then, at a close that may have been the last.
    pub unconfirmed_close: Option<StampRecord>,
    /// Its file is damaged, and opening it does not count as repairing it.
    pub stays_damaged: bool,
}

/// The last step of a stream that has left records in the hand-over state of a mount.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepRecord {
    pub mount: u64,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VersionRecord {
    pub etag: String,
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PreconditionRecord {
    Anything,
    Nothing,
    Version(VersionRecord),
}

/// Times are nanoseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttributesRecord {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mtime: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StampRecord {
    pub size: u64,
    pub ctime: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnerRecord {
    pub uid: u32,
    pub job: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileRecord {
    pub id: u64,
    pub is_open: bool,
    pub is_log: bool,
    pub was_fsynced: bool,
    pub is_sealed: bool,
    pub whole_at: Option<StampRecord>,
    pub closing_at: Option<StampRecord>,
    pub damage: Option<String>,
    /// The boot in which this was written.
    pub boot: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum OperationRecord {
    Upload(FileRecord),
    Copy,
    MakeFolder,
    Delete { superseded_by: Option<VersionRecord> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum OriginRecord {
    Stored { key: String, version: VersionRecord },
    ResultOf { key: String, change: u64 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanRecord {
    pub order: u64,
    pub puts_before: u64,
    pub dependencies: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublishedRecord {
    pub file: u64,
    pub size: u64,
    pub fingerprint: [u8; 32],
    pub attributes: AttributesRecord,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangeRecord {
    /// How much of the address was the source's root, which the origin's key is relative to.
    /// Version 1 did not say.
    pub root_bytes: Option<u32>,
    pub operation: OperationRecord,
    pub origin: Option<OriginRecord>,
    pub base: PreconditionRecord,
    /// What `base` holds, if it came from a file that is still staged.
    pub published: Option<PublishedRecord>,
    pub attributes: Option<AttributesRecord>,
    pub owner: OwnerRecord,
    pub dirty_since: Option<u64>,
    pub closed: u64,
    pub closed_at: i64,
    pub plan: Option<PlanRecord>,
    pub is_frozen: bool,
    pub must_finish: bool,
    pub conflict: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuarantineRecord {
    pub base: PreconditionRecord,
    pub attributes: Option<AttributesRecord>,
    pub owner: OwnerRecord,
    pub was_open: bool,
    pub was_dirty: bool,
    pub reason: String,
}

/// A multipart upload that has been neither completed nor aborted. It is as in version 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UploadRecord {
    pub address: String,
    pub upload_id: String,
    pub file: u64,
    pub size: u64,
    pub attributes: AttributesRecord,
}

/// It is as in version 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartRecord {
    pub fingerprint: [u8; 32],
    pub tag: String,
}

pub fn row_key(address: &str, id: u64) -> Vec<u8> {
    [address.as_bytes(), &[0], &id.to_be_bytes()].concat()
}

pub fn split_row_key(key: &[u8]) -> Option<(String, u64)> {
    let (address, id) = key.split_last_chunk()?;
    Some((String::from_utf8(address.strip_suffix(&[0])?.to_vec()).ok()?, u64::from_be_bytes(*id)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_is_frozen() {
        let stamp = Some(StampRecord { size: 5, ctime: 6 });
        let version = VersionRecord { etag: "e".into(), size: 7 };
        let base = PreconditionRecord::Version(version.clone());
        let attributes = Some(AttributesRecord { mode: Some(1), uid: Some(2), gid: None, mtime: Some(-2) });
        let owner = OwnerRecord { uid: 9, job: Some("j".into()) };
        let file = FileRecord {
            id: 4,
            is_open: true,
            is_log: false,
            was_fsynced: true,
            is_sealed: false,
            whole_at: stamp,
            closing_at: None,
            damage: Some("d".into()),
            boot: "b".into(),
        };
        let change = ChangeRecord {
            root_bytes: Some(3),
            operation: OperationRecord::Upload(file),
            origin: Some(OriginRecord::Stored { key: "k".into(), version }),
            base: base.clone(),
            published: attributes.map(|attributes| PublishedRecord {
                file: 4,
                size: 5,
                fingerprint: [8; 32],
                attributes,
            }),
            attributes,
            owner: owner.clone(),
            dirty_since: Some(10),
            closed: 11,
            closed_at: 12,
            plan: Some(PlanRecord { order: 13, puts_before: 14, dependencies: vec![15] }),
            is_frozen: true,
            must_finish: false,
            conflict: None,
        };
        let quarantined =
            QuarantineRecord { base, attributes, owner, was_open: true, was_dirty: false, reason: "r".into() };
        let others =
            [OperationRecord::Copy, OperationRecord::MakeFolder, OperationRecord::Delete { superseded_by: None }];
        let origin = OriginRecord::ResultOf { key: "k".into(), change: 16 };
        let expected = [
            "010300040100010001050c0001016401620100016b0165070201650701040508080808080808080808080808080808080808",
            "080808080808080808080808080101010200010301010101020001030901016a010a0b18010d0e010f01000002016507010101",
            "01020001030901016a010001720102030001016b10",
        ];
        assert_eq!(
            hex::encode(postcard::to_stdvec(&(change, quarantined, others, origin)).unwrap()),
            expected.concat()
        );
        let note = NoteRecord { is_called_off: true, unconfirmed_close: stamp, stays_damaged: false };
        assert_eq!(hex::encode(postcard::to_stdvec(&note).unwrap()), "0101050c00");
    }
}
