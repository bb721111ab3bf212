//! In a cache group: telling the stripes that this node owns from copies of others'.

use std::fs;
use std::sync::Arc;

use super::block::BlockIndex;
use super::file::{BlockState, CacheKey, FileState, Location};
use super::hold::Claim;
use super::index::{DIGESTS, FILES, digest_key, file_key};
use super::{Cache, FILE_OVERHEAD_BYTES, allocated};
use crate::catalog::Batch;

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

    /// Takes others' stripes out of a file. False if it should go whole instead. The owned stripes are
    /// copied to a new file, because punching holes would show as zeros in a mapping of the old one.
    pub(super) fn trim(&self, claim: &Claim) -> bool {
        let Claim { key, file, .. } = claim;
        let Some((location, blocks)) = file.state.lock().contents() else { return false };
        let Ok(Some(mut record)) = self.index.get(&FILES, &file_key(location.id)) else { return false };
        let (foreign, owned): (Vec<_>, Vec<_>) =
            blocks.iter().partition(|&&index| self.is_foreign(&record.address, *key, index));
        if owned.is_empty() {
            return false;
        }
        if foreign.is_empty() {
            return self.accounts.lock().update(*key, |slot| slot.is_copy = false).is_some();
        }
        let (spare, mut batch) = (Location { id: self.new_file_id(), ..location }, Batch::default());
        record.complete = false;
        batch.put(&FILES, &file_key(location.id), &record);
        for index in foreign {
            batch.delete(&DIGESTS, &digest_key(location.id, index));
        }
        let switch = || {
            let (_layout, mut state) = (file.layout.write(), file.state.lock());
            let mut accounts = self.accounts.lock();
            if accounts.slot(*key).is_none_or(|slot| slot.claims > 1) || state.contents() != Some((location, blocks)) {
                return true;
            }
            *state = FileState::at(location);
            owned.iter().for_each(|&index| state.set_block(index, BlockState::Unchecked));
            let bytes =
                FILE_OVERHEAD_BYTES + owned.iter().map(|index| allocated(index.len_in(file.size) as u64)).sum::<u64>();
            let before = accounts.update(*key, |slot| {
                (slot.is_copy, slot.prepaid) = (false, 0);
                std::mem::replace(&mut slot.bytes, bytes)
            });
            drop(accounts);
            let is_done =
                self.index.write(&batch).is_ok() && fs::rename(self.path_of(spare), self.path_of(location)).is_ok();
            self.accounts.lock().disk(location.disk).used -= before.unwrap_or(bytes) - bytes;
            is_done
        };
        let is_dealt_with = self.copy_blocks(location, spare, &owned).is_ok() && switch();
        self.disk(spare.disk).remove(spare.id);
        is_dealt_with
    }
}
