//! What is known in memory about one sparse cache file.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::account::Account;
use super::block::{BLOCK_BYTES, BlockIndex, block_count};
use super::disk::FileLocation;
use super::index::EntryRow;
use super::readers::Readers;
use super::rules::Class;
use crate::backing::BackingFile;
use crate::clock::Timestamp;
use crate::runtime::Blocking;
use crate::store::{Object, ObjectVersion};
use crate::sync::{IoLock, Mutex, MutexGuard};

/// Names one version of one object in one store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CacheKey(pub(super) [u8; 16]);

impl CacheKey {
    pub fn new(address: &str, version: &ObjectVersion) -> Self {
        let parts = [address.as_bytes(), version.etag().as_bytes(), &version.size.to_le_bytes()];
        let hash = blake3::hash(&parts.join(&0));
        Self(std::array::from_fn(|index| hash.as_bytes()[index]))
    }

    pub fn of(object: &Object) -> Self {
        Self::new(&object.address(), &object.version)
    }

    /// Evenly spread, and the same on every node.
    pub fn spread(self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.0[index + 8]))
    }
}

/// What it takes to find an entry, in memory or in the index.
#[derive(Clone, Copy)]
pub struct EntryName<'a> {
    pub key: CacheKey,
    pub address: &'a str,
    pub size: u64,
}

impl<'a> EntryName<'a> {
    pub fn new(address: &'a str, version: &ObjectVersion) -> Self {
        Self { key: CacheKey::new(address, version), address, size: version.size }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockState {
    Absent,
    /// Not usable, but its space is counted: a write is under way or has failed, or it was damaged.
    Reserved,
    /// On the disk, and not compared with its digest since the mount or since the file last changed.
    Unchecked,
    Checked,
}

/// Changes whenever a file is written through a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub changed: Timestamp,
}

impl From<&Metadata> for Stamp {
    fn from(metadata: &Metadata) -> Self {
        Self { size: metadata.len(), changed: Timestamp::from_parts(metadata.ctime(), metadata.ctime_nsec()) }
    }
}

/// The file of one object version, or the place for it.
///
/// Its `state` changes location only under `layout`, held exclusively. So a block that is written, or a descriptor
/// that is opened, under a shared `layout` belongs to the file that the state names.
pub struct CachedFile {
    pub key: CacheKey,
    pub address: Box<str>,
    pub size: u64,
    /// Set once its row has been read. Until then only its count of guards means anything.
    pub restored: OnceLock<()>,
    /// Held while the file is given a disk and made, so that its first blocks do not each do that.
    pub creation: IoLock,
    /// Set while `creation` is held for a whole file, which may have to be copied from another filesystem.
    pub is_arriving_whole: AtomicBool,
    /// Shared while a block is written or the file is opened. Exclusive while it is moved, trimmed or removed.
    pub layout: IoLock,
    state: Mutex<FileState>,
    account: Mutex<Account>,
}

impl CachedFile {
    pub fn new(name: EntryName<'_>, class: Class) -> Self {
        Self {
            key: name.key,
            address: name.address.into(),
            size: name.size,
            restored: OnceLock::new(),
            creation: IoLock::default(),
            is_arriving_whole: false.into(),
            layout: IoLock::default(),
            state: Mutex::default(),
            account: Mutex::new(Account::new(class)),
        }
    }

    pub fn name(&self) -> EntryName<'_> {
        EntryName { key: self.key, address: &self.address, size: self.size }
    }

    pub fn is_restored(&self) -> bool {
        self.restored.get().is_some()
    }

    pub fn state(&self) -> MutexGuard<'_, FileState> {
        self.state.lock()
    }

    pub fn account(&self) -> MutexGuard<'_, Account> {
        self.account.lock()
    }

    /// Gives an empty entry the file of a row. The sums count that row already, so they do not change.
    pub fn restore(&self, location: FileLocation, row: &EntryRow, blocks: &[BlockIndex]) {
        let mut state = self.state();
        state.set_location(location);
        state.readers = row.readers.clone();
        state.stamp = row.notes.checked;
        let block_state = if state.stamp.is_some() { BlockState::Checked } else { BlockState::Unchecked };
        for block in blocks {
            state.set_block(*block, block_state);
        }
        let mut account = self.account();
        account.disk = Some(location.disk);
        account.bytes = row.counted_bytes;
        account.pin = row.filing.pin;
        account.has_foreign_blocks = row.filing.has_foreign_blocks;
        account.usage = row.usage;
        account.holds = row.notes.holds.clone();
        account.is_prefetched = row.notes.is_prefetched;
        account.is_indexed = true;
    }
}

/// Where a file is, and the blocks that it has.
#[derive(PartialEq)]
pub struct Contents {
    pub location: FileLocation,
    pub blocks: Vec<BlockIndex>,
}

/// What a file's state no longer needs. Dropping it makes system calls, so that is done with no lock held.
#[derive(Default)]
#[must_use]
pub struct Closables {
    _descriptor: Option<Arc<File>>,
    _backing: Option<Arc<BackingFile>>,
}

/// - `present` and `checked` count the blocks that are at least `Unchecked`, and `Checked`.
/// - No block is present without a location.
/// - There is a `backing` only if every block was checked when it was registered.
#[derive(Default)]
pub struct FileState {
    location: Option<FileLocation>,
    /// Grows on demand, so that a huge file costs little until it is read.
    blocks: Vec<BlockState>,
    present: u32,
    checked: u32,
    /// How many `EntryHandle`s it has. The descriptor is closed with the last, so a mere guard costs none.
    handles: u32,
    /// Of a complete file, as of when its checked blocks were checked.
    pub stamp: Option<Stamp>,
    pub descriptor: Option<Arc<File>>,
    pub backing: Option<Arc<BackingFile>>,
    /// They have a right to the object version, so this outlasts the file.
    pub readers: Readers,
}

impl FileState {
    pub fn location(&self) -> Option<FileLocation> {
        self.location
    }

    /// For a file that is new, or that has been copied there with all of its blocks.
    pub fn set_location(&mut self, location: FileLocation) {
        self.location = Some(location);
    }

    pub fn add_handle(&mut self) {
        self.handles += 1;
    }

    pub fn remove_handle(&mut self) -> Closables {
        self.handles -= 1;
        Closables { _descriptor: self.descriptor.take_if(|_| self.handles == 0), _backing: None }
    }

    pub fn block(&self, index: BlockIndex) -> BlockState {
        self.blocks.get(index.0 as usize).copied().unwrap_or(BlockState::Absent)
    }

    pub fn has(&self, index: BlockIndex) -> bool {
        self.block(index) >= BlockState::Unchecked
    }

    pub fn set_block(&mut self, index: BlockIndex, state: BlockState) {
        debug_assert!(self.location.is_some() || state < BlockState::Unchecked);
        let old = self.block(index);
        let recount = |count: u32, least| count + u32::from(state >= least) - u32::from(old >= least);
        self.present = recount(self.present, BlockState::Unchecked);
        self.checked = recount(self.checked, BlockState::Checked);
        self.blocks.resize(self.blocks.len().max(index.0 as usize + 1), BlockState::Absent);
        self.blocks[index.0 as usize] = state;
    }

    /// The file may have changed or been replaced, so it is opened anew and every block is checked again.
    pub fn distrust(&mut self) -> Closables {
        for block in &mut self.blocks {
            *block = (*block).min(BlockState::Unchecked);
        }
        self.checked = 0;
        self.stamp = None;
        Closables { _descriptor: self.descriptor.take(), _backing: self.backing.take() }
    }

    /// Forgets the file and all of its blocks.
    pub fn clear(&mut self) -> Closables {
        self.location = None;
        self.blocks = Vec::new();
        self.present = 0;
        self.distrust()
    }

    pub fn present_blocks(&self) -> u64 {
        self.present.into()
    }

    fn indexes(&self) -> impl Iterator<Item = BlockIndex> + use<> {
        (0..self.blocks.len() as u64).map(BlockIndex)
    }

    pub fn contents(&self) -> Option<Contents> {
        Some(Contents { location: self.location?, blocks: self.indexes().filter(|index| self.has(*index)).collect() })
    }

    /// The blocks whose space is counted.
    pub fn counted_blocks(&self) -> Vec<BlockIndex> {
        self.indexes().filter(|index| self.block(*index) > BlockState::Absent).collect()
    }

    pub fn is_complete(&self, size: u64) -> bool {
        self.present_blocks() == block_count(size)
    }

    pub fn is_checked(&self, size: u64) -> bool {
        u64::from(self.checked) == block_count(size)
    }

    pub fn present_bytes(&self, size: u64) -> u64 {
        // Only the last block can be short.
        let last = BlockIndex(block_count(size).saturating_sub(1));
        let short_by = if self.has(last) { BLOCK_BYTES - last.len_in(size) as u64 } else { 0 };
        self.present_blocks() * BLOCK_BYTES - short_by
    }
}

/// Reads up to the end of `range` or of the file, without zeroing the buffer first.
pub fn read_range(io: &Blocking, file: &File, range: Range<u64>) -> io::Result<Bytes> {
    let length = (range.end - range.start) as usize;
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        let offset = range.start + bytes.len() as u64;
        let read = || rustix::io::pread(file, rustix::buffer::spare_capacity(&mut bytes), offset);
        if io.run(|| rustix::io::retry_on_intr(read))? == 0 {
            break;
        }
    }
    bytes.truncate(length);
    Ok(bytes.into())
}
