//! What a job is asked to do, and how far it has got. Both are stored, and sent to the CLI.

use serde::{Deserialize, Serialize};

use crate::clock::Timestamp;

const MAX_NAMED_PROBLEMS: usize = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    Warm,
    Check,
    DryRun,
    MetadataOnly,
    Follow,
    Verify,
    Snapshot,
    Export,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub mode: Mode,
    /// From the mount point. With a list, the one path that its relative lines start from.
    pub paths: Vec<String>,
    pub has_list: bool,
    /// For a list's absolute lines: each way to spell a folder of the mount, and its path in it.
    pub spellings: Vec<(String, String)>,
    pub include: Vec<String>,
    pub exclude: Vec<String>,
    pub pin: bool,
    pub pin_expires: Option<Timestamp>,
    pub bytes_per_second: Option<u64>,
    pub group: bool,
    /// The list is a snapshot of the one path.
    pub list_is_snapshot: bool,
    pub repair: bool,
    pub compares_with_store: bool,
    pub export_folder: Option<String>,
    pub job: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Listing,
    Running,
    Done,
    Failed,
    Cancelled,
}

impl State {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Listing | Self::Running)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub path: String,
    /// In the list file.
    pub line: Option<u64>,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobId(pub u64);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub id: JobId,
    pub mode: Mode,
    pub paths: Vec<String>,
    pub pin: bool,
    pub group: bool,
    pub state: State,
    pub files: u64,
    pub bytes: u64,
    /// Cached when the job began.
    pub already_cached_bytes: u64,
    pub done_files: u64,
    pub done_bytes: u64,
    /// The GETs that what is missing takes.
    pub requests: u64,
    /// What the files take on disk, and what the cache can give them.
    pub needed_bytes: u64,
    pub available_bytes: u64,
    pub fits: bool,
    pub seconds: f64,
    pub missing_count: u64,
    /// The first hundred.
    pub missing: Vec<Problem>,
    pub error: Option<String>,
    pub job: Option<String>,
    pub started: Timestamp,
    /// Of the whole tree, as a snapshot has it.
    pub digest: Option<String>,
    pub damaged_blocks: u64,
    pub repaired_files: u64,
    /// The file that it has made for its caller.
    pub output: Option<String>,
}

impl Report {
    pub fn note(&mut self, problem: Problem) {
        self.missing_count += 1;
        if self.missing.len() < MAX_NAMED_PROBLEMS {
            self.missing.push(problem);
        }
    }
}
