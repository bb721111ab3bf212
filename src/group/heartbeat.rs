//! Heartbeats: how nodes notice who is down, and gossip about whom they reach.
//!
//! Each node sends a heartbeat to each of its peers. A heartbeat carries a hash of the members that its sender
//! reaches, and if the receiver's own hash differs, the reply lists members.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::invalidations;
use super::membership::{Evidence, Learned, Membership, Peer};
use super::service::{ServiceError, ServiceResult};
use super::transport::{DeclineReason, Dialer, PeerClient, PeerError, UnreachableReason};
use super::wire::{Heartbeat, Member, NodeId};
use crate::clock::Instant;
use crate::runtime::Tasks;

const MIN_INTERVAL: Duration = Duration::from_millis(500);
/// In a large group the interval grows instead. A failed call still reveals a loss at once.
const MAX_HEARTBEATS_PER_SECOND: u32 = 200;
/// Keep-alives could prolong a heartbeat for ever, so it is given this many peer timeouts in all.
const TIMEOUTS_PER_HEARTBEAT: u32 = 4;
/// This many are sure to fit in a message. Another heartbeat brings others.
const MAX_GOSSIP_MEMBERS: usize = 512;

/// Sends and answers heartbeats, and passes what they show to the `Membership`.
///
/// Invariant: every peer has one task that sends it heartbeats until it is forgotten. That holds because every record
/// reaches the membership through `learn` here.
pub struct Heartbeats {
    membership: Arc<Membership>,
    dialer: Arc<Dialer>,
    tasks: Tasks,
}

impl Heartbeats {
    pub fn new(membership: Arc<Membership>, dialer: Arc<Dialer>, tasks: Tasks) -> Arc<Self> {
        Arc::new(Self { membership, dialer, tasks })
    }

    /// Starts on the members that an earlier run of this node knew.
    pub async fn start_with_stored_members(self: &Arc<Self>) {
        for member in self.membership.stored_members().await {
            self.learn(member, Evidence::Stored);
        }
    }

    /// Sends one heartbeat to an address where there may be a member. Returns who answered.
    pub async fn send_to_address(self: &Arc<Self>, address: String) -> Result<NodeId, PeerError> {
        self.send(&self.dialer.client(address)).await
    }

    /// Sends one heartbeat to each of the peers now, and waits for the outcomes.
    pub async fn send_to_peers(self: &Arc<Self>, peers: &[Arc<Peer>]) {
        join_all(peers.iter().map(|peer| self.send_to_peer(peer))).await;
    }

    pub async fn answer(self: &Arc<Self>, heartbeat: Heartbeat, from: IpAddr) -> ServiceResult<Heartbeat> {
        let mut member = heartbeat.member;
        let me = self.membership.me();
        if member.id == me.id && member.started != me.started {
            let reason = "both nodes have one id, since a cache folder was copied: empty one of the two";
            return Err(ServiceError::Invalid(reason.into()));
        }
        member.fill_in_address(from);
        if self.learn(member, Evidence::Called) {
            self.membership.save().await;
        }
        let mut reply = self.own_heartbeat();
        if reply.membership_hash != heartbeat.membership_hash {
            let members = self.membership.reachable_peers().into_iter().map(|peer| peer.member());
            reply.gossip = fastrand::choose_multiple(members, MAX_GOSSIP_MEMBERS);
        }
        Ok(reply)
    }

    fn own_heartbeat(&self) -> Heartbeat {
        let mut membership_hash = self.membership.own_id().as_u64();
        for peer in self.membership.reachable_peers() {
            membership_hash ^= peer.id().as_u64();
        }
        Heartbeat { member: self.membership.me(), membership_hash, gossip: Vec::new() }
    }

    /// Returns whether there is something to save. Only then does a heartbeat wait for the journal's disk.
    fn learn(self: &Arc<Self>, member: Member, evidence: Evidence) -> bool {
        match self.membership.learn(member, evidence) {
            Learned::Nothing => false,
            Learned::Change => true,
            Learned::NewPeer(peer) => {
                self.tasks.spawn(self.clone().monitor(peer));
                true
            }
        }
    }

    async fn monitor(self: Arc<Self>, peer: Arc<Peer>) {
        while !peer.is_forgotten() {
            self.send_to_peer(&peer).await;
            invalidations::send_missed(&peer).await;
            peer.client().close_expired_connections();
            let _ = timeout(interval(self.membership.peer_count()), peer.heartbeat_requested()).await;
        }
    }

    async fn send_to_peer(self: &Arc<Self>, peer: &Peer) {
        let client = peer.client();
        let started = Instant::now();
        let reason = match self.send(&client).await {
            Ok(id) if id == peer.id() => {
                peer.record_latency(started.elapsed());
                return;
            }
            Ok(_) => UnreachableReason::AnotherNode,
            Err(PeerError::Unreachable(reason)) => reason,
            Err(PeerError::Declined(reason)) => UnreachableReason::HeartbeatDeclined(reason),
            // Only a download of blocks fails in these ways.
            Err(PeerError::Stalled | PeerError::Damaged) => return,
        };
        // The peer may have come back under another address meanwhile, and then this failure says nothing about it.
        if Arc::ptr_eq(&client, &peer.client()) {
            peer.record_failure(&reason.into());
        }
    }

    async fn send(self: &Arc<Self>, client: &Arc<PeerClient>) -> Result<NodeId, PeerError> {
        let limit = TIMEOUTS_PER_HEARTBEAT * self.dialer.timeout();
        let Ok(reply) = timeout(limit, client.call(self.own_heartbeat())).await else {
            return Err(DeclineReason::NotAnswering.into());
        };
        let Heartbeat { mut member, gossip, .. } = reply?;
        if let Ok(address) = client.address().parse::<SocketAddr>() {
            member.fill_in_address(address.ip());
        }
        let id = member.id;
        let mut has_changed = self.learn(member, Evidence::Answered);
        for other in gossip {
            has_changed |= self.learn(other, Evidence::Gossip);
        }
        if has_changed {
            self.membership.save().await;
        }
        Ok(id)
    }
}

/// The time between two heartbeats to one peer.
fn interval(peer_count: usize) -> Duration {
    MIN_INTERVAL.max(Duration::from_secs(peer_count as u64) / MAX_HEARTBEATS_PER_SECOND)
}
