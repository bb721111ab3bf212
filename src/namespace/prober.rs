//! Asking the store about one name.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::error::{NamespaceError, Result};
use super::expiry::ExpiryPolicy;
use super::invalidator::Invalidator;
use super::markers::DirectoryMarkers;
use super::metadata::{MetadataCache, NameRecord};
use super::names::{self, ListedName};
use super::source::SourcePath;
use crate::clock::Timestamp;
use crate::paths;
use crate::runtime::{Blocking, Pool};
use crate::sync::Mutex;

/// It goes on whether or not anybody waits for it.
pub type Probe = Shared<BoxFuture<'static, Result<NameRecord>>>;

struct RunningProbe {
    started: Timestamp,
    probe: Probe,
}

/// Probes the names of one source, and records the answers. A failed request records nothing.
pub struct Prober {
    metadata: Arc<MetadataCache>,
    expiry: Arc<ExpiryPolicy>,
    invalidator: Arc<Invalidator>,
    markers: Arc<DirectoryMarkers>,
    /// The latest probe of each path that has one under way.
    running: Mutex<HashMap<String, RunningProbe>>,
}

impl Prober {
    pub fn new(
        metadata: Arc<MetadataCache>,
        expiry: Arc<ExpiryPolicy>,
        invalidator: Arc<Invalidator>,
        markers: Arc<DirectoryMarkers>,
    ) -> Self {
        Self { metadata, expiry, invalidator, markers, running: Mutex::default() }
    }

    /// Starts a probe, or joins one that is recent enough for a caller who asked at `asked`.
    pub fn probe(self: &Arc<Self>, path: &SourcePath, asked: Timestamp) -> Probe {
        let mut running = self.running.lock();
        if let Some(RunningProbe { started, probe }) = running.get(&path.relative)
            && started.plus(self.expiry.negative_ttl()) >= asked
        {
            return probe.clone();
        }
        let started = Timestamp::now();
        let task = path.source.tasks.spawn_owned(self.clone().run(path.clone(), started));
        let probe = task.map(|joined| joined?).boxed().shared();
        running.insert(path.relative.clone(), RunningProbe { started, probe: probe.clone() });
        probe
    }

    /// Returns once the probes that are under way now have ended.
    pub async fn wait_for_running(&self) {
        let probes: Vec<Probe> = self.running.lock().values().map(|running| running.probe.clone()).collect();
        futures_util::future::join_all(probes).await;
    }

    async fn run(self: Arc<Self>, path: SourcePath, started: Timestamp) -> Result<NameRecord> {
        let record = self.ask_now(&path).await;
        let mut running = self.running.lock();
        if running.get(&path.relative).is_some_and(|latest| latest.started == started) {
            running.remove(&path.relative);
        }
        record
    }

    /// Asks the store now, whatever is on record. For a snapshot, the record is the answer.
    pub async fn ask_now(&self, path: &SourcePath) -> Result<NameRecord> {
        let started = Timestamp::now();
        if path.source.snapshot.is_some() {
            return match Pool::Cache.run(|io| self.metadata.name(io, path)).await {
                Some(record) => Ok(record),
                None if self.metadata.has_failed() => Err(NamespaceError::SnapshotUnreadable),
                None => Ok(NameRecord { info: None, seen: started }),
            };
        }
        Pool::Cache.run(|io| self.markers.ask_along_with_probe(io, path)).await;
        let keys = path.source.store.probe(&path.relative).await;
        let keys = keys.inspect_err(|error| tracing::warn!(path = path.in_mount(), %error, "cannot look up"))?;
        let (folder, name) = paths::split(&path.relative);
        let listed = names::pick(folder, name, &keys);
        Ok(Pool::Cache.run(|io| self.record(io, path, listed.as_ref(), started)).await)
    }

    /// Records what the store had at `seen`, and returns the record that then holds.
    pub fn record(&self, io: &Blocking, path: &SourcePath, listed: Option<&ListedName>, seen: Timestamp) -> NameRecord {
        let (record, replaced) = self.metadata.put_probed(io, path, listed, seen, &*self.expiry);
        if let Some(replaced) = replaced {
            self.invalidator.invalidate(io, replaced);
        }
        record
    }
}
