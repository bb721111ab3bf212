//! Gathers what `status` shows.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Daemon, process};
use crate::cache::{CacheKey, Tier};
use crate::clock::Timestamp;
use crate::control::protocol::{Backlog, SourceStatus, Status, TreeStatus};
use crate::namespace::{DirEntry, Kind, SourcePath};
use crate::runtime::legacy_blocking;
use crate::store::Store;
use crate::write::{Pending, UploadStatus};

const UPLOADS_IN_STATUS: usize = 20;

pub fn backlog(mut uploads: Vec<Pending>, max_listed: usize) -> Backlog {
    let count = |states: &[UploadStatus]| uploads.iter().filter(|it| states.contains(&it.state)).count() as u64;
    let bytes = |scratch: bool| {
        uploads.iter().filter(|it| (it.state == UploadStatus::Scratch) == scratch).map(|it| it.bytes).sum()
    };
    let totals = Backlog {
        pending_uploads: uploads.len() as u64 - count(&[UploadStatus::Scratch]),
        pending_upload_bytes: bytes(false),
        failed_uploads: count(&[UploadStatus::Failed, UploadStatus::Retrying]),
        held_uploads: count(&[UploadStatus::Held]),
        conflicts: count(&[UploadStatus::Conflict]),
        interrupted_uploads: count(&[UploadStatus::Interrupted]),
        scratch_bytes: bytes(true),
        oldest_upload_seconds: uploads.iter().map(|it| it.age_seconds).fold(0.0, f64::max),
        uploads: Vec::new(),
    };
    uploads.sort_by_key(|it| (it.reason.is_none(), it.state == UploadStatus::Scratch, it.waiting_for.is_some()));
    uploads.truncate(max_listed);
    Backlog { uploads, ..totals }
}

impl Daemon {
    pub(super) async fn status(
        &self,
        path: String,
        source_paths: &[SourcePath],
        scan_for: Option<Duration>,
    ) -> Result<Status, String> {
        let tree = match scan_for {
            Some(patience) => Some(self.scan(source_paths, patience).await?),
            None => None,
        };
        let passthrough_off_reason = self.vfs.passthrough.get().cloned().and_then(Result::err);
        let source = |source: &std::sync::Arc<crate::namespace::Source>| SourceStatus {
            name: source.name.clone(),
            url: source.store.url().to_owned(),
            read_only: source.read_only,
            reachable: !source.store.is_down(),
            snapshot_digest: source.snapshot.as_ref().map(|snapshot| snapshot.digest.clone()),
        };
        Ok(Status {
            mountpoint: self.mountpoint.display().to_string(),
            backlog: backlog(self.pending(source_paths), UPLOADS_IN_STATUS),
            passthrough: passthrough_off_reason.is_none(),
            sources: self.namespace.sources.iter().map(source).collect(),
            disks: self.cache.disk_reports(),
            running_jobs: self.jobs.reports().into_iter().filter(|job| !job.state.has_ended()).collect(),
            group: self.group.as_deref().map(super::members::summary),
            exports: self.cache.pins.exports().into_keys().collect(),
            counters: self.counters(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            path,
            tree,
            passthrough_off_reason,
        })
    }

    pub(super) fn pending(&self, source_paths: &[SourcePath]) -> Vec<Pending> {
        let pending =
            |path: &SourcePath| self.writer.of_source(&path.source).map(|writer| writer.pending(&path.relative));
        legacy_blocking(|| source_paths.iter().flat_map(pending).flatten().collect())
    }

    /// Uses listings of any age, and asks the store only about folders that were never listed.
    async fn scan(&self, source_paths: &[SourcePath], patience: Duration) -> Result<TreeStatus, String> {
        let mut tree = TreeStatus { complete: true, ..TreeStatus::default() };
        let counting = async {
            for path in source_paths {
                let entry = match self.namespace.peek(path) {
                    Some(entry) => entry,
                    None => self
                        .namespace
                        .resolve(path, Timestamp::now())
                        .await
                        .map_err(|error| error.to_string())?
                        .ok_or("no such file or folder")?,
                };
                self.count(path, &entry, &mut tree);
                if entry.info.kind == Kind::Folder && patience.is_zero() {
                    tree.complete = false;
                    continue;
                }
                let mut walk =
                    (entry.info.kind == Kind::Folder).then(|| self.namespace.walk(path.clone(), Timestamp::LONG_AGO));
                while let Some(walk) = &mut walk
                    && let Some((path, entry)) = walk.next().await
                {
                    match entry {
                        Ok(entry) => self.count(&path, &entry, &mut tree),
                        Err(_) => tree.complete = false,
                    }
                }
            }
            Ok::<_, String>(())
        };
        let finished = tokio::time::timeout(patience, counting).await.ok().transpose()?;
        tree.complete &= finished.is_some();
        tree.skipped_keys = source_paths.iter().map(|path| self.namespace.skipped_keys(path)).sum();
        Ok(tree)
    }

    fn count(&self, path: &SourcePath, entry: &DirEntry, tree: &mut TreeStatus) {
        if entry.info.kind == Kind::Folder {
            return;
        }
        let size = entry.info.version.size;
        // A staged file is as local as a cached one.
        let residency = entry.object(path).map(|object| self.cache.residency(CacheKey::of(&object)));
        let (cached, tier, pinned) = residency.map_or((size, Tier::Hot, false), |it| {
            it.map_or((0, Tier::Hot, false), |it| (it.bytes, it.tier, it.pinned))
        });
        (tree.files, tree.bytes) = (tree.files + 1, tree.bytes.saturating_add(size));
        tree.cached_files += u64::from(cached == size);
        tree.cached_bytes += cached;
        *if tier == Tier::Hot { &mut tree.hot_bytes } else { &mut tree.warm_bytes } += cached;
        tree.pinned_bytes += if pinned { cached } else { 0 };
    }

    pub(super) fn over_stores(&self, figure: impl Fn(&Store) -> u64) -> u64 {
        self.namespace.sources.iter().map(|source| figure(&source.store)).sum()
    }

    fn counters(&self) -> BTreeMap<String, u64> {
        let (cache, reader, vfs) = (&self.cache.stats, &self.reader.stats, &self.vfs.stats);
        let counters = [
            ("list_requests", self.over_stores(|store| store.traffic.lists.get())),
            ("head_requests", self.over_stores(|store| store.traffic.heads.get())),
            ("get_requests", self.over_stores(|store| store.traffic.gets.get())),
            ("write_requests", self.over_stores(|store| store.traffic.writes.get())),
            ("retries", self.over_stores(Store::retries)),
            ("downloaded_bytes", self.over_stores(|store| store.traffic.downloaded_bytes.get())),
            ("uploaded_bytes", self.over_stores(|store| store.traffic.uploaded_bytes.get())),
            ("passthrough_opens", vfs.passthrough_opens.get()),
            ("daemon_opens", vfs.daemon_opens.get()),
            ("hot_reads", cache.reads[0].get()),
            ("warm_reads", cache.reads[1].get()),
            ("hot_read_bytes", cache.read_bytes[0].get()),
            ("warm_read_bytes", cache.read_bytes[1].get()),
            ("hot_passthrough_bytes", cache.passthrough_bytes[0].get()),
            ("warm_passthrough_bytes", cache.passthrough_bytes[1].get()),
            ("daemon_reads", reader.daemon_reads.get()),
            ("cache_hits", reader.hits.get()),
            ("cache_misses", reader.misses.get()),
            ("store_waits", reader.waits.get()),
            ("store_wait_micros", reader.waited_micros.get()),
            ("prefetched_bytes", cache.prefetched_bytes.get()),
            (
                "prefetch_unused_bytes",
                cache.prefetched_bytes.get().saturating_sub(cache.prefetched_and_opened_bytes.get()),
            ),
            ("damaged_blocks", cache.damaged_blocks.get()),
            ("scrubbed_bytes", self.jobs.scrubbed_bytes.get()),
            ("checksum_mismatches", reader.checksum_mismatches.get()),
            ("snapshot_mismatches", reader.snapshot_mismatches.get()),
            ("disk_errors", cache.disk_errors.get()),
            ("evicted_files", cache.evicted_files.get()),
            ("demoted_files", cache.demoted_files.get()),
            ("promoted_files", cache.promoted_files.get()),
            ("files_in_cache", self.cache.files() as u64),
            ("changes_for_other_sources", self.writer.foreign_changes),
            ("skipped_checkpoints", self.writer.skipped_checkpoints()),
            ("pins", self.cache.pins.count() as u64),
            ("open_files", self.vfs.open_files() as u64),
            ("inodes", self.namespace.inodes.count() as u64),
            ("resident_bytes", process::resident_bytes()),
        ];
        let of_group = self.group.iter().map(|group| &group.stats).flat_map(|group| {
            [
                ("peer_requests", crate::latency::PEER.get_sample_count()),
                ("peer_received_bytes", group.received_bytes.get()),
                ("peer_sent_bytes", group.sent_bytes.get()),
                ("peer_failed_fetches", group.failed_fetches.get()),
                ("peer_damaged_blocks", group.damaged_blocks.get()),
                ("peer_refusals", group.refusals.get()),
                ("peer_listing_pages", group.shared_pages.get()),
            ]
        });
        counters.into_iter().chain(of_group).map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
