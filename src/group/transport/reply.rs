//! A reply on its way out: its frames, the keep-alives between them, and the memory that its blocks take.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::cache::Digest;
use crate::group::stats::GroupStats;
use crate::group::wire::{BLOCK_TAG, KEEP_ALIVE, KEEP_ALIVE_INTERVAL, NodeId, REFERRAL_TAG};

const BUDGET_UNIT_BYTES: u64 = 16 << 10;

/// What the task that answers a call hands to the connection.
pub(super) enum ReplyPart {
    KeepAlive,
    Json(Bytes),
    Block { digest: Digest, bytes: Bytes },
    Referral(NodeId),
}

/// Turns the parts of a reply into bytes. It fills each silence with keep-alives, and never puts one inside a block.
pub(super) struct ReplyFrames {
    parts: mpsc::Receiver<ReplyPart>,
    /// The block whose tag and digest were the last frame.
    next_block: Option<Bytes>,
}

impl ReplyFrames {
    pub fn new(parts: mpsc::Receiver<ReplyPart>) -> Self {
        Self { parts, next_block: None }
    }

    /// Returns `None` once every sender has been dropped.
    pub async fn next(&mut self) -> Option<Bytes> {
        if let Some(block) = self.next_block.take() {
            return Some(block);
        }
        let part = match tokio::time::timeout(KEEP_ALIVE_INTERVAL, self.parts.recv()).await {
            Ok(part) => part?,
            Err(_) => ReplyPart::KeepAlive,
        };
        match part {
            ReplyPart::KeepAlive => Some(Bytes::from_static(&[KEEP_ALIVE])),
            ReplyPart::Json(json) => Some(json),
            ReplyPart::Referral(relay) => Some([&[REFERRAL_TAG], &relay.0[..]].concat().into()),
            ReplyPart::Block { digest, bytes } => {
                self.next_block = Some(bytes);
                Some([&[BLOCK_TAG], &digest.0[..]].concat().into())
            }
        }
    }
}

/// A bound on the memory that blocks take until they are written to a socket. Clones share the bound.
#[derive(Clone)]
pub struct SendBudget(Arc<Semaphore>);

impl SendBudget {
    /// `bytes` must be at least one block, or the first full block would wait for ever.
    pub fn new(bytes: u64) -> Self {
        debug_assert!(bytes >= crate::cache::BLOCK_BYTES);
        Self(Arc::new(Semaphore::new((bytes / BUDGET_UNIT_BYTES) as usize)))
    }

    async fn reserve(&self, bytes: usize) -> OwnedSemaphorePermit {
        let units = (bytes as u64).div_ceil(BUDGET_UNIT_BYTES) as u32;
        self.0.clone().acquire_many_owned(units).await.expect("the semaphore is never closed")
    }
}

/// The memory for one block, which is given back when this is dropped.
pub struct SendPermit {
    _permits: Vec<OwnedSemaphorePermit>,
}

/// The connection drops this when it has written the last of the bytes.
struct OutgoingBlock {
    bytes: Bytes,
    _permit: SendPermit,
}

impl AsRef<[u8]> for OutgoingBlock {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Where a `PeerService` puts the blocks that a peer has asked for. Dropping it ends the reply.
///
/// Sending cannot fail, because the task that answers a call is cancelled when the caller hangs up.
pub struct BlockSink {
    parts: mpsc::Sender<ReplyPart>,
    /// The caller's own budget comes before the node's, so that a caller that waits holds nothing that others need.
    budgets: Vec<SendBudget>,
    stats: Arc<GroupStats>,
}

impl BlockSink {
    pub(super) fn new(parts: mpsc::Sender<ReplyPart>, budgets: Vec<SendBudget>, stats: Arc<GroupStats>) -> Self {
        Self { parts, budgets, stats }
    }

    /// Sends a first byte at once, which keeps a wait for the store out of the latency that the caller measures.
    pub async fn record_miss(&self) {
        let _ = self.parts.send(ReplyPart::KeepAlive).await;
    }

    pub(in crate::group) async fn refer_to(self, relay: NodeId) {
        let _ = self.parts.send(ReplyPart::Referral(relay)).await;
    }

    /// Waits for the memory of one block. Call this before reading the block.
    pub async fn reserve(&self, bytes: usize) -> SendPermit {
        let mut permits = Vec::new();
        for budget in &self.budgets {
            permits.push(budget.reserve(bytes).await);
        }
        SendPermit { _permits: permits }
    }

    pub async fn send(&self, bytes: Bytes, digest: Digest, permit: SendPermit) {
        self.stats.sent_bytes.add(bytes.len() as u64);
        let bytes = Bytes::from_owner(OutgoingBlock { bytes: in_transit(bytes), _permit: permit });
        let _ = self.parts.send(ReplyPart::Block { digest, bytes }).await;
    }
}

fn in_transit(bytes: Bytes) -> Bytes {
    fail::fail_point!("peer-damages-blocks", |_| bytes.iter().map(|byte| !byte).collect());
    bytes
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::cache::BLOCK_BYTES;

    fn reply() -> (BlockSink, ReplyFrames) {
        let (parts, receiver) = mpsc::channel(1);
        (BlockSink::new(parts, vec![SendBudget::new(BLOCK_BYTES)], Arc::default()), ReplyFrames::new(receiver))
    }

    #[tokio::test(start_paused = true)]
    async fn a_silence_is_filled_with_keep_alives_and_a_block_is_a_tag_a_digest_and_its_bytes() {
        let (sink, mut frames) = reply();
        assert_eq!(frames.next().await.unwrap(), " ");
        sink.send("block".into(), Digest([b'd'; 32]), sink.reserve(5).await).await;
        assert_eq!(frames.next().await.unwrap(), format!("B{}", "d".repeat(32)));
        assert_eq!(frames.next().await.unwrap(), "block");
        assert_eq!(frames.next().await.unwrap(), " ");
        drop(sink);
        assert_eq!(frames.next().await, None);
    }

    #[tokio::test]
    async fn a_block_holds_its_memory_until_the_connection_drops_it() {
        let (sink, mut frames) = reply();
        let permit = sink.reserve(BLOCK_BYTES as usize).await;
        sink.send("block".into(), Digest([0; 32]), permit).await;
        let _header = frames.next().await;
        let block = frames.next().await;
        assert!(sink.reserve(1).now_or_never().is_none());
        drop(block);
        assert!(sink.reserve(1).now_or_never().is_some());
    }
}
