//! The calls about the trees that a group keeps, which nodes of protocol 1 do not know.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CallEnvelope, PeerCall};
use crate::clock::Timestamp;

/// What a group warm-up or pin was about. A later one with the same key replaces it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TreeKey {
    /// With no trailing slash.
    pub address: String,
    pub is_pin: bool,
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

/// Every member stores this in its journal. Of two with one key, the greater counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeptTree {
    pub key: TreeKey,
    /// When it was made, or just after the one that it replaces if the clocks disagree.
    pub version: Timestamp,
    /// It has been unpinned or evicted. The record stays, for the members that were away.
    pub is_ended: bool,
    pub expires: Option<Timestamp>,
    /// For all the nodes together.
    pub bytes_per_second: Option<u64>,
    /// Stands for the owners that were given their shares of it.
    pub owners_hash: u64,
}

/// Gives the receiver some records. The reply is all of its own, unless their hash is then the sender's.
#[derive(Clone, Serialize, Deserialize)]
pub struct SyncKeptTrees {
    pub trees: Vec<KeptTree>,
    pub hash: u64,
}

impl PeerCall for SyncKeptTrees {
    type Reply = Vec<KeptTree>;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::SyncKeptTrees(self)
    }
}

/// `tierfs status PATH --group`.
#[derive(Clone, Serialize, Deserialize)]
pub struct CountTree {
    pub addresses: Vec<String>,
    pub time_limit: Duration,
}

/// What one node has of a tree.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TreeReport {
    pub files: u64,
    pub bytes: u64,
    pub cached_bytes: u64,
    pub pinned_bytes: u64,
    /// False if time ran out or a folder could not be listed, so that the figures are too low.
    pub complete: bool,
}

impl PeerCall for CountTree {
    type Reply = TreeReport;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::CountTree(self)
    }
}
