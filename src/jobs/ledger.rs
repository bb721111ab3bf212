//! A background job's record in the ledger.

use super::report::{JobReport, JobState};
use super::spec::{JobSpec, WarmAction};
use crate::ledger::{Transfer, TransferKind};

/// `None` for the kinds that move no data. `store_urls` says where the files are in the store.
pub fn transfer_of(spec: &JobSpec, report: &JobReport, store_urls: String) -> Option<Transfer> {
    let begin = |kind, source: &str, destination: &str| Transfer {
        paths: report.paths.clone(),
        source: source.to_owned(),
        destination: destination.to_owned(),
        files: report.done_files,
        bytes: report.done_bytes,
        digest: report.digest.clone(),
        start: report.started,
        user: report.user,
        ..Transfer::begin(kind, report.training_job.clone())
    };
    let mut transfer = match spec {
        JobSpec::Warm(spec) if spec.action == WarmAction::Fetch => begin(TransferKind::Warm, &store_urls, "cache"),
        JobSpec::GroupWarm(spec) if spec.action.fetches() => begin(TransferKind::Warm, &store_urls, "cache group"),
        JobSpec::Warm(_) | JobSpec::GroupWarm(_) | JobSpec::Check(_) => return None,
        JobSpec::Follow(_) | JobSpec::NativePin(_) => begin(TransferKind::Warm, &store_urls, "cache"),
        JobSpec::Verify(_) => begin(TransferKind::Verify, "cache", ""),
        JobSpec::Snapshot(_) => begin(TransferKind::Snapshot, &store_urls, ""),
        JobSpec::Export(spec) => begin(TransferKind::Export, &store_urls, spec.folder.as_deref().unwrap_or_default()),
    };
    let reason = why_not_done(report);
    if reason.is_some() && matches!(spec, JobSpec::Snapshot(_) | JobSpec::Export(_)) {
        // These two leave nothing behind unless they are whole.
        transfer.files = 0;
        transfer.bytes = 0;
    }
    Some(transfer.unless(reason))
}

fn why_not_done(report: &JobReport) -> Option<String> {
    if report.state == JobState::Done {
        return None;
    }
    if report.error.is_some() {
        return report.error.clone();
    }
    Some(match report.missing.first() {
        Some(first) if report.missing_count > 1 => format!("{first}; and {} more", report.missing_count - 1),
        Some(only) => only.to_string(),
        None => "cancelled".into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::error::FileError;
    use crate::jobs::report::Problem;
    use crate::ledger::Outcome;

    #[test]
    fn half_a_warm_up_is_partial_and_half_a_snapshot_is_nothing() {
        let mut report = JobReport { state: JobState::Failed, done_files: 5, ..JobReport::default() };
        for path in ["a", "b", "c"] {
            report.record_problem(Problem::new(path.into(), None, FileError::NotFound));
        }
        let warm_up = transfer_of(&JobSpec::warm(Vec::new()), &report, String::new()).unwrap();
        assert_eq!(warm_up.outcome, Outcome::Partial);
        assert_eq!(warm_up.reason.unwrap(), "a: no such file or folder; and 2 more");
        let snapshot = transfer_of(&JobSpec::snapshot(String::new(), None), &report, String::new()).unwrap();
        assert_eq!(snapshot.outcome, Outcome::Failed);
    }
}
