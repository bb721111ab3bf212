//! `status --group`, `secret` and `release`.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use serde_json::json;

use super::CommandResult;
use super::mount_path::MountPath;
use super::output::{Output, complain, counted, json_name, size, table};
use super::status::scan_millis;
use crate::causes::describe;
use crate::control::protocol::{GroupSummary, NodeStatus, Status};
use crate::control::request::{CountInGroup, GetGroupStatus, ReleaseNode};
use crate::group::create_secret_file;
use crate::group::wire::{NodeReport, TreeReport};
use crate::runtime::on_own_thread;

const WARNINGS_AT_MOUNT: usize = 5;

pub fn secret(file: &Path) -> CommandResult {
    on_own_thread(|io| create_secret_file(io, file)).with_context(|| format!("cannot make {}", file.display()))?;
    Ok(true)
}

pub fn release(mountpoint: &Path, node: String, output: Output) -> CommandResult {
    let released = MountPath::find(mountpoint)?.ask(ReleaseNode { node })?;
    output.report(&json!({ "released_nodes": released }), || vec![format!("released {}", counted(released, "node"))]);
    Ok(true)
}

/// For a mount that has just started, whose log nobody is watching.
pub fn print_warnings(cache_dir: &Path) {
    let Ok(Status { group: Some(group), .. }) = MountPath::find(cache_dir).and_then(|node| node.status()) else {
        return;
    };
    for warning in group.warnings.iter().take(WARNINGS_AT_MOUNT) {
        complain(format!("warning: {warning}"));
    }
    if !group.warnings.is_empty() && group.members.saturating_sub(group.unreachable) == 1 {
        complain("warning: no peer has answered, so this node works alone until one does");
    }
}

pub fn summary(group: &GroupSummary) -> String {
    let mut text = format!("{}: {}", group.name, counted(group.members as u64, "node"));
    if group.unreachable > 0 {
        text += &format!(", {} UNREACHABLE", group.unreachable);
    }
    if group.bypassed > 0 {
        text += &format!(", {} BYPASSED", group.bypassed);
    }
    format!("{text}, {}", counted(group.replicas as u64, "replica"))
}

fn notes(node: &NodeStatus) -> String {
    let mut notes = Vec::new();
    if node.is_self {
        notes.push("this node".to_owned());
    }
    if node.weight_bytes == 0 {
        notes.push("consumer".into());
    }
    if node.slowest {
        notes.push("slowest".into());
    }
    if node.damaged_blocks_sent > 0 {
        notes.push(format!("sent {}", counted(node.damaged_blocks_sent, "damaged block")));
    }
    if let Some(report) = &node.report
        && report.failed_disks > 0
    {
        notes.push(counted(report.failed_disks as u64, "FAILED disk"));
    }
    if let Some(reason) = &node.reason {
        notes.push(format!("{reason}; id {}", node.id));
    }
    notes.join(", ")
}

fn pending_cell(report: &NodeReport) -> String {
    match report.pending_uploads {
        0 => "0".into(),
        count => format!("{count} ({})", size(report.pending_upload_bytes)),
    }
}

fn row(node: &NodeStatus) -> [String; 9] {
    let report = node.report.as_ref();
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    [
        node.address.clone(),
        node.host.clone(),
        json_name(node.health),
        or_dash(report.map(|report| format!("{} of {}", size(report.used_bytes), size(report.capacity_bytes)))),
        or_dash(report.and_then(|report| report.hit_rate).map(|rate| format!("{:.0}%", (rate * 100.0).floor()))),
        or_dash(report.map(|report| size(report.sent_bytes))),
        or_dash(report.map(pending_cell)),
        or_dash(node.latency_micros.map(|micros| format!("{:.1} ms", micros as f64 / 1000.0))),
        notes(node),
    ]
}

fn tree_row(address: &str, tree: &TreeReport) -> [String; 5] {
    let note = if tree.complete { "" } else { "cut short by an error or by --scan-time" };
    let contents = format!("{}, {}", counted(tree.files, "file"), size(tree.bytes));
    [address.to_owned(), contents, size(tree.cached_bytes), size(tree.pinned_bytes), note.to_owned()]
}

pub fn status(path: &Path, scan_time: Duration, output: Output) -> CommandResult {
    let tree = MountPath::find(path)?;
    let mut status = tree.ask(GetGroupStatus)?;
    // The members' health is of use without this, as when the store is down.
    match tree.ask(CountInGroup { path: tree.in_mount(), scan_millis: scan_millis(scan_time) }) {
        Ok(mut reports) => status.nodes.iter_mut().for_each(|node| node.tree = reports.remove(&node.id)),
        Err(error) => complain(format!("warning: cannot count the files: {}", describe(error.as_ref()))),
    }
    output.report(&status, || {
        let heading = ["node", "host", "health", "cache", "hits", "sent", "pending", "latency", ""];
        let mut lines = vec![format!("group {}", summary(&status.summary))];
        lines.extend(table(heading, status.nodes.iter().map(row)));
        if status.nodes.iter().any(|node| node.tree.is_some()) {
            let rows = status.nodes.iter().filter_map(|node| Some(tree_row(&node.address, node.tree.as_ref()?)));
            lines.push(String::new());
            lines.extend(table(["node", &format!("/{}", tree.in_mount()), "cached", "pinned", ""], rows));
        }
        lines.extend(status.summary.warnings.iter().map(|warning| format!("warning: {warning}")));
        lines
    });
    Ok(true)
}
