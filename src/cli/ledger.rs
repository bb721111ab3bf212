//! `ledger`.

use std::io;

use super::CommandResult;
use super::args::LedgerArgs;
use super::mount_path::MountPath;
use super::output::{Output, json_name, size, table};
use crate::clock::Timestamp;
use crate::control::request::ReadLedger;
use crate::ledger::{Filter, Outcome, RINGS, Transfer};
use crate::paths::printable;

const SHOWN_TO_PEOPLE: usize = 50;
const CSV_HEADING: [&str; 12] =
    ["kind", "paths", "source", "destination", "files", "bytes", "digest", "start", "end", "outcome", "reason", "job"];

pub fn ledger(args: LedgerArgs, output: Output) -> CommandResult {
    let tree = MountPath::or_only_mount(args.path.as_deref())?;
    let since = args.since.map(|span| Timestamp::now().minus(span.0));
    let filter =
        Filter { path: tree.in_mount(), kinds: args.kind, job: args.job, since, only_failed: args.failed, user: None };
    let limit = args.limit.unwrap_or(if args.csv || output.is_json() { usize::MAX } else { SHOWN_TO_PEOPLE });

    let mut transfers = Vec::new();
    for ring in 0..RINGS {
        transfers.extend(read_ring(&tree, &filter, ring, limit)?);
    }
    // The sort is stable, so records that ended at the same moment stay in the order in which they were written.
    transfers.reverse();
    transfers.sort_by_key(|transfer| transfer.end);
    let left_out = transfers.len().saturating_sub(limit);
    let latest = &transfers[left_out..];

    if !args.csv {
        output.report(&latest, || lines(latest, left_out > 0));
    } else if let Err(error) = write_csv(latest) {
        // A closed pipe is the reader's choice.
        if !matches!(error.kind(), csv::ErrorKind::Io(cause) if cause.kind() == io::ErrorKind::BrokenPipe) {
            return Err(error.into());
        }
    }
    Ok(true)
}

/// Reads a ring's records, newest first, until it has more than `limit` or there are no more.
fn read_ring(mount: &MountPath, filter: &Filter, ring: u8, limit: usize) -> anyhow::Result<Vec<Transfer>> {
    let mut transfers = Vec::new();
    let mut up_to = u64::MAX;
    while transfers.len() <= limit {
        let page = mount.ask(ReadLedger { filter: filter.clone(), ring, up_to })?;
        transfers.extend(page.transfers);
        let Some(next) = page.next else { break };
        up_to = next;
    }
    Ok(transfers)
}

fn lines(transfers: &[Transfer], has_more: bool) -> Vec<String> {
    if transfers.is_empty() {
        return vec!["no transfers".into()];
    }
    let heading = ["ended", "kind", "outcome", "files", "bytes", "took", "job", "what"];
    let mut lines = table(heading, transfers.iter().map(row));
    if has_more {
        lines.push("(earlier ones are left out; see --limit)".into());
    }
    lines
}

fn row(transfer: &Transfer) -> [String; 8] {
    let outcome = json_name(transfer.outcome);
    [
        transfer.end.to_string(),
        json_name(transfer.kind),
        if transfer.outcome == Outcome::Done { outcome } else { outcome.to_uppercase() },
        transfer.files.to_string(),
        size(transfer.bytes),
        format!("{:.1} s", transfer.end.since(transfer.start).as_secs_f64()),
        transfer.job.clone().unwrap_or("-".into()),
        describe(transfer),
    ]
}

fn describe(transfer: &Transfer) -> String {
    let mut route = transfer.source.clone();
    if !transfer.destination.is_empty() {
        route += &format!(" -> {}", transfer.destination);
    }
    let mut text = route.clone();
    for path in transfer.paths.iter().filter(|path| !route.contains(*path)) {
        text += &format!(" (/{path})");
    }
    if let Some(reason) = &transfer.reason {
        text += &format!(": {reason}");
    }
    text
}

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(cell: &str) -> String {
    let quote = if cell.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{quote}{}", printable(cell))
}

fn write_csv(transfers: &[Transfer]) -> csv::Result<()> {
    let mut csv = csv::Writer::from_writer(io::stdout().lock());
    csv.write_record(CSV_HEADING)?;
    for transfer in transfers.iter().cloned() {
        let cells = [
            json_name(transfer.kind),
            transfer.paths.join(" "),
            transfer.source,
            transfer.destination,
            transfer.files.to_string(),
            transfer.bytes.to_string(),
            transfer.digest.unwrap_or_default(),
            format!("{:#}", transfer.start),
            format!("{:#}", transfer.end),
            json_name(transfer.outcome),
            transfer.reason.unwrap_or_default(),
            transfer.job.unwrap_or_default(),
        ];
        csv.write_record(cells.map(|cell| as_text(&cell)))?;
    }
    Ok(csv.flush()?)
}
