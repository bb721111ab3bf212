//! Finding members. `--peers` and etcd list addresses, and each address is greeted until a member answers there. That
//! member tells of those that nothing lists.

mod etcd;
mod etcd_client;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::sync::watch;
use tokio::time::timeout;

pub use etcd::EtcdRegistry;
pub use etcd_client::EtcdError;

use super::hello::{Hellos, PARALLEL_HELLOS};
use super::membership::{MAX_MEMBERS, Membership};
use super::warnings::{WarningKey, Warnings};
use super::wire::NodeId;

const INTERVAL: Duration = Duration::from_secs(1);
/// This bounds the wait for DNS, and the wait for etcd at the start.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// One task owns this, so it needs no lock.
pub struct Discovery {
    /// The entries of `--peers`.
    names: watch::Receiver<Vec<String>>,
    /// The addresses that each name last stood for. They stay while DNS fails.
    resolved: BTreeMap<String, Vec<String>>,
    /// Who has answered at each listed address. The address is left alone for as long as that member is reachable.
    answered: BTreeMap<String, NodeId>,
    etcd: Option<Arc<EtcdRegistry>>,
    membership: Arc<Membership>,
    hellos: Arc<Hellos>,
    warnings: Arc<Warnings>,
}

impl Discovery {
    pub fn new(
        names: watch::Receiver<Vec<String>>,
        etcd: Option<Arc<EtcdRegistry>>,
        membership: Arc<Membership>,
        hellos: Arc<Hellos>,
        warnings: Arc<Warnings>,
    ) -> Self {
        Self { names, resolved: BTreeMap::new(), answered: BTreeMap::new(), etcd, membership, hellos, warnings }
    }

    /// Returns once every listed address and every known member has answered or has failed to.
    pub async fn first_round(&mut self, resumes_work: bool) {
        if let Some(etcd) = &self.etcd {
            let _ = timeout(LOOKUP_TIMEOUT, etcd.first_attempt()).await;
        }
        self.contact_listed_addresses().await;
        self.hellos.meet_everybody().await;
        let is_list_complete = self.etcd.as_ref().is_none_or(|etcd| etcd.has_answered());
        if is_list_complete && !resumes_work {
            self.membership.stop_waiting_for_unlisted(&self.listed_addresses());
        }
    }

    /// Keeps looking for new members.
    pub async fn run(mut self) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            self.contact_listed_addresses().await;
        }
    }

    fn listed_addresses(&self) -> BTreeSet<String> {
        let mut addresses: BTreeSet<String> = self.resolved.values().flatten().cloned().collect();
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
    fn unanswered_addresses(&mut self) -> BTreeSet<String> {
        let mut addresses = self.listed_addresses();
        let membership = &self.membership;
        let is_up = |id| id == membership.own_id() || membership.peer(id).is_some_and(|peer| peer.is_reachable());
        // A key leaves etcd when its node's lease has run out.
        for (_, id) in self.answered.extract_if(.., |address, _| !addresses.contains(address)) {
            if let Some(peer) = membership.peer(id).filter(|peer| peer.is_reachable()) {
                peer.request_hello();
            }
        }
        self.answered.retain(|_, id| is_up(*id));
        addresses.retain(|address| !self.answered.contains_key(address));
        addresses
    }

    async fn contact_listed_addresses(&mut self) {
        self.resolve_names().await;
        let addresses = self.unanswered_addresses();
        self.warnings.retain_addresses(&addresses);
        let hellos = &self.hellos;
        let contact = |address: String| async move {
            let outcome = hellos.greet_address(address.clone()).await;
            (address, outcome)
        };
        let mut outcomes = stream::iter(addresses).map(contact).buffer_unordered(PARALLEL_HELLOS);
        while let Some((address, outcome)) = outcomes.next().await {
            let key = WarningKey::Address(address.clone());
            match outcome {
                Ok(id) => {
                    self.warnings.clear(&key);
                    self.answered.insert(address, id);
                }
                Err(error) => {
                    self.warnings.set(key, error);
                    // A member that has only ever called this node may be at that address.
                    for peer in self.membership.reachable_peers().iter().filter(|peer| peer.address() == address) {
                        peer.request_hello();
                    }
                }
            }
        }
    }
}

async fn resolve(name: &str) -> io::Result<Vec<String>> {
    let addresses = timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host(name)).await??;
    Ok(addresses.take(MAX_MEMBERS).map(|address| address.to_string()).collect())
}
