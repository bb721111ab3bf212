//! Moving whole files: between tiers, to a new key, and to and from the staging area.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use super::accounts::{Admission, Need};
use super::block::{BLOCK_BYTES, BlockIndex, Digest, block_count, blocks_of, runs_of};
use super::disk::{DiskIndex, Tier};
use super::entry::{EntryHandle, EvictionGuard};
use super::file::{BlockState, CacheKey, FileState, Location, Stamp};
use super::index::{DIGESTS, FILES, digest_key, file_key};
use super::{Cache, FILE_OVERHEAD_BYTES, footprint};
use crate::catalog::Batch;
use crate::ledger::{Transfer, TransferKind};
use crate::runtime::{Blocking, legacy_blocking};
use crate::store::Object;

pub type Demotions = BTreeMap<(DiskIndex, DiskIndex), Transfer>;

impl Cache {
    pub(super) fn demote(self: &Arc<Self>, claim: &EvictionGuard) -> bool {
        let begun = Transfer::begin(TransferKind::Demotion, None);
        let Some((from, to)) = self.move_to(claim, Tier::Warm, Admission::Required) else { return false };
        self.stats.demoted_files.add(1);
        let (bytes, mut demotions) = (claim.file.state.lock().present_bytes(claim.file.size), self.demotions.lock());
        let batch = demotions.entry((from, to)).or_insert(begun);
        (batch.files, batch.bytes) = (batch.files + 1, batch.bytes + bytes);
        true
    }

    pub(super) fn record_demotions(&self) {
        let demotions = std::mem::take(&mut *self.demotions.lock());
        for ((from, to), batch) in demotions {
            let [source, destination] = [from, to].map(|disk| self.disk(disk).folder.path.display().to_string());
            self.ledger.record(Transfer { source, destination, ..batch });
        }
    }

    pub(super) fn promote(self: &Arc<Self>, claim: &EvictionGuard) {
        let location = claim.file.state.lock().location;
        if location.is_some_and(|location| !self.has_other_names(location)) {
            self.stats.promoted_files.add(self.move_to(claim, Tier::Hot, Admission::Demand).is_some().into());
        }
    }

    /// As it has while it is exported.
    fn has_other_names(&self, location: Location) -> bool {
        fs::metadata(self.path_of(location)).is_ok_and(|metadata| metadata.nlink() > 1)
    }

    /// Copies a file, and switches to the copy if nobody else has claimed it meanwhile.
    fn move_to(
        self: &Arc<Self>,
        claim: &EvictionGuard,
        tier: Tier,
        admission: Admission,
    ) -> Option<(DiskIndex, DiskIndex)> {
        // The sweep would take a fresh copy for a stray one.
        while !self.is_swept.load(std::sync::atomic::Ordering::Relaxed) {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        let EvictionGuard { key, file, .. } = claim;
        let (from, blocks) = file.state.lock().contents()?;
        let (bytes, is_copy) = self
            .accounts
            .lock()
            .slot(*key)
            .filter(|_| self.disk(from.disk).tier != tier)
            .map(|slot| (slot.bytes, slot.is_copy))?;
        let mut disks = self.disks_for(*key, tier).into_iter();
        let mut reservation =
            disks.find_map(|disk| self.reserve(Need { key: *key, disk, bytes, admission, is_copy }))?;
        let to = Location { disk: reservation.disk, ..from };
        let copied = self.copy_blocks(from, to, &blocks);
        let switched = copied.is_ok() && {
            let (_layout, mut state) = (file.layout.write(), file.state.lock());
            let switched = self.accounts.lock().update(*key, |slot| {
                let alone = slot.claims == 1 && slot.bytes == bytes && state.contents() == Some((from, blocks));
                if alone {
                    // The reservation now stands for the old copy, until that is gone.
                    (slot.disk, reservation.disk) = (Some(to.disk), from.disk);
                }
                alone
            });
            if switched == Some(true) {
                state.distrust();
                (state.location, state.stamp, state.descriptor) = (Some(to), None, None);
            }
            switched == Some(true)
        };
        if switched && let Ok(Some(mut record)) = self.index.get(Blocking::assumed(), &FILES, &file_key(to.id)) {
            record.folder_id = self.disk(to.disk).folder.id;
            let _ = self.index.write(Blocking::assumed(), Batch::default().put(&FILES, &file_key(to.id), &record));
        }
        self.disk(reservation.disk).remove(to.id);
        switched.then_some((from.disk, to.disk))
    }

    /// Makes a new sparse file of some blocks of another.
    pub(super) fn copy_blocks(&self, from: Location, to: Location, blocks: &[BlockIndex]) -> io::Result<()> {
        let (mut from, mut to) = (fs::File::open(self.path_of(from))?, self.disk(to.disk).create(to.id)?);
        for run in runs_of(blocks) {
            let start = SeekFrom::Start(run.start * BLOCK_BYTES);
            from.seek(start).and(to.seek(start))?;
            io::copy(&mut (&from).take((run.end - run.start) * BLOCK_BYTES), &mut to)?;
        }
        Ok(())
    }

    /// Gives an empty held slot a whole file, which `install` puts at the location it is given.
    fn fill_slot(
        self: &Arc<Self>,
        entry: &EntryHandle,
        digests: &[Digest],
        install: impl FnOnce(Location) -> io::Result<BlockState>,
    ) -> Option<()> {
        let size = entry.version.size;
        if size == 0 || !entry.is_cacheable() || entry.claim.file.state.lock().location.is_some() {
            return None;
        }
        let is_copy = blocks_of(&(0..size)).any(|index| self.is_foreign(&entry.address, entry.key(), index));
        let disk = self.charge(entry, footprint(size) - FILE_OVERHEAD_BYTES, Admission::Demand, is_copy)?.0;
        let location = Location { disk, id: self.new_file_id() };
        let mut batch = Batch::default();
        self.add_rows(&mut batch, entry, location, true)?;
        for (index, digest) in (0..).map(BlockIndex).zip(digests) {
            batch.put(&DIGESTS, &digest_key(location.id, index), digest);
        }
        let installed = self.index.write(Blocking::assumed(), &batch).ok().and_then(|()| install(location).ok());
        let (layout, mut state) = (entry.claim.file.layout.write(), entry.claim.file.state.lock());
        let still_ours = state.location.is_none() && self.accounts.lock().slot(entry.key())?.disk == Some(disk);
        let Some(block_state) = installed.filter(|_| still_ours) else {
            drop((state, layout));
            self.disk(disk).remove(location.id);
            self.remove_rows(entry.key(), location.id);
            self.empty(entry.key(), &entry.claim.file, |_| true);
            return None;
        };
        *state = FileState::at(location);
        (0..block_count(size)).for_each(|index| state.set_block(BlockIndex(index), block_state));
        state.stamp = fs::metadata(self.path_of(location)).ok().as_ref().map(Stamp::from);
        Some(())
    }

    /// Links `path` in where the filesystem allows, and copies it otherwise.
    fn link_or_copy(&self, path: &Path, to: Location, if_linked: BlockState) -> io::Result<BlockState> {
        let disk = self.disk(to.disk);
        match disk.creating(to.id, |target| fs::hard_link(path, target)) {
            Ok(()) => Ok(if_linked),
            Err(_) => disk.creating(to.id, |target| fs::copy(path, target)).map(|_| BlockState::Unchecked),
        }
    }

    /// Caches a file that has just been uploaded as `object`, with no download. `detach` must
    /// take away its old name.
    pub fn adopt(self: &Arc<Self>, object: &Object, path: &Path, digests: &[Digest], detach: impl FnOnce()) {
        let install = |to| self.link_or_copy(path, to, BlockState::Checked).inspect(|_| detach());
        legacy_blocking(|| self.fill_slot(&self.entry(object), digests, install));
    }

    /// Follows a copy inside the store, so that a rename costs no download.
    pub fn rekey(self: &Arc<Self>, old: &Object, new: &Object) {
        let (from, to) = (self.entry(old), self.entry(new));
        let location =
            Some(from.claim.file.state.lock()).filter(|it| it.is_complete(old.version.size)).and_then(|it| it.location);
        if from.key() == to.key() {
            return;
        }
        if let Some(location) = location
            && let Some(digests) = from.digests()
        {
            // The old entry goes first, so that the two never need space together.
            let spare = Location { id: self.new_file_id(), ..location };
            let set_aside =
                |at| drop(self.disk(spare.disk).creating(spare.id, |path| fs::rename(self.path_of(at), path)));
            if self.empty_with(from.key(), &from.claim.file, |slot| slot.disk == Some(location.disk), set_aside) {
                let (path, remove_spare) = (self.path_of(spare), || self.disk(spare.disk).remove(spare.id));
                let install = |at| self.link_or_copy(&path, at, BlockState::Unchecked).inspect(|_| remove_spare());
                legacy_blocking(|| self.fill_slot(&to, &digests, install));
                remove_spare();
            }
        }
        self.forget(from.key());
    }

    /// Takes a complete, checked file out of the cache and renames it to `path`, so that readers
    /// who have it open see what is then written. `own_readers` is how many of those are expected.
    pub fn take_for_write(&self, entry: &EntryHandle, own_readers: u32, path: &Path, device: u64) -> bool {
        let on_device = |disk: DiskIndex| self.disk(disk).folder.device == device;
        let mut renamed = false;
        let rename = |location: Location| {
            let from = self.path_of(location);
            renamed = !self.has_other_names(location)
                && fs::set_permissions(&from, PermissionsExt::from_mode(0o600))
                    .and_then(|()| fs::rename(from, path))
                    .is_ok();
            self.disk(location.disk).remove(location.id);
        };
        if entry.claim.file.state.lock().is_checked(entry.version.size) {
            let allowed =
                |slot: &super::accounts::Slot| slot.readers <= own_readers && slot.disk.is_some_and(on_device);
            self.empty_with(entry.key(), &entry.claim.file, allowed, rename);
        }
        renamed
    }

    /// Drops a version that nobody can open any more, as soon as its readers are done.
    pub fn forget(self: &Arc<Self>, key: CacheKey) {
        if let Some(_claim) = self.claim_cached(key) {
            self.accounts.lock().update(key, |slot| slot.obsolete = true);
        }
    }
}
