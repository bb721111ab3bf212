//! `ledger`.

use super::args::LedgerArgs;
use super::output::{Output, size, table, word};
use super::target::Target;
use crate::clock::Timestamp;
use crate::control::protocol::Request;
use crate::ledger::{Filter, Outcome, RINGS, Transfer};
use crate::paths::printable;

const SHOWN_TO_PEOPLE: usize = 50;

pub fn ledger(args: LedgerArgs, output: Output) -> super::Outcome {
    let target = Target::or_only_mount(args.path.as_deref())?;
    let since = args.since.map(|span| Timestamp::now().minus(span.0));
    let filter =
        Filter { path: target.path.clone(), kinds: args.kind, job: args.job, since, only_troubled: args.failed };
    let (limit, mut transfers) =
        (args.limit.unwrap_or(if args.csv || output.json { usize::MAX } else { SHOWN_TO_PEOPLE }), Vec::new());
    for ring in 0..RINGS {
        let (mut next, before) = (Some(u64::MAX), transfers.len());
        while let Some(up_to) = next.filter(|_| transfers.len() - before <= limit) {
            let page: Vec<Transfer>;
            (page, next) = target.ask(&Request::Ledger { filter: filter.clone(), ring, up_to })?;
            transfers.extend(page);
        }
    }
    transfers.reverse();
    transfers.sort_by_key(|transfer| transfer.end);
    let left_out = transfers.drain(..transfers.len().saturating_sub(limit)).count();
    if args.csv {
        // A closed pipe is the reader's choice.
        write_csv(&transfers).or_else(|error| match error.kind() {
            csv::ErrorKind::Io(it) if it.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            _ => Err(error),
        })?;
    } else {
        output.report(&transfers, || lines(&transfers, left_out > 0));
    }
    Ok(true)
}

fn lines(transfers: &[Transfer], has_more: bool) -> Vec<String> {
    if transfers.is_empty() {
        return vec!["no transfers".into()];
    }
    let row = |it: &Transfer| {
        let outcome = if it.outcome == Outcome::Done { word(it.outcome) } else { word(it.outcome).to_uppercase() };
        let route =
            if it.destination.is_empty() { it.source.clone() } else { format!("{} -> {}", it.source, it.destination) };
        let paths =
            it.paths.iter().filter(|path| !route.contains(*path)).map(|path| format!(" (/{path})")).collect::<String>();
        [
            it.end.to_string(),
            word(it.kind),
            outcome,
            it.files.to_string(),
            size(it.bytes),
            format!("{:.1} s", it.end.since(it.start).as_secs_f64()),
            it.job.clone().unwrap_or("-".into()),
            format!("{route}{paths}{}", it.reason.as_ref().map_or(String::new(), |reason| format!(": {reason}"))),
        ]
    };
    let mut lines =
        table(["ended", "kind", "outcome", "files", "bytes", "took", "job", "what"], transfers.iter().map(row));
    lines.extend(has_more.then(|| "(earlier ones are left out; see --limit)".into()));
    lines
}

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(cell: &str) -> String {
    format!("{}{}", if cell.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" }, printable(cell))
}

fn write_csv(transfers: &[Transfer]) -> csv::Result<()> {
    let mut csv = csv::Writer::from_writer(std::io::stdout().lock());
    csv.write_record([
        "kind",
        "paths",
        "source",
        "destination",
        "files",
        "bytes",
        "digest",
        "start",
        "end",
        "outcome",
        "reason",
        "job",
    ])?;
    for it in transfers.iter().cloned() {
        let cells = [
            word(it.kind),
            it.paths.join(" "),
            it.source,
            it.destination,
            it.files.to_string(),
            it.bytes.to_string(),
            it.digest.unwrap_or_default(),
            format!("{:#}", it.start),
            format!("{:#}", it.end),
            word(it.outcome),
            it.reason.unwrap_or_default(),
            it.job.unwrap_or_default(),
        ];
        csv.write_record(cells.map(|cell| as_text(&cell)))?;
    }
    Ok(csv.flush()?)
}
