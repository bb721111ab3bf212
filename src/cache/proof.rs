//! What a cached file's blocks must hash to, and checking them on request.

use std::path::PathBuf;
use std::sync::Arc;

use super::block::{BlockIndex, Digest, block_count};
use super::entry::EntryHandle;
use super::file::{BlockState, Location};
use super::index::{DIGESTS, digest_key, file_key};
use crate::catalog;
use crate::runtime::Blocking;
use crate::store::ObjectVersion;

/// From an object's address and version: the digest that a snapshot demands of a block, if it has the object.
pub type Demands = Arc<dyn Fn(&str, &ObjectVersion, BlockIndex) -> catalog::Result<Option<Digest>> + Send + Sync>;

impl EntryHandle {
    pub fn expected_digest(&self, index: BlockIndex) -> catalog::Result<Option<Digest>> {
        self.claim.cache.demands.get().map_or(Ok(None), |demands| demands(&self.address, &self.version, index))
    }

    fn recorded_digest(&self, location: Location, index: BlockIndex) -> Option<Digest> {
        self.claim.cache.index.get(Blocking::assumed(), &DIGESTS, &digest_key(location.id, index)).ok()?
    }

    /// A snapshot's word goes before what was recorded when the block arrived.
    pub(super) fn digest_at(&self, location: Location, index: BlockIndex) -> Option<Digest> {
        self.expected_digest(index).ok()?.or_else(|| self.recorded_digest(location, index))
    }

    /// Of a block that is cached.
    pub fn digest(&self, index: BlockIndex) -> Option<Digest> {
        let location = self.state().location?;
        self.digest_at(location, index).filter(|_| self.has(index))
    }

    /// The digests of a complete file.
    pub fn digests(&self) -> Option<Vec<Digest>> {
        let (location, blocks) = (self.state().location?, block_count(self.size()));
        if blocks == 1 {
            return Some(vec![self.recorded_digest(location, BlockIndex(0))?]);
        }
        let rows = self.claim.cache.index.rows(Blocking::assumed(), &DIGESTS, &file_key(location.id)).ok()?;
        (rows.len() as u64 == blocks).then(|| rows.into_iter().map(|(_, digest)| digest).collect())
    }

    /// The blocks that are cached, and those that were until they were found damaged.
    pub fn blocks_with_digests(&self) -> Vec<BlockIndex> {
        let Some((location, known)) =
            Some(self.state()).and_then(|state| Some((state.location?, state.known_blocks())))
        else {
            return Vec::new();
        };
        let is_vouched = |&(index, state): &(BlockIndex, BlockState)| {
            state > BlockState::Charged || self.recorded_digest(location, index).is_some()
        };
        known.into_iter().filter(is_vouched).map(|(index, _)| index).collect()
    }

    /// Drops all of it at once, however many have it open.
    pub fn discard(&self) {
        self.claim.cache.stats.damaged_blocks.add(self.state().present_blocks());
        self.claim.cache.empty(self.key(), &self.claim.file, |_| true);
    }

    pub fn path(&self) -> Option<PathBuf> {
        let location = self.state().location?;
        Some(self.claim.cache.path_of(location))
    }
}
