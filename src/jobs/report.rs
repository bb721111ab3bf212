//! How far a background job has got. This is stored in the journal, and sent to the CLI.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::error::FileError;
use super::spec::{JobMode, JobSpec, Spec};
use crate::clock::Timestamp;

const MAX_NAMED_PROBLEMS: usize = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobId(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    #[default]
    Listing,
    Running,
    Done,
    Failed,
    Cancelled,
}

impl JobState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Listing | Self::Running)
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Listing => "listing",
            Self::Running => "running",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        })
    }
}

/// A file, path or line that the background job could not deal with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub path: String,
    /// In the list file.
    pub line: Option<u64>,
    pub reason: String,
}

impl Problem {
    pub fn new(path: String, line: Option<u64>, error: FileError) -> Self {
        Self { path, line, reason: error.to_string() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.path, self.reason)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JobReport {
    pub id: JobId,
    pub mode: JobMode,
    pub paths: Vec<String>,
    pub pin: bool,
    pub group: bool,
    pub state: JobState,
    pub files: u64,
    pub bytes: u64,
    /// What was cached when the background job began.
    pub already_cached_bytes: u64,
    pub done_files: u64,
    pub done_bytes: u64,
    /// How many GETs it takes to fetch what is missing.
    pub requests: u64,
    /// What the files take on disk.
    pub needed_bytes: u64,
    /// What the cache can give them.
    pub available_bytes: u64,
    /// The same in inodes of the cache disks, of which each file that is not empty takes one.
    pub needed_inodes: u64,
    /// `None` if there is no limit on them.
    pub available_inodes: Option<u64>,
    pub fits: bool,
    pub seconds: f64,
    pub missing_count: u64,
    /// The first hundred problems.
    pub missing: Vec<Problem>,
    pub error: Option<String>,
    #[serde(rename = "job")]
    pub training_job: Option<String>,
    /// Who has started it, unless that was the mount's owner or root.
    pub user: Option<u32>,
    pub started: Timestamp,
    /// Of the whole tree, as a snapshot has it.
    pub digest: Option<String>,
    pub damaged_blocks: u64,
    pub repaired_files: u64,
    /// The file that the background job has made for its command.
    pub output: Option<String>,
}

impl JobReport {
    /// The report of a background job that starts now.
    pub fn new(id: JobId, spec: &JobSpec) -> Self {
        let Spec { mode, paths, pin, group, job: training_job, user, .. } = spec.clone().into();
        let user = user.map(|user| user.uid);
        Self { id, mode, paths, pin, group, training_job, user, started: Timestamp::now(), ..Self::default() }
    }

    pub fn record_file(&mut self, bytes: u64) {
        self.files += 1;
        self.bytes = self.bytes.saturating_add(bytes);
    }

    pub fn lacks_inodes(&self) -> bool {
        self.available_inodes.is_some_and(|available| self.needed_inodes > available)
    }

    pub fn record_problem(&mut self, problem: Problem) {
        self.missing_count += 1;
        if self.missing.len() < MAX_NAMED_PROBLEMS {
            self.missing.push(problem);
        }
    }
}
