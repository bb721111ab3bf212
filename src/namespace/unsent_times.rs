//! The times of folders whose entries have changed on this mount, until their directory markers have them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::metadata::MetadataCache;
use super::source::SourcePath;
use crate::clock::Timestamp;
use crate::paths;
use crate::runtime::Blocking;
use crate::sync::Mutex;

/// It is reached only in a long outage. Further folders keep their new time for as long as the kernel holds them.
const MAX_FOLDERS: usize = 100_000;

/// They are in memory only, since a folder's time is not worth a row in the journal for each change.
pub struct UnsentTimes {
    metadata: Arc<MetadataCache>,
    by_path: Mutex<BTreeMap<String, Timestamp>>,
}

impl UnsentTimes {
    pub(super) fn new(metadata: Arc<MetadataCache>) -> Self {
        Self { metadata, by_path: Mutex::default() }
    }

    /// The root of a source has its time on this mount only.
    pub fn record(&self, folder: &SourcePath, time: Timestamp) {
        let mut times = self.by_path.lock();
        if !folder.is_root() && (times.len() < MAX_FOLDERS || times.contains_key(&folder.relative)) {
            times.insert(folder.relative.clone(), time);
        }
    }

    pub fn get(&self, folder: &SourcePath) -> Option<Timestamp> {
        self.by_path.lock().get(&folder.relative).copied()
    }

    pub fn forget(&self, folder: &SourcePath) {
        self.by_path.lock().remove(&folder.relative);
    }

    /// The paths of those at or below `tree`.
    pub fn within(&self, tree: &str) -> Vec<String> {
        self.by_path.lock().keys().filter(|folder| paths::is_within(folder, tree)).cloned().collect()
    }

    /// `time` has been sent, or never will be. The folder's record keeps it, in case the folder has no marker.
    pub fn settle(&self, io: &Blocking, folder: &SourcePath, time: Timestamp) {
        if let Some(info) = self.metadata.info(io, folder).filter(|info| info.is_folder()) {
            self.metadata.amend(io, folder, info.inode, |info| {
                // A utime may have come since.
                if self.get(folder).is_some() {
                    info.touch(time);
                }
            });
        }
        let mut times = self.by_path.lock();
        if times.get(&folder.relative) == Some(&time) {
            times.remove(&folder.relative);
        }
    }
}
