//! `status`.

use std::path::Path;
use std::time::Duration;

use super::Outcome;
use super::output::{Output, complain, counted, labelled, size, word};
use super::target::Target;
use super::{jobs, uploads};
use crate::control::protocol::{Request, Status, TreeStatus};
use crate::fuse::table;

pub fn status(path: Option<&Path>, scan_time: Duration, output: Output) -> Outcome {
    let ask = |path: &Path, scan_millis| {
        let target = Target::find(path)?;
        target.ask::<Status>(&Request::Status { path: target.path.clone(), scan_millis })
    };
    if let Some(path) = path {
        let status = ask(path, Some(scan_time.as_millis().min(u32::MAX.into()) as u64))?;
        output.report(&status, || lines(&status));
        return Ok(true);
    }
    let mounts = table::mounts();
    let answered = |mount: &table::MountedAt| {
        ask(&mount.mountpoint, None).inspect_err(|error| complain(format!("{error:#}"))).ok()
    };
    let all: Vec<Status> = mounts.iter().filter_map(answered).collect();
    output.report(&all, || match mounts.is_empty() {
        true => vec!["nothing is mounted".into()],
        false => all.iter().map(lines).collect::<Vec<_>>().join(&String::new()),
    });
    Ok(all.len() == mounts.len())
}

fn tree_lines(tree: &TreeStatus, has_warm_tier: bool) -> Vec<(&'static str, String)> {
    let at_least = if tree.complete { "" } else { "at least " };
    // Rounded down, so that 100% means all of it.
    let percent = (u128::from(tree.cached_bytes) * 100).checked_div(tree.bytes.into()).unwrap_or(100);
    let tiers = if has_warm_tier {
        format!("; {} hot, {} warm", size(tree.hot_bytes), size(tree.warm_bytes))
    } else {
        String::new()
    };
    let mut lines = vec![
        ("contents", format!("{at_least}{}, {}", counted(tree.files, "file"), size(tree.bytes))),
        ("cached", format!("{} ({percent}%), {} pinned{tiers}", size(tree.cached_bytes), size(tree.pinned_bytes))),
    ];
    lines.extend((!tree.complete).then(|| ("", "the count was cut short by an error or by --scan-time".into())));
    lines.extend(
        (tree.skipped_keys > 0)
            .then(|| ("skipped", format!("{} that cannot be shown as files", counted(tree.skipped_keys, "key")))),
    );
    lines
}

fn lines(status: &Status) -> Vec<String> {
    let counter = |name: &str| status.counters.get(name).copied().unwrap_or(0);
    let mut rows = Vec::new();
    for source in &status.sources {
        let notes = [
            (!source.name.is_empty(), format!(" as {}", source.name)),
            (source.read_only, ", read-only".into()),
            (
                source.snapshot_digest.is_some(),
                format!(", snapshot {:.16}", source.snapshot_digest.as_deref().unwrap_or_default()),
            ),
            (!source.reachable, ", UNREACHABLE".into()),
        ];
        rows.push((
            "source",
            notes.into_iter().filter(|note| note.0).fold(source.url.clone(), |text, note| text + &note.1),
        ));
    }
    let has_warm_tier = status.disks.iter().any(|disk| disk.tier == crate::cache::Tier::Warm);
    rows.extend(status.tree.iter().flat_map(|tree| tree_lines(tree, has_warm_tier)));
    for disk in &status.disks {
        let note = match (disk.failed, disk.capacity_bytes < disk.limit_bytes) {
            (true, _) => ", FAILED".into(),
            (false, true) => format!(", but its filesystem has room for {}", size(disk.capacity_bytes)),
            (false, false) => String::new(),
        };
        rows.push((
            "disk",
            format!(
                "{} ({}): {} of {}{note}",
                disk.dir,
                word(disk.tier),
                size(disk.used_bytes),
                size(disk.limit_bytes)
            ),
        ));
    }
    rows.push((
        "passthrough",
        status.passthrough_off_reason.as_ref().map_or("on".into(), |reason| format!("off: {reason}")),
    ));
    let opens = counted(counter("passthrough_opens") + counter("daemon_opens"), "open");
    rows.push((
        "reads",
        format!(
            "{opens}, {} on passthrough, {}",
            counter("passthrough_opens"),
            counted(counter("store_waits"), "wait")
        ),
    ));
    let requests = counted(
        ["list", "head", "get", "write"].iter().map(|kind| counter(&format!("{kind}_requests"))).sum(),
        "request",
    );
    rows.push((
        "store",
        format!(
            "{} down, {} up, {requests}, {} retried",
            size(counter("downloaded_bytes")),
            size(counter("uploaded_bytes")),
            counter("retries")
        ),
    ));
    if counter("prefetched_bytes") > 0 {
        rows.push((
            "prefetched",
            format!(
                "{}, of which {} is unused",
                size(counter("prefetched_bytes")),
                size(counter("prefetch_unused_bytes"))
            ),
        ));
    }
    if counter("damaged_blocks") + counter("disk_errors") > 0 {
        rows.push((
            "damage",
            format!(
                "{} fetched again, {}",
                counted(counter("damaged_blocks"), "block"),
                counted(counter("disk_errors"), "disk error")
            ),
        ));
    }
    for (name, what) in [("checksum_mismatches", "the store's own checksum"), ("snapshot_mismatches", "the snapshot")] {
        rows.extend((counter(name) > 0).then(|| {
            ("MISMATCH", format!("{} did not match {what}; see the log", counted(counter(name), "download")))
        }));
    }
    rows.extend(status.exports.iter().map(|folder| ("export", folder.clone())));
    if let Some(group) = &status.group {
        let traffic = format!(
            "{} from peers, {} to peers",
            size(counter("peer_received_bytes")),
            size(counter("peer_sent_bytes"))
        );
        rows.push(("group", format!("{}; {traffic}", super::group::summary(group))));
        rows.extend(group.warnings.iter().map(|warning| ("", warning.clone())));
    }
    rows.extend(status.running_jobs.iter().map(|job| ("job", jobs::one_line(job))));
    rows.push(("uploads", uploads::summary(&status.backlog)));
    rows.extend(status.backlog.uploads.iter().filter(|it| it.reason.is_some()).map(|it| ("", uploads::one_line(it))));
    if counter("changes_for_other_sources") > 0 {
        rows.push((
            "",
            format!(
                "{} kept for a source that is not mounted writable",
                counted(counter("changes_for_other_sources"), "change")
            ),
        ));
    }
    let title = format!("{}/{}", status.mountpoint, status.path).trim_end_matches('/').to_owned();
    labelled(title, rows)
}
