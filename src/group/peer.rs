//! Another member, and how it has been doing.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

use super::client::{Link, PeerError, Result};
use super::wire::{Call, Member, NodeId, Stage};
use crate::clock::Instant;
use crate::counter::Counter;

const BYPASSED_FOR: Duration = Duration::from_secs(60);

pub struct PeerState {
    pub member: Member,
    pub link: Arc<Link>,
    /// Why it cannot be reached.
    pub trouble: Option<String>,
    pub last_seen: Instant,
    /// Something has shown it alive since this node started.
    pub is_vouched_for: bool,
    /// When it last sent a damaged block, or only heartbeats for too long.
    pub failed_at: Option<Instant>,
    /// A moving average of the time to the first byte of an answer.
    pub latency: Option<Duration>,
    /// Addresses that changed here while it could not be told.
    pub missed: HashSet<String>,
}

pub struct Peer {
    pub id: NodeId,
    state: Mutex<PeerState>,
    pub damaged_blocks: Counter,
    /// Its part of the memory for blocks on their way out, so that it cannot take all by not reading.
    pub(super) sending: Arc<Semaphore>,
    pub(super) greet_now: Notify,
    /// Told when it stops being reachable.
    pub(super) lost: Notify,
    pub(super) forgotten: CancellationToken,
}

impl Peer {
    pub(super) fn new(member: Member, link: Arc<Link>, sending: usize) -> Arc<Self> {
        let (id, trouble) = (member.id, Some("it has not answered yet".into()));
        let (is_vouched_for, failed_at, latency, missed) = Default::default();
        let state =
            PeerState { member, link, trouble, last_seen: Instant::now(), is_vouched_for, failed_at, latency, missed };
        let (damaged_blocks, greet_now, lost, forgotten) = Default::default();
        let sending = Arc::new(Semaphore::new(sending));
        Arc::new(Self { id, state: Mutex::new(state), damaged_blocks, sending, greet_now, lost, forgotten })
    }

    pub fn state(&self) -> MutexGuard<'_, PeerState> {
        self.state.lock()
    }

    pub fn address(&self) -> String {
        self.state().member.address.clone()
    }

    pub fn is_reachable(&self) -> bool {
        self.state().trouble.is_none()
    }

    pub fn is_bypassed(&self) -> bool {
        self.state().failed_at.is_some_and(|at| at.elapsed() < BYPASSED_FOR)
    }

    /// Whether it may hold writes in or around `tree` that the store lacks.
    pub fn may_have_writes(&self, tree: &str) -> bool {
        let member = &self.state().member;
        let overlaps = |root: &str| root.starts_with(tree) || tree.starts_with(root);
        let writes = member.roots.iter().any(|root| root.writable && overlaps(&root.address));
        writes && member.stage != Stage::Left && !self.forgotten.is_cancelled()
    }

    pub(super) fn link(&self) -> Arc<Link> {
        self.state().link.clone()
    }

    pub(super) fn record_latency(&self, taken: Duration) {
        let latency = &mut self.state().latency;
        *latency = Some(latency.map_or(taken, |usual| (usual * 7 + taken) / 8));
    }

    pub(super) fn record_failure(&self, error: &PeerError) {
        let mut state = self.state();
        match error {
            PeerError::Declined(_) => {}
            PeerError::Stuck => {
                tracing::warn!(node = state.member.address, "a peer is stuck; bypassing it for a minute");
                state.failed_at = Some(Instant::now());
            }
            PeerError::Damaged => {
                tracing::warn!(node = state.member.address, "a peer sent a damaged block; bypassing it for a minute");
                state.failed_at = Some(Instant::now());
                self.damaged_blocks.add(1);
            }
            PeerError::Unreachable(_) if state.member.stage != Stage::Serving => {}
            PeerError::Unreachable(reason) => {
                state.link.close_idle(true);
                if state.trouble.replace(reason.clone()).is_none() {
                    tracing::warn!(node = state.member.address, reason, "a peer cannot be reached");
                    self.lost.notify_waiters();
                    // It may be this node that stood still.
                    self.greet_now.notify_one();
                }
            }
        }
    }

    /// It fails at once if the peer is known to be down, and otherwise lasts while heartbeats come.
    pub async fn ask<T: DeserializeOwned>(&self, call: &Call) -> Result<T> {
        if let Some(reason) = self.state().trouble.clone() {
            return Err(PeerError::Unreachable(reason));
        }
        self.link().ask(call).await.inspect_err(|error| self.record_failure(error))
    }
}
