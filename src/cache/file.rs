//! What is known about one sparse cache file.

use std::any::Any;
use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::block::{BlockIndex, block_count};
use super::disk::{DiskIndex, FileId};
use super::policy;
use crate::clock::Timestamp;
use crate::store::{Object, ObjectVersion};

/// Names one version of one object in one store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CacheKey(pub(super) policy::Key);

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

/// The kernel's registration of a file for passthrough. Only the `fuse` module knows its type.
pub type Backing = Arc<dyn Any + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockState {
    Absent,
    /// Not usable, but its space is counted: a write is under way or has failed, or it was damaged.
    Charged,
    Unchecked,
    Checked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    pub disk: DiskIndex,
    pub id: FileId,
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

pub struct CachedFile {
    pub size: u64,
    /// Shared while a block is being written, exclusive while the file is moved or removed.
    pub layout: RwLock<()>,
    /// Held while a disk is chosen for it, so that its first blocks do not each reserve space.
    pub placing: Mutex<()>,
    pub handles: AtomicU32,
    pub state: Mutex<FileState>,
}

#[derive(Default)]
pub struct FileState {
    pub location: Option<Location>,
    /// Grows on demand, so that a huge file costs little until it is read.
    blocks: Vec<BlockState>,
    present: u32,
    checked: u32,
    /// As of when the checked blocks were checked.
    pub stamp: Option<Stamp>,
    /// Open only while there is a `EntryHandle`. A mere claim costs no descriptor.
    pub descriptor: Option<Arc<File>>,
    pub backing: Option<Backing>,
}

impl CachedFile {
    pub fn new(size: u64, state: FileState) -> Arc<Self> {
        Arc::new(Self {
            size,
            layout: RwLock::new(()),
            placing: Mutex::new(()),
            handles: 0.into(),
            state: Mutex::new(state),
        })
    }
}

impl FileState {
    pub fn at(location: Location) -> Self {
        Self { location: Some(location), ..Self::default() }
    }

    pub fn block(&self, index: BlockIndex) -> BlockState {
        self.blocks.get(index.0 as usize).copied().unwrap_or(BlockState::Absent)
    }

    pub fn set_block(&mut self, index: BlockIndex, state: BlockState) {
        let old = self.block(index);
        let step = |count: u32, least| count + u32::from(state >= least) - u32::from(old >= least);
        self.present = step(self.present, BlockState::Unchecked);
        self.checked = step(self.checked, BlockState::Checked);
        self.blocks.resize(self.blocks.len().max(index.0 as usize + 1), BlockState::Absent);
        self.blocks[index.0 as usize] = state;
    }

    pub fn distrust(&mut self) {
        self.blocks.iter_mut().for_each(|block| *block = (*block).min(BlockState::Unchecked));
        (self.checked, self.backing) = (0, None);
    }

    pub fn present_blocks(&self) -> u64 {
        self.present.into()
    }

    /// Where it is, and the blocks that it has.
    pub fn contents(&self) -> Option<(Location, Vec<BlockIndex>)> {
        let indexes = (0..self.blocks.len() as u64).map(BlockIndex);
        Some((self.location?, indexes.filter(|&index| self.block(index) >= BlockState::Unchecked).collect()))
    }

    pub fn known_blocks(&self) -> Vec<(BlockIndex, BlockState)> {
        (0..)
            .map(BlockIndex)
            .zip(self.blocks.iter().copied())
            .filter(|(_, state)| *state > BlockState::Absent)
            .collect()
    }

    pub fn is_complete(&self, size: u64) -> bool {
        self.present_blocks() == block_count(size)
    }

    pub fn is_checked(&self, size: u64) -> bool {
        u64::from(self.checked) == block_count(size)
    }

    pub fn present_bytes(&self, size: u64) -> u64 {
        let present = (0..).map(BlockIndex).zip(&self.blocks).filter(|(_, state)| **state >= BlockState::Unchecked);
        present.map(|(index, _)| index.len_in(size) as u64).sum()
    }
}

/// Reads up to the end of `range` or of the file, without zeroing the buffer first.
pub fn read_range(file: &File, range: Range<u64>) -> io::Result<Bytes> {
    let length = (range.end - range.start) as usize;
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        let offset = range.start + bytes.len() as u64;
        if rustix::io::retry_on_intr(|| rustix::io::pread(file, rustix::buffer::spare_capacity(&mut bytes), offset))?
            == 0
        {
            break;
        }
    }
    bytes.truncate(length);
    Ok(bytes.into())
}
