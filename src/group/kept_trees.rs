//! The trees that the group has been told to warm or pin. Every member has the list, so that it outlives any of them.
//!
//! A change goes to every member that can be reached. The others get it by gossip: each member compares its list with
//! that of a random peer when it joins, and every few seconds from then on.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::journal_rows::JournalRows;
use super::membership::{Membership, Peer};
use super::wire::{KeptTree, MAX_MESSAGE_BYTES, SyncKeptTrees, TreeKey, short_hash};
use crate::catalog::{Catalog, TableId};
use crate::clock::Timestamp;
use crate::sync::Mutex;

const GOSSIP_EVERY: Duration = Duration::from_secs(5);
/// A member that is away for longer than this may bring back a pin that has ended.
const ENDED_REMEMBERED_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
/// The list must fit in one reply.
const MAX_BYTES: usize = MAX_MESSAGE_BYTES / 4;
const BYTES_PER_TREE: usize = 200;

impl KeptTree {
    pub fn is_in_force(&self) -> bool {
        !self.is_ended && self.expires.is_none_or(|expires| expires > Timestamp::now())
    }

    fn is_forgettable(&self) -> bool {
        let ended_at = if self.is_ended { Some(self.version) } else { self.expires };
        ended_at.is_some_and(|at| Timestamp::now().since(at) > ENDED_REMEMBERED_FOR)
    }

    fn bytes(&self) -> usize {
        let TreeKey { address, include, exclude, .. } = &self.key;
        BYTES_PER_TREE + address.len() + include.iter().chain(exclude).map(String::len).sum::<usize>()
    }
}

/// This is also its record in the journal.
#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    tree: KeptTree,
    /// It has ended, and this node may still have its pins.
    must_unpin: bool,
}

#[derive(Default)]
struct List {
    entries: BTreeMap<TreeKey, Entry>,
    hash: u64,
}

impl List {
    fn trees(&self) -> Vec<KeptTree> {
        self.entries.values().map(|entry| entry.tree.clone()).collect()
    }

    /// Drops what is too old or does not fit, which is the same on every member. Returns those keys.
    fn trim(&mut self) -> Vec<TreeKey> {
        let mut trees = self.trees();
        trees.sort_by_key(|tree| Reverse((tree.key.is_pin, !tree.is_ended, tree.version)));
        let mut bytes = 0;
        let is_dropped = |tree: &KeptTree| {
            bytes += if tree.is_forgettable() { 0 } else { tree.bytes() };
            tree.is_forgettable() || bytes > MAX_BYTES
        };
        let dropped: Vec<TreeKey> = trees.into_iter().filter(is_dropped).map(|tree| tree.key).collect();
        for key in &dropped {
            self.entries.remove(key);
        }
        self.hash = short_hash(&self.trees());
        dropped
    }
}

pub struct KeptTrees {
    list: Mutex<List>,
    rows: JournalRows<Entry>,
    membership: Arc<Membership>,
}

impl KeptTrees {
    pub(super) async fn load(membership: Arc<Membership>, journal: Arc<Catalog>) -> Arc<Self> {
        let rows = JournalRows::<Entry>::new(journal, TableId::KeptTrees);
        let entries = rows.load().await.into_iter().map(|entry| (entry.tree.key.clone(), entry)).collect();
        let kept = Self { list: Mutex::new(List { entries, hash: 0 }), rows, membership };
        kept.trim(&mut kept.list.lock());
        Arc::new(kept)
    }

    fn trim(&self, list: &mut List) {
        for key in list.trim() {
            self.rows.delete(short_hash(&key).to_be_bytes());
        }
    }

    fn put(&self, list: &mut List, entry: Entry) {
        self.rows.put(short_hash(&entry.tree.key).to_be_bytes(), entry.clone());
        list.entries.insert(entry.tree.key.clone(), entry);
    }

    pub fn in_force(&self) -> Vec<KeptTree> {
        let list = self.list.lock();
        list.entries.values().map(|entry| &entry.tree).filter(|tree| tree.is_in_force()).cloned().collect()
    }

    /// The pins that have ended, until `record_unpinned` is called for them.
    pub fn to_unpin(&self) -> Vec<TreeKey> {
        let list = self.list.lock();
        list.entries.iter().filter(|(_, entry)| entry.must_unpin).map(|(key, _)| key.clone()).collect()
    }

    pub async fn record_unpinned(&self, key: &TreeKey) {
        {
            let mut list = self.list.lock();
            if let Some(entry) = list.entries.get(key).cloned() {
                self.put(&mut list, Entry { must_unpin: false, ..entry });
            }
        }
        self.rows.save().await;
    }

    /// Gives each a version that makes it count. Returns once the members that can be reached have them.
    pub async fn publish(&self, mut trees: Vec<KeptTree>) {
        if trees.is_empty() {
            return;
        }
        for tree in &mut trees {
            let earlier = self.list.lock().entries.get(&tree.key).map(|entry| entry.tree.version);
            let after_earlier = earlier.map_or(Timestamp::LONG_AGO, |at| Timestamp(at.0.saturating_add(1)));
            tree.version = Timestamp::now().max(after_earlier);
        }
        self.merge(trees.clone()).await;
        join_all(self.membership.witnesses().iter().map(|peer| self.sync_with(peer, trees.clone()))).await;
    }

    pub async fn end(&self, is_chosen: impl Fn(&TreeKey) -> bool) {
        let chosen = self.in_force().into_iter().filter(|tree| is_chosen(&tree.key));
        self.publish(chosen.map(|tree| KeptTree { is_ended: true, ..tree }).collect()).await;
    }

    async fn merge(&self, trees: Vec<KeptTree>) {
        if trees.is_empty() {
            return;
        }
        {
            let mut list = self.list.lock();
            for tree in trees {
                let known = list.entries.get(&tree.key);
                if known.is_none_or(|known| known.tree < tree) {
                    let may_have_pins = known.is_some_and(|known| !known.tree.is_ended || known.must_unpin);
                    let must_unpin = tree.key.is_pin && tree.is_ended && may_have_pins;
                    self.put(&mut list, Entry { tree, must_unpin });
                }
            }
            self.trim(&mut list);
        }
        self.rows.save().await;
    }

    pub(super) async fn answer(&self, SyncKeptTrees { trees, hash }: SyncKeptTrees) -> Vec<KeptTree> {
        self.merge(trees).await;
        let list = self.list.lock();
        if list.hash == hash { Vec::new() } else { list.trees() }
    }

    async fn sync_with(&self, peer: &Peer, trees: Vec<KeptTree>) {
        let hash = self.list.lock().hash;
        if let Ok(theirs) = peer.call(SyncKeptTrees { trees, hash }).await {
            self.merge(theirs).await;
        }
    }

    pub(super) async fn gossip(self: Arc<Self>) {
        loop {
            if let Some(peer) = fastrand::choice(self.membership.witnesses()) {
                self.sync_with(&peer, Vec::new()).await;
            }
            tokio::time::sleep(GOSSIP_EVERY).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::testing::{journal, membership};

    async fn load(journal: &Arc<Catalog>) -> Arc<KeptTrees> {
        KeptTrees::load(membership(journal.clone()), journal.clone()).await
    }

    fn tree(address: String, is_pin: bool) -> KeptTree {
        let key = TreeKey { address, is_pin, include: Vec::new(), exclude: Vec::new() };
        let version = Timestamp::now();
        KeptTree { key, version, is_ended: false, expires: None, bytes_per_second: None, owners_hash: 0 }
    }

    #[tokio::test]
    async fn an_end_beats_a_pin_from_a_clock_that_is_ahead_and_is_carried_out_after_a_restart() {
        let journal = journal();
        let kept = load(&journal).await;
        let pin = KeptTree { version: Timestamp::now().plus(Duration::from_secs(60)), ..tree("s3:b/set".into(), true) };
        kept.merge(vec![pin.clone()]).await;
        kept.end(|_| true).await;
        kept.merge(vec![pin.clone()]).await;
        let kept = load(&journal).await;
        assert_eq!((kept.in_force(), kept.to_unpin()), (Vec::new(), vec![pin.key.clone()]));
        kept.record_unpinned(&pin.key).await;
        assert_eq!(load(&journal).await.to_unpin(), []);
    }

    #[tokio::test]
    async fn a_full_list_drops_warm_ups_before_pins_whatever_their_order() {
        let mut trees: Vec<_> = (0..1000).map(|number| tree(format!("s3:b/{number:01000}"), number < 10)).collect();
        let mut hashes = Vec::new();
        for _ in 0..2 {
            let kept = load(&journal()).await;
            for part in trees.chunks(500) {
                kept.merge(part.to_vec()).await;
            }
            let in_force = kept.in_force();
            assert!(in_force.len() < trees.len() && serde_json::to_vec(&in_force).unwrap().len() <= MAX_BYTES);
            assert_eq!(in_force.iter().filter(|tree| tree.key.is_pin).count(), 10);
            hashes.push(kept.list.lock().hash);
            trees.reverse();
        }
        assert_eq!(hashes[0], hashes[1]);
    }
}
