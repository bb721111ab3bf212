//! The calls about file locks, which nodes of protocol 1 do not know. `group/locks` explains their terms.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CallEnvelope, NodeId, PeerCall};
use crate::clock::Timestamp;

/// A lock that reaches this far has no end.
pub const LAST_BYTE: u64 = i64::MAX as u64;

/// As on a local disk, locks of different families never conflict.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LockFamily {
    Flock,
    Fcntl,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileLock {
    pub family: LockFamily,
    /// The offsets of the first and the last byte.
    pub first: u64,
    pub last: u64,
    pub is_exclusive: bool,
}

impl FileLock {
    #[cfg(test)]
    pub fn whole_file(family: LockFamily, is_exclusive: bool) -> Self {
        Self { family, first: 0, last: LAST_BYTE, is_exclusive }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.family == other.family && self.first <= other.last && other.first <= self.last
    }

    /// For the locks of two different owners.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.overlaps(other) && (self.is_exclusive || other.is_exclusive)
    }

    /// What is left of it before and after a lock that overlaps it.
    pub fn around(&self, hole: &Self) -> impl Iterator<Item = Self> + use<> {
        let before = (self.first < hole.first).then(|| Self { last: hole.first - 1, ..*self });
        let after = (hole.last < self.last).then(|| Self { first: hole.last + 1, ..*self });
        before.into_iter().chain(after)
    }
}

/// Names one attempt of a node to be the lock server, and the tenure that follows if it succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ballot {
    pub server: NodeId,
    pub number: u64,
}

/// Asks the receiver to promise that it will vote for no other node for a while. A server repeats it to stay one.
#[derive(Serialize, Deserialize)]
pub struct RequestVote(pub Ballot);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Vote {
    Promised {
        /// The nodes that may have locks, as far as the voter knows: itself, and those that it cannot speak for.
        possible_holders: BTreeSet<NodeId>,
        /// No lease from an earlier server that the voter has supported lasts longer than this.
        earlier_leases_last: Duration,
    },
    PromisedTo(NodeId),
}

impl PeerCall for RequestVote {
    type Reply = Vote;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::RequestVote(self)
    }
}

/// Frees the receiver from its promise. No lease that was given under the ballot is left.
#[derive(Serialize, Deserialize)]
pub struct Resign(pub Ballot);

impl PeerCall for Resign {
    type Reply = ();

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Resign(self)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct WantedLock {
    pub address: String,
    pub lock: FileLock,
}

/// Tells the lock server which locks a node has, renews their lease, and may ask for another. A receiver that is not
/// the server tries to become it.
#[derive(Clone, Serialize, Deserialize)]
pub struct SyncLocks {
    pub holder: NodeId,
    /// When the holder's daemon started. Sequence numbers count within one run.
    pub run: Timestamp,
    pub sequence: u64,
    /// With this, `files` has only what has changed since that server last answered. Without, it has everything.
    pub follows: Option<Ballot>,
    /// By address: all of the holder's locks on that file.
    pub files: BTreeMap<String, Vec<FileLock>>,
    pub wanted: Option<WantedLock>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LockAnswer {
    Granted,
    Conflict(FileLock),
    /// A new server has yet to hear from some node that may have locks.
    Recovering,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SyncReply {
    /// A call that wants nothing counts as granted.
    Synced(Ballot, LockAnswer),
    /// The server lacks what the call follows.
    NeedsAll(Ballot),
    Elsewhere(NodeId),
    /// The receiver has too few votes, or has no use for the call.
    NotServing,
}

impl PeerCall for SyncLocks {
    type Reply = SyncReply;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::SyncLocks(self)
    }
}

/// Returns when a lock may be worth asking for again.
#[derive(Serialize, Deserialize)]
pub struct AwaitUnlock {
    pub holder: NodeId,
    pub wanted: WantedLock,
}

impl PeerCall for AwaitUnlock {
    type Reply = ();

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::AwaitUnlock(self)
    }
}
