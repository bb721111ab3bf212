//! The calls that one node makes to another, each tied to the type of its reply.

use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Announce, AwaitUnlock, Blocker, Claim, CountTree, Effort, ExpireName, FindWriters, FlushTicket, KeyInvalidation,
    ListIntents, Member, NodeId, NodeReport, Nominate, RequestVote, Resign, Scope, SharedPage, StepEnvelope,
    StripeRange, SyncKeptTrees, SyncLocks, TreeAction,
};
use crate::cache::Evicted;

/// A call that is answered with one JSON value.
///
/// The client decodes, and the server encodes, only `Reply`, so the compiler checks both ends. A call must be safe to
/// repeat, because the client sends it again if a pooled connection turns out to be closed.
pub trait PeerCall {
    type Reply: Serialize + DeserializeOwned;

    fn into_envelope(self) -> CallEnvelope;
}

/// Any call, as it is spelled on the wire.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallEnvelope {
    Hello(Hello),
    Release(ReleaseMember),
    Blocks(GetBlocks),
    Recheck(Recheck),
    Replicate(Replicate),
    #[serde(rename = "notices")]
    Invalidate(Invalidate),
    List(ListFolder),
    Flush(FlushWrites),
    #[serde(rename = "share")]
    Warmup {
        #[serde(rename = "session")]
        id: u64,
        step: StepEnvelope,
    },
    Tree {
        action: TreeAction,
        address: String,
        job: Option<String>,
    },
    Report,
    Swim(SwimPacket),
    Announce(Announce),
    Nominate(Nominate),
    Claim(Claim),
    ListIntents(ListIntents),
    FindWriters(FindWriters),
    ExpireName(ExpireName),
    RequestVote(RequestVote),
    Resign(Resign),
    SyncLocks(SyncLocks),
    AwaitUnlock(AwaitUnlock),
    SyncKeptTrees(SyncKeptTrees),
    CountTree(CountTree),
}

impl CallEnvelope {
    pub fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("calls hold only plain data").into()
    }
}

pub fn encode_reply<C: PeerCall>(reply: &C::Reply) -> Bytes {
    json!({ "Ok": reply }).to_string().into()
}

pub fn encode_error_reply(reason: &str) -> Bytes {
    json!({ "Err": reason }).to_string().into()
}

/// The inner error is the peer's reason for not doing what it was asked.
pub fn decode_reply<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<Result<T, String>> {
    serde_json::from_slice(bytes)
}

/// Gives the sender's record. The reply is the receiver's own hello.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub member: Member,
    /// A hash of the members that the sender reaches, itself included.
    #[serde(rename = "roster_hash")]
    pub membership_hash: u64,
    /// Some of those members. Only the reply to a hello that wants them and has a different hash has any.
    #[serde(rename = "others")]
    pub gossip: Vec<Member>,
    /// Protocol 1 has none, and always wants members.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<HelloDetails>,
}

#[derive(Serialize, Deserialize)]
pub struct HelloDetails {
    pub wants_members: bool,
    /// How often SWIM has given the sender a new identity in this run.
    pub swim_renewals: u32,
    pub terms: Announce,
}

impl PeerCall for Hello {
    type Reply = Self;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Hello(self)
    }
}

/// One packet of foca, in its postcard encoding.
#[derive(Serialize, Deserialize)]
pub struct SwimPacket(#[serde(with = "hex")] pub Vec<u8>);

#[derive(Serialize, Deserialize)]
pub struct SwimReply {
    /// False if the receiver has written the sender off, which a cut in one direction hides from the sender. It must
    /// then send a hello.
    pub knows_sender: bool,
}

impl PeerCall for SwimPacket {
    type Reply = SwimReply;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Swim(self)
    }
}

/// Has the receiver forget this member, unless it can reach it.
#[derive(Serialize, Deserialize)]
pub struct ReleaseMember(pub NodeId);

impl PeerCall for ReleaseMember {
    type Reply = ();

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Release(self)
    }
}

/// Asks for blocks. This is not a `PeerCall`, because its reply is a stream of frames, which a `BlockSink` writes and a
/// `PeerDownload` reads.
#[derive(Serialize, Deserialize)]
pub struct GetBlocks {
    #[serde(rename = "piece")]
    pub range: StripeRange,
    pub effort: Effort,
    /// The caller may be referred to a relay, and may be one. Protocol 1 never says this, and ignores it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub relays: bool,
}

/// Says that these blocks arrived damaged, so that the receiver checks its copies.
#[derive(Serialize, Deserialize)]
pub struct Recheck(pub StripeRange);

impl PeerCall for Recheck {
    type Reply = ();

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Recheck(self)
    }
}

/// Says that the first owner has fetched these blocks, so that the receiver copies them.
#[derive(Serialize, Deserialize)]
pub struct Replicate(pub StripeRange);

impl PeerCall for Replicate {
    type Reply = ();

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Replicate(self)
    }
}

/// Says that the sender has changed these keys in the store.
#[derive(Serialize, Deserialize)]
pub struct Invalidate(pub Vec<KeyInvalidation>);

impl PeerCall for Invalidate {
    type Reply = ();

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Invalidate(self)
    }
}

/// Asks for the page of a folder's listing that follows the position `after`.
#[derive(Serialize, Deserialize)]
pub struct ListFolder {
    pub folder: String,
    pub after: String,
    pub max_age: Duration,
}

impl PeerCall for ListFolder {
    type Reply = SharedPage;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::List(self)
    }
}

/// Has the receiver upload what it has closed in `scope`. It replies within a second, whether or not it has finished.
#[derive(Serialize, Deserialize)]
pub struct FlushWrites {
    pub scope: Scope,
    /// The ticket of the previous reply, if this call repeats an earlier one.
    pub ticket: Option<FlushTicket>,
}

impl PeerCall for FlushWrites {
    type Reply = FlushReply;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Flush(self)
    }
}

/// On the wire this is an array of two.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "(FlushTicket, Option<Blocker>)", into = "(FlushTicket, Option<Blocker>)")]
pub struct FlushReply {
    pub ticket: FlushTicket,
    /// This is `None` once every write in the scope is in the store.
    pub blocker: Option<Blocker>,
}

impl From<(FlushTicket, Option<Blocker>)> for FlushReply {
    fn from((ticket, blocker): (FlushTicket, Option<Blocker>)) -> Self {
        Self { ticket, blocker }
    }
}

impl From<FlushReply> for (FlushTicket, Option<Blocker>) {
    fn from(reply: FlushReply) -> Self {
        (reply.ticket, reply.blocker)
    }
}

/// The tree that an operator's command is about.
#[derive(Clone)]
pub struct TreeTarget {
    pub address: String,
    /// The job that the ledger attributes the command to.
    pub job: Option<String>,
}

impl TreeTarget {
    fn into_envelope(self, action: TreeAction) -> CallEnvelope {
        CallEnvelope::Tree { action, address: self.address, job: self.job }
    }
}

/// `tierfs unpin --group`. The reply is the number of pins removed.
pub struct UnpinTree(pub TreeTarget);

impl PeerCall for UnpinTree {
    type Reply = u64;

    fn into_envelope(self) -> CallEnvelope {
        self.0.into_envelope(TreeAction::Unpin)
    }
}

/// `tierfs evict --group`.
pub struct EvictTree(pub TreeTarget);

impl PeerCall for EvictTree {
    type Reply = Evicted;

    fn into_envelope(self) -> CallEnvelope {
        self.0.into_envelope(TreeAction::Evict)
    }
}

/// `tierfs refresh --group`. The reply is the number of folders listed again.
pub struct RefreshTree(pub TreeTarget);

impl PeerCall for RefreshTree {
    type Reply = u64;

    fn into_envelope(self) -> CallEnvelope {
        self.0.into_envelope(TreeAction::Refresh)
    }
}

/// `tierfs status --group`.
pub struct GetReport;

impl PeerCall for GetReport {
    type Reply = NodeReport;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Report
    }
}
