//! Getting blocks from a peer. Each is checked against the digest that it got on leaving the store.

use std::sync::Arc;
use std::time::Duration;

use super::Group;
use super::client::{PeerError, Reply, Result};
use super::peer::Peer;
use super::wire::{BLOCK_TAG, Call, Effort, HEARTBEAT, StripeRange};
use crate::cache::{Block, BlockIndex, CacheKey, Digest};
use crate::clock::Instant;

/// For one block, from a peer that is alive. Then the reader goes to the store itself.
const PATIENCE_WITH_HEARTBEATS: Duration = Duration::from_secs(10);

pub struct PeerDownload {
    group: Arc<Group>,
    peer: Arc<Peer>,
    /// What has not arrived yet.
    piece: StripeRange,
    effort: Effort,
    reply: Option<Reply>,
}

impl PeerDownload {
    pub async fn next(&mut self) -> Result<Block> {
        let is_urgent = self.effort == Effort::Urgent;
        let too_slow = |_| Err(if is_urgent { PeerError::Stuck } else { PeerError::Declined("it is busy".into()) });
        let outcome = tokio::time::timeout(PATIENCE_WITH_HEARTBEATS, self.receive()).await.unwrap_or_else(too_slow);
        match &outcome {
            Err(PeerError::Damaged) => self.report_damage(BlockIndex(self.piece.blocks.start - 1)),
            Err(error) => {
                self.group.stats.failed_fetches.add((self.effort != Effort::CachedOnly).into());
                self.peer.record_failure(error);
            }
            Ok(block) => self.group.stats.received_bytes.add(block.bytes().len() as u64),
        }
        outcome
    }

    fn report_damage(&self, index: BlockIndex) {
        self.group.stats.damaged_blocks.add(1);
        self.peer.record_failure(&PeerError::Damaged);
        self.group
            .hint(self.peer.clone(), Call::Recheck(StripeRange { blocks: index.0..index.0 + 1, ..self.piece.clone() }));
    }

    async fn receive(&mut self) -> Result<Block> {
        let mut reply = match self.reply.take() {
            Some(reply) => reply,
            None => {
                let (started, call) = (Instant::now(), Call::Blocks { piece: self.piece.clone(), effort: self.effort });
                let mut reply = self.peer.link().send(&call).await?;
                reply.has_more().await?;
                self.peer.record_latency(started.elapsed());
                crate::latency::PEER.observe(started.elapsed().as_secs_f64());
                reply
            }
        };
        loop {
            match reply.byte().await? {
                Some(HEARTBEAT) => {}
                Some(BLOCK_TAG) => break,
                Some(_) => return Err(PeerError::Unreachable("it sent a malformed answer".into())),
                None => return Err(PeerError::Declined("it does not have the block".into())),
            }
        }
        let (index, size) = (BlockIndex(self.piece.blocks.start), self.piece.version.size);
        let digest = reply.exactly(size_of::<Digest>()).await?;
        let bytes = reply.exactly(index.len_in(size)).await?;
        self.piece.blocks.start += 1;
        if self.piece.blocks.is_empty() {
            // A connection is reused only when its answer has been seen to end.
            let _ = reply.has_more().await;
        }
        self.reply = Some(reply);
        Block::check(index, bytes, size, Digest(std::array::from_fn(|at| digest[at]))).ok_or(PeerError::Damaged)
    }
}

impl Group {
    pub fn download(self: &Arc<Self>, peer: Arc<Peer>, piece: StripeRange, effort: Effort) -> PeerDownload {
        PeerDownload { group: self.clone(), peer, piece, effort, reply: None }
    }

    /// After a fetch from the store: has the stripe's other owners copy it, if this node is its first.
    pub fn replicate(&self, piece: &StripeRange) {
        let (view, key) = (self.view(), CacheKey::new(&piece.address, &piece.version));
        if let [first, others @ ..] = &view.owners(&piece.address, key, BlockIndex(piece.blocks.start))[..]
            && first.peer.is_none()
        {
            others
                .iter()
                .flat_map(|seat| seat.peer.clone())
                .for_each(|peer| self.hint(peer, Call::Replicate(piece.clone())));
        }
    }

    /// A call that nobody waits for, and that is dropped if too many are under way.
    fn hint(&self, peer: Arc<Peer>, call: Call) {
        if let Ok(slot) = self.hints.clone().try_acquire_owned() {
            tokio::spawn(async move { (peer.ask::<()>(&call).await, slot) });
        }
    }
}
