//! `warm --follow`: keep a window of files cached ahead of readers whose order is known.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::broadcast;

use super::error::JobFailure;
use super::fetch::FileFetcher;
use super::progress::JobProgress;
use super::select::{FileSelector, Selected, SelectedFile};
use super::window::{FollowWindow, NextFetch};
use crate::cache::{Cache, CacheKey, EvictionGuard, footprint};
use crate::clock::{Instant, Timestamp};
use crate::runtime::{Task, spawn_owned};

/// How far down the list a reader's open is recognised.
const LOOKAHEAD_FILES: usize = 50_000;
const READERS_GONE_AFTER: Duration = Duration::from_secs(3600);
const DROP_SKIPPED_EVERY: Duration = Duration::from_secs(1);

struct EndedFetch {
    position: u64,
    guard: Option<EvictionGuard>,
}

/// Fetches the files of a list in its order, and guards each from eviction until a reader opens it or passes it by.
pub struct Follower {
    selector: FileSelector,
    fetcher: Arc<FileFetcher>,
    cache: Arc<Cache>,
    /// The files that readers open, anywhere in the mount.
    opens: broadcast::Receiver<CacheKey>,
    progress: Arc<JobProgress>,
    window: FollowWindow<CacheKey, SelectedFile, EvictionGuard>,
    fetches: FuturesUnordered<Task<Result<EndedFetch, JobFailure>>>,
}

impl Follower {
    pub fn new(
        selector: FileSelector,
        fetcher: FileFetcher,
        cache: Arc<Cache>,
        opens: broadcast::Receiver<CacheKey>,
        progress: Arc<JobProgress>,
    ) -> Self {
        let window = FollowWindow::new(Instant::now());
        Self { selector, fetcher: Arc::new(fetcher), cache, opens, progress, window, fetches: FuturesUnordered::new() }
    }

    pub async fn run(mut self) -> Result<(), JobFailure> {
        let mut list = self.selector.select(Timestamp::now()).await?;
        let mut list_has_ended = false;
        let mut last_read = Instant::now();
        let mut ticks = tokio::time::interval(DROP_SKIPPED_EVERY);
        self.progress.set_running();
        while !list_has_ended || self.window.has_unfetched() || !self.fetches.is_empty() {
            tokio::select! {
                // The list comes first, so that a file is in the window by the time that its open is looked at.
                biased;
                selected = list.next(), if !list_has_ended && self.window.unread() < LOOKAHEAD_FILES => match selected? {
                    Some(selected) => self.add(selected),
                    None => list_has_ended = true,
                },
                _ = ticks.tick() => self.window.drop_skipped(Instant::now()),
                Some(outcome) = self.fetches.next() => {
                    let EndedFetch { position, guard } = outcome??;
                    self.window.keep(position, guard);
                }
                opened = self.opens.recv() => {
                    if opened.is_ok_and(|key| self.window.record_read(key)) {
                        last_read = Instant::now();
                    }
                }
            }
            if last_read.elapsed() > READERS_GONE_AFTER {
                return Err(JobFailure::NoReaders);
            }
            let cache_bytes = self.cache.unpinned_capacity().bytes;
            self.start_fetches(cache_bytes);
        }
        Ok(())
    }

    fn add(&mut self, selected: Selected) {
        match selected {
            Selected::File(file) => {
                self.progress.record_file(file.size());
                self.window.push(file.cache_key(), footprint(file.size()), file);
            }
            Selected::Problem(problem) => self.progress.record_problem(problem),
            Selected::Root(_) | Selected::Folder(_) => {}
        }
    }

    fn start_fetches(&mut self, cache_bytes: u64) {
        // The window gets half of the cache, because files that have been opened are still being read.
        while self.fetches.len() < self.fetcher.parallelism()
            && let Some(NextFetch { position, file }) = self.window.start_next(cache_bytes / 2)
        {
            let fetch = self.fetcher.clone().fetch(file);
            self.fetches.push(spawn_owned(async move { Ok(EndedFetch { position, guard: fetch.await? }) }));
        }
    }
}
