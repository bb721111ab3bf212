//! The settings under "Writes": when written files reach the store, and where they wait until then.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use serde::Deserialize;

use super::file::ConfigFile;
use super::paths::Paths;
use super::syntax::{first_set, one_or_many};
use super::values::Span;
use super::{ConfigError, MemoryPlan, Result};
use crate::globs::Globs;
use crate::write::{Durability, WriteSettings};

const HEADING: &str = "Writes";
/// The built-in commit markers: files whose presence tells a loader that the checkpoint around them is whole.
pub const MARKERS: [&str; 10] = [
    ".metadata",
    ".snapshot_metadata",
    "_SUCCESS",
    "latest",
    "latest_checkpointed_iteration.txt",
    "checkpoint",
    "commit_success.txt",
    "trainer_state.json",
    "*.safetensors.index.json",
    "*.bin.index.json",
];
const LIVE_LOGS: [&str; 2] = ["*.log", "*.tfevents.*"];
const DEFAULT_LOG_INTERVAL: Duration = Duration::from_secs(10);
const SHORTEST_LOG_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Default, PartialEq, Args, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct WriteOptions {
    /// Choose where a file's data is when fsync returns: in the store, or on the local disk.
    /// The default is store.
    #[arg(long, help_heading = HEADING, verbatim_doc_comment)]
    fsync: Option<Durability>,

    /// Choose where a file's data is when close returns: in the store, or on the local disk,
    /// from which it is uploaded in the background. The default is local.
    #[arg(long, help_heading = HEADING, verbatim_doc_comment)]
    close: Option<Durability>,

    /// Use this as the staging folder, which holds written files until they are uploaded.
    /// The default is a folder inside the cache folder.
    #[arg(long, value_name = "DIR", help_heading = HEADING, verbatim_doc_comment)]
    staging_dir: Option<PathBuf>,

    /// Never upload the paths that match this glob, such as '*.tmp'. Repeat the flag for several
    /// globs. By default only the drafts of Delta's and Lance's commits stay local.
    #[arg(long, value_name = "GLOB", help_heading = HEADING, verbatim_doc_comment)]
    #[serde(deserialize_with = "one_or_many")]
    scratch: Option<Vec<String>>,

    /// Treat matching files as commit markers, which declare a checkpoint complete and so are
    /// uploaded only after the files closed before them in their folder. The flag may be
    /// repeated, and adds to the default markers, such as _SUCCESS and .metadata.
    #[arg(long, value_name = "GLOB", help_heading = HEADING, verbatim_doc_comment)]
    #[serde(deserialize_with = "one_or_many")]
    marker: Option<Vec<String>>,

    /// Treat matching files as live logs, which are uploaded while they are still open. The flag
    /// may be repeated, and adds to the defaults, which are *.log and *.tfevents.*.
    #[arg(long, value_name = "GLOB", help_heading = HEADING, verbatim_doc_comment)]
    #[serde(deserialize_with = "one_or_many")]
    live_log: Option<Vec<String>>,

    /// Upload a live log this often, such as 30s or 5m. The default is 10s.
    #[arg(long, value_name = "DURATION", help_heading = HEADING, verbatim_doc_comment)]
    live_log_interval: Option<Span>,
}

impl WriteOptions {
    pub fn or(self, other: Self) -> Self {
        first_set!(self, other, { fsync, close, staging_dir, scratch, marker, live_log, live_log_interval })
    }

    pub fn anchor_paths(&mut self, file: &ConfigFile) {
        file.anchor(&mut self.staging_dir);
    }

    pub fn staging_dir(&self, paths: &Paths, cache_dir: &Path) -> Result<PathBuf> {
        match &self.staging_dir {
            Some(dir) => paths.resolve(dir),
            None => paths.resolve(&cache_dir.join("staging")),
        }
    }

    pub fn settings(&self, memory: &MemoryPlan) -> Result<WriteSettings> {
        Ok(WriteSettings {
            fsync: self.fsync.unwrap_or(Durability::Store),
            close: self.close.unwrap_or(Durability::Local),
            scratch: globs(&[], &self.scratch)?,
            markers: globs(&MARKERS, &self.marker)?,
            logs: globs(&LIVE_LOGS, &self.live_log)?,
            log_interval: Span::or_default(self.live_log_interval, DEFAULT_LOG_INTERVAL).max(SHORTEST_LOG_INTERVAL),
            max_changes: memory.max_pending_changes,
        })
    }
}

fn globs(built_in: &[&str], given: &Option<Vec<String>>) -> Result<Globs> {
    let given = given.iter().flatten().map(String::as_str);
    let patterns: Vec<&str> = built_in.iter().copied().chain(given).collect();
    Globs::new(&patterns).map_err(ConfigError::Glob)
}
