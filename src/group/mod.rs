//! The cache group: who is in it, who owns which stripe, and the calls between its nodes.
//! What a call does to this node's cache, names or writes is up to the `Service`.

mod blocks;
mod client;
mod etcd;
mod greeting;
mod peer;
mod placement;
mod roster;
mod secret;
mod server;
mod view;
pub mod wire;
mod writes;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

pub use client::PeerError;
pub use etcd::EtcdSettings;
pub use peer::Peer;
pub use secret::Secret;
pub use server::{BlockSink, Refusal, Service};
pub use view::{PlacementNode, Route, View};
use wire::{Member, NodeId, Root, Stage};

use crate::catalog::Catalog;
use crate::clock::Timestamp;
use crate::counter::Counter;

pub const DEFAULT_PORT: u16 = 7420;
pub const MAX_REPLICAS: usize = 8;
const MAX_PENDING_HINTS: usize = 256;

pub struct GroupSettings {
    pub name: String,
    pub secret: Secret,
    pub listen: SocketAddr,
    pub advertise: Option<String>,
    /// Each is a host and a port. A host may stand for many addresses.
    pub peers: Vec<String>,
    pub etcd: Option<EtcdSettings>,
    pub replicas: usize,
    pub is_consumer: bool,
    pub timeout: Duration,
    pub grace: Duration,
    pub sending_memory_bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum GroupError {
    #[error("cannot listen on {0}: {1} (choose another --listen address)")]
    Listen(SocketAddr, std::io::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error("cannot use the etcd settings: {0}")]
    Etcd(String),
    #[error("no member has the address or id {0:?}; `tierfs status --group` lists them")]
    Unknown(String),
    #[error("{0} can be reached, so there is nothing to release; unmount it first")]
    Reachable(String),
}

#[derive(Default)]
pub struct GroupStats {
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
    pub failed_fetches: Counter,
    pub damaged_blocks: Counter,
    /// Connections and messages that were turned away.
    pub refusals: Counter,
    pub shared_pages: Counter,
}

pub struct Group {
    pub settings: GroupSettings,
    pub stats: GroupStats,
    me: Mutex<Member>,
    peers: Mutex<BTreeMap<NodeId, Arc<Peer>>>,
    view: watch::Sender<Arc<View>>,
    /// What is wrong with each source of addresses, and with each address.
    warnings: Mutex<BTreeMap<String, String>>,
    dialer: Arc<client::Dialer>,
    acceptor: TlsAcceptor,
    listener: Mutex<Option<TcpListener>>,
    etcd: Option<etcd::Etcd>,
    journal: Arc<Catalog>,
    /// Set once the first round of greetings is over.
    joined: CancellationToken,
    outbox: writes::Outbox,
    hints: Arc<Semaphore>,
}

impl Group {
    /// Takes the port, and talks to nobody until `join`.
    pub async fn new(
        settings: GroupSettings,
        folder_id: u64,
        capacity: u64,
        roots: Vec<Root>,
        journal: Arc<Catalog>,
    ) -> Result<Arc<Self>, GroupError> {
        let cannot_listen = |error| GroupError::Listen(settings.listen, error);
        let listener = TcpListener::bind(settings.listen).await.map_err(cannot_listen)?;
        let bound = listener.local_addr().map_err(cannot_listen)?;
        let (id, (tls, acceptor)) = (NodeId(folder_id.to_be_bytes()), settings.secret.tls()?);
        let me = Member {
            id,
            started: Timestamp::now(),
            stage: Stage::Serving,
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            address: settings.advertise.clone().unwrap_or_else(|| bound.to_string()),
            weight: if settings.is_consumer { 0 } else { capacity },
            replicas: settings.replicas,
            roots,
        };
        let etcd = settings.etcd.as_ref().map(|etcd| etcd::Etcd::new(etcd, &settings.name));
        let (stats, peers, view, warnings, joined, outbox) = Default::default();
        Ok(Arc::new(Self {
            dialer: Arc::new(client::Dialer { tls, group: settings.name.clone(), node: id, timeout: settings.timeout }),
            etcd: etcd.transpose().map_err(GroupError::Etcd)?,
            me: Mutex::new(me),
            listener: Mutex::new(Some(listener)),
            hints: Arc::new(Semaphore::new(MAX_PENDING_HINTS)),
            settings,
            stats,
            peers,
            view,
            warnings,
            acceptor,
            journal,
            joined,
            outbox,
        }))
    }

    pub fn me(&self) -> Member {
        self.me.lock().clone()
    }

    /// Returns once the nodes that were up at the start have been met.
    pub async fn joined(&self) {
        self.joined.cancelled().await;
    }

    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().values().cloned().collect()
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn watch_view(&self) -> watch::Receiver<Arc<View>> {
        self.view.subscribe()
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings: Vec<_> = self.warnings.lock().iter().map(|(what, why)| format!("{what}: {why}")).collect();
        for member in self.peers().iter().map(|peer| peer.state().member.clone()) {
            if member.replicas != self.settings.replicas {
                warnings.push(format!("{}: it has --replicas {}", member.address, member.replicas));
            }
            let ours = self.me().roots;
            let is_shared = |it: &Root| {
                ours.iter().any(|our| our.address.starts_with(&it.address) || it.address.starts_with(&our.address))
            };
            if !member.roots.iter().any(is_shared) {
                let advice = "if it spells the endpoint differently, give both the same --store-identity";
                warnings.push(format!("{}: it has no source in common with this node; {advice}", member.address));
            }
        }
        warnings
    }

    /// Logs a trouble when it begins or changes. `None` ends it.
    fn warn(&self, what: &str, trouble: Option<String>) {
        let mut warnings = self.warnings.lock();
        match trouble {
            None => drop(warnings.remove(what)),
            Some(why) if warnings.get(what) == Some(&why) => {}
            Some(why) => {
                tracing::warn!("{what}: {why}");
                warnings.insert(what.to_owned(), why);
            }
        }
    }
}
