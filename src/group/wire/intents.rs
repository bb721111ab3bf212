//! The calls about write intents, which nodes of protocol 1 do not know. `group/intents` explains their terms.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CallEnvelope, Invalidation, NodeId, PeerCall, Scope};
use crate::clock::Timestamp;
use crate::store::Attributes;

/// What a node says about a folder that it coordinates. Every member stores this in its journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Term {
    /// An address, with its slash.
    pub folder: String,
    /// Of two terms for one folder, the one with the higher number counts, and then the higher coordinator id.
    pub number: u64,
    /// It takes no more intents, and stays only to account for the ones that it has.
    pub is_deposed: bool,
    /// These members have no unsent file under this term. Any other member may have one.
    pub idle: BTreeSet<NodeId>,
    /// The users who have had one.
    pub users: BTreeSet<u32>,
}

/// Where a node that was written off may have had unsent files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LostWrites {
    /// The node's address.
    pub node: String,
    /// The files were directly in these.
    pub folders: Vec<String>,
    /// Or anywhere in these.
    pub trees: Vec<String>,
    /// Without this, they may have been anybody's.
    pub users: Option<BTreeSet<u32>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SharedLoss {
    pub writes: LostWrites,
    /// Since the node was written off.
    pub age: Duration,
}

/// Tells a member of the sender's terms.
#[derive(Clone, Serialize, Deserialize)]
pub struct Announce {
    pub from: NodeId,
    /// When the sender's daemon started. Sequence numbers count within one run.
    pub run: Timestamp,
    pub sequence: u64,
    /// With this, it has only what has changed since that announcement. Without, it has every term.
    pub follows: Option<u64>,
    pub terms: Vec<Term>,
    pub ended: Vec<String>,
    pub losses: Vec<SharedLoss>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AnnounceReply {
    /// The receiver lacks the announcement that this one follows.
    NeedsAll,
    Applied(Acknowledgement),
}

#[derive(Serialize, Deserialize)]
pub struct Acknowledgement {
    pub run: Timestamp,
    /// The announced folders in which the receiver has intents that no other coordinator has taken.
    pub holding: BTreeSet<String>,
    /// The announced folders for which the receiver has seen a later term, each with the highest number that it knows.
    pub outdated: Vec<(String, u64)>,
    /// The writable members that the receiver cannot reach. The sender may never have met them.
    pub absent: Vec<NodeId>,
}

impl PeerCall for Announce {
    type Reply = AnnounceReply;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Announce(self)
    }
}

/// What a mount shows under a name that the store does not have in that form yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PendingName {
    /// A file that is being written.
    Open {
        attributes: Option<Attributes>,
    },
    Closed(ClosedName),
    Removed,
    /// A rename is about to move it away. Until then it is shown as it was.
    Leaving,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClosedName {
    /// What its key adds to the name, which tells a file from a link or a folder.
    pub suffix: String,
    pub size: u64,
    pub modified: Timestamp,
    pub attributes: Option<Attributes>,
}

/// What one node has under way at one name. The default says that it has nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NameState {
    pub pending: Option<PendingName>,
    /// The user whose closed file the store lacks. Commit markers and deletes wait for such a file.
    pub unsent_by: Option<u32>,
}

/// A change that a node has made in the store.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredName {
    /// The key, without its folder.
    pub key: String,
    pub invalidation: Invalidation,
    pub age: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Intent {
    pub name: String,
    /// Of two intents that one run of a node has sent for a name, the one with the higher number counts.
    pub sequence: u64,
    pub state: NameState,
    pub stored: Vec<StoredName>,
}

/// The reply of a node that has been taken for a folder's coordinator.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Coordinated<T> {
    Here(T),
    Elsewhere(NodeId),
    /// The folder has no coordinator. To a `Claim`, it also says that this node can take on no more folders.
    Nowhere,
}

/// Asks who should coordinate a folder, so that nodes which begin to write in it together do not all try to.
#[derive(Serialize, Deserialize)]
pub struct Nominate {
    pub folder: String,
    pub candidate: NodeId,
}

impl PeerCall for Nominate {
    type Reply = NodeId;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Nominate(self)
    }
}

/// Gives a folder's coordinator some intents. A receiver that knows of no coordinator becomes it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Claim {
    pub folder: String,
    pub holder: NodeId,
    pub run: Timestamp,
    pub intents: Vec<Intent>,
    /// With these, the holder has sent all that it has in the folder.
    pub is_complete: bool,
    /// A name that is about to be made. It is taken only if no other node has anything pending there.
    pub reservation: Option<Intent>,
}

#[derive(Serialize, Deserialize)]
pub struct ClaimReply {
    pub term_number: u64,
    pub run: Timestamp,
    /// Whether enough members know of the term that a commit marker cannot miss it.
    pub is_witnessed: bool,
    /// What others have at the reserved name. The reservation has been taken unless that includes an intent.
    pub at_reserved_name: IntentPage,
}

impl PeerCall for Claim {
    type Reply = Coordinated<ClaimReply>;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Claim(self)
    }
}

/// Asks a coordinator what has happened to the names of a folder.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListIntents {
    pub folder: String,
    pub asker: NodeId,
    pub names: NameRange,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NameRange {
    Only(String),
    After(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ListedIntent {
    pub name: String,
    pub holder: NodeId,
    pub sequence: u64,
    pub pending: PendingName,
}

#[derive(Default, Serialize, Deserialize)]
pub struct IntentPage {
    /// The asker's own are left out.
    pub intents: Vec<ListedIntent>,
    /// The changes in the store of which not every member has been told yet.
    pub stored: Vec<StoredName>,
    /// The last name of this page, if another follows.
    pub ends_at: Option<String>,
}

impl PeerCall for ListIntents {
    type Reply = Coordinated<IntentPage>;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::ListIntents(self)
    }
}

/// Asks which of some members that cannot be reached may have unsent files in a scope.
#[derive(Clone, Serialize, Deserialize)]
pub struct FindWriters {
    pub scope: Scope,
    pub absent: BTreeSet<NodeId>,
}

#[derive(Serialize, Deserialize)]
pub struct WriterReport {
    pub writers: BTreeSet<NodeId>,
    /// Those in the scope, since the receiver may have written a member off already.
    pub losses: Vec<SharedLoss>,
}

impl PeerCall for FindWriters {
    type Reply = WriterReport;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::FindWriters(self)
    }
}

/// Has the receiver's kernel look a name up again, given by its address. The sender has removed, renamed or
/// changed a folder.
#[derive(Serialize, Deserialize)]
pub struct ExpireName(pub String);

impl PeerCall for ExpireName {
    type Reply = ();

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::ExpireName(self)
    }
}
