//! Greetings: how nodes find each other, pass on whom they know, and notice who is down.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::Group;
use super::client::{Link, PeerError, Result};
use super::peer::Peer;
use super::roster::{MAX_MEMBERS, Word, locate};
use super::server::Service;
use super::wire::{Call, Hello, NodeId, Stage};
use crate::clock::Instant;

const GREET_EVERY: Duration = Duration::from_millis(500);
/// In a large group the interval grows instead. Failed calls still reveal a loss at once.
const MAX_GREETINGS_PER_SECOND: u32 = 200;
const DISCOVER_EVERY: Duration = Duration::from_secs(1);
const DISCOVERY_PATIENCE: Duration = Duration::from_secs(2);
const PARALLEL_GREETINGS: usize = 256;
/// As many as are sure to fit in a message. Another greeting brings others.
const MEMBERS_PER_ANSWER: usize = 512;

/// The addresses that each entry of `--peers` last stood for, and who answered at each address.
#[derive(Default)]
struct Seeds {
    resolved: HashMap<String, Vec<String>>,
    answered: HashMap<String, NodeId>,
}

impl Group {
    /// Starts serving, and returns once the nodes that are up know of this one.
    pub async fn join(self: &Arc<Self>, service: Arc<dyn Service>, has_pending_writes: bool) {
        self.recall();
        self.review();
        self.listener.lock().take().map(|listener| tokio::spawn(self.clone().accept(listener, service)));
        tokio::spawn(self.clone().deliver_notices());
        if let Some(etcd) = &self.etcd {
            tokio::spawn(self.clone().follow_etcd());
            let _ = tokio::time::timeout(DISCOVERY_PATIENCE, etcd.first_attempt.cancelled()).await;
        }
        let mut seeds = Seeds::default();
        self.discover(&mut seeds).await;
        join_all(self.peers().iter().filter(|peer| !peer.is_reachable()).map(|peer| self.greet_peer(peer))).await;
        if !has_pending_writes && self.etcd.as_ref().is_none_or(|etcd| etcd.has_answered()) {
            self.excuse_the_unlisted(&self.listed(&seeds));
        }
        self.joined.cancel();
        let group = self.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(DISCOVER_EVERY).await;
                group.discover(&mut seeds).await;
                group.review();
            }
        });
    }

    /// Its stripes wait for it as for any absent node, but if it `is_drained`, markers do not.
    pub async fn leave(self: &Arc<Self>, is_drained: bool) {
        self.me.lock().stage = if is_drained { Stage::Left } else { Stage::LeftWithPendingWrites };
        let peers = self.peers();
        let goodbyes = join_all(peers.iter().map(|peer| self.greet_peer(peer)));
        let _ = tokio::time::timeout(DISCOVERY_PATIENCE, async { tokio::join!(goodbyes, self.leave_etcd()) }).await;
    }

    fn listed(&self, seeds: &Seeds) -> Vec<String> {
        seeds.resolved.values().flatten().cloned().chain(self.etcd.iter().flat_map(|etcd| etcd.addresses())).collect()
    }

    async fn discover(self: &Arc<Self>, seeds: &mut Seeds) {
        let resolve = async |name: &String| {
            let found = tokio::time::timeout(DISCOVERY_PATIENCE, tokio::net::lookup_host(name)).await;
            let found = found.unwrap_or_else(|elapsed| Err(elapsed.into()));
            self.warn(&format!("--peers {name}"), found.as_ref().err().map(ToString::to_string));
            Some((name.clone(), found.ok()?.take(MAX_MEMBERS).map(|address| address.to_string()).collect()))
        };
        seeds.resolved.extend(join_all(self.settings.peers.iter().map(resolve)).await.into_iter().flatten());
        let mut addresses = self.listed(seeds);
        let is_up = |id: &NodeId| {
            let peer = self.peers.lock().get(id).cloned();
            *id == self.dialer.node || peer.is_some_and(|peer| peer.is_reachable())
        };
        seeds.answered.retain(|address, id| addresses.contains(address) && is_up(id));
        addresses.retain(|address| !seeds.answered.contains_key(address));
        self.warnings.lock().retain(|what, _| what.parse::<SocketAddr>().is_err() || addresses.contains(what));
        let greet = |address: String| async move {
            (self.greet(&Link::new(address.clone(), self.dialer.clone())).await, address)
        };
        let outcomes: Vec<_> = stream::iter(addresses).map(greet).buffer_unordered(PARALLEL_GREETINGS).collect().await;
        for (outcome, address) in outcomes {
            self.warn(&address, outcome.as_ref().err().map(ToString::to_string));
            seeds.answered.extend(outcome.map(|id| (address, id)));
        }
    }

    fn hello(&self) -> Hello {
        let reached = self.peers().into_iter().filter(|peer| peer.is_reachable()).map(|peer| peer.id);
        let roster_hash = reached.chain([self.dialer.node]).fold(0, |hash, id| hash ^ u64::from_be_bytes(id.0));
        Hello { member: self.me(), roster_hash, others: Vec::new() }
    }

    /// Returns who answered.
    async fn greet(self: &Arc<Self>, link: &Arc<Link>) -> Result<NodeId> {
        let call = Call::Hello(self.hello());
        let answer = tokio::time::timeout(4 * self.settings.timeout, link.ask(&call)).await;
        let Hello { mut member, others, .. } =
            answer.unwrap_or(Err(PeerError::Declined("it is not answering".into())))?;
        locate(&mut member.address, link.address.parse::<SocketAddr>().ok().map(|address| address.ip()));
        let id = member.id;
        self.learn(member, Word::ItAnswered);
        others.into_iter().for_each(|other| self.learn(other, Word::Hearsay));
        Ok(id)
    }

    async fn greet_peer(self: &Arc<Self>, peer: &Peer) {
        let (link, started) = (peer.link(), Instant::now());
        let trouble = match self.greet(&link).await {
            Ok(id) if id == peer.id => return peer.record_latency(started.elapsed()),
            Ok(_) => "another node answers at its address".into(),
            Err(error) => error.to_string(),
        };
        // It may have come back under another address meanwhile.
        if Arc::ptr_eq(&link, &peer.link()) {
            peer.record_failure(&PeerError::Unreachable(trouble));
        }
    }

    pub(super) async fn watch_over(self: Arc<Self>, peer: Arc<Peer>) {
        while !peer.forgotten.is_cancelled() {
            self.greet_peer(&peer).await;
            self.send_missed(&peer).await;
            peer.link().close_idle(false);
            let members = self.peers.lock().len() as u32;
            let interval = GREET_EVERY.max(Duration::from_secs(1) * members / MAX_GREETINGS_PER_SECOND);
            let _ = tokio::time::timeout(interval, peer.greet_now.notified()).await;
        }
    }

    pub(super) fn answer_hello(self: &Arc<Self>, hello: Hello, from: IpAddr) -> std::result::Result<Hello, String> {
        let (mut member, me) = (hello.member, self.me());
        if member.id == me.id && member.started != me.started {
            return Err("both nodes have one id, since a cache folder was copied: empty one of the two".into());
        }
        locate(&mut member.address, Some(from));
        self.learn(member, Word::ItCalled);
        let mut answer = self.hello();
        if answer.roster_hash != hello.roster_hash {
            let reached = self.peers().into_iter().filter(|peer| peer.is_reachable());
            answer.others = fastrand::choose_multiple(reached.map(|it| it.state().member.clone()), MEMBERS_PER_ANSWER);
        }
        Ok(answer)
    }
}
