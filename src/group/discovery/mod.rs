//! Finding members. `--peers` and etcd list addresses, and each address is sent heartbeats until a member answers
//! there. Gossip brings the members that nothing lists.

mod etcd;
mod etcd_client;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::sync::watch;
use tokio::time::timeout;

pub use etcd::EtcdRegistry;
pub use etcd_client::EtcdError;

use super::heartbeat::Heartbeats;
use super::membership::{MAX_MEMBERS, Membership};
use super::warnings::{WarningKey, Warnings};
use super::wire::NodeId;

const INTERVAL: Duration = Duration::from_secs(1);
/// This bounds the wait for DNS, and the wait for etcd at the start.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
const PARALLEL_HEARTBEATS: usize = 256;

/// One task owns this, so it needs no lock.
pub struct Discovery {
    /// The entries of `--peers`.
    names: watch::Receiver<Vec<String>>,
    /// The addresses that each name last stood for. They stay while DNS fails.
    resolved: HashMap<String, Vec<String>>,
    /// Who has answered at each listed address. The address is left alone for as long as that member is reachable.
    answered: HashMap<String, NodeId>,
    etcd: Option<Arc<EtcdRegistry>>,
    membership: Arc<Membership>,
    heartbeats: Arc<Heartbeats>,
    warnings: Arc<Warnings>,
}

impl Discovery {
    pub fn new(
        names: watch::Receiver<Vec<String>>,
        etcd: Option<Arc<EtcdRegistry>>,
        membership: Arc<Membership>,
        heartbeats: Arc<Heartbeats>,
        warnings: Arc<Warnings>,
    ) -> Self {
        Self { names, resolved: HashMap::new(), answered: HashMap::new(), etcd, membership, heartbeats, warnings }
    }

    /// Returns once every listed address and every known member has answered or has failed to.
    pub async fn first_round(&mut self, has_pending_writes: bool) {
        if let Some(etcd) = &self.etcd {
            let _ = timeout(LOOKUP_TIMEOUT, etcd.first_attempt()).await;
        }
        self.contact_listed_addresses().await;
        let mut silent_peers = self.membership.peers();
        silent_peers.retain(|peer| !peer.is_reachable());
        self.heartbeats.send_to_peers(&silent_peers).await;
        let is_list_complete = self.etcd.as_ref().is_none_or(|etcd| etcd.has_answered());
        if is_list_complete && !has_pending_writes {
            self.membership.stop_waiting_for_unlisted(&self.listed_addresses());
        }
    }

    /// Keeps looking for new members, and lets the grace of absent ones run out.
    pub async fn run(mut self) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            self.contact_listed_addresses().await;
            self.membership.update_view();
            self.membership.save().await;
        }
    }

    fn listed_addresses(&self) -> Vec<String> {
        let mut addresses: Vec<String> = self.resolved.values().flatten().cloned().collect();
        if let Some(etcd) = &self.etcd {
            addresses.extend(etcd.addresses());
        }
        addresses
    }

    async fn resolve_names(&mut self) {
        let names = self.names.borrow().clone();
        self.resolved.retain(|name, _| names.contains(name));
        self.warnings.retain_peer_names(&names);
        let outcomes = join_all(names.iter().map(|name| resolve(name))).await;
        for (name, outcome) in names.iter().zip(outcomes) {
            let key = WarningKey::PeerName(name.clone());
            match outcome {
                Ok(addresses) => {
                    self.warnings.clear(&key);
                    self.resolved.insert(name.clone(), addresses);
                }
                Err(error) => self.warnings.set(key, error),
            }
        }
    }

    /// The listed addresses at which no reachable member is known to be.
    fn unanswered_addresses(&mut self) -> Vec<String> {
        let mut addresses = self.listed_addresses();
        let membership = &self.membership;
        let is_up = |id| id == membership.own_id() || membership.peer(id).is_some_and(|peer| peer.is_reachable());
        self.answered.retain(|address, id| addresses.contains(address) && is_up(*id));
        addresses.retain(|address| !self.answered.contains_key(address));
        addresses
    }

    async fn contact_listed_addresses(&mut self) {
        self.resolve_names().await;
        let addresses = self.unanswered_addresses();
        self.warnings.retain_addresses(&addresses);
        let heartbeats = &self.heartbeats;
        let contact = |address: String| async move {
            let outcome = heartbeats.send_to_address(address.clone()).await;
            (address, outcome)
        };
        let mut outcomes = stream::iter(addresses).map(contact).buffer_unordered(PARALLEL_HEARTBEATS);
        while let Some((address, outcome)) = outcomes.next().await {
            let key = WarningKey::Address(address.clone());
            match outcome {
                Ok(id) => {
                    self.warnings.clear(&key);
                    self.answered.insert(address, id);
                }
                Err(error) => self.warnings.set(key, error),
            }
        }
    }
}

async fn resolve(name: &str) -> io::Result<Vec<String>> {
    let addresses = timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host(name)).await??;
    Ok(addresses.take(MAX_MEMBERS).map(|address| address.to_string()).collect())
}
