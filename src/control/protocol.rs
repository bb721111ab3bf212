//! The replies of the control protocol. Their fields are also those of the commands' JSON reports.
//!
//! A reply is only as trustworthy as the daemon's user. A command never opens a path from one with greater rights.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};

use crate::backing::PassthroughCause;
use crate::cache::DiskReport;
use crate::group::wire::{NodeReport, TreeReport};
use crate::jobs::{JobReport, NativePinReport, PinUsage};
use crate::ledger::Transfer;
use crate::store::ConditionReport;
use crate::write::Pending;

#[derive(Debug, Serialize, Deserialize)]
pub struct Reloaded {
    /// The path of the file that was read.
    pub config: String,
    pub changes: Vec<Change>,
}

/// What a reload has made of one setting.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Changed,
    Added,
    Removed,
    /// A source has been removed, and another added under its name.
    Replaced,
    /// A source's credentials have been read again, and are new.
    Renewed,
    NeedsRestart,
    /// The file has changed, but a flag or a variable sets the same.
    Overridden,
}

/// One line of what a reload reports. It holds no secret.
#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    pub action: Action,
    /// A key of the file, as in `cache-size` or `sources.runs.profile`, or a source, as in `sources.runs`.
    pub setting: String,
    /// As the file has it. `None` for tables, for URLs, and for a key that has been taken out.
    pub value: Option<String>,
}

impl Change {
    /// The name is empty for a source that is the whole mount.
    pub fn of_source(action: Action, name: &str) -> Self {
        let setting = if name.is_empty() { "source".to_owned() } else { format!("sources.{name}") };
        Self { action, setting, value: None }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let setting = &self.setting;
        let with_value = self.value.as_ref().map_or(setting.clone(), |value| format!("{setting} = {value}"));
        match self.action {
            Action::Changed => write!(formatter, "changed {with_value}"),
            Action::Added => write!(formatter, "added {setting}"),
            Action::Removed => write!(formatter, "removed {setting}"),
            Action::Replaced => write!(formatter, "replaced {setting}"),
            Action::Renewed => write!(formatter, "renewed the credentials of {setting}"),
            Action::NeedsRestart => write!(formatter, "{with_value} takes effect at the next `tierfs restart`"),
            Action::Overridden => write!(formatter, "{with_value} has no effect: a flag or a variable overrides it"),
        }
    }
}

/// The changes that the store lacks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Backlog {
    /// This and `pending_upload_bytes` leave out scratch files.
    pub pending_uploads: u64,
    pub pending_upload_bytes: u64,
    pub failed_uploads: u64,
    pub held_uploads: u64,
    pub conflicts: u64,
    pub interrupted_uploads: u64,
    pub scratch_bytes: u64,
    pub oldest_upload_seconds: f64,
    /// The stuck ones come first. The list may be cut short.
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

impl From<TreeStatus> for TreeReport {
    fn from(TreeStatus { files, bytes, cached_bytes, pinned_bytes, complete, .. }: TreeStatus) -> Self {
        Self { files, bytes, cached_bytes, pinned_bytes, complete }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SourceStatus {
    pub name: String,
    pub url: String,
    pub read_only: bool,
    pub reachable: bool,
    /// It is a prefix that had no key at the mount, and has had none since.
    #[serde(default)]
    pub empty: bool,
    pub snapshot_digest: Option<String>,
    /// What the store is known to do with conditions. A source that is read-only or a folder has none.
    #[serde(default)]
    pub conditions: Option<ConditionReport>,
    /// How tierfs has had to adapt to the store, in words.
    #[serde(default)]
    pub quirks: Vec<String>,
    /// The commit that a repository is shown at.
    pub commit: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Export {
    pub folder: String,
    /// The file that lists its links.
    pub links: String,
}

/// What can make a node unfit for a job, the worst first.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProblemKind {
    CredentialsRefused,
    StoreUnreachable,
    DiskFailed,
    DiskFull,
    UploadsStuck,
    DrainOutpaced,
    /// One that a later daemon has reported.
    #[serde(other)]
    Other,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    pub kind: ProblemKind,
    /// It says what to do, and names no file.
    pub text: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// Those of the whole node, whatever the path.
    #[serde(default)]
    pub problems: Vec<Problem>,
    /// What the first daemon has found in the stores. It is for `mount`, and is left out of reports.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    pub mountpoint: String,
    pub path: String,
    #[serde(flatten)]
    pub tree: Option<TreeStatus>,
    #[serde(flatten)]
    pub backlog: Backlog,
    pub passthrough: bool,
    pub passthrough_off_reason: Option<String>,
    /// It is for `doctor`, and is left out of reports. A daemon of the first release does not send it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub passthrough_off_cause: Option<PassthroughCause>,
    pub sources: Vec<SourceStatus>,
    pub disks: Vec<DiskReport>,
    pub running_jobs: Vec<JobReport>,
    pub group: Option<GroupSummary>,
    pub exports: Vec<String>,
    #[serde(default)]
    pub native_pins: Vec<NativePinReport>,
    #[serde(default)]
    pub user_pins: Vec<PinUsage>,
    pub counters: Counters,
    pub version: String,
    pub pid: u32,
    /// The same as `pid`. A daemon that has no supervisor, being from an earlier release, sends none of these three.
    #[serde(default)]
    pub daemon_pid: u32,
    #[serde(default)]
    pub daemon_restarts: u64,
    #[serde(default)]
    pub supervisor_pid: Option<u32>,
}

/// The daemon that has taken a mount over.
#[derive(Debug, Serialize, Deserialize)]
pub struct Restarted {
    pub version: String,
    pub daemon_pid: u32,
    pub daemon_restarts: u64,
    /// Why the config file has not been applied.
    pub config_error: Option<String>,
}

/// The daemon's totals since it started, and a few present sizes. The fields are in the order of the JSON report.
///
/// The `peer_` ones are absent outside a cache group. Any other that an older daemon does not send reads as 0.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub backing_files: u64,
    pub cache_hits: u64,
    pub cache_misses: u64,
    pub called_off_checkpoints: u64,
    pub changes_for_other_sources: u64,
    pub checksum_mismatches: u64,
    pub daemon_opens: u64,
    pub daemon_reads: u64,
    pub damaged_blocks: u64,
    pub demoted_files: u64,
    pub disk_errors: u64,
    pub downloaded_bytes: u64,
    pub evicted_files: u64,
    pub files_in_cache: u64,
    pub get_requests: u64,
    pub handover_bytes: u64,
    pub head_requests: u64,
    pub hot_passthrough_bytes: u64,
    pub hot_read_bytes: u64,
    pub hot_reads: u64,
    pub inodes: u64,
    pub list_requests: u64,
    pub open_files: u64,
    pub passthrough_opens: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_damaged_blocks: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_failed_fetches: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_listing_pages: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_received_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_refusals: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_requests: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_sent_bytes: Option<u64>,
    pub pins: u64,
    pub prefetch_unused_bytes: u64,
    pub prefetched_bytes: u64,
    pub promoted_files: u64,
    pub resident_bytes: u64,
    pub retries: u64,
    pub scrubbed_bytes: u64,
    pub skipped_checkpoints: u64,
    pub snapshot_mismatches: u64,
    pub store_wait_micros: u64,
    pub store_waits: u64,
    pub uploaded_bytes: u64,
    pub warm_passthrough_bytes: u64,
    pub warm_read_bytes: u64,
    pub warm_reads: u64,
    pub write_requests: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GroupSummary {
    pub name: String,
    pub replicas: usize,
    /// The count includes this node.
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
    /// Within the last minute it has sent a damaged block, or stalled.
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
    /// What it has of the path that was asked about.
    #[serde(default)]
    pub tree: Option<TreeReport>,
}

/// Some records of one ring of the ledger, newest first. It travels as a pair.
#[derive(Debug, Deserialize)]
pub struct LedgerPage {
    pub transfers: Vec<Transfer>,
    /// The number of the record to go on from, if there are more.
    pub next: Option<u64>,
}

impl Serialize for LedgerPage {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        (&self.transfers, self.next).serialize(output)
    }
}

/// How a source's store answered a few requests. It travels as a pair.
#[derive(Debug, Deserialize)]
pub struct Ping {
    pub url: String,
    /// How long each request took, or the text of the first failure.
    pub times: Result<Vec<Duration>, String>,
}

impl Serialize for Ping {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        (&self.url, &self.times).serialize(output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_parse_with_keys_missing_or_unknown() {
        let counters: Counters = serde_json::from_str(r#"{"retries":3,"from_a_later_release":1}"#).unwrap();
        assert_eq!([counters.retries, counters.pins], [3, 0]);
        assert_eq!(counters.peer_requests, None);
    }

    #[test]
    fn the_peer_counters_are_absent_outside_a_group() {
        assert!(!serde_json::to_string(&Counters::default()).unwrap().contains("peer"));
        let in_group = Counters { peer_requests: Some(0), ..Counters::default() };
        assert!(serde_json::to_string(&in_group).unwrap().contains(r#""peer_requests":0"#));
    }
}
