//! The status, as Prometheus metrics. No label ever names a file.

use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use crate::cache::{DiskReport, Tier};
use crate::control::protocol::{ProblemKind, Status};
use crate::sync::Mutex;

/// Every metric of the daemon. They are registered once, and `render` gives them their values.
///
/// Invariant: a scrape shows one status and nothing of an earlier one. The lock is held from clearing the series to
/// gathering them, so that two scrapes cannot mix.
pub struct Metrics {
    registry: Registry,
    metrics: Mutex<Vec<Metric>>,
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        let metrics = define_metrics();
        let collectors = metrics.iter().map(|metric| metric.series.collector());
        for collector in collectors.chain(crate::latency::collectors()) {
            registry.register(collector).expect("each metric has a name of its own");
        }
        Self { registry, metrics: Mutex::new(metrics) }
    }

    /// A metric that has no series in this status is left out.
    pub fn render(&self, status: &Status) -> prometheus::Result<String> {
        let families = {
            let metrics = self.metrics.lock();
            for metric in metrics.iter() {
                metric.series.clear();
                (metric.read)(status, &metric.series);
            }
            self.registry.gather()
        };
        TextEncoder::new().encode_to_string(&families)
    }
}

/// Adds to a metric's series what the status says of it.
type ReadMetric = fn(&Status, &Series);

struct Metric {
    series: Series,
    read: ReadMetric,
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("tierfs")
}

fn counter(name: &str, labels: &[&str], help: &str, read: ReadMetric) -> Metric {
    let series = CounterVec::new(options(name, help), labels).expect("the names here are valid");
    Metric { series: Series::Counter(series), read }
}

fn gauge(name: &str, labels: &[&str], help: &str, read: ReadMetric) -> Metric {
    let series = GaugeVec::new(options(name, help), labels).expect("the names here are valid");
    Metric { series: Series::Gauge(series), read }
}

/// The series of one metric: one for each value of its label, or a single one if it has no label.
enum Series {
    Counter(CounterVec),
    Gauge(GaugeVec),
}

impl Series {
    fn collector(&self) -> Box<dyn Collector> {
        match self {
            Self::Counter(series) => Box::new(series.clone()),
            Self::Gauge(series) => Box::new(series.clone()),
        }
    }

    fn clear(&self) {
        match self {
            Self::Counter(series) => series.reset(),
            Self::Gauge(series) => series.reset(),
        }
    }

    /// For a metric with no label. `None` leaves the series absent.
    fn add(&self, amount: impl Into<Option<u64>>) {
        if let Some(amount) = amount.into() {
            self.add_float(&[], amount as f64);
        }
    }

    /// For a metric with one label. `None` leaves the series absent.
    fn add_to(&self, label_value: &str, amount: impl Into<Option<u64>>) {
        if let Some(amount) = amount.into() {
            self.add_float(&[label_value], amount as f64);
        }
    }

    fn add_float(&self, label_values: &[&str], amount: f64) {
        match self {
            Self::Counter(series) => series.with_label_values(label_values).inc_by(amount),
            Self::Gauge(series) => series.with_label_values(label_values).add(amount),
        }
    }
}

fn define_metrics() -> Vec<Metric> {
    [read_metrics(), cache_metrics(), store_metrics(), drain_metrics(), peer_metrics(), process_metrics()]
        .into_iter()
        .flatten()
        .collect()
}

fn read_metrics() -> Vec<Metric> {
    vec![
        counter(
            "read_bytes_total",
            &["tier"],
            "Bytes that the daemon read, by tier. It does not see passthrough reads.",
            |status, series| {
                series.add_to("hot", status.counters.hot_read_bytes);
                series.add_to("warm", status.counters.warm_read_bytes);
                series.add_to("peer", status.counters.peer_received_bytes);
                series.add_to("store", status.counters.downloaded_bytes);
            },
        ),
        counter("read_requests_total", &["tier"], "The requests for those bytes.", |status, series| {
            series.add_to("hot", status.counters.hot_reads);
            series.add_to("warm", status.counters.warm_reads);
            series.add_to("peer", status.counters.peer_requests);
            series.add_to("store", status.counters.get_requests);
        }),
        counter(
            "passthrough_opened_bytes_total",
            &["tier"],
            "Sizes of the files opened on passthrough, standing for their reads.",
            |status, series| {
                series.add_to("hot", status.counters.hot_passthrough_bytes);
                series.add_to("warm", status.counters.warm_passthrough_bytes);
            },
        ),
        counter(
            "opens_total",
            &["path"],
            "Opens, by data path. Reads after a passthrough open never reach the daemon.",
            |status, series| {
                series.add_to("passthrough", status.counters.passthrough_opens);
                series.add_to("daemon", status.counters.daemon_opens);
            },
        ),
        counter(
            "prefetched_bytes_total",
            &[],
            "Bytes of files that were prefetched before any program opened them.",
            |status, series| {
                series.add(status.counters.prefetched_bytes);
            },
        ),
        gauge("prefetch_unused_bytes", &[], "Those of them that have not been opened.", |status, series| {
            series.add(status.counters.prefetch_unused_bytes);
        }),
        gauge("passthrough_enabled", &[], "Whether the kernel reads cached files by itself.", |status, series| {
            series.add(u64::from(status.passthrough));
        }),
    ]
}

fn add_disks(status: &Status, series: &Series, figure: fn(&DiskReport) -> u64) {
    for disk in &status.disks {
        let tier = match disk.tier {
            Tier::Hot => "hot",
            Tier::Warm => "warm",
        };
        series.add_to(tier, figure(disk));
    }
}

fn cache_metrics() -> Vec<Metric> {
    vec![
        counter(
            "cache_lookups_total",
            &["result"],
            "Opens and peers' requests, by whether all of the data was on this node.",
            |status, series| {
                series.add_to("hit", status.counters.cache_hits);
                series.add_to("miss", status.counters.cache_misses);
            },
        ),
        gauge(
            "cache_hit_ratio",
            &[],
            "Hits among lookups since the start. For a window, use tierfs_cache_lookups_total.",
            |status, series| {
                let lookups = status.counters.cache_hits + status.counters.cache_misses;
                if lookups > 0 {
                    series.add_float(&[], status.counters.cache_hits as f64 / lookups as f64);
                }
            },
        ),
        counter("moved_files_total", &["move"], "Files that left the cache or changed tiers.", |status, series| {
            series.add_to("eviction", status.counters.evicted_files);
            series.add_to("demotion", status.counters.demoted_files);
            series.add_to("promotion", status.counters.promoted_files);
        }),
        counter(
            "damage_total",
            &["found"],
            "Blocks and downloads that failed a check, by where they came from or what they missed.",
            |status, series| {
                series.add_to("disk", status.counters.damaged_blocks);
                series.add_to("peer", status.counters.peer_damaged_blocks);
                series.add_to("store_checksum", status.counters.checksum_mismatches);
                series.add_to("snapshot", status.counters.snapshot_mismatches);
            },
        ),
        counter("disk_errors_total", &[], "Failed reads and writes of cache disks.", |status, series| {
            series.add(status.counters.disk_errors);
        }),
        counter("scrubbed_bytes_total", &[], "Bytes that the scrub has checked.", |status, series| {
            series.add(status.counters.scrubbed_bytes);
        }),
        gauge("cache_files", &[], "Files in the cache.", |status, series| {
            series.add(status.counters.files_in_cache);
        }),
        gauge("cache_used_bytes", &["tier"], "Space that cached files take.", |status, series| {
            add_disks(status, series, |disk| disk.used_bytes);
        }),
        gauge("cache_capacity_bytes", &["tier"], "Space that they may take.", |status, series| {
            add_disks(status, series, |disk| disk.capacity_bytes);
        }),
        gauge("cache_failed_disks", &["tier"], "Disks that have been dropped.", |status, series| {
            add_disks(status, series, |disk| u64::from(disk.failed));
        }),
    ]
}

fn store_metrics() -> Vec<Metric> {
    vec![
        counter("store_requests_total", &["operation"], "Requests to the store.", |status, series| {
            series.add_to("list", status.counters.list_requests);
            series.add_to("head", status.counters.head_requests);
            series.add_to("get", status.counters.get_requests);
            series.add_to("write", status.counters.write_requests);
        }),
        counter("store_retries_total", &[], "Requests to the store that were sent again.", |status, series| {
            series.add(status.counters.retries);
        }),
        counter("uploaded_bytes_total", &[], "Bytes sent to the store.", |status, series| {
            series.add(status.counters.uploaded_bytes);
        }),
        gauge("store_up", &["source"], "Whether the latest requests to a source succeeded.", |status, series| {
            for source in &status.sources {
                let name = if source.name.is_empty() { &source.url } else { &source.name };
                series.add_to(name, u64::from(source.reachable));
            }
        }),
    ]
}

fn drain_metrics() -> Vec<Metric> {
    vec![
        gauge("drain_backlog_files", &[], "Changes that the store lacks.", |status, series| {
            series.add(status.backlog.pending_uploads);
        }),
        gauge("drain_backlog_bytes", &[], "Their size.", |status, series| {
            series.add(status.backlog.pending_upload_bytes);
        }),
        gauge("drain_oldest_age_seconds", &[], "Since the oldest of them was last closed.", |status, series| {
            series.add_float(&[], status.backlog.oldest_upload_seconds);
        }),
        gauge("problems", &["kind"], "What `tierfs status` reports as wrong with the node.", |status, series| {
            let kinds = [
                ("credentials_refused", ProblemKind::CredentialsRefused),
                ("store_unreachable", ProblemKind::StoreUnreachable),
                ("disk_failed", ProblemKind::DiskFailed),
                ("disk_full", ProblemKind::DiskFull),
                ("uploads_stuck", ProblemKind::UploadsStuck),
                ("drain_outpaced", ProblemKind::DrainOutpaced),
            ];
            for (name, kind) in kinds {
                series.add_to(name, status.problems.iter().filter(|problem| problem.kind == kind).count() as u64);
            }
        }),
        gauge("drain_stuck_files", &["state"], "Changes that cannot go at present.", |status, series| {
            series.add_to("failing", status.backlog.failed_uploads);
            series.add_to("held", status.backlog.held_uploads);
            series.add_to("conflict", status.backlog.conflicts);
            series.add_to("interrupted", status.backlog.interrupted_uploads);
        }),
        counter(
            "skipped_checkpoints_total",
            &[],
            "Checkpoints that were replaced before the uplink had time for them.",
            |status, series| series.add(status.counters.skipped_checkpoints),
        ),
        counter(
            "called_off_checkpoints_total",
            &[],
            "Commit markers that were set aside because another node was lost with files that they may need.",
            |status, series| series.add(status.counters.called_off_checkpoints),
        ),
    ]
}

fn peer_metrics() -> Vec<Metric> {
    vec![
        counter("peer_sent_bytes_total", &[], "Bytes served to peers.", |status, series| {
            series.add(status.counters.peer_sent_bytes);
        }),
        counter("peer_failures_total", &[], "Requests for blocks that a peer did not fulfil.", |status, series| {
            series.add(status.counters.peer_failed_fetches);
        }),
        counter("peer_refusals_total", &[], "Connections and calls that this node turned away.", |status, series| {
            series.add(status.counters.peer_refusals);
        }),
        gauge("peers", &["state"], "The other members of the cache group.", |status, series| {
            if let Some(group) = &status.group {
                series.add_to("up", group.members.saturating_sub(1 + group.unreachable + group.bypassed) as u64);
                series.add_to("unreachable", group.unreachable as u64);
                series.add_to("bypassed", group.bypassed as u64);
            }
        }),
    ]
}

fn process_metrics() -> Vec<Metric> {
    vec![
        counter("daemon_restarts_total", &[], "Daemons that the mount has had before this one.", |status, series| {
            series.add(status.daemon_restarts)
        }),
        gauge("open_files", &[], "Open handles.", |status, series| series.add(status.counters.open_files)),
        gauge("inodes", &[], "Inodes that the kernel holds.", |status, series| series.add(status.counters.inodes)),
        gauge("resident_memory_bytes", &[], "The daemon's memory.", |status, series| {
            series.add(status.counters.resident_bytes);
        }),
        gauge("running_jobs", &[], "Warm-ups and other jobs under way.", |status, series| {
            series.add(status.running_jobs.len() as u64);
        }),
        gauge("build_info", &["version"], "Always 1.", |status, series| series.add_to(&status.version, 1)),
    ]
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::control::protocol::{Backlog, Counters};

    pub fn status(counters: Counters) -> Status {
        let disk = |used_bytes| DiskReport {
            dir: String::new(),
            tier: Tier::Hot,
            limit_bytes: 0,
            capacity_bytes: 0,
            used_bytes,
            failed: false,
            files: 0,
            max_files: None,
        };
        Status {
            problems: Vec::new(),
            mountpoint: String::new(),
            path: String::new(),
            tree: None,
            backlog: Backlog::default(),
            passthrough: true,
            passthrough_off_reason: None,
            passthrough_off_cause: None,
            sources: Vec::new(),
            disks: vec![disk(3), disk(4)],
            running_jobs: Vec::new(),
            group: None,
            exports: Vec::new(),
            native_pins: Vec::new(),
            user_pins: Vec::new(),
            warnings: Vec::new(),
            counters,
            version: "1.0".into(),
            pid: 1,
            daemon_pid: 1,
            daemon_restarts: 0,
            supervisor_pid: None,
        }
    }

    #[test]
    fn a_scrape_holds_nothing_of_the_one_before() {
        let metrics = Metrics::new();
        let counters = Counters { cache_hits: 1, cache_misses: 3, peer_sent_bytes: Some(9), ..Counters::default() };
        let busy = status(counters);
        for _ in 0..2 {
            let page = metrics.render(&busy).unwrap();
            assert!(page.contains("\ntierfs_cache_hit_ratio 0.25\n"), "{page}");
            assert!(page.contains("\ntierfs_peer_sent_bytes_total 9\n"), "{page}");
            assert!(page.contains("\ntierfs_cache_used_bytes{tier=\"hot\"} 7\n"), "{page}");
        }
        let page = metrics.render(&status(Counters::default())).unwrap();
        for absent in ["tierfs_cache_hit_ratio", "tierfs_peer_sent_bytes_total", "tierfs_peers", "=\"peer\""] {
            assert!(!page.contains(absent), "{absent} is in {page}");
        }
    }
}
