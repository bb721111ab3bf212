//! Write intents: how the nodes of a group know of each other's unsent changes.
//!
//! A node that changes a name is the *holder* of an *intent* for it, until the store has the change. It tells the
//! folder's *coordinator* before the program's call returns. The coordinator is whichever node wrote in the folder
//! first, so a node that never writes is never needed. It announces its *term* to every member once, and ends it when
//! the folder has been quiet for a moment. During a term, lookups and listings in that folder ask the coordinator.
//! Other folders cost nothing.
//!
//! There is no consensus. A coordinator's state is rebuilt from the holders by whoever takes over, and each member
//! keeps a lost coordinator's terms. So for a member that cannot be reached, the terms say where it may have unsent
//! files. If it is still away after the grace it is *written off*, and those places are recorded as a *loss*.
//!
//! | type | owns |
//! |---|---|
//! | `Terms` | the terms that this node has heard of, its own included |
//! | `Losses` | where nodes that were written off had unsent files |
//! | `Holder` | this node's intents, and telling coordinators of them |
//! | `Coordinator`, `CoordinatedFolder` | the folders that this node coordinates, and everybody's intents in them |
//! | `OwnTerms`, `announcer` | this node's terms, and the rounds that tell the members of them |
//! | `Router` | finding a folder's coordinator, or making one |
//!
//! The lock of the holder or the coordinator may be held while that of the terms or of a peer is taken.

mod announcer;
mod coordinator;
mod folder;
mod holder;
mod losses;
mod own_terms;
mod router;
mod terms;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use coordinator::Coordinator;
pub use holder::{Holder, Reservation, Reserved};
pub use losses::Loss;
use losses::Losses;
pub use router::Router;
use terms::Terms;

use super::invalidations::InvalidationQueue;
use super::membership::{Membership, Peer};
use super::service::{Expiry, LocalService};
use super::wire::{
    Acknowledgement, Announce, AnnounceReply, ExpireName, FindWriters, LostWrites, NodeId, Scope, WriterReport,
};
use crate::catalog::Catalog;
use crate::runtime::Tasks;

/// A call that waits for a coordinator holds its folder's lock in the kernel, which a notification needs. The
/// coordinator in turn waits for this node's acknowledgement, so then that does not wait long.
const KERNEL_TIMEOUT_WHILE_CLAIMING: Duration = Duration::from_millis(20);

/// Builds the parts, and answers the calls that concern several of them.
pub struct Intents {
    pub holder: Arc<Holder>,
    pub router: Arc<Router>,
    pub(super) coordinator: Arc<Coordinator>,
    terms: Arc<Terms>,
    losses: Arc<Losses>,
    membership: Arc<Membership>,
    service: LocalService,
}

impl Intents {
    /// It starts with what the journal has. The membership must have been loaded.
    pub(super) async fn load(
        membership: Arc<Membership>,
        invalidations: InvalidationQueue,
        service: LocalService,
        journal: Arc<Catalog>,
    ) -> Arc<Self> {
        let terms = Arc::new(Terms::load(journal.clone()).await);
        let losses = Arc::new(Losses::load(journal).await);
        let coordinator =
            Coordinator::new(membership.clone(), terms.clone(), losses.clone(), invalidations.clone(), service.clone());
        let router = Arc::new(Router::new(membership.clone(), terms.clone(), coordinator.clone()));
        let holder = Holder::new(&membership.me(), terms.clone(), router.clone(), invalidations);
        Arc::new(Self { holder, router, coordinator, terms, losses, membership, service })
    }

    /// For when the node has met the members that are up. Until then, whoever needs a coordinator waits.
    pub(super) fn start(self: &Arc<Self>, tasks: &Tasks) {
        self.router.open();
        tasks.spawn(announcer::run(self.clone()));
        tasks.spawn(self.coordinator.clone().run());
        tasks.spawn(self.holder.clone().run());
    }

    /// Whether some node is writing in a folder, or has just been. This sends nothing.
    pub fn is_written(&self, folder: &str) -> bool {
        self.terms.active(folder).is_some()
    }

    /// For a node that has drained. Returns once the group knows that, so that losing the node now would cost nothing.
    pub async fn settle(&self) {
        self.holder.tell(self.holder.folders_within("")).await;
        self.coordinator.wind_down().await;
    }

    pub(super) fn all_own_terms(&self) -> Announce {
        self.coordinator.snapshot()
    }

    /// Applies an announcement in memory. `None` if it follows one that this node lacks. Pass the result to
    /// `carry_out`.
    pub(super) fn take_in(&self, announce: &Announce) -> Option<Vec<Expiry>> {
        self.losses.take_in(&announce.losses, self.membership.grace());
        let expiries = self.terms.apply(announce)?;
        self.coordinator.yield_to_later_terms(announce.terms.iter().map(|term| &term.folder));
        self.holder.look_again(announce.terms.iter().map(|term| &term.folder).chain(&announce.ended));
        Some(expiries)
    }

    pub(super) async fn carry_out(&self, expiries: Vec<Expiry>) {
        self.terms.save().await;
        self.losses.save().await;
        for expiry in expiries {
            self.service.expire(expiry).await;
        }
    }

    pub(super) async fn acknowledge(&self, announce: Announce) -> AnnounceReply {
        if let Some(sender) = self.membership.peer(announce.from)
            && (!sender.is_reachable() || sender.started() != announce.run)
        {
            sender.request_hello();
        }
        let Some(expiries) = self.take_in(&announce) else { return AnnounceReply::NeedsAll };
        let concerns_kernel = expiries.iter().any(|expiry| matches!(expiry, Expiry::KernelNames(_)));
        self.carry_out(expiries).await;
        if concerns_kernel {
            self.wait_for_kernel().await;
        }
        let folders = || announce.terms.iter().map(|term| &term.folder);
        AnnounceReply::Applied(Acknowledgement {
            run: self.membership.me().started,
            holding: folders().filter(|folder| self.holder.relies_on(announce.from, folder)).cloned().collect(),
            outdated: self.terms.outdated(announce.from, folders()),
            absent: self.membership.absent_writers(),
        })
    }

    async fn wait_for_kernel(&self) {
        let is_claiming = async {
            loop {
                tokio::time::sleep(KERNEL_TIMEOUT_WHILE_CLAIMING).await;
                if self.holder.is_claiming() {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            () = self.service.kernel_caught_up() => {}
            () = is_claiming => {}
        }
    }

    /// Has every other kernel forget a folder that this node has removed or renamed. Unlike files, folders stay cached
    /// during a term, or a log in the root would make every path cost a call.
    pub async fn expire_name_on_peers(&self, address: String) {
        join_all(self.membership.witnesses().iter().map(|peer| peer.call(ExpireName(address.clone())))).await;
    }

    pub(super) async fn expire_name(&self, ExpireName(address): ExpireName) {
        self.service.expire(Expiry::KernelName(address)).await;
        self.service.kernel_caught_up().await;
    }

    pub(super) fn report_on(&self, FindWriters { scope, absent }: &FindWriters) -> WriterReport {
        self.coordinator.suspect(absent);
        let writers = absent.iter().copied().filter(|id| !self.terms.implicating(*id, Some(scope)).is_empty());
        WriterReport { writers: writers.collect(), losses: self.losses.binding(Some(scope)) }
    }

    /// Those of some unreachable members that may have unsent files in a scope.
    pub(super) async fn find_writers(&self, absent: &[Arc<Peer>], scope: &Scope) -> BTreeSet<NodeId> {
        let everybody = || absent.iter().map(|peer| peer.id()).collect();
        let call = FindWriters { scope: scope.clone(), absent: everybody() };
        let mut writers = self.report_on(&call).writers;
        writers.extend(absent.iter().filter(|peer| !peer.speaks_protocol_2()).map(|peer| peer.id()));
        let mut witnesses = self.membership.witnesses();
        if writers.len() == absent.len() {
            // Nothing can be cleared now, so only those who could clear somebody need to hear of it.
            let terms = writers.iter().flat_map(|id| self.terms.implicating(*id, Some(scope)));
            let coordinators: BTreeSet<NodeId> = terms.map(|known| known.coordinator).collect();
            witnesses.retain(|peer| coordinators.contains(&peer.id()));
        }
        let reports = join_all(witnesses.iter().map(|peer| peer.call(call.clone()))).await;
        let mut answered = BTreeSet::new();
        for (peer, report) in witnesses.iter().zip(reports) {
            let Ok(report) = report else { continue };
            answered.insert(peer.id());
            writers.extend(report.writers);
            self.losses.take_in(&report.losses, self.membership.grace());
        }
        if self.membership.could_be_outvoted(|peer| answered.contains(&peer.id())) { everybody() } else { writers }
    }

    /// The latest loss that a commit marker or a delete with this scope may depend on.
    pub(super) fn latest_loss(&self, scope: &Scope) -> Option<Loss> {
        self.losses.latest(scope)
    }

    /// Returns once the reachable members know of every loss that this node does.
    pub async fn share_losses(&self) {
        self.coordinator.share_losses();
        self.coordinator.announced().await;
    }

    /// Gives up on a member that has been away for the whole grace, and forgets it.
    pub(super) async fn write_off(&self, peer: &Peer) {
        // A node that is itself cut off cannot speak for the group, and cannot know what the group has done.
        let is_binding = !self.membership.could_be_outvoted(Peer::is_reachable);
        let writable_trees = |peer: &Peer| {
            let roots = peer.member().roots.into_iter().filter(|root| root.writable && peer.may_have_writes(""));
            Vec::from_iter(roots.map(|root| root.address))
        };
        let node = peer.address();
        let mut is_coordinator = false;
        let lost = if !is_binding {
            // With this member forgotten, the node may count as a majority, and take the others that it misses for idle.
            let absent = self.membership.peers().into_iter().filter(|other| !other.is_reachable());
            LostWrites::in_any(node, absent.flat_map(|other| writable_trees(&other)).collect())
        } else if peer.speaks_protocol_2() && peer.may_have_writes("") {
            let terms = self.terms.implicating(peer.id(), None);
            is_coordinator = terms.iter().any(|known| known.coordinator == self.membership.own_id());
            LostWrites::in_folders(node, terms.into_iter().map(|known| known.term).collect())
        } else {
            LostWrites::in_any(node, writable_trees(peer).into_iter().collect())
        };
        if let Some(lost) = lost {
            self.losses.record(lost, is_binding);
            // The journal must have it before it loses the terms that it was found from.
            self.losses.save().await;
        }
        if is_coordinator {
            self.coordinator.share_losses();
        }
        peer.write_off();
        self.forget(peer.id()).await;
    }

    /// Forgets a member and its terms, unless it is reachable.
    pub(super) async fn forget(&self, id: NodeId) {
        self.membership.forget(id);
        if id != self.membership.own_id() && self.membership.peer(id).is_none() {
            self.carry_out(self.terms.forget(id)).await;
        }
        self.membership.save().await;
    }

    /// A node may be gone before any hello has made it a member, and its terms would then stay for ever.
    pub(super) async fn forget_terms_of_strangers(&self) {
        for id in self.terms.coordinators() {
            if id != self.membership.own_id() && self.membership.peer(id).is_none() {
                self.forget(id).await;
            }
        }
    }
}
