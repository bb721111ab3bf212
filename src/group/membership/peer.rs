//! A handle on another member, for calling it and for asking how it has been doing.
//!
//! Lock order: a peer's state, and then its client's pool of connections.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;

use super::RESTART_TAKES;
use super::member_state::{Evidence, MemberState};
use crate::clock::{Instant, Timestamp};
use crate::counter::Counter;
use crate::group::invalidations::MissedInvalidations;
use crate::group::transport::{Network, PeerClient, PeerError, SendBudget, UnreachableReason};
use crate::group::view::PlacementNode;
use crate::group::wire::{Member, MemberStage, NodeId, PeerCall};
use crate::sync::Mutex;

/// The peers that are due for a hello. Each is in it at most once.
#[derive(Default)]
pub(super) struct HelloRequests {
    peers: Mutex<VecDeque<Weak<Peer>>>,
    added: Notify,
}

impl HelloRequests {
    fn add(&self, peer: Weak<Peer>) {
        self.peers.lock().push_back(peer);
        self.added.notify_one();
    }

    pub async fn next(&self) -> Arc<Peer> {
        loop {
            let next = self.peers.lock().pop_front();
            match next.map(|peer| peer.upgrade()) {
                Some(Some(peer)) => return peer,
                Some(None) => {}
                None => self.added.notified().await,
            }
        }
    }
}

/// A peer has at most one requested hello under way.
#[derive(Clone, Copy, PartialEq)]
enum HelloState {
    Idle,
    Queued,
    Running,
    /// The one under way may have read this node's record too early.
    RunningAndDueAgain,
}

/// A peer at one moment, for reports.
pub struct PeerStatus {
    pub member: Member,
    pub unreachable_reason: Option<UnreachableReason>,
    /// This is `None` while the peer is unreachable.
    pub latency: Option<Duration>,
    pub damaged_blocks: u64,
}

struct PeerState {
    belief: MemberState,
    client: Arc<PeerClient>,
    hello: HelloState,
    wants_members: bool,
    is_written_off: bool,
}

/// There is one `Peer` for each member, from when it is learned of until it is forgotten.
///
/// Invariant: the client leads to the member's present address, and is replaced whenever the member restarts or moves.
pub struct Peer {
    id: NodeId,
    state: Mutex<PeerState>,
    damaged_blocks: Counter,
    /// The peer's part of the memory for outgoing blocks, so that it cannot take all of it by not reading.
    send_budget: SendBudget,
    missed_invalidations: MissedInvalidations,
    hello_requests: Arc<HelloRequests>,
    lost: Notify,
    this: Weak<Self>,
}

impl Peer {
    pub(super) fn new(
        member: Member,
        evidence: Evidence,
        network: &dyn Network,
        send_budget: SendBudget,
        hello_requests: Arc<HelloRequests>,
    ) -> Arc<Self> {
        let id = member.id;
        let client = PeerClient::new(network, member.address.clone(), Some(id));
        let belief = MemberState::new(member, evidence, Instant::now());
        if belief.is_reachable() {
            tracing::info!(node = client.address(), "a peer is up");
        }
        let state = PeerState { belief, client, hello: HelloState::Idle, wants_members: false, is_written_off: false };
        Arc::new_cyclic(|this| Self {
            id,
            state: Mutex::new(state),
            damaged_blocks: Counter::default(),
            send_budget,
            missed_invalidations: MissedInvalidations::default(),
            hello_requests,
            lost: Notify::new(),
            this: this.clone(),
        })
    }

    pub fn id(&self) -> NodeId {
        self.id
    }

    pub fn member(&self) -> Member {
        self.state.lock().belief.member().clone()
    }

    pub fn address(&self) -> String {
        self.state.lock().belief.member().address.clone()
    }

    pub fn stage(&self) -> MemberStage {
        self.state.lock().belief.member().stage
    }

    pub fn has_left(&self) -> bool {
        self.stage() != MemberStage::Serving
    }

    /// When its present run began.
    pub(in crate::group) fn started(&self) -> Timestamp {
        self.state.lock().belief.member().started
    }

    /// A node of protocol 1 takes no part in intents, locks or kept trees. So it may have unsent files anywhere.
    pub fn speaks_protocol_2(&self) -> bool {
        self.state.lock().belief.member().protocol.is_some()
    }

    /// Whether this node has yet to try to reach it.
    pub(in crate::group) fn is_untried(&self) -> bool {
        self.state.lock().belief.unreachable_reason() == Some(&UnreachableReason::NotAnsweredYet)
    }

    /// For how long its daemon is known not to have been running.
    pub(in crate::group) fn stopped_for(&self) -> Option<Duration> {
        self.state.lock().belief.stopped_for(Instant::now())
    }

    /// Whether another daemon may be just about to take its mount over.
    pub(in crate::group) fn may_be_restarting(&self) -> bool {
        self.state.lock().belief.broken_for(Instant::now()).is_some_and(|time| time < RESTART_TAKES)
    }

    pub fn status(&self) -> PeerStatus {
        let belief = &self.state.lock().belief;
        PeerStatus {
            member: belief.member().clone(),
            unreachable_reason: belief.unreachable_reason().cloned(),
            latency: if belief.is_reachable() { belief.latency() } else { None },
            damaged_blocks: self.damaged_blocks.get(),
        }
    }

    pub fn is_reachable(&self) -> bool {
        self.state.lock().belief.is_reachable()
    }

    /// Reads avoid a peer for a while after it has stalled or has sent a damaged block.
    pub fn is_bypassed(&self) -> bool {
        self.state.lock().belief.is_bypassed(Instant::now())
    }

    /// This fails at once if the peer is known to be unreachable, and otherwise lasts while keep-alives arrive.
    pub async fn call<C: PeerCall>(&self, call: C) -> Result<C::Reply, PeerError> {
        let unreachable_reason = self.state.lock().belief.unreachable_reason().cloned();
        if let Some(reason) = unreachable_reason {
            return Err(reason.into());
        }
        let client = self.client();
        client.call(call).await.inspect_err(|error| self.record_failure_of(&client, error))
    }

    pub(in crate::group) fn client(&self) -> Arc<PeerClient> {
        self.state.lock().client.clone()
    }

    pub(in crate::group) fn send_budget(&self) -> &SendBudget {
        &self.send_budget
    }

    pub(in crate::group) fn missed_invalidations(&self) -> &MissedInvalidations {
        &self.missed_invalidations
    }

    pub(in crate::group) fn may_have_writes(&self, address: &str) -> bool {
        self.state.lock().belief.may_have_writes(address)
    }

    /// Whether it was given up after the grace, unlike one that an operator has released.
    pub(in crate::group) fn is_written_off(&self) -> bool {
        self.state.lock().is_written_off
    }

    pub(in crate::group) fn write_off(&self) {
        self.state.lock().is_written_off = true;
    }

    pub(in crate::group) fn record_latency(&self, sample: Duration) {
        self.state.lock().belief.record_latency(sample);
    }

    /// The peer may have restarted or moved during a call, and then that call's failure says nothing about it.
    pub(in crate::group) fn record_failure_of(&self, client: &Arc<PeerClient>, error: &PeerError) {
        if Arc::ptr_eq(client, &self.client()) {
            self.record_failure(error);
        }
    }

    pub(in crate::group) fn record_failure(&self, error: &PeerError) {
        let mut state = self.state.lock();
        let node = state.client.address().to_owned();
        match error {
            PeerError::Declined(_) => {}
            PeerError::Stalled => {
                tracing::warn!(node, "a peer has stalled; bypassing it for a minute");
                state.belief.bypass(Instant::now());
            }
            PeerError::Damaged => {
                tracing::warn!(node, "a peer sent a damaged block; bypassing it for a minute");
                state.belief.bypass(Instant::now());
                self.damaged_blocks.add(1);
            }
            PeerError::Unreachable(reason) => {
                state.client.disconnect();
                if state.belief.record_unreachable(reason.clone(), Instant::now()) {
                    tracing::warn!(node, reason = reason.to_string(), "a peer cannot be reached");
                    self.lost.notify_waiters();
                    // It may be this node that stood still, and then the peer is back after one hello.
                    self.queue_hello(&mut state);
                }
            }
        }
    }

    /// Has a hello go out to this peer soon.
    pub(in crate::group) fn request_hello(&self) {
        self.queue_hello(&mut self.state.lock());
    }

    /// The same, and the peer is asked whom it reaches.
    pub(in crate::group) fn request_hello_with_members(&self) {
        let mut state = self.state.lock();
        state.wants_members = true;
        self.queue_hello(&mut state);
    }

    fn queue_hello(&self, state: &mut PeerState) {
        match state.hello {
            HelloState::Idle => {
                state.hello = HelloState::Queued;
                self.hello_requests.add(self.this.clone());
            }
            HelloState::Running => state.hello = HelloState::RunningAndDueAgain,
            HelloState::Queued | HelloState::RunningAndDueAgain => {}
        }
    }

    /// Returns whether the hello should ask for members.
    pub(in crate::group) fn begin_requested_hello(&self) -> bool {
        let mut state = self.state.lock();
        state.hello = HelloState::Running;
        std::mem::take(&mut state.wants_members)
    }

    pub(in crate::group) fn end_requested_hello(&self) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.hello, HelloState::Idle) == HelloState::RunningAndDueAgain {
            self.queue_hello(&mut state);
        }
    }

    /// Returns the next time that a failed call makes the peer unreachable.
    pub(in crate::group) async fn next_loss(&self) {
        self.lost.notified().await;
    }

    /// Returns whether its record has changed.
    pub(super) fn learn(&self, member: Member, evidence: Evidence, network: &dyn Network) -> bool {
        let mut state = self.state.lock();
        let was_reachable = state.belief.is_reachable();
        let is_earlier_run = member.started < state.belief.member().started;
        let Some(accepted) = state.belief.learn(member, evidence, Instant::now()) else { return false };
        if accepted.needs_new_connections {
            state.client = PeerClient::new(network, state.belief.member().address.clone(), Some(self.id));
        }
        debug_assert_eq!(state.client.address(), state.belief.member().address);
        let is_reachable = state.belief.is_reachable();
        if !was_reachable && is_reachable {
            tracing::info!(node = state.client.address(), "a peer is up");
        }
        // An earlier run is either a hello that was long on its way, or a clock that was set back.
        let may_be_back = !is_reachable && state.belief.member().stage == MemberStage::Serving;
        if evidence != Evidence::Answered && (may_be_back || is_earlier_run) {
            self.queue_hello(&mut state);
        }
        accepted.has_changed
    }

    pub(super) fn placement_node(self: &Arc<Self>) -> PlacementNode {
        PlacementNode::new(self.state.lock().belief.member(), Some(self.clone()))
    }

    pub(super) fn is_overdue(&self, grace: Duration) -> bool {
        self.state.lock().belief.is_overdue(grace, Instant::now())
    }

    pub(super) fn dismiss_if_unconfirmed(&self) {
        self.state.lock().belief.dismiss_if_unconfirmed();
    }

    pub(super) fn is_dismissed(&self) -> bool {
        self.state.lock().belief.is_dismissed()
    }

    pub(super) fn forget_if_unreachable(&self) -> bool {
        self.state.lock().belief.forget_if_unreachable()
    }
}
