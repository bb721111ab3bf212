//! One namespace for a cache group: listings that this node makes for all, and invalidations that peers send.

use std::sync::Arc;
use std::time::Duration;

use super::error::{NamespaceError, Result};
use super::expiry::ExpiryPolicy;
use super::folder::FolderServices;
use super::info::{FileInfo, Kind};
use super::invalidator::Invalidator;
use super::metadata::MetadataCache;
use super::names::{self, END, ListedName};
use super::prober::Prober;
use super::resolver::{Recorded, Resolver};
use super::running::ListingProgress;
use super::source::SourcePath;
use crate::clock::Timestamp;
use crate::group::wire::{Invalidation, SharedKey, SharedPage};
use crate::paths;
use crate::runtime::{Blocking, Pool};
use crate::store::{LINK_SUFFIX, Listed, ObjectVersion};

const NAMES_PER_PAGE: usize = 1000;
const PAGES_AHEAD_OF_PEER: usize = 16;

fn page_end(to: String) -> String {
    fail::fail_point!("peer-overshoots-page", |_| format!("{END}x"));
    to
}

/// How far a folder's records are complete, and from which listing.
struct Coverage {
    to: String,
    started: Timestamp,
    finished: Timestamp,
}

/// Answers peers about the names of one source. They are told only what the store has had: never a local change, and
/// never a frozen name.
pub struct NameSharing {
    folders: Arc<FolderServices>,
}

impl NameSharing {
    pub(super) fn new(folders: Arc<FolderServices>) -> Self {
        Self { folders }
    }

    /// What the store has in a folder after a position, from the records if they are younger than `max_age`.
    pub async fn page(&self, folder: &SourcePath, after: &str, max_age: Duration) -> Result<SharedPage> {
        let FolderServices { metadata, overlay, expiry, .. } = &*self.folders;
        if expiry.is_frozen(folder) || expiry.leads_to_pin(folder) {
            return Err(NamespaceError::Pinned);
        }
        if !overlay.after(&folder.relative, "", 1).is_empty() {
            return Err(NamespaceError::HasLocalChanges);
        }
        let Coverage { to, started, finished } = self.list_past(folder, after, max_age).await?;
        let read = |io: &Blocking| {
            let records = metadata.records(io, folder, after, &to, NAMES_PER_PAGE)?;
            let skipped = metadata.listing(io, folder).map_or(0, |listing| listing.skipped);
            let marker = metadata.markers.get(io, folder).map(|record| record.as_listed_at(started));
            Result::Ok((records, skipped, marker.unwrap_or_default()))
        };
        let (records, skipped, marker) = Pool::Cache.run(read).await?;
        let to = page_end(records.keys().nth(NAMES_PER_PAGE - 1).cloned().unwrap_or(to));
        let keys = records.into_iter().filter_map(|(position, record)| {
            let info = record.info?;
            let key = [position.trim_end_matches('/'), info.kind.suffix()].concat();
            Some(SharedKey { key, version: info.version, modified: info.modified })
        });
        let now = Timestamp::now();
        Ok(SharedPage {
            keys: keys.collect(),
            to,
            began_ago: now.since(started),
            ended_ago: now.since(finished),
            skipped,
            marker,
        })
    }

    async fn list_past(&self, folder: &SourcePath, after: &str, max_age: Duration) -> Result<Coverage> {
        let FolderServices { metadata, lister, .. } = &*self.folders;
        loop {
            let recorded = Pool::Cache.run(|io| metadata.trusted_listing(io, folder)).await;
            let now = Timestamp::now();
            if let Some(listing) =
                recorded.filter(|listing| listing.finished <= now && now.since(listing.finished) < max_age)
            {
                return Ok(Coverage { to: END.to_owned(), started: listing.started, finished: listing.finished });
            }
            let listing = lister.list_from_store(folder, PAGES_AHEAD_OF_PEER);
            match listing.past(after, PAGES_AHEAD_OF_PEER).await {
                ListingProgress::To(to) => {
                    return Ok(Coverage { to, started: listing.started(), finished: Timestamp::now() });
                }
                ListingProgress::Failed(error) => return Err(error),
                ListingProgress::Unsaved => return Err(NamespaceError::IndexUnwritable),
                ListingProgress::Abandoned => {}
            }
        }
    }
}

/// Puts on record what peers say that they have changed in the store.
pub struct StoreChanges {
    pub(super) metadata: Arc<MetadataCache>,
    pub(super) expiry: Arc<ExpiryPolicy>,
    pub(super) resolver: Arc<Resolver>,
    pub(super) prober: Arc<Prober>,
    pub(super) invalidator: Arc<Invalidator>,
}

impl StoreChanges {
    /// A peer changed a key at the time `at`. `key.relative` is that key, with any slash or link suffix. Hearing of one
    /// change again costs no request.
    pub async fn apply(&self, key: &SourcePath, invalidation: &Invalidation, at: Timestamp) {
        let (folder, last) = paths::split(&key.relative);
        let modified = Timestamp::now();
        let put = match invalidation {
            Invalidation::Put(version) => {
                names::classify(last, &Listed { key: String::new(), version: version.clone(), modified })
            }
            Invalidation::Deleted | Invalidation::Changed => None,
        };
        let name = match &put {
            Some(listed) => listed.name.as_str(),
            None => last.strip_suffix('/').or(last.strip_suffix(LINK_SUFFIX)).unwrap_or(last),
        };
        let path = key.source.path(&[folder, name].concat());
        if !names::is_valid(name) || self.expiry.is_frozen(&path) {
            return;
        }
        self.expiry.release_peers_folder(&path);
        let Recorded { info, confirmed } = Pool::Cache.run(|io| self.resolver.recorded(io, &path)).await;
        if let Some(folder) = info.as_ref().filter(|info| info.is_folder() && last.ends_with('/'))
            && Pool::Cache.run(|io| self.metadata.markers.outdate(io, &path, at)).await
        {
            self.invalidator.expire_name(folder);
        }
        let is_on_record = match (&put, &info) {
            (Some(put), Some(info)) => put.is_same_as(info),
            (None, None) => matches!(invalidation, Invalidation::Deleted),
            _ => false,
        };
        if is_on_record && confirmed > at {
            return;
        }
        let is_its_key = |info: &FileInfo| key.relative == path.key(info.kind);
        // Otherwise other keys bear on the name, such as those in a folder whose directory marker has gone.
        let decides_the_name = match invalidation {
            Invalidation::Put(_) => info.as_ref().is_none_or(is_its_key),
            Invalidation::Deleted => info.as_ref().is_none_or(|info| !info.is_folder() && is_its_key(info)),
            Invalidation::Changed => false,
        };
        let exists = if decides_the_name && confirmed <= at {
            // With the present time, it would win against a later change that is being applied just now.
            Pool::Cache.run(|io| self.prober.record(io, &path, put.as_ref(), at)).await;
            put.is_some()
        } else {
            self.prober.ask_now(&path).await.is_ok_and(|record| record.info.is_some())
        };
        if exists {
            Pool::Cache.run(|io| self.record_folders_above(io, &path, modified)).await;
        }
    }

    fn record_folders_above(&self, io: &Blocking, path: &SourcePath, modified: Timestamp) {
        for folder in path.folders_above() {
            let is_known = self.metadata.info(io, &folder).is_some_and(|info| info.is_folder());
            if !is_known && names::is_valid(folder.name()) {
                let name = folder.name().to_owned();
                let listed = ListedName { name, kind: Kind::Folder, version: ObjectVersion::default(), modified };
                self.prober.record(io, &folder, Some(&listed), Timestamp::now());
            }
        }
    }
}
