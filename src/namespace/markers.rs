//! Reading the directory markers of one source.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::attributes::AttributeSource;
use super::error::Result;
use super::invalidator::Invalidator;
use super::marker_records::{Marker, MarkerRecord, TIME_SLACK};
use super::metadata::MetadataCache;
use super::source::SourcePath;
use crate::clock::Timestamp;
use crate::group::wire::ListedMarker;
use crate::paths;
use crate::runtime::{Blocking, Pool};
use crate::store::found;
use crate::sync::Mutex;

/// Past this, a marker is read only when somebody waits for it.
const MAX_REQUESTS_AHEAD: usize = 256;

/// It goes on whether or not anybody waits for it.
type Request = Shared<BoxFuture<'static, Result<MarkerRecord>>>;

/// Keeps the records of markers up to date. A listing tells for free that a folder has none, so a tree that has no
/// markers costs a request only where names are looked up one by one, and that runs beside the lookup's own.
pub struct DirectoryMarkers {
    source: AttributeSource,
    metadata: Arc<MetadataCache>,
    invalidator: Arc<Invalidator>,
    /// By folder: the latest request that is under way, and when it began.
    running: Mutex<HashMap<String, (Timestamp, Request)>>,
}

impl DirectoryMarkers {
    pub(super) fn new(source: AttributeSource, metadata: Arc<MetadataCache>, invalidator: Arc<Invalidator>) -> Self {
        Self { source, metadata, invalidator, running: Mutex::default() }
    }

    pub fn source(&self) -> AttributeSource {
        self.source
    }

    pub fn recorded(&self, io: &Blocking, folder: &SourcePath) -> Option<MarkerRecord> {
        self.metadata.markers.get(io, folder)
    }

    pub fn record(&self, io: &Blocking, folder: &SourcePath, record: MarkerRecord) {
        self.metadata.markers.put(io, folder, record);
    }

    /// Starts a request, or joins one that began at `not_before` or later.
    pub(super) fn ask(self: &Arc<Self>, folder: &SourcePath, not_before: Timestamp) -> Request {
        let mut running = self.running.lock();
        if let Some((_, request)) = running.get(&folder.relative).filter(|(started, _)| *started >= not_before) {
            return request.clone();
        }
        let started = Timestamp::now();
        let task = folder.source.tasks.spawn_owned(self.clone().run(folder.clone(), started));
        let request = task.map(|joined| joined?).boxed().shared();
        running.insert(folder.relative.clone(), (started, request.clone()));
        request
    }

    fn ask_ahead(self: &Arc<Self>, folder: &SourcePath, not_before: Timestamp) {
        if self.source == AttributeSource::Auto && self.running.lock().len() < MAX_REQUESTS_AHEAD {
            let _in_background = self.ask(folder, not_before);
        }
    }

    async fn run(self: Arc<Self>, folder: SourcePath, started: Timestamp) -> Result<MarkerRecord> {
        let store = &folder.source.store;
        let answer = found(store.head(store.marker_key(&paths::as_folder(&folder.relative))).await);
        let record = |io: &Blocking| {
            let marker = match answer {
                Ok(head) => head.as_ref().map(Marker::of),
                // Credentials may allow the files of a folder and not its marker.
                Err(error) if error.is_refusal() => self.recorded(io, &folder).and_then(|record| record.marker),
                Err(error) => return Err(error.into()),
            };
            let record = MarkerRecord::new(marker, started);
            self.record(io, &folder, record);
            Ok(record)
        };
        let outcome = Pool::Cache.run(record).await;
        let mut running = self.running.lock();
        if running.get(&folder.relative).is_some_and(|(latest, _)| *latest == started) {
            running.remove(&folder.relative);
        }
        outcome
    }

    /// For a probe that is about to be sent. If its lookup will need the marker above it, both then wait at once.
    pub(super) fn ask_along_with_probe(self: &Arc<Self>, io: &Blocking, path: &SourcePath) {
        if self.source != AttributeSource::Auto {
            return;
        }
        let folder = path.parent();
        let Some(record) = self.recorded(io, &folder) else { return self.ask_ahead(&folder, Timestamp::LONG_AGO) };
        // Any subfolder may have been given attributes since.
        if record.entries_since().is_none() && self.metadata.info(io, path).is_some_and(|info| info.is_folder()) {
            self.ask_ahead(&folder, Timestamp::now());
        }
    }

    /// Takes what a listing of the folder, which began at `seen`, says of its marker.
    pub(super) fn record_listed(
        self: &Arc<Self>,
        io: &Blocking,
        folder: &SourcePath,
        listed: ListedMarker,
        seen: Timestamp,
    ) {
        if self.source == AttributeSource::Listing {
            return;
        }
        // Two writes in one second have the same time, so a record counts only if it is from after that second.
        let unchanged = |modified: Timestamp| {
            let record = self.recorded(io, folder).filter(|record| record.is_as_new_as(modified.plus(TIME_SLACK)))?;
            record.marker.filter(|marker| marker.modified.seconds() == modified.seconds())
        };
        let confirmed = match listed {
            ListedMarker::Absent => Some(None),
            ListedMarker::Present(modified) => unchanged(modified).map(Some),
            ListedMarker::Unknown => None,
        };
        match confirmed {
            Some(marker) => self.record(io, folder, MarkerRecord::new(marker, seen)),
            None if self.metadata.markers.outdate(io, folder, seen) => self.ask_ahead(folder, seen),
            None => {}
        }
    }

    /// For `refresh`: each folder of the tree gets its attributes anew at its next use.
    pub(super) fn outdate_tree(&self, io: &Blocking, tree: &SourcePath) {
        if self.source == AttributeSource::Listing {
            return;
        }
        let now = Timestamp::now();
        let mut folders = self.metadata.markers.folders_in(io, tree);
        folders.extend((!tree.is_root()).then(|| tree.parent()));
        for folder in folders {
            self.metadata.markers.outdate(io, &folder, now);
            if let Some(info) = self.metadata.info(io, &folder) {
                self.invalidator.expire_name(&info);
            }
        }
    }
}
