//! Everybody's intents in one folder, as its coordinator has them. There is no I/O and no clock here.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use crate::clock::{Instant, Timestamp};
use crate::group::wire::{
    Claim, Intent, IntentPage, Invalidation, KeyInvalidation, ListedIntent, NameRange, NameState, NodeId, StoredName,
    Term,
};

const NAMES_PER_PAGE: usize = 2000;

struct KeptIntent {
    state: NameState,
    run: Timestamp,
    sequence: u64,
    term_number: u64,
    received: Instant,
}

impl KeptIntent {
    /// A withdrawn one is kept for a moment, so that a claim that was overtaken cannot bring its intent back.
    fn is_withdrawn(&self) -> bool {
        self.state == NameState::default()
    }
}

struct StoredChange {
    invalidation: Invalidation,
    at: Instant,
}

#[derive(Default)]
struct Name {
    intents: BTreeMap<NodeId, KeptIntent>,
    /// By key, without the folder.
    stored: BTreeMap<String, StoredChange>,
}

/// What a call has done to the term.
#[derive(Default)]
pub struct Outcome {
    /// A member or a user that the term had cleared has an unsent file.
    pub is_widened: bool,
    /// Intents were dropped that nobody had withdrawn, so their names may have changed in the store unannounced.
    pub has_dropped: bool,
}

/// Invariant: a member that has an unsent file here, or that is unaccounted for, is not among the term's idle ones.
pub struct CoordinatedFolder {
    pub term: Term,
    names: BTreeMap<String, Name>,
    /// The runs of holders that have sent all of their intents under this term number.
    complete: BTreeSet<(NodeId, Timestamp)>,
    /// Those that have said that they have some, and have yet to send them.
    awaited: BTreeSet<NodeId>,
    /// Those that may have some, and have not been asked.
    unaccounted: BTreeSet<NodeId>,
    claimed_at: Instant,
}

impl CoordinatedFolder {
    pub fn new(term: Term, unaccounted: BTreeSet<NodeId>, now: Instant) -> Self {
        let (complete, awaited) = Default::default();
        Self { term, names: BTreeMap::new(), complete, awaited, unaccounted, claimed_at: now }
    }

    /// Every holder will send its intents again.
    pub fn renumber(&mut self, number: u64) {
        self.term.number = number;
        self.term.is_deposed = false;
        self.complete.clear();
    }

    pub fn awaits_holders(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// The members that may have intents here which they have yet to send.
    pub fn unheard(&self) -> impl Iterator<Item = NodeId> {
        self.awaited.iter().chain(&self.unaccounted).copied()
    }

    pub fn claim(&mut self, claim: &Claim, now: Instant) -> Outcome {
        let mut outcome = Outcome::default();
        self.claimed_at = now;
        for intent in &claim.intents {
            self.keep(claim, intent, now);
            if let Some(user) = intent.state.unsent_by {
                outcome.is_widened |= self.term.idle.remove(&claim.holder) | self.term.users.insert(user);
            }
        }
        if claim.is_complete {
            let number = self.term.number;
            let is_outdated = |kept: &KeptIntent| kept.run != claim.run || kept.term_number != number;
            outcome.has_dropped = self.drop_intents(claim.holder, is_outdated);
            self.complete.insert((claim.holder, claim.run));
            self.awaited.remove(&claim.holder);
            self.unaccounted.remove(&claim.holder);
        }
        outcome
    }

    /// Takes the claim's reservation, unless the page that is returned has another node's intent.
    pub fn reserve(&mut self, claim: &Claim, now: Instant) -> IntentPage {
        let Some(reservation) = &claim.reservation else { return IntentPage::default() };
        let others = self.page(&NameRange::Only(reservation.name.clone()), claim.holder, now);
        if others.intents.is_empty() {
            self.claimed_at = now;
            self.keep(claim, reservation, now);
        }
        others
    }

    fn keep(&mut self, claim: &Claim, intent: &Intent, now: Instant) {
        let name = self.names.entry(intent.name.clone()).or_default();
        for StoredName { key, invalidation, age } in &intent.stored {
            let at = now.checked_sub(*age).unwrap_or(now);
            if name.stored.get(key).is_none_or(|known| known.at <= at) {
                name.stored.insert(key.clone(), StoredChange { invalidation: invalidation.clone(), at });
            }
        }
        let is_later = |kept: &KeptIntent| kept.run == claim.run && kept.sequence > intent.sequence;
        if !name.intents.get(&claim.holder).is_some_and(is_later) {
            let kept = KeptIntent {
                state: intent.state.clone(),
                run: claim.run,
                sequence: intent.sequence,
                term_number: self.term.number,
                received: now,
            };
            name.intents.insert(claim.holder, kept);
        }
    }

    /// Returns whether any of them had not been withdrawn.
    fn drop_intents(&mut self, holder: NodeId, is_unwanted: impl Fn(&KeptIntent) -> bool) -> bool {
        let mut has_dropped = false;
        for name in self.names.values_mut() {
            if name.intents.get(&holder).is_some_and(&is_unwanted) {
                has_dropped |= name.intents.remove(&holder).is_some_and(|kept| !kept.is_withdrawn());
            }
        }
        has_dropped
    }

    /// A member says that it has intents here.
    pub fn expect_intents(&mut self, holder: NodeId, run: Timestamp) {
        if !self.term.is_deposed && !self.complete.contains(&(holder, run)) {
            self.awaited.insert(holder);
        }
    }

    /// A member had no intent here at some time after `asked`. Returns whether that has dropped any.
    pub fn clear_member(&mut self, member: NodeId, asked: Instant) -> bool {
        self.awaited.remove(&member);
        self.unaccounted.remove(&member);
        self.drop_intents(member, |kept| kept.received < asked)
    }

    /// A member that was awaited cannot be reached.
    pub fn stop_awaiting(&mut self, member: NodeId) {
        if self.awaited.remove(&member) && !self.term.idle.contains(&member) {
            self.unaccounted.insert(member);
        }
    }

    fn intents(&self) -> impl Iterator<Item = (NodeId, &KeptIntent)> {
        self.names.values().flat_map(|name| &name.intents).map(|(holder, kept)| (*holder, kept))
    }

    /// The members that keep the term from ending.
    pub fn members(&self) -> BTreeSet<NodeId> {
        let holders = self.intents().filter(|(_, kept)| !kept.is_withdrawn()).map(|(holder, _)| holder);
        holders.chain(self.unheard()).collect()
    }

    /// The members that cannot be called idle.
    pub fn writers(&self) -> BTreeSet<NodeId> {
        let holders = self.intents().filter(|(_, kept)| kept.state.unsent_by.is_some()).map(|(holder, _)| holder);
        holders.chain(self.unheard()).collect()
    }

    /// Whether an intent of this holder has changed within `span`.
    pub fn has_heard_from(&self, holder: NodeId, span: Duration, now: Instant) -> bool {
        self.intents().any(|(other, kept)| other == holder && now - kept.received < span)
    }

    pub fn quiet_for(&self, now: Instant) -> Duration {
        now - self.claimed_at
    }

    pub fn page(&self, range: &NameRange, asker: NodeId, now: Instant) -> IntentPage {
        let bounds = match range {
            NameRange::Only(name) => (Bound::Included(name.as_str()), Bound::Included(name.as_str())),
            NameRange::After(name) => (Bound::Excluded(name.as_str()), Bound::Unbounded),
        };
        let mut page = IntentPage::default();
        for (count, (name, Name { intents, stored })) in (1..).zip(self.names.range::<str, _>(bounds)) {
            for (&holder, kept) in intents.iter().filter(|(holder, _)| **holder != asker) {
                let listed = |pending| ListedIntent { name: name.clone(), holder, sequence: kept.sequence, pending };
                page.intents.extend(kept.state.pending.clone().map(listed));
            }
            for (key, StoredChange { invalidation, at }) in stored {
                page.stored.push(StoredName { key: key.clone(), invalidation: invalidation.clone(), age: now - *at });
            }
            if count == NAMES_PER_PAGE {
                page.ends_at = Some(name.clone());
                break;
            }
        }
        page
    }

    /// The changes in the store that have yet to be passed on to every member.
    pub fn stored_changes(&self, now: Instant) -> Vec<KeyInvalidation> {
        let changes = self.names.values().flat_map(|name| &name.stored);
        let for_members = |(key, change): (&String, &StoredChange)| KeyInvalidation {
            address: [self.term.folder.as_str(), key].concat(),
            invalidation: change.invalidation.clone(),
            age: now - change.at,
        };
        changes.map(for_members).collect()
    }

    /// How many of those there are, and the age of the oldest.
    pub fn stored_backlog(&self, now: Instant) -> (usize, Duration) {
        let ages = self.names.values().flat_map(|name| name.stored.values()).map(|change| now - change.at);
        ages.fold((0, Duration::ZERO), |(count, oldest), age| (count + 1, oldest.max(age)))
    }

    /// Forgets the changes that `stored_changes` gave at `taken`, unless their names have been claimed since.
    pub fn forget_stored(&mut self, taken: Instant) {
        for name in self.names.values_mut() {
            if name.intents.values().all(|kept| kept.received < taken) {
                name.stored.clear();
            }
        }
    }

    pub fn forget_withdrawn(&mut self, older_than: Duration, now: Instant) {
        self.names.retain(|_, name| {
            name.intents.retain(|_, kept| !kept.is_withdrawn() || now - kept.received < older_than);
            !name.intents.is_empty() || !name.stored.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::wire::PendingName;

    fn folder(now: Instant) -> CoordinatedFolder {
        let idle = [NodeId::from_u64(1)].into();
        let term = Term { folder: "s3:b/".into(), number: 1, is_deposed: false, idle, users: [].into() };
        CoordinatedFolder::new(term, BTreeSet::new(), now)
    }

    fn intent(sequence: u64, is_pending: bool) -> Intent {
        let pending = NameState { pending: Some(PendingName::Removed), unsent_by: Some(7) };
        let state = if is_pending { pending } else { NameState::default() };
        Intent { name: "name".into(), sequence, state, stored: Vec::new() }
    }

    fn claim(holder: u64, run: i64, intents: Vec<Intent>) -> Claim {
        let holder = NodeId::from_u64(holder);
        Claim { folder: "s3:b/".into(), holder, run: Timestamp(run), intents, is_complete: true, reservation: None }
    }

    #[test]
    fn an_unsent_file_widens_the_term_once_and_an_overtaken_claim_changes_nothing() {
        let now = Instant::now();
        let mut folder = folder(now);
        assert!(folder.claim(&claim(1, 1, vec![intent(1, true)]), now).is_widened);
        assert!(!folder.claim(&claim(1, 1, vec![intent(2, true)]), now).is_widened);
        folder.claim(&claim(1, 1, vec![intent(4, false)]), now);
        folder.claim(&claim(1, 1, vec![intent(3, true)]), now);
        assert!(folder.members().is_empty());
    }

    #[test]
    fn a_holder_that_has_restarted_keeps_only_what_it_claims_again() {
        let now = Instant::now();
        let mut folder = folder(now);
        folder.claim(&claim(1, 1, vec![intent(9, true)]), now);
        assert!(!folder.claim(&claim(1, 2, vec![intent(1, true)]), now).has_dropped);
        assert!(folder.claim(&claim(1, 3, Vec::new()), now).has_dropped);
        assert!(folder.writers().is_empty());
    }

    #[test]
    fn a_name_is_reserved_for_one_node_which_may_ask_again() {
        let now = Instant::now();
        let mut folder = folder(now);
        let mut is_granted = |holder| {
            let claim = Claim { reservation: Some(intent(1, true)), ..claim(holder, 1, Vec::new()) };
            folder.reserve(&claim, now).intents.is_empty()
        };
        assert_eq!([is_granted(1), is_granted(2), is_granted(1)], [true, false, true]);
    }
}
