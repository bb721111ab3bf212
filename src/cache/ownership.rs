//! In a cache group: telling the blocks that this node owns from foreign ones, which it holds only as copies.

use std::io;
use std::sync::Arc;

use super::block::BlockIndex;
use super::disk::FileLocation;
use super::entries::Entries;
use super::file::{BlockState, CacheKey, CachedFile, EntryName};
use super::footprint_of_blocks;
use super::guard::EvictionGuard;
use crate::runtime::Blocking;
use crate::sync::RwLock;

/// One placement of blocks on the nodes of a group. Its answers never change: a new membership is a new value.
pub trait Placement: Send + Sync {
    /// Whether a block of the object at `address` belongs only to other nodes. It is asked for each block that is
    /// cached, so it must be quick, and must not wait.
    fn is_foreign(&self, address: &str, key: CacheKey, index: BlockIndex) -> bool;

    /// The same, in any mount, for two placements that give the same answers.
    fn fingerprint(&self) -> [u8; 32];
}

/// Follows the group's placement, and takes foreign blocks out of files. Outside a group no block is foreign.
pub struct Ownership {
    entries: Arc<Entries>,
    is_in_group: bool,
    /// `None` outside a group, and until the node has joined.
    placement: RwLock<Option<Arc<dyn Placement>>>,
}

impl Ownership {
    pub fn new(entries: Arc<Entries>, is_in_group: bool) -> Arc<Self> {
        Arc::new(Self { entries, is_in_group, placement: RwLock::default() })
    }

    pub fn is_foreign(&self, address: &str, key: CacheKey, index: BlockIndex) -> bool {
        self.placement.read().as_ref().is_some_and(|placement| placement.is_foreign(address, key, index))
    }

    pub fn set_placement(&self, placement: Arc<dyn Placement>) {
        *self.placement.write() = Some(placement);
    }

    /// Whether any of these blocks is foreign. `None` while the node has not yet joined its group.
    pub fn any_foreign(&self, name: EntryName<'_>, mut blocks: impl Iterator<Item = BlockIndex>) -> Option<bool> {
        let Some(placement) = self.placement.read().clone() else { return (!self.is_in_group).then_some(false) };
        Some(blocks.any(|index| placement.is_foreign(name.address, name.key, index)))
    }

    /// Nothing is moved or removed: blocks that have changed hands only become the first to be evicted.
    pub fn apply_placement(&self, io: &Blocking, file: &CachedFile) {
        if !self.is_in_group && !file.account().has_foreign_blocks {
            return;
        }
        // Otherwise a block that is being written could set the flag between the look at the blocks and the change.
        let _layout = file.layout.exclusive(io);
        let blocks = file.state().counted_blocks();
        if let Some(has_foreign_blocks) = self.any_foreign(file.name(), blocks.into_iter()) {
            self.entries.update(file, |account| account.has_foreign_blocks = has_foreign_blocks);
        }
    }

    /// Takes the foreign blocks out of a file, unless somebody else comes to guard it. False if it has no block that
    /// this node owns, and so should be removed whole.
    pub fn trim(&self, io: &Blocking, guard: &EvictionGuard) -> bool {
        let key = guard.key();
        let file = guard.file();
        let Some(contents) = file.state().contents() else { return false };
        let location = contents.location;
        let (foreign, owned): (Vec<_>, Vec<_>) =
            contents.blocks.iter().partition(|index| self.is_foreign(&file.address, key, **index));
        if owned.is_empty() {
            return false;
        }

        // A reader who comes from now on finds only the owned blocks, and waits for `layout` to open the file.
        let _layout = file.layout.exclusive(io);
        let mut state = file.state();
        let is_alone = file.account().guards == 1;
        if !is_alone || state.contents() != Some(contents) {
            return true;
        }
        self.entries.update(file, |account| account.has_foreign_blocks = false);
        if foreign.is_empty() {
            return true;
        }
        let closables = state.clear();
        state.set_location(location);
        for index in &owned {
            state.set_block(*index, BlockState::Unchecked);
        }
        drop(state);
        // The kernel's registration would keep the lease below from being granted.
        drop(closables);

        let is_trimmed = self.entries.index.writer(io).remove_blocks(file, &foreign).is_ok()
            && (self.entries.disks.punch_holes(io, location, &foreign).is_ok()
                || self.replace_with_copy(io, location, &owned).is_ok());
        if is_trimmed {
            let kept_bytes = footprint_of_blocks(&owned, file.size);
            self.entries.shrink(file, |account| account.bytes.saturating_sub(kept_bytes + account.reserved_ahead));
            let _ = self.entries.index.writer(io).save([file]);
        }
        true
    }

    /// Puts a new file of just these blocks in the old one's place.
    fn replace_with_copy(&self, io: &Blocking, location: FileLocation, blocks: &[BlockIndex]) -> io::Result<()> {
        let disks = &self.entries.disks;
        let copy = disks.new_location(location.disk);
        let replaced = disks.copy_blocks(io, location, copy, blocks).and_then(|()| disks.rename(io, copy, location));
        if replaced.is_err() {
            disks.remove(io, copy);
        }
        replaced
    }
}
