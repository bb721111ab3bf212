//! Reading and checking one cached file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::block::{Block, BlockIndex, Digest, block_count, blocks_of};
use super::disk::FileLocation;
use super::entries::Entries;
use super::file::{BlockState, CacheKey, FileState, Stamp, read_range};
use super::guard::EvictionGuard;
use crate::backing::{BackingFile, Registrar};
use crate::catalog;
use crate::clock::Timestamp;
use crate::runtime::Blocking;
use crate::store::{ObjectVersion, Principal};
use crate::sync::MutexGuard;

/// What a mounted snapshot says that blocks must hash to. That goes before what was recorded when a block arrived.
pub trait ExpectedDigests: Send + Sync {
    /// `None` for an object version that the snapshot does not have. After an error the block is not served.
    fn digest(
        &self,
        io: &Blocking,
        address: &str,
        version: &ObjectVersion,
        index: BlockIndex,
    ) -> catalog::Result<Option<Digest>>;
}

/// How the cache treats one entry.
pub(super) struct EntryOptions {
    pub is_cacheable: bool,
    pub checks_every_read: bool,
    pub expected_digests: Option<Arc<dyn ExpectedDigests>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Incomplete,
    Unchecked,
    Checked,
}

/// A descriptor, and the file that it was opened on.
pub(super) struct Descriptor {
    pub location: FileLocation,
    pub file: Arc<File>,
}

/// A guard that can also read its entry.
///
/// It hands out only bytes that have matched their digest since the mount. Whatever goes wrong on the disk is a miss,
/// never an error. It does not ask who is reading: `read::CachedObject` does, with `may_be_read_by`.
pub struct EntryHandle {
    guard: EvictionGuard,
    version: ObjectVersion,
    options: EntryOptions,
}

impl Drop for EntryHandle {
    fn drop(&mut self) {
        let closables = self.state().remove_handle();
        drop(closables);
    }
}

impl EntryHandle {
    pub(super) fn new(guard: EvictionGuard, version: ObjectVersion, options: EntryOptions) -> Self {
        guard.file().state().add_handle();
        Self { guard, version, options }
    }

    pub fn key(&self) -> CacheKey {
        self.guard.key()
    }

    pub(super) fn guard(&self) -> &EvictionGuard {
        &self.guard
    }

    pub(super) fn address(&self) -> &str {
        &self.guard.file().address
    }

    pub(super) fn version(&self) -> &ObjectVersion {
        &self.version
    }

    /// For a job that must keep the entry until it ends. The entry then counts as just used.
    pub fn claim(&self) -> EvictionGuard {
        let mut account = self.guard.file().account();
        // The job wants this very version, so only a rule can still be a reason to drop it.
        account.is_invalidated &= !self.options.is_cacheable;
        account.usage.last_used = Timestamp::now().0;
        drop(account);
        self.guard.another()
    }

    pub(super) fn size(&self) -> u64 {
        self.version.size
    }

    pub(super) fn state(&self) -> MutexGuard<'_, FileState> {
        self.guard.file().state()
    }

    fn entries(&self) -> &Entries {
        self.guard.entries()
    }

    pub fn has(&self, index: BlockIndex) -> bool {
        self.state().has(index)
    }

    pub fn missing_blocks(&self) -> u64 {
        block_count(self.size()) - self.state().present_blocks()
    }

    /// Whether these blocks would make it complete.
    pub fn lacks_only(&self, blocks: &[BlockIndex]) -> bool {
        let state = self.state();
        let new_blocks = blocks.iter().filter(|index| !state.has(**index)).count() as u64;
        state.present_blocks() + new_blocks == block_count(self.size())
    }

    /// Whether the daemon has the file open, so that the kernel has its inode and its path in memory.
    pub fn is_open(&self) -> bool {
        self.state().descriptor.is_some()
    }

    /// False if a rule or its size keeps it off the disk.
    pub fn is_cacheable(&self) -> bool {
        self.options.is_cacheable
    }

    pub fn path(&self) -> Option<PathBuf> {
        let location = self.state().location()?;
        Some(self.entries().disks.path_of(location))
    }

    pub fn may_be_read_by(&self, principal: Principal) -> bool {
        self.state().readers.contains(principal)
    }

    /// Like `add_reader`, where that needs no write to the index. False if it does.
    pub fn try_add_reader(&self, principal: Principal) -> bool {
        let mut state = self.state();
        if state.location().is_none() {
            state.readers.insert(principal);
        }
        state.readers.contains(principal)
    }

    /// Records that the store has let `principal` read this object version.
    pub fn add_reader(&self, io: &Blocking, principal: Principal) {
        let is_new = self.state().readers.insert(principal);
        if is_new {
            let _ = self.entries().index.writer(io).save([self.guard.file()]);
        }
    }

    /// Also notices a complete file that something else has changed since it was checked.
    pub fn condition(&self, io: &Blocking) -> Condition {
        let state = self.state();
        let Some(location) = state.location().filter(|_| state.is_complete(self.size())) else {
            return Condition::Incomplete;
        };
        let known_stamp = state.stamp;
        let is_checked = state.is_checked(self.size());
        drop(state);
        let stamp = match self.entries().disks.metadata_within(io, location, self.size()) {
            Ok(metadata) => Stamp::from(&metadata),
            Err(error) => {
                self.give_up_file(io, location, &error);
                return Condition::Incomplete;
            }
        };
        if known_stamp == Some(stamp) {
            return if is_checked { Condition::Checked } else { Condition::Unchecked };
        }
        let mut state = self.state();
        let closables = state.distrust();
        state.stamp = Some(stamp);
        drop(state);
        drop(closables);
        Condition::Unchecked
    }

    /// Checks whatever has not been checked since the mount. True if the file is then whole.
    pub fn check_all(&self, io: &Blocking) -> bool {
        self.check(io, 0..block_count(self.size()))
    }

    pub fn check(&self, io: &Blocking, blocks: Range<u64>) -> bool {
        for index in blocks.clone().map(BlockIndex) {
            let is_unchecked = self.state().block(index) == BlockState::Unchecked;
            if is_unchecked {
                self.read_block(io, index);
            }
        }
        let state = self.state();
        blocks.map(BlockIndex).all(|index| state.block(index) == BlockState::Checked)
    }

    /// Lets the kernel read the file by itself. `None` unless it is complete and checked.
    pub fn backing_file(&self, io: &Blocking, registrar: &dyn Registrar) -> Option<Arc<BackingFile>> {
        let Entries { disks, stats, .. } = self.entries();
        let state = self.state();
        let location = state.location().filter(|_| state.is_checked(self.size()))?;
        stats.passthrough_bytes[disks.get(location.disk).tier as usize].add(self.size());
        if let Some(backing) = &state.backing {
            return Some(backing.clone());
        }
        drop(state);
        let is_worth_keeping = BackingFile::may_keep_another();
        let backing = BackingFile::register(io.run(|| File::open(disks.path_of(location))), registrar)?;
        let mut state = self.state();
        if is_worth_keeping && state.location() == Some(location) {
            state.backing = Some(backing.clone());
        }
        Some(backing)
    }

    /// After the file could not be opened or looked at.
    fn give_up_file(&self, io: &Blocking, location: FileLocation, error: &io::Error) {
        let Entries { disks, stats, .. } = self.entries();
        tracing::warn!(address = self.address(), %error, "cannot use a cache file");
        if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) {
            // The shortage is ours, and the file is fine.
            return;
        }
        if error.kind() == io::ErrorKind::NotFound {
            stats.damaged_blocks.add(self.state().present_blocks());
        } else {
            stats.disk_errors.add(1);
            disks.get(location.disk).record_error(error);
        }
        self.guard.remove_file_if(io, |_| true);
    }

    /// Drops all of it at once as damaged, however many have it open.
    pub fn discard(&self, io: &Blocking) {
        self.entries().stats.damaged_blocks.add(self.state().present_blocks());
        self.guard.remove_file_if(io, |_| true);
    }

    /// The open file, provided that the blocks of `bytes` are all at least in the state `least`.
    pub(super) fn descriptor(&self, io: &Blocking, bytes: &Range<u64>, least: BlockState) -> Option<Descriptor> {
        let look = || {
            let state = self.state();
            let location = state.location().filter(|_| blocks_of(bytes).all(|index| state.block(index) >= least))?;
            Some((location, state.descriptor.clone()))
        };
        if let (location, Some(file)) = look()? {
            return Some(Descriptor { location, file });
        }
        let layout = self.guard.file().layout.shared(io);
        let (location, _) = look()?;
        match self.entries().disks.open(io, location) {
            Ok(opened) => {
                let opened = Arc::new(opened);
                let file = self.state().descriptor.get_or_insert_with(|| opened.clone()).clone();
                Some(Descriptor { location, file })
            }
            Err(error) => {
                drop(layout);
                self.give_up_file(io, location, &error);
                None
            }
        }
    }

    /// Does nothing if the file has gone since it was read.
    fn set_block(&self, location: FileLocation, index: BlockIndex, block_state: BlockState) {
        let mut state = self.state();
        if state.location() == Some(location) {
            state.set_block(index, block_state);
        }
    }

    fn read_exactly(&self, io: &Blocking, descriptor: &Descriptor, range: Range<u64>) -> Option<Bytes> {
        let Entries { disks, stats, .. } = self.entries();
        let disk = disks.get(descriptor.location.disk);
        match read_range(io, &descriptor.file, range.clone()) {
            Ok(bytes) if bytes.len() as u64 == range.end - range.start => {
                stats.reads[disk.tier as usize].add(1);
                stats.read_bytes[disk.tier as usize].add(bytes.len() as u64);
                return Some(bytes);
            }
            Ok(_) => stats.damaged_blocks.add(1),
            Err(error) => {
                stats.disk_errors.add(1);
                disk.record_error(&error);
            }
        }
        for index in blocks_of(&range) {
            self.set_block(descriptor.location, index, BlockState::Reserved);
        }
        None
    }

    /// Whether `read_checked` is worth a try.
    pub fn has_checked(&self, range: &Range<u64>) -> bool {
        let state = self.state();
        !self.options.checks_every_read && blocks_of(range).all(|index| state.block(index) == BlockState::Checked)
    }

    /// The fast path: bytes of blocks that need no further check.
    pub fn read_checked(&self, io: &Blocking, range: Range<u64>) -> Option<Bytes> {
        if self.options.checks_every_read {
            return None;
        }
        let descriptor = self.descriptor(io, &range, BlockState::Checked)?;
        self.read_exactly(io, &descriptor, range)
    }

    /// Reads a whole block and checks it against its digest.
    pub fn read_block(&self, io: &Blocking, index: BlockIndex) -> Option<Block> {
        let range = index.bytes_in(self.size());
        let descriptor = self.descriptor(io, &range, BlockState::Unchecked).filter(|_| !range.is_empty())?;
        let unchecked = self.read_exactly(io, &descriptor, range)?;
        let digest = self.digest_at(io, descriptor.location, index);
        let Some(block) = digest.and_then(|digest| Block::check(index, unchecked, self.size(), digest)) else {
            self.entries().stats.damaged_blocks.add(1);
            tracing::warn!(address = self.address(), block = index.0, "a cached block is damaged; fetching it again");
            self.set_block(descriptor.location, index, BlockState::Reserved);
            return None;
        };
        self.set_block(descriptor.location, index, BlockState::Checked);
        Some(block)
    }

    /// For a peer, which does the check: a block as it is on the disk, with the digest from when it arrived.
    pub fn read_with_digest(&self, io: &Blocking, index: BlockIndex) -> Option<(Bytes, Digest)> {
        if let Some(bytes) = self.read_checked(io, index.bytes_in(self.size()))
            && let Some(digest) = self.digest(io, index)
        {
            return Some((bytes, digest));
        }
        let block = self.read_block(io, index)?;
        Some((block.bytes().clone(), block.digest(self.size())))
    }

    /// Whether a snapshot is mounted, which may have something to say about this entry.
    pub fn may_have_expected_digests(&self) -> bool {
        self.options.expected_digests.is_some()
    }

    /// What a mounted snapshot says that the block must hash to.
    pub fn expected_digest(&self, io: &Blocking, index: BlockIndex) -> catalog::Result<Option<Digest>> {
        match &self.options.expected_digests {
            Some(expected) => expected.digest(io, self.address(), &self.version, index),
            None => Ok(None),
        }
    }

    fn digest_at(&self, io: &Blocking, location: FileLocation, index: BlockIndex) -> Option<Digest> {
        let expected = self.expected_digest(io, index).ok()?;
        expected.or_else(|| self.entries().index.digest(io, location.id, index))
    }

    /// Of a block that is cached.
    pub fn digest(&self, io: &Blocking, index: BlockIndex) -> Option<Digest> {
        let location = self.state().location()?;
        self.digest_at(io, location, index).filter(|_| self.has(index))
    }

    /// The digests of a complete file.
    pub fn digests(&self, io: &Blocking) -> Option<Vec<Digest>> {
        let location = self.state().location()?;
        let index = &self.entries().index;
        let digests: Vec<Digest> = match block_count(self.size()) {
            1 => vec![index.digest(io, location.id, BlockIndex(0))?],
            _ => index.digests(io, location.id).ok()?.into_iter().map(|(_, digest)| digest).collect(),
        };
        (digests.len() as u64 == block_count(self.size())).then_some(digests)
    }

    /// The blocks that are cached, and those that were until they were found damaged.
    pub fn blocks_with_digests(&self, io: &Blocking) -> Vec<BlockIndex> {
        let state = self.state();
        let Some(location) = state.location() else { return Vec::new() };
        let mut blocks = state.counted_blocks();
        drop(state);
        blocks.retain(|index| self.has(*index) || self.entries().index.digest(io, location.id, *index).is_some());
        blocks
    }
}
