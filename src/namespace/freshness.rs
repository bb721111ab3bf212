//! How long what is on record may be served: TTLs, pins, outages and `refresh`.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::listing::Progress;
use super::{FileInfo, Kind, Namespace, Result, SourcePath, names};
use crate::clock::{Instant, Timestamp};
use crate::store::Store;
use crate::store::StoreError;

/// How long to wait for the store when an expired answer could be served instead.
pub const PATIENCE_WITH_FALLBACK: Duration = Duration::from_secs(3);
const STALE_ANSWER_TTL: Duration = Duration::from_secs(1);
const PARALLEL_REFRESHES: usize = 32;

impl Namespace {
    /// Asks the store again about everything on record at or below `tree`, frozen or not.
    /// Returns how many folders were listed.
    pub async fn refresh(self: &Arc<Self>, tree: &SourcePath) -> Result<u64> {
        if tree.source.snapshot.is_some() {
            return Ok(0);
        }
        self.records.forget_absences();
        let thawed = Arc::new(tree.address());
        self.refreshing.lock().retain(|other| other.strong_count() > 0);
        self.refreshing.lock().push(Arc::downgrade(&thawed));
        if !tree.relative.is_empty() {
            self.recheck(tree).await?;
        }
        let asked = Timestamp::now();
        let folders = self.records.known_folders(tree).map_err(|error| StoreError::Rejected(error.to_string()))?;
        let list = |folder: SourcePath| async move {
            loop {
                let run = self.list_from(&folder, 1, None);
                match run.past(names::END, 16).await {
                    Progress::Failed(error) => return Err(error),
                    Progress::Unsaved => return Err(StoreError::Rejected("the index cannot be written".into())),
                    Progress::To(_) if run.started() >= asked => return Ok(1),
                    Progress::To(_) | Progress::Abandoned => {}
                }
            }
        };
        let listed = stream::iter(folders).map(list).buffer_unordered(PARALLEL_REFRESHES);
        listed.try_fold(0, |total, one| async move { Ok(total + one) }).await
    }

    pub(super) fn is_frozen(&self, path: &SourcePath) -> bool {
        path.source.snapshot.is_some() || (!self.cache.pins.is_empty() && self.cache.pins.freezes(&path.address()))
    }

    pub(super) fn leads_to_pin(&self, folder: &SourcePath) -> bool {
        !self.cache.pins.is_empty() && self.cache.pins.any_below(&folder.address())
    }

    /// Whether an entry stays although a listing of its folder differs. What is pinned changes only by `refresh`.
    pub(super) fn must_keep(&self, path: &SourcePath, info: &FileInfo) -> bool {
        // A folder exists while files in it are on their way to the store.
        if info.kind == Kind::Folder && path.source.overlay.has_names_below(&path.relative) {
            return true;
        }
        let address = path.address();
        let is_pinned = self.is_frozen(path) || (info.kind == Kind::Folder && self.leads_to_pin(path));
        is_pinned
            && !self
                .refreshing
                .lock()
                .iter()
                .filter_map(Weak::upgrade)
                .any(|tree| crate::paths::is_within(&address, &tree))
    }

    /// When a folder's listing expires, if it has one that was still valid at `asked`.
    pub(super) fn listing_expiry(&self, folder: &SourcePath, asked: Timestamp) -> Option<Timestamp> {
        let (now, ttl) = (Timestamp::now(), self.settings.metadata_ttl);
        if folder.source.snapshot.is_some() {
            return Some(Timestamp(i64::MAX));
        }
        let listing =
            self.records.listing(folder).filter(|it| self.records.is_trusted(it.started) && it.finished <= now)?;
        let expires = if self.is_frozen(folder) { now } else { listing.finished }.plus(ttl);
        (expires >= asked).then_some(expires)
    }

    /// Whether there is a listing of any age to fall back on. After a power cut, one may lack this
    /// node's own uploads.
    pub(super) fn has_listing(&self, folder: &SourcePath) -> bool {
        self.records.listing(folder).is_some_and(|listing| self.records.is_trusted(listing.started))
    }

    pub(super) fn stale_expiry(&self) -> Timestamp {
        Timestamp::now().plus(STALE_ANSWER_TTL.min(self.settings.metadata_ttl))
    }

    /// While the store is down, what is on record keeps being served: `None` says to do that.
    pub(super) async fn unless_store_is_slow<T>(
        &self,
        at: &SourcePath,
        has_fallback: bool,
        asking: impl Future<Output = T>,
    ) -> Option<T> {
        self.unless_store_is_slow_or(Store::is_down, at, has_fallback, asking).await
    }

    /// The same, where `is_out` tells whether the store is worth waiting for at all.
    pub(super) async fn unless_store_is_slow_or<T>(
        &self,
        is_out: fn(&Store) -> bool,
        at: &SourcePath,
        has_fallback: bool,
        asking: impl Future<Output = T>,
    ) -> Option<T> {
        if !has_fallback {
            return Some(asking.await);
        }
        let store = &at.source.store;
        let gave_up = async {
            let started = Instant::now();
            while !is_out(store) && started.elapsed() < PATIENCE_WITH_FALLBACK {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            biased;
            answer = asking => Some(answer),
            () = gave_up => None,
        }
    }
}
