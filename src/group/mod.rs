//! The cache group: who is in it, who owns which stripe, and the calls between its nodes.
//!
//! | part | owns |
//! |---|---|
//! | `membership` | this node's record, its peers and their health, and the current `View` |
//! | `heartbeat` | the heartbeats to and from each peer, and the gossip in them |
//! | `discovery` | the addresses that `--peers` and etcd list |
//! | `placement`, `view` | which nodes own a stripe, and whom a read asks |
//! | `wire` | the calls, each with the type of its reply |
//! | `transport`, `secret` | connections, TLS, timeouts and keep-alives |
//! | `dispatch`, `service` | who answers each call; what it does to this node is up to the `PeerService` |
//! | `blocks` | downloads from peers, and hints about blocks |
//! | `invalidations`, `barrier` | what peers are told, and what they are asked, about writes |

mod barrier;
mod blocks;
mod discovery;
mod dispatch;
mod heartbeat;
mod invalidations;
mod membership;
mod placement;
mod release;
mod secret;
mod secret_file;
mod service;
mod settings;
mod stats;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod transport;
mod view;
mod warnings;
pub mod wire;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

pub use blocks::PeerDownload;
pub use dispatch::RunStep;
pub use membership::Peer;
pub use release::ReleaseError;
pub use secret::Secret;
pub use secret_file::create_secret_file;
pub use service::{PeerService, ServiceError, ServiceResult, WarmupService};
pub use settings::{DEFAULT_PORT, EtcdLogin, EtcdSettings, GroupSettings, MAX_REPLICAS};
pub use stats::GroupStats;
pub use transport::{BlockSink, DeclineReason, PeerError, UnreachableReason};
pub use view::{PlacementNode, StripeRoute, View};

use blocks::PeerBlocks;
use discovery::{Discovery, EtcdError, EtcdRegistry};
use dispatch::CallDispatcher;
use heartbeat::Heartbeats;
use invalidations::{InvalidationQueue, InvalidationSender};
use membership::{Membership, MembershipSettings};
use transport::{Dialer, PeerServer, SendBudget};
use warnings::Warnings;
use wire::{Blocker, Effort, Invalidation, Member, MemberStage, NodeId, Root, Scope, StripeRange};

use crate::cache::BLOCK_BYTES;
use crate::catalog::Catalog;
use crate::clock::Timestamp;
use crate::port::{IfTaken, Port};
use crate::runtime::Tasks;
use crate::sync::Mutex;

/// One peer may take this part of the memory for outgoing blocks, so that a few slow ones cannot take it all.
const SEND_BUDGET_PARTS: u64 = 4;
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum GroupError {
    #[error("cannot listen on {0}: {1} (choose another --listen address)")]
    Listen(SocketAddr, std::io::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error("cannot use the etcd settings: {0}")]
    Etcd(EtcdError),
    #[error(transparent)]
    Release(#[from] ReleaseError),
}

/// What `Group::new` prepares, and `Group::join` hands to tasks.
struct Unstarted {
    port: Port,
    acceptor: TlsAcceptor,
    send_budget: SendBudget,
    invalidation_sender: InvalidationSender,
}

/// Builds the parts of the group, starts and stops them, and is the way to them from outside.
///
/// Its life is `new`, `join`, `leave` and `stop`, in that order. Until `join`, the view holds only this node, and
/// `announce` and `earlier_writes` wait. Every task of every part belongs to `tasks`.
pub struct Group {
    settings: GroupSettings,
    /// The entries of `--peers`, which start as those of `settings`.
    seeds: watch::Sender<Vec<String>>,
    stats: Arc<GroupStats>,
    membership: Arc<Membership>,
    heartbeats: Arc<Heartbeats>,
    etcd: Option<Arc<EtcdRegistry>>,
    blocks: Arc<PeerBlocks>,
    invalidations: InvalidationQueue,
    warnings: Arc<Warnings>,
    unstarted: Mutex<Option<Unstarted>>,
    /// This is cancelled when the first round of heartbeats is over.
    joined: CancellationToken,
    tasks: Tasks,
}

impl Group {
    /// Takes the port, and talks to nobody until `join`.
    pub async fn new(
        settings: GroupSettings,
        if_taken: IfTaken,
        folder_id: u64,
        capacity: u64,
        roots: Vec<Root>,
        journal: Arc<Catalog>,
    ) -> Result<Arc<Self>, GroupError> {
        let cannot_listen = |error| GroupError::Listen(settings.listen, error);
        let port = Port::bind(settings.listen, if_taken).await.map_err(cannot_listen)?;
        let tls = settings.secret.tls()?;
        let etcd = match &settings.etcd {
            Some(etcd) => Some(EtcdRegistry::new(etcd.clone(), &settings.name).map_err(GroupError::Etcd)?),
            None => None,
        };
        let me = Member {
            id: NodeId::from_u64(folder_id),
            started: Timestamp::now(),
            stage: MemberStage::Serving,
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            address: settings.advertise.clone().unwrap_or_else(|| port.address.to_string()),
            weight: if settings.is_consumer { 0 } else { capacity },
            replicas: settings.replicas,
            roots,
        };

        let tasks = Tasks::default();
        let stats = Arc::new(GroupStats::default());
        let dialer = Dialer::new(tls.connector, settings.name.clone(), me.id, settings.timeout, tasks.clone());
        let send_bytes = settings.sending_memory_bytes.max(SEND_BUDGET_PARTS * BLOCK_BYTES);
        let membership_settings =
            MembershipSettings { grace: settings.grace, send_budget_bytes: send_bytes / SEND_BUDGET_PARTS };
        let membership = Membership::new(me, membership_settings, dialer.clone(), journal);
        let (invalidations, invalidation_sender) = invalidations::channel(membership.clone());
        let send_budget = SendBudget::new(send_bytes);
        Ok(Arc::new(Self {
            heartbeats: Heartbeats::new(membership.clone(), dialer, tasks.clone()),
            blocks: PeerBlocks::new(stats.clone(), tasks.clone()),
            warnings: Arc::default(),
            unstarted: Mutex::new(Some(Unstarted { port, acceptor: tls.acceptor, send_budget, invalidation_sender })),
            joined: CancellationToken::new(),
            seeds: watch::Sender::new(settings.peers.clone()),
            settings,
            stats,
            membership,
            etcd,
            invalidations,
            tasks,
        }))
    }

    /// Starts serving, and returns once the nodes that are up know of this one. A second call does nothing.
    pub async fn join(&self, service: Arc<dyn PeerService>, has_pending_writes: bool) {
        let Some(unstarted) = self.unstarted.lock().take() else { return };
        self.heartbeats.start_with_stored_members().await;
        let server = PeerServer::new(
            self.settings.name.clone(),
            unstarted.acceptor,
            unstarted.send_budget,
            CallDispatcher::new(self.membership.clone(), self.heartbeats.clone(), service),
            self.stats.clone(),
            self.tasks.clone(),
        );
        let port = unstarted.port;
        self.tasks.spawn(async move { server.run(port.listener("--listen").await).await });
        if let Some(etcd) = &self.etcd {
            self.tasks.spawn(etcd.clone().run(self.membership.clone(), self.warnings.clone()));
        }
        let mut discovery = Discovery::new(
            self.seeds.subscribe(),
            self.etcd.clone(),
            self.membership.clone(),
            self.heartbeats.clone(),
            self.warnings.clone(),
        );
        discovery.first_round(has_pending_writes).await;
        self.joined.cancel();
        self.tasks.spawn(discovery.run());
        self.tasks.spawn(unstarted.invalidation_sender.run());
    }

    /// Returns once the nodes that were up at the start have been met.
    pub async fn joined(&self) {
        self.joined.cancelled().await;
    }

    /// Tells the peers that this node is going. It keeps its stripes as any absent node does, but if it `is_drained`,
    /// their commit markers do not wait for it.
    pub async fn leave(&self, is_drained: bool) {
        self.membership.set_stage(if is_drained { MemberStage::Left } else { MemberStage::LeftWithPendingWrites });
        let peers = self.membership.peers();
        let leave_etcd = async {
            if let Some(etcd) = &self.etcd {
                etcd.deregister().await;
            }
        };
        let tell_everyone = async { tokio::join!(self.heartbeats.send_to_peers(&peers), leave_etcd) };
        let _ = tokio::time::timeout(LEAVE_TIMEOUT, tell_everyone).await;
    }

    /// Ends every task of the group, which closes its port and its connections and drops the `PeerService`.
    #[cfg_attr(not(test), expect(dead_code, reason = "the daemon's process ends right after `leave`"))]
    pub async fn stop(&self) {
        self.tasks.stop().await;
    }

    /// Changes the sources that this node serves. Its own view follows at once, and each peer's with the next
    /// heartbeat, which goes out now.
    ///
    /// Peers wait for this node's writes only around its writable roots, so a root must stay while it has pending ones.
    pub fn set_roots(&self, roots: Vec<Root>) {
        self.membership.set_roots(roots);
        self.request_heartbeats();
    }

    /// Changes the size of this node's cache, and with it its share of the stripes.
    pub fn set_capacity(&self, capacity: u64) {
        if !self.settings.is_consumer && self.me().weight != capacity {
            self.membership.set_weight(capacity);
            self.request_heartbeats();
        }
    }

    /// Changes where members are looked for, from the next round of discovery on. Those that are known stay members.
    pub fn set_seeds(&self, seeds: Vec<String>) {
        self.seeds.send_replace(seeds);
    }

    fn request_heartbeats(&self) {
        for peer in self.membership.peers() {
            peer.request_heartbeat();
        }
    }

    pub fn settings(&self) -> &GroupSettings {
        &self.settings
    }

    pub fn stats(&self) -> &GroupStats {
        &self.stats
    }

    pub fn me(&self) -> Member {
        self.membership.me()
    }

    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.membership.peers()
    }

    /// This only clones an `Arc`.
    pub fn view(&self) -> Arc<View> {
        self.membership.view()
    }

    /// The receiver is woken when the owners of stripes may have changed, and not by a peer's health alone.
    pub fn watch_view(&self) -> watch::Receiver<Arc<View>> {
        self.membership.watch_view()
    }

    pub fn warnings(&self) -> Vec<String> {
        let me = self.me();
        let mut lines = self.warnings.lines();
        for peer in self.peers() {
            lines.extend(warnings::mismatches(&me, &peer.member()));
        }
        lines
    }

    /// Has the whole group give up on the unreachable members that have this address or id. Returns how many.
    pub async fn release(&self, name: &str) -> Result<usize, GroupError> {
        Ok(release::release(&self.membership, name).await?)
    }

    pub fn download(&self, peer: Arc<Peer>, range: StripeRange, effort: Effort) -> PeerDownload {
        self.blocks.download(peer, range, effort)
    }

    /// After a fetch from the store, has the stripe's other owners copy the blocks, if this node is its first.
    pub fn replicate(&self, range: &StripeRange) {
        self.blocks.replicate(&self.view(), range);
    }

    /// Returns once every reachable peer knows of a change that this node has made in the store.
    pub async fn announce(&self, address: String, invalidation: Invalidation) {
        self.invalidations.announce(address, invalidation).await;
    }

    /// Returns once every file that any peer has closed so far in `scope` is in the store. `report` hears each peer's
    /// present blocker.
    pub async fn earlier_writes(&self, scope: &Scope, report: impl Fn(NodeId, Option<Blocker>)) {
        self.joined().await;
        barrier::wait_for_earlier_writes(&self.membership, scope, report).await;
    }
}
