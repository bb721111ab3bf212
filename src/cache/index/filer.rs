//! Which row an entry should have.

use std::sync::Arc;

use super::records::{EntryRow, Filing, MountNotes, Place};
use crate::cache::account::Account;
use crate::cache::disk::DiskIndex;
use crate::cache::file::{CachedFile, FileState};
use crate::cache::pins::PinScope;
use crate::cache::policy::{Policy, Usage, UseTimes};
use crate::cache::rules::{Class, Rules};

/// What the index has for one entry, or should have.
#[derive(Clone, Debug, PartialEq)]
pub enum Saved {
    /// It has not been read, or could not be. Such an entry is never saved, since the totals would go wrong.
    Unknown,
    Nothing,
    History(UseTimes),
    File(Box<EntryRow>),
}

impl Saved {
    pub fn row(&self) -> Option<&EntryRow> {
        match self {
            Self::File(row) => Some(row),
            Self::Unknown | Self::Nothing | Self::History(_) => None,
        }
    }

    pub fn places(&self) -> [Option<Place>; 2] {
        self.row().map_or([None; 2], EntryRow::places)
    }

    /// Whether keeping this in place of `wanted` costs no more than a poor eviction or another check of the blocks.
    pub fn will_do_for(&self, wanted: &Self) -> bool {
        let (Some(saved), Some(wanted)) = (self.row(), wanted.row()) else {
            return self.row().is_none() && wanted.row().is_none();
        };
        let mut outdated = wanted.clone();
        outdated.usage = saved.usage;
        outdated.filing.rank = saved.filing.rank;
        outdated.notes.is_prefetched = saved.notes.is_prefetched;
        if saved.notes.checked.is_none() {
            outdated.notes.checked = None;
        }
        outdated == *saved
    }
}

/// The settings of one mount that rows depend on. It does no I/O.
pub struct Filer {
    /// By `DiskIndex`.
    pub folder_ids: Vec<u64>,
    pub rules: Arc<Rules>,
    pub policy: &'static dyn Policy,
    /// Tells this mount's notes from those of earlier ones.
    pub mount: u64,
}

impl Filer {
    pub fn folder_id(&self, disk: DiskIndex) -> u64 {
        self.folder_ids[disk.position()]
    }

    pub fn filing(&self, class: Class, usage: &Usage, pin: PinScope, has_foreign_blocks: bool) -> Filing {
        Filing {
            rule: self.rules.id_of(class),
            has_max_age: self.rules.get(class).max_age.is_some(),
            rank: self.policy.rank(usage),
            pin,
            has_foreign_blocks,
        }
    }

    /// `state` and `account` must be the file's.
    pub fn row_for(&self, file: &CachedFile, state: &FileState, account: &Account) -> Saved {
        if let Some(row) = self.file_row(file, state, account).filter(|_| account.is_indexed) {
            return Saved::File(Box::new(row));
        }
        match account.recent_uses.times() {
            [None, _] => Saved::Nothing,
            times => Saved::History(times),
        }
    }

    /// `None` if the entry has no file.
    pub fn file_row(&self, file: &CachedFile, state: &FileState, account: &Account) -> Option<EntryRow> {
        let location = state.location()?;
        Some(EntryRow {
            id: location.id,
            folder_id: self.folder_id(location.disk),
            size: file.size,
            cached_bytes: state.present_bytes(file.size),
            counted_bytes: account.bytes - account.reserved_ahead,
            usage: account.usage,
            readers: state.readers.clone(),
            filing: self.filing(account.class, &account.usage, account.pin, account.has_foreign_blocks),
            notes: MountNotes {
                mount: self.mount,
                checked: state.stamp.filter(|_| state.is_checked(file.size)),
                is_prefetched: account.is_prefetched,
                holds: account.holds.clone(),
            },
        })
    }

    /// A row as this mount should read it.
    pub fn without_old_notes(&self, mut row: EntryRow) -> EntryRow {
        if row.notes.mount != self.mount {
            row.notes = MountNotes { mount: self.mount, ..MountNotes::default() };
        }
        row
    }
}
