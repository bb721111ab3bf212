//! Listings that are under way. Each is shared by everyone who needs its folder.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use tokio::sync::{Semaphore, watch};

use super::error::NamespaceError;
use super::names::END;
use super::source::SourcePath;
use crate::clock::Timestamp;
use crate::paths;
use crate::sync::Mutex;

#[derive(Clone, Debug)]
pub enum ListingProgress {
    /// The records are complete up to this position, which is `END` at the end.
    To(String),
    Failed(NamespaceError),
    /// The index cannot be written, so readers must list for themselves.
    Unsaved,
    /// Nobody asked it to go on, or its names were dropped meanwhile. Whoever needs it starts another.
    Abandoned,
}

pub struct RunningListing {
    pub folder: SourcePath,
    /// Names that it had recorded may have been dropped since. Only `MetadataCache` sets and reads it.
    pub is_invalidated: AtomicBool,
    started: AtomicI64,
    progress: watch::Receiver<ListingProgress>,
    /// Each page costs one permit, so a huge folder is listed only as far as there is demand, and the ranges ahead of that.
    credit: Semaphore,
    has_reader: AtomicBool,
}

impl RunningListing {
    /// It moves back if the names come from a peer's earlier listing.
    pub fn started(&self) -> Timestamp {
        Timestamp(self.started.load(Relaxed))
    }

    /// Lets it get `pages` ahead of where it is.
    pub fn allow(&self, pages: usize) {
        self.credit.add_permits(pages.saturating_sub(self.credit.available_permits()));
    }

    pub fn has_passed(&self, position: &str) -> bool {
        matches!(&*self.progress.borrow(), ListingProgress::To(to) if to.as_str() >= position)
    }

    /// Whether a reader, a job or a peer has waited for more than its next page. Only then is it worth more requests to
    /// list it faster.
    pub fn has_reader(&self) -> bool {
        self.has_reader.load(Relaxed)
    }

    /// Waits until it is past `position` or has ended, and keeps it going meanwhile.
    pub async fn past(&self, position: &str, pages_ahead: usize) -> ListingProgress {
        self.has_reader.fetch_or(pages_ahead > 1, Relaxed);
        let mut progress = self.progress.clone();
        loop {
            self.allow(pages_ahead);
            let current = progress.borrow_and_update().clone();
            if !matches!(&current, ListingProgress::To(to) if to.as_str() <= position && to != END) {
                return current;
            }
            if progress.changed().await.is_err() {
                return ListingProgress::Failed(NamespaceError::ListingLost);
            }
        }
    }
}

/// The listings of one source, at most one for each folder.
#[derive(Default)]
pub struct RunningListings(Mutex<HashMap<String, Arc<RunningListing>>>);

impl RunningListings {
    pub fn get(&self, folder: &SourcePath) -> Option<Arc<RunningListing>> {
        self.0.lock().get(&folder.relative).cloned()
    }

    pub fn within(&self, tree: &SourcePath) -> Vec<Arc<RunningListing>> {
        let listings = self.0.lock();
        listings
            .values()
            .filter(|listing| paths::is_within(&listing.folder.relative, &tree.relative))
            .cloned()
            .collect()
    }

    /// The folder's listing, which may get `pages` ahead. If it is new, the caller gets its driver too, and must run
    /// it.
    pub fn join(self: &Arc<Self>, folder: &SourcePath, pages: usize) -> (Arc<RunningListing>, Option<ListingDriver>) {
        let mut listings = self.0.lock();
        if let Some(listing) = listings.get(&folder.relative) {
            listing.allow(pages);
            return (listing.clone(), None);
        }
        let (sender, progress) = watch::channel(ListingProgress::To(String::new()));
        let listing = Arc::new(RunningListing {
            folder: folder.clone(),
            is_invalidated: false.into(),
            started: Timestamp::now().0.into(),
            progress,
            credit: Semaphore::new(pages),
            has_reader: false.into(),
        });
        listings.insert(folder.relative.clone(), listing.clone());
        let driver = ListingDriver { listing: listing.clone(), progress: sender, all: self.clone() };
        (listing, Some(driver))
    }
}

/// The side of a listing that makes its requests. Dropping it takes the listing off the list, however its task ends.
pub struct ListingDriver {
    pub listing: Arc<RunningListing>,
    progress: watch::Sender<ListingProgress>,
    all: Arc<RunningListings>,
}

impl ListingDriver {
    pub fn report(&self, position: &str) {
        self.progress.send_replace(ListingProgress::To(position.to_owned()));
    }

    pub fn set_started(&self, started: Timestamp) {
        self.listing.started.store(started.0, Relaxed);
    }

    /// Returns once somebody wants another page.
    pub async fn wait_for_demand(&self) {
        if let Ok(permit) = self.listing.credit.acquire().await {
            permit.forget();
        }
    }

    /// Those who hear of the end and need another listing must not find this one.
    pub fn end(self, end: ListingProgress) {
        let progress = self.progress.clone();
        drop(self);
        progress.send_replace(end);
    }
}

impl Drop for ListingDriver {
    fn drop(&mut self) {
        self.all.0.lock().remove(&self.listing.folder.relative);
    }
}
