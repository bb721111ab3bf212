//! Hellos: how two nodes exchange their records, and how a node finds out whether a peer can be reached.
//!
//! A node greets every member when it joins, when its record changes, and when it leaves. Otherwise it greets only a
//! peer that is in doubt: one that a call, SWIM or etcd has reported, and a few of the unreachable ones in turn. So a
//! quiet group sends no more hellos as it grows. Nodes of protocol 1 expect them all the time, and get them.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::intents::Intents;
use super::invalidations;
use super::membership::{Evidence, Membership, Peer};
use super::service::{ServiceError, ServiceResult};
use super::swim::Swim;
use super::transport::{DeclineReason, PeerClient, PeerError, UnreachableReason};
use super::wire::{Hello, HelloDetails, MAX_MESSAGE_BYTES, Member, NodeId};
use crate::clock::Instant;
use crate::runtime::Tasks;

const INTERVAL: Duration = Duration::from_millis(500);
const UNREACHABLE_PEERS_PER_INTERVAL: usize = 2;
pub const PARALLEL_HELLOS: usize = 256;
/// Keep-alives could prolong a hello for ever, so it is given this many peer timeouts in all.
const TIMEOUTS_PER_HELLO: u32 = 4;
/// A joining node asks for the list of members again until it brings nobody new, but no more often than this.
const MAX_ROUNDS_OF_JOINING: usize = 8;

/// Sends and answers hellos, and passes what they show to the `Membership`, `Swim` and `Intents`.
pub struct Hellos {
    membership: Arc<Membership>,
    swim: Arc<Swim>,
    intents: Arc<Intents>,
    timeout: Duration,
    permits: Semaphore,
    tasks: Tasks,
}

impl Hellos {
    pub fn new(
        membership: Arc<Membership>,
        swim: Arc<Swim>,
        intents: Arc<Intents>,
        timeout: Duration,
        tasks: Tasks,
    ) -> Arc<Self> {
        Arc::new(Self { membership, swim, intents, timeout, permits: Semaphore::new(PARALLEL_HELLOS), tasks })
    }

    /// Greets an address where there may be a member. Returns who answered.
    pub async fn greet_address(&self, address: String) -> Result<NodeId, PeerError> {
        self.send(&self.membership.client(address), false).await
    }

    /// Greets each of the peers now, and waits for the outcomes.
    pub async fn greet_all(&self, peers: Vec<Arc<Peer>>) {
        let greet = |peer: Arc<Peer>| async move { self.greet(&peer, false).await };
        stream::iter(peers).for_each_concurrent(PARALLEL_HELLOS, greet).await;
    }

    /// For a node that has greeted the listed addresses. Returns once it has greeted every member that they lead to.
    pub async fn meet_everybody(&self) {
        for _ in 0..MAX_ROUNDS_OF_JOINING {
            // Nodes that join at the same time ask the same member, so one of them hears of the other.
            if let Some(first) = self.membership.reachable_peers().first() {
                self.greet(first, true).await;
            }
            let mut strangers = self.membership.peers();
            strangers.retain(|peer| peer.is_untried());
            if strangers.is_empty() {
                return;
            }
            self.greet_all(strangers).await;
        }
    }

    /// Sends the hellos that peers have been marked for.
    pub async fn send_requested(self: Arc<Self>) {
        loop {
            let peer = self.membership.next_hello_request().await;
            let hellos = self.clone();
            self.tasks.spawn(async move {
                let _permit = hellos.permits.acquire().await;
                let wants_members = peer.begin_requested_hello();
                hellos.greet(&peer, wants_members).await;
                invalidations::send_missed(&peer).await;
                peer.end_requested_hello();
            });
        }
    }

    /// Marks the peers that are due for a hello, and gives up on those that have been away for the whole grace.
    pub async fn keep_in_touch(self: Arc<Self>) {
        let mut last_tried = self.membership.own_id();
        loop {
            tokio::time::sleep(INTERVAL).await;
            let mut unreachable = Vec::new();
            for peer in self.membership.peers().into_iter().filter(|peer| !peer.has_left()) {
                if peer.is_untried() {
                    peer.request_hello();
                } else if !peer.is_reachable() {
                    unreachable.push(peer);
                } else if !peer.speaks_protocol_2() || !peer.missed_invalidations().is_empty() {
                    peer.request_hello();
                }
            }
            let tried = unreachable.partition_point(|peer| peer.id() <= last_tried);
            unreachable.rotate_left(tried);
            for peer in unreachable.iter().take(UNREACHABLE_PEERS_PER_INTERVAL) {
                // One that has returned may know of others that have too.
                peer.request_hello_with_members();
                last_tried = peer.id();
            }
            for peer in self.membership.overdue_peers() {
                self.intents.write_off(&peer).await;
            }
            self.intents.forget_terms_of_strangers().await;
        }
    }

    pub async fn answer(&self, mut hello: Hello, from: IpAddr) -> ServiceResult<Hello> {
        let me = self.membership.me();
        if hello.member.id == me.id && hello.member.started != me.started {
            let reason = "both nodes have one id, since a cache folder was copied: empty one of the two";
            return Err(ServiceError::Invalid(reason.into()));
        }
        hello.member.fill_in_address(from);
        let wants_members = hello.details.as_ref().is_none_or(|details| details.wants_members);
        let callers_hash = hello.membership_hash;
        self.take_in(hello, Evidence::Called).await;
        let mut reply = self.own_hello(wants_members);
        if wants_members && reply.membership_hash != callers_hash {
            reply.gossip = self.members_for_reply();
        }
        Ok(reply)
    }

    /// The hash takes a look at every peer, so it is left out where it is not needed.
    fn own_hello(&self, is_about_members: bool) -> Hello {
        let mut membership_hash = self.membership.own_id().as_u64();
        if is_about_members {
            for peer in self.membership.reachable_peers() {
                membership_hash ^= peer.id().as_u64();
            }
        }
        let details = HelloDetails {
            wants_members: is_about_members,
            swim_renewals: self.swim.renewals(),
            terms: self.intents.all_own_terms(),
        };
        Hello { member: self.membership.me(), membership_hash, gossip: Vec::new(), details: Some(details) }
    }

    /// The reachable ones. If they do not all fit in a message, another hello brings others.
    fn members_for_reply(&self) -> Vec<Member> {
        let mut members: Vec<Member> = self.membership.reachable_peers().iter().map(|peer| peer.member()).collect();
        fastrand::shuffle(&mut members);
        let mut bytes = 0;
        let fits = |member: &Member| {
            bytes += serde_json::to_vec(member).map_or(0, |json| json.len());
            bytes < MAX_MESSAGE_BYTES / 4
        };
        members.into_iter().take_while(fits).collect()
    }

    async fn take_in(&self, hello: Hello, evidence: Evidence) {
        let Hello { member, gossip, details, .. } = hello;
        if member.id == self.membership.own_id() {
            return;
        }
        // This comes first, because a commit marker may go as soon as the peer counts as reachable.
        let mut expiries = Vec::new();
        if let Some(details) = details {
            self.swim.add(&member, details.swim_renewals);
            expiries = self.intents.take_in(&details.terms).unwrap_or_default();
        }
        let records = std::iter::once((member, evidence));
        if self.membership.learn_all(records.chain(gossip.into_iter().map(|other| (other, Evidence::Gossip)))) {
            self.membership.save().await;
        }
        self.intents.carry_out(expiries).await;
    }

    async fn greet(&self, peer: &Peer, wants_members: bool) {
        let client = peer.client();
        let reason = match self.send(&client, wants_members).await {
            Ok(id) if id == peer.id() => return,
            Ok(_) => UnreachableReason::AnotherNode,
            Err(PeerError::Unreachable(reason)) => reason,
            Err(PeerError::Declined(reason)) => UnreachableReason::HelloDeclined(reason),
            // Only a download of blocks fails in these ways.
            Err(PeerError::Stalled | PeerError::Damaged) => return,
        };
        peer.record_failure_of(&client, &reason.into());
    }

    async fn send(&self, client: &PeerClient, wants_members: bool) -> Result<NodeId, PeerError> {
        let started = Instant::now();
        let hello = self.own_hello(wants_members);
        let revision = hello.member.revision;
        let Ok(reply) = timeout(TIMEOUTS_PER_HELLO * self.timeout, client.call(hello)).await else {
            return Err(DeclineReason::NotAnswering.into());
        };
        let latency = started.elapsed();
        let mut reply = reply?;
        if let Ok(address) = client.address().parse::<SocketAddr>() {
            reply.member.fill_in_address(address.ip());
        }
        let id = reply.member.id;
        self.take_in(reply, Evidence::Answered).await;
        if let Some(peer) = self.membership.peer(id) {
            peer.record_latency(latency);
            if self.membership.me().revision != revision {
                peer.request_hello();
            }
        }
        Ok(id)
    }
}
