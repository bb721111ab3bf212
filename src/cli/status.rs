//! `status`.

use std::path::Path;
use std::time::Duration;

use super::mount_path::MountPath;
use super::output::{Output, Section, complain, counted, json_name, paragraphs, size};
use super::{CommandResult, group, jobs, uploads};
use crate::cache::{DiskReport, Tier};
use crate::causes::describe;
use crate::control::protocol::{Counters, SourceStatus, Status, TreeStatus};
use crate::control::request::GetStatus;
use crate::fuse::table;

fn ask(path: &Path, scan_millis: Option<u64>) -> anyhow::Result<Status> {
    let tree = MountPath::find(path)?;
    let status = tree.ask(GetStatus { path: tree.in_mount(), scan_millis })?;
    Ok(Status { passthrough_off_cause: None, warnings: Vec::new(), ..status })
}

pub fn scan_millis(scan_time: Duration) -> u64 {
    scan_time.as_millis().min(u32::MAX.into()) as u64
}

pub fn of_path(path: &Path, scan_time: Duration, output: Output) -> CommandResult {
    let status = ask(path, Some(scan_millis(scan_time)))?;
    output.report(&status, || lines(&status));
    Ok(true)
}

pub fn of_every_mount(output: Output) -> CommandResult {
    let mounts = table::mounts();
    let mut statuses = Vec::new();
    for mount in &mounts {
        match ask(&mount.mountpoint, None) {
            Ok(status) => statuses.push(status),
            Err(error) => complain(describe(error.as_ref())),
        }
    }
    output.report(&statuses, || {
        if mounts.is_empty() { vec!["nothing is mounted".into()] } else { paragraphs(statuses.iter().map(lines)) }
    });
    Ok(statuses.len() == mounts.len())
}

/// For a mount that has just started.
pub fn warn_of_sources(cache_dir: &Path) {
    let Ok(status) = MountPath::find(cache_dir).and_then(|node| node.status()) else { return };
    for source in status.sources.iter().filter(|source| !source.reachable) {
        complain(format!(
            "warning: {} is unreachable, so only what is cached is served until it is back; `tierfs doctor` says why",
            source.url
        ));
    }
    for source in status.sources.iter().filter(|source| source.empty) {
        complain(format!("warning: {}", crate::daemon::empty_source(&source.url)));
    }
    for warning in &status.warnings {
        complain(format!("warning: {warning}"));
    }
}

pub fn has_warm_tier(status: &Status) -> bool {
    status.disks.iter().any(|disk| disk.tier == Tier::Warm)
}

fn lines(status: &Status) -> Vec<String> {
    let title = format!("{}/{}", status.mountpoint, status.path);
    let mut section = Section::new(title.trim_end_matches('/').to_owned());
    for problem in &status.problems {
        section.row("PROBLEM", &problem.text);
    }
    for source in &status.sources {
        section.row("source", describe_source(source));
        if let Some(gap) = source.conditions.and_then(|conditions| conditions.gap()) {
            section.row("", gap);
        }
    }
    if let Some(tree) = &status.tree {
        add_tree(&mut section, tree, has_warm_tier(status));
    }
    for disk in &status.disks {
        section.row("disk", describe_disk(disk));
    }
    match &status.passthrough_off_reason {
        None => section.row("passthrough", "on"),
        Some(reason) => section.row("passthrough", format!("off: {reason}")),
    }
    if status.daemon_restarts > 0 {
        section.row(
            "daemon",
            format!("restarted {}; the counts are from the last", counted(status.daemon_restarts, "time")),
        );
    }
    add_traffic(&mut section, &status.counters);
    add_damage(&mut section, &status.counters);
    for folder in &status.exports {
        section.row("export", folder);
    }
    for pin in &status.native_pins {
        let state = if pin.bound { "" } else { ", but read through FUSE for now; see `tierfs jobs`" };
        section.row("native", format!("/{}{state}", pin.path));
    }
    for usage in &status.user_pins {
        let pinned = format!("{} of {}", size(usage.bytes), size(usage.quota_bytes));
        section.row("pins", format!("user {} has {}, {pinned}", usage.user, counted(usage.pins, "pin")));
    }
    add_group(&mut section, status);
    for job in &status.running_jobs {
        section.row("job", jobs::one_line(job));
    }
    add_uploads(&mut section, status);
    section.into_lines()
}

fn describe_source(source: &SourceStatus) -> String {
    let mut text = source.url.clone();
    if !source.name.is_empty() {
        text += &format!(" as {}", source.name);
    }
    if let Some(commit) = &source.commit {
        text += &format!(", commit {commit}");
    }
    if source.read_only {
        text += ", read-only";
    }
    if let Some(digest) = &source.snapshot_digest {
        text += &format!(", snapshot {digest:.16}");
    }
    if source.empty {
        text += ", EMPTY";
    }
    if !source.reachable {
        text += ", UNREACHABLE";
    }
    text
}

fn describe_disk(disk: &DiskReport) -> String {
    let mut text =
        format!("{} ({}): {} of {}", disk.dir, json_name(disk.tier), size(disk.used_bytes), size(disk.limit_bytes));
    if disk.failed {
        text += ", FAILED";
    } else if disk.capacity_bytes < disk.limit_bytes {
        text += &format!(", but its filesystem has room for {}", size(disk.capacity_bytes));
    }
    if let Some(max_files) = disk.max_files.filter(|max_files| inodes_run_out_first(disk, *max_files)) {
        text += &format!("; {}, and its filesystem has inodes for {max_files}", counted(disk.files, "file"));
    }
    text
}

/// Whether more files like those that the disk has would use up its inodes before its capacity.
fn inodes_run_out_first(disk: &DiskReport, max_files: u64) -> bool {
    let bytes_at_max_files = u128::from(disk.used_bytes) * u128::from(max_files);
    let is_first = bytes_at_max_files < u128::from(disk.capacity_bytes) * u128::from(disk.files);
    !disk.failed && (is_first || disk.files >= max_files)
}

fn add_tree(section: &mut Section, tree: &TreeStatus, has_warm_tier: bool) {
    let at_least = if tree.complete { "" } else { "at least " };
    section.row("contents", format!("{at_least}{}, {}", counted(tree.files, "file"), size(tree.bytes)));
    // It is rounded down, so that 100% means all of it.
    let percent = (u128::from(tree.cached_bytes) * 100).checked_div(tree.bytes.into()).unwrap_or(100);
    let mut cached = format!("{} ({percent}%), {} pinned", size(tree.cached_bytes), size(tree.pinned_bytes));
    if has_warm_tier {
        cached += &format!("; {} hot, {} warm", size(tree.hot_bytes), size(tree.warm_bytes));
    }
    if tree.files > 0 {
        section.row("cached", cached);
    }
    if !tree.complete {
        section.row("", "the count was cut short by an error or by --scan-time");
    }
    if tree.skipped_keys > 0 {
        section.row("skipped", format!("{} that cannot be shown as files", counted(tree.skipped_keys, "key")));
    }
}

fn add_traffic(section: &mut Section, counters: &Counters) {
    let opens = counted(counters.passthrough_opens + counters.daemon_opens, "open");
    let waits = counted(counters.store_waits, "wait");
    section.row("reads", format!("{opens}, {} on passthrough, {waits}", counters.passthrough_opens));

    let bytes = format!("{} down, {} up", size(counters.downloaded_bytes), size(counters.uploaded_bytes));
    let requests = counters.list_requests + counters.head_requests + counters.get_requests + counters.write_requests;
    section.row("store", format!("{bytes}, {}, {} retried", counted(requests, "request"), counters.retries));

    if counters.prefetched_bytes > 0 {
        let unused = size(counters.prefetch_unused_bytes);
        section.row("prefetched", format!("{}, of which {unused} is unused", size(counters.prefetched_bytes)));
    }
}

fn add_damage(section: &mut Section, counters: &Counters) {
    if counters.damaged_blocks > 0 || counters.disk_errors > 0 {
        let blocks = counted(counters.damaged_blocks, "block");
        section.row("damage", format!("{blocks} found, {}", counted(counters.disk_errors, "disk error")));
    }
    for (mismatches, expected) in
        [(counters.checksum_mismatches, "the store's own checksum"), (counters.snapshot_mismatches, "the snapshot")]
    {
        if mismatches > 0 {
            let downloads = counted(mismatches, "download");
            section.row("MISMATCH", format!("{downloads} did not match {expected}; see the log"));
        }
    }
}

fn add_group(section: &mut Section, status: &Status) {
    let Some(group) = &status.group else { return };
    let received = size(status.counters.peer_received_bytes.unwrap_or(0));
    let sent = size(status.counters.peer_sent_bytes.unwrap_or(0));
    section.row("group", format!("{}; {received} from peers, {sent} to peers", group::summary(group)));
    for warning in &group.warnings {
        section.row("", warning);
    }
}

fn add_uploads(section: &mut Section, status: &Status) {
    section.row("uploads", uploads::summary(&status.backlog));
    for change in status.backlog.uploads.iter().filter(|change| change.reason.is_some()) {
        section.row("", uploads::one_line(change));
    }
    if status.counters.changes_for_other_sources > 0 {
        let changes = counted(status.counters.changes_for_other_sources, "change");
        section.row("", format!("{changes} kept for a source that is not mounted writable"));
    }
}
