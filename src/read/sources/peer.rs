//! Blocks from another node of the group.

use std::sync::Arc;

use super::{BlockSource, FetchBatch, HELD_BACK_BLOCKS, StoreSource};
use crate::cache::Block;
use crate::group::wire::{Effort, StripeRange};
use crate::group::{DeclineReason, Group, Peer, PeerError, UnreachableReason};
use crate::read::object::CachedObject;
use crate::runtime::Pool;

/// The batch must lie in one stripe.
pub struct PeerSource<'a> {
    pub group: &'a Arc<Group>,
    pub peer: Arc<Peer>,
    pub effort: Effort,
}

impl BlockSource for PeerSource<'_> {
    type Error = PeerError;

    async fn fetch(&self, batch: &mut FetchBatch<'_>) -> Result<(), PeerError> {
        let file = batch.file;
        if !self.peer.is_reachable() || self.peer.is_bypassed() {
            return Err(PeerError::Unreachable(UnreachableReason::Local("it failed while this waited for its permit")));
        }
        let checker = checker_of(file);
        // Whoever fetches next finds the object declared corrupt, and reports that.
        let mismatch = |_| PeerError::Declined(DeclineReason::Local("the object does not match its checksum"));
        while let Some(blocks) = batch.next_run() {
            let mut is_checked = false;
            let range = StripeRange::of(&file.object, blocks.clone());
            let mut download = self.group.download(self.peer.clone(), range, self.effort);
            for _ in blocks {
                let block = download.next().await?;
                if !agrees_with_snapshot(file, &block).await {
                    return Err(PeerError::Declined(DeclineReason::Local("its block is not the snapshot's")));
                }
                if file.fetcher().peers_vouch_for(&file.object) {
                    file.record_right_to_read().await;
                }
                match &checker {
                    Some(checker) => is_checked = checker.commit(batch, block).await.map_err(mismatch)?,
                    None => batch.commit(block).await,
                }
            }
            if let Some(checker) = checker.as_ref().filter(|_| !is_checked) {
                checker.end_run(batch).await.map_err(mismatch)?;
            }
        }
        Ok(())
    }
}

/// No owner has all of a large object, so it is checked by whoever puts its stripes together. That is done only where
/// it takes no request, so that a group still serves while its store is down.
fn checker_of(file: &CachedObject) -> Option<StoreSource> {
    let is_wanted = file.fetcher().settings.checks_store_checksums && file.blocks() > HELD_BACK_BLOCKS;
    (is_wanted && file.object.known_checksum().is_some()).then_some(StoreSource { checks_checksums: true })
}

async fn agrees_with_snapshot(file: &CachedObject, block: &Block) -> bool {
    if !file.entry.may_have_expected_digests() {
        return true;
    }
    let expected = Pool::Cache.run(|io| file.entry.expected_digest(io, block.index())).await;
    expected.is_ok_and(|expected| expected.is_none_or(|expected| expected == block.digest(file.size())))
}
