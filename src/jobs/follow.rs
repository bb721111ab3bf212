//! Keeps a window of files cached ahead of readers whose order is known.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::report::State;
use super::select::Selected;
use super::window::Window;
use super::{Job, Jobs};
use crate::cache::{CacheKey, footprint};
use crate::clock::{Instant, Timestamp};
use crate::read::Priority;

/// How far down the list a reader's open is recognised.
const LOOKAHEAD_FILES: usize = 50_000;
const READERS_GONE_AFTER: Duration = Duration::from_secs(3600);

impl Jobs {
    pub(super) async fn follow(self: &Arc<Self>, job: &Arc<Job>) -> Result<(), String> {
        let (mut opens, mut selection) = (self.reader.watch_opens(), self.select(job, Timestamp::now())?);
        let (mut window, mut fetches, options) =
            (Window::new(Instant::now()), JoinSet::new(), job.options(Priority::Prefetch));
        let (mut list_has_ended, mut last_read) = (false, Instant::now());
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        job.report.lock().state = State::Running;
        while !list_has_ended || window.has_unfetched() || !fetches.is_empty() {
            tokio::select! {
                // Opens come first, but not before the window has had the chance to hold them.
                biased;
                selected = selection.items.recv(), if !list_has_ended && window.unread() < LOOKAHEAD_FILES => match selected {
                    Some(Selected::File(wanted)) => {
                        let (size, mut report) = (wanted.object.version.size, job.report.lock());
                        (report.files, report.bytes) = (report.files + 1, report.bytes.saturating_add(size));
                        window.push(CacheKey::of(&wanted.object), footprint(size), wanted);
                    }
                    Some(Selected::Problem(problem)) => job.report.lock().note(problem),
                    Some(Selected::Root(_) | Selected::Folder(_)) => {}
                    None => list_has_ended = true,
                },
                _ = ticks.tick() => window.drop_skipped(Instant::now()),
                Some(outcome) = fetches.join_next() => {
                    let (position, claim): (u64, Result<_, String>) = outcome.map_err(|error: tokio::task::JoinError| error.to_string())?;
                    window.keep(position, claim?);
                }
                opened = opens.recv() => {
                    if opened.is_ok_and(|key| window.record_read(key)) {
                        last_read = Instant::now();
                    }
                }
            }
            if last_read.elapsed() > READERS_GONE_AFTER {
                return Err("no reader has followed the list for an hour".into());
            }
            // Half, because files that have been opened are still being read.
            while fetches.len() < self.reader.parallelism()
                && let Some((position, wanted)) = window.start_next(self.cache.unpinned_capacity() / 2)
            {
                let (jobs, job, options) = (self.clone(), job.clone(), options.clone());
                fetches.spawn(async move { (position, jobs.fetch(&job, wanted, &options).await) });
            }
        }
        selection.finish().await
    }
}
