//! The checks of a source's store.

use std::io;
use std::time::Duration;

use super::finding::Finding;
use crate::cli::interrupt::{catch_interrupt, is_interrupted};
use crate::config::SourceSettings;
use crate::control::protocol::{Ping, SourceStatus};
use crate::store::{Limits, Outcome, Store, Trial, TrialReport, try_writes};

const SLOW_STORE_LATENCY: Duration = Duration::from_millis(150);
const UPLOAD_MEMORY_BYTES: u64 = 16 << 20;
const ONE_WRITER: &str = "let only one node write each name, or use a store that enforces conditions";

pub fn check_ping(ping: Ping) -> Vec<Finding> {
    let mut times = match ping.times {
        Ok(times) => times,
        Err(error) => {
            let remedy = "check the URL, the network and the credentials; they must allow listing the prefix";
            return vec![Finding::failed("store", error, remedy)];
        }
    };
    times.sort();
    let median = times.get(times.len() / 2).copied().unwrap_or_default();
    let found = format!("{:.1} ms a request", median.as_secs_f64() * 1e3);
    let latency = if median > SLOW_STORE_LATENCY {
        Finding::warning("latency", found, "use a bucket in this node's region, and `tierfs warm` before each job")
    } else {
        Finding::ok("latency", found)
    };
    vec![Finding::ok("credentials", format!("{} can be listed", ping.url)), latency]
}

/// What a mount has found out about its store while it worked.
pub fn check_experience(source: &SourceStatus) -> Vec<Finding> {
    let gap = source.conditions.and_then(|conditions| conditions.gap());
    let gap = gap.map(|gap| Finding::warning("conditions", format!("{}: {gap}", source.url), ONE_WRITER));
    let empty = source.empty.then(|| empty_prefix(&source.url));
    empty.into_iter().chain(check_quirks(&source.url, &source.quirks)).chain(gap).collect()
}

fn empty_prefix(url: &str) -> Finding {
    Finding::warning("source", crate::daemon::empty_source(url), "check its spelling, unless it is meant to be new")
}

fn check_quirks(url: &str, quirks: &[String]) -> Option<Finding> {
    (!quirks.is_empty()).then(|| Finding::ok("dialect", format!("{url}: {}", quirks.join("; "))))
}

/// Connects as a mount would.
pub fn check_source(source: SourceSettings, may_write: bool) -> io::Result<Vec<Finding>> {
    let check = async {
        let store = match Store::connect(source.store, Limits::new(None, None, UPLOAD_MEMORY_BYTES)).await {
            Ok(store) => store,
            Err(error) => return check_ping(Ping { url: String::new(), times: Err(error.to_string()) }),
        };
        let mut findings = check_ping(crate::daemon::ping(&store).await);
        if source.snapshot.is_none() && store.check_for_empty_prefix().await {
            findings.push(empty_prefix(store.url()));
        }
        if may_write && (source.read_only || source.snapshot.is_some() || !store.is_writable()) {
            findings.push(not_written(store.url()));
        } else if may_write {
            catch_interrupt();
            findings.extend(check_trials(try_writes(&store, is_interrupted).await));
        }
        if is_interrupted() {
            findings.push(Finding::failed("writing", "interrupted", "run it again to try the rest"));
        }
        findings.extend(check_quirks(store.url(), &store.quirks()));
        findings
    };
    Ok(tokio::runtime::Runtime::new()?.block_on(check))
}

pub fn not_written(url: &str) -> Finding {
    Finding::ok("writing", format!("not tried, since {url} is read-only"))
}

pub fn check_trials(TrialReport { url, trials }: TrialReport) -> Vec<Finding> {
    let row = |Trial { operation, outcome, detail }| {
        let mut finding = match outcome {
            Outcome::Works => Finding::ok(&operation, detail),
            Outcome::Limited if operation.starts_with("condition") => Finding::warning(&operation, detail, ONE_WRITER),
            Outcome::Limited if operation == "clean up" => Finding::warning(&operation, detail, "remove it yourself"),
            Outcome::Limited => Finding::warning(&operation, detail, "a mount works, with this limit"),
            Outcome::Fails => {
                let remedy = "see the store's reason: it may want another --sse or --storage-class, or the permissions \
                              in docs/stores.md; or mount with --read-only";
                Finding::failed(&operation, detail, remedy)
            }
        };
        finding.source = Some(url.clone());
        finding
    };
    trials.into_iter().map(row).collect()
}
