//! `status --group`, `secret` and `release`.

use std::path::Path;

use anyhow::Context;
use serde_json::json;

use super::Outcome;
use super::output::{Output, complain, counted, size, table, word};
use super::target::Target;
use crate::control::protocol::{GroupStatus, GroupSummary, NodeStatus, Request, Status};
use crate::group::Secret;

const WARNINGS_AT_MOUNT: usize = 5;

pub fn secret(file: &Path) -> Outcome {
    Secret::generate(file).with_context(|| format!("cannot make {}", file.display())).map(|()| true)
}

pub fn release(mountpoint: &Path, node: String, output: Output) -> Outcome {
    let released: u64 = Target::find(mountpoint)?.ask(&Request::Release(node))?;
    output.report(&json!({ "released_nodes": released }), || vec![format!("released {}", counted(released, "node"))]);
    Ok(true)
}

/// For a mount that has just started, whose log nobody is watching.
pub fn warn_of_trouble(cache_dir: &Path) {
    let Ok(Status { group: Some(group), .. }) = Target::find(cache_dir).and_then(|target| target.status()) else {
        return;
    };
    group.warnings.iter().take(WARNINGS_AT_MOUNT).for_each(|warning| complain(format!("warning: {warning}")));
    if !group.warnings.is_empty() && group.members - group.unreachable == 1 {
        complain("warning: no peer has answered, so this node works alone until one does");
    }
}

pub fn summary(group: &GroupSummary) -> String {
    let troubles = [(group.unreachable, "UNREACHABLE"), (group.bypassed, "BYPASSED")];
    let troubles: String =
        troubles.iter().filter(|it| it.0 > 0).map(|(count, what)| format!(", {count} {what}")).collect();
    format!(
        "{}: {}{troubles}, {}",
        group.name,
        counted(group.members as u64, "node"),
        counted(group.replicas as u64, "replica")
    )
}

fn row(node: &NodeStatus) -> [String; 9] {
    let report = node.report.as_ref();
    let failed_disks = report.map_or(0, |report| report.failed_disks as u64);
    let notes = [
        node.is_self.then(|| "this node".to_owned()),
        (node.weight_bytes == 0).then(|| "consumer".into()),
        node.slowest.then(|| "slowest".into()),
        (node.damaged_blocks_sent > 0).then(|| format!("sent {}", counted(node.damaged_blocks_sent, "damaged block"))),
        (failed_disks > 0).then(|| counted(failed_disks, "FAILED disk")),
        node.reason.as_ref().map(|reason| format!("{reason}; id {}", node.id)),
    ];
    let cell = |text: Option<String>| text.unwrap_or("-".into());
    [
        node.address.clone(),
        node.host.clone(),
        word(node.health),
        cell(report.map(|it| format!("{} of {}", size(it.used_bytes), size(it.capacity_bytes)))),
        cell(report.and_then(|it| it.hit_rate).map(|rate| format!("{:.0}%", (rate * 100.0).floor()))),
        cell(report.map(|it| size(it.sent_bytes))),
        cell(report.map(|it| {
            if it.pending_uploads == 0 {
                "0".into()
            } else {
                format!("{} ({})", it.pending_uploads, size(it.pending_upload_bytes))
            }
        })),
        cell(node.latency_micros.map(|micros| format!("{:.1} ms", micros as f64 / 1000.0))),
        notes.into_iter().flatten().collect::<Vec<_>>().join(", "),
    ]
}

pub fn status(path: &Path, output: Output) -> Outcome {
    let status: GroupStatus = Target::find(path)?.ask(&Request::GroupStatus)?;
    output.report(&status, || {
        let heading = ["node", "host", "health", "cache", "hits", "sent", "pending", "latency", ""];
        let warnings = status.summary.warnings.iter().map(|warning| format!("warning: {warning}"));
        std::iter::once(format!("group {}", summary(&status.summary)))
            .chain(table(heading, status.nodes.iter().map(row)))
            .chain(warnings)
            .collect()
    });
    Ok(true)
}
