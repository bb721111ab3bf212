//! The terms that a node has heard of. They say who coordinates a folder, and where an absent member may have files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, TableId};
use crate::clock::Timestamp;
use crate::group::journal_rows::JournalRows;
use crate::group::service::Expiry;
use crate::group::wire::{Announce, NodeId, Scope, Term};
use crate::sync::ReadMostly;

/// Names one term. A later one compares as greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TermId {
    pub number: u64,
    pub coordinator: NodeId,
    /// A coordinator that has restarted knows none of the intents.
    pub run: Timestamp,
}

/// This is also its record in the journal.
#[derive(Clone, Serialize, Deserialize)]
pub struct KnownTerm {
    pub term: Term,
    pub coordinator: NodeId,
    run: Timestamp,
    /// A later term has been seen for its folder. It does not count again when that one ends.
    is_superseded: bool,
}

impl KnownTerm {
    fn id(&self) -> TermId {
        TermId { number: self.term.number, coordinator: self.coordinator, run: self.run }
    }

    pub fn is_active(&self) -> bool {
        !self.is_superseded && !self.term.is_deposed
    }

    fn row_key(&self) -> Vec<u8> {
        [&self.coordinator.0, self.term.folder.as_bytes()].concat()
    }
}

/// The latest announcement of one coordinator that has been applied.
#[derive(Clone, Copy, PartialEq)]
struct Position {
    run: Timestamp,
    sequence: u64,
}

#[derive(Default)]
struct TermTable {
    by_folder: BTreeMap<String, BTreeMap<NodeId, KnownTerm>>,
    positions: BTreeMap<NodeId, Position>,
}

impl TermTable {
    fn active(&self, folder: &str) -> Option<TermId> {
        self.by_folder.get(folder)?.values().find(|known| known.is_active()).map(KnownTerm::id)
    }

    fn folders_of(&self, coordinator: NodeId) -> Vec<String> {
        let folders = self.by_folder.iter().filter(|(_, terms)| terms.contains_key(&coordinator));
        folders.map(|(folder, _)| folder.clone()).collect()
    }
}

/// Invariants:
/// - A folder has at most one active term.
/// - A term is removed only on its coordinator's word, or when that member is forgotten. One that has been taken over
///   stays, because the new coordinator knows nothing of the holders that it cannot reach.
pub struct Terms {
    table: ReadMostly<TermTable>,
    rows: JournalRows<KnownTerm>,
}

impl Terms {
    pub async fn load(journal: Arc<Catalog>) -> Self {
        let rows = JournalRows::<KnownTerm>::new(journal, TableId::Terms);
        let mut table = TermTable::default();
        for known in rows.load().await {
            table.by_folder.entry(known.term.folder.clone()).or_default().insert(known.coordinator, known);
        }
        Self { table: ReadMostly::new(table), rows }
    }

    pub async fn save(&self) {
        self.rows.save().await;
    }

    pub fn active(&self, folder: &str) -> Option<TermId> {
        self.table.read().active(folder)
    }

    pub fn highest_number(&self, folder: &str) -> u64 {
        let table = self.table.read();
        table.by_folder.get(folder).into_iter().flatten().map(|(_, known)| known.term.number).max().unwrap_or(0)
    }

    pub fn coordinators(&self) -> BTreeSet<NodeId> {
        self.table.read().by_folder.values().flat_map(BTreeMap::keys).copied().collect()
    }

    pub fn of(&self, coordinator: NodeId) -> Vec<KnownTerm> {
        self.table.read().by_folder.values().filter_map(|terms| terms.get(&coordinator).cloned()).collect()
    }

    /// Those of the folders in which the coordinator's term has been superseded, each with its highest number.
    pub fn outdated<'a>(&self, coordinator: NodeId, folders: impl Iterator<Item = &'a String>) -> Vec<(String, u64)> {
        let is_outdated = |folder: &&String| {
            let table = self.table.read();
            let known = table.by_folder.get(*folder).and_then(|terms| terms.get(&coordinator));
            known.is_some_and(|known| known.is_superseded && !known.term.is_deposed)
        };
        folders.filter(is_outdated).map(|folder| (folder.clone(), self.highest_number(folder))).collect()
    }

    /// The terms under which a member may have unsent files, in a scope or anywhere.
    pub fn implicating(&self, member: NodeId, scope: Option<&Scope>) -> Vec<KnownTerm> {
        let tree = scope.map_or("", |scope| &scope.tree);
        let user = scope.and_then(|scope| scope.owner.as_ref()).map(|owner| owner.uid);
        let implicates = |known: &&KnownTerm| {
            let Term { idle, users, .. } = &known.term;
            !idle.contains(&member) && user.map_or(!users.is_empty(), |uid| users.contains(&uid))
        };
        let table = self.table.read();
        let in_tree = table.by_folder.range(tree.to_owned()..).take_while(|(folder, _)| folder.starts_with(tree));
        in_tree.flat_map(|(_, terms)| terms.values()).filter(implicates).cloned().collect()
    }

    /// Returns what the node should stop trusting, or `None` if the announcement follows one that has not been applied.
    pub fn apply(&self, announce: &Announce) -> Option<Vec<Expiry>> {
        let Announce { from, run, sequence, follows, .. } = *announce;
        let mut table = self.table.write();
        let position = table.positions.get(&from).filter(|position| position.run == run);
        if position.is_some_and(|position| position.sequence >= sequence) {
            return Some(Vec::new());
        }
        if follows.is_some() && follows != position.map(|position| position.sequence) {
            return None;
        }
        table.positions.insert(from, Position { run, sequence });
        let mut expiries = Vec::new();
        for folder in &announce.ended {
            self.remove(&mut table, folder, from);
        }
        if follows.is_none() {
            let kept: BTreeSet<&String> = announce.terms.iter().map(|term| &term.folder).collect();
            for folder in table.folders_of(from).into_iter().filter(|folder| !kept.contains(folder)) {
                // It has ended while this node was away, so what was stored under it may have been missed.
                self.remove(&mut table, &folder, from);
                expiries.push(Expiry::Records(folder));
            }
        }
        for term in &announce.terms {
            let before = table.active(&term.folder);
            self.insert(&mut table, KnownTerm { term: term.clone(), coordinator: from, run, is_superseded: false });
            match (before, table.active(&term.folder)) {
                (None, Some(_)) => expiries.push(Expiry::KernelNames(term.folder.clone())),
                // The changes in the store that the earlier coordinator had yet to pass on are lost.
                (Some(before), after) if after != Some(before) => expiries.push(Expiry::Records(term.folder.clone())),
                _ => {}
            }
        }
        Some(expiries)
    }

    pub fn forget(&self, coordinator: NodeId) -> Vec<Expiry> {
        let mut table = self.table.write();
        table.positions.remove(&coordinator);
        let folders = table.folders_of(coordinator);
        for folder in &folders {
            self.remove(&mut table, folder, coordinator);
        }
        folders.into_iter().map(Expiry::Records).collect()
    }

    fn insert(&self, table: &mut TermTable, mut new: KnownTerm) {
        let terms = table.by_folder.entry(new.term.folder.clone()).or_default();
        if let Some(old) = terms.remove(&new.coordinator) {
            new.is_superseded = old.is_superseded && old.term.number == new.term.number;
        }
        if new.is_active()
            && let Some(rival) = terms.values_mut().find(|known| known.is_active())
        {
            if rival.id() > new.id() {
                new.is_superseded = true;
            } else {
                rival.is_superseded = true;
                self.rows.put(rival.row_key(), rival.clone());
            }
        }
        self.rows.put(new.row_key(), new.clone());
        terms.insert(new.coordinator, new);
    }

    fn remove(&self, table: &mut TermTable, folder: &str, coordinator: NodeId) {
        let Some(terms) = table.by_folder.get_mut(folder) else { return };
        if let Some(known) = terms.remove(&coordinator) {
            self.rows.delete(known.row_key());
        }
        if terms.is_empty() {
            table.by_folder.remove(folder);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::testing::journal;
    use crate::group::wire::ScopeOwner;

    const FOLDER: &str = "s3:bucket/run/";

    fn node(id: u64) -> NodeId {
        NodeId::from_u64(id)
    }

    /// Node 9 is idle under each term, and user 5 has written.
    fn announce(from: u64, sequence: u64, number: Option<u64>) -> Announce {
        let term = |number| Term {
            folder: FOLDER.into(),
            number,
            is_deposed: false,
            idle: [node(9)].into(),
            users: [5].into(),
        };
        Announce {
            from: node(from),
            run: Timestamp(1),
            sequence,
            follows: sequence.checked_sub(1).filter(|earlier| *earlier > 0),
            terms: number.map(term).into_iter().collect(),
            ended: number.is_none().then(|| FOLDER.into()).into_iter().collect(),
            losses: Vec::new(),
        }
    }

    #[tokio::test]
    async fn a_term_that_was_taken_over_still_implicates_its_members_and_never_counts_again() {
        let journal = journal();
        let terms = Terms::load(journal.clone()).await;
        assert_eq!(terms.apply(&announce(1, 1, Some(1))).unwrap(), [Expiry::KernelNames(FOLDER.into())]);
        assert_eq!(terms.apply(&announce(2, 1, Some(2))).unwrap(), [Expiry::Records(FOLDER.into())]);
        assert_eq!(terms.active(FOLDER).unwrap().coordinator, node(2));
        assert_eq!(terms.apply(&announce(2, 2, None)).unwrap(), []);
        terms.save().await;

        let terms = Terms::load(journal).await;
        terms.apply(&announce(1, 1, Some(1))).unwrap();
        assert_eq!(terms.active(FOLDER), None);
        assert_eq!(terms.outdated(node(1), [FOLDER.to_owned()].iter()), [(FOLDER.to_owned(), 1)]);
        assert_eq!(terms.implicating(node(1), None).len(), 1);
    }

    #[tokio::test]
    async fn announcements_apply_in_order_and_a_gap_takes_a_whole_one() {
        let terms = Terms::load(journal()).await;
        assert!(terms.apply(&announce(1, 2, Some(1))).is_none());
        terms.apply(&announce(1, 1, Some(1))).unwrap();
        assert!(terms.apply(&announce(1, 3, None)).is_none());
        let whole = Announce { follows: None, ended: Vec::new(), ..announce(1, 3, None) };
        assert_eq!(terms.apply(&whole).unwrap(), [Expiry::Records(FOLDER.into())]);
        terms.apply(&announce(1, 1, Some(1))).unwrap();
        assert_eq!(terms.active(FOLDER), None, "a late announcement brings no term back");
    }

    #[tokio::test]
    async fn a_member_is_implicated_only_in_the_tree_and_for_the_users_of_a_term() {
        let terms = Terms::load(journal()).await;
        terms.apply(&announce(1, 1, Some(1))).unwrap();
        let count = |member, tree: &str, uid: Option<u32>| {
            let owner = uid.map(|uid| ScopeOwner { uid, job: None });
            let scope = Scope { tree: tree.into(), marker_closed_at: None, owner, every_change: None };
            terms.implicating(node(member), Some(&scope)).len()
        };
        assert_eq!([count(3, FOLDER, None), count(3, "s3:bucket/", Some(5))], [1, 1]);
        assert_eq!([count(9, FOLDER, None), count(3, FOLDER, Some(6)), count(3, "s3:bucket/run/a/", None)], [0; 3]);
    }
}
