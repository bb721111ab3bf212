//! The steps of a group warm-up. One node lists the files, and sends each owner the steps for its share of them.
//! An owner keeps what it has fetched from eviction until `FinishShare`.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{CallEnvelope, PeerCall, StripeRange};
use crate::clock::Timestamp;

/// A step, tied to the type of its reply. `WarmupCall` makes a call of it.
pub trait WarmupStep {
    type Reply: Serialize + DeserializeOwned;

    fn into_envelope(self) -> StepEnvelope;
}

pub struct WarmupCall<S> {
    /// The node that runs the warm-up picks this at random, and sends it with every step.
    pub id: u64,
    pub step: S,
}

impl<S: WarmupStep> PeerCall for WarmupCall<S> {
    type Reply = S::Reply;

    fn into_envelope(self) -> CallEnvelope {
        CallEnvelope::Warmup { id: self.id, step: self.step.into_envelope() }
    }
}

/// Any step, as it is spelled on the wire.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepEnvelope {
    Plan(PlanShare),
    Fetch(FetchShare),
    Check(CheckShare),
    Pin(PinShare),
    #[serde(rename = "keep_alive")]
    Renew,
    Finish,
}

/// For each range of a step, in order, why it is not cached, or `None` if it is.
pub type RangeErrors = Vec<Option<String>>;

/// Asks what these ranges would take. The first such step begins the owner's share.
#[derive(Serialize, Deserialize)]
pub struct PlanShare {
    #[serde(rename = "pieces")]
    pub ranges: Vec<StripeRange>,
    /// Whether a fetch will follow, so that what is cached already should be the last thing to be evicted.
    #[serde(rename = "keeps")]
    pub will_fetch: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct SharePlan {
    pub cached_bytes: u64,
    /// What the ranges take on disk, leaving out those that are pinned already.
    pub needed_bytes: u64,
    pub available_bytes: u64,
    /// The same in inodes. An older node names none, and so has no limit on them.
    #[serde(default)]
    pub needed_inodes: u64,
    #[serde(default)]
    pub available_inodes: Option<u64>,
}

impl WarmupStep for PlanShare {
    type Reply = SharePlan;

    fn into_envelope(self) -> StepEnvelope {
        StepEnvelope::Plan(self)
    }
}

#[derive(Serialize, Deserialize)]
pub struct FetchShare {
    #[serde(rename = "pieces")]
    pub ranges: Vec<StripeRange>,
    pub bytes_per_second: Option<u64>,
}

impl WarmupStep for FetchShare {
    type Reply = RangeErrors;

    fn into_envelope(self) -> StepEnvelope {
        StepEnvelope::Fetch(self)
    }
}

/// Asks whether these ranges are cached and whole, and fetches nothing.
#[derive(Serialize, Deserialize)]
pub struct CheckShare(pub Vec<StripeRange>);

impl WarmupStep for CheckShare {
    type Reply = RangeErrors;

    fn into_envelope(self) -> StepEnvelope {
        StepEnvelope::Check(self)
    }
}

/// Pins the stripes that the receiver owns in these trees.
#[derive(Serialize, Deserialize)]
pub struct PinShare {
    pub trees: Vec<String>,
    pub expires: Option<Timestamp>,
}

impl WarmupStep for PinShare {
    type Reply = ();

    fn into_envelope(self) -> StepEnvelope {
        StepEnvelope::Pin(self)
    }
}

/// Says that the warm-up is still running. An owner gives up a share that it has not heard of for a while.
pub struct RenewShare;

impl WarmupStep for RenewShare {
    type Reply = ();

    fn into_envelope(self) -> StepEnvelope {
        StepEnvelope::Renew
    }
}

/// Ends the share. The reply is the number of its files that left the cache meanwhile.
pub struct FinishShare;

impl WarmupStep for FinishShare {
    type Reply = u64;

    fn into_envelope(self) -> StepEnvelope {
        StepEnvelope::Finish
    }
}
