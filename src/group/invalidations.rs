//! Telling peers what has changed in the store.
//!
//! A folder's coordinator does that for all who have written there, many keys at a time. Only peers of protocol 1 are
//! told by each writer, after each upload.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot};

use super::membership::{Membership, Peer};
use super::wire::{Invalidate, Invalidation, KeyInvalidation};
use crate::clock::Instant;
use crate::sync::Mutex;

/// Past this, a peer that was away learns of a change when its TTL ends.
const MAX_MISSED: usize = 1000;
/// Each of these costs the peer a request to the store.
const MISSED_PER_CALL: usize = 64;
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(5);
const KEYS_PER_CALL: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    PeersWithIntents,
    PeersWithoutIntents,
}

impl Audience {
    fn of(peer: &Peer) -> Self {
        if peer.speaks_protocol_2() { Self::PeersWithIntents } else { Self::PeersWithoutIntents }
    }
}

struct QueuedInvalidations {
    keys: Vec<KeyInvalidation>,
    audience: Audience,
    queued_at: Instant,
    /// Dropping this ends the wait of `announce`.
    _done: oneshot::Sender<()>,
}

/// The queue needs no bound of its own, because whoever has added an entry waits for it.
#[derive(Clone)]
pub struct InvalidationQueue(mpsc::UnboundedSender<QueuedInvalidations>);

/// Sends what is queued, one batch at a time, so that a peer hears of the changes to a key in their order.
pub struct InvalidationSender {
    queue: mpsc::UnboundedReceiver<QueuedInvalidations>,
    membership: Arc<Membership>,
}

pub fn channel(membership: Arc<Membership>) -> (InvalidationQueue, InvalidationSender) {
    let (sender, queue) = mpsc::unbounded_channel();
    (InvalidationQueue(sender), InvalidationSender { queue, membership })
}

impl InvalidationQueue {
    /// Returns once every reachable peer of the audience has applied them, or at once if the sender has been stopped.
    pub async fn announce(&self, keys: Vec<KeyInvalidation>, audience: Audience) {
        let (done, is_done) = oneshot::channel();
        let queued = QueuedInvalidations { keys, audience, queued_at: Instant::now(), _done: done };
        if self.0.send(queued).is_ok() {
            let _ = is_done.await;
        }
    }
}

impl InvalidationSender {
    pub async fn run(mut self) {
        let mut batch = Vec::new();
        while self.queue.recv_many(&mut batch, usize::MAX).await > 0 {
            let batch_for = |audience| {
                let mut keys = Vec::new();
                for queued in batch.iter().filter(|queued| queued.audience == audience) {
                    let waited = queued.queued_at.elapsed();
                    keys.extend(queued.keys.iter().map(|key| KeyInvalidation { age: key.age + waited, ..key.clone() }));
                }
                (audience, keys)
            };
            let batches = &[Audience::PeersWithIntents, Audience::PeersWithoutIntents].map(batch_for);
            let deliver_all = |peer: Arc<Peer>| async move {
                let own = batches.iter().find(|(audience, _)| *audience == Audience::of(&peer));
                for keys in own.map_or(&[][..], |(_, keys)| keys).chunks(KEYS_PER_CALL) {
                    deliver(&peer, keys).await;
                }
            };
            join_all(self.membership.peers().into_iter().map(deliver_all)).await;
            batch.clear();
        }
    }
}

/// The addresses that changed while one peer could not be told, up to `MAX_MISSED` of them.
#[derive(Default)]
pub struct MissedInvalidations(Mutex<BTreeSet<String>>);

impl MissedInvalidations {
    fn record(&self, invalidations: Vec<KeyInvalidation>) {
        let mut addresses = self.0.lock();
        let free = MAX_MISSED.saturating_sub(addresses.len());
        addresses.extend(invalidations.into_iter().take(free).map(|missed| missed.address));
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    fn take_batch(&self) -> Vec<KeyInvalidation> {
        let changed = |address| KeyInvalidation { address, invalidation: Invalidation::Changed, age: Duration::ZERO };
        self.0.lock().extract_if(.., |_| true).take(MISSED_PER_CALL).map(changed).collect()
    }
}

/// Sends a peer some of what it has missed. This follows a hello.
pub async fn send_missed(peer: &Peer) {
    if peer.is_reachable() {
        deliver(peer, &peer.missed_invalidations().take_batch()).await;
    }
}

/// A peer is told only about its own sources. What it does not confirm is kept for `send_missed`.
async fn deliver(peer: &Peer, invalidations: &[KeyInvalidation]) {
    let roots = peer.member().roots;
    let concerns_peer = |key: &&KeyInvalidation| roots.iter().any(|root| root.contains(&key.address));
    let relevant: Vec<KeyInvalidation> = invalidations.iter().filter(concerns_peer).cloned().collect();
    if relevant.is_empty() {
        return;
    }
    let outcome = tokio::time::timeout(DELIVERY_TIMEOUT, peer.call(Invalidate(relevant.clone()))).await;
    if !matches!(outcome, Ok(Ok(()))) {
        peer.missed_invalidations().record(relevant);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::testing::{add_peer, journal, lose, member, membership};
    use crate::runtime::spawn_owned;

    #[tokio::test]
    async fn an_unreachable_peer_delays_nobody_and_is_owed_a_bounded_list_of_its_own_keys() {
        let membership = membership(journal());
        let peer = add_peer(&membership, member(1));
        lose(&peer);
        let (queue, sender) = channel(membership);
        let _sender = spawn_owned(sender.run());
        let announce = async |address: String| {
            let key = KeyInvalidation { address, invalidation: Invalidation::Deleted, age: Duration::ZERO };
            queue.announce(vec![key], Audience::PeersWithoutIntents).await;
        };
        announce("s3:other/key".into()).await;
        assert!(peer.missed_invalidations().take_batch().is_empty());

        for index in 0..MAX_MISSED + 10 {
            announce(format!("s3:bucket/data/{index}")).await;
        }
        let batch = peer.missed_invalidations().take_batch();
        assert_eq!(batch.len(), MISSED_PER_CALL);
        assert!(batch.iter().all(|missed| matches!(missed.invalidation, Invalidation::Changed)));
        assert_eq!(peer.missed_invalidations().0.lock().len(), MAX_MISSED - MISSED_PER_CALL);
    }
}
