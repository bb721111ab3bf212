//! This node's vote in the election of the lock server.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::grants::Grants;
use super::{LEASE, MANDATE, MARGIN};
use crate::clock::Instant;
use crate::group::membership::Membership;
use crate::group::wire::{Ballot, NodeId, RequestVote, Resign, Vote};
use crate::sync::Mutex;

#[derive(Clone, Copy)]
struct Promise {
    ballot: Ballot,
    until: Instant,
}

struct VoterState {
    /// It stays after it has run out, unless its server resigns.
    promise: Option<Promise>,
    /// The last server before that which did not resign, and when the leases of all such servers end.
    earlier_server: Option<NodeId>,
    earlier_leases_end: Instant,
}

/// Lock order: its state, and then the grants or the membership.
pub struct Voter {
    state: Mutex<VoterState>,
    membership: Arc<Membership>,
    grants: Arc<Mutex<Grants>>,
}

impl Voter {
    pub fn new(membership: Arc<Membership>, grants: Arc<Mutex<Grants>>) -> Self {
        // An earlier run of this node may have made a promise a moment ago.
        let earlier_leases_end = Instant::now() + MANDATE + LEASE + MARGIN;
        let state = VoterState { promise: None, earlier_server: None, earlier_leases_end };
        Self { state: Mutex::new(state), membership, grants }
    }

    /// A server stops serving before it says that it is leaving.
    fn is_binding(&self, promise: &Promise) -> bool {
        promise.until > Instant::now() && !self.membership.has_left(promise.ballot.server)
    }

    /// The node that this one has promised its vote to.
    pub fn server(&self) -> Option<NodeId> {
        let promise = self.state.lock().promise;
        promise.filter(|promise| self.is_binding(promise)).map(|promise| promise.ballot.server)
    }

    pub fn vote(&self, RequestVote(ballot): RequestVote) -> Vote {
        let mut state = self.state.lock();
        let is_renewal = state.promise.is_some_and(|promise| promise.ballot == ballot);
        if let Some(earlier) = state.promise.filter(|_| !is_renewal) {
            // A node gives up one ballot before it begins the next.
            if earlier.ballot.server != ballot.server && self.is_binding(&earlier) {
                return Vote::PromisedTo(earlier.ballot.server);
            }
            state.earlier_server = Some(earlier.ballot.server);
            state.earlier_leases_end = state.earlier_leases_end.max(earlier.until + LEASE);
        }
        let now = Instant::now();
        state.promise = Some(Promise { ballot, until: now + MANDATE + MARGIN });

        // The candidate may never have met the earlier server, or a member that is absent now.
        let mut possible_holders = BTreeSet::from_iter(state.earlier_server.filter(|_| now < state.earlier_leases_end));
        possible_holders.extend(self.membership.absent_members());
        let mut grants = self.grants.lock();
        if grants.is_in_use() {
            possible_holders.insert(self.membership.own_id());
            if !is_renewal {
                grants.record_new_server();
            }
        }
        Vote::Promised { possible_holders, earlier_leases_last: state.earlier_leases_end.duration_since(now) }
    }

    pub fn release(&self, Resign(ballot): Resign) {
        self.state.lock().promise.take_if(|promise| promise.ballot == ballot);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::sleep;

    use super::*;
    use crate::group::testing::{journal, membership};

    fn ballot(server: u64) -> Ballot {
        Ballot { server: NodeId::from_u64(server), number: 1 }
    }

    async fn voter() -> Voter {
        let voter = Voter::new(membership(journal()), Arc::default());
        sleep(2 * LEASE).await;
        voter
    }

    #[tokio::test(start_paused = true)]
    async fn a_promise_holds_for_a_mandate_and_the_next_server_hears_how_long_its_leases_may_last() {
        let voter = voter().await;
        voter.vote(RequestVote(ballot(1)));
        sleep(MANDATE).await;
        assert_eq!(voter.vote(RequestVote(ballot(2))), Vote::PromisedTo(ballot(1).server));
        sleep(MARGIN).await;
        let expected = Vote::Promised { possible_holders: [ballot(1).server].into(), earlier_leases_last: LEASE };
        assert_eq!(voter.vote(RequestVote(ballot(2))), expected);
    }

    #[tokio::test(start_paused = true)]
    async fn nobody_waits_for_a_server_that_has_resigned() {
        let voter = voter().await;
        voter.vote(RequestVote(ballot(1)));
        voter.release(Resign(Ballot { number: 0, ..ballot(1) }));
        assert_eq!(voter.server(), Some(ballot(1).server));
        voter.release(Resign(ballot(1)));
        let expected = Vote::Promised { possible_holders: [].into(), earlier_leases_last: Duration::ZERO };
        assert_eq!(voter.vote(RequestVote(ballot(2))), expected);
    }
}
