//! The invariants that must hold in the bucket after every request. It knows what the programs did
//! and what each node was told, and nothing of how tierfs works.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::bucket::{Bucket, Object};
use super::model::is_marker;
use super::world::brief;
use crate::clock::Timestamp;
use crate::paths;
use crate::store::{LINK_SUFFIX, ObjectVersion};

/// Keys with the bytes that they must hold.
pub type Files = BTreeMap<String, Bytes>;

/// What keeps a request from destroying the wrong version.
#[derive(Clone, Copy, PartialEq)]
pub enum Guard {
    Condition,
    /// The store has no such condition, so whatever is written after the last HEAD may be lost.
    Head,
}

/// What one node has been told, and what its programs have done.
#[derive(Default)]
struct Knowledge {
    /// When each version of each key was first listed.
    seen: BTreeMap<(String, String), Timestamp>,
    last_head: BTreeMap<String, Timestamp>,
    /// When the latest operation that changed each path ended.
    changed: BTreeMap<String, Timestamp>,
    contents: BTreeSet<Bytes>,
}

#[derive(Default)]
pub struct Oracle {
    nodes: BTreeMap<usize, Knowledge>,
    /// By a marker's key and bytes: the files that it vouches for.
    promises: BTreeMap<(String, Bytes), Files>,
    /// By a marker's key: the bytes of files that it vouches for, and that may be renamed within its folder.
    promised_contents: BTreeMap<String, Vec<Bytes>>,
    /// Each is a checkpoint, under one of the names that it has had.
    checkpoints: Vec<Files>,
    /// Indexes of `checkpoints` that have been whole in the bucket.
    arrived: BTreeSet<usize>,
    /// Unfinished content that a program has asked to be published.
    allowed_torn: BTreeSet<Bytes>,
}

fn holds(bucket: &Bucket, files: &Files) -> bool {
    files.iter().all(|(key, bytes)| bucket.bytes(key) == Some(bytes))
}

fn path_of(key: &str) -> &str {
    key.strip_suffix(LINK_SUFFIX).unwrap_or(key)
}

impl Oracle {
    fn node(&mut self, node: usize) -> &mut Knowledge {
        self.nodes.entry(node).or_default()
    }

    pub fn record_seen(&mut self, node: usize, key: &str, version: &ObjectVersion) {
        self.node(node).seen.entry((key.to_owned(), version.etag().to_owned())).or_insert_with(Timestamp::now);
    }

    pub fn record_head(&mut self, node: usize, key: &str) {
        self.node(node).last_head.insert(key.to_owned(), Timestamp::now());
    }

    /// A program is changing `path`, and all below it, until `end`.
    pub fn record_change(&mut self, node: usize, path: &str, end: Timestamp) {
        self.node(node).changed.insert(path.to_owned(), end);
    }

    pub fn record_content(&mut self, node: usize, bytes: &Bytes) {
        self.node(node).contents.insert(bytes.clone());
    }

    pub fn allow_torn(&mut self, bytes: Bytes) {
        self.allowed_torn.insert(bytes);
    }

    /// A marker that comes back to a key cannot be told from its earlier self, which may still be
    /// in the bucket. It then vouches only for what both did.
    pub fn promise(&mut self, marker: &str, bytes: &Bytes, files: Files) {
        let promised = self.promises.entry((marker.to_owned(), bytes.clone())).or_insert_with(|| files.clone());
        promised.retain(|key, bytes| files.get(key) == Some(bytes));
    }

    pub fn promise_under_any_name(&mut self, marker: &str, contents: Vec<Bytes>) {
        self.promised_contents.insert(marker.to_owned(), contents);
    }

    /// A program has changed `path` under markers that it left in place, as it may on any disk.
    pub fn waive(&mut self, path: &str, is_left_in_place: impl Fn(&str) -> bool) {
        for ((marker, _), files) in &mut self.promises {
            if is_left_in_place(path_of(marker)) {
                files.retain(|key, _| !paths::is_within(path_of(key), path));
            }
        }
    }

    pub fn add_checkpoint(&mut self, files: Files) {
        self.checkpoints.push(files);
    }

    /// How many checkpoints have been whole in the bucket, under whichever name.
    pub fn checkpoints_arrived(&self) -> usize {
        let contents = self.arrived.iter().map(|&index| self.checkpoints[index].values().collect::<BTreeSet<_>>());
        contents.collect::<BTreeSet<_>>().len()
    }

    /// W1. `old` was at `key`, and a request of `node` has just replaced or deleted it.
    pub fn check_destruction(&mut self, node: usize, key: &str, old: &Object, guard: Guard) {
        let knowledge = self.node(node);
        if key.ends_with('/') || old.author == Some(node) || knowledge.contents.contains(&old.bytes) {
            return;
        }
        let changes = knowledge.changed.iter().filter(|(path, _)| paths::is_within(path_of(key), path));
        let decided = changes.map(|(_, end)| *end).max();
        let seen = knowledge.seen.get(&(key.to_owned(), old.version.etag().to_owned()));
        let was_seen = seen.is_some_and(|seen| Some(*seen) <= decided);
        let lost_the_race = guard == Guard::Head && knowledge.last_head.get(key).is_some_and(|at| *at < old.written);
        assert!(
            was_seen || lost_the_race,
            "W1: node {node} destroyed {key} {}, which its program had not seen",
            brief(&old.bytes)
        );
    }

    /// Whether the bucket has the marker of a checkpoint that it never had whole. Half of an `rm -r` can
    /// leave one, and tierfs then takes its folder for a checkpoint.
    fn has_false_marker(&self, bucket: &Bucket) -> bool {
        let never_whole = (0..self.checkpoints.len()).filter(|at| !self.arrived.contains(at));
        let mut files = never_whole.flat_map(|at| &self.checkpoints[at]);
        files.any(|(key, bytes)| is_marker(key) && bucket.bytes(key) == Some(bytes))
    }

    /// W2 and W3, and that no object is torn.
    pub fn check_bucket(&mut self, bucket: &Bucket) {
        for (key, Object { bytes, .. }) in &bucket.objects {
            let is_meant_to_be_empty = key.ends_with('/') || key.ends_with(".lock");
            let is_whole = bytes.ends_with(b">") || is_meant_to_be_empty || self.allowed_torn.contains(bytes);
            assert!(is_whole, "torn: {key} holds {}", brief(bytes));
            for (file, expected) in self.promises.get(&(key.clone(), bytes.clone())).into_iter().flatten() {
                let found = bucket.bytes(file);
                assert!(
                    found == Some(expected),
                    "W2: the marker {key} {} is there, but {file} is {:?} and not {}",
                    brief(bytes),
                    found.map(|found| brief(found)),
                    brief(expected)
                );
            }
            for expected in self.promised_contents.get(key).into_iter().flatten() {
                let mut beside = bucket.objects.iter().filter(|(file, _)| paths::is_within(file, paths::split(key).0));
                let is_there = beside.any(|(_, object)| object.bytes == expected);
                assert!(is_there, "W2: the marker {key} is there, but no file of its folder holds {}", brief(expected));
            }
        }
        let whole: Vec<usize> =
            (0..self.checkpoints.len()).filter(|&at| holds(bucket, &self.checkpoints[at])).collect();
        assert!(
            !whole.is_empty() || self.arrived.is_empty() || self.has_false_marker(bucket),
            "W3: no whole checkpoint is left among {:?}",
            bucket.objects.keys()
        );
        self.arrived.extend(whole);
    }
}
