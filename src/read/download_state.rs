//! What everybody who downloads the same object version must share, so that a failed checksum reaches them all.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use super::error::ReadError;
use super::sources::{ObjectChecksum, PendingCommits};
use crate::cache::CacheKey;
use crate::sync::Sharded;

/// One attempt at getting an object whole, by any number of readers and jobs.
pub struct DownloadState {
    pub pending_commits: PendingCommits,
    pub checksum: ObjectChecksum,
    /// Why nothing more may be fetched or read. Each of its holders may have been given some of the wrong bytes.
    corruption: OnceLock<ReadError>,
    key: CacheKey,
    all: Arc<DownloadStates>,
}

/// The attempts of a node that are still in use.
#[derive(Default)]
pub struct DownloadStates(Sharded<HashMap<CacheKey, Weak<DownloadState>>>);

impl DownloadStates {
    /// Whoever comes after a failed attempt begins a new one.
    pub fn join(self: &Arc<Self>, key: CacheKey) -> Arc<DownloadState> {
        let mut states = self.0.lock(key.spread());
        let current = states.get(&key).and_then(Weak::upgrade);
        if let Some(state) = current.as_ref().filter(|state| state.corruption().is_none()) {
            return state.clone();
        }
        let state = Arc::new(DownloadState {
            pending_commits: PendingCommits::default(),
            checksum: ObjectChecksum::default(),
            corruption: OnceLock::new(),
            key,
            all: self.clone(),
        });
        states.insert(key, Arc::downgrade(&state));
        // `current` may be the last of its attempt, and dropping that takes the lock.
        drop(states);
        state
    }
}

impl DownloadState {
    pub fn corruption(&self) -> Option<&ReadError> {
        self.corruption.get()
    }

    pub fn set_corruption(&self, error: ReadError) {
        let _ = self.corruption.set(error);
    }
}

impl Drop for DownloadState {
    fn drop(&mut self) {
        let mut states = self.all.0.lock(self.key.spread());
        if states.get(&self.key).is_some_and(|state| state.strong_count() == 0) {
            states.remove(&self.key);
        }
    }
}
