//! The cache group: who is in it, who owns which stripe, and the calls between its nodes.
//!
//! | part | owns |
//! |---|---|
//! | `membership` | this node's record, its peers and their health, and the current `View` |
//! | `hello` | the exchange of records, which decides whether a peer can be reached |
//! | `swim` | noticing lost and new members where there is no etcd |
//! | `discovery` | the addresses that `--peers` and etcd list |
//! | `placement`, `view` | which nodes own a stripe, and whom a read asks |
//! | `wire` | the calls, each with the type of its reply |
//! | `transport`, `secret` | connections, TLS, timeouts and keep-alives |
//! | `dispatch`, `service` | who answers each call; what it does to this node is up to the `PeerService` |
//! | `blocks` | downloads from peers, and hints about blocks |
//! | `relays` | spreading a stripe that many nodes want at once |
//! | `kept_trees` | the warm-ups and pins of the whole group |
//! | `intents` | who has unsent changes to which names |
//! | `locks` | which node has which file lock |
//! | `invalidations`, `barrier` | what peers are told, and what they are asked, about writes |

mod barrier;
mod blocks;
mod discovery;
mod dispatch;
mod hello;
mod intents;
mod invalidations;
mod journal_rows;
mod kept_trees;
mod locks;
mod membership;
mod placement;
mod relays;
mod release;
mod secret;
mod secret_file;
mod service;
mod settings;
mod stats;
mod swim;
#[cfg(test)]
pub mod testing;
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
use tokio_util::sync::CancellationToken;

pub use blocks::PeerDownload;
pub use dispatch::RunStep;
pub use intents::{Intents, Loss, Reservation, Reserved};
pub use kept_trees::KeptTrees;
pub use locks::{Grant, LockClient, NoLockServer};
pub use membership::Peer;
pub use release::ReleaseError;
pub use secret::Secret;
pub use secret_file::create_secret_file;
pub use service::{Expiry, PeerService, ServiceError, ServiceResult, WarmupService};
pub use settings::{DEFAULT_PORT, EtcdLogin, EtcdSettings, GroupSettings, MAX_REPLICAS};
pub use stats::GroupStats;
pub use transport::{BlockSink, DeclineReason, PeerError, UnreachableReason};
#[cfg(test)]
pub use transport::{CallOrigin, Link, Network, ReplyChunks, Responder};
pub use view::{PlacementNode, StripeRoute, View};

use barrier::{Blockers, Report};
use blocks::PeerBlocks;
use discovery::{Discovery, EtcdError, EtcdRegistry};
use dispatch::CallDispatcher;
use hello::Hellos;
use invalidations::{Audience, InvalidationQueue, InvalidationSender};
use locks::Locks;
use membership::{Membership, MembershipSettings};
use relays::Relays;
use service::LocalService;
use swim::Swim;
use transport::{SendBudget, TlsNetwork};
use warnings::Warnings;
use wire::{Effort, Invalidation, KeyInvalidation, Member, MemberStage, NodeId, PROTOCOL, Root, Scope, StripeRange};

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

/// What this node brings to its group.
pub struct NodeSetup {
    pub id: NodeId,
    /// The bytes of its cache.
    pub capacity: u64,
    pub journal: Arc<Catalog>,
}

/// What `Group::new` prepares, and `Group::join` hands to tasks.
struct Unstarted {
    network: Arc<dyn transport::Network>,
    send_budget: SendBudget,
    invalidation_sender: InvalidationSender,
}

/// Builds the parts of the group, starts and stops them, and is the way to them from outside.
///
/// Its life is `new`, `join`, `leave` and `stop`, in that order. Until `join`, no peer is reachable, and whatever
/// needs one waits. Every task of every part belongs to `tasks`.
pub struct Group {
    settings: GroupSettings,
    /// The entries of `--peers`, which start as those of `settings`.
    seeds: watch::Sender<Vec<String>>,
    stats: Arc<GroupStats>,
    membership: Arc<Membership>,
    hellos: Arc<Hellos>,
    swim: Arc<Swim>,
    intents: Arc<Intents>,
    locks: Arc<Locks>,
    kept_trees: Arc<KeptTrees>,
    service: LocalService,
    etcd: Option<Arc<EtcdRegistry>>,
    blocks: Arc<PeerBlocks>,
    invalidations: InvalidationQueue,
    warnings: Arc<Warnings>,
    unstarted: Mutex<Option<Unstarted>>,
    /// This is cancelled when the first round of hellos is over.
    joined: CancellationToken,
    tasks: Tasks,
}

impl Group {
    /// Takes the port, and talks to nobody until `join`. The node has no roots until `set_roots`.
    pub async fn new(settings: GroupSettings, if_taken: IfTaken, node: NodeSetup) -> Result<Arc<Self>, GroupError> {
        let cannot_listen = |error| GroupError::Listen(settings.listen, error);
        let port = Port::bind(settings.listen, if_taken).await.map_err(cannot_listen)?;
        let address = port.address;
        let tasks = Tasks::default();
        let network = TlsNetwork::new(&settings, node.id, port, tasks.clone())?;
        Self::on_network(Arc::new(network), address, settings, node, tasks).await
    }

    /// The same, for a node that `network` has at `address`.
    pub async fn on_network(
        network: Arc<dyn transport::Network>,
        address: SocketAddr,
        settings: GroupSettings,
        node: NodeSetup,
        tasks: Tasks,
    ) -> Result<Arc<Self>, GroupError> {
        let etcd = match &settings.etcd {
            Some(etcd) => Some(EtcdRegistry::new(etcd.clone(), &settings.name).map_err(GroupError::Etcd)?),
            None => None,
        };
        let me = Member {
            id: node.id,
            started: Timestamp::now(),
            stage: MemberStage::Serving,
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            address: settings.advertise.clone().unwrap_or_else(|| address.to_string()),
            weight: if settings.is_consumer { 0 } else { node.capacity },
            replicas: settings.replicas,
            roots: Vec::new(),
            protocol: Some(PROTOCOL),
            revision: 0,
        };

        let stats = Arc::new(GroupStats::default());
        let send_bytes = settings.sending_memory_bytes.max(SEND_BUDGET_PARTS * BLOCK_BYTES);
        let membership_settings =
            MembershipSettings { grace: settings.grace, send_budget_bytes: send_bytes / SEND_BUDGET_PARTS };
        let membership = Membership::new(me, membership_settings, network.clone(), node.journal.clone());
        membership.load().await;
        let (invalidations, invalidation_sender) = invalidations::channel(membership.clone());
        let service = LocalService::default();
        let kept_trees = KeptTrees::load(membership.clone(), node.journal.clone()).await;
        let intents = Intents::load(membership.clone(), invalidations.clone(), service.clone(), node.journal).await;
        let swim = Swim::new(membership.clone(), etcd.is_none(), tasks.clone());
        let send_budget = SendBudget::new(send_bytes);
        Ok(Arc::new(Self {
            hellos: Hellos::new(membership.clone(), swim.clone(), intents.clone(), settings.timeout, tasks.clone()),
            locks: Arc::new(Locks::new(membership.clone(), intents.router.clone())),
            blocks: PeerBlocks::new(membership.clone(), stats.clone(), tasks.clone()),
            warnings: Arc::default(),
            unstarted: Mutex::new(Some(Unstarted { network, send_budget, invalidation_sender })),
            joined: CancellationToken::new(),
            seeds: watch::Sender::new(settings.peers.clone()),
            settings,
            stats,
            membership,
            swim,
            intents,
            kept_trees,
            service,
            etcd,
            invalidations,
            tasks,
        }))
    }

    /// Starts serving, and returns once the nodes that are up know of this one. A second call does nothing.
    ///
    /// A node that `resumes_work` has pending writes or running programs, and so counts on every member that it knew.
    pub async fn join(&self, service: Arc<dyn PeerService>, resumes_work: bool) {
        let Some(unstarted) = self.unstarted.lock().take() else { return };
        self.service.set(&service);
        let dispatcher = CallDispatcher {
            membership: self.membership.clone(),
            hellos: self.hellos.clone(),
            swim: self.swim.clone(),
            intents: self.intents.clone(),
            locks: self.locks.clone(),
            kept_trees: self.kept_trees.clone(),
            relays: Relays::default(),
            service,
        };
        let stats = self.stats.clone();
        unstarted.network.serve(transport::Responder::new(
            dispatcher,
            unstarted.send_budget,
            stats,
            self.tasks.clone(),
        ));
        self.tasks.spawn(self.hellos.clone().send_requested());
        self.tasks.spawn(self.swim.clone().run_timers());
        if let Some(etcd) = &self.etcd {
            self.tasks.spawn(etcd.clone().run(self.membership.clone(), self.warnings.clone()));
        }
        let mut discovery = Discovery::new(
            self.seeds.subscribe(),
            self.etcd.clone(),
            self.membership.clone(),
            self.hellos.clone(),
            self.warnings.clone(),
        );
        discovery.first_round(resumes_work).await;
        self.joined.cancel();
        self.intents.start(&self.tasks);
        self.locks.start(&self.tasks);
        self.tasks.spawn(discovery.run());
        self.tasks.spawn(self.kept_trees.clone().gossip());
        self.tasks.spawn(self.hellos.clone().keep_in_touch());
        self.tasks.spawn(unstarted.invalidation_sender.run());
    }

    /// Returns once the nodes that were up at the start have been met.
    pub async fn joined(&self) {
        self.joined.cancelled().await;
    }

    /// Tells the peers that this node is going. It keeps its stripes as any absent node does, but if it `is_drained`,
    /// their commit markers do not wait for it.
    pub async fn leave(&self, is_drained: bool) {
        let _ = tokio::time::timeout(LEAVE_TIMEOUT, self.intents.settle()).await;
        self.locks.server.leave();
        self.membership.set_stage(if is_drained { MemberStage::Left } else { MemberStage::LeftWithPendingWrites });
        let leave_etcd = async {
            if let Some(etcd) = &self.etcd {
                etcd.deregister().await;
            }
        };
        let tell_everyone = async { tokio::join!(self.hellos.greet_all(self.membership.peers()), leave_etcd) };
        let _ = tokio::time::timeout(LEAVE_TIMEOUT, tell_everyone).await;
    }

    /// Ends every task of the group, which closes its port and its connections and drops the `PeerService`.
    #[cfg_attr(not(test), expect(dead_code, reason = "the daemon's process ends right after `leave`"))]
    pub async fn stop(&self) {
        self.tasks.stop().await;
    }

    /// Changes the sources that this node serves. Its own view follows at once, and each peer's with a hello,
    /// which goes out now.
    ///
    /// Peers wait for this node's writes only around its writable roots, so a root must stay while it has pending ones.
    pub fn set_roots(&self, roots: Vec<Root>) {
        self.membership.set_roots(roots);
        self.request_hellos();
    }

    /// Changes the size of this node's cache, and with it its share of the stripes.
    pub fn set_capacity(&self, capacity: u64) {
        if !self.settings.is_consumer && self.me().weight != capacity {
            self.membership.set_weight(capacity);
            self.request_hellos();
        }
    }

    /// Changes where members are looked for, from the next round of discovery on. Those that are known stay members.
    pub fn set_seeds(&self, seeds: Vec<String>) {
        self.seeds.send_replace(seeds);
    }

    /// The unreachable peers get the record with the hello that finds them back.
    fn request_hellos(&self) {
        for peer in self.membership.reachable_peers() {
            peer.request_hello();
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
        Ok(release::release(&self.membership, &self.intents, name).await?)
    }

    /// Has the stripes of the members that have unmounted pass to the others now.
    pub async fn release_departed(&self) {
        release::release_departed(&self.membership, &self.intents).await;
    }

    pub fn download(&self, peer: Arc<Peer>, range: StripeRange, effort: Effort) -> PeerDownload {
        self.blocks.download(peer, range, effort)
    }

    /// After a fetch from the store, has the stripe's other owners copy the blocks, if this node is its first.
    pub fn replicate(&self, range: &StripeRange) {
        self.blocks.replicate(&self.view(), range);
    }

    pub fn intents(&self) -> &Intents {
        &self.intents
    }

    pub fn kept_trees(&self) -> &KeptTrees {
        &self.kept_trees
    }

    pub fn locks(&self) -> &Arc<LockClient> {
        &self.locks.client
    }

    /// Whether any member is of protocol 1, and so neither announces intents nor asks for them.
    pub fn has_members_without_intents(&self) -> bool {
        self.membership.peers().iter().any(|peer| !peer.speaks_protocol_2())
    }

    /// Returns once those members, as far as they can be reached, know of a change that this node has made in the
    /// store.
    pub async fn announce_to_members_without_intents(&self, address: String, invalidation: Invalidation) {
        self.joined().await;
        if self.has_members_without_intents() {
            let key = KeyInvalidation { address, invalidation, age: Duration::ZERO };
            self.invalidations.announce(vec![key], Audience::PeersWithoutIntents).await;
        }
    }

    /// Returns once every file that any peer has closed so far in `scope` is in the store, or has been lost with its
    /// node. The result is the latest such loss. `report` hears each peer's present blocker.
    pub async fn earlier_writes(&self, scope: &Scope, report: Report<'_>) -> Option<Loss> {
        self.joined().await;
        barrier::wait_for_earlier_writes(&self.membership, &self.intents, scope, report).await
    }

    /// The same for a program's call, which fails with the reason once a peer has held it up for `stuck_timeout`.
    pub async fn flush_all(&self, scope: &Scope, stuck_timeout: Duration) -> Result<Option<Loss>, String> {
        let blockers = Blockers::default();
        let report = |node, blocker| blockers.report(node, blocker);
        blockers.unless_stuck(stuck_timeout, self.earlier_writes(scope, &report)).await
    }

    /// The same for one member. Nothing is left to wait for if it has been forgotten.
    pub async fn flush_member(&self, member: NodeId, scope: &Scope, stuck_timeout: Duration) -> Result<(), String> {
        let Some(peer) = self.membership.peer(member) else { return Ok(()) };
        let blockers = Blockers::default();
        let report = |node, blocker| blockers.report(node, blocker);
        blockers.unless_stuck(stuck_timeout, barrier::wait_for_peer(peer, scope, &report)).await
    }

    /// Whether the members that this node cannot reach are a majority, which may be going on without it.
    pub fn is_in_minority(&self) -> bool {
        self.membership.could_be_outvoted(Peer::is_reachable)
    }

    pub fn is_reachable(&self, member: NodeId) -> bool {
        self.membership.peer(member).is_some_and(|peer| peer.is_reachable())
    }
}
