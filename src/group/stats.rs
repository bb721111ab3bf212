//! Running totals of the traffic with peers.

use crate::counter::Counter;

#[derive(Default)]
pub struct GroupStats {
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
    pub failed_fetches: Counter,
    pub damaged_blocks: Counter,
    /// Connections and calls that this node refused.
    pub refusals: Counter,
    /// Pages of listings that came from a peer instead of the store.
    pub shared_pages: Counter,
}
