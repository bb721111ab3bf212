//! Reading and filling one cached file.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::accounts::Admission;
use super::block::{Block, BlockIndex, Digest, block_count, blocks_of};
use super::file::{Backing, BlockState, CacheKey, CachedFile, FileState, Location, Stamp, read_range};
use super::index::{DIGESTS, FILES, digest_key, file_key};
use super::{Cache, MAX_CACHED_FILE_BYTES, Verify, allocated};
use crate::catalog::Batch;
use crate::runtime::{Blocking, legacy_blocking};
use crate::store::ObjectVersion;

const BULK_FILE_BYTES: u64 = 64 << 20;

/// Keeps a file, or the place for one, from being evicted.
pub struct EvictionGuard {
    pub(super) cache: Arc<Cache>,
    pub(super) key: CacheKey,
    pub(super) file: Arc<CachedFile>,
    pub(super) is_reader: bool,
}

impl EvictionGuard {
    /// A claim stops eviction, but not a failing disk, `evict`, or a maximum age.
    pub fn is_still_cached(&self) -> bool {
        self.still_has(0..block_count(self.file.size))
    }

    pub fn still_has(&self, blocks: Range<u64>) -> bool {
        let state = self.file.state.lock();
        let has_all = blocks.map(BlockIndex).all(|index| state.block(index) >= BlockState::Unchecked);
        has_all && self.cache.accounts.lock().slot(self.key).is_some_and(|slot| !slot.obsolete)
    }
}

impl Drop for EvictionGuard {
    fn drop(&mut self) {
        self.cache.release(self);
    }
}

/// A claim that can also read and fill its file. Whatever goes wrong on the disk is only a miss.
pub struct EntryHandle {
    pub(super) claim: EvictionGuard,
    pub(super) address: String,
    pub(super) version: ObjectVersion,
}

impl Drop for EntryHandle {
    fn drop(&mut self) {
        if self.claim.file.handles.fetch_sub(1, Relaxed) == 1 {
            self.state().descriptor = None;
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Incomplete,
    Unchecked,
    Checked,
}

impl EntryHandle {
    pub(super) fn new(claim: EvictionGuard, address: String, version: &ObjectVersion) -> Self {
        claim.file.handles.fetch_add(1, Relaxed);
        Self { claim, address, version: version.clone() }
    }

    pub fn key(&self) -> CacheKey {
        self.claim.key
    }

    pub(super) fn size(&self) -> u64 {
        self.version.size
    }

    pub(super) fn state(&self) -> parking_lot::MutexGuard<'_, FileState> {
        self.claim.file.state.lock()
    }

    pub fn has(&self, index: BlockIndex) -> bool {
        self.state().block(index) >= BlockState::Unchecked
    }

    pub fn missing_blocks(&self) -> u64 {
        block_count(self.size()) - self.state().present_blocks()
    }

    pub fn lacks_only(&self, blocks: &[BlockIndex]) -> bool {
        let state = self.state();
        state.present_blocks()
            + blocks.iter().filter(|&&index| state.block(index) < BlockState::Unchecked).count() as u64
            == block_count(self.size())
    }

    pub fn is_cacheable(&self) -> bool {
        let cache = &self.claim.cache;
        self.size() <= MAX_CACHED_FILE_BYTES && !cache.rules.get(cache.rules.class_of(&self.address)).never_cache
    }

    /// Also notices a complete file that something else has changed since it was checked.
    pub fn condition(&self) -> Condition {
        let (location, stamp, checked) = {
            let state = self.state();
            let Some(location) = state.location.filter(|_| state.is_complete(self.size())) else {
                return Condition::Incomplete;
            };
            (location, state.stamp, state.is_checked(self.size()))
        };
        let path = self.claim.cache.path_of(location);
        let found = legacy_blocking(|| fs::metadata(&path)).and_then(|metadata| {
            if metadata.len() <= self.size() {
                return Ok(metadata);
            }
            // Under passthrough, a reader would get the extra bytes too.
            let file = File::options().write(true).open(&path)?;
            file.set_len(self.size()).and_then(|()| file.metadata())
        });
        match found.map(|metadata| Stamp::from(&metadata)) {
            Ok(found) if Some(found) == stamp && checked => Condition::Checked,
            Ok(found) if Some(found) == stamp => Condition::Unchecked,
            Ok(found) => {
                let mut state = self.state();
                state.distrust();
                (state.stamp, state.descriptor) = (Some(found), None);
                Condition::Unchecked
            }
            Err(error) => {
                self.lose_file(location, &error);
                Condition::Incomplete
            }
        }
    }

    /// Checks whatever has not been checked since the mount. True if the file is then whole.
    pub fn check_all(&self) -> bool {
        self.check(0..block_count(self.size()))
    }

    pub fn check(&self, blocks: Range<u64>) -> bool {
        for index in blocks.clone().map(BlockIndex) {
            if self.state().block(index) == BlockState::Unchecked {
                self.read_block(index);
            }
        }
        let state = self.state();
        blocks.map(BlockIndex).all(|index| state.block(index) == BlockState::Checked)
    }

    /// The registration of a complete, checked file, made by `register` if there is none yet.
    pub fn backing(&self, register: impl FnOnce(PathBuf) -> Option<(Backing, bool)>) -> Option<Backing> {
        let location = {
            let state = self.state();
            let location = state.location.filter(|_| state.is_checked(self.size()))?;
            self.claim.cache.stats.passthrough_bytes[self.claim.cache.disk(location.disk).tier as usize]
                .add(self.size());
            if let Some(backing) = &state.backing {
                return Some(backing.clone());
            }
            location
        };
        let (backing, worth_keeping) = register(self.claim.cache.path_of(location))?;
        let mut state = self.state();
        if worth_keeping && state.location == Some(location) {
            state.backing = Some(backing.clone());
        }
        Some(backing)
    }

    fn lose_file(&self, location: Location, error: &io::Error) {
        let cache = &self.claim.cache;
        tracing::warn!(address = self.address, %error, "cannot use a cache file");
        if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) {
            // The shortage is ours, and the file is fine.
            return;
        }
        if error.kind() == io::ErrorKind::NotFound {
            cache.stats.damaged_blocks.add(self.state().present_blocks());
        } else {
            cache.stats.disk_errors.add(1);
            cache.disk(location.disk).record_error(error);
        }
        cache.empty(self.key(), &self.claim.file, |_| true);
    }

    /// The open file, provided that `blocks` are all at least in state `least`.
    fn descriptor(
        &self,
        mut blocks: impl Iterator<Item = BlockIndex>,
        least: BlockState,
    ) -> Option<(Location, Arc<File>)> {
        let mut state = self.state();
        let location = state.location.filter(|_| blocks.all(|index| state.block(index) >= least))?;
        if state.descriptor.is_none() {
            match self.claim.cache.disk(location.disk).open(location.id) {
                Ok(file) => state.descriptor = Some(file.into()),
                Err(error) => {
                    drop(state);
                    self.lose_file(location, &error);
                    return None;
                }
            }
        }
        Some((location, state.descriptor.clone()?))
    }

    fn set_block(&self, location: Location, index: BlockIndex, to: BlockState) {
        let mut state = self.state();
        if state.location == Some(location) {
            state.set_block(index, to);
        }
    }

    fn read_exactly(&self, location: Location, file: &File, range: Range<u64>) -> Option<Bytes> {
        let cache = &self.claim.cache;
        match read_range(file, range.clone()) {
            Ok(bytes) if bytes.len() as u64 == range.end - range.start => {
                let tier = cache.disk(location.disk).tier as usize;
                cache.stats.reads[tier].add(1);
                cache.stats.read_bytes[tier].add(bytes.len() as u64);
                return Some(bytes);
            }
            Ok(_) => cache.stats.damaged_blocks.add(1),
            Err(error) => {
                cache.stats.disk_errors.add(1);
                cache.disk(location.disk).record_error(&error);
            }
        }
        blocks_of(&range).for_each(|index| self.set_block(location, index, BlockState::Charged));
        None
    }

    /// The fast path: bytes of blocks that need no further check.
    pub fn read_checked(&self, range: Range<u64>) -> Option<Bytes> {
        if self.claim.cache.verify == Verify::Always {
            return None;
        }
        legacy_blocking(|| {
            let (location, file) = self.descriptor(blocks_of(&range), BlockState::Checked)?;
            self.read_exactly(location, &file, range)
        })
    }

    /// Reads a whole block and checks it against its digest.
    pub fn read_block(&self, index: BlockIndex) -> Option<Block> {
        legacy_blocking(|| {
            let cache = &self.claim.cache;
            let (location, file) = self.descriptor(std::iter::once(index), BlockState::Unchecked)?;
            let unchecked = self.read_exactly(location, &file, index.bytes_in(self.size()))?;
            let block =
                self.digest_at(location, index).and_then(|digest| Block::check(index, unchecked, self.size(), digest));
            if block.is_none() {
                cache.stats.damaged_blocks.add(1);
                tracing::warn!(address = self.address, block = index.0, "a cached block is damaged; fetching it again");
            }
            self.set_block(location, index, if block.is_some() { BlockState::Checked } else { BlockState::Charged });
            block
        })
    }

    /// For a peer, which does the check: a block as it is on the disk, with the digest from when it arrived.
    pub fn read_with_digest(&self, index: BlockIndex) -> Option<(Bytes, Digest)> {
        let unchecked = || Some((self.read_checked(index.bytes_in(self.size()))?, self.digest(index)?));
        unchecked().or_else(|| self.read_block(index).map(|block| (block.bytes().clone(), block.digest(self.size()))))
    }

    /// False if the block was not admitted or could not be written. One caller at a time per block.
    pub fn store(&self, block: &Block, admission: Admission) -> bool {
        self.is_cacheable() && legacy_blocking(|| self.admit_and_write(block, admission)).is_some()
    }

    fn admit_and_write(&self, block: &Block, admission: Admission) -> Option<()> {
        let (cache, index) = (&self.claim.cache, block.index());
        let already_charged = self.state().block(index) > BlockState::Absent;
        let bytes = if already_charged { 0 } else { allocated(block.bytes().len() as u64) };
        let disk = {
            let (disk, _layout) =
                cache.charge(self, bytes, admission, cache.is_foreign(&self.address, self.key(), index))?;
            let mut state = self.state();
            state.set_block(index, BlockState::Charged);
            if state.location.is_none() {
                let id = cache.new_file_id();
                let file = cache.record_write(disk, cache.disk(disk).create(id))?;
                (state.location, state.descriptor) = (Some(Location { disk, id }), Some(file.into()));
            }
            disk
        };
        let (location, file) = self.descriptor(std::iter::once(index), BlockState::Charged)?;
        let _layout = self.claim.file.layout.read();
        if self.state().location != Some(location) {
            return None;
        }
        // A warm-up is usually far larger than memory, and would only push out pages that are in use.
        let is_bulk = matches!(admission, Admission::Required | Admission::Share) && self.size() >= BULK_FILE_BYTES;
        let written = (if is_bulk { write_uncached(&file, block) } else { write_block(&file, block) }).or_else(
            |error| match error.raw_os_error() {
                Some(libc::EBADF) => write_block(&cache.disk(disk).open_despite_mode(location.id)?, block),
                _ => Err(error),
            },
        );
        cache.record_write(disk, written)?;
        let mut batch = Batch::default();
        batch.put(&DIGESTS, &digest_key(location.id, index), &block.digest(self.size()));
        let (is_first, is_only) = (self.state().present_blocks() == 0, block_count(self.size()) == 1);
        if is_first {
            cache.add_rows(&mut batch, self, location, is_only)?;
        }
        // Clean data needs no fsync: the check after a mount catches a torn block.
        cache.index.write(Blocking::assumed(), &batch).ok()?;
        let complete = {
            let mut state = self.state();
            state.set_block(index, BlockState::Checked);
            let complete = state.is_complete(self.size());
            state.stamp = complete.then(|| file.metadata().ok()).flatten().as_ref().map(Stamp::from);
            complete
        };
        if complete && !is_only {
            let record = cache.record(&self.address, &self.version, disk, true);
            let _ =
                cache.index.write(Blocking::assumed(), Batch::default().put(&FILES, &file_key(location.id), &record));
        }
        if admission == Admission::Prefetch {
            cache.record_speculation(self.key(), block.bytes().len() as u64);
        }
        Some(())
    }
}

fn write_block(file: &File, block: &Block) -> io::Result<()> {
    fail::fail_point!("cache-write", |_| Err(io::Error::from_raw_os_error(libc::EIO)));
    file.write_all_at(block.bytes(), block.index().start())
}

/// Linux drops such pages once they are on the disk. Before 6.14, and on some filesystems, it refuses.
fn write_uncached(file: &File, block: &Block) -> io::Result<()> {
    let (bytes, flags) =
        ([io::IoSlice::new(block.bytes())], rustix::io::ReadWriteFlags::from_bits_retain(libc::RWF_DONTCACHE as u32));
    if rustix::io::pwritev2(file, &bytes, block.index().start(), flags) == Ok(block.bytes().len()) {
        Ok(())
    } else {
        write_block(file, block)
    }
}
