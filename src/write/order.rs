//! The order in which changes may reach the store. Pure.
//!
//! - A marker goes after every file closed earlier at or below its folder.
//! - A delete goes after every file closed earlier, and after the delete of a marker above it.
//! - A file that is removed and written again also goes after the delete of a marker above it.
//! - Nothing overwrites or deletes a key that a pending rename still has to copy.
//! - A folder's own marker goes last, and a delete that clears the way for a put goes first.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;

use serde::{Deserialize, Serialize};

use crate::clock::Timestamp;
use crate::paths;
use crate::store::LINK_SUFFIX;

pub const MAX_CHAIN: usize = 64;

/// A moment in the order of closes, renames and unlinks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Seq(pub u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub is_delete: bool,
    pub is_marker: bool,
    /// A put at a key whose delete had not gone out yet.
    pub recreates: bool,
    pub copy_from: Option<String>,
    /// The earliest close that the store does not reflect yet. Others wait for this.
    pub owed_since: Option<Seq>,
    /// The latest close. This says what the item itself waits for.
    pub closed: Seq,
    /// The same by the clock, which orders markers that different nodes write side by side.
    pub closed_at: Timestamp,
}

#[derive(Default)]
pub struct Order {
    items: BTreeMap<String, Item>,
    owed_files: BTreeSet<(Seq, String)>,
    /// From source to destination.
    copies: HashMap<String, String>,
    /// By folder, then key.
    marker_deletes: BTreeSet<(String, String)>,
    now: Seq,
    /// Every delete counts as at least this late.
    delete_fence: Seq,
}

fn is_folder(key: &str) -> bool {
    key.ends_with('/')
}

/// The path that a key stands for.
pub fn path_of(key: &str) -> &str {
    key.strip_suffix('/').or(key.strip_suffix(LINK_SUFFIX)).unwrap_or(key)
}

impl Order {
    pub fn tick(&mut self) -> Seq {
        self.now.0 += 1;
        self.now
    }

    pub fn advance_to(&mut self, moment: Seq) {
        self.now = self.now.max(moment);
    }

    pub fn get(&self, key: &str) -> Option<&Item> {
        self.items.get(key)
    }

    pub fn insert(&mut self, key: &str, item: Item) {
        self.remove(key);
        self.now = self.now.max(item.closed);
        if let Some(since) = item.owed_since.filter(|_| !item.is_delete && !is_folder(key)) {
            self.owed_files.insert((since, key.to_owned()));
        }
        if let Some(source) = item.copy_from.clone().filter(|source| source != key) {
            self.copies.insert(source, key.to_owned());
        }
        if item.is_delete && item.is_marker {
            self.marker_deletes.insert((paths::split(key).0.to_owned(), key.to_owned()));
        }
        self.items.insert(key.to_owned(), item);
    }

    pub fn remove(&mut self, key: &str) -> Option<Item> {
        let item = self.items.remove(key)?;
        self.owed_files.remove(&(item.owed_since.unwrap_or_default(), key.to_owned()));
        self.marker_deletes.remove(&(paths::split(key).0.to_owned(), key.to_owned()));
        item.copy_from.iter().filter(|source| *source != key).for_each(|source| drop(self.copies.remove(source)));
        Some(item)
    }

    pub fn update(&mut self, key: &str, change: impl FnOnce(&mut Item)) {
        if let Some(mut item) = self.remove(key) {
            change(&mut item);
            self.insert(key, item);
        }
    }

    pub fn close(&mut self, key: &str) {
        let now = self.tick();
        self.update(key, |item| (item.owed_since, item.closed) = (item.owed_since.or(Some(now)), now));
    }

    /// Call this when a closed file is removed before it reached the store. Deletes that were
    /// waiting for it, as their replacement, must now wait for whatever replaced it in turn.
    pub fn raise_delete_fence(&mut self) {
        self.delete_fence = self.tick();
    }

    pub fn copy_of(&self, source: &str) -> Option<&str> {
        self.copies.get(source).map(String::as_str)
    }

    pub fn below<'a>(&'a self, folder: &str) -> impl DoubleEndedIterator<Item = (&'a str, &'a Item)> + use<'a> {
        // '0' is the character after '/'.
        let end = folder.strip_suffix('/').map_or(Bound::Unbounded, |path| Bound::Excluded(format!("{path}0")));
        self.items.range((Bound::Excluded(folder.to_owned()), end)).map(|(key, item)| (key.as_str(), item))
    }

    /// The pending file or link, if any, at the path of one of the folders down to `key`.
    fn file_in_place_of_folder(&self, key: &str, is_delete: bool) -> Option<&str> {
        let folders = paths::folders_above(key).chain(Some(key).filter(|key| is_folder(key)));
        let mut keys = folders.flat_map(|folder| ["", LINK_SUFFIX].map(|suffix| [path_of(folder), suffix].concat()));
        keys.find_map(|key| self.items.get_key_value(&key).filter(|(_, item)| item.is_delete == is_delete))
            .map(|(key, _)| key.as_str())
    }

    /// The pending folder, or something in it, at the path of the file `key`.
    fn folder_in_place_of_file(&self, key: &str, is_delete: bool) -> Option<&str> {
        let folder = format!("{}/", path_of(key));
        let own = self.items.get_key_value(&folder).map(|(key, item)| (key.as_str(), item));
        own.into_iter()
            .chain(self.below(&folder))
            .find(|(_, item)| !is_folder(key) && item.is_delete == is_delete)
            .map(|(key, _)| key)
    }

    /// A file and a folder cannot share a path in every store.
    fn rival(&self, key: &str, is_delete: bool) -> Option<&str> {
        self.file_in_place_of_folder(key, is_delete).or_else(|| self.folder_in_place_of_file(key, is_delete))
    }

    /// A change that must reach the store before this one. Among many, the latest is named, so that
    /// few further checks are needed.
    pub fn blocker(&self, key: &str) -> Option<&str> {
        let item = self.items.get(key)?;
        if let Some(copy) = self.copy_of(key) {
            return Some(copy);
        }
        let inside =
            |wanted: fn(&Item) -> bool| self.below(key).rev().find(|(_, other)| wanted(other)).map(|(key, _)| key);
        if !item.is_delete {
            return self.rival(key, true).or_else(|| match (is_folder(key), item.is_marker) {
                (true, _) => inside(|other| other.owed_since.is_some()),
                (false, true) => self.earlier_file_below(key, item),
                (false, false) => item.recreates.then(|| self.marker_delete_above(key)).flatten(),
            });
        }
        if let Some(content) = is_folder(key).then(|| inside(|other| other.is_delete)).flatten() {
            return Some(content);
        }
        if self.clears_the_way(key, item) {
            return None;
        }
        self.file_before_delete(item.closed).or_else(|| self.marker_delete_above(key).filter(|_| !item.is_marker))
    }

    /// A change, the one that it waits for, and so on. It has `MAX_CHAIN` links only if it is a circle.
    pub fn chain(&self, key: &str) -> Vec<String> {
        std::iter::successors(Some(key), |key| self.blocker(key)).take(MAX_CHAIN).map(str::to_owned).collect()
    }

    /// Whether a put waits for this delete, which therefore must wait for no put.
    pub fn clears_the_way(&self, key: &str, delete: &Item) -> bool {
        let is_being_replaced = || self.below(paths::split(key).0).any(|(_, other)| other.recreates);
        self.rival(key, false).is_some() || (delete.is_marker && is_being_replaced())
    }

    /// A file that must go before a delete made at `moment`.
    pub fn file_before_delete(&self, moment: Seq) -> Option<&str> {
        self.owed_files.range(..(moment.max(self.delete_fence), String::new())).next_back().map(|(_, key)| key.as_str())
    }

    /// The files that must go before another node's marker in `folder`. Later markers beside it are left
    /// out, as is a key that one still has to be copied from, or two nodes could wait for each other.
    pub fn files_before_foreign_marker<'a>(
        &'a self,
        folder: &'a str,
        moment: Seq,
        closed_at: Timestamp,
    ) -> impl Iterator<Item = &'a str> {
        let is_peer = move |key: &str| {
            paths::split(key).0 == folder
                && self.get(key).is_some_and(|item| item.is_marker && item.closed_at >= closed_at)
        };
        let earlier = self.below(folder).filter(move |(key, item)| {
            !item.is_delete && !is_folder(key) && item.owed_since.is_some_and(|since| since < moment)
        });
        earlier.map(|(key, _)| key).filter(move |key| !is_peer(key) && !self.copy_of(key).is_some_and(is_peer))
    }

    fn earlier_file_below(&self, key: &str, marker: &Item) -> Option<&str> {
        // Between two markers only the latest closes count, or each could wait for the other.
        let since = |other: &Item| other.owed_since.map(|since| if other.is_marker { other.closed } else { since });
        let files = self.below(paths::split(key).0).filter(|(key, other)| !other.is_delete && !is_folder(key));
        let earlier =
            files.filter_map(|(key, other)| Some((since(other).filter(|&since| since < marker.closed)?, key)));
        earlier.max().map(|(_, key)| key)
    }

    fn marker_delete_above(&self, key: &str) -> Option<&str> {
        paths::folders_above(key).find_map(|folder| {
            let first = self.marker_deletes.range((folder.to_owned(), String::new())..).next();
            first.filter(|(its_folder, _)| its_folder == folder).map(|(_, key)| key.as_str())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `-key` deletes; anything else is written and closed. `latest` is a marker.
    fn apply(order: &mut Order, step: &str) {
        let (key, is_delete) = step.strip_prefix('-').map_or((step, false), |key| (key, true));
        let old = order.get(key).filter(|old| !old.is_delete).and_then(|old| old.owed_since);
        if is_delete && old.is_some() {
            order.raise_delete_fence();
        }
        let owed_since = old.filter(|_| !is_delete);
        let recreates = !is_delete && order.get(key).is_some_and(|old| old.is_delete || old.recreates);
        order.insert(
            key,
            Item { is_delete, recreates, is_marker: key.ends_with("latest"), owed_since, ..Item::default() },
        );
        order.close(key);
    }

    fn order_after(steps: &[&str]) -> Order {
        let mut order = Order::default();
        steps.iter().for_each(|step| apply(&mut order, step));
        order
    }

    #[test]
    fn a_marker_waits_only_for_earlier_files_below_it() {
        assert_eq!(order_after(&["a/b/shard", "a/latest"]).blocker("a/latest"), Some("a/b/shard"));
        assert_eq!(order_after(&["ab/shard", "a/latest", "a/later"]).blocker("a/latest"), None);
    }

    #[test]
    fn a_delete_waits_for_the_replacement_of_its_replacement() {
        let order = order_after(&["2/shard", "-1/shard", "3/shard", "-2/shard"]);
        assert_eq!(order.blocker("1/shard"), Some("3/shard"));
    }

    #[test]
    fn a_marker_is_deleted_before_what_it_marks() {
        assert_eq!(order_after(&["-a/shard", "-a/latest"]).blocker("a/shard"), Some("a/latest"));
    }

    #[test]
    fn saving_over_a_removed_checkpoint_takes_its_marker_away_first() {
        let order = order_after(&["elsewhere", "-a/shard", "-a/latest", "a/shard"]);
        assert_eq!([order.blocker("a/shard"), order.blocker("a/latest")], [Some("a/latest"), None]);
    }

    #[test]
    fn any_sequence_of_changes_drains() {
        let keys = ["latest", "x", "a", "a/", "a/x", "a/latest", "a/b", "a/b/", "a/b/x", "a/b/latest"];
        for seed in 0..2000 {
            let (mut random, mut order) = (fastrand::Rng::with_seed(seed), Order::default());
            for _ in 0..random.usize(1..25) {
                let (key, is_delete) = (keys[random.usize(..keys.len())], random.bool());
                // The kernel lets a name be only one thing at a time.
                if is_delete || order.rival(key, false).is_none() {
                    apply(&mut order, &format!("{}{key}", if is_delete { "-" } else { "" }));
                }
            }
            while !order.items.is_empty() {
                let free = order.items.keys().find(|key| order.blocker(key).is_none()).cloned();
                order.remove(&free.unwrap_or_else(|| panic!("seed {seed} is stuck at {:?}", order.items)));
            }
        }
    }
}
