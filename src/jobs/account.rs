//! A job's line in the ledger.

use super::Jobs;
use super::report::{Mode, Report, Spec, State};
use crate::ledger::{Transfer, TransferKind};

impl Jobs {
    pub(super) fn account_for(&self, spec: &Spec, report: &Report) {
        let places = spec.paths.iter().flat_map(|path| self.namespace.source_paths(path));
        let store = places.map(|place| place.url()).collect::<Vec<_>>().join(" ");
        let cache = if spec.group { "cache group" } else { "cache" }.to_owned();
        let (kind, source, destination) = match spec.mode {
            Mode::Check | Mode::DryRun | Mode::MetadataOnly => return,
            Mode::Warm | Mode::Follow => (TransferKind::Warm, store, cache),
            Mode::Verify => (TransferKind::Verify, cache, String::new()),
            Mode::Snapshot => (TransferKind::Snapshot, store, String::new()),
            Mode::Export => (TransferKind::Export, store, spec.export_folder.clone().unwrap_or_default()),
        };
        let first = report.missing.first().map(|it| {
            format!(
                "{}: {}{}",
                it.path,
                it.reason,
                if report.missing_count > 1 {
                    format!("; and {} more", report.missing_count - 1)
                } else {
                    String::new()
                }
            )
        });
        let trouble =
            (report.state != State::Done).then(|| report.error.clone().or(first).unwrap_or("cancelled".into()));
        let transfer = Transfer {
            paths: spec.paths.clone(),
            files: report.done_files,
            bytes: report.done_bytes,
            digest: report.digest.clone(),
            start: report.started,
            source,
            destination,
            ..Transfer::begin(kind, spec.job.clone())
        };
        // These two leave nothing behind unless they are whole.
        let is_void = trouble.is_some() && matches!(spec.mode, Mode::Snapshot | Mode::Export);
        self.ledger
            .record(if is_void { Transfer { files: 0, bytes: 0, ..transfer } } else { transfer }.unless(trouble));
    }
}
