//! Even shares of the uplink for the users who have something to send: start-time fair queueing, by bytes.

use std::collections::BTreeMap;

/// A request costs at least this, since a small one takes a connection and a round trip too.
const LEAST_COST: u64 = 64 << 10;

#[derive(Clone, Default)]
pub struct Shares {
    /// The tag of the request that was served last. A user who has been idle starts from here, and so saves up nothing.
    clock: u64,
    /// The tag of each user's next request, if that is past the clock.
    ahead: BTreeMap<u32, u64>,
}

impl Shares {
    /// The tag of a user's next request. Requests are served in the order of their tags.
    pub fn take_tag(&mut self, user: u32, bytes: u64) -> u64 {
        let next = self.ahead.entry(user).or_insert(self.clock);
        std::mem::replace(next, *next + bytes.max(LEAST_COST))
    }

    pub fn record_served(&mut self, user: u32, bytes: u64) {
        let clock = self.take_tag(user, bytes);
        self.clock = clock;
        self.ahead.retain(|_, next| *next > clock);
    }
}
