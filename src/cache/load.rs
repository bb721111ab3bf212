//! Reading the accounts back from the index. A million files take seconds, so the mount serves meanwhile: a cached
//! file is looked up by itself, and whatever needs space or totals waits for the end.

use std::collections::HashSet;
use std::sync::Arc;

use super::accounts::Account;
use super::block::{BlockIndex, blocks_of};
use super::disk::{DiskIndex, FileId, FileLocation};
use super::entries::Entries;
use super::file::{BlockState, CacheKey, CachedFile, FileState};
use super::index::FileRow;
use super::pins::Pins;
use super::policy::Usage;
use super::readers::Readers;
use super::rules::Rules;
use super::{DiskSize, FILE_OVERHEAD_BYTES, allocated};
use crate::catalog;
use crate::runtime::Blocking;
use crate::sync::Mutex;

pub struct Loader {
    entries: Arc<Entries>,
    rules: Arc<Rules>,
    pins: Arc<Pins>,
    /// Files that were entered ahead of the rest. It changes only under the accounts' lock.
    loaded_early: Mutex<HashSet<FileId>>,
}

fn find<V>(sorted: &[(FileId, V)], id: FileId) -> Option<&V> {
    sorted.binary_search_by_key(&id, |(id, _)| *id).ok().map(|position| &sorted[position].1)
}

impl Loader {
    pub fn new(entries: Arc<Entries>, rules: Arc<Rules>, pins: Arc<Pins>) -> Self {
        Self { entries, rules, pins, loaded_early: Mutex::default() }
    }

    /// Loads every file, gives each disk its size, and then removes the files that the index does not know.
    pub fn run(&self, io: &Blocking, sizes: &[DiskSize]) {
        fail::fail_point!("cache-load");
        let disks = &self.entries.disks;
        let mut known = Vec::new();
        if let Err(error) = self.load_all(io, &mut known) {
            tracing::warn!(%error, "part of the cache is lost; the next mount rebuilds the index");
        }
        let first_new = disks.next_file_id();
        for (disk, size) in disks.indexes().zip(sizes) {
            self.set_limit(io, disk, *size);
        }
        self.entries.loaded.open();
        for location in disks.indexes().flat_map(|disk| disks.files_on(io, disk)) {
            // A move that was cut short leaves a copy with a known id on another disk.
            if location.id < first_new && known.binary_search(&location).is_err() {
                disks.remove(io, location);
            }
        }
    }

    /// Enters one file ahead of the rest. False if it cannot be found, so that only the whole load can tell.
    pub fn load_early(&self, io: &Blocking, key: CacheKey) -> bool {
        let index = &self.entries.index;
        let Some(id) = index.likely_id(io, key) else { return false };
        let Some(row) = index.row(io, id).filter(|row| row.key() == key) else { return false };
        let (Ok(usage), Ok(readers)) = (index.usage(io, id), index.readers(io, id)) else { return false };
        let Some((account, disk)) = self.account_of(io, id, &row, usage.unwrap_or_default(), readers) else {
            return false;
        };
        let mut accounts = self.entries.accounts();
        if !self.entries.loaded.is_open() && accounts.restore(key, account, disk) {
            self.loaded_early.lock().insert(id);
        }
        true
    }

    /// Adds the files that it has entered to `known`, in order. Damage ends the loading early.
    fn load_all(&self, io: &Blocking, known: &mut Vec<FileLocation>) -> catalog::Result<()> {
        let index = &self.entries.index;
        // Without their usage the files are still worth having, but not without their readers.
        let usage = index.all_usage(io);
        let readers = index.all_recorded_readers(io)?;
        for row in index.rows(io, FileId(0)) {
            let (id, row) = row?;
            let key = row.key();
            self.entries.disks.record_used_id(id);
            let usage = find(usage.as_deref().unwrap_or_default(), id).copied().unwrap_or_default();
            let readers = find(&readers, id).cloned().unwrap_or_else(|| index.unrecorded_readers(id));
            let loaded = self.account_of(io, id, &row, usage, readers);
            if let Some((account, disk)) = loaded.as_ref().filter(|_| !row.is_complete) {
                self.free_unrecorded_blocks(io, FileLocation { id, disk: *disk }, account);
            }
            if let Some((account, disk)) = loaded
                && (self.entries.accounts().restore(key, account, disk) || self.loaded_early.lock().contains(&id))
            {
                known.push(FileLocation { id, disk });
            } else {
                index.remove(io, key, id);
            }
        }
        usage.map(drop)
    }

    /// A crash between a block's write and its row leaves bytes that the account does not count.
    ///
    /// Nobody is writing them meanwhile: a block with no row needs new space, which waits for the end of the load. Only
    /// an entry that was loaded early can have space for one already.
    fn free_unrecorded_blocks(&self, io: &Blocking, location: FileLocation, account: &Account) {
        let disks = &self.entries.disks;
        if self.loaded_early.lock().contains(&location.id) || disks.bytes_taken(io, location) <= account.bytes {
            return;
        }
        let state = account.file.state();
        let is_unrecorded = |block: &BlockIndex| state.block(*block) == BlockState::Absent;
        let unrecorded: Vec<_> = blocks_of(&(0..account.file.size)).filter(is_unrecorded).collect();
        drop(state);
        // If this fails, they take space until they are fetched again or the file is evicted.
        let _ = disks.punch_holes(io, location, &unrecorded);
    }

    /// `None` for a file that a rule no longer allows, or whose disk is not among this mount's.
    fn account_of(
        &self,
        io: &Blocking,
        id: FileId,
        row: &FileRow,
        usage: Usage,
        readers: Readers,
    ) -> Option<(Account, DiskIndex)> {
        let Entries { disks, index, .. } = &*self.entries;
        let class = self.rules.class_of(&row.address);
        if self.rules.get(class).never_cache {
            return None;
        }
        let disk = disks.indexes().find(|disk| disks.get(*disk).folder.id == row.folder_id)?;
        let size = row.version.size;
        let blocks: Vec<_> = match row.is_complete {
            true => blocks_of(&(0..size)).collect(),
            false => index.digests(io, id).ok()?.into_iter().map(|(block, _)| block).collect(),
        };
        let mut state = FileState::default();
        state.set_location(FileLocation { id, disk });
        state.readers = readers;
        let mut bytes = FILE_OVERHEAD_BYTES;
        for block in blocks {
            state.set_block(block, BlockState::Unchecked);
            bytes += allocated(block.len_in(size) as u64);
        }
        let account = Account::new(CachedFile::new(size, state), class, usage);
        Some((Account { bytes, pin: self.pins.scope_of(&row.address), ..account }, disk))
    }

    fn set_limit(&self, io: &Blocking, disk: DiskIndex, size: DiskSize) {
        let filesystem = io.run(|| self.entries.disks.get(disk).folder.space()).unwrap_or_default();
        let mut accounts = self.entries.accounts();
        let limit = match size {
            DiskSize::Bytes(bytes) => bytes,
            DiskSize::PercentOfDisk(percent) => (filesystem.total_bytes as f64 * percent / 100.0) as u64,
            DiskSize::HalfOfFree => (filesystem.free_bytes + accounts.space(disk).used) / 2,
        };
        accounts.set_limit(disk, limit);
        accounts.fit_to_filesystem(disk, filesystem);
    }
}
