//! Getting blocks from a peer. Each is checked against the digest that it got on leaving the store.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::membership::{Membership, Peer};
use super::stats::GroupStats;
use super::transport::{DeclineReason, PeerError, ReplyStream, UnreachableReason};
use super::view::View;
use super::wire::{
    BLOCK_TAG, CallEnvelope, Effort, GetBlocks, KEEP_ALIVE, NodeId, PeerCall, REFERRAL_TAG, Recheck, Replicate,
    StripeRange,
};
use crate::cache::{Block, BlockIndex, CacheKey, Digest};
use crate::clock::Instant;
use crate::runtime::Tasks;

/// How long one block may take to come from a peer that sends keep-alives. Then the reader goes to the store itself.
const BLOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for a relay. Then the reader goes back to the owner.
const RELAY_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PENDING_HINTS: usize = 256;

/// Starts downloads from peers, and sends them hints about blocks. A hint is a call that nobody waits for, and that
/// is dropped if too many are under way.
pub struct PeerBlocks {
    membership: Arc<Membership>,
    stats: Arc<GroupStats>,
    pending_hints: Arc<Semaphore>,
    tasks: Tasks,
}

impl PeerBlocks {
    pub fn new(membership: Arc<Membership>, stats: Arc<GroupStats>, tasks: Tasks) -> Arc<Self> {
        Arc::new(Self { membership, stats, pending_hints: Arc::new(Semaphore::new(MAX_PENDING_HINTS)), tasks })
    }

    /// Nothing is sent until the first block is asked for.
    pub fn download(self: &Arc<Self>, peer: Arc<Peer>, range: StripeRange, effort: Effort) -> PeerDownload {
        let call = GetBlocks { range, effort, relays: effort.may_fetch() };
        PeerDownload { blocks: self.clone(), call, owner: peer, relay: None, reply: None }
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

/// What comes next in a reply.
enum Frame {
    Block(Block),
    Referral(NodeId),
}

/// Blocks from one owner, or from the relay that it names. It must not be used again after its last block or after an
/// error.
pub struct PeerDownload {
    blocks: Arc<PeerBlocks>,
    /// The call to the owner. Its range has only the blocks that have not arrived yet.
    call: GetBlocks,
    owner: Arc<Peer>,
    relay: Option<Arc<Peer>>,
    reply: Option<ReplyStream>,
}

impl PeerDownload {
    /// Returns the next block, checked. A failure is recorded against the peer.
    pub async fn next(&mut self) -> Result<Block, PeerError> {
        debug_assert!(!self.call.range.blocks.is_empty());
        loop {
            let is_relayed = self.relay.is_some();
            match self.next_frame().await {
                Ok(Frame::Block(block)) => {
                    self.blocks.stats.received_bytes.add(block.bytes().len() as u64);
                    self.call.range.blocks.start += 1;
                    return Ok(block);
                }
                Ok(Frame::Referral(id)) => {
                    self.call.relays = false;
                    self.relay = self.blocks.membership.peer(id).filter(|it| it.is_reachable() && !it.is_bypassed());
                }
                // The owner sends what the relay has not.
                Err(_) if is_relayed => self.relay = None,
                Err(error) => return Err(error),
            }
            self.reply = None;
        }
    }

    async fn next_frame(&mut self) -> Result<Frame, PeerError> {
        let (peer, effort, limit) = match &self.relay {
            Some(relay) => (relay.clone(), Effort::Relay, RELAY_TIMEOUT),
            None => (self.owner.clone(), self.call.effort, BLOCK_TIMEOUT),
        };
        let outcome = match tokio::time::timeout(limit, self.receive(&peer, effort)).await {
            Ok(outcome) => outcome,
            Err(_) if effort == Effort::Urgent => Err(PeerError::Stalled),
            // A healthy peer may keep other work waiting behind its own readers.
            Err(_) => Err(DeclineReason::Busy.into()),
        };
        outcome.inspect_err(|error| self.record_failure(peer, effort, error))
    }

    fn record_failure(&self, peer: Arc<Peer>, effort: Effort, error: &PeerError) {
        peer.record_failure(error);
        if matches!(error, PeerError::Damaged) {
            self.blocks.stats.damaged_blocks.add(1);
            let index = self.call.range.blocks.start;
            self.blocks.send_hint(peer, Recheck(StripeRange { blocks: index..index + 1, ..self.call.range.clone() }));
        } else if effort.may_fetch() {
            self.blocks.stats.failed_fetches.add(1);
        }
    }

    async fn receive(&mut self, peer: &Peer, effort: Effort) -> Result<Frame, PeerError> {
        let GetBlocks { range, relays, .. } = &self.call;
        let (mut reply, may_refer) = match self.reply.take() {
            Some(reply) => (reply, false),
            None => (request_blocks(peer, GetBlocks { range: range.clone(), effort, relays: *relays }).await?, *relays),
        };
        match next_tag(&mut reply).await? {
            BLOCK_TAG => {}
            REFERRAL_TAG if may_refer => return Ok(Frame::Referral(NodeId(read_array(&mut reply).await?))),
            _ => return Err(UnreachableReason::MalformedFrame.into()),
        }
        let index = BlockIndex(range.blocks.start);
        let digest = Digest(read_array(&mut reply).await?);
        let bytes = reply.read_exact(index.len_in(range.version.size)).await?;
        if index.0 + 1 == range.blocks.end {
            // A connection is reused only when its reply has been seen to end.
            let _ = reply.has_more().await;
        }
        self.reply = Some(reply);
        Block::check(index, bytes, range.version.size, digest).map(Frame::Block).ok_or(PeerError::Damaged)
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

/// Reads past any keep-alives.
async fn next_tag(reply: &mut ReplyStream) -> Result<u8, PeerError> {
    loop {
        match reply.read_byte().await? {
            Some(KEEP_ALIVE) => {}
            Some(tag) => return Ok(tag),
            None => return Err(DeclineReason::NoBlock.into()),
        }
    }
}

async fn read_array<const N: usize>(reply: &mut ReplyStream) -> Result<[u8; N], PeerError> {
    let bytes = reply.read_exact(N).await?;
    Ok(std::array::from_fn(|position| bytes[position]))
}
