//! Putting data into the cache: one block at a time, or a whole file at once.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::accounts::{Admission, SpaceRequest};
use super::block::{Block, BlockIndex, Digest, block_count, blocks_of};
use super::disk::{DiskIndex, Installed};
use super::entries::Entries;
use super::entry::EntryHandle;
use super::evictor::Evictor;
use super::file::{BlockState, Stamp};
use super::ownership::Ownership;
use super::{FILE_OVERHEAD_BYTES, allocated};
use crate::clock::Timestamp;
use crate::runtime::{Blocking, crash_point, race_point};
use crate::sync::SharedIoGuard;

const BULK_FILE_BYTES: u64 = 64 << 20;

/// Whether the kernel's pages of a block will be of use once it has been written.
#[derive(Clone, Copy, PartialEq)]
pub enum Pages {
    Wanted,
    /// Its reader gets it from the daemon's memory.
    Spare,
}

/// Space that an entry has just been given. The file stays on that disk for as long as this lives.
struct Allotment<'a> {
    disk: DiskIndex,
    _layout: SharedIoGuard<'a>,
}

/// Writes to the cache. The order is always the space, the bytes, the rows, and last the state that readers see. So a
/// crash leaves at worst a file that the next mount sweeps away, or a block that fails its check.
pub struct Filler {
    entries: Arc<Entries>,
    evictor: Arc<Evictor>,
    ownership: Arc<Ownership>,
}

impl Filler {
    pub fn new(entries: Arc<Entries>, evictor: Arc<Evictor>, ownership: Arc<Ownership>) -> Self {
        Self { entries, evictor, ownership }
    }

    /// False if the block was not admitted or could not be written. One caller at a time for each block.
    pub fn insert_block(
        &self,
        io: &Blocking,
        entry: &EntryHandle,
        block: &Block,
        admission: Admission,
        pages: Pages,
    ) -> bool {
        // A reader takes its block from memory rather than wait for that copy. A job needs it on the disk.
        if !admission.is_for_job() && entry.guard().file().is_arriving_whole.load(Relaxed) {
            return false;
        }
        // Warm-ups and streams are usually far larger than memory, and would only push out pages that are in use.
        let is_bulk = (admission.is_for_job() || pages == Pages::Spare) && entry.size() >= BULK_FILE_BYTES;
        let is_stored = entry.is_cacheable()
            && self.prepare_block(io, entry, block, admission)
            && self.write_block(io, entry, block, is_bulk);
        if is_stored && admission == Admission::Prefetch {
            self.record_prefetch(entry, block.bytes().len() as u64);
        }
        is_stored
    }

    /// Gets space for a block, and makes the file if this is its first.
    fn prepare_block(&self, io: &Blocking, entry: &EntryHandle, block: &Block, admission: Admission) -> bool {
        let index = block.index();
        let mut creation = Some(entry.guard().file().creation.exclusive(io));
        let state = entry.state();
        let is_counted = state.block(index) > BlockState::Absent;
        let exists = state.location().is_some();
        drop(state);
        if exists {
            creation = None;
        }
        let bytes = if is_counted { 0 } else { allocated(block.bytes().len() as u64) };
        let is_foreign = self.ownership.is_foreign(entry.address(), entry.key(), index);
        let Some(allotment) = self.allot(io, entry, bytes, admission, is_foreign) else { return false };
        let mut state = entry.state();
        if is_counted && state.block(index) == BlockState::Absent {
            // The file has been removed since, and the block's space with it.
            return false;
        }
        state.set_block(index, BlockState::Reserved);
        if state.location().is_some() {
            return true;
        }
        drop(state);
        if creation.is_none() {
            // The file was removed a moment ago. The entry keeps its new space, and the next block makes another.
            return false;
        }
        let location = self.entries.disks.new_location(allotment.disk);
        let Some(file) = self.record_write(location.disk, self.entries.disks.create(io, location)) else {
            return false;
        };
        let mut state = entry.state();
        state.set_location(location);
        state.descriptor = Some(Arc::new(file));
        true
    }

    fn write_block(&self, io: &Blocking, entry: &EntryHandle, block: &Block, is_bulk: bool) -> bool {
        let Entries { disks, index, .. } = &*self.entries;
        let size = entry.size();
        let Some(descriptor) = entry.descriptor(io, &block.index().bytes_in(size), BlockState::Reserved) else {
            return false;
        };
        let location = descriptor.location;
        let _layout = entry.guard().file().layout.shared(io);
        if entry.state().location() != Some(location) {
            return false;
        }
        let written = disks.write_block(io, location, &descriptor.file, block, is_bulk);
        if self.record_write(location.disk, written).is_none() {
            return false;
        }
        race_point("block-written");
        crash_point("cache-block-written");

        let file = entry.guard().file();
        let is_first = entry.state().present_blocks() == 0;
        let digest = (block.index(), block.digest(size));
        if !index.writer(io).add_blocks(file, entry.version(), &[digest]) {
            return false;
        }
        if is_first {
            self.catch_up(entry, self.ownership.is_foreign(entry.address(), entry.key(), block.index()));
        }

        let mut state = entry.state();
        state.set_block(block.index(), BlockState::Checked);
        if !state.is_complete(size) {
            state.stamp = None;
            return true;
        }
        // An `fstat` waits for no disk. It is under the lock so that no reader finds the file complete without a stamp.
        state.stamp = descriptor.file.metadata().ok().as_ref().map(Stamp::from);
        drop(state);
        // Each of two last blocks that were written at once has recorded the file as lacking the other.
        if block_count(size) > 1 {
            let _ = index.writer(io).save([file]);
        }
        true
    }

    /// Gives an empty entry the whole file at `path`, as a hard link if it can. A linked file has the state
    /// `if_linked`, and a copy is unchecked. `detach` must take away the name `path`. It is called only if the file is
    /// taken.
    pub fn insert_file(
        &self,
        io: &Blocking,
        entry: &EntryHandle,
        path: &Path,
        digests: &[Digest],
        if_linked: BlockState,
        detach: impl FnOnce(),
    ) {
        let Entries { disks, index, .. } = &*self.entries;
        let size = entry.size();
        let file = entry.guard().file();
        let _creation = file.creation.exclusive(io);
        if size == 0 || !entry.is_cacheable() || entry.state().location().is_some() {
            return;
        }
        let has_foreign_blocks =
            || blocks_of(&(0..size)).any(|at| self.ownership.is_foreign(entry.address(), entry.key(), at));
        // A block whose file could not be made has space already.
        let counted_blocks = entry.state().counted_blocks();
        let counted_bytes: u64 = counted_blocks.iter().map(|block| allocated(block.len_in(size) as u64)).sum();
        let bytes = allocated(size) - counted_bytes;
        let Some(allotment) = self.allot(io, entry, bytes, Admission::Demand, has_foreign_blocks()) else { return };
        let location = disks.new_location(allotment.disk);
        file.is_arriving_whole.store(true, Relaxed);
        race_point("arriving-whole");
        let installed = disks.link_or_copy(io, path, location).ok();
        file.is_arriving_whole.store(false, Relaxed);
        entry.state().set_location(location);
        let digests: Vec<_> = (0..).map(BlockIndex).zip(digests.iter().copied()).collect();
        let Some(installed) = installed.filter(|_| index.writer(io).add_blocks(file, entry.version(), &digests)) else {
            drop(allotment);
            entry.guard().remove_file_if(io, |_| true);
            return;
        };
        // Taking the other name away changes the file's stamp.
        detach();
        let stamp = disks.metadata_within(io, location, size).ok().as_ref().map(Stamp::from);
        self.catch_up(entry, has_foreign_blocks());
        let block_state = if installed == Installed::Linked { if_linked } else { BlockState::Unchecked };
        let mut state = entry.state();
        for block in blocks_of(&(0..size)) {
            state.set_block(block, block_state);
        }
        state.stamp = stamp;
    }

    /// A new pin, or a new placement, reaches the files that are in the index. A file that has only now got its rows
    /// may have been missed, so it asks again.
    fn catch_up(&self, entry: &EntryHandle, has_foreign_blocks: bool) {
        let file = entry.guard().file();
        self.entries.apply_pins(file);
        if has_foreign_blocks {
            self.entries.update(file, |account| account.has_foreign_blocks = true);
        }
    }

    /// Counts `bytes` more against an entry, on the disk that has it, or else on the best one.
    fn allot<'a>(
        &self,
        io: &Blocking,
        entry: &'a EntryHandle,
        bytes: u64,
        admission: Admission,
        is_foreign: bool,
    ) -> Option<Allotment<'a>> {
        let file = entry.guard().file();
        self.entries.apply_pins(file);
        let account = file.account();
        let current_disk = account.disk;
        let drawn = bytes.min(account.reserved_ahead);
        drop(account);
        let missing_bytes = bytes - drawn;
        // A file that must be whole takes all of its space now, while it can still choose a disk.
        let takes_all = current_disk.is_none() && admission == Admission::Required;
        let ahead = if takes_all { allocated(entry.size()) - bytes } else { 0 };
        let request = |disk, bytes| {
            let is_foreign = is_foreign && admission != Admission::Required;
            SpaceRequest { disk, bytes, admission, is_foreign }
        };
        let mut space = match current_disk {
            Some(disk) if self.entries.disks.get(disk).has_failed() => return None,
            Some(disk) if missing_bytes == 0 => self.entries.own_reservation(disk, 0),
            Some(disk) => {
                let reserve = || self.evictor.reserve(io, file, request(disk, missing_bytes));
                self.evictor.retry_for_job(io, admission, reserve)?
            }
            None => {
                let first_bytes = FILE_OVERHEAD_BYTES + bytes + ahead;
                let reserve = || self.evictor.reserve_anywhere(io, file, |disk| request(disk, first_bytes));
                self.evictor.retry_for_job(io, admission, reserve)?
            }
        };
        let layout = file.layout.shared(io);
        let is_handed_over = self.entries.update(file, |account| {
            if account.disk != current_disk || account.reserved_ahead < drawn {
                return false;
            }
            account.reserved_ahead -= drawn;
            if current_disk.is_none() {
                account.disk = Some(space.disk);
                account.usage.admitted = Timestamp::now().0;
                account.reserved_ahead = ahead;
            }
            account.bytes += std::mem::take(&mut space.bytes);
            account.has_foreign_blocks |= is_foreign;
            true
        });
        is_handed_over.then_some(Allotment { disk: space.disk, _layout: layout })
    }

    fn record_write<T>(&self, disk: DiskIndex, outcome: io::Result<T>) -> Option<T> {
        let disk = self.entries.disks.get(disk);
        match &outcome {
            Ok(_) => disk.record_success(),
            Err(error) => {
                tracing::debug!(%error, "a cache write failed; serving from memory");
                self.entries.stats.disk_errors.add(1);
                disk.record_error(error);
            }
        }
        outcome.ok()
    }

    fn record_prefetch(&self, entry: &EntryHandle, bytes: u64) {
        let stats = &self.entries.stats;
        stats.prefetched_bytes.add(bytes);
        let mut account = entry.guard().file().account();
        account.is_prefetched = account.opens == 0;
        if !account.is_prefetched {
            stats.prefetched_and_opened_bytes.add(bytes);
        }
    }
}
