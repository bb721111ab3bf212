//! A handle on another member, for calling it and for asking how it has been doing.
//!
//! Lock order: a peer's state, and then its client's pool of connections.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::member_state::{Accepted, Evidence, MemberState};
use crate::clock::Instant;
use crate::counter::Counter;
use crate::group::invalidations::MissedInvalidations;
use crate::group::transport::{Dialer, PeerClient, PeerError, SendBudget, UnreachableReason};
use crate::group::wire::{Member, MemberStage, NodeId, PeerCall};
use crate::sync::Mutex;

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
    heartbeat_requested: Notify,
    lost: Notify,
}

impl Peer {
    pub(super) fn new(member: Member, evidence: Evidence, dialer: &Arc<Dialer>, send_budget: SendBudget) -> Arc<Self> {
        let id = member.id;
        let client = dialer.client(member.address.clone());
        let belief = MemberState::new(member, evidence, Instant::now());
        if belief.is_reachable() {
            tracing::info!(node = client.address(), "a peer is up");
        }
        Arc::new(Self {
            id,
            state: Mutex::new(PeerState { belief, client }),
            damaged_blocks: Counter::default(),
            send_budget,
            missed_invalidations: MissedInvalidations::default(),
            heartbeat_requested: Notify::new(),
            lost: Notify::new(),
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
        self.call_encoded(call.into_envelope().encode()).await
    }

    pub(in crate::group) async fn call_encoded<T: DeserializeOwned>(&self, call: Bytes) -> Result<T, PeerError> {
        let unreachable_reason = self.state.lock().belief.unreachable_reason().cloned();
        if let Some(reason) = unreachable_reason {
            return Err(reason.into());
        }
        let outcome = self.client().call_encoded(call).await;
        if let Err(error) = &outcome {
            self.record_failure(error);
        }
        outcome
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

    pub(in crate::group) fn is_forgotten(&self) -> bool {
        self.state.lock().belief.is_forgotten()
    }

    pub(in crate::group) fn record_latency(&self, sample: Duration) {
        self.state.lock().belief.record_latency(sample);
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
                state.client.close_idle_connections();
                if state.belief.record_unreachable(reason.clone()) {
                    tracing::warn!(node, reason = reason.to_string(), "a peer cannot be reached");
                    self.lost.notify_waiters();
                    // It may be this node that stood still, and then the peer is back after one heartbeat.
                    self.request_heartbeat();
                }
            }
        }
    }

    /// Has the next heartbeat to this peer go out without waiting for its interval.
    pub(in crate::group) fn request_heartbeat(&self) {
        self.heartbeat_requested.notify_one();
    }

    pub(in crate::group) async fn heartbeat_requested(&self) {
        self.heartbeat_requested.notified().await;
    }

    /// Returns the next time that a failed call makes the peer unreachable.
    pub(in crate::group) async fn next_loss(&self) {
        self.lost.notified().await;
    }

    pub(super) fn learn(&self, member: Member, evidence: Evidence, dialer: &Arc<Dialer>) -> Option<Accepted> {
        let mut state = self.state.lock();
        let was_reachable = state.belief.is_reachable();
        let accepted = state.belief.learn(member, evidence, Instant::now())?;
        if accepted.needs_new_connections {
            state.client = dialer.client(state.belief.member().address.clone());
        }
        debug_assert_eq!(state.client.address(), state.belief.member().address);
        if !was_reachable && state.belief.is_reachable() {
            tracing::info!(node = state.client.address(), "a peer is up");
        }
        Some(accepted)
    }

    pub(super) fn keeps_stripes(&self, grace: Duration) -> bool {
        self.state.lock().belief.keeps_stripes(grace, Instant::now())
    }

    pub(super) fn assume_no_writes_if_unconfirmed(&self) {
        self.state.lock().belief.assume_no_writes_if_unconfirmed();
    }

    pub(super) fn forget_if_unreachable(&self) -> bool {
        self.state.lock().belief.forget_if_unreachable()
    }
}
