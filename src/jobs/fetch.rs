//! Fetching one whole file for a background job.

use std::sync::Arc;

use super::error::{FileError, JobFailure};
use super::progress::JobProgress;
use super::select::SelectedFile;
use crate::cache::{Admission, EvictionGuard};
use crate::read::{FetchOptions, Priority, ReadError};
use crate::store::{Object, RateLimit, StoreError};

/// Shared by all the fetches of one background job, which so share its bandwidth limit.
pub struct FileFetcher {
    parallelism: usize,
    progress: Arc<JobProgress>,
    options: FetchOptions,
}

impl FileFetcher {
    pub fn new(
        parallelism: usize,
        progress: Arc<JobProgress>,
        priority: Priority,
        bytes_per_second: Option<u64>,
    ) -> Self {
        let options = FetchOptions {
            limit: bytes_per_second.map(|rate| Arc::new(RateLimit::new(Some(rate)))),
            progress: Some(progress.done_bytes().clone()),
            user: progress.report().user.unwrap_or_default(),
            ..FetchOptions::new(priority, Admission::Required)
        };
        Self { parallelism, progress, options }
    }

    /// How many files are worth fetching at once.
    pub fn parallelism(&self) -> usize {
        self.parallelism
    }

    /// Returns a guard that keeps the file cached. A file that fails becomes a problem in the report, and only a store
    /// that is down is an error.
    pub async fn fetch(self: Arc<Self>, mut file: SelectedFile) -> Result<Option<EvictionGuard>, JobFailure> {
        let mut outcome = self.attempt(&file).await;
        // The listing may have been out of date, so the file gets one more attempt as it is now.
        if matches!(&outcome, Err(FileError::Read(error)) if error.is_replaced())
            && let Some(newer) = current_object(&file).await
        {
            file.object = newer;
            outcome = self.attempt(&file).await;
        }
        match outcome {
            Ok(guard) => {
                self.progress.record_done_file();
                Ok(Some(guard))
            }
            Err(FileError::Read(ReadError::Store(error @ StoreError::Unavailable(_))))
                if file.object.store.is_down() =>
            {
                self.progress.record_problem(file.problem(ReadError::Store(error.clone()).into()));
                Err(JobFailure::StoreDown(Some(error)))
            }
            Err(error) => {
                self.progress.record_problem(file.problem(error));
                Ok(None)
            }
        }
    }

    async fn attempt(&self, file: &SelectedFile) -> Result<EvictionGuard, FileError> {
        let cached = file.cached().await;
        let guard = cached.entry.claim();
        if cached.cache_whole(&self.options).await? {
            Ok(guard)
        } else if cached.entry.is_cacheable() {
            Err(FileError::NotAdmitted)
        } else {
            Err(FileError::NeverCached)
        }
    }
}

/// Asks the store which object is at the file's path now. If the store does not answer, what is on record stands.
async fn current_object(file: &SelectedFile) -> Option<Object> {
    let resolver = &file.volume.namespace.resolver;
    let _ = resolver.recheck(&file.path).await;
    resolver.peek(&file.path).await?.object(&file.path)
}
