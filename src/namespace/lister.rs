//! Listing folders in the background, and recording what the listings find.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::NamespaceServices;
use super::ahead::{DueFolder, ListAhead};
use super::error::Result;
use super::expiry::ExpiryPolicy;
use super::info::FileInfo;
use super::invalidator::Invalidator;
use super::markers::DirectoryMarkers;
use super::metadata::{MergedPage, MetadataCache, Records};
use super::names::END;
use super::pages::{PageCursor, PeerLister};
use super::ranges::RangeBudget;
use super::running::{ListingDriver, ListingProgress, RunningListing, RunningListings};
use super::source::{Source, SourcePath};
use crate::clock::Timestamp;
use crate::group::Group;
use crate::runtime::{Blocking, Pool};
use crate::sync::Mutex;

/// A listing that nobody asks to go on is given up after this, or after the TTL if that is shorter.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const PAGES_AHEAD_OF_WALKER: usize = 4;
/// A folder gets listed once its lookups have cost about as much as that would.
const MISSES_PER_PAGE: u64 = 4;
const FOLDERS_WITH_MISSES: u64 = 10_000;

/// What a page has settled.
pub struct RecordedPage {
    pub records: Records,
    /// False if the index could not take them.
    pub is_saved: bool,
}

/// Runs the listings of one source. A folder has at most one at a time, which goes only as far as there is demand, and
/// which is recorded as complete only if none of its names has been dropped meanwhile.
pub struct Lister {
    source: Arc<Source>,
    metadata: Arc<MetadataCache>,
    expiry: Arc<ExpiryPolicy>,
    invalidator: Arc<Invalidator>,
    markers: Arc<DirectoryMarkers>,
    running: Arc<RunningListings>,
    group: Option<Arc<Group>>,
    ahead: Mutex<ListAhead>,
    ranges: RangeBudget,
    /// By folder: the lookups since its last listing that had to ask the store.
    misses: moka::sync::Cache<String, Arc<AtomicU64>>,
}

impl Lister {
    pub fn new(
        source: Arc<Source>,
        services: &NamespaceServices,
        expiry: Arc<ExpiryPolicy>,
        invalidator: Arc<Invalidator>,
        markers: Arc<DirectoryMarkers>,
        running: Arc<RunningListings>,
    ) -> Self {
        Self {
            source,
            metadata: services.metadata.clone(),
            expiry,
            invalidator,
            markers,
            running,
            group: services.group.clone(),
            ahead: Mutex::default(),
            ranges: RangeBudget::new(services.settings.memory_bytes),
            misses: moka::sync::Cache::new(FOLDERS_WITH_MISSES),
        }
    }

    pub fn running(&self, folder: &SourcePath) -> Option<Arc<RunningListing>> {
        self.running.get(folder)
    }

    /// Returns once the listings that are under way now have ended.
    pub async fn wait_for_running(&self) {
        let listings = self.running.within(&self.source.path(""));
        futures_util::future::join_all(listings.iter().map(|listing| listing.past(END, 1))).await;
    }

    /// When a folder's listing expires, if it has one that was still valid at `asked`.
    pub fn listing_expiry(&self, io: &Blocking, folder: &SourcePath, asked: Timestamp) -> Option<Timestamp> {
        if self.source.snapshot.is_some() {
            return Some(Timestamp(i64::MAX));
        }
        self.expiry.listing_expiry(folder, self.metadata.trusted_listing(io, folder)?, asked)
    }

    /// Starts listing a folder, or joins the listing under way, and lets it get `pages` ahead.
    pub fn list(self: &Arc<Self>, folder: &SourcePath, pages: usize) -> Arc<RunningListing> {
        self.start(folder, pages, self.peer_lister(folder))
    }

    /// The same, where a new listing must not come from a peer.
    pub fn list_from_store(self: &Arc<Self>, folder: &SourcePath, pages: usize) -> Arc<RunningListing> {
        self.start(folder, pages, None)
    }

    /// Counts a lookup that the records could not answer. Returns the folder's listing, if one is then running.
    pub fn record_miss(self: &Arc<Self>, io: &Blocking, folder: &SourcePath) -> Option<Arc<RunningListing>> {
        if let Some(listing) = self.running(folder) {
            listing.allow(1);
            return Some(listing);
        }
        let listing = self.metadata.listing(io, folder);
        let pages = listing.map_or(1, |listing| listing.pages);
        let has_expired =
            listing.is_some_and(|listing| listing.finished.plus(self.expiry.metadata_ttl()) < Timestamp::now());
        // One page costs no more requests than asking about one name.
        let is_worth_it = (has_expired && pages == 1) || self.count_miss(folder) >= MISSES_PER_PAGE * pages;
        is_worth_it.then(|| self.list(folder, 2 * pages as usize))
    }

    /// Counts an open in a folder whose listing of `pages` is about to expire. The folder is listed again once that
    /// costs no more requests than those opens would.
    pub fn record_use_when_due(self: &Arc<Self>, folder: &SourcePath, pages: u64) {
        if self.count_miss(folder) >= pages {
            self.list(folder, 2 * pages as usize);
        }
    }

    fn count_miss(&self, folder: &SourcePath) -> u64 {
        self.misses.get_with_by_ref(&folder.relative, Arc::default).fetch_add(1, Relaxed) + 1
    }

    /// Tells the list-ahead what a reader has done, and starts the listings that are then due.
    pub fn list_ahead(self: &Arc<Self>, io: &Blocking, record: impl FnOnce(&mut ListAhead)) {
        let mut ahead = self.ahead.lock();
        record(&mut ahead);
        let due = ahead.take_due();
        drop(ahead);
        for DueFolder { path, asked } in due {
            let folder = self.source.path(&path);
            if self.listing_expiry(io, &folder, asked).is_none() {
                self.list(&folder, PAGES_AHEAD_OF_WALKER);
            }
        }
    }

    /// For a caller that will certainly walk a whole tree.
    pub fn expect_walk(&self) {
        self.ahead.lock().open_window();
    }

    /// Fetches one more page, and makes the records match it.
    pub async fn next_page(&self, cursor: &mut PageCursor) -> Result<RecordedPage> {
        let mut max_age = Duration::ZERO;
        if cursor.asks_a_peer() {
            // A listing from before this node's own would undo that.
            let own = Pool::Cache.run(|io| self.metadata.listing(io, cursor.folder())).await;
            let own_age = own.map_or(Duration::MAX, |own| Timestamp::now().since(own.finished));
            max_age = self.max_shared_age().min(own_age);
        }
        let page = cursor.next(max_age).await?;
        let record = |io: &Blocking| {
            // Before the names, whose attributes depend on it.
            if let Some(marker) = page.marker {
                self.markers.record_listed(io, cursor.folder(), marker, page.seen);
            }
            let MergedPage { records, replaced, is_saved } =
                self.metadata.merge(io, cursor.folder(), &page, &*self.expiry);
            for replaced in replaced {
                self.invalidator.invalidate(io, replaced);
            }
            RecordedPage { records, is_saved }
        };
        Ok(Pool::Cache.run(record).await)
    }

    /// An older listing would be due for a refresh itself.
    fn max_shared_age(&self) -> Duration {
        (self.expiry.metadata_ttl() - self.expiry.refresh_lead()).min(self.metadata.trusted_for())
    }

    fn peer_lister(&self, folder: &SourcePath) -> Option<PeerLister> {
        // A peer may be at another commit.
        if self.source.store.repository().is_some() {
            return None;
        }
        let group = self.group.clone().filter(|_| !self.max_shared_age().is_zero())?;
        let peer = group.view().lister(&folder.folder_address())?;
        Some(PeerLister { group, peer })
    }

    fn start(self: &Arc<Self>, folder: &SourcePath, pages: usize, peer: Option<PeerLister>) -> Arc<RunningListing> {
        let (listing, driver) = self.running.join(folder, pages);
        if let Some(driver) = driver {
            self.misses.invalidate(&folder.relative);
            let lister = self.clone();
            self.source.tasks.spawn(async move {
                let end = lister.drive(&driver, peer).await;
                driver.end(end);
            });
        }
        listing
    }

    async fn drive(self: &Arc<Self>, driver: &ListingDriver, peer: Option<PeerLister>) -> ListingProgress {
        let listing = &driver.listing;
        let folder = &listing.folder;
        let mut cursor = PageCursor::new(folder.clone(), listing.started(), peer);
        let pause = self.expiry.metadata_ttl().clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        while cursor.settled_to() != END {
            driver.report(cursor.settled_to());
            if tokio::time::timeout(pause, driver.wait_for_demand()).await.is_err() {
                return ListingProgress::Abandoned;
            }
            if listing.has_reader() {
                cursor.list_ranges_ahead(&self.ranges);
            }
            let page = self.next_page(&mut cursor).await;
            driver.set_started(cursor.started());
            match page {
                Ok(RecordedPage { records, is_saved: true }) => {
                    let is_folder = |info: &Option<FileInfo>| info.as_ref().is_some_and(FileInfo::is_folder);
                    let subfolders = records.iter().filter(|(_, record)| is_folder(&record.info));
                    let names: Vec<&str> = subfolders.map(|(position, _)| position.trim_end_matches('/')).collect();
                    if !names.is_empty() {
                        let record = |ahead: &mut ListAhead| ahead.record_listed(&folder.relative, names.into_iter());
                        Pool::Cache.run(|io| self.list_ahead(io, record)).await;
                    }
                }
                Ok(RecordedPage { is_saved: false, .. }) => return ListingProgress::Unsaved,
                Err(error) => {
                    tracing::warn!(folder = folder.in_mount(), %error, "cannot list");
                    return ListingProgress::Failed(error);
                }
            }
        }
        let record = cursor.record();
        match Pool::Cache.run(|io| self.metadata.put_listing(io, folder, record, &listing.is_invalidated)).await {
            Ok(true) => ListingProgress::To(END.into()),
            Ok(false) => ListingProgress::Abandoned,
            Err(_) => ListingProgress::Unsaved,
        }
    }
}
