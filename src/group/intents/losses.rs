//! Where nodes that were written off may have had unsent files. A commit marker or a delete that was made before such a
//! loss, and may depend on those files, is called off.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, TableId};
use crate::clock::Timestamp;
use crate::group::journal_rows::JournalRows;
use crate::group::wire::{LostWrites, Scope, SharedLoss, Term};
use crate::paths;
use crate::sync::Mutex;

/// A node that stays away for longer than this, or through more losses, does not learn of its own.
const REMEMBERED_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_LOSSES: usize = 128;
/// Past this, a loss names the tree that holds all of its folders.
const MAX_FOLDERS: usize = 16;

/// This is also its record in the journal.
#[derive(Clone, Serialize, Deserialize)]
pub struct Loss {
    pub writes: LostWrites,
    /// When the node was written off, by this node's clock.
    pub at: Timestamp,
    /// It was found by a node that reached enough of the group, so others may be told.
    is_binding: bool,
}

impl Loss {
    /// Of a node that has been written off just now, anywhere in a tree.
    pub fn now(node: String, tree: String) -> Self {
        Self { writes: LostWrites::in_trees(node, vec![tree]), at: Timestamp::now(), is_binding: false }
    }

    fn row_key(&self) -> Vec<u8> {
        [&self.at.0.to_be_bytes(), self.writes.node.as_bytes()].concat()
    }
}

impl LostWrites {
    /// `None` if there are no trees.
    pub(super) fn in_any(node: String, trees: BTreeSet<String>) -> Option<Self> {
        (!trees.is_empty()).then(|| Self::in_trees(node, trees.into_iter().collect()))
    }

    fn in_trees(node: String, trees: Vec<String>) -> Self {
        Self { node, folders: Vec::new(), trees, users: None }
    }

    /// `None` if there are no terms.
    pub(super) fn in_folders(node: String, terms: Vec<Term>) -> Option<Self> {
        let users = Some(terms.iter().flat_map(|term| &term.users).copied().collect());
        let mut folders: Vec<String> = terms.into_iter().map(|term| term.folder).collect();
        folders.dedup();
        let first = folders.first()?;
        if folders.len() <= MAX_FOLDERS {
            return Some(Self { node, folders, trees: Vec::new(), users });
        }
        let holds_all = |tree: &&str| folders.iter().all(|folder| folder.starts_with(tree));
        let tree = std::iter::once(first.as_str()).chain(paths::folders_above(first)).find(holds_all)?;
        Some(Self { users, ..Self::in_trees(node, vec![tree.to_owned()]) })
    }

    fn concerns(&self, scope: &Scope) -> bool {
        let is_in_scope = self.folders.iter().chain(&self.trees).any(|place| place.starts_with(&scope.tree));
        let is_around_scope = self.trees.iter().any(|tree| scope.tree.starts_with(tree));
        let users = self.users.as_ref().zip(scope.owner.as_ref());
        (is_in_scope || is_around_scope) && users.is_none_or(|(users, owner)| users.contains(&owner.uid))
    }
}

pub struct Losses {
    /// The oldest comes first.
    list: Mutex<Vec<Loss>>,
    rows: JournalRows<Loss>,
}

impl Losses {
    pub async fn load(journal: Arc<Catalog>) -> Self {
        let rows = JournalRows::new(journal, TableId::Losses);
        Self { list: Mutex::new(rows.load().await), rows }
    }

    pub async fn save(&self) {
        self.rows.save().await;
    }

    /// For a node that this one writes off now.
    pub fn record(&self, writes: LostWrites, is_binding: bool) {
        tracing::warn!(node = writes.node, "writing off a member that may have had unsent files");
        self.add(&mut self.list.lock(), Loss { writes, at: Timestamp::now(), is_binding });
    }

    /// Every member writes a node off by itself, so equal losses that are less than `grace` apart are one.
    pub fn take_in(&self, shared: &[SharedLoss], grace: Duration) {
        let mut list = self.list.lock();
        for SharedLoss { writes, age } in shared {
            let at = Timestamp::now().minus(*age);
            let is_near = |other: Timestamp| at.since(other).max(other.since(at)) < grace;
            if !list.iter().any(|known| known.writes == *writes && is_near(known.at)) {
                self.add(&mut list, Loss { writes: writes.clone(), at, is_binding: true });
            }
        }
    }

    fn add(&self, list: &mut Vec<Loss>, loss: Loss) {
        self.rows.put(loss.row_key(), loss.clone());
        let position = list.partition_point(|known| known.at <= loss.at);
        list.insert(position, loss);
        let surplus = list.len().saturating_sub(MAX_LOSSES);
        for old in list.drain(..surplus) {
            self.rows.delete(old.row_key());
        }
    }

    /// Those that peers may be told of, in a scope or anywhere.
    pub fn binding(&self, scope: Option<&Scope>) -> Vec<SharedLoss> {
        let list = self.list.lock();
        let wanted =
            list.iter().filter(|loss| loss.is_binding && scope.is_none_or(|scope| loss.writes.concerns(scope)));
        let shared =
            wanted.map(|loss| SharedLoss { writes: loss.writes.clone(), age: Timestamp::now().since(loss.at) });
        shared.filter(|loss| loss.age < REMEMBERED_FOR).collect()
    }

    pub fn latest(&self, scope: &Scope) -> Option<Loss> {
        // One from the future is from before the clock was set back, and would call off every new marker.
        let now = Timestamp::now();
        self.list.lock().iter().rfind(|loss| loss.at <= now && loss.writes.concerns(scope)).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lost_in(folders: impl Iterator<Item = String>) -> LostWrites {
        let term = |folder| Term { folder, number: 1, is_deposed: false, idle: [].into(), users: [0].into() };
        LostWrites::in_folders("node".into(), folders.map(term).collect()).unwrap()
    }

    fn concerns(lost: &LostWrites, tree: &str) -> bool {
        lost.concerns(&Scope { tree: tree.into(), marker_closed_at: None, owner: None, every_change: None })
    }

    #[test]
    fn a_loss_concerns_the_markers_in_and_above_its_folders() {
        let lost = lost_in(["s3:b/run/1/".to_owned()].into_iter());
        assert!(concerns(&lost, "s3:b/run/1/") && concerns(&lost, "s3:b/"));
        assert!(!concerns(&lost, "s3:b/run/2/") && !concerns(&lost, "s3:b/run/1/below/"));
    }

    #[test]
    fn many_folders_become_the_tree_around_them() {
        let lost = lost_in((0..=MAX_FOLDERS).map(|rank| format!("s3:b/run/1/{rank}/")));
        assert_eq!(lost.trees, ["s3:b/run/1/"]);
        assert!(concerns(&lost, "s3:b/run/1/7/") && !concerns(&lost, "s3:b/run/2/"));
    }
}
