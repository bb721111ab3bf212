//! The peer protocol: a POST of one call as JSON, over HTTP/2 and TLS. Protocol 1 has HTTP/1.1 instead.
//!
//! A reply is any number of keep-alive bytes, and then the JSON of a `Result<_, String>`. The reply to `GetBlocks` is a
//! run of frames instead, each a keep-alive byte or else a tag, a digest and a block. It may end before the last block.
//! In place of all blocks it may have a referral, which is another tag and the id of a relay.
//!
//! Nodes of different releases share a group, so `tests.rs` holds the bytes of every call and reply. This file has the
//! constants and the data that calls carry, `calls.rs` the calls, `intents.rs` those about write intents, `locks.rs`
//! those about file locks, `kept.rs` those about the trees that a group keeps, and `warmup.rs`
//! the steps of a group warm-up.

mod calls;
mod intents;
mod kept;
mod locks;
#[cfg(test)]
mod tests;
mod warmup;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use calls::*;
pub use intents::*;
pub use kept::*;
pub use locks::*;
pub use warmup::*;

use crate::cache::{BLOCK_BYTES, block_count};
use crate::clock::Timestamp;
use crate::store::{Object, ObjectVersion};

/// The version in each call's path. It covers the messages, the stripe size and the placement function, and nodes that
/// differ in it refuse each other.
pub const VERSION: u32 = 1;
/// What a node can do within that version, as its record states. Protocol 2 adds HTTP/2, SWIM, write intents and file
/// locks, and a node of protocol 1 is sent none of those.
pub const PROTOCOL: u32 = 2;
pub const GROUP_HEADER: &str = "tierfs-group";
pub const NODE_HEADER: &str = "tierfs-node";
/// The id of the node that a call is meant for. A node of protocol 1 neither sends nor checks it.
pub const CALLEE_HEADER: &str = "tierfs-callee";
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// This byte tells a peer that is waiting for its store from one that has stopped. It is white space to JSON.
pub const KEEP_ALIVE: u8 = b' ';
pub const KEEP_ALIVE_INTERVAL: Duration = Duration::from_millis(100);
pub const BLOCK_TAG: u8 = b'B';
pub const REFERRAL_TAG: u8 = b'R';
pub const STRIPE_BLOCKS: u64 = 8;
const _: () = assert!((STRIPE_BLOCKS * BLOCK_BYTES).is_power_of_two());

pub fn path() -> String {
    format!("/tierfs/{VERSION}")
}

/// For telling whether two nodes have the same value.
pub fn short_hash(value: &impl Serialize) -> u64 {
    let hash = blake3::hash(serde_json::json!(value).to_string().as_bytes());
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}

/// The id of the node's cache folder, so that the node keeps its stripes under a new address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeId(#[serde(with = "hex")] pub [u8; 8]);

impl NodeId {
    pub fn from_u64(number: u64) -> Self {
        Self(number.to_be_bytes())
    }

    pub fn as_u64(self) -> u64 {
        u64::from_be_bytes(self.0)
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

/// Within one run of a node, the stage only moves forward in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberStage {
    Serving,
    LeftWithPendingWrites,
    Left,
}

/// One source of a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Root {
    /// What the address of every key in the source starts with.
    pub address: String,
    pub writable: bool,
}

impl Root {
    pub fn contains(&self, address: &str) -> bool {
        address.starts_with(&self.address)
    }

    /// Whether the tree at `address` lies in this root, or this root in that tree.
    pub fn overlaps(&self, address: &str) -> bool {
        self.contains(address) || self.address.starts_with(address)
    }
}

/// What a node says about itself in a hello. Its peers also store this in their journals.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    /// This tells one run of the node from another.
    pub started: Timestamp,
    pub stage: MemberStage,
    pub host: String,
    pub address: String,
    /// The bytes of cache that the node gives to the group.
    pub weight: u64,
    pub replicas: usize,
    pub roots: Vec<Root>,
    /// Protocol 1 has neither of these, and drops them from the records that it passes on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protocol: Option<u32>,
    /// It grows with each change of the record within one run.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub revision: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl Member {
    /// A node that listens on every interface does not know its address, so it gets the one that it was seen at.
    pub fn fill_in_address(&mut self, seen_at: IpAddr) {
        if let Ok(given) = self.address.parse::<SocketAddr>()
            && given.ip().is_unspecified()
        {
            self.address = SocketAddr::new(seen_at.to_canonical(), given.port()).to_string();
        }
    }
}

/// Blocks of one object version, all in one stripe.
#[derive(Clone, Serialize, Deserialize)]
pub struct StripeRange {
    pub address: String,
    pub version: ObjectVersion,
    pub blocks: Range<u64>,
}

impl StripeRange {
    pub fn of(object: &Object, blocks: Range<u64>) -> Self {
        Self { address: object.address(), version: object.version.clone(), blocks }
    }

    /// A range that comes from a peer must pass this before anything else is done with it.
    pub fn is_valid(&self) -> bool {
        let Range { start, end } = self.blocks;
        start < end && end <= block_count(self.version.size) && start / STRIPE_BLOCKS == (end - 1) / STRIPE_BLOCKS
    }

    pub fn bytes(&self) -> u64 {
        self.version.size.min(self.blocks.end.saturating_mul(BLOCK_BYTES)) - self.blocks.start * BLOCK_BYTES
    }
}

/// Cuts a range of blocks at the ends of stripes.
pub fn by_stripe(blocks: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let stripes = blocks.start / STRIPE_BLOCKS..blocks.end.div_ceil(STRIPE_BLOCKS);
    stripes.map(move |stripe| blocks.start.max(stripe * STRIPE_BLOCKS)..blocks.end.min((stripe + 1) * STRIPE_BLOCKS))
}

/// How much a peer should do for blocks that it lacks. It never asks a third node to fetch them.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effort {
    CachedOnly,
    /// The same, but it waits for the blocks that it is getting for itself. Protocol 1 does not know this.
    Relay,
    /// A prefetch must evict nothing that the peer owns.
    #[serde(rename = "guess")]
    Prefetch,
    Background,
    Urgent,
}

impl Effort {
    pub fn may_fetch(self) -> bool {
        !matches!(self, Self::CachedOnly | Self::Relay)
    }
}

/// What has happened to a key in the store.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Invalidation {
    Put(ObjectVersion),
    Deleted,
    /// The key changed a while ago, so only the store can say what it is now.
    Changed,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct KeyInvalidation {
    pub address: String,
    #[serde(rename = "news")]
    pub invalidation: Invalidation,
    /// How long this has waited to be sent.
    pub age: Duration,
}

/// A stretch of a folder's listing.
#[derive(Serialize, Deserialize)]
pub struct SharedPage {
    pub keys: Vec<SharedKey>,
    /// The position in the listing that this page reaches.
    pub to: String,
    /// These are ages rather than times, because the nodes' clocks differ.
    pub began_ago: Duration,
    pub ended_ago: Duration,
    pub skipped: u64,
    #[serde(default, skip_serializing_if = "ListedMarker::is_unknown")]
    pub marker: ListedMarker,
}

/// What a folder's listing says of that folder's own directory marker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ListedMarker {
    #[default]
    Unknown,
    Absent,
    /// With the time at which the store took it.
    Present(Timestamp),
}

impl ListedMarker {
    fn is_unknown(&self) -> bool {
        *self == Self::Unknown
    }
}

/// One key of a `SharedPage`. On the wire it is an array.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "KeyOnWire", into = "KeyOnWire")]
pub struct SharedKey {
    /// This is without the folder.
    pub key: String,
    pub version: ObjectVersion,
    pub modified: Timestamp,
}

type KeyOnWire = (String, ObjectVersion, Timestamp);

impl From<KeyOnWire> for SharedKey {
    fn from((key, version, modified): KeyOnWire) -> Self {
        Self { key, version, modified }
    }
}

impl From<SharedKey> for KeyOnWire {
    fn from(shared: SharedKey) -> Self {
        (shared.key, shared.version, shared.modified)
    }
}

/// The writes that a commit marker or a delete must wait for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Scope {
    /// A folder's address.
    pub tree: String,
    /// This is by the asking node's clock, and `None` for a delete.
    pub marker_closed_at: Option<Timestamp>,
    /// Without this, everybody's writes count.
    #[serde(default)]
    pub owner: Option<ScopeOwner>,
    /// With this, deletes and new folders count too. Protocol 1 does not know it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub every_change: Option<Selection>,
}

/// Some of the names of a scope's tree.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selection {
    /// The asker is about to move or remove the tree.
    All,
    /// This one, directly in its folder.
    Name { name: String, will_change: bool },
}

/// Who has made a delete. On the wire it is an array.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "OwnerOnWire", into = "OwnerOnWire")]
pub struct ScopeOwner {
    pub uid: u32,
    pub job: Option<String>,
}

type OwnerOnWire = (u32, Option<String>);

impl From<OwnerOnWire> for ScopeOwner {
    fn from((uid, job): OwnerOnWire) -> Self {
        Self { uid, job }
    }
}

impl From<ScopeOwner> for OwnerOnWire {
    fn from(owner: ScopeOwner) -> Self {
        (owner.uid, owner.job)
    }
}

/// A moment in one run of a peer. Asking again with the ticket keeps later writes out of the question.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FlushTicket {
    pub started: Timestamp,
    pub moment: u64,
}

/// A write that a barrier is waiting for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Blocker {
    pub what: String,
    /// Why waiting alone may not end it.
    #[serde(rename = "trouble")]
    pub stuck_reason: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TreeAction {
    Unpin,
    Evict,
    Refresh,
}

/// A member's own figures, for `tierfs status --group`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeReport {
    pub version: String,
    pub used_bytes: u64,
    pub capacity_bytes: u64,
    pub failed_disks: usize,
    pub hit_rate: Option<f64>,
    pub downloaded_bytes: u64,
    pub sent_bytes: u64,
    pub pending_uploads: u64,
    pub pending_upload_bytes: u64,
}
