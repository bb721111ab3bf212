//! Getting blocks from a peer. Each is checked against the digest that it got on leaving the store.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::membership::Peer;
use super::stats::GroupStats;
use super::transport::{DeclineReason, PeerError, ReplyStream, UnreachableReason};
use super::view::View;
use super::wire::{BLOCK_TAG, CallEnvelope, Effort, GetBlocks, KEEP_ALIVE, PeerCall, Recheck, Replicate, StripeRange};
use crate::cache::{Block, BlockIndex, CacheKey, Digest};
use crate::clock::Instant;
use crate::runtime::Tasks;

/// How long one block may take to come from a peer that sends keep-alives. Then the reader goes to the store itself.
const BLOCK_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PENDING_HINTS: usize = 256;

/// Starts downloads from peers, and sends them hints about blocks. A hint is a call that nobody waits for, and that
/// is dropped if too many are under way.
pub struct PeerBlocks {
    stats: Arc<GroupStats>,
    pending_hints: Arc<Semaphore>,
    tasks: Tasks,
}

impl PeerBlocks {
    pub fn new(stats: Arc<GroupStats>, tasks: Tasks) -> Arc<Self> {
        Arc::new(Self { stats, pending_hints: Arc::new(Semaphore::new(MAX_PENDING_HINTS)), tasks })
    }

    /// Nothing is sent until the first block is asked for.
    pub fn download(self: &Arc<Self>, peer: Arc<Peer>, range: StripeRange, effort: Effort) -> PeerDownload {
        PeerDownload { blocks: self.clone(), peer, remaining: range, effort, reply: None }
    }

    /// Has the other owners of a stripe copy blocks that this node has fetched, if it is the first owner.
    pub fn replicate(&self, view: &View, range: &StripeRange) {
        let key = CacheKey::new(&range.address, &range.version);
        let owners = view.owners(&range.address, key, BlockIndex(range.blocks.start));
        let Some((first, others)) = owners.split_first() else { return };
        if !first.is_this_node() {
            return;
        }
        for owner in others {
            if let Some(peer) = &owner.peer {
                self.send_hint(peer.clone(), Replicate(range.clone()));
            }
        }
    }

    fn send_hint(&self, peer: Arc<Peer>, call: impl PeerCall<Reply = ()> + Send + 'static) {
        let Ok(permit) = self.pending_hints.clone().try_acquire_owned() else { return };
        self.tasks.spawn(async move {
            let _ = peer.call(call).await;
            drop(permit);
        });
    }
}

/// One `GetBlocks` call. It must not be used again after its last block or after an error.
pub struct PeerDownload {
    blocks: Arc<PeerBlocks>,
    peer: Arc<Peer>,
    /// The blocks that have not arrived yet.
    remaining: StripeRange,
    effort: Effort,
    reply: Option<ReplyStream>,
}

impl PeerDownload {
    /// Returns the next block, checked. A failure is recorded against the peer.
    pub async fn next(&mut self) -> Result<Block, PeerError> {
        debug_assert!(!self.remaining.blocks.is_empty());
        let index = BlockIndex(self.remaining.blocks.start);
        let outcome = match tokio::time::timeout(BLOCK_TIMEOUT, self.receive(index)).await {
            Ok(outcome) => outcome,
            Err(_) if self.effort == Effort::Urgent => Err(PeerError::Stalled),
            // A healthy peer may keep other work waiting behind its own readers.
            Err(_) => Err(DeclineReason::Busy.into()),
        };
        match &outcome {
            Ok(block) => self.blocks.stats.received_bytes.add(block.bytes().len() as u64),
            Err(error) => self.record_failure(index, error),
        }
        outcome
    }

    fn record_failure(&self, index: BlockIndex, error: &PeerError) {
        self.peer.record_failure(error);
        if matches!(error, PeerError::Damaged) {
            self.blocks.stats.damaged_blocks.add(1);
            let damaged = StripeRange { blocks: index.0..index.0 + 1, ..self.remaining.clone() };
            self.blocks.send_hint(self.peer.clone(), Recheck(damaged));
        } else if self.effort != Effort::CachedOnly {
            self.blocks.stats.failed_fetches.add(1);
        }
    }

    async fn receive(&mut self, index: BlockIndex) -> Result<Block, PeerError> {
        let mut reply = match self.reply.take() {
            Some(reply) => reply,
            None => {
                request_blocks(&self.peer, GetBlocks { range: self.remaining.clone(), effort: self.effort }).await?
            }
        };
        skip_to_block(&mut reply).await?;
        let object_size = self.remaining.version.size;
        let digest = reply.read_exact(size_of::<Digest>()).await?;
        let digest = Digest(std::array::from_fn(|position| digest[position]));
        let bytes = reply.read_exact(index.len_in(object_size)).await?;
        self.remaining.blocks.start += 1;
        if self.remaining.blocks.is_empty() {
            // A connection is reused only when its reply has been seen to end.
            let _ = reply.has_more().await;
        }
        self.reply = Some(reply);
        Block::check(index, bytes, object_size, digest).ok_or(PeerError::Damaged)
    }
}

/// Returns at the first byte of the reply, and records the wait for it as the peer's latency.
async fn request_blocks(peer: &Peer, call: GetBlocks) -> Result<ReplyStream, PeerError> {
    let started = Instant::now();
    let mut reply = peer.client().send(CallEnvelope::Blocks(call).encode()).await?;
    reply.has_more().await?;
    let latency = started.elapsed();
    peer.record_latency(latency);
    crate::latency::PEER.observe(latency.as_secs_f64());
    Ok(reply)
}

/// Reads past any keep-alives, and past the tag of the next block.
async fn skip_to_block(reply: &mut ReplyStream) -> Result<(), PeerError> {
    loop {
        match reply.read_byte().await? {
            Some(KEEP_ALIVE) => {}
            Some(BLOCK_TAG) => return Ok(()),
            Some(_) => return Err(UnreachableReason::MalformedFrame.into()),
            None => return Err(DeclineReason::NoBlock.into()),
        }
    }
}
