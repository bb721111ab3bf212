//! `warm --check`: find out whether every file is cached and intact.

use std::sync::Arc;

use super::error::{FileError, JobFailure};
use super::passes::Passes;
use super::pin_list::PinList;
use super::progress::JobProgress;
use super::select::SelectedFile;

/// A check of this node's cache. It fetches no data, and does not count as a use of any file.
pub struct CacheCheck {
    passes: Passes,
    parallelism: usize,
    progress: Arc<JobProgress>,
}

impl CacheCheck {
    pub fn new(passes: Passes, parallelism: usize, progress: Arc<JobProgress>) -> Self {
        Self { passes, parallelism, progress }
    }

    pub async fn run(self) -> Result<(), JobFailure> {
        let planned = self.passes.count(&mut PinList::empty()).await?;
        self.progress.set_running();
        let check = |file| check_file(self.progress.clone(), file);
        self.passes.work_through(planned, self.parallelism, check).await?;
        self.passes.digest().await
    }
}

async fn check_file(progress: Arc<JobProgress>, file: SelectedFile) -> Result<(), JobFailure> {
    let cached = file.cached().await;
    if !cached.check_whole().await {
        progress.record_problem(file.problem(FileError::NotCached));
    } else if let Err(error) = cached.authorize().await {
        progress.record_problem(file.problem(error.into()));
    } else {
        progress.done_bytes().add(file.size());
        progress.record_done_file();
    }
    Ok(())
}
