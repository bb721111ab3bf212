//! Blocks from another node of the group.

use std::sync::Arc;

use super::{BlockSource, FetchBatch};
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
        while let Some(blocks) = batch.next_run() {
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
                batch.commit(block).await;
            }
        }
        Ok(())
    }
}

async fn agrees_with_snapshot(file: &CachedObject, block: &Block) -> bool {
    if !file.entry.may_have_expected_digests() {
        return true;
    }
    let expected = Pool::Cache.run(|io| file.entry.expected_digest(io, block.index())).await;
    expected.is_ok_and(|expected| expected.is_none_or(|expected| expected == block.digest(file.size())))
}
