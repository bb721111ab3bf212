//! What travels on the control socket: one line of JSON each way. Paths are from the mount point.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cache::DiskReport;
use crate::group::wire::{NodeReport, TreeAction};
use crate::jobs::{JobId, Report, Spec};
use crate::ledger::Filter;
use crate::vfs::Extent;
use crate::write::Pending;

pub const VERSION: u32 = 1;
/// Ends a list that follows its request, so that a list cut short is not taken for whole.
pub const END_OF_LIST: u8 = 0;

#[derive(Serialize, Deserialize)]
pub struct Envelope<T> {
    pub version: u32,
    pub body: T,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered with a `Status`. The tree is counted for up to `scan_millis`.
    Status {
        path: String,
        scan_millis: Option<u64>,
    },
    /// Answered with a `u64` that only grows.
    UploadedBytes,
    /// These three are answered with a `Report`.
    Submit(Spec),
    WaitForJob {
        id: JobId,
        millis: u64,
    },
    CancelJob(JobId),
    /// Answered with a `Vec<Report>`.
    Jobs,
    /// Answered with an `Evicted`.
    Evict {
        path: String,
        job: Option<String>,
    },
    /// These four are answered with a count.
    Unpin(String),
    Refresh(String),
    Retry(String),
    Discard(String),
    /// Answered with each node's answer to the request of the same name.
    InGroup {
        action: TreeAction,
        path: String,
        job: Option<String>,
    },
    /// Answered with a page of the ledger.
    Ledger {
        filter: Filter,
        ring: u8,
        up_to: u64,
    },
    /// Answered with a `Vec<DatasetReport>`.
    Report {
        path: String,
        unused_for_seconds: u64,
    },
    /// Answered with a `Recording`.
    Watch {
        id: u64,
        sees_every_read: bool,
        extent: Extent,
    },
    /// Answered, for each source, with its URL and a `Result` of several requests' times.
    Ping,
    /// Answered with a `Vec<Export>`.
    Exports,
    ReleaseExport(String),
    /// Answered with a `GroupStatus`.
    GroupStatus,
    /// Takes a member's address or id, and is answered with a count.
    Release(String),
    /// Answered with a `Backlog`: all that is pending, and what is left after trying.
    Uploads(String),
    Sync(String),
    /// Answered with the `Backlog` that is left, just before the daemon exits. With `now` it
    /// unmounts and exits without draining; otherwise that is up to the caller.
    Leave {
        now: bool,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Backlog {
    /// These two leave out scratch files.
    pub pending_uploads: u64,
    pub pending_upload_bytes: u64,
    pub failed_uploads: u64,
    pub held_uploads: u64,
    pub conflicts: u64,
    pub interrupted_uploads: u64,
    pub scratch_bytes: u64,
    pub oldest_upload_seconds: f64,
    /// The stuck ones first. It may be cut short.
    pub uploads: Vec<Pending>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TreeStatus {
    pub files: u64,
    pub bytes: u64,
    pub cached_files: u64,
    pub cached_bytes: u64,
    pub hot_bytes: u64,
    pub warm_bytes: u64,
    pub pinned_bytes: u64,
    pub skipped_keys: u64,
    /// False if time ran out or a folder could not be listed, so that the figures are too low.
    pub complete: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SourceStatus {
    pub name: String,
    pub url: String,
    pub read_only: bool,
    pub reachable: bool,
    pub snapshot_digest: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Export {
    pub folder: String,
    /// The file that lists its links.
    pub links: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub mountpoint: String,
    pub path: String,
    #[serde(flatten)]
    pub tree: Option<TreeStatus>,
    #[serde(flatten)]
    pub backlog: Backlog,
    pub passthrough: bool,
    pub passthrough_off_reason: Option<String>,
    pub sources: Vec<SourceStatus>,
    pub disks: Vec<DiskReport>,
    pub running_jobs: Vec<Report>,
    pub group: Option<GroupSummary>,
    pub exports: Vec<String>,
    pub counters: BTreeMap<String, u64>,
    pub version: String,
    pub pid: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GroupSummary {
    pub name: String,
    pub replicas: usize,
    /// With this one.
    pub members: usize,
    pub unreachable: usize,
    pub bypassed: usize,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GroupStatus {
    #[serde(flatten)]
    pub summary: GroupSummary,
    pub nodes: Vec<NodeStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Up,
    /// Within the last minute it has sent a damaged block, or been stuck.
    Bypassed,
    Unreachable,
    Left,
}

/// A member as the node that was asked sees it.
#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub id: String,
    pub host: String,
    pub address: String,
    pub is_self: bool,
    pub health: Health,
    pub reason: Option<String>,
    pub weight_bytes: u64,
    pub damaged_blocks_sent: u64,
    pub latency_micros: Option<u64>,
    pub slowest: bool,
    pub report: Option<NodeReport>,
}
