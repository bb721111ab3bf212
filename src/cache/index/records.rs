//! The cache's tables, as the index stores them. A change here is a change of the index's format.

use serde::{Deserialize, Serialize};

use crate::cache::block::{BlockIndex, Digest};
use crate::cache::disk::FileId;
use crate::cache::file::{CacheKey, EntryName, Stamp};
use crate::cache::holds::HoldId;
use crate::cache::pins::PinScope;
use crate::cache::policy::{Rank, Usage, UseTimes};
use crate::cache::readers::Readers;
use crate::cache::rules::RuleId;
use crate::catalog::{Table, TableId};
use crate::store::ObjectVersion;

/// By `entry_key`, so the files of a tree lie together.
pub const ENTRIES: Table<EntryRow> = Table::new(TableId::Entries);
/// These two are keyed by file id, so removing an old copy can never touch the rows of a new one.
pub const FILES: Table<FileRow> = Table::new(TableId::Files);
pub const DIGESTS: Table<Digest> = Table::new(TableId::Digests);
/// By `QueueId` and `Position`.
pub const QUEUES: Table<CacheKey> = Table::new(TableId::Queues);
pub const TOTALS: Table<(TotalsOf, Totals)> = Table::new(TableId::Totals);
/// By cache key, for files that have been opened and are not cached.
pub const HISTORY: Table<UseTimes> = Table::new(TableId::History);
/// These two have one row each.
pub const HISTORY_ROWS: Table<u64> = Table::new(TableId::HistoryRows);
pub const CLEAN_END: Table<Fingerprints> = Table::new(TableId::CleanEnd);

const KEY_BYTES: usize = size_of::<CacheKey>();

pub fn entry_key(name: EntryName<'_>) -> Vec<u8> {
    [name.address.as_bytes(), b"\0", &name.key.0].concat()
}

/// The address and the cache key that an `entry_key` was made from.
pub fn split_entry_key(key: &[u8]) -> Option<(&str, CacheKey)> {
    let (address, hash) = key.split_last_chunk::<KEY_BYTES>()?;
    Some((str::from_utf8(address.strip_suffix(b"\0")?).ok()?, CacheKey(*hash)))
}

pub fn file_key(id: FileId) -> [u8; 8] {
    id.0.to_be_bytes()
}

pub fn digest_key(id: FileId, index: BlockIndex) -> Vec<u8> {
    [file_key(id), index.0.to_be_bytes()].concat()
}

/// The number that ends a key.
pub fn last_number(key: &[u8]) -> u64 {
    key.last_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

/// Whose a cached file is. Rows from version 1 go on with two more fields, which only the migration reads.
#[derive(Serialize, Deserialize)]
pub struct FileRow {
    pub address: String,
    pub version: ObjectVersion,
}

impl FileRow {
    pub fn name(&self) -> EntryName<'_> {
        EntryName::new(&self.address, &self.version)
    }
}

/// An entry that has a file. Every other row of it, but for its digests, follows from this one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EntryRow {
    pub id: FileId,
    /// Of the disk that has the file.
    pub folder_id: u64,
    pub size: u64,
    /// If it is less than `size`, the rows of its digests tell which blocks it has.
    pub cached_bytes: u64,
    /// What it counts against the limit.
    pub counted_bytes: u64,
    pub usage: Usage,
    pub readers: Readers,
    pub filing: Filing,
    pub notes: MountNotes,
}

/// What decides a file's queues and totals. It is stored, since the settings may differ by the time that they change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Filing {
    pub rule: RuleId,
    pub has_max_age: bool,
    pub rank: Rank,
    pub pin: PinScope,
    pub has_foreign_blocks: bool,
}

/// What holds only for the mount that wrote it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MountNotes {
    pub mount: u64,
    /// Of a complete file, if every block has matched its digest.
    pub checked: Option<Stamp>,
    pub is_prefetched: bool,
    pub holds: Vec<HoldId>,
}

impl EntryRow {
    pub fn is_complete(&self) -> bool {
        self.cached_bytes == self.size
    }

    pub fn is_pinned(&self) -> bool {
        self.filing.pin.covers(self.filing.has_foreign_blocks)
    }

    pub fn totals_of(&self) -> TotalsOf {
        TotalsOf { folder_id: self.folder_id, rule: self.filing.rule }
    }

    /// Its place in each queue that it is in. A pinned file is in none, so that no search has to get past it.
    pub fn places(&self) -> [Option<Place>; 2] {
        let Filing { rule, has_max_age, rank, pin, has_foreign_blocks } = self.filing;
        let for_eviction = Place {
            queue: QueueId::Eviction { folder_id: self.folder_id, rule, has_foreign_blocks },
            position: Position { rank, id: self.id },
        };
        let for_expiry = Place {
            queue: QueueId::Expiry { rule },
            position: Position { rank: (0, self.usage.admitted), id: self.id },
        };
        [(!self.is_pinned()).then_some(for_eviction), (has_max_age && pin == PinScope::Nothing).then_some(for_expiry)]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QueueId {
    /// In the policy's order.
    Eviction { folder_id: u64, rule: RuleId, has_foreign_blocks: bool },
    /// In the order that the files were cached in.
    Expiry { rule: RuleId },
}

impl QueueId {
    /// What the key of each of its rows starts with.
    pub fn prefix(self) -> Vec<u8> {
        match self {
            Self::Eviction { folder_id, rule, has_foreign_blocks } => {
                [&[u8::from(has_foreign_blocks)][..], &rule.0.to_be_bytes(), &folder_id.to_be_bytes()].concat()
            }
            Self::Expiry { rule } => [&[2][..], &rule.0.to_be_bytes()].concat(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub rank: Rank,
    pub id: FileId,
}

/// Flipping it makes the bytes of a signed number sort as the number does.
const SIGN_BIT: u64 = 1 << 63;

impl Position {
    pub const FIRST: Self = Self { rank: (0, i64::MIN), id: FileId(0) };

    /// The very next one.
    pub fn next(self) -> Self {
        Self { id: FileId(self.id.0.saturating_add(1)), ..self }
    }

    /// The one in the key of a queue's row.
    pub fn in_key(key: &[u8]) -> Option<Self> {
        let (key, id) = key.split_last_chunk()?;
        let (key, time) = key.split_last_chunk()?;
        let rank = (u32::from_be_bytes(*key.last_chunk()?), (u64::from_be_bytes(*time) ^ SIGN_BIT).cast_signed());
        Some(Self { rank, id: FileId(u64::from_be_bytes(*id)) })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub queue: QueueId,
    pub position: Position,
}

impl Place {
    pub fn key(self) -> Vec<u8> {
        let Position { rank: (count, time), id } = self.position;
        let time = time.cast_unsigned() ^ SIGN_BIT;
        [&self.queue.prefix()[..], &count.to_be_bytes(), &time.to_be_bytes(), &file_key(id)].concat()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TotalsOf {
    pub folder_id: u64,
    pub rule: RuleId,
}

impl TotalsOf {
    pub fn key(self) -> Vec<u8> {
        [self.folder_id.to_be_bytes(), self.rule.0.to_be_bytes()].concat()
    }
}

/// Sums over the rows of one rule on one disk. They are written in the same batch as each row, so no crash parts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub files: u64,
    pub bytes: u64,
    pub pinned_files: u64,
    pub pinned_bytes: u64,
    /// No file of them has a higher one.
    pub highest_id: FileId,
}

impl Totals {
    pub fn add(&mut self, row: &EntryRow) {
        self.files += 1;
        self.bytes += row.counted_bytes;
        if row.is_pinned() {
            self.pinned_files += 1;
            self.pinned_bytes += row.counted_bytes;
        }
        self.highest_id = self.highest_id.max(row.id);
    }

    pub fn subtract(&mut self, row: &EntryRow) {
        self.files = self.files.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(row.counted_bytes);
        if row.is_pinned() {
            self.pinned_files = self.pinned_files.saturating_sub(1);
            self.pinned_bytes = self.pinned_bytes.saturating_sub(row.counted_bytes);
        }
    }
}

/// Hashes of all that the rows' `Filing` depends on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprints {
    /// The disks, the policy, the rules and the pins.
    pub settings: [u8; 32],
    /// `None` outside a group.
    pub placement: Option<[u8; 32]>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_of_a_queue_sort_as_its_positions_do_and_give_them_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let queue = QueueId::Expiry { rule: RuleId(7) };
        let mut any =
            || Position { rank: (random.u32(..3), random.i64(..) >> random.u32(..64)), id: FileId(random.u64(..)) };
        for _ in 0..1000 {
            let positions = [any(), any()];
            let keys = positions.map(|position| Place { queue, position }.key());
            assert_eq!(keys[0].cmp(&keys[1]), positions[0].cmp(&positions[1]));
            assert_eq!(Position::in_key(&keys[0]), Some(positions[0]));
        }
    }
}
