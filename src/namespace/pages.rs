//! Getting the pages of one folder, from the store or from the peer that lists it for the whole group.

use std::sync::Arc;
use std::time::Duration;

use super::error::{NamespaceError, Result};
use super::metadata::{ListedPage, ListingRecord};
use super::names::{self, END, ListedName, Merger};
use super::ranges::{FolderPages, RangeBudget};
use super::source::SourcePath;
use crate::clock::Timestamp;
use crate::group::wire::{ListFolder, ListedMarker, SharedKey, SharedPage};
use crate::group::{Group, Peer};
use crate::paths;
use crate::store::{Listed, ROOT_MARKER};

/// A peer that is itself waiting for a slow store is no faster than asking that store.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);

/// The peer that lists a folder for its group.
pub struct PeerLister {
    pub group: Arc<Group>,
    pub peer: Arc<Peer>,
}

/// How far one listing has got. If its peer fails it, it starts again from the store.
pub struct PageCursor {
    folder: SourcePath,
    started: Timestamp,
    from_store: FolderPages,
    merger: Merger,
    pages: u64,
    peer: Option<PeerLister>,
    /// When that peer's own listing ended.
    ended: Option<Timestamp>,
    /// What that peer knows of the folder's directory marker.
    shared_marker: ListedMarker,
}

impl PageCursor {
    pub fn new(folder: SourcePath, started: Timestamp, peer: Option<PeerLister>) -> Self {
        let from_store = FolderPages::new(folder.source.clone(), paths::as_folder(&folder.relative));
        let shared_marker = ListedMarker::Unknown;
        Self { folder, started, from_store, merger: Merger::default(), pages: 0, peer, ended: None, shared_marker }
    }

    pub fn folder(&self) -> &SourcePath {
        &self.folder
    }

    pub fn asks_a_peer(&self) -> bool {
        self.peer.is_some()
    }

    /// Every name at or before this position has been returned.
    pub fn settled_to(&self) -> &str {
        &self.merger.settled_to
    }

    /// It moves back if the names come from a peer's earlier listing.
    pub fn started(&self) -> Timestamp {
        self.started
    }

    /// For a listing that has reached its end.
    pub fn record(&self) -> ListingRecord {
        debug_assert_eq!(self.settled_to(), END);
        let finished = self.ended.unwrap_or_else(Timestamp::now);
        ListingRecord { started: self.started, finished, pages: self.pages, skipped: self.merger.skipped }
    }

    /// Has later parts of a large folder listed meanwhile, at the price of some more requests.
    pub fn list_ranges_ahead(&mut self, budget: &RangeBudget) {
        self.from_store.list_ahead(budget);
    }

    /// A peer may answer from a listing of its own that is up to `max_age` old.
    pub async fn next(&mut self, max_age: Duration) -> Result<ListedPage> {
        if self.folder.source.snapshot.is_some() {
            return Err(NamespaceError::SnapshotUnreadable);
        }
        let mut after = self.settled_to().to_owned();
        let names = match self.next_from_peer(max_age).await {
            Some(names) => names,
            None => {
                if self.peer.is_some() {
                    *self = Self::new(self.folder.clone(), self.started, None);
                    after.clear();
                }
                self.next_from_store().await?
            }
        };
        self.pages += 1;
        let marker = self.marker_if_settled_after(&after);
        Ok(ListedPage { after, to: self.settled_to().to_owned(), names, seen: self.started, marker })
    }

    fn marker_if_settled_after(&self, after: &str) -> Option<ListedMarker> {
        let store = &self.folder.source.store;
        let position = if store.marker_key(&self.folder.relative) == ROOT_MARKER { ROOT_MARKER } else { "" };
        let is_settled_now = after <= position && position < self.settled_to();
        is_settled_now.then(|| match self.merger.marker {
            _ if self.peer.is_some() => self.shared_marker,
            Some(modified) => ListedMarker::Present(modified),
            None if store.lists_own_marker() => ListedMarker::Absent,
            None => ListedMarker::Unknown,
        })
    }

    async fn next_from_store(&mut self) -> Result<Vec<ListedName>> {
        if let Some(names) = self.merger.after_last_page() {
            return Ok(names);
        }
        let page = self.from_store.next().await?;
        let store = &self.folder.source.store;
        let names = self.merger.feed(self.from_store.prefix(), &page.items, page.next.is_none(), store.key_order());
        if let Err(NamespaceError::KeysOutOfOrder) = names {
            store.record_keys_out_of_order();
        }
        names
    }

    /// `None` if there is no peer, if it does not answer, or if its page does not follow the one before.
    async fn next_from_peer(&mut self, max_age: Duration) -> Option<Vec<ListedName>> {
        let PeerLister { group, peer } = self.peer.as_ref()?;
        let after = self.settled_to();
        let asked = Timestamp::now();
        let call = ListFolder { folder: self.folder.folder_address(), after: after.to_owned(), max_age };
        let page: SharedPage = tokio::time::timeout(PEER_TIMEOUT, peer.call(call)).await.ok()?.ok()?;
        if *page.to <= *after || *page.to > *END {
            return None;
        }
        let mut names = Vec::new();
        for SharedKey { key, version, modified } in page.keys {
            let listed = names::classify(&key, &Listed { key: String::new(), version, modified })?;
            let position = names::position(&listed.name);
            if *position <= *after || position > page.to {
                return None;
            }
            names.push(listed);
        }
        group.stats().shared_pages.add(1);
        let ended = asked.minus(page.ended_ago);
        self.ended = Some(self.ended.map_or(ended, |earlier| earlier.min(ended)));
        self.started = self.started.min(asked.minus(page.began_ago));
        self.merger.settled_to = page.to;
        self.merger.skipped = page.skipped;
        self.shared_marker = page.marker;
        Some(names)
    }
}
