//! This node's intents, and telling each folder's coordinator of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::Notify;

use super::router::Router;
use super::terms::{TermId, Terms};
use crate::clock::{Instant, Timestamp};
use crate::group::invalidations::{Audience, InvalidationQueue};
use crate::group::wire::{
    Claim, Intent, IntentPage, Invalidation, KeyInvalidation, Member, NameState, NodeId, PendingName, StoredName,
};
use crate::paths;
use crate::sync::Mutex;

const REVIEW_EVERY: Duration = Duration::from_millis(500);
const PARALLEL_FOLDERS: usize = 256;
const INTENTS_PER_CLAIM: usize = 2000;
/// A claim is sent again when the coordinator changes under it.
const MAX_ATTEMPTS: usize = 4;

#[derive(Default)]
struct HeldName {
    state: NameState,
    /// What the name is about to become.
    reservation: Option<PendingName>,
    /// By key: the changes in the store that no coordinator has taken yet.
    stored: BTreeMap<String, (Invalidation, Instant)>,
    sequence: u64,
}

impl HeldName {
    /// What others are told.
    fn shown(&self) -> NameState {
        let is_made = matches!(self.state.pending, Some(PendingName::Open { .. } | PendingName::Closed(_)));
        let pending = self.reservation.clone().filter(|_| !is_made).or(self.state.pending.clone());
        NameState { pending, ..self.state }
    }

    fn intent(&self, name: &str) -> Intent {
        let stored = |(key, (invalidation, at)): (&String, &(Invalidation, Instant))| StoredName {
            key: key.clone(),
            invalidation: invalidation.clone(),
            age: at.elapsed(),
        };
        let stored = self.stored.iter().map(stored).collect();
        Intent { name: name.to_owned(), sequence: self.sequence, state: self.shown(), stored }
    }
}

#[derive(Default)]
struct HeldFolder {
    /// A name stays until its coordinator knows that it has been withdrawn.
    names: BTreeMap<String, HeldName>,
    untold: BTreeSet<String>,
    /// The term whose coordinator has all the others.
    told: Option<TermId>,
    is_witnessed: bool,
    /// Held through a claim, so that changes which come meanwhile share the next.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl HeldFolder {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.turn) > 1
    }

    /// Whoever these intents were for has them.
    fn record_told(&mut self, intents: &[Intent]) {
        for Intent { name, sequence, .. } in intents {
            let Some(held) = self.names.get_mut(name).filter(|held| held.sequence == *sequence) else { continue };
            held.stored.clear();
            self.untold.remove(name);
            if held.shown() == NameState::default() {
                self.names.remove(name);
            }
        }
    }
}

#[derive(Default)]
struct HeldFolders {
    by_address: BTreeMap<String, HeldFolder>,
    /// Those that the background task should look at now.
    due: BTreeSet<String>,
}

/// How a claim has ended.
struct Claimed {
    is_witnessed: bool,
    at_reserved_name: IntentPage,
}

/// A name that this node is about to make. Dropping it leaves whatever `record` has said of the name.
pub struct Reservation {
    holder: Arc<Holder>,
    address: String,
    is_granted: bool,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // A claim that was cut short may have been granted all the same.
        self.holder.change(&self.address, !self.is_granted, |held| held.reservation = None);
    }
}

pub struct Reserved {
    /// This is `None` if another node has an intent for the name.
    pub reservation: Option<Reservation>,
    /// That intent, and what has happened to the name in the store.
    pub others: IntentPage,
    /// Whether enough members know of the coordinator that no other can have given the name away.
    pub is_witnessed: bool,
}

/// Recording an intent only touches memory. A background task tells the coordinator, and a caller that must know that
/// it has been told calls `tell`. Every address is that of a name, with no suffix.
pub struct Holder {
    own_id: NodeId,
    run: Timestamp,
    folders: Mutex<HeldFolders>,
    last_sequence: AtomicU64,
    wake: Notify,
    terms: Arc<Terms>,
    router: Arc<Router>,
    invalidations: InvalidationQueue,
}

impl Holder {
    pub(super) fn new(
        me: &Member,
        terms: Arc<Terms>,
        router: Arc<Router>,
        invalidations: InvalidationQueue,
    ) -> Arc<Self> {
        Arc::new(Self {
            own_id: me.id,
            run: me.started,
            folders: Mutex::default(),
            last_sequence: AtomicU64::new(0),
            wake: Notify::new(),
            terms,
            router,
            invalidations,
        })
    }

    /// The calls for one name must come in the order of its changes.
    pub fn record(&self, address: &str, state: NameState) {
        self.change(address, false, |held| held.state = state);
    }

    /// This node has changed `key`, which is one of the keys of a name, without its folder.
    pub fn record_stored(&self, address: &str, key: &str, invalidation: Invalidation) {
        self.change(address, true, |held| drop(held.stored.insert(key.to_owned(), (invalidation, Instant::now()))));
    }

    /// Has the coordinator told of a name again, in case what it has is out of date.
    pub fn repeat(&self, address: &str) {
        self.change(address, true, |_| {});
    }

    fn next_sequence(&self) -> u64 {
        self.last_sequence.fetch_add(1, Relaxed) + 1
    }

    fn change(&self, address: &str, must_tell: bool, change: impl FnOnce(&mut HeldName)) {
        let (folder, name) = paths::split(address);
        let mut folders = self.folders.lock();
        let known = folders.by_address.get_mut(folder).and_then(|held| held.names.remove(name));
        let was_known = known.is_some();
        let mut held = known.unwrap_or_default();
        let before = held.shown();
        change(&mut held);
        let has_changed = must_tell || held.shown() != before;
        if !has_changed && !was_known {
            return;
        }
        let held_folder = folders.by_address.entry(folder.to_owned()).or_default();
        if has_changed {
            held.sequence = self.next_sequence();
            held_folder.untold.insert(name.to_owned());
        }
        held_folder.names.insert(name.to_owned(), held);
        if has_changed {
            folders.due.insert(folder.to_owned());
            self.wake.notify_one();
        }
    }

    /// The terms of these folders have changed.
    pub(super) fn look_again<'a>(&self, changed: impl Iterator<Item = &'a String>) {
        let mut folders = self.folders.lock();
        for folder in changed {
            if folders.by_address.contains_key(folder) {
                folders.due.insert(folder.clone());
                self.wake.notify_one();
            }
        }
    }

    /// Whether this node has intents in a folder, or is about to, that no coordinator but this one answers for.
    pub(super) fn relies_on(&self, coordinator: NodeId, folder: &str) -> bool {
        let folders = self.folders.lock();
        let Some(held) = folders.by_address.get(folder) else { return false };
        let told_another = held.told.filter(|told| told.coordinator != coordinator);
        !(held.is_witnessed && told_another.is_some() && told_another == self.terms.active(folder))
    }

    pub(super) fn is_claiming(&self) -> bool {
        self.folders.lock().by_address.values().any(HeldFolder::is_in_use)
    }

    /// Returns once the coordinators of these folders have every intent that has been recorded so far.
    ///
    /// False if that cannot be done, or too few members know of a term. A commit marker on another node could then miss
    /// this node's files, so the caller must not let them count as closed before they are in the store.
    pub async fn tell(&self, folders: BTreeSet<String>) -> bool {
        let tell =
            |folder: String| async move { self.claim_in_turn(&folder, None).await.is_some_and(|it| it.is_witnessed) };
        let outcomes: Vec<bool> = stream::iter(folders).map(tell).buffer_unordered(PARALLEL_FOLDERS).collect().await;
        outcomes.into_iter().all(|is_witnessed| is_witnessed)
    }

    /// Those in which this node has intents.
    pub fn folders_within(&self, tree: &str) -> BTreeSet<String> {
        let folders = self.folders.lock();
        let from_tree = folders.by_address.range(tree.to_owned()..).map(|(folder, _)| folder);
        from_tree.take_while(|folder| folder.starts_with(tree)).cloned().collect()
    }

    /// Of the nodes that reserve a name at once, one gets it. If no coordinator can be had, each does, and the store's
    /// condition decides later.
    pub async fn reserve(self: &Arc<Self>, address: String, pending: PendingName) -> Reserved {
        let (folder, name) = paths::split(&address);
        let mut reservation = Reservation { holder: self.clone(), address: address.clone(), is_granted: false };
        let Some(Claimed { at_reserved_name: others, is_witnessed }) =
            self.claim_in_turn(folder, Some((name, pending))).await
        else {
            return Reserved { reservation: Some(reservation), others: IntentPage::default(), is_witnessed: false };
        };
        reservation.is_granted = others.intents.is_empty();
        Reserved { reservation: Some(reservation).filter(|reservation| reservation.is_granted), others, is_witnessed }
    }

    pub(super) async fn run(self: Arc<Self>) {
        let mut reviewed = Instant::now();
        loop {
            let is_idle = self.folders.lock().by_address.is_empty();
            if is_idle {
                self.wake.notified().await;
            } else {
                let _ = tokio::time::timeout_at(reviewed + REVIEW_EVERY, self.wake.notified()).await;
            }
            let mut due = std::mem::take(&mut self.folders.lock().due);
            if reviewed.elapsed() >= REVIEW_EVERY {
                reviewed = Instant::now();
                due.extend(self.review());
            }
            self.tell(due).await;
        }
    }

    /// Some of the folders whose coordinators lack something, or are lost.
    fn review(&self) -> Vec<String> {
        let mut folders = self.folders.lock();
        folders.by_address.retain(|_, held| !held.names.is_empty() || held.is_in_use());
        let behind = folders.by_address.iter().filter(|(folder, held)| !self.is_up_to_date(folder, held));
        fastrand::choose_multiple(behind.map(|(folder, _)| folder.clone()), PARALLEL_FOLDERS)
    }

    fn is_up_to_date(&self, folder: &str, held: &HeldFolder) -> bool {
        let is_told = held.told.is_some_and(|told| self.router.is_reachable(told.coordinator));
        held.untold.is_empty() && held.is_witnessed && is_told && held.told == self.terms.active(folder)
    }

    async fn claim_in_turn(&self, folder: &str, reserved: Option<(&str, PendingName)>) -> Option<Claimed> {
        let turn = self.folders.lock().by_address.entry(folder.to_owned()).or_default().turn.clone();
        let own_turn = turn.lock_owned().await;
        let claimed = self.claim(folder, reserved).await;
        if claimed.is_none() {
            self.announce_directly(folder).await;
        }
        drop(own_turn);
        let mut folders = self.folders.lock();
        if folders.by_address.get(folder).is_some_and(|held| held.names.is_empty() && !held.is_in_use()) {
            folders.by_address.remove(folder);
        }
        claimed
    }

    /// The caller has the folder's turn, so the folder stays in the map.
    fn with_folder<T: Default>(&self, folder: &str, work: impl FnOnce(&mut HeldFolder) -> T) -> T {
        self.folders.lock().by_address.get_mut(folder).map(work).unwrap_or_default()
    }

    /// The intents that the folder's coordinator lacks, and whether those are all. `None` if it lacks nothing.
    fn untold(&self, folder: &str, must_claim: bool) -> Option<(Vec<Intent>, bool)> {
        self.with_folder(folder, |held| {
            if !must_claim && (held.names.is_empty() || self.is_up_to_date(folder, held)) {
                return None;
            }
            let is_complete = held.told.is_none() || held.told != self.terms.active(folder);
            let intent = |name: &String| Some(held.names.get(name)?.intent(name));
            let intents = match is_complete {
                true => held.names.keys().filter_map(intent).collect(),
                false => held.untold.iter().filter_map(intent).collect(),
            };
            Some((intents, is_complete))
        })
    }

    async fn claim(&self, folder: &str, reserved: Option<(&str, PendingName)>) -> Option<Claimed> {
        for _ in 0..MAX_ATTEMPTS {
            let Some((intents, is_complete)) = self.untold(folder, reserved.is_some()) else {
                return Some(Claimed { is_witnessed: true, at_reserved_name: IntentPage::default() });
            };
            let reservation = reserved.clone().map(|(name, pending)| {
                let unsent_by = self.with_folder(folder, |held| held.names.get(name)?.state.unsent_by);
                let state = NameState { pending: Some(pending), unsent_by };
                Intent { name: name.to_owned(), sequence: self.next_sequence(), state, stored: Vec::new() }
            });
            let (term, claimed) = self.send(folder, &intents, is_complete, reservation.clone()).await?;
            let is_settled = self.with_folder(folder, |held| {
                // A later coordinator may have asked this node for its intents before it had these.
                let is_superseded = self.terms.active(folder) > term;
                if term.is_none() || is_superseded || (!is_complete && held.told != term) {
                    held.told = None;
                    return false;
                }
                held.told = term;
                held.is_witnessed = claimed.is_witnessed;
                held.record_told(&intents);
                if let Some(granted) = reservation.filter(|_| claimed.at_reserved_name.intents.is_empty()) {
                    let name = held.names.entry(granted.name).or_default();
                    name.reservation = granted.state.pending;
                    name.sequence = name.sequence.max(granted.sequence);
                }
                true
            });
            if is_settled {
                return Some(claimed);
            }
        }
        None
    }

    /// The term is `None` if the parts of the claim have gone to different ones.
    async fn send(
        &self,
        folder: &str,
        intents: &[Intent],
        is_complete: bool,
        reservation: Option<Intent>,
    ) -> Option<(Option<TermId>, Claimed)> {
        let claim_of = |intents: &[Intent], is_complete, reservation| {
            let folder = folder.to_owned();
            Claim { folder, holder: self.own_id, run: self.run, intents: intents.to_vec(), is_complete, reservation }
        };
        let (earlier, last) = intents.split_at(intents.len().saturating_sub(INTENTS_PER_CLAIM));
        let mut terms = BTreeSet::new();
        for part in earlier.chunks(INTENTS_PER_CLAIM) {
            terms.insert(self.router.claim(claim_of(part, false, None)).await?.0);
        }
        let (term, reply) = self.router.claim(claim_of(last, is_complete, reservation)).await?;
        let term = Some(term).filter(|term| terms.iter().all(|earlier| earlier == term));
        Some((term, Claimed { is_witnessed: reply.is_witnessed, at_reserved_name: reply.at_reserved_name }))
    }

    /// With no coordinator to do it, this node tells every member what it has changed in the store.
    async fn announce_directly(&self, folder: &str) {
        let intents: Vec<Intent> = self.with_folder(folder, |held| {
            held.told = None;
            held.untold.iter().filter_map(|name| Some(held.names.get(name)?.intent(name))).collect()
        });
        let for_members = |StoredName { key, invalidation, age }: &StoredName| KeyInvalidation {
            address: [folder, key].concat(),
            invalidation: invalidation.clone(),
            age: *age,
        };
        let changes: Vec<_> = intents.iter().flat_map(|intent| &intent.stored).map(for_members).collect();
        if !changes.is_empty() {
            self.invalidations.announce(changes, Audience::PeersWithIntents).await;
        }
        self.with_folder(folder, |held| held.record_told(&intents));
    }
}
