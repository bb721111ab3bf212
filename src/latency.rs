//! How long things take, as Prometheus histograms. They belong to the process, which runs one daemon.

use std::sync::LazyLock;

use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, HistogramVec};

fn options(name: &str, help: &str) -> HistogramOpts {
    let buckets = vec![0.0001, 0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];
    HistogramOpts::new(format!("tierfs_{name}_duration_seconds"), help).buckets(buckets)
}

fn histogram(name: &str, help: &str) -> Histogram {
    Histogram::with_opts(options(name, help)).expect("the names here are valid")
}

pub static STORE: LazyLock<Histogram> = LazyLock::new(|| {
    histogram("store_request", "Time to the first byte of a successful read or listing from the store.")
});
pub static PEER: LazyLock<Histogram> =
    LazyLock::new(|| histogram("peer_request", "Time to the first byte of blocks from a peer."));
pub static WAIT: LazyLock<Histogram> = LazyLock::new(|| {
    histogram(
        "reader_wait",
        "Opens and reads that had to wait for a peer or the store. The sum is the time that readers waited.",
    )
});
pub static OPERATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "Requests from the kernel. Passthrough reads and writes never reach the daemon, and are not here.";
    HistogramVec::new(options("fuse_request", help), &["operation"]).expect("the names here are valid")
});

/// Handles to every histogram, which share their counts with the statics above.
pub fn collectors() -> [Box<dyn Collector>; 4] {
    [Box::new(STORE.clone()), Box::new(PEER.clone()), Box::new(WAIT.clone()), Box::new(OPERATIONS.clone())]
}
