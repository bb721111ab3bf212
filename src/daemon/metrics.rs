//! The status, as Prometheus metrics. No label ever names a file.

use std::collections::BTreeMap;

use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use crate::control::protocol::Status;

/// A metric's name, its help, its label, and each of that label's values with the counter behind it.
type Family = (&'static str, &'static str, &'static str, &'static [(&'static str, &'static str)]);

#[rustfmt::skip]
const FROM_COUNTERS: &[Family] = &[
    ("read_bytes_total", "Bytes that the daemon read, by tier. It does not see passthrough reads.", "tier",
        &[("hot", "hot_read_bytes"), ("warm", "warm_read_bytes"), ("peer", "peer_received_bytes"),
          ("store", "downloaded_bytes")]),
    ("read_requests_total", "The requests for those bytes.", "tier",
        &[("hot", "hot_reads"), ("warm", "warm_reads"), ("peer", "peer_requests"), ("store", "get_requests")]),
    ("passthrough_opened_bytes_total", "Sizes of the files opened on passthrough, standing for their reads.", "tier",
        &[("hot", "hot_passthrough_bytes"), ("warm", "warm_passthrough_bytes")]),
    ("opens_total", "Opens, by data path. Reads after a passthrough open never reach the daemon.", "path",
        &[("passthrough", "passthrough_opens"), ("daemon", "daemon_opens")]),
    ("cache_lookups_total", "Opens and peers' requests, by whether all of the data was on this node.", "result",
        &[("hit", "cache_hits"), ("miss", "cache_misses")]),
    ("store_requests_total", "Requests to the store.", "operation",
        &[("list", "list_requests"), ("head", "head_requests"), ("get", "get_requests"), ("write", "write_requests")]),
    ("store_retries_total", "Requests to the store that were sent again.", "", &[("", "retries")]),
    ("uploaded_bytes_total", "Bytes sent to the store.", "", &[("", "uploaded_bytes")]),
    ("skipped_checkpoints_total", "Checkpoints that were replaced before the uplink had time for them.", "",
        &[("", "skipped_checkpoints")]),
    ("prefetched_bytes_total", "Bytes fetched on a guess.", "", &[("", "prefetched_bytes")]),
    ("prefetch_unused_bytes", "Those of them that have not been opened.", "", &[("", "prefetch_unused_bytes")]),
    ("moved_files_total", "Files that left the cache or changed tiers.", "move",
        &[("eviction", "evicted_files"), ("demotion", "demoted_files"), ("promotion", "promoted_files")]),
    ("damage_total", "Blocks and downloads that failed a check, by where they came from or what they missed.", "found",
        &[("disk", "damaged_blocks"), ("peer", "peer_damaged_blocks"), ("store_checksum", "checksum_mismatches"),
          ("snapshot", "snapshot_mismatches")]),
    ("disk_errors_total", "Failed reads and writes of cache disks.", "", &[("", "disk_errors")]),
    ("scrubbed_bytes_total", "Bytes that the scrub has checked.", "", &[("", "scrubbed_bytes")]),
    ("peer_sent_bytes_total", "Bytes served to peers.", "", &[("", "peer_sent_bytes")]),
    ("peer_failures_total", "Requests for blocks that a peer did not fulfil.", "", &[("", "peer_failed_fetches")]),
    ("peer_refusals_total", "Connections and calls that this node turned away.", "", &[("", "peer_refusals")]),
    ("cache_files", "Files in the cache.", "", &[("", "files_in_cache")]),
    ("open_files", "Open handles.", "", &[("", "open_files")]),
    ("inodes", "Inodes that the kernel holds.", "", &[("", "inodes")]),
    ("resident_memory_bytes", "The daemon's memory.", "", &[("", "resident_bytes")]),
];

struct Metrics(Registry);

impl Metrics {
    /// An empty label means none.
    fn add<'a>(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (&'a str, f64)>,
    ) -> prometheus::Result<()> {
        let (options, count) = (Opts::new(name, help).namespace("tierfs"), usize::from(!label.is_empty()));
        if name.ends_with("_total") {
            let family = CounterVec::new(options, &[label][..count])?;
            values.into_iter().for_each(|(value, amount)| family.with_label_values(&[value][..count]).inc_by(amount));
            self.0.register(Box::new(family))
        } else {
            let family = GaugeVec::new(options, &[label][..count])?;
            values.into_iter().for_each(|(value, amount)| family.with_label_values(&[value][..count]).add(amount));
            self.0.register(Box::new(family))
        }
    }
}

pub fn render(status: &Status) -> prometheus::Result<String> {
    let (metrics, backlog, flag) = (Metrics(Registry::new()), &status.backlog, |is: bool| f64::from(u8::from(is)));
    let counters: &BTreeMap<String, u64> = &status.counters;
    for (name, help, label, values) in FROM_COUNTERS {
        metrics.add(
            name,
            help,
            label,
            values.iter().filter_map(|(value, counter)| Some((*value, *counters.get(*counter)? as f64))),
        )?;
    }
    let [hits, misses] = ["cache_hits", "cache_misses"].map(|name| counters.get(name).copied().unwrap_or(0) as f64);
    let plain = [
        (
            "cache_hit_ratio",
            "Hits among lookups since the start. For a window, use tierfs_cache_lookups_total.",
            (hits + misses > 0.0).then(|| hits / (hits + misses)),
        ),
        ("passthrough_enabled", "Whether the kernel reads cached files by itself.", Some(flag(status.passthrough))),
        ("drain_backlog_files", "Changes that the store lacks.", Some(backlog.pending_uploads as f64)),
        ("drain_backlog_bytes", "Their size.", Some(backlog.pending_upload_bytes as f64)),
        ("drain_oldest_age_seconds", "Since the oldest of them was last closed.", Some(backlog.oldest_upload_seconds)),
        ("running_jobs", "Warm-ups and other jobs under way.", Some(status.running_jobs.len() as f64)),
    ];
    plain
        .into_iter()
        .try_for_each(|(name, help, value)| metrics.add(name, help, "", value.map(|value| ("", value))))?;
    let stuck = [
        ("failing", backlog.failed_uploads),
        ("held", backlog.held_uploads),
        ("conflict", backlog.conflicts),
        ("interrupted", backlog.interrupted_uploads),
    ];
    metrics.add(
        "drain_stuck_files",
        "Changes that cannot go at present.",
        "state",
        stuck.map(|(state, count)| (state, count as f64)),
    )?;
    let by_tier = |figure: fn(&crate::cache::DiskReport) -> u64| {
        status.disks.iter().map(move |disk| (["hot", "warm"][disk.tier as usize], figure(disk) as f64))
    };
    metrics.add("cache_used_bytes", "Space that cached files take.", "tier", by_tier(|disk| disk.used_bytes))?;
    metrics.add("cache_capacity_bytes", "Space that they may take.", "tier", by_tier(|disk| disk.capacity_bytes))?;
    metrics.add("cache_failed_disks", "Disks that have been dropped.", "tier", by_tier(|disk| disk.failed.into()))?;
    let sources = status.sources.iter().map(|source| {
        (if source.name.is_empty() { &source.url } else { &source.name }.as_str(), flag(source.reachable))
    });
    metrics.add("store_up", "Whether the latest requests to a source succeeded.", "source", sources)?;
    let peers = status.group.iter().flat_map(|it| {
        [
            ("up", it.members - 1 - it.unreachable - it.bypassed),
            ("unreachable", it.unreachable),
            ("bypassed", it.bypassed),
        ]
    });
    metrics.add(
        "peers",
        "The other members of the cache group.",
        "state",
        peers.map(|(state, count)| (state, count as f64)),
    )?;
    metrics.add("build_info", "Always 1.", "version", [(status.version.as_str(), 1.0)])?;
    crate::latency::collectors().into_iter().try_for_each(|histogram| metrics.0.register(histogram))?;
    TextEncoder::new().encode_to_string(&metrics.0.gather())
}
