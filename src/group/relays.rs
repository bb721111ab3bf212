//! Spreading a stripe that many nodes want at once.
//!
//! The owner sends it to the first two callers. It refers each later one to an earlier caller, its *relay*, which has
//! the blocks or is getting them. So the callers form a binary tree, and no node sends a stripe more than twice.

use std::ops::Range;
use std::time::Duration;

use hashlink::LruCache;

use super::wire::{NodeId, STRIPE_BLOCKS, StripeRange};
use crate::cache::{BLOCK_BYTES, CacheKey};
use crate::clock::Instant;
use crate::sync::Mutex;

const CALLERS_PER_SENDER: usize = 2;
/// After this, the earlier callers may have dropped the blocks, and the owner has time for the next.
const BURST_ENDS_AFTER: Duration = Duration::from_secs(5);
const REMEMBERED_STRIPES: usize = 512;
/// For a smaller file, the extra call costs more than it saves.
const SMALLEST_FILE_BYTES: u64 = STRIPE_BLOCKS * BLOCK_BYTES;
/// Enough for every member of the largest group to ask for a stripe in two parts.
const MAX_REQUESTS_PER_STRIPE: usize = 8192;

struct Request {
    caller: NodeId,
    blocks: Range<u64>,
    referrals: usize,
}

/// The requests for one stripe, oldest first.
struct Burst {
    requests: Vec<Request>,
    latest: Instant,
}

pub struct Relays(Mutex<LruCache<(CacheKey, u64), Burst>>);

impl Default for Relays {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(REMEMBERED_STRIPES)))
    }
}

impl Relays {
    /// Records a request, and returns the caller's relay. `None` if this node should send the blocks.
    pub fn choose(&self, caller: NodeId, range: &StripeRange, is_usable: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        if range.version.size < SMALLEST_FILE_BYTES || !range.is_valid() {
            return None;
        }
        let now = Instant::now();
        let stripe = (CacheKey::new(&range.address, &range.version), range.blocks.start / STRIPE_BLOCKS);
        let mut bursts = self.0.lock();
        let current = bursts.remove(&stripe).filter(|burst| now - burst.latest < BURST_ENDS_AFTER);
        let mut requests = current.map(|burst| burst.requests).unwrap_or_default();

        let Range { start, end } = range.blocks;
        // A relay has asked for the blocks before the caller ever did, so no circle of waits can form.
        let is_callers =
            |request: &Request| request.caller == caller && request.blocks.start < end && start < request.blocks.end;
        let earlier = requests.iter_mut().take_while(|request| !is_callers(request));
        let mut covering: Vec<&mut Request> =
            earlier.filter(|it| it.blocks.start <= start && end <= it.blocks.end).collect();
        if covering.len() < CALLERS_PER_SENDER {
            covering.clear();
        }
        let relay = covering.into_iter().find(|it| it.referrals < CALLERS_PER_SENDER && is_usable(it.caller));
        let relay = relay.map(|request| {
            request.referrals += 1;
            request.caller
        });
        if requests.len() < MAX_REQUESTS_PER_STRIPE {
            requests.push(Request { caller, blocks: start..end, referrals: 0 });
        }
        bursts.insert(stripe, Burst { requests, latest: now });
        relay
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::ObjectVersion;

    fn choose(relays: &Relays, caller: u64, blocks: Range<u64>) -> Option<u64> {
        let range = StripeRange { address: "s3:b/model".into(), version: ObjectVersion::new("e", 1 << 30), blocks };
        relays.choose(NodeId::from_u64(caller), &range, |id| id.as_u64() != 99).map(NodeId::as_u64)
    }

    #[tokio::test(start_paused = true)]
    async fn the_callers_of_one_burst_form_a_binary_tree() {
        let relays = Relays::default();
        let chosen: Vec<_> = (0..7).map(|caller| choose(&relays, caller, 0..8)).collect();
        assert_eq!(chosen, [None, None, Some(0), Some(0), Some(1), Some(1), Some(2)]);
        assert_eq!(choose(&relays, 0, 2..3), None, "it would wait for a node that waits for it");
        assert_eq!(choose(&relays, 7, 8..16), None);
        tokio::time::sleep(BURST_ENDS_AFTER).await;
        assert_eq!(choose(&relays, 7, 0..8), None);
    }

    #[test]
    fn a_relay_has_asked_for_every_one_of_the_blocks_and_can_be_reached() {
        let relays = Relays::default();
        for (caller, blocks) in [(0, 0..4), (99, 0..8), (1, 0..8)] {
            assert_eq!(choose(&relays, caller, blocks), None);
        }
        assert_eq!(choose(&relays, 2, 3..5), Some(1));
    }
}
