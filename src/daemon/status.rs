//! Gathers what `status`, the metrics and `group status` show of this node.

use std::path::PathBuf;
use std::sync::Arc;

use super::node::Node;
use super::supervised::Supervised;
use super::{health, members, process};
use crate::backing::BackingFile;
use crate::control::protocol::{Backlog, Counters, SourceStatus, Status};
use crate::group::wire::NodeReport;
use crate::jobs::Jobs;
use crate::namespace::Source;
use crate::store::{IfIdle, Store};
use crate::vfs::Vfs;
use crate::volume::{VolumePath, Volumes};
use crate::write::{Pending, UploadStatus};

pub const UPLOADS_IN_STATUS: usize = 20;

/// The changes in these trees that the stores lack.
pub async fn pending(trees: &[VolumePath]) -> Vec<Pending> {
    let mut pending = Vec::new();
    for tree in trees {
        if let Ok(writer) = tree.volume.writer() {
            pending.extend(writer.pending(&tree.path.relative).await);
        }
    }
    pending
}

/// Sums up all the changes, and lists those that most need attention.
pub fn backlog(mut uploads: Vec<Pending>, max_listed: usize) -> Backlog {
    let mut backlog = Backlog::default();
    for upload in &uploads {
        backlog.oldest_upload_seconds = backlog.oldest_upload_seconds.max(upload.age_seconds);
        if upload.state == UploadStatus::Scratch {
            backlog.scratch_bytes += upload.bytes;
            continue;
        }
        backlog.pending_uploads += 1;
        backlog.pending_upload_bytes += upload.bytes;
        match upload.state {
            UploadStatus::Failed | UploadStatus::Retrying => backlog.failed_uploads += 1,
            UploadStatus::Held => backlog.held_uploads += 1,
            UploadStatus::Conflict => backlog.conflicts += 1,
            UploadStatus::Interrupted => backlog.interrupted_uploads += 1,
            _ => {}
        }
    }
    uploads.sort_by_key(|upload| {
        (upload.reason.is_none(), upload.state == UploadStatus::Scratch, upload.waiting_for.is_some())
    });
    uploads.truncate(max_listed);
    Backlog { uploads, ..backlog }
}

pub fn sum_over_stores(volumes: &Volumes, figure: impl Fn(&Store) -> u64) -> u64 {
    volumes.all().iter().map(|volume| figure(&volume.source.store)).sum()
}

fn source_status(source: &Source) -> SourceStatus {
    SourceStatus {
        name: source.name.clone(),
        url: source.store.url().to_owned(),
        read_only: source.read_only,
        reachable: !source.store.is_down(),
        empty: source.store.has_empty_prefix(),
        snapshot_digest: source.snapshot.as_ref().map(|snapshot| snapshot.digest.clone()),
        conditions: source.store.conditions().filter(|_| !source.read_only),
        quirks: source.store.quirks(),
        commit: source.store.repository().map(|repository| repository.commit().id),
    }
}

/// This node's line in `group status`.
pub async fn node_report(volumes: &Volumes) -> NodeReport {
    let node = volumes.node();
    let disks = node.cache.totals().disks;
    let backlog = backlog(pending(&volumes.paths("")).await, 0);
    let hits = node.fetcher.stats().hits.get();
    let lookups = hits + node.fetcher.stats().misses.get();
    NodeReport {
        version: env!("CARGO_PKG_VERSION").into(),
        used_bytes: disks.iter().map(|disk| disk.used_bytes).sum(),
        capacity_bytes: disks.iter().map(|disk| disk.capacity_bytes).sum(),
        failed_disks: disks.iter().filter(|disk| disk.failed).count(),
        hit_rate: (lookups > 0).then(|| hits as f64 / lookups as f64),
        downloaded_bytes: sum_over_stores(volumes, |store| store.traffic.downloaded_bytes.get()),
        sent_bytes: node.group.as_ref().map_or(0, |group| group.stats().sent_bytes.get()),
        pending_uploads: backlog.pending_uploads,
        pending_upload_bytes: backlog.pending_upload_bytes,
    }
}

/// It only reads. The one request that it may send checks the credentials.
pub struct StatusReporter {
    mountpoint: PathBuf,
    volumes: Arc<Volumes>,
    vfs: Arc<Vfs>,
    jobs: Arc<Jobs>,
    supervised: Arc<Supervised>,
    warnings: Vec<String>,
}

impl StatusReporter {
    pub fn new(node: &Node, mountpoint: PathBuf, supervised: Arc<Supervised>, warnings: Vec<String>) -> Self {
        Self {
            mountpoint,
            volumes: node.volumes.clone(),
            vfs: node.vfs.clone(),
            jobs: node.jobs.clone(),
            supervised,
            warnings,
        }
    }

    /// `trees` are what `path` stands for. Their files are not counted.
    pub async fn status(&self, path: String, trees: &[VolumePath], if_idle: IfIdle) -> Status {
        let node = self.volumes.node();
        let cache = node.cache.totals();
        let all_uploads = pending(&self.volumes.paths("")).await;
        let problems = health::problems(&self.volumes, &all_uploads, &cache.disks, if_idle).await;
        let backlog = backlog(if path.is_empty() { all_uploads } else { pending(trees).await }, UPLOADS_IN_STATUS);
        let passthrough_off = self.vfs.files.passthrough_off();
        Status {
            problems,
            warnings: self.warnings.clone(),
            mountpoint: self.mountpoint.display().to_string(),
            path,
            tree: None,
            backlog,
            passthrough: passthrough_off.is_none(),
            passthrough_off_reason: passthrough_off.map(|off| off.to_string()),
            passthrough_off_cause: passthrough_off.map(|off| off.cause()),
            sources: self.volumes.all().iter().map(|volume| source_status(&volume.source)).collect(),
            running_jobs: self.jobs.runner().reports().into_iter().filter(|job| !job.state.has_ended()).collect(),
            group: node.group.as_deref().map(members::summary),
            exports: node.cache.pins().exports().into_keys().collect(),
            native_pins: self.jobs.native().reports(),
            user_pins: self.jobs.pin_quota().usage(),
            counters: self.counters(cache.files()),
            disks: cache.disks,
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            daemon_pid: std::process::id(),
            daemon_restarts: node.handover.predecessors(),
            supervisor_pid: self.supervised.supervisor_pid(),
        }
    }

    fn counters(&self, files_in_cache: u64) -> Counters {
        let node = self.volumes.node();
        let cache = node.cache.stats();
        let reads = node.fetcher.stats();
        let opens = self.vfs.files.stats();
        let group = node.group.as_ref().map(|group| group.stats());
        let over_stores = |figure: fn(&Store) -> u64| sum_over_stores(&self.volumes, figure);
        Counters {
            list_requests: over_stores(|store| store.traffic.lists.get()),
            head_requests: over_stores(|store| store.traffic.heads.get()),
            get_requests: over_stores(|store| store.traffic.gets.get()),
            write_requests: over_stores(|store| store.traffic.writes.get()),
            retries: over_stores(Store::retries),
            downloaded_bytes: over_stores(|store| store.traffic.downloaded_bytes.get()),
            uploaded_bytes: over_stores(|store| store.traffic.uploaded_bytes.get()),
            passthrough_opens: opens.passthrough_opens.get(),
            daemon_opens: opens.daemon_opens.get(),
            hot_reads: cache.reads[0].get(),
            warm_reads: cache.reads[1].get(),
            hot_read_bytes: cache.read_bytes[0].get(),
            warm_read_bytes: cache.read_bytes[1].get(),
            hot_passthrough_bytes: cache.passthrough_bytes[0].get(),
            warm_passthrough_bytes: cache.passthrough_bytes[1].get(),
            daemon_reads: reads.daemon_reads.get(),
            cache_hits: reads.hits.get(),
            cache_misses: reads.misses.get(),
            store_waits: reads.waits.get(),
            store_wait_micros: reads.waited_micros.get(),
            prefetched_bytes: cache.prefetched_bytes.get(),
            prefetch_unused_bytes: cache.prefetched_bytes.get().saturating_sub(cache.prefetched_and_opened_bytes.get()),
            damaged_blocks: cache.damaged_blocks.get(),
            scrubbed_bytes: self.jobs.scrubber().scrubbed_bytes(),
            checksum_mismatches: reads.checksum_mismatches.get(),
            snapshot_mismatches: reads.snapshot_mismatches.get(),
            disk_errors: cache.disk_errors.get(),
            evicted_files: cache.evicted_files.get(),
            demoted_files: cache.demoted_files.get(),
            promoted_files: cache.promoted_files.get(),
            files_in_cache,
            backing_files: BackingFile::count() as u64,
            handover_bytes: node.handover.used_bytes(),
            changes_for_other_sources: node.write_back.unclaimed_changes(),
            skipped_checkpoints: node.write_back.skipped_checkpoints(),
            called_off_checkpoints: node.write_back.called_off_checkpoints(),
            pins: node.cache.pins().count() as u64,
            open_files: self.vfs.files.count() as u64,
            inodes: self.volumes.inodes().count() as u64,
            resident_bytes: process::resident_bytes(),
            peer_requests: group.map(|_| crate::latency::PEER.get_sample_count()),
            peer_received_bytes: group.map(|group| group.received_bytes.get()),
            peer_sent_bytes: group.map(|group| group.sent_bytes.get()),
            peer_failed_fetches: group.map(|group| group.failed_fetches.get()),
            peer_damaged_blocks: group.map(|group| group.damaged_blocks.get()),
            peer_refusals: group.map(|group| group.refusals.get()),
            peer_listing_pages: group.map(|group| group.shared_pages.get()),
        }
    }
}
