//! Moving files between the hot and the warm tier.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::disk::{DiskIndex, FileLocation};
use super::entries::{Entries, Reservation};
use super::file::{CacheKey, CachedFile};
use super::guard::EvictionGuard;
use crate::ledger::{Ledger, Transfer, TransferKind};
use crate::runtime::{Blocking, crash_point, race_point};
use crate::sync::Mutex;

const MAX_WAITING_PROMOTIONS: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DiskPair {
    from: DiskIndex,
    to: DiskIndex,
}

/// Copies files from one disk to another, and keeps the list of those that should move up.
///
/// A copy has the same id as its original. So one file must never be moved twice at once, and a move begins only with
/// a guard that was the entry's only one when it was taken.
pub struct TierMover {
    entries: Arc<Entries>,
    ledger: Arc<Ledger>,
    /// Files of the warm tier that have been opened. They may have left the working set since.
    promotions: Mutex<BTreeMap<CacheKey, Arc<CachedFile>>>,
    /// Demotions that are not in the ledger yet.
    demotions: Mutex<BTreeMap<DiskPair, Transfer>>,
}

impl TierMover {
    pub fn new(entries: Arc<Entries>, ledger: Arc<Ledger>) -> Arc<Self> {
        Arc::new(Self { entries, ledger, promotions: Mutex::default(), demotions: Mutex::default() })
    }

    /// It is only a wish, so an open drops it rather than wait for another's.
    pub fn request_promotion(&self, file: &Arc<CachedFile>) {
        if let Some(mut promotions) = self.promotions.try_lock()
            && promotions.len() < MAX_WAITING_PROMOTIONS
        {
            promotions.entry(file.key).or_insert_with(|| file.clone());
        }
    }

    pub fn take_promotion_requests(&self) -> impl Iterator<Item = Arc<CachedFile>> + use<> {
        std::mem::take(&mut *self.promotions.lock()).into_values()
    }

    /// Moves a file to the hot disk on which `space` is reserved, if nobody comes for it meanwhile.
    pub fn promote(&self, io: &Blocking, guard: &EvictionGuard, space: Reservation<'_>) {
        if self.move_file(io, guard, space).is_some() {
            self.entries.stats.promoted_files.add(1);
        }
    }

    /// The same, to a warm disk. False if it has not moved.
    pub fn demote(&self, io: &Blocking, guard: &EvictionGuard, space: Reservation<'_>) -> bool {
        let begun = Transfer::begin(TransferKind::Demotion, None);
        let Some(disks) = self.move_file(io, guard, space) else { return false };
        self.entries.stats.demoted_files.add(1);
        let bytes = guard.file().state().present_bytes(guard.file().size);
        let mut demotions = self.demotions.lock();
        let transfer = demotions.entry(disks).or_insert(begun);
        transfer.files += 1;
        transfer.bytes += bytes;
        true
    }

    /// Writes one record for each pair of disks, for all demotions since the last time.
    pub fn record_demotions(&self, io: &Blocking) {
        let demotions = std::mem::take(&mut *self.demotions.lock());
        let folder = |disk| self.entries.disks.get(disk).folder.path.display().to_string();
        for (disks, transfer) in demotions {
            self.ledger.record(io, Transfer { source: folder(disks.from), destination: folder(disks.to), ..transfer });
        }
    }

    fn move_file(&self, io: &Blocking, guard: &EvictionGuard, mut space: Reservation<'_>) -> Option<DiskPair> {
        let Entries { disks, index, .. } = &*self.entries;
        let file = guard.file();
        let contents = file.state().contents()?;
        let original = contents.location;
        let copy = FileLocation { disk: space.disk, ..original };
        let is_copied = disks.copy_blocks(io, original, copy, &contents.blocks).is_ok();
        race_point("copied");
        crash_point("cache-file-copied");

        let layout = file.layout.exclusive(io);
        let mut state = file.state();
        let is_unchanged = is_copied && state.contents() == Some(contents);
        let is_switched = self.entries.update(file, |account| {
            let may_switch = is_unchanged && account.guards == 1 && account.bytes == space.bytes;
            if may_switch {
                account.disk = Some(copy.disk);
            }
            may_switch
        });
        if !is_switched {
            drop(state);
            drop(layout);
            disks.remove(io, copy);
            return None;
        }
        // The reservation now stands for the original, until that is gone.
        space.disk = original.disk;
        state.set_location(copy);
        let closables = state.distrust();
        drop(state);
        drop(closables);
        let _ = index.writer(io).save([file]);
        drop(layout);
        crash_point("cache-file-moved");
        disks.remove(io, original);
        Some(DiskPair { from: original.disk, to: copy.disk })
    }
}
