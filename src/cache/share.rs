//! In a cache group: telling the stripes that this node owns from copies of others'.

use std::fs;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::fs::FallocateFlags;

use super::block::{BLOCK_BYTES, BlockIndex, runs_of};
use super::entry::EvictionGuard;
use super::file::{BlockState, CacheKey, FileState, Location};
use super::index::{DIGESTS, FILES, digest_key, file_key};
use super::{Cache, FILE_OVERHEAD_BYTES, allocated};
use crate::catalog::Batch;
use crate::runtime::Blocking;

/// Given an object's address and key, whether one of its blocks belongs to other nodes.
pub type IsForeign = Arc<dyn Fn(&str, CacheKey, BlockIndex) -> bool + Send + Sync>;

impl Cache {
    pub(super) fn is_foreign(&self, address: &str, key: CacheKey, index: BlockIndex) -> bool {
        self.ownership.read().as_ref().is_some_and(|is_foreign| is_foreign(address, key, index))
    }

    /// Nothing is moved or removed: stripes that have changed hands only become the first to go.
    pub fn set_ownership(&self, is_foreign: IsForeign) {
        *self.ownership.write() = Some(is_foreign.clone());
        let _ = self.visit_files(|key, address| {
            let file = self.accounts.lock().slot(key).map(|slot| slot.file.clone());
            if let Some((_, blocks)) = file.and_then(|file| file.state.lock().contents()) {
                let is_copy = blocks.into_iter().any(|index| is_foreign(address, key, index));
                self.accounts.lock().update(key, |slot| slot.is_copy = is_copy);
            }
        });
    }

    /// Frees what a file holds of others' stripes, if it also holds some of this node's.
    pub fn drop_copies(self: &Arc<Self>, key: CacheKey) {
        if self.accounts.lock().slot(key).is_some_and(|slot| slot.is_copy && slot.claims == 0 && !slot.stays()) {
            self.claim_cached(key).map(|claim| self.trim(&claim));
        }
    }

    /// Takes others' stripes out of a file. False if it should go whole instead.
    pub(super) fn trim(&self, claim: &EvictionGuard) -> bool {
        let EvictionGuard { key, file, .. } = claim;
        let Some((location, blocks)) = file.state.lock().contents() else { return false };
        let Ok(Some(mut record)) = self.index.get(Blocking::assumed(), &FILES, &file_key(location.id)) else {
            return false;
        };
        let (foreign, owned): (Vec<_>, Vec<_>) =
            blocks.iter().partition(|&&index| self.is_foreign(&record.address, *key, index));
        if owned.is_empty() {
            return false;
        }
        let (_layout, mut state) = (file.layout.write(), file.state.lock());
        if self.accounts.lock().slot(*key).is_none_or(|slot| slot.claims > 1)
            || state.contents() != Some((location, blocks))
        {
            return true;
        }
        let mut batch = Batch::default();
        record.complete = false;
        batch.put(&FILES, &file_key(location.id), &record);
        foreign.iter().for_each(|&index| {
            batch.delete(&DIGESTS, &digest_key(location.id, index));
        });
        let is_trimmed = !foreign.is_empty() && {
            // This also lets go of the kernel's registration.
            *state = FileState::at(location);
            owned.iter().for_each(|&index| state.set_block(index, BlockState::Unchecked));
            self.index.write(Blocking::assumed(), &batch).is_ok()
                && self.punch(location, &foreign).or_else(|_| self.replace(location, &owned)).is_ok()
        };
        let bytes =
            FILE_OVERHEAD_BYTES + owned.iter().map(|index| allocated(index.len_in(file.size) as u64)).sum::<u64>();
        let mut accounts = self.accounts.lock();
        let freed = accounts.update(*key, |slot| {
            slot.is_copy = false;
            let freed = if is_trimmed { slot.bytes.saturating_sub(bytes + slot.prepaid) } else { 0 };
            slot.bytes -= freed;
            freed
        });
        accounts.disk(location.disk).used -= freed.unwrap_or(0);
        true
    }

    /// A hole would show as zeros in a mapping, which can outlive every handle. The kernel grants a
    /// write lease only while nothing else has the file open or mapped.
    fn punch(&self, location: Location, blocks: &[BlockIndex]) -> io::Result<()> {
        let file = self.disk(location.disk).open(location.id)?;
        // SAFETY: `file` is open, and F_SETLEASE takes an integer. Closing the file ends the lease.
        let is_leased = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) } == 0;
        if !is_leased || file.metadata()?.nlink() > 1 {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        for run in runs_of(blocks) {
            rustix::fs::fallocate(
                &file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                run.start * BLOCK_BYTES,
                (run.end - run.start) * BLOCK_BYTES,
            )?;
        }
        Ok(())
    }

    /// Puts a new file of just these blocks in the old one's place.
    fn replace(&self, location: Location, blocks: &[BlockIndex]) -> io::Result<()> {
        let spare = Location { id: self.new_file_id(), ..location };
        let replaced = self
            .copy_blocks(location, spare, blocks)
            .and_then(|()| fs::rename(self.path_of(spare), self.path_of(location)));
        replaced.inspect_err(|_| self.disk(spare.disk).remove(spare.id))
    }
}
