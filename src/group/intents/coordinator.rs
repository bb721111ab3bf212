//! The folders that this node coordinates: beginning and ending their terms, and answering for them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::folder::CoordinatedFolder;
use super::losses::Losses;
use super::own_terms::OwnTerms;
use super::terms::Terms;
use crate::clock::{Instant, Timestamp};
use crate::group::invalidations::{Audience, InvalidationQueue};
use crate::group::membership::Membership;
use crate::group::service::LocalService;
use crate::group::wire::{
    Acknowledgement, Announce, Claim, ClaimReply, Coordinated, IntentPage, KeyInvalidation, ListIntents, NodeId,
    Nominate, Term,
};
use crate::sync::{Mutex, MutexGuard};

/// A term ends when its folder has been quiet for this long. Each new one costs a call to every member.
const LINGER: Duration = Duration::from_secs(1);
const REVIEW_EVERY: Duration = Duration::from_millis(250);
/// During a long term, the members are told of the changes in the store once there are this many, or one is this old.
const MAX_STORED_CHANGES: usize = 1000;
const MAX_STORED_AGE: Duration = Duration::from_secs(30);
/// Holders are asked this often whether they still have intents in a quiet folder, in case a withdrawal was lost.
const AUDIT_EVERY: Duration = Duration::from_secs(30);
/// A holder that says that it has intents, and does not send them, is waited for no longer than this.
const GATHERING_TIMEOUT: Duration = Duration::from_secs(3);
const NOMINATION_LASTS: Duration = Duration::from_secs(2);

struct Nomination {
    candidate: NodeId,
    at: Instant,
}

/// Invariant: no claim is answered before the members have been told of the term as that claim has left it.
pub struct Coordinator {
    own_id: NodeId,
    run: Timestamp,
    own_terms: Mutex<OwnTerms>,
    /// The members that some node cannot reach, and when it last said so. They are idle unless they claim otherwise.
    suspects: Mutex<BTreeMap<NodeId, Instant>>,
    nominations: Mutex<BTreeMap<String, Nomination>>,
    /// It wakes the calls that are waiting whenever one may be able to go on.
    progress: Notify,
    announcement_due: Notify,
    term_began: Notify,
    membership: Arc<Membership>,
    terms: Arc<Terms>,
    losses: Arc<Losses>,
    invalidations: InvalidationQueue,
    service: LocalService,
}

impl Coordinator {
    /// It takes up the terms of this node's earlier run, in which any member may have had intents.
    pub fn new(
        membership: Arc<Membership>,
        terms: Arc<Terms>,
        losses: Arc<Losses>,
        invalidations: InvalidationQueue,
        service: LocalService,
    ) -> Arc<Self> {
        let me = membership.me();
        let mut own_terms = OwnTerms::default();
        for known in terms.of(me.id) {
            let term = Term { is_deposed: !known.is_active(), ..known.term };
            let peers = membership.peers().into_iter().filter(|peer| peer.speaks_protocol_2()).map(|peer| peer.id());
            let unaccounted = peers.chain([me.id]).filter(|id| !term.idle.contains(id)).collect();
            own_terms.add(CoordinatedFolder::new(term, unaccounted, Instant::now()), true);
        }
        Arc::new(Self {
            own_id: me.id,
            run: me.started,
            own_terms: Mutex::new(own_terms),
            suspects: Mutex::default(),
            nominations: Mutex::default(),
            progress: Notify::new(),
            announcement_due: Notify::new(),
            term_began: Notify::new(),
            membership,
            terms,
            losses,
            invalidations,
            service,
        })
    }

    /// The node that coordinates a folder, if it is not this one and can be reached.
    fn other_coordinator(&self, folder: &str) -> Option<NodeId> {
        let id = self.terms.active(folder)?.coordinator;
        self.membership.peer(id).filter(|peer| peer.is_reachable()).map(|_| id)
    }

    /// A nomination only saves announcements. Nothing depends on its being the only one.
    pub fn nominate(&self, Nominate { folder, candidate }: Nominate) -> NodeId {
        let now = Instant::now();
        let mut nominations = self.nominations.lock();
        nominations.retain(|_, nomination| now - nomination.at < NOMINATION_LASTS);
        nominations.entry(folder).or_insert(Nomination { candidate, at: now }).candidate
    }

    pub async fn claim(&self, claim: Claim) -> Coordinated<ClaimReply> {
        let folder = &claim.folder;
        // The intents of a node that is no member could never be written off.
        if claim.holder != self.own_id && self.membership.peer(claim.holder).is_none() {
            return Coordinated::Nowhere;
        }
        if let Err(reply) = self.apply(&claim) {
            return reply;
        }
        self.wait_until(|own| own.is_announced(folder)).await;
        if claim.reservation.is_some() {
            self.wait_for_holders(folder).await;
        }
        let mut own = self.own_terms.lock();
        let is_witnessed = own.is_witnessed(folder, &self.membership);
        let Some(coordinated) = own.active_mut(folder) else {
            return Coordinated::Elsewhere(self.other_coordinator(folder).unwrap_or(self.own_id));
        };
        let at_reserved_name = coordinated.reserve(&claim, Instant::now());
        Coordinated::Here(ClaimReply {
            term_number: coordinated.term.number,
            run: self.run,
            is_witnessed,
            at_reserved_name,
        })
    }

    /// Keeps a claim's intents, under a new term if need be.
    fn apply(&self, claim: &Claim) -> Result<(), Coordinated<ClaimReply>> {
        let folder = &claim.folder;
        let mut own = self.own_terms.lock();
        if own.active_mut(folder).is_none() {
            if let Some(other) = self.other_coordinator(folder) {
                return Err(Coordinated::Elsewhere(other));
            }
            let is_take_over = self.terms.active(folder).is_some();
            if !own.begin(folder, self.terms.highest_number(folder), self.absent_members(), is_take_over) {
                return Err(Coordinated::Nowhere);
            }
            self.term_began.notify_one();
        }
        let outcome = own.active_mut(folder).map(|it| it.claim(claim, Instant::now())).unwrap_or_default();
        if outcome.is_widened {
            own.widen(folder);
        }
        if outcome.has_dropped {
            own.renumber(folder);
        }
        self.changed(own);
        Ok(())
    }

    pub async fn list(&self, ListIntents { folder, asker, names }: ListIntents) -> Coordinated<IntentPage> {
        // Under a first term, no call that has returned can be missing. And the lookup may hold the kernel's lock on
        // the folder, which the announcement waits for.
        let is_take_over = self.own_terms.lock().is_take_over(&folder);
        if is_take_over {
            self.wait_for_holders(&folder).await;
        }
        match self.own_terms.lock().active_mut(&folder) {
            Some(coordinated) => Coordinated::Here(coordinated.page(&names, asker, Instant::now())),
            None => self.other_coordinator(&folder).map_or(Coordinated::Nowhere, Coordinated::Elsewhere),
        }
    }

    async fn wait_until(&self, holds: impl Fn(&OwnTerms) -> bool) {
        loop {
            let progress = self.progress.notified();
            if holds(&self.own_terms.lock()) {
                return;
            }
            progress.await;
        }
    }

    /// Returns once every member has sent the intents that it had when the term began, unless it is lost. One whose
    /// daemon is only being replaced is not.
    async fn wait_for_holders(&self, folder: &str) {
        self.wait_until(|own| own.has_begun(folder)).await;
        let is_expected = |id| {
            id == self.own_id || self.membership.peer(id).is_some_and(|it| it.is_reachable() || it.may_be_restarting())
        };
        let gathered = self.wait_until(|own| own.has_heard_holders(folder, is_expected));
        let _ = tokio::time::timeout(GATHERING_TIMEOUT, gathered).await;
    }

    /// Returns once the members have been told of every change to the terms so far.
    pub async fn announced(&self) {
        let sequence = self.own_terms.lock().sequence_of_all_changes();
        self.wait_until(|own| own.has_finished(sequence)).await;
    }

    /// Wakes whoever has to act on a change that was made under this lock.
    fn changed(&self, own: MutexGuard<'_, OwnTerms>) {
        if own.has_news() {
            self.announcement_due.notify_one();
        }
        drop(own);
        self.progress.notify_waiters();
    }

    pub fn share_losses(&self) {
        let mut own = self.own_terms.lock();
        own.share_losses();
        self.changed(own);
    }

    /// Gives up those of the folders for which this node has heard of a later term.
    pub fn yield_to_later_terms<'a>(&self, folders: impl Iterator<Item = &'a String>) {
        let mut own = self.own_terms.lock();
        for folder in folders {
            let Some(number) = own.active_mut(folder).map(|coordinated| coordinated.term.number) else { continue };
            let is_later = |other: (u64, NodeId)| other > (number, self.own_id);
            if let Some(active) = self.terms.active(folder).filter(|it| is_later((it.number, it.coordinator))) {
                own.depose(folder, active.number);
            }
        }
        self.changed(own);
    }

    pub fn suspect<'a>(&self, members: impl IntoIterator<Item = &'a NodeId>) {
        let now = Instant::now();
        self.suspects.lock().extend(members.into_iter().map(|id| (*id, now)));
    }

    /// Those that this node or another cannot reach. A member that this node has forgotten counts for as long as
    /// another may still be waiting for it.
    fn absent_members(&self) -> BTreeSet<NodeId> {
        self.suspect(&self.membership.absent_writers());
        let remembered_for = self.membership.grace().saturating_mul(2);
        let mut suspects = self.suspects.lock();
        suspects.retain(|id, at| {
            let is_back = self.membership.peer(*id).is_some_and(|peer| peer.is_reachable()) && at.elapsed() > LINGER;
            *id != self.own_id && !is_back && at.elapsed() < remembered_for
        });
        suspects.keys().copied().collect()
    }

    pub(super) fn snapshot(&self) -> Announce {
        self.own_terms.lock().snapshot(self.own_id, self.run, &self.losses)
    }

    pub(super) async fn announcement_due(&self) {
        self.announcement_due.notified().await;
    }

    /// Begins a round. Returns what has changed since the last one, and the members that are to be audited.
    pub(super) fn begin_round(&self) -> (Announce, BTreeSet<NodeId>) {
        self.own_terms.lock().begin_round(self.own_id, self.run, &self.losses)
    }

    pub(super) fn acknowledged(&self, member: NodeId) -> Option<(Timestamp, u64)> {
        self.own_terms.lock().acknowledged(member)
    }

    /// `announce` was sent at `asked`.
    pub(super) fn record_reply(&self, member: NodeId, announce: &Announce, asked: Instant, reply: Acknowledgement) {
        self.suspect(&reply.absent);
        let mut own = self.own_terms.lock();
        own.record_acknowledgement(member, reply.run, announce.sequence);
        for Term { folder, number, .. } in &announce.terms {
            let Some(coordinated) = own.get_mut(folder).filter(|it| it.term.number == *number) else { continue };
            if reply.holding.contains(folder) {
                coordinated.expect_intents(member, reply.run);
            } else if coordinated.clear_member(member, asked) {
                own.renumber(folder);
            }
            if let Some((_, highest)) = reply.outdated.iter().find(|(outdated, _)| outdated == folder) {
                own.depose(folder, *highest);
            }
        }
    }

    pub(super) fn end_round(&self, sequence: u64) {
        let mut own = self.own_terms.lock();
        own.end_round(sequence, &self.membership);
        self.changed(own);
    }

    /// Looks after the terms for as long as there are any.
    pub async fn run(self: Arc<Self>) {
        loop {
            let is_idle = self.own_terms.lock().is_empty();
            if is_idle {
                self.term_began.notified().await;
            }
            // A peer that has returned or restarted is told of the terms, even if none has changed.
            self.announcement_due.notify_one();
            tokio::time::sleep(REVIEW_EVERY).await;
            self.review(LINGER).await;
        }
    }

    /// Ends the terms that could end, without lingering.
    pub async fn wind_down(&self) {
        self.review(Duration::ZERO).await;
        self.announced().await;
    }

    async fn review(&self, linger: Duration) {
        let taken = Instant::now();
        let (folders, changes) = self.review_members(linger, taken);
        if !changes.is_empty() {
            let to_peers = self.invalidations.announce(changes.clone(), Audience::PeersWithIntents);
            futures_util::join!(to_peers, self.service.invalidate(changes));
        }
        let now = Instant::now();
        let mut own = self.own_terms.lock();
        for folder in folders {
            let Some(coordinated) = own.get_mut(&folder) else { continue };
            coordinated.forget_stored(taken);
            let is_quiet = coordinated.members().is_empty() && coordinated.quiet_for(now) >= linger;
            if is_quiet && coordinated.stored_backlog(now).0 == 0 && own.is_announced(&folder) {
                own.end(&folder);
            }
        }
        self.changed(own);
    }

    /// Brings each term up to date with the membership. Returns the folders whose changes in the store are due to be
    /// passed on, and those changes.
    fn review_members(&self, linger: Duration, now: Instant) -> (Vec<String>, Vec<KeyInvalidation>) {
        let absent = self.absent_members();
        let mut due_folders = Vec::new();
        let mut changes = Vec::new();
        let mut own = self.own_terms.lock();
        for folder in own.folders() {
            let Some(coordinated) = own.get_mut(&folder) else { continue };
            coordinated.forget_withdrawn(LINGER, now);
            let has_dropped = self.drop_lost_members(coordinated, now);
            let members = coordinated.members();
            let quiet_for = coordinated.quiet_for(now);

            let writers = coordinated.writers();
            let mut idle = &absent - &writers;
            // A term that is about to end is not worth another announcement.
            if !members.is_empty()
                && !writers.contains(&self.own_id)
                && !coordinated.has_heard_from(self.own_id, linger, now)
            {
                idle.insert(self.own_id);
            }
            let is_narrowed = !idle.is_subset(&coordinated.term.idle);
            coordinated.term.idle.extend(idle);

            let (count, oldest) = coordinated.stored_backlog(now);
            if (members.is_empty() && quiet_for >= linger) || count >= MAX_STORED_CHANGES || oldest >= MAX_STORED_AGE {
                changes.extend(coordinated.stored_changes(now));
                due_folders.push(folder.clone());
            }
            let is_in_doubt = coordinated.term.is_deposed || coordinated.awaits_holders();
            let audit_every = if is_in_doubt { LINGER } else { AUDIT_EVERY };
            if quiet_for >= audit_every {
                own.audit(&folder, members, audit_every, now);
            }
            if is_narrowed {
                own.narrow(&folder);
            }
            if has_dropped {
                own.renumber(&folder);
            }
        }
        self.changed(own);
        (due_folders, changes)
    }

    /// Returns whether that has dropped any intents.
    fn drop_lost_members(&self, coordinated: &mut CoordinatedFolder, now: Instant) -> bool {
        let mut has_dropped = false;
        for id in coordinated.members().into_iter().filter(|id| *id != self.own_id) {
            match self.membership.peer(id) {
                Some(peer) if peer.is_reachable() => {}
                Some(peer) if peer.may_have_writes("") => coordinated.stop_awaiting(id),
                Some(_) | None => has_dropped |= coordinated.clear_member(id, now),
            }
        }
        has_dropped
    }
}
