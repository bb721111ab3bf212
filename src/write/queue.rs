//! One source's pending changes, one per key, and when each is due.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::change::Change;
use super::gate::Gate;
use super::order::{Item, Order, path_of};
use crate::cache::StagedId;
use crate::namespace::{Kind, Node};
use crate::store::Expect;

#[derive(Default)]
pub struct Queue {
    pub order: Order,
    pub gate: Gate,
    changes: HashMap<String, Change>,
    keys_of_staged: HashMap<StagedId, String>,
    due: BTreeSet<(Instant, String)>,
    /// Keys that wait for the key they are listed under.
    parked: HashMap<String, Vec<String>>,
    /// Keys whose objects open handles still need, with the number of such needs.
    pub in_use: HashMap<String, u32>,
    /// Keys whose journal records are out of date.
    pub unsaved: BTreeSet<String>,
    pub unsealed: BTreeSet<String>,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&Change> {
        self.changes.get(key)
    }

    /// The change will be written to the journal again.
    pub fn edit(&mut self, key: &str) -> Option<&mut Change> {
        let change = self.changes.get_mut(key)?;
        self.unsaved.insert(key.to_owned());
        Some(change)
    }

    pub fn key_of(&self, id: StagedId) -> Option<String> {
        self.keys_of_staged.get(&id).cloned()
    }

    pub fn forget_staged(&mut self, id: StagedId) {
        self.keys_of_staged.remove(&id);
    }

    /// The keys at or below a path, in order.
    pub fn keys_within(&self, path: &str) -> Vec<String> {
        let own = Kind::ALL
            .into_iter()
            .map(|kind| [path, kind.suffix()].concat())
            .filter(|key| self.changes.contains_key(key));
        own.chain(self.order.below(&crate::paths::as_folder(path)).map(|(key, _)| key.to_owned())).collect()
    }

    /// Whether any of the keys that a name can have still has a change.
    pub fn has_change_for_name(&self, key: &str) -> bool {
        Kind::ALL.iter().any(|kind| self.changes.contains_key(&[path_of(key), kind.suffix()].concat()))
    }

    /// Sets what is to become of a key. What is known about the store's side of it is kept, and
    /// `base` counts only if nothing is. Returns the change that this replaces.
    pub fn set(&mut self, key: &str, node: Option<Arc<Node>>, base: Expect, mut item: Item) -> Option<Change> {
        item.recreates = !item.is_delete
            && !key.ends_with('/')
            && self.order.get(key).is_some_and(|old| old.is_delete || old.recreates);
        let (mut change, old) = (Change::new(node, base), self.remove(key));
        if let Some(old) = &old {
            (change.base, change.base_is_uncertain) = (old.base.clone(), old.base_is_uncertain);
            (change.generation, change.running) = (old.generation + 1, old.running.clone());
            old.running.iter().for_each(|cancelled| cancelled.store(true, SeqCst));
        }
        self.restore(key, change, item);
        old
    }

    pub fn restore(&mut self, key: &str, change: Change, item: Item) {
        self.keys_of_staged.extend(change.staged().map(|file| (file.id, key.to_owned())));
        self.unsaved.insert(key.to_owned());
        self.changes.insert(key.to_owned(), change);
        self.order.insert(key, item);
    }

    pub fn remove(&mut self, key: &str) -> Option<Change> {
        let change = self.changes.remove(key)?;
        if let Some(file) = change.staged().filter(|file| self.keys_of_staged.get(&file.id).is_some_and(|it| it == key))
        {
            self.keys_of_staged.remove(&file.id);
        }
        if let Some(due) = change.due {
            self.due.remove(&(due, key.to_owned()));
        }
        self.gate.leave(key);
        self.order.remove(key);
        self.unsaved.insert(key.to_owned());
        // Not at once: `rm -r` may be about to remove the marker of a shard that has just gone.
        self.unpark(
            key,
            if change.node.is_some() && change.running.is_none() { super::SETTLE } else { Duration::ZERO },
        );
        Some(change)
    }

    /// Gives a change its place in the order, as of now.
    pub fn close(&mut self, key: &str) {
        self.order.close(key);
        self.order.update(key, |item| item.closed_at = crate::clock::Timestamp::now());
        self.unsaved.insert(key.to_owned());
        // A marker that waited for this one may now have to go first.
        if self.order.get(key).is_some_and(|item| item.is_marker) {
            self.unpark(key, Duration::ZERO);
        }
    }

    /// Nothing needs to wait for this change until it is closed again.
    pub fn forgive(&mut self, key: &str) {
        self.order.update(key, |item| item.owed_since = None);
        self.unpark(key, Duration::ZERO);
    }

    /// Makes a change due within `delay`, unless it already is.
    pub fn schedule(&mut self, key: &str, delay: Duration) {
        let (Some(change), Some(at)) = (self.changes.get_mut(key), Instant::now().checked_add(delay)) else { return };
        if change.due.is_none_or(|due| at < due) {
            if let Some(old) = change.due.replace(at) {
                self.due.remove(&(old, key.to_owned()));
            }
            self.due.insert((at, key.to_owned()));
        }
    }

    /// Makes a change due now, unless that would only hammer a store that is failing.
    pub fn hurry(&mut self, key: &str) {
        if self.changes.get(key).is_some_and(|change| change.trouble.is_none() && change.running.is_none()) {
            self.schedule(key, Duration::ZERO);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.due.first().map(|(at, _)| *at)
    }

    pub fn pop_due(&mut self) -> Option<String> {
        self.next_due().filter(|&at| at <= Instant::now())?;
        let (_, key) = self.due.pop_first()?;
        self.changes.get_mut(&key)?.due = None;
        Some(key)
    }

    pub fn park(&mut self, key: String, behind: &str) {
        self.parked.entry(behind.to_owned()).or_default().push(key);
    }

    pub fn unpark(&mut self, behind: &str, delay: Duration) {
        self.parked.remove(behind).into_iter().flatten().for_each(|key| self.schedule(&key, delay));
    }
}
