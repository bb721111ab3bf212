//! In a cache group: telling the blocks that this node owns from foreign ones, which it holds only as copies.

use std::io;
use std::sync::Arc;

use super::block::BlockIndex;
use super::disk::{FileId, FileLocation};
use super::entries::{Entries, EvictionGuard};
use super::file::{BlockState, CacheKey, Contents};
use super::index::FileUpdate;
use super::{FILE_OVERHEAD_BYTES, allocated};
use crate::runtime::Blocking;
use crate::sync::RwLock;

/// One placement of blocks on the nodes of a group. Its answers never change: a new membership is a new value.
pub trait Placement: Send + Sync {
    /// Whether a block of the object at `address` belongs only to other nodes. It is asked for each block that is
    /// cached, so it must be quick, and must not wait.
    fn is_foreign(&self, address: &str, key: CacheKey, index: BlockIndex) -> bool;
}

/// Follows the group's placement, and takes foreign blocks out of files. Outside a group no block is foreign.
pub struct Ownership {
    entries: Arc<Entries>,
    placement: RwLock<Option<Arc<dyn Placement>>>,
}

impl Ownership {
    pub fn new(entries: Arc<Entries>) -> Arc<Self> {
        Arc::new(Self { entries, placement: RwLock::default() })
    }

    pub fn is_foreign(&self, address: &str, key: CacheKey, index: BlockIndex) -> bool {
        self.placement.read().as_ref().is_some_and(|placement| placement.is_foreign(address, key, index))
    }

    /// Nothing is moved or removed: blocks that have changed hands only become the first to be evicted.
    pub fn set_placement(&self, io: &Blocking, placement: Arc<dyn Placement>) {
        *self.placement.write() = Some(placement.clone());
        self.entries.loaded.wait_blocking(io);
        for (_, row) in self.entries.index.rows(io, FileId(0)).flatten() {
            let key = row.key();
            let file = self.entries.accounts().get(key).map(|account| account.file.clone());
            let Some(Contents { blocks, .. }) = file.and_then(|file| file.state().contents()) else { continue };
            let has_foreign_blocks = blocks.into_iter().any(|index| placement.is_foreign(&row.address, key, index));
            self.entries.accounts().update(key, |account| account.has_foreign_blocks = has_foreign_blocks);
        }
    }

    /// Takes the foreign blocks out of a file, unless somebody else comes to guard it. False if it has no block that
    /// this node owns, and so should be removed whole.
    pub fn trim(&self, io: &Blocking, guard: &EvictionGuard) -> bool {
        let key = guard.key();
        let file = guard.file();
        let Some(contents) = file.state().contents() else { return false };
        let location = contents.location;
        let Some(mut row) = self.entries.index.row(io, location.id) else { return false };
        let (foreign, owned): (Vec<_>, Vec<_>) =
            contents.blocks.iter().partition(|index| self.is_foreign(&row.address, key, **index));
        if owned.is_empty() {
            return false;
        }

        // A reader who comes from now on finds only the owned blocks, and waits for `layout` to open the file.
        let _layout = file.layout.exclusive(io);
        let mut state = file.state();
        let is_alone = self.entries.accounts().get(key).is_some_and(|account| account.guards == 1);
        if !is_alone || state.contents() != Some(contents) {
            return true;
        }
        self.entries.accounts().update(key, |account| account.has_foreign_blocks = false);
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

        row.is_complete = false;
        let mut update = FileUpdate::new(location.id);
        update.set_row(&row);
        for index in &foreign {
            update.remove_digest(*index);
        }
        let is_trimmed = self.entries.index.apply(io, &update).is_ok()
            && (self.entries.disks.punch_holes(io, location, &foreign).is_ok()
                || self.replace_with_copy(io, location, &owned).is_ok());
        if is_trimmed {
            let block_bytes: u64 = owned.iter().map(|index| allocated(index.len_in(file.size) as u64)).sum();
            self.shrink_account(key, location, FILE_OVERHEAD_BYTES + block_bytes);
        }
        true
    }

    fn shrink_account(&self, key: CacheKey, location: FileLocation, bytes: u64) {
        let mut accounts = self.entries.accounts();
        let freed = accounts.update(key, |account| {
            let freed = account.bytes.saturating_sub(bytes + account.reserved_ahead);
            account.bytes -= freed;
            freed
        });
        accounts.unreserve(location.disk, freed.unwrap_or(0));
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
