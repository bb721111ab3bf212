//! Listing one folder in the background, shared by everyone who needs it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Semaphore, watch};

use super::Namespace;
use super::entry::{FileInfo, SourcePath};
use super::names::{END, ListedName, Merger};
use super::records::{Listing, Row, tree_key};
use crate::clock::Timestamp;
use crate::group::Peer;
use crate::paths;
use crate::store::{PageToken, StoreError};

/// A listing that nobody asks to go on is given up after this, or after the TTL if that is shorter.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);

/// The pages of one folder, each written to the records as it arrives.
pub struct Pages {
    folder: SourcePath,
    started: Timestamp,
    token: Option<PageToken>,
    merger: Merger,
    count: u64,
    /// The peer that is asked instead of the store.
    lister: Option<Arc<Peer>>,
    /// When that peer's own listing ended.
    ended: Option<Timestamp>,
}

impl Pages {
    pub fn new(folder: SourcePath, started: Timestamp, lister: Option<Arc<Peer>>) -> Self {
        Self { folder, started, token: None, merger: Merger::default(), count: 0, lister, ended: None }
    }

    pub fn settled_to(&self) -> &str {
        &self.merger.settled_to
    }

    /// The position that the next page starts after, and its names.
    async fn fetch(&mut self, namespace: &Namespace) -> Result<(String, Vec<ListedName>), StoreError> {
        if self.folder.source.snapshot.is_some() {
            return Err(super::snapshot_is_unreadable());
        }
        let after = self.merger.settled_to.clone();
        if let Some(peer) = &self.lister {
            let asked = Timestamp::now();
            if let Some((page, found)) = namespace.page_from_peer(peer, &self.folder, &after).await {
                self.started = self.started.min(asked.minus(page.began_ago));
                self.ended = self.ended.into_iter().chain([asked.minus(page.ended_ago)]).min();
                (self.merger.settled_to, self.merger.skipped) = (page.to, page.skipped);
                return Ok((after, found));
            }
            *self = Self::new(self.folder.clone(), self.started, None);
        }
        let (after, prefix) = (self.merger.settled_to.clone(), paths::as_folder(&self.folder.relative));
        let page = self.folder.source.store.list(&prefix, self.token.as_ref(), None).await?;
        let found = self.merger.feed(&prefix, &page.items, page.next.is_none())?;
        self.token = page.next;
        Ok((after, found))
    }

    /// The newly settled rows, and whether they were saved.
    pub async fn next(&mut self, namespace: &Namespace) -> Result<(BTreeMap<String, Row>, bool), StoreError> {
        let (after, found) = self.fetch(namespace).await?;
        self.count += 1;
        let (mut replaced, is_frozen) =
            (Vec::new(), |path: &SourcePath, info: &FileInfo| namespace.must_keep(path, info));
        let span = (after.as_str(), self.settled_to());
        let merged = namespace.records.merge(&self.folder, span, &found, self.started, is_frozen, &mut replaced);
        replaced.into_iter().for_each(|replaced| namespace.note_replaced(replaced));
        Ok(merged)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    /// The records are complete up to this position, which is `END` at the end.
    To(String),
    Failed(StoreError),
    /// The index cannot be written, so readers must list for themselves.
    Unsaved,
    Abandoned,
}

pub struct Run {
    pub folder: SourcePath,
    /// Names that it had recorded may have been dropped since.
    pub spoiled: AtomicBool,
    started: AtomicI64,
    pub progress: watch::Receiver<Progress>,
    /// Each page costs one permit, so a huge folder is listed only as far as there is demand.
    credit: Semaphore,
}

impl Run {
    /// It moves back if the names come from a peer's earlier listing.
    pub fn started(&self) -> Timestamp {
        Timestamp(self.started.load(Relaxed))
    }

    /// Lets it get `pages` ahead of where it is.
    pub fn allow(&self, pages: usize) {
        self.credit.add_permits(pages.saturating_sub(self.credit.available_permits()));
    }

    pub fn has_passed(&self, position: &str) -> bool {
        matches!(&*self.progress.borrow(), Progress::To(to) if to.as_str() >= position)
    }

    /// Waits until it is past `position` or has ended, and keeps it going meanwhile.
    pub async fn past(&self, position: &str, pages_ahead: usize) -> Progress {
        let mut progress = self.progress.clone();
        loop {
            self.allow(pages_ahead);
            let current = progress.borrow_and_update().clone();
            if !matches!(&current, Progress::To(to) if to.as_str() <= position && to != END) {
                return current;
            }
            if progress.changed().await.is_err() {
                return Progress::Failed(StoreError::Rejected("the listing ended unexpectedly".into()));
            }
        }
    }
}

/// Takes a run off the list however its task ends.
struct Registration(Arc<Namespace>, Vec<u8>);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.runs.lock().remove(&self.1);
    }
}

impl Namespace {
    pub(super) fn running(&self, folder: &SourcePath) -> Option<Arc<Run>> {
        let runs = self.runs.lock();
        if runs.is_empty() { None } else { runs.get(&tree_key(folder)).cloned() }
    }

    /// Starts listing a folder, or joins the listing under way.
    pub(super) fn list(self: &Arc<Self>, folder: &SourcePath, pages: usize) -> Arc<Run> {
        self.list_from(folder, pages, self.lister_of(folder))
    }

    pub(super) fn list_from(
        self: &Arc<Self>,
        folder: &SourcePath,
        pages: usize,
        lister: Option<Arc<Peer>>,
    ) -> Arc<Run> {
        let (key, mut runs) = (tree_key(folder), self.runs.lock());
        if let Some(run) = runs.get(&key) {
            run.allow(pages);
            return run.clone();
        }
        let (progress, receiver) = watch::channel(Progress::To(String::new()));
        let run = Arc::new(Run {
            folder: folder.clone(),
            spoiled: false.into(),
            started: Timestamp::now().0.into(),
            progress: receiver,
            credit: Semaphore::new(pages),
        });
        runs.insert(key.clone(), run.clone());
        drop(runs);
        self.misses.invalidate(&key);
        let (registration, own_run) = (Registration(self.clone(), key), run.clone());
        crate::runtime::spawn(async move {
            let end = registration.0.run_listing(&own_run, lister, &progress).await;
            drop(registration);
            progress.send_replace(end);
        });
        run
    }

    async fn run_listing(
        self: &Arc<Self>,
        run: &Run,
        lister: Option<Arc<Peer>>,
        progress: &watch::Sender<Progress>,
    ) -> Progress {
        let (folder, mut pages) = (&run.folder, Pages::new(run.folder.clone(), run.started(), lister));
        let pause = self.settings.metadata_ttl.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        while pages.settled_to() != END {
            progress.send_replace(Progress::To(pages.settled_to().to_owned()));
            let Ok(Ok(permit)) = tokio::time::timeout(pause, run.credit.acquire()).await else {
                return Progress::Abandoned;
            };
            permit.forget();
            let outcome = pages.next(self).await;
            run.started.store(pages.started.0, Relaxed);
            match outcome {
                Ok((rows, true)) => self.record_listed_ahead(folder, &rows),
                Ok((_, false)) => return Progress::Unsaved,
                Err(error) => {
                    tracing::warn!(folder = folder.in_mount(), %error, "cannot list");
                    return Progress::Failed(error);
                }
            }
        }
        let listing = Listing {
            started: pages.started,
            finished: pages.ended.unwrap_or_else(Timestamp::now),
            pages: pages.count,
            skipped: pages.merger.skipped,
        };
        match self.records.put_listing(folder, listing, &run.spoiled) {
            Ok(true) => Progress::To(END.into()),
            Ok(false) => Progress::Abandoned,
            Err(_) => Progress::Unsaved,
        }
    }
}
