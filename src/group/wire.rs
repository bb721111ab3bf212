//! The peer protocol: a POST of one `Call` as JSON, over HTTP/1.1 and TLS.
//!
//! An answer is any number of heartbeats, then the JSON of a `Result<_, String>`. For `Blocks` it is
//! frames instead, each a heartbeat or a tag, a digest and a block; it may end before the last block.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cache::{BLOCK_BYTES, block_count};
use crate::clock::Timestamp;
use crate::store::{Object, ObjectVersion};

/// Covers the messages, the stripe size and the placement function. Fields may be added within it.
pub const VERSION: u32 = 1;
pub const GROUP_HEADER: &str = "tierfs-group";
pub const NODE_HEADER: &str = "tierfs-node";
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// Tells a peer that is waiting for its store from one that has stopped. JSON skips it.
pub const HEARTBEAT: u8 = b' ';
pub const HEARTBEAT_EVERY: Duration = Duration::from_millis(100);
pub const BLOCK_TAG: u8 = b'B';
pub const STRIPE_BLOCKS: u64 = 8;
const _: () = assert!((STRIPE_BLOCKS * BLOCK_BYTES).is_power_of_two());

pub fn path() -> String {
    format!("/tierfs/{VERSION}")
}

/// The id of the node's cache folder, so it keeps its stripes under a new address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeId(#[serde(with = "hex")] pub [u8; 8]);

impl fmt::Display for NodeId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Serving,
    LeftWithPendingWrites,
    Left,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Root {
    /// What the address of every key in the source starts with.
    pub address: String,
    pub writable: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    /// Tells one run of the node from another.
    pub started: Timestamp,
    pub stage: Stage,
    pub host: String,
    pub address: String,
    /// The bytes of cache that it gives.
    pub weight: u64,
    pub replicas: usize,
    pub roots: Vec<Root>,
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub member: Member,
    /// Of the members that the sender reaches, itself included.
    pub roster_hash: u64,
    /// Those members, in an answer to a different hash.
    pub others: Vec<Member>,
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
    /// For a guess, which must displace nothing that the node owns.
    Guess,
    Background,
    Urgent,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Invalidation {
    Put(ObjectVersion),
    Deleted,
    /// It changed a while ago, so only the store can say what it is now.
    Changed,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Notice {
    pub address: String,
    pub news: Invalidation,
    /// How long it has waited to be sent.
    pub age: Duration,
}

/// A stretch of a folder's listing.
#[derive(Serialize, Deserialize)]
pub struct SharedPage {
    /// Keys without the folder, each with its version and time.
    pub keys: Vec<(String, ObjectVersion, Timestamp)>,
    /// The position that it reaches.
    pub to: String,
    /// Ages rather than times, since clocks differ.
    pub began_ago: Duration,
    pub ended_ago: Duration,
    pub skipped: u64,
}

/// The writes that a marker or a delete must wait for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Scope {
    /// A folder's address.
    pub tree: String,
    /// By the asking node's clock. `None` for a delete.
    pub marker_closed_at: Option<Timestamp>,
    /// For a delete: its user and job. Without them, everybody's writes count.
    #[serde(default)]
    pub owner: Option<(u32, Option<String>)>,
}

/// A moment in one run of a peer. Asking again with it keeps later writes out of the question.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ticket {
    pub started: Timestamp,
    pub moment: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Blocker {
    pub what: String,
    /// Why waiting alone may not end it.
    pub trouble: Option<String>,
}

/// A node's part in a warm-up of the group. What it has fetched is kept until `Finish`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ShareStep {
    /// Answered with a `SharePlan`.
    Plan {
        pieces: Vec<StripeRange>,
        keeps: bool,
    },
    /// These two are answered with a `Vec<Option<String>>`: why each piece is not cached.
    Fetch {
        pieces: Vec<StripeRange>,
        bytes_per_second: Option<u64>,
    },
    Check(Vec<StripeRange>),
    Pin {
        trees: Vec<String>,
        expires: Option<Timestamp>,
    },
    KeepAlive,
    /// Answered with the number of files that left the cache meanwhile.
    Finish,
}

#[derive(Default, Serialize, Deserialize)]
pub struct SharePlan {
    pub cached_bytes: u64,
    /// What the pieces take on disk, leaving out those that are pinned already.
    pub needed_bytes: u64,
    pub available_bytes: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TreeAction {
    Unpin,
    Evict,
    Refresh,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// Answered with a `Hello`.
    Hello(Hello),
    /// Forget this member, if it cannot be reached.
    Release(NodeId),
    Blocks {
        piece: StripeRange,
        effort: Effort,
    },
    /// These blocks arrived damaged: check them.
    Recheck(StripeRange),
    /// The first owner has fetched these.
    Replicate(StripeRange),
    Notices(Vec<Notice>),
    /// Answered with a `SharedPage`.
    List {
        folder: String,
        after: String,
        max_age: Duration,
    },
    /// Answered, within a second, with a `(Ticket, Option<Blocker>)`.
    Flush {
        scope: Scope,
        ticket: Option<Ticket>,
    },
    Share {
        session: u64,
        step: ShareStep,
    },
    /// Answered as the same request on the control socket is.
    Tree {
        action: TreeAction,
        address: String,
        job: Option<String>,
    },
    Report,
}

/// What a member says of itself.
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

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn pieces_cover_their_range_and_each_lies_in_one_stripe(start in 0..100u64, length in 1..100u64) {
            let pieces: Vec<_> = by_stripe(start..start + length).collect();
            assert!(pieces.iter().cloned().flatten().eq(start..start + length));
            for blocks in pieces {
                assert!(StripeRange { address: String::new(), version: ObjectVersion::new("", 1 << 40), blocks }.is_valid());
            }
        }
    }
}
