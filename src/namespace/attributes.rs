//! Which names have attributes in the store, and reading those.
//!
//! Listings carry no modes or owners, and one HEAD for each object would ruin a dataset. So tierfs says in a folder's
//! directory marker since when it has written there, before it stores anything in that folder. Only the files from
//! that time on cost a HEAD, once for each version, and each subfolder one for its own marker.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;

use super::error::Result;
use super::expiry::{ExpiryPolicy, unless_store_is_slow};
use super::info::{DirEntry, FileInfo};
use super::marker_records::{Marker, MarkerRecord, TIME_SLACK};
use super::markers::DirectoryMarkers;
use super::metadata::MetadataCache;
use super::names::END;
use super::remote::is_placeholder_version;
use super::source::{Source, SourcePath};
use super::unsent_times::UnsentTimes;
use crate::clock::Timestamp;
use crate::runtime::{Blocking, Pool};
use crate::store::{Attributes, found};

const PARALLEL_REQUESTS: usize = 32;
/// After this many lookups in a folder have each waited for a HEAD, every further one has others loaded ahead.
const MISSES_BEFORE_LOADING_AHEAD: u64 = 4;
const LOADED_AHEAD_PER_MISS: usize = 64;
const FOLDERS_WITH_MISSES: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AttributeSource {
    Auto,
    Listing,
    Object,
}

impl AttributeSource {
    /// A snapshot has no attributes, and tierfs has written nothing in a repository.
    pub(super) fn for_source(self, source: &Source) -> Self {
        let has_none = source.snapshot.is_some() || (self == Self::Auto && source.store.repository().is_some());
        if has_none { Self::Listing } else { self }
    }
}

/// How far the files of one folder have been loaded ahead of their lookups.
#[derive(Default)]
struct LoadAhead {
    misses: AtomicU64,
    /// The position of the last one.
    after: tokio::sync::Mutex<String>,
}

/// Completes the entries of one source with their attributes.
pub struct AttributeLoader {
    metadata: Arc<MetadataCache>,
    expiry: Arc<ExpiryPolicy>,
    markers: Arc<DirectoryMarkers>,
    unsent_times: Arc<UnsentTimes>,
    ahead: moka::sync::Cache<String, Arc<LoadAhead>>,
    started: Timestamp,
}

/// Whether the store could add anything. A folder's marker can change unseen, so its attributes are never final.
fn is_incomplete(entry: &DirEntry) -> bool {
    let info = &entry.info;
    match (&entry.local, info.is_folder()) {
        (Some(_), is_folder) => is_folder && info.attributes.is_none(),
        (None, true) => true,
        (None, false) => lacks_attributes(info),
    }
}

fn lacks_attributes(file: &FileInfo) -> bool {
    file.attributes.is_none_or(|attributes| attributes.mtime.is_none()) && !is_placeholder_version(&file.version)
}

fn is_covered(record: &MarkerRecord, info: &FileInfo) -> bool {
    record.entries_since().is_some_and(|since| info.is_folder() || info.modified.plus(TIME_SLACK) > since)
}

/// Whether a file is older than a record that does not cover it. No later marker does either, then.
fn is_never_covered(record: &MarkerRecord, folder: &SourcePath, info: &FileInfo) -> bool {
    let has_time_of_store = !info.is_folder() && !folder.source.store.has_real_folders();
    has_time_of_store && !is_covered(record, info) && record.is_as_new_as(info.modified.plus(TIME_SLACK))
}

impl AttributeLoader {
    pub(super) fn new(
        metadata: Arc<MetadataCache>,
        expiry: Arc<ExpiryPolicy>,
        markers: Arc<DirectoryMarkers>,
        unsent_times: Arc<UnsentTimes>,
    ) -> Arc<Self> {
        let ahead = moka::sync::Cache::new(FOLDERS_WITH_MISSES);
        Arc::new(Self { metadata, expiry, markers, unsent_times, ahead, started: Timestamp::now() })
    }

    /// For one lookup. It fails rather than show a private file with the default mode.
    pub async fn load(self: &Arc<Self>, path: &SourcePath, entry: &mut DirEntry) -> Result<()> {
        if path.is_root() || !is_incomplete(entry) {
            return Ok(());
        }
        if entry.info.is_folder() {
            // These are boxed, or every lookup would carry their size.
            return Box::pin(self.load_folder(path, entry)).await;
        }
        if self.has_attributes(path, entry).await? {
            self.record_miss(path.parent());
            Box::pin(self.load_file(path, entry)).await?;
        }
        Ok(())
    }

    async fn load_one_of_many(&self, path: &SourcePath, entry: &mut DirEntry) -> Result<()> {
        if entry.info.is_folder() {
            self.load_folder(path, entry).await?;
        } else if self.has_attributes(path, entry).await? {
            self.load_file(path, entry).await?;
        }
        Ok(())
    }

    /// Leaves out, at next to no cost for each, the entries of a folder that surely need nothing.
    async fn worth_loading<'a>(&self, folder: &SourcePath, entries: &'a mut [DirEntry]) -> Vec<&'a mut DirEntry> {
        let source = self.markers.source();
        let record = match source {
            AttributeSource::Auto => Pool::Cache.run(|io| self.markers.recorded(io, folder)).await,
            AttributeSource::Listing | AttributeSource::Object => None,
        };
        let is_plain = |info: &FileInfo| match source {
            AttributeSource::Listing => !info.is_folder(),
            _ => record.is_some_and(|record| is_never_covered(&record, folder, info)),
        };
        entries.iter_mut().filter(|entry| is_incomplete(entry) && !is_plain(&entry.info)).collect()
    }

    pub async fn load_all(&self, folder: &SourcePath, entries: &mut [DirEntry]) -> Result<()> {
        let load = async |entry: &mut DirEntry| self.load_one_of_many(&folder.child(&entry.name), entry).await;
        let loads: Vec<_> = self.worth_loading(folder, entries).await.into_iter().map(load).collect();
        stream::iter(loads).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }

    /// For a listing, which must not fail or wait long for one name. An entry that could not be loaded expires at
    /// once, so the kernel looks it up before any use.
    pub async fn load_for_listing(&self, folder: &SourcePath, entries: &mut [DirEntry]) {
        let mut loads = Vec::new();
        for entry in self.worth_loading(folder, entries).await {
            let mut loaded = entry.clone();
            entry.expires = Timestamp::LONG_AGO;
            loads.push(async move {
                if self.load_one_of_many(&folder.child(&loaded.name), &mut loaded).await.is_ok() {
                    *entry = loaded;
                }
            });
        }
        if !loads.is_empty() {
            let loading = stream::iter(loads).buffer_unordered(PARALLEL_REQUESTS).collect::<()>();
            unless_store_is_slow(true, || folder.source.store.is_down(), loading).await;
        }
    }

    /// For a batch of a walk. An entry that cannot be loaded becomes that error.
    pub async fn load_walked(&self, batch: &mut [(SourcePath, Result<DirEntry>)]) {
        let mut loads = Vec::new();
        for (path, outcome) in batch.iter_mut().filter(|(_, outcome)| outcome.as_ref().is_ok_and(is_incomplete)) {
            loads.push(async move {
                if let Ok(entry) = outcome
                    && let Err(error) = self.load_one_of_many(path, entry).await
                {
                    *outcome = Err(error);
                }
            });
        }
        stream::iter(loads).buffer_unordered(PARALLEL_REQUESTS).collect::<()>().await;
    }

    /// Whether a name is worth a request for its attributes.
    async fn has_attributes(&self, path: &SourcePath, entry: &mut DirEntry) -> Result<bool> {
        if self.markers.source() != AttributeSource::Auto {
            return Ok(self.markers.source() == AttributeSource::Object);
        }
        let folder = path.parent();
        let info = &entry.info;
        let from_records = |io: &Blocking| {
            let record = self.markers.recorded(io, &folder);
            match record {
                Some(record) if is_covered(&record, info) => return Ok(true),
                Some(record) if is_never_covered(&record, &folder, info) => return Ok(false),
                Some(_) | None => {}
            }
            // A marker is stored before what it covers, so one that was read after the name was found settles it.
            let name_seen = self.metadata.name(io, path).map_or(Timestamp::LONG_AGO, |name| name.seen);
            if record.is_some_and(|record| record.is_as_new_as(name_seen.min(Timestamp::now()))) {
                return Ok(false);
            }
            Err((record, name_seen))
        };
        let (expired, name_seen) = match Pool::Cache.run(from_records).await {
            Ok(is_covered) => return Ok(is_covered),
            Err(needed) => needed,
        };
        // An earlier release has left names on record, and no markers.
        let has_fallback = expired.is_some() || name_seen < self.started;
        let record = Box::pin(self.ask_marker(&folder, name_seen, has_fallback, entry)).await?;
        Ok(record.is_some_and(|record| is_covered(&record, &entry.info)))
    }

    /// `None` if the store is down or slow, and what is on record has to do. `entry` then expires soon.
    async fn ask_marker(
        &self,
        folder: &SourcePath,
        not_before: Timestamp,
        has_fallback: bool,
        entry: &mut DirEntry,
    ) -> Result<Option<MarkerRecord>> {
        self.unless_slow(folder, has_fallback, entry, self.markers.ask(folder, not_before)).await
    }

    async fn unless_slow<T>(
        &self,
        path: &SourcePath,
        has_fallback: bool,
        entry: &mut DirEntry,
        asking: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        match unless_store_is_slow(has_fallback, || path.source.store.is_down(), asking).await {
            Some(Ok(answer)) => Ok(Some(answer)),
            Some(Err(error)) if !has_fallback => Err(error),
            Some(Err(_)) | None => {
                entry.expires = entry.expires.min(self.expiry.stale_expiry());
                Ok(None)
            }
        }
    }

    async fn load_file(&self, path: &SourcePath, entry: &mut DirEntry) -> Result<()> {
        let info = entry.info.clone();
        let loaded = self.unless_slow(path, info.attributes.is_some(), entry, self.head(path, &info)).await?;
        entry.info.attributes = loaded.or(info.attributes);
        Ok(())
    }

    async fn head(&self, path: &SourcePath, info: &FileInfo) -> Result<Attributes> {
        let head = found(path.source.store.head(&path.key(info.kind)).await)?;
        // An object that has just gone may still be read from the cache, and so keeps what was known of it.
        let stored = head.map(|head| head.metadata.attributes.for_file_type(info.kind.type_bits()));
        let attributes = stored.or(info.attributes).unwrap_or_default();
        let attributes = Attributes { mtime: attributes.mtime.or(Some(info.modified)), ..attributes };
        let record = |recorded: &mut FileInfo| {
            // Otherwise it has been written again meanwhile.
            if recorded.modified == info.modified {
                recorded.attributes = Some(attributes);
            }
        };
        Pool::Cache.run(|io| self.metadata.amend(io, path, info.inode, record)).await;
        Ok(attributes)
    }

    async fn load_folder(&self, path: &SourcePath, entry: &mut DirEntry) -> Result<()> {
        // It is read first, because a time enters the records before it leaves there.
        let unsent_time = self.unsent_times.get(path);
        if let Some(attributes) = self.expiry.attributes_from_peer(path) {
            entry.info.attributes = Some(attributes);
        } else if self.has_attributes(path, entry).await? {
            self.load_from_marker(path, entry).await?;
        }
        if let Some(time) = unsent_time {
            entry.info.touch(time);
        }
        Ok(())
    }

    async fn load_from_marker(&self, path: &SourcePath, entry: &mut DirEntry) -> Result<()> {
        let ttl = self.expiry.metadata_ttl();
        let is_frozen = self.expiry.is_record_frozen(path, Some(&entry.info));
        let not_before = if is_frozen { Timestamp::LONG_AGO } else { Timestamp::now().minus(ttl) };
        let mut record = Pool::Cache.run(|io| self.markers.recorded(io, path)).await;
        if record.is_none_or(|record| !record.is_as_new_as(not_before)) {
            let has_fallback = record.is_some() || entry.info.attributes.is_some();
            // A request that began before the record was outdated says nothing new.
            let not_before = record.map_or(not_before, |record| record.seen.max(not_before));
            record = self.ask_marker(path, not_before, has_fallback, entry).await?.or(record);
        }
        let Some(record) = record else { return Ok(()) };
        if !is_frozen {
            entry.expires = entry.expires.min(record.seen.plus(ttl).max(self.expiry.stale_expiry()));
        }
        // A store that keeps no metadata for folders must not undo what this node has set.
        let is_bare =
            |marker: &Marker| marker.entries_since.is_none() && marker.attributes.has_rights_of(Attributes::default());
        if let Some(marker) = record.marker.filter(|marker| !is_bare(marker) || entry.info.attributes.is_none()) {
            entry.info.attributes = Some(marker.attributes);
            entry.info.modified = entry.info.mtime();
        }
        Ok(())
    }

    /// A loader that opens files by name would otherwise wait for a HEAD before each GET.
    fn record_miss(self: &Arc<Self>, folder: SourcePath) {
        let ahead = self.ahead.get_with_by_ref(&folder.relative, Arc::default);
        if ahead.misses.fetch_add(1, Relaxed) >= MISSES_BEFORE_LOADING_AHEAD {
            folder.source.tasks.clone().spawn(self.clone().load_ahead(folder, ahead));
        }
    }

    async fn load_ahead(self: Arc<Self>, folder: SourcePath, ahead: Arc<LoadAhead>) {
        let mut after = ahead.after.lock().await;
        let read = |io: &Blocking| self.metadata.records(io, &folder, &after, END, LOADED_AHEAD_PER_MISS);
        let records = Pool::Cache.run(read).await.unwrap_or_default();
        // At the end it starts over, since the folder may have been listed only by now.
        *after = records.keys().nth(LOADED_AHEAD_PER_MISS - 1).cloned().unwrap_or_default();
        let file = |(position, info): (String, Option<FileInfo>)| {
            let name = position.trim_end_matches('/').to_owned();
            Some(DirEntry {
                name,
                info: info.filter(|info| !info.is_folder())?,
                local: None,
                expires: Timestamp::LONG_AGO,
            })
        };
        let mut files: Vec<_> =
            records.into_iter().filter_map(|(position, record)| file((position, record.info))).collect();
        // Its lookup meets the error again, and reports it.
        let _ = self.load_all(&folder, &mut files).await;
    }
}
